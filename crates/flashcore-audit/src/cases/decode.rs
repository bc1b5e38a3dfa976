//! Decoding, mixed batches and shared prefixes, which split the keys among blocks.

use super::case::{AuditCase, MutantCase, case};

pub const CASES: &[AuditCase] = &[
    case("attention:b=4,h=32,kv=8,q=1,k=8192,d=128", "attention:h=4,kv=1,q=1,k=4096,d=128", &["k", "v"]).streaming(),
    case(
        "attention:b=16,h=32,kv=8,q=1,k=2048,d=128,page=16",
        "attention:b=2,h=8,kv=2,q=1,k=1024,d=128,page=16",
        &["k", "v"],
    )
    .streaming(),
    case(
        "attention:h=32,kv=8,q=2000+15x1,k=2000+15x2048,d=128,causal,page=16",
        "attention:h=4,kv=1,q=2x1+192,k=2x512+192,d=128,causal,page=16",
        &[],
    ),
    // The prefix's result is merged into that of the sequences' own keys, in place.
    case(
        "attention:b=32,h=32,kv=8,q=1,k=8448,prefix=8192,d=128,page=16,bf16,shared",
        "attention:b=4,h=4,kv=1,q=1,k=640,prefix=512,d=128,page=16,bf16,shared",
        &["k", "v"],
    )
    .streaming()
    .writers(2),
];

pub const MUTANTS: &[MutantCase] = &[
    // The last block to arrive combines the splits.
    ("attention:h=4,kv=1,q=1,k=1000,d=64", "sm90_attention_64x64"),
    ("attention:h=4,kv=1,q=1,k=1000,d=64", "sm80_attention_64x64"),
    ("attention:h=16,kv=1,q=1,k=1000,d=192,latent=128", "sm90_attention_latent_64x64"),
    // The longest tiles are halved, by the host and after sorting.
    ("attention:h=1,q=600,d=64,causal", "sm90_attention_128x128"),
    ("attention:h=1,q=500+3x20,d=64,causal", "sm90_attention_128x64"),
    ("attention:h=2,kv=1,q=5x1+300,k=5x200+300,d=64,causal,page=16", "sm90_attention_128x64"),
    ("attention:b=2,h=4,kv=1,q=1,k=400,prefix=256,d=64,page=16,shared", "sm80_attention_decode_16x128_shared"),
];
