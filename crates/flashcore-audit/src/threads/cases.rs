//! The calls whose threads are counted. Most have one sequence and few heads, which leaves the least to share.
//!
//! Heads are narrow to keep Callgrind quick. That only gives a serial pass more weight.

use anyhow::Result;
use flashcore_api::Device;
use flashcore_bench::workload::Workload;

use super::calls::{self, Measure};

/// As the benchmark names them.
const BENCHMARKS: &[&str] = &[
    // Prompts.
    "attention:f32,h=8,q=512,d=32,causal",
    "attention:bf16,h=1,q=2048,d=32,causal",
    "attention:f32,h=12,q=197,d=64",
    "attention:f32,h=8,kv=2,q=16,k=4096,d=32,causal",
    "attention:f32,h=4,q=1000+12x10..60,d=32,causal",
    "attention:bf16,h=8,kv=2,q=97+15x1,k=609+15x100..2000,d=32,page=16,causal",
    // Decoding.
    "attention:bf16,h=32,kv=8,q=1,k=2048,d=128",
    "attention:bf16,h=8,kv=1,q=1,k=32768,d=64,page=16",
    "attention:bf16,h=8,kv=2,q=1,k=32768+31x256,d=64,page=16",
    "attention:bf16,h=8,kv=2,q=1,k=16384,d=64,page=16,cache=e4m3",
    "attention:bf16,h=8,kv=2,q=8,tree,k=4096,d=64,page=16,causal",
    "attention:bf16,h=16,kv=1,q=1,k=8192,d=192,latent=128,page=64",
    "attention:bf16,h=128,kv=1,q=1,k=4096,d=96,latent=64,page=64",
    "attention:bf16,h=32,kv=8,q=1,k=8192,selected=2048,d=128,page=16",
    "attention:bf16,h=16,kv=1,q=128,k=2048,selected=256,d=96,latent=64,page=64",
    "attention:bf16,b=16,h=8,kv=2,q=1,k=4224,prefix=4096,d=64,page=16,shared",
    // Masks and rules.
    "attention:f32,h=4,q=512,d=32,mask=random",
    "attention:f32,h=4,q=512,d=32,mask=bias",
    "attention:f32,h=4,q=1024,d=32,blocks=4",
    "attention:f32,h=2,q=4096,d=32,causal,window=128",
    "attention:f32,h=4,q=1024,d=32,rule=documents",
    "attention:f32,h=4,q=512,d=32,rule=relative",
    // The backward pass.
    "attention:f32,backward,h=8,q=512,d=16,causal",
    "attention:bf16,backward,h=8,kv=1,q=512,d=16,causal,dropout",
    "attention:f32,backward,h=1,q=2048,d=16,causal",
    "attention:f32,backward,h=12,q=128,d=64",
    "attention:f32,backward,h=4,q=700+12x10..60,d=16,causal",
    // Products.
    "spmm:f32,m=2048,n=64,block=32,percent=20",
    "spmm:f32,m=1024,n=256,block=128,percent=25",
    "spmm:f32,m=2048,n=128,block=16,percent=10,skewed",
    "linear:bf16,narrow,m=4096,n=1,block=32,percent=50",
    "linear:bf16,narrow,m=4096,n=1,block=4,percent=20",
    "linear:bf16,narrow,m=2048,n=16,block=128,percent=50",
    "linear:bf16,narrow,m=4096,n=1,block=128,percent=50,fp8",
    "spmm:f32,block=1,m=50000,per_row=16,n=1",
    "spmm:f32,block=1,m=20000,per_row=16,n=32",
    "spmm:f32,block=1,m=20000,per_row=16,n=32,skewed",
    "sampled:f32,block=1,m=8192,k=64,per_row=32",
    "sampled:f32,block=32,m=2048,k=64,percent=20",
    "spgemm:f32,block=32,m=1024,percent=25",
    // Experts.
    "grouped:bf16,e=1,t=1,n=4096,k=2048",
    "grouped:bf16,e=8,t=8,n=768,k=1024,fused",
    "grouped:bf16,e=4,t=4,n=2880,k=1024,mxfp4",
    "grouped:bf16,e=4,t=4,n=2048,k=1024,fp8,across",
    "grouped:f32,e=8,t=512,n=512,k=256,skewed",
    "grouped:f32,e=8,t=512,n=512,k=256,gradient,skewed",
    // The delta rule.
    "delta:f32,h=16,d=128,t=128",
    "delta:f32,h=4,d=64,t=2048",
    "delta:f32,h=16,hv=32,d=64,t=300+7x5..20",
    "delta:bf16,h=32,d=128,t=64,kda",
    "delta:bf16,h=16,hv=32,d=128,t=1",
    "delta:bf16,b=16,h=16,d=128,t=1",
    "delta:f32,backward,h=4,hv=8,d=32,t=1024",
    "delta:f32,backward,h=16,d=32,t=512,kda",
];

/// A call of its own makes its inputs on a device, and gives what is to be counted to a [`Measure`].
type Call = fn(&Device, Measure) -> Result<()>;

/// What the benchmark has no case for.
const CALLS: &[(&str, Call)] = &[
    ("attention with padding to fill", calls::padded_attention),
    ("gradient of a mask for each head", |device, measure| calls::mask_gradient(device, measure, [1, 4, 256, 256])),
    ("gradient of one mask for all", |device, measure| calls::mask_gradient(device, measure, [1, 1, 256, 256])),
    ("gradient of a mask of keys", |device, measure| calls::mask_gradient(device, measure, [2, 1, 1, 256])),
    ("gradients of a table and of sinks", calls::table_gradient),
    ("append with rotary", calls::append),
    ("merge", calls::merge),
    ("copy of pages", calls::copy_pages),
    ("classes of blocks", calls::classify),
    ("lists of blocks", calls::read_block_lists),
    ("batch of small products", calls::batched_product),
    ("one token by a transposed matrix", calls::transposed_product),
    ("one token by MXFP4 weights", calls::quantized_product),
    ("permute", calls::permute),
    ("unpermute", calls::unpermute),
    ("delta rule with padding to fill", calls::padded_delta_rule),
];

/// Why a case breaks the rules, and the speed-up that it must keep in their place.
#[derive(Clone, Copy)]
pub struct Shortfall {
    pub least_speed_up: f64,
    pub cause: &'static str,
}

const SCAN_IS_SERIAL: &str = "a head's chunks follow one another, so only heads and columns are shared";
const SHORTFALLS: &[(&str, f64, &str)] = &[
    ("attention:bf16,h=32,kv=8,q=1,k=8192,selected=2048,d=128,page=16", 45.0, "one thread reads a query's indices"),
    (
        "attention:bf16,b=16,h=8,kv=2,q=1,k=4224,prefix=4096,d=64,page=16,shared",
        35.0,
        "one thread reads the page table",
    ),
    ("spmm:f32,m=2048,n=128,block=16,percent=10,skewed", 25.0, "a block row is not split along k"),
    ("delta:f32,h=4,d=64,t=2048", 7.5, SCAN_IS_SERIAL),
    ("delta:bf16,h=16,hv=32,d=128,t=1", 22.0, "a step of one head is too short to cut"),
    ("delta:f32,backward,h=4,hv=8,d=32,t=1024", 15.0, SCAN_IS_SERIAL),
    ("delta:f32,backward,h=16,d=32,t=512,kda", 30.0, SCAN_IS_SERIAL),
    ("gradient of a mask of keys", 29.0, "queries that share a row of the mask stay on one thread"),
    ("permute", 26.0, "one thread adds up each thread's count for each expert"),
];

pub struct Case {
    pub name: &'static str,
    pub shortfall: Option<Shortfall>,
    call: Option<Call>,
}

pub fn cases() -> impl Iterator<Item = Case> {
    let benchmarks = BENCHMARKS.iter().map(|&name| (name, None));
    let calls = CALLS.iter().map(|&(name, call)| (name, Some(call)));
    benchmarks.chain(calls).map(|(name, call)| {
        let listed = SHORTFALLS.iter().find(|(listed, ..)| *listed == name);
        Case { name, shortfall: listed.map(|&(_, least_speed_up, cause)| Shortfall { least_speed_up, cause }), call }
    })
}

impl Case {
    /// Gives `measure` a run on each device in turn.
    pub fn run_on(&self, devices: &[Device], measure: Measure) -> Result<()> {
        if let Some(call) = self.call {
            return devices.iter().try_for_each(|device| call(device, measure));
        }
        let mut workload = Workload::on(&devices[0], &self.name.parse()?)?;
        for device in devices {
            // Any CPU can read the same tensors.
            workload.inputs.device = device.clone();
            let mut planned = workload.plan(None)?;
            let runner = workload.runner();
            let stream = device.default_stream();
            measure(&mut || runner(&mut planned, &stream))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_benchmark_parses_and_every_shortfall_names_a_case() {
        for name in BENCHMARKS {
            name.parse::<flashcore_bench::case::Case>().unwrap();
        }
        assert_eq!(cases().filter(|case| case.shortfall.is_some()).count(), SHORTFALLS.len());
    }
}
