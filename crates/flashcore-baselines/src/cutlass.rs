//! CUTLASS's dense products, from the builds that `cargo xtask setup --cutlass` makes of the `cuda` folder.

use std::ffi::c_void;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::DType;
use flashcore_runtime::compile::{Binary, Target};
use flashcore_runtime::cuda::Function;
use libloading::Library;
use libloading::os::unix;

use crate::{Gemm, Prepared, pointer};

/// As `launch.cuh` has it.
#[repr(C)]
struct Request {
    tensors: [*mut c_void; 3],
    sizes: [i32; 3],
    multiprocessors: i32,
}

#[repr(C, align(128))]
struct Launch {
    params: [u8; 4096],
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
}

fn path(build: &str, extension: &str) -> Result<PathBuf> {
    let path =
        std::env::var_os("FLASHCORE_CUTLASS").map(|folder| PathBuf::from(folder).join(build).with_extension(extension));
    path.filter(|path| path.is_file()).context("it has not been built: run `cargo xtask setup --cutlass`")
}

/// The machine code, the PTX and the compiler's report of `sm90_example`, `sm90_tuned` or `sm80`.
pub fn binary(build: &str) -> Result<Binary> {
    let text = |extension| anyhow::Ok(std::fs::read_to_string(path(build, extension)?)?);
    Ok(Binary { cubin: std::fs::read(path(build, "cubin")?)?, ptx: text("ptx")?, log: text("log")? })
}

/// Sets one of those builds up.
pub fn prepare<'a>(gemm: &Gemm<'a>, build: &str) -> Result<Prepared<'a>> {
    let gpu = gemm.gpu()?;
    ensure!(!build.starts_with("sm90") || gpu.specs.target == Target::HOPPER, "it needs a Hopper GPU");
    ensure!(gemm.b.dtype() == DType::F16, "it is built for f16");
    let (_bound, a, c, stream) = (gpu.bind()?, gemm.dense_a()?, gemm.new_c()?, gemm.stream);
    let mut launch = Box::new(Launch { params: [0; 4096], grid: [0; 3], threads: 0, shared_bytes: 0 });
    // SAFETY: the library is a build of the `cuda` folder, whose `prepare` has this signature, and the binary is from
    // the same build. The parameters point to tensors that live as long as anything can launch.
    unsafe {
        let _driver = unix::Library::open(Some("libcuda.so.1"), unix::RTLD_LAZY | unix::RTLD_GLOBAL)?;
        let library = Library::new(path(build, "so")?)?;
        let request = Request {
            tensors: [&a, gemm.b, &c].map(pointer),
            sizes: gemm.sizes().map(|size| size as i32),
            multiprocessors: gpu.specs.multiprocessors as i32,
        };
        let accepted =
            library.get::<unsafe extern "C" fn(&Request, &mut Launch) -> bool>("prepare")?(&request, &mut launch);
        // Its CUDA runtime has registered handlers for the process's exit.
        std::mem::forget(library);
        ensure!(accepted, "it does not take these sizes");
        let function = Function::from_binary(gpu, &binary(build)?, "gemm", launch.threads, launch.shared_bytes)?;
        let launch = move || {
            let _owned = &a;
            Ok(function.launch_grid(stream, launch.grid, &launch.params)?)
        };
        Ok(Prepared { detail: build.into(), c, launch: Box::new(launch) })
    }
}
