//! Random quantized weights, for the scenarios to use as a factor.

use fastrand::Rng;
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;
use flashcore_runtime::{DType, Device, Tensor};
use flashcore_sparse::QuantizedView;

use crate::check::one_of;

/// A way to store dense weights. The block is for the matrices as they are stored, with pairs along their rows.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub codes: DType,
    pub scales: DType,
    pub block: [usize; 2],
    pub has_global_scale: bool,
}

impl Format {
    pub const FP8: Self = Self { codes: DType::E4M3, scales: DType::F32, block: [128, 128], has_global_scale: false };
    pub const MXFP4: Self = Self { codes: DType::E2M1x2, scales: DType::E8M0, block: [1, 32], ..Self::FP8 };
    pub const NVFP4: Self = Self { scales: DType::E4M3, block: [1, 16], has_global_scale: true, ..Self::MXFP4 };

    /// Those that checkpoints ship in.
    pub const USUAL: &[Self] = &[
        Self::FP8,
        Self { scales: DType::E8M0, ..Self::FP8 },
        Self { block: [32, 32], ..Self::FP8 },
        Self::MXFP4,
        Self::MXFP4,
        Self::NVFP4,
    ];

    /// Scales for each row, for the whole matrix and for MXFP8, and combinations that only validation allows.
    pub const UNUSUAL: &[Self] = &[
        Self { block: [1, 4096], ..Self::FP8 },
        Self { block: [4096, 4096], ..Self::FP8 },
        Self { codes: DType::E4M3, ..Self::MXFP4 },
        Self { block: [24, 48], has_global_scale: true, ..Self::FP8 },
        Self { block: [3, 5], ..Self::FP8 },
        Self { scales: DType::F32, block: [64, 64], ..Self::MXFP4 },
        Self { block: [2, 7], ..Self::NVFP4 },
    ];
}

/// E4M3 codes are normal values times this, so that they reach its largest exponent.
pub const E4M3_SPREAD: f32 = 64.0;

/// Scales of about `size`, which differ enough that a wrong one shows.
pub fn draw_scales(random: &mut Rng, dtype: DType, shape: &[usize], size: f32) -> Strided {
    let scales = Vec::from_iter((0..shape.iter().product()).map(|_| size * (4.0 * random.f32() - 3.0).exp2()));
    if random.u32(..4) == 0 {
        return Strided::random(random, dtype, shape, &scales);
    }
    Strided::plain(dtype, shape, &scales)
}

pub struct Weights {
    values: Strided,
    scales: Strided,
    global_scale: Option<Strided>,
    block: [usize; 2],
}

impl Weights {
    /// Weights of about 1. `shape` counts weights, and its last length is even.
    pub fn draw(random: &mut Rng, format: Format, shape: &[usize]) -> Self {
        let (&[rows, columns], batch) = shape.split_last_chunk().map(|(batch, matrix)| (matrix, batch)).unwrap();
        let count = shape.iter().product::<usize>();
        let (stored_columns, codes, mut size) = if format.codes == DType::E4M3 {
            let codes = Vec::from_iter(normal(random.u64(..), count, DType::F32).iter().map(|x| E4M3_SPREAD * x));
            (columns, codes, 1.0 / E4M3_SPREAD)
        } else {
            (columns / 2, Vec::from_iter((0..count / 2).map(|_| f32::from(random.u8(..)))), 0.25)
        };
        let values = Strided::random_rows(random, format.codes, &[batch, &[rows, stored_columns]].concat(), &codes);

        let mut global_scale = None;
        if format.has_global_scale {
            const SIZE: f32 = 0.003;
            let shape = one_of(random, &[batch, batch, &[]]);
            global_scale = Some(draw_scales(random, DType::F32, shape, SIZE));
            size /= SIZE;
        }
        let blocks = [rows.div_ceil(format.block[0]), columns.div_ceil(format.block[1])];
        let scales = draw_scales(random, format.scales, &[batch, &blocks].concat(), size);
        Self { values, scales, global_scale, block: format.block }
    }

    pub fn upload(&self, device: &Device) -> Vec<Tensor> {
        [&self.values, &self.scales].into_iter().chain(&self.global_scale).map(|part| part.upload(device)).collect()
    }

    pub fn view<'a>(&self, memory: &'a [Tensor]) -> QuantizedView<'a> {
        let view = QuantizedView::new(self.values.view(&memory[0]), self.scales.view(&memory[1]), self.block);
        match &self.global_scale {
            Some(scale) => view.with_global_scale(scale.view(&memory[2])),
            None => view,
        }
    }
}
