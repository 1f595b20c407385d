//! Windows, puts and signals.

use std::sync::Barrier;
use std::thread::{scope, sleep};
use std::time::Duration;

use ccl::raw::OneSidedCall;
use ccl::{Communicator, ErrorKind, Result};

use crate::assert_usable;
use crate::support::Ranks;
use crate::support::host::{placed, threads, threads_with};
use crate::support::one_sided::exchange;

/// In elements, more than any link holds.
const LONG: usize = 3 << 20;

#[track_caller]
fn assert_refused(result: Result<()>, text: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidArgument && error.problem().contains(text),
        "{error}"
    );
}

#[test]
fn every_put_lands_whole_and_in_its_place() {
    for hosts in ["0", "00", "01", "00112"] {
        threads_with(hosts.len(), placed(hosts, None), |comm| {
            [0, 1, 11, 300, 5000, 70_000].into_iter().for_each(|count| exchange(comm, count));
        });
    }
}

#[test]
fn both_ranks_put_more_than_a_link_holds_before_either_waits() {
    for hosts in ["00", "01"] {
        threads_with(2, placed(hosts, None), |comm| exchange(comm, LONG));
    }
}

#[test]
fn a_put_completes_while_its_target_is_in_a_collective_or_outside_ccl() {
    for hosts in ["00", "01"] {
        let outside = Barrier::new(2);
        threads_with(2, placed(hosts, None), |comm| {
            let window = comm.window::<u8>(4 * LONG).unwrap();
            let pauses: [&dyn Fn(); 2] = [&|| assert_usable(comm), &|| _ = outside.wait()];
            for (value, pause) in (1..).zip(pauses) {
                let (data, mut received) = (vec![value; window.len()], vec![0; window.len()]);
                if comm.rank() == 0 {
                    comm.put_signal(&data, 1, &window, 0, 0).unwrap();
                }
                pause();
                if comm.rank() == 1 {
                    comm.wait_signal(0, 0, 1).unwrap();
                    window.read(0, &mut received).unwrap();
                    assert!(received == data);
                }
                comm.barrier().unwrap();
            }
        });
    }
}

#[test]
fn signals_count_by_origin_and_index_without_any_window() {
    let errors = threads_with(
        3,
        |rank, settings| settings.timeout = (rank == 0).then_some(Duration::from_secs(2)),
        |comm| {
            if comm.rank() > 0 {
                (0..3 * comm.rank()).for_each(|_| comm.signal(0, 7).unwrap());
                comm.signal(0, 8).unwrap();
                return comm.wait_signal(0, 0, 1).unwrap_err();
            }
            for (peer, signal, count) in [(2, 8, 1), (1, 8, 1), (2, 7, 4), (2, 7, 2), (1, 7, 2)] {
                comm.wait_signal(peer, signal, count).unwrap();
            }
            comm.wait_signal(1, 7, 2).unwrap_err()
        },
    );
    for error in errors {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(1)), "{error}");
    }
}

#[test]
fn threads_take_turns_on_one_communicator_beside_its_collectives() {
    for hosts in ["00", "01"] {
        threads_with(2, placed(hosts, None), |comm| {
            let (window, peer) = (&comm.window::<u32>(3).unwrap(), 1 - comm.rank());
            let take_turns = |slot: u8| {
                for turn in 0..200 {
                    if turn as usize % 2 == comm.rank() {
                        // Long enough that the peer goes to sleep.
                        sleep(Duration::from_millis(if turn % 45 == 0 { 5 } else { 0 }));
                        comm.put_signal(&[turn], peer, window, slot.into(), slot).unwrap();
                        continue;
                    }
                    let mut received = [u32::MAX];
                    comm.wait_signal(peer, slot, 1).unwrap();
                    window.read(slot.into(), &mut received).unwrap();
                    assert_eq!(received, [turn]);
                }
            };
            scope(|scope| {
                (0..3).for_each(|slot| _ = scope.spawn(move || take_turns(slot)));
                (0..50).for_each(|_| assert_usable(comm));
            });
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn a_signal_to_oneself_wakes_another_thread() {
    threads(1, |comm| {
        scope(|scope| {
            scope.spawn(|| comm.wait_signal(0, 3, 1).unwrap());
            sleep(Duration::from_millis(30));
            comm.signal(0, 3).unwrap();
        });
    });
}

#[test]
fn a_put_waits_for_a_late_window_and_must_fit_it() {
    threads(2, |comm| {
        sleep(Duration::from_millis(50 * comm.rank() as u64));
        let window = comm.window::<u16>(10 - 6 * comm.rank()).unwrap();
        if comm.rank() == 0 {
            for (count, offset) in [(5, 0), (1, 4), (0, 5), (2, usize::MAX / 2), (1, usize::MAX)] {
                let put = comm.put_signal(&vec![9; count], 1, &window, offset, 0);
                assert_refused(put, "outside rank 1's window 0, of 8 bytes");
            }
            assert_refused(comm.put(&[9; 11], 0, &window, 0), "outside rank 0's window");
            assert_refused(comm.signal(2, 0), "no rank 2");
            assert_refused(comm.wait_signal(2, 0, 1), "no rank 2");
            assert_refused(window.write(9, &[1, 2]), "outside a window of 10");
            assert_refused(window.read(usize::MAX, &mut [0]), "outside a window of 10");
            comm.put_signal(&[5], 1, &window, 3, 0).unwrap();
        } else {
            let mut all = [1; 4];
            comm.wait_signal(0, 0, 1).unwrap();
            window.read(0, &mut all).unwrap();
            assert_eq!(all, [0, 0, 0, 5]);
        }
        assert_refused(comm.window::<u64>(usize::MAX / 4).map(drop), "no memory");
        assert_usable(comm);
    });
}

#[test]
fn a_deregistered_window_is_left_alone() {
    threads(2, |comm| {
        let mut memory = [0u8; 2];
        // SAFETY: the memory outlives the window, and is read only after that.
        let window = unsafe { comm.register_window_raw(memory.as_mut_ptr(), 2) }.unwrap();
        let put = |offset| {
            let (source, signal) = (&7u8, Some(0));
            let put = OneSidedCall::Put { source, len: 1, peer: 1, window: 0, offset, signal };
            // SAFETY: the source is a constant.
            unsafe { comm.one_sided_raw(&[put]) }
        };
        if comm.rank() == 0 {
            put(0).unwrap();
            comm.wait_signal(1, 0, 1).unwrap();
            // Those that are sent before the news has come are discarded.
            let refusal = std::iter::repeat_with(|| put(1)).find(Result::is_err);
            assert_refused(refusal.unwrap(), "rank 1 has deregistered window 0");
            comm.signal(1, 1).unwrap();
        } else {
            comm.wait_signal(0, 0, 1).unwrap();
            drop(window);
            comm.signal(0, 0).unwrap();
            comm.wait_signal(0, 1, 1).unwrap();
            assert_eq!(memory, [7, 0]);
        }
        assert_usable(comm);
    });
}

#[test]
fn a_child_has_windows_of_its_own() {
    threads(4, |comm| {
        let window = comm.window::<u8>(1).unwrap();
        let child = comm.split(Some(comm.rank() as u32 % 2), 0).unwrap().unwrap();
        assert_refused(child.put(&[1], 0, &window, 0), "another communicator's");
        exchange(&child, 100);
        exchange(comm, 100);
        let orphan = child.window::<u8>(1).unwrap();
        orphan.write(0, &[4]).unwrap();
        drop(child);
        let mut kept = [0];
        orphan.read(0, &mut kept).unwrap();
        assert_eq!(kept, [4]);
    });
}

#[test]
fn windows_alone_take_no_thread_and_no_descriptor() {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    Ranks::new(2).run(|rank| {
        let comm = Communicator::from_env().unwrap();
        assert_usable(&comm);
        let before = ["/proc/self/task", "/proc/self/fd"].map(count);
        let windows: Vec<_> = (0..10 * rank).map(|_| comm.window::<u8>(8).unwrap()).collect();
        assert_usable(&comm);
        let after = ["/proc/self/task", "/proc/self/fd"].map(count);
        assert!(after[0] <= before[0] && after[1] <= before[1], "{before:?} became {after:?}");
        drop(windows);
        assert_usable(&comm);
    });
}
