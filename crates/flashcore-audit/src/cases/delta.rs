//! The gated delta rule. `python/flash_linear_attention.py` has the first five cases too.

use super::case::{AuditCase, MutantCase, case};

pub const CASES: &[AuditCase] = &[
    case("delta:b=64,t=1,h=16,hv=32,d=128,bf16", "delta:b=2,t=1,h=1,hv=2,d=128,bf16", &["state"]),
    case("delta:t=8192,h=16,hv=32,d=128,bf16", "delta:t=512,h=1,hv=2,d=128,bf16", &["v", "state"]),
    case("delta:t=8192,h=32,d=128,bf16,kda", "delta:t=512,h=1,d=128,bf16,kda", &["q", "k", "v", "g", "state"]),
    case("delta:t=8192,h=16,hv=32,d=128,bf16,backward", "delta:t=512,h=1,hv=2,d=128,bf16,backward", &["state"]),
    case("delta:t=8192,h=32,d=128,bf16,kda,backward", "delta:t=512,h=1,d=128,bf16,kda,backward", &["state"]),
    case("delta:t=4x100..900,h=16,d=96,dv=192", "delta:t=70+30,h=1,d=96,dv=192", &["v", "state"]),
    case("delta:t=1024,h=16,d=128,f32,kda,backward", "delta:t=80,h=1,d=128,f32,kda,backward", &["state"]),
    case("delta:t=1024,h=16,d=256,dv=64,f32,kda", "delta:t=40,h=1,d=256,dv=64,f32,kda", &["v", "state"]),
];

pub const MUTANTS: &[MutantCase] = &[
    ("delta:t=7,h=1,d=64,bf16", "sm80_delta_recurrent"),
    ("delta:t=100,h=1,d=32,bf16", "sm80_delta_chunked_32"),
    ("delta:t=100,h=1,d=64,dv=128,bf16,kda,backward", "sm80_delta_backward_32"),
];
