//! A kernel's source text and its compile-time configuration.

use std::borrow::Cow;
use std::fmt::Display;
use std::hash::{Hash, Hasher};

use super::files::{File, Folder, SHARED_FILES};
use super::layout::{DeviceLayout, Layout};
use crate::check::invalid;
use crate::{DType, Format, Mistake, Result};

const LIST: &str = "list_";

/// One kernel in one configuration. It is named as its file, and reads its settings from `config.cuh`.
///
/// It prints as one line, which is how a list of kernels for an ahead-of-time pack names it.
#[derive(Clone, Debug)]
pub struct Source {
    entry: &'static str,
    files: &'static Folder,
    /// That of its parameter in Rust. A source that was read from a list has none.
    layout: Option<&'static Layout>,
    /// Each is `name=value`, `name=list_1_2`, `Name=type` or `wgmma=type/columns`.
    settings: Vec<String>,
    /// Threads in a block: `Config::threads`.
    pub threads: u32,
    /// Dynamic shared memory for a block: `Config::shared_bytes`.
    pub shared_bytes: u32,
}

/// Equal sources compile to the same kernel.
impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        let same_files = || std::ptr::eq(self.files, other.files) || self.files == other.files;
        self.entry == other.entry && self.settings == other.settings && same_files()
    }
}

impl Eq for Source {}

/// It leaves out the files, so that a plan does not have to hash kilobytes of text.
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
    /// A kernel whose one parameter is `Params`. It does not compile unless CUDA gives that the same layout.
    pub fn new<Params: DeviceLayout>(
        entry: &'static str,
        files: &'static Folder,
        threads: usize,
        shared_bytes: usize,
    ) -> Self {
        let layout = Some(Params::LAYOUT);
        Self { entry, files, layout, settings: Vec::new(), threads: threads as u32, shared_bytes: shared_bytes as u32 }
            .set("threads", threads)
            .set("shared_bytes", shared_bytes)
    }

    /// Reads back what a source printed, for compiling. Its kernel is in one of the folders.
    pub fn parse(line: &str, crates: &[&'static Folder]) -> Result<Self> {
        let mut words = line.split_whitespace();
        let name = words.next().unwrap_or_default();
        let settings: Vec<String> = words.map(String::from).collect();
        if settings.iter().all(|setting| is_well_formed(setting)) {
            for &files in crates {
                if let Some(entry) = File::all_in(files).iter().filter_map(File::kernel).find(|&entry| entry == name) {
                    return Ok(Self { entry, files, layout: None, settings, threads: 0, shared_bytes: 0 });
                }
            }
        }
        Err(invalid(Mistake::Value, "entry", "a kernel's name and its name=value settings", format!("{line:?}")))
    }

    /// Adds an integer or boolean constant to `Config`.
    pub fn set(mut self, name: &str, value: impl Display) -> Self {
        let setting = format!("{name}={value}");
        if !self.settings.contains(&setting) {
            self.settings.push(setting);
        }
        self
    }

    /// Adds one or more numbers to `Config`, as a constant function of their index.
    pub fn set_list(self, name: &str, values: impl IntoIterator<Item = u32>) -> Self {
        let numbers: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
        self.set(name, format_args!("{LIST}{}", numbers.join("_")))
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

    /// Gives it a programmatic dependent launch if `pdl`, so that it starts before the last kernel in its stream has
    /// ended: `Config::pdl`.
    pub fn with_pdl(self, pdl: bool) -> Self {
        self.set("pdl", pdl)
    }

    pub(crate) fn uses_pdl(&self) -> bool {
        self.setting("pdl") == Some("true")
    }

    /// Gives the registers that `setmaxnreg` moves between its warps: `Config::producer_registers` for each thread of
    /// one warpgroup, and `Config::consumer_registers` for all others. Loading it checks that there are that many.
    pub fn with_register_split(self, producer: usize, consumer: usize) -> Self {
        self.set("producer_registers", producer).set("consumer_registers", consumer)
    }

    /// The registers that each thread must start with, if it moves any. A block with no whole warpgroup for its
    /// producer moves none, nor does one that gives both as many.
    pub fn needed_registers(&self) -> Option<usize> {
        const WARPGROUP: usize = 128;
        let number = |name| self.setting(name)?.parse::<usize>().ok();
        let threads = number("threads").filter(|threads| threads.is_multiple_of(WARPGROUP))?;
        let warpgroups = threads / WARPGROUP;
        let producer = number("producer_registers")?;
        let consumer = number("consumer_registers").filter(|&consumer| consumer != producer)?;
        Some((producer + (warpgroups - 1) * consumer).div_ceil(warpgroups))
    }

    /// Provides `Wgmma<format, columns>`, for a type of 8 or 16 bits.
    pub fn with_wgmma(self, format: impl Into<Format>, columns: usize) -> Self {
        self.set("wgmma", format_args!("{}/{columns}", format.into()))
    }

    /// The kernel's name.
    pub fn entry(&self) -> &'static str {
        self.entry
    }

    /// The value that `name` was set to.
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find_map(|setting| setting.strip_prefix(name)?.strip_prefix('='))
    }

    /// The name and text of every file that it is compiled from, the main one first.
    pub(super) fn files(&self) -> Result<Vec<(&'static str, Cow<'static, str>)>> {
        let mut files = Vec::new();
        let own = File::all_in(self.files);
        let shared = File::all_in(SHARED_FILES);
        for main in own.iter().filter(|file| file.kernel() == Some(self.entry)) {
            files.push((main.0, main.text()?));
        }
        files.push(("config.cuh", self.config().into()));
        files.push(("flashcore/wgmma_shapes.cuh", self.wgmma_wrappers().into()));
        // Only what is included goes in, so that an edit to another kernel's header does not cost a compilation.
        let mut scanned = 0;
        while let Some((_, text)) = files.get(scanned) {
            let is_included = |header: &&File| text.contains(&format!("#include \"{}\"", header.0));
            let headers: Vec<_> = own.iter().chain(&shared).filter(is_included).collect();
            for header in headers {
                if files.iter().all(|(name, _)| *name != header.0) {
                    files.push((header.0, header.text()?));
                }
            }
            scanned += 1;
        }
        Ok(files)
    }

    /// The same, with the assertions of its parameter's layout at the end of the main file.
    pub(super) fn checked_files(&self) -> Result<Vec<(&'static str, Cow<'static, str>)>> {
        let mut files = self.files()?;
        if let Some(layout) = self.layout {
            files[0].1.to_mut().push_str(&layout.assertions(self.entry));
        }
        Ok(files)
    }

    fn config(&self) -> String {
        let mut members = String::new();
        for (name, value) in self.settings.iter().filter_map(|setting| setting.split_once('=')) {
            if name.starts_with(char::is_uppercase) {
                members += &format!("    using {name} = {value};\n");
            } else if let Some(numbers) = value.strip_prefix(LIST) {
                let list = format!("constexpr u32 list[] = {{{}}};", numbers.replace('_', ", "));
                members += &format!("    static constexpr u32 {name}(int index) {{ {list} return list[index]; }}\n");
            } else if name != "wgmma" {
                members += &format!("    static constexpr auto {name} = {value};\n");
            }
        }
        let cluster = match self.setting("cluster_blocks") {
            None | Some("1") => String::new(),
            Some(blocks) => format!("__cluster_dims__({blocks})"),
        };
        let start = format!("#pragma once\n#include \"flashcore/common.cuh\"\n#define CLUSTER_DIMS {cluster}");
        format!("{start}\nstruct Config {{\n{members}}};\n")
    }

    fn wgmma_wrappers(&self) -> String {
        let mut wrappers = String::new();
        for shape in self.settings.iter().filter_map(|setting| setting.strip_prefix("wgmma=")) {
            if let Some((dtype, columns)) = shape.split_once('/')
                && let Ok(columns) = columns.parse::<u16>()
            {
                wrappers += &super::wgmma::wrapper(dtype, columns.into());
            }
        }
        wrappers
    }
}

/// Whether a user's `name=value` is free of anything that could be code.
fn is_well_formed(setting: &str) -> bool {
    let is_plain = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    match setting.split_once('=') {
        Some(("wgmma", shape)) => shape.split('/').all(is_plain),
        Some((name, value)) => is_plain(name) && is_plain(value),
        None => false,
    }
}
