//! cuBLASLt's dense product: f32 sums, a 32 MiB workspace, and the fastest of its heuristic's algorithms.

use anyhow::{Result, ensure};
use cudarc::cublaslt::sys::{self, cudaDataType};
use flashcore_runtime::DType;
use flashcore_runtime::cuda::Allocation;

use crate::{Gemm, Owned, Prepared, call, pointer};

const WORKSPACE_BYTES: usize = 32 << 20;
const ALGORITHMS: usize = 16;

pub(crate) fn version() -> Option<String> {
    use sys::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL};
    let mut parts = [0; 3];
    // SAFETY: a library of this name is cuBLASLt, and each part is writable.
    unsafe {
        sys::is_culib_present().then_some(())?;
        [MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL]
            .into_iter()
            .zip(&mut parts)
            .try_for_each(|(kind, part)| call!(cublasLtGetProperty(kind, part)))
            .ok()?;
    }
    Some(parts.map(|part| part.to_string()).join("."))
}

pub(crate) fn prepare<'a>(gemm: &Gemm<'a>) -> Result<Prepared<'a>> {
    let gpu = gemm.real_gpu()?;
    ensure!(version().is_some(), "libcublasLt was not found: add a CUDA toolkit's lib64 to LD_LIBRARY_PATH");
    let (_bound, [m, n, k], a, c) = (gpu.bind()?, gemm.sizes(), gemm.dense_a()?, gemm.new_c()?);
    let (workspace, stream, b, out) = (Allocation::new(gpu, WORKSPACE_BYTES)?, gemm.stream, gemm.b, pointer(&c));
    let input = if b.dtype() == DType::BF16 { cudaDataType::CUDA_R_16BF } else { cudaDataType::CUDA_R_16F };
    // SAFETY: the calls follow cublasLt.h. Each layout describes its tensor, and all of them live in `multiply` or in
    // the result, as long as anything can launch.
    unsafe {
        let handle = Owned::new(|raw| call!(cublasLtCreate(raw)), sys::cublasLtDestroy)?;
        let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let product = Owned::new(
            |raw| call!(cublasLtMatmulDescCreate(raw, compute, cudaDataType::CUDA_R_32F)),
            sys::cublasLtMatmulDescDestroy,
        )?;
        // Its matrices are column-major, so it is asked for cᵀ = bᵀ · aᵀ.
        let layout = |kind, rows: usize, columns: usize| {
            Owned::new(
                |raw| call!(cublasLtMatrixLayoutCreate(raw, kind, rows as u64, columns as u64, rows as i64)),
                sys::cublasLtMatrixLayoutDestroy,
            )
        };
        let layouts = [layout(input, n, k)?, layout(input, k, m)?, layout(cudaDataType::CUDA_R_32F, n, m)?];
        let preference =
            Owned::new(|raw| call!(cublasLtMatmulPreferenceCreate(raw)), sys::cublasLtMatmulPreferenceDestroy)?;
        let limit = sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        call!(cublasLtMatmulPreferenceSetAttribute(
            preference.raw,
            limit,
            std::ptr::from_ref(&(WORKSPACE_BYTES as u64)).cast(),
            8
        ))?;
        let (mut offers, mut count) = ([std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(); ALGORITHMS], 0);
        let [left, right, result] = layouts.each_ref().map(|layout| layout.raw);
        call!(cublasLtMatmulAlgoGetHeuristic(
            handle.raw,
            product.raw,
            left,
            right,
            result,
            result,
            preference.raw,
            ALGORITHMS as i32,
            offers.as_mut_ptr(),
            &mut count
        ))?;

        let multiply = move |algorithm: &sys::cublasLtMatmulAlgo_t| {
            let (_owned, [alpha, beta]) =
                ((&handle, &product, &layouts), [&1.0_f32, &0.0].map(|scalar| std::ptr::from_ref(scalar).cast()));
            let (scratch, stream) = (workspace.address() as *mut _, stream.as_raw().cast());
            call!(cublasLtMatmul(
                handle.raw,
                product.raw,
                alpha,
                pointer(b),
                left,
                pointer(&a),
                right,
                beta,
                out,
                result,
                out,
                result,
                algorithm,
                scratch,
                WORKSPACE_BYTES,
                stream
            ))
        };
        let algorithm = gemm.fastest(offers[..count as usize].iter().map(|offer| Ok(offer.algo)), &multiply)?;
        Ok(Prepared {
            detail: format!("best of {count} heuristics"),
            c,
            launch: Box::new(move || multiply(&algorithm)),
        })
    }
}
