//! Compiles kernels on all cores, and can note what each one costs.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use flashcore_runtime::compile::{Nvrtc, Source, Target, compile, in_parallel};

/// Fills the kernel cache.
#[derive(Default)]
pub struct Compiler {
    /// The processor seconds of each kernel's first compilation, if they are wanted.
    seconds: Option<Mutex<HashMap<(Source, Target), f64>>>,
}

/// The processor time of this thread, which unlike the clock's does not depend on the machine's load. Only Linux has it.
fn thread_seconds() -> Option<f64> {
    let statistics = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    Some(statistics.split_whitespace().next()?.parse::<f64>().ok()? * 1e-9)
}

impl Compiler {
    /// One that notes times. They mean something only if the cache starts empty.
    pub fn timed() -> Result<Self> {
        // Loading the library is no kernel's cost.
        Nvrtc::get()?;
        Ok(Self { seconds: Some(Mutex::default()) })
    }

    /// Compiles each distinct source once.
    pub fn compile_all(&self, sources: impl IntoIterator<Item = Source>, target: Target) -> Result<()> {
        Ok(in_parallel(sources, |source| {
            let start = thread_seconds();
            compile(source, target)?;
            if let (Some(seconds), Some(start), Some(end)) = (&self.seconds, start, thread_seconds()) {
                let mut seconds = seconds.lock().unwrap_or_else(PoisonError::into_inner);
                seconds.entry((source.clone(), target)).or_insert(end - start);
            }
            Ok(())
        })?)
    }

    /// What compiling `source` took.
    pub fn seconds(&self, source: &Source, target: Target) -> Option<f64> {
        self.seconds.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner).get(&(source.clone(), target)).copied()
    }
}
