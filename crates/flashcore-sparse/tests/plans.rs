//! Which kernels the headline products get, and what their plans hold.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use flashcore_runtime::compile::{Target, compile};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::sample::{normal, stride};
use flashcore_runtime::testing::run;
use flashcore_runtime::{DType, Device, Hardware, Operation, Scope, Tensor};
use flashcore_sparse::reference::Accuracy;
use flashcore_sparse::{BsrMatrix, Call, GroupedInputs, MatmulInputs, Options, QuantizedView, sample};

const H100: Hardware =
    Hardware::Gpu(Specs { target: Target::HOPPER, multiprocessors: 132, shared_bytes: 227 << 10, l2_bytes: 50 << 20 });

const A100: Hardware =
    Hardware::Gpu(Specs { target: Target(80), multiprocessors: 108, shared_bytes: 163 << 10, l2_bytes: 40 << 20 });

thread_local!(static HELD_BYTES: Cell<isize> = const { Cell::new(0) });

/// Counts what each thread holds.
struct Counting;

// SAFETY: it only passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HELD_BYTES.set(HELD_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::zeros(&Device::cpu(), DType::F16, shape).unwrap()
}

fn default_on_h100(inputs: MatmulInputs) -> String {
    let call = Call::new(&Device::cpu(), &Options::default(), &inputs).unwrap();
    call.problem.ranked(H100, Scope::Defaults).unwrap().remove(0).name
}

/// A matrix of zeros with the pattern of a sample.
fn default_for_blocks(
    size: usize,
    block: [usize; 2],
    per_row: impl Fn(usize) -> usize,
    inputs: impl Fn(flashcore_sparse::BsrView) -> String,
) -> String {
    let places = sample::matrix(1, block.map(|side| size.div_ceil(side)), [1, 1], DType::F16, per_row).unwrap();
    let (starts, columns) = (places.pattern().row_starts(), places.pattern().columns());
    let pattern = flashcore_sparse::Pattern::new([size; 2], block, starts, columns).unwrap();
    inputs(flashcore_sparse::BsrView::new(&pattern, &zeros(&[columns.len(), block[0], block[1]])).unwrap())
}

#[test]
fn the_flagship_gets_pingpong_consumers_and_they_are_right() {
    let b = zeros(&[8192, 8192]);
    let kernel = default_for_blocks(8192, [512, 112], |_| 16, |a| default_on_h100((a, &b).into()));
    assert!(kernel.starts_with("sm90_matmul_") && kernel.ends_with("_pingpong"), "{kernel}");

    flashcore_emulator::install();
    let gpu = Device::best().unwrap();
    // As in the flagship, the last block column and the last tile are partial, and each block gets several tiles.
    let matrix = sample::matrix(1, [1024, 352], [512, 112], DType::F16, |row| 2 + 2 * row).unwrap();
    let values = normal(2, 352 * 512, DType::F16);
    let [host, device] = [Device::cpu(), gpu.clone()].map(|device| {
        let b = Tensor::from_f32(&device, DType::F16, &values, &[352, 512]).unwrap();
        (matrix.to_device(&device, DType::F16).unwrap(), b)
    });
    let call = Call::new(&gpu, &Options::default(), &(&device.0, &device.1).into()).unwrap();
    let mut candidates = call.problem.ranked(Hardware::of(&gpu), Scope::All).unwrap();
    let place = candidates.iter().position(|candidate| candidate.name == kernel);
    // A real GPU of another kind runs its own default.
    assert!(place.is_some() || !gpu.is_emulated());
    let mut out = Tensor::zeros(&gpu, DType::F32, &[1024, 512]).unwrap();
    // SAFETY: the candidate and the operands are this call's, on this device.
    unsafe {
        run(candidates.remove(place.unwrap_or(0)), &gpu, &call, &call.with_output(&gpu, out.view_mut()).unwrap())
    }
    .unwrap();
    let out = out.to_f32().unwrap();
    let reference = Call::new(&Device::cpu(), &Options::default(), &(&host.0, &host.1).into()).unwrap();
    assert!(Accuracy::of(&reference, &out, None, stride(out.len(), 5000)).unwrap().is_within_bounds());
}

#[test]
fn short_blocks_share_their_dense_tiles_and_few_tokens_get_gemv() {
    for side in [16, 32] {
        for (tokens, family) in [(4096, "sm90_matmul_row_window"), (8, "sm90_matmul_gemv"), (1, "sm90_matmul_gemv")] {
            let x = zeros(&[tokens, 4096]);
            let kernel =
                default_for_blocks(4096, [side; 2], |_| 800 / side, |w| default_on_h100((&x, w.transpose()).into()));
            assert!(kernel.starts_with(family), "{tokens} tokens and blocks of {side}: {kernel}");
        }
    }
}

/// Its 2,048 tiles are 15.5 waves, which leaves SMs idle at the end of a plain grid too.
#[test]
fn a_last_wave_that_is_not_full_does_not_rule_out_a_persistent_kernel() {
    let b = zeros(&[8192, 8192]);
    let kernel = default_for_blocks(
        8192,
        [128; 2],
        |row| if row % 5 == 0 { 12 } else { 13 },
        |a| default_on_h100((a, &b).into()),
    );
    assert!(kernel.ends_with("_persistent") || kernel.ends_with("_pingpong"), "{kernel}");
}

#[test]
fn gathered_experts_with_many_tokens_multicast_their_weights() {
    let cpu = Device::cpu();
    let [x, experts] = [&[1024, 1024][..], &[8, 4096, 1024]].map(zeros);
    let [offsets, rows] = [8, 32768].map(|length| Tensor::zeros(&cpu, DType::I32, &[length]).unwrap());
    let inputs = GroupedInputs::new(&x, experts.view().transpose(1, 2).unwrap(), &offsets).gather(&rows);
    let call = Call::grouped(&cpu, &Options::default(), &inputs).unwrap();
    let kernel = call.problem.ranked(H100, Scope::Defaults).unwrap().remove(0).name;
    assert!(kernel.contains("_multicast_2x1"), "{kernel}");
}

#[test]
fn quantized_experts_reach_the_tensor_cores_in_both_directions() {
    const SIZE: usize = 2880;
    let cpu = Device::cpu();
    let offsets = Tensor::zeros(&cpu, DType::I32, &[4]).unwrap();
    let formats = [
        (DType::E4M3, DType::F32, [128, 128]),
        (DType::E2M1x2, DType::E8M0, [1, 32]),
        (DType::E2M1x2, DType::E4M3, [1, 16]),
    ];
    for (code_type, scale_type, block) in formats {
        let row_bytes = if code_type == DType::E4M3 { SIZE } else { SIZE / 2 };
        let codes = Tensor::zeros(&cpu, code_type, &[4, SIZE, row_bytes]).unwrap();
        let scales = Tensor::zeros(&cpu, scale_type, &[4, SIZE.div_ceil(block[0]), SIZE.div_ceil(block[1])]).unwrap();
        let stored = QuantizedView::new(&codes, &scales, block);
        for (tokens, weights, is_gemv) in
            [(4, stored.transpose(), true), (512, stored.transpose(), false), (512, stored, false)]
        {
            let x = Tensor::zeros(&cpu, DType::BF16, &[tokens, SIZE]).unwrap();
            let call = Call::grouped(&cpu, &Options::default(), &GroupedInputs::new(&x, weights, &offsets)).unwrap();
            for (hardware, family) in [(H100, "sm90_grouped"), (A100, "sm80_grouped")] {
                let kernel = call.problem.ranked(hardware, Scope::Defaults).unwrap().remove(0).name;
                let is_expected =
                    kernel.starts_with(family) && kernel.contains("_gemv") == is_gemv && !kernel.contains("_csr");
                assert!(is_expected, "{kernel} for {tokens} tokens and {code_type} by {scale_type}");
            }
        }
    }
}

/// The compiler may move such a load above the wait for the launch that writes its memory.
#[test]
fn no_kernel_that_starts_early_has_a_read_only_load() {
    let cpu = Device::cpu();
    let experts = zeros(&[4, 64, 64]);
    let offsets = Tensor::zeros(&cpu, DType::I32, &[4]).unwrap();
    let mut early = 0;
    for tokens in [4, 256] {
        let x = zeros(&[tokens, 64]);
        let rows = Tensor::zeros(&cpu, DType::I32, &[tokens]).unwrap();
        let inputs = GroupedInputs::new(&x, experts.view().transpose(1, 2).unwrap(), &offsets).gather(&rows);
        let call = Call::grouped(&cpu, &Options::default(), &inputs).unwrap();
        for source in call.problem.ranked(H100, Scope::Defaults).unwrap().remove(0).sources {
            let ptx = compile(&source, Target::HOPPER).unwrap().ptx;
            assert!(ptx.contains("griddepcontrol.wait") && !ptx.contains(".nc"), "{source}");
            early += 1;
        }
    }
    assert_eq!(early, 4);
}

#[test]
fn plans_of_many_widths_share_one_schedule() {
    const ROWS: usize = 100_000;
    let cpu = Device::cpu_with_threads(1).unwrap();
    let diagonal = Vec::from_iter(0..ROWS);
    let matrix = BsrMatrix::from_coo([ROWS; 2], &diagonal, &diagonal, &vec![1; ROWS]).unwrap();
    let a = matrix.to_device(&cpu, DType::F16).unwrap();
    let b = zeros(&[ROWS, 32]);
    // Only the transpose needs a list of its own, of three indices for each block.
    for (a, bytes_for_each_row) in [(a.view(), 0), (a.view().transpose(), 12)] {
        let before = HELD_BYTES.get();
        let mut kernels = Vec::new();
        for width in 1..=32 {
            let call =
                Call::new(&cpu, &Options::default(), &(a, b.view().narrow(1, 0..width).unwrap()).into()).unwrap();
            kernels
                .push(call.problem.ranked(Hardware::of(&cpu), Scope::Defaults).unwrap().remove(0).build(&cpu).unwrap());
        }
        let held = (HELD_BYTES.get() - before) as usize;
        assert_eq!(held / ROWS, bytes_for_each_row, "{held} bytes");
    }
}
