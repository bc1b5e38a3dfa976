//! What the operations' property tests share.

use fastrand::Rng;

use crate::{Candidate, DType, Device, Operation, Place, Result, Runner, Tensor, View, ViewMut, cpu};

/// `quick` seeds, or ten times as many under `cargo xtask test --full`. They start at `FLASHCORE_FIRST_SEED`, or at 0.
/// `FLASHCORE_TEST_SEED` picks one.
pub fn seeds(quick: u64) -> std::ops::Range<u64> {
    let variable = |name| Some(std::env::var(name).ok()?.parse::<u64>().expect("a seed is a number"));
    if let Some(seed) = variable("FLASHCORE_TEST_SEED") {
        return seed..seed + 1;
    }
    let first = variable("FLASHCORE_FIRST_SEED").unwrap_or(0);
    first..first + if is_full() { 10 * quick } else { quick }
}

/// Whether this is `cargo xtask test --full`.
pub fn is_full() -> bool {
    std::env::var("FLASHCORE_FULL_TESTS").is_ok_and(|full| full == "1")
}

/// All of a CPU's candidates. On a GPU each costs a compilation, so the model's choice or else a random one.
pub fn pick<'a, O: Operation>(
    random: &mut Rng,
    device: &Device,
    mut candidates: Vec<Candidate<'a, O>>,
) -> Vec<Candidate<'a, O>> {
    if !device.is_cuda() {
        return candidates;
    }
    candidates.sort_by_key(|candidate| candidate.rank);
    vec![candidates.swap_remove(if random.bool() { 0 } else { random.usize(..candidates.len()) })]
}

/// Builds `candidate`, runs it on a new stream, waits for it, and reports any fault that it found.
///
/// # Safety
/// The candidate is one of the call's problem, `outputs` came from the call, and both are on `device`.
pub unsafe fn run<O: Operation>(
    candidate: Candidate<O>,
    device: &Device,
    call: &O::Call<'_>,
    outputs: &O::Outputs<'_>,
) -> Result<()> {
    let kernel = candidate.build(device)?;
    let runner = Runner::default();
    let stream = device.new_stream()?;
    // SAFETY: the caller's promise.
    unsafe { runner.run(&*kernel, &Place::on(&stream), call, outputs) }?;
    stream.synchronize()?;
    runner.check::<O>()
}

/// Values laid out with random strides. The gaps between them hold NaN.
#[derive(Clone)]
pub struct Strided {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    memory: Vec<f32>,
}

impl Strided {
    /// Row-major, with no gaps.
    pub fn plain(dtype: DType, shape: &[usize], values: &[f32]) -> Self {
        Self::new(dtype, shape, values, (0..shape.len()).collect(), |extent| extent)
    }

    /// Mostly row-major; else with padded lines, aligned or not, or with its axes in another order.
    pub fn random(random: &mut Rng, dtype: DType, shape: &[usize], values: &[f32]) -> Self {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        match random.u32(..8) {
            0 => random.shuffle(&mut order),
            1 if shape.len() > 1 => order.swap(shape.len() - 2, shape.len() - 1),
            _ => {}
        }
        let paddings: [fn(usize) -> usize; 4] =
            [|n| n, |n| n.next_multiple_of(8), |n| (n + 1).next_multiple_of(8), |n| n + 1];
        Self::new(dtype, shape, values, order, paddings[random.usize(..7) / 2])
    }

    /// Row-major and mostly without gaps; else with lines that are padded to 16 elements, or by one.
    pub fn random_rows(random: &mut Rng, dtype: DType, shape: &[usize], values: &[f32]) -> Self {
        let paddings: [fn(usize) -> usize; 3] = [|n| n, |n| (n + 1).next_multiple_of(16), |n| n + 1];
        Self::new(
            dtype,
            shape,
            values,
            (0..shape.len()).collect(),
            paddings[random.usize(..8).saturating_sub(4).div_ceil(2)],
        )
    }

    fn new(dtype: DType, shape: &[usize], values: &[f32], order: Vec<usize>, pad: fn(usize) -> usize) -> Self {
        let (mut strides, mut length) = (vec![0; shape.len()], 1);
        for (depth, &axis) in order.iter().rev().enumerate() {
            strides[axis] = length;
            length *= if depth == 0 { pad(shape[axis]) } else { shape[axis] };
        }
        let mut laid = Self { dtype, shape: shape.to_vec(), strides, memory: vec![f32::NAN; length] };
        laid.offsets().into_iter().zip(values).for_each(|(offset, &value)| laid.memory[offset] = value);
        laid
    }

    /// Makes every place along `axis` read the first one.
    pub fn broadcast(mut self, axis: usize) -> Self {
        self.strides[axis] = 0;
        self
    }

    fn offsets(&self) -> Vec<usize> {
        let along = |offsets: Vec<usize>, (&extent, &stride): (&usize, &usize)| {
            offsets.iter().flat_map(|offset| (0..extent).map(move |at| offset + at * stride)).collect()
        };
        self.shape.iter().zip(&self.strides).fold(vec![0], along)
    }

    /// Its memory, on `device`. For packed pairs, each of its values is the number of a byte.
    pub fn upload(&self, device: &Device) -> Tensor {
        let bytes = cpu::to_bytes(self.dtype, &self.memory).expect("a test's tensor fits");
        Tensor::from_bytes(device, self.dtype, &bytes, &[self.memory.len()]).expect("a test's tensor fits")
    }

    /// Its view of that memory.
    pub fn view<'a>(&self, memory: &'a Tensor) -> View<'a> {
        memory.view().with_strides(&self.shape, &self.strides).expect("the strides fit the memory")
    }

    /// Its writable view of that memory.
    pub fn view_mut<'a>(&self, memory: &'a mut Tensor) -> ViewMut<'a> {
        memory.view_mut().with_strides(&self.shape, &self.strides).expect("the strides fit the memory")
    }

    /// The values in that memory, row-major, after checking that the gaps were left alone.
    pub fn read(&self, memory: &Tensor) -> Vec<f32> {
        let mut memory = memory.to_f32().expect("the kernel ran");
        let values =
            self.offsets().into_iter().map(|offset| std::mem::replace(&mut memory[offset], f32::NAN)).collect();
        assert!(memory.iter().all(|gap| gap.is_nan()), "a kernel wrote outside its output");
        values
    }
}
