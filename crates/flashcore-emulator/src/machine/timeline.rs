//! A warp's place in the order of events.
//!
//! The lanes of a warp share one clock. Their own accesses, and what one of them acquires from other clusters, enter it
//! only when the warp synchronises.

use super::clock::{Actor, Clock, Epochs, GridEpochs, Knowledge};
use super::lanes_of;

/// A kind of asynchronous work that a warp commits in groups and waits for.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Wgmma,
    Copy,
    /// Bulk stores, as readers of shared memory. [`Timeline::bulk_writes`] is their other side.
    BulkStore,
}

const QUEUE_COUNT: usize = 3;

// A warp's clock entries start with those of its 32 lanes. These are the offsets of the rest.
/// Each lane's accesses that a proxy fence for shared memory has covered.
const FENCED: usize = 32;
const QUEUES: usize = 64;
const COPIES: usize = QUEUES + Queue::Copy as usize;
const BULK_WRITES: usize = QUEUES + QUEUE_COUNT;
/// The groups of `cp.async` that a proxy fence for shared memory has covered.
const FENCED_COPIES: usize = BULK_WRITES + 1;
pub(super) const ENTRIES_PER_WARP: usize = FENCED_COPIES + 1;

/// Whether a proxy fence for shared memory has covered an access by threads or by their `cp.async`.
pub(super) fn is_fenced(epochs: &Epochs, actor: Actor) -> bool {
    let distance = if actor.lanes == 0 { FENCED_COPIES - COPIES } else { FENCED };
    epochs.has_seen(Actor { entry: actor.entry + distance as u16, ..actor })
}

/// The groups of bulk stores that have reached each stage. At first only the lanes that issued them know.
#[derive(Default)]
struct BulkStores {
    read: u32,
    written: u32,
    /// Written, and fit to be passed on to other threads.
    published: u32,
}

/// One lane's dealings with other clusters.
#[derive(Default)]
struct Lane {
    acquired: Knowledge,
    /// What its relaxed reads have found released. Its next fence acquires that.
    observed: Knowledge,
    /// What its last fence released. Its relaxed writes pass that on.
    released: Knowledge,
}

pub(crate) struct Timeline {
    pub clock: Clock,
    /// The index of its cluster.
    cluster: u32,
    first_entry: usize,
    epoch: u32,
    committed: [u32; QUEUE_COUNT],
    /// The group of the latest operation in each queue.
    latest: [u32; QUEUE_COUNT],
    stores: BulkStores,
    /// The lanes that issue bulk stores together; only their commits and waits apply to them.
    pub storing_lanes: u32,
    /// The lanes that have issued a `cp.async`. Each waits only for its own.
    pub copying_lanes: u32,
    /// The groups of copies that they had waited for when they last met. One lane can vouch for no more.
    common_copies: u32,
    lanes: Box<[Lane; 32]>,
    /// The lanes that have acquired something since the warp last synchronised.
    acquiring_lanes: u32,
}

impl Timeline {
    pub fn new(cluster: u32, warp_in_cluster: usize) -> Self {
        Self {
            clock: Clock::default(),
            cluster,
            first_entry: warp_in_cluster * ENTRIES_PER_WARP,
            epoch: 1,
            committed: [0; QUEUE_COUNT],
            latest: [0; QUEUE_COUNT],
            stores: BulkStores::default(),
            storing_lanes: 0,
            copying_lanes: 0,
            common_copies: 0,
            lanes: Box::default(),
            acquiring_lanes: 0,
        }
    }

    pub fn threads(&self, lanes: u32) -> Actor {
        Actor { entry: self.first_entry as u16, lanes, epoch: self.epoch }
    }

    /// Passes on what `lanes` know and have done.
    pub fn release(&mut self, lanes: u32, into: &mut Clock) {
        self.learn_of_stores(lanes);
        self.learn_of_copies(lanes);
        let copies = self.entry(Queue::Copy);
        let passed_on = self.common_copies.max(into.cluster.get(copies));
        into.join(&self.clock);
        into.cluster.lower(copies, passed_on);
        into.cluster.include(self.threads(lanes));
        for lane in lanes_of(lanes & self.acquiring_lanes) {
            into.grid.join(&self.lanes[lane].acquired);
        }
        self.epoch += 1;
    }

    pub fn synchronise(&mut self, lanes: u32) {
        self.learn_of_stores(lanes);
        self.learn_of_copies(lanes);
        self.clock.cluster.include(self.threads(lanes));
        for lane in lanes_of(lanes & self.acquiring_lanes) {
            self.clock.grid.join(&std::mem::take(&mut self.lanes[lane].acquired));
        }
        self.acquiring_lanes &= !lanes;
        self.epoch += 1;
    }

    /// Makes the ordinary writes to shared memory that `lanes` have made or seen visible to asynchronous work.
    pub fn fence_shared_proxy(&mut self, lanes: u32, warps_in_cluster: usize) {
        let has_all_copiers = self.copying_lanes & !lanes == 0;
        let own_copies = if has_all_copiers { self.finished(Queue::Copy) } else { self.common_copies };
        let epochs = &mut self.clock.cluster;
        for first in (0..warps_in_cluster).map(|warp| warp * ENTRIES_PER_WARP) {
            for thread in (first..).take(32) {
                epochs.raise(thread + FENCED, epochs.get(thread));
            }
            let copies = if first == self.first_entry { own_copies } else { epochs.get(first + COPIES) };
            epochs.raise(first + FENCED_COPIES, copies);
        }
        epochs.include(Actor { entry: (self.first_entry + FENCED) as u16, lanes, epoch: self.epoch });
        self.epoch += 1;
    }
}

/// The queues of asynchronous work.
impl Timeline {
    /// Adds an operation to the open group of a queue.
    pub fn enqueue(&mut self, queue: Queue) -> Actor {
        self.latest[queue as usize] = self.committed[queue as usize] + 1;
        Actor::asynchronous(self.entry(queue), self.latest[queue as usize])
    }

    /// A group of bulk stores, as writers of global memory.
    pub fn bulk_writes(&self, group: Actor) -> Actor {
        Actor::asynchronous(self.first_entry + BULK_WRITES, group.epoch)
    }

    pub fn commit(&mut self, queue: Queue) {
        self.committed[queue as usize] += 1;
    }

    /// Finishes all but the newest `pending` groups. Of bulk stores it finishes only the reads.
    pub fn wait(&mut self, queue: Queue, pending: u32) {
        let finished = self.committed[queue as usize].saturating_sub(pending);
        match queue {
            Queue::BulkStore => self.stores.read = self.stores.read.max(finished),
            _ => self.clock.cluster.raise(self.entry(queue), finished),
        }
    }

    pub fn wait_for_bulk_writes(&mut self, pending: u32) {
        self.wait(Queue::BulkStore, pending);
        let finished = self.committed[Queue::BulkStore as usize].saturating_sub(pending);
        self.stores.written = self.stores.written.max(finished);
    }

    /// Lets later releases pass on the bulk writes that have been waited for.
    pub fn publish_bulk_writes(&mut self) {
        self.stores.published = self.stores.written;
    }

    /// Makes finished bulk stores common knowledge, if a lane that waited for them is among `lanes`.
    pub fn learn_of_stores(&mut self, lanes: u32) {
        if lanes & self.storing_lanes != 0 {
            self.clock.cluster.raise(self.entry(Queue::BulkStore), self.stores.read);
            self.clock.cluster.raise(self.first_entry + BULK_WRITES, self.stores.published);
        }
    }

    /// Makes finished copies common knowledge, if all lanes that issued them are among `lanes`.
    pub fn learn_of_copies(&mut self, lanes: u32) {
        if self.copying_lanes & !lanes == 0 {
            self.common_copies = self.finished(Queue::Copy);
        }
    }

    /// Finishes the first `groups` groups of `wgmma` of the warp that is `distance` warps on from this one.
    pub fn finish_wgmma_of(&mut self, distance: isize, groups: u32) {
        let entry = self.entry(Queue::Wgmma).wrapping_add_signed(distance * ENTRIES_PER_WARP as isize);
        self.clock.cluster.raise(entry, groups);
    }

    pub fn finished(&self, queue: Queue) -> u32 {
        match queue {
            Queue::BulkStore => self.stores.read,
            _ => self.clock.cluster.get(self.entry(queue)),
        }
    }

    pub fn is_idle(&self, queue: Queue) -> bool {
        self.finished(queue) >= self.latest[queue as usize]
    }

    fn entry(&self, queue: Queue) -> usize {
        self.first_entry + QUEUES + queue as usize
    }
}

/// Order through global memory.
impl Timeline {
    /// What a release by `lane` passes on.
    pub fn release_to_grid(&mut self, lane: usize) -> Knowledge {
        let mut clock = Clock::default();
        self.release(1 << lane, &mut clock);
        clock.grid.seen.join(&GridEpochs::of_cluster(self.cluster, clock.cluster));
        clock.grid
    }

    /// What a relaxed write by `lane` passes on.
    pub fn released_by_fence(&self, lane: usize) -> Knowledge {
        self.lanes[lane].released.clone()
    }

    pub fn acquire(&mut self, lane: usize, released: &Knowledge) {
        if let Some(own) = released.seen.cluster(self.cluster) {
            self.clock.cluster.join(own);
        }
        self.lanes[lane].acquired.join(released);
        self.acquiring_lanes |= 1 << lane;
    }

    /// A relaxed read by `lane` has found this.
    pub fn observe(&mut self, lane: usize, released: &Knowledge) {
        self.lanes[lane].observed.join(released);
    }

    pub fn acquire_by_fence(&mut self, lane: usize) {
        let observed = std::mem::take(&mut self.lanes[lane].observed);
        self.acquire(lane, &observed);
    }

    pub fn release_by_fence(&mut self, lane: usize) {
        self.lanes[lane].released = self.release_to_grid(lane);
    }

    /// Makes the writes to global memory that `lane` has made or seen visible to bulk copies.
    pub fn fence_global_proxy(&mut self, lane: usize) {
        let known = self.release_to_grid(lane);
        self.lanes[lane].acquired.fenced.join(&known.seen);
        self.acquiring_lanes |= 1 << lane;
    }

    /// Whether `lane` knows that an access by `actor` of `cluster` is over.
    pub fn has_seen(&self, lane: usize, cluster: u32, actor: Actor) -> bool {
        if cluster != self.cluster {
            return self.knows(lane, cluster, actor, |knowledge| &knowledge.seen);
        }
        let is_known = |entry| entry == self.first_entry + lane || self.clock.cluster.get(entry) >= actor.epoch;
        actor.entries().all(is_known) || self.has_waited_for(lane, cluster, actor)
    }

    /// Whether a bulk copy that `lane` issues sees a write by `actor` of `cluster`, which `lane` has seen.
    pub fn has_fenced(&self, lane: usize, cluster: u32, actor: Actor) -> bool {
        self.has_waited_for(lane, cluster, actor) || self.knows(lane, cluster, actor, |knowledge| &knowledge.fenced)
    }

    /// Whether `actor` is one of `lane`'s own bulk writes, and finished.
    fn has_waited_for(&self, lane: usize, cluster: u32, actor: Actor) -> bool {
        let is_own = cluster == self.cluster && usize::from(actor.entry) == self.first_entry + BULK_WRITES;
        is_own && self.storing_lanes >> lane & 1 == 1 && actor.epoch <= self.stores.written
    }

    fn knows(&self, lane: usize, cluster: u32, actor: Actor, part: fn(&Knowledge) -> &GridEpochs) -> bool {
        let sources = [part(&self.clock.grid), part(&self.lanes[lane].acquired)];
        actor.entries().all(|entry| sources.iter().any(|epochs| epochs.get(cluster, entry) >= actor.epoch))
    }
}
