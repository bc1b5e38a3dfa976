//! Vectors that grow with a matrix. Running out of memory is an error here, where the standard library would abort.

use flashcore_runtime::Result;
use flashcore_runtime::check::try_with_capacity;

pub(crate) fn try_collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = try_with_capacity(items.len())?;
    collected.extend(items);
    Ok(collected)
}

#[inline]
pub(crate) fn try_push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    if items.try_reserve(1).is_err() {
        // This gives the error, unless memory has just come free.
        let mut larger = try_with_capacity(2 * items.len() + 1)?;
        larger.append(items);
        *items = larger;
    }
    items.push(item);
    Ok(())
}
