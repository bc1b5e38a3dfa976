//! One call of attention: its options and tensors, and how those reach `flashcore-api`.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor};
use flashcore_api::rules::{Captures, Rules};
use flashcore_api::{Alignment, AttentionInputs, Error, Input, Layout, View, ViewMut};

use crate::memory;
use crate::output::{Coverage, Output};
use crate::place::{ATTENTION_PLANS, Place};

/// The caller's names for arguments, each after its name in `flashcore-api`.
pub(crate) type Spelling = &'static [(&'static str, &'static str)];

const INPUTS: usize = Input::ALL.len();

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
    /// They capture one table.
    pub rules: Option<Rules>,
    pub spelling: Spelling,
}

/// All but Q, K and V.
#[derive(Clone, Debug, Default)]
pub(crate) struct Call<'a> {
    pub settings: Settings,
    /// Each [`Input`], and then the table that the rules capture.
    tensors: [Option<Cow<'a, Tensor>>; INPUTS + 1],
}

impl<'a> Call<'a> {
    pub fn set(&mut self, input: Input, tensor: &'a Tensor) {
        self.tensors[input as usize] = Some(Cow::Borrowed(tensor));
    }

    pub fn set_rules(&mut self, rules: Rules, table: &'a Tensor) {
        self.settings.rules = Some(rules);
        self.tensors[INPUTS] = Some(Cow::Borrowed(table));
    }

    pub fn get(&self, input: Input) -> Option<&Tensor> {
        self.tensors[input as usize].as_deref()
    }

    pub fn given(&self) -> impl Iterator<Item = (Input, &Tensor)> {
        Input::ALL.iter().filter_map(|&input| Some((input, self.get(input)?)))
    }

    /// One that candle's graph can keep. A clone of a tensor shares its storage.
    pub fn to_owned(&self) -> Call<'static> {
        let tensors = self.tensors.each_ref().map(|tensor| tensor.as_deref().cloned().map(Cow::Owned));
        Call { settings: self.settings, tensors }
    }

    /// Attends to views of `q`, `k` and `v`, which are on `place`.
    pub fn forward(&self, place: &Place, [q, k, v]: [View; 3], lse: Option<ViewMut>) -> Result<Output> {
        self.with_inputs(place, [q, k, v], |inputs| {
            let inputs = inputs.fill_padding();
            let (dtype, shape) = inputs.output();
            // The kernel's checks refuse any type but these three.
            let dtype = match dtype {
                flashcore_api::DType::F16 => DType::F16,
                flashcore_api::DType::BF16 => DType::BF16,
                _ => DType::F32,
            };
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
        let name = |at| Input::ALL.get(at).map_or("captures", |input: &Input| self.callers_name(input.name()));
        let named: [_; INPUTS + 1] = std::array::from_fn(|at| (name(at), self.tensors[at].as_deref()));
        memory::read(place, [], named, |[], views| {
            let captures = views[INPUTS].map(|table| Captures::new().table(table));
            let mut inputs = match self.settings.latent {
                Some(columns) => AttentionInputs::latent(q, k, columns),
                None => AttentionInputs::new(q, k, v),
            };
            for (&input, view) in Input::ALL.iter().zip(views) {
                if let Some(view) = view {
                    inputs.set(input, view);
                }
            }
            inputs.set_block_shape(self.settings.block);
            if let Some(captures) = &captures {
                inputs = inputs.captures(captures);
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
