//! The one list of attention's optional inputs. Python, candle, the command and the tests all read it, so a new input
//! takes a row here, its field in [`AttentionInputs`], its check in `call.rs`, and its kernels.

use flashcore_runtime::View;

use super::inputs::AttentionInputs;

/// What an input holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InputKind {
    /// Floats or bools that have no gradient.
    Values,
    /// Values that have a gradient if they are floats.
    Differentiable,
    /// i32 lengths, offsets or indices.
    Indices,
}

macro_rules! inputs {
    ($($input:ident: $name:literal, $kind:ident, $axes:literal, $($field:ident).+;)*) => {
        /// An optional tensor of attention, for code that has its inputs by name, as a binding to another language does.
        ///
        /// ```
        /// # use flashcore_kernels::Input;
        /// assert_eq!(Input::named("kv_lens"), Some(Input::KvLens));
        /// assert_eq!(Input::KvLens.axes(), "b");
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Input {
            $(#[doc = concat!("[`AttentionInputs::", $name, "`].")] $input),*
        }

        impl Input {
            /// All of them. `input as usize` is an index into this.
            pub const ALL: &'static [Self] = &[$(Self::$input),*];

            /// The one of this name.
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$input),)*
                    _ => None,
                }
            }

            /// Its name in errors, in Python and in the command's files.
            pub fn name(self) -> &'static str {
                match self { $(Self::$input => $name),* }
            }

            /// What it holds.
            pub fn kind(self) -> InputKind {
                match self { $(Self::$input => InputKind::$kind),* }
            }

            /// A letter for each axis of its full shape beside batched queries: `b` counts sequences, `h` heads, `q`
            /// queries, `k` keys and `n` anything else. A framework needs this to shard or to map a call.
            pub fn axes(self) -> &'static str {
                match self { $(Self::$input => $axes),* }
            }
        }

        impl<'a> AttentionInputs<'a> {
            /// Does what the method of that input's name does. A block mask also needs [`Self::set_block_shape`].
            #[inline]
            pub fn set(&mut self, input: Input, view: impl Into<View<'a>>) {
                match input { $(Input::$input => self.$($field).+ = Some(view.into())),* }
            }
        }
    };
}

inputs! {
    Mask: "mask", Differentiable, "bhqk", mask;
    BlockMask: "block_mask", Values, "bhqk", block_mask;
    FullBlocks: "full_blocks", Values, "bhqk", full_blocks;
    AlibiSlopes: "alibi_slopes", Values, "bh", alibi_slopes;
    Sinks: "sinks", Differentiable, "h", sinks;
    DropoutSeed: "dropout_seed", Indices, "n", dropout_seed;
    QLens: "q_lens", Indices, "b", tables.q_lens;
    KvLens: "kv_lens", Indices, "b", tables.kv_lens;
    KvStarts: "kv_starts", Indices, "b", tables.kv_starts;
    CuSeqlensQ: "cu_seqlens_q", Indices, "n", tables.cu_seqlens_q;
    CuSeqlensK: "cu_seqlens_k", Indices, "n", tables.cu_seqlens_k;
    PageTable: "page_table", Indices, "bn", tables.page_table;
    QScale: "q_scale", Values, "bh", serving.scales.q;
    KScale: "k_scale", Values, "bh", serving.scales.k;
    VScale: "v_scale", Values, "bh", serving.scales.v;
    KeyIndices: "key_indices", Indices, "bqn", serving.key_indices;
    DraftMask: "draft_mask", Values, "bqn", serving.draft_mask;
}
