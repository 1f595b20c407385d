//! Ranks on different hosts, whose kernels talk through the proxy thread.

use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::driver::{Graph, Kind};
use crate::fixture::{self, Batch, GpuJob, Rank, sized};
use crate::streams::mix_graphs_and_calls;

pub fn sweep(rank: &Rank) {
    rank.sweep(1, sized(130, 13), 16 << 10, Kind::Plain);
    rank.sweep(2, sized(39, 13), sized(8 << 20, 1 << 20), Kind::Plain);
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_is_right_across_hosts() {
    for hosts in [&[0, 0, 1, 1][..], &[0, 0, 0, 1, 2, 2]] {
        GpuJob::new(hosts.len()).hosts(hosts).run(|rank| {
            for peer in (0..rank.size).filter(|&peer| peer != rank.rank) {
                assert_eq!(
                    rank.comm.transport_to(peer) == Some("tcp"),
                    hosts[peer] != hosts[rank.rank]
                );
            }
            sweep(&rank);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_thread_drives_the_ranks_of_each_host() {
    GpuJob::spread(2, 4).hosts(&[0, 1]).env("NCCL_SOCKET_NTHREADS", "2").run_divided(2, |ranks| {
        fixture::sweep_together(&ranks, 3, sized(65, 13), sized(4 << 20, 512 << 10));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_plugin_that_knows_nothing_of_gpus_carries_their_data() {
    const SOURCES: [(&str, &str); 2] = [
        ("plugin.c", include_str!("../../examples/c-plugin/unix_socket.c")),
        ("ccl_transport.h", include_str!("../../ccl-core/include/ccl_transport.h")),
    ];
    let job = GpuJob::new(3).file("CCL_PLUGINS", || fixture::compile(&SOURCES));
    job.env("CCL_TRANSPORT", "c-unix").run(|rank| {
        assert_eq!(rank.comm.transport_to((rank.rank + 1) % rank.size), Some("c-unix"));
        sweep(&rank);
    });
}

/// The processor time that this process's proxy threads have used.
fn proxy_time() -> Duration {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
    let read =
        |thread: &std::path::Path, file| fs::read_to_string(thread.join(file)).unwrap_or_default();
    let proxies: Vec<_> =
        threads.filter(|thread| read(thread, "comm").starts_with("ccl-proxy")).collect();
    assert!(!proxies.is_empty());
    let ticks = |stat: String| {
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
    };
    Duration::from_millis(
        10 * proxies.iter().map(|thread| ticks(read(thread, "stat"))).sum::<u64>(),
    )
}

#[test]
#[ignore = "needs a GPU"]
fn the_proxy_sleeps_when_idle_and_notices_graph_replays() {
    GpuJob::new(2).hosts(&[0, 1]).run(|rank| {
        let batch = Batch::new(&[rank.all_reduce(1, 64 << 10)], rank.rank, Kind::Plain);
        let graph = Graph::capture(rank.stream, || batch.enqueue(&rank));
        for _ in 0..2 {
            let (start, used) = (Instant::now(), proxy_time());
            thread::sleep(Duration::from_millis(500));
            let share = (proxy_time() - used).div_duration_f64(start.elapsed());
            assert!(share < 0.2, "the proxy used {share} of a core");
            batch.load();
            graph.replay(rank.stream);
            rank.finish().unwrap();
            batch.check();
        }
        mix_graphs_and_calls(&rank, Kind::Plain);
    });
}
