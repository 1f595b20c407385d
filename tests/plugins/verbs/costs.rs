//! What a chunk and a link cost. These tests print the figures of `docs/verbs.md`.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use ccl::Settings;
use ccl_core::transport::DIRECT_DEPTH;

use super::DEADLINE;
use super::rig::{CHUNK, End, Logged, MEMORY, Memory, plugin, settings, until};
use crate::support::Ranks;

const TURNS: usize = 8;
const FIGURE: &str = "figure: ";

/// For each chunk, apart from `in_flight`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Costs {
    in_flight: usize,
    sender_writes: f64,
    /// Offers, credits and notices of reads.
    receiver_notices: f64,
    reads: f64,
    flushes: f64,
    registrations: f64,
    /// Turns of the two ranks, and reads across the network.
    round_trips: f64,
}

/// Runs `body` in a process of its own, and shows its figures even if it passes.
fn report(body: impl FnOnce(&Logged)) {
    Ranks::new(1).deadline(DEADLINE).supervise(
        |_| body(Logged::install()),
        |job| {
            let output = job.wait().remove(0).success();
            for figure in output.lines().filter_map(|line| line.strip_prefix(FIGURE)) {
                // The harness would capture `eprint!`.
                write!(io::stderr().lock(), "\n    {figure} ").unwrap();
            }
        },
    );
}

/// Streams chunks one way, over a direct link if the memory is registered. After a first chunk,
/// which opens the link, the ranks take `turns` turns each, and one makes no call during the
/// other's. So a sender that needed an answer for each chunk would never get to `in_flight`.
///
/// Gives the counters of the sender and of the receiver.
fn stream(
    log: &Logged,
    (settings, memory): (&Settings, Memory),
    in_flight: usize,
    turns: usize,
) -> [HashMap<String, usize>; 2] {
    let is_direct = memory != Memory::Unregistered;
    let [mut sender, mut receiver] = [0, 1].map(|rank| End::new(rank, 2, settings, memory));
    let connect = |end: &mut End, rank, peer: &End| match is_direct {
        true => end.connect_direct(rank, peer, 0),
        false => end.transport.connect(rank, 0, &peer.transport.address()).unwrap(),
    };
    let (out, back) = (connect(&mut sender, 1, &receiver), connect(&mut receiver, 0, &sender));
    let send = |end: &mut End, chunk| match is_direct {
        true => end.post_send(out, chunk, CHUNK).unwrap().then_some(()),
        false => end.send(out, chunk).then_some(()),
    };
    let complete =
        |end: &mut End| (!is_direct || end.transport.test_send(out).unwrap()).then_some(());
    let receive = |end: &mut End, chunk: usize| {
        let has_arrived = match is_direct {
            true => end
                .transport
                .test_receive(back)
                .unwrap()
                .inspect(|&n| assert_eq!(n, CHUNK))
                .is_some(),
            false => end.receive(back, chunk),
        };
        has_arrived.then(|| {
            assert!(*end.slot(chunk) == [chunk as u8 + 1; CHUNK]);
            assert!(!is_direct || end.post_receive(back, chunk + DIRECT_DEPTH, CHUNK).unwrap());
        })
    };

    for chunk in (0..DIRECT_DEPTH).filter(|_| is_direct) {
        assert!(receiver.post_receive(back, chunk, CHUNK).unwrap());
    }
    sender.slot(0).fill(1);
    until([&mut sender, &mut receiver], |[sender, _]| send(sender, 0));
    until([&mut sender, &mut receiver], |[sender, _]| complete(sender));
    until([&mut sender, &mut receiver], |[_, receiver]| receive(receiver, 0));

    for first in (0..turns).map(|turn| 1 + turn * in_flight) {
        let chunks = first..first + in_flight;
        for chunk in chunks.clone() {
            sender.slot(chunk).fill(chunk as u8 + 1);
            until([&mut sender], |[sender]| send(sender, chunk));
        }
        chunks.clone().for_each(|_| until([&mut sender], |[sender]| complete(sender)));
        let pause = Instant::now() + Duration::from_millis(50);
        until([&mut sender], |[sender]| {
            assert!(send(sender, chunks.end).is_none(), "more than {in_flight} are in flight");
            (Instant::now() > pause).then_some(())
        });
        chunks.for_each(|chunk| until([&mut receiver], |[receiver]| receive(receiver, chunk)));
    }
    [sender, receiver].map(|end| log.counters(end))
}

/// Subtracts a stream of no turns, which costs what opening a link does.
fn check(log: &Logged, name: &str, path: (&Settings, Memory), expected: Costs) {
    let in_flight = expected.in_flight;
    let [opening, all] = [0, TURNS].map(|turns| stream(log, path, in_flight, turns));
    let chunks = (TURNS * in_flight) as f64;
    let each = |end: usize, name: &str| (all[end][name] - opening[end][name]) as f64 / chunks;
    let both = |name| each(0, name) + each(1, name);
    assert_eq!(each(0, "sends"), 0.0);
    let measured = Costs {
        in_flight,
        sender_writes: each(0, "writes"),
        receiver_notices: each(1, "writes") + each(1, "sends"),
        reads: both("reads"),
        flushes: both("local_reads"),
        registrations: both("registrations"),
        round_trips: TURNS as f64 / chunks + both("reads"),
    };
    println!("{FIGURE}{name}: {measured:.3?}");
    assert_eq!(measured, expected, "{name}");
}

fn pushed(in_flight: usize) -> Costs {
    let round_trips = 1.0 / in_flight as f64;
    Costs { in_flight, sender_writes: 1.0, receiver_notices: 1.0, round_trips, ..Costs::default() }
}

fn check_direct(log: &Logged, settings: &Settings) {
    let (device, expected) = (|needs_flush| Memory::Device { needs_flush }, pushed(DIRECT_DEPTH));
    check(log, "host memory", (settings, Memory::Host), expected);
    check(log, "GPU memory", (settings, device(false)), expected);
    check(log, "GPU memory, flushed", (settings, device(true)), Costs { flushes: 1.0, ..expected });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_direct_link_pushes_each_chunk_with_one_write() {
    report(|log| check_direct(log, &settings(&[("CCL_GPUDIRECT_NICS", "*")])));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_direct_link_costs_the_same_through_the_plugin() {
    let mut settings = settings(&[("CCL_GPUDIRECT_NICS", "*")]);
    settings.plugins.push(plugin());
    report(|log| check_direct(log, &settings));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_ring_link_pushes_unless_it_is_told_to_pin() {
    report(|log| {
        let expected = pushed(6);
        check(log, "copied", (&settings(&[]), Memory::Unregistered), expected);
        let pinning = settings(&[("CCL_IB_PIN_BYTES", "131072")]);
        let round_trips = expected.round_trips + 1.0;
        let expected = Costs {
            receiver_notices: 2.0,
            reads: 1.0,
            registrations: 2.0,
            round_trips,
            ..expected
        };
        check(log, "pinned", (&pinning, Memory::Unregistered), expected);
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_thousand_direct_links_share_few_queues_and_little_memory() {
    const PEERS: usize = 4;
    const LINKS: usize = PEERS * 256;
    let pinned_bytes = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    };
    report(|log| {
        let mut settings = settings(&[]);
        settings.ib_hca = Some("rxe0".into());
        let open = |rank| End::new(rank, PEERS + 1, &settings, Memory::Host);
        let (mut end, mut peers) = (open(PEERS), [0, 1, 2, 3].map(open));
        let before = pinned_bytes();
        let mut connect =
            |n: usize| end.connect_direct(n % PEERS, &peers[n % PEERS], (n / PEERS) as u8);
        let last = (0..LINKS).map(&mut connect).last().unwrap();
        let pinned = (pinned_bytes() - before - MEMORY) / LINKS;

        // The newest link works, while the peers never open the others.
        let peer = &mut peers[PEERS - 1];
        let link = peer.connect_direct(PEERS, &end, u8::MAX);
        assert!(end.post_receive(last, 0, CHUNK).unwrap());
        until([&mut end, peer], |[_, peer]| peer.post_send(link, 0, 64).unwrap().then_some(()));
        assert_eq!(until([&mut end], |[end]| end.transport.test_receive(last).unwrap()), 64);

        let queues = log.counters(end)["completion_queues"];
        println!("{FIGURE}{LINKS} links: {queues} completion queues, {pinned} pinned bytes each");
        assert!(queues <= 5 && (1..=512).contains(&pinned));
    });
}
