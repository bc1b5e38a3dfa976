//! A GPU attention kernel's branches, addresses and guards do not depend on the values in Q, K and V.

use flashcore_api::Device;
use flashcore_audit::counters::profiled;
use flashcore_bench::workload::Workload;
use flashcore_runtime::sample::normal;

const HUGE_FILLING: usize = 2;
/// Each case, and the start of the names of the kernels that it tries.
const SCENARIOS: [(&str, &[&str]); 10] = [
    ("attention:h=2,q=150,d=64,causal", &["sm90_attention_128x128_poly2", "sm90_attention_192", "sm80", "portable"]),
    ("attention:h=2,q=70,k=300,d=128,causal,window=100,biased,bf16", &["sm90", "sm80", "portable"]),
    ("attention:h=4,kv=1,q=1,k=4096,length=4000,d=64,page=16", &["sm90", "sm80"]),
    ("attention:h=1,q=256,d=64,blocks=2", &["sm90", "sm80"]),
    ("attention:h=1,q=150,d=64,causal,dropout,training", &["sm90", "sm80"]),
    ("attention:h=1,q=150,d=64,rule=relative,training", &["sm90"]),
    ("attention:h=1,q=20,d=12,biased,f32", &["portable"]),
    ("attention:h=2,q=70,k=200,d=64,bf16,fp8", &["sm90_attention_fp8", "sm90_attention_128"]),
    ("attention:h=4,kv=1,q=1,k=300,d=64,f32,cache=e4m3", &["sm80_attention_decode"]),
    ("attention:h=16,kv=1,q=1,k=300,selected=150,d=192,latent=128", &["sm90_attention_latent"]),
];

#[test]
fn the_trace_is_the_same_for_random_zero_huge_and_nan_inputs() {
    flashcore_emulator::install_always();
    let (device, stream) = (Device::cuda(0).unwrap(), Device::cuda(0).unwrap().default_stream());
    let fillings: [fn(f32) -> f32; 5] =
        [|x| x, |_| 0.0, |x| 6e4 * x.signum(), |_| f32::NAN, |x| if x > 1.0 { f32::INFINITY } else { 1e-7 * x }];
    for (case, prefixes) in SCENARIOS {
        let mut workload = Workload::generate(&case.parse().unwrap()).unwrap().to(&device).unwrap();
        for prefix in prefixes {
            let kernel = workload.kernels().unwrap().into_iter().find(|name| name.starts_with(prefix)).unwrap();
            let mut planned = workload.plan(Some(&kernel)).unwrap();
            let runs = fillings.map(|fill| {
                for (name, seed) in ["q", "k", "v"].into_iter().zip(1..) {
                    let Some(tensor) = workload.inputs.tensors.get_mut(name) else { continue };
                    let values = normal(seed, tensor.shape().iter().product(), tensor.dtype());
                    tensor.write_f32(&stream, &Vec::from_iter(values.into_iter().map(fill))).unwrap();
                }
                let profiles = profiled(&device, true, || workload.runner()(&mut planned, &stream)).unwrap();
                let traces = Vec::from_iter(profiles.into_iter().map(|profile| (profile.kernel, profile.trace)));
                (traces, planned.output.to_bytes().unwrap())
            });
            assert_ne!(runs[0].1, runs[1].1, "the inputs did not change");
            for (filling, (traces, _)) in runs.iter().enumerate() {
                assert_eq!(traces.len(), runs[0].0.len());
                for (trace, first) in traces.iter().zip(&runs[0].0) {
                    // The manual's one exception: with a score function, rows with a huge `lse` are looked at again.
                    let may_differ = case.contains("rule=") && filling == HUGE_FILLING && trace.0 == "refine_lse";
                    assert!(trace == first || may_differ, "{} of {kernel} on {case}, filling {filling}", trace.0);
                }
            }
        }
    }
}
