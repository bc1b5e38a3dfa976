//! Blocks that wait for each other through global memory.

mod harness;

use flashcore_emulator::FaultKind;

use self::harness::{SCHEDULES, Test, block_of, grid_of};

/// Waits until the first word of `%zeros` is at least `count`.
fn wait_for(count: &str) -> String {
    format!(
        "spin: nanosleep.u32 20; ld.acquire.gpu.global.u32 %r1, [%zeros]; setp.lt.u32 %p, %r1, {count}; @%p bra spin;"
    )
}

const COUNT: &str = "red.release.gpu.global.add.u32 [%zeros], 1;";

/// Each of the four SMs holds one block.
fn large_blocks(blocks: u32) -> Test {
    Test { shared_bytes: 200 << 10, ..grid_of(blocks, 1) }
}

#[test]
fn a_spinning_lane_lets_other_lanes_and_warps_run() {
    let body = format!("@!%first bra others; {} ret; others: {COUNT}", wait_for("?"));
    block_of(64).expect(&body, ["63", "64"], FaultKind::Deadlock, "stays 63");
}

#[test]
fn a_barrier_over_the_grid_needs_every_block_resident() {
    let body = format!("@!%first ret; {COUNT} {}", wait_for("%nctaid.x"));
    // The most blocks that fit: by shared memory, by the 168 registers that the bounds allow, and by both.
    let two_by_memory = Test { shared_bytes: 113 << 10, ..grid_of(8, 1) };
    for fitting in [large_blocks(4), grid_of(12, 128), two_by_memory] {
        for schedule in SCHEDULES {
            fitting.run_on(schedule, &body).unwrap();
            let crowded = Test { blocks: fitting.blocks + 1, ..fitting };
            let fault = crowded.run_on(schedule, &body).unwrap_err();
            assert!(fault.kind == FaultKind::Deadlock && fault.message.contains("1 cannot start"), "{fault}");
        }
    }
}

#[test]
fn turns_go_by_ticket_and_not_by_the_blocks_index() {
    let body = format!("? {} {COUNT}", wait_for("%r2"));
    let turns = ["atom.global.add.u32 %r2, [%zeros+4], 1;", "mov.u32 %r2, %block;"];
    large_blocks(16).expect(&body, turns, FaultKind::Deadlock, "ld.acquire.gpu.global.u32");
}

#[test]
fn other_peoples_kernels_may_count_on_low_blocks_starting_first() {
    let foreign = Test { strict: false, ..large_blocks(16) };
    assert_eq!(foreign.run(&format!("{} {COUNT}", wait_for("%block"))).unwrap().zeros[0], 16);
}

#[test]
fn a_lock_that_is_never_freed_is_a_deadlock() {
    let body = "spin: atom.acquire.gpu.global.cas.b32 %r1, [%zeros], 0, 1; setp.ne.u32 %p, %r1, 0; @%p bra spin; ?";
    grid_of(3, 1).expect(body, ["st.release.gpu.global.u32 [%zeros], 0;", ""], FaultKind::Deadlock, "stays 1");
}

#[test]
fn barriers_inside_a_spin_do_not_hide_a_deadlock() {
    let body = format!(
        "@%first {COUNT}
        spin: @%first ld.acquire.gpu.global.u32 %r1, [%zeros]; @%first st.shared.u32 [%smem], %r1;
        bar.sync 0; ld.shared.u32 %r1, [%smem]; bar.sync 0; setp.lt.u32 %p, %r1, ?; @%p bra spin;"
    );
    grid_of(2, 64).expect(&body, ["2", "3"], FaultKind::Deadlock, "stays 2");
}

#[test]
fn a_poll_may_give_up() {
    let body = "mov.u32 %r2, 0;
        spin: ld.relaxed.gpu.global.u32 %r1, [%zeros]; add.u32 %r2, %r2, %r1; add.u32 %r2, %r2, 1;
        setp.lt.u32 %p, %r2, 1000; @%p bra spin; st.global.u32 [%out], %r2;";
    assert_eq!(block_of(1).run(body).unwrap().out[0], 1000);
}
