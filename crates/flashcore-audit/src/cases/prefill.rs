//! Attention's forward pass on prompts, and on 8-bit and latent caches.

use super::case::{AuditCase, MutantCase, case};

pub const CASES: &[AuditCase] = &[
    case("attention:b=8,q=128,d=64", "attention:h=4,q=128,d=64", &["q"]),
    case("attention:b=32,q=512,d=64", "attention:h=4,q=384,d=64", &["q"]),
    case("attention:b=2,h=32,q=4096,d=64,causal", "attention:h=4,q=384,d=64,causal", &["q"]),
    case("attention:b=2,h=16,q=8192,d=128", "attention:h=4,q=256,k=704,d=128", &["q"]),
    case("attention:b=2,h=16,q=8192,d=128,causal,bf16", "attention:h=4,q=512,d=128,causal,bf16", &["q"]),
    case("attention:b=2,h=8,q=4096,d=256,causal", "attention:h=2,q=256,d=256,causal", &["q"]),
    case("attention:b=2,h=8,q=4096,d=256", "attention:h=2,q=256,k=240,d=256", &["q"]),
    case("attention:b=2,h=8,q=4096,d=512,causal,bf16", "attention:h=1,q=256,d=512,causal,bf16", &["q"]),
    case("attention:b=2,h=4,q=4096,d=128,bf16,mask=bias", "attention:h=2,q=256,d=128,bf16,mask=bias", &["q", "mask"]),
    case("attention:b=2,h=16,q=2048,d=128,mask=random", "attention:h=2,q=256,d=128,mask=random", &["q"]),
    case("attention:b=4,h=32,kv=8,q=2048,d=128,causal,page=8", "attention:h=4,kv=1,q=256,d=128,causal,page=8", &["q"]),
    case(
        "attention:b=2,h=16,q=4096,d=128,causal,window=1024,biased",
        "attention:h=4,q=256,d=128,causal,window=100,biased",
        &["q"],
    ),
    case("attention:b=2,h=16,q=4096,d=128,blocks=4", "attention:h=2,q=512,d=128,blocks=4", &["q"]),
    case("attention:b=2,h=32,q=2048,d=80,causal", "attention:h=2,q=256,d=80,causal", &["q"]),
    case("attention:b=2,h=16,kv=8,q=2048,d=256,causal,biased", "attention:h=2,kv=1,q=192,d=256,causal,biased", &["q"]),
    case("attention:h=32,kv=8,q=3000+700+1900,d=128,causal", "attention:h=4,kv=1,q=160+32+96,d=128,causal", &["q"]),
    case(
        "attention:b=16,h=32,kv=8,q=16,k=8192,d=128,page=16,causal,tree,bf16,cache=e4m3",
        "attention:h=4,kv=1,q=16,k=1024,d=128,page=16,causal,tree,bf16,cache=e4m3",
        &["k", "v"],
    )
    .streaming(),
    case(
        "attention:b=2,h=32,kv=8,q=2048,d=128,causal,bf16,cache=e4m3",
        "attention:h=4,kv=1,q=256,d=128,causal,bf16,cache=e4m3",
        &["q"],
    ),
    // A server's step, in which only a part of Q fits the registers.
    case(
        "attention:h=32,kv=8,q=2000+3x1,k=4x2048,d=128,causal,page=16,bf16,cache=e4m3",
        "attention:h=4,kv=1,q=192+1,k=2x256,d=128,causal,page=16,bf16,cache=e4m3",
        &[],
    ),
    case("attention:h=16,q=16384,d=128,bf16,fp8", "attention:h=4,q=128,k=480,d=128,bf16,fp8", &["q"]),
    case(
        "attention:b=16,h=16,kv=1,q=1,k=4096,d=576,latent=512,page=64,bf16",
        "attention:h=16,kv=1,q=1,k=512,d=576,latent=512,page=64,bf16",
        &["k"],
    )
    .streaming(),
    // With 99 KiB of shared memory a block has room for 16 of these heads.
    case(
        "attention:b=16,h=128,kv=1,q=1,k=4096,d=576,latent=512,page=64,bf16",
        "attention:h=128,kv=1,q=1,k=384,d=576,latent=512,page=64,bf16",
        &["k"],
    )
    .readers_without_multicast(8),
    case(
        "attention:b=16,h=128,kv=1,q=1,k=4096,d=576,latent=512,page=64,bf16,cache=e4m3",
        "attention:h=128,kv=1,q=1,k=384,d=576,latent=512,page=64,bf16,cache=e4m3",
        &["k"],
    )
    .readers_without_multicast(8),
    case(
        "attention:b=16,h=64,kv=1,q=1,k=4096,d=576,latent=512,page=64,bf16,cache=e4m3",
        "attention:h=64,kv=1,q=1,k=384,d=576,latent=512,page=64,bf16,cache=e4m3",
        &["k"],
    )
    .readers_without_multicast(4),
    case(
        "attention:b=16,h=16,kv=1,q=1,k=8192,selected=2048,d=576,latent=512,page=64,bf16,cache=e4m3",
        "attention:h=16,kv=1,q=1,k=384,selected=384,d=576,latent=512,page=64,bf16,cache=e4m3",
        &["k"],
    )
    .streaming(),
    case("attention:b=2,h=16,q=8192,d=128,dropout", "attention:h=4,q=256,k=352,d=128,dropout", &["q"]),
    // Each rule follows the option that it stands for.
    case("attention:h=16,q=4096,d=128,causal", "attention:h=4,q=256,d=128,causal", &["q"]),
    case("attention:h=16,q=4096,d=128,rule=causal", "attention:h=4,q=256,d=128,rule=causal", &["q"]),
    case("attention:h=16,q=4096,d=128,alibi", "attention:h=4,q=256,d=128,alibi", &["q"]),
    case("attention:h=16,q=4096,d=128,rule=alibi", "attention:h=4,q=256,d=128,rule=alibi", &["q"]),
    case("attention:h=16,q=4096,d=128,softcap", "attention:h=4,q=256,d=128,softcap", &["q"]),
    case("attention:h=16,q=4096,d=128,rule=softcap", "attention:h=4,q=256,d=128,rule=softcap", &["q"]),
];

pub const MUTANTS: &[MutantCase] = &[
    ("attention:h=9,q=128,k=200,d=128", "sm90_attention_128x176"),
    ("attention:h=9,q=128,k=200,d=64", "sm90_attention_128x64"),
    ("attention:h=5,q=256,d=64,blocks=2", "sm90_attention_128x64"),
    ("attention:h=4,q=640,k=64,d=64,causal", "sm90_attention_128x64"),
    ("attention:h=9,q=64,k=200,d=128", "sm90_attention_64x64_serial"),
    ("attention:h=1,q=128,k=256,length=200,d=64,page=16", "sm90_attention_128x64"),
    ("attention:h=2,q=150,k=300,d=64,causal,window=100", "sm90_attention_128x64"),
    ("attention:h=3,q=300,k=200,d=64", "sm90_attention_128x64_pair"),
    ("attention:h=5,q=128,k=300,d=64,cache=e4m3,page=4", "sm90_attention_128x64_gathered"),
    ("attention:h=5,q=64,k=400,d=64,cache=e4m3,page=4", "sm90_attention_64x64_gathered_stages3"),
    ("attention:h=5,q=128,k=520,d=64,cache=e4m3", "sm90_attention_128x64_widened"),
    ("attention:h=2,q=1536,k=64,d=64,causal,cache=e4m3", "sm90_attention_128x64_widened"),
    ("attention:h=17,q=128,k=64,d=64,cache=e4m3", "sm90_attention_128x64_widened"),
    ("attention:h=17,q=40,k=64,d=64", "sm90_attention_128x64"),
    ("attention:h=9,q=128,k=200,d=256", "sm90_attention_128x80"),
    ("attention:h=9,q=100,k=40,d=256", "sm90_attention_128x80"),
    ("attention:h=9,q=100,k=48,length=40,d=256,page=16", "sm90_attention_128x64"),
    ("attention:h=13,q=128,k=192,d=64,mask=padding", "sm90_attention_128x64"),
    ("attention:h=17,q=128,k=64,length=60,d=64,page=16", "sm90_attention_128x64"),
    ("attention:h=5,q=128,k=200,d=64,mask=bias", "sm90_attention_128x64"),
    ("attention:h=5,q=128,k=200,d=64,mask=random", "sm90_attention_128x64"),
    ("attention:h=9,q=64,k=330,d=320,dv=128", "sm90_attention_wide_64x64"),
    ("attention:h=17,q=64,k=64,length=60,d=320,dv=128,page=16", "sm90_attention_wide_64x64"),
    ("attention:h=2,q=64,k=256,length=250,d=320,dv=128,causal,window=100", "sm90_attention_wide_64x64"),
    ("attention:h=3,q=128,k=200,d=320,dv=128", "sm90_attention_wide_128x64"),
    ("attention:h=13,q=128,k=64,d=64,cache=e4m3,page=4", "sm90_attention_128x64_gathered"),
    ("attention:h=2,q=1536,k=64,d=64,causal,cache=e4m3,page=4", "sm90_attention_128x64_gathered"),
    ("attention:h=13,q=128,k=96,d=128,bf16,fp8", "sm90_attention_fp8_128x160"),
    ("attention:h=5,q=128,k=500,d=128,bf16,fp8", "sm90_attention_fp8_128x160"),
    ("attention:h=5,q=500,k=100,d=128,causal,bf16,fp8", "sm90_attention_fp8_128x160"),
    ("attention:b=9,h=64,kv=1,q=1,k=256,length=250,d=192,latent=128,page=64", "sm90_attention_latent_64x64"),
    (
        "attention:b=5,h=64,kv=1,q=1,k=256,length=250,d=192,latent=128,page=64,causal,window=100",
        "sm90_attention_latent_64x64",
    ),
    (
        "attention:b=5,h=64,kv=1,q=1,k=256,length=250,d=192,latent=128,page=64,causal,window=150",
        "sm90_attention_latent_64x64",
    ),
    ("attention:b=3,h=128,kv=1,q=1,k=192,length=190,d=192,latent=128,page=64", "sm90_attention_latent_128x64"),
    ("attention:b=9,h=64,kv=1,q=1,k=256,selected=250,d=192,latent=128", "sm90_attention_latent_64x64_gathered"),
    ("attention:b=3,h=128,kv=1,q=1,k=256,d=192,latent=128,cache=e4m3", "sm90_attention_latent_128x64_gathered"),
    ("attention:h=64,kv=1,q=24,k=4,d=192,latent=128,causal", "sm90_attention_latent_64x64"),
    ("attention:h=64,kv=1,q=24,k=4,d=192,latent=128,causal,page=4", "sm90_attention_latent_64x64_gathered"),
];
