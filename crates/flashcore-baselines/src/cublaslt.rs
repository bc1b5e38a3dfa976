//! cuBLASLt's dense product: f32 sums, a 32 MiB workspace, and the fastest of its heuristic's algorithms.

use std::ffi::c_void;
use std::rc::Rc;

use anyhow::Result;
use cudarc::cublaslt::sys;
use cudarc::cublaslt::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
use flashcore_runtime::{DType, Tensor};

use crate::gemm::{Gemm, Prepared, Way};
use crate::library::{Owned, alpha, beta, call, data_type, pointer, version};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const MOST_ALGORITHMS: usize = 16;

type Object<T> = Owned<T, sys::cublasStatus_t>;

pub(crate) fn version() -> Result<String> {
    version!("libcublasLt", cublasLtGetProperty)
}

/// Its matrices are column-major, so it is asked for cᵀ = bᵀ · aᵀ.
struct Product<'a> {
    gemm: &'a Gemm<'a>,
    description: Object<sys::cublasLtMatmulDesc_t>,
    left: Object<sys::cublasLtMatrixLayout_t>,
    right: Object<sys::cublasLtMatrixLayout_t>,
    result: Object<sys::cublasLtMatrixLayout_t>,
    handle: Object<sys::cublasLtHandle_t>,
    dense_a: &'a Tensor,
    workspace: Tensor,
}

fn layout(dtype: DType, rows: usize, columns: usize) -> Result<Object<sys::cublasLtMatrixLayout_t>> {
    let kind = data_type!(dtype)?;
    // SAFETY: the calls follow cublasLt.h.
    unsafe {
        let create = |raw| call!(cublasLtMatrixLayoutCreate(raw, kind, rows as u64, columns as u64, rows as i64));
        Owned::new(create, sys::cublasLtMatrixLayoutDestroy)
    }
}

impl<'a> Product<'a> {
    fn new(gemm: &'a Gemm<'a>) -> Result<Self> {
        let [m, n, k] = gemm.sizes();
        // SAFETY: the calls follow cublasLt.h.
        let handle = unsafe { Owned::new(|raw| call!(cublasLtCreate(raw)), sys::cublasLtDestroy) }?;
        // SAFETY: as above.
        let description = unsafe {
            let create = |raw| call!(cublasLtMatmulDescCreate(raw, CUBLAS_COMPUTE_32F, sys::cudaDataType::CUDA_R_32F));
            Owned::new(create, sys::cublasLtMatmulDescDestroy)
        }?;
        Ok(Self {
            gemm,
            description,
            left: layout(gemm.b.dtype(), n, k)?,
            right: layout(gemm.b.dtype(), k, m)?,
            result: layout(gemm.out_dtype, n, m)?,
            handle,
            dense_a: gemm.dense_a()?,
            workspace: gemm.upload(DType::F32, &vec![0; WORKSPACE_BYTES])?,
        })
    }

    fn algorithms(&self) -> Result<Vec<sys::cublasLtMatmulAlgo_t>> {
        let limit = WORKSPACE_BYTES as u64;
        let mut count = 0;
        // SAFETY: the calls follow cublasLt.h. An offer is plain numbers, and there is room for as many as are asked for.
        unsafe {
            let create = |raw| call!(cublasLtMatmulPreferenceCreate(raw));
            let preference = Owned::new(create, sys::cublasLtMatmulPreferenceDestroy)?;
            call!(cublasLtMatmulPreferenceSetAttribute(
                preference.raw(),
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                std::ptr::from_ref(&limit).cast(),
                size_of_val(&limit),
            ))?;
            let mut offers = [std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(); MOST_ALGORITHMS];
            call!(cublasLtMatmulAlgoGetHeuristic(
                self.handle.raw(),
                self.description.raw(),
                self.left.raw(),
                self.right.raw(),
                self.result.raw(),
                self.result.raw(),
                preference.raw(),
                MOST_ALGORITHMS as i32,
                offers.as_mut_ptr(),
                &mut count,
            ))?;
            Ok(offers[..count as usize].iter().map(|offer| offer.algo).collect())
        }
    }

    /// # Safety
    /// `c` has the result's size, and lives until the product has run.
    unsafe fn launch(&self, algorithm: &sys::cublasLtMatmulAlgo_t, c: *mut c_void) -> Result<()> {
        // SAFETY: the call follows cublasLt.h, and each layout describes its tensor.
        unsafe {
            call!(cublasLtMatmul(
                self.handle.raw(),
                self.description.raw(),
                alpha(),
                pointer(self.gemm.b),
                self.left.raw(),
                pointer(self.dense_a),
                self.right.raw(),
                beta(),
                c,
                self.result.raw(),
                c,
                self.result.raw(),
                algorithm,
                pointer(&self.workspace),
                WORKSPACE_BYTES,
                self.gemm.stream.as_raw().cast(),
            ))
        }
    }
}

pub(crate) fn prepare<'a>(gemm: &'a Gemm<'a>) -> Result<Prepared<'a>> {
    let _bound = gemm.real_gpu()?.bind()?;
    version()?;
    let product = Rc::new(Product::new(gemm)?);
    let c = gemm.new_c()?;
    let out = pointer(&c);
    let algorithms = product.algorithms()?;
    let ways = algorithms.iter().zip(1..).map(|(&algorithm, number)| {
        let product = product.clone();
        Ok(Way {
            detail: format!("heuristic {number} of {}", algorithms.len()),
            // SAFETY: `c` is kept beside the launch.
            launch: Box::new(move || unsafe { product.launch(&algorithm, out) }),
        })
    });
    gemm.fastest(c, ways)
}
