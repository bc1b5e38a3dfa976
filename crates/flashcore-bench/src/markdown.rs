//! Results as Markdown tables.

use std::collections::{BTreeMap, BTreeSet};

use flashcore_runtime::cpu::Word;

use crate::results::{Contender, Machine, OURS, Race, Results, Times};

/// Text that cannot break out of a table's cell or become markup.
pub fn escape(text: &str) -> String {
    let escaped = |c: char| match c {
        '|' | '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '&' | '#' => format!("\\{c}"),
        c if c.is_control() => " ".into(),
        c => c.into(),
    };
    text.chars().map(escaped).collect()
}

/// A table, without the columns that are empty in every row.
pub fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let used: Vec<usize> = (0..header.len()).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    let line = |cell: &dyn Fn(usize) -> String| {
        format!("| {} |\n", used.iter().map(|&column| cell(column)).collect::<Vec<_>>().join(" | "))
    };
    let body: String = rows.iter().map(|row| line(&|column| escape(&row[column]))).collect();
    line(&|column| header[column].into()) + &line(&|_| "---".into()) + &body
}

/// Three significant digits, or more before the point.
pub fn figure(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.abs().max(1e-9).log10().floor()).clamp(0.0, 9.0) as usize)
}

fn cell<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

fn all_three(times: Times) -> String {
    [times.p50_us, times.p95_us, times.p99_us].map(figure).join(" / ")
}

/// Time per sequence, TFLOPS, GB/s and the share of the roofline.
fn rates(machine: &Machine, race: &Race, contender: &Contender) -> [String; 4] {
    let seconds = contender.device.map(|times| times.p50_us / 1e6);
    let in_bf16 = contender.detail.contains(Word::Pair.suffix()) || contender.detail == "bfloat16";
    let least = (machine.bf16_peak_flops.filter(|_| in_bf16).or(machine.peak_flops))
        .zip(machine.bandwidth)
        .map(|(peak, bandwidth)| (race.useful_flops / peak).max(race.bytes / bandwidth));
    [
        cell(seconds.zip(race.sequences), |(seconds, count)| figure(1e6 * seconds / count as f64)),
        cell(seconds, |seconds| figure(race.useful_flops / seconds / 1e12)),
        cell(seconds.filter(|_| race.suite == "decode"), |seconds| figure(race.bytes / seconds / 1e9)),
        cell(seconds.zip(least), |(seconds, least)| format!("{:.0}%", 100.0 * least / seconds)),
    ]
}

fn preamble(machine: &Machine) -> String {
    let versions: Vec<_> = machine.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
    let limits = match machine.peak_flops.zip(machine.bandwidth) {
        Some((peak, bandwidth)) => {
            let bf16 = cell(machine.bf16_peak_flops, |peak| format!(" ({} in bf16)", figure(peak / 1e12)));
            format!("Roofline: {} TFLOPS{bf16} and {} GB/s.", figure(peak / 1e12), figure(bandwidth / 1e9))
        }
        None => "The emulator checks results and gives no times.".into(),
    };
    let label = match machine.kind.as_str() {
        "cpu" => "CPU figures",
        "gpu" => "GPU figures",
        _ => "Emulated",
    };
    format!(
        "**{label}**: {}, commit {}. {}. {limits}\n",
        escape(&machine.device),
        escape(&machine.commit),
        escape(&versions.join(", "))
    )
}

/// One row for each case: FlashCore, and the best peer.
fn summary_table(machine: &Machine, races: &[Race]) -> String {
    let row = |race: &Race| {
        let (ours, best) = (race.ours().cloned().unwrap_or_default(), race.against_best(|contender| contender.device));
        let first = [
            race.case.clone(),
            ours.failure.clone().unwrap_or(ours.detail.clone()),
            cell(ours.device, |times| figure(times.p50_us)),
        ];
        let last = [
            cell(ours.error, |error| format!("{error:.1e}")),
            cell(best, |(peer, _)| peer.name.clone()),
            cell(best.and_then(|(peer, _)| peer.device), |times| figure(times.p50_us)),
            cell(best, |(_, ratio)| format!("{ratio:.2}×")),
            cell(ours.eager, |times| figure(times.p50_us)),
            cell(race.against_best(|contender| contender.eager), |(_, ratio)| format!("{ratio:.2}×")),
        ];
        [&first[..], &rates(machine, race, &ours), &last].concat()
    };
    let header = [
        "case",
        "kernel",
        "µs a call",
        "µs a sequence",
        "TFLOPS",
        "GB/s",
        "roofline",
        "error",
        "best peer",
        "its µs a call",
        "ratio",
        "eager µs",
        "eager ratio",
    ];
    let ratios: Vec<f64> =
        races.iter().filter_map(|race| Some(race.against_best(|contender| contender.device)?.1)).collect();
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let verdict = cell(ratios.iter().copied().reduce(f64::min), |least| {
        format!("\nAgainst the best peer: {mean:.2}× in the geometric mean, and {least:.2}× at worst.\n")
    });
    table(&header, &races.iter().map(row).collect::<Vec<_>>()) + &verdict
}

fn absentees(results: &Results) -> String {
    let mut reasons: BTreeMap<(&str, &str), BTreeSet<&str>> = BTreeMap::new();
    for (race, contender) in
        results.races.iter().flat_map(|race| race.contenders.iter().map(move |contender| (race, contender)))
    {
        if let Some(failure) = &contender.failure {
            reasons.entry((&contender.name, failure)).or_default().insert(&race.suite);
        }
    }
    let rows: Vec<_> = reasons
        .iter()
        .map(|(&(name, reason), suites)| {
            vec![name.into(), reason.into(), Vec::from_iter(suites.iter().copied()).join(", ")]
        })
        .collect();
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n### Not timed\n\n{}", table(&["contender", "why", "in cases of"], &rows))
    }
}

/// A table for each suite, with the peers that could not run. Times are medians.
pub fn summary(results: &Results) -> String {
    let suites = results
        .suites()
        .map(|races| format!("\n### {}\n\n{}", escape(&races[0].suite), summary_table(&results.machine, races)));
    preamble(&results.machine) + &suites.collect::<String>() + &absentees(results)
}

/// Every contender of every case.
pub fn details(results: &Results) -> String {
    let mut rows = Vec::new();
    for race in &results.races {
        for contender in race.contenders.iter().filter(|contender| contender.failure.is_none()) {
            let first = [
                race.case.clone(),
                contender.name.clone(),
                contender.detail.clone(),
                cell(contender.device, all_three),
                cell(contender.eager, all_three),
            ];
            let last = [
                cell(contender.error, |error| format!("{error:.1e}")),
                cell(contender.device, |times| times.trials.to_string()),
                cell(Some(race.workspace_bytes).filter(|&bytes| bytes > 0 && contender.name == OURS), |bytes| {
                    bytes.to_string()
                }),
            ];
            rows.push([&first[..], &rates(&results.machine, race, contender), &last].concat());
        }
    }
    let header = [
        "case",
        "contender",
        "using",
        "µs a call: P50 / P95 / P99",
        "eager µs",
        "µs a sequence",
        "TFLOPS",
        "GB/s",
        "roofline",
        "error",
        "trials",
        "workspace bytes",
    ];
    format!("\n### Every contender\n\n{}", table(&header, &rows))
}
