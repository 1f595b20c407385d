//! The watchdog over calls that graphs replay.

use std::thread::sleep;
use std::time::Duration;

use ccl::ErrorKind;
use ccl::raw::Collective;

use crate::driver::{self, Graph, Kind};
use crate::fixture::{self, Batch, GpuJob, Rank, eventually};
use crate::support::reference::Case;

const SEND: usize = 0;
const RECEIVE: usize = 1;

fn impatient(job: GpuJob) -> GpuJob {
    job.env("CCL_PEER_TIMEOUT", "3")
}

fn capture(rank: &Rank, case: Case) -> (Graph, Batch) {
    let batch = Batch::new(&[case], rank.rank, Kind::Plain);
    (Graph::capture(rank.stream, || batch.enqueue(rank)), batch)
}

/// One half of an exchange with the other of two ranks.
fn capture_half(rank: &Rank, half: usize) -> (Graph, Batch) {
    let case = Case { collective: Collective::Send, root: 1, ..rank.all_reduce(1, 64) };
    let batch = Batch::new(&[case], rank.rank, Kind::Plain);
    let call = batch.groups()[0][half].clone();
    (Graph::capture(rank.stream, || rank.enqueue(&[call]).unwrap()), batch)
}

/// One of `ranks` must fail with all of `words`.
fn expect_mismatch(ranks: &[&Rank], words: &[&str]) {
    let errors = || ranks.iter().filter_map(|rank| rank.comm.check().err());
    eventually("no error came", || errors().next().is_some());
    let error = errors().next().unwrap();
    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_is_late_for_a_replay_is_named() {
    let body = |rank: Rank| {
        let host = fixture::host_communicator();
        let (graph, batch) = capture(&rank, rank.all_reduce(1, 64));
        // The launches around the replay must not be taken for the call that waits.
        rank.enqueue(&[(ccl::raw::Call::barrier(), ccl::raw::RawBuffers::NONE)]).unwrap();
        let is_recorded = |is_finished| {
            rank.comm.recent_calls().iter().any(|call| {
                call.to_string().starts_with("a graph's all_reduce #2 ")
                    && call.is_finished() == is_finished
            })
        };
        if rank.rank == 1 {
            host.barrier().unwrap();
            sleep(Duration::from_millis(2000));
        }
        graph.replay(rank.stream);
        rank.enqueue(&[(ccl::raw::Call::barrier(), ccl::raw::RawBuffers::NONE)]).unwrap();
        if rank.rank != 1 {
            eventually("the replay is not on the record", || is_recorded(false));
            host.barrier().unwrap();
            eventually("the replay never ended", || is_recorded(true));
        }
        rank.finish().unwrap();
        batch.check();
    };
    GpuJob::new(3).env("CCL_LATE_WARNING", "0.3").supervise(body, |job| {
        job.expect_success();
        let warning =
            "a graph's all_reduce #2 (16 x float, sum) has waited for 0.3 s; rank 1 has not";
        assert!(job.to_string().contains(warning), "{job}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn replays_in_different_orders_name_the_calls() {
    impatient(GpuJob::new(2)).run(|parent| {
        let (host, child) = (fixture::host_communicator(), parent.with(|_| {}));
        let mut graphs = [&parent, &child].map(|rank| capture(rank, rank.all_reduce(1, 64)));
        graphs.swap(0, parent.rank);
        graphs.iter().for_each(|(graph, _)| graph.replay(parent.stream));
        expect_mismatch(&[&parent, &child], &["wait for each other", "a graph's all_reduce #1"]);
        driver::synchronize(parent.stream);
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_replayed_receive_against_a_collective_names_both() {
    impatient(GpuJob::new(2)).run(|rank| {
        let host = fixture::host_communicator();
        let (graph, _batch) = match rank.rank {
            0 => capture_half(&rank, RECEIVE),
            _ => capture(&rank, rank.all_reduce(1, 64)),
        };
        graph.replay(rank.stream);
        let words = ["rank 0 is in a graph's receive", "rank 1 is in a graph's all_reduce"];
        expect_mismatch(&[&rank], &words);
        driver::synchronize(rank.stream);
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn replays_with_different_roots_are_found_across_hosts() {
    GpuJob::on_hosts(&[1, 1]).run(|rank| {
        let (host, root) = (fixture::host_communicator(), 1 - rank.rank);
        let case = Case { collective: Collective::Broadcast, root, ..rank.all_reduce(1, 64) };
        let (graph, _batch) = capture(&rank, case);
        graph.replay(rank.stream);
        expect_mismatch(&[&rank], &["root 0", "root 1"]);
        driver::synchronize(rank.stream);
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn receives_that_wait_on_streams_of_their_own_are_no_cycle() {
    impatient(GpuJob::new(2)).run(|parent| {
        let child = parent.with(|_| {});
        let mut ranks = [&parent, &child];
        ranks.swap(0, parent.rank);
        let [(receive, _into), (send, _from)] =
            [capture_half(ranks[0], RECEIVE), capture_half(ranks[1], SEND)];
        receive.replay(ranks[0].stream);
        sleep(Duration::from_secs(5));
        send.replay(ranks[1].stream);
        ranks.iter().for_each(|rank| rank.finish().unwrap());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_may_replay_what_its_peer_launches() {
    GpuJob::new(2).run(|rank| {
        let (graph, batch) = match rank.rank {
            0 => Some(capture(&rank, rank.all_reduce(1, 64))).unzip(),
            _ => (None, None),
        };
        let batch = batch.unwrap_or_else(|| Batch::new(&[rank.all_reduce(1, 64)], 1, Kind::Plain));
        graph.as_ref().map_or_else(|| batch.enqueue(&rank), |graph| graph.replay(rank.stream));
        // Long enough for ranks to compare their calls, and for one to look for the other.
        rank.barrier();
        sleep(Duration::from_millis(1200 + 1200 * rank.rank as u64));
        rank.barrier();
        batch.check();
    });
}
