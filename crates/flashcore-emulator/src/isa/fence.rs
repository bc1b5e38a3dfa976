//! `fence` and `membar`.

use super::decoder::Decoder;
use super::{Action, action};
use crate::fault::{Result, ensure};
use crate::machine::{Queue, Scope, Step, lanes_of};

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    if d.take_all(&["proxy", "async"]) {
        return proxy_fence(d);
    }
    let is_for_mbarriers = d.take("mbarrier_init");
    d.take_ordering();
    let ordering = d.ordering;
    let scope = ordering.scope.ok_or_else(|| d.unknown())?;
    // Within a cluster, barriers are taken to give all the order that there is.
    if is_for_mbarriers || scope < Scope::Gpu {
        return action(|_| Ok(()));
    }
    // A fence that names neither does both.
    let acquires = ordering.acquires || !ordering.releases;
    let releases = ordering.releases || !ordering.acquires;
    action(move |step| {
        for lane in lanes_of(step.lanes) {
            if acquires {
                step.warp.timeline.acquire_by_fence(lane);
            }
            if releases {
                step.warp.timeline.release_by_fence(lane);
            }
        }
        Ok(())
    })
}

fn proxy_fence(d: &mut Decoder) -> Result<Action> {
    ensure!(d.target().capability() >= 90, InvalidPtx, "fence.proxy.async needs sm_90");
    let space = d.take_one_of(&["shared::cta", "shared::cluster", "global"]);
    let covers_shared = space != Some("global");
    let covers_global = matches!(space, None | Some("global"));
    action(move |step| {
        if covers_shared {
            step.warp.timeline.fence_shared_proxy(step.lanes, step.cluster.warps_at_start);
        }
        if covers_global && step.grid.launch.strict {
            fence_global_proxy(step);
        }
        Ok(())
    })
}

/// The lanes' own bulk writes come last, so that whoever acquires them needs a fence too.
fn fence_global_proxy(step: &mut Step) {
    for lane in lanes_of(step.lanes) {
        step.warp.timeline.fence_global_proxy(lane);
    }
    if step.owns(Queue::BulkStore) {
        step.warp.timeline.publish_bulk_writes();
    }
}
