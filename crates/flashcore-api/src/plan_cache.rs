//! The plans that each thread's one-line calls used last.

use std::cell::RefCell;
use std::rc::Rc;

use flashcore_runtime::Result;

/// A plan on a GPU holds device memory, so only a few are kept.
const CAPACITY: usize = 32;

/// The most recent plan is first. Each thread has its own, so calls never wait for each other.
pub(crate) struct PlanCache<Plan>(RefCell<Vec<Rc<Plan>>>);

impl<Plan> PlanCache<Plan> {
    pub const fn new() -> Self {
        Self(RefCell::new(Vec::new()))
    }

    pub fn get_or_make(&self, fits: impl Fn(&Plan) -> bool, make: impl FnOnce() -> Result<Plan>) -> Result<Rc<Plan>> {
        let found = self.0.borrow().iter().position(|plan| fits(plan));
        let plan = match found {
            Some(at) => self.0.borrow_mut().remove(at),
            None => Rc::new(make()?),
        };
        let mut plans = self.0.borrow_mut();
        plans.truncate(CAPACITY - 1);
        plans.insert(0, plan.clone());
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_and_keeps_what_is_in_use() {
        let cache = PlanCache::new();
        cache.get_or_make(|_| false, || Ok(0)).unwrap();
        for size in 1..1000 {
            cache.get_or_make(|&plan| plan == size, || Ok(size)).unwrap();
            cache.get_or_make(|&plan| plan == 0, || panic!("the plan in use was dropped")).unwrap();
        }
        assert_eq!(cache.0.borrow().len(), CAPACITY);
    }
}
