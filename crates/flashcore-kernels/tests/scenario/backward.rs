//! The check of the backward pass.

use fastrand::Rng;
use flashcore_kernels::backward_reference::Accuracy;
use flashcore_kernels::rules::Captures;
use flashcore_kernels::{BackwardCall, BackwardInputs};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::{Strided, run};
use flashcore_runtime::{Candidate, DType, Device, Result, Tensor};

use super::batch::{Batch, PLAIN};
use super::hidden::Visibility;
use super::prepared::{Memory, Prepared};

/// The rows of each gradient that are held against the reference.
const CHECKED_ROWS: usize = 60;

impl Batch {
    /// With the tensors that both passes read. The CPU computes the forward pass's results.
    pub fn prepare(&self, random: &mut Rng) -> Prepared<'_> {
        let mut prepared = self.prepare_forward(random);
        let cpu = Device::cpu();
        let (status, results) = prepared.run_forward(random, &cpu, &prepared.upload(&cpu), None);
        status.unwrap();
        let mut d_out = normal(random.u64(..), results.out.len(), self.dtype);
        d_out.iter_mut().for_each(|value| *value *= self.loss_scale);
        let d_lse = normal(random.u64(..), results.lse.len(), DType::F32);
        let valid = self.valid_queries();
        let columns = Some(self.head_dims[1]);
        for (name, dtype, columns, values) in [
            ("out", self.dtype, columns, results.out),
            ("lse", DType::F32, None, results.lse),
            ("d_out", self.dtype, columns, d_out),
            ("d_lse", DType::F32, None, d_lse),
        ] {
            prepared.tensors.insert(name, self.tensor(random, (&self.queries, &valid), dtype, columns, values));
        }
        prepared
    }
}

impl Prepared<'_> {
    /// Raises `lse`, as keys outside the call would.
    pub fn raise_lse(&mut self, by: f32) {
        let values: Vec<f32> = self.values("lse").iter().map(|lse| lse + by).collect();
        let shape = self.batch.queries.shape(self.batch.options.layout);
        self.tensors.insert("lse", Strided::plain(DType::F32, &shape, &values));
    }

    pub fn call<'m>(
        &self,
        device: &Device,
        memory: &'m Memory,
        captures: &'m Option<Captures<'m>>,
    ) -> BackwardCall<'m> {
        let view = |name| self.tensors[name].view(&memory[name]);
        let mut inputs = BackwardInputs::new(self.inputs(memory, captures), view("out"), view("lse"), view("d_out"));
        if self.batch.has_d_lse {
            inputs = inputs.d_lse(view("d_lse"));
        }
        if self.batch.mask_gradient {
            inputs = inputs.mask_gradient();
        }
        for &table in &self.batch.table_gradients {
            inputs = inputs.table_gradient(table);
        }
        BackwardCall::new(device, &self.batch.options, &inputs).unwrap()
    }

    /// Runs one of the call's candidates on outputs that hold NaN, and gives the row-major gradients and any fault.
    pub fn run(
        &self,
        random: &mut Rng,
        device: &Device,
        call: &BackwardCall,
        candidate: Candidate<flashcore_kernels::Backward>,
    ) -> (Vec<Vec<f32>>, Result<()>) {
        let mut layouts = Vec::new();
        for (at, form) in call.gradient_forms().into_iter().enumerate() {
            // After those of Q, K, V, the mask and the sinks come the tables' gradients, which are contiguous.
            let lay = if at < 5 { self.batch.lay } else { PLAIN };
            layouts.extend(form.map(|(dtype, shape)| lay(random, dtype, shape, &[])));
        }
        let mut memory: Vec<Tensor> = layouts.iter().map(|layout| layout.upload(device)).collect();
        let views = layouts.iter().zip(&mut memory).map(|(layout, memory)| layout.view_mut(memory));
        let gradients = call.sorted_gradients(device, call.sort_gradients(views)).unwrap();
        // SAFETY: the candidate and the gradients are this call's, on this device.
        let outcome = unsafe { run(candidate, device, call, &gradients) };
        (layouts.iter().zip(&memory).map(|(layout, memory)| layout.read(memory)).collect(), outcome)
    }

    pub fn assert_accurate(&self, gradients: &[Vec<f32>], context: &str) {
        let cpu = Device::cpu();
        let memory = self.upload(&cpu);
        let captures = self.captures(&memory);
        let call = self.call(&cpu, &memory, &captures);
        let accuracy = Accuracy::of(&call, gradients, CHECKED_ROWS).unwrap();
        assert!(accuracy.is_within_bounds(), "{context}: {:?}: {accuracy:?}", call.problem);
        assert!(gradients.iter().flatten().all(|value| value.is_finite()), "{context}: {:?}: not finite", call.problem);
        let visibility = Visibility::of(self.batch);
        let seen = self.batch.keys.used_rows(self.batch.options.layout, |key| visibility.is_seen(key));
        for (gradient, columns) in gradients[1..].iter().zip(self.batch.head_dims) {
            for (values, &is_seen) in gradient.chunks(columns).zip(&seen) {
                assert!(is_seen || values.iter().all(|&value| value == 0.0), "{context}: a hidden key has a gradient");
            }
        }
    }
}
