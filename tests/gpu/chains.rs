//! Safe calls that are chained on one buffer, and waits with a timeout.

use std::time::Duration;

use ccl::gpu::{GpuBuffer, Stream};
use ccl::{ErrorKind, Op};

use crate::fixture::{GpuJob, Rank, sized};
use crate::ownership::{filled, map_on_peers};

/// Returns once all ranks' hosts have called it, whatever is on their streams.
fn meet_on_host(rank: &Rank) {
    assert!(rank.comm.split(None, 0).unwrap().is_none());
}

#[test]
#[ignore = "needs a GPU"]
fn a_chain_is_enqueued_on_two_streams_before_the_peer_has_made_a_call() {
    GpuJob::new(2).run(|rank| {
        let (comm, device) = (&rank.comm, rank.comm.device());
        let streams = [(); 2].map(|()| Stream::new(device).unwrap());
        let values: Vec<u32> = (0..4096).collect();
        let data = GpuBuffer::from_slice(device, &values).unwrap();
        if rank.rank == 1 {
            meet_on_host(&rank);
        }
        let scattered = comm.reduce_scatter(data, Op::Sum, &streams[0]).unwrap();
        let mut chain = scattered.then(|data| comm.all_gather(data, &streams[1])).unwrap();
        for stream in &streams {
            chain = chain.then(|data| comm.all_reduce(data, Op::Sum, stream)).unwrap();
        }
        if rank.rank == 0 {
            assert_eq!(chain.wait_timeout(Duration::ZERO), Ok(false));
            assert_eq!(chain.wait_timeout(Duration::from_millis(5)), Ok(false));
            meet_on_host(&rank);
        }
        assert_eq!(chain.wait_timeout(Duration::MAX), Ok(true));
        let sums = chain.wait().unwrap().to_vec().unwrap();
        assert!(sums.into_iter().eq(values.iter().map(|value| 8 * value)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_refused_link_of_a_chain_gives_the_earlier_call_back() {
    GpuJob::new(2).run(|rank| {
        let (other, stream) = (rank.with(|_| {}), Stream::new(rank.comm.device()).unwrap());
        let mut sums = rank.comm.all_reduce(filled(&rank, 64, 1), Op::Sum, &stream).unwrap();
        for (comm, root, reason) in [(&other.comm, 0, "another communicator"), (&rank.comm, 2, "2")]
        {
            let refused = sums.then(|data| comm.broadcast(data, root, &stream)).unwrap_err();
            assert_eq!(refused.error.kind(), ErrorKind::InvalidArgument);
            assert!(refused.error.problem().contains(reason), "{refused}");
            sums = refused.buffers;
        }
        assert_eq!(sums.wait().unwrap().to_vec().unwrap(), [2; 64]);
        other.barrier();
    });
}

/// Peers may write the whole buffer in the first call, and none of it in the last.
#[test]
#[ignore = "needs a GPU"]
fn a_failed_chain_cuts_peers_off_from_the_output_of_an_earlier_call() {
    const BUFFER_ID: u32 = 7;
    GpuJob::new(2).on_one_gpu().run(|parent| {
        let rank = parent.with(|_| {});
        parent.barrier();
        if rank.rank == 0 {
            let (comm, stream) = (&rank.comm, Stream::new(rank.comm.device()).unwrap());
            let data = filled(&rank, sized(16 << 20, 2 << 20), 1);
            let start = data.as_ptr();
            let identity = || {
                let mut id = 0_u64;
                cuda!(cuPointerGetAttribute(&raw mut id, BUFFER_ID, start));
                id
            };
            let before = identity();
            map_on_peers(comm, &data);
            let sums = comm.all_reduce(data, Op::Sum, &stream).unwrap();
            let chain = sums.then(|data| comm.reduce_scatter(data, Op::Sum, &stream)).unwrap();
            comm.abort();
            assert_eq!(chain.wait_timeout(Duration::MAX).unwrap_err().kind(), ErrorKind::Aborted);
            let (_data, outcome) = chain.finish();
            assert!(outcome.is_err());
            assert_ne!(identity(), before);
        }
        parent.barrier();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_timed_wait_reports_a_failure_while_the_stream_is_held() {
    GpuJob::new(2).run(|parent| {
        let (rank, stream) = (parent.with(|_| {}), Stream::new(parent.comm.device()).unwrap());
        rank.comm.hold_streams_on_failure();
        let sums = (rank.rank == 0)
            .then(|| rank.comm.all_reduce(filled(&rank, 64, 1), Op::Sum, &stream).unwrap());
        meet_on_host(&parent);
        if let Some(sums) = &sums {
            let error = sums.wait_timeout(Duration::MAX).unwrap_err();
            assert!(error.problem().contains("rank 1 aborted"), "{error}");
            assert!(!sums.is_done());
        }
        rank.comm.abort();
        assert!(sums.is_none_or(|sums| sums.finish().1.is_err()));
    });
}
