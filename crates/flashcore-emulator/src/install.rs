//! Makes the emulator the CUDA driver of a test process.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::c_uint;
use std::path::PathBuf;
use std::sync::Once;

use libloading::Library;

/// The emulator's shared library, which Cargo builds beside every executable that depends on this crate.
pub fn library_path() -> std::io::Result<PathBuf> {
    let name = format!("{DLL_PREFIX}flashcore_emulator{DLL_SUFFIX}");
    let executable = std::env::current_exe()?;
    [executable.with_file_name("deps").join(&name), executable.with_file_name(&name)]
        .into_iter()
        .find(|path| path.is_file())
        .ok_or_else(|| std::io::Error::other(format!("{name} is not beside {}", executable.display())))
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
            let path = library_path().expect("the emulator's library is built with its dependants");
            // SAFETY: the library is this crate, which has no initialiser.
            unsafe { Library::new(path) }.expect("the emulator's library loads")
        });
        std::mem::forget(library);
    });
}

fn working_driver() -> Option<Library> {
    // SAFETY: a library of this name is a CUDA driver, whose `cuInit` has this signature.
    unsafe {
        let library = Library::new("libcuda.so.1").ok()?;
        let status = library.get::<unsafe extern "C" fn(c_uint) -> c_uint>("cuInit").ok()?(0);
        (status == 0).then_some(library)
    }
}
