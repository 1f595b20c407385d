//! The watchdog over calls on streams, which no transport tells of a peer's state.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use crate::control::{Limits, Member, Output};
use crate::types::{Call, Collective, Counts, DataType, ErrorKind, Journal, ReplayWait, Signature};

const PEER_TIMEOUT: Duration = Duration::from_secs(5);
const STEP: Duration = Duration::from_millis(100);

/// Two communicators over the same processes, whose launches never end.
struct Job {
    /// By communicator and rank. A rank that has left is `None`.
    members: [Vec<Option<Member>>; 2],
    journals: [Vec<Arc<Journal>>; 2],
    launches: u64,
    now: Duration,
}

impl Job {
    fn new(size: usize, timeout: Option<Duration>) -> Self {
        let journals =
            [(); 2].map(|()| Vec::from_iter((0..size).map(|_| Journal::new(size).into())));
        let member = |communicator: usize, rank: usize| {
            let limits = Limits { timeout, ..Limits::new(PEER_TIMEOUT) };
            let mut member = Member::new(rank, size, limits, Duration::ZERO);
            let journal: &Arc<Journal> = &journals[communicator][rank];
            journal.follow(|| 0);
            member.watch(journal.clone(), communicator as u32, String::new());
            member.set_directory(vec![vec![]; size]);
            member.start_gather(vec![]);
            Some(member)
        };
        let members = [0, 1].map(|at| (0..size).map(|rank| member(at, rank)).collect());
        let mut job = Self { members, journals, launches: 0, now: Duration::ZERO };
        job.run(STEP);
        job.members.iter_mut().flatten().flatten().for_each(|it| drop(it.take_gathered().unwrap()));
        job
    }

    fn launch(&mut self, communicator: usize, rank: usize, call: &Call, stream: u64) {
        self.launches += 1;
        self.journals[communicator][rank].post_launch(call, stream, self.launches);
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now += STEP;
            self.members.iter_mut().flatten().flatten().for_each(|it| it.set_time(self.now));
            let size = self.members[0].len();
            while (0..2 * size).filter(|at| self.turn(at / size, at % size)).count() > 0 {}
        }
    }

    fn turn(&mut self, communicator: usize, rank: usize) -> bool {
        let Some(mut member) = self.members[communicator][rank].take() else { return false };
        member.tick();
        let has_spoken = self.deliver(communicator, rank, &mut member);
        self.members[communicator][rank] = Some(member);
        has_spoken
    }

    fn deliver(&mut self, communicator: usize, rank: usize, member: &mut Member) -> bool {
        let mut has_spoken = false;
        while let Some(output) = member.output() {
            has_spoken = true;
            match output {
                Output::Send { peer, bytes } | Output::Close { peer, bytes } => {
                    match &mut self.members[communicator][peer] {
                        Some(peer) => peer.receive(rank, &bytes),
                        None => member.unreached(peer, true, &"refused", "start it"),
                    }
                }
                Output::Chase(chase) => {
                    let other = self.members[1 - communicator][rank].as_mut().unwrap();
                    if !member.chase(&chase, false) && !other.chase(&chase, false) {
                        member.resume(chase);
                    }
                }
                Output::Warn { .. } => {}
            }
        }
        has_spoken
    }

    fn leave(&mut self, rank: usize) {
        let mut member = self.members[0][rank].take().unwrap();
        member.leave();
        self.deliver(0, rank, &mut member);
    }

    fn is_healthy(&self) -> bool {
        self.members.iter().flatten().flatten().all(|member| member.failure().is_none())
    }

    #[track_caller]
    fn expect(&self, communicator: usize, kind: ErrorKind, words: &str) {
        for member in self.members[communicator].iter().flatten() {
            let error = member.failure().expect("it has not failed");
            assert!(error.kind() == kind && error.problem().contains(words), "{error}");
        }
    }
}

#[test]
fn launches_in_different_orders_are_a_cycle_only_on_one_stream() {
    for streams in [[1, 1], [1, 2]] {
        let mut job = Job::new(4, None);
        for rank in 0..4 {
            for communicator in if rank == 2 { [1, 0] } else { [0, 1] } {
                job.launch(communicator, rank, &Call::barrier(), streams[communicator]);
            }
        }
        job.run(PEER_TIMEOUT / 2);
        assert!(job.is_healthy());
        job.run(PEER_TIMEOUT);
        if streams[0] == streams[1] {
            (0..2).for_each(|at| job.expect(at, ErrorKind::Mismatch, "wait for each other"));
        } else {
            assert!(job.is_healthy());
        }
    }
}

#[test]
fn a_distant_rank_that_left_fails_the_call_that_needs_it() {
    let receive = Call::new(Collective::Receive, DataType::U8, Counts::Even(1)).with_root(3);
    for call in [receive, Call::barrier()] {
        let mut job = Job::new(8, None);
        job.leave(3);
        job.run(2 * PEER_TIMEOUT);
        assert!(job.is_healthy());
        let callers = if call.collective == Collective::Barrier { 0..8 } else { 0..1 };
        callers.for_each(|rank| job.launch(0, rank, &call, 1));
        job.run(Duration::from_secs(2));
        job.expect(0, ErrorKind::PeerLost, "rank 3 exited");
    }
}

#[test]
fn a_timeout_in_a_large_job_names_the_late_rank() {
    let mut job = Job::new(70, Some(Duration::from_secs(2)));
    (0..70).filter(|rank| *rank != 41).for_each(|rank| job.launch(0, rank, &Call::barrier(), 1));
    job.run(Duration::from_secs(4));
    job.expect(0, ErrorKind::Timeout, "rank 41 has not arrived");
}

#[test]
fn a_cycle_of_any_length_is_found() {
    const SIZE: usize = 300;
    let mut job = Job::new(SIZE, None);
    let message = |collective, peer| {
        Call::new(collective, DataType::U8, Counts::Even(1)).with_root(peer % SIZE)
    };
    for rank in 0..SIZE {
        job.launch(0, rank, &message(Collective::Receive, rank + 1), 1);
        job.launch(0, rank, &message(Collective::Send, rank + SIZE - 1), 1);
    }
    job.run(PEER_TIMEOUT + Duration::from_secs(1));
    job.expect(0, ErrorKind::Mismatch, "292 more");
}

#[test]
fn a_root_that_is_far_ahead_still_knows_its_call() {
    let mut job = Job::new(4, None);
    let broadcast =
        |root| Call::new(Collective::Broadcast, DataType::U8, Counts::Even(1)).with_root(root);
    let send = Call::new(Collective::Send, DataType::U8, Counts::Even(1)).with_root(2);
    job.journals[0][2].post(&broadcast(1), Signature::new(&broadcast(1), 1));
    job.run(Duration::from_secs(1));
    for (rank, sequence) in
        [0, 1, 3].into_iter().flat_map(|rank| (1..=4000).map(move |it| (rank, it)))
    {
        let journal = &job.journals[0][rank];
        journal.finish(journal.post(&broadcast(0), Signature::new(&broadcast(0), sequence)));
        (0..2).for_each(|_| journal.finish(journal.post(&send, Signature::new(&send, sequence))));
    }
    job.run(Duration::from_secs(1));
    job.expect(0, ErrorKind::Mismatch, "root 1");
}

#[test]
fn a_probe_follows_replays_round_a_ring_to_the_rank_that_holds_them_up() {
    for is_cycle in [false, true] {
        let mut job = Job::new(8, None);
        let wait = |call: &Call, peer| ReplayWait::new(Signature::new(call, 7), peer, false);
        for rank in 1..8 {
            job.journals[0][rank].set_replay_waits([wait(&Call::barrier(), rank - 1)].into_iter());
        }
        let receive = Call::new(Collective::Receive, DataType::U8, Counts::Even(1));
        job.journals[0][0].set_replay_waits(is_cycle.then(|| wait(&receive, 5)).into_iter());
        job.run(2 * PEER_TIMEOUT);
        if is_cycle {
            job.expect(0, ErrorKind::Mismatch, "rank 5 is in a graph's barrier #7");
        } else {
            assert!(job.is_healthy());
        }
    }
}
