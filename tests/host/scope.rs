//! Calls in the background on borrowed buffers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use ccl::{Error, ErrorKind, Op, Request};

use crate::pending::on_both_transports;
use crate::support::host::threads;
use crate::{SEVERAL_CHUNKS, assert_usable, eventually};

#[test]
fn slices_of_one_buffer_are_in_flight_together_and_end_in_the_background() {
    let are_started = Barrier::new(2);
    on_both_transports(|comm| {
        let mut flat: Vec<_> = (0..400_000).map(|at| at as f32).collect();
        let scoped = comm.scope(|scope| {
            if comm.rank() == 1 {
                are_started.wait();
            }
            let start = |bucket| scope.start_all_reduce(bucket, Op::Sum);
            let buckets: Vec<_> = flat.chunks_mut(100_000).map(start).collect();
            if comm.rank() == 0 {
                assert!(buckets.iter().all(|it| it.wait_timeout(Duration::ZERO) == Ok(false)));
                are_started.wait();
            }
            eventually(|| comm.recent_calls().iter().all(|call| call.is_finished()));
            for bucket in buckets {
                bucket.wait()?.iter_mut().for_each(|sum| *sum += 1.0);
            }
            Ok("done")
        });
        assert_eq!(scoped, Ok("done"));
        assert!(flat.iter().enumerate().all(|(at, sum)| *sum == 2.0 * at as f32 + 1.0));
    });
}

#[test]
fn a_scope_waits_for_dropped_and_leaked_calls_also_after_an_error_of_its_body() {
    on_both_transports(|comm| {
        let (mine, peer) = (vec![comm.rank() as u8 + 1; SEVERAL_CHUNKS], 1 - comm.rank());
        let (mut sums, mut theirs) = (mine.clone(), mine.clone());
        let own_error = Error::invalid("on purpose", "do nothing");
        let scoped = comm.scope(|scope| {
            std::mem::forget(scope.start_all_reduce(&mut sums, Op::Sum));
            scope.start_group((&mine, &mut theirs), |(mine, theirs)| {
                vec![Request::send(mine, peer), Request::receive(theirs, peer)]
            });
            Err::<(), _>(own_error.clone())
        });
        assert_eq!(scoped, Err(own_error));
        assert!(sums == vec![3; SEVERAL_CHUNKS] && theirs == vec![peer as u8 + 1; SEVERAL_CHUNKS]);
    });
}

#[test]
fn a_scope_returns_the_errors_that_no_handle_has() {
    threads(2, |comm| {
        for is_waited_for in [false, true] {
            let scoped = comm.scope(|scope| {
                let refused = scope.start([7_u8], |data| Request::broadcast(data, 2));
                if is_waited_for {
                    assert!(matches!(refused.finish(), ([7], Err(_))));
                }
                (0..20).try_for_each(|_| scope.start_all_reduce([1_u8], Op::Sum).wait().map(drop))
            });
            let kind = scoped.err().map(|error| error.kind());
            assert_eq!(kind, (!is_waited_for).then_some(ErrorKind::InvalidArgument));
        }
        assert_usable(comm);
    });
}

#[test]
fn a_long_scope_frees_the_buffers_of_finished_calls() {
    threads(2, |comm| {
        let token = Arc::new(());
        let scoped = comm.scope(|scope| {
            for _ in 0..100 {
                let buffers = ([1_u8], token.clone());
                let call = scope.start(buffers, |(data, _)| Request::all_reduce(data, Op::Sum));
                assert_eq!(call.wait_timeout(Duration::MAX), Ok(true));
            }
            Ok(Arc::strong_count(&token))
        });
        assert!(scoped.unwrap() < 10);
        assert_eq!(Arc::strong_count(&token), 1);
    });
}

#[test]
fn a_panic_ends_the_calls_in_flight_on_all_ranks() {
    let has_panicked = Barrier::new(2);
    on_both_transports(|comm| {
        let mut data = [0_u8; 64];
        if comm.rank() == 0 {
            let scoped = catch_unwind(AssertUnwindSafe(|| {
                comm.scope::<()>(|scope| {
                    std::mem::forget(scope.start(&mut data, |data| Request::receive(*data, 1)));
                    panic!("on purpose");
                })
            }));
            assert!(scoped.is_err());
            has_panicked.wait();
        } else {
            has_panicked.wait();
            // This may or may not be ahead of the abort.
            let _ = comm.send(&[1_u8; 64], 0);
        }
        assert!(comm.barrier().unwrap_err().problem().contains("rank 0 aborted"));
        has_panicked.wait();
        assert_eq!(data, [0; 64]);
    });
}
