//! Both ends of a link agree on one connection.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use ccl_core::transport::Identity;
use ccl_socket::tcp::{LinkError, LinkKey, LinkManager, Opened, Stream};
use nix::poll::{PollFd, PollFlags, poll};

use crate::{LOOPBACK, assert_joined, black_hole, is_closed, plain_listener, send_raw};
use crate::{try_read, until};

struct Rank {
    manager: LinkManager,
    addresses: [SocketAddr; 2],
    outcomes: Vec<(LinkKey, Result<Opened, LinkError>)>,
}

impl Rank {
    fn new(rank: usize) -> Self {
        Self::with(rank, 1, "test")
    }

    fn with(rank: usize, secret: u8, purpose: &'static str) -> Self {
        let identity = Identity::new(rank, 3, [0; 16], [secret; 16]);
        let mut manager = LinkManager::new(&identity, purpose).unwrap();
        let addresses = [(); 2].map(|()| manager.listen(LOOPBACK.into()).unwrap());
        Self { manager, addresses, outcomes: Vec::new() }
    }

    /// Returns whether a link has opened or failed.
    fn poll(&mut self) -> bool {
        assert_eq!(self.manager.poll().unwrap(), []);
        self.outcomes.extend(self.manager.take_outcomes());
        !self.outcomes.is_empty()
    }

    fn take(&mut self, expected: LinkKey) -> Stream {
        let (link, outcome) = self.outcomes.pop().unwrap();
        assert!(link == expected && self.outcomes.is_empty() && !self.manager.is_connecting());
        outcome.unwrap().stream
    }
}

/// A hello with which rank 1 starts to open channel 4 to rank 0.
fn first_hello() -> [u8; 32] {
    let (mut high, (address, recorder)) = (Rank::new(1), plain_listener());
    high.manager.connect((0, 4), &[address]).unwrap();
    let (recorded, _) = recorder.accept().unwrap();
    recorded.set_nonblocking(true).unwrap();
    until(|| (!high.poll()).then(|| try_read(&recorded))?)
}

#[test]
fn both_ends_take_the_same_connection_in_any_order_of_steps() {
    let mut ranks = [Rank::new(0), Rank::new(1)];
    // Each bit says which rank steps next. A rank's first step connects, and the others poll.
    for channel in 0..64 {
        let mut has_connected = [false; 2];
        for rank in (0..6).map(|bit| usize::from(channel >> bit & 1)) {
            let addresses = ranks[1 - rank].addresses;
            match std::mem::replace(&mut has_connected[rank], true) {
                false => ranks[rank].manager.connect((1 - rank, channel), &addresses).unwrap(),
                true => _ = ranks[rank].poll(),
            }
        }
        let [low, high] = &mut ranks;
        until(|| (low.poll() & high.poll()).then_some(()));
        assert_joined(&low.take((1, channel)), &high.take((0, channel)));
    }
}

#[test]
fn a_link_opens_at_the_listener_while_the_connector_is_not_polled() {
    let (mut low, mut high) = (Rank::new(0), Rank::new(1));
    low.manager.connect((1, 5), &high.addresses).unwrap();
    assert!(!low.poll());
    until(|| high.poll().then_some(()));
    until(|| low.poll().then_some(()));
    assert_joined(&low.take((1, 5)), &high.take((0, 5)));
}

#[test]
fn the_descriptor_wakes_a_rank_whose_next_address_is_due() {
    let (mut low, mut high, (hole, _hole)) = (Rank::new(0), Rank::new(1), black_hole(LOOPBACK));
    low.manager.connect((1, 0), &[hole, high.addresses[0]]).unwrap();
    while !(low.poll() & high.poll()) {
        let mut watched =
            [&low, &high].map(|it| PollFd::new(it.manager.as_fd(), PollFlags::POLLIN));
        assert_ne!(poll(&mut watched, 20_000_u16), Ok(0), "nothing woke the ranks");
    }
    assert_joined(&low.take((1, 0)), &high.take((0, 0)));
}

#[test]
fn another_rank_job_or_transport_is_not_taken_for_the_peer() {
    for mut other in [Rank::new(2), Rank::with(1, 2, "test"), Rank::with(1, 1, "other")] {
        let mut rank = Rank::new(0);
        rank.manager.connect((1, 0), &other.addresses).unwrap();
        until(|| {
            assert!(!other.poll());
            rank.poll().then_some(())
        });
        assert!(matches!(rank.outcomes[..], [((1, 0), Err(LinkError::Unreachable(_)))]));
    }
}

#[test]
fn a_hello_opens_its_link_once_and_cannot_be_relabelled() {
    let (mut low, hello) = (Rank::new(0), first_hello());
    let _first = send_raw(low.addresses[0], &hello);
    until(|| low.poll().then_some(()));
    let _link = low.take((1, 4));
    let mut relabelled = hello;
    relabelled[1] += 1;
    for replay in [hello, relabelled].map(|bytes| send_raw(low.addresses[0], &bytes)) {
        until(|| {
            assert!(!low.poll());
            is_closed(&replay).then_some(())
        });
    }
}

#[test]
fn a_link_opens_though_the_welcome_to_its_first_hello_was_lost() {
    let (mut low, mut high) = (Rank::new(0), Rank::new(1));
    let _lost = send_raw(low.addresses[0], &first_hello());
    until(|| low.poll().then_some(()));
    let _first = low.take((1, 4));
    high.manager.connect((0, 4), &low.addresses).unwrap();
    until(|| {
        low.poll();
        high.poll().then_some(())
    });
    for rank in [&low, &high] {
        assert!(matches!(rank.outcomes[..], [(_, Ok(Opened { is_first: false, .. }))]));
    }
    assert_joined(&low.take((1, 4)), &high.take((0, 4)));
}

/// The peer may have accepted any of them, and would take a lower generation for a replay.
#[test]
fn a_dial_goes_on_from_the_generation_of_the_one_before() {
    let (mut rank, (address, recorder)) = (Rank::new(1), plain_listener());
    let mut generations = Vec::new();
    recorder.set_nonblocking(true).unwrap();
    for _ in 0..2 {
        rank.manager.reconnect((0, 4), &[address], None, Duration::ZERO).unwrap();
        until(|| {
            if let Ok((refused, _)) = recorder.accept() {
                refused.set_nonblocking(true).unwrap();
                let hello: [u8; 32] = until(|| (!rank.poll()).then(|| try_read(&refused))?);
                generations.push(u32::from_le_bytes(hello[6..10].try_into().unwrap()));
            }
            rank.poll().then(|| rank.outcomes.clear())
        });
    }
    generations.dedup();
    assert!(generations.len() > 2 && generations.is_sorted(), "{generations:?}");
}

#[test]
fn a_held_hello_gives_way_to_a_later_round_but_not_to_its_replay() {
    let (stale, fresh) = (first_hello(), first_hello());
    let mut low = Rank::new(0);
    low.manager.hold_new_links(true);
    let stale = send_raw(low.addresses[0], &stale);
    until(|| (!low.poll() && low.manager.has_waiting()).then_some(()));
    let redialled = send_raw(low.addresses[0], &fresh);
    until(|| (!low.poll() && is_closed(&stale)).then_some(()));
    let replay = send_raw(low.addresses[0], &fresh);
    until(|| (!low.poll() && is_closed(&replay)).then_some(()));
    low.manager.hold_new_links(false);
    until(|| low.poll().then_some(()));
    assert_eq!(low.take((1, 4)).peer_addr().unwrap(), redialled.local_addr().unwrap());
}
