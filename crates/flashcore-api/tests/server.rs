//! What a long-running server relies on. These tests count allocations and driver calls, so they take turns.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

use common::{alone, assert_close, normal};
use flashcore_api::{Alignment, AttentionInputs, Graph, PlanCache};
use flashcore_api::{Attention, AttentionPlan, BsrTensor, DType, Device, Matmul, MatmulPlan, Stream, Tensor};
use flashcore_emulator::{Conditions, set_conditions, take_outcome};
use flashcore_sparse::sample;

struct Counting;

static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn weights(device: &Device, side: usize) -> BsrTensor {
    sample::matrix(1, [2 * side; 2], [side; 2], DType::F16, |_| 1).unwrap().to_device(device, DType::F16).unwrap()
}

#[test]
fn devices_and_plans_are_send_and_sync() {
    fn shareable<T: Send + Sync>() {}
    fn unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    unwind_safe::<(Device, flashcore_api::Stream, PlanCache, Tensor)>();
    shareable::<(Device, Stream, Tensor, BsrTensor, AttentionPlan, MatmulPlan, Attention, Matmul, Graph, PlanCache)>();
}

#[test]
fn a_repeated_run_allocates_nothing_and_calls_the_driver_only_to_launch() {
    alone(|| {
        for device in [Device::cpu_with_threads(1).unwrap(), Device::cuda(0).unwrap(), Device::cuda(2).unwrap()] {
            let (x, w, b, stream) = (
                normal(&device, 1, &[1, 2, 64, 64]),
                weights(&device, 64),
                normal(&device, 2, &[128, 128]),
                device.new_stream().unwrap(),
            );
            let (attention, matmul) =
                (Attention::new().plan(&device, (&x, &x, &x)).unwrap(), Matmul::new().plan(&device, (&w, &b)).unwrap());
            let (mut out, mut c) = (attention.new_output((&x, &x, &x)).unwrap(), matmul.new_output((&w, &b)).unwrap());
            // A thread of its own has no other GPU's context current.
            let repeat = || {
                let mut run = || {
                    attention
                        .run(&stream, (&x, &x, &x), &mut out.out, Some(out.lse.view_mut()))
                        .and_then(|()| matmul.run(&stream, (&w, &b), &mut c))
                        .unwrap()
                };
                (0..2).for_each(|_| run());
                let (calls, allocations) = (take_outcome(0).driver_calls, ALLOCATIONS.get());
                run();
                (ALLOCATIONS.get() - allocations, take_outcome(0).driver_calls - calls)
            };
            assert_eq!(
                std::thread::scope(|scope| scope.spawn(repeat).join().unwrap()),
                (0, 2 * usize::from(device.is_cuda())),
                "{device}"
            );
        }
    });
}

#[test]
fn a_generation_compiles_once_and_a_warm_up_compiles_for_it() {
    alone(|| {
        let device = Device::cuda(0).unwrap();
        let (q, cache) = (normal(&device, 1, &[1, 2, 1, 128]), normal(&device, 2, &[1, 1, 3000, 128]));
        let step = |attention: &Attention, keys: usize| {
            let seen = cache.view().narrow(2, 0..keys).unwrap();
            attention.run(&device, (&q, seen, seen)).unwrap();
            take_outcome(0).modules
        };
        let loaded = step(&Attention::new(), 1);
        (2..3000).step_by(331).for_each(|keys| assert_eq!(step(&Attention::new(), keys), loaded));

        let capped = Attention::new().softcap(20.0);
        capped.warm_up(&device, (&q, &cache, &cache)).unwrap();
        let warmed = take_outcome(0).modules;
        assert!(warmed > loaded);
        assert_eq!([1, 700, 3000].map(|keys| step(&capped, keys)), [warmed; 3]);
    });
}

#[test]
fn one_plan_on_two_streams_shares_its_workspace_safely() {
    alone(|| {
        let device = Device::cuda(0).unwrap();
        let (queries, cache) =
            ([1, 2].map(|seed| normal(&device, seed, &[1, 1, 1, 64])), normal(&device, 3, &[1, 1, 8192, 64]));
        let plan = Attention::new().plan(&device, (&queries[0], &cache, &cache)).unwrap();
        set_conditions(0, Conditions { profiled: true, ..Conditions::default() });
        let outs = queries.each_ref().map(|q| {
            let (stream, mut out) = (device.new_stream().unwrap(), plan.new_output((q, &cache, &cache)).unwrap());
            plan.run(&stream, (q, &cache, &cache), &mut out.out, None).unwrap();
            (stream, out)
        });
        // Each is one launch of several blocks, which meet in the workspace to combine their splits.
        assert_eq!(Vec::from_iter(take_outcome(0).profiles.iter().map(|launch| launch.blocks > 1)), [true, true]);
        set_conditions(0, Conditions::default());
        for (q, (_, out)) in queries.iter().zip(outs) {
            assert_close(
                &out.out.to_f32().unwrap(),
                &Attention::new().run(&device, (q, &cache, &cache)).unwrap().out.to_f32().unwrap(),
            );
        }
    });
}

#[test]
fn ten_thousand_steps_of_a_changing_batch_need_few_plans_and_never_wait() {
    const MOST_SEQUENCES: usize = 256;
    const MOST_TOKENS: usize = 8192;
    alone(|| {
        let device = Device::cuda(0).unwrap();
        let stream = device.new_stream().unwrap();
        let q = Tensor::zeros(&device, DType::F16, &[MOST_TOKENS, 4, 64]).unwrap();
        let mut out = Tensor::zeros(&device, DType::F16, q.shape()).unwrap();
        let cache = Tensor::zeros(&device, DType::F16, &[64, 16, 1, 64]).unwrap();
        let tables = Tensor::zeros(&device, DType::I32, &[MOST_SEQUENCES + 1, 512]).unwrap();
        let entries = |count: usize| tables.view().with_strides(&[count], &[1]).unwrap();
        let attention = Attention::new().causal().align(Alignment::BottomRight);
        let plans = PlanCache::new();
        let mut random = fastrand::Rng::with_seed(1);
        // Only the host's side is under test, and the lengths are on the device.
        set_conditions(0, Conditions { idle: true, ..Conditions::default() });
        let waits = take_outcome(0).device_waits;
        for _ in 0..10_000 {
            let sequences = 1 + (random.usize(..MOST_SEQUENCES) >> random.u32(..8));
            let prompt = if random.bool() { random.usize(..MOST_TOKENS - sequences) >> random.u32(..8) } else { 0 };
            let tokens = 0..sequences + prompt;
            let inputs = AttentionInputs::new(q.view().narrow(0, tokens.clone()).unwrap(), &cache, &cache)
                .cu_seqlens_q(entries(sequences + 1))
                .kv_lens(entries(sequences))
                .page_table(tables.view().narrow(0, 0..sequences).unwrap());
            plans.attention(&attention, &stream, inputs, out.view_mut().narrow(0, tokens).unwrap(), None).unwrap();
        }
        assert_eq!(take_outcome(0).device_waits, waits);
        set_conditions(0, Conditions::default());
        assert!(plans.plan_count() <= 40, "{} plans", plans.plan_count());
    });
}

#[test]
fn a_hundred_thousand_mixed_calls_from_eight_threads_leave_memory_flat() {
    alone(|| {
        let devices = Device::all();
        let work = |thread: usize, calls: usize| {
            let inputs: Vec<_> = devices
                .iter()
                .map(|device| (normal(device, 1, &[1, 1, 64, 8]), weights(device, 2), normal(device, 2, &[4, 64])))
                .collect();
            for call in 0..calls {
                // The emulator is slow, so one call in fifty goes to a GPU.
                let at = if call % 100 < 2 { 1 + (thread + call / 100) % (devices.len() - 1) } else { 0 };
                let (device, (x, w, b), size) = (&devices[at], &inputs[at], 1 + call / 2 % 61);
                let (q, keys) = (x.view().narrow(2, 0..1 + size % 5).unwrap(), x.view().narrow(2, 0..size).unwrap());
                let out = match call % 2 {
                    0 => Attention::new().kernel("portable").run(device, (q, keys, keys)).map(|result| result.out),
                    _ => Matmul::new().run(device, (w, b.view().narrow(1, 0..if at == 0 { size } else { 8 }).unwrap())),
                };
                assert!(out.unwrap().to_f32().unwrap().iter().all(|value| value.is_finite()));
            }
        };
        let round = |calls: usize| {
            std::thread::scope(|scope| {
                (0..8)
                    .map(|thread| scope.spawn(move || work(thread, calls)))
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|thread| thread.join().unwrap())
            });
            (
                LIVE_BYTES.load(Ordering::Relaxed),
                (0..devices.len() - 1).map(|ordinal| take_outcome(ordinal).allocations).sum::<usize>(),
            )
        };
        let (warm, soaked) = (round(1000), round(12_500));
        assert!(soaked.0 - warm.0 < 64 << 10, "{warm:?} grew to {soaked:?}");
        assert_eq!((warm.1, soaked.1), (0, 0));
    });
}
