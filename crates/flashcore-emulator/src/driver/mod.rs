//! The CUDA driver interface. Every exported function keeps the contract that `cuda.h` states for its pointers.
//!
//! `FLASHCORE_EMULATOR_ARCH` lists the GPUs to present (default `sm_90a`). Each runs on the late schedule, or on
//! a seeded one if its name is followed by `:SEED`. `FLASHCORE_EMULATOR_SMS` gives the SMs of each.

#![allow(non_snake_case)]

mod capture;
mod control;
mod device;
mod graph;
mod injection;
mod memory;
mod module;
mod pinned;
mod pool;
mod queue;
mod status;
mod stream;
mod tensor_map;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use self::capture::Capture;
use self::graph::{Graph, UserObject};
use self::queue::Queues;
use self::status::Status;
use crate::{Conditions, Fault, GlobalMemory, Kernel, Module, Profile, Target};

/// Contexts, modules, functions, streams, events and graphs are all numbers. A context's is its device's plus one.
type Handle = usize;

struct Function {
    kernel: Arc<Kernel>,
    module: Handle,
    max_dynamic_shared: u32,
}

struct Gpu {
    target: Target,
    multiprocessors: u32,
    conditions: Conditions,
    profiles: Vec<Profile>,
    memory: GlobalMemory,
    queues: Queues,
    modules: HashMap<Handle, Module>,
    functions: HashMap<Handle, Function>,
    graphs: HashMap<Handle, Graph>,
    /// By the stream.
    captures: HashMap<Handle, Capture>,
    /// Those that no graph has taken over.
    user_objects: HashMap<Handle, Arc<UserObject>>,
    /// The calls that made the host wait for all streams.
    device_waits: usize,
    /// A kernel's fault, which every later call returns, as on a GPU.
    failure: Option<Fault>,
}

/// Empty until `cuInit`.
static GPUS: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());

static CALLS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CURRENT_CONTEXT: Cell<Handle> = const { Cell::new(0) };
}

fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn with_gpus(call: impl FnOnce(&mut Vec<Gpu>) -> Result<(), Status>) -> Status {
    CALLS.fetch_add(1, Ordering::Relaxed);
    call(&mut GPUS.lock().unwrap_or_else(PoisonError::into_inner)).err().unwrap_or(Status::SUCCESS)
}

fn with_device(ordinal: i32, call: impl FnOnce(&mut Gpu) -> Result<(), Status>) -> Status {
    with_gpus(|gpus| match gpus.is_empty() {
        true => Err(Status::NOT_INITIALIZED),
        false => call(gpus.get_mut(ordinal as usize).ok_or(Status::INVALID_DEVICE)?),
    })
}

fn with_context(call: impl FnOnce(&mut Gpu) -> Result<(), Status>) -> Status {
    match CURRENT_CONTEXT.get() {
        0 => Status::INVALID_CONTEXT,
        context => with_device(context as i32 - 1, |gpu| match &gpu.failure {
            Some(fault) => Err(fault.kind.into()),
            None => call(gpu),
        }),
    }
}

/// A pointer through which the driver returns a value.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn give<T>(out: Out<T>, value: T) -> Result<(), Status> {
    out.ok_or(Status::INVALID_VALUE)?.write(value);
    Ok(())
}

fn setting<T: std::str::FromStr<Err = String>>(text: &str) -> Result<T, Status> {
    text.parse().map_err(|cause: String| Status::INVALID_VALUE.because(cause))
}

fn multiprocessors() -> Result<u32, Status> {
    const MOST: u32 = 1024;
    let Ok(text) = std::env::var("FLASHCORE_EMULATOR_SMS") else { return Ok(Target::MULTIPROCESSORS) };
    let count = text.parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| Status::INVALID_VALUE.because(format!("FLASHCORE_EMULATOR_SMS is {text:?}, not 1 to {MOST}")))
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    let gpu = |name: &str| {
        let (target, schedule) = name.split_once(':').unwrap_or((name, "late"));
        let conditions = Conditions { schedule: setting(schedule)?, ..Conditions::default() };
        Ok(Gpu {
            target: setting(target)?,
            multiprocessors: multiprocessors()?,
            conditions,
            profiles: Vec::new(),
            memory: GlobalMemory::default(),
            queues: Queues::default(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            graphs: HashMap::new(),
            captures: HashMap::new(),
            user_objects: HashMap::new(),
            device_waits: 0,
            failure: None,
        })
    };
    with_gpus(|gpus| {
        if injection::has("no-gpu") {
            return Err(Status::NO_DEVICE);
        }
        if injection::has("broken-driver") {
            return Err(Status::SYSTEM_DRIVER_MISMATCH);
        }
        if gpus.is_empty() {
            let names = std::env::var("FLASHCORE_EMULATOR_ARCH").unwrap_or_else(|_| "sm_90a".into());
            *gpus = names.split(',').map(gpu).collect::<Result<_, Status>>()?;
        }
        Ok(())
    })
}
