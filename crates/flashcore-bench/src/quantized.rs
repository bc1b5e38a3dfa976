//! Seeded weights in a quantized format.

use anyhow::{Result, ensure};
use flashcore_api::{DType, QuantizedView};
use flashcore_runtime::Float8;
use flashcore_runtime::mx::widen_e2m1x2;
use serde::Serialize;

use crate::inputs::{Inputs, PERIOD, Periodic, Recipe};
use crate::settings::Settings;

/// NVFP4's scale for each whole matrix.
const GLOBAL_SCALE: f32 = 0.375;

/// A format that checkpoints ship in. Its weights are the tensors `b`, `scales` and, for NVFP4, `global_scale`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantized {
    Fp8,
    Mxfp4,
    Nvfp4,
}

/// Scales of `dtype` between 1/8 and 1, which differ enough that a wrong one shows.
pub fn draw_scales(dtype: DType, shape: &[usize]) -> Result<Periodic> {
    let mut random = fastrand::Rng::with_seed(5);
    let mut draw = || {
        let exponent = -3.0 * random.f32();
        match dtype {
            DType::E8M0 => exponent.round().exp2(),
            DType::E4M3 => Float8::E4M3.widen(Float8::E4M3.narrow(exponent.exp2())),
            _ => exponent.exp2(),
        }
    };
    let count = shape.iter().fold(1_usize, |count, &length| count.saturating_mul(length));
    Periodic::floats((0..count.min(PERIOD)).map(|_| draw()).collect(), dtype, shape)
}

impl Quantized {
    /// The format that a case names, if any.
    pub fn parse(settings: &mut Settings) -> Option<Self> {
        let named = [("fp8", Self::Fp8), ("mxfp4", Self::Mxfp4), ("nvfp4", Self::Nvfp4)];
        named.into_iter().find(|(name, _)| settings.flag(name)).map(|(_, format)| format)
    }

    /// The rows and columns of a stored matrix that share a scale.
    fn block(self) -> [usize; 2] {
        match self {
            Self::Fp8 => [128, 128],
            Self::Mxfp4 => [1, 32],
            Self::Nvfp4 => [1, 16],
        }
    }

    /// Adds weights of `[matrices, rows, columns]` to a recipe.
    pub fn add_to(self, recipe: &mut Recipe, [matrices, rows, columns]: [usize; 3]) -> Result<()> {
        let codes = if self == Self::Fp8 {
            Periodic::normal(4, DType::E4M3, &[matrices, rows, columns])?
        } else {
            ensure!(columns.is_multiple_of(2), "4-bit weights need rows of an even length, not {columns}");
            let shape = [matrices, rows, columns / 2];
            let count = matrices.saturating_mul(rows).saturating_mul(columns / 2).min(PERIOD);
            let mut random = fastrand::Rng::with_seed(4);
            Periodic::pairs((0..count).map(|_| random.u8(..)).collect(), &shape)
        };
        let scale_type = match self {
            Self::Fp8 => DType::F32,
            Self::Mxfp4 => DType::E8M0,
            Self::Nvfp4 => DType::E4M3,
        };
        let [height, width] = self.block();
        recipe.tensors.insert("b", codes);
        recipe
            .tensors
            .insert("scales", draw_scales(scale_type, &[matrices, rows.div_ceil(height), columns.div_ceil(width)])?);
        if self == Self::Nvfp4 {
            recipe.tensors.insert("global_scale", Periodic::floats(vec![GLOBAL_SCALE], DType::F32, &[matrices])?);
        }
        Ok(())
    }

    /// The exact weight at `[matrix, row, column]`.
    pub fn at(self, recipe: &Recipe, [matrix, row, column]: [usize; 3]) -> f64 {
        let element = |name: &str, row: usize, column: usize| {
            let tensor = &recipe.tensors[name];
            tensor.at((matrix * tensor.shape[1] + row) * tensor.shape[2] + column)
        };
        let code = match self {
            Self::Fp8 => element("b", row, column),
            Self::Mxfp4 | Self::Nvfp4 => widen_e2m1x2(element("b", row, column / 2) as u8)[column % 2].into(),
        };
        let [height, width] = self.block();
        let global_scale = recipe.tensors.get("global_scale").map_or(1.0, |scales| scales.at(matrix));
        code * element("scales", row / height, column / width) * global_scale
    }

    /// The weights, as they are stored.
    pub fn view(self, inputs: &Inputs) -> QuantizedView<'_> {
        let view = QuantizedView::new(&inputs.tensors["b"], &inputs.tensors["scales"], self.block());
        inputs.tensors.get("global_scale").map_or(view, |scales| view.with_global_scale(scales))
    }
}
