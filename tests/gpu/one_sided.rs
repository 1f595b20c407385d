//! Windows, puts and signals, along every path.

use std::thread;
use std::time::Duration;

use ccl::ErrorKind;
use ccl::gpu::{GpuBuffer, RawWindow, Stream};
use ccl::raw::OneSidedCall::{self, Put, Signal, Wait};

use crate::driver::{Graph, Kind, Memory};
use crate::fixture::{GpuJob, Rank, eventually, sized};

/// Peer access, host memory, TCP beside peer access, and a plugin.
fn jobs(ranks: usize) -> impl Iterator<Item = GpuJob> {
    (0..4).map(move |index| match index {
        0 => GpuJob::new(ranks),
        1 => GpuJob::new(ranks).env("NCCL_P2P_DISABLE", "1"),
        2 => GpuJob::on_hosts(&[ranks - 1, 1]),
        _ => GpuJob::on_hosts(&vec![1; ranks]).over_plugin(""),
    })
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + 7 * seed) % 251 + 1) as u8).collect()
}

impl Rank {
    pub fn window(&self, memory: &Memory) -> RawWindow {
        unsafe { self.comm.register_window_raw(memory.start, memory.bytes) }.unwrap()
    }

    pub fn one_sided(&self, calls: &[OneSidedCall]) -> ccl::Result<()> {
        unsafe { self.comm.enqueue_one_sided_raw(calls, self.stream) }
    }
}

pub fn put(
    source: *const u8,
    len: usize,
    peer: usize,
    window: &RawWindow,
    offset: usize,
) -> OneSidedCall {
    Put { source, len, peer, window: window.number(), offset, signal: Some(0) }
}

pub fn wait(peer: usize, count: u64) -> OneSidedCall {
    Wait { peer, signal: 0, count }
}

/// Each rank puts `len` bytes to every rank before it waits, and the target is meanwhile in a barrier.
pub fn exchange(rank: &Rank, kind: Kind, shapes: &[(usize, usize, usize)]) {
    let most = shapes.iter().map(|it| it.0).max().unwrap() + 64;
    let (source, target) = (Memory::new(Kind::Plain, most), Memory::new(kind, rank.size * most));
    let window = rank.window(&target);
    for &(len, from, to) in shapes {
        source.write(from, &pattern(rank.rank, len));
        target.write(0, &vec![0; target.bytes]);
        rank.barrier();
        let put =
            |peer| put(source.start.wrapping_add(from), len, peer, &window, rank.rank * most + to);
        rank.one_sided(&(0..rank.size).map(put).collect::<Vec<_>>()).unwrap();
        rank.barrier();
        rank.one_sided(&(0..rank.size).map(|peer| wait(peer, 1)).collect::<Vec<_>>()).unwrap();
        rank.finish().unwrap();
        for peer in 0..rank.size {
            let mut expected = vec![0; most];
            expected[to..to + len].copy_from_slice(&pattern(peer, len));
            assert!(
                target.read(peer * most, most) == expected,
                "{len} bytes, {from} to {to}, from {peer}"
            );
        }
    }
    rank.barrier();
    drop(window);
    rank.barrier();
}

#[test]
#[ignore = "needs a GPU"]
fn puts_of_any_length_and_alignment_land_along_every_path() {
    for job in jobs(3) {
        job.run(|rank| {
            let long = sized(9 << 20, 2_200_000) + 5;
            let shapes =
                [(0, 0, 0), (1, 3, 9), (29, 5, 21), (4099, 4, 8), (70_001, 1, 2), (long, 16, 32)];
            exchange(&rank, Kind::Shareable, &shapes);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn other_kinds_of_memory_take_puts_or_refuse_them_clearly() {
    GpuJob::new(2).run(|rank| {
        exchange(&rank, Kind::Plain, &[(1000, 0, 16)]);
        exchange(&rank, Kind::Expandable, &[(8 << 20, 0, 16)]);
        for kind in [Kind::Pinned, Kind::Unshareable] {
            let memory = Memory::new(kind, 64);
            let window = rank.window(&memory);
            let error =
                rank.one_sided(&[put(memory.start, 8, 1 - rank.rank, &window, 8)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
            assert!(error.to_string().contains("ncclMemAlloc"), "{error}");
            rank.barrier();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn many_calls_keep_their_order_and_their_counts() {
    GpuJob::new(2).run(|rank| {
        let (peer, count) = (1 - rank.rank, 21);
        let (source, target) = (Memory::new(Kind::Plain, 4096), Memory::new(Kind::Shareable, 4096));
        let window = rank.window(&target);
        source.write(0, &pattern(0, 4096));
        // Each put overwrites all but the first byte of the one before.
        let overlapping =
            |at: usize| put(source.start.wrapping_add(100 * at), 50, peer, &window, at);
        let mut calls: Vec<_> = (0..count).map(overlapping).collect();
        calls.extend((1..=255).map(|signal| Signal { peer, signal }));
        calls.extend((1..=255).map(|signal| Wait { peer, signal, count: 1 }));
        calls.extend([wait(peer, 20), wait(peer, 1), Signal { peer, signal: 0 }, wait(peer, 1)]);
        rank.one_sided(&calls).unwrap();
        rank.finish().unwrap();
        let (sent, mut expected) = (pattern(0, 4096), vec![0; 80]);
        (0..count).for_each(|at| expected[at..at + 50].copy_from_slice(&sent[100 * at..][..50]));
        assert_eq!(target.read(0, 80), expected);
        rank.barrier();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_a_put_and_its_answer_with_a_peer_that_does_not() {
    for job in jobs(2) {
        job.run(|rank| {
            let (peer, len) = (1 - rank.rank, 300_000);
            let (source, target) =
                (Memory::new(Kind::Plain, len), Memory::new(Kind::Shareable, len));
            let window = rank.window(&target);
            // Rank 1 answers with what it has got.
            let calls = match rank.rank {
                0 => [put(source.start, len, peer, &window, 0), wait(peer, 1)],
                _ => [wait(peer, 1), put(target.start, len, peer, &window, 0)],
            };
            let enqueue = || calls.iter().for_each(|call| rank.one_sided(&[*call]).unwrap());
            let graph = Graph::capture(rank.stream, enqueue);
            for round in 0..6 {
                source.write(0, &pattern(round, len));
                if round >> rank.rank & 1 == 0 {
                    graph.replay(rank.stream)
                } else {
                    enqueue()
                }
                rank.finish().unwrap();
                assert!(target.read(0, len) == pattern(round, len), "round {round}");
                rank.barrier();
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn safe_calls_own_their_sources_and_refuse_a_put_outside_the_window() {
    for job in jobs(2).step_by(2) {
        job.run(|Rank { comm, rank, .. }| {
            let (peer, stream) = (1 - rank, Stream::new(comm.device()).unwrap());
            // The first put waits for this.
            thread::sleep(Duration::from_millis(100 * rank as u64));
            let window = comm.window::<u32>(4 + rank).unwrap();
            let data = GpuBuffer::from_slice(comm.device(), &[7 + rank as u32; 2]).unwrap();
            let refused = comm.put(data, peer, &window, 3 + peer, &stream).unwrap_err();
            assert_eq!(refused.error.kind(), ErrorKind::InvalidArgument);
            assert!(refused.error.to_string().contains("outside"), "{}", refused.error);
            drop(comm.put(refused.buffers, peer, &window, 2 + peer, &stream).unwrap());
            comm.signal(peer, 9, &stream).unwrap().wait().unwrap();
            comm.wait_signal(peer, 9, 1, &stream).unwrap().wait().unwrap();
            let mut all = vec![1; window.len()];
            window.read(0, &mut all).unwrap();
            assert_eq!(all.split_off(2 + rank), [7 + peer as u32; 2]);
            assert!(all.iter().all(|it| *it == 0));
            assert!(
                window.read(4, &mut [0; 2]).is_err() && window.write(usize::MAX, &[0]).is_err()
            );

            comm.barrier(&stream).unwrap().wait().unwrap();
            let window = Some(window).filter(|_| rank == 0);
            window.iter().for_each(|window| {
                eventually("a put to a dropped window is refused", || {
                    let data = GpuBuffer::zeroed(comm.device(), 0).unwrap();
                    let put = comm.put(data, peer, window, 0, &stream);
                    put.is_err_and(|it| it.error.to_string().contains("deregistered"))
                });
            });
            comm.barrier(&stream).unwrap().wait().unwrap();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_gets_what_a_peer_sent_before_it_left_and_then_names_it() {
    for job in jobs(2) {
        job.run(|rank| {
            let (len, memory) = (1 << 20, Memory::new(Kind::Shareable, 1 << 20));
            let window = rank.window(&memory);
            if rank.rank == 1 {
                memory.write(0, &pattern(1, len));
                rank.one_sided(&[put(memory.start, len, 0, &window, 0)]).unwrap();
                return rank.comm.synchronize().unwrap();
            }
            rank.one_sided(&[wait(1, 1)]).unwrap();
            rank.finish().unwrap();
            assert!(memory.read(0, len) == pattern(1, len));
            let error = rank.one_sided(&[wait(1, 1)]).and_then(|()| rank.finish()).unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_names_a_dead_peer() {
    for job in jobs(2).step_by(2) {
        let body = |rank: Rank| {
            rank.barrier();
            if rank.rank == 1 {
                println!("ready");
                thread::sleep(Duration::MAX);
            }
            rank.one_sided(&[wait(1, 1)]).unwrap();
            println!("ready");
            let error = rank.finish().unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
            let last = rank.comm.recent_calls().pop().unwrap();
            assert_eq!(last.to_string(), "wait_signal(1 of signal 0) with rank 1");
        };
        job.supervise(body, |job| {
            (0..2).for_each(|rank| job[rank].wait_for("ready"));
            job[1].signal(nix::sys::signal::Signal::SIGKILL);
            job[0].wait().success();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_and_a_put_to_a_missing_window_end_at_the_timeout() {
    GpuJob::new(2).run(|parent| {
        let memory = Memory::new(Kind::Shareable, 8);
        for is_put in [false, true] {
            let rank = parent.with(|settings| settings.timeout = Some(Duration::from_secs(2)));
            if rank.rank == 0 {
                let window = rank.window(&memory);
                let call = if is_put { put(memory.start, 8, 1, &window, 0) } else { wait(1, 1) };
                let error = rank.one_sided(&[call]).and_then(|()| rank.finish()).unwrap_err();
                assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(1)), "{error}");
            }
            parent.barrier();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn relayed_puts_land_when_all_streams_share_one_hardware_queue() {
    GpuJob::on_hosts(&[1, 1]).env("CUDA_DEVICE_MAX_CONNECTIONS", "1").run(|rank| {
        let (peer, len) = (1 - rank.rank, sized(20 << 20, 5 << 20));
        let (source, target) = (Memory::new(Kind::Plain, len), Memory::new(Kind::Shareable, len));
        let window = rank.window(&target);
        source.write(0, &pattern(rank.rank, len));
        rank.barrier();
        // Both puts overfill the rings, and the signals overfill the driver's queue.
        let mut calls = vec![put(source.start, len, peer, &window, 0), wait(peer, 1)];
        let signals = sized(3000, 20);
        calls.extend(vec![Signal { peer, signal: 0 }; signals]);
        calls.push(wait(peer, signals as u64));
        rank.one_sided(&calls).unwrap();
        rank.finish().unwrap();
        assert!(target.read(0, len) == pattern(peer, len));
        rank.barrier();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_put_behind_a_failed_wait_writes_nothing() {
    GpuJob::new(2).run(|parent| {
        let memory = Memory::new(Kind::Shareable, 8 << 20);
        memory.write(0, &[1 + parent.rank as u8]);
        let rank = parent.with(|_| ());
        let window = rank.window(&memory);
        parent.barrier();
        if rank.rank == 0 {
            rank.one_sided(&[wait(1, 1), put(memory.start, memory.bytes, 1, &window, 0)]).unwrap();
            rank.comm.abort();
            rank.finish().unwrap_err();
        }
        parent.barrier();
        assert_eq!(memory.read(0, 1), [1 + parent.rank as u8]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_drop_their_windows_at_the_same_time() {
    GpuJob::new(4).run(|rank| {
        let (memory, next) = (Memory::new(Kind::Shareable, 2 << 20), (rank.rank + 1) % 4);
        for round in 0..sized(200, 2) {
            let windows = [rank.window(&memory), rank.window(&memory)];
            memory.write(0, &[round as u8]);
            let puts = windows.each_ref().map(|window| put(memory.start, 1, next, window, 1));
            rank.one_sided(&[puts[0], puts[1], wait((rank.rank + 3) % 4, 2)]).unwrap();
            rank.finish().unwrap();
            assert_eq!(memory.read(1, 1), [round as u8]);
            rank.barrier();
        }
    });
}
