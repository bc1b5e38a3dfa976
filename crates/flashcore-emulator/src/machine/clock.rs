//! Vector clocks: what is known to have happened.
//!
//! Within a cluster there is an entry for each thread, for each queue of asynchronous work, and for each mbarrier (the
//! copies of its finished phases). Of another cluster, a clock holds the entries that were released through global
//! memory. Those are shared and copied on write, so a kernel that releases nothing pays nothing for them.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::lanes_of;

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

    /// The entry of each of its threads, or the one of its asynchronous work.
    #[inline]
    pub fn entries(self) -> impl Iterator<Item = usize> {
        lanes_of(self.lanes.max(1)).map(move |lane| usize::from(self.entry) + lane)
    }
}

/// For each entry of one cluster, the latest epoch that is known to be over.
#[derive(Clone, Default)]
pub(crate) struct Epochs(Vec<u32>);

impl Epochs {
    pub fn get(&self, entry: usize) -> u32 {
        self.0.get(entry).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, entry: usize, epoch: u32) {
        self.0.resize(self.0.len().max(entry + 1), 0);
        self.0[entry] = self.0[entry].max(epoch);
    }

    pub fn lower(&mut self, entry: usize, epoch: u32) {
        if let Some(known) = self.0.get_mut(entry) {
            *known = epoch.min(*known);
        }
    }

    pub fn include(&mut self, threads: Actor) {
        for lane in lanes_of(threads.lanes) {
            self.raise(usize::from(threads.entry) + lane, threads.epoch);
        }
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (mine, &theirs) in self.0.iter_mut().zip(&other.0) {
            *mine = theirs.max(*mine);
        }
    }

    pub fn dominates(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(entry, &epoch)| self.get(entry) >= epoch)
    }

    pub fn has_seen(&self, actor: Actor) -> bool {
        actor.entries().all(|entry| self.get(entry) >= actor.epoch)
    }
}

/// The epochs of any clusters, by their indices.
#[derive(Clone, Default)]
pub(crate) struct GridEpochs(Option<Rc<BTreeMap<u32, Rc<Epochs>>>>);

impl GridEpochs {
    pub fn of_cluster(cluster: u32, epochs: Epochs) -> Self {
        Self(Some(Rc::new(BTreeMap::from([(cluster, Rc::new(epochs))]))))
    }

    pub fn cluster(&self, cluster: u32) -> Option<&Epochs> {
        self.0.as_ref()?.get(&cluster).map(Rc::as_ref)
    }

    pub fn get(&self, cluster: u32, entry: usize) -> u32 {
        self.cluster(cluster).map_or(0, |epochs| epochs.get(entry))
    }

    pub fn join(&mut self, other: &Self) {
        let Some(theirs) = &other.0 else { return };
        let mine = self.0.get_or_insert_with(|| theirs.clone());
        // Taking over the other's copy lets the next join of these two stop at the first test.
        if Rc::ptr_eq(mine, theirs) || covers(theirs, mine) {
            *mine = theirs.clone();
        } else if !covers(mine, theirs) {
            merge(Rc::make_mut(mine), theirs);
        }
    }
}

fn is_later(later: &Rc<Epochs>, earlier: &Rc<Epochs>) -> bool {
    Rc::ptr_eq(later, earlier) || later.dominates(earlier)
}

fn covers(larger: &BTreeMap<u32, Rc<Epochs>>, smaller: &BTreeMap<u32, Rc<Epochs>>) -> bool {
    smaller.iter().all(|(cluster, earlier)| larger.get(cluster).is_some_and(|later| is_later(later, earlier)))
}

fn merge(into: &mut BTreeMap<u32, Rc<Epochs>>, from: &BTreeMap<u32, Rc<Epochs>>) {
    for (&cluster, theirs) in from {
        let mine = into.entry(cluster).or_insert_with(|| theirs.clone());
        if is_later(theirs, mine) {
            *mine = theirs.clone();
        } else if !mine.dominates(theirs) {
            Rc::make_mut(mine).join(theirs);
        }
    }
}

/// What a release passes on through global memory.
#[derive(Clone, Default)]
pub(crate) struct Knowledge {
    pub seen: GridEpochs,
    /// The part that a proxy fence for global memory has covered, and that bulk copies may therefore count on.
    pub fenced: GridEpochs,
}

impl Knowledge {
    pub fn join(&mut self, other: &Self) {
        self.seen.join(&other.seen);
        self.fenced.join(&other.fenced);
    }
}

/// All that a warp knows, or that a barrier has gathered.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    pub cluster: Epochs,
    pub grid: Knowledge,
}

impl Clock {
    pub fn join(&mut self, other: &Self) {
        self.cluster.join(&other.cluster);
        self.grid.join(&other.grid);
    }
}
