//! What atomics, bulk copies and other instructions that few kernels use compute, and what they refuse.

mod harness;

use flashcore_emulator::FaultKind;

use self::harness::block_of;

const ONE: &str = "0f3F800000";
const FINISH_STORES: &str = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";

fn floats(words: &[u32]) -> Vec<f32> {
    words.iter().map(|&word| f32::from_bits(word)).collect()
}

#[test]
fn integer_atomics_have_their_types_width_and_sign() {
    let body = "
        red.release.gpu.global.add.u64 [%zeros], 0xffffffff; red.global.add.u64 [%zeros], 1;
        red.relaxed.gpu.global.max.u64 [%zeros+8], -1; red.global.max.u64 [%zeros+8], 1;
        red.global.max.s32 [%zeros+16], -1;
        red.global.or.b64 [%zeros+24], 0x100000004; atom.acq_rel.gpu.global.or.b32 %r1, [%zeros+24], 1;
        atom.global.cas.b32 %r2, [%zeros+32], 1, 7; atom.global.cas.b32 %r2, [%zeros+36], 0, 7;
        st.global.u32 [%out], %r1;";
    let finished = block_of(1).run(body).unwrap();
    assert_eq!(finished.zeros[..10], [0, 1, u32::MAX, u32::MAX, 0, 0, 5, 1, 0, 7]);
    assert_eq!(finished.out[0], 4);
}

#[test]
fn vector_atomics_add_each_element_and_flush_subnormals() {
    let body = format!(
        "mov.f32 %r1, {ONE}; mov.f32 %r2, 0f40000000; mov.b32 %r3, 1;
        red.global.add.v4.f32 [%zeros], {{%r1, %r2, %r3, %r1}};
        atom.global.add.v2.f32 {{%r4, %r5}}, [%zeros], {{%r2, %r2}};
        st.global.v2.f32 [%out], {{%r4, %r5}};"
    );
    let finished = block_of(1).run(&body).unwrap();
    assert_eq!(floats(&finished.zeros[..5]), [3.0, 4.0, 0.0, 1.0, 0.0]);
    assert_eq!(floats(&finished.out[..2]), [1.0, 2.0]);
    let body = "red.global.add.v4.f32 [%zeros+?], {%r0, %r0, %r0, %r0};";
    block_of(1).expect(body, ["16", "8"], FaultKind::Misaligned, "16 bytes");
    block_of(1).expect("red.global.add.v2.? [%zeros], {%r0, %r0};", ["f32", "u32"], FaultKind::InvalidPtx, "f32");
}

#[test]
fn linear_bulk_copies_load_store_and_add() {
    let body = format!(
        "mbarrier.init.shared.b64 [%smem+64], 1; fence.proxy.async;
        mbarrier.arrive.expect_tx.shared.b64 %a1, [%smem+64], 32;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint \
            [%smem], [%zeros], 32, [%smem+64], %d;
        retry: mbarrier.try_wait.shared.b64 %p, [%smem+64], %a1; @!%p bra retry;
        st.shared.f32 [%smem+20], {ONE}; fence.proxy.async;
        cp.async.bulk.global.shared::cta.bulk_group [%out+16], [%smem], 32; {FINISH_STORES}
        cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%out+32], [%smem+16], 16; {FINISH_STORES}"
    );
    let out = block_of(1).run(&body).unwrap().out;
    assert_eq!(floats(&out[4..12]), [0.0, 0.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0]);
    assert_eq!([out[3], out[12]], [u32::MAX; 2]);
}

#[test]
fn a_linear_bulk_copy_moves_whole_aligned_pieces() {
    let store = |operands| format!("cp.async.bulk.global.shared::cta.bulk_group {operands}; {FINISH_STORES}");
    let test = block_of(1);
    test.expect(&store("[%out], [%smem], ?"), ["32", "24"], FaultKind::Undefined, "24 bytes");
    test.expect(&store("[%out+?], [%smem], 16"), ["16", "8"], FaultKind::Misaligned, "global address");
    test.expect(&store("[%out], [%smem+?], 16"), ["16", "8"], FaultKind::Misaligned, "shared address");
    test.expect(&store("[%out], [%smem], ?"), ["256", "272"], FaultKind::OutOfBounds, "256-byte allocation");
}

#[test]
fn a_transposed_stmatrix_puts_a_lanes_pair_down_a_column() {
    // Each element holds 64 times its matrix, plus twice its lane, plus its half of the register.
    let body = "
        mad.lo.u32 %r1, %r0, 0x20002, 0x10000; add.u32 %r2, %r1, 0x400040;
        add.u32 %r3, %r2, 0x400040; add.u32 %r4, %r3, 0x400040;
        mad.lo.u32 %r5, %r0, 16, %smem;
        stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%r5], {%r1, %r2, %r3, %r4};
        ld.shared.u32 %r6, [%r5]; st.global.u32 [%own], %r6;";
    let out = block_of(32).run(body).unwrap().out;
    for (row, &first_pair) in (0..32).zip(&out) {
        let first = row / 8 * 64 + row % 8;
        assert_eq!(first_pair, first | (first + 8) << 16);
    }
}

#[test]
fn only_the_nan_form_of_min_keeps_a_nan() {
    let body = format!(
        "min.NaN.f32 %r1, {ONE}, 0f7FC00000; min.f32 %r2, {ONE}, 0f7FC00000; st.global.v2.f32 [%out], {{%r1, %r2}};"
    );
    let out = floats(&block_of(1).run(&body).unwrap().out);
    assert!(out[0].is_nan());
    assert_eq!(out[1], 1.0);
}

#[test]
fn the_relu_form_of_min_is_never_negative() {
    let body = "min.relu.s32 %r1, -3, 8; min.relu.s32 %r2, 5, 8; st.global.v2.u32 [%out], {%r1, %r2};";
    assert_eq!(block_of(1).run(body).unwrap().out[..2], [0, 5]);
}

#[test]
fn lop3_follows_its_truth_table() {
    let body = "
        { .reg .b32 a0, b0; mov.b32 a0, 0x8001ffff; lop3.b32 b0, a0, 0x7fff7fff, 0, 0xc0; mov.b32 %r1, b0; }
        lop3.b32 %r2, 0xf0, 0xcc, 0xaa, 0x6a;
        st.global.v2.u32 [%out], {%r1, %r2};";
    assert_eq!(block_of(1).run(body).unwrap().out[..2], [0x0001_7fff, 0x6a]);
}
