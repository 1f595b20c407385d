//! Puts, signals and waits on GPU memory.

use ccl_core::{Element, OneSidedCall, Result};
use ccl_cuda::{AsStream, DeviceMemory, RawStream, allocation};

use super::calls::Started;
use super::{GpuCommunicator, Shared, Window};

/// Each is the call of the same name on a host [`Communicator`](crate::Communicator), ordered on
/// `stream`. The first put to a peer's window waits until the peer has made it.
impl GpuCommunicator {
    /// Writes `data` into `peer`'s part of `window`, from element `offset` on. The peer makes no
    /// call for that, and learns of it from a later [`signal`](Self::signal).
    pub fn put<T: Element, D: DeviceMemory<T>>(
        &self,
        data: D,
        peer: usize,
        window: &Window<T>,
        offset: usize,
        stream: &impl AsStream,
    ) -> Started<D> {
        self.start_put(data, (peer, window, offset), None, stream)
    }

    /// A [`put`](Self::put) and then a [`signal`](Self::signal), in one launch.
    #[doc(alias = "ncclPutSignal")]
    pub fn put_signal<T: Element, D: DeviceMemory<T>>(
        &self,
        data: D,
        peer: usize,
        window: &Window<T>,
        offset: usize,
        signal: u8,
        stream: &impl AsStream,
    ) -> Started<D> {
        self.start_put(data, (peer, window, offset), Some(signal), stream)
    }

    /// Adds one to the counter `signal` that `peer` has for this rank, once all of this rank's
    /// earlier puts to it have landed.
    #[doc(alias = "ncclSignal")]
    pub fn signal(&self, peer: usize, signal: u8, stream: &impl AsStream) -> Started<()> {
        self.start_one_sided((), || Ok(OneSidedCall::Signal { peer, signal }), stream)
    }

    /// Holds up `stream` until `peer` has sent `signal` `count` times, and consumes those. It fails
    /// if the peer dies or leaves before that.
    #[doc(alias = "ncclWaitSignal")]
    pub fn wait_signal(
        &self,
        peer: usize,
        signal: u8,
        count: u64,
        stream: &impl AsStream,
    ) -> Started<()> {
        self.start_one_sided((), || Ok(OneSidedCall::Wait { peer, signal, count }), stream)
    }

    fn start_put<T: Element, D: DeviceMemory<T>>(
        &self,
        data: D,
        (peer, window, offset): (usize, &Window<T>, usize),
        signal: Option<u8>,
        stream: &impl AsStream,
    ) -> Started<D> {
        let (source, count) = data.as_raw();
        let put = || {
            allocation::check_settled(source as u64).map_err(|it| it.on_rank(self.rank()))?;
            let (len, offset) = (count * size_of::<T>(), offset.saturating_mul(size_of::<T>()));
            let (source, window) = (source.cast_const().cast(), window.number_on(self)?);
            Ok(OneSidedCall::Put { source, len, peer, window, offset, signal })
        };
        self.start_one_sided(data, put, stream)
    }

    /// A put's source is `buffers`.
    fn start_one_sided<B: Send + 'static>(
        &self,
        buffers: B,
        call: impl FnOnce() -> Result<OneSidedCall>,
        stream: &impl AsStream,
    ) -> Started<B> {
        let raw = stream.as_raw();
        // SAFETY: the stream is borrowed, and the buffers are kept until the call has ended.
        let enqueue = || unsafe { self.enqueue_one_sided_raw(&[call()?], raw) }.map(|()| 0..0);
        self.start_owning(buffers, Default::default(), stream, enqueue)
    }

    /// Puts one-sided calls on `stream`, which may be being captured into a graph. They run in
    /// order, and neighbours share a launch. If one is refused, none starts.
    ///
    /// # Safety
    ///
    /// `stream` is live. Until the calls have ended, and in every replay, each source stays
    /// allocated and nothing writes to it. Every replay has ended before its windows are dropped.
    pub unsafe fn enqueue_one_sided_raw(
        &self,
        calls: &[OneSidedCall],
        stream: RawStream,
    ) -> Result<()> {
        let Shared { job, executor, relay, .. } = &*self.shared;
        self.shared.check()?;
        // SAFETY: passed on from the caller. The fault monitor keeps the executor until it is unused.
        let launch = || unsafe {
            let has_pieces = self.prepare_relayed(calls)?;
            let enqueue = || executor.enqueue_one_sided(calls, stream, job);
            let Some(relay) = relay.as_ref().filter(|_| has_pieces) else { return enqueue() };
            relay.expect_pieces(executor.status(), executor.is_capturing(stream)?, enqueue)
        };
        self.shared.after_launch(launch())
    }

    /// Checks one-sided calls, and waits for their links and windows, but launches nothing.
    #[doc(hidden)]
    pub fn prepare_one_sided(&self, calls: &[OneSidedCall]) -> Result<()> {
        self.shared.check()?;
        let prepared = self.prepare_relayed(calls);
        let prepared = prepared.and_then(|_| self.shared.executor.prepare_one_sided(calls));
        prepared.map_err(|error| self.shared.refuse_or_fail(error))
    }

    /// Says whether the relay will have something to send.
    fn prepare_relayed(&self, calls: &[OneSidedCall]) -> Result<bool> {
        let Shared { executor, relay: Some(relay), .. } = &*self.shared else { return Ok(false) };
        let mut relayed = calls.iter().filter(|call| executor.is_relayed(call.peer()));
        relayed.try_fold(false, |has_pieces, call| {
            call.check(self.size())?;
            relay.driver.prepare(call).map_err(|error| error.in_call(call))?;
            Ok(has_pieces || !call.is_wait())
        })
    }
}
