//! Memory, through the driver's own functions.
// Windows's loader would take the library for a second driver.
#![cfg(target_os = "linux")]

use std::ffi::CStr;
use std::ptr::null;
use std::sync::LazyLock;

use flashcore_emulator::{FaultKind, take_outcome};
use libloading::Library;

const RAISE_FLAG: &CStr = c".version 8.7
.target sm_80
.entry raise(.param .u64 flag) { .reg .b64 %flag; ld.param.u64 %flag, [flag]; st.volatile.global.u32 [%flag], 1; }";
const BLOCKS: usize = 8;

static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    flashcore_emulator::install_always();
    // SAFETY: it is the emulator, which is already loaded.
    unsafe { Library::new("libcuda.so.1") }.unwrap()
});

/// Calls a function with arguments of these types, and expects success.
macro_rules! call {
    ($function:ident($($argument:expr => $kind:ty),*)) => {{
        // SAFETY: each use gives the types of `cuda.h`, and pointers to live values.
        let status = unsafe {
            DRIVER.get::<unsafe extern "C" fn($($kind),*) -> u32>(stringify!($function)).unwrap()($($argument),*)
        };
        assert_eq!(status, 0, stringify!($function));
    }};
}

/// Each test has a GPU of its own.
fn bind(ordinal: i32) {
    let mut context = 0;
    call!(cuInit(0 => u32));
    call!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, ordinal => i32));
    call!(cuCtxSetCurrent(context => usize));
}

fn raise_flag(address: u64) {
    let mut module = 0;
    let mut function = 0;
    call!(cuModuleLoadData(&mut module => *mut usize, RAISE_FLAG.as_ptr().cast() => *const u8));
    call!(cuModuleGetFunction(&mut function => *mut usize, module => usize, c"raise".as_ptr().cast() => *const u8));
    call!(cuLaunchKernel(
        function => usize, BLOCKS as u32 => u32, 1 => u32, 1 => u32, 32 => u32, 1 => u32, 1 => u32, 0 => u32, 0 => usize,
        &&address => *const &u64, null() => *const u8
    ));
}

#[test]
fn a_free_does_not_wait_for_the_kernel_that_uses_the_memory() {
    bind(0);
    for waits in [true, false] {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address => *mut u64, 4 => usize));
        raise_flag(address);
        if waits {
            call!(cuCtxSynchronize());
        }
        call!(cuMemFree_v2(address => u64));
        let fault = take_outcome(0).fault.map(|fault| fault.kind);
        assert_eq!(fault, if waits { None } else { Some(FaultKind::UseAfterFree) });
    }
}

#[test]
fn many_blocks_raise_a_flag_in_the_hosts_memory() {
    const PORTABLE_AND_MAPPED: u32 = 3;
    let mut flag = std::ptr::null_mut();
    let mut address = 0;
    bind(1);
    call!(cuMemHostAlloc(&mut flag => *mut *mut u32, 4 => usize, PORTABLE_AND_MAPPED => u32));
    bind(2);
    call!(cuMemHostGetDevicePointer_v2(&mut address => *mut u64, flag => *mut u32, 0 => u32));
    raise_flag(address);
    call!(cuCtxSynchronize());
    // SAFETY: it is four bytes of the host's, which the kernel has written.
    assert_eq!(unsafe { *flag }, 1);
    call!(cuMemFreeHost(flag => *mut u32));
}
