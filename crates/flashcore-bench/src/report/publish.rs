//! Reads and merges runs, and puts their figures into `docs/performance.md`.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use flashcore_runtime::compile::replace_file;
use serde::Deserialize;
use zip::ZipArchive;
use zip::result::ZipError;

use super::markdown::{overview, summary};
use super::ratios;
use super::table::escape;
use crate::results::{Kind, Results};

/// Where a CPU's hundreds of rows go, beside the page that sums them up.
const CPU_ROWS: &str = "cpu-results.md";
/// Far more than any run writes. A damaged archive may claim any size.
const MAX_MEMBER_BYTES: u64 = 64 << 20;
/// When a kernel is broken, hundreds of steps fail alike. A borrowed machine may show only the end of the output.
const SHOWN_FAILURES: usize = 20;
const SHOWN_CHARACTERS: usize = 200;

/// One of a bundle's steps.
#[derive(Deserialize)]
struct Step {
    name: String,
    outcome: String,
    /// The end of its output.
    #[serde(default)]
    log: String,
}

impl Step {
    fn has_failed(&self) -> bool {
        !["passed", "skipped"].contains(&self.outcome.as_str())
    }

    /// The first line that speaks of an error, or else the last.
    fn reason(&self) -> String {
        let lines = self.log.lines().map(str::trim).filter(|line| !line.is_empty());
        let error = lines.clone().find(|line| line.contains("Error: ") || line.contains("error: "));
        error.or(lines.clone().next_back()).unwrap_or_default().chars().take(SHOWN_CHARACTERS).collect()
    }
}

/// What some files of results, or archives of the bundle, hold between them.
#[derive(Default)]
pub struct Findings {
    /// `None` if no run came as far as a race.
    results: Option<Results>,
    /// The text of each tuning table, the earliest first.
    pub tunings: Vec<String>,
    /// By name.
    steps: BTreeMap<String, Step>,
}

fn member(archive: &mut ZipArchive<Cursor<Vec<u8>>>, name: &str) -> Result<Option<String>> {
    let file = match archive.by_name(name) {
        Err(ZipError::FileNotFound) => return Ok(None),
        file => file.context(name.to_owned())?,
    };
    let mut text = String::new();
    file.take(MAX_MEMBER_BYTES).read_to_string(&mut text).context(name.to_owned())?;
    Ok(Some(text))
}

impl Findings {
    /// Reads each `results.json` or archive in turn. Where two ran the same race or step, the later one stands.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut findings = Self::default();
        for path in paths {
            findings.add_file(path).with_context(|| path.display().to_string())?;
        }
        Ok(findings)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let bytes = std::fs::read(path)?;
        if !bytes.starts_with(b"PK") {
            return self.add_results(Results::parse(&bytes)?);
        }
        let mut archive = ZipArchive::new(Cursor::new(bytes))?;
        let steps =
            member(&mut archive, "steps.json")?.context("not an archive of the bundle: it has no steps.json")?;
        for step in serde_json::from_str::<Vec<Step>>(&steps).context("steps.json")? {
            if step.outcome != "skipped" || !self.steps.contains_key(&step.name) {
                self.steps.insert(step.name.clone(), step);
            }
        }
        self.tunings.extend(member(&mut archive, "tuning.tsv")?);
        if let Some(text) = member(&mut archive, "results.json")? {
            self.add_results(Results::parse(text.as_bytes()).context("results.json")?)?;
        }
        Ok(())
    }

    fn add_results(&mut self, mut later: Results) -> Result<()> {
        if let Some(earlier) = &mut self.results {
            return earlier.merge(later);
        }
        later.sort()?;
        self.results = Some(later);
        Ok(())
    }

    /// The races of all runs.
    pub fn results(&self) -> Option<&Results> {
        self.results.as_ref()
    }

    /// Its tables, and then what became of the bundle's steps.
    pub fn report(&self) -> String {
        let mut text = self.results.as_ref().map(summary).unwrap_or_default();
        if self.steps.is_empty() {
            return text;
        }
        let count = |outcome: &str| self.steps.values().filter(|step| step.outcome == outcome).count();
        let failed: Vec<&Step> = self.steps.values().filter(|step| step.has_failed()).collect();
        text += &format!(
            "\nOf the bundle's {} steps, {} passed, {} failed and {} were skipped.\n\n",
            self.steps.len(),
            count("passed"),
            failed.len(),
            count("skipped"),
        );
        for step in failed.iter().take(SHOWN_FAILURES) {
            text += &format!("- {}\n", escape(&format!("{}: {}. {}", step.name, step.outcome, step.reason())));
        }
        if failed.len() > SHOWN_FAILURES {
            text += &format!("- {} more are in the archive's steps.json.\n", failed.len() - SHOWN_FAILURES);
        }
        text
    }

    /// Replaces what stands between the page's markers for this kind of device.
    pub fn publish(&self, page: &Path) -> Result<()> {
        let raced = self.results.as_ref().filter(|results| !results.races.is_empty());
        let results = raced.context("this run finished no race, and has no figures to publish")?;
        let kind = match results.machine.kind {
            Kind::Cpu => "cpu",
            Kind::Gpu => "gpu",
            Kind::Emulator => bail!("this run was on the emulator, and has no figures to publish"),
        };
        let start = format!("<!-- {kind} figures -->");
        let end = format!("<!-- end of {kind} figures -->");
        let text = std::fs::read_to_string(page).with_context(|| page.display().to_string())?;
        let (before, rest) = text.split_once(&start).with_context(|| format!("{} lacks {start}", page.display()))?;
        let (_, after) = rest.split_once(&end).with_context(|| format!("{} lacks {end}", page.display()))?;
        let mut figures = self.report();
        if results.machine.kind == Kind::Cpu {
            let heading =
                "# CPU results\n\nEach case behind the [CPU figures](performance.md#cpu-figures). Times are medians.";
            replace_file(&page.with_file_name(CPU_ROWS), format!("{heading}\n\n{figures}").as_bytes())?;
            figures = format!("{}\nEach case is in [{CPU_ROWS}]({CPU_ROWS}).\n", overview(results));
        }
        if let Some(svg) = ratios::chart(results)? {
            let name = format!("{kind}-ratios.svg");
            replace_file(&page.with_file_name(&name), svg.as_bytes())?;
            figures += &format!("\n![Each case's speed over its best peer's]({name})\n");
        }
        Ok(replace_file(page, format!("{before}{start}\n{figures}{end}{after}").as_bytes())?)
    }
}
