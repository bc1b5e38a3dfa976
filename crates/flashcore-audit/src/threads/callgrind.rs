//! Counts instructions with Valgrind's Callgrind, which gives the same counts whatever else the machine is doing.

use std::ffi::{CStr, CString};
use std::io::{BufRead, BufReader};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Client requests, as `valgrind.h` and `callgrind.h` number them.
const RUNNING_ON_VALGRIND: usize = 0x1001;
const CALLGRIND: usize = (b'C' as usize) << 24 | (b'T' as usize) << 16;
const ZERO_STATS: usize = CALLGRIND + 1;
const DUMP_STATS_AT: usize = CALLGRIND + 3;
const START_INSTRUMENTATION: usize = CALLGRIND + 4;
const STOP_INSTRUMENTATION: usize = CALLGRIND + 5;

/// Callgrind counts each byte of a `rep movsb` or `rep stosb` as an instruction, so glibc must not use those.
const TUNABLES: &str = "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff:glibc.cpu.x86_rep_stosb_threshold=0x7fffffff";

/// Returns 0 outside Valgrind.
#[cfg(target_arch = "x86_64")]
fn request(number: usize, argument: usize) -> usize {
    let words = [number, argument, 0, 0, 0, 0];
    let mut answer = 0;
    // SAFETY: on a processor these instructions change only the flags. Valgrind reads the words, and sets the answer.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") answer, options(nostack),
        );
    }
    answer
}

#[cfg(not(target_arch = "x86_64"))]
fn request(_: usize, _: usize) -> usize {
    0
}

pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0) != 0
}

/// Counts the instructions of `work`, which ends each stretch with [`mark`]. The last gets `label`.
pub fn count<T>(label: &str, work: impl FnOnce() -> T) -> Result<T> {
    let label = CString::new(label)?;
    request(START_INSTRUMENTATION, 0);
    request(ZERO_STATS, 0);
    let result = work();
    mark(&label);
    request(STOP_INSTRUMENTATION, 0);
    Ok(result)
}

/// Ends a stretch of instructions.
pub fn mark(label: &CStr) {
    request(DUMP_STATS_AT, label.as_ptr().expose_provenance());
}

/// Runs this program again under Callgrind, and returns the label and the instructions of each stretch.
pub fn run_again(arguments: &[&str]) -> Result<Vec<(String, u64)>> {
    ensure!(cfg!(target_arch = "x86_64"), "instructions are counted only on x86-64");
    let dumps = tempfile::NamedTempFile::new()?;
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--vgdb=no", "--instr-atstart=no", "--combine-dumps=yes"])
        .arg(format!("--callgrind-out-file={}", dumps.path().display()))
        .arg(std::env::current_exe()?)
        .args(arguments)
        .env("GLIBC_TUNABLES", TUNABLES)
        .status()
        .context("valgrind did not start: install it with the system's package manager")?;
    ensure!(status.success(), "the run under Valgrind ended with {status}");

    let mut stretches = Vec::new();
    let mut label = None;
    for line in BufReader::new(dumps.reopen()?).lines() {
        let line = line?;
        if let Some(text) = line.strip_prefix("desc: Trigger: Client Request: ") {
            label = Some(text.to_owned());
        } else if let Some(total) = line.strip_prefix("totals: ")
            && let Some(label) = label.take()
        {
            stretches.push((label, total.trim().parse()?));
        }
    }
    Ok(stretches)
}
