//! What an instruction sees as it runs: its lanes, their registers, and memory.

use super::block::Block;
use super::cluster::Cluster;
use super::grid::Grid;
use super::mbarrier::MBarrier;
use super::shared::{RANK_SHIFT, Visit};
use super::warp::Warp;
use super::{Access, Actor, Queue, Slot, Value, lanes_of};
use crate::fault::{Result, ensure, fault};
use crate::isa::Instruction;
use crate::profile::Probe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    /// Where the space lies among generic addresses. Each window is 4 GiB.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared => 0x6000 << 32,
            Self::Local => 0x6001 << 32,
            Self::Param => 0x6002 << 32,
        }
    }

    pub(super) fn resolve(self, address: u64) -> (Self, u64) {
        let holds = |space: &Self| space.window() >> 32 == address >> 32;
        let space = match self {
            Self::Generic => [Self::Shared, Self::Local, Self::Param].into_iter().find(holds).unwrap_or(Self::Global),
            _ => self,
        };
        (space, if space == Self::Global { address } else { address & u64::from(u32::MAX) })
    }
}

pub(crate) struct Step<'a, 'launch> {
    pub warp: &'a mut Warp,
    pub cluster: &'a mut Cluster,
    pub grid: &'a mut Grid<'launch>,
    /// The lanes that run the instruction.
    pub lanes: u32,
    pub site: usize,
}

impl<'launch> Step<'_, 'launch> {
    #[inline]
    pub(super) fn instruction(&self) -> &'launch Instruction {
        &self.grid.launch.kernel.instructions[self.site]
    }

    #[inline(always)]
    pub fn read<T: Value>(&self, slot: Slot) -> [T; 32] {
        self.warp.registers.read(slot)
    }

    #[inline(always)]
    pub fn write<T: Value>(&mut self, slot: Slot, values: [T; 32]) {
        self.warp.registers.write(slot, self.lanes, values);
    }

    /// An operand that must be the same in every lane.
    pub fn uniform<T: Value + PartialEq>(&self, slot: Slot) -> Result<T> {
        let values = self.read::<T>(slot);
        let first = values[self.lanes.trailing_zeros() as usize];
        let same = lanes_of(self.lanes).all(|lane| values[lane] == first);
        ensure!(same, Undefined, "an operand that must be uniform differs between lanes");
        Ok(first)
    }

    /// Whether the running lanes are those whose work is in `queue`.
    pub fn owns(&self, queue: Queue) -> bool {
        !matches!(queue, Queue::BulkStore) || self.warp.timeline.storing_lanes & !self.lanes == 0
    }

    pub fn block(&mut self) -> &mut Block {
        &mut self.cluster.blocks[self.warp.rank]
    }

    pub fn load(&mut self, space: Space, address: u64, lane: usize, into: &mut [u8]) -> Result<()> {
        let bytes = match space.resolve(address) {
            (Space::Param, offset) => {
                (self.grid.launch.arguments.get(offset as usize..offset as usize + into.len()))
                    .ok_or_else(|| fault!(OutOfBounds, "offset {offset} is past the kernel's parameters"))?
            }
            _ => self.bytes(space, address, into.len(), lane, Access::Read)?,
        };
        into.copy_from_slice(bytes);
        Ok(())
    }

    pub fn store(&mut self, space: Space, address: u64, lane: usize, from: &[u8]) -> Result<()> {
        if space.resolve(address).0 == Space::Global {
            expect_aligned(address, from.len(), lane)?;
            return self.store_global(address, from, self.warp.timeline.threads(1 << lane), lane);
        }
        self.bytes(space, address, from.len(), lane, Access::Write)?.copy_from_slice(from);
        Ok(())
    }

    /// The memory that one lane accesses.
    pub fn bytes(
        &mut self,
        space: Space,
        address: u64,
        length: usize,
        lane: usize,
        access: Access,
    ) -> Result<&mut [u8]> {
        expect_aligned(address, length, lane)?;
        let thread = self.warp.timeline.threads(1 << lane);
        match space.resolve(address) {
            (Space::Shared, address) => self.shared(address as u32, length, self.judged(access), thread, 1 << lane),
            (Space::Local, offset) => {
                self.observe(|probe| probe.address(offset));
                let offset = offset as usize;
                let size = self.grid.launch.kernel.local_bytes;
                ensure!(offset + length <= size, OutOfBounds, "offset {offset} of {size} bytes of local memory");
                Ok(&mut self.warp.local[lane * size + offset..][..length])
            }
            (Space::Param, _) => Err(fault!(Undefined, "a write to a kernel parameter")),
            (_, address) => self.global(address, length, access, thread, lane),
        }
    }

    /// Other people's kernels may add floating-point numbers in any order.
    pub(super) fn judged(&self, access: Access) -> Access {
        if access == Access::Sum && !self.grid.launch.strict { Access::Atomic } else { access }
    }

    #[inline]
    pub fn observe(&mut self, note: impl FnOnce(&mut Probe)) {
        if let Some(probe) = &mut self.grid.probe {
            note(probe);
        }
    }

    /// Shared memory, accessed by `actor` after all that the `issuing` lanes have done.
    pub fn shared(
        &mut self,
        address: u32,
        length: usize,
        access: Access,
        actor: Actor,
        issuing: u32,
    ) -> Result<&mut [u8]> {
        let (rank, offset) = self.locate(address)?;
        self.observe(|probe| {
            probe.address(address.into());
            if matches!(access, Access::Read | Access::Write | Access::CopyWrite | Access::Atomic | Access::Sum) {
                probe.shared(issuing.trailing_zeros() as usize, offset, length);
            }
        });
        if self.lanes & !self.warp.timeline.storing_lanes == 0 {
            self.warp.timeline.learn_of_stores(self.lanes);
        }
        let kernel = self.grid.launch.kernel;
        let issuer = self.warp.timeline.threads(issuing);
        let visit = Visit { kernel, site: self.site, access, actor, issuer, known: &self.warp.timeline.clock.cluster };
        let block = &mut self.cluster.blocks[rank];
        if rank != self.warp.rank {
            block.visitors.include(actor);
        }
        block.shared.visit(offset, length, &visit)
    }

    /// The block that a shared address belongs to, and the offset in it.
    pub fn locate(&self, address: u32) -> Result<(usize, u32)> {
        let rank = (address >> RANK_SHIFT) as usize;
        let block = self.cluster.blocks.get(rank);
        let block = block.ok_or_else(|| fault!(OutOfBounds, "shared address {address:#x} is outside the cluster"))?;
        ensure!(block.running_warps > 0, Race, "block {:?} has exited while a cluster peer addresses it", block.id);
        Ok((rank, address % (1 << RANK_SHIFT)))
    }

    /// The mbarrier at a shared address, with the warp that uses it.
    pub fn mbarrier(&mut self, address: u64, lane: usize) -> Result<(&mut MBarrier, &mut Warp)> {
        self.bytes(Space::Shared, address, 8, lane, Access::BarrierUse)?;
        let (rank, offset) = self.locate(address as u32)?;
        Ok((self.cluster.blocks[rank].mbarrier(offset)?, self.warp))
    }

    /// Checks that a copy may signal the mbarrier at `address`, and returns the copy as an actor. The copy, not its
    /// issuer, is that block's visitor.
    pub fn signal_mbarrier(&mut self, address: u32, lane: usize) -> Result<Actor> {
        let access = if self.grid.launch.strict { Access::BarrierSignal } else { Access::BarrierUse };
        self.shared(address, 8, access, self.warp.timeline.threads(0), 1 << lane)?;
        let (rank, offset) = self.locate(address)?;
        Ok(self.cluster.blocks[rank].mbarrier(offset)?.copies())
    }

    pub fn init_mbarrier(&mut self, address: u64, lane: usize, count: u32) -> Result<()> {
        self.bytes(Space::Shared, address, 8, lane, Access::BarrierInit)?;
        let (rank, offset) = self.locate(address as u32)?;
        let barrier = MBarrier::new(count, self.cluster.new_clock_entry())?;
        self.cluster.blocks[rank].mbarriers.insert(offset, barrier);
        Ok(())
    }
}

#[inline]
fn expect_aligned(address: u64, length: usize, lane: usize) -> Result<()> {
    ensure!(address.is_multiple_of(length as u64), Misaligned, "{length} bytes at {address:#x} in lane {lane}");
    Ok(())
}
