//! The batches that servers and real models bring, through the GPUs' default kernels, against the CPU's.

mod common;

use std::collections::BTreeMap;

use common::{assert_close, normal, table};
use flashcore_api::{
    Alignment, Attention, AttentionInputs, CacheUpdate, DType, Device, Graph, Layout, PlanCache, Tensor,
};
use flashcore_emulator::{Conditions, Profile, set_conditions, take_outcome};

/// SmolLM2's.
const HEADS: usize = 9;
const KV_HEADS: usize = 3;
const HEAD_DIM: usize = 64;
const PAGE_SIZE: usize = 16;
const PAGES_PER_SEQUENCE: usize = 64;

/// These tests name the emulator's GPUs and read its counters.
fn devices() -> Vec<Device> {
    flashcore_emulator::install_always();
    common::devices()
}

fn starts(lengths: &[usize]) -> Vec<i32> {
    (0..=lengths.len()).map(|count| lengths[..count].iter().sum::<usize>() as i32).collect()
}

fn causal() -> Attention {
    Attention::new().causal().align(Alignment::BottomRight)
}

/// Appends each step's new tokens to a paged cache and attends. Returns each step's kernel and output.
fn serve(device: &Device, steps: &[Vec<usize>]) -> Vec<(String, Vec<f32>)> {
    let sequences = steps[0].len();
    let pages = sequences * PAGES_PER_SEQUENCE;
    let shape = [pages, PAGE_SIZE, KV_HEADS, HEAD_DIM];
    let unwritten = || Tensor::from_f32(device, DType::F16, &vec![f32::NAN; shape.iter().product()], &shape).unwrap();
    let mut k_cache = unwritten();
    let mut v_cache = unwritten();
    let scattered: Vec<i32> = (0..pages).map(|page| (page * 7 % pages) as i32).collect();
    let page_table = table(device, &scattered, &[sequences, PAGES_PER_SEQUENCE]);
    let stream = device.new_stream().unwrap();
    let plans = PlanCache::new();
    let mut lengths = vec![0; sequences];
    let mut results = Vec::new();
    for (seed, new_tokens) in (0..).step_by(3).zip(steps) {
        let tokens = new_tokens.iter().sum();
        let q = normal(device, seed, &[tokens, HEADS, HEAD_DIM]);
        let [k, v] = [seed + 1, seed + 2].map(|seed| normal(device, seed, &[tokens, KV_HEADS, HEAD_DIM]));
        lengths.iter_mut().zip(new_tokens).for_each(|(length, &new)| *length += new as i32);
        let kv_lens = table(device, &lengths, &[sequences]);
        let query_starts = table(device, &starts(new_tokens), &[sequences + 1]);

        let update = CacheUpdate::new((&k, &v), (&mut k_cache, &mut v_cache), &kv_lens);
        plans.append(Layout::Bshd, &stream, update.cu_seqlens_q(&query_starts).page_table(&page_table)).unwrap();
        let inputs = AttentionInputs::new(&q, &k_cache, &v_cache).kv_lens(&kv_lens).page_table(&page_table);
        let inputs = inputs.cu_seqlens_q(&query_starts);
        let mut out = Tensor::zeros(device, DType::F16, q.shape()).unwrap();
        plans.attention(&causal(), &stream, inputs, &mut out, None).unwrap();
        plans.check().unwrap();
        results.push((causal().kernels(device, inputs).unwrap().remove(0), out.to_f32().unwrap()));
    }
    results
}

#[test]
fn a_models_serving_steps_are_right_on_the_default_kernels() {
    let ragged_prompts = vec![701, 37, 150, 0, 1];
    let mixed = vec![1, 1, 3, 260, 1];
    let uneven_decoding = vec![1; 5];
    let steps = [ragged_prompts, mixed, uneven_decoding];
    let wanted = serve(&Device::cpu(), &steps);
    for gpu in devices().into_iter().skip(1).take(3) {
        let family = if gpu.to_string().contains("sm_8") { "sm80_" } else { "sm90_" };
        for ((kernel, got), (_, wanted)) in serve(&gpu, &steps).iter().zip(&wanted) {
            assert!(kernel.starts_with(family), "{kernel} on {gpu}");
            assert_close(got, wanted);
        }
    }
}

#[test]
fn the_last_block_combines_splits_whatever_the_workspace_held() {
    let decode = |device: &Device| {
        let lengths = table(device, &[1500, 70, 0, 900], &[4]);
        (normal(device, 1, &[4, 4, 1, HEAD_DIM]), normal(device, 2, &[4, 1, 1500, HEAD_DIM]), lengths)
    };
    let (q, cache, lengths) = decode(&Device::cpu());
    let wanted = causal().run(&Device::cpu(), AttentionInputs::new(&q, &cache, &cache).kv_lens(&lengths)).unwrap();
    for gpu in devices().into_iter().skip(1).take(3) {
        let (q, cache, lengths) = decode(&gpu);
        let inputs = AttentionInputs::new(&q, &cache, &cache).kv_lens(&lengths);
        let plan = causal().plan(&gpu, inputs).unwrap();
        let stream = gpu.new_stream().unwrap();
        let words = plan.workspace_bytes().div_ceil(size_of::<i32>());
        let mut results = Vec::new();
        // As a count, 1 is that of a tile whose first split has ended, and -1 carries into the tag.
        for garbage in [[0, 0], [1, 0], [-1, -1]] {
            let mut workspace = table(&gpu, &Vec::from_iter(garbage.into_iter().cycle().take(words)), &[words]);
            let mut out = Tensor::zeros(&gpu, DType::F16, q.shape()).unwrap();
            let zeros = vec![0.0; q.shape().iter().product()];
            gpu.synchronize().unwrap();
            let graph =
                Graph::capture(&stream, || plan.run_in(&stream, &mut workspace, inputs, &mut out, None)).unwrap();
            // A replay has the same tag, and finds the semaphores as the last one left them.
            for _ in 0..2 {
                out.write_f32(&stream, &zeros).unwrap();
                graph.launch(&stream).unwrap();
                results.push(out.to_f32().unwrap());
            }
        }
        assert_close(&results[0], &wanted.out.to_f32().unwrap());
        assert!(results.iter().all(|result| *result == results[0]), "the bits differ on {gpu}");
    }
}

#[test]
fn halved_tiles_are_right() {
    // On four SMs: a causal prompt of under two waves, a last wave of one tile, and the same two after sorting.
    let cases = [(&[600][..], true), (&[640], false), (&[500, 20, 20, 20], true), (&[256, 256, 128], false)];
    for (lengths, is_causal) in cases {
        let run = |device: &Device| {
            let attention = if is_causal { causal() } else { Attention::new() };
            let tokens = lengths.iter().sum();
            let starts = table(device, &starts(lengths), &[lengths.len() + 1]);
            let shape = if lengths.len() > 1 { vec![tokens, 1, HEAD_DIM] } else { vec![1, 1, tokens, HEAD_DIM] };
            let x = normal(device, 1, &shape);
            let mut inputs = AttentionInputs::new(&x, &x, &x);
            if lengths.len() > 1 {
                inputs = inputs.cu_seqlens_q(&starts).cu_seqlens_k(&starts);
            }
            let attention =
                if device.cuda_ordinal().is_some() { attention.kernel("sm90_attention_128x64") } else { attention };
            attention.run(device, inputs).unwrap().out.to_f32().unwrap()
        };
        assert_close(&run(&devices()[1]), &run(&Device::cpu()));
    }
}

#[test]
fn more_row_tiles_than_one_block_sorts_are_all_computed() {
    let lengths: Vec<usize> =
        (0..1100).map(|sequence| if sequence % 40 == 7 { 5 + sequence % 140 } else { 0 }).collect();
    let run = |device: &Device| {
        let x = normal(device, 1, &[lengths.iter().sum(), 1, 64]);
        let starts = table(device, &starts(&lengths), &[lengths.len() + 1]);
        let inputs = AttentionInputs::new(&x, &x, &x).cu_seqlens_q(&starts).cu_seqlens_k(&starts);
        causal().run(device, inputs).unwrap().out.to_f32().unwrap()
    };
    assert_close(&run(&devices()[1]), &run(&Device::cpu()));
}

#[test]
fn every_16_bit_problem_up_to_256_columns_gets_a_tuned_kernel() {
    for gpu in devices().into_iter().skip(1) {
        let memory = Tensor::zeros(&gpu, DType::BF16, &[1 << 18]).unwrap();
        let flags = Tensor::zeros(&gpu, DType::Bool, &[1, 1]).unwrap();
        let per_head = Tensor::zeros(&gpu, DType::F32, &[2]).unwrap();
        let length = table(&gpu, &[1], &[1]);
        let pages = table(&gpu, &[0; 4], &[1, 4]);
        for head_dim in [1, 40, 64, 80, 96, 128, 160, 192, 250, 256] {
            for features in 0..1 << 6 {
                let has = |feature: u32| features >> feature & 1 == 1;
                let row_stride = head_dim + usize::from(has(0));
                let view = |shape: [usize; 3]| {
                    let strides = [shape[1] * shape[2], shape[2], 1].map(|rows| rows * row_stride);
                    memory
                        .view()
                        .with_strides(
                            &[shape[0], shape[1], shape[2], head_dim],
                            &[strides[0], strides[1], strides[2], 1],
                        )
                        .unwrap()
                };
                let cache = view(if has(1) { [4, 16, 2] } else { [1, 2, 300] });
                let mut inputs = AttentionInputs::new(view([1, 2, if has(2) { 1 } else { 300 }]), cache, cache);
                if has(1) {
                    inputs = inputs.kv_lens(&length).page_table(&pages);
                }
                if has(3) {
                    inputs = inputs.mask(&flags).block_mask(&flags, [512, 512]);
                }
                if has(4) {
                    inputs = inputs.alibi_slopes(&per_head).sinks(&per_head);
                }
                let attention = causal().softcap(if has(5) { 50.0 } else { 0.0 });
                let kernel = attention.kernels(&gpu, inputs).unwrap().remove(0);
                assert!(kernel.starts_with("sm"), "{kernel} on {gpu} at D={head_dim} with features {features:06b}");
            }
        }
    }
}

#[test]
fn a_dense_mask_is_read_once_and_what_it_hides_is_not_loaded() {
    const LENGTH: usize = 512;
    // No other test here runs a kernel on the last GPU, so its profiles are all this test's.
    let gpu = devices().pop().unwrap();
    let ordinal = gpu.cuda_ordinal().unwrap();
    let [q, k, v] = [1, 2, 3].map(|seed| normal(&gpu, seed, &[1, 4, LENGTH, 64]));
    let sectors_read = |is_open: &dyn Fn(usize, usize) -> bool| {
        let entries: Vec<bool> = (0..LENGTH * LENGTH).map(|at| is_open(at / LENGTH, at % LENGTH)).collect();
        let mask = Tensor::from_slice(&gpu, &entries, &[LENGTH, LENGTH]).unwrap();
        set_conditions(ordinal, Conditions { profiled: true, ..Conditions::default() });
        Attention::new().run(&gpu, AttentionInputs::new(&q, &k, &v).mask(&mask)).unwrap();
        let profiles: Vec<Profile> = take_outcome(ordinal).profiles;
        let mut read = BTreeMap::new();
        for (address, sectors) in profiles.iter().flat_map(|profile| &profile.sectors) {
            *read.entry(*address).or_insert(0) += sectors.read as usize;
        }
        [&k, &mask].map(|tensor| read[&(tensor.view().as_ptr() as u64)])
    };
    let [all_keys, mask_sectors] = sectors_read(&|_, _| true);
    assert_eq!(mask_sectors, LENGTH * LENGTH / 32);
    let two_documents = |query: usize, key: usize| (query < LENGTH / 2) == (key < LENGTH / 2);
    assert_eq!(sectors_read(&two_documents), [all_keys / 2, mask_sectors]);
}
