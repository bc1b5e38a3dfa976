//! The one generator of attention calls for the property tests, and the checks of both passes against the f64 reference.
//! All padding is poisoned, and so is what no query sees of K and V.
//!
//! A [`Menu`] says what may be drawn, a [`Batch`] describes one call, and a [`Prepared`] holds its tensors.

#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

mod backward;
mod batch;
mod draw;
pub mod expressions;
mod faults;
mod forward;
mod hidden;
mod prepared;
mod side;

pub use self::batch::{Batch, PLAIN};
pub use self::draw::{ANY_CALL, Menu, one_of};
pub use self::prepared::Prepared;
pub use self::side::Side;
