//! Work waits in its stream until the host, or another stream's wait for an event, needs it done.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use super::{Gpu, Handle, Status};
use crate::Fault;

pub(super) const DEFAULT_STREAM: Handle = 0;

pub(super) type Work = Arc<dyn Fn(&mut Gpu) -> Result<(), Fault> + Send + Sync>;

/// A point in a queue: the number of items put in before it.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    queue: Handle,
    position: usize,
}

enum Item {
    Run(Work),
    Await(Mark),
}

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    done: usize,
}

#[derive(Default)]
pub(super) struct Queues {
    queues: BTreeMap<Handle, Queue>,
    /// The queue of each stream. Blocking streams share the default stream's, which orders them with it.
    pub streams: HashMap<Handle, Handle>,
    pub events: HashMap<Handle, Option<Mark>>,
}

impl Queues {
    pub fn queue_of(&self, stream: Handle) -> Result<Handle, Status> {
        // 1 and 2 are the legacy and the per-thread default stream.
        if stream <= 2 {
            return Ok(DEFAULT_STREAM);
        }
        self.streams.get(&stream).copied().ok_or(Status::INVALID_HANDLE)
    }

    /// The end of a stream's queue.
    pub fn mark(&mut self, stream: Handle) -> Result<Mark, Status> {
        let queue = self.queue_of(stream)?;
        let state = self.queues.entry(queue).or_default();
        Ok(Mark { queue, position: state.done + state.items.len() })
    }

    pub fn wait_for(&mut self, stream: Handle, mark: Mark) -> Result<(), Status> {
        self.push(stream, Item::Await(mark))
    }

    fn push(&mut self, stream: Handle, item: Item) -> Result<(), Status> {
        let queue = self.mark(stream)?.queue;
        self.queues.entry(queue).or_default().items.push_back(item);
        Ok(())
    }

    fn next_before(&mut self, mark: Mark) -> Option<Item> {
        let queue = self.queues.get_mut(&mark.queue).filter(|queue| queue.done < mark.position)?;
        queue.done += 1;
        queue.items.pop_front()
    }
}

impl Gpu {
    pub(super) fn submit(&mut self, stream: Handle, work: Work) -> Result<(), Status> {
        if let Some(capture) = self.captures.get(&stream) {
            if capture.is_spoiled {
                return Err(Status::STREAM_CAPTURE_INVALIDATED);
            }
            self.graphs.entry(capture.graph).or_default().works.push(work);
            return Ok(());
        }
        self.allow_eager_use(stream)?;
        self.queues.push(stream, Item::Run(work))
    }

    pub(super) fn reach(&mut self, mark: Mark) -> Result<(), Status> {
        while let Some(item) = self.queues.next_before(mark) {
            match item {
                Item::Await(other) => self.reach(other)?,
                Item::Run(work) => work(self).map_err(|fault| {
                    // A mutant is meant to fail, and its message would bury the real ones.
                    let status: Status =
                        if self.conditions.mutation.is_some() { fault.kind.into() } else { fault.clone().into() };
                    self.failure.get_or_insert(fault);
                    status
                })?,
            }
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, stream: Handle) -> Result<(), Status> {
        self.allow_unsafe_call("a wait for a stream")?;
        self.allow_eager_use(stream)?;
        let end = self.queues.mark(stream)?;
        self.reach(end)
    }

    /// The newest stream goes first, since code that lacks an event usually counts on the opposite.
    pub(super) fn finish_all(&mut self) -> Result<(), Status> {
        let ends = self.queues.queues.iter().rev();
        let ends: Vec<_> =
            ends.map(|(&queue, state)| Mark { queue, position: state.done + state.items.len() }).collect();
        ends.into_iter().try_for_each(|end| self.reach(end))
    }
}
