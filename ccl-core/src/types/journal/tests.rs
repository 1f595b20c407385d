use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use super::*;

fn post(journal: &Journal) -> u64 {
    let call = Call::barrier();
    journal.post(&call, Signature::new(&call, journal.sequence(Series::Collectives) + 1))
}

fn unfinished(journal: &Journal) -> Vec<u64> {
    journal.unfinished().iter().map(|call| call.number).collect()
}

fn texts(calls: &[CallRecord]) -> Vec<String> {
    calls.iter().map(ToString::to_string).collect()
}

#[test]
fn calls_that_finish_in_any_order_stay_until_they_do() {
    let (journal, mut open) = (Journal::new(2), Vec::new());
    for step in 0..4000_usize {
        let scrambled = step.wrapping_mul(0x9e37_79b9) >> 8;
        if open.is_empty() || scrambled % 4 < if step < 2000 { 3 } else { 1 } {
            open.push(post(&journal));
        } else {
            journal.finish(open.remove(scrambled / 4 % open.len()));
        }
        if step % 50 == 0 {
            assert_eq!(unfinished(&journal), open);
        }
    }
    open.into_iter().for_each(|number| journal.finish(number));
    assert!(journal.unfinished().is_empty() && journal.recent().len() == HOST_SLOTS);
}

#[test]
fn a_reader_never_misses_a_call_that_moves() {
    let (journal, is_over) = (Journal::new(2), AtomicBool::new(false));
    let (started, ended) = (AtomicU64::new(0), AtomicU64::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..2000 {
                let number = post(&journal);
                started.store(number, Release);
                (0..2 * HOST_SLOTS).for_each(|_| journal.finish(post(&journal)));
                ended.store(number, Release);
                fence(Release);
                journal.finish(number);
            }
            is_over.store(true, Relaxed);
        });
        while !is_over.load(Relaxed) {
            let number = started.load(Acquire);
            let is_there = unfinished(&journal).contains(&number);
            fence(Acquire);
            assert!(is_there || ended.load(Acquire) >= number, "call {number} is missing");
        }
    });
}

#[test]
fn launches_stay_until_the_gpu_has_passed_them() {
    let (journal, progress) = (Journal::new(2), Arc::new(AtomicU64::new(0)));
    let followed = progress.clone();
    journal.follow(move || followed.load(Relaxed));
    let launch = |count| (0..count).for_each(|_| _ = journal.post_launch(&Call::barrier(), 1, 1));
    launch(10_000);
    assert_eq!(unfinished(&journal), Vec::from_iter(1..=10_000));
    progress.store(9_000, Relaxed);
    launch(10);
    assert_eq!(unfinished(&journal), Vec::from_iter(9_001..=10_010));
    assert_eq!(journal.overflow.read(0).count(), 0);
}

#[test]
fn children_and_replays_are_listed_among_the_calls() {
    let journal = Journal::new(3);
    journal.start_child(ChildCall::Split, 1);
    journal.end_child(true);
    let wait = |peer| ReplayWait::new(Signature::new(&Call::barrier(), 9), peer, peer == 1);
    journal.set_replay_waits([wait(2), wait(1)].into_iter());
    journal.finish(post(&journal));
    journal.start_child(ChildCall::ShrinkExcluding(&[2, 2]), 1);
    let all = ["split #1", "a graph's barrier #9", "barrier #1", "shrink #1 (1 excluded)"];
    assert_eq!(texts(&journal.recent()), all);
    assert_eq!(texts(&journal.unfinished()), [all[1], all[3]]);
    assert_eq!(journal.awaited_by_replays().unwrap(), [1, 2]);
    journal.set_replay_waits([].into_iter());
    journal.end_child(false);
    assert!(journal.unfinished().is_empty());
    assert_eq!(
        Vec::from_iter(journal.recent().iter().map(|it| it.is_finished)),
        [true, true, true, false]
    );
}
