//! Finds and calls NVRTC. cudarc can load it only by name, which would let any toolkit on the path win.

use std::borrow::Cow;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

use super::Binary;
use crate::cuda::driver_version;
use crate::{Error, Result};

const LIBRARY_NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };
/// Where a toolkit or a wheel has its libraries.
const LIBRARY_FOLDERS: &[&str] =
    if cfg!(windows) { &["bin/x64", "bin/x86_64", "bin", "lib"] } else { &["lib64", "lib"] };
const PYTHON: &str = if cfg!(windows) { "python.exe" } else { "python3" };
const OLDEST: (i32, i32) = (12, 4);

type Program = *mut c_void;
type Strings = *const *const c_char;

/// The loaded NVRTC library.
pub struct Nvrtc {
    /// Where it came from.
    pub path: PathBuf,
    /// Its major and minor version.
    pub version: (i32, i32),
    library: Library,
    _builtins: Option<Library>,
}

impl Nvrtc {
    /// The library that `FLASHCORE_NVRTC` names (a file or its folder). Without that: the one from
    /// `flashcore setup`, a toolkit's, a Python environment's, or the system's.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Ok(found);
        }
        let found = Self::find(std::env::var_os("FLASHCORE_NVRTC").filter(|path| !path.is_empty()).map(PathBuf::from))?;
        Ok(FOUND.get_or_init(|| found))
    }

    fn find(chosen: Option<PathBuf>) -> Result<Self> {
        let folders = chosen.clone().map_or_else(usual_folders, |chosen| vec![chosen]);
        let in_folders = folders.iter().flat_map(|folder| LIBRARY_NAMES.map(|name| folder.join(name)));
        let mut cause = match &chosen {
            Some(path) => format!("FLASHCORE_NVRTC is {}, where there is none", path.display()),
            None => "there is none in a CUDA toolkit, the Python environment or the system's libraries".into(),
        };
        for path in chosen.into_iter().filter(|path| path.is_file()).chain(in_folders) {
            match Self::open(&path) {
                // Machine code runs on any driver of its major version or a later one.
                Ok(new) if driver_version().is_ok_and(|driver| new.version.0 as u32 > driver / 1000) => {
                    cause = format!("{} is version {:?}, too new for the driver", path.display(), new.version);
                }
                Ok(found) if found.version >= OLDEST => return Ok(found),
                Ok(old) => cause = format!("{} is version {:?}, older than {OLDEST:?}", path.display(), old.version),
                Err(error) if path.is_file() => cause = format!("{} does not load: {error}", path.display()),
                Err(_) => {}
            }
        }
        Err(Error::NoNvrtc { cause })
    }

    fn open(path: &Path) -> Result<Self, libloading::Error> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is NVRTC, by its name or the user's word, and `nvrtcVersion` has this signature.
        unsafe {
            let library = Library::new(path)?;
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut major, &mut minor,
            );
            // NVRTC opens its builtins by bare name, which finds them in a wheel only if they are already loaded.
            let builtins = if cfg!(windows) {
                format!("nvrtc-builtins64_{major}{minor}.dll")
            } else {
                format!("libnvrtc-builtins.so.{major}.{minor}")
            };
            let builtins = Library::new(path.with_file_name(builtins)).ok();
            Ok(Self { path: path.into(), version: (major, minor), library, _builtins: builtins })
        }
    }

    /// Compiles the first of `files`, which may include the others.
    pub(super) fn compile(&self, files: &[(&str, Cow<str>)], options: &[String]) -> Result<Binary> {
        let failed = |log| Error::Compile { kernel: files[0].0.into(), log };
        let (names, texts) = (c_strings(files.iter().map(|file| file.0)), c_strings(files.iter().map(|file| &*file.1)));
        let options = c_strings(options.iter().map(String::as_str));
        let [names, texts, options] =
            [&names, &texts, &options].map(|strings| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>());
        // SAFETY: the lists point into `CString`s that live to the end of this function.
        let (status, [log, ptx, cubin]) =
            unsafe { self.run(&names, &texts, &options) }.map_err(|error| failed(error.to_string()))?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
        match status {
            0 => Ok(Binary { cubin, ptx: text(&ptx), log: text(&log) }),
            _ => Err(failed(format!("{}NVRTC status {status}", text(&log)))),
        }
    }

    /// NVRTC's status, and the log, the PTX and the cubin.
    ///
    /// # Safety
    /// Every pointer is to a C string.
    unsafe fn run(
        &self,
        names: &[*const c_char],
        texts: &[*const c_char],
        options: &[*const c_char],
    ) -> Result<(c_int, [Vec<u8>; 3]), libloading::Error> {
        type Create =
            unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
        type Get<T> = unsafe extern "C" fn(Program, *mut T) -> c_int;
        let (library, mut program, headers) = (&self.library, null_mut(), names.len() as c_int - 1);
        // SAFETY: the types are those of `nvrtc.h`, and each output goes to a buffer of the size that NVRTC gave.
        unsafe {
            let create = library.get::<Create>("nvrtcCreateProgram")?;
            let status =
                match create(&mut program, texts[0], names[0], headers, texts[1..].as_ptr(), names[1..].as_ptr()) {
                    0 => library.get::<Compile>("nvrtcCompileProgram")?(
                        program,
                        options.len() as c_int,
                        options.as_ptr(),
                    ),
                    failure => return Ok((failure, Default::default())),
                };
            let output = |name: &str| -> Result<Vec<u8>, libloading::Error> {
                let mut size = 0;
                library.get::<Get<usize>>(&*format!("nvrtcGet{name}Size"))?(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    library.get::<Get<u8>>(&*format!("nvrtcGet{name}"))?(program, bytes.as_mut_ptr());
                }
                Ok(bytes)
            };
            let outputs = [output("ProgramLog")?, output("PTX")?, output("CUBIN")?];
            library.get::<unsafe extern "C" fn(*mut Program) -> c_int>("nvrtcDestroyProgram")?(&mut program);
            Ok((status, outputs))
        }
    }
}

fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<CString> {
    texts.map(|text| CString::new(text).expect("sources hold no zero byte")).collect()
}

/// Where `flashcore setup` has pip put NVIDIA's wheel.
pub fn installation_folder() -> Option<PathBuf> {
    super::cache_folder().map(|folder| folder.join("nvrtc"))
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

fn usual_folders() -> Vec<PathBuf> {
    let wheels = |packages: PathBuf| ["nvidia/cu13", "nvidia/cuda_nvrtc", "torch"].map(|wheel| packages.join(wheel));
    let mut roots: Vec<PathBuf> = installation_folder().into_iter().flat_map(wheels).collect();
    roots.extend(variables(["CUDA_HOME", "CUDA_PATH"]));
    roots.push("/usr/local/cuda".into());
    roots.extend(package_folders().into_iter().flat_map(wheels));

    let mut folders = Vec::new();
    for root in roots {
        folders.extend(LIBRARY_FOLDERS.iter().map(|name| root.join(name)));
    }
    // An empty folder leaves the bare name, for the system's loader to find.
    folders.push(PathBuf::new());
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_nvrtc_names_the_command_that_installs_it() {
        let empty = tempfile::tempdir().unwrap();
        let message = Nvrtc::find(Some(empty.path().into())).err().unwrap().to_string();
        assert!(message.contains("cargo xtask setup") && message.contains(empty.path().to_str().unwrap()), "{message}");
    }

    #[test]
    fn a_compile_error_carries_the_log() {
        let error = Nvrtc::get().unwrap().compile(&[("bad.cu", "int x = nothing;".into())], &[]).unwrap_err();
        assert!(matches!(&error, Error::Compile { log, .. } if log.contains("nothing")), "{error}");
    }
}
