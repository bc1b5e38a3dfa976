//! Bad lengths and indices, which a GPU finds only while it runs. Any later call on that GPU hears of them, so these tests
//! take turns.

mod common;

use std::sync::{Mutex, MutexGuard, PoisonError};

use common::{devices, mistake, normal, table};
use flashcore_api::{
    Attention, AttentionInputs, CacheUpdate, DType, Error, Graph, GroupedInputs, GroupedMatmul, Layout, Mistake,
    PlanCache, Result, Rotary, Tensor,
};

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether each row of `width` values is NaN. No row may be partly so.
fn nan_rows(tensor: &Tensor, width: usize) -> Vec<bool> {
    let values = tensor.to_f32().unwrap();
    assert!(values.chunks(width).all(|row| row.iter().all(|x| x.is_nan()) || row.iter().all(|x| x.is_normal())));
    values.chunks(width).map(|row| row[0].is_nan()).collect()
}

#[track_caller]
fn earlier_mistake(result: Result<()>) -> (Mistake, &'static str) {
    match result.unwrap_err() {
        Error::EarlierCall(cause) => mistake::<()>(Err(*cause)),
        other => panic!("{other}"),
    }
}

#[test]
fn a_bad_page_or_length_makes_its_sequence_alone_nan_and_is_reported_once() {
    let _turn = turn();
    for device in devices() {
        let q = normal(&device, 1, &[2, 4, 1, 64]);
        let cache = normal(&device, 2, &[4, 8, 2, 64]);
        for (pages, lengths, culprit) in [
            ([0, 1, 2, 4], [16, 9], "page_table"),
            ([0, 1, -1, 3], [16, 1], "page_table"),
            ([0, 1, 2, 3], [16, 17], "kv_lens"),
        ] {
            let (pages, lengths) = (table(&device, &pages, &[2, 2]), table(&device, &lengths, &[2]));
            let inputs = AttentionInputs::new(&q, &cache, &cache).kv_lens(&lengths).page_table(&pages);
            let plan = Attention::new().plan(&device, inputs).unwrap();
            let mut out = plan.new_output(inputs).unwrap().out;
            let ran = plan.run(&device.default_stream(), inputs, &mut out, None);
            let message = ran.and_then(|()| plan.check()).unwrap_err().to_string();
            assert!(message.starts_with(culprit) && message.ends_with("sequence 1"), "{message}");
            plan.check().unwrap();
            assert!(!device.is_cuda() || nan_rows(&out, 256) == [false, true]);
        }
    }
}

#[test]
fn a_bad_page_in_one_part_of_a_split_spoils_all_of_its_sequence() {
    let _turn = turn();
    for gpu in devices().into_iter().skip(1).step_by(2) {
        let q = normal(&gpu, 1, &[2, 4, 1, 64]);
        let cache = normal(&gpu, 2, &[4, 16, 1, 64]);
        let mut entries = [1; 2 * 128];
        entries[128 + 77] = 4;
        let pages = table(&gpu, &entries, &[2, 128]);
        let lengths = table(&gpu, &[100, 2048], &[2]);
        let inputs = AttentionInputs::new(&q, &cache, &cache).kv_lens(&lengths).page_table(&pages);
        let plan = Attention::new().plan(&gpu, inputs).unwrap();
        let mut result = plan.new_output(inputs).unwrap();
        plan.run(&gpu.default_stream(), inputs, &mut result.out, Some(result.lse.view_mut())).unwrap();
        assert!(plan.check().unwrap_err().to_string().ends_with("sequence 1"));
        assert_eq!(nan_rows(&result.out, 256), [false, true]);
        assert_eq!(nan_rows(&result.lse, 4), [false, true]);
    }
}

#[test]
fn the_next_call_on_the_gpu_reports_a_fault_from_any_thread() {
    let _turn = turn();
    let gpu = devices().remove(1);
    let stream = gpu.new_stream().unwrap();
    let x = normal(&gpu, 1, &[1, 2, 8, 64]);
    let too_long = table(&gpu, &[9], &[1]);
    let bad = AttentionInputs::new(&x, &x, &x).kv_lens(&too_long);
    let plan = Attention::new().plan(&gpu, bad).unwrap();
    let mut out = plan.new_output(bad).unwrap().out;
    let graph = Graph::capture(&stream, || plan.run(&stream, bad, &mut out, None)).unwrap();
    let nothing = Graph::capture(&stream, || Ok::<(), Error>(())).unwrap();
    let new_out = || Tensor::zeros(&gpu, DType::F16, x.shape());
    let other_plan = Attention::new().plan(&gpu, (&x, &x, &x)).unwrap();
    let later_calls: [&(dyn Fn() -> Result<()> + Sync); 4] = [
        &|| other_plan.run(&stream, (&x, &x, &x), &mut new_out()?, None),
        &|| PlanCache::new().attention(&Attention::new(), &stream, (&x, &x, &x), &mut new_out()?, None),
        &|| Attention::new().run(&gpu, (&x, &x, &x)).map(drop),
        &|| nothing.launch(&stream),
    ];
    for call in later_calls {
        graph.launch(&stream).unwrap();
        stream.synchronize().unwrap();
        let heard = std::thread::scope(|scope| scope.spawn(call).join().unwrap());
        assert_eq!(earlier_mistake(heard), (Mistake::Index, "kv_lens"));
        call().unwrap();
    }
    // A call that waits keeps its fault to itself.
    assert_eq!(mistake(Attention::new().run(&gpu, bad)), (Mistake::Index, "kv_lens"));
    plan.check().unwrap();
}

#[test]
fn an_append_counts_its_keys_and_spoils_the_query_of_a_bad_length_or_position() {
    const ROOM: usize = 8;
    let _turn = turn();
    for device in devices() {
        let token = normal(&device, 1, &[2, 1, 2, 16]);
        let angles = normal(&device, 2, &[6, 8]);
        let plans = PlanCache::new();
        for (second, culprit) in [(4, None), (5, Some("rotary")), (7, Some("kv_lens")), (-1, Some("kv_lens"))] {
            let old_lens = table(&device, &[0, second], &[2]);
            let mut new_lens = table(&device, &[0, 0], &[2]);
            let mut cache = Tensor::zeros(&device, DType::F16, &[2, 1, ROOM, 16]).unwrap();
            let mut rotated = Tensor::zeros(&device, DType::F16, token.shape()).unwrap();
            let update = CacheUpdate::latent(&token, &mut cache, &old_lens)
                .new_lens(&mut new_lens)
                .rotary(Rotary::new(&angles, &angles))
                .queries(&token, &mut rotated);
            let outcome = plans.append(Layout::Bhsd, &device.default_stream(), update).and_then(|()| plans.check());
            let Some(culprit) = culprit else {
                outcome.unwrap();
                assert_eq!(new_lens.to_vec::<i32>().unwrap(), [2, 6]);
                let cache = cache.to_f32().unwrap();
                assert_eq!([&cache[..32], &cache[(ROOM + 4) * 16..][..32]].concat(), rotated.to_f32().unwrap());
                continue;
            };
            assert_eq!(mistake(outcome), (Mistake::Index, culprit));
            assert!(!device.is_cuda() || nan_rows(&rotated, 16) == [false, false, culprit == "kv_lens", true]);
        }
    }
}

#[test]
fn a_position_beyond_the_rotary_tables_is_reported() {
    let _turn = turn();
    for device in devices() {
        let k = normal(&device, 1, &[1, 1, 3, 16]);
        let angles = normal(&device, 2, &[40, 8]);
        let length = table(&device, &[7], &[1]);
        let positions = table(&device, &[0, 40, 0], &[1, 3]);
        let mut cache = Tensor::zeros(&device, DType::F16, &[1, 1, 7, 16]).unwrap();
        let rotary = Rotary::new(&angles, &angles).positions(&positions);
        let plans = PlanCache::new();
        let update = CacheUpdate::latent(&k, &mut cache, &length).rotary(rotary);
        let appended = plans.append(Layout::Bhsd, &device.default_stream(), update);
        assert_eq!(mistake(appended.and_then(|()| plans.check())), (Mistake::Index, "rotary"));
    }
}

#[test]
fn bad_pairs_of_pages_are_reported() {
    let _turn = turn();
    for device in devices() {
        let plans = PlanCache::new();
        let mut cache = normal(&device, 1, &[4, 8]);
        for pairs in [[0, 4, -1, -1], [-2, 1, -1, -1], [0, 1, 1, 0], [0, 2, 1, 2]] {
            let copied = plans.copy_pages(&device.default_stream(), &mut cache, &table(&device, &pairs, &[2, 2]));
            assert_eq!(mistake(copied.and_then(|()| plans.check())), (Mistake::Index, "pairs"));
        }
    }
}

#[test]
fn a_bad_offset_or_row_makes_a_grouped_product_nan() {
    let _turn = turn();
    for gpu in devices().into_iter().skip(1).step_by(2) {
        let tokens = normal(&gpu, 1, &[3, 64]);
        let experts = normal(&gpu, 2, &[2, 64, 64]);
        for (ends, rows, dtype, culprit) in
            [([2, 1], [0, 1, 2], DType::F32, "offsets"), ([1, 3], [0, 3, 2], DType::F16, "gather")]
        {
            let (ends, rows) = (table(&gpu, &ends, &[2]), table(&gpu, &rows, &[3]));
            let inputs = GroupedInputs::new(&tokens, &experts, &ends).gather(&rows);
            let plan = GroupedMatmul::new().out_dtype(dtype).plan(&gpu, inputs).unwrap();
            let mut out = Tensor::zeros(&gpu, dtype, &[3, 64]).unwrap();
            plan.run(&gpu.default_stream(), inputs, &mut out).unwrap();
            assert_eq!(mistake(plan.check()), (Mistake::Index, culprit));
            assert_eq!(nan_rows(&out, 64), [true; 3]);
        }
    }
}
