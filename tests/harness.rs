//! The other tests are only as good as the harness that runs their ranks.

mod support;

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{env, thread};

use nix::sys::signal::Signal;
use support::Ranks;

fn hang() {
    thread::sleep(Duration::MAX);
}

#[test]
fn each_job_of_a_test_runs_its_own_body() {
    for count in [1, 3] {
        Ranks::new(count).rank_env(0, "FIRST", "yes").run(|rank| {
            assert_eq!(env::var("CCL_WORLD_SIZE").unwrap(), count.to_string());
            assert_eq!(env::var("FIRST").is_ok(), rank == 0);
        });
    }
}

#[test]
#[should_panic(expected = "planted on rank 1")]
fn one_failing_rank_fails_the_test_at_once() {
    // A rank's own harness would accept the panic, so the rank exits by itself.
    Ranks::new(2).run(|rank| {
        if rank == 0 {
            hang();
        }
        eprintln!("planted on rank {rank}");
        std::process::exit(3);
    });
}

#[test]
#[should_panic(expected = "passed its deadline")]
fn a_hang_fails_the_test() {
    Ranks::new(1).deadline(Duration::from_millis(100)).run(|_| hang());
}

#[test]
fn a_supervisor_signals_ranks_and_sees_how_they_end() {
    let body = |rank| {
        println!("ready");
        if rank == 1 {
            hang();
        }
    };
    Ranks::new(2).supervise(body, |job| {
        job[1].wait_for("ready");
        job[1].signal(Signal::SIGKILL);
        let exits = job.wait();
        assert!(exits[0].status.success());
        assert_eq!(exits[1].status.signal(), Some(Signal::SIGKILL as i32));
    });
}
