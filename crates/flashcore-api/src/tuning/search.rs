//! The search itself, apart from what it measures.

use std::collections::BTreeSet;
use std::time::Duration;

use flashcore_runtime::{Error, Result};

use super::report::Trial;

/// The cost model's first choices, which are all tried before any is bred.
const FIRST_GENERATION: usize = 8;
const FEWEST_CHILDREN: usize = 4;
const PARENTS: usize = 3;
/// The search ends after this many generations without a new best.
const PATIENCE: usize = 3;
const SAMPLES: usize = 5;
/// A candidate whose first sample is this many times another's median gets no more.
const FAR_BEHIND: f64 = 3.0;
/// The final race alternates, so that a drifting clock slows both alike.
const FINAL_ROUNDS: usize = 6;
const SAMPLES_PER_ROUND: usize = 2;
/// The runs that one sample costs, with its warm-up and the launches of its graph.
const RUNS_PER_SAMPLE: f64 = 7.0;
/// The share of the budget that the final race may take from the search.
const MOST_FOR_FINAL: f64 = 0.25;
/// A smaller lead may well be gone on the next run.
const LEAST_LEAD: f64 = 1.02;

pub(super) enum Failure {
    /// This candidate is out of the race.
    Candidate(String),
    /// The search cannot go on.
    Device(Error),
}

/// Candidates, by their place in the cost model's order.
pub(super) trait Bench {
    /// Compiles these together.
    fn compile(&mut self, batch: &[usize]);

    /// Checks its result.
    fn admit(&mut self, at: usize) -> Result<(), Failure>;

    /// Seconds for each of some runs of one that was admitted.
    fn time(&mut self, at: usize, samples: usize) -> Result<Vec<f64>, Failure>;
}

pub(super) struct Budget<Clock> {
    pub seconds: f64,
    /// Gives the seconds that have been spent.
    pub clock: Clock,
    /// The kernels that compile in the time of one.
    pub cores: usize,
}

#[derive(Debug, PartialEq)]
pub(super) struct Winner {
    pub at: usize,
    /// Over the first candidate that works.
    pub speedup: f64,
}

#[derive(Clone, Copy, PartialEq)]
struct Timed {
    at: usize,
    median: f64,
}

struct Search<'a, B, Clock> {
    names: &'a [String],
    bench: &'a mut B,
    budget: Budget<Clock>,
    report: &'a mut dyn FnMut(Trial),
    untried: Vec<usize>,
    /// The fastest is first.
    timed: Vec<Timed>,
    /// What the last compilation and the last trial took, and so what the next will.
    compile_seconds: f64,
    trial_seconds: f64,
    random: fastrand::Rng,
}

/// The fastest candidate that gives the right result, if any does. The first that works is timed whatever the budget.
pub(super) fn search(
    names: &[String],
    bench: &mut impl Bench,
    budget: Budget<impl Fn() -> f64>,
    report: &mut dyn FnMut(Trial),
) -> Result<Option<Winner>> {
    let mut search = Search {
        names,
        bench,
        budget,
        report,
        untried: (0..names.len()).collect(),
        timed: Vec::new(),
        compile_seconds: 0.0,
        trial_seconds: 0.0,
        random: fastrand::Rng::with_seed(0),
    };
    search.evolve()?;
    search.final_race()
}

impl<B: Bench, Clock: Fn() -> f64> Search<'_, B, Clock> {
    fn evolve(&mut self) -> Result<()> {
        let mut generation: Vec<usize> = self.untried.drain(..FIRST_GENERATION.min(self.names.len())).collect();
        let mut barren_generations = 0;
        while !generation.is_empty() && (self.timed.is_empty() || barren_generations < PATIENCE) {
            let best = self.timed.first().copied();
            for batch in generation.chunks(self.budget.cores) {
                if !self.has_time_for(self.compile_seconds + self.trial_seconds) {
                    return Ok(());
                }
                self.try_batch(batch)?;
            }
            barren_generations = if self.timed.first().copied() == best { barren_generations + 1 } else { 0 };
            let children = FEWEST_CHILDREN.max(self.budget.cores);
            generation = std::iter::from_fn(|| self.breed()).take(children).collect();
        }
        Ok(())
    }

    /// Whether that many seconds would still leave time for the final race.
    fn has_time_for(&self, seconds: f64) -> bool {
        let Some(best) = self.timed.first() else { return true };
        let final_race = (2 * FINAL_ROUNDS * SAMPLES_PER_ROUND) as f64 * RUNS_PER_SAMPLE * best.median;
        let reserved = final_race.min(MOST_FOR_FINAL * self.budget.seconds);
        (self.budget.clock)() + seconds + reserved < self.budget.seconds
    }

    fn try_batch(&mut self, batch: &[usize]) -> Result<()> {
        let start = (self.budget.clock)();
        self.bench.compile(batch);
        self.compile_seconds = (self.budget.clock)() - start;
        for &at in batch {
            if !self.has_time_for(self.trial_seconds) {
                break;
            }
            let start = (self.budget.clock)();
            let outcome = match self.median_seconds(at) {
                Ok(median) => Ok(median),
                Err(Failure::Candidate(reason)) => Err(reason),
                Err(Failure::Device(error)) => {
                    (self.report)(Trial { kernel: self.names[at].clone(), outcome: Err(error.to_string()) });
                    return Err(error);
                }
            };
            self.trial_seconds = (self.budget.clock)() - start;
            if let Ok(median) = outcome {
                self.timed.push(Timed { at, median });
                self.timed.sort_by(|a, b| a.median.total_cmp(&b.median));
            }
            (self.report)(Trial { kernel: self.names[at].clone(), outcome: outcome.map(Duration::from_secs_f64) });
        }
        Ok(())
    }

    fn median_seconds(&mut self, at: usize) -> Result<f64, Failure> {
        self.bench.admit(at)?;
        let mut seconds = self.bench.time(at, 1)?;
        if self.timed.first().is_none_or(|best| seconds[0] < FAR_BEHIND * best.median) {
            seconds.extend(self.bench.time(at, SAMPLES - 1)?);
        }
        Ok(Quartiles::of(seconds).median)
    }

    /// Crosses the best with another parent, and takes the untried candidate nearest to that: the distance is its mutation.
    fn breed(&mut self) -> Option<usize> {
        let mut wanted = BTreeSet::new();
        if let Some(best) = self.timed.first() {
            let mate = self.timed[self.random.usize(..PARENTS.min(self.timed.len()))];
            let best = genes(&self.names[best.at]);
            let mate = genes(&self.names[mate.at]);
            wanted.extend(best.intersection(&mate));
            wanted.extend(best.symmetric_difference(&mate).filter(|_| self.random.bool()));
        }
        let distance = |&place: &usize| genes(&self.names[self.untried[place]]).symmetric_difference(&wanted).count();
        let nearest = (0..self.untried.len()).min_by_key(distance)?;
        Some(self.untried.remove(nearest))
    }

    /// The fastest replaces the cost model's choice only if it leads clearly when they take turns.
    fn final_race(&mut self) -> Result<Option<Winner>> {
        let Some(incumbent) = self.timed.iter().map(|timed| timed.at).min() else { return Ok(None) };
        let challenger = self.timed[0].at;
        let unchanged = Ok(Some(Winner { at: incumbent, speedup: 1.0 }));
        if challenger == incumbent {
            return unchanged;
        }
        let mut times = [Vec::new(), Vec::new()];
        let mut round_seconds = 0.0;
        for round in 0..FINAL_ROUNDS {
            let start = (self.budget.clock)();
            if round > 0 && start + round_seconds > self.budget.seconds {
                break;
            }
            for (at, seconds) in [incumbent, challenger].into_iter().zip(&mut times) {
                match self.bench.time(at, SAMPLES_PER_ROUND) {
                    Ok(samples) => seconds.extend(samples),
                    Err(Failure::Candidate(_)) => return unchanged,
                    Err(Failure::Device(error)) => return Err(error),
                }
            }
            round_seconds = (self.budget.clock)() - start;
        }
        let [old, new] = times.map(Quartiles::of);
        if new.upper < old.lower && old.median > LEAST_LEAD * new.median {
            return Ok(Some(Winner { at: challenger, speedup: old.median / new.median }));
        }
        unchanged
    }
}

struct Quartiles {
    lower: f64,
    median: f64,
    upper: f64,
}

impl Quartiles {
    fn of(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        let last = seconds.len() - 1;
        Self { lower: seconds[last / 4], median: seconds[last / 2], upper: seconds[last - last / 4] }
    }
}

/// A name's parts are its settings, and each side of a tile is one.
fn genes(name: &str) -> BTreeSet<(usize, &str)> {
    name.split('_').flat_map(|part| part.split('x').enumerate()).collect()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use flashcore_runtime::Mistake;
    use flashcore_runtime::check::invalid;

    use super::*;

    const COMPILE_SECONDS: f64 = 100.0;

    /// Candidates with made-up times, on a clock that only they advance.
    #[derive(Default)]
    struct Setting {
        times: Vec<f64>,
        names: Option<Vec<String>>,
        noise: f64,
        wrong: Vec<usize>,
        faulting: Option<usize>,
        budget: Option<f64>,
    }

    struct Made<'a> {
        setting: &'a Setting,
        clock: &'a Cell<f64>,
        samples: Vec<usize>,
        random: fastrand::Rng,
    }

    impl Bench for Made<'_> {
        fn compile(&mut self, _: &[usize]) {
            self.clock.set(self.clock.get() + COMPILE_SECONDS);
        }

        fn admit(&mut self, at: usize) -> Result<(), Failure> {
            if self.setting.faulting == Some(at) {
                return Err(Failure::Device(invalid(Mistake::Device, "device", "one that works", "a fault")));
            }
            if self.setting.wrong.contains(&at) { Err(Failure::Candidate("wrong".into())) } else { Ok(()) }
        }

        fn time(&mut self, at: usize, samples: usize) -> Result<Vec<f64>, Failure> {
            let Setting { times, noise, wrong, .. } = self.setting;
            assert!(!wrong.contains(&at), "a wrong kernel was timed");
            self.samples[at] += samples;
            self.clock.set(self.clock.get() + samples as f64 * times[at]);
            Ok((0..samples).map(|_| times[at] * (1.0 + noise * self.random.f64())).collect())
        }
    }

    struct Outcome {
        found: Result<Option<Winner>>,
        trials: usize,
        samples: Vec<usize>,
        seconds: f64,
    }

    impl Setting {
        fn of(times: &[f64]) -> Self {
            Self { times: times.to_vec(), ..Self::default() }
        }

        fn search(&self) -> Outcome {
            let count = self.times.len();
            let names = self.names.clone().unwrap_or_else(|| (0..count).map(|at| format!("kernel_{at}")).collect());
            let clock = &Cell::new(0.0);
            let mut bench = Made { setting: self, clock, samples: vec![0; count], random: fastrand::Rng::with_seed(1) };
            let budget = Budget { seconds: self.budget.unwrap_or(f64::INFINITY), clock: || clock.get(), cores: 2 };
            let mut trials = 0;
            let found = search(&names, &mut bench, budget, &mut |_| trials += 1);
            Outcome { found, trials, samples: bench.samples, seconds: clock.get() }
        }

        fn winner(&self) -> (usize, f64) {
            let Winner { at, speedup } = self.search().found.unwrap().unwrap();
            (at, speedup)
        }
    }

    #[test]
    fn a_wrong_kernel_never_wins() {
        assert_eq!(Setting { wrong: vec![1], ..Setting::of(&[4.0, 1.0, 2.0]) }.winner(), (2, 2.0));
        assert_eq!(Setting { wrong: vec![0], ..Setting::of(&[1.0, 3.0, 4.0]) }.winner(), (1, 1.0));
        let all_wrong = Setting { wrong: (0..10).collect(), ..Setting::of(&[1.0; 10]) }.search();
        assert_eq!(all_wrong.found.unwrap(), None);
        assert_eq!(all_wrong.trials, 10);
    }

    #[test]
    fn a_fault_of_the_device_ends_the_search_with_no_winner() {
        let outcome = Setting { faulting: Some(1), ..Setting::of(&[1.0; 5]) }.search();
        assert!(outcome.found.is_err());
        assert_eq!(outcome.trials, 2);
    }

    #[test]
    fn a_lead_within_the_noise_does_not_count() {
        assert_eq!(Setting::of(&[1.0, 0.99]).winner(), (0, 1.0));
        assert_eq!(Setting { noise: 0.5, ..Setting::of(&[1.0, 0.95]) }.winner(), (0, 1.0));
        assert_eq!(Setting { noise: 0.01, ..Setting::of(&[1.0, 0.95]) }.winner().0, 1);
    }

    #[test]
    fn a_kernel_far_behind_gets_one_sample() {
        assert_eq!(Setting::of(&[1.0, 100.0]).search().samples, [SAMPLES, 1]);
    }

    #[test]
    fn without_time_only_the_models_choice_is_tried() {
        let outcome = Setting { budget: Some(0.0), ..Setting::of(&[2.0, 1.0, 1.0, 1.0, 1.0]) }.search();
        assert_eq!(outcome.found.unwrap(), Some(Winner { at: 0, speedup: 1.0 }));
        assert_eq!(outcome.trials, 1);
    }

    #[test]
    fn compiling_and_the_final_race_stay_within_the_budget() {
        let times: Vec<f64> = (0..60).map(|at| 1.0 - 0.01 * f64::from(at)).collect();
        for budget in (2..30).map(|batches| 77.0 * f64::from(batches)) {
            let outcome = Setting { budget: Some(budget), ..Setting::of(&times) }.search();
            assert!(outcome.seconds <= budget, "{} of {budget}", outcome.seconds);
            assert!(outcome.seconds > 0.7 * budget - 1.2 * COMPILE_SECONDS, "{} of {budget}", outcome.seconds);
        }
    }

    #[test]
    fn evolution_combines_settings_that_the_model_ranks_far_down() {
        // Each of five settings helps a little, a sixth hurts, and the model prefers the fewest.
        let mut sets: Vec<u32> = (0..64).collect();
        sets.sort_by_key(|set| set.count_ones());
        let name = |set: &u32| {
            (0..6).filter(|bit| set >> bit & 1 == 1).fold("k".to_owned(), |name, bit| format!("{name}_s{bit}"))
        };
        let time = |set: &u32| 0.9_f64.powi((set & 31).count_ones() as i32) * f64::from(1 + set / 32);
        let times: Vec<f64> = sets.iter().map(time).collect();
        let outcome = Setting { names: Some(sets.iter().map(name).collect()), ..Setting::of(&times) }.search();
        assert_eq!(sets[outcome.found.unwrap().unwrap().at], 31);
        assert!(outcome.trials < 48, "{} trials", outcome.trials);
    }
}
