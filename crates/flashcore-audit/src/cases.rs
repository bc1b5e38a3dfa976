//! The cases whose kernels are audited.

/// A case that a configuration is chosen for.
pub struct AuditCase {
    /// Its name.
    pub full: &'static str,
    /// One like it that is small enough for the emulator.
    pub small: &'static str,
    /// The operands that its kernel should read once.
    pub read_once: &'static [&'static str],
    /// The blocks that must each read those, where there is no multicast.
    pub readers_without_multicast: u32,
    /// The launches that write its output.
    pub writers: u32,
}

const fn case(full: &'static str, small: &'static str, read_once: &'static [&'static str]) -> AuditCase {
    AuditCase { full, small, read_once, readers_without_multicast: 1, writers: 1 }
}

/// Between them they reach every default configuration.
pub const CASES: &[AuditCase] = &[
    case("attention:b=8,q=128,d=64", "attention:h=4,q=128,d=64", &["q"]),
    case("attention:b=32,q=512,d=64", "attention:h=4,q=384,d=64", &["q"]),
    case("attention:b=2,h=32,q=4096,d=64,causal", "attention:h=4,q=384,d=64,causal", &["q"]),
    case("attention:b=2,h=16,q=8192,d=128", "attention:h=4,q=256,k=704,d=128", &["q"]),
    case("attention:b=2,h=16,q=8192,d=128,causal,bf16", "attention:h=4,q=512,d=128,causal,bf16", &["q"]),
    case("attention:b=2,h=8,q=4096,d=256,causal", "attention:h=2,q=256,d=256,causal", &["q"]),
    case(
        "attention:b=2,h=16,q=4096,d=128,causal,window=1024,biased",
        "attention:h=4,q=256,d=128,causal,window=100,biased",
        &["q"],
    ),
    case("attention:b=2,h=16,q=4096,d=128,blocks=4", "attention:h=2,q=512,d=128,blocks=4", &["q"]),
    case("attention:b=4,h=32,kv=8,q=1,k=8192,d=128", "attention:h=4,kv=1,q=1,k=4096,d=128", &["k", "v"]),
    case(
        "attention:b=16,h=32,kv=8,q=1,k=2048,d=128,page=16",
        "attention:b=2,h=8,kv=2,q=1,k=1024,d=128,page=16",
        &["k", "v"],
    ),
    case("attention:b=2,h=32,q=2048,d=80,causal", "attention:h=2,q=256,d=80,causal", &["q"]),
    case("attention:b=2,h=16,kv=8,q=2048,d=256,causal,biased", "attention:h=2,kv=1,q=192,d=256,causal,biased", &["q"]),
    case("attention:h=32,kv=8,q=3000+700+1900,d=128,causal", "attention:h=4,kv=1,q=160+32+96,d=128,causal", &["q"]),
    case(
        "attention:h=32,kv=8,q=2000+15x1,k=2000+15x2048,d=128,causal,page=16",
        "attention:h=4,kv=1,q=2x1+192,k=2x512+192,d=128,causal,page=16",
        &[],
    ),
    case("attention:b=4,h=16,kv=1,q=1,k=8192,d=576,dv=512", "attention:h=16,kv=1,q=1,k=256,d=576,dv=512", &[]),
    case(
        "attention:b=16,h=32,kv=8,q=1,k=8192,d=128,page=16,bf16,cache=e4m3",
        "attention:h=4,kv=1,q=1,k=2048,d=128,page=16,bf16,cache=e4m3",
        &["k", "v"],
    ),
    case(
        "attention:b=16,h=32,kv=8,q=16,k=8192,d=128,page=16,causal,tree,bf16,cache=e4m3",
        "attention:h=4,kv=1,q=16,k=1024,d=128,page=16,causal,tree,bf16,cache=e4m3",
        &["k", "v"],
    ),
    case(
        "attention:b=2,h=32,kv=8,q=2048,d=128,causal,bf16,cache=e4m3",
        "attention:h=4,kv=1,q=256,d=128,causal,bf16,cache=e4m3",
        &["q"],
    ),
    case("attention:h=16,q=16384,d=128,bf16,fp8", "attention:h=4,q=128,k=384,d=128,bf16,fp8", &["q"]),
    case(
        "attention:b=16,h=16,kv=1,q=1,k=4096,d=576,latent=512,page=64,bf16",
        "attention:h=16,kv=1,q=1,k=512,d=576,latent=512,page=64,bf16",
        &["k"],
    ),
    // With 99 KiB of shared memory a block has room for 16 of these heads.
    AuditCase {
        readers_without_multicast: 8,
        ..case(
            "attention:b=16,h=128,kv=1,q=1,k=4096,d=576,latent=512,page=64,bf16",
            "attention:h=128,kv=1,q=1,k=384,d=576,latent=512,page=64,bf16",
            &["k"],
        )
    },
    case(
        "attention:b=16,h=16,kv=1,q=1,k=8192,selected=2048,d=576,latent=512,page=64,bf16,cache=e4m3",
        "attention:h=16,kv=1,q=1,k=384,selected=384,d=576,latent=512,page=64,bf16,cache=e4m3",
        &["k"],
    ),
    // The prefix's result is merged into that of the sequences' own keys, in place.
    AuditCase {
        writers: 2,
        ..case(
            "attention:b=32,h=32,kv=8,q=1,k=8448,prefix=8192,d=128,page=16,bf16,shared",
            "attention:b=4,h=4,kv=1,q=1,k=640,prefix=512,d=128,page=16,bf16,shared",
            &["k", "v"],
        )
    },
    case("attention:b=2,h=32,q=4096,d=64,backward", "attention:h=2,q=256,d=64,backward", &[]),
    case("attention:b=2,h=16,q=8192,d=128,backward", "attention:h=2,q=256,d=128,backward", &[]),
    case("attention:b=2,h=16,q=8192,d=128,causal,bf16,backward", "attention:h=2,q=256,d=128,causal,bf16,backward", &[]),
    case("attention:b=2,h=8,q=4096,d=256,causal,backward", "attention:h=2,q=192,d=256,causal,backward", &[]),
    case("attention:b=2,h=16,q=8192,d=128,dropout", "attention:h=4,q=256,k=352,d=128,dropout", &["q"]),
    case("attention:b=2,h=16,q=8192,d=128,dropout,backward", "attention:h=2,q=256,d=128,dropout,backward", &[]),
    // Each rule follows the option that it stands for.
    case("attention:h=16,q=4096,d=128,causal", "attention:h=4,q=256,d=128,causal", &["q"]),
    case("attention:h=16,q=4096,d=128,rule=causal", "attention:h=4,q=256,d=128,rule=causal", &["q"]),
    case("attention:h=16,q=4096,d=128,alibi", "attention:h=4,q=256,d=128,alibi", &["q"]),
    case("attention:h=16,q=4096,d=128,rule=alibi", "attention:h=4,q=256,d=128,rule=alibi", &["q"]),
    case("attention:h=16,q=4096,d=128,softcap", "attention:h=4,q=256,d=128,softcap", &["q"]),
    case("attention:h=16,q=4096,d=128,rule=softcap", "attention:h=4,q=256,d=128,rule=softcap", &["q"]),
    case(
        "attention:h=16,q=4096,d=128,rule=documents,backward",
        "attention:h=2,q=256,d=128,rule=documents,backward",
        &[],
    ),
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
];
