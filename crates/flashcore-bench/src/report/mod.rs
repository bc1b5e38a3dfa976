//! Results for people to read: tables, curves, changes, and the figures of the manual.

pub mod compare;
pub mod markdown;
pub mod plot;
pub mod publish;
mod ratios;
pub mod table;
