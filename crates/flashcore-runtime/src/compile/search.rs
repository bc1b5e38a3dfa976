//! The folders that may hold an NVRTC.

use std::path::PathBuf;

use super::cache::cache_folder;

/// Where a toolkit or a wheel has its libraries.
const LIBRARY_FOLDERS: &[&str] =
    if cfg!(windows) { &["bin/x64", "bin/x86_64", "bin", "lib"] } else { &["lib64", "lib"] };
const PYTHON: &str = if cfg!(windows) { "python.exe" } else { "python3" };

/// Where `flashcore setup` has pip put NVIDIA's wheel.
pub fn installation_folder() -> Option<PathBuf> {
    cache_folder().map(|folder| folder.join("nvrtc"))
}

/// The folders of packages of every Python that the environment points to.
fn package_folders() -> Vec<PathBuf> {
    let mut prefixes: Vec<PathBuf> = variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).collect();
    prefixes.extend(std::env::home_dir().map(|home| home.join(".local")));
    for folder in std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()) {
        if folder.is_absolute() && folder.join(PYTHON).exists() {
            // On Windows an interpreter lies in its prefix itself, unless that is a virtual environment.
            prefixes.extend([folder.with_file_name(""), folder]);
        }
    }
    prefixes.push("/usr/local".into());

    let mut folders = Vec::new();
    for prefix in prefixes {
        folders.push(prefix.join("Lib/site-packages"));
        for python in prefix.join("lib").read_dir().into_iter().flatten().flatten() {
            if python.file_name().to_string_lossy().starts_with("python") {
                folders.extend(["site-packages", "dist-packages"].map(|packages| python.path().join(packages)));
            }
        }
    }
    folders
}

fn variables(names: [&str; 2]) -> impl Iterator<Item = PathBuf> {
    names.into_iter().filter_map(std::env::var_os).map(PathBuf::from)
}

/// Those of `FLASHCORE_NVRTC_PATH`, `flashcore setup`, a toolkit, Python environments and the system.
pub(super) fn usual_folders() -> Vec<PathBuf> {
    let wheels = |packages: PathBuf| ["nvidia/cu13", "nvidia/cuda_nvrtc", "torch"].map(|wheel| packages.join(wheel));
    let mut roots: Vec<PathBuf> = installation_folder().into_iter().flat_map(wheels).collect();
    roots.extend(variables(["CUDA_HOME", "CUDA_PATH"]));
    roots.push("/usr/local/cuda".into());
    roots.extend(package_folders().into_iter().flat_map(wheels));

    let mut folders =
        Vec::from_iter(std::env::split_paths(&std::env::var_os("FLASHCORE_NVRTC_PATH").unwrap_or_default()));
    folders.retain(|folder| folder.is_absolute());
    for root in roots {
        folders.extend(LIBRARY_FOLDERS.iter().map(|name| root.join(name)));
    }
    // An empty folder leaves the bare name, for the system's loader to find.
    folders.push(PathBuf::new());
    folders
}
