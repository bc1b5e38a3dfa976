//! Each Python thread's recent plans.

use flashcore_api::PlanCache;

thread_local! {
    pub static PLANS: PlanCache = const { PlanCache::new() };
}
