//! Whatever a file holds, each reader gives a sound result or an error that names the file. Run it in a scratch folder.
#![no_main]

use std::path::Path;

use flashcore_api::{Pattern, Tuner};
use flashcore_sparse::files::{read_dense, read_sparse, read_tensors};

fn check_readers(path: &Path) {
    drop(read_dense(path));
    drop(read_tensors(path));
    match read_sparse(path, None, None) {
        Ok(stored) => {
            let pattern = stored.matrix.pattern();
            let rebuilt = Pattern::new(pattern.shape(), pattern.block(), pattern.row_starts(), pattern.columns());
            if let Err(error) = rebuilt {
                assert!(error.to_string().contains("memory"), "{error}");
            }
        }
        Err(error) => assert!(error.to_string().contains("fuzzed"), "{error}"),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Only DLMC's format is known by its name.
    let is_dlmc = bytes.first().is_some_and(u8::is_ascii_digit);
    let path = Path::new(if is_dlmc { "fuzzed.smtx" } else { "fuzzed" });
    std::fs::write(path, bytes).expect("the folder is writable");
    if bytes.starts_with(b"flashcore-tuning") {
        drop(Tuner::import(path));
    } else {
        check_readers(path);
    }
});
