//! FlashCore's fused attention and block-sparse layers for [candle](https://docs.rs/candle-core), on its CPU device
//! and, with the `cuda` feature, on its CUDA device.
//!
//! It has the functions of `candle-flash-attn`, with the same signatures:
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use flashcore_candle as candle_flash_attn;
//!
//! let q = Tensor::ones((1, 128, 8, 64), DType::F16, &Device::Cpu)?;
//! let out = candle_flash_attn::flash_attn(&q, &q, &q, 0.125, true)?;
//! assert_eq!(out.dims(), [1, 128, 8, 64]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! [`Attention`] adds masks, caches and dropout, [`CacheUpdate`] fills a cache, [`BlockSparseLinear`] is a pruned layer,
//! [`GroupedMatmul`] multiplies tokens by their experts, and [`DeltaRule`] is linear attention.
//! Tensors are read where they are, with their offsets and strides, and work is queued on candle's stream. Attention has
//! gradients; `backward` through anything else is an error.

mod attention;
mod backward;
mod call;
mod custom_op;
mod delta_rule;
mod flash_attn;
mod grouped;
mod kv_cache;
mod linear;
mod memory;
mod output;
mod place;
mod prefix_ranges;

pub use attention::Attention;
pub use custom_op::FlashAttn;
pub use delta_rule::DeltaRule;
pub use flash_attn::*;
pub use flashcore_api::{Activation, BsrMatrix, Keep};
pub use grouped::GroupedMatmul;
pub use kv_cache::{CacheUpdate, append_kv, check_lengths, copy_pages};
pub use linear::BlockSparseLinear;
