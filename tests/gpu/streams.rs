//! Order on the caller's streams, graphs, and several ranks on one thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{ptr, thread};

use ccl::Op;
use ccl::gpu::{GpuBuffer, RawStream, Stream};

use crate::driver::{self, Graph, Kind};
use crate::fixture::{self, Batch, GpuJob, Rank, sized};
use crate::support::reference;

/// Holds up `stream` until the flag is set.
pub fn hold(stream: RawStream, released: &'static AtomicBool) {
    extern "C" fn wait(released: &AtomicBool) {
        while !released.load(Ordering::Acquire) {
            thread::sleep(Duration::from_millis(1));
        }
    }
    cuda!(cuLaunchHostFunc(stream, wait as *const (), ptr::from_ref(released)));
}

/// Replays two graphs among ordinary calls, on two streams, with no wait in between.
pub fn mix_graphs_and_calls(rank: &Rank, kind: Kind) {
    let batch =
        |seed, bytes| Batch::new(&reference::sweep(seed, rank.size, 13, bytes), rank.rank, kind);
    let [small, large, eager] =
        [batch(1, 8 << 10), batch(2, sized(8 << 20, 512 << 10)), batch(3, 64 << 10)];
    let graphs = [&small, &large].map(|batch| Graph::capture(rank.stream, || batch.enqueue(rank)));
    assert!(small.is_untouched(), "a call ran while it was captured");
    let other = driver::new_stream();
    for round in 0..sized(8, 2) {
        [&small, &large, &eager].into_iter().for_each(Batch::load);
        graphs[round % 2].replay(rank.stream);
        eager.enqueue(rank);
        graphs[1 - round % 2].replay(if round % 4 < 2 { other } else { rank.stream });
        driver::synchronize(other);
        rank.finish().unwrap();
        [&small, &large, &eager].into_iter().for_each(Batch::check);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn graph_replays_mix_with_ordinary_calls() {
    GpuJob::new(sized(4, 2)).run(|rank| {
        mix_graphs_and_calls(&rank, Kind::Plain);
        mix_graphs_and_calls(&rank, Kind::Shareable);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_may_replay_what_its_peers_call_afresh() {
    GpuJob::new(2).run(|rank| {
        let batch =
            Batch::new(&reference::sweep(4, rank.size, 13, 1 << 20), rank.rank, Kind::Plain);
        batch.run(&rank);
        let graph = (rank.rank == 0).then(|| Graph::capture(rank.stream, || batch.enqueue(&rank)));
        for _ in 0..3 {
            batch.load();
            graph.as_ref().map_or_else(|| batch.enqueue(&rank), |graph| graph.replay(rank.stream));
            rank.finish().unwrap();
            batch.check();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn calls_stay_in_order_across_streams() {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    GpuJob::new(2).run(|rank| {
        let (legacy, per_thread) = (ptr::without_provenance_mut(1), ptr::without_provenance_mut(2));
        let streams = [rank.stream, driver::new_stream(), ptr::null_mut(), legacy, per_thread];
        let batch =
            Batch::new(&reference::sweep(5, rank.size, 26, 256 << 10), rank.rank, Kind::Plain);
        batch.run(&rank);
        batch.load();
        // Later calls would overtake the first, which cannot start yet.
        hold(rank.stream, &RELEASED);
        for (index, group) in batch.groups().iter().enumerate() {
            let stream = streams[index * (rank.rank + 1) % streams.len()];
            unsafe { rank.comm.enqueue_raw(group, stream) }.unwrap();
        }
        thread::sleep(Duration::from_millis(50));
        assert!(!driver::is_idle(streams[1]), "a call overtook an earlier one");
        RELEASED.store(true, Ordering::Release);
        streams.into_iter().for_each(driver::synchronize);
        rank.comm.check().unwrap();
        batch.check();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn one_thread_drives_several_ranks() {
    for (processes, each) in [(1, 4), (2, 2)] {
        GpuJob::spread(processes, 4).on_two_emulated_gpus().run_divided(each, |ranks| {
            fixture::sweep_together(&ranks, 6, sized(65, 13), sized(4 << 20, 512 << 10));
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_safe_calls_give_their_buffers_back() {
    GpuJob::new(2).run(|Rank { comm, rank, .. }| {
        let (device, peer) = (comm.device(), 1 - rank);
        let stream = Stream::new(device).unwrap();
        let buffer = |values: &[i32]| GpuBuffer::from_slice(device, values).unwrap();
        let own = [rank as i32 + 1, 10];

        let sums = comm.all_reduce(buffer(&own), Op::Sum, &stream).unwrap().wait().unwrap();
        assert_eq!(sums.to_vec().unwrap(), [3, 20]);
        let pending = comm.all_gather((buffer(&own), buffer(&[0; 4])), &stream).unwrap();
        assert_eq!(pending.wait().unwrap().1.to_vec().unwrap(), [1, 10, 2, 10]);
        let pending =
            comm.send_receive(buffer(&own), peer, buffer(&[0; 2]), peer, &stream).unwrap();
        assert_eq!(pending.wait().unwrap().1.to_vec().unwrap(), [peer as i32 + 1, 10]);

        let Err(refused) = comm.all_reduce((buffer(&own), buffer(&[7])), Op::Sum, &stream) else {
            panic!("buffers of different lengths were accepted");
        };
        assert_eq!(refused.error.kind(), ccl::ErrorKind::InvalidArgument);
        assert_eq!(refused.buffers.1.to_vec().unwrap(), [7]);
        comm.barrier(&stream).unwrap().wait().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn set_up_and_calls_can_be_awaited() {
    GpuJob::new(2).processes.run(|rank| {
        let device = ccl::gpu::Device::new(rank % ccl::gpu::device_count().unwrap()).unwrap();
        let sums = crate::failures::block_on(async {
            let comm = ccl::Builder::new().start_gpu(&device).await?;
            let (stream, data) =
                (Stream::new(&device)?, GpuBuffer::from_slice(&device, &[rank as i32 + 1])?);
            comm.all_reduce(data, Op::Sum, &stream)?.await?.to_vec()
        });
        assert_eq!(sums.unwrap(), [3]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn calls_take_the_streams_and_buffers_of_cust() {
    use ccl::gpu::cust::memory::DeviceBuffer;
    use ccl::gpu::cust::stream::{Stream, StreamFlags};
    GpuJob::new(2).run(|rank| {
        let stream = Stream::new(StreamFlags::NON_BLOCKING, None).unwrap();
        let data = DeviceBuffer::from_slice(&[rank.rank as f32 + 1.0; 100]).unwrap();
        // cust's copy is on the default stream, which the new one does not wait for.
        driver::synchronize(std::ptr::null_mut());
        let data = rank.comm.all_reduce(data, ccl::Op::Sum, &stream).unwrap().wait().unwrap();
        assert_eq!(data.as_host_vec().unwrap(), [3.0; 100]);
    });
}
