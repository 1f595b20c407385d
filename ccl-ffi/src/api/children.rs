//! Calls that make a communicator from another.

use std::ffi::c_int;
use std::sync::Arc;

use ccl::{Canceller, Settings};

use crate::backend::Child;
use crate::boundary::export;
use crate::comm::Comm;
use crate::config::NcclConfig;
use crate::group;
use crate::handles::Handle;
use crate::pointers::{Out, Versioned};
use crate::status::Result;
use crate::task::Task;

const NO_COLOR: c_int = -1;

export! {
    twice

    fn ncclCommSplit(
        parent: Handle, color: c_int, key: c_int, child: Out<Handle>, config: Versioned<NcclConfig>,
    ) {
        group::member(|| {
            // Other negative colours are ordinary ones, as in NCCL.
            let color = (color != NO_COLOR).then_some(color.cast_unsigned());
            derive(parent.comm()?, child, config, move |parent, settings| {
                Ok(parent.joined()?.split(color, key.into(), settings)?)
            })
        })
    }
}

/// Stores the child that `make` gives. It is the parent that shows progress and failure.
fn derive(
    parent: Arc<Comm>,
    out: Out<Handle>,
    config: Versioned<NcclConfig>,
    make: impl FnOnce(&Comm, Settings) -> Result<Option<Child>> + Send + 'static,
) -> Result<()> {
    let slot = out.slot("newcomm")?;
    parent.ready()?;
    let options = parent.options.for_child(config)?;
    slot.set(Handle::NULL);
    group::perform(vec![Task::new(parent, move |parent| {
        let Some(backend) = make(parent, options.settings.clone())? else { return Ok(()) };
        let child = Comm::new(options, Canceller::default());
        child.join(backend);
        parent.unless_aborted(|| slot.set(Handle::open(child)))
    })])
}
