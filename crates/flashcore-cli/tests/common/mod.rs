//! Runs the command in a folder of small inputs.
#![allow(dead_code)]

use std::path::PathBuf;
use std::process::{Command, Output};

use flashcore_api::{DType, Device, Tensor};
use flashcore_sparse::files::{Array, read_tensors, write_tensors};

pub const SPMM: &str = "spmm a.mtx b.npy -o c.safetensors";
pub const ATTENTION: &str = "attention qkv.safetensors -o out.safetensors";
pub const PRODUCT: [f64; 4] = [1.0, 2.0, 15.0, 18.0];

pub struct Folder(pub tempfile::TempDir);

pub fn array(values: &[f32], shape: &[usize]) -> Array {
    Array::of(&Tensor::from_f32(&Device::cpu(), DType::F16, values, shape).unwrap()).unwrap()
}

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        std::fs::write(folder.path("a.mtx"), "%%MatrixMarket matrix coordinate real general\n2 3 2\n1 1 1\n2 3 3\n")
            .unwrap();
        write_tensors(&folder.path("b.npy"), &[("b", &array(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2]))]).unwrap();
        let (zeros, v) = (array(&[0.0; 2], &[1, 1, 2, 1]), array(&[2.0, 4.0], &[1, 1, 2, 1]));
        write_tensors(&folder.path("qkv.safetensors"), &[("q", &zeros), ("k", &zeros), ("v", &v)]).unwrap();
        for name in ["libcuda.so", "libcuda.so.1"] {
            std::os::unix::fs::symlink(flashcore_emulator::library_path().unwrap(), folder.path(name)).unwrap();
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The command on the emulator, with a cache of its own, after some words for the shell.
    pub fn command(&self, before: &str, arguments: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("{before} \"$0\" {arguments}"), env!("CARGO_BIN_EXE_flashcore")])
            .current_dir(&self.0);
        command.env("LD_LIBRARY_PATH", self.0.path()).env("FLASHCORE_CACHE", self.path("cache"));
        command
    }

    #[track_caller]
    pub fn succeeds(&self, before: &str, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(before, arguments).output().unwrap();
        assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
        String::from_utf8([stdout, stderr].concat()).unwrap()
    }

    /// Checks the status and the message, and that no file is left behind.
    #[track_caller]
    pub fn refuses(&self, before: &str, arguments: &str, code: i32, cause: &str) {
        let files =
            || std::fs::read_dir(&self.0).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_file()).count();
        let (count, output) = (files(), self.command(before, arguments).output().unwrap());
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && message.contains(cause),
            "{arguments}: {}: {message}",
            output.status
        );
        assert_eq!(files(), count);
    }

    pub fn values(&self, file: &str, name: &str) -> Vec<f64> {
        read_tensors(&self.path(file)).unwrap()[name].values().collect()
    }
}
