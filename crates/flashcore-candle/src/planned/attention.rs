//! Attention and cache updates, with each thread's recent plans.

use std::sync::Arc;

use flashcore_api::{
    Alignment, Attention, AttentionInputs, AttentionPlan, CacheUpdate, Layout, Result, Stream, View, ViewMut,
};

use super::{Key, Plans};

thread_local!(static PLANS: Plans<Purpose, AttentionPlan> = const { Plans::new() });

#[derive(PartialEq)]
enum Purpose {
    Attend(Scoring),
    Append,
}

/// The settings of attention that are not tensors. A causal mask is a window of 0 after.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scoring {
    pub layout: Layout,
    pub alignment: Alignment,
    pub scale: Option<f32>,
    pub softcap: f32,
    pub window: [Option<usize>; 2],
}

/// The inputs of one attention call. [`AttentionInputs`] says what each is.
#[derive(Default)]
pub(crate) struct Attend<'a> {
    pub mask: Option<View<'a>>,
    pub alibi_slopes: Option<View<'a>>,
    pub sinks: Option<View<'a>>,
    pub kv_lens: Option<View<'a>>,
    pub cu_seqlens_q: Option<View<'a>>,
    pub cu_seqlens_k: Option<View<'a>>,
    pub page_table: Option<View<'a>>,
}

impl<'a> Attend<'a> {
    pub fn run(
        &self,
        stream: &Stream,
        scoring: Scoring,
        qkv: [View<'a>; 3],
        out: ViewMut,
        lse: Option<ViewMut>,
    ) -> Result<()> {
        let Scoring { layout, alignment, scale, softcap, window: [before, after] } = scoring;
        let attention = Attention::new().layout(layout).align(alignment).softcap(softcap).window(before, after);
        let attention = scale.into_iter().fold(attention, Attention::scale);
        let (plan, inputs) = self.plan(stream, Purpose::Attend(scoring), &attention, qkv)?;
        plan.run(stream, inputs, out, lse)
    }

    fn plan(
        &self,
        stream: &Stream,
        purpose: Purpose,
        attention: &Attention,
        [q, k, v]: [View<'a>; 3],
    ) -> Result<(Arc<AttentionPlan>, AttentionInputs<'a>)> {
        let optional: [(_, fn(_, _) -> _); 7] = [
            (self.mask, AttentionInputs::mask),
            (self.alibi_slopes, AttentionInputs::alibi_slopes),
            (self.sinks, AttentionInputs::sinks),
            (self.kv_lens, AttentionInputs::kv_lens),
            (self.cu_seqlens_q, AttentionInputs::cu_seqlens_q),
            (self.cu_seqlens_k, AttentionInputs::cu_seqlens_k),
            (self.page_table, AttentionInputs::page_table),
        ];
        let mut inputs = AttentionInputs::new(q, k, v);
        for (view, set) in &optional {
            if let Some(view) = view {
                inputs = set(inputs, *view);
            }
        }
        let key =
            Key::new(stream, purpose, [Some(q), Some(k), Some(v)].iter().chain(optional.iter().map(|(view, _)| view)));
        let make = || attention.plan(stream.device(), inputs);
        Ok((PLANS.with(|plans| plans.get(stream, key, make, AttentionPlan::check))?, inputs))
    }
}

/// New keys and values, `[batch, new, heads, head size]`, and their places. `kv_lens` already counts them.
pub(crate) struct Append<'a> {
    pub new: [View<'a>; 2],
    pub kv_lens: View<'a>,
    pub page_table: Option<View<'a>>,
}

impl Append<'_> {
    pub fn run(&self, stream: &Stream, k_cache: ViewMut, v_cache: ViewMut) -> Result<()> {
        let [new_k, new_v] = self.new;
        let tables = Attend { kv_lens: Some(self.kv_lens), page_table: self.page_table, ..Attend::default() };
        // This plan's attention never runs, so it takes the kernel that compiles soonest.
        let attention = Attention::new().layout(Layout::Bshd).kernel("portable");
        let (plan, _) =
            tables.plan(stream, Purpose::Append, &attention, [new_k, k_cache.as_view(), v_cache.as_view()])?;
        let update = CacheUpdate::new((new_k, new_v), (k_cache, v_cache), self.kv_lens);
        plan.append(stream, self.page_table.into_iter().fold(update, CacheUpdate::page_table))
    }
}

/// Reports a length or page out of range that this thread's calls found on a GPU.
pub(crate) fn check_lengths() -> Result<()> {
    PLANS.with(|plans| plans.try_for_each(AttentionPlan::check))
}
