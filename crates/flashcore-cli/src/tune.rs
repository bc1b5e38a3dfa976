//! `flashcore tune`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use flashcore_api::{Tuner, TuningReport};
use indicatif::{ProgressBar, ProgressFinish};

use crate::common::{DeviceOptions, note};
use crate::{attention, spmm};

/// Find and save the fastest kernel for inputs like these, or move tunings between machines
#[derive(clap::Subcommand)]
pub enum Arguments {
    /// Tune attention, or with --backward its backward pass
    Attention {
        #[command(flatten)]
        problem: attention::Problem,
        #[command(flatten)]
        search: Search,
    },
    /// Tune a sparse product
    Spmm {
        #[command(flatten)]
        problem: spmm::Problem,
        #[command(flatten)]
        search: Search,
    },
    /// Write this machine's tunings to a file
    Export { file: PathBuf },
    /// Add the tunings of an exported file to this machine's
    Import { file: PathBuf },
}

#[derive(clap::Args)]
pub struct Search {
    /// Search for about this long
    #[arg(long, default_value = "30")]
    seconds: u32,
    #[command(flatten)]
    device: DeviceOptions,
}

impl Search {
    fn tuner(&self) -> Tuner<'static> {
        let bar = ProgressBar::new(self.seconds.into()).with_finish(ProgressFinish::AndClear);
        Tuner::within(Duration::from_secs(self.seconds.into())).on_trial(move |trial| {
            bar.suspend(|| note(trial));
            bar.set_position(bar.elapsed().as_secs());
        })
    }
}

fn saved(report: TuningReport) -> Result<String> {
    ensure!(report.unsaved.is_none(), "{report}");
    Ok(report.to_string())
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        match self {
            Self::Attention { problem, search } => {
                let device = search.device.open()?;
                let loaded = problem.load(&device)?;
                let inputs = problem.inputs(&loaded.tensors)?;
                if !problem.backward {
                    return saved(loaded.attention.tune(&device, inputs, search.tuner())?);
                }
                let output = loaded.attention.run(&device, inputs)?;
                let inputs = attention::Upstream::of(&loaded)?.inputs(inputs, &output);
                saved(loaded.attention.tune_backward(&device, inputs, search.tuner())?)
            }
            Self::Spmm { problem, search } => {
                let device = search.device.open()?;
                let loaded = problem.load(&device)?;
                saved(loaded.matmul.tune(&device, (&loaded.a, &loaded.b), search.tuner())?)
            }
            Self::Export { file } => Ok(format!("{} tunings exported", Tuner::export(file)?)),
            Self::Import { file } => Ok(format!("{} tunings imported", Tuner::import(file)?)),
        }
    }
}
