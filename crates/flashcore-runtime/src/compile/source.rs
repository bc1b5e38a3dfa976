//! A kernel's source text and its compile-time configuration.

use std::borrow::Cow;
use std::fmt::Display;
use std::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};

use crate::check::invalid;
use crate::{DType, Mistake, Result};

/// An embedded file: the name that `#include` knows it by, and its text.
#[derive(Clone, Copy, Debug)]
pub struct File(pub &'static str, pub &'static str);

/// Embeds a file of the calling crate's `cuda` folder.
#[macro_export]
macro_rules! cuda_file {
    ($name:literal) => {
        $crate::compile::File($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $name)))
    };
}

const SHARED_HEADERS: &[File] = &[
    cuda_file!("flashcore/common.cuh"),
    cuda_file!("flashcore/mma.cuh"),
    cuda_file!("flashcore/operand.cuh"),
    cuda_file!("flashcore/pipeline.cuh"),
    cuda_file!("flashcore/shared_memory.cuh"),
    cuda_file!("flashcore/tma.cuh"),
    cuda_file!("flashcore/wgmma.cuh"),
];

/// The start of the SHA-256 of some texts, in hexadecimal.
pub(super) fn digest<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let hash = texts.fold(Sha256::new(), |hash, text| hash.chain_update(text).chain_update([0]));
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Tells one version of an operation's kernels from another.
pub fn fingerprint(files: &[File]) -> String {
    digest(files.iter().chain(SHARED_HEADERS).map(|file| file.1).chain([env!("CARGO_PKG_VERSION")]))[..12].into()
}

/// One kernel in one configuration. It is named as its file, and reads its settings from `config.cuh`.
///
/// It prints as one line, which is how a list of kernels for an ahead-of-time pack names it.
#[derive(Clone, Debug)]
pub struct Source {
    entry: &'static str,
    files: &'static [File],
    /// Each is `name=value`, `Name=type` or `wgmma=type/columns`.
    settings: Vec<String>,
    /// Threads in a block: `Config::threads`.
    pub threads: u32,
    /// Dynamic shared memory for a block: `Config::shared_bytes`.
    pub shared_bytes: u32,
}

// Names are unique, and a plan should not have to hash kilobytes of text.
impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        (self.entry, &self.settings) == (other.entry, &other.settings)
    }
}

impl Eq for Source {}

impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.entry, &self.settings).hash(state);
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.entry, self.settings.join(" "))
    }
}

impl Source {
    /// A kernel whose one parameter has the layout of `Params`; it checks that against `Config::params_bytes`.
    pub fn new<Params>(entry: &'static str, files: &'static [File], threads: usize, shared_bytes: usize) -> Self {
        Self { entry, files, settings: Vec::new(), threads: threads as u32, shared_bytes: shared_bytes as u32 }
            .set("threads", threads)
            .set("shared_bytes", shared_bytes)
            .set("params_bytes", size_of::<Params>())
    }

    /// Reads back what a source printed, for compiling. Its kernel is among one of the lists of files.
    pub fn parse(line: &str, crates: &[&'static [File]]) -> Result<Self> {
        let mut words = line.split_whitespace();
        let (name, settings) = (words.next().unwrap_or_default(), words.map(String::from).collect::<Vec<_>>());
        let entry_in = |files: &'static [File]| {
            Some((files.iter().filter_map(|file| file.0.strip_suffix(".cu")).find(|&entry| entry == name)?, files))
        };
        let is_plain =
            |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_/".contains(c));
        let well_formed = settings
            .iter()
            .all(|setting| setting.split_once('=').is_some_and(|(name, value)| is_plain(name) && is_plain(value)));
        match crates.iter().copied().find_map(entry_in).filter(|_| well_formed) {
            Some((entry, files)) => Ok(Self { entry, files, settings, threads: 0, shared_bytes: 0 }),
            None => Err(invalid(
                Mistake::Value,
                "entry",
                "a kernel's name and its name=value settings",
                format!("{line:?}"),
            )),
        }
    }

    /// Adds an integer or boolean constant to `Config`.
    pub fn set(mut self, name: &str, value: impl Display) -> Self {
        let setting = format!("{name}={value}");
        if !self.settings.contains(&setting) {
            self.settings.push(setting);
        }
        self
    }

    /// Adds a type to `Config`. Its name starts with a capital.
    pub fn set_type(self, name: &str, dtype: DType) -> Self {
        // C++'s `bool` may hold only 0 or 1.
        if dtype == DType::Bool { self.set(name, "u8") } else { self.set(name, dtype) }
    }

    /// Groups its blocks into clusters: `Config::cluster_blocks`, and `CLUSTER_DIMS` for its declaration.
    pub fn with_cluster(self, blocks: usize) -> Self {
        self.set("cluster_blocks", blocks)
    }

    /// Launches it before the last kernel in its stream has ended, if `early`: `Config::early_start`.
    pub fn with_early_start(self, early: bool) -> Self {
        self.set("early_start", early)
    }

    pub(crate) fn starts_early(&self) -> bool {
        self.settings.iter().any(|setting| setting == "early_start=true")
    }

    /// Provides `Wgmma<dtype, columns>`.
    pub fn with_wgmma(self, dtype: DType, columns: usize) -> Self {
        self.set("wgmma", format_args!("{dtype}/{columns}"))
    }

    /// The kernel's name.
    pub fn entry(&self) -> &'static str {
        self.entry
    }

    /// The name and text of every file, the main one first.
    pub(super) fn files(&self) -> Vec<(&'static str, Cow<'static, str>)> {
        let (mut members, mut shapes, mut cluster) = (String::new(), String::new(), String::new());
        for (name, value) in self.settings.iter().filter_map(|setting| setting.split_once('=')) {
            match value.split_once('/').and_then(|(dtype, columns)| Some((dtype, columns.parse::<u16>().ok()?))) {
                Some((dtype, columns)) => shapes += &super::wgmma::wrapper(dtype, columns.into()),
                None if name.starts_with(char::is_uppercase) => members += &format!("    using {name} = {value};\n"),
                None => members += &format!("    static constexpr auto {name} = {value};\n"),
            }
            if name == "cluster_blocks" && value != "1" {
                cluster = format!("__cluster_dims__({value})");
            }
        }
        let config = format!(
            "#pragma once\n#include \"flashcore/common.cuh\"\n#define CLUSTER_DIMS {cluster}\nstruct Config {{\n{members}}};\n"
        );
        let main = self.files.iter().filter(|file| file.0.strip_suffix(".cu") == Some(self.entry));
        (main.chain(self.files.iter().filter(|file| file.0.ends_with(".cuh"))).chain(SHARED_HEADERS))
            .map(|&File(name, text)| (name, text.into()))
            .chain([("config.cuh", config.into()), ("flashcore/wgmma_shapes.cuh", shapes.into())])
            .collect()
    }
}
