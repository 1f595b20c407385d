//! A plugin's CUDA calls can block behind a kernel, so links open before the launch.

use ccl::Settings;

use crate::driver::{Graph, Kind};
use crate::fixture::{self, Batch, GpuJob, Rank, eventually, host_communicator, sized};
use crate::plugin::count;

/// A small call and a large one, which needs more links.
fn first_calls(rank: &Rank) -> Batch {
    let cases = [rank.all_reduce(1, 1024), rank.all_reduce(2, sized(4 << 20, 512 << 10))];
    Batch::new(&cases, rank.rank, Kind::Plain)
}

#[test]
#[ignore = "needs a GPU"]
fn a_first_call_opens_its_links_without_the_peers_call() {
    GpuJob::on_hosts(&[1, 1]).over_plugin("").run(|rank| {
        let (host, batch) = (host_communicator(), first_calls(&rank));
        let made = || ["listens", "memory_handles"].map(count);
        let (before, connections) = (made(), count("connections"));
        host.barrier().unwrap();
        if rank.rank == 0 {
            batch.enqueue(&rank);
        }
        let at_return = made();
        assert!(rank.rank == 1 || count("connections") >= connections + 2);
        host.barrier().unwrap();
        if rank.rank == 1 {
            eventually("this end waits for a call", || count("memory_handles") > before[1]);
            batch.enqueue(&rank);
        }
        rank.finish().unwrap();
        batch.check();
        assert!(rank.rank == 1 || made() == at_return, "a link opened after the launch");
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn one_thread_drives_ranks_of_different_hosts() {
    let place = |rank, settings: &mut Settings| settings.host_id = Some(format!("{}", rank / 2));
    // The plugin copies on a stream, which must not share a hardware queue with a rank's.
    let job = GpuJob::spread(1, 3).env("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    job.over_plugin("").run_divided_with(3, place, |ranks| {
        assert_eq!(ranks[0].comm.transport_to(2), Some("nccl-net"));
        fixture::sweep_together(&ranks, 3, sized(26, 13), sized(1 << 20, 128 << 10));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn links_open_at_both_ends_without_disturbing_a_capture() {
    GpuJob::on_hosts(&[1, 1]).over_plugin("").run(|rank| {
        let (host, batch) = (host_communicator(), first_calls(&rank));
        let before = count("listens");
        let graph = Graph::capture(rank.stream, || {
            // The first rank asks for the links, and the second only answers.
            for turn in 0..2 {
                host.barrier().unwrap();
                if rank.rank == turn {
                    batch.enqueue(&rank);
                }
            }
        });
        assert!(count("listens") > before);
        for _ in 0..2 {
            batch.load();
            graph.replay(rank.stream);
            rank.finish().unwrap();
            batch.check();
        }
    });
}
