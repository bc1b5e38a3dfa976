//! The state of a named barrier or of the cluster's barrier. Both count whole warps.

use super::clock::Clock;
use crate::fault::{Result, ensure};

#[derive(Default)]
pub(crate) struct Barrier {
    arrived: Vec<usize>,
    /// The warps that this round needs, or `None` for all that are still running.
    needed: Option<usize>,
    round: u32,
    /// What the arrivals so far knew.
    pub gathered: Clock,
    /// What each round gathered, kept until all its waiters have left.
    released: Vec<(u32, usize, Clock)>,
    waiters: usize,
}

impl Barrier {
    /// Returns the round that the warp has joined.
    pub fn arrive(&mut self, warp: usize, needed: Option<usize>, will_wait: bool) -> Result<u32> {
        ensure!(!self.arrived.contains(&warp), Undefined, "a warp arrives twice in one round of a barrier");
        let agreed = self.arrived.is_empty() || self.needed == needed;
        ensure!(agreed, Undefined, "warps give one barrier different thread counts");
        self.arrived.push(warp);
        self.needed = needed;
        self.waiters += usize::from(will_wait);
        Ok(self.round)
    }

    /// Ends the round if it is complete.
    pub fn settle(&mut self, running_warps: usize) {
        if !self.arrived.is_empty() && self.arrived.len() >= self.needed.unwrap_or(running_warps) {
            self.released.push((self.round, std::mem::take(&mut self.waiters), std::mem::take(&mut self.gathered)));
            self.arrived.clear();
            self.round += 1;
        }
    }

    /// Whether `round` is over; if so, `clock` learns what it gathered.
    pub fn try_leave(&mut self, round: u32, clock: &mut Clock) -> bool {
        if let Some((_, waiters, gathered)) = self.released.iter_mut().find(|released| released.0 == round) {
            clock.join(gathered);
            *waiters -= 1;
        }
        self.released.retain(|&(_, waiters, _)| waiters > 0);
        round < self.round
    }

    pub fn is_idle(&self) -> bool {
        self.arrived.is_empty()
    }
}
