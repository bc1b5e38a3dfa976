//! A running launch.

use fastrand::Rng;

use super::global::GlobalMemory;
use super::history::History;
use super::launch::Launch;
use super::waiting::Patience;
use crate::profile::Probe;

/// What the clusters of a launch share.
pub(crate) struct Grid<'a> {
    pub launch: &'a Launch<'a>,
    pub memory: &'a mut GlobalMemory,
    pub history: &'a mut History,
    pub probe: Option<Probe>,
    pub patience: Patience,
    /// `None` on the late schedule.
    pub random: Option<Rng>,
}
