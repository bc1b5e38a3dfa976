//! Each kind of race through global memory, beside the nearest program that is right.

mod harness;

use flashcore_emulator::FaultKind::Race;

use self::harness::{SCHEDULES, Test, block_of, grid_of};

const WRITE: &str = "st.global.u32 [%out], 7;";
const READ: &str = "ld.global.u32 %r5, [%out];";
const SIGNAL: &str = "st.release.gpu.global.u32 [%zeros], 1;";
const BULK_WRITE: &str = "st.shared.u32 [%smem], 7; fence.proxy.async.shared::cta;
    cp.async.bulk.global.shared::cta.bulk_group [%out], [%smem], 16; cp.async.bulk.commit_group;";
const BULK_READ: &str = "
    mbarrier.init.shared.b64 [%smem+64], 1; fence.proxy.async.shared::cta;
    mbarrier.arrive.expect_tx.shared.b64 _, [%smem+64], 16;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%smem], [%out], 16, [%smem+64];";
const LANDED: &str = "landed: mbarrier.try_wait.parity.shared.b64 %p, [%smem+64], 0; @!%p bra landed;";

/// Waits for `count` in the first word of `%zeros`, with a load of these semantics.
fn wait_by(semantics: &str, count: u32) -> String {
    format!("{{ spin: ld.{semantics}.global.u32 %r1, [%zeros]; setp.lt.u32 %p, %r1, {count}; @%p bra spin; }}")
}

fn wait() -> String {
    wait_by("acquire.gpu", 1)
}

/// A part for each block.
fn roles(parts: &[&str]) -> String {
    let mut body = String::new();
    for (block, part) in parts.iter().enumerate() {
        body += &format!("setp.ne.u32 %q, %block, {block}; @%q bra after{block};\n{part} ret;\nafter{block}:\n");
    }
    body
}

fn pair() -> Test {
    grid_of(2, 1)
}

#[test]
fn a_race_between_blocks_names_both_sides() {
    let fault = pair().run(&roles(&[WRITE, READ])).unwrap_err();
    assert_eq!(fault.kind, Race);
    for part in
        ["Write by block [0, 0, 0]: st.global.u32 < test.cu:2", "block [1, 0, 0] thread 0", "ld.global.u32 < test.cu:5"]
    {
        assert!(fault.message.contains(part), "{fault}");
    }
}

#[test]
fn neighbouring_bytes_do_not_race() {
    let body = roles(&["st.global.u16 [%out], 1;", "st.global.u8 [%out+?], 1;"]);
    pair().expect(&body, ["2", "1"], Race, "not ordered after the Write");
}

#[test]
fn a_write_races_with_a_read_that_came_first() {
    let readers = [READ, "cp.async.cg.shared.global [%smem], [%out], 16; cp.async.wait_all;"];
    for reader in readers {
        let body = roles(&[&format!("{reader} {SIGNAL}"), &format!("{} {WRITE}", wait_by("?.gpu", 1))]);
        pair().expect(&body, ["acquire", "relaxed"], Race, "not ordered after the Read");
    }
}

#[test]
fn an_update_in_place_happens_once() {
    let body = "red.global.add.u32 [%zeros+16], 1; ld.global.u32 %r1, [%zeros]; add.u32 %r1, %r1, 1;
        st.global.u32 [%zeros], %r1; ld.global.u32 %r1, [%out]; sub.u32 %r1, %r1, 1; st.global.u32 [%out], %r1;";
    let finished = block_of(1).run(body).unwrap();
    assert_eq!([finished.zeros[0], finished.zeros[4], finished.out[0]], [1, 1, u32::MAX - 1]);
}

#[test]
fn warps_and_lanes_of_one_block_race_too() {
    let body = format!("@%first {WRITE} ? {READ}");
    block_of(64).expect(&body, ["bar.sync 0;", "bar.warp.sync -1;"], Race, "st.global");
    block_of(32).expect(&body, ["bar.warp.sync -1;", ""], Race, "st.global");
}

#[test]
fn fences_order_relaxed_accesses() {
    let body = |before: &str, after: &str| {
        let writer = format!("{WRITE} {before} st.relaxed.gpu.global.u32 [%zeros], 1;");
        roles(&[&writer, &format!("{} {after} {READ}", wait_by("volatile", 1))])
    };
    pair().expect(&body("?", "membar.gl;"), ["fence.release.gpu;", "fence.acquire.gpu;"], Race, "st.global");
    pair().expect(&body("fence.sc.gpu;", "?"), ["fence.acq_rel.gpu;", "membar.cta;"], Race, "st.global");
}

#[test]
fn a_release_covers_only_what_came_before_it() {
    let body = roles(&["?", &format!("{} {READ}", wait())]);
    pair().expect(&body, [&format!("{WRITE} {SIGNAL}"), &format!("{SIGNAL} {WRITE}")], Race, "not ordered after");
}

#[test]
fn atomics_continue_a_release_sequence_and_stores_end_it() {
    let middle = format!("{} ?.relaxed.gpu.global.u32 [%zeros], 2;", wait_by("relaxed.gpu", 1));
    // The reader acquires only once the count is 2, so that it never sees the release itself.
    let reader = format!("{} {} {READ}", wait_by("relaxed.gpu", 2), wait_by("acquire.gpu", 2));
    let body = roles(&[&format!("{WRITE} {SIGNAL}"), &middle, &reader]);
    grid_of(3, 1).expect(&body, ["red.max", "st"], Race, "st.global");
}

#[test]
fn atomics_need_no_order_among_themselves_within_their_scope() {
    let body = "atom.?.global.max.u32 %r1, [%zeros], %r0;";
    grid_of(3, 64).expect(body, ["gpu", "cta"], Race, "Atomic");
    block_of(64).run(&body.replace('?', "cta")).unwrap();
    let zeroes_its_own_counter = roles(&["? red.global.add.u32 [%zeros], 1;", "red.global.add.u32 [%zeros], 1;"]);
    pair().expect(&zeroes_its_own_counter, ["", "st.global.u32 [%zeros], 0;"], Race, "st.global");
}

#[test]
fn blocks_may_collide_only_in_a_launch_that_reports_bad_input() {
    let body = "st.global.u32 [%out], %block; atom.global.max.u32 %r1, ?;";
    for no_report in ["[%fault], 0", "[%zeros], 1"] {
        pair().expect(body, ["[%fault], 1", no_report], Race, "st.global");
    }
}

#[test]
fn the_last_ticket_may_reset_its_counter() {
    let body = "atom.global.add.u32 %r1, [%zeros], 1; setp.eq.u32 %p, %r1, ?; @%p st.global.u32 [%zeros], 0;";
    grid_of(5, 1).expect(body, ["4", "3"], Race, "st.global");
}

#[test]
fn unordered_sums_of_floats_are_for_other_peoples_kernels() {
    let sums = [
        "red.global.add.f32 [%zeros], 0f3F800000;",
        "red.shared.add.f32 [%smem], 0f3F800000;",
        "@%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%zeros], [%smem], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
    ];
    for sum in sums {
        for schedule in SCHEDULES {
            block_of(1).run_on(schedule, &sum.repeat(2)).unwrap();
            Test { strict: false, ..grid_of(2, 2) }.run_on(schedule, sum).unwrap();
            let fault = grid_of(2, 2).run_on(schedule, sum).unwrap_err();
            assert!(fault.kind == Race && fault.message.contains("depend on timing"), "{fault}");
        }
    }
}

#[test]
fn other_peoples_kernels_may_store_one_value_twice() {
    let body = roles(&[WRITE, "st.global.u32 [%out], ?;"]);
    Test { strict: false, ..pair() }.expect(&body, ["7", "8"], Race, "st.global");
    assert_eq!(pair().run(&body.replace('?', "7")).unwrap_err().kind, Race);
}

#[test]
fn a_bulk_write_is_over_only_after_the_full_wait() {
    let waits = ["", ".read"];
    block_of(1).expect(&format!("{BULK_WRITE} cp.async.bulk.wait_group? 0; {READ}"), waits, Race, "without .read");
    let writer = format!("{BULK_WRITE} cp.async.bulk.wait_group? 0; {SIGNAL}");
    let foreign = Test { strict: false, ..pair() };
    foreign.expect(&roles(&[&writer, &format!("{} {READ}", wait())]), waits, Race, "cp.async.bulk");
}

#[test]
fn a_bulk_read_needs_a_proxy_fence_on_either_side() {
    let fences = ["fence.proxy.async.global;", "fence.proxy.async.shared::cta;"];
    for [before, after] in [["?", ""], ["", "?"]] {
        let body = roles(&[&format!("{WRITE} {before} {SIGNAL}"), &format!("{} {after} {BULK_READ} {LANDED}", wait())]);
        pair().expect(&body, fences, Race, "no fence.proxy.async.global");
    }
}

#[test]
fn a_bulk_read_lasts_until_its_barrier_is_waited_for() {
    block_of(1).expect(&format!("{BULK_READ} ? {WRITE} {{ {LANDED} }}"), [LANDED, ""], Race, "Read by");
}

#[test]
fn a_non_coherent_load_may_not_read_what_the_launch_wrote() {
    block_of(1).expect(&format!("{WRITE} ld.global.?.u32 %r5, [%out];"), ["cg", "nc"], Race, "ld.global.nc");
}
