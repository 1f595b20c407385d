//! The typed calls of a host communicator.

use ccl_core::{Op, Result};

use super::request::Calls;
use super::{Buffers, Communicator, HostElement, Request};

/// All ranks make the same collective calls, in the same order. Each returns when this rank's
/// buffers are free again. Below, a *segment* is one rank's share of a buffer; segments lie back
/// to back in rank order, and are equally long unless the call takes counts.
impl Communicator {
    /// Reduces all ranks' inputs, element by element. Every rank gets the same bits.
    #[doc(alias("ncclAllReduce", "MPI_Allreduce", "allreduce"))]
    #[inline]
    pub fn all_reduce<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        op: Op,
    ) -> Result<()> {
        self.run(Request::all_reduce(buffers, op))
    }

    /// Reduces all ranks' inputs into the output of `root`.
    #[doc(alias("ncclReduce", "MPI_Reduce"))]
    pub fn reduce<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.run(Request::reduce(buffers, op, root))
    }

    /// Copies the input of `root` to every rank's output.
    #[doc(alias("ncclBroadcast", "ncclBcast", "MPI_Bcast"))]
    pub fn broadcast<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        root: usize,
    ) -> Result<()> {
        self.run(Request::broadcast(buffers, root))
    }

    /// Copies each rank's input to its segment of every rank's output.
    #[doc(alias("ncclAllGather", "MPI_Allgather", "allgather"))]
    pub fn all_gather<'a, T: HostElement>(&self, buffers: impl Buffers<'a, T>) -> Result<()> {
        self.run(Request::all_gather(buffers))
    }

    /// Reduces all ranks' inputs, and gives each rank its segment of the result.
    #[doc(alias("ncclReduceScatter", "MPI_Reduce_scatter_block"))]
    pub fn reduce_scatter<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        op: Op,
    ) -> Result<()> {
        self.run(Request::reduce_scatter(buffers, op))
    }

    /// Copies each rank's input to its segment of the output of `root`. In place, the other ranks
    /// pass their one segment.
    #[doc(alias("ncclGather", "MPI_Gather"))]
    pub fn gather<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        root: usize,
    ) -> Result<()> {
        self.run(Request::gather(buffers, root))
    }

    /// Gives each rank its segment of the input of `root`. In place, the other ranks pass room
    /// for their one segment.
    #[doc(alias("ncclScatter", "MPI_Scatter"))]
    pub fn scatter<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        root: usize,
    ) -> Result<()> {
        self.run(Request::scatter(buffers, root))
    }

    /// Copies segment `j` of rank `i`'s input to segment `i` of rank `j`'s output.
    #[doc(alias("ncclAlltoAll", "MPI_Alltoall", "alltoall"))]
    pub fn all_to_all<'a, T: HostElement>(&self, buffers: impl Buffers<'a, T>) -> Result<()> {
        self.run(Request::all_to_all(buffers))
    }

    /// [`all_gather`](Self::all_gather) where rank `i` has `counts[i]` elements.
    #[doc(alias = "MPI_Allgatherv")]
    pub fn all_gather_v<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        counts: &[usize],
    ) -> Result<()> {
        self.run(Request::all_gather_v(buffers, counts))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) where rank `i` gets `counts[i]` elements.
    #[doc(alias = "MPI_Reduce_scatter")]
    pub fn reduce_scatter_v<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        counts: &[usize],
        op: Op,
    ) -> Result<()> {
        self.run(Request::reduce_scatter_v(buffers, counts, op))
    }

    /// [`all_to_all`](Self::all_to_all) where this rank sends `send_counts[i]` elements to rank
    /// `i` and gets `receive_counts[i]` from it. In place, the two lists must be equal.
    #[doc(alias = "MPI_Alltoallv")]
    pub fn all_to_all_v<'a, T: HostElement>(
        &self,
        buffers: impl Buffers<'a, T>,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<()> {
        self.run(Request::all_to_all_v(buffers, send_counts, receive_counts))
    }

    /// Sends `data` to `peer`. It may wait for the matching receive, so ranks that send to each
    /// other put their sends and receives in a [`group`](Self::group).
    #[doc(alias("ncclSend", "MPI_Send"))]
    pub fn send<T: HostElement>(&self, data: &[T], peer: usize) -> Result<()> {
        self.run(Request::send(data, peer))
    }

    /// Fills `data` with the next message from `peer`, which must have the same length and type.
    #[doc(alias("ncclRecv", "MPI_Recv", "recv"))]
    pub fn receive<T: HostElement>(&self, data: &mut [T], peer: usize) -> Result<()> {
        self.run(Request::receive(data, peer))
    }

    /// Returns once every rank has called it.
    #[doc(alias = "MPI_Barrier")]
    pub fn barrier(&self) -> Result<()> {
        self.run(Request::barrier())
    }

    /// Runs several calls together. Collectives run in order; the sends to each peer, and the
    /// receives from each, run in order too, concurrently with everything else. If one call is
    /// invalid, none starts.
    #[doc(alias("ncclGroupStart", "ncclGroupEnd", "MPI_Sendrecv"))]
    #[inline]
    pub fn group<'a>(&self, requests: impl IntoIterator<Item = Request<'a>>) -> Result<()> {
        let mut calls = Calls::new();
        requests
            .into_iter()
            .try_for_each(|request| request.add_to(&mut calls, self.rank(), self.size()))?;
        // SAFETY: the requests borrow their buffers for longer than this call, outputs exclusively.
        unsafe { self.run_raw(&calls) }
    }

    #[inline(always)]
    fn run(&self, request: Request<'_>) -> Result<()> {
        let call = request.resolve(self.rank(), self.size())?;
        // SAFETY: the request borrows its buffers for longer than this call, the output
        // exclusively.
        unsafe { self.run_raw(&[call]) }
    }
}
