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
    /// The rounds that are over, until all their waiters have left.
    released: Vec<Released>,
    waiters: usize,
}

struct Released {
    round: u32,
    waiters: usize,
    gathered: Clock,
}

impl Barrier {
    pub fn has_arrived(&self, warp: usize) -> bool {
        self.arrived.contains(&warp)
    }

    /// Returns the round that the warp has joined.
    pub fn arrive(&mut self, warp: usize, needed: Option<usize>, will_wait: bool) -> Result<u32> {
        let is_agreed = self.arrived.is_empty() || self.needed == needed;
        ensure!(is_agreed, Undefined, "warps give one barrier different thread counts");
        self.arrived.push(warp);
        self.needed = needed;
        self.waiters += usize::from(will_wait);
        Ok(self.round)
    }

    /// Ends the round if it is complete.
    pub fn settle(&mut self, running_warps: usize) {
        if self.arrived.is_empty() || self.arrived.len() < self.needed.unwrap_or(running_warps) {
            return;
        }
        let waiters = std::mem::take(&mut self.waiters);
        let gathered = std::mem::take(&mut self.gathered);
        self.released.push(Released { round: self.round, waiters, gathered });
        self.arrived.clear();
        self.round += 1;
    }

    /// Whether `round` is over; if so, `clock` learns what it gathered.
    pub fn try_leave(&mut self, round: u32, clock: &mut Clock) -> bool {
        if let Some(released) = self.released.iter_mut().find(|released| released.round == round) {
            clock.join(&released.gathered);
            released.waiters -= 1;
        }
        self.released.retain(|released| released.waiters > 0);
        round < self.round
    }

    pub fn is_idle(&self) -> bool {
        self.arrived.is_empty()
    }
}
