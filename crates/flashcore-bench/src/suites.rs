//! The cases of each suite, at each scale.

use anyhow::Result;
use flashcore_api::Device;

use crate::case::Case;

/// How large cases are.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Full size.
    Gpu,
    /// About an hour in all on two cores, with peers.
    Cpu,
    /// A few small cases, to rehearse.
    Emulator,
}

impl Scale {
    /// The one that suits `device`.
    pub fn of(device: &Device) -> Self {
        if device.is_emulated() {
            Self::Emulator
        } else if device.is_cuda() {
            Self::Gpu
        } else {
            Self::Cpu
        }
    }
}

/// Patterns of cases for each scale. `{a|b}` stands for each alternative in turn.
struct Suite {
    name: &'static str,
    gpu: &'static [&'static str],
    cpu: &'static [&'static str],
    emulator: &'static [&'static str],
}

const LATENCY_GRID: &[&str] = &["attention:h=8,d=64,b={8|16|32|1|2|4},q={128|256|512}"];

/// The suites that are timed, in order of value. The first two are the headline.
const TIMED: [Suite; 22] = [
    Suite { name: "latency", gpu: LATENCY_GRID, cpu: LATENCY_GRID, emulator: &["attention:h=2,q=128,d=64"] },
    Suite {
        name: "flagship",
        gpu: &["spmm:m=8192,block=512x112,per_row=16", "spmm:m=32,n=64,k=64,block=32x64,per_row=1"],
        cpu: &["spmm:m=8192,n=1024,block=512x112,per_row=16,{f16|bf16|f32}"],
        emulator: &["spmm:m=512,n=256,k=240,block=512x112,per_row=2"],
    },
    // Head layouts of Llama 3 8B and 70B, Qwen2 7B, SmolLM2 135M, Phi-3 mini, Phi-2 and Gemma 2 9B.
    Suite {
        name: "serving",
        gpu: &[
            // Prompts of odd lengths.
            "attention:h=32,kv=8,d=128,q={1152|577|2311|5003},causal,bf16",
            "attention:h=28,kv=4,d=128,q={801|3072},causal,bf16",
            "attention:{h=64,kv=8,d=128|h=9,kv=3,d=64|h=32,d=96|h=32,d=80|h=16,kv=8,d=256},q=1777,causal,bf16",
            // Ragged prefill: prompts of many lengths, and one long one among short ones.
            "attention:{h=32,kv=8,d=128|h=9,kv=3,d=64},q={16x100..2000|8000+24x30..300},causal,bf16",
            "attention:h=12,d=64,q=64x20..512",
            // A prompt or a piece of one beside decoding steps, in one paged cache.
            "attention:{h=32,kv=8,d=128|h=9,kv=3,d=64},q=2017+31x1,k=2017+31x200..8000,page=16,causal,bf16",
            "attention:h=32,kv=8,d=128,q=449+63x1,k=6593+63x500..4000,page=16,causal,bf16",
        ],
        cpu: &[
            "attention:{h=32,kv=8,d=128|h=28,kv=4,d=128|h=9,kv=3,d=64|h=32,d=96},q=577,causal,bf16",
            "attention:h=9,kv=3,d=64,q=1777,causal,{f16|bf16}",
            "attention:h=9,kv=3,d=64,q={8x100..1000|2000+12x30..300},causal,bf16",
            "attention:h=12,d=64,q=16x20..512",
            "attention:{h=32,kv=8,d=128|h=9,kv=3,d=64},q=241+15x1,k=1265+15x200..4000,page=16,causal,bf16",
        ],
        emulator: &["attention:h=3,kv=1,d=64,{q=150+2x9..70|q=70+2x1,k=90+2x100..400,page=16},causal,bf16"],
    },
    // A constant number of tokens and a constant width, as in FlashAttention's figures.
    Suite {
        name: "throughput",
        gpu: &["attention:{f16|bf16},{|causal,}{b=32,h=16,q=512,d=128|b=16,h=16,q=1024,d=128|b=8,h=16,q=2048,d=128|\
                b=4,h=16,q=4096,d=128|b=2,h=16,q=8192,d=128|b=1,h=16,q=16384,d=128|\
                b=32,h=32,q=512,d=64|b=16,h=32,q=1024,d=64|b=8,h=32,q=2048,d=64|\
                b=4,h=32,q=4096,d=64|b=2,h=32,q=8192,d=64|b=1,h=32,q=16384,d=64|\
                b=32,h=8,q=512,d=256|b=16,h=8,q=1024,d=256|b=8,h=8,q=2048,d=256|\
                b=4,h=8,q=4096,d=256|b=2,h=8,q=8192,d=256|b=1,h=8,q=16384,d=256}"],
        cpu: &["attention:{f32|bf16},{|causal,}{h=16,d=32|h=8,d=64|h=4,d=128},\
                {b=128,q=32|b=32,q=128|b=8,q=512|b=2,q=2048|b=1,q=4096}"],
        emulator: &["attention:h=1,q=256,d=128,causal,bf16"],
    },
    // Caches stop at 4 GiB, and on a CPU at 512 MiB, since the host holds a copy for the check.
    Suite {
        name: "decode",
        gpu: &[
            "attention:h=32,kv=8,q=1,k={32768+31x1024|64x100..8000},d=128,page=16",
            "attention:b=1,h=32,kv=8,q=1,k=2048,d=128",
            "attention:b={1|4},h=32,kv=8,q=1,k={1024|8192|32768|131072},d=128",
            "attention:b=16,h=32,kv=8,q=1,k={1024|8192|32768},d=128",
            "attention:b={64|128},h=32,kv=8,q=1,k={1024|8192},d=128",
        ],
        cpu: &[
            "attention:{f32|bf16},h=32,kv=8,q=1,k=32768+31x1024,d=128,page=16",
            "attention:{f32|bf16},{b=1,k=8192|b=1,k=32768|b=8,k=1024|b=4,k=8192},h=32,kv=8,q=1,d=128",
            "attention:{f32|bf16},b=4,k=8192,h=32,kv=8,q=1,d=128,page=16",
            "attention:{f32|bf16},b=4,k=8192,{h=9,kv=3|h=12},q=1,d=64{|,page=16}",
        ],
        emulator: &["attention:h=4,kv=1,q=1,k=3000+3x100,d=128,page=16"],
    },
    // Head layouts of Llama 3 8B, SmolLM2 135M and GPT-2.
    Suite {
        name: "short-decode",
        gpu: &["attention:bf16,{h=32,kv=8,d=128|h=9,kv=3,d=64|h=12,d=64},q=1,k={300|1024}"],
        cpu: &["attention:{f32|bf16},{h=32,kv=8,d=128|h=9,kv=3,d=64|h=12,d=64},q=1,k={300|1024|2048}"],
        emulator: &["attention:h=4,kv=1,q=1,k=300+3x100,d=128,page=16"],
    },
    // Each shape also runs with no mask, to show what a mask costs.
    Suite {
        name: "masks",
        gpu: &["attention:bf16,b=8,h=16,q=2048,d={64|128}\
                {|,mask=padding|,mask=causal-padding|,mask=eager|,mask=random|,mask=bias}"],
        cpu: &["attention:{f32|bf16},{b=8,h=8,q=512,d=64|b=2,h=4,q=2048,d=128}\
                {|,mask=padding|,mask=causal-padding|,mask=eager|,mask=random|,mask=bias}"],
        emulator: &["attention:b=2,h=1,q=200,d=64,mask=causal-padding"],
    },
    // Each shape runs flat and sharp.
    Suite {
        name: "sharp",
        gpu: &["attention:b=2,h=16,q=8192,d=128{|,sharp}"],
        cpu: &["attention:{f32|bf16},{b=2,h=8,q=1024,d=64|h=32,kv=8,q=1,k=8192,d=128}{|,sharp}"],
        emulator: &["attention:h=2,q=128,d=64,sharp"],
    },
    // Each beside the plain case that its target is stated against.
    Suite {
        name: "inference",
        gpu: &[
            "attention:b=16,h=32,kv=8,q=1,k=32768,d=128,page=16,{bf16|bf16,cache=e4m3}",
            "attention:h=16,q=16384,d=128,{|causal,}bf16,fp8",
            "attention:b=128,h={16|128},kv=1,q=1,k=8192,d=576,latent=512,page=64,{bf16|bf16,cache=e4m3}",
            "attention:b=32,h=128,kv=1,q=1,{k=2048|k=65536,selected=2048},d=576,latent=512,page=64,bf16",
            "attention:b=16,h=32,kv=8,q=1,{k=2048|k=65536,selected=2048},d=128,page=16,bf16",
            "attention:b=32,h=32,kv=8,q=1,k=8448,prefix=8192,d=128,page=16,{bf16|bf16,shared}",
            "attention:b=16,h=32,kv=8,{q=4|q=16,tree},k=32768,d=128,page=16,causal,{bf16|bf16,cache=e4m3}",
            "attention:h=32,kv=8,d=128,q=2017+31x1,k=2017+31x200..8000,page=16,causal,bf16,cache=e4m3",
        ],
        cpu: &[
            "attention:b=4,h=32,kv=8,q=1,k=32768,d=128,page=16,{bf16|bf16,cache=e4m3|bf16,cache=e5m2}",
            "attention:b=4,h={16|128},kv=1,q=1,k=8192,d=576,latent=512,page=64,bf16",
            "attention:b=2,h=32,kv=8,q=1,{k=2048|k=65536,selected=2048},d=128,page=16,bf16",
            "attention:b=2,h=16,kv=1,q=1,{k=2048|k=65536,selected=2048},d=576,latent=512,page=64,bf16",
            "attention:b=32,h=32,kv=8,q=1,k=8448,prefix=8192,d=128,page=16,{bf16|bf16,shared}",
        ],
        emulator: &["attention:h=4,kv=1,q=1,k=1000+3x100,d=128,page=16,bf16,cache=e4m3"],
    },
    // On a GPU the backward pass alone, as in FlashAttention's figures. On a CPU both passes.
    Suite {
        name: "training",
        gpu: &[
            "attention:bf16,backward,{|causal,}{b=1,h=16,q=16384,d=128|b=4,h=16,q=4096,d=128|b=16,h=16,q=1024,d=128|\
             b=1,h=32,q=16384,d=64|b=4,h=32,q=4096,d=64|b=16,h=32,q=1024,d=64|b=4,h=8,q=4096,d=256}",
            "attention:bf16,training,causal,{h=32,kv=8,d=128|h=9,kv=3,d=64},{b=4,q=2311|q=16x100..2000}",
        ],
        cpu: &[
            "attention:{f32|bf16},training,{|causal,}{b=8,h=8,q=128,d=64|b=2,h=8,q=512,d=64|h=4,q=2048,d=128}",
            "attention:{f32|bf16},training,causal,h=9,kv=3,d=64,{b=2,q=577|q=8x50..500}",
            "attention:{f32|bf16},training,b=4,h=12,q=256,d=32,mask=padding",
        ],
        emulator: &["attention:h=2,kv=1,q=150,d=64,causal,bf16,training"],
    },
    // Each shape runs without dropout and with it.
    Suite {
        name: "dropout",
        gpu: &["attention:bf16,{|backward,}{b=4,h=16,q=4096,d=128,causal|b=32,h=12,q=512,d=64}{|,dropout}"],
        cpu: &["attention:{f32|bf16},{|training,}b=2,h=8,q=512,d=64{|,dropout}"],
        emulator: &["attention:h=1,q=100,d=64,dropout"],
    },
    Suite {
        name: "rules",
        gpu: &["attention:bf16,{|backward,}b=2,h=16,q=8192,d={128|64},\
                rule={causal|window|alibi|softcap|documents|prefix|local-global|neighbourhood|relative}"],
        cpu: &["attention:{f32|bf16},h=4,q=4096,d=64,\
                rule={causal|window|alibi|softcap|documents|prefix|local-global|neighbourhood|relative}"],
        emulator: &["attention:h=1,q=260,d=64,rule=documents"],
    },
    Suite {
        name: "sparse",
        gpu: &[
            "spmm:m=8192,{|skewed,}block={128|64|32|16},percent={1|5|10|20|40|60|80|100}",
            "spmm:block=128,per_row={4|8|16|32|64},m={1024|2048|4096|8192|16384}",
        ],
        cpu: &[
            "spmm:m=2048,n=1024,block={128|64|32|16},percent={1|10|30|50|70|100}",
            "spmm:m=2048,n=1024,bf16,block={128|32},percent={10|30|50|70|100}",
            "spmm:m=2048,n=1024,block={128|32|16},percent={10|30},skewed",
            "spmm:n=1024,block=64,per_row={4|16},m={1024|2048|4096}",
        ],
        emulator: &["spmm:m=128,block=32,percent=50,skewed"],
    },
    // A pruned layer, for one token, a few and many.
    Suite {
        name: "layers",
        gpu: &["linear:m={4096|14336},k=4096,percent=50,narrow,bf16,block={16|32|64|128},n={1|4|8|16|256}"],
        cpu: &[
            "linear:m=4096,percent=50,narrow,same_type,{f32|bf16|f16},block={16|32|64|128},n={1|16|256}",
            "spmm:m=2048,n=1024,f32,same_type,percent={50|10},block={16|32|64|128}",
        ],
        emulator: &["linear:m=64,k=256,n=2,block=16,percent=50,narrow"],
    },
    // Scattered values: a pruned matrix, a graph, and a wide matrix beside a narrow one with as many values.
    Suite {
        name: "csr",
        gpu: &["spmm:block=1,f32,{m=8192,percent=2|m=1000000,per_row=16},n={1|8|32|128}"],
        cpu: &[
            "spmm:block=1,f32,same_type,{m=4096,percent=2|m=200000,per_row=16},n={1|2|4|8|16|32|64|128}",
            "spmm:block=1,f32,same_type,m=4096,per_row=64,n=16,k={4096|4194304}",
        ],
        emulator: &["spmm:m=64,n=2,block=1,percent=10,f32"],
    },
    // The experts of Mixtral 8x7B and Qwen3 30B; on a CPU, of Granite 3B and OLMoE. `e=1` gives the dense rate.
    Suite {
        name: "experts",
        gpu: &[
            "grouped:{e=8,n=28672,k=4096|e=128,n=1536,k=2048},t={8|256|16384},bf16,{|fused,}skewed",
            "grouped:{e=1,n=4096,k=14336|e=8,n=4096,k=14336|e=128,n=2048,k=768},t=16384,{bf16|bf16,across|bf16,gradient}",
        ],
        cpu: &[
            "grouped:{e=40,n=1024,k=1536|e=16,n=2048,k=1024},t={8|128|640},{f32|bf16}",
            "grouped:e={1|16},n=2048,k=1024,t=2048,{f32|bf16}",
            "grouped:e=16,n=2048,k=1024,t={8|128|2048},{fused|across},{f32|bf16}",
            "grouped:e=16,n=2048,k=1024,t=2048,{skewed|gradient},{f32|bf16}",
        ],
        emulator: &["grouped:e=3,t=100,n=128,k=64,fused"],
    },
    // The experts of GPT-OSS and of DeepSeek V3, packed and wide, from decoding to a prompt; and sparse layers in FP8.
    Suite {
        name: "quantized",
        gpu: &[
            "grouped:{e=32,n=5760,k=2880|e=64,n=4096,k=7168},t={4|256|16384},{bf16|bf16,fp8|bf16,mxfp4|bf16,nvfp4}",
            "grouped:e=32,n=5760,k=2880,t={4|16384},bf16,{fp8|mxfp4},{fused|across}",
            "linear:m=8192,n={1|8|2048},block={32|128},percent=30,narrow,bf16,fp8",
        ],
        cpu: &[
            "grouped:e=8,n=2880,k=2880,t={4|32|1024},{bf16|bf16,fp8|bf16,mxfp4|bf16,nvfp4}",
            "grouped:e=8,n=2880,k=2880,t={4|1024},{fp8|mxfp4},{f32|bf16,fused|bf16,across}",
            "linear:m=4096,n={1|8|256},block={32|128},percent=30,narrow,bf16,fp8",
        ],
        emulator: &["grouped:e=3,t=20,n=128,k=128,bf16,mxfp4,fused"],
    },
    // The linear attention of Qwen3.5-0.8B, Qwen3-Next and Kimi Linear: prompts, decoding, drafts and training.
    Suite {
        name: "delta",
        gpu: &[
            "delta:{h=16|h=16,hv=32|h=32,kda},d=128,bf16,{t=1024|t=16384|b=8,t=2048|t=16x100..2000}",
            "delta:{h=16,hv=32|h=32,kda},d=128,bf16,{b=1,t=1|b=32,t=1|b=256,t=1|b=32,t=4}",
            "delta:{h=16,hv=32|h=32,kda},d=128,bf16,{t=16384|b=8,t=2048},{backward|training}",
        ],
        cpu: &[
            "delta:{f32|bf16},d=128,{h=16,t=1024|h=16,hv=32,t=577|h=32,t=128,kda}",
            "delta:{f32|bf16},d=128,b={1|8},t=1,{h=16|h=16,hv=32|h=32,kda}",
            "delta:{f32|bf16},d=128,{h=16,t=1024|h=16,hv=32,t=577|h=8,t=128,kda},training",
        ],
        emulator: &["delta:h=1,t=70,d=64,bf16"],
    },
    // Each cell should take about as long for each stored value as its neighbours.
    Suite {
        name: "cliffs",
        gpu: &["linear:m=4096,narrow,percent={5|50},block={4|8|16|32x8|8x32|24|48|96},n={1|3|9|33|129|1000}"],
        cpu: &[
            "linear:m=2048,narrow,same_type,percent=20,{f32|bf16},block={2|3|4|8|1x16|16x1|24|96},n={1|3|9|33|200}",
            "spmm:m=2048,same_type,percent={1|90},{f32|f16},block={4|32},n={1|9|200}",
        ],
        emulator: &["linear:m=48,n=9,block=24,percent=50,narrow"],
    },
    Suite {
        name: "products",
        gpu: &[
            "{linear|sampled}:m=8192,block={128|32},percent=20,narrow",
            "spgemm:m=8192,block=512x112,per_row=16",
            "spmm:m=16384,n={1|8},block=64,percent=20",
            "spmm:m=8192,n=256,block=1,percent=1,{f16|f32}",
        ],
        cpu: &[
            "{linear|sampled}:m=2048,n=1024,block=64,percent=20",
            "spgemm:m=4096,block=512x112,per_row=8",
            "spmm:m=8192,n={1|8|32},block=64,percent=20",
            "spmm:m=4096,n=256,block={1|4},percent=1,f32",
        ],
        emulator: &["linear:m=64,block=16,percent=50,narrow"],
    },
    Suite {
        name: "features",
        gpu: &[
            "attention:b=16,h=32,kv=8,q=1,k=8192,d=128,{length=8192|page=16},f16",
            "attention:b=2,h=16,q=8192,d=128,{f16|causal,window=1024|blocks=4}",
            "attention:b=16,h=128,kv=1,q=1,k=8192,d=576,dv=512",
            // The options that the first four of the `rules` stand for.
            "attention:bf16,{|backward,}b=2,h=16,q=8192,d={128|64},{causal|causal,window=512|alibi|softcap}",
        ],
        cpu: &[
            "attention:{f32|bf16},h=4,q=4096,d=64,{causal|causal,window=512|alibi|softcap}",
            "attention:b=2,h=32,kv=8,q=1,k=8192,d=128,{length=8192|page=16},f16",
            "attention:h=4,q=4096,d=128,{f16|causal,window=512|blocks=4}",
        ],
        emulator: &["attention:h=1,q=200,d=64,causal,window=50"],
    },
    // Ten times the stored blocks should take ten times as long.
    Suite {
        name: "scaling",
        gpu: &["spmm:n=1024,k=8192,block=64,per_row=16,m={8192|81920}"],
        cpu: &["spmm:n=256,k=2048,block=32,per_row=8,m={2048|20480|204800}"],
        emulator: &["linear:m=128,block=16,percent=50,narrow"],
    },
];
const HEADLINE_SUITES: usize = 2;

const SMALL_CASES: &[&str] = &[
    "attention:b=2,h=4,q=700,d={64|128},{causal|bf16}",
    "attention:b=2,h=4,q=300,d={256|80},causal,window=100,biased",
    "attention:b=3,h=8,kv=2,q=1,k=4096,length=4001,d=128,page={16|1}",
    "attention:h=9,kv=3,d=64,{q=5x1..700|q=300+4x1,k=500+4x1..3000,page=16},causal,bf16",
    "attention:h=16,kv=1,q=1,k=2048,d=576,dv=512",
    "attention:h=2,q=1024,d=64,blocks=3",
    "attention:b=3,h=8,kv=2,{q=1|q=300|q=16,tree},k=2000,d=128,page=16,causal,bf16,cache=e4m3",
    "attention:h=4,q=700,d=128,causal,bf16,fp8",
    "attention:b=2,h=128,kv=1,q=1,k=1000,d=576,latent=512,page=64,{bf16|bf16,cache=e4m3,selected=300}",
    "attention:b=5,h=8,kv=2,q=1,k=1100,prefix=1024,d=128,page=16,{shared|f32,cache=f16}",
    "attention:b=2,h=4,kv=2,q=700,d={64|128|256},causal,bf16,training",
    "attention:h=9,kv=3,d=64,q=5x1..700,causal,window=100,biased,dropout,training",
    "attention:h=2,q=1100,d=128,rule={documents|relative},training",
    "attention:h=2,q=300,causal,{d=128,f32|d=512,bf16}{|,training}",
    "attention:h=2,q=700,d=128,mask={bias|random}",
    "spmm:m=1024,k=1000,block={512x112|32|3x5},percent=40",
    "spmm:m=1024,n=7,k=8192,block=64,percent=20,skewed,{bf16|f32}",
    "spmm:m=256,n=1001,block=64,percent=50,narrow",
    "{linear|sampled}:m=512,block=64,percent=30,narrow",
    "spgemm:m=1024,block=512x112,per_row=4",
    "linear:m=1024,n={1|8},block={16|64},percent=50,narrow",
    "grouped:e=8,t={5|1500},n=512,k=328,{bf16|fused|across|gradient|f32,fused}",
    "grouped:e=4,t={5|600},n=512,k=384,bf16,{fp8|mxfp4|nvfp4,fused|mxfp4,across}",
    "linear:m=1024,n={1|200},block=64,percent=50,narrow,fp8",
    "delta:h=2,hv=4,d=128,bf16,{b=3,t=1|t=3x1..300|t=300,training}{|,kda}",
];

const PROFILED_CASES: &[&str] = &[
    "spmm:m=8192,block=512x112,per_row=16",
    "attention:h=8,d=64,{b=8,q=128|b=32,q=512}",
    "attention:b=2,h=16,q=8192,d=128,{f16|causal,bf16|bf16,backward}",
    "attention:h=32,kv=8,q=1,k=32768+31x1024,d=128,page=16",
    "delta:h=16,hv=32,d=128,bf16,{t=8192|b=64,t=1}",
];

/// The suites that the bundle checks or profiles.
const UNTIMED: [Suite; 3] = [
    // Between them these reach every kernel, and they are small enough for a sanitizer.
    Suite {
        name: "kernels",
        gpu: SMALL_CASES,
        cpu: SMALL_CASES,
        emulator: &["attention:h=2,q=100,d=64,causal", "spmm:m=128,block=64,per_row=1,{f16|f32}"],
    },
    // Every block of a persistent grid gets several tiles.
    Suite {
        name: "full-size",
        gpu: &[
            "spmm:m=8192,block=512x112,per_row=16",
            "attention:h=8,d=64,b=32,q=512",
            "attention:b=2,h=32,kv=8,q=2100,d=128,{causal,bf16|f16}",
            "attention:b=2,h=16,kv=8,q=2100,d={256|96},causal",
            "attention:h=9,kv=3,d=64,q=24x100..2000,causal,bf16",
            "attention:h=32,kv=8,d=128,q=2017+31x1,k=2017+31x200..8000,page=16,causal,bf16",
            "attention:h=32,kv=8,q=1,k=32768+31x1024,d=128,page=16",
            "attention:b=2,h=16,q=4096,d=128,{causal,window=1024,biased|blocks=4}",
            "attention:b=2,h=32,kv=8,q=2100,d=128,causal,bf16,{fp8|cache=e4m3}",
            "attention:h=32,kv=8,q=1,k=32768+31x1024,d=128,page=16,bf16,cache=e4m3",
            "attention:h=128,kv=1,q=1,k=200x100..3000,d=576,latent=512,page=64,bf16",
            "attention:b=2,h=32,kv=8,q=2100,d={128|64},{causal,bf16|dropout},backward",
            "attention:h=9,kv=3,d=64,q=24x100..2000,causal,bf16,backward",
            "attention:b=2,h=16,q=4096,d=128,rule=local-global,training",
            "spmm:m=4096,skewed,block={128|32|16},percent=10",
            "{linear|sampled}:m=4096,block=128,percent=20,narrow",
            "linear:m=4096,n={1|2048},block={16|32},percent=30,narrow",
            "grouped:e=64,t={16|8192},n=2048,k=1024,skewed,{bf16|fused|gradient}",
            "delta:{h=16,hv=32|h=32,kda},d=128,bf16,{b=64,t=1|t=8x100..2000|b=2,t=2100,backward}",
        ],
        cpu: &["attention:h=8,q=1100,d=64,causal", "spmm:m=1024,skewed,block=32,percent=10"],
        emulator: &["attention:h=9,q=130,d=64,causal"],
    },
    // One case for each headline kernel.
    Suite { name: "profiled", gpu: PROFILED_CASES, cpu: PROFILED_CASES, emulator: &["attention:h=2,q=128,d=64"] },
];

/// Every combination of a pattern's alternatives. The last varies fastest.
fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else { return vec![pattern.into()] };
    let (alternatives, after) = rest.split_once('}').expect("a suite's braces are closed");
    alternatives.split('|').flat_map(|alternative| expand(&format!("{before}{alternative}{after}"))).collect()
}

/// A case, and the suite that it is reported under.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The suite's name.
    pub suite: String,
    /// The case.
    pub case: Case,
}

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.suite, self.case.name)
    }
}

/// The cases that a word stands for: `headline`, `all`, a suite, a case's name, or `SUITE/CASE`.
pub fn select(word: &str, scale: Scale) -> Result<Vec<Entry>> {
    let suites: Vec<&Suite> = match word {
        "headline" => TIMED[..HEADLINE_SUITES].iter().collect(),
        "all" => TIMED.iter().collect(),
        _ => TIMED.iter().chain(&UNTIMED).filter(|suite| suite.name == word).collect(),
    };
    if suites.is_empty() {
        let (suite, name) = word.split_once('/').unwrap_or(("cases", word));
        return Ok(vec![Entry { suite: suite.into(), case: name.parse()? }]);
    }
    let mut entries = Vec::new();
    for suite in suites {
        let patterns = match scale {
            Scale::Gpu => suite.gpu,
            Scale::Cpu => suite.cpu,
            Scale::Emulator => suite.emulator,
        };
        for name in patterns.iter().flat_map(|pattern| expand(pattern)) {
            entries.push(Entry { suite: suite.name.into(), case: name.parse()? });
        }
    }
    Ok(entries)
}

/// Sorts races into the order of the suites. Cases that no suite lists come after those that one does.
pub fn sort_as_listed<T>(races: &mut [T], scale: Scale, names: impl Fn(&T) -> (&str, &str)) -> Result<()> {
    let listed = select("all", scale)?;
    races.sort_by_cached_key(|race| {
        let (suite, case) = names(race);
        let suite_rank = TIMED.iter().position(|timed| timed.name == suite).unwrap_or(usize::MAX);
        let case_rank = listed.iter().position(|entry| entry.suite == suite && entry.case.name == case);
        (suite_rank, suite.to_owned(), case_rank.unwrap_or(usize::MAX))
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alternatives_multiply() {
        assert_eq!(expand("a:x={1|2},{|on,}y=3"), ["a:x=1,y=3", "a:x=1,on,y=3", "a:x=2,y=3", "a:x=2,on,y=3"]);
    }

    #[test]
    fn every_suite_parses_at_every_scale() {
        for scale in [Scale::Gpu, Scale::Cpu, Scale::Emulator] {
            for suite in TIMED.iter().chain(&UNTIMED) {
                assert!(!select(suite.name, scale).unwrap().is_empty());
            }
        }
        assert_eq!(select("latency", Scale::Gpu).unwrap().len(), 18);
        assert_eq!(select("throughput", Scale::Gpu).unwrap().len(), 72);
    }
}
