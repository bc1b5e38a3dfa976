//! The cases of each suite, at each scale.

use anyhow::Result;
use flashcore_api::Device;

use crate::case::Case;

/// The suites that are timed, in order of value.
pub const TIMED: [&str; 8] =
    ["latency", "flagship", "throughput", "decode", "sparse", "products", "features", "scaling"];
/// The most that a decode case's cache may take, which the host also holds for the check.
const MAX_CACHE_BYTES: [usize; 2] = [4 << 30, 512 << 20];

/// How large cases are.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Full size.
    Gpu,
    /// About ten minutes in all, with peers.
    Cpu,
    /// One small case of each suite, to rehearse.
    Emulator,
}

impl Scale {
    /// The one that suits `device`.
    pub fn of(device: &Device) -> Self {
        [Self::Cpu, Self::Gpu, Self::Emulator][usize::from(device.is_cuda()) + usize::from(device.is_emulated())]
    }
}

/// Every combination of the `|` alternatives in each comma-separated setting. `+` joins settings that go together.
fn expand(kind: &str, pattern: &str) -> Vec<String> {
    let combine = |names: Vec<String>, setting: &str| {
        let (prefix, options) = if setting.contains('+') {
            ("", setting)
        } else {
            setting.split_at(setting.find('=').map_or(0, |at| at + 1))
        };
        let with = |name: &String| {
            options.split('|').map(|option| format!("{name},{prefix}{}", option.replace('+', ","))).collect::<Vec<_>>()
        };
        names.iter().flat_map(with).map(|name| name.trim_end_matches(',').to_owned()).collect()
    };
    pattern
        .split(',')
        .fold(vec![String::new()], combine)
        .iter()
        .map(|settings| format!("{kind}:{}", &settings[1..]))
        .collect()
}

fn decode(scale: Scale, batches: &[usize], lengths: &[usize]) -> Vec<String> {
    let cases = batches.iter().flat_map(|&batch| lengths.iter().map(move |&keys| (batch, keys)));
    let fitting = cases.filter(|(batch, keys)| batch * keys * 8 * 128 * 4 <= MAX_CACHE_BYTES[scale as usize]);
    fitting.map(|(batch, keys)| format!("attention:b={batch},h=32,kv=8,q=1,k={keys},d=128")).collect()
}

fn names(suite: &str, scale: Scale) -> Option<Vec<String>> {
    let (attention, spmm) = (|pattern: &str| expand("attention", pattern), |pattern: &str| expand("spmm", pattern));
    let throughput = |tokens: usize, width: usize, dims: &[usize], lengths: &[usize], rest: &str| -> Vec<String> {
        let sizes = dims.iter().flat_map(|dim| {
            lengths.iter().map(move |length| format!("b={}+h={}+q={length}+d={dim}", tokens / length, width / dim))
        });
        attention(&format!("{rest},{}", sizes.collect::<Vec<_>>().join("|")))
    };
    let others = |pattern: &str| ["linear", "sampled"].map(|kind| expand(kind, pattern)).concat();
    Some(match (suite, scale) {
        // Small cases that between them reach every kernel, for checking.
        ("kernels", Scale::Emulator) => {
            [attention("h=2,q=100,d=64,causal"), spmm("m=128,block=64,per_row=1,f16|f32")].concat()
        }
        ("kernels", _) => [
            attention("b=2,h=4,q=700,d=64|128,causal|bf16"),
            attention("b=2,h=4,q=300,d=256|80,causal,window=100,biased"),
            attention("b=3,h=8,kv=2,q=1,k=4096,length=4001,d=128,page=16|1"),
            attention("h=16,kv=1,q=1,k=2048,d=576,dv=512"),
            attention("h=2,q=1024,d=64,blocks=3"),
            spmm("m=1024,k=1000,block=512x112|32|3x5,percent=40"),
            spmm("m=1024,n=7,k=8192,block=64,percent=20,skewed,bf16|f32"),
            others("m=512,block=64,percent=30,narrow"),
            expand("spgemm", "m=1024,block=512x112,per_row=4"),
        ]
        .concat(),
        ("latency", Scale::Emulator) => attention("h=2,q=128,d=64"),
        ("latency", _) => attention("h=8,d=64,b=8|16|32|1|2|4,q=128|256|512"),
        ("flagship", Scale::Gpu) => {
            [spmm("m=8192,block=512x112,per_row=16"), spmm("m=32,n=64,k=64,block=32x64,per_row=1")].concat()
        }
        ("flagship", Scale::Cpu) => spmm("m=8192,n=1024,block=512x112,per_row=16,f16|bf16"),
        ("flagship", Scale::Emulator) => spmm("m=512,n=256,k=240,block=512x112,per_row=2"),
        ("throughput", Scale::Gpu) => {
            throughput(16384, 2048, &[128, 64, 256], &[512, 1024, 2048, 4096, 8192, 16384], "f16|bf16,|causal")
        }
        ("throughput", Scale::Cpu) => throughput(4096, 512, &[64, 128], &[128, 512, 2048, 4096], "f16|bf16,|causal"),
        ("throughput", Scale::Emulator) => attention("h=1,q=256,d=128,causal,bf16"),
        ("decode", Scale::Gpu) => decode(scale, &[1, 4, 16, 64, 128], &[1024, 8192, 32768, 131072]),
        ("decode", Scale::Cpu) => decode(scale, &[1, 8], &[1024, 8192, 32768]),
        ("decode", Scale::Emulator) => attention("h=4,kv=1,q=1,k=4096,d=128"),
        ("sparse", Scale::Gpu) => [
            spmm("m=8192,|skewed,block=128|64|32|16,percent=1|5|10|20|40|60|80|100"),
            spmm("block=128,per_row=4|8|16|32|64,m=1024|2048|4096|8192|16384"),
        ]
        .concat(),
        ("sparse", Scale::Cpu) => [
            spmm("m=2048,n=1024,block=128|64|32|16,percent=1|10|30|50|70|100"),
            spmm("m=2048,n=1024,bf16,block=128|32,percent=10|30|50|70|100"),
            spmm("m=2048,n=1024,block=32,percent=10|30,skewed"),
            spmm("n=1024,block=64,per_row=4|16,m=1024|2048|4096"),
        ]
        .concat(),
        ("sparse", Scale::Emulator) => spmm("m=128,block=32,percent=50,skewed"),
        ("products", Scale::Gpu) => [
            others("m=8192,block=128|32,percent=20,narrow"),
            expand("spgemm", "m=8192,block=512x112,per_row=16"),
            spmm("m=16384,n=1|8,block=64,percent=20"),
            spmm("m=8192,n=256,block=1,percent=1,f16|f32"),
        ]
        .concat(),
        ("products", Scale::Cpu) => [
            others("m=2048,n=1024,block=64,percent=20"),
            expand("spgemm", "m=4096,block=512x112,per_row=8"),
            spmm("m=8192,n=1|8|32,block=64,percent=20"),
            spmm("m=4096,n=256,block=1|4,percent=1,f32"),
        ]
        .concat(),
        ("features", Scale::Gpu) => [
            attention("b=16,h=32,kv=8,q=1,k=8192,d=128,length=8192+f16|page=16+f16"),
            attention("b=2,h=16,q=8192,d=128,f16+|causal+window=1024|blocks=4+"),
            attention("b=16,h=128,kv=1,q=1,k=8192,d=576,dv=512"),
        ]
        .concat(),
        ("features", Scale::Cpu) => [
            attention("b=2,h=32,kv=8,q=1,k=8192,d=128,length=8192+f16|page=16+f16"),
            attention("h=4,q=4096,d=128,f16+|causal+window=512|blocks=4+"),
        ]
        .concat(),
        // Ten times the stored blocks should take ten times as long.
        ("scaling", Scale::Gpu) => spmm("n=1024,k=8192,block=64,per_row=16,m=8192|81920"),
        ("scaling", Scale::Cpu) => spmm("n=256,k=2048,block=32,per_row=8,m=2048|20480|204800"),
        ("products" | "features" | "scaling", Scale::Emulator) => expand("linear", "m=64,block=16,percent=50,narrow"),
        _ => return None,
    })
}

/// The cases that a word stands for, each with its suite: `headline`, `all`, a suite, or the name of a case.
pub fn select(word: &str, scale: Scale) -> Result<Vec<(String, Case)>> {
    let suites = match word {
        "headline" => &TIMED[..2],
        "all" => &TIMED,
        _ => &[word],
    };
    let mut cases = Vec::new();
    for &suite in suites {
        // A case that is named alone may say which suite it belongs to, as `suite/case`.
        let (group, name) = suite.split_once('/').unwrap_or(("cases", suite));
        let (group, names) = names(suite, scale).map_or((group, vec![name.into()]), |names| (suite, names));
        cases.extend(names.iter().map(|name| Ok((group.into(), name.parse()?))).collect::<Result<Vec<_>>>()?);
    }
    Ok(cases)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alternatives_multiply() {
        assert_eq!(
            expand("a", "x=1|2,|on,y=3+z=4|y=5+"),
            [
                "a:x=1,y=3,z=4",
                "a:x=1,y=5",
                "a:x=1,on,y=3,z=4",
                "a:x=1,on,y=5",
                "a:x=2,y=3,z=4",
                "a:x=2,y=5",
                "a:x=2,on,y=3,z=4",
                "a:x=2,on,y=5"
            ]
        );
    }

    #[test]
    fn every_suite_parses_at_every_scale() {
        for scale in [Scale::Gpu, Scale::Cpu, Scale::Emulator] {
            TIMED.iter().chain(&["kernels"]).for_each(|suite| assert!(!select(suite, scale).unwrap().is_empty()));
        }
        assert_eq!(select("latency", Scale::Gpu).unwrap().len(), 18);
        assert_eq!(select("throughput", Scale::Gpu).unwrap().len(), 72);
    }
}
