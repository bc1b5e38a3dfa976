//! Puts a run's figures into `docs/performance.md`, and its tunings into the table that ships.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::compile::replace_file;

use crate::markdown::{escape, summary};
use crate::results::Results;

const MAX_MEMBER_BYTES: u64 = 64 << 20;

/// What a file of results or a bundle's archive holds.
pub struct Findings {
    /// The races.
    pub results: Results,
    /// A tuning table.
    pub tunings: Option<String>,
    /// Each of a bundle's steps, and how it ended.
    steps: Vec<(String, String)>,
}

impl Findings {
    /// Reads `results.json`, or an archive that holds one.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
        if !bytes.starts_with(b"PK") {
            return Ok(Self { results: Results::read(path)?, tunings: None, steps: Vec::new() });
        }
        let mut archive =
            zip::ZipArchive::new(std::io::Cursor::new(bytes)).with_context(|| path.display().to_string())?;
        let mut member = |name: &str| {
            let mut text = String::new();
            archive
                .by_name(name)
                .map_err(anyhow::Error::from)
                .and_then(|file| Ok(file.take(MAX_MEMBER_BYTES).read_to_string(&mut text)?))
                .with_context(|| format!("{name} in {}", path.display()))?;
            anyhow::Ok(text)
        };
        let steps: Vec<serde_json::Value> = serde_json::from_str(&member("steps.json")?)?;
        let field = |step: &serde_json::Value, name: &str| step[name].as_str().unwrap_or_default().to_owned();
        let steps = steps.iter().map(|step| (field(step, "name"), field(step, "outcome"))).collect();
        Ok(Self {
            results: Results::parse(member("results.json")?.as_bytes())?,
            tunings: member("tuning.tsv").ok(),
            steps,
        })
    }

    /// Its tables, after what became of the bundle's steps.
    pub fn report(&self) -> String {
        let count = |outcome: &str| self.steps.iter().filter(|step| step.1 == outcome).count();
        let failed = self.steps.iter().filter(|step| !["passed", "skipped"].contains(&step.1.as_str()));
        let failed: String =
            failed.map(|(name, outcome)| format!("- {}: {}\n", escape(name), escape(outcome))).collect();
        let tally = format!(
            "\nOf the bundle's {} steps, {} passed and {} were skipped for lack of time.\n\n{failed}",
            self.steps.len(),
            count("passed"),
            count("skipped")
        );
        summary(&self.results) + if self.steps.is_empty() { "" } else { &tally }
    }

    /// Replaces what stands between the page's markers for this kind of device.
    pub fn publish(&self, page: &Path) -> Result<()> {
        let kind = &self.results.machine.kind;
        ensure!(["cpu", "gpu"].contains(&kind.as_str()), "this run was on the emulator, and has no figures to publish");
        ensure!(!self.results.races.is_empty(), "this run finished no race, and has no figures to publish");
        let (text, start, end) = (
            std::fs::read_to_string(page)?,
            format!("<!-- {kind} figures -->"),
            format!("<!-- end of {kind} figures -->"),
        );
        let parts = text.split_once(&start).and_then(|(before, rest)| Some((before, rest.split_once(&end)?.1)));
        let (before, after) = parts.with_context(|| format!("{} lacks {start} or {end}", page.display()))?;
        Ok(replace_file(page, format!("{before}{start}\n{}{end}{after}", self.report()).as_bytes())?)
    }
}
