//! The gated delta rule. Errors use the names of Flash Linear Attention and vLLM.

use std::time::Duration;

use flashcore_api::{DeltaBackwardInputs, DeltaGradientsMut, DeltaInputs, DeltaRule, StateLayout, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{Names, bad_argument};
use crate::plans::PLANS;
use crate::tensors::{Site, Tensor};

const NAMES: Names =
    &[("state", "initial_state"), ("state_indices", "ssm_state_indices"), ("accepted_tokens", "num_accepted_tokens")];

type Owned<'py> = Bound<'py, PyAny>;

/// The arguments of both passes, in the order of the operator's: `q`, `k`, `v`, `g`, `beta`, `initial_state`,
/// `cu_seqlens`, the scale, whether to normalise, and whether the states' values come first.
#[derive(FromPyObject)]
pub struct Arguments<'py>(
    Owned<'py>,
    Owned<'py>,
    Owned<'py>,
    Owned<'py>,
    Owned<'py>,
    Option<Owned<'py>>,
    Option<Owned<'py>>,
    Option<f32>,
    bool,
    bool,
);

/// `state_indices` and `accepted_tokens`.
type PoolTables<'py> = Option<(Owned<'py>, Option<Owned<'py>>)>;

impl Arguments<'_> {
    fn read<'a>(&'a self, threads: usize, pool: &'a PoolTables) -> PyResult<(Site, DeltaRule, DeltaInputs<'a>)> {
        let Self(q, k, v, g, beta, initial_state, cu_seqlens, scale, l2_norm, value_first) = self;
        let site = Site::of("q", q, threads, NAMES)?;
        let mut inputs = DeltaInputs::new(
            site.read("q", q)?,
            site.read("k", k)?,
            site.read("v", v)?,
            site.read("g", g)?,
            site.read("beta", beta)?,
        );
        if let Some(state) = initial_state {
            inputs = inputs.initial_state(site.read("initial_state", state)?);
        }
        if let Some(offsets) = cu_seqlens {
            inputs = inputs.cu_seqlens(site.read("cu_seqlens", offsets)?);
        }
        if let Some((indices, counts)) = pool {
            inputs = inputs.state_indices(site.read("state_indices", indices)?);
            if let Some(counts) = counts {
                inputs = inputs.accepted_tokens(site.read("accepted_tokens", counts)?);
            }
        }
        let mut rule = scale.iter().copied().fold(DeltaRule::new(), DeltaRule::scale);
        if *l2_norm {
            rule = rule.l2_norm();
        }
        if *value_first {
            rule = rule.state_layout(StateLayout::ValueFirst);
        }
        Ok((site, rule, inputs))
    }
}

fn write_optional<'a>(
    site: &Site,
    name: &'static str,
    tensor: Option<Tensor<'a, '_>>,
) -> PyResult<Option<ViewMut<'a>>> {
    tensor.map(|tensor| site.write(name, tensor)).transpose()
}

/// Fills `out`, and `state` if it is given. With `pool`, that is a pool which is updated in place.
#[pyfunction]
#[pyo3(signature = (threads, arguments, pool, out, state, /))]
pub fn delta_rule(
    threads: usize,
    arguments: Arguments,
    pool: PoolTables,
    out: Tensor,
    state: Option<Tensor>,
) -> PyResult<()> {
    let (site, rule, inputs) = arguments.read(threads, &pool)?;
    let views = (site.write("out", out)?, write_optional(&site, "state", state)?);
    site.run(out.py(), |stream| PLANS.with(|plans| plans.delta_rule(&rule, stream, inputs, views.0, views.1)))
}

/// Fills the gradients of `q`, `k`, `v`, `g` and `beta`, and `d_initial_state` if it is given.
#[pyfunction]
#[pyo3(signature = (threads, arguments, d_out, d_final_state, gradients, d_initial_state, /))]
pub fn delta_rule_backward(
    threads: usize,
    arguments: Arguments,
    d_out: Tensor,
    d_final_state: Option<Tensor>,
    gradients: [Owned; 5],
    d_initial_state: Option<Tensor>,
) -> PyResult<()> {
    let (site, rule, forward) = arguments.read(threads, &None)?;
    let mut inputs = DeltaBackwardInputs::new(forward, site.read("d_out", d_out)?);
    if let Some(gradient) = site.read_optional("d_final_state", d_final_state)? {
        inputs = inputs.d_final_state(gradient);
    }
    let [d_q, d_k, d_v, d_g, d_beta] = &gradients;
    let views = DeltaGradientsMut {
        d_q: site.write("d_q", d_q)?,
        d_k: site.write("d_k", d_k)?,
        d_v: site.write("d_v", d_v)?,
        d_g: site.write("d_g", d_g)?,
        d_beta: site.write("d_beta", d_beta)?,
        d_initial_state: write_optional(&site, "d_initial_state", d_initial_state)?,
    };
    site.run(d_out.py(), |stream| PLANS.with(|plans| plans.delta_rule_backward(&rule, stream, inputs, views)))
}

/// Which kernel the call gets, and why. It first compiles those of smaller calls or tunes, if it is asked to.
#[pyfunction]
#[pyo3(signature = (threads, arguments, pool, warms_up, tuning_seconds, /))]
pub fn explain_delta_rule(
    py: Python,
    threads: usize,
    arguments: Arguments,
    pool: PoolTables,
    warms_up: bool,
    tuning_seconds: Option<f64>,
) -> PyResult<String> {
    let (site, rule, inputs) = arguments.read(threads, &pool)?;
    let budget = tuning_seconds.map(Duration::try_from_secs_f64).transpose();
    let budget = budget.map_err(|error| bad_argument::<PyValueError>("seconds", error))?;
    site.run(py, |stream| {
        if warms_up {
            rule.warm_up(stream.device(), inputs)?;
        }
        if let Some(budget) = budget {
            // The tuner reads the inputs on a stream of its own.
            stream.synchronize()?;
            rule.clone().tuned(budget).plan(stream.device(), inputs)?;
        }
        PLANS.with(|plans| plans.explain_delta_rule(&rule, stream.device(), inputs))
    })
}
