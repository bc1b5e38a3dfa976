//! Runs operations on a framework's stream and into its output, and keeps their plans. It knows no framework:
//! `flashcore-py` compiles this folder too, through a link.

mod attention;
mod cache;

pub(crate) use attention::{Append, Attend, Scoring, check_lengths};
pub(crate) use cache::{Key, Plans};
