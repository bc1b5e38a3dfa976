//! Results as Markdown.

use std::collections::{BTreeMap, BTreeSet};

use flashcore_runtime::cpu::Packing;

use super::table::{Row, cell, escape, figure, table};
use crate::results::{Comparison, Contender, Kind, Machine, OURS, Race, Results, Times};
use crate::roofline::Roofline;

fn all_three(times: Times) -> String {
    [times.p50_us, times.p95_us, times.p99_us].map(figure).join(" / ")
}

fn ratio(comparison: Comparison) -> String {
    format!("{:.2}×", comparison.ratio())
}

fn error(contender: &Contender) -> String {
    cell(contender.error, |error| format!("{error:.1e}"))
}

/// The least time that the peak rate and the bandwidth allow, over the contender's.
fn share_of_roofline(machine: &Machine, race: &Race, contender: &Contender) -> Option<f64> {
    let roofline = race.roofline.unwrap_or(machine.roofline);
    let kernel = &contender.detail;
    // A cascade is named after its pass over the sequences' own keys, but most of its FLOPs are in the prefixes' pass.
    let is_bf16_cascade = kernel.ends_with("_shared") && race.case.contains("bf16");
    let in_bf16 = kernel.contains(Packing::Bf16Pairs.suffix()) || kernel.ends_with("bfloat16") || is_bf16_cascade;
    let peak = match roofline.bf16_peak_flops {
        Some(peak) if in_bf16 => peak,
        _ => roofline.peak_flops?,
    };
    let least_seconds = (race.useful_flops / peak).max(race.bytes / roofline.bandwidth?);
    Some(1e6 * least_seconds / contender.device?.p50_us)
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn rates(machine: &Machine, race: &Race, contender: &Contender) -> Row {
    let seconds = contender.device.map(|times| times.p50_us / 1e6);
    let decode_seconds = if race.suite.ends_with("decode") { seconds } else { None };
    vec![
        ("µs a sequence", cell(seconds.zip(race.sequences), |(seconds, count)| figure(1e6 * seconds / count as f64))),
        ("TFLOPS", cell(seconds, |seconds| figure(race.useful_flops / seconds / 1e12))),
        ("GB/s", cell(decode_seconds, |seconds| figure(race.bytes / seconds / 1e9))),
        ("roofline", cell(share_of_roofline(machine, race, contender), percent)),
    ]
}

/// The machine, the source and the libraries that were measured.
fn preamble(results: &Results) -> String {
    let machine = &results.machine;
    let label = match machine.kind {
        Kind::Cpu => "CPU figures",
        Kind::Gpu => "GPU figures",
        Kind::Emulator => "Emulated",
    };
    let versions: Vec<_> = machine.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
    let origin = escape(&format!("{}, commit {}. {}.", machine.device, machine.commit, versions.join(", ")));
    let mut text = format!("**{label}**: {origin}");
    if machine.kind == Kind::Emulator {
        text += " The emulator checks results and gives no times.";
    }
    let of_races: Vec<Roofline> = results.races.iter().filter_map(|race| race.roofline).collect();
    let roofline = Roofline::median(&of_races).unwrap_or(machine.roofline);
    if let (Some(peak), Some(bandwidth)) = (roofline.peak_flops, roofline.bandwidth) {
        let bf16 = cell(roofline.bf16_peak_flops, |peak| format!(" ({} in bf16)", figure(peak / 1e12)));
        text += &format!(" Roofline: {} TFLOPS{bf16} and {} GB/s.", figure(peak / 1e12), figure(bandwidth / 1e9));
    }
    text + "\n"
}

/// FlashCore, and the best peer.
fn summary_row(machine: &Machine, race: &Race) -> Row {
    let ours = race.ours().cloned().unwrap_or_default();
    let best = race.on_device();
    let from_python = race.eagerly(true);
    let mut row = vec![
        ("case", race.case.clone()),
        ("kernel", ours.failure.clone().unwrap_or(ours.detail.clone())),
        ("µs a call", cell(ours.device, |times| figure(times.p50_us))),
    ];
    row.extend(rates(machine, race, &ours));
    row.extend([
        ("error", error(&ours)),
        ("best peer", cell(best, |best| best.peer.name.clone())),
        ("its µs a call", cell(best, |best| figure(best.peer_us))),
        ("ratio", cell(best, ratio)),
        ("eager µs in Rust", cell(ours.eager, |times| figure(times.p50_us))),
        ("its ratio", cell(race.eagerly(false), ratio)),
        ("eager µs in Python", cell(from_python, |python| figure(python.our_us))),
        ("its ratio", cell(from_python, ratio)),
    ]);
    row
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

fn verdict(races: &[Race]) -> String {
    let ratios: Vec<f64> = races.iter().filter_map(Race::on_device).map(|best| best.ratio()).collect();
    let Some(worst) = ratios.iter().copied().reduce(f64::min) else { return String::new() };
    format!(
        "\nAgainst the best peer: {:.2}× in the geometric mean, and {worst:.2}× at worst.\n",
        geometric_mean(&ratios)
    )
}

/// The races of one suite and type, if any had a peer.
fn overview_row(races: &[&Race], dtype: &str) -> Option<Row> {
    let compared: Vec<_> = races.iter().filter_map(|&race| Some((race, race.on_device()?.ratio()))).collect();
    let ratios: Vec<f64> = compared.iter().map(|&(_, ratio)| ratio).collect();
    let (worst_race, worst) = compared.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(vec![
        ("suite", worst_race.suite.clone()),
        ("type", dtype.into()),
        ("cases", ratios.len().to_string()),
        ("geometric mean", format!("{:.2}×", geometric_mean(&ratios))),
        ("behind in", ratios.iter().filter(|&&ratio| ratio < 1.0).count().to_string()),
        ("worst", format!("{worst:.2}×")),
        ("its case", worst_race.case.clone()),
    ])
}

/// One row for each suite and type, against each case's best peer.
pub fn overview(results: &Results) -> String {
    let mut rows = Vec::new();
    for races in results.suites() {
        let mut by_type: BTreeMap<&str, Vec<&Race>> = BTreeMap::new();
        for race in races {
            let dtype = race.case.split([':', ',']).find(|word| ["f32", "bf16"].contains(word)).unwrap_or("f16");
            by_type.entry(dtype).or_default().push(race);
        }
        rows.extend(by_type.iter().filter_map(|(dtype, races)| overview_row(races, dtype)));
    }
    format!("{}\n{}", preamble(results), table(&rows))
}

fn absentees(results: &Results) -> String {
    let mut suites_by_reason: BTreeMap<(&str, &str), BTreeSet<&str>> = BTreeMap::new();
    for race in &results.races {
        for contender in &race.contenders {
            if let Some(failure) = &contender.failure {
                suites_by_reason.entry((&contender.name, failure)).or_default().insert(&race.suite);
            }
        }
    }
    let mut rows = Vec::new();
    for ((name, reason), suites) in suites_by_reason {
        let suites = Vec::from_iter(suites).join(", ");
        rows.push(vec![("contender", name.into()), ("why", reason.into()), ("in cases of", suites)]);
    }
    if rows.is_empty() { String::new() } else { format!("\n### Not timed\n\n{}", table(&rows)) }
}

/// A table for each suite, with the peers that could not run. Times are medians.
pub fn summary(results: &Results) -> String {
    let mut text = preamble(results);
    for races in results.suites() {
        let rows: Vec<Row> = races.iter().map(|race| summary_row(&results.machine, race)).collect();
        text += &format!("\n### {}\n\n{}{}", escape(&races[0].suite), table(&rows), verdict(races));
    }
    text + &absentees(results)
}

fn detail_row(machine: &Machine, race: &Race, contender: &Contender) -> Row {
    let has_workspace = contender.name == OURS && race.workspace_bytes > 0;
    let mut row = vec![
        ("case", race.case.clone()),
        ("contender", contender.name.clone()),
        ("using", contender.detail.clone()),
        ("µs a call: P50 / P95 / P99", cell(contender.device, all_three)),
        ("eager µs", cell(contender.eager, all_three)),
    ];
    row.extend(rates(machine, race, contender));
    row.extend([
        ("error", error(contender)),
        ("trials", cell(contender.device, |times| times.trials.to_string())),
        ("workspace bytes", if has_workspace { race.workspace_bytes.to_string() } else { String::new() }),
    ]);
    row
}

/// Every contender of every case.
pub fn details(results: &Results) -> String {
    let mut rows = Vec::new();
    for race in &results.races {
        for contender in race.contenders.iter().filter(|contender| contender.failure.is_none()) {
            rows.push(detail_row(&results.machine, race, contender));
        }
    }
    format!("\n### Every contender\n\n{}", table(&rows))
}
