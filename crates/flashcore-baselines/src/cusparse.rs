//! cuSPARSE's generic SpMM in its three formats, with row-major dense matrices and f32 sums.

use std::rc::Rc;

use anyhow::{Result, ensure};
use cudarc::cusparse::sys::cusparseIndexBase_t::CUSPARSE_INDEX_BASE_ZERO as FROM_ZERO;
use cudarc::cusparse::sys::cusparseIndexType_t::CUSPARSE_INDEX_32I as INDEX;
use cudarc::cusparse::sys::cusparseOperation_t::CUSPARSE_OPERATION_NON_TRANSPOSE as PLAIN;
use cudarc::cusparse::sys::cusparseOrder_t::CUSPARSE_ORDER_ROW as ROW_MAJOR;
use cudarc::cusparse::sys::{self, cudaDataType, cusparseSpMMAlg_t as Algorithm};
use flashcore_runtime::DType;
use flashcore_runtime::cuda::Allocation;
use flashcore_sparse::BsrMatrix;

use crate::formats::{BlockedEll, square_sides};
use crate::{Gemm, Owned, Prepared, call, pointer};

type Sparse = Owned<sys::cusparseSpMatDescr_t, sys::cusparseStatus_t>;

pub(crate) fn version() -> Option<String> {
    use sys::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL};
    // SAFETY: a library of this name is cuSPARSE, and `part` is writable.
    unsafe {
        sys::is_culib_present().then_some(())?;
        let read = |kind| {
            let mut part = 0;
            call!(cusparseGetProperty(kind, &mut part)).ok().map(|()| part)
        };
        Some(format!("{}.{}.{}", read(MAJOR_VERSION)?, read(MINOR_VERSION)?, read(PATCH_LEVEL)?))
    }
}

fn input_type(gemm: &Gemm) -> cudaDataType {
    if gemm.b.dtype() == DType::BF16 { cudaDataType::CUDA_R_16BF } else { cudaDataType::CUDA_R_16F }
}

pub(crate) fn blocked_ell<'a>(gemm: &Gemm<'a>) -> Result<Prepared<'a>> {
    let ways = square_sides(gemm.a.pattern()).map(|side| (side, Algorithm::CUSPARSE_SPMM_BLOCKED_ELL_ALG1));
    prepare(gemm, ways, |matrix| {
        let (ell, [rows, columns]) = (BlockedEll::of(matrix), matrix.pattern().shape().map(|extent| extent as i64));
        let (indices, values) =
            (Allocation::from_slice(gemm.gpu()?, &ell.columns)?, gemm.upload(ell.values.into_iter())?);
        let (side, width, at) = (ell.side as i64, (ell.side * ell.blocks_per_row) as i64, indices.address() as *mut _);
        // SAFETY: the call follows cusparse.h, and the descriptor keeps its arrays.
        let sparse = unsafe {
            Owned::new(
                |raw| {
                    call!(cusparseCreateBlockedEll(
                        raw,
                        rows,
                        columns,
                        side,
                        width,
                        at,
                        pointer(&values),
                        INDEX,
                        FROM_ZERO,
                        input_type(gemm)
                    ))
                },
                destroy,
            )
        };
        Ok(sparse?.keeping((indices, values)))
    })
}

pub(crate) fn bsr<'a>(gemm: &Gemm<'a>) -> Result<Prepared<'a>> {
    prepare(gemm, square_sides(gemm.a.pattern()).map(|side| (side, Algorithm::CUSPARSE_SPMM_ALG_DEFAULT)), |matrix| {
        compressed(gemm, matrix)
    })
}

pub(crate) fn csr<'a>(gemm: &Gemm<'a>) -> Result<Prepared<'a>> {
    let algorithms = [Algorithm::CUSPARSE_SPMM_CSR_ALG2, Algorithm::CUSPARSE_SPMM_CSR_ALG3];
    prepare(gemm, algorithms.map(|algorithm| (1, algorithm)).into_iter(), |matrix| compressed(gemm, matrix))
}

unsafe fn destroy(sparse: sys::cusparseSpMatDescr_t) -> sys::cusparseStatus_t {
    // SAFETY: as for `Owned`.
    unsafe { sys::cusparseDestroySpMat(sparse) }
}

/// BSR, or CSR for blocks of one element.
fn compressed(gemm: &Gemm, matrix: &BsrMatrix) -> Result<Sparse> {
    let (pattern, gpu, kind) = (matrix.pattern(), gemm.gpu()?, input_type(gemm));
    let indices = [Allocation::from_slice(gpu, pattern.row_starts())?, Allocation::from_slice(gpu, pattern.columns())?];
    let (values, side, count) = (
        gemm.upload(matrix.values().iter().map(|&value| value as f32))?,
        pattern.block()[0] as i64,
        pattern.columns().len() as i64,
    );
    let ([starts, at], [rows, columns]) =
        (indices.each_ref().map(|array| array.address() as *mut _), pattern.shape().map(|extent| extent as i64 / side));
    // SAFETY: the calls follow cusparse.h, and the descriptor keeps its arrays.
    let sparse = unsafe {
        let create = |raw| match side {
            1 => call!(cusparseCreateCsr(
                raw,
                rows,
                columns,
                count,
                starts,
                at,
                pointer(&values),
                INDEX,
                INDEX,
                FROM_ZERO,
                kind
            )),
            _ => call!(cusparseCreateBsr(
                raw,
                rows,
                columns,
                count,
                side,
                side,
                starts,
                at,
                pointer(&values),
                INDEX,
                INDEX,
                FROM_ZERO,
                kind,
                ROW_MAJOR
            )),
        };
        Owned::new(create, destroy)
    };
    Ok(sparse?.keeping((indices, values)))
}

/// Takes the fastest of `ways`, each the side of a square block and an algorithm.
fn prepare<'a>(
    gemm: &Gemm<'a>,
    ways: impl Iterator<Item = (usize, Algorithm)>,
    describe: impl Fn(&BsrMatrix) -> Result<Sparse>,
) -> Result<Prepared<'a>> {
    let gpu = gemm.real_gpu()?;
    ensure!(version().is_some(), "libcusparse was not found: add a CUDA toolkit's lib64 to LD_LIBRARY_PATH");
    let (_bound, [m, n, k], c, f32) =
        (gpu.bind()?, gemm.sizes().map(|size| size as i64), gemm.new_c()?, cudaDataType::CUDA_R_32F);
    let [alpha, beta] = [&1.0_f32, &0.0].map(|scalar| std::ptr::from_ref(scalar).cast());
    // SAFETY: the calls follow cusparse.h. Each descriptor describes its tensor, and all of them live in the launch.
    unsafe {
        let dense = |rows, tensor, kind| {
            Owned::new(
                |raw| call!(cusparseCreateDnMat(raw, rows, n, n, pointer(tensor), kind, ROW_MAJOR)),
                |raw| sys::cusparseDestroyDnMat(raw),
            )
        };
        let owned = Rc::new((
            Owned::new(|raw| call!(cusparseCreate(raw)), sys::cusparseDestroy)?,
            dense(k, gemm.b, input_type(gemm))?,
            dense(m, &c, f32)?,
        ));
        let (handle, b, out) = (owned.0.raw, owned.1.raw, owned.2.raw);
        call!(cusparseSetStream(handle, gemm.stream.as_raw().cast()))?;
        let set_up = |(side, algorithm): (usize, Algorithm)| {
            let (a, mut bytes, owned) = (describe(&gemm.a.regroup([side; 2])?)?, 0, owned.clone());
            call!(cusparseSpMM_bufferSize(
                handle, PLAIN, PLAIN, alpha, a.raw, b, beta, out, f32, algorithm, &mut bytes
            ))?;
            let buffer = Allocation::new(gpu, bytes)?;
            if side == 1 {
                call!(cusparseSpMM_preprocess(
                    handle,
                    PLAIN,
                    PLAIN,
                    alpha,
                    a.raw,
                    b,
                    beta,
                    out,
                    f32,
                    algorithm,
                    buffer.address() as *mut _
                ))?;
            }
            let launch = move || {
                let _owned = (&owned, &a);
                call!(cusparseSpMM(
                    handle,
                    PLAIN,
                    PLAIN,
                    alpha,
                    a.raw,
                    b,
                    beta,
                    out,
                    f32,
                    algorithm,
                    buffer.address() as *mut _
                ))
            };
            Ok((format!("in {side}x{side} blocks, {algorithm:?}"), launch))
        };
        let (detail, launch) = gemm.fastest(ways.map(set_up), |(_, launch)| launch())?;
        Ok(Prepared { detail, c, launch: Box::new(launch) })
    }
}
