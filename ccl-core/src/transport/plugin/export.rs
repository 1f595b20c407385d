//! A Rust transport behind the C table.
//!
//! Every function here relies on its caller to follow `ccl_transport.h`: `this` came from `open`
//! and is used by one thread at a time, and all other pointers are valid for their purpose.

use alloc::boxed::Box;
use alloc::string::String;
use core::any::Any;
use core::ffi::c_void;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::slice;

use super::Open;
use super::setup::RawSetup;
use super::status::Status;
use super::table::{
    BORROWS, Failure, MAX_ADDRESS, RawCost, RawDirect, RawRegion, Table, This, VERSION, copy_known,
};
use crate::transport::{Arrival, LinkId, Registration};
use crate::types::{Error, ErrorKind, Result, Signature};

/// `std::panic::catch_unwind`, supplied by the caller because this crate is `no_std`.
pub trait CatchPanic {
    /// Runs `work`, and returns the payload if it panics.
    fn catch<R>(work: impl FnOnce() -> R) -> Result<R, Box<dyn Any + Send>>;
}

/// The table of `T`.
pub const fn table_of<T: Open, C: CatchPanic>() -> Table {
    Table {
        size: size_of::<Table>() as u32,
        version: VERSION,
        name: T::NAME.as_ptr(),
        open: Some(Shim::<T, C>::open),
        close: Some(Shim::<T, C>::close),
        address: Some(Shim::<T, C>::address),
        reach: Some(Shim::<T, C>::reach),
        connect: Some(Shim::<T, C>::connect),
        reserve: Some(Shim::<T, C>::reserve),
        send: Some(Shim::<T, C>::send),
        receive: Some(Shim::<T, C>::receive),
        release: Some(Shim::<T, C>::release),
        flush: Some(Shim::<T, C>::flush),
        progress: Some(Shim::<T, C>::progress),
        borrows: Some(Shim::<T, C>::borrows),
        arm: Some(Shim::<T, C>::arm),
        cancel: Some(Shim::<T, C>::cancel),
        register_memory: Some(Shim::<T, C>::register_memory),
        deregister_memory: Some(Shim::<T, C>::deregister_memory),
        direct: Some(Shim::<T, C>::direct),
        connect_direct: Some(Shim::<T, C>::connect_direct),
        is_ready: Some(Shim::<T, C>::is_ready),
        post_send: Some(Shim::<T, C>::post_send),
        post_receive: Some(Shim::<T, C>::post_receive),
        test_send: Some(Shim::<T, C>::test_send),
        test_receive: Some(Shim::<T, C>::test_receive),
    }
}

struct Shim<T, C>(PhantomData<(T, C)>);

impl<T: Open, C: CatchPanic> Shim<T, C> {
    /// Runs `work`, which gives the value for `out`, or `None` while it is pending.
    unsafe fn answer<V>(
        out: *mut V,
        failure: Failure,
        work: impl FnOnce() -> Result<Option<V>>,
    ) -> Status {
        let result = C::catch(work).unwrap_or_else(|payload| Err(panicked(&*payload)));
        // SAFETY: see the top of the file.
        unsafe { (*failure).encode(result.map(|value| value.map(|v| out.write(v)).is_some())) }
    }

    /// As [`Self::answer`], for work on an open transport.
    unsafe fn with<V>(
        this: This,
        out: *mut V,
        failure: Failure,
        work: impl FnOnce(&mut T) -> Result<Option<V>>,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::answer(out, failure, || work(&mut *this.cast())) }
    }

    /// As [`Self::with`], for work that says only whether it is done.
    unsafe fn attempt(
        this: This,
        failure: Failure,
        work: impl FnOnce(&mut T) -> Result<bool>,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::with(this, &mut (), failure, |t| Ok(work(t)?.then_some(()))) }
    }

    unsafe extern "C" fn open(setup: *const RawSetup, this: *mut This, failure: Failure) -> Status {
        // SAFETY: see the top of the file.
        unsafe {
            Self::answer(this, failure, || {
                (*setup).forward_log();
                let transport = T::open(&(*setup).to_setup())?;
                let len = transport.address().len();
                if len > MAX_ADDRESS {
                    let problem = format_args!("its address is {len} bytes long");
                    let remedy = format_args!("keep it within {MAX_ADDRESS} bytes");
                    return Err(Error::new(ErrorKind::System, problem, remedy));
                }
                Ok(Some(Box::into_raw(Box::new(transport)).cast()))
            })
        }
    }

    unsafe extern "C" fn close(this: This) {
        // SAFETY: see the top of the file.
        let _ = C::catch(|| drop(unsafe { Box::from_raw(this.cast::<T>()) }));
    }

    unsafe extern "C" fn address(this: This, out: *mut u8) -> usize {
        // SAFETY: see the top of the file.
        unsafe {
            let address = C::catch(|| (*this.cast::<T>()).address()).unwrap_or_default();
            let len = address.len().min(MAX_ADDRESS);
            ptr::copy_nonoverlapping(address.as_ptr(), out, len);
            len
        }
    }

    unsafe extern "C" fn reach(this: This, to: *const u8, len: usize, out: *mut RawCost) -> i32 {
        // SAFETY: see the top of the file.
        unsafe {
            let cost = C::catch(|| (*this.cast::<T>()).reach(slice::from_raw_parts(to, len)));
            let Ok(Some(cost)) = cost else { return 0 };
            copy_known(&RawCost::new(cost), out, (*out).size);
        }
        1
    }

    unsafe extern "C" fn connect(
        this: This,
        peer: u32,
        channel: u8,
        address: *const u8,
        len: usize,
        link: *mut LinkId,
        failure: Failure,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe {
            let address = slice::from_raw_parts(address, len);
            Self::with(this, link, failure, |t| t.connect(peer as _, channel, address).map(Some))
        }
    }

    unsafe extern "C" fn reserve(
        this: This,
        link: LinkId,
        len: usize,
        slot: *mut *mut u8,
        failure: Failure,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::with(this, slot.cast(), failure, |t| t.reserve(link, len)) }
    }

    unsafe extern "C" fn send(
        this: This,
        link: LinkId,
        signature: *const Signature,
        data: *const u8,
        len: usize,
        failure: Failure,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe {
            Self::with(this, &mut (), failure, |t| t.send(link, *signature, data, len).map(Some))
        }
    }

    unsafe extern "C" fn receive(
        this: This,
        link: LinkId,
        target: *mut u8,
        target_len: usize,
        arrival: *mut Arrival,
        failure: Failure,
    ) -> Status {
        let target = NonNull::new(ptr::slice_from_raw_parts_mut(target, target_len));
        // SAFETY: see the top of the file.
        unsafe { Self::with(this, arrival, failure, |t| t.receive(link, target)) }
    }

    unsafe extern "C" fn release(this: This, link: LinkId, failure: Failure) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::with(this, &mut (), failure, |t| t.release(link).map(Some)) }
    }

    unsafe extern "C" fn flush(this: This, link: LinkId, failure: Failure) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::attempt(this, failure, |t| t.flush(link)) }
    }

    unsafe extern "C" fn progress(this: This, failure: Failure) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::with(this, &mut (), failure, |t| t.progress().map(Some)) }
    }

    unsafe extern "C" fn borrows(this: This, link: LinkId, data: *const u8, len: usize) -> i32 {
        // SAFETY: see the top of the file.
        let borrow = C::catch(|| unsafe { (*this.cast::<T>()).borrows(link, data, len) }).ok();
        BORROWS.iter().position(|known| Some(*known) == borrow).unwrap_or(0) as i32
    }

    unsafe extern "C" fn arm(this: This, descriptor: *mut i32, failure: Failure) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::with(this, descriptor, failure, |t| Ok(Some(t.arm()?.unwrap_or(-1)))) }
    }

    /// A panic here ends the process, since the caller's memory could still be in use.
    unsafe extern "C" fn cancel(this: This) {
        // SAFETY: see the top of the file.
        unsafe { (*this.cast::<T>()).cancel() }
    }

    unsafe extern "C" fn register_memory(
        this: This,
        region: *const RawRegion,
        out: *mut *mut c_void,
        failure: Failure,
    ) -> Status {
        let into_raw = |registration: Registration| Box::into_raw(Box::new(registration)).cast();
        // SAFETY: see the top of the file.
        unsafe {
            Self::with(this, out, failure, |t| {
                Ok(Some(t.register(RawRegion::read(region))?.map_or(ptr::null_mut(), into_raw)))
            })
        }
    }

    unsafe extern "C" fn deregister_memory(registration: *mut c_void) {
        // SAFETY: the pointer came from `register_memory`.
        let _ = C::catch(|| drop(unsafe { Box::from_raw(registration.cast::<Registration>()) }));
    }

    unsafe extern "C" fn direct(this: This, to: *const u8, len: usize, out: *mut RawDirect) -> i32 {
        // SAFETY: see the top of the file.
        unsafe {
            let direct = C::catch(|| (*this.cast::<T>()).direct(slice::from_raw_parts(to, len)));
            let Ok(Some(direct)) = direct else { return 0 };
            copy_known(&RawDirect::new(direct), out, (*out).size);
        }
        1
    }

    unsafe extern "C" fn connect_direct(
        this: This,
        peer: u32,
        channel: u8,
        address: *const u8,
        len: usize,
        link: *mut LinkId,
        failure: Failure,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe {
            let address = slice::from_raw_parts(address, len);
            Self::with(this, link, failure, |t| {
                t.connect_direct(peer as _, channel, address).map(Some)
            })
        }
    }

    unsafe extern "C" fn is_ready(this: This, link: LinkId, failure: Failure) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::attempt(this, failure, |t| t.is_ready(link)) }
    }

    unsafe extern "C" fn post_send(
        this: This,
        link: LinkId,
        data: *const u8,
        len: usize,
        failure: Failure,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::attempt(this, failure, |t| t.post_send(link, data, len)) }
    }

    unsafe extern "C" fn post_receive(
        this: This,
        link: LinkId,
        data: *mut u8,
        capacity: usize,
        failure: Failure,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::attempt(this, failure, |t| t.post_receive(link, data, capacity)) }
    }

    unsafe extern "C" fn test_send(this: This, link: LinkId, failure: Failure) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::attempt(this, failure, |t| t.test_send(link)) }
    }

    unsafe extern "C" fn test_receive(
        this: This,
        link: LinkId,
        len: *mut usize,
        failure: Failure,
    ) -> Status {
        // SAFETY: see the top of the file.
        unsafe { Self::with(this, len, failure, |t| t.test_receive(link)) }
    }
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let message = (payload.downcast_ref::<&str>().copied())
        .or(payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("no message");
    Error::new(ErrorKind::System, format_args!("it panicked: {message}"), "tell its authors")
}
