//! A rank with more queues than it has slots for, or than its proxy looks at in each turn.

use std::sync::Mutex;

use ccl::planning::Algorithm;
use ccl::raw::Collective;

use crate::driver::{self, Graph, Kind};
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::support::reference::{self, Case};

/// One more than a pass of a pairwise exchange serves, with the rank itself.
const RANKS: usize = ccl_core::plan::gpu::PARTNERS + 1;

struct Log(Mutex<Vec<String>>);

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn exchange_with_all(parent: Rank, long: usize) {
    static LOG: Log = Log(Mutex::new(Vec::new()));
    log::set_logger(&LOG).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
    let has_logged = |text| LOG.0.lock().unwrap().iter().any(|line| line.contains(text));
    let rank = parent.with_algorithm(Algorithm::Pairwise);
    drop(parent);

    // Each long message takes several queues to its peer, and a short one follows it on the first.
    let shift = |(root, bytes): (usize, usize)| {
        let case = rank.all_reduce((root + bytes) as u64, bytes);
        Case { collective: Collective::Send, root, ..case }
    };
    let shifts = (0..RANKS).flat_map(|root| [(root, long), (root, 100)]);
    let messages = Batch::new(&shifts.map(shift).collect::<Vec<_>>(), rank.rank, Kind::Plain);
    let group = messages.groups().concat();
    driver::emulated_launches();
    rank.run(&group).unwrap();
    messages.check();
    if let Some(launches) = driver::emulated_launches() {
        let parts = launches.iter().filter(|(kernel, _)| kernel.starts_with("ccl_send_receive"));
        assert!(parts.count() > 1, "{launches:?}");
    }
    assert!(has_logged("borrows shared slots") && has_logged("rings a doorbell"));

    let all_to_all = |(uneven, in_place, bytes)| {
        let case = rank.all_reduce(1, bytes);
        Case { collective: Collective::AllToAll, uneven, in_place: Some(in_place), ..case }
    };
    let large = sized(1_100_004, 70_004);
    let exchanges = [(false, false, large), (true, false, large), (false, true, 200)];
    let mut cases = exchanges.map(all_to_all).to_vec();
    cases.extend(reference::sweep(2, RANKS, 13, sized(2 << 20, 64 << 10)));
    let collectives = Batch::new(&cases, rank.rank, Kind::Plain);

    // The same slots are lent to other queues in each launch.
    messages.load();
    let graph = Graph::capture(rank.stream, || rank.enqueue(&group).unwrap());
    collectives.enqueue(&rank);
    graph.replay(rank.stream);
    rank.finish().unwrap();
    collectives.check();
    messages.check();
}

#[test]
#[ignore = "needs a GPU"]
fn queues_borrow_slots_and_ring_doorbells_over_the_plugin() {
    let job = GpuJob::on_hosts(&[1; RANKS]).env("NCCL_MAX_CTAS", "2").over_plugin("");
    job.run(|rank| exchange_with_all(rank, sized(1_200_004, 230_004)));
}

#[test]
#[ignore = "needs a GPU"]
fn queues_borrow_slots_and_ring_doorbells_over_tcp() {
    let job = GpuJob::on_hosts(&[1; RANKS]).env("NCCL_MAX_CTAS", "2");
    job.env("NCCL_SOCKET_NTHREADS", "1").run(|rank| exchange_with_all(rank, 1_200_004));
}
