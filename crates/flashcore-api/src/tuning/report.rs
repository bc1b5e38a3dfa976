//! What a search tells its caller.

use std::time::Duration;

/// One configuration that the tuner has tried. [`Tuner`](crate::Tuner) has an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// Its name.
    pub kernel: String,
    /// Its median time, or why it is out of the race.
    pub outcome: Result<Duration, String>,
}

/// What a search found. [`Tuner`](crate::Tuner) has an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuningReport {
    /// The kernel that plans of this shape class now get.
    pub kernel: String,
    /// Its speed over that of the cost model's choice: 1 if they are the same.
    pub speedup: f64,
    /// All that was tried, in order.
    pub trials: Vec<Trial>,
    /// Why the result could not be saved, if so. It then holds for this process alone.
    pub unsaved: Option<String>,
}

impl std::fmt::Display for Trial {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.outcome {
            Ok(time) => write!(f, "{}: {time:.2?}", self.kernel),
            Err(reason) => write!(f, "{}: {reason}", self.kernel),
        }
    }
}

impl std::fmt::Display for TuningReport {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { kernel, speedup, trials, unsaved } = self;
        write!(f, "{kernel}, at {speedup:.2} times the speed of the cost model's choice, of {} tried", trials.len())?;
        match unsaved {
            Some(cause) => write!(f, "; not saved: {cause}"),
            None => Ok(()),
        }
    }
}
