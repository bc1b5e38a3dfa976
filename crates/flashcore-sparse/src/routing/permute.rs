//! A stable counting sort of a router's choices by expert.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use flashcore_runtime::check::{expect_device, expect_dtype, expect_rank, expect_shape, invalid, try_zeroed};
use flashcore_runtime::compile::Folder;
use flashcore_runtime::cuda::{Divisor, Function};
use flashcore_runtime::{
    Candidate, DType, Device, Hardware, Kernel, Mistake, Operation, PORTABLE, Rank, Result, Run, Scope, View, ViewMut,
    apply, device_struct,
};

use super::{MOST_ITEMS, source};
use crate::gpu::FILES;

/// Fewer pairs of a token and an expert are not worth a thread of the CPU.
const PAIRS_PER_SPAN: usize = 8 << 10;

/// The problem of sorting choices, which is the same for every router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permute;

/// A router's choices, and the contiguous, writable tables that are made from them.
pub struct PermuteCall<'a> {
    choices: View<'a>,
    offsets: View<'a>,
    gather: View<'a>,
    places: View<'a>,
}

impl<'a> PermuteCall<'a> {
    /// All are i32. `choices` is `[tokens, top_k, words]`: each expert's number in one word, or in two with the low one
    /// first. A number that is no expert's here, such as one of another process, sorts after all groups.
    ///
    /// `offsets`, `[experts]`, and `gather`, `[tokens · top_k]`, are as a grouped product takes them. `places`, of that
    /// shape too, gets the product's row for each choice.
    pub fn new(device: &Device, choices: View<'a>, tables: [ViewMut<'a>; 3]) -> Result<Self> {
        let [offsets, gather, places] = tables.map(ViewMut::into_view);
        expect_device("choices", &choices, device)?;
        expect_dtype("choices", &choices, DType::I32)?;
        let [tokens, top_k, words] = expect_rank("choices", &choices, "[tokens, top_k, words]")?;
        let [experts] = expect_rank("offsets", &offsets, "[experts]")?;
        let pairs = tokens.saturating_mul(top_k);
        if pairs.max(experts) > MOST_ITEMS || !(1..=2).contains(&words) {
            let got = format!("shape {:?}", choices.shape());
            return Err(invalid(Mistake::Shape, "choices", "up to 2^30, each of 1 or 2 words", got));
        }
        for (name, table, length) in
            [("offsets", &offsets, experts), ("gather", &gather, pairs), ("places", &places, pairs)]
        {
            expect_device(name, table, device)?;
            expect_dtype(name, table, DType::I32)?;
            expect_shape(name, table, &[length])?;
            if length > 1 && table.strides() != [1] {
                return Err(invalid(Mistake::Stride, name, "a stride of 1", table.strides()[0]));
            }
        }
        Ok(Self { choices, offsets, gather, places })
    }

    fn experts(&self) -> usize {
        self.offsets.shape()[0]
    }

    fn pairs(&self) -> usize {
        self.places.shape()[0]
    }

    fn top_k(&self) -> usize {
        self.choices.shape()[1]
    }
}

impl Operation for Permute {
    type Call<'a> = PermuteCall<'a>;
    /// The tables are part of the call.
    type Outputs<'a> = ();

    const FILES: &'static Folder = FILES;

    fn of<'c>(_: &'c PermuteCall<'_>) -> &'c Self {
        &Self
    }

    fn candidates(&self, hardware: Hardware, _: Scope) -> Result<Vec<Candidate<'_, Self>>> {
        let Hardware::Gpu(specs) = hardware else {
            return Ok(vec![Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, |_| Ok(CountingSort))]);
        };
        let source = source::<Params>("permute", &specs);
        let sources = vec![source.clone()];
        Ok(vec![Candidate::on_gpu(PORTABLE.into(), Rank::PORTABLE, sources, move |gpu| {
            gpu.function(&source).map(Launcher)
        })])
    }

    fn admits(&self, _: &Self) -> Result<()> {
        Ok(())
    }
}

struct CountingSort;

/// Some tokens, which one task counts and another places.
struct Span {
    tokens: Range<usize>,
    /// Each choice is read once, so that the counts hold even if another thread writes the choices.
    groups: Vec<u32>,
    /// First its count for each group, and then its next row there.
    rows: Vec<u32>,
}

impl Span {
    /// # Safety
    /// The call is in host memory, and has its tokens.
    unsafe fn count(&mut self, call: &PermuteCall) {
        let choices = &call.choices;
        let strides = choices.strides();
        for (token, groups) in self.tokens.clone().zip(self.groups.chunks_mut(call.top_k().max(1))) {
            for (choice, group) in groups.iter_mut().enumerate() {
                let first = token * strides[0] + choice * strides[1];
                // SAFETY: the caller's promise, and the pair has each word that is asked for.
                let word = |at: usize| unsafe { choices.as_ptr().cast::<u32>().add(first + at * strides[2]).read() };
                let number = if choices.shape()[2] == 2 && word(1) != 0 { u32::MAX } else { word(0) };
                *group = number.min(call.experts() as u32);
                self.rows[*group as usize] += 1;
            }
        }
    }

    /// # Safety
    /// As for [`Self::count`], and its rows are its own.
    unsafe fn place(&mut self, call: &PermuteCall) {
        for (token, groups) in self.tokens.clone().zip(self.groups.chunks(call.top_k().max(1))) {
            for (pair, &group) in (token * call.top_k()..).zip(groups) {
                let row = &mut self.rows[group as usize];
                // SAFETY: the caller's promise, and both tables have an entry for each pair.
                unsafe {
                    set(&call.places, pair, *row);
                    set(&call.gather, *row as usize, token as u32);
                }
                *row += 1;
            }
        }
    }
}

/// # Safety
/// The table is writable host memory with this entry, which no other thread is using.
unsafe fn set(table: &View, at: usize, value: u32) {
    // SAFETY: the caller's promise.
    unsafe { table.as_ptr().cast::<u32>().cast_mut().add(at).write(value) }
}

impl Kernel<Permute> for CountingSort {
    unsafe fn run(&self, run: &Run, call: &PermuteCall, (): &()) -> Result<()> {
        let cpu = run.cpu();
        let tokens = call.choices.shape()[0];
        let count = (call.pairs() / PAIRS_PER_SPAN.max(call.experts())).clamp(1, cpu.threads());
        let mut spans = Vec::with_capacity(count);
        for index in 0..count {
            let tokens = tokens * index / count..tokens * (index + 1) / count;
            let groups = try_zeroed(&[tokens.len(), call.top_k()])?;
            spans.push(Mutex::new(Span { tokens, groups, rows: try_zeroed(&[call.experts() + 1])? }));
        }
        let lock = |index: usize| spans[index].lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: this kernel's device is the host.
        cpu.for_each(count, |index| unsafe { lock(index).count(call) });

        let mut counted = Vec::from_iter((0..count).map(lock));
        let mut end = 0;
        for group in 0..=call.experts() {
            for span in &mut counted {
                let pairs = std::mem::replace(&mut span.rows[group], end);
                end += pairs;
            }
            if group < call.experts() {
                // SAFETY: this kernel's device is the host, and the table has an entry for each expert.
                unsafe { set(&call.offsets, group, end) };
            }
        }
        drop(counted);
        // SAFETY: this kernel's device is the host, and the counts gave each span rows of its own.
        cpu.for_each(count, |index| unsafe { lock(index).place(call) });
        Ok(())
    }
}

#[apply(device_struct)]
struct Params {
    choices: u64,
    token_stride: u64,
    choice_stride: u64,
    word_stride: u64,
    offsets: u64,
    gather: u64,
    places: u64,
    top_k: Divisor,
    words: u32,
    pairs: u32,
    experts: u32,
}

struct Launcher(Function);

impl Kernel<Permute> for Launcher {
    unsafe fn run(&self, run: &Run, call: &PermuteCall, (): &()) -> Result<()> {
        let [token_stride, choice_stride, word_stride] =
            std::array::from_fn(|axis| call.choices.strides()[axis] as u64);
        let params = Params {
            choices: call.choices.as_ptr() as u64,
            token_stride,
            choice_stride,
            word_stride,
            offsets: call.offsets.as_ptr() as u64,
            gather: call.gather.as_ptr() as u64,
            places: call.places.as_ptr() as u64,
            top_k: Divisor::new(call.top_k().clamp(1, MOST_ITEMS)),
            words: call.choices.shape()[2] as u32,
            pairs: call.pairs() as u32,
            experts: call.experts() as u32,
        };
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(run.stream, call.experts() + 1, &params) }
    }
}
