//! Finds the cases whose time has changed by more than their noise.

use super::table::{cell, escape, figure, table};
use crate::results::{Race, Results, Times};

/// Two runs on an idle machine differ by about this much, however steady each is.
const LEAST_NOISE: f64 = 0.05;

fn noise(times: Times) -> f64 {
    (times.p95_us / times.p50_us - 1.0).max(LEAST_NOISE)
}

fn our_times(race: &Race) -> Option<Times> {
    race.ours()?.device
}

/// `None` if it is within the noise.
fn change(before: Times, after: Option<Times>) -> Option<String> {
    let Some(after) = after else { return Some("FAILED".into()) };
    let ratio = (after.p50_us / before.p50_us).max(before.p50_us / after.p50_us);
    if ratio - 1.0 <= noise(before).max(noise(after)) {
        return None;
    }
    let direction = if after.p50_us > before.p50_us { "SLOWER" } else { "faster" };
    Some(format!("{ratio:.2}× {direction}"))
}

/// A report on FlashCore's device times in the cases that both runs have.
pub fn changes(old: &Results, new: &Results) -> String {
    let mut rows = Vec::new();
    let mut shared = 0;
    for race in &new.races {
        let earlier = old.races.iter().find(|earlier| earlier.case == race.case);
        let Some(before) = earlier.and_then(our_times) else { continue };
        let after = our_times(race);
        shared += 1;
        if let Some(change) = change(before, after) {
            rows.push(vec![
                ("case", race.case.clone()),
                ("old µs", figure(before.p50_us)),
                ("new µs", cell(after, |after| figure(after.p50_us))),
                ("change", change),
            ]);
        }
    }
    let mut text =
        format!("\n### Changes\n\n{} of the {shared} cases in both runs changed beyond the noise.", rows.len());
    if old.machine.device != new.machine.device {
        text += &format!(" The old run was on {}.", escape(&old.machine.device));
    }
    format!("{text}\n\n{}", table(&rows))
}
