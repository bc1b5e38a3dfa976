//! What a checkpoint's matrices are, as far as its tensors show.
//!
//! Only a model's code knows for certain. So a matrix counts as a linear layer's weight only on evidence, and a model
//! that follows no convention has none. Loading does not rest on this: a sparse tensor that is no linear layer's is
//! made dense again.

use std::fmt;

use super::array::Scalar;
use super::checkpoint::{Checkpoint, Listed, Role, WEIGHT};
use super::tensors::scalar_of;
use super::torch::{PARTS, part_of};

const BIAS: &str = "bias";
/// The words of which the names of linear layers are made by convention, as in `q_proj`, `fc1` and `dense_h_to_4h`.
const LINEAR_WORDS: &str = "proj projection dense fc linear lin query key value q k v o qkv wq wk wv wkv wqkv wi wo w up \
                            down out output attn ff ffn kv layers";
/// A name such as `q_norm` or `rel_k_embeddings` has one of those words too.
const OTHER_STEMS: [&str; 4] = ["norm", "emb", "bias", "ln"];
/// The layers that GPT-2 and its relatives keep as `[in, out]`.
const CONV1D_NAMES: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Linear => "linear layer",
            Self::Outer => "outside the hidden layers",
            Self::Router => "router",
            Self::Adapter => "adapter",
            Self::Unknown => "not known as a linear layer",
            Self::Quantized => "quantized",
        })
    }
}

fn is_number(part: &str) -> bool {
    part.parse::<usize>().is_ok()
}

/// The last part of a module's path that is no number.
fn own_name(module: &str) -> &str {
    module.rsplit('.').find(|part| !is_number(part)).unwrap_or_default()
}

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split('_').map(|word| word.trim_end_matches(|c: char| c.is_ascii_digit()).to_lowercase())
}

fn has_linear_name(module: &str) -> bool {
    let words = Vec::from_iter(words(own_name(module)));
    words.iter().any(|word| LINEAR_WORDS.split(' ').any(|own| own == word))
        && !words.iter().any(|word| OTHER_STEMS.iter().any(|stem| word.contains(stem)))
}

fn is_prunable(scalar: Option<Scalar>) -> bool {
    matches!(scalar, Some(Scalar::F16 | Scalar::BF16 | Scalar::F32 | Scalar::F64))
}

impl Checkpoint {
    /// Sets the role and the orientation of each.
    pub(super) fn judge(&self, matrices: &mut [Listed]) {
        let has_stack = matrices.iter().any(|matrix| matrix.name.split('.').any(is_number));
        let is_model = self.folder.is_some()
            || matrices.iter().any(|matrix| matrix.tensor.contains('.'))
            || self.names().any(|name| {
                self.sparse_layer_of(name).is_none() && self.info(name).is_some_and(|info| info.shape.len() != 2)
            });
        // A square matrix does not show which way it lies, but the model's other layers of those names do.
        let is_conv1d = |matrix: &Listed| CONV1D_NAMES.contains(&own_name(matrix.module()));
        let has_conv1d = matrices.iter().any(|matrix| is_conv1d(matrix) && self.bias_axes(matrix) == [false, true]);
        for matrix in matrices {
            matrix.is_transposed = match self.bias_axes(matrix) {
                [false, true] => true,
                [true, true] => has_conv1d && is_conv1d(matrix),
                _ => false,
            };
            matrix.role = if self.is_quantized(matrix) {
                Role::Quantized
            } else if is_model {
                self.role_in_model(matrix, has_stack)
            } else {
                Role::Linear
            };
        }
    }

    /// Which of its axes are as long as its module's bias.
    fn bias_axes(&self, matrix: &Listed) -> [bool; 2] {
        match (self.info(&part_of(matrix.module(), BIAS)), matrix.shape) {
            (Some(bias), Some(shape)) => shape.map(|extent| bias.shape == [extent]),
            _ => [false; 2],
        }
    }

    fn is_quantized(&self, matrix: &Listed) -> bool {
        let owner = matrix.tensor.rsplit_once('.').map_or("", |(owner, _)| owner);
        let is_packed = |name: &str| {
            let is_weight = name.contains(WEIGHT) && !name.contains('.');
            is_weight && self.info(&part_of(owner, name)).is_some_and(|info| !is_prunable(scalar_of(info.dtype)))
        };
        !is_prunable(matrix.scalar) || self.names_under(owner).any(is_packed)
    }

    fn role_in_model(&self, matrix: &Listed, has_stack: bool) -> Role {
        let module = matrix.module();
        let ends_a_part = |word: &str| module.split('.').any(|part| words(part).last().is_some_and(|own| own == word));
        let parent = module.rsplit_once('.').map_or("", |(parent, _)| parent);
        let has_experts = || self.names_under(&part_of(parent, "experts")).next().is_some();
        if module.split('.').any(|part| part.starts_with("lora_")) {
            return Role::Adapter;
        }
        if ends_a_part("router") || (ends_a_part("gate") && has_experts()) {
            return Role::Router;
        }
        let is_in_stack = module.split('.').any(is_number);
        if (has_stack && !is_in_stack) || ["head", "heads", "classifier"].into_iter().any(ends_a_part) {
            return Role::Outer;
        }
        // A linear layer has nothing but its weight and perhaps a bias. No table or norm of two axes has a bias of one.
        let is_own = |name: &str| name == WEIGHT || name == BIAS || (matrix.blocks.is_some() && PARTS.contains(&name));
        let is_plain = module != matrix.tensor && self.names_under(module).all(is_own);
        let has_bias = is_in_stack && self.bias_axes(matrix).contains(&true);
        if is_plain && (has_bias || has_linear_name(module)) { Role::Linear } else { Role::Unknown }
    }
}
