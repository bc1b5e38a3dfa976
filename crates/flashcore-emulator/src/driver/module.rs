//! Modules, functions and launches.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Function, Gpu, Handle, Out, Status, give, injection, new_handle, with_context};
use crate::{Fault, Launch, Module};

/// The shared memory that a kernel may use without asking for more.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: i32 = 8;

thread_local! {
    /// Takes the attribute from `cuLaunchKernelEx` to `cuLaunchKernel`, where a preloaded library sees every launch.
    static STARTS_EARLY: Cell<bool> = const { Cell::new(false) };
}

/// # Safety
/// `pointer` is null or points to bytes that end with a zero.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a CStr, Status> {
    // SAFETY: it is not null, and the rest is the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }).ok_or(Status::INVALID_VALUE)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(out: Out<Handle>, image: *const c_char) -> Status {
    with_context(|gpu| {
        // SAFETY: PTX ends with a zero, and a cubin has one in its ELF header.
        let image = unsafe { text(image) }?;
        if image.to_bytes().starts_with(b"\x7fELF") {
            return Err(Status::NO_BINARY_FOR_GPU);
        }
        gpu.allow_unsafe_call("cuModuleLoadData")?;
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        if injection::has("bad-module") && !HAS_FAILED.swap(true, Ordering::Relaxed) {
            return Err(Status::INVALID_PTX);
        }
        let module = new_handle();
        gpu.modules.insert(module, Module::load(&image.to_string_lossy(), gpu.target)?);
        give(out, module)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    with_context(|gpu| {
        gpu.functions.retain(|_, function| function.module != module);
        gpu.modules.remove(&module).map(drop).ok_or(Status::INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) -> Status {
    with_context(|gpu| {
        // SAFETY: the caller passes a C string.
        let name = unsafe { text(name) }?.to_string_lossy();
        let kernel = gpu.modules.get(&module).ok_or(Status::INVALID_HANDLE)?.kernel(&name).ok_or(Status::NOT_FOUND)?;
        let (function, max_dynamic_shared) =
            (new_handle(), DEFAULT_SHARED_BYTES.saturating_sub(kernel.static_shared_bytes));
        gpu.functions.insert(function, Function { kernel: kernel.clone(), module, max_dynamic_shared });
        give(out, function)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(out: Out<u32>, attribute: i32, function: Handle) -> Status {
    const NUM_REGS: i32 = 4;
    with_context(|gpu| {
        let function = gpu.functions.get(&function).ok_or(Status::INVALID_HANDLE)?;
        if attribute != NUM_REGS {
            return Err(Status::NOT_SUPPORTED.because(format!("function attribute {attribute} is not implemented")));
        }
        give(out, function.kernel.registers_at_entry() - if injection::has("few-registers") { 8 } else { 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: i32, value: u32) -> Status {
    with_context(|gpu| {
        let function = gpu.functions.get_mut(&function).ok_or(Status::INVALID_HANDLE)?;
        if attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES {
            return Err(Status::NOT_SUPPORTED.because(format!("function attribute {attribute} is not implemented")));
        }
        let most = gpu.target.max_shared_bytes().saturating_sub(function.kernel.static_shared_bytes);
        if value > most {
            return Err(Status::INVALID_VALUE.because(format!("{value} bytes of dynamic shared memory exceed {most}")));
        }
        function.max_dynamic_shared = value;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    pointers: *const *const u8,
    extra: *const c_void,
) -> Status {
    if *injection::IDLE {
        return Status::SUCCESS;
    }
    with_context(|gpu| {
        let Function { kernel, max_dynamic_shared, module } =
            gpu.functions.get(&function).ok_or(Status::INVALID_HANDLE)?;
        if injection::strikes("refuse", &kernel.name) {
            return Err(Status::LAUNCH_OUT_OF_RESOURCES);
        }
        if shared_bytes > *max_dynamic_shared {
            let cause = format!("{shared_bytes} bytes of shared memory exceed the function's {max_dynamic_shared}");
            return Err(Status::INVALID_VALUE.because(cause));
        }
        if !extra.is_null() || (pointers.is_null() && !kernel.parameters.is_empty()) {
            return Err(Status::INVALID_VALUE.because("arguments must come through kernelParams"));
        }
        let mut arguments = vec![0; kernel.argument_bytes];
        for (index, range) in kernel.parameters.iter().enumerate() {
            // SAFETY: the caller gives a pointer for each parameter, to a value of that parameter's size.
            let value = unsafe { std::slice::from_raw_parts(*pointers.add(index), range.len()) };
            arguments[range.clone()].copy_from_slice(value);
        }
        let kernel = match gpu.conditions.mutation.as_ref().filter(|mutation| mutation.kernel == kernel.name) {
            Some(mutation) => Arc::new(gpu.modules[module].mutant(mutation)?),
            None => kernel.clone(),
        };
        let grid = [grid_x, grid_y, grid_z];
        let block = [block_x, block_y, block_z];
        let cluster = kernel.shape(".reqnctapercluster").unwrap_or([1; 3]);
        let strict = gpu.conditions.strict || kernel.is_flashcores;
        let starts_early = STARTS_EARLY.get();
        let multiprocessors = gpu.multiprocessors;
        let with_launch = move |act: &mut dyn FnMut(&Launch) -> Result<(), Fault>| {
            let (kernel, arguments) = (&*kernel, &arguments[..]);
            act(&Launch {
                kernel,
                grid,
                block,
                cluster,
                shared_bytes,
                multiprocessors,
                starts_early,
                strict,
                arguments,
            })
        };
        with_launch(&mut |launch| launch.validate(gpu.target))?;
        let run = move |gpu: &mut Gpu| with_launch(&mut |launch| gpu.run(launch));
        gpu.submit(stream, Arc::new(run))
    })
}

/// `CUlaunchAttribute`, with a value that is one integer.
#[repr(C)]
struct LaunchAttribute {
    id: u32,
    _padding: u32,
    value: [u32; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// The one attribute here lets a launch start early. It still runs after the last, and must wait as if it did not.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: &LaunchConfig,
    function: Handle,
    pointers: *const *const u8,
    extra: *const c_void,
) -> Status {
    const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
    let LaunchConfig { grid: [x, y, z], block, shared_bytes, stream, attributes, attribute_count } = *config;
    let mut starts_early = false;
    for at in 0..attribute_count as usize {
        // SAFETY: the caller gives that many attributes.
        let attribute = unsafe { &*attributes.add(at) };
        if attribute.id != PROGRAMMATIC_STREAM_SERIALIZATION {
            return Status::NOT_SUPPORTED.because("this launch attribute is not implemented");
        }
        starts_early = attribute.value[0] != 0;
    }
    STARTS_EARLY.set(starts_early);
    // SAFETY: the caller gives arguments as for `cuLaunchKernel`.
    let status = unsafe {
        cuLaunchKernel(function, x, y, z, block[0], block[1], block[2], shared_bytes, stream, pointers, extra)
    };
    STARTS_EARLY.set(false);
    status
}

impl Gpu {
    fn run(&mut self, launch: &Launch) -> Result<(), Fault> {
        while injection::strikes("hang", &launch.kernel.name) {
            std::thread::park();
        }
        match self.conditions.profiled {
            _ if self.conditions.idle || injection::strikes("skip", &launch.kernel.name) => {}
            true => self.profiles.push(launch.profile(&mut self.memory, self.conditions.schedule)?),
            false => launch.run(&mut self.memory, self.conditions.schedule)?,
        }
        Ok(())
    }
}
