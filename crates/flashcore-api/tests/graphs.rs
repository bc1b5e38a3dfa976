//! CUDA graphs: FlashCore's own, and those that another library captures around its calls.
//! Captures conflict with what other threads do, and these tests count allocations, so they take turns.

mod common;

use std::ffi::c_void;
use std::ptr::null_mut;

use common::{alone, assert_close, devices, mistake, normal, table};
use cudarc::driver::sys;
use flashcore_api::{Attention, AttentionInputs, DType, Device, Graph, Matmul, Mistake, PlanCache, Stream, Tensor};
use flashcore_emulator::{Conditions, set_conditions, take_outcome};
use flashcore_runtime::Backend;
use flashcore_sparse::sample;

/// One query over enough keys to be split, which needs a workspace.
fn decoding(device: &Device) -> [Tensor; 2] {
    [normal(device, 1, &[1, 1, 1, 64]), normal(device, 2, &[1, 1, 4096, 64])]
}

/// A capture as PyTorch makes it: in the global mode, on a stream that FlashCore has not seen.
fn capture_elsewhere(work: impl FnOnce(*mut c_void)) -> sys::CUgraphExec {
    let mut stream = null_mut();
    let mut graph = null_mut();
    let mut instance = null_mut();
    // SAFETY: the context is current since the first tensor was made, and the results go to locals.
    unsafe {
        sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32).result().unwrap();
        sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).result().unwrap();
        work(stream.cast());
        sys::cuStreamEndCapture(stream, &mut graph).result().expect("the capture was spoiled");
        sys::cuGraphInstantiateWithFlags(&mut instance, graph, 0).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
        sys::cuStreamDestroy_v2(stream).result().unwrap();
    }
    instance
}

#[test]
fn nothing_that_flashcore_does_spoils_another_librarys_capture() {
    alone(|| {
        let device = devices().remove(1);
        let [q, cache] = decoding(&device);
        let wanted = Attention::new().run(&device, (&q, &cache, &cache)).unwrap().out.to_f32().unwrap();
        let mut out = Tensor::zeros(&device, DType::F16, q.shape()).unwrap();
        let old_tensor = normal(&device, 3, &[100]);
        let old_plan = Attention::new().plan(&device, (&q, &cache, &cache)).unwrap();
        let plans = PlanCache::new();
        let instance = capture_elsewhere(|raw| {
            drop(old_plan);
            // SAFETY: the stream outlives this closure.
            let stream = unsafe { Stream::from_raw(&device, raw) };
            plans.attention(&Attention::new(), &stream, (&q, &cache, &cache), &mut out, None).unwrap();
            drop(old_tensor);
            let elsewhere = || {
                let other = device.new_stream().unwrap();
                let mut tensor = table(&device, &[1, 2], &[2]);
                tensor.write(&other, &[3, 4]).unwrap();
                assert_eq!(tensor.to_vec::<i32>().unwrap(), [3, 4]);
            };
            std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        });
        drop(plans);
        // SAFETY: the instance is live, and so are the tensors that it uses.
        unsafe {
            sys::cuGraphLaunch(instance, null_mut()).result().unwrap();
            sys::cuGraphExecDestroy(instance).result().unwrap();
        }
        assert_eq!(out.to_f32().unwrap(), wanted);
    });
}

#[test]
fn the_emulator_holds_a_capture_to_the_drivers_rules() {
    alone(|| {
        let device = devices().remove(1);
        let stream = device.new_stream().unwrap();
        let forbidden: [fn() -> sys::CUresult; 2] = [
            // SAFETY: the context is current.
            || unsafe { sys::cuCtxSynchronize() },
            // SAFETY: the address is written to a local.
            || unsafe { sys::cuMemAlloc_v2(&mut 0, 1) },
        ];
        for call in forbidden {
            let captured = Graph::capture(&stream, || {
                assert_eq!(call(), sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
                Ok::<(), flashcore_api::Error>(())
            });
            assert!(captured.unwrap_err().to_string().contains("CAPTURE_INVALIDATED"));
        }
    });
}

#[test]
fn each_graph_and_each_stream_of_one_plan_has_its_own_workspace() {
    alone(|| {
        let device = devices().remove(1);
        let [q, cache] = decoding(&device);
        let inputs = (&q, &cache, &cache);
        let plan = Attention::new().plan(&device, inputs).unwrap();
        let mut out = plan.new_output(inputs).unwrap().out;
        let streams = [(); 2].map(|()| device.new_stream().unwrap());
        let graphs =
            [(); 2].map(|()| Graph::capture(&streams[0], || plan.run(&streams[0], inputs, &mut out, None)).unwrap());
        let out_address = out.view().as_ptr() as u64;
        let waits = take_outcome(0).device_waits;
        set_conditions(0, Conditions { profiled: true, ..Conditions::default() });
        for (graph, stream) in graphs.iter().zip(&streams) {
            graph.launch(stream).unwrap();
            plan.run(stream, inputs, &mut out, None).unwrap();
        }
        let outcome = take_outcome(0);
        set_conditions(0, Conditions::default());
        let sectors = outcome.profiles.iter().flat_map(|launch| &launch.sectors);
        let mut written: Vec<u64> =
            sectors.filter(|(_, sectors)| sectors.written > 0).map(|(&start, _)| start).collect();
        written.retain(|&start| start != out_address);
        written.sort_unstable();
        written.dedup();
        assert_eq!(written.len(), 4);
        assert_eq!(outcome.device_waits, waits);
    });
}

#[test]
fn a_graph_sees_rewritten_tensors_and_keeps_what_it_uses_until_it_is_dropped() {
    alone(|| {
        let device = devices().remove(1);
        let stream = device.new_stream().unwrap();
        let [q, cache] = decoding(&device);
        let over = |keys: usize| {
            let seen = cache.view().narrow(2, 0..keys).unwrap();
            Attention::new().run(&device, (&q, seen, seen)).unwrap().out.to_f32().unwrap()
        };
        let wanted = [over(7), over(3000)];
        let mut out = Tensor::zeros(&device, DType::F16, q.shape()).unwrap();
        let mut length = table(&device, &[1], &[1]);
        // What another library's graph kept, in an earlier test, is freed when one of ours is next dropped.
        drop(Graph::capture(&stream, || Ok::<(), flashcore_api::Error>(())).unwrap());
        let allocations = take_outcome(0).allocations;

        let graph = Graph::capture(&stream, || {
            let [q, cache] = decoding(&device);
            let inputs = AttentionInputs::new(&q, &cache, &cache).kv_lens(&length);
            Attention::new().plan(&device, inputs)?.run(&stream, inputs, &mut out, None)?;
            let weights = sample::matrix(1, [32, 32], [16, 16], DType::F16, |_| 1)?.to_device(&device, DType::F16)?;
            let dense = normal(&device, 4, &[32, 8]);
            let product = Matmul::new().plan(&device, (&weights, &dense))?;
            product.run(&stream, (&weights, &dense), &mut product.new_output((&weights, &dense))?)
        })
        .unwrap();
        for (keys, wanted) in [7, 3000].into_iter().zip(wanted) {
            length.write(&stream, &[keys]).unwrap();
            graph.launch(&stream).unwrap();
            assert_close(&out.to_f32().unwrap(), &wanted);
        }
        drop(graph);
        assert_eq!(take_outcome(0).allocations, allocations);
    });
}

#[test]
fn what_cannot_be_captured_is_refused_and_leaves_the_stream_usable() {
    alone(|| {
        let device = devices().remove(1);
        let nothing = || Ok::<(), flashcore_api::Error>(());
        assert_eq!(mistake(Graph::capture(&Device::cpu().default_stream(), nothing)), (Mistake::Device, "stream"));
        assert_eq!(mistake(Graph::capture(&device.default_stream(), nothing)), (Mistake::Value, "stream"));
        let stream = device.new_stream().unwrap();
        let mut tensor = table(&device, &[1], &[1]);
        assert_eq!(mistake(Graph::capture(&stream, || tensor.write(&stream, &[2]))), (Mistake::Device, "from"));
        tensor.write(&stream, &[3]).unwrap();
        assert_eq!(tensor.to_vec::<i32>().unwrap(), [3]);
    });
}

#[test]
fn a_plan_may_be_dropped_with_work_in_flight_on_a_stream_that_it_only_borrowed() {
    alone(|| {
        let device = devices().remove(1);
        let [q, cache] = decoding(&device);
        let matrix = sample::matrix(1, [32, 32], [16, 16], DType::F16, |_| 1).unwrap();
        let weights = matrix.to_device(&device, DType::F16).unwrap();
        let dense = normal(&device, 4, &[32, 8]);
        let attention = Attention::new().plan(&device, (&q, &cache, &cache)).unwrap();
        let product = Matmul::new().plan(&device, (&weights, &dense)).unwrap();
        let mut out = attention.new_output((&q, &cache, &cache)).unwrap().out;
        let mut c = product.new_output((&weights, &dense)).unwrap();
        // Taking an outcome runs all queued work, so it comes first.
        let before = take_outcome(0);
        let mut raw = null_mut();
        // SAFETY: the context is current, and the stream is destroyed only after its last use.
        unsafe {
            sys::cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32).result().unwrap();
            let stream = Stream::from_raw(&device, raw.cast());
            attention.run(&stream, (&q, &cache, &cache), &mut out, None).unwrap();
            product.run(&stream, (&weights, &dense), &mut c).unwrap();
        }
        drop((attention, product));
        // A free that did not follow the borrowed stream would come before its kernels now.
        device.default_stream().synchronize().unwrap();
        let after = take_outcome(0);
        // SAFETY: as above.
        unsafe { sys::cuStreamDestroy_v2(raw).result().unwrap() };
        assert!(after.fault.is_none() && after.allocations < before.allocations);
        assert_eq!(after.device_waits, before.device_waits);
        assert_eq!(c.to_f32().unwrap(), Matmul::new().run(&device, (&weights, &dense)).unwrap().to_f32().unwrap());
    });
}

#[test]
fn kernels_that_no_plan_holds_can_be_unloaded() {
    alone(|| {
        let device = devices().remove(1);
        let Backend::Cuda(gpu) = Backend::of(&device) else { unreachable!() };
        let x = normal(&device, 1, &[1, 1, 16, 64]);
        let plans = [Attention::new(), Attention::new().causal()].map(|kind| kind.plan(&device, (&x, &x, &x)).unwrap());
        let [kept, dropped] = plans;
        gpu.unload_unused(0).unwrap();
        let loaded = take_outcome(0).modules;
        let mut out = kept.new_output((&x, &x, &x)).unwrap().out;
        dropped.run(&device.default_stream(), (&x, &x, &x), &mut out, None).unwrap();
        drop(dropped);
        gpu.unload_unused(0).unwrap();
        assert_eq!(take_outcome(0).modules, loaded - 1);
        kept.run(&device.default_stream(), (&x, &x, &x), &mut out, None).unwrap();
        assert_eq!(out.to_f32().unwrap(), Attention::new().run(&device, (&x, &x, &x)).unwrap().out.to_f32().unwrap());
    });
}
