//! Orders of events on connections that the simulator does not produce.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use crate::control::*;
use crate::types::{Call, Collective, Counts, DataType, Error, ErrorKind, Journal, Signature};

/// Records what is asked of it. Every peer is on another host.
#[derive(Default)]
struct Recorder {
    /// The peer of each connection, by its number.
    dialled: Vec<usize>,
    sent: Vec<(u64, Vec<u8>)>,
}

impl Sockets for Recorder {
    fn dial(&mut self, peer: usize, _: &[u8]) -> u64 {
        self.dialled.push(peer);
        self.dialled.len() as u64 - 1
    }

    fn send(&mut self, connection: u64, frame: &[u8]) {
        self.sent.push((connection, frame.into()));
    }

    fn close(&mut self, _: u64) {}

    fn is_remote(&self, _: usize) -> bool {
        true
    }
}

struct Rank {
    member: Member,
    sessions: Sessions,
    sockets: Recorder,
}

impl Rank {
    /// The ranks of a communicator that has formed, with no session yet.
    fn all(size: usize) -> Vec<Self> {
        let limits = Limits::new(Duration::from_secs(30));
        let mut members: Vec<_> =
            (0..size).map(|rank| Member::new(rank, size, limits, Duration::ZERO)).collect();
        for member in &mut members {
            member.set_directory(vec![vec![1]; size]);
            member.start_gather(vec![2]);
        }
        for from in (0..size).cycle().take(10 * size) {
            while let Some(Output::Send { peer, bytes }) = members[from].output() {
                members[peer].receive(from, &bytes);
            }
        }
        assert!(members.iter_mut().all(|member| member.take_gathered().is_some()));
        let new = |member| Self { member, sessions: <_>::default(), sockets: <_>::default() };
        members.into_iter().map(new).collect()
    }

    fn turn(&mut self, milliseconds: u64) {
        self.member.set_time(Duration::from_millis(milliseconds));
        self.member.tick();
        while self.sessions.output(&mut self.member, &mut self.sockets).is_some() {}
        self.sessions.tick(&self.member, &mut self.sockets);
    }

    fn last_dial(&self, peer: usize) -> u64 {
        self.sockets.dialled.iter().rposition(|it| *it == peer).unwrap() as u64
    }

    /// Opens the latest dial to `peer`, and returns its number.
    fn open(&mut self, peer: usize) -> u64 {
        let connection = self.last_dial(peer);
        self.sessions.opened(connection, &self.member, &mut self.sockets);
        connection
    }

    fn refuse(&mut self, peer: usize) {
        let refusal = Some(Refusal { is_local: false, reason: &"refused", remedy: "start it" });
        self.sessions.unreached(self.last_dial(peer), refusal, &mut self.member, &mut self.sockets);
    }

    /// Delivers what has been sent on `connection`, which has the same number at both ends.
    fn deliver(&mut self, connection: u64, to: &mut Self) {
        for (_, frame) in self.sockets.sent.extract_if(.., |(it, _)| *it == connection) {
            to.sessions.receive(connection, &frame, &mut to.member, &mut to.sockets);
        }
    }
}

#[test]
fn an_expelled_rank_that_sees_only_its_lifeline_end_does_not_go_on() {
    let [low, high] = &mut Rank::all(2)[..] else { unreachable!() };
    // The numbers of the connections that it accepts.
    high.sockets.dialled = vec![0, 0];
    let [main, lifeline] = [(); 2].map(|()| {
        low.turn(0);
        let connection = low.open(1);
        low.deliver(connection, high);
        connection
    });

    // In an outage shorter than the peer timeout, rank 0 shrinks alone and drops the parent.
    low.member.start_agreement(vec![]);
    low.member.expel_laggards();
    low.turn(1000);
    assert_eq!(low.member.take_agreed().unwrap().unwrap(), [(0, vec![])]);

    high.turn(2000);
    high.sessions.closed(main, false, &mut high.sockets);
    low.deliver(lifeline, high);
    high.sessions.closed(lifeline, true, &mut high.sockets);
    high.turn(2100);
    high.refuse(0);
    high.member.start_agreement(vec![]);
    high.turn(2200);
    assert!(high.member.take_agreed().unwrap().is_err());
}

#[test]
fn a_distant_rank_that_the_watchdog_cannot_reach_is_not_expelled() {
    const SIZE: usize = 6;
    let mut ranks = Rank::all(SIZE);
    let [near, _, _, far, ..] = &mut ranks[..] else { unreachable!() };
    let call = Call::new(Collective::Receive, DataType::U8, Counts::Even(1)).with_root(3);
    let journal = Arc::new(Journal::new(SIZE));
    journal.post(&call, Signature::new(&call, 1));
    near.member.watch(journal, 7, "here".into());
    [400, 800, 1200].into_iter().for_each(|time| near.turn(time));
    near.refuse(3);
    assert!(near.sessions.peers().all(|peer| peer != 3));

    // Its numbers for connections must differ from rank 0's.
    far.sockets.dialled = vec![0; 100];
    // That makes it greet rank 0.
    far.member.suspect(Error::new(ErrorKind::PeerLost, "no data", "wait").with_peer(0));
    far.turn(100);
    let connection = far.open(0);
    far.deliver(connection, near);
    assert_eq!(near.sessions.connection(3), Some(connection));
    near.turn(1300);
    near.deliver(connection, far);
    assert!(far.member.failure().is_none() && near.member.failure().is_none());
}
