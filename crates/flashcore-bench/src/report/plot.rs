//! Results as SVG curves: speed against size, and against density with the break-even marked.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use plotters::prelude::*;

use super::table::figure;
use crate::case::Case;
use crate::operation::Curve;
use crate::results::{OURS, Race, Results};

const DENSITY_LABEL: &str = "density, %";
const PIXELS: (u32, u32) = (900, 540);
/// The room around the points on the logarithmic axes. The legend needs more of it below.
const X_MARGIN: f64 = 1.15;
const Y_MARGIN: f64 = 2.0;

type Point = (f64, f64);
/// Each contender's points.
type Curves<'a> = BTreeMap<&'a str, Vec<Point>>;

/// What names a chart: cases that differ in one number.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Labels {
    title: String,
    x: &'static str,
    y: &'static str,
}

/// Where a race goes.
struct Place {
    labels: Labels,
    x: f64,
    /// Over a time in seconds, it gives the height of a point.
    work: f64,
}

fn place(race: &Race) -> Option<Place> {
    let at = |varying: &[&str], [x_label, y_label]: [&'static str; 2], x: f64, work: f64| {
        let (kind, settings) = race.case.split_once(':').unwrap_or_default();
        let is_fixed = |setting: &&str| !varying.iter().any(|name| setting.starts_with(name));
        let fixed: Vec<&str> = settings.split(',').filter(is_fixed).collect();
        let title = format!("{} {kind} {}", race.suite, fixed.join(" "));
        Place { labels: Labels { title, x: x_label, y: y_label }, x, work }
    };
    let teraflops = race.useful_flops / 1e12;
    let case: Case = race.case.parse().ok()?;
    Some(match case.operation.curve()? {
        Curve::Keys(keys) => at(&["k="], ["keys", "GB/s"], keys as f64, race.bytes / 1e9),
        Curve::Length(length) => {
            // The throughput suite keeps its number of tokens, so its batch varies too.
            let varying: &[&str] = if race.suite == "throughput" { &["q=", "b="] } else { &["q="] };
            at(varying, ["sequence length", "useful TFLOPS"], length as f64, teraflops)
        }
        Curve::Rows(rows) => at(&["m="], ["rows", "useful TFLOPS"], rows as f64, teraflops),
        Curve::Density(dense_flops) => {
            at(&["percent="], [DENSITY_LABEL, "dense-equivalent TFLOPS"], 100.0 * race.density?, dense_flops / 1e12)
        }
    })
}

/// The density at which FlashCore falls behind the best dense peer, between two that were measured.
fn break_even(curves: &Curves) -> Option<f64> {
    let dense = curves.iter().filter(|(name, _)| name.contains("dense")).flat_map(|(_, points)| points);
    // Time is about linear in density, so it is the ratio of times that is interpolated.
    let mut ratios = Vec::new();
    for &(density, speed) in curves.get(OURS)? {
        let dense_speeds = dense.clone().filter(|point| point.0 == density).map(|point| point.1);
        if let Some(best) = dense_speeds.reduce(f64::max) {
            ratios.push((density, best / speed));
        }
    }
    let crossing = ratios.windows(2).find(|pair| pair[0].1 <= 1.0 && pair[1].1 > 1.0)?;
    let (low_density, low_ratio) = crossing[0];
    let (high_density, high_ratio) = crossing[1];
    Some(low_density + (high_density - low_density) * (1.0 - low_ratio) / (high_ratio - low_ratio))
}

/// The name and the text of an SVG file for each series of at least two cases.
pub fn charts(results: &Results) -> Result<Vec<(String, String)>> {
    let mut charts: BTreeMap<Labels, Curves> = BTreeMap::new();
    for race in &results.races {
        let Some(Place { labels, x, work }) = place(race) else { continue };
        let curves = charts.entry(labels).or_default();
        for contender in &race.contenders {
            // A logarithmic axis has no place for zero.
            if let Some(times) = contender.device
                && [x, work, times.p50_us].iter().all(|&value| value > 0.0)
            {
                curves.entry(&contender.name).or_default().push((x, 1e6 * work / times.p50_us));
            }
        }
    }
    let mut files = Vec::new();
    for (labels, mut curves) in charts {
        if curves.get(OURS).is_none_or(|points| points.len() < 2) {
            continue;
        }
        for points in curves.values_mut() {
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
        }
        let stem = labels.title.replace('=', "").replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let mut svg = String::new();
        draw(&mut svg, &labels, &results.machine.device, &curves)?;
        files.push((format!("{stem}.svg"), svg));
    }
    Ok(files)
}

fn axis_range(curves: &Curves, coordinate: fn(&Point) -> f64, margin: f64) -> Range<f64> {
    let values = curves.values().flatten().map(coordinate);
    let least = values.clone().fold(f64::INFINITY, f64::min);
    let most = values.fold(0.0, f64::max);
    least / margin..most * margin
}

fn draw(svg: &mut String, labels: &Labels, device: &str, curves: &Curves) -> Result<()> {
    let x_range = axis_range(curves, |point| point.0, X_MARGIN);
    let y_range = axis_range(curves, |point| point.1, Y_MARGIN);
    let mut lines: Vec<_> = curves.iter().map(|(name, points)| (name.to_string(), points.clone())).collect();
    if labels.x == DENSITY_LABEL
        && let Some(x) = break_even(curves)
    {
        lines.push((format!("break-even with dense: {x:.0}%"), vec![(x, y_range.start), (x, y_range.end)]));
    }

    let area = SVGBackend::with_string(svg, PIXELS).into_drawing_area();
    area.fill(&WHITE)?;
    let mut plot = ChartBuilder::on(&area)
        .caption(format!("{}, on {device}", labels.title), ("sans-serif", 18))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(x_range.log_scale().base(2.0), y_range.log_scale().base(2.0))?;
    plot.configure_mesh()
        .x_desc(labels.x)
        .y_desc(labels.y)
        .x_label_formatter(&|&value| figure(value))
        .y_label_formatter(&|&value| figure(value))
        .max_light_lines(0)
        .draw()?;
    for (number, (name, points)) in lines.into_iter().enumerate() {
        let style = if name == OURS { BLACK.stroke_width(3) } else { Palette99::pick(number).stroke_width(2) };
        plot.draw_series(LineSeries::new(points, style).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    plot.configure_series_labels()
        .position(SeriesLabelPosition::LowerLeft)
        .background_style(WHITE.mix(0.8))
        .border_style(BLACK)
        .draw()?;
    Ok(area.present()?)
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
