//! What a launch did, counted: bank conflicts, global sectors, tensor-core work, and a hash of its trace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::GlobalMemory;
use crate::isa::Kernel;
use crate::mutation::{Change, Mutation};

const SECTOR_BYTES: u64 = 32;
const BANKS: u64 = 32;

/// The sectors of one allocation that were asked for, once for each instruction of a warp or each bulk copy.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sectors {
    /// By loads.
    pub read: u64,
    /// By stores.
    pub written: u64,
    /// By loads, but once for each cluster: what L2 sends to loads that stay in L1.
    pub read_by_clusters: u64,
    /// By loads and by stores, but each once for the launch: the least that device memory moves if L2 starts empty.
    pub distinct: u64,
}

/// The counters of one launch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    /// The kernel's name.
    pub kernel: String,
    /// The extra passes that bank conflicts cost, by the place of the instruction.
    pub bank_conflicts: BTreeMap<String, u64>,
    /// By the address of the allocation.
    pub sectors: BTreeMap<u64, Sectors>,
    /// The tensor-core FLOPs of each cluster, in the order of their indices.
    pub flops: Vec<u64>,
    /// The threads in a block.
    pub threads: u32,
    /// The dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// The blocks in the grid.
    pub blocks: u64,
    /// Whether it had the attribute of a programmatic dependent launch.
    pub starts_early: bool,
    /// A hash of each instruction that ran, its lanes after its guard, and each address that it touched.
    pub trace: u64,
    /// Every way to spoil a wait, fence or barrier that ran.
    pub mutations: Vec<Mutation>,
}

/// Gathers a [`Profile`] while a kernel runs.
#[derive(Default)]
pub(crate) struct Probe {
    profile: Profile,
    /// The index of the running cluster.
    cluster: usize,
    trace: DefaultHasher,
    sites: BTreeSet<usize>,
    /// Of the running instruction: each shared word with its pass, and each global sector with whether it is written.
    words: Vec<(usize, u64)>,
    sectors: Vec<(u64, bool)>,
    /// Of the launch so far: each sector that was read with its reader's cluster, and each with whether it was written.
    read_by_clusters: HashSet<(u64, usize)>,
    touched: HashSet<(u64, bool)>,
}

impl Probe {
    pub fn new(clusters: usize) -> Self {
        Self { profile: Profile { flops: vec![0; clusters], ..Profile::default() }, ..Self::default() }
    }

    pub fn enter_cluster(&mut self, index: usize) {
        self.cluster = index;
    }

    pub fn address(&mut self, address: u64) {
        address.hash(&mut self.trace);
    }

    /// One pass serves as many lanes as ask for 128 bytes together.
    pub fn shared(&mut self, lane: usize, address: u32, length: usize) {
        let words = u64::from(address) / 4..(u64::from(address) + length as u64).div_ceil(4);
        self.words.extend(words.map(|word| (lane * length.max(4) / 128, word)));
    }

    pub fn global(&mut self, address: u64, length: usize, written: bool) {
        self.address(address);
        self.sectors.extend(
            (address / SECTOR_BYTES..(address + length as u64).div_ceil(SECTOR_BYTES)).map(|sector| (sector, written)),
        );
    }

    pub fn flops(&mut self, count: usize) {
        self.profile.flops[self.cluster] += count as u64;
    }

    pub fn finish_instruction(&mut self, kernel: &Kernel, memory: &GlobalMemory, site: usize, lanes: u32) {
        (site, lanes).hash(&mut self.trace);
        if lanes != 0 && kernel.is_synchronising(site) {
            self.sites.insert(site);
        }
        self.words.sort_unstable();
        self.words.dedup();
        for pass in self.words.chunk_by(|a, b| a.0 == b.0) {
            let mut depths = [0_u64; BANKS as usize];
            pass.iter().for_each(|(_, word)| depths[(word % BANKS) as usize] += 1);
            if let Some(depth @ 2..) = depths.into_iter().max() {
                *self.profile.bank_conflicts.entry(kernel.origin(site).into()).or_default() += depth - 1;
            }
        }
        self.words.clear();
        self.sectors.sort_unstable();
        self.sectors.dedup();
        for (sector, written) in self.sectors.drain(..) {
            let counts = self.profile.sectors.entry(memory.allocation_of(sector * SECTOR_BYTES).start).or_default();
            *(if written { &mut counts.written } else { &mut counts.read }) += 1;
            counts.read_by_clusters += u64::from(!written && self.read_by_clusters.insert((sector, self.cluster)));
            counts.distinct += u64::from(self.touched.insert((sector, written)));
        }
    }

    pub fn into_profile(self, kernel: &Kernel) -> Profile {
        let origins: BTreeSet<&str> = self.sites.iter().map(|&site| kernel.origin(site)).collect();
        let mut mutations = Vec::new();
        for origin in origins {
            for change in Change::all_for(origin) {
                mutations.push(Mutation { kernel: kernel.name.clone(), origin: origin.into(), change });
            }
        }
        Profile { kernel: kernel.name.clone(), trace: self.trace.finish(), mutations, ..self.profile }
    }
}
