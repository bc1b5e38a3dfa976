//! Vector clocks: what each warp knows to have happened before it.
//!
//! A clock has two entries for each thread of the cluster (its accesses, and those of them that a proxy fence has
//! covered), one for each queue of asynchronous work, and one for each mbarrier (the copies of its finished phases).
//! The lanes of a warp share one clock, but their own accesses enter it only when the warp synchronises.

use super::lanes_of;

/// A kind of asynchronous work that a warp commits in groups and waits for.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Wgmma,
    Copy,
    BulkStore,
}

const FENCED: usize = 32;
const QUEUES: usize = 64;
pub(super) const ENTRIES_PER_WARP: usize = QUEUES + 3;

/// Who makes an access, and when by their own count.
#[derive(Clone, Copy)]
pub(crate) struct Actor {
    /// The clock entry of the warp's lane 0, or of the queue or mbarrier.
    pub entry: u16,
    /// The threads, or 0 for asynchronous work.
    pub lanes: u32,
    pub epoch: u32,
}

impl Actor {
    pub fn asynchronous(entry: usize, epoch: u32) -> Self {
        Self { entry: entry as u16, lanes: 0, epoch }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Clock(Vec<u32>);

impl Clock {
    pub fn get(&self, entry: usize) -> u32 {
        self.0.get(entry).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, entry: usize, epoch: u32) {
        self.0.resize(self.0.len().max(entry + 1), 0);
        self.0[entry] = self.0[entry].max(epoch);
    }

    pub fn include(&mut self, threads: Actor) {
        lanes_of(threads.lanes).for_each(|lane| self.raise(usize::from(threads.entry) + lane, threads.epoch));
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
    }

    pub fn dominates(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(entry, &epoch)| self.get(entry) >= epoch)
    }

    pub fn has_seen(&self, actor: Actor) -> bool {
        match actor.lanes {
            0 => self.get(actor.entry.into()) >= actor.epoch,
            lanes => lanes_of(lanes).all(|lane| self.get(usize::from(actor.entry) + lane) >= actor.epoch),
        }
    }

    pub fn has_fenced(&self, threads: Actor) -> bool {
        self.has_seen(Actor { entry: threads.entry + FENCED as u16, ..threads })
    }
}

/// A warp's place in the order of its cluster's events.
pub(crate) struct Timeline {
    pub clock: Clock,
    first_entry: usize,
    epoch: u32,
    committed: [u32; 3],
    /// The group of the latest operation in each queue.
    latest: [u32; 3],
    /// The bulk stores that are known to be over. At first only the lanes that waited for them know.
    stores_finished: u32,
    /// The lanes that issue bulk stores together; only their commits and waits apply to them.
    pub storing_lanes: u32,
}

impl Timeline {
    pub fn new(warp_in_cluster: usize) -> Self {
        let first_entry = warp_in_cluster * ENTRIES_PER_WARP;
        Self {
            clock: Clock::default(),
            first_entry,
            epoch: 1,
            committed: [0; 3],
            latest: [0; 3],
            stores_finished: 0,
            storing_lanes: 0,
        }
    }

    pub fn threads(&self, lanes: u32) -> Actor {
        Actor { entry: self.first_entry as u16, lanes, epoch: self.epoch }
    }

    /// Passes on what `lanes` know and have done.
    pub fn release(&mut self, lanes: u32, into: &mut Clock) {
        self.learn_of_stores(lanes);
        into.join(&self.clock);
        into.include(self.threads(lanes));
        self.epoch += 1;
    }

    /// Makes finished bulk stores common knowledge, if a lane that waited for them is among `lanes`.
    pub fn learn_of_stores(&mut self, lanes: u32) {
        if lanes & self.storing_lanes != 0 {
            self.clock.raise(self.entry(Queue::BulkStore), self.stores_finished);
        }
    }

    pub fn synchronise(&mut self, lanes: u32) {
        self.learn_of_stores(lanes);
        self.clock.include(self.threads(lanes));
        self.epoch += 1;
    }

    /// Makes the ordinary writes that `lanes` have made or seen visible to asynchronous work.
    pub fn fence_proxy(&mut self, lanes: u32, warps_in_cluster: usize) {
        for thread in (0..warps_in_cluster).flat_map(|warp| (warp * ENTRIES_PER_WARP..).take(32)) {
            self.clock.raise(thread + FENCED, self.clock.get(thread));
        }
        self.clock.include(Actor { entry: (self.first_entry + FENCED) as u16, lanes, epoch: self.epoch });
        self.epoch += 1;
    }

    /// Adds an operation to the open group of a queue.
    pub fn enqueue(&mut self, queue: Queue) -> Actor {
        self.latest[queue as usize] = self.committed[queue as usize] + 1;
        Actor::asynchronous(self.entry(queue), self.latest[queue as usize])
    }

    pub fn commit(&mut self, queue: Queue) {
        self.committed[queue as usize] += 1;
    }

    /// Finishes all but the newest `pending` groups.
    pub fn wait(&mut self, queue: Queue, pending: u32) {
        let finished = self.committed[queue as usize].saturating_sub(pending);
        match queue {
            Queue::BulkStore => self.stores_finished = self.stores_finished.max(finished),
            _ => self.clock.raise(self.entry(queue), finished),
        }
    }

    /// Finishes the first `groups` groups of `wgmma` of the warp that is `distance` warps on from this one.
    pub fn finish_wgmma_of(&mut self, distance: isize, groups: u32) {
        self.clock.raise(self.entry(Queue::Wgmma).wrapping_add_signed(distance * ENTRIES_PER_WARP as isize), groups);
    }

    pub fn finished(&self, queue: Queue) -> u32 {
        if matches!(queue, Queue::BulkStore) { self.stores_finished } else { self.clock.get(self.entry(queue)) }
    }

    pub fn is_idle(&self, queue: Queue) -> bool {
        self.finished(queue) >= self.latest[queue as usize]
    }

    fn entry(&self, queue: Queue) -> usize {
        self.first_entry + QUEUES + queue as usize
    }
}
