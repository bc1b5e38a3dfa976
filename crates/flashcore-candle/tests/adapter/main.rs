//! The adapter against candle's own operations in f64. With the `cuda` feature it runs on the GPU.

mod attention;
mod cache;
mod delta_rule;
mod grouped;
mod linear;
mod manual;
mod reference;
