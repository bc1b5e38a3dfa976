//! cuSPARSE's generic SpMM in its three formats, with row-major dense matrices and f32 sums.

use std::rc::Rc;

use anyhow::Result;
use cudarc::cusparse::sys::cudaDataType::CUDA_R_32F as SUMS;
use cudarc::cusparse::sys::cusparseIndexBase_t::CUSPARSE_INDEX_BASE_ZERO as FROM_ZERO;
use cudarc::cusparse::sys::cusparseIndexType_t::CUSPARSE_INDEX_32I as INDEX;
use cudarc::cusparse::sys::cusparseOperation_t::CUSPARSE_OPERATION_NON_TRANSPOSE as PLAIN;
use cudarc::cusparse::sys::cusparseOrder_t::CUSPARSE_ORDER_ROW as ROW_MAJOR;
use cudarc::cusparse::sys::{self, cusparseSpMMAlg_t as Algorithm};
use flashcore_runtime::{DType, Tensor};

use crate::formats::{Blocks, square_sides};
use crate::gemm::{Gemm, Prepared, Way};
use crate::library::{Owned, alpha, beta, call, data_type, pointer, version};

type Object<T> = Owned<T, sys::cusparseStatus_t>;
type Sparse = Object<sys::cusparseSpMatDescr_t>;

pub(crate) fn version() -> Result<String> {
    version!("libcusparse", cusparseGetProperty)
}

pub(crate) fn blocked_ell<'a>(gemm: &'a Gemm<'a>) -> Result<Prepared<'a>> {
    let sides = square_sides(gemm.a.pattern());
    prepare(gemm, &sides, &[Algorithm::CUSPARSE_SPMM_BLOCKED_ELL_ALG1], describe_blocked_ell)
}

pub(crate) fn bsr<'a>(gemm: &'a Gemm<'a>) -> Result<Prepared<'a>> {
    prepare(gemm, &square_sides(gemm.a.pattern()), &[Algorithm::CUSPARSE_SPMM_ALG_DEFAULT], describe_compressed)
}

pub(crate) fn csr<'a>(gemm: &'a Gemm<'a>) -> Result<Prepared<'a>> {
    let algorithms = [Algorithm::CUSPARSE_SPMM_CSR_ALG2, Algorithm::CUSPARSE_SPMM_CSR_ALG3];
    prepare(gemm, &[1], &algorithms, describe_compressed)
}

fn describe_blocked_ell(gemm: &Gemm, matrix: &Blocks) -> Result<Sparse> {
    let ell = matrix.blocked_ell();
    let indices = gemm.upload(DType::I32, bytemuck::cast_slice(&ell.columns))?;
    let values = gemm.upload(gemm.b.dtype(), &ell.values)?;
    let kind = data_type!(values.dtype())?;
    let [rows, columns] = matrix.shape.map(|extent| extent as i64);
    let side = matrix.block[0] as i64;
    let width = side * ell.blocks_per_row as i64;
    // SAFETY: the calls follow cusparse.h, and the descriptor keeps its arrays.
    let sparse = unsafe {
        let [indices, values] = [&indices, &values].map(pointer);
        let create = |raw| {
            call!(cusparseCreateBlockedEll(raw, rows, columns, side, width, indices, values, INDEX, FROM_ZERO, kind))
        };
        Owned::new(create, |raw| sys::cusparseDestroySpMat(raw))
    }?;
    Ok(sparse.keeping([indices, values]))
}

/// BSR, or CSR for blocks of one element.
fn describe_compressed(gemm: &Gemm, matrix: &Blocks) -> Result<Sparse> {
    let arrays = [
        gemm.upload(DType::I32, bytemuck::cast_slice(&matrix.row_starts))?,
        gemm.upload(DType::I32, bytemuck::cast_slice(&matrix.columns))?,
        gemm.upload(gemm.b.dtype(), &matrix.values)?,
    ];
    let [starts, indices, values] = arrays.each_ref().map(pointer);
    let kind = data_type!(gemm.b.dtype())?;
    let side = matrix.block[0] as i64;
    let [rows, columns] = matrix.shape.map(|extent| extent as i64 / side);
    let count = matrix.columns.len() as i64;
    // SAFETY: the calls follow cusparse.h, and the descriptor keeps its arrays.
    let sparse = unsafe {
        let create = |raw| {
            if side == 1 {
                call!(cusparseCreateCsr(
                    raw, rows, columns, count, starts, indices, values, INDEX, INDEX, FROM_ZERO, kind
                ))
            } else {
                call!(cusparseCreateBsr(
                    raw, rows, columns, count, side, side, starts, indices, values, INDEX, INDEX, FROM_ZERO, kind,
                    ROW_MAJOR
                ))
            }
        };
        Owned::new(create, |raw| sys::cusparseDestroySpMat(raw))
    }?;
    Ok(sparse.keeping(arrays))
}

fn describe_dense(tensor: &Tensor) -> Result<Object<sys::cusparseDnMatDescr_t>> {
    let rows = tensor.shape()[0] as i64;
    let columns = tensor.shape()[1] as i64;
    let kind = data_type!(tensor.dtype())?;
    // SAFETY: the calls follow cusparse.h.
    unsafe {
        let create = |raw| call!(cusparseCreateDnMat(raw, rows, columns, columns, pointer(tensor), kind, ROW_MAJOR));
        Owned::new(create, |raw| sys::cusparseDestroyDnMat(raw))
    }
}

/// What every way of one baseline shares.
struct Session {
    b: Object<sys::cusparseDnMatDescr_t>,
    c: Object<sys::cusparseDnMatDescr_t>,
    handle: Object<sys::cusparseHandle_t>,
}

/// Calls one of the three SpMM functions, which differ only in their last argument.
macro_rules! spmm {
    ($function:ident, $session:expr, $a:expr, $algorithm:expr, $last:expr) => {
        call!($function(
            $session.handle.raw(),
            PLAIN,
            PLAIN,
            alpha(),
            $a.raw(),
            $session.b.raw(),
            beta(),
            $session.c.raw(),
            SUMS,
            $algorithm,
            $last,
        ))
    };
}

fn set_up<'a>(gemm: &Gemm, session: Rc<Session>, a: Sparse, side: usize, algorithm: Algorithm) -> Result<Way<'a>> {
    let mut bytes = 0;
    // SAFETY: the call follows cusparse.h, and each descriptor describes a live tensor.
    unsafe { spmm!(cusparseSpMM_bufferSize, session, a, algorithm, &mut bytes) }?;
    let buffer = Tensor::zeros(gemm.stream.device(), DType::Bool, &[bytes.max(1)])?;
    gemm.stream.device().synchronize()?;
    if side == 1 {
        // SAFETY: as above, and the buffer has the size that was asked for.
        unsafe { spmm!(cusparseSpMM_preprocess, session, a, algorithm, pointer(&buffer)) }?;
    }
    Ok(Way {
        detail: format!("in {side}x{side} blocks, {algorithm:?}"),
        // SAFETY: as above. `b` outlives the launch, and `c` is kept beside it.
        launch: Box::new(move || unsafe { spmm!(cusparseSpMM, session, a, algorithm, pointer(&buffer)) }),
    })
}

/// Takes the fastest pair of a square block's side and an algorithm.
fn prepare<'a>(
    gemm: &'a Gemm<'a>,
    sides: &[usize],
    algorithms: &[Algorithm],
    describe: fn(&Gemm, &Blocks) -> Result<Sparse>,
) -> Result<Prepared<'a>> {
    let _bound = gemm.real_gpu()?.bind()?;
    version()?;
    let c = gemm.new_c()?;
    // SAFETY: the calls follow cusparse.h.
    let handle = unsafe { Owned::new(|raw| call!(cusparseCreate(raw)), sys::cusparseDestroy) }?;
    // SAFETY: the stream outlives the handle.
    unsafe { call!(cusparseSetStream(handle.raw(), gemm.stream.as_raw().cast())) }?;
    let session = Rc::new(Session { b: describe_dense(gemm.b)?, c: describe_dense(&c)?, handle });
    let mut ways = Vec::new();
    for &side in sides {
        let squares = gemm.rounded_a()?.squares(side);
        for &algorithm in algorithms {
            // Preprocessing ties a descriptor to one buffer, so each algorithm has its own.
            ways.push(describe(gemm, &squares).and_then(|a| set_up(gemm, session.clone(), a, side, algorithm)));
        }
    }
    gemm.fastest(c, ways)
}
