//! CUTLASS's dense products, from the builds that `cargo xtask setup --cutlass` makes of the `cuda` folder.

use std::ffi::c_void;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use flashcore_runtime::DType;
use flashcore_runtime::compile::{Binary, Target};
use flashcore_runtime::cuda::Function;
use libloading::Library;

use crate::gemm::{Gemm, Prepared, Unavailable, Way, require};
use crate::library::pointer;

/// As `launch.cuh` has it.
#[repr(C)]
struct Request {
    tensors: [*mut c_void; 3],
    sizes: [i32; 3],
    multiprocessors: i32,
    scheduling: Scheduling,
}

/// The run-time settings of Hopper's persistent tile scheduler, which example 48 leaves to its user.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
struct Scheduling {
    swizzle: i32,
    /// Whether tiles go down the columns first.
    along_m: bool,
    /// Whether every SM gets a block. CUTLASS otherwise guesses how many clusters the GPU holds at once.
    every_sm: bool,
}

#[repr(C, align(128))]
struct Launch {
    params: [u8; 4096],
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
}

type FillLaunch = unsafe extern "C" fn(&Request, &mut Launch) -> bool;

fn path(build: &str, extension: &str) -> Result<PathBuf, Unavailable> {
    let unbuilt = "it has not been built: run `cargo xtask setup --cutlass`";
    let folder = std::env::var_os("FLASHCORE_CUTLASS").ok_or_else(|| Unavailable(unbuilt.into()))?;
    let path = PathBuf::from(folder).join(build).with_extension(extension);
    require(path.is_file(), unbuilt)?;
    Ok(path)
}

/// The machine code, the PTX and the compiler's report of `sm90_example`, `sm90_tuned` or `sm80`.
pub fn binary(build: &str) -> Result<Binary> {
    Ok(Binary {
        cubin: std::fs::read(path(build, "cubin")?)?,
        ptx: std::fs::read_to_string(path(build, "ptx")?)?,
        log: std::fs::read_to_string(path(build, "log")?)?,
    })
}

/// The host's half of a build, which stays loaded: its CUDA runtime registers handlers for the process's exit.
fn host_function(build: &str) -> Result<FillLaunch> {
    // SAFETY: the library is a build of the `cuda` folder, whose `prepare` has this signature.
    unsafe {
        // It leaves the driver's functions undefined.
        #[cfg(unix)]
        {
            use libloading::os::unix;
            std::mem::forget(unix::Library::open(Some("libcuda.so.1"), unix::RTLD_LAZY | unix::RTLD_GLOBAL)?);
        }
        let library = Library::new(path(build, "so")?)?;
        let function = *library.get::<FillLaunch>("prepare")?;
        std::mem::forget(library);
        Ok(function)
    }
}

fn schedulings() -> Vec<Scheduling> {
    let mut all = Vec::new();
    for swizzle in [8, 4, 2, 1] {
        for along_m in [false, true] {
            for every_sm in [false, true] {
                all.push(Scheduling { swizzle, along_m, every_sm });
            }
        }
    }
    all
}

/// Sets one of those builds up, with its fastest scheduling.
pub fn prepare<'a>(gemm: &'a Gemm<'a>, build: &str) -> Result<Prepared<'a>> {
    let gpu = gemm.gpu()?;
    let is_hopper = build.starts_with("sm90");
    require(!is_hopper || gpu.specs.target == Target::HOPPER, "it needs a Hopper GPU")?;
    require(gemm.b.dtype() == DType::F16 && gemm.out_dtype == DType::F32, "it is built for f16 in and f32 out")?;
    let fill_launch = host_function(build)?;
    let _bound = gpu.bind()?;
    let c = gemm.new_c()?;
    let tensors = [gemm.dense_a()?, gemm.b, &c].map(pointer);

    let mut launches = Vec::new();
    for scheduling in schedulings().into_iter().take(if is_hopper { usize::MAX } else { 1 }) {
        let sizes = gemm.sizes().map(|size| size as i32);
        let request = Request { tensors, sizes, multiprocessors: gpu.specs.multiprocessors as i32, scheduling };
        let mut launch = Box::new(Launch { params: [0; 4096], grid: [0; 3], threads: 0, shared_bytes: 0 });
        // SAFETY: both arguments have the layouts of `launch.cuh`.
        require(unsafe { fill_launch(&request, &mut launch) }, "it does not take these sizes")?;
        launches.push((scheduling, launch));
    }

    let first = &launches[0].1;
    // SAFETY: the binary is nvcc's, from the same build.
    let function =
        Rc::new(unsafe { Function::from_binary(gpu, &binary(build)?, "gemm", first.threads, first.shared_bytes) }?);
    let ways = launches.into_iter().map(|(scheduling, launch)| {
        let function = function.clone();
        Ok(Way {
            detail: if is_hopper { format!("{build}, {scheduling:?}") } else { build.into() },
            // SAFETY: the parameters point to the operands, which outlive the launch, and to `c`, which is kept beside it.
            launch: Box::new(move || Ok(unsafe { function.launch_grid(gemm.stream, launch.grid, &launch.params) }?)),
        })
    });
    gemm.fastest(c, ways)
}
