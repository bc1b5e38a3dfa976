//! Tensors, views and streams, on every device.

use flashcore_runtime::compare::tensors_agree;
use flashcore_runtime::compile::{Folder, Source, Target, compile};
use flashcore_runtime::cpu::{Simd, WithSimd, exp2};
use flashcore_runtime::{
    Backend, DType, Device, Error, Half, Mistake, Result, Tensor, View, ViewMut, apply, device_struct,
};
use include_dir::{DirEntry, File};

fn devices() -> Vec<Device> {
    flashcore_emulator::install();
    let devices = Device::all();
    assert!(devices.len() > 1, "there is neither a GPU nor the emulator");
    devices
}

#[track_caller]
fn mistake<T: std::fmt::Debug>(result: Result<T>) -> (Mistake, &'static str) {
    match result.unwrap_err() {
        Error::InvalidArgument { mistake, argument, .. } => (mistake, argument),
        other => panic!("{other}"),
    }
}

#[test]
fn values_round_to_nearest_even_and_come_back() {
    for device in devices() {
        let tensor =
            Tensor::from_f32(&device, DType::F16, &[2049.0, 2051.0, 1e9, -0.5, 3.0, 4.0, 5.0, 6.0, 2049.0], &[3, 3])
                .unwrap();
        assert_eq!(tensor.to_f32().unwrap(), [2048.0, 2052.0, f32::INFINITY, -0.5, 3.0, 4.0, 5.0, 6.0, 2048.0]);
        assert_eq!(
            Tensor::from_bytes(&device, DType::Bool, &[0, 2], &[2]).unwrap().to_vec::<bool>().unwrap(),
            [false, true]
        );
        assert_eq!(mistake(tensor.to_vec::<f32>()), (Mistake::DType, "tensor"));
        drop(tensor);
        assert_eq!(Tensor::zeros(&device, DType::F16, &[3, 3]).unwrap().to_f32().unwrap(), [0.0; 9]);
        assert!(Tensor::zeros(&device, DType::F32, &[4, 0]).unwrap().to_f32().unwrap().is_empty());
    }
}

#[test]
fn absurd_sizes_are_errors() {
    for device in devices() {
        assert!(matches!(Tensor::zeros(&device, DType::F32, &[1 << 29, 1 << 29]), Err(Error::OutOfMemory { .. })));
        assert_eq!(mistake(Tensor::zeros(&device, DType::F32, &[usize::MAX, 2, 0])), (Mistake::Shape, "shape"));
        assert_eq!(mistake(Tensor::from_slice(&device, &[1, 2, 3], &[2, 2])), (Mistake::Shape, "data"));
    }
    assert_eq!(mistake(Device::cpu_with_threads(0)), (Mistake::Value, "threads"));
    assert!(matches!(Device::cuda(99), Err(Error::NoDevice { .. })));
}

#[test]
fn a_view_stays_inside_its_memory_and_a_writable_one_never_overlaps() {
    let mut data = [0.0_f32; 12];
    let view = View::from_slice(&data, &[3, 4]).unwrap();
    assert_eq!(view.narrow(0, 1..3).unwrap().transpose(0, 1).unwrap().strides(), [1, 4]);
    view.with_strides(&[100, 4], &[0, 3]).unwrap();
    assert_eq!(mistake(view.narrow(0, 1..3).unwrap().with_strides(&[9], &[1])), (Mistake::Stride, "strides"));
    assert_eq!(mistake(view.with_strides(&[3], &[usize::MAX])), (Mistake::Stride, "strides"));
    assert_eq!(mistake(view.narrow(1, 2..5)), (Mistake::Index, "range"));
    assert_eq!(
        mistake(ViewMut::from_slice(&mut data, &[12]).unwrap().with_strides(&[3, 4], &[3, 1])),
        (Mistake::Stride, "strides")
    );
}

const STORE_TEXT: &[u8] =
    b"#include \"config.cuh\"\nstruct P { int* to; i64 value; };\nextern \"C\" __global__ void store(P p) { *p.to = p.value; }";
const STORE: &Folder = &Folder::new("", &[DirEntry::File(File::new("store.cu", STORE_TEXT))]);

#[apply(device_struct)]
struct StoreParams {
    to: u64,
    value: i64,
}

#[test]
fn a_kernel_does_not_compile_if_rust_orders_its_fields_otherwise() {
    #[apply(device_struct)]
    struct Swapped {
        value: i64,
        to: u64,
    }
    // The right one goes first, so that the cache holds a kernel of the same text.
    compile(&Source::new::<StoreParams>("store", STORE, 1, 0), Target::HOPPER).unwrap();
    let error = compile(&Source::new::<Swapped>("store", STORE, 1, 0), Target::HOPPER).unwrap_err();
    assert!(error.to_string().contains("Rust puts `value` elsewhere"), "{error}");
}

#[test]
fn memory_dropped_with_work_in_flight_is_not_reused_under_it() {
    for device in &devices()[1..] {
        let Backend::Cuda(gpu) = Backend::of(device) else { unreachable!() };
        let (store, stream) =
            (gpu.function(&Source::new::<StoreParams>("store", STORE, 1, 0)).unwrap(), device.new_stream().unwrap());
        let first = Tensor::from_slice(device, &[0; 77], &[77]).unwrap();
        // SAFETY: the parameter has the kernel's layout, and a dropped tensor outlives the work that uses it.
        unsafe { store.launch(&stream, 1, &StoreParams { to: first.view().as_ptr() as u64, value: 5 }) }.unwrap();
        drop(first);
        // A free that did not follow the other stream would come before the kernel now.
        device.default_stream().synchronize().unwrap();
        drop(stream);
        assert_eq!(Tensor::from_slice(device, &[9; 77], &[77]).unwrap().to_vec::<i32>().unwrap(), [9; 77]);
    }
}

#[test]
fn a_source_reads_back_from_its_line_and_takes_no_code() {
    let source = Source::new::<u64>("store", STORE, 32, 0).set_type("Element", DType::BF16).with_wgmma(Half::F16, 64);
    assert_eq!(Source::parse(&source.to_string(), &[STORE]).unwrap(), source);
    for line in ["other threads=1", "store threads=1;};", "store threads", ""] {
        assert_eq!(mistake(Source::parse(line, &[STORE])), (Mistake::Value, "entry"));
    }
}

#[test]
fn sources_with_other_text_are_not_equal() {
    const OTHER: &Folder = &Folder::new("", &[DirEntry::File(File::new("store.cu", b"// Another of the same name."))]);
    assert_ne!(Source::new::<u64>("store", STORE, 32, 0), Source::new::<u64>("store", OTHER, 32, 0));
}

#[test]
fn writes_and_copies_keep_the_order_of_their_stream() {
    for device in devices() {
        let stream = device.new_stream().unwrap();
        let mut first = Tensor::zeros(&device, DType::I32, &[2, 3]).unwrap();
        let mut second = Tensor::zeros(&device, DType::I32, &[3, 4]).unwrap();
        first.write(&stream, &[1, 2, 3, 4, 5, 6]).unwrap();
        stream.copy(first.view().transpose(0, 1).unwrap(), second.view_mut().narrow(1, 1..3).unwrap()).unwrap();
        first.clear(&stream).unwrap();
        let other = device.new_stream().unwrap();
        other.wait_for(&stream).unwrap();
        let mut back = [9; 12];
        other.copy(&second, ViewMut::from_slice(&mut back, &[3, 4]).unwrap()).unwrap();
        assert_eq!(back, [0, 1, 4, 0, 0, 2, 5, 0, 0, 3, 6, 0]);
        assert_eq!(first.to_vec::<i32>().unwrap(), [0; 6]);

        assert_eq!(mistake(first.write(&stream, &[1, 2])), (Mistake::Shape, "data"));
        assert_eq!(mistake(first.write(&stream, &[1.0_f32; 6])), (Mistake::DType, "data"));
        assert_eq!(mistake(stream.copy(&first, &mut second)), (Mistake::Shape, "to"));
        let mut truth = [false; 2];
        let bytes = Tensor::from_bytes(&device, DType::Bool, &[0, 7], &[2]).unwrap();
        stream.copy(&bytes, ViewMut::from_slice(&mut truth, &[2]).unwrap()).unwrap();
        assert_eq!(truth.map(u8::from), [0, 1]);
    }
}

#[test]
fn results_are_compared_where_they_lie() {
    for device in devices().into_iter().take(2) {
        let stream = device.default_stream();
        let with_last = |last: f32| {
            let values = [&[f32::NAN, f32::NEG_INFINITY][..], &[64.0; 9000], &[last]].concat();
            Tensor::from_f32(&device, DType::F16, &values, &[values.len()]).unwrap()
        };
        for (last, agrees) in [(0.0, true), (1.5, true), (2.5, false), (f32::NAN, false), (f32::INFINITY, false)] {
            assert_eq!(tensors_agree(&stream, &with_last(last), &with_last(0.0)).unwrap(), agrees, "{last}");
        }
    }
}

#[test]
fn exp2_is_accurate_at_every_width() {
    struct Powers<'a>(&'a mut [f32]);
    impl WithSimd for Powers<'_> {
        type Output = ();

        fn with_simd<S: Simd>(self, simd: S) {
            S::as_mut_simd_f32s(self.0).0.iter_mut().for_each(|x| *x = exp2(simd, *x));
        }
    }
    let device = Device::cpu();
    let Backend::Cpu(cpu) = Backend::of(&device) else { unreachable!() };
    assert!([4, 8, 16].iter().all(|&lanes| cpu.isas().iter().any(|isa| isa.lanes() == lanes)));
    for isa in cpu.isas() {
        let inputs: Vec<f32> = (0..4096).map(|at| at as f32 * -0.0301).collect();
        let mut powers = inputs.clone();
        isa.run(Powers(&mut powers));
        assert!(
            inputs.iter().zip(powers).all(|(&x, got)| (f64::from(got) / f64::from(x).exp2() - 1.0).abs() < 2.4e-7),
            "{}",
            isa.name()
        );
        let mut hidden = [f32::NEG_INFINITY; 16];
        isa.run(Powers(&mut hidden));
        assert_eq!(hidden, [0.0; 16]);
    }
}
