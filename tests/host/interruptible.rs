//! Blocking calls that ask whether to stop.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{Communicator, DataType, ErrorKind, Op, Reduction, Result};

use crate::eventually;
use crate::pending::on_both_transports;
use crate::support::host::threads;

fn all_reduce(
    comm: &Communicator,
    (data, op): (&mut [u8], Op),
    mut should_stop: impl FnMut() -> bool,
) -> Result<()> {
    let call = Call::new(Collective::AllReduce, DataType::U8, Counts::Even(data.len())).with_op(op);
    let buffers = RawBuffers::in_place(data.as_mut_ptr(), &call, comm.rank());
    // SAFETY: `data` has the call's length, and is borrowed until it returns.
    unsafe { comm.run_raw_interruptible(&[(call, buffers)], &mut should_stop) }
}

#[test]
fn a_call_goes_on_after_the_answer_no_which_may_use_the_communicator() {
    let was_asked = Barrier::new(2);
    on_both_transports(|comm| {
        let (mut data, mut questions) = ([1], 0);
        if comm.rank() == 1 {
            was_asked.wait();
        }
        let should_stop = || {
            questions += 1;
            if comm.rank() == 0 && questions == 2 {
                was_asked.wait();
            }
            comm.progress().is_err()
        };
        all_reduce(comm, (&mut data, Op::Sum), should_stop).unwrap();
        assert_eq!(data, [2]);
    });
}

#[test]
fn the_answer_yes_or_a_panic_aborts_all_ranks() {
    for panics in [false, true] {
        threads(2, |comm| {
            if comm.rank() == 0 {
                let should_stop = || !panics || panic!("on purpose");
                let run = || all_reduce(comm, (&mut [1], Op::Sum), should_stop);
                let outcome = catch_unwind(AssertUnwindSafe(run)).ok();
                let kind = outcome.map(|outcome| outcome.unwrap_err().kind());
                assert_eq!(kind, (!panics).then_some(ErrorKind::Aborted));
            }
            eventually(|| comm.check().is_err());
            assert!(comm.barrier().unwrap_err().problem().contains("rank 0 aborted"));
        });
    }
}

#[test]
fn it_asks_while_data_keeps_moving() {
    /// The zeros cost nothing. Each other element takes a while, and all of them far too long.
    struct Slow;

    impl Reduction for Slow {
        type Element = u8;
        const NAME: &str = "slow";

        fn combine(left: u8, right: u8) -> u8 {
            if left != 0 {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            left | right
        }
    }

    threads(2, |comm| {
        let mut data = vec![0; 64 << 20];
        data.iter_mut().step_by(256 << 10).for_each(|byte| *byte = 1);
        let outcome = all_reduce(comm, (&mut data, Op::custom::<Slow>()), || comm.rank() == 0);
        assert!(outcome.unwrap_err().problem().contains("rank 0 aborted"));
    });
}
