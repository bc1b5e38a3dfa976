//! The state of an mbarrier.

use super::clock::{Actor, Clock};
use crate::fault::{Result, ensure};

const MAX_COUNT: i64 = (1 << 20) - 1;

pub(crate) struct MBarrier {
    expected: i64,
    arrivals_due: i64,
    /// Signed, because bytes may land before they are expected.
    bytes_due: i64,
    phases_done: u32,
    entry: usize,
    /// What the arrivals so far knew.
    pub gathered: Clock,
    released: Clock,
}

impl MBarrier {
    pub fn new(count: u32, entry: usize) -> Result<Self> {
        let expected = count.into();
        ensure!((1..=MAX_COUNT).contains(&expected), Undefined, "an mbarrier for {count} arrivals");
        Ok(Self {
            expected,
            arrivals_due: expected,
            bytes_due: 0,
            phases_done: 0,
            entry,
            gathered: Clock::default(),
            released: Clock::default(),
        })
    }

    /// Expects `bytes` more (or counts them as landed, if negative), then makes `arrivals`.
    pub fn update(&mut self, bytes: i64, arrivals: u32) -> Result<()> {
        self.bytes_due += bytes;
        self.arrivals_due -= i64::from(arrivals);
        ensure!(self.bytes_due.abs() <= MAX_COUNT, Undefined, "an mbarrier's byte count is {}", self.bytes_due);
        ensure!(self.arrivals_due >= 0, Undefined, "more arrivals than the {} of an mbarrier's phase", self.expected);
        if self.arrivals_due == 0 && self.bytes_due == 0 {
            self.phases_done += 1;
            self.arrivals_due = self.expected;
            self.gathered.cluster.raise(self.entry, self.phases_done);
            self.released.clone_from(&self.gathered);
        }
        Ok(())
    }

    pub fn phase(&self) -> u32 {
        self.phases_done
    }

    pub fn is_between_phases(&self) -> bool {
        self.arrivals_due == self.expected && self.bytes_due == 0
    }

    /// The copies that land in the current phase.
    pub fn copies(&self) -> Actor {
        Actor::asynchronous(self.entry, self.phases_done + 1)
    }

    /// Whether the phase of this parity is over; if so, `clock` learns what that phase gathered.
    pub fn try_wait(&self, parity: u32, clock: &mut Clock) -> bool {
        let over = self.phases_done % 2 != parity % 2;
        if over && clock.cluster.get(self.entry) < self.phases_done {
            clock.join(&self.released);
        }
        over
    }
}

impl std::fmt::Display for MBarrier {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { phases_done, arrivals_due, expected, bytes_due, .. } = self;
        write!(f, "phase {phases_done} lacks {arrivals_due} of {expected} arrivals and {bytes_due} bytes")
    }
}
