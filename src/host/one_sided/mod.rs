//! Puts, signals and waits on host memory.

mod memory;
mod window;

use std::sync::{Arc, Mutex};

use ccl_core::{OneSidedCall, Result};

use self::memory::HostEndpoint;
pub use self::window::{RawWindow, Window};
use super::{Communicator, HostElement};
use crate::bootstrap::Job;
use crate::one_sided::{Driver, Waiter, Windows};
use crate::transports::OnDemand;

/// Its links are on transports of their own, so that its thread never contends with a collective.
pub(super) struct OneSided {
    driver: Driver<HostEndpoint>,
    windows: Windows<HostEndpoint>,
    /// How many windows there have been. Locked during a registration.
    registered: Mutex<u32>,
    may_spin: bool,
}

impl OneSided {
    /// `transports` names the one to each rank.
    pub fn new(job: &Job, transports: Arc<[Option<Arc<str>>]>, may_spin: bool) -> Self {
        let routes = OnDemand::new(job, transports);
        let driver = Driver::new(job, routes, Arc::new(|| ()), HostEndpoint::default());
        Self { windows: driver.windows(), driver, registered: Mutex::new(0), may_spin }
    }
}

impl Communicator {
    /// Writes `data` into `peer`'s part of `window`, from element `offset` on. The peer makes no
    /// call for that, and learns of it from a later [`signal`](Self::signal).
    ///
    /// The first put to a peer's window waits until the peer has made it. A put that does not fit
    /// there is refused.
    #[doc(alias = "MPI_Put")]
    pub fn put<T: HostElement>(
        &self,
        data: &[T],
        peer: usize,
        window: &Window<T>,
        offset: usize,
    ) -> Result<()> {
        self.put_slice(data, (peer, window, offset), None)
    }

    /// A [`put`](Self::put) and then a [`signal`](Self::signal), in one message.
    ///
    /// ```
    /// # let comm = ccl::Builder::local(1)?.remove(0).build()?;
    /// let (next, last) = ((comm.rank() + 1) % comm.size(), comm.size() - 1);
    /// let window = comm.window::<f32>(2)?;
    /// comm.put_signal(&[1.0, 2.0], next, &window, 0, 0)?;
    /// comm.wait_signal((comm.rank() + last) % comm.size(), 0, 1)?;
    /// let mut received = [0.0; 2];
    /// window.read(0, &mut received)?;
    /// assert_eq!(received, [1.0, 2.0]);
    /// # Ok::<(), ccl::Error>(())
    /// ```
    #[doc(alias = "ncclPutSignal")]
    pub fn put_signal<T: HostElement>(
        &self,
        data: &[T],
        peer: usize,
        window: &Window<T>,
        offset: usize,
        signal: u8,
    ) -> Result<()> {
        self.put_slice(data, (peer, window, offset), Some(signal))
    }

    /// Adds one to the counter `signal` that `peer` has for this rank, once all of this rank's
    /// earlier puts to it have landed.
    #[doc(alias = "ncclSignal")]
    pub fn signal(&self, peer: usize, signal: u8) -> Result<()> {
        // SAFETY: the call has no pointer.
        unsafe { self.one_sided_raw(&[OneSidedCall::Signal { peer, signal }]) }
    }

    /// Waits until `peer` has sent `signal` `count` times, and consumes those. It fails if the peer
    /// dies or leaves before that.
    #[doc(alias = "ncclWaitSignal")]
    pub fn wait_signal(&self, peer: usize, signal: u8, count: u64) -> Result<()> {
        // SAFETY: the call has no pointer.
        unsafe { self.one_sided_raw(&[OneSidedCall::Wait { peer, signal, count }]) }
    }

    fn put_slice<T: HostElement>(
        &self,
        data: &[T],
        (peer, window, offset): (usize, &Window<T>, usize),
        signal: Option<u8>,
    ) -> Result<()> {
        let (source, len) = (data.as_ptr().cast(), size_of_val(data));
        let (window, offset) = (window.number_on(self)?, offset.saturating_mul(size_of::<T>()));
        let put = OneSidedCall::Put { source, len, peer, window, offset, signal };
        // SAFETY: the source is a slice that outlives the call.
        unsafe { self.one_sided_raw(&[put]) }
    }

    /// Runs one-sided calls on raw pointers, in order. If one is refused, none starts.
    ///
    /// # Safety
    ///
    /// Each put's source is host memory of its length, which nothing writes to until this returns.
    pub unsafe fn one_sided_raw(&self, calls: &[OneSidedCall]) -> Result<()> {
        self.prepare_one_sided(calls)?;
        // SAFETY: passed on from the caller.
        let outcome = calls.iter().try_for_each(|call| unsafe { self.run_one_sided(call) });
        outcome.map_err(|error| error.on_rank(self.rank()))
    }

    /// Checks `calls`, and waits for their links and for their peers' windows.
    #[doc(hidden)]
    pub fn prepare_one_sided(&self, calls: &[OneSidedCall]) -> Result<()> {
        self.check()?;
        calls.iter().try_for_each(|call| {
            let prepared = call.check(self.size()).and_then(|()| self.prepare_call(call));
            prepared.map_err(|error| error.in_call(call).on_rank(self.rank()))
        })
    }

    fn prepare_call(&self, call: &OneSidedCall) -> Result<()> {
        let (OneSided { driver, windows, .. }, peer) = (&self.one_sided, call.peer());
        match *call {
            OneSidedCall::Put { window, .. } if peer == self.rank() => {
                call.check_window(windows.with_endpoint(|it| Some(it.windows.get(&window)?.len())))
            }
            _ if peer == self.rank() => Ok(()),
            _ => driver.prepare(call),
        }
    }

    /// # Safety
    ///
    /// As for [`one_sided_raw`](Self::one_sided_raw), with a call that has been prepared.
    unsafe fn run_one_sided(&self, call: &OneSidedCall) -> Result<()> {
        let (OneSided { driver, windows, may_spin, .. }, peer) = (&self.one_sided, call.peer());
        let waiter = Waiter { call, peer, may_spin: *may_spin };
        match *call {
            OneSidedCall::Wait { signal, count, .. } => {
                return driver.drive(waiter, |endpoint, _| endpoint.consume(peer, signal, count));
            }
            _ if peer != self.rank() => {
                let mut number = None;
                return driver.drive(waiter, |endpoint, engine| {
                    // SAFETY: `drive` returns only once the call is sent or the driver has failed.
                    let number = *number.get_or_insert_with(|| unsafe { endpoint.push(*call) });
                    Ok(endpoint.has_sent(number) && engine.is_flushed_to(peer))
                });
            }
            OneSidedCall::Put { source, len, window, offset, signal, .. } => {
                windows.with_endpoint(|endpoint| {
                    // SAFETY: the caller vouches for the source.
                    unsafe { endpoint.copy_in((window, offset), source, len) };
                    signal.into_iter().for_each(|signal| endpoint.count_signal(peer, signal));
                });
            }
            OneSidedCall::Signal { signal, .. } => {
                windows.with_endpoint(|endpoint| endpoint.count_signal(peer, signal));
            }
            _ => {}
        }
        Ok(())
    }
}
