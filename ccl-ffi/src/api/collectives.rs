//! The calls that communicate.

use std::ffi::c_int;

use ccl::DataType;
use ccl::raw::{Call, Collective, Counts, RawBuffers};

use super::{data_type, non_negative, operators};
use crate::backend::{Calls, Stream};
use crate::boundary::export;
use crate::call_config::{CallOptions, CollConfig};
use crate::group;
use crate::handles::Handle;
use crate::pointers::{In, Versioned};
use crate::status::{Failure, Result};

type Input = *const u8;
type Output = *mut u8;

/// A call's arguments, as C gave them.
struct Request {
    collective: Collective,
    buffers: RawBuffers,
    data_type: c_int,
    op: c_int,
    root: c_int,
    config: Versioned<CollConfig>,
}

/// Exports each collective without and with a config. The names in brackets are its further
/// arguments, and fields of a [`Request`].
macro_rules! collectives {
    ($($plain:ident, $configured:ident: $collective:ident[$($field:ident),*];)*) => {
        export! {
            twice
            $(
                fn $plain(
                    input: Input, output: Output, count: usize, kind: c_int, $($field: c_int,)*
                    comm: Handle, stream: Stream,
                ) {
                    let basic = request(Collective::$collective, input, output, kind);
                    Request { $($field,)* ..basic }.even(count, comm, stream)
                }

                fn $configured(
                    input: Input, output: Output, count: usize, kind: c_int, $($field: c_int,)*
                    comm: Handle, stream: Stream, config: Versioned<CollConfig>,
                ) {
                    let basic = request(Collective::$collective, input, output, kind);
                    Request { $($field,)* config, ..basic }.even(count, comm, stream)
                }
            )*
        }
    };
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig: AllReduce[op];
    ncclReduce, ncclReduceConfig: Reduce[op, root];
    ncclBroadcast, ncclBroadcastConfig: Broadcast[root];
    ncclAllGather, ncclAllGatherConfig: AllGather[];
    ncclReduceScatter, ncclReduceScatterConfig: ReduceScatter[op];
    ncclAlltoAll, ncclAlltoAllConfig: AllToAll[];
    ncclGather, ncclGatherConfig: Gather[root];
    ncclScatter, ncclScatterConfig: Scatter[root];
}

export! {
    twice

    fn ncclBcast(data: Output, count: usize, kind: c_int, root: c_int, comm: Handle, stream: Stream) {
        Request { root, ..request(Collective::Broadcast, data, data, kind) }.even(count, comm, stream)
    }

    fn ncclSend(input: Input, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Stream) {
        Request { root: peer, ..request(Collective::Send, input, RawBuffers::NONE.output, kind) }
            .even(count, comm, stream)
    }

    fn ncclRecv(output: Output, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Stream) {
        Request { root: peer, ..request(Collective::Receive, RawBuffers::NONE.input, output, kind) }
            .even(count, comm, stream)
    }
}

export! {
    fn cclAllGatherV(
        input: Input, output: Output, counts: In<usize>, kind: c_int, comm: Handle, stream: Stream,
    ) {
        request(Collective::AllGather, input, output, kind)
            .submit(|ranks| Ok(Counts::per_rank(counts.slice("counts", ranks)?)), comm, stream)
    }

    fn cclReduceScatterV(
        input: Input, output: Output, counts: In<usize>, kind: c_int, op: c_int, comm: Handle,
        stream: Stream,
    ) {
        Request { op, ..request(Collective::ReduceScatter, input, output, kind) }
            .submit(|ranks| Ok(Counts::per_rank(counts.slice("counts", ranks)?)), comm, stream)
    }

    fn cclAlltoAllV(
        input: Input, sent: In<usize>, output: Output, received: In<usize>, kind: c_int,
        comm: Handle, stream: Stream,
    ) {
        let counts = |ranks| {
            let sent = sent.slice("sendcounts", ranks)?;
            Ok(Counts::per_pair(sent, received.slice("recvcounts", ranks)?))
        };
        request(Collective::AllToAll, input, output, kind).submit(counts, comm, stream)
    }

    fn cclBarrier(comm: Handle, stream: Stream) {
        let RawBuffers { input, output } = RawBuffers::NONE;
        request(Collective::Barrier, input, output, DataType::U8 as c_int).even(0, comm, stream)
    }
}

#[inline]
fn request(collective: Collective, input: Input, output: Output, data_type: c_int) -> Request {
    let (buffers, config) = (RawBuffers { input, output }, Versioned::default());
    Request { collective, buffers, data_type, op: 0, root: 0, config }
}

impl Request {
    fn even(self, count: usize, comm: Handle, stream: Stream) -> Result<()> {
        self.submit(|_| Ok(Counts::Even(count)), comm, stream)
    }

    /// `counts` is given the number of ranks.
    #[inline]
    fn submit(
        self,
        counts: impl FnOnce(usize) -> Result<Counts>,
        comm: Handle,
        stream: Stream,
    ) -> Result<()> {
        group::record_error(|| {
            let Self { collective, buffers, .. } = self;
            let comm = comm.comm()?;
            let backend = comm.open()?;
            let options = CallOptions::read(self.config, collective)?;
            let data_type = data_type(self.data_type)?;
            let (op, scalar) = operators::resolve(self.op, data_type, &comm)?;
            let root =
                non_negative(if collective.is_rooted() { "root" } else { "peer" }, self.root)?;
            let call = Call::new(collective, data_type, counts(backend.size())?);
            let call = call.with_op(op).with_root(root);

            // As in NCCL, ranks need not agree on an empty collective.
            let is_skipped = call.counts == Counts::Even(0)
                && collective != Collective::Barrier
                && !collective.is_point_to_point();
            // A call that starts at once is checked by the back end.
            if is_skipped || group::is_open() || options.one_order.is_some() {
                let rank = backend.rank();
                let invalid = |error: ccl::Error| Failure::from(error.on_rank(rank));
                buffers.check(&call, rank, backend.size()).map_err(invalid)?;
            }
            let CallOptions { cta_policy, launch_event, one_order } = options;
            if let Some(demand) = one_order.filter(|_| !is_skipped) {
                demand.check(&call, backend.planner(), &comm.options.settings)?;
            }
            if is_skipped && launch_event.is_none() {
                return Ok(());
            }
            let entries = [(call, buffers)];
            let (entries, scalars) =
                if is_skipped { (&[][..], &[][..]) } else { (&entries[..], scalar.as_slice()) };
            let zero_ctas =
                !collective.is_point_to_point() && comm.options.wants_zero_ctas(cta_policy);
            let streams = &[stream];
            group::run_calls(&comm, Calls { entries, scalars, streams, zero_ctas, launch_event })
        })
    }
}
