//! A whole run as one picture: a line for each suite, and a dot for each case at its speed over its best peer's.

use anyhow::Result;
use plotters::prelude::*;

use crate::results::{Race, Results};

const WIDTH: u32 = 900;
const LINE_HEIGHT: u32 = 26;
/// For the caption and the axis.
const FRAME_HEIGHT: u32 = 110;
/// The room around the dots on the logarithmic axis.
const MARGIN: f64 = 1.2;

/// The text of an SVG file, if any case had a peer.
pub(super) fn chart(results: &Results) -> Result<Option<String>> {
    let mut names = Vec::new();
    let mut dots = Vec::new();
    for races in results.suites() {
        let line = names.len() as i32;
        let ratios = races.iter().filter_map(Race::on_device).map(|best| best.ratio());
        let count = dots.len();
        dots.extend(ratios.filter(|ratio| ratio.is_normal()).map(|ratio| (ratio, -line)));
        if dots.len() > count {
            names.push(races[0].suite.as_str());
        }
    }
    if dots.is_empty() {
        return Ok(None);
    }
    let mut svg = String::new();
    draw(&mut svg, &results.machine.device, &names, &dots)?;
    Ok(Some(svg))
}

/// The first suite's line is 0, and the others go down from it.
fn draw(svg: &mut String, device: &str, names: &[&str], dots: &[(f64, i32)]) -> Result<()> {
    let least = dots.iter().map(|dot| dot.0).fold(1.0, f64::min);
    let most = dots.iter().map(|dot| dot.0).fold(1.0, f64::max);
    let bottom = -(names.len() as i32);
    let height = FRAME_HEIGHT + LINE_HEIGHT * (names.len() as u32 + 1);
    let area = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut plot = ChartBuilder::on(&area)
        .caption(format!("Each case against its best peer, on {device}"), ("sans-serif", 18))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(90)
        .build_cartesian_2d((least / MARGIN..most * MARGIN).log_scale().base(2.0), bottom..1)?;
    let name_of = |line: &i32| usize::try_from(-line).ok().and_then(|index| names.get(index)).copied();
    plot.configure_mesh()
        .x_desc("FlashCore's speed over the peer's")
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .y_labels(names.len() + 2)
        .y_label_formatter(&|line| name_of(line).unwrap_or_default().into())
        .light_line_style(TRANSPARENT)
        .draw()?;
    plot.draw_series(LineSeries::new([(1.0, bottom), (1.0, 1)], BLACK))?;
    let colour = |ratio: f64| if ratio < 1.0 { RED } else { BLUE };
    plot.draw_series(dots.iter().map(|&dot| Circle::new(dot, 4, colour(dot.0).mix(0.45).filled())))?;
    Ok(area.present()?)
}
