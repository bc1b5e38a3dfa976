//! Finds the cases whose time has changed by more than their noise.

use crate::markdown::{escape, figure, table};
use crate::results::{Results, Times};

/// Two runs on an idle machine differ by about this much, however steady each is.
const LEAST_NOISE: f64 = 0.05;

fn noise(times: Times) -> f64 {
    (times.p95_us / times.p50_us - 1.0).max(LEAST_NOISE)
}

/// A report on FlashCore's device times in the cases that both runs have.
pub fn changes(old: &Results, new: &Results) -> String {
    let (mut rows, mut shared) = (Vec::new(), 0);
    for race in &new.races {
        let Some(before) = old.races.iter().find(|old| old.case == race.case).and_then(|old| old.ours()?.device) else {
            continue;
        };
        shared += 1;
        match race.ours().and_then(|ours| ours.device) {
            None => rows.push(vec![race.case.clone(), figure(before.p50_us), String::new(), "FAILED".into()]),
            Some(after) => {
                let ratio = (after.p50_us / before.p50_us).max(before.p50_us / after.p50_us);
                if ratio - 1.0 > noise(before).max(noise(after)) {
                    let change =
                        format!("{ratio:.2}× {}", if after.p50_us > before.p50_us { "SLOWER" } else { "faster" });
                    rows.push(vec![race.case.clone(), figure(before.p50_us), figure(after.p50_us), change]);
                }
            }
        }
    }
    let other = if old.machine.device == new.machine.device {
        String::new()
    } else {
        format!(" The old run was on {}.", escape(&old.machine.device))
    };
    let listed = if rows.is_empty() { String::new() } else { table(&["case", "old µs", "new µs", "change"], &rows) };
    format!(
        "\n### Changes\n\n{} of the {shared} cases in both runs changed beyond the noise.{other}\n\n{listed}",
        rows.len()
    )
}
