//! Each kind of fault, in a few lines of PTX, beside the nearest program that is right.

use flashcore_emulator::{Fault, FaultKind, GlobalMemory, Launch, Module, Profile, Schedule, Target, TensorMap};

/// Runs `body` in one block. `%tid4` is four times the thread's index, `%out` is 256 bytes of global memory, `%smem` is
/// 16 KiB of shared memory, and `%first` is true in thread 0.
fn run(threads: u32, schedule: Schedule, body: &str) -> Result<(Vec<u32>, Profile), Fault> {
    let ptx = format!(
        ".version 8.7\n.target sm_90a\n.extern .shared .align 1024 .b8 shared[];\n.entry test(.param .u64 out) .maxntid 384 {{
        .reg .b32 %r<16>, %tid4, %smem; .reg .b64 %out, %own, %d; .reg .pred %first, %p;
        ld.param.u64 %out, [out]; mov.u32 %r0, %tid.x; shl.b32 %tid4, %r0, 2; setp.eq.u32 %first, %r0, 0;
        mov.u32 %smem, shared; cvt.u64.u32 %own, %tid4; add.u64 %own, %own, %out; mov.b64 %d, 0x4000004000010040;\n{body}\n}}"
    );
    let (module, mut memory) = (Module::load(&ptx, Target::Sm90a)?, GlobalMemory::default());
    let out = memory.allocate(256).unwrap();
    let (kernel, arguments) = (module.kernel("test").unwrap(), &out.to_le_bytes());
    let launch = Launch {
        kernel,
        grid: [1; 3],
        block: [threads, 1, 1],
        cluster: [1; 3],
        shared_bytes: 16 << 10,
        strict: true,
        arguments,
    };
    launch.validate(Target::Sm90a)?;
    let profile = launch.profile(&mut memory, schedule)?;
    Ok((memory.bytes(out, 256)?.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect(), profile))
}

/// `body` is right with `good` in place of its `?`, and with `bad` it is a fault whose message holds `text`.
#[track_caller]
fn expect(threads: u32, body: &str, [good, bad]: [&str; 2], kind: FaultKind, text: &str) {
    for schedule in [Schedule::Late, Schedule::Seeded(1), Schedule::Seeded(2)] {
        run(threads, schedule, &body.replace('?', good)).unwrap();
        let fault = run(threads, schedule, &body.replace('?', bad)).unwrap_err();
        assert!(fault.kind == kind && fault.message.contains(text), "{fault}");
    }
}

const WGMMA: &str = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, %d, %d, 0, 1, 1, 0, 0;";
const COMMIT: &str = "wgmma.commit_group.sync.aligned;";
const FENCE: &str = "wgmma.fence.sync.aligned;";
const WAIT: &str = "wgmma.wait_group.sync.aligned 0;";

#[test]
fn bad_addresses_name_the_kernel_and_the_thread() {
    expect(64, "st.global.u32 [%own+?], 1;", ["0", "4"], FaultKind::OutOfBounds, "thread 32");
    expect(1, "st.global.u32 [%out+?], 1;", ["4", "2"], FaultKind::Misaligned, "kernel test");
    expect(1, "st.shared.u32 [%smem+?], 1;", ["16380", "16384"], FaultKind::OutOfBounds, "shared address");
}

#[test]
fn an_unknown_instruction_or_modifier_is_an_error() {
    expect(1, "? %r1, %r0, 1;", ["add.s32", "sad.s32"], FaultKind::InvalidPtx, "sad.s32");
    expect(1, "add?.s32 %r1, %r0, 1;", ["", ".sat"], FaultKind::InvalidPtx, "add.sat.s32");
}

#[test]
fn unwritten_memory_is_poisoned() {
    let (out, _) = run(1, Schedule::Late, "ld.shared.u32 %r1, [%smem]; st.global.u32 [%out], %r1;").unwrap();
    assert!(out.iter().all(|&word| f32::from_bits(word).is_nan()));
}

#[test]
fn shared_memory_races_are_found_between_warps_and_between_lanes() {
    let body = "@%first st.shared.u32 [%smem], 7; ? ld.shared.u32 %r1, [%smem];";
    expect(64, body, ["bar.sync 0;", "bar.warp.sync -1;"], FaultKind::Race, "0x400");
    expect(32, body, ["bar.warp.sync -1;", ""], FaultKind::Race, "st.shared");
}

#[test]
fn an_asynchronous_copy_needs_its_wait() {
    let body = "cp.async.cg.shared.global [%smem], [%out], 16; cp.async.commit_group; cp.async.wait_group ?; ld.shared.u32 %r1, [%smem];";
    expect(1, body, ["0", "1"], FaultKind::Race, "cp.async");
}

#[test]
fn wgmma_needs_its_fences_and_its_wait() {
    expect(128, &format!("? {WGMMA} {COMMIT} {WAIT}"), [FENCE, ""], FaultKind::Undefined, "wgmma.fence");
    expect(
        128,
        &format!("{FENCE} {WGMMA} {COMMIT} ? add.f32 %r1, %r4, %r4; {WAIT}"),
        [WAIT, ""],
        FaultKind::Undefined,
        "in flight",
    );
    expect(128, &format!("{FENCE} {WGMMA} {COMMIT} ?"), [WAIT, ""], FaultKind::Undefined, "exits with a wgmma");
    let after_a_store = format!("@%first st.shared.u32 [%smem], 0; ? bar.sync 0; {FENCE} {WGMMA} {COMMIT} {WAIT}");
    expect(128, &after_a_store, ["fence.proxy.async;", ""], FaultKind::Race, "fence.proxy.async");
}

#[test]
fn a_wrong_count_or_phase_is_a_deadlock_that_describes_the_barrier() {
    let wait = |count, bytes, parity| {
        format!(
            "mbarrier.init.shared.b64 [%smem], {count}; mbarrier.arrive.expect_tx.shared.b64 _, [%smem], {bytes};
            retry: mbarrier.try_wait.parity.shared.b64 %p, [%smem], {parity}; @!%p bra retry;"
        )
    };
    expect(1, &wait("?", "0", "0"), ["1", "2"], FaultKind::Deadlock, "lacks 1 of 2 arrivals");
    expect(1, &wait("1", "?", "0"), ["0", "16"], FaultKind::Deadlock, "16 bytes");
    expect(1, &wait("1", "0", "?"), ["0", "1"], FaultKind::Deadlock, "phase 1");
}

#[test]
fn an_aligned_instruction_must_not_diverge() {
    expect(32, "? bar.sync 0;", ["", "@%first"], FaultKind::Undefined, "divergent");
}

#[test]
fn a_register_budget_must_add_up() {
    let body =
        "setp.lt.u32 %p, %r0, 128; @%p setmaxnreg.dec.sync.aligned.u32 40; @!%p setmaxnreg.inc.sync.aligned.u32 ?;";
    expect(384, body, ["232", "240"], FaultKind::Deadlock, "setmaxnreg");
}

#[test]
fn the_drivers_limits_hold() {
    assert_eq!(run(416, Schedule::Late, "").unwrap_err().kind, FaultKind::InvalidValue);
    let good = TensorMap {
        base: 256,
        rank: 2,
        element_bytes: 2,
        swizzle_bytes: 128,
        dims: [64; 5],
        strides: [128; 4],
        tile: [64; 5],
    };
    good.encode().unwrap();
    for bad in [
        TensorMap { base: 264, ..good },
        TensorMap { strides: [136; 4], ..good },
        TensorMap { tile: [64, 257, 1, 1, 1], ..good },
        TensorMap { swizzle_bytes: 64, ..good },
    ] {
        assert_eq!(bad.encode().unwrap_err().kind, FaultKind::InvalidValue);
    }
}

#[test]
fn counters_see_bank_conflicts_and_wasted_sectors() {
    let strided = |shift| {
        run(
            32,
            Schedule::Late,
            &format!("shl.b32 %r1, %tid4, {shift}; add.u32 %r1, %r1, %smem; st.shared.u32 [%r1], 0;"),
        )
    };
    assert_eq!([0, 1, 5].map(|shift| strided(shift).unwrap().1.bank_conflicts.values().sum::<u64>()), [0, 1, 31]);
    let written =
        |body| run(32, Schedule::Late, body).unwrap().1.sectors.values().map(|sectors| sectors.written).sum::<u64>();
    assert_eq!(
        [written("st.global.u32 [%own], 0;"), written("st.global.u16 [%own], 0; st.global.u16 [%own+2], 0;")],
        [4, 8]
    );
}

#[test]
fn the_trace_sees_branches_guards_and_addresses_but_not_selects() {
    let differs = |body: &str| {
        let [a, b] = [0, 1].map(|secret| {
            run(1, Schedule::Late, &format!("mov.u32 %r1, {secret}; setp.eq.u32 %p, %r1, 0; {body}")).unwrap().1.trace
        });
        a != b
    };
    assert!(differs("@%p bra end; add.u32 %r2, %r1, 1; end:") && differs("@%p st.global.u32 [%out], 0;"));
    assert!(differs("mad.lo.u32 %r2, %r1, 4, %smem; ld.shared.u32 %r3, [%r2];"));
    assert!(!differs("selp.u32 %r2, 5, 6, %p; st.global.u32 [%out], %r2;"));
}

#[test]
fn a_kernel_that_starts_early_may_not_read_past_the_cache() {
    let body = "griddepcontrol.wait; ld.global?.u32 %r1, [%out];";
    expect(32, body, ["", ".nc"], FaultKind::InvalidValue, "ld.global.nc");
}
