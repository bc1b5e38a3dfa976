//! What the audit knows of one kernel, the rules that it must keep, and its row of the table.

use flashcore_bench::report::table::{Row, cell};
use flashcore_runtime::compile::{Source, Target};

use crate::bound::Bound;
use crate::cases::AuditCase;
use crate::counters::{Counters, Traffic};
use crate::pipes::Pipe;
use crate::sass::{MachineCode, Occupancy};

/// The most global traffic, over the least that would do.
const MAX_SECTOR_RATIO: f64 = 1.05;
/// With fewer exponentials beside PV, ptxas has moved the softmax out from under it.
const LEAST_OVERLAPPED_EXPONENTIALS: usize = 16;

/// One kernel on one case.
pub struct Finding {
    /// What it was compiled for.
    pub target: Target,
    /// The case's name.
    pub case: String,
    /// The kernel's.
    pub kernel: String,
    /// Its machine code.
    pub code: MachineCode,
    /// `None` if its launch is not known.
    pub occupancy: Option<Occupancy>,
    /// `None` if it was not run.
    pub counters: Option<Counters>,
    /// That of its whole call, on the small case.
    pub traffic: Option<Traffic>,
    /// Whether the operands that it reads once come from device memory, step by step, so that its bandwidth counts.
    pub is_streaming: bool,
    /// The keys of a step, if its source says so.
    pub tile_keys: Option<usize>,
    /// The processor time that NVRTC took, if it was measured.
    pub compile_seconds: Option<f64>,
    /// The rules that it breaks.
    pub broken: Vec<String>,
}

impl Finding {
    /// One of which only the machine code is known.
    pub fn new(target: Target, case: &str, kernel: &str, code: MachineCode) -> Self {
        Self {
            target,
            case: case.into(),
            kernel: kernel.into(),
            code,
            occupancy: None,
            counters: None,
            traffic: None,
            is_streaming: false,
            tile_keys: None,
            compile_seconds: None,
            broken: Vec::new(),
        }
    }

    /// What bounds a step of its main loop.
    fn bound(&self) -> Option<Bound> {
        let streamed = self.counters.as_ref().filter(|_| self.is_streaming).map(|counters| counters.bytes_per_flop);
        Bound::of(&self.code.loops(), self.occupancy?, self.target, streamed)
    }

    /// Holds one of FlashCore's kernels to the rules on which its results depend.
    pub fn judge_soundness(&mut self, source: &Source) {
        if let Some(address) = self.code.reused_operands().first() {
            self.broken.push(format!("the instruction at {address:#x} writes the A registers of a wgmma in flight"));
        }
        if source.needed_registers().is_some_and(|needed| self.code.registers.next_multiple_of(8) < needed) {
            self.broken.push("fewer registers than its setmaxnreg counts on".into());
        }
    }

    /// Holds it to the rules on speed. It was planned for this many blocks on an SM.
    pub fn judge_speed(&mut self, case: &AuditCase, planned_blocks: usize) {
        let readers = if self.target.has_wgmma() { 1 } else { case.readers_without_multicast };
        if let Some(bound) = self.bound().filter(|bound| case.must_hide_widening && bound.is_scalar_work()) {
            self.broken.push(format!("widening is not hidden: the loop is bound by {bound}"));
        }
        let Self { kernel, code, broken, .. } = self;
        let needed: &[&str] = if kernel.contains("_gemv") {
            &["HMMA"]
        } else if kernel.starts_with("sm90") && kernel.contains("_fp8") {
            &["QGMMA", "UTMALDG"]
        } else if kernel.contains("_gathered") {
            &["HGMMA", "LDGSTS"]
        } else if kernel.starts_with("sm90") {
            &["HGMMA", "UTMALDG"]
        } else if kernel.starts_with("sm80") && !kernel.contains("csr") && !kernel.contains("recurrent") {
            // Operands that are split or widened on their way to shared memory pass through registers.
            let product = if code.has("QMMA") { "QMMA" } else { "HMMA" };
            if kernel.contains("_f32") || kernel.contains("_split") { &[product] } else { &[product, "LDGSTS"] }
        } else {
            &[]
        };
        for mnemonic in needed.iter().filter(|mnemonic| !code.has(mnemonic)) {
            broken.push(format!("no {mnemonic}"));
        }
        if code.local_bytes > 0 {
            broken.push(format!("{} bytes of local memory", code.local_bytes));
        }
        let overlaps = kernel.starts_with("sm90_attention") && !kernel.contains("serial") && !kernel.contains("single");
        if overlaps && code.overlapped_exponentials() < LEAST_OVERLAPPED_EXPONENTIALS {
            broken.push("the softmax does not overlap PV".into());
        }
        if code.is_serialised {
            broken.push("serialised wgmma".into());
        }
        if code.added_waits > 0 {
            broken.push(format!("{} waits added by ptxas", code.added_waits));
        }
        if self.occupancy.is_some_and(|occupancy| occupancy.blocks < planned_blocks) {
            broken.push(format!("planned for {planned_blocks} blocks an SM"));
        }
        let Some(counters) = &self.counters else { return };
        if counters.bank_conflicts > 0 {
            broken.push(format!("bank conflicts at {}", counters.worst_place));
        }
        let written = counters.output_sectors / f64::from(case.writers);
        let read = counters.input_sectors.unwrap_or(1.0) / f64::from(readers);
        if written.max(read) > MAX_SECTOR_RATIO {
            broken.push("too many sectors".into());
        }
    }

    /// It must move fewer bytes in fewer launches than a peer. A peer with one launch is at the minimum, and need only be met.
    pub fn judge_traffic(&mut self, peer: Traffic) {
        let Some(own) = self.traffic else { return };
        let is_better = match peer.launches {
            1 => own.launches == 1 && own.bytes <= MAX_SECTOR_RATIO * peer.bytes,
            _ => own.launches < peer.launches && own.bytes < peer.bytes,
        };
        if !is_better {
            self.broken.push("more traffic than its yardstick".into());
        }
    }

    /// Its row of the table.
    pub fn row(&self) -> Row {
        let ratio = |ratio: f64| format!("{ratio:.2}");
        let loops = self.code.loops();
        let mut main_loop = loops.first().map(|consumer| consumer.mix()).unwrap_or_default();
        let tensor = main_loop.remove(&Pipe::Tensor);
        let others = cell(tensor, |tensor| {
            let shares =
                main_loop.iter().map(|(pipe, &count)| format!("{pipe} {}", ratio(count as f64 / tensor as f64)));
            shares.collect::<Vec<_>>().join(", ")
        });
        let helpers = loops.iter().skip(1).map(|one| one.summary(self.target));
        let bound = self.bound();
        let per_key =
            if self.case.starts_with("attention") { self.code.instructions_per_key(self.tile_keys) } else { None };
        let counters = self.counters.as_ref();
        let tensor_counters = if tensor.is_some() { counters } else { None };
        vec![
            ("target", self.target.to_string()),
            ("case", self.case.clone()),
            ("kernel", self.kernel.clone()),
            ("registers", self.code.registers.to_string()),
            ("added waits", self.code.added_waits.to_string()),
            ("shared KiB", cell(self.occupancy, |occupancy| occupancy.shared_bytes.div_ceil(1024).to_string())),
            ("blocks an SM", cell(self.occupancy, |occupancy| occupancy.blocks.to_string())),
            ("tensor instructions in the main loop", cell(tensor, |count| count.to_string())),
            ("others for each of them", others),
            ("instructions a key", cell(per_key, ratio)),
            ("other roles' loops", helpers.collect::<Vec<_>>().join("; ")),
            ("a step is bound by", cell(bound, |bound| bound.to_string())),
            ("tensor share", cell(bound, |bound| ratio(bound.tensor_share))),
            ("bank conflicts", cell(counters, |counters| counters.bank_conflicts.to_string())),
            ("output sectors", cell(counters, |counters| ratio(counters.output_sectors))),
            ("input sectors", cell(counters.and_then(|counters| counters.input_sectors), ratio)),
            ("issued FLOPs", cell(tensor_counters, |counters| ratio(counters.issued_flops))),
            ("launches", cell(self.traffic, |traffic| traffic.launches.to_string())),
            ("KiB moved", cell(self.traffic, |traffic| format!("{:.0}", traffic.bytes / 1024.0))),
            ("compile seconds", cell(self.compile_seconds, |seconds| format!("{seconds:.1}"))),
            ("broken rules", self.broken.join("; ")),
        ]
    }
}
