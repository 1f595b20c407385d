//! Whatever bytes come, nothing panics. The simulator tests what well-formed ones do.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use proptest::collection::vec as list;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::control::wire::Wire;
use crate::control::*;
use crate::types::{Call, ErrorKind, Journal, Signature};

const SIZE: usize = 4;

fn member(rank: usize) -> Member {
    let mut member = Member::new(rank, SIZE, Limits::new(Duration::from_secs(30)), Duration::ZERO);
    let journal = Arc::new(Journal::new(SIZE));
    if rank != 2 {
        journal.post(&Call::barrier(), Signature::new(&Call::barrier(), 1));
    }
    member.set_directory(vec![vec![1]; SIZE]);
    member.watch(journal, 7, "here".into());
    member
}

/// Every message of a job in which ranks gather, put, stall, are asked, fail, agree and leave.
fn conversation() -> Vec<(usize, usize, Vec<u8>)> {
    let mut members: Vec<_> = (0..SIZE).map(member).collect();
    let steps: [fn(&mut Member); 7] = [
        |member| member.start_gather(vec![1, 2]),
        |member| {
            let peer = (member.rank() + 1) % SIZE;
            member.offer_link(peer, vec![4]);
            member.declare_window(0, 8);
            (0..2).for_each(|window| member.ask_for_window(peer, window));
        },
        |member| {
            member.declare_window(1, 8);
            member.withdraw_window(0);
        },
        |member| {
            let trace = Topic::StartTrace { id: 1, nanoseconds: 1, spans: 1 };
            let spans = Topic::Spans { id: 1, round: 1, is_last: true };
            for topic in [Topic::Statistics, Topic::Clock, trace, spans] {
                member.start_survey(0, topic);
            }
        },
        Member::revoke,
        |member| member.start_agreement(vec![3]),
        Member::leave,
    ];
    let mut said = Vec::new();
    for (second, step) in (0..).zip(steps) {
        members.iter_mut().for_each(|member| member.set_time(Duration::from_secs(second)));
        members.iter_mut().for_each(step);
        for from in (0..SIZE).cycle().take(10 * SIZE) {
            members[from].tick();
            while let Some(output) = members[from].output() {
                if let Output::Send { peer, bytes } | Output::Close { peer, bytes } = output {
                    members[peer].receive(from, &bytes);
                    said.push((from, peer, bytes));
                }
            }
        }
    }
    said
}

fn check_in(rank: usize) -> CheckIn {
    CheckIn {
        intent: Intent::Join,
        size: SIZE,
        start: 0,
        end: SIZE,
        rank,
        peer_infos: vec![vec![9]],
    }
}

/// Small values, since those pass the first checks.
fn damage() -> impl Strategy<Value = Vec<(usize, u8)>> {
    list((any::<usize>(), prop_oneof![0_u8..6, any::<u8>()]), 1..4)
}

fn damaged(bytes: &[u8], damage: &[(usize, u8)]) -> Vec<u8> {
    let mut damaged = bytes.to_vec();
    damage.iter().for_each(|(at, value)| damaged[at % bytes.len()] = *value);
    damaged
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_member_survives_damaged_messages(damage in damage(), every in 1..20_usize) {
        let mut members: Vec<_> = (0..SIZE).map(member).collect();
        for (index, (from, to, bytes)) in conversation().into_iter().enumerate() {
            let bytes = if index % every == 0 { damaged(&bytes, &damage) } else { bytes };
            members[to].receive(from, &bytes);
            members[to].tick();
            while let Some(output) = members[to].output() {
                if let Output::Send { peer, .. } | Output::Close { peer, .. } = output {
                    prop_assert!(peer < SIZE, "rank {to} addresses rank {peer}");
                }
            }
        }
    }

    #[test]
    fn a_roster_survives_damaged_check_ins(damage in damage()) {
        let mut roster = Roster::new(1);
        for rank in 0..SIZE {
            let request = check_in(rank).encode();
            for request in [damaged(&request, &damage), request] {
                prop_assert!(Answer::decode(&roster.answer(&request)).is_some());
            }
        }
    }
}

#[test]
fn a_cut_off_message_is_a_protocol_error() {
    for (from, to, bytes) in conversation() {
        let mut member = member(to);
        member.receive(from, &bytes[..bytes.len() - 1]);
        assert_eq!(member.failure().map(crate::types::Error::kind), Some(ErrorKind::Protocol));
    }
}

#[test]
fn a_length_is_not_believed() {
    assert_eq!(Table::from_bytes(&[0xff; 8]), None);
}

#[test]
fn another_protocol_version_is_named_to_both_sides() {
    let mut roster = Roster::new(1);
    roster.answer(&check_in(0).encode());
    let mut newer = check_in(1).encode();
    newer[0] += 1;
    for request in [newer, CheckIn { intent: Intent::Ask { roster: 1 }, ..check_in(0) }.encode()] {
        let Some(Answer::Failed { error }) = Answer::decode(&roster.answer(&request)) else {
            panic!("it was accepted");
        };
        assert!(error.problem().contains("protocol version"), "{error}");
    }
}

#[test]
fn a_goodbye_waits_for_what_it_has_overtaken() {
    let (mut leaver, mut hearer) = (member(0), member(1));
    leaver.closed(2);
    leaver.leave();
    let to_hearer = |output| match output {
        Output::Send { peer: 1, bytes } | Output::Close { peer: 1, bytes } => Some(bytes),
        _ => None,
    };
    let mut said: Vec<_> = core::iter::from_fn(|| leaver.output()).filter_map(to_hearer).collect();
    said.rotate_right(1);
    said.iter().for_each(|bytes| hearer.receive(0, bytes));
    assert_eq!(hearer.failure().and_then(crate::types::Error::peer), Some(2));
}

#[test]
fn the_list_outlives_the_rank_that_completed_it() {
    let mut roster = Roster::new(1);
    let mut answer = |check_in: CheckIn| Answer::decode(&roster.answer(&check_in.encode()));
    let complete = (0..SIZE).map(check_in).filter_map(&mut answer).last();
    assert_eq!(complete, Some(Answer::Complete { peer_infos: vec![vec![9]; SIZE] }));
    assert_eq!(answer(CheckIn { intent: Intent::Ask { roster: 1 }, ..check_in(0) }), complete);
    assert_eq!(answer(check_in(0)), Some(Answer::Gone));
}
