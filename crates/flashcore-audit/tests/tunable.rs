//! Which configurations the tuner is spared, and which it still tries.

use flashcore_bench::pack::{configurations, typical_specs};
use flashcore_bench::workload::Workload;
use flashcore_runtime::Scope;

/// A target and a case, a kernel that the tuner tries for them, and one that only repeats work.
const CASES: [[&str; 4]; 9] = [
    ["sm_80", "delta:b=4,t=1,h=2,d=64", "sm80_delta_recurrent", "sm80_delta_chunked_64"],
    ["sm_80", "delta:t=1024,h=2,d=64", "sm80_delta_chunked_64", "sm80_delta_recurrent"],
    ["sm_80", "attention:h=8,q=1024,d=64", "sm80_attention_64x64", "sm80_attention_decode_16x64"],
    ["sm_80", "attention:h=2,q=1024,d=512,causal", "sm80_attention_32x32_team4", "sm80_attention_64x32"],
    [
        "sm_90a",
        "attention:h=128,kv=1,q=1,k=8192,d=576,latent=512",
        "sm90_attention_latent_128x64",
        "sm90_attention_latent_64x64",
    ],
    ["sm_90a", "attention:h=8,q=2048,d=128,bf16,mask=bias", "sm90_attention_128x128", "sm90_attention_128x176_serial"],
    [
        "sm_90a",
        "grouped:e=2,t=4,n=512,k=512,nvfp4",
        "sm90_grouped_gemv_8_warps",
        "sm90_grouped_64x32_swapped_persistent",
    ],
    [
        "sm_90a",
        "grouped:e=2,t=4,n=512,k=512,bf16,fp8",
        "sm90_grouped_64x32_swapped_persistent",
        "sm80_grouped_32x32_swapped",
    ],
    [
        "sm_90a",
        "grouped:e=2,t=4096,n=2048,k=256,bf16,fp8",
        "sm90_grouped_128x128_swapped_persistent",
        "sm90_grouped_128x32_swapped_persistent",
    ],
];

#[test]
fn the_tuner_leaves_out_only_what_repeats_work() {
    for [target, case, tried, spared] in CASES {
        let workload = Workload::generate(&case.parse().unwrap()).unwrap();
        let specs = typical_specs(target.parse().unwrap());
        let listed = configurations(&workload.call().unwrap(), specs, Scope::All).unwrap();
        let names = Vec::from_iter(listed.iter().map(|(name, _)| name.as_str()));
        assert!(names.contains(&tried) && !names.contains(&spared), "{case} on {target}: {names:?}");
    }
}
