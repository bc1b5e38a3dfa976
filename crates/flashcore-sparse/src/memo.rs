//! Lets the plans of one pattern share what they derive from it.
//!
//! It takes no lock: a thread that held one during a fork would leave the child waiting for ever.

use std::any::Any;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwapOption;
use flashcore_runtime::Result;

/// Tells apart the things of one type.
pub(crate) type Key = [usize; 4];

type Entry = (Key, Weak<dyn Any + Send + Sync>);

/// Each thing lasts only as long as some plan holds it.
#[derive(Default)]
pub(crate) struct Memo(ArcSwapOption<Vec<Entry>>);

// A panic cannot leave the list half changed.
impl UnwindSafe for Memo {}
impl RefUnwindSafe for Memo {}

impl Memo {
    /// The thing of this type and key. Two threads that ask at once may each make their own.
    pub fn get_or_make<T: Any + Send + Sync>(&self, key: Key, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut entries = self.0.load().as_deref().cloned().unwrap_or_default();
        for (known, thing) in &entries {
            if *known == key
                && let Some(thing) = thing.upgrade()
                && let Ok(thing) = thing.downcast()
            {
                return Ok(thing);
            }
        }
        let thing = Arc::new(make()?);
        let watcher: Weak<T> = Arc::downgrade(&thing);
        entries.retain(|(_, thing)| thing.strong_count() > 0);
        entries.push((key, watcher));
        self.0.store(Some(Arc::new(entries)));
        Ok(thing)
    }
}
