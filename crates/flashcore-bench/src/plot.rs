//! Results as SVG curves: speed against size, and against density with the break-even marked.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::prelude::*;

use crate::case::{Case, Operation};
use crate::results::{OURS, Race, Results};

type Curves<'a> = BTreeMap<&'a str, Vec<(f64, f64)>>;

/// Cases that differ in one number.
#[derive(Default)]
struct Chart<'a> {
    x_label: &'static str,
    y_label: &'static str,
    curves: Curves<'a>,
}

/// What a race's chart is called, its axes, its place along the first, and what a time is divided into.
fn place(race: &Race) -> Option<(String, [&'static str; 2], f64, f64)> {
    let without = |dropped: &[&str]| {
        let (kind, settings) = race.case.split_once(':').unwrap_or_default();
        let kept = settings.split(',').filter(|setting| !dropped.iter().any(|name| setting.starts_with(name)));
        format!("{} {kind} {}", race.suite, kept.collect::<Vec<_>>().join(" "))
    };
    let teraflops = race.useful_flops / 1e12;
    Some(match race.case.parse::<Case>().ok()?.operation {
        Operation::Attention(case) if case.queries == 1 => {
            (without(&["k="]), ["keys", "GB/s"], case.keys as f64, race.bytes / 1e9)
        }
        Operation::Attention(case) => {
            let varying: &[&str] = if race.suite == "throughput" { &["q=", "b="] } else { &["q="] };
            (without(varying), ["sequence length", "useful TFLOPS"], case.queries as f64, teraflops)
        }
        Operation::Product(case) if race.case.contains("percent=") => (
            without(&["percent="]),
            ["density, %", "dense-equivalent TFLOPS"],
            100.0 * race.density?,
            2e-12 * (case.m * case.n * case.k) as f64,
        ),
        Operation::Product(case) => (without(&["m="]), ["rows", "useful TFLOPS"], case.m as f64, teraflops),
    })
}

/// The density at which FlashCore falls behind the best dense peer, between two that were measured.
fn break_even(curves: &Curves) -> Option<f64> {
    let dense = curves.iter().filter(|(name, _)| name.contains("dense")).flat_map(|(_, points)| points);
    let best_at = |x: f64| dense.clone().filter(|point| point.0 == x).map(|point| point.1).reduce(f64::max);
    // Time is about linear in density, so it is the ratio of times that is interpolated.
    let ratios: Vec<_> = curves.get(OURS)?.iter().filter_map(|&(x, speed)| Some((x, best_at(x)? / speed))).collect();
    let [(x0, r0), (x1, r1)] = ratios.windows(2).find(|pair| pair[0].1 <= 1.0 && pair[1].1 > 1.0)?[..] else {
        return None;
    };
    Some(x0 + (x1 - x0) * (1.0 - r0) / (r1 - r0))
}

/// The name and the text of an SVG file for each series of at least two cases.
pub fn charts(results: &Results) -> Result<Vec<(String, String)>> {
    let mut charts: BTreeMap<String, Chart> = BTreeMap::new();
    for (race, (title, [x_label, y_label], x, work)) in
        results.races.iter().filter_map(|race| Some((race, place(race)?)))
    {
        let chart = charts.entry(title).or_insert(Chart { x_label, y_label, ..Chart::default() });
        for (name, times) in race.contenders.iter().filter_map(|contender| Some((&contender.name, contender.device?))) {
            if x > 0.0 && work > 0.0 && times.p50_us > 0.0 {
                chart.curves.entry(name).or_default().push((x, 1e6 * work / times.p50_us));
            }
        }
    }
    let series = charts.into_iter().filter(|(_, chart)| chart.curves.get(OURS).is_some_and(|points| points.len() > 1));
    let file_name = |title: &str| title.replace('=', "").replace(|c: char| !c.is_ascii_alphanumeric(), "-") + ".svg";
    series
        .map(|(title, chart)| Ok((file_name(&title), draw(&format!("{title}, on {}", results.machine.device), chart)?)))
        .collect()
}

fn draw(title: &str, mut chart: Chart) -> Result<String> {
    chart.curves.values_mut().for_each(|points| points.sort_by(|a, b| a.0.total_cmp(&b.0)));
    let range = |of: fn(&(f64, f64)) -> f64, margin: f64| {
        let values = chart.curves.values().flatten().map(of);
        values.clone().fold(f64::INFINITY, f64::min) / margin..values.fold(0.0, f64::max) * margin
    };
    let (xs, ys, mut svg) = (range(|point| point.0, 1.15), range(|point| point.1, 2.0), String::new());
    let area = SVGBackend::with_string(&mut svg, (900, 540)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut builder = ChartBuilder::on(&area);
    builder.caption(title, ("sans-serif", 18)).margin(16).x_label_area_size(44).y_label_area_size(64);
    let mut plot = builder.build_cartesian_2d(xs.log_scale().base(2.0), ys.clone().log_scale().base(2.0))?;
    let label = |value: &f64| crate::markdown::figure(*value);
    plot.configure_mesh()
        .x_desc(chart.x_label)
        .y_desc(chart.y_label)
        .x_label_formatter(&label)
        .y_label_formatter(&label)
        .max_light_lines(0)
        .draw()?;
    let mut lines: Vec<_> = chart.curves.iter().map(|(name, points)| (name.to_string(), points.clone())).collect();
    let even = break_even(&chart.curves).filter(|_| chart.x_label.starts_with("density"));
    lines.extend(even.map(|x| (format!("break-even with dense: {x:.0}%"), vec![(x, ys.start), (x, ys.end)])));
    for (at, (name, points)) in lines.into_iter().enumerate() {
        let style = if name == OURS { BLACK.stroke_width(3) } else { Palette99::pick(at).stroke_width(2) };
        plot.draw_series(LineSeries::new(points, style).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    plot.configure_series_labels()
        .position(SeriesLabelPosition::LowerLeft)
        .background_style(WHITE.mix(0.8))
        .border_style(BLACK)
        .draw()?;
    area.present()?;
    drop((plot, area));
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_break_even_is_where_the_times_cross() {
        let mut curves = Curves::from([
            (OURS, vec![(10.0, 5.0), (40.0, 1.25), (80.0, 0.625)]),
            ("x dense", vec![(10.0, 1.0), (40.0, 1.0), (80.0, 1.0)]),
        ]);
        assert!((break_even(&curves).unwrap() - 50.0).abs() < 1e-9);
        curves.get_mut(OURS).unwrap().pop();
        assert_eq!(break_even(&curves), None);
    }
}
