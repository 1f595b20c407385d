//! Allocation and registration of buffers.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ccl::Settings;

use crate::backend::{Device, Resource};
use crate::boundary::export;
use crate::handles::Handle;
use crate::pointers::Out;
use crate::status::{Failure, lock};

/// By address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Resource>> = Mutex::new(BTreeMap::new());

export! {
    twice

    fn ncclMemAlloc(start: Out<*mut u8>, len: usize) {
        let slot = start.slot("ptr")?;
        slot.set(std::ptr::null_mut());
        if len > 0 {
            let (start, owner) = Device::current(Settings::from_env()?.host_device)?.allocate(len)?;
            lock(&ALLOCATIONS).insert(start.addr(), owner);
            slot.set(start);
        }
        Ok(())
    }

    fn ncclMemFree(start: *mut u8) {
        // Freeing may wait for the GPU, so the owner is dropped after the lock is released.
        let owner = lock(&ALLOCATIONS).remove(&start.addr());
        if owner.is_none() && !start.is_null() {
            let problem = format_args!("{start:p} is not an allocation of ncclMemAlloc");
            return Err(Failure::argument(problem, "free each of those once, by its start"));
        }
        Ok(())
    }

    /// A null or empty buffer gets a null handle.
    fn ncclCommRegister(comm: Handle, start: *mut u8, len: usize, handle: Out<Handle>) {
        let slot = handle.slot("handle")?;
        slot.set(Handle::NULL);
        let comm = comm.comm()?;
        let backend = comm.ready()?;
        if !start.is_null() && len > 0 {
            let (registration, handle) = (backend.register(start, len)?, Handle::fresh());
            lock(&comm.registrations).insert(handle, registration);
            slot.set(handle);
        }
        Ok(())
    }

    /// Works in any state, since clients deregister before they abort.
    fn ncclCommDeregister(comm: Handle, handle: Handle) {
        let registration = lock(&comm.comm()?.registrations).remove(&handle);
        if registration.is_none() && handle != Handle::NULL {
            let remedy = "deregister each handle once, on the communicator that gave it";
            return Err(Failure::usage("the handle is not registered", remedy));
        }
        Ok(())
    }
}
