//! Checks the contenders against each other and times them in turns, as the sweep's `timing.py` does.

use std::time::Instant;

use candle_core::{Context, DType, Result, Tensor};
use serde_json::{Map, Value, json};

const ROUNDS: usize = 5;
const TURN_SECONDS: f64 = 2e-3;
/// A peer that takes this many times as long as the fastest is not timed again.
const HOPELESS: f64 = 2.5;
/// Of a result's norm. A peer may round each step to 16 bits.
const TOLERANCE: f32 = 2e-2;
/// A result whose values are below this is rounding.
const SMALLEST_RMS: f32 = 1e-2;

pub type Contender<'a> = &'a dyn Fn() -> Result<Tensor>;

/// The seconds of a call, over as many calls as fill a turn.
fn turn(contender: Contender) -> Result<f64> {
    let start = Instant::now();
    let mut calls = 0.0;
    while start.elapsed().as_secs_f64() < TURN_SECONDS {
        contender()?;
        calls += 1.0;
    }
    Ok(start.elapsed().as_secs_f64() / calls)
}

fn relative_difference(ours: &Tensor, theirs: &Tensor) -> Result<f32> {
    let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let theirs = theirs.to_dtype(DType::F32)?;
    let least_norm = SMALLEST_RMS * (theirs.elem_count() as f32).sqrt();
    Ok(norm(&(ours.to_dtype(DType::F32)? - &theirs)?)? / norm(&theirs)?.max(least_norm))
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

/// Returns the fields of an `Outcome` in `outcome.py`. A peer that refuses the cell is left out.
pub fn race(ours: Contender, peers: &[(&str, Contender)]) -> Result<Value> {
    let expected = ours()?.copy()?;
    let mut differing = Map::new();
    let mut entrants = Vec::new();
    for &(name, peer) in peers {
        let Ok(result) = peer() else { continue };
        let difference = relative_difference(&expected, &result)?;
        if difference <= TOLERANCE {
            entrants.push((name, peer, vec![turn(peer)?]));
        } else {
            differing.insert(name.into(), format!("result differs by {difference:.1e} of its norm").into());
        }
    }
    let fastest = entrants.iter().map(|(.., seconds)| seconds[0]).fold(f64::INFINITY, f64::min);
    entrants.retain(|(.., seconds)| seconds[0] < HOPELESS * fastest);

    let mut our_seconds = vec![turn(ours)?];
    for _ in 1..ROUNDS {
        for (_, peer, seconds) in &mut entrants {
            seconds.push(turn(*peer)?);
        }
        our_seconds.push(turn(ours)?);
    }
    let medians = entrants.into_iter().map(|(name, _, seconds)| (name, median(seconds)));
    let (peer, peer_seconds) = medians.min_by(|a, b| a.1.total_cmp(&b.1)).context("no peer agrees")?;
    Ok(
        json!({ "our_seconds": median(our_seconds), "peer": peer, "peer_seconds": peer_seconds, "differing": differing }),
    )
}
