//! The forward pass where even Hopper runs it on `mma.sync`.

use super::case::{AuditCase, MutantCase, case};

pub const CASES: &[AuditCase] = &[
    case("attention:b=4,h=16,kv=1,q=1,k=8192,d=576,dv=512", "attention:h=16,kv=1,q=1,k=256,d=576,dv=512", &[]),
    case(
        "attention:b=16,h=32,kv=8,q=1,k=8192,d=128,page=16,bf16,cache=e4m3",
        "attention:h=4,kv=1,q=1,k=2048,d=128,page=16,bf16,cache=e4m3",
        &["k", "v"],
    )
    .streaming(),
    case("attention:h=16,q=4096,d=128,causal,f32", "attention:h=1,q=128,d=128,causal,f32", &["q"]),
    case("attention:b=16,h=32,kv=8,q=1,k=2048,d=128,f32", "attention:h=4,kv=1,q=1,k=512,d=128,f32", &["k", "v"])
        .streaming(),
];

pub const MUTANTS: &[MutantCase] = &[
    ("attention:h=2,kv=1,q=40x1+300,k=40x16+300,d=128,causal,page=16", "sm80_attention_64x64"),
    ("attention:h=1,q=64,k=200,d=128", "sm80_attention_64x64"),
    ("attention:h=1,q=1,k=2048,length=2000,d=64,page=16", "sm80_attention_64x64"),
    ("attention:b=5,h=4,kv=1,q=1,k=2048,length=2000,d=64,page=16,cache=e4m3", "sm80_attention_decode_16x128"),
    ("attention:h=1,q=64,k=100,d=64,f32", "sm80_attention_64x32"),
    ("attention:h=1,q=64,k=100,d=320", "sm80_attention_64x32_team2"),
    ("attention:h=1,q=64,k=40,d=1024,dv=64,f32", "sm80_attention_64x32"),
];
