//! One call of attention: its options and tensors, and how those reach `flashcore-api`.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor};
use flashcore_api::rules::{Captures, Rules};
use flashcore_api::{Alignment, AttentionInputs, Error, Layout, View, ViewMut};

use crate::memory;
use crate::output::{Coverage, Output};
use crate::place::{ATTENTION_PLANS, Place};

/// The caller's names for arguments, each after its name in `flashcore-api`.
pub(crate) type Spelling = &'static [(&'static str, &'static str)];

/// Declares the optional tensors, each with its name in `flashcore-api`.
macro_rules! inputs {
    ($($input:ident $name:literal),*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Input {
            $($input),*
        }

        const INPUTS: [(Input, &str); [$($name),*].len()] = [$((Input::$input, $name)),*];
    };
}

inputs!(
    Mask "mask", BlockMask "block_mask", FullBlocks "full_blocks", AlibiSlopes "alibi_slopes", Sinks "sinks",
    QLens "q_lens", KvLens "kv_lens", KvStarts "kv_starts", CuSeqlensQ "cu_seqlens_q", CuSeqlensK "cu_seqlens_k",
    PageTable "page_table", QScale "q_scale", KScale "k_scale", VScale "v_scale", KeyIndices "key_indices",
    DraftMask "draft_mask", DropoutSeed "dropout_seed", RuleTable "captures"
);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    pub scale: Option<f32>,
    pub softcap: f32,
    pub causal: bool,
    pub window: [Option<usize>; 2],
    pub batch_invariant: bool,
    pub shares_prefixes: bool,
    pub dropout: f32,
    pub block: [usize; 2],
    /// The columns of a key that are its value.
    pub latent: Option<usize>,
    /// They capture [`Input::RuleTable`].
    pub rules: Option<Rules>,
    pub spelling: Spelling,
}

/// All but Q, K and V.
#[derive(Clone, Debug, Default)]
pub(crate) struct Call<'a> {
    pub settings: Settings,
    tensors: [Option<Cow<'a, Tensor>>; INPUTS.len()],
}

impl<'a> Call<'a> {
    pub fn set(&mut self, input: Input, tensor: &'a Tensor) {
        self.tensors[input as usize] = Some(Cow::Borrowed(tensor));
    }

    pub fn get(&self, input: Input) -> Option<&Tensor> {
        self.tensors[input as usize].as_deref()
    }

    pub fn given(&self) -> impl Iterator<Item = (Input, &Tensor)> {
        INPUTS.into_iter().filter_map(|(input, _)| Some((input, self.get(input)?)))
    }

    /// One that candle's graph can keep. A clone of a tensor shares its storage.
    pub fn to_owned(&self) -> Call<'static> {
        let tensors = self.tensors.each_ref().map(|tensor| tensor.as_deref().cloned().map(Cow::Owned));
        Call { settings: self.settings, tensors }
    }

    /// Attends to views of `q`, `k` and `v`, which are on `place`.
    pub fn forward(&self, place: &Place, [q, k, v]: [View; 3], q_type: DType, lse: Option<ViewMut>) -> Result<Output> {
        // A wrong rank is left for the kernel's checks to name.
        let mut shape = q.shape().to_vec();
        shape.pop();
        shape.extend(v.shape().last().map(|&columns| columns.min(self.settings.latent.unwrap_or(columns))));
        let dtype = if q_type == DType::F8E4M3 { DType::BF16 } else { q_type };
        self.with_inputs(place, [q, k, v], |inputs| {
            let inputs = inputs.fill_padding();
            let run = |out: ViewMut| {
                let outcome =
                    ATTENTION_PLANS.with(|plans| plans.attention(&self.options(), &place.stream, inputs, out, lse));
                outcome.map_err(|error| self.respelled(error))
            };
            Output::compute(place, (shape.into(), dtype), Coverage::Whole, run)
        })
    }

    pub fn with_inputs<R>(
        &self,
        place: &Place,
        [q, k, v]: [View; 3],
        work: impl FnOnce(AttentionInputs) -> Result<R>,
    ) -> Result<R> {
        let named = INPUTS.map(|(input, name)| (self.callers_name(name), self.get(input)));
        memory::read(place, [], named, |[], views| {
            let captures = views[Input::RuleTable as usize].map(|table| Captures::new().table(table));
            let mut inputs = match self.settings.latent {
                Some(columns) => AttentionInputs::latent(q, k, columns),
                None => AttentionInputs::new(q, k, v),
            };
            for (view, (input, _)) in views.into_iter().zip(INPUTS) {
                let Some(view) = view else { continue };
                inputs = match input {
                    Input::Mask => inputs.mask(view),
                    Input::BlockMask => inputs.block_mask(view, self.settings.block),
                    Input::FullBlocks => inputs.full_blocks(view),
                    Input::AlibiSlopes => inputs.alibi_slopes(view),
                    Input::Sinks => inputs.sinks(view),
                    Input::QLens => inputs.q_lens(view),
                    Input::KvLens => inputs.kv_lens(view),
                    Input::KvStarts => inputs.kv_starts(view),
                    Input::CuSeqlensQ => inputs.cu_seqlens_q(view),
                    Input::CuSeqlensK => inputs.cu_seqlens_k(view),
                    Input::PageTable => inputs.page_table(view),
                    Input::QScale => inputs.q_scale(view),
                    Input::KScale => inputs.k_scale(view),
                    Input::VScale => inputs.v_scale(view),
                    Input::KeyIndices => inputs.key_indices(view),
                    Input::DraftMask => inputs.draft_mask(view),
                    Input::DropoutSeed => inputs.dropout_seed(view),
                    Input::RuleTable => captures.iter().fold(inputs, AttentionInputs::captures),
                };
            }
            work(inputs)
        })
    }

    pub fn options(&self) -> flashcore_api::Attention {
        let settings = &self.settings;
        let [before, after] = settings.window;
        let mut options = flashcore_api::Attention::new().layout(Layout::Bshd).align(Alignment::BottomRight);
        options = options.softcap(settings.softcap).window(before, after).dropout(settings.dropout);
        if let Some(scale) = settings.scale {
            options = options.scale(scale);
        }
        if let Some(rules) = settings.rules {
            options = options.rules(rules);
        }
        if settings.causal {
            options = options.causal();
        }
        if settings.batch_invariant {
            options = options.batch_invariant();
        }
        if settings.shares_prefixes {
            options = options.share_prefixes();
        }
        options
    }

    fn callers_name(&self, name: &'static str) -> &'static str {
        match self.settings.spelling.iter().find(|(ours, _)| *ours == name) {
            Some((_, theirs)) => theirs,
            None => name,
        }
    }

    pub fn respelled(&self, mut error: Error) -> Error {
        if let Error::InvalidArgument { argument, .. } = &mut error {
            *argument = self.callers_name(argument);
        }
        error
    }
}
