//! Calls. The only function that can be called is the one behind `assert`.

use super::decoder::Decoder;
use super::{Action, flow};
use crate::fault::{Result, fault};

pub(super) fn call(d: &mut Decoder) -> Result<Action> {
    d.take("uni");
    if d.name()? != "__assertfail" {
        return Err(d.unknown());
    }
    let arguments = d.sources(5)?;
    flow(move |step| {
        let text =
            |at: usize| step.grid.launch.kernel.string(step.read(arguments[at])[step.lanes.trailing_zeros() as usize]);
        Err(fault!(Trap, "{}: assertion `{}` failed", text(3), text(0)))
    })
}

/// A call's arguments are kept as registers.
pub(super) fn pass_argument(d: &mut Decoder) -> Result<Action> {
    d.kind()?;
    let (to, from) = (d.argument()?, d.source()?);
    super::action(move |step| {
        step.write(to, step.read::<u64>(from));
        Ok(())
    })
}
