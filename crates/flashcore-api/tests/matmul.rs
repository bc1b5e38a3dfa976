//! Products through the public interface.

mod common;

use common::{assert_close, devices, mistake, normal};
use flashcore_api::{Activation, BsrMatrix, BsrView, DType, Device, Matmul, MatmulInputs, Mistake, PlanCache, Tensor};
use flashcore_sparse::sample;

#[test]
fn each_product_gives_what_is_worked_out_by_hand() {
    for device in devices() {
        let mut a =
            BsrMatrix::from_dense([2, 3], [1, 2], &[1, 2, 0, 0, 0, 3]).unwrap().to_device(&device, DType::F16).unwrap();
        let dense = |values: &[f32], shape: &[usize]| Tensor::from_f32(&device, DType::F16, values, shape).unwrap();
        let (b, x, bias) =
            (dense(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2]), dense(&[1.0, -1.0], &[2]), dense(&[1.0, 0.0, 1.0], &[3]));
        let run = |matmul: Matmul, inputs: MatmulInputs| matmul.run(&device, inputs).unwrap().to_f32().unwrap();
        assert_eq!(run(Matmul::new(), (&a, &b).into()), [7.0, 10.0, 15.0, 18.0]);
        assert_eq!(run(Matmul::new(), (&a, a.view().transpose()).into()), [5.0, 0.0, 0.0, 9.0]);
        assert_eq!(
            run(Matmul::new().alpha(2.0).activation(Activation::Relu), MatmulInputs::new(&x, &a).bias(&bias)),
            [3.0, 4.0, 0.0]
        );

        let (pattern, left) = (a.pattern().clone(), dense(&[1.0, 0.0, 1.0, 1.0], &[2, 2]));
        let inputs = MatmulInputs::new(&left, b.view().transpose(0, 1).unwrap()).sampled_at(&pattern);
        Matmul::new()
            .out_dtype(DType::F16)
            .plan(&device, inputs)
            .unwrap()
            .run(&device.default_stream(), inputs, a.values_mut())
            .unwrap();
        assert_eq!(run(Matmul::new(), (&x, &a).into()), [1.0, 3.0, -11.0]);
    }
}

#[test]
fn a_plan_takes_new_values_and_fewer_tokens_and_refuses_another_pattern() {
    let (cpu, matrix) = (Device::cpu(), sample::matrix(1, [128, 192], [64, 64], DType::F16, |row| row + 1).unwrap());
    let other = sample::matrix(2, [128, 192], [64, 64], DType::F16, |_| 3).unwrap();
    let layer = |device: &Device, planned_tokens: usize| {
        let (x, first, second) = (
            normal(device, 1, &[planned_tokens, 192]),
            matrix.to_device(device, DType::F16).unwrap(),
            normal(device, 2, &[3, 64, 64]),
        );
        let plan = Matmul::new().plan(device, (&x, first.view().transpose())).unwrap();
        let inputs = (x.view().narrow(0, 0..5).unwrap(), BsrView::new(matrix.pattern(), &second).unwrap().transpose());
        let (mut y, stream) = (plan.new_output(inputs).unwrap(), device.default_stream());
        plan.run(&stream, inputs, &mut y).unwrap();
        let stranger = other.to_device(device, DType::F16).unwrap();
        assert_eq!(mistake(plan.run(&stream, (inputs.0, stranger.view().transpose()), &mut y)), (Mistake::Value, "b"));
        y.to_f32().unwrap()
    };
    devices().iter().for_each(|device| assert_close(&layer(device, 300), &layer(&cpu, 5)));
}

#[test]
fn a_very_long_row_is_split_and_its_bits_repeat() {
    let matrix = sample::matrix(1, [256, 1 << 15], [64, 64], DType::F16, |row| if row == 2 { 512 } else { 1 }).unwrap();
    let results = devices().into_iter().map(|device| {
        let (a, b) = (matrix.to_device(&device, DType::F16).unwrap(), normal(&device, 1, &[1 << 15, 16]));
        assert_eq!(Matmul::new().plan(&device, (&a, &b)).unwrap().workspace_bytes() > 0, device.is_cuda());
        let [first, second] = [(); 2].map(|()| Matmul::new().run(&device, (&a, &b)).unwrap().to_f32().unwrap());
        assert_eq!(first, second);
        first
    });
    results.reduce(|first, next| (assert_close(&next, &first), first).1);
}

#[test]
fn wrong_arguments_give_typed_errors() {
    let (device, matmul) = (Device::cpu(), Matmul::new());
    let sparse =
        |block| sample::matrix(1, [8, 8], block, DType::F16, |_| 1).unwrap().to_device(&device, DType::F16).unwrap();
    let (a, b) = (sparse([2, 2]), normal(&device, 1, &[8, 3]));
    assert_eq!(
        matmul.run(&device, (&a, &normal(&device, 1, &[7, 3]))).unwrap_err().to_string(),
        "b: expected 8 rows, to match the columns of a, got 7"
    );
    assert_eq!(mistake(matmul.run(&device, (&a, &sparse([4, 4])))), (Mistake::Shape, "b"));
    assert_eq!(
        mistake(matmul.run(&device, (&a, &Tensor::zeros(&device, DType::F32, &[8, 3]).unwrap()))),
        (Mistake::DType, "b")
    );
    assert_eq!(
        mistake(matmul.run(&device, MatmulInputs::new(&a, &b).bias(&normal(&device, 1, &[8])))),
        (Mistake::Shape, "bias")
    );
    assert_eq!(
        mistake(matmul.run(&device, MatmulInputs::new(&a, &b).sampled_at(a.pattern()))),
        (Mistake::Value, "sampled_at")
    );
    assert_eq!(mistake(matmul.clone().out_dtype(DType::I32).run(&device, (&a, &b))), (Mistake::DType, "out_dtype"));
    assert_eq!(
        mistake(matmul.run(&device, (&a, b.view().with_strides(&[8, 1 << 40], &[1, 0]).unwrap()))),
        (Mistake::Shape, "b")
    );
    assert_eq!(mistake(BsrView::new(a.pattern(), &b)), (Mistake::Shape, "values"));
}

#[test]
fn no_cpu_kernel_loses_tiny_bf16_values() {
    let (cpu, power) = (Device::cpu(), |exponent: i32| 2_f64.powi(exponent) as f32);
    // A subnormal value on either side, and normal ones whose products are subnormal.
    for (left, right) in [(-130, 100), (100, -130), (-70, -70)] {
        for columns in [20, 200] {
            let a = BsrMatrix::from_dense([32, 32], [32, 32], &[power(left); 32 * 32]).unwrap();
            let a = a.to_device(&cpu, DType::BF16).unwrap();
            let b = Tensor::from_f32(&cpu, DType::BF16, &vec![power(right); 32 * columns], &[32, columns]).unwrap();
            for kernel in Matmul::new().kernels(&cpu, (&a, &b)).unwrap() {
                let out = Matmul::new().kernel(&kernel).run(&cpu, (&a, &b)).unwrap().to_f32().unwrap();
                assert_eq!(out, vec![power(left + right + 5); 32 * columns], "{kernel}");
            }
        }
    }
}

/// On a GPU the tile's stores could go by TMA, which writes whole pieces of 16 bytes.
#[test]
fn nothing_is_written_beside_a_narrowed_output() {
    const WIDTH: usize = 1024;
    let matrix = sample::matrix(1, [128, 64], [128, 64], DType::F16, |_| 1).unwrap();
    for device in devices() {
        let a = matrix.to_device(&device, DType::F16).unwrap();
        let b = normal(&device, 1, &[64, WIDTH]);
        for (dtype, columns) in [(DType::F16, 1001), (DType::F32, 1003)] {
            let inputs = (&a, b.view().narrow(1, 0..columns).unwrap());
            let mut matmul = Matmul::new().out_dtype(dtype);
            let kernels = matmul.kernels(&device, inputs).unwrap();
            if let Some(wide) = kernels.into_iter().find(|name| name == "sm90_matmul_128x256") {
                matmul = matmul.kernel(wide);
            }
            let mut out = Tensor::from_f32(&device, dtype, &[777.0; 128 * WIDTH], &[128, WIDTH]).unwrap();
            let narrowed = out.view_mut().narrow(1, 0..columns).unwrap();
            matmul.plan(&device, inputs).unwrap().run(&device.default_stream(), inputs, narrowed).unwrap();
            for row in out.to_f32().unwrap().chunks(WIDTH) {
                assert!(row[..columns].iter().all(|&value| value != 777.0));
                assert_eq!(row[columns..], vec![777.0; WIDTH - columns]);
            }
        }
    }
}

#[test]
fn changing_numbers_of_tokens_need_few_plans() {
    let cpu = Device::cpu();
    let weight = sample::matrix(1, [16, 16], [8, 8], DType::F16, |_| 1).unwrap().to_device(&cpu, DType::F16).unwrap();
    let x = normal(&cpu, 1, &[700, 16]);
    let whole = Matmul::new().run(&cpu, (&x, weight.view().transpose())).unwrap().to_f32().unwrap();
    let plans = PlanCache::new();
    for tokens in 1..=700 {
        let mut out = Tensor::zeros(&cpu, DType::F32, &[tokens, 16]).unwrap();
        let inputs = (x.view().narrow(0, 0..tokens).unwrap(), weight.view().transpose());
        plans.matmul(&Matmul::new(), &cpu.default_stream(), inputs, &mut out).unwrap();
        assert_close(&out.to_f32().unwrap(), &whole[..16 * tokens]);
    }
    assert_eq!(plans.plan_count(), 13);
}
