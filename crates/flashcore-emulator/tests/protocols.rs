//! The ways in which blocks add to one sum in a fixed order. Each passes, and every mutant of it is reported.

mod harness;

use self::harness::{SCHEDULES, Test, grid_of};

/// Turn `t` adds `t` to each of 32 floats in `%out`.
const TURNS: u32 = 14;
/// Into `%r1`.
const DRAW_TURN: &str = "atom.global.add.u32 %r1, [%zeros+4], 1;";
/// Leaves `%q` true in the first turn, which does not wait.
const WAIT_FOR_TURN: &str = "setp.eq.u32 %q, %r1, 0; @%q bra mine;
    spin: ld.acquire.gpu.global.u32 %r3, [%zeros]; setp.lt.u32 %p, %r3, %r1; @%p bra spin;
    mine:";
const END_TURN: &str = "red.release.gpu.global.add.u32 [%zeros], 1;";

fn passes_and_no_mutant_does(test: Test, body: &str, mutant_count: usize) {
    let sum = (0..TURNS).sum::<u32>() as f32;
    for schedule in SCHEDULES {
        let finished = test.run_on(schedule, body).unwrap_or_else(|fault| panic!("{fault}"));
        assert_eq!(finished.out[..32], [sum.to_bits(); 32]);
    }
    let mutations = test.run(body).unwrap().profile.mutations;
    assert_eq!(mutations.len(), mutant_count, "{mutations:#?}");
    for mutation in mutations {
        let is_reported = SCHEDULES.iter().any(|&schedule| test.run_mutant(schedule, body, &mutation).is_err());
        assert!(is_reported, "{mutation:?} survives");
    }
}

/// Six persistent blocks, of which the GPU holds four.
fn persistent() -> Test {
    Test { shared_bytes: 200 << 10, ..grid_of(6, 64) }
}

#[test]
fn one_lane_adds_a_tile_by_a_bulk_reduction_in_its_turn() {
    let full = "[%smem+256]";
    let empty = "[%smem+264]";
    let turn = "[%smem+272]";
    // Warp 0 draws the turns and fills the tile. Thread 32 adds it. `%r10` is the parity of a block's round.
    let body = format!(
        "@%first mbarrier.init.shared.b64 {full}, 32;
        @%first mbarrier.init.shared.b64 {empty}, 1;
        bar.sync 0;
        mov.u32 %r10, 0; setp.gt.u32 %p, %r0, 32; @%p ret; setp.eq.u32 %p, %r0, 32; @%p bra add;

        fill: @%first {DRAW_TURN} shfl.sync.idx.b32 %r1, %r1, 0, 31, -1;
        xor.b32 %r10, %r10, 1;
        emptied: mbarrier.try_wait.parity.shared.b64 %p, {empty}, %r10; @!%p bra emptied;
        cvt.rn.f32.u32 %r2, %r1; add.u32 %r4, %smem, %tid4; st.shared.f32 [%r4], %r2; @%first st.shared.u32 {turn}, %r1;
        fence.proxy.async.shared::cta;
        mbarrier.arrive.shared.b64 _, {full};
        setp.lt.u32 %p, %r1, {TURNS}; @%p bra fill; ret;

        add: mbarrier.try_wait.parity.shared.b64 %p, {full}, %r10; @!%p bra add;
        xor.b32 %r10, %r10, 1; ld.shared.u32 %r1, {turn}; setp.ge.u32 %p, %r1, {TURNS}; @%p ret;
        {WAIT_FOR_TURN}
        fence.proxy.async.global;
        @%q cp.async.bulk.global.shared::cta.bulk_group [%out], [%smem], 128;
        @!%q cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%out], [%smem], 128;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;
        mbarrier.arrive.shared.b64 _, {empty};
        cp.async.bulk.wait_group 0;
        fence.proxy.async.global;
        {END_TURN}
        bra add;"
    );
    passes_and_no_mutant_does(persistent(), &body, 28);
}

#[test]
fn a_block_loads_adds_and_stores_between_barriers_in_its_turn() {
    let body = format!(
        "next: @!%first bra drawn;
        {DRAW_TURN} st.shared.u32 [%smem], %r1; setp.ge.u32 %p, %r1, {TURNS}; @%p bra drawn;
        {WAIT_FOR_TURN}
        drawn: bar.sync 0;
        ld.shared.u32 %r1, [%smem]; setp.ge.u32 %p, %r1, {TURNS}; @%p ret;
        mov.f32 %r5, 0f00000000; setp.ne.u32 %p, %r1, 0; @%p ld.global.cg.f32 %r5, [%own];
        cvt.rn.f32.u32 %r2, %r1; add.f32 %r5, %r5, %r2; st.global.f32 [%own], %r5;
        bar.sync 0;
        setp.eq.u32 %p, %r0, 33; @%p {END_TURN}
        bra next;"
    );
    passes_and_no_mutant_does(persistent(), &body, 8);
}

/// Each block leaves its part, and lane 0 counts it by `arrive`, which gives the count so far in `%r1`.
fn last_to_arrive_adds(arrive: &str) -> String {
    format!(
        "cvt.u64.u32 %a1, %tid4; add.u64 %a1, %a1, %zeros; mad.wide.u32 %a2, %block, 128, %a1;
        cvt.rn.f32.u32 %r2, %block; st.global.f32 [%a2+128], %r2;
        bar.warp.sync -1;
        @!%first bra counted;
        {arrive}
        counted: shfl.sync.idx.b32 %r1, %r1, 0, 31, -1;
        bar.warp.sync -1;
        add.u32 %r1, %r1, 1; setp.ne.u32 %p, %r1, {TURNS}; @%p ret;
        mov.f32 %r5, 0f00000000;
        part: mad.wide.u32 %a2, %r1, 128, %a1; ld.global.cg.f32 %r2, [%a2]; add.f32 %r5, %r5, %r2;
        sub.u32 %r1, %r1, 1; setp.ne.u32 %p, %r1, 0; @%p bra part;
        st.global.f32 [%own], %r5;"
    )
}

#[test]
fn the_last_warp_to_arrive_adds_all_the_parts() {
    let body = last_to_arrive_adds("atom.acq_rel.gpu.global.add.u32 %r1, [%zeros], 1;");
    passes_and_no_mutant_does(grid_of(TURNS, 32), &body, 5);
}

#[test]
fn fences_can_stand_in_for_release_and_acquire() {
    let body = last_to_arrive_adds("membar.gl;\natom.global.add.u32 %r1, [%zeros], 1;\nfence.acq_rel.gpu;");
    passes_and_no_mutant_does(grid_of(TURNS, 32), &body, 6);
}
