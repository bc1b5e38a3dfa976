//! Runs a few lines of PTX.
// Each test program uses its own part of this.
#![allow(dead_code)]

use flashcore_emulator::{Fault, FaultKind, GlobalMemory, Kernel, Launch, Module, Mutation, Profile, Schedule, Target};

pub const SCHEDULES: [Schedule; 3] = [Schedule::Late, Schedule::Seeded(1), Schedule::Seeded(2)];

/// The body's registers are `%r1` to `%r15`, `%a1` to `%a3` of 64 bits, and the predicates `%p` and `%q`. It also gets:
///
/// | | |
/// | --- | --- |
/// | `%r0`, `%tid4`, `%block` | the thread's index, four times that, and the block's |
/// | `%first` | true in thread 0 |
/// | `%out`, `%own` | 256 bytes of poisoned global memory, and the thread's word of it |
/// | `%zeros` | 4 KiB of zeros in global memory |
/// | `%fault` | a fault word |
/// | `%smem`, `%d` | the start of shared memory, and a `wgmma` descriptor of it |
const PROLOGUE: &str = ".version 8.7
.target sm_90a
.extern .shared .align 1024 .b8 shared[];
.entry test(.param .u64 out, .param .u64 zeros, .param .u64 fault) .maxntid 384 {
    .reg .b32 %r<16>, %tid4, %block, %smem; .reg .b64 %a<4>, %out, %zeros, %fault, %own, %d; .reg .pred %first, %p, %q;
    ld.param.u64 %out, [out]; ld.param.u64 %zeros, [zeros]; ld.param.u64 %fault, [fault];
    mov.u32 %r0, %tid.x; shl.b32 %tid4, %r0, 2; setp.eq.u32 %first, %r0, 0; mov.u32 %block, %ctaid.x;
    cvt.u64.u32 %own, %tid4; add.u64 %own, %own, %out;
    mov.u32 %smem, shared; mov.b64 %d, 0x4000004000010040;
";
const OUT_BYTES: usize = 256;
const ZERO_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Test {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub starts_early: bool,
    pub strict: bool,
}

#[derive(Debug)]
pub struct Finished {
    pub out: Vec<u32>,
    pub zeros: Vec<u32>,
    pub profile: Profile,
}

pub fn block_of(threads: u32) -> Test {
    grid_of(1, threads)
}

pub fn grid_of(blocks: u32, threads: u32) -> Test {
    Test { blocks, threads, shared_bytes: 16 << 10, starts_early: false, strict: true }
}

fn module(body: &str) -> Result<Module, Fault> {
    // A mutation changes every copy of an instruction on one source line.
    let mut ptx = PROLOGUE.to_string();
    for (number, line) in body.lines().enumerate() {
        ptx += &format!(".loc 1 {} 0\n{line}\n", number + 1);
    }
    Module::load(&(ptx + "}\n.file 1 \"test.cu\""), Target::Sm90a)
}

/// The first 256 bytes.
fn words(memory: &mut GlobalMemory, address: u64) -> Vec<u32> {
    let bytes = memory.bytes(address, OUT_BYTES).unwrap();
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

impl Test {
    pub fn run(self, body: &str) -> Result<Finished, Fault> {
        self.run_on(Schedule::Late, body)
    }

    pub fn run_on(self, schedule: Schedule, body: &str) -> Result<Finished, Fault> {
        self.launch(schedule, module(body)?.kernel("test").unwrap())
    }

    pub fn run_mutant(self, schedule: Schedule, body: &str, mutation: &Mutation) -> Result<Finished, Fault> {
        self.launch(schedule, &module(body).unwrap().mutant(mutation).unwrap())
    }

    fn launch(self, schedule: Schedule, kernel: &Kernel) -> Result<Finished, Fault> {
        let mut memory = GlobalMemory::default();
        let out = memory.allocate(OUT_BYTES).unwrap();
        let zeros = memory.allocate(ZERO_BYTES).unwrap();
        memory.bytes(zeros, ZERO_BYTES)?.fill(0);
        let fault = memory.allocate(4).unwrap();
        memory.bytes(fault, 4)?.fill(0);
        let launch = Launch {
            kernel,
            grid: [self.blocks, 1, 1],
            block: [self.threads, 1, 1],
            cluster: [1; 3],
            shared_bytes: self.shared_bytes,
            multiprocessors: Target::MULTIPROCESSORS,
            starts_early: self.starts_early,
            strict: self.strict,
            arguments: &[out, zeros, fault].map(u64::to_le_bytes).concat(),
        };
        launch.validate(Target::Sm90a)?;
        let profile = launch.profile(&mut memory, schedule)?;
        Ok(Finished { out: words(&mut memory, out), zeros: words(&mut memory, zeros), profile })
    }

    /// `body` is right with `good` in place of its `?`, and with `bad` it is a fault whose message holds `text`.
    #[track_caller]
    pub fn expect(self, body: &str, [good, bad]: [&str; 2], kind: FaultKind, text: &str) {
        for schedule in SCHEDULES {
            if let Err(fault) = self.run_on(schedule, &body.replace('?', good)) {
                panic!("`{good}` on {schedule:?}: {fault}");
            }
            let Err(fault) = self.run_on(schedule, &body.replace('?', bad)) else {
                panic!("`{bad}` passes on {schedule:?}");
            };
            assert!(fault.kind == kind && fault.message.contains(text), "`{bad}` on {schedule:?}: {fault}");
        }
    }
}
