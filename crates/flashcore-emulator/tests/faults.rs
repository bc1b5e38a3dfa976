//! Each kind of fault, in a few lines of PTX, beside the nearest program that is right.

mod harness;

use flashcore_emulator::{FaultKind, TensorMap};

use self::harness::{Test, block_of};

const WGMMA: &str = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, %d, %d, 0, 1, 1, 0, 0;";
const COMMIT: &str = "wgmma.commit_group.sync.aligned;";
const FENCE: &str = "wgmma.fence.sync.aligned;";
const WAIT: &str = "wgmma.wait_group.sync.aligned 0;";

#[test]
fn bad_addresses_name_the_kernel_and_the_thread() {
    block_of(64).expect("st.global.u32 [%own+?], 1;", ["0", "4"], FaultKind::OutOfBounds, "thread 32");
    block_of(1).expect("st.global.u32 [%out+?], 1;", ["4", "2"], FaultKind::Misaligned, "kernel test");
    block_of(1).expect("st.shared.u32 [%smem+?], 1;", ["16380", "16384"], FaultKind::OutOfBounds, "shared address");
}

#[test]
fn an_unknown_instruction_or_modifier_is_an_error() {
    block_of(1).expect("? %r1, %r0, 1;", ["add.s32", "sad.s32"], FaultKind::InvalidPtx, "sad.s32");
    block_of(1).expect("add?.s32 %r1, %r0, 1;", ["", ".sat"], FaultKind::InvalidPtx, "add.sat.s32");
}

#[test]
fn unwritten_memory_is_poisoned() {
    let out = block_of(1).run("ld.shared.u32 %r1, [%smem]; st.global.u32 [%out], %r1;").unwrap().out;
    assert!(out.iter().all(|&word| f32::from_bits(word).is_nan()));
}

#[test]
fn shared_memory_races_are_found_between_warps_and_between_lanes() {
    let body = "@%first st.shared.u32 [%smem], 7; ? ld.shared.u32 %r1, [%smem];";
    block_of(64).expect(body, ["bar.sync 0;", "bar.warp.sync -1;"], FaultKind::Race, "0x400");
    block_of(32).expect(body, ["bar.warp.sync -1;", ""], FaultKind::Race, "st.shared");
}

#[test]
fn an_asynchronous_copy_needs_its_wait() {
    let body = "cp.async.cg.shared.global [%smem], [%out], 16; cp.async.commit_group; cp.async.wait_group ?; ld.shared.u32 %r1, [%smem];";
    block_of(1).expect(body, ["0", "1"], FaultKind::Race, "cp.async");
}

#[test]
fn wgmma_needs_its_fences_and_its_wait() {
    block_of(128).expect(&format!("? {WGMMA} {COMMIT} {WAIT}"), [FENCE, ""], FaultKind::Undefined, "wgmma.fence");
    block_of(128).expect(
        &format!("{FENCE} {WGMMA} {COMMIT} ? add.f32 %r1, %r4, %r4; {WAIT}"),
        [WAIT, ""],
        FaultKind::Undefined,
        "in flight",
    );
    block_of(128).expect(
        &format!("{FENCE} {WGMMA} {COMMIT} ?"),
        [WAIT, ""],
        FaultKind::Undefined,
        "exits with a wgmma",
    );
    let after_a_store = format!("@%first st.shared.u32 [%smem], 0; ? bar.sync 0; {FENCE} {WGMMA} {COMMIT} {WAIT}");
    block_of(128).expect(&after_a_store, ["fence.proxy.async;", ""], FaultKind::Race, "fence.proxy.async");
}

#[test]
fn wgmma_needs_a_proxy_fence_after_a_copy_has_landed() {
    let copy = "@%first cp.async.cg.shared.global [%smem], [%zeros], 16;";
    let orders = ["cp.async.wait_all; fence.proxy.async;", "fence.proxy.async; cp.async.wait_all;"];
    let body = format!("{copy} ? bar.sync 0; {FENCE} {WGMMA} {COMMIT} {WAIT}");
    block_of(128).expect(&body, orders, FaultKind::Race, "fence.proxy.async");
}

#[test]
fn a_wrong_count_or_phase_is_a_deadlock_that_describes_the_barrier() {
    let wait = |count, bytes, parity| {
        format!(
            "mbarrier.init.shared.b64 [%smem], {count}; mbarrier.arrive.expect_tx.shared.b64 _, [%smem], {bytes};
            retry: mbarrier.try_wait.parity.shared.b64 %p, [%smem], {parity}; @!%p bra retry;"
        )
    };
    block_of(1).expect(&wait("?", "0", "0"), ["1", "2"], FaultKind::Deadlock, "lacks 1 of 2 arrivals");
    block_of(1).expect(&wait("1", "?", "0"), ["0", "16"], FaultKind::Deadlock, "16 bytes");
    block_of(1).expect(&wait("1", "0", "?"), ["0", "1"], FaultKind::Deadlock, "phase 1");
}

#[test]
fn an_aligned_instruction_must_not_diverge() {
    block_of(32).expect("? bar.sync 0;", ["", "@%first"], FaultKind::Undefined, "divergent");
}

#[test]
fn a_register_budget_must_add_up() {
    let body =
        "setp.lt.u32 %p, %r0, 128; @%p setmaxnreg.dec.sync.aligned.u32 40; @!%p setmaxnreg.inc.sync.aligned.u32 ?;";
    block_of(384).expect(body, ["232", "240"], FaultKind::Deadlock, "setmaxnreg");
}

#[test]
fn the_drivers_limits_hold() {
    assert_eq!(block_of(416).run("").unwrap_err().kind, FaultKind::InvalidValue);
    let good = TensorMap {
        base: 256,
        rank: 2,
        data_type: 6,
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
        block_of(32).run(&format!("shl.b32 %r1, %tid4, {shift}; add.u32 %r1, %r1, %smem; st.shared.u32 [%r1], 0;"))
    };
    assert_eq!([0, 1, 5].map(|shift| strided(shift).unwrap().profile.bank_conflicts.values().sum::<u64>()), [0, 1, 31]);
    let written =
        |body| block_of(32).run(body).unwrap().profile.sectors.values().map(|sectors| sectors.written).sum::<u64>();
    assert_eq!(
        [written("st.global.u32 [%own], 0;"), written("st.global.u16 [%own], 0; st.global.u16 [%own+2], 0;")],
        [4, 8]
    );
}

#[test]
fn the_trace_sees_branches_guards_and_addresses_but_not_selects() {
    let differs = |body: &str| {
        let [a, b] = [0, 1].map(|secret| {
            block_of(1).run(&format!("mov.u32 %r1, {secret}; setp.eq.u32 %p, %r1, 0; {body}")).unwrap().profile.trace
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
    block_of(32).expect(body, ["", ".nc"], FaultKind::InvalidValue, "ld.global.nc");
}

#[test]
fn a_launch_that_starts_early_waits_before_it_reads_or_lets_the_next_start() {
    let early = Test { starts_early: true, ..block_of(32) };
    for body in ["? ld.global.u32 %r1, [%out];", "? griddepcontrol.launch_dependents; griddepcontrol.wait;"] {
        early.expect(body, ["griddepcontrol.wait;", ""], FaultKind::Race, "before griddepcontrol.wait");
        block_of(32).run(&body.replace('?', "")).unwrap();
    }
}

#[test]
fn a_wgmma_of_eight_columns_needs_room_for_sixteen() {
    // B is moved by 14 or 15 KiB, of the 16 that there are. Eight of its columns take one.
    let body = format!("add.s64 %a1, %d, ?; {FENCE} {} {COMMIT} {WAIT}", WGMMA.replace("%d, %d", "%d, %a1"));
    block_of(128).expect(&body, ["896", "960"], FaultKind::OutOfBounds, "N=8");
}
