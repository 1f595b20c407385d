//! With `NCCL_LAUNCH_ORDER_IMPLICIT`, the launches of different communicators keep their order.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{slice, thread};

use crate::driver::{Graph, Kind};
use crate::fixture::{self, Batch, GpuJob, Rank, sized};
use crate::streams::hold;

static RELEASED: AtomicBool = AtomicBool::new(false);

/// `start` puts all calls on their streams, with the first held up. None may end before it.
fn assert_ordered(calls: &[(Rank, Batch)], start: impl FnOnce()) {
    // A copy by the driver could queue behind the stream that is held.
    let read = |batch: &Batch| {
        unsafe { slice::from_raw_parts(batch.memory.start, batch.memory.bytes) }.to_vec()
    };
    let contents = || calls.iter().map(|(_, batch)| read(batch)).collect::<Vec<_>>();
    calls.iter().for_each(|(_, batch)| batch.load());
    let before = contents();
    RELEASED.store(false, Ordering::Release);
    start();
    thread::sleep(Duration::from_millis(sized(50, 300)));
    let has_waited = contents() == before;
    RELEASED.store(true, Ordering::Release);
    calls.iter().for_each(|(rank, _)| rank.finish().unwrap());
    assert!(has_waited, "a call overtook an earlier one");
    calls.iter().for_each(|(_, batch)| batch.check());
}

#[test]
#[ignore = "needs a GPU"]
fn communicators_take_turns_eagerly_and_in_graphs() {
    GpuJob::new(2).env("NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(|parent| {
        let with_call = |seed| {
            let case = parent.all_reduce(seed, if seed % 2 == 0 { 256 } else { 400_000 });
            (parent.with(|_| {}), Batch::new(&[case], parent.rank, Kind::Pinned))
        };
        let calls: Vec<_> = (0..sized(10, 4)).map(with_call).collect();
        let first = calls[0].0.stream;
        let enqueue = || {
            hold(first, &RELEASED);
            calls.iter().for_each(|(rank, batch)| batch.enqueue(rank));
        };
        assert_ordered(&calls, enqueue);

        // Every other call is a graph of its own.
        let capture =
            |(rank, batch): &(Rank, Batch)| Graph::capture(rank.stream, || batch.enqueue(rank));
        let graphs: Vec<_> = calls.iter().step_by(2).map(capture).collect();
        assert_ordered(&calls, || {
            hold(first, &RELEASED);
            for (graph, pair) in graphs.iter().zip(calls.chunks(2)) {
                graph.replay(pair[0].0.stream);
                pair[1].1.enqueue(&pair[1].0);
            }
        });

        // One graph has a branch for each communicator.
        let others = || calls[1..].iter().map(|(rank, _)| rank.stream);
        let join = |from, to| unsafe { parent.comm.order_streams(from, to) }.unwrap();
        let graph = Graph::capture(first, || {
            others().for_each(|other| join(first, other));
            enqueue();
            others().for_each(|other| join(other, first));
        });
        assert_ordered(&calls, || graph.replay(first));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_share_a_context_do_not_take_turns() {
    let job = GpuJob::spread(1, 2).on_one_gpu().env("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
    job.run_divided(2, |ranks| fixture::sweep_together(&ranks, 1, 4, 4 << 10));
}
