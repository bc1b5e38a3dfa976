//! Makes the emulator the CUDA driver of a test process.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::c_uint;
use std::path::PathBuf;
use std::sync::Once;

use libloading::Library;

pub(crate) const DRIVER_NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// The emulator's shared library, which Cargo builds beside every executable that depends on this crate.
pub fn library_path() -> std::io::Result<PathBuf> {
    let name = format!("{DLL_PREFIX}flashcore_emulator{DLL_SUFFIX}");
    let executable = std::env::current_exe()?;
    [executable.with_file_name("deps").join(&name), executable.with_file_name(&name)]
        .into_iter()
        .find(|path| path.is_file())
        .ok_or_else(|| std::io::Error::other(format!("{name} is not beside {}", executable.display())))
}

/// A path from which the library, once loaded, answers to the driver's name. On Linux it carries that name inside.
fn path_as_driver() -> std::io::Result<PathBuf> {
    let built = library_path()?;
    if !cfg!(windows) {
        return Ok(built);
    }
    let folder = built.with_file_name("driver");
    let copy = folder.join(DRIVER_NAME);
    // A copy that is up to date may be in use, and then cannot be written.
    if std::fs::read(&copy).ok() != Some(std::fs::read(&built)?) {
        std::fs::create_dir_all(folder)?;
        std::fs::copy(built, &copy)?;
    }
    Ok(copy)
}

/// Loads the emulator as this process's CUDA driver, unless a working driver is there. Call it before any CUDA call.
///
/// # Panics
/// If the emulator's library cannot be loaded.
pub fn install() {
    install_unless(working_driver);
}

/// As [`install`], even on a machine with a GPU, for tests that steer or question the emulator.
///
/// # Panics
/// As for [`install`].
pub fn install_always() {
    install_unless(|| None);
}

fn install_unless(driver: fn() -> Option<Library>) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let library = driver().unwrap_or_else(|| {
            let path = path_as_driver().expect("the emulator's library is built with its dependants");
            // SAFETY: the library is this crate, which has no initialiser.
            unsafe { Library::new(path) }.expect("the emulator's library loads")
        });
        std::mem::forget(library);
    });
}

fn working_driver() -> Option<Library> {
    // SAFETY: a library of this name is a CUDA driver, whose `cuInit` has this signature.
    unsafe {
        let library = Library::new(DRIVER_NAME).ok()?;
        let status = library.get::<unsafe extern "C" fn(c_uint) -> c_uint>("cuInit").ok()?(0);
        (status == 0).then_some(library)
    }
}
