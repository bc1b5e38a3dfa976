//! How everything here is timed, and the summary of the times.

use std::time::{Duration, Instant};

use crate::check::invalid;
use crate::cuda::Event;
use crate::{Error, Graph, Mistake, Stream};

/// Beside a graph that takes longer than this, the time to launch it does not count.
const LONG_GRAPH: Duration = Duration::from_millis(5);

/// Times some work on a stream. The work is given a count of its runs, by which it can rotate its buffers.
pub struct Stopwatch<'a, Work> {
    stream: &'a Stream,
    work: Work,
    runs: usize,
    launches: usize,
    graph: Option<(Graph, [Event<'a>; 2])>,
    last_graph_time: Duration,
}

impl<'a, Work: FnMut(usize) -> Result<(), E>, E: From<Error>> Stopwatch<'a, Work> {
    /// Warms the work up. On a GPU it also captures `launches` runs in a graph, so the stream is not the default one.
    pub fn new(stream: &'a Stream, launches: usize, work: Work) -> Result<Self, E> {
        if stream.device().is_emulated() {
            return Err(
                invalid(Mistake::Device, "device", "a real one to time", "the emulator, which gives no times").into()
            );
        }
        let mut stopwatch = Self { stream, work, runs: 0, launches, graph: None, last_graph_time: Duration::MAX };
        stopwatch.call_seconds()?;
        if stream.device().is_cuda() {
            let graph = Graph::capture(stream, || (0..launches).try_for_each(&mut stopwatch.work))?;
            stopwatch.graph = Some((graph, [Event::new(stream)?, Event::new(stream)?]));
            stopwatch.device_seconds()?;
        }
        Ok(stopwatch)
    }

    /// What a caller waits for one run, with nothing else in flight.
    pub fn call_seconds(&mut self) -> Result<f64, E> {
        let start = Instant::now();
        (self.work)(self.runs)?;
        self.stream.synchronize()?;
        self.runs += 1;
        Ok(start.elapsed().as_secs_f64())
    }

    /// The device's time for one run: on a GPU, between events around the graph.
    pub fn device_seconds(&mut self) -> Result<f64, E> {
        let Some((graph, [start, end])) = &self.graph else { return self.call_seconds() };
        if self.last_graph_time < LONG_GRAPH {
            // The GPU is then still busy when the timed graph is queued, and does not wait for its launch.
            graph.launch(self.stream)?;
        }
        start.record()?;
        graph.launch(self.stream)?;
        end.record()?;
        self.last_graph_time = end.since(start)?;
        Ok(self.last_graph_time.as_secs_f64() / self.launches as f64)
    }
}

/// The median and the tail of some times, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Percentiles {
    pub p50_us: f64,
    pub p95_us: f64,
    pub p99_us: f64,
}

impl Percentiles {
    /// By nearest rank, or `None` if there are no times.
    pub fn of(seconds: &[f64]) -> Option<Self> {
        let mut sorted = seconds.to_vec();
        sorted.sort_by(f64::total_cmp);
        let rank = |percent: usize| Some(1e6 * sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?)?);
        Some(Self { p50_us: rank(50)?, p95_us: rank(95)?, p99_us: rank(99)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let seconds: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(Percentiles::of(&seconds), Some(Percentiles { p50_us: 100e6, p95_us: 190e6, p99_us: 198e6 }));
        assert_eq!(Percentiles::of(&[2.0]), Some(Percentiles { p50_us: 2e6, p95_us: 2e6, p99_us: 2e6 }));
        assert_eq!(Percentiles::of(&[]), None);
    }
}
