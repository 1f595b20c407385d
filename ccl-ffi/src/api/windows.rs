//! Windows: the memory that peers may put into.

use std::ffi::c_int;
use std::sync::Arc;

use crate::boundary::export;
use crate::group;
use crate::handles::Handle;
use crate::pointers::Out;
use crate::status::{Failure, lock};

export! {
    twice

    fn ncclCommWindowRegister(
        comm: Handle, start: *mut u8, len: usize, window: Out<Handle>, flags: c_int,
    ) {
        let slot = window.slot("win")?;
        slot.set(Handle::NULL);
        let comm = comm.comm()?;
        let backend = comm.ready()?;
        if start.is_null() || len == 0 {
            return Err(Failure::argument("the window is NULL or empty", "pass at least one byte"));
        }
        let window: Arc<_> = backend.register_window(start, len, flags)?.into();
        group::await_peers(&comm, &window)?;
        let handle = window.address().map_or_else(Handle::fresh, Handle::at);
        lock(&comm.windows).insert(handle, window);
        slot.set(handle);
        Ok(())
    }

    /// Works in any state, since clients deregister before they abort.
    fn ncclCommWindowDeregister(comm: Handle, handle: Handle) {
        let window = lock(&comm.comm()?.windows).remove(&handle);
        if window.is_none() && handle != Handle::NULL {
            let remedy = "deregister each window once, on the communicator that gave it";
            return Err(Failure::usage("the window is not registered", remedy));
        }
        Ok(())
    }

    fn ncclWinGetUserPtr(comm: Handle, window: Handle, start: Out<*mut u8>) {
        let (comm, slot) = (comm.comm()?, start.slot("outUserPtr")?);
        slot.set(comm.window(window)?.start());
        Ok(())
    }
}
