//! The typed calls of a GPU communicator.

use std::any::TypeId;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ccl_core::{Call, Collective, Counts, Element, Error, Op, RawBuffers, Result, Side};
use ccl_cuda::{AsStream, DeviceMemory, Event, GpuBuffer, PeerWrites, Policy, allocation};
use smallvec::SmallVec;

use super::call_end::CallEnd;
use super::{GpuCommunicator, Pending, Refused};
use crate::shape::{Extent, Extents};

/// The buffers of a call, by value: one [`DeviceMemory`] to work in place, or `(input, output)`.
///
/// In place, the buffer is the longer of the two, and the shorter is this rank's segment of it.
///
/// The [`Pending`] of an earlier call stands for that call's buffers. See [`Pending::then`].
pub trait GpuBuffers<T: Element, Arrangement>:
    sealed::Sealed<T, Arrangement> + Send + 'static
{
}

mod sealed {
    use std::marker::PhantomData;

    pub struct InPlace;
    pub struct Apart;
    pub struct Chained<Arrangement>(PhantomData<Arrangement>);

    /// The call that still uses the buffers, if there is one.
    pub struct Earlier(pub(super) Option<std::sync::Arc<super::CallEnd>>);

    pub trait Sealed<T, Arrangement> {
        fn extents(&self) -> crate::shape::Extents;

        fn earlier(&self) -> Earlier {
            Earlier(None)
        }
    }
}

impl<T: Element, A, B: sealed::Sealed<T, A> + Send + 'static> GpuBuffers<T, A> for B {}

impl<T, D: DeviceMemory<T>> sealed::Sealed<T, sealed::InPlace> for D {
    fn extents(&self) -> Extents {
        Extents::InPlace(extent(self))
    }
}

impl<T, I: DeviceMemory<T>, O: DeviceMemory<T>> sealed::Sealed<T, sealed::Apart> for (I, O) {
    fn extents(&self) -> Extents {
        Extents::Apart { input: extent(&self.0), output: extent(&self.1) }
    }
}

// This is not a `DeviceMemory`, whose elements anyone who holds it may use at once.
impl<T, A, B> sealed::Sealed<T, sealed::Chained<A>> for Pending<B>
where
    B: sealed::Sealed<T, A> + Send + 'static,
{
    fn extents(&self) -> Extents {
        self.buffers().extents()
    }

    fn earlier(&self) -> sealed::Earlier {
        sealed::Earlier(Some(self.end().clone()))
    }
}

fn extent<T>(memory: &impl DeviceMemory<T>) -> Extent {
    let (start, len) = memory.as_raw();
    Extent { start: start.cast(), len }
}

pub(super) type Started<B> = Result<Pending<B>, Refused<B>>;

/// What is known of a call's buffers besides their extents.
#[derive(Default)]
pub(super) struct Ownership {
    /// See [`CallEnd::drop_frees_output`].
    drop_frees_output: bool,
    /// The call that still uses them.
    earlier: Option<Arc<CallEnd>>,
}

/// Each is the call of the same name on a host [`Communicator`](crate::Communicator), ordered on
/// `stream`. For groups and graphs, see [`enqueue_raw`](Self::enqueue_raw).
impl GpuCommunicator {
    /// Reduces all ranks' inputs, element by element. Every rank gets the same bits.
    #[doc(alias = "ncclAllReduce")]
    pub fn all_reduce<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        op: Op,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::AllReduce).with_op(op), buffers, stream)
    }

    /// Reduces all ranks' inputs into the output of `root`.
    #[doc(alias = "ncclReduce")]
    pub fn reduce<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        op: Op,
        root: usize,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::Reduce).with_op(op).with_root(root), buffers, stream)
    }

    /// Copies the input of `root` to every rank's output.
    #[doc(alias = "ncclBroadcast")]
    pub fn broadcast<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        root: usize,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::Broadcast).with_root(root), buffers, stream)
    }

    /// Copies each rank's input to its segment of every rank's output.
    #[doc(alias = "ncclAllGather")]
    pub fn all_gather<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::AllGather), buffers, stream)
    }

    /// Reduces all ranks' inputs, and gives each rank its segment of the result.
    #[doc(alias = "ncclReduceScatter")]
    pub fn reduce_scatter<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        op: Op,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::ReduceScatter).with_op(op), buffers, stream)
    }

    /// Copies each rank's input to its segment of the output of `root`.
    #[doc(alias = "ncclGather")]
    pub fn gather<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        root: usize,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::Gather).with_root(root), buffers, stream)
    }

    /// Gives each rank its segment of the input of `root`.
    #[doc(alias = "ncclScatter")]
    pub fn scatter<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        root: usize,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::Scatter).with_root(root), buffers, stream)
    }

    /// Copies segment `j` of rank `i`'s input to segment `i` of rank `j`'s output.
    #[doc(alias = "ncclAlltoAll")]
    pub fn all_to_all<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        stream: &impl AsStream,
    ) -> Started<B> {
        self.start_one(even::<T>(Collective::AllToAll), buffers, stream)
    }

    /// [`all_gather`](Self::all_gather) where rank `i` has `counts[i]` elements.
    pub fn all_gather_v<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        counts: &[usize],
        stream: &impl AsStream,
    ) -> Started<B> {
        let call = Call::new(Collective::AllGather, T::DATA_TYPE, Counts::per_rank(counts));
        self.start_one(call, buffers, stream)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) where rank `i` gets `counts[i]` elements.
    pub fn reduce_scatter_v<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        counts: &[usize],
        op: Op,
        stream: &impl AsStream,
    ) -> Started<B> {
        let call = Call::new(Collective::ReduceScatter, T::DATA_TYPE, Counts::per_rank(counts));
        self.start_one(call.with_op(op), buffers, stream)
    }

    /// [`all_to_all`](Self::all_to_all) with a count for each rank, in each direction.
    pub fn all_to_all_v<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        buffers: B,
        send_counts: &[usize],
        receive_counts: &[usize],
        stream: &impl AsStream,
    ) -> Started<B> {
        let call = Call::new(
            Collective::AllToAll,
            T::DATA_TYPE,
            Counts::per_pair(send_counts, receive_counts),
        );
        self.start_one(call, buffers, stream)
    }

    /// Sends `data` to `peer`. It may hold up later calls until the matching receive, so ranks that
    /// send to each other use [`send_receive`](Self::send_receive).
    #[doc(alias = "ncclSend")]
    pub fn send<T: Element, D: DeviceMemory<T>>(
        &self,
        data: D,
        peer: usize,
        stream: &impl AsStream,
    ) -> Started<D> {
        let call = message(Collective::Send, &data, peer);
        self.start([call], data, Ownership::default(), stream)
    }

    /// Fills `data` with the next message from `peer`, which must have the same length and type.
    #[doc(alias = "ncclRecv")]
    pub fn receive<T: Element, D: DeviceMemory<T>>(
        &self,
        data: D,
        peer: usize,
        stream: &impl AsStream,
    ) -> Started<D> {
        let call = message(Collective::Receive, &data, peer);
        self.start([call], data, Ownership::default(), stream)
    }

    /// A send and a receive that run side by side.
    pub fn send_receive<T: Element, S: DeviceMemory<T>, R: DeviceMemory<T>>(
        &self,
        send: S,
        to: usize,
        receive: R,
        from: usize,
        stream: &impl AsStream,
    ) -> Started<(S, R)> {
        let calls =
            [message(Collective::Send, &send, to), message(Collective::Receive, &receive, from)];
        self.start(calls, (send, receive), Ownership::default(), stream)
    }

    /// Holds up `stream` until every rank's has reached the barrier.
    pub fn barrier(&self, stream: &impl AsStream) -> Started<()> {
        let nothing = Extents::InPlace(Extent { start: std::ptr::null_mut(), len: 0 });
        self.start([(Call::barrier(), nothing)], (), Ownership::default(), stream)
    }

    fn start_one<T: Element, A, B: GpuBuffers<T, A>>(
        &self,
        call: Call,
        buffers: B,
        stream: &impl AsStream,
    ) -> Started<B> {
        let plain = [TypeId::of::<GpuBuffer<T>>(), TypeId::of::<(GpuBuffer<T>, GpuBuffer<T>)>()];
        let earlier = buffers.earlier().0;
        let drop_frees_output = match &earlier {
            Some(earlier) => earlier.drop_frees_output,
            None => plain.contains(&TypeId::of::<B>()),
        };
        let ownership = Ownership { drop_frees_output, earlier };
        self.start([(call, buffers.extents())], buffers, ownership, stream)
    }

    /// The extents are those of `buffers`.
    fn start<B: Send + 'static>(
        &self,
        calls: impl IntoIterator<Item = (Call, Extents)>,
        buffers: B,
        ownership: Ownership,
        stream: &impl AsStream,
    ) -> Started<B> {
        let rank = self.rank();
        let resolve = |(mut call, extents): (Call, Extents)| {
            let fitted = extents.fit(&mut call, rank, self.size()).and_then(check_settled);
            let buffers = fitted.map_err(|error| error.in_call(call.collective).on_rank(rank))?;
            Ok((call, buffers))
        };
        let enqueue = || {
            let calls: SmallVec<[_; 2]> = calls.into_iter().map(resolve).collect::<Result<_>>()?;
            // Only collectives let peers write, and there is at most one.
            let collective = calls.iter().find(|(call, _)| !call.collective.is_point_to_point());
            let output = collective.map_or(0..0, |(call, buffers)| {
                let bytes = call.len(Side::Output, rank, self.size()) * call.data_type.size();
                buffers.output as u64..buffers.output as u64 + bytes as u64
            });
            let policy = Policy { peer_writes: PeerWrites::Detachable, prefers_copies: false };
            // SAFETY: the stream is borrowed, and the buffers are kept until the call has ended.
            unsafe { self.enqueue(&calls, &[], stream.as_raw(), policy) }.map(|()| output)
        };
        self.start_owning(buffers, ownership, stream, enqueue)
    }

    /// Keeps `buffers` until the work that `enqueue` puts on `stream` has ended. That gives the
    /// addresses that peers may write.
    pub(super) fn start_owning<B: Send + 'static>(
        &self,
        buffers: B,
        ownership: Ownership,
        stream: &impl AsStream,
        enqueue: impl FnOnce() -> Result<Range<u64>>,
    ) -> Started<B> {
        let Ownership { drop_frees_output, earlier } = ownership;
        let start = || {
            let event = Event::new(self.device())?;
            // SAFETY: the stream is borrowed.
            if unsafe { self.is_capturing(stream.as_raw())? } {
                let problem = "the stream is being captured, and a graph would outlive the buffers";
                return Err(
                    Error::invalid(problem, "capture calls with enqueue_raw").on_rank(self.rank())
                );
            }
            let mut outputs = SmallVec::new();
            if let Some(earlier) = earlier {
                self.follow(&earlier, stream)?;
                outputs.clone_from(&earlier.outputs);
            }
            let output = enqueue()?;
            if !output.is_empty() && !outputs.contains(&output) {
                outputs.push(output);
            }
            // SAFETY: the stream is borrowed. Only a context in which nothing runs any more refuses this.
            unsafe { event.record(stream.as_raw()) }.map_err(|error| self.shared.fail(error))?;
            let number = self.shared.calls_started.fetch_add(1, Relaxed);
            Ok(CallEnd { event, shared: self.shared.clone(), number, outputs, drop_frees_output })
        };
        match start() {
            Ok(end) => Ok(Pending::new(buffers, end)),
            Err(error) => Err(Refused { error, buffers }),
        }
    }

    /// Makes `stream` wait for `earlier`, so that the end of a chain is the end of all its calls.
    fn follow(&self, earlier: &CallEnd, stream: &impl AsStream) -> Result<()> {
        // A failure skips only its own communicator's later calls. Those of another would send the
        // unspecified output to their peers, and succeed.
        if !Arc::ptr_eq(&earlier.shared, &self.shared) {
            let problem = "the buffers are in use by a call of another communicator";
            return Err(Error::invalid(problem, "wait for that call first").on_rank(self.rank()));
        }
        // SAFETY: the stream is borrowed.
        let ordered = unsafe { earlier.event.precede(stream.as_raw()) };
        ordered.map_err(|error| self.shared.refuse_or_fail(error))
    }
}

/// Refuses buffers that a peer of an earlier, failed call may still write.
fn check_settled(buffers: RawBuffers) -> Result<RawBuffers> {
    allocation::check_settled(buffers.input as u64)
        .and_then(|()| allocation::check_settled(buffers.output as u64))
        .map_err(|error| Error::invalid(error.problem(), error.remedy()))?;
    Ok(buffers)
}

/// A call whose count is still to be found from its buffers.
fn even<T: Element>(collective: Collective) -> Call {
    Call::new(collective, T::DATA_TYPE, Counts::Even(0))
}

fn message<T: Element>(
    direction: Collective,
    data: &impl DeviceMemory<T>,
    peer: usize,
) -> (Call, Extents) {
    (even::<T>(direction).with_root(peer), Extents::InPlace(extent(data)))
}
