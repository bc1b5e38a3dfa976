//! The embedded CUDA files.

use flashcore_runtime::compile::File;
use flashcore_runtime::cuda_file;

/// Every CUDA source of this crate.
pub const FILES: &[File] = &[
    cuda_file!("list_groups.cu"),
    cuda_file!("matmul_bands_sm90.cu"),
    cuda_file!("matmul_csr.cu"),
    cuda_file!("matmul_portable.cu"),
    cuda_file!("matmul_sm80.cu"),
    cuda_file!("matmul_sm90.cu"),
    cuda_file!("matmul_stream.cu"),
    cuda_file!("permute.cu"),
    cuda_file!("sum_parts.cu"),
    cuda_file!("unpermute.cu"),
    cuda_file!("matmul/copier.cuh"),
    cuda_file!("matmul/epilogue.cuh"),
    cuda_file!("matmul/groups.cuh"),
    cuda_file!("matmul/params.cuh"),
    cuda_file!("matmul/tile.cuh"),
    cuda_file!("matmul/warp_sums.cuh"),
    cuda_file!("matmul_sm90/consumer.cuh"),
    cuda_file!("matmul_sm90/layout.cuh"),
    cuda_file!("matmul_sm90/producer.cuh"),
];
