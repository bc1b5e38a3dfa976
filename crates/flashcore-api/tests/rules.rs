//! Users' rules: each operation against Rust's own, the ready-made ones against dense masks, and the refusals.

mod common;
#[path = "../examples/rules/ready_made.rs"]
mod ready_made;

use common::{assert_close, devices, mistake, normal, table};
use flashcore_api::rules::{BlockClasses, Captures, Float, Int, RuleBuilder, Rules};
use flashcore_api::{Attention, AttentionInputs, BackwardInputs, DType, Device, Layout, Mistake, Tensor};

const HEADS: usize = 2;
const TOKENS: usize = 180;
const BLOCK: [usize; 2] = [64, 32];

/// With one key, `lse` is the score: that of head `h` is `values[h]`, at each query.
fn evaluate(device: &Device, rule: &RuleBuilder, values: &[Float], captures: &Captures, queries: usize) -> Vec<f32> {
    let of_head =
        (0..).zip(values).fold(values[0], |others, (head, value)| value.when(rule.head().equals(head), others));
    let attention = Attention::new().rules(rule.build(Some(of_head), None).unwrap());
    let q = Tensor::zeros(device, DType::F32, &[1, values.len(), queries, 8]).unwrap();
    let kv = Tensor::zeros(device, DType::F32, &[1, 1, 1, 8]).unwrap();
    attention.run(device, AttentionInputs::new(&q, &kv, &kv).captures(captures)).unwrap().lse.to_f32().unwrap()
}

/// The CPU, and one GPU.
fn two_devices() -> Vec<Device> {
    devices().into_iter().take(2).collect()
}

#[test]
fn whole_numbers_behave_as_documented() {
    type Case = (for<'b> fn(Int<'b>, Int<'b>) -> Int<'b>, fn(i32, i32) -> i32);
    fn floor_div(x: i32, y: i32) -> i32 {
        if y == 0 { 0 } else { (f64::from(x) / f64::from(y)).floor() as i64 as i32 }
    }
    let cases: [Case; 14] = [
        (|x, y| x + y, i32::wrapping_add),
        (|x, y| x - y, i32::wrapping_sub),
        (|x, y| x * y, i32::wrapping_mul),
        (|x, y| x / y, floor_div),
        (|x, y| x % y, |x, y| if y == 0 { 0 } else { x.wrapping_sub(floor_div(x, y).wrapping_mul(y)) }),
        (|x, _| x / 8, |x, _| x.div_euclid(8)),
        (|x, _| x % 12, |x, _| x.rem_euclid(12)),
        (|x, y| (x & y) | (x ^ 5), |x, y| (x & y) | (x ^ 5)),
        (|x, y| x.min(y), i32::min),
        (|x, y| x.max(y), i32::max),
        (|x, _| (-x).abs(), |x, _| x.wrapping_abs()),
        (|x, y| x.less_than(y).to_int(), |x, y| (x < y).into()),
        (|x, y| (!x.at_most(y) ^ x.equals(0)).to_int(), |x, y| ((x > y) != (x == 0)).into()),
        (|x, y| (x.to_float() / y.to_float()).to_int() / 4096, |x, y| ((x as f32 / y as f32) as i32) >> 12),
    ];
    let numbers = [0, 1, -1, 7, -7, 100, -4096, 16_777_217, i32::MAX, i32::MIN];
    let (xs, ys): (Vec<i32>, Vec<i32>) = numbers.iter().flat_map(|&x| numbers.map(|y| (x, y))).unzip();
    // An f32 holds a remainder exactly, and a prime lets every bit show in it.
    const PRIME: i32 = 1009;
    for device in two_devices() {
        let rule = RuleBuilder::new();
        let x = rule.table(DType::I32, 1).int_at(&[rule.query()]);
        let y = rule.table(DType::I32, 1).int_at(&[rule.query()]);
        let values = cases.map(|(in_rule, _)| (in_rule(x, y) % PRIME).to_float());
        let tables = [&xs, &ys].map(|entries| table(&device, entries, &[entries.len()]));
        let got = evaluate(&device, &rule, &values, &Captures::new().table(&tables[0]).table(&tables[1]), xs.len());
        for (number, (row, (_, in_rust))) in got.chunks(xs.len()).zip(cases).enumerate() {
            for ((got, &x), &y) in row.iter().zip(&xs).zip(&ys) {
                assert_eq!(got.round() as i32, in_rust(x, y).rem_euclid(PRIME), "{device}, case {number}: {x}, {y}");
            }
        }
    }
}

#[test]
fn functions_match_rusts() {
    type Case = (for<'b> fn(Float<'b>) -> Float<'b>, fn(f64) -> f64);
    let cases: [Case; 10] = [
        (|x| x.floor(), f64::floor),
        (|x| x.abs().sqrt(), |x| x.abs().sqrt()),
        (|x| (x / 8.0).exp(), |x| (x / 8.0).exp()),
        (|x| x.abs().ln(), |x| x.abs().ln()),
        (|x| x.tanh(), f64::tanh),
        (|x| x.sigmoid(), |x| 1.0 / (1.0 + (-x).exp())),
        (|x| x.sin(), f64::sin),
        (|x| x.cos(), f64::cos),
        (|x| (1.0 / x).clamp(-0.5, 2.0), |x| (1.0 / x).clamp(-0.5, 2.0)),
        (|x| (-x).when(x.at_least(0.3), x * 2.0), |x| if x >= 0.3 { -x } else { x * 2.0 }),
    ];
    let xs: Vec<f32> = (-60..60).map(|step| step as f32 * 0.37 + 0.01).collect();
    for device in two_devices() {
        let rule = RuleBuilder::new();
        let x = rule.table(DType::F32, 1).float_at(&[rule.query()]);
        let tensor = Tensor::from_slice(&device, &xs, &[xs.len()]).unwrap();
        let got = evaluate(&device, &rule, &cases.map(|case| case.0(x)), &Captures::new().table(&tensor), xs.len());
        for (number, (row, (_, in_rust))) in got.chunks(xs.len()).zip(cases).enumerate() {
            for (&got, &x) in row.iter().zip(&xs) {
                let wanted = in_rust(x.into());
                let error = (f64::from(got) - wanted).abs();
                assert!(error <= 4e-6 * wanted.abs().max(1.0), "{device}, case {number}: {got} for {x}, not {wanted}");
            }
        }
    }
}

#[test]
fn a_lookup_out_of_range_reads_the_nearest_entry() {
    for device in two_devices() {
        let rule = RuleBuilder::new();
        let index = rule.table(DType::I32, 1).int_at(&[rule.query()]);
        let value = rule.table(DType::F32, 2).float_at(&[index, index]);
        let indices = table(&device, &[i32::MIN, -1, 1, 2, i32::MAX], &[5]);
        let values = Tensor::from_slice(&device, &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]).unwrap();
        let got = evaluate(&device, &rule, &[value], &Captures::new().table(&indices).table(&values), 5);
        assert_close(&got, &[1.0, 1.0, 5.0, 6.0, 6.0]);
    }
}

fn scores(queries: usize) -> impl Iterator<Item = [i32; 2]> {
    (0..queries as i32).flat_map(|query| (0..TOKENS as i32).map(move |key| [query, key]))
}

/// With its classes and without, the rule gives what a dense mask of `is_seen` does.
fn assert_masks_as(device: &Device, rules: Rules, captures: &Captures, queries: usize, is_seen: fn([i32; 2]) -> bool) {
    let q = normal(device, 1, &[1, HEADS, queries, 64]);
    let kv = normal(device, 2, &[1, HEADS, TOKENS, 64]);
    let dense: Vec<u8> = scores(queries).map(is_seen).map(u8::from).collect();
    let mask = Tensor::from_bytes(device, DType::Bool, &dense, &[queries, TOKENS]).unwrap();
    let inputs = AttentionInputs::new(&q, &kv, &kv);
    let wanted = Attention::new().run(device, inputs.mask(&mask)).unwrap().out.to_f32().unwrap();

    let classes = BlockClasses::new(device, rules, captures, [1, HEADS, queries, TOKENS], BLOCK).unwrap();
    let columns = TOKENS.div_ceil(BLOCK[1]);
    let mut open = vec![0; queries.div_ceil(BLOCK[0]) * columns];
    let mut full = vec![1; open.len()];
    for ([query, key], is_seen) in scores(queries).zip(dense) {
        let block = query as usize / BLOCK[0] * columns + key as usize / BLOCK[1];
        open[block] |= is_seen;
        full[block] &= is_seen;
    }
    assert_eq!(classes.open.to_bytes().unwrap(), open);
    assert_eq!(classes.full.to_bytes().unwrap(), full);

    let attention = Attention::new().rules(rules);
    assert_close(
        &attention.run(device, classes.add_to(inputs.captures(captures))).unwrap().out.to_f32().unwrap(),
        &wanted,
    );
    if !device.is_cuda() {
        assert_close(&attention.run(device, inputs.captures(captures)).unwrap().out.to_f32().unwrap(), &wanted);
    }
}

#[test]
fn the_ready_made_masks_match_dense_ones() {
    for device in &two_devices() {
        let documents = table(device, &(0..TOKENS as i32).map(|token| token / 100).collect::<Vec<_>>(), &[TOKENS]);
        let captures = Captures::new().table(&documents);
        assert_masks_as(device, ready_made::documents().unwrap(), &captures, TOKENS, |[query, key]| {
            query / 100 == key / 100 && key <= query
        });

        let prefix = table(device, &[70], &[1]);
        let captures = Captures::new().table(&prefix);
        assert_masks_as(device, ready_made::prefix_lm().unwrap(), &captures, TOKENS, |[query, key]| {
            key < 70 || key <= query
        });

        let captures = Captures::new().int(20).int(2);
        assert_masks_as(device, ready_made::local_and_global().unwrap(), &captures, TOKENS, |[query, key]| {
            (query - key).abs() <= 20 || query < 2 || key < 2
        });

        let rules = ready_made::neighbourhood(15, 12, 2).unwrap();
        assert_masks_as(device, rules, &Captures::new(), TOKENS, |[query, key]| {
            let first_row = (query / 12 - 2).clamp(0, 10);
            let first_column = (query % 12 - 2).clamp(0, 7);
            (first_row..first_row + 5).contains(&(key / 12)) && (first_column..first_column + 5).contains(&(key % 12))
        });

        let cached = table(device, &[177], &[1]);
        let descends = Tensor::from_bytes(device, DType::Bool, &[1, 0, 0, 1, 1, 0, 1, 0, 1], &[3, 3]).unwrap();
        let captures = Captures::new().table(&cached).table(&descends);
        assert_masks_as(device, ready_made::draft_tree().unwrap(), &captures, 3, |[query, key]| {
            key <= 177 || key == 177 + query
        });
    }
}

#[test]
fn t5s_bias_matches_a_dense_one_in_both_passes() {
    let buckets = ready_made::t5_bucket_table(32, 128);
    let bucket_of = |[query, key]: [i32; 2]| buckets[(key - query + 128).clamp(0, 256) as usize] as usize;
    let offsets = [-200, -16, -8, -7, 0, 1, 11, 12, 90, 91];
    assert_eq!(offsets.map(|offset| bucket_of([0, offset])), [15, 10, 8, 7, 0, 17, 24, 25, 30, 31]);
    let places: Vec<usize> =
        (0..HEADS).flat_map(|head| scores(TOKENS).map(move |score| bucket_of(score) * HEADS + head)).collect();
    let values = flashcore_runtime::sample::normal(3, 32 * HEADS, DType::F32);
    for device in &two_devices() {
        let [q, kv, d_out] = [1, 2, 4].map(|seed| normal(device, seed, &[1, HEADS, TOKENS, 64]));
        let inputs = AttentionInputs::new(&q, &kv, &kv);
        let dense: Vec<f32> = places.iter().map(|&place| values[place]).collect();
        let dense = Tensor::from_slice(device, &dense, &[HEADS, TOKENS, TOKENS]).unwrap();
        let wanted = Attention::new().run(device, inputs.mask(&dense)).unwrap();
        let backward = |inputs| BackwardInputs::new(inputs, &wanted.out, &wanted.lse, &d_out);
        let by_mask = Attention::new().backward(device, backward(inputs.mask(&dense)).mask_gradient()).unwrap();
        let mut d_biases = vec![0.0; values.len()];
        for (&place, d_score) in places.iter().zip(by_mask.d_mask.unwrap().to_f32().unwrap()) {
            d_biases[place] += d_score;
        }

        let buckets = table(device, &buckets, &[buckets.len()]);
        let biases = Tensor::from_slice(device, &values, &[32, HEADS]).unwrap();
        let captures = Captures::new().table(&buckets).table(&biases);
        let attention = Attention::new().rules(ready_made::t5_bias().unwrap());
        let got = attention.run(device, inputs.captures(&captures)).unwrap();
        assert_close(&got.out.to_f32().unwrap(), &wanted.out.to_f32().unwrap());
        let by_rule = attention.backward(device, backward(inputs.captures(&captures)).table_gradient(1)).unwrap();
        assert_close(&by_rule.d_q.to_f32().unwrap(), &by_mask.d_q.to_f32().unwrap());
        assert_close(&by_rule.d_tables[&1].to_f32().unwrap(), &d_biases);
    }
}

#[test]
fn one_plan_serves_a_paged_cache_as_its_captures_change() {
    let rule = RuleBuilder::new();
    let place = rule.query() + rule.table(DType::I32, 1).int_at(&[rule.sequence()]);
    let is_seen = rule.key().at_most(place) & rule.key().at_least(place - rule.int_scalar());
    let rules = rule.build(None, Some(is_seen)).unwrap();
    for device in &devices() {
        let q = normal(device, 1, &[2, 3, 4, 64]);
        let cache = normal(device, 2, &[20, 16, 1, 64]);
        let pages = table(device, &(0..20).rev().collect::<Vec<_>>(), &[2, 10]);
        let lengths = table(device, &[150, 41], &[2]);
        let offsets = table(device, &[147, 38], &[2]);
        let inputs = AttentionInputs::new(&q, &cache, &cache).kv_lens(&lengths).page_table(&pages);
        let plain = Attention::new().layout(Layout::Bshd).align(flashcore_api::Alignment::BottomRight);
        let captures = [5, 70].map(|reach| Captures::new().table(&offsets).int(reach));
        let plan = plain.clone().rules(rules).plan(device, inputs.captures(&captures[0])).unwrap();
        assert_ne!(plan.kernel(), "portable");
        for (captures, reach) in captures.iter().zip([5, 70]) {
            let mut got = plan.new_output(inputs.captures(captures)).unwrap().out;
            plan.run(&device.default_stream(), inputs.captures(captures), &mut got, None).unwrap();
            let wanted = plain.clone().window(Some(reach), Some(0)).run(device, inputs).unwrap().out;
            assert_close(&got.to_f32().unwrap(), &wanted.to_f32().unwrap());
        }
    }
}

#[test]
fn a_bad_rule_says_what_is_wrong() {
    type Write = fn(&RuleBuilder) -> Float<'_>;
    let cases: [(&str, Write); 7] = [
        ("at most 256 operations", |rule| (0..100_000).map(|n| rule.float(n as f32)).last().unwrap()),
        ("nested at most 128 deep", |rule| (0..100_000).fold(rule.score(), |score, _| score.tanh())),
        ("at most 8 captured tensors", |rule| (0..9).map(|_| rule.table(DType::F32, 0).float_at(&[])).last().unwrap()),
        ("at most 32 captured scalars", |rule| (0..33).map(|_| rule.float_scalar()).last().unwrap()),
        ("at most 4 axes", |rule| rule.table(DType::F32, 5).float_at(&[rule.key(); 5])),
        ("an index for each", |rule| rule.table(DType::F32, 2).float_at(&[rule.key()])),
        ("a table of", |rule| rule.table(DType::I32, 1).float_at(&[rule.key()])),
    ];
    for (cause, write) in cases {
        let rule = RuleBuilder::new();
        let message = rule.build(Some(write(&rule)), None).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let rule = RuleBuilder::new();
    assert_eq!(mistake(rule.build(None, Some(rule.score().less_than(0.0)))), (Mistake::Value, "rules"));
    assert_eq!(mistake(RuleBuilder::new().build(Some(rule.score()), None)), (Mistake::Value, "rules"));
}

#[test]
fn captures_must_be_those_that_the_rules_declared() {
    let device = &Device::cpu();
    let x = normal(device, 1, &[1, 1, 4, 8]);
    let attention = Attention::new().rules(ready_made::documents().unwrap());
    let refusal =
        |captures: Captures| mistake(attention.run(device, AttentionInputs::new(&x, &x, &x).captures(&captures)));
    assert_eq!(refusal(Captures::new()), (Mistake::Value, "captures"));
    assert_eq!(refusal(Captures::new().table(&x)), (Mistake::DType, "captures"));
    assert_eq!(refusal(Captures::new().table(&table(device, &[], &[0]))), (Mistake::Shape, "captures"));
    assert_eq!(refusal(Captures::new().table(&table(device, &[0], &[1, 1]))), (Mistake::Shape, "captures"));
}

#[test]
fn classes_must_cover_the_call() {
    let device = Device::cpu();
    let rule = RuleBuilder::new();
    let rules = rule.build(None, Some(rule.key().at_most(rule.query() + rule.head()))).unwrap();
    let x = Tensor::zeros(&device, DType::F32, &[1, HEADS, 20, 8]).unwrap();
    let attend = |scores| {
        let classes = BlockClasses::new(&device, rules, &Captures::new(), scores, BLOCK).unwrap();
        Attention::new().rules(rules).run(&device, classes.add_to(AttentionInputs::new(&x, &x, &x)))
    };
    attend([1, HEADS, 20, 20]).unwrap();
    for scores in [[1, 1, 20, 20], [1, HEADS, 19, 20], [1, HEADS, 20, 19]] {
        assert!(attend(scores).unwrap_err().to_string().contains("block_mask"), "{scores:?}");
    }
}
