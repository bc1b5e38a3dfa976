//! Block-sparse and grouped products.

use super::case::{AuditCase, MutantCase, case};

/// Quantized weights that each meet one tile of tokens, so that memory should give them once and bound the loop.
const fn decode(full: &'static str, small: &'static str) -> AuditCase<'static> {
    case(full, small, &["b"]).read_through_l1(&["scales"]).streaming().hiding_widening()
}

/// Quantized weights that meet enough tokens for the tensor cores to bound the loop.
const fn prefill(full: &'static str, small: &'static str) -> AuditCase<'static> {
    case(full, small, &[]).hiding_widening()
}

pub const CASES: &[AuditCase] = &[
    case("spmm:m=8192,block=512x112,per_row=16", "spmm:m=512,n=512,k=448,block=512x112,per_row=3", &[]),
    case("spmm:m=8192,block=128,percent=20,bf16", "spmm:m=256,n=512,block=128,per_row=2,bf16", &[]),
    case("spmm:m=8192,block=64,percent=20", "spmm:m=256,n=512,block=64,per_row=2", &[]),
    case("spmm:m=8192,block=32,percent=10,narrow", "spmm:m=256,n=512,block=32,per_row=4,narrow", &[]),
    case("spmm:m=8192,block=16,percent=5", "spmm:m=256,n=256,block=16,per_row=8", &[]),
    case("spmm:m=8192,n=1,block=64,percent=20", "spmm:m=256,n=1,k=512,block=64,per_row=4", &[]),
    case("spmm:m=8192,n=256,block=1,percent=1,f32", "spmm:m=64,n=256,k=512,block=1,per_row=32,f32", &[]),
    case("linear:m=4096,block=128,percent=20,narrow", "linear:m=256,n=512,block=128,per_row=2,narrow", &[]),
    case("sampled:m=4096,block=128,percent=20,narrow", "sampled:m=256,block=128,per_row=2,narrow", &[]),
    case("spgemm:m=8192,block=512x112,per_row=16", "spgemm:m=512,k=224,block=512x112,per_row=2", &[]),
    case("linear:m=4096,n=4,block=16,percent=50,narrow", "linear:m=64,n=4,k=2048,block=16,percent=50,narrow", &[]),
    case("linear:m=4096,block=16,percent=30,narrow", "linear:m=512,n=256,block=16,percent=30,narrow", &[]),
    case("grouped:e=8,t=8192,n=4096,k=1024,bf16", "grouped:e=2,t=600,n=512,k=256,bf16", &[]),
    case("grouped:e=8,t=8192,n=4096,k=1024,bf16,fused", "grouped:e=2,t=600,n=512,k=256,bf16,fused", &[]),
    case("grouped:e=8,t=8192,n=4096,k=1024,bf16,gradient", "grouped:e=2,t=600,n=512,k=512,bf16,gradient", &[]),
    case("grouped:e=32,t=8,n=2048,k=1024,bf16,fused", "grouped:e=4,t=4,n=64,k=1024,bf16,fused", &[]),
    decode("grouped:e=8,t=4,n=2880,k=2880,bf16,mxfp4,fused", "grouped:e=2,t=4,n=32,k=2880,bf16,mxfp4,fused"),
    decode("grouped:e=8,t=4,n=2048,k=2048,nvfp4", "grouped:e=2,t=4,n=32,k=2048,nvfp4"),
    decode("grouped:e=8,t=4,n=2048,k=2048,bf16,fp8", "grouped:e=2,t=4,n=64,k=2048,bf16,fp8"),
    decode("grouped:e=8,t=128,n=2880,k=2880,bf16,mxfp4,fused", "grouped:e=2,t=32,n=256,k=2880,bf16,mxfp4,fused"),
    decode("grouped:e=8,t=128,n=4096,k=2048,bf16,fp8", "grouped:e=4,t=64,n=256,k=1024,bf16,fp8"),
    prefill("grouped:e=8,t=1024,n=2880,k=2880,bf16,mxfp4,fused", "grouped:e=2,t=384,n=256,k=256,bf16,mxfp4,fused"),
    prefill("grouped:e=8,t=8192,n=4096,k=1024,bf16,nvfp4", "grouped:e=2,t=600,n=256,k=256,bf16,nvfp4"),
    prefill("grouped:e=8,t=8192,n=4096,k=1024,bf16,fp8", "grouped:e=2,t=600,n=256,k=256,bf16,fp8"),
    prefill("grouped:e=8,t=8192,n=4096,k=1024,bf16,mxfp4,across", "grouped:e=2,t=600,n=256,k=256,bf16,mxfp4,across"),
    prefill("linear:m=4096,block=128,percent=20,bf16,fp8", "linear:m=256,n=512,block=128,per_row=2,bf16,fp8"),
    case(
        "linear:m=4096,n=4,block=32,percent=50,bf16,fp8",
        "linear:m=64,n=4,k=2048,block=32,percent=50,bf16,fp8",
        &["codes"],
    )
    .read_through_l1(&["scales"])
    .streaming()
    .hiding_widening(),
];

pub const MUTANTS: &[MutantCase] = &[
    ("spmm:m=512,n=512,k=448,block=256x112,per_row=4", "sm90_matmul_128x128_multicast_2x1_persistent"),
    ("spmm:m=640,n=256,k=384,block=128,per_row=3", "sm90_matmul_128x256_persistent"),
    ("spmm:m=1024,n=384,k=192,block=128x64,per_row=2", "sm90_matmul_128x192_pingpong"),
    ("spmm:m=1024,n=192,k=640,block=128x64,per_row=10", "sm90_matmul_128x192_pingpong"),
    ("spmm:m=256,n=64,k=1024,block=16,per_row=12", "sm90_matmul_row_window_64x256"),
    ("linear:m=16,n=2,k=512,block=16,per_row=32", "sm90_matmul_gemv_4_warps"),
    ("grouped:e=2,t=100,n=128,k=600,fused", "sm90_grouped_64x128_persistent"),
    ("grouped:e=1,t=300,n=64,k=600,fused", "sm90_grouped_128x128_multicast_2x1_persistent"),
    ("grouped:e=2,t=90,n=256,k=640,bf16,mxfp4,fused", "sm90_grouped_256x16_swapped_persistent"),
    ("grouped:e=2,t=40,n=128,k=640,fp8", "sm90_grouped_128x16_swapped_persistent"),
    ("grouped:e=1,t=16,n=128,k=640,nvfp4", "sm80_grouped_128x16_swapped"),
    ("grouped:e=2,t=200,n=128,k=64,gradient", "sm90_grouped_128x64"),
    ("spmm:m=64,n=64,k=640,block=64,per_row=10", "sm90_matmul_64x64"),
    ("spmm:m=64,n=64,k=640,block=64,per_row=10", "sm80_matmul_64x64"),
    ("spmm:m=64,n=64,k=640,block=64,per_row=10,narrow", "sm80_matmul_64x64_swapped"),
];
