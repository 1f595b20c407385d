//! ccl leaks nothing, and leaves the application's signals and child processes alone.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use ccl::ErrorKind::PeerLost;
use ccl::{Builder, Communicator};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, sigaction, signal};
use nix::unistd::Pid;

use crate::support::Ranks;
use crate::{die, eventually, expect, jobs, join, side_by_side, succeed, sum, sum_until_failure};
use crate::{forked, on_one_thread};

/// This process's descriptors, threads and shared mappings.
fn resources() -> [usize; 3] {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
    [count("/proc/self/fd"), count("/proc/self/task"), maps.lines().filter(is_shared).count()]
}

#[test]
fn hundreds_of_communicators_leak_nothing() {
    for job in jobs(1) {
        job.run(|_| {
            let before = resources();
            for round in 0..100 {
                side_by_side(Builder::local(2).unwrap(), |builder| {
                    if round % 4 == 0 {
                        builder.canceller().cancel();
                        return drop(builder.build().unwrap_err());
                    }
                    let comm = builder.build().unwrap();
                    sum(&comm, 1000).unwrap();
                    if round % 4 == 1 {
                        comm.all_reduce(&mut vec![0_u8; comm.rank()], ccl::Op::Sum).unwrap_err();
                        sum(&comm.shrink().unwrap(), 1).unwrap();
                    }
                });
            }
            eventually(|| (resources() == before).then_some(()));
        });
    }
}

#[test]
fn a_forked_child_neither_harms_the_job_nor_hides_a_death() {
    for job in jobs(2) {
        let body = |rank| {
            let mut comm = Some(join());
            sum(comm.as_ref().unwrap(), 1000).unwrap();
            for drops in [false, true] {
                on_one_thread(|| {
                    drop(comm.take_if(|_| drops));
                    side_by_side(Builder::local(2).unwrap(), |own| {
                        sum(&own.build().unwrap(), 1).unwrap()
                    });
                });
                sum(comm.as_ref().unwrap(), 1000).unwrap();
            }
            let comm: Communicator = comm.unwrap();
            let mut id = [0_i32];
            if rank == 1 {
                id[0] = forked(|| sleep(Duration::from_secs(60))).as_raw();
                comm.send(&id, 0).and_then(|()| comm.receive(&mut id, 0)).unwrap();
                die();
            }
            comm.receive(&mut id, 1).and_then(|()| comm.send(&id, 1)).unwrap();
            let result = comm.barrier();
            kill(Pid::from_raw(id[0]), Signal::SIGKILL).expect("the child outlives the failure");
            expect(result, PeerLost, &["rank 1 died"]);
        };
        job.supervise(body, |job| drop(succeed(job, [0])));
    }
}

#[test]
fn signals_interrupt_nothing() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, Ordering::Relaxed);
    }
    for job in jobs(2) {
        job.run(|rank| {
            let action =
                SigAction::new(SigHandler::Handler(count), SaFlags::empty(), SigSet::empty());
            // SAFETY: the handler touches only an atomic.
            unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
            // SAFETY: it takes no argument.
            let caller = unsafe { nix::libc::pthread_self() };
            thread::spawn(move || {
                // SAFETY: that thread lives until it ends the process.
                while unsafe { nix::libc::pthread_kill(caller, nix::libc::SIGUSR1) } == 0 {
                    sleep(Duration::from_micros(200));
                }
            });
            let comm = join();
            for count in [1, 1 << 18, 1] {
                sleep(Duration::from_millis(10 * rank as u64));
                sum(&comm, count).unwrap();
            }
            sum(&comm.split(Some(0), 0).unwrap().unwrap(), 1).unwrap();
            assert!(HANDLED.load(Ordering::Relaxed) > 0);
        });
    }
}

#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    for job in jobs(2) {
        let body = |rank| {
            // SAFETY: this sets no handler. The default ends the process.
            unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
            let comm = join();
            if sum(&comm, 1 << 18).is_ok() && rank == 1 {
                die();
            }
            sum_until_failure(&comm, 1 << 18);
            sum(&comm.shrink().unwrap(), 1).unwrap();
        };
        job.supervise(body, |job| drop(succeed(job, [0])));
    }
}

#[test]
fn the_control_thread_takes_no_signal() {
    Ranks::new(1).run(|_| {
        let _comm = join();
        let statuses = || {
            let threads = fs::read_dir("/proc/self/task").unwrap();
            threads
                .filter_map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).ok())
        };
        let status = eventually(|| statuses().find(|status| status.contains("ccl-control")));
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        let mask = u64::from_str_radix(mask.trim(), 16).unwrap();
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGCHLD, Signal::SIGUSR1] {
            assert_eq!(mask >> (signal as i32 - 1) & 1, 1, "{signal}");
        }
    });
}
