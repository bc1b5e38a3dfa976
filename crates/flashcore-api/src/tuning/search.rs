//! The search itself, apart from what it measures.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Trial;

const FIRST_GENERATION: usize = 8;
const CHILDREN: usize = 4;
const PARENTS: usize = 3;
/// The search ends after this many generations without a new best.
const PATIENCE: usize = 3;
const SAMPLES: usize = 5;
const FAR_BEHIND: f64 = 3.0;
/// The final race alternates, so that a drifting clock slows both alike.
const FINAL_ROUNDS: usize = 6;
const LEAST_LEAD: f64 = 1.02;

/// Candidates, by their place in the cost model's order.
pub(super) trait Bench {
    /// Compiles these together.
    fn prepare(&mut self, generation: &[usize]);

    /// Checks its result.
    fn admit(&mut self, at: usize) -> Result<(), String>;

    /// Seconds for each of some runs of one that was admitted.
    fn time(&mut self, at: usize, samples: usize) -> Result<Vec<f64>, String>;
}

fn quartiles(mut seconds: Vec<f64>) -> [f64; 3] {
    seconds.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| seconds[(seconds.len() - 1) * quarter / 4])
}

/// One that is far behind those `timed` so far is not worth more than one sample.
fn median_seconds(bench: &mut impl Bench, at: usize, timed: &[(usize, f64)]) -> Result<f64, String> {
    let mut seconds = bench.time(at, 1)?;
    if timed.iter().all(|&(_, other)| seconds[0] < FAR_BEHIND * other) {
        seconds.extend(bench.time(at, SAMPLES - 1)?);
    }
    Ok(quartiles(seconds)[1])
}

/// A name's parts are its settings, and each side of a tile is one.
fn genes(name: &str) -> BTreeSet<(usize, &str)> {
    name.split('_').flat_map(|part| part.split('x').enumerate()).collect()
}

/// The winner, and its speed over that of the first candidate that works. `None` if none works.
pub(super) fn search(
    names: &[String],
    bench: &mut impl Bench,
    has_time: impl Fn() -> bool,
    mut report: impl FnMut(Trial),
) -> Option<(usize, f64)> {
    let (mut untried, mut random) = ((0..names.len()).collect::<Vec<_>>(), fastrand::Rng::with_seed(0));
    let (mut timed, mut barren) = (Vec::<(usize, f64)>::new(), 0);
    let mut generation: Vec<usize> = untried.drain(..FIRST_GENERATION.min(names.len())).collect();
    while !generation.is_empty() && (timed.is_empty() || (barren < PATIENCE && has_time())) {
        bench.prepare(&generation);
        let best = timed.first().copied();
        for at in generation {
            if !timed.is_empty() && !has_time() {
                break;
            }
            let median = bench.admit(at).and_then(|()| median_seconds(bench, at, &timed));
            timed.extend(median.iter().map(|&median| (at, median)));
            report(Trial { kernel: names[at].clone(), outcome: median.map(Duration::from_secs_f64) });
        }
        timed.sort_by(|a, b| a.1.total_cmp(&b.1));
        barren = if timed.first().copied() == best { barren + 1 } else { 0 };
        let parents: Vec<_> = timed.iter().take(PARENTS).map(|&(at, _)| genes(&names[at])).collect();
        generation = std::iter::from_fn(|| breed(&parents, names, &mut untried, &mut random)).take(CHILDREN).collect();
    }

    let (incumbent, challenger) = (timed.iter().map(|&(at, _)| at).min()?, timed[0].0);
    let mut race = [Vec::new(), Vec::new()];
    for _ in (0..FINAL_ROUNDS).filter(|_| incumbent != challenger) {
        for (at, seconds) in [incumbent, challenger].into_iter().zip(&mut race) {
            seconds.extend(bench.time(at, 2).unwrap_or_else(|_| vec![f64::INFINITY; 2]));
        }
    }
    let [old, new] = if incumbent == challenger { [[1.0; 3]; 2] } else { race.map(quartiles) };
    Some(if new[2] < old[0] && old[1] > LEAST_LEAD * new[1] { (challenger, old[1] / new[1]) } else { (incumbent, 1.0) })
}

/// Crosses the best parent with another, and takes the untried candidate nearest to that: the distance is its mutation.
fn breed(
    parents: &[BTreeSet<(usize, &str)>],
    names: &[String],
    untried: &mut Vec<usize>,
    random: &mut fastrand::Rng,
) -> Option<usize> {
    let mut wanted = BTreeSet::new();
    if let Some((best, mate)) = parents.first().zip(random.choice(parents)) {
        wanted.extend(best.intersection(mate).chain(best.symmetric_difference(mate).filter(|_| random.bool())));
    }
    let nearest =
        (0..untried.len()).min_by_key(|&at| genes(&names[untried[at]]).symmetric_difference(&wanted).count())?;
    Some(untried.remove(nearest))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each candidate's time, a noise that scales it, and those that are wrong.
    struct Made(Vec<f64>, f64, Vec<usize>, fastrand::Rng);

    impl Bench for Made {
        fn prepare(&mut self, _: &[usize]) {}

        fn admit(&mut self, at: usize) -> Result<(), String> {
            if self.2.contains(&at) { Err("wrong".into()) } else { Ok(()) }
        }

        fn time(&mut self, at: usize, samples: usize) -> Result<Vec<f64>, String> {
            assert!(!self.2.contains(&at), "a wrong kernel was timed");
            Ok((0..samples).map(|_| self.0[at] * (1.0 + self.1 * self.3.f64())).collect())
        }
    }

    fn run(
        names: &[String],
        times: &[f64],
        noise: f64,
        wrong: &[usize],
        has_time: bool,
    ) -> (Option<(usize, f64)>, usize) {
        let (mut bench, mut trials) = (Made(times.to_vec(), noise, wrong.to_vec(), fastrand::Rng::with_seed(1)), 0);
        (search(names, &mut bench, || has_time, |_| trials += 1), trials)
    }

    fn plain(count: usize) -> Vec<String> {
        (0..count).map(|at| format!("kernel_{at}")).collect()
    }

    #[test]
    fn a_wrong_kernel_never_wins() {
        assert_eq!(run(&plain(3), &[4.0, 1.0, 2.0], 0.0, &[1], true).0, Some((2, 2.0)));
        assert_eq!(run(&plain(3), &[1.0, 3.0, 4.0], 0.0, &[0], true).0, Some((1, 1.0)));
        assert_eq!(run(&plain(10), &[1.0; 10], 0.0, &Vec::from_iter(0..10), true), (None, 10));
    }

    #[test]
    fn a_lead_within_the_noise_does_not_count() {
        assert_eq!(run(&plain(2), &[1.0, 0.99], 0.0, &[], true).0, Some((0, 1.0)));
        assert_eq!(run(&plain(2), &[1.0, 0.95], 0.5, &[], true).0, Some((0, 1.0)));
        assert_eq!(run(&plain(2), &[1.0, 0.95], 0.01, &[], true).0.unwrap().0, 1);
    }

    #[test]
    fn a_kernel_far_behind_gets_one_sample() {
        let mut bench = Made(vec![1.0, 100.0], 0.5, Vec::new(), fastrand::Rng::with_seed(1));
        let mut draws = bench.3.clone();
        assert_eq!(median_seconds(&mut bench, 1, &[(0, 1.0)]), Ok(100.0 * (1.0 + 0.5 * draws.f64())));
        assert_eq!(bench.3, draws);
    }

    #[test]
    fn without_time_only_the_models_choice_is_tried() {
        assert_eq!(run(&plain(5), &[2.0, 1.0, 1.0, 1.0, 1.0], 0.0, &[], false), (Some((0, 1.0)), 1));
    }

    #[test]
    fn evolution_combines_settings_that_the_model_ranks_far_down() {
        // Each of five settings helps a little, and the model prefers the fewest.
        let mut sets: Vec<u32> = (0..64).collect();
        sets.sort_by_key(|set| set.count_ones());
        let name = |set: &u32| {
            (0..6).filter(|bit| set >> bit & 1 == 1).fold("k".to_owned(), |name, bit| format!("{name}_s{bit}"))
        };
        let times: Vec<f64> =
            sets.iter().map(|set| 0.9_f64.powi((set & 31).count_ones() as i32) * f64::from(1 + set / 32)).collect();
        let (found, trials) = run(&sets.iter().map(name).collect::<Vec<_>>(), &times, 0.0, &[], true);
        assert_eq!(sets[found.unwrap().0], 31);
        assert!(trials < 48, "{trials} trials");
    }
}
