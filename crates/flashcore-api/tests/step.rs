//! What an engine does around attention: rotation, rounding, the cache's update and copies of pages. Also the mistakes
//! that it can make with the inputs of inference.

mod common;

use common::{devices, mistake, normal, table};
use flashcore_api::{
    Attention, AttentionInputs, CacheUpdate, DType, Device, Layout, Mistake, PlanCache, Rotary, Tensor,
};
use flashcore_runtime::{Format, sample};

const POSITIONS: usize = 40;
const PAGE_SIZE: usize = 4;
const SCALES: [f32; 2] = [0.004, 0.37];

fn random(device: &Device, seed: u64, dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_f32(device, dtype, &sample::normal(seed, shape.iter().product(), dtype), shape).unwrap()
}

/// One way to rotate, with its definition.
#[derive(Clone, Copy, Debug)]
struct Rotation {
    head_dim: usize,
    first_column: usize,
    pairs: usize,
    is_interleaved: bool,
}

impl Rotation {
    fn angle(position: usize, pair: usize) -> f64 {
        position as f64 * 0.7_f64.powi(pair as i32)
    }

    fn tables(&self, device: &Device) -> [Tensor; 2] {
        [f64::cos, f64::sin].map(|function| {
            let places = 0..POSITIONS * self.pairs;
            let values = places.map(|place| function(Self::angle(place / self.pairs, place % self.pairs)) as f32);
            Tensor::from_slice(device, &values.collect::<Vec<_>>(), &[POSITIONS, self.pairs]).unwrap()
        })
    }

    fn rotary<'a>(&self, [cos, sin]: &'a [Tensor; 2]) -> Rotary<'a> {
        let rotary = Rotary::new(cos, sin).starting_at(self.first_column);
        if self.is_interleaved { rotary.interleaved() } else { rotary }
    }

    fn apply(&self, row: &[f32], position: usize) -> Vec<f64> {
        let mut rotated: Vec<f64> = row.iter().map(|&value| value.into()).collect();
        for pair in 0..self.pairs {
            let places = if self.is_interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + self.pairs] };
            let [first, second] = places.map(|place| self.first_column + place);
            let (sin, cos) = Self::angle(position, pair).sin_cos();
            rotated[first] = f64::from(row[first]) * cos - f64::from(row[second]) * sin;
            rotated[second] = f64::from(row[second]) * cos + f64::from(row[first]) * sin;
        }
        rotated
    }
}

/// Each value is what its type rounds `exact / scale` to, give or take the error of f32 arithmetic.
#[track_caller]
fn assert_rounded(got: &[f32], exact: &[f64], scale: f32, dtype: DType) {
    const SLACK: f64 = 2e-6;
    for (&got, exact) in got.iter().zip(exact) {
        let round = |value: f64| Format::of(dtype).unwrap().round((value / f64::from(scale)) as f32);
        assert!(round(exact - SLACK) <= got && got <= round(exact + SLACK), "{got} for {exact} / {scale} in {dtype}");
    }
}

/// Three packed sequences, of which the second has no new token, with two rows to spare.
fn check_packed_step(device: &Device, rotation: Rotation, [new_type, cache_type, query_type]: [DType; 3]) {
    let head_dim = rotation.head_dim;
    let pages = [[5, 2, 7], [0, 0, 0], [1, 6, 3]];
    // The sequence and the key of each token.
    let places = [[0, 3], [0, 4], [0, 5], [2, 10]];
    let [q, k, v] = [1, 2, 3].map(|seed| random(device, seed, new_type, &[6, 2, head_dim]));
    let [mut k_cache, mut v_cache] =
        [(); 2].map(|()| Tensor::zeros(device, cache_type, &[8, PAGE_SIZE, 2, head_dim]).unwrap());
    let mut prepared = Tensor::zeros(device, query_type, &[6, 2, head_dim]).unwrap();
    let starts = table(device, &[0, 3, 3, 4], &[4]);
    let lengths = table(device, &[6, 2, 11], &[3]);
    let page_table = table(device, pages.as_flattened(), &[3, 3]);
    let scales = Tensor::from_slice(device, &SCALES, &[2]).unwrap();
    let tables = rotation.tables(device);

    let mut update = CacheUpdate::new((&k, &v), (&mut k_cache, &mut v_cache), &lengths)
        .cu_seqlens_q(&starts)
        .page_table(&page_table)
        .rotary(rotation.rotary(&tables))
        .queries(&q, &mut prepared);
    if cache_type.size() == 1 {
        update = update.k_scale(&scales).v_scale(&scales);
    }
    if query_type.size() == 1 {
        update = update.q_scale(&scales);
    }
    let plans = PlanCache::new();
    plans.append(Layout::Bshd, &device.default_stream(), update).unwrap();
    plans.check().unwrap();

    for (from, to, is_cache, is_rotated) in
        [(&q, &prepared, false, true), (&k, &k_cache, true, true), (&v, &v_cache, true, false)]
    {
        let given = from.to_f32().unwrap();
        let mut written = to.to_f32().unwrap();
        for (row, given) in given.chunks(head_dim).enumerate().take(2 * places.len()) {
            let [sequence, key] = places[row / 2];
            let token = if is_cache {
                pages[sequence][key / PAGE_SIZE] as usize * PAGE_SIZE + key % PAGE_SIZE
            } else {
                row / 2
            };
            let got = &mut written[(2 * token + row % 2) * head_dim..][..head_dim];
            let scale = if to.dtype().size() == 1 { SCALES[row % 2] } else { 1.0 };
            assert_rounded(got, &rotation.apply(given, if is_rotated { key } else { 0 }), scale, to.dtype());
            got.fill(0.0);
        }
        assert!(written.iter().all(|&value| value == 0.0), "{rotation:?} on {device} wrote other rows");
    }
}

#[test]
fn one_update_rotates_rounds_and_stores() {
    use DType::{BF16, E4M3, E5M2, F16, F32};
    let whole = Rotation { head_dim: 64, first_column: 0, pairs: 32, is_interleaved: false };
    let cases = [
        (whole, [BF16, E4M3, BF16]),
        (Rotation { is_interleaved: true, ..whole }, [F16, E5M2, E4M3]),
        (Rotation { pairs: 8, first_column: 40, ..whole }, [F32, BF16, F32]),
        (Rotation { head_dim: 576, first_column: 512, pairs: 32, is_interleaved: true }, [BF16, BF16, BF16]),
        // Neither of these two is in whole pieces of eight.
        (Rotation { pairs: 10, ..whole }, [F16, E4M3, F16]),
        (Rotation { head_dim: 7, first_column: 1, pairs: 3, is_interleaved: true }, [F32, F16, E5M2]),
    ];
    for device in devices() {
        for (rotation, types) in cases {
            check_packed_step(&device, rotation, types);
        }
    }
}

#[test]
fn tokens_may_have_their_own_positions_and_queries_may_share_one() {
    let rotation = Rotation { head_dim: 16, first_column: 0, pairs: 8, is_interleaved: false };
    for device in devices() {
        let tables = rotation.tables(&device);
        let k = normal(&device, 1, &[1, 1, 3, 16]);
        let length = table(&device, &[7], &[1]);
        let depths = table(&device, &[20, 21, 21], &[1, 3]);
        let plans = PlanCache::new();
        let run = |rotary: Rotary, q: &Tensor| {
            let mut cache = Tensor::zeros(&device, DType::F16, &[1, 1, 7, 16]).unwrap();
            let mut prepared = Tensor::zeros(&device, DType::F16, q.shape()).unwrap();
            let update = CacheUpdate::latent(&k, &mut cache, &length).rotary(rotary).queries(q, &mut prepared);
            plans.append(Layout::Bhsd, &device.default_stream(), update).and_then(|()| plans.check())?;
            Ok([cache.to_f32()?[4 * 16..].to_vec(), prepared.to_f32()?])
        };
        let plain = rotation.rotary(&tables);
        for (rotary, key_positions, query_positions) in [
            (plain, [4, 5, 6], &[4, 5, 6, 7, 8][..]),
            (plain.queries_share_position(), [4, 5, 6], &[4, 4]),
            (plain.positions(&depths), [20, 21, 21], &[20, 21, 21]),
        ] {
            let q = normal(&device, 2, &[1, 1, query_positions.len(), 16]);
            let results = run(rotary, &q).unwrap();
            for ((got, given), positions) in results.iter().zip([&k, &q]).zip([&key_positions[..], query_positions]) {
                let given = given.to_f32().unwrap();
                let rows = given.chunks(16).zip(positions).flat_map(|(row, &position)| rotation.apply(row, position));
                assert_rounded(got, &rows.collect::<Vec<_>>(), 1.0, DType::F16);
            }
        }
        assert_eq!(mistake(run(plain.starting_at(2), &k)), (Mistake::Shape, "rotary cos"));
    }
}

/// Each byte is the one value of a sequence's one key, and so its output.
#[test]
fn every_8_bit_value_is_widened_exactly() {
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    for device in devices().into_iter().filter(|device| device.cuda_ordinal() != Some(1)) {
        for [query_type, cache_type] in
            [[DType::F16, DType::E4M3], [DType::F32, DType::E4M3], [DType::F16, DType::E5M2]]
        {
            let q = Tensor::zeros(&device, query_type, &[4, 1, 1, 64]).unwrap();
            let k = Tensor::zeros(&device, cache_type, &[4, 1, 1, 64]).unwrap();
            let v = Tensor::from_bytes(&device, cache_type, &bytes, &[4, 1, 1, 64]).unwrap();
            let out = Attention::new().run(&device, (&q, &k, &v)).unwrap().out.to_f32().unwrap();
            for (got, wanted) in out.into_iter().zip(v.to_f32().unwrap()) {
                assert!(got == wanted || (got.is_nan() && wanted.is_nan()), "{got} for {wanted} on {device}");
            }
        }
    }
}

#[test]
fn pages_are_copied_whole_and_a_bad_pair_is_reported() {
    for device in devices() {
        let plans = PlanCache::new();
        let stream = device.default_stream();
        // In wide units, in single bytes, and with the pages on the second axis.
        for (dtype, shape, axis) in
            [(DType::BF16, [6, 5, 2, 520], 0), (DType::E4M3, [6, 3, 1, 5], 0), (DType::F32, [2, 6, 3, 4], 1)]
        {
            let mut cache = random(&device, 1, dtype, &shape);
            let before = cache.to_f32().unwrap();
            let pairs = table(&device, &[0, 3, -1, 2, 0, 5, 4, 4, 2, 1], &[5, 2]);
            plans.copy_pages(&stream, cache.view_mut().transpose(0, axis).unwrap(), &pairs).unwrap();
            let page_length: usize = shape[axis + 1..].iter().product();
            let source = |place: usize| {
                let page = place / page_length % 6;
                place - page * page_length + [0, 2, 2, 0, 4, 0][page] * page_length
            };
            assert_eq!(cache.to_f32().unwrap(), Vec::from_iter((0..before.len()).map(|place| before[source(place)])));
        }
        plans.check().unwrap();
    }
}

#[test]
fn an_index_out_of_range_is_reported() {
    for device in devices() {
        let q = normal(&device, 1, &[1, 4, 1, 64]);
        let cache = normal(&device, 2, &[1, 1, 50, 64]);
        let length = table(&device, &[30], &[1]);
        for bad in [30, -2, i32::MAX, i32::MIN] {
            let indices = table(&device, &[3, -1, bad], &[1, 1, 3]);
            let inputs = AttentionInputs::new(&q, &cache, &cache).kv_lens(&length).key_indices(&indices);
            assert_eq!(mistake(Attention::new().run(&device, inputs)), (Mistake::Index, "key_indices"));
        }
    }
}

#[test]
fn mistakes_name_their_argument() {
    let cpu = Device::cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&cpu, dtype, shape).unwrap();
    let [half, brain, byte] = [DType::F16, DType::BF16, DType::E4M3].map(|dtype| zeros(dtype, &[1, 2, 3, 16]));
    let [two, three] = [2, 3].map(|heads| zeros(DType::F32, &[heads]));
    let wrong_rows = zeros(DType::I32, &[1, 2, 5]);
    let plain = AttentionInputs::new(&half, &half, &half);
    let narrow = AttentionInputs::new(&half, &byte, &byte);
    for (inputs, wanted) in [
        (AttentionInputs::new(&half, &brain, &brain), (Mistake::DType, "k")),
        (AttentionInputs::new(&byte, &half, &half), (Mistake::DType, "k")),
        (AttentionInputs::new(&half, &byte, &half), (Mistake::DType, "v")),
        (plain.k_scale(&two), (Mistake::Value, "k_scale")),
        (narrow.q_scale(&two), (Mistake::Value, "q_scale")),
        (narrow.v_scale(&three), (Mistake::Shape, "v_scale")),
        (narrow.k_scale(&half), (Mistake::DType, "k_scale")),
        (AttentionInputs::latent(&half, &half, 17), (Mistake::Shape, "latent")),
        (AttentionInputs::latent(&half, &half, 0), (Mistake::Shape, "latent")),
        (AttentionInputs::latent(&half, &byte, 8).v_scale(&two), (Mistake::Value, "v_scale")),
        (plain.key_indices(&wrong_rows), (Mistake::Shape, "key_indices")),
        (plain.draft_mask(&wrong_rows), (Mistake::DType, "draft_mask")),
    ] {
        assert_eq!(mistake(Attention::new().run(&cpu, inputs)), wanted);
    }
    let plan = Attention::new().plan(&cpu, plain).unwrap();
    assert_eq!(mistake(plan.new_output(narrow)), (Mistake::DType, "k"));
    assert_eq!(mistake(plan.new_output(AttentionInputs::latent(&half, &half, 16))), (Mistake::Value, "latent"));
}
