//! Attention's backward pass.

use super::case::{AuditCase, MutantCase, case};

pub const CASES: &[AuditCase] = &[
    case("attention:b=2,h=32,q=4096,d=64,backward", "attention:h=2,q=256,d=64,backward", &[]),
    case("attention:b=2,h=16,q=8192,d=128,backward", "attention:h=2,q=256,d=128,backward", &[]),
    case("attention:b=2,h=16,q=8192,d=128,causal,bf16,backward", "attention:h=2,q=256,d=128,causal,bf16,backward", &[]),
    case("attention:b=2,h=8,q=4096,d=256,causal,backward", "attention:h=2,q=192,d=256,causal,backward", &[]),
    case("attention:b=2,h=16,q=8192,d=128,dropout,backward", "attention:h=2,q=256,d=128,dropout,backward", &[]),
    case(
        "attention:h=16,q=4096,d=128,rule=documents,backward",
        "attention:h=2,q=256,d=128,rule=documents,backward",
        &[],
    ),
    case("attention:h=16,q=2048,d=128,causal,f32,backward", "attention:h=1,q=128,d=128,causal,f32,backward", &[]),
    case("attention:h=4,q=2048,d=512,causal,bf16,backward", "attention:h=1,q=64,d=512,causal,bf16,backward", &[]),
];

pub const MUTANTS: &[MutantCase] = &[
    ("attention:h=5,q=300,k=256,d=64,backward", "sm90_backward"),
    ("attention:h=1,q=200,k=128,d=256,causal,backward", "sm90_backward"),
    ("attention:h=9,q=64,k=256,d=128,backward", "sm90_backward"),
    ("attention:h=1,q=200,k=64,d=256,dropout,backward", "sm90_backward"),
    ("attention:h=3,q=400,k=256,d=128,dropout,backward", "sm90_backward"),
    ("attention:h=1,q=200,k=256,d=64,backward", "sm80_backward"),
    ("attention:h=1,q=40x2,k=20x3+20x5,d=64,backward", "sm80_backward"),
    ("attention:h=1,q=100,k=64,d=256,f32,backward", "sm80_backward_64x32"),
];
