//! A kernel's source text and its compile-time configuration.

use std::borrow::Cow;
use std::fmt::{Display, Write};

use crate::DType;

/// An embedded file: the name that `#include` knows it by, and its text.
#[derive(Clone, Copy, Debug, Eq)]
pub struct File(pub &'static str, pub &'static str);

// Names are unique, and a plan should not have to hash kilobytes of text.
impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl std::hash::Hash for File {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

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

/// One kernel in one configuration. The kernel is named as its file, and reads its settings from `config.cuh`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    main: File,
    headers: &'static [File],
    settings: String,
    wgmma_shapes: Vec<(DType, usize)>,
    /// Threads in a block: `Config::threads`.
    pub threads: u32,
    /// Dynamic shared memory for a block: `Config::shared_bytes`.
    pub shared_bytes: u32,
}

impl Source {
    /// A kernel whose one parameter has the layout of `Params`; it checks that against `Config::params_bytes`.
    pub fn new<Params>(main: File, headers: &'static [File], threads: usize, shared_bytes: usize) -> Self {
        let (threads, shared_bytes) = (threads as u32, shared_bytes as u32);
        Self { main, headers, settings: String::new(), wgmma_shapes: Vec::new(), threads, shared_bytes }
            .set("threads", threads)
            .set("shared_bytes", shared_bytes)
            .set("params_bytes", size_of::<Params>())
    }

    /// Adds an integer or boolean constant to `Config`.
    pub fn set(mut self, name: &str, value: impl Display) -> Self {
        writeln!(self.settings, "    static constexpr auto {name} = {value};").expect("a String takes any write");
        self
    }

    /// Adds a type to `Config`.
    pub fn set_type(mut self, name: &str, dtype: DType) -> Self {
        // C++'s `bool` may hold only 0 or 1.
        let dtype = if dtype == DType::Bool { "u8".into() } else { dtype.to_string() };
        writeln!(self.settings, "    using {name} = {dtype};").expect("a String takes any write");
        self
    }

    /// Groups its blocks into clusters: `Config::cluster_blocks`, and `CLUSTER_DIMS` for its declaration.
    pub fn with_cluster(mut self, blocks: usize) -> Self {
        let attribute = if blocks > 1 { format!("__cluster_dims__({blocks})") } else { String::new() };
        writeln!(self.settings, "#define CLUSTER_DIMS {attribute}").expect("a String takes any write");
        self.set("cluster_blocks", blocks)
    }

    /// Provides `Wgmma<dtype, columns>`.
    pub fn with_wgmma(mut self, dtype: DType, columns: usize) -> Self {
        if !self.wgmma_shapes.contains(&(dtype, columns)) {
            self.wgmma_shapes.push((dtype, columns));
        }
        self
    }

    /// The kernel's name.
    pub fn entry(&self) -> &'static str {
        self.main.0.trim_end_matches(".cu")
    }

    /// The name and text of every file, the main one first.
    pub(super) fn files(&self) -> Vec<(&'static str, Cow<'static, str>)> {
        let config =
            format!("#pragma once\n#include \"flashcore/common.cuh\"\nstruct Config {{\n{}}};\n", self.settings);
        let shapes = self.wgmma_shapes.iter().map(|&(dtype, columns)| super::wgmma::wrapper(dtype, columns)).collect();
        ([&self.main].into_iter().chain(self.headers).chain(SHARED_HEADERS))
            .map(|&File(name, text)| (name, text.into()))
            .chain([("config.cuh", config.into()), ("flashcore/wgmma_shapes.cuh", shapes)])
            .collect()
    }
}
