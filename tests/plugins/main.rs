//! Transports in shared libraries, and verbs, which the packaged build loads from one.

#![cfg(all(feature = "shm", feature = "tcp"))]

mod c_table;
#[cfg(feature = "nccl-net")]
mod nccl_net;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "ib")]
mod verbs;

use std::time::Duration;

use ccl::transports::Catalog;
use ccl::{Builder, Communicator, Error, ErrorKind, Op, Request, Settings};
use ccl_core::conformance::{Outcome, Suite};
use nix::sys::signal::Signal;
use support::reference::{KINDS, sweep};
use support::{Ranks, compile};

/// Runs the conformance suite with the environment's settings. Call it in a rank, which has no
/// other thread at work. Every transport but the plain C example must have direct links.
fn check_conformance(transport: &str) {
    let catalog = Catalog::load(&Settings::from_env().unwrap()).unwrap();
    let suite = Suite::new(|identity| catalog.open(transport, identity));
    // SAFETY: no other thread holds a lock at the fork.
    let report = unsafe { suite.with_fork() }.run();
    for (check, outcome) in report.outcomes() {
        match transport == "c-unix" && check.starts_with("direct") {
            true => assert!(matches!(outcome, Outcome::Skipped(_)), "{report}"),
            false => assert_eq!(*outcome, Outcome::Passed, "{report}"),
        }
    }
}

/// Ranks on the given hosts, which are only told apart by name.
fn on_hosts(placement: &[usize]) -> Ranks {
    let place = |ranks: Ranks, (rank, host): (_, &usize)| {
        ranks.rank_env(rank, "NCCL_HOSTID", host.to_string())
    };
    placement.iter().enumerate().fold(Ranks::new(placement.len()), place)
}

/// Joins the job, and checks every kind of call, in small sizes and in one of several messages.
/// `transport` names the one that must lead to each peer.
fn check_collectives(transport: impl Fn(usize) -> &'static str) {
    let comm = Communicator::from_env().unwrap();
    for peer in (0..comm.size()).filter(|&peer| peer != comm.rank()) {
        assert_eq!(comm.transport_to(peer), Some(transport(peer)));
    }
    let mut cases = sweep(1, comm.size(), 3 * KINDS.len(), 8 << 10);
    for case in &mut cases[..KINDS.len()] {
        case.data_type = ccl::DataType::U64;
        case.count += (140 << 10) / 8;
    }
    support::host::run(&comm, &cases);
    support::one_sided::exchange(&comm, 40_000);
    check_probes(&comm);
}

/// Passes probed messages round a ring. Rank 0 then goes on probing while the others leave.
fn check_probes(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let probe = || {
        std::thread::sleep(Duration::from_millis(1));
        comm.probe(previous).unwrap()
    };
    for len in [16, 300_000] {
        let sent = comm.start(vec![rank as u8; len], |data| Request::send(data, next));
        while !probe() {}
        let mut received = vec![u8::MAX; len];
        comm.receive(&mut received, previous).unwrap();
        assert!(received == vec![previous as u8; len]);
        sent.wait().unwrap();
    }
    assert!(rank > 0 || (0..50).all(|_| !probe()));
}

/// The same, with shared memory within hosts and `network` between them.
#[cfg(any(feature = "ib", feature = "nccl-net"))]
fn check_placement(placement: &[usize], rank: usize, network: &'static str) {
    check_collectives(|peer| if placement[peer] == placement[rank] { "shm" } else { network });
}

/// Kills the last of three ranks amid all-reduces over `transport`. Both others must name it.
fn check_death(ranks: Ranks, transport: &str) {
    let body = |_| {
        let comm = Communicator::from_env().unwrap();
        assert_eq!(comm.transport_to((comm.rank() + 1) % 3), Some(transport));
        let mut data = vec![0u8; 1 << 20];
        comm.all_reduce(&mut data, Op::Max).unwrap();
        println!("under way");
        let error =
            std::iter::repeat_with(|| comm.all_reduce(&mut data, Op::Max)).find_map(Result::err);
        let error = error.unwrap();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(2)), "{error}");
        assert!(error.problem().contains("rank 2"), "{error}");
    };
    ranks.supervise(body, |job| {
        (0..3).for_each(|rank| job[rank].wait_for("under way"));
        job[2].signal(Signal::SIGKILL);
        job.wait().into_iter().take(2).for_each(|exit| drop(exit.success()));
    });
}

/// The error of a one-rank job with these variables, which must hold each of `expected`.
#[track_caller]
fn refusal(variables: &[(&str, &str)], expected: &[&str]) -> Error {
    let lookup = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
    let builder = Builder::local_with(1, Settings::from_lookup(lookup).unwrap()).unwrap().remove(0);
    let error = builder.build().unwrap_err();
    assert!(expected.iter().all(|text| error.to_string().contains(text)), "{error}");
    error
}
