//! Finds and calls NVRTC. cudarc can load it only by name, which would let any toolkit on the path win.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

use super::search::usual_folders;
use super::{Binary, Target, Version};
use crate::cuda::driver_version;
use crate::{Error, Result};

const LIBRARY_NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };
const OLDEST: Version = Version(12, 4, 0);

type Program = *mut c_void;
type Strings = *const *const c_char;

/// The loaded NVRTC library.
pub struct Nvrtc {
    /// Where it came from.
    pub path: PathBuf,
    /// Its version.
    pub version: Version,
    library: Library,
    _builtins: Option<Library>,
}

#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("does not load: {0}")]
    Unloadable(#[from] libloading::Error),
    #[error("does not work: {0}")]
    Broken(#[from] Error),
    #[error("is version {0}, older than {OLDEST}")]
    Old(Version),
    #[error("is version {0}, too new for the driver")]
    New(Version),
}

impl Nvrtc {
    /// The library that `FLASHCORE_NVRTC` names (a file or its folder). Without that, the soundest that is installed.
    pub fn get() -> Result<&'static Self> {
        Ok(&Self::installed()?[0])
    }

    /// As [`Self::get`], among those that know `target`. If none does, the compiler is left to say so.
    pub fn for_target(target: Target) -> Result<&'static Self> {
        let installed = Self::installed()?;
        Ok(installed.iter().find(|nvrtc| nvrtc.version.compiles_for(target)).unwrap_or(&installed[0]))
    }

    fn installed() -> Result<&'static [Self]> {
        static FOUND: OnceLock<Vec<Nvrtc>> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Ok(found);
        }
        let found = Self::find(std::env::var_os("FLASHCORE_NVRTC").filter(|path| !path.is_empty()).map(PathBuf::from))?;
        Ok(FOUND.get_or_init(|| found))
    }

    /// A version that this machine's driver can use, and that serves `target` better than this one.
    pub fn sounder(&self, target: Target) -> Option<Version> {
        let best = Self::recommended(target);
        let is_worse =
            !self.version.compiles_for(target) || self.version.miscompiles().len() > best.miscompiles().len();
        is_worse.then_some(best)
    }

    /// The soundest version for `target` that this machine's driver can use.
    pub fn recommended(target: Target) -> Version {
        Version::recommended(driver_version().map_or(u32::MAX, |version| version / 1000), target)
    }

    /// One or more libraries, the best first.
    fn find(chosen: Option<PathBuf>) -> Result<Vec<Self>> {
        let mut cause = match &chosen {
            Some(path) => format!("FLASHCORE_NVRTC is {}, where there is none", path.display()),
            None => "there is none in a CUDA toolkit, the Python environment or the system's libraries".into(),
        };
        let mut found = Vec::new();
        for path in candidates(chosen) {
            match Self::open(&path).and_then(Self::usable) {
                Ok(nvrtc) => {
                    let is_sound = nvrtc.version.miscompiles().is_empty();
                    found.push(nvrtc);
                    // Each takes tens of milliseconds to load.
                    if is_sound {
                        break;
                    }
                }
                Err(Unusable::Unloadable(_)) if !path.is_file() => {}
                Err(unusable) => cause = format!("{} {unusable}", path.display()),
            }
        }
        if found.is_empty() {
            return Err(Error::NoNvrtc { cause });
        }
        found.sort_by_key(|nvrtc| nvrtc.version.rank());
        Ok(found)
    }

    fn open(path: &Path) -> Result<Self, Unusable> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is NVRTC, by its name or the user's word, and `nvrtcVersion` has this signature.
        unsafe {
            let library = Library::new(path)?;
            library.get::<unsafe extern "C" fn(*mut u32, *mut u32) -> c_int>("nvrtcVersion")?(&mut major, &mut minor);
            // NVRTC opens its builtins by bare name, which finds them in a wheel only if they are already loaded.
            let builtins = if cfg!(windows) {
                format!("nvrtc-builtins64_{major}{minor}.dll")
            } else {
                format!("libnvrtc-builtins.so.{major}.{minor}")
            };
            let builtins = Library::new(path.with_file_name(builtins)).ok();
            Ok(Self { path: path.into(), version: Version(major, minor, 0), library, _builtins: builtins })
        }
    }

    /// Checks it, and completes its version: an update can mend a miscompile, and only the PTX has the build number.
    fn usable(mut self) -> Result<Self, Unusable> {
        let empty = self.compile(&[("empty.cu", "".into())], &["--gpu-architecture=compute_80".into()])?;
        self.version = Version::of_ptx(&empty.ptx).unwrap_or(self.version);
        if self.version < OLDEST {
            return Err(Unusable::Old(self.version));
        }
        // Machine code runs on any driver of its major version or a later one.
        if driver_version().is_ok_and(|driver| self.version.0 > driver / 1000) {
            return Err(Unusable::New(self.version));
        }
        Ok(self)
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

/// The paths to try, with each file once.
fn candidates(chosen: Option<PathBuf>) -> Vec<PathBuf> {
    let folders = match chosen {
        Some(file) if file.is_file() => return vec![file],
        Some(folder) => vec![folder],
        None => usual_folders(),
    };
    let mut seen = HashSet::new();
    let paths = folders.iter().flat_map(|folder| LIBRARY_NAMES.map(|name| folder.join(name)));
    paths.filter(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone()))).collect()
}

fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<CString> {
    texts.map(|text| CString::new(text).expect("sources hold no zero byte")).collect()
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
    fn the_version_is_that_in_the_ptx() {
        let nvrtc = Nvrtc::get().unwrap();
        let binary = nvrtc.compile(&[("a.cu", "__global__ void a() {}".into())], &[]).unwrap();
        assert!(binary.ptx.contains(&format!(", V{}\n", nvrtc.version)), "{}", binary.ptx);
    }

    #[test]
    fn a_compile_error_carries_the_log() {
        let error = Nvrtc::get().unwrap().compile(&[("bad.cu", "int x = nothing;".into())], &[]).unwrap_err();
        assert!(matches!(&error, Error::Compile { log, .. } if log.contains("nothing")), "{error}");
    }
}
