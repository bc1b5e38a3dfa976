//! How threads wait in a loop, and when their waiting is a deadlock.
//!
//! A wait for an mbarrier blocks. So does a poll: a read of a global word that would give what it gave the last time.
//! Either may be meant to fail and let its thread do something else, so both time out when nothing else can advance.

use std::collections::HashMap;

/// How often waits for mbarriers may time out with no barrier changing.
const MAX_TIMEOUTS: u32 = 16;
/// How often polls may time out with none seeing news and no warp exiting. It is large because a loop that does work
/// may also read an unchanging word each time round.
const MAX_FRUITLESS_POLLS: u32 = 2048;

/// The time-outs of a grid.
#[derive(Default)]
pub(crate) struct Patience {
    /// Set for one round when nothing can advance: waits then fail instead of blocking.
    pub is_timing_out: bool,
    /// Whether a poll has blocked in this round.
    pub has_blocked_poll: bool,
    timeouts: u32,
    fruitless_polls: u32,
}

impl Patience {
    pub fn end_round(&mut self, advanced: bool) {
        self.is_timing_out = !advanced;
        if !advanced && self.has_blocked_poll {
            self.fruitless_polls += 1;
        } else if !advanced {
            self.timeouts += 1;
        }
        self.has_blocked_poll = false;
    }

    pub fn note_barrier_change(&mut self) {
        self.timeouts = 0;
    }

    /// A poll has seen a new value, or a warp has exited.
    pub fn note_news(&mut self) {
        self.timeouts = 0;
        self.fruitless_polls = 0;
    }

    pub fn is_exhausted(&self) -> bool {
        self.timeouts > MAX_TIMEOUTS || self.fruitless_polls > MAX_FRUITLESS_POLLS
    }

    /// The only time here is that which passes, a second a round, while no thread can go on.
    pub fn nanoseconds(&self) -> u64 {
        u64::from(self.timeouts) * 1_000_000_000
    }
}

/// What a warp's polls last saw.
#[derive(Default)]
pub(crate) struct Polls {
    /// By the instruction and the address.
    seen: HashMap<(usize, u64), u128>,
    /// The instruction, address and value of the latest.
    latest: Option<(usize, u64, u128)>,
}

impl Polls {
    /// Returns whether the value is new to this instruction.
    pub fn see(&mut self, site: usize, address: u64, value: u128) -> bool {
        self.latest = Some((site, address, value));
        self.seen.insert((site, address), value) != Some(value)
    }

    /// What the instruction at `site` waits on, if it is a poll.
    pub fn describe(&self, site: usize) -> Option<String> {
        let (_, address, value) = self.latest.filter(|latest| latest.0 == site)?;
        Some(format!("global address {address:#x} stays {value}"))
    }
}
