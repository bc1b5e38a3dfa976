//! Talks to `peers.py`, which runs PyTorch, SciPy and the attention libraries in a process of its own.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};
use flashcore_api::{DType, Device, Tensor};
use flashcore_runtime::Backend;
use flashcore_sparse::files::{Array, Scalar, read_dense, write_sparse, write_tensors};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::inputs::POOL;
use crate::workload::Workload;

const SCRIPT: &str = include_str!("../python/peers.py");
const ONLY_AVX2: [(&str, &str); 3] =
    [("ATEN_CPU_CAPABILITY", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2"), ("MKL_ENABLE_INSTRUCTIONS", "AVX2")];

pub struct Python {
    child: Child,
    replies: BufReader<ChildStdout>,
    folder: tempfile::TempDir,
    pub versions: BTreeMap<String, String>,
}

impl Python {
    /// Starts `FLASHCORE_PYTHON`, or `python3`.
    pub fn start(device: &Device) -> Result<Self> {
        let (program, folder) =
            (std::env::var_os("FLASHCORE_PYTHON").unwrap_or("python3".into()), tempfile::tempdir()?);
        std::fs::write(folder.path().join("peers.py"), SCRIPT)?;
        let mut command = Command::new(&program);
        command.arg(folder.path().join("peers.py")).stdin(Stdio::piped()).stdout(Stdio::piped());
        if matches!(Backend::of(device), Backend::Cpu(cpu) if cpu.isas()[0].name() == "avx2") {
            command.envs(ONLY_AVX2);
        }
        let mut child = command.spawn().with_context(|| format!("{} does not start", program.display()))?;
        let replies = BufReader::new(child.stdout.take().context("it has no output")?);
        let mut python = Self { child, replies, folder, versions: BTreeMap::new() };
        let (place, threads) = match Backend::of(device) {
            Backend::Cpu(cpu) => ("cpu".into(), Some(cpu.threads())),
            Backend::Cuda(gpu) => (format!("cuda:{}", gpu.ordinal), None),
        };
        python.versions = python.ask(json!({"do": "start", "device": place, "threads": threads}))?;
        Ok(python)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: Value) -> Result<T> {
        let (mut line, ended) = (String::new(), "Python ended: do PyTorch, SciPy and safetensors import?");
        writeln!(self.child.stdin.as_mut().context(ended)?, "{request}").context(ended)?;
        self.replies.read_line(&mut line)?;
        let mut reply: Value = serde_json::from_str(&line).ok().context(ended)?;
        if let Some(failure) = reply["failure"].as_str() {
            bail!("{failure}");
        }
        Ok(serde_json::from_value(reply["value"].take())?)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Hands over a workload on the host, and returns the peers for it. Of a large tensor only its pool travels.
    pub fn load(&mut self, workload: &Workload, copies: usize) -> Result<Vec<String>> {
        let (mut pools, mut shapes, mut matrices) = (Vec::new(), BTreeMap::new(), Vec::new());
        for (&name, tensor) in &workload.tensors {
            let (bytes, size) = (tensor.to_bytes()?, tensor.dtype().size());
            let count = (bytes.len() / size).min(if tensor.dtype().is_float() { POOL } else { usize::MAX });
            pools.push((
                name,
                Array::of(&Tensor::from_bytes(&Device::cpu(), tensor.dtype(), &bytes[..count * size], &[count])?)?,
            ));
            shapes.insert(name, tensor.shape());
        }
        write_tensors(
            &self.file("pools.safetensors"),
            &pools.iter().map(|(name, pool)| (*name, pool)).collect::<Vec<_>>(),
        )?;
        for (at, matrix) in workload.matrices.iter().enumerate() {
            matrices.push(self.file(&format!("matrix{at}.safetensors")));
            write_sparse(&matrices[at], matrix, Scalar::from(workload.case.dtype))?;
        }
        let (case, pools) = (workload.case.operation, self.file("pools.safetensors"));
        self.ask(json!({"do": "load", "case": case, "pools": pools, "shapes": shapes, "matrices": matrices, "copies": copies}))
    }

    /// Sets a peer up. Returns what it chose, and its result.
    pub fn prepare(&mut self, name: &str, launches: usize) -> Result<(String, Vec<f32>)> {
        let path = self.file("out.safetensors");
        let detail = self.ask(json!({"do": "prepare", "name": name, "launches": launches, "out": path}))?;
        Ok((detail, read_dense(&path)?.to_device("out", &Device::cpu(), DType::F32)?.to_f32()?))
    }

    /// Seconds on the device, and for eager calls on a GPU.
    pub fn time(&mut self, name: &str, trials: usize) -> Result<[Vec<f64>; 2]> {
        self.ask(json!({"do": "time", "name": name, "trials": trials}))
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
