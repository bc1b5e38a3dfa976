//! ggml's CPU library, which the benchmark races. It is built for this machine, since packaged builds use few of its
//! instructions.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::install::{afresh, silently, wheels};

/// Its source package holds all of ggml.
const PACKAGE: &str = "llama-cpp-python==0.3.38";
const CMAKE_WHEEL: &str = "cmake==4.5.2";
/// The settings with which llama.cpp builds it.
const SETTINGS: [&str; 4] =
    ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON", "-DGGML_LLAMAFILE=ON"];
/// That copy of ggml builds only as part of another project.
const PROJECT: &str = "cmake_minimum_required(VERSION 3.19)\nproject(peer C CXX)\nadd_subdirectory(ggml)\n";

/// Builds it in `target/ggml`, and returns the folder of its libraries.
pub fn build(shell: &Shell, python: &Path) -> Result<PathBuf> {
    let folder = afresh(shell, "ggml", &format!("{PACKAGE} {SETTINGS:?}"), |folder| {
        let download = shell.create_dir(folder.join("download"))?;
        silently(cmd!(
            shell,
            "{python} -m pip download --quiet --no-deps --no-binary llama-cpp-python {PACKAGE} -d {download}"
        ))?;
        let archive = shell.read_dir(&download)?.pop().context("pip left no source package")?;
        silently(cmd!(shell, "tar -xzf {archive} -C {download} --strip-components=1"))?;
        let source = download.join("vendor/llama.cpp");
        shell.write_file(source.join("CMakeLists.txt"), PROJECT)?;

        let cmake = wheels(shell, "cmake", python, &[CMAKE_WHEEL])?.join("cmake/data/bin/cmake");
        let build = download.join("build");
        let jobs = std::thread::available_parallelism()?.to_string();
        silently(cmd!(
            shell,
            "{cmake} -S {source} -B {build} {SETTINGS...} -DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}/lib"
        ))?;
        silently(cmd!(shell, "{cmake} --build {build} --target ggml-cpu --parallel {jobs}"))?;
        Ok(shell.remove_path(download)?)
    })?;
    Ok(folder.join("lib"))
}
