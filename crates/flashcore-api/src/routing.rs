//! The steps of a mixture of experts (MoE) before and after its grouped products.

use flashcore_sparse::{PermuteCall, UnpermuteCall};

use crate::policy::Policy;
use crate::{PlanCache, Result, Stream, View, ViewMut};

impl PlanCache {
    /// Sorts a router's choices by expert. [`PermuteCall::new`] describes the tensors.
    #[doc(hidden)]
    pub fn permute(&self, stream: &Stream, choices: View, tables: [ViewMut; 3]) -> Result<()> {
        let call = PermuteCall::new(stream.device(), choices, tables)?;
        // SAFETY: the call was checked against the stream's device.
        unsafe { self.permute.run(stream, &Policy::default(), &call, &()) }
    }

    /// Adds up each token's results by the router's weights. [`UnpermuteCall::new`] describes the tensors.
    #[doc(hidden)]
    pub fn unpermute(&self, stream: &Stream, results: View, places: View, weights: View, out: ViewMut) -> Result<()> {
        let call = UnpermuteCall::new(stream.device(), results, places, weights, out)?;
        // SAFETY: the call was checked against the stream's device.
        unsafe { self.unpermute.run(stream, &Policy::default(), &call, &()) }
    }

    /// The backward pass of that sum, on the CPU. [`UnpermuteCall::backward`] describes the tensors.
    #[doc(hidden)]
    pub fn unpermute_backward(stream: &Stream, inputs: [View; 4], gradients: [ViewMut; 2]) -> Result<()> {
        UnpermuteCall::backward(stream.device(), inputs, gradients)
    }
}
