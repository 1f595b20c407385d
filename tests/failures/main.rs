//! What real processes see when a job goes wrong, and how they recover.

#![cfg(all(feature = "shm", feature = "tcp", feature = "cli"))]

mod abort;
mod children;
mod elastic;
mod late;
mod loss;
mod mismatch;
mod one_sided;
mod process;
mod recovery;
mod set_up;
mod slow;
#[path = "../support/mod.rs"]
mod support;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl::{Communicator, Error, ErrorKind, Op, Result};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use support::{Exit, Job, Ranks};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// A job of `count` ranks over each transport.
fn jobs(count: usize) -> impl Iterator<Item = Ranks> {
    TRANSPORTS.into_iter().map(move |name| Ranks::new(count).env("CCL_TRANSPORT", name))
}

/// Returns once every rank has left set-up, which a test's failure would otherwise fail too.
fn join() -> Communicator {
    let comm = Communicator::from_env().unwrap();
    // Unlike a barrier, this takes no call number. If it fails, so does the next call.
    let _ = comm.split(None, 0);
    comm
}

/// A copy of `comm` over each transport, for tests that wait long and so do both at once.
fn copies(comm: &Communicator) -> [Communicator; 2] {
    TRANSPORTS.map(|name| {
        let child = comm.child().configure(|it| it.transports = Some(vec![name.into()]));
        let copy = child.split(Some(0), 0).unwrap().unwrap();
        assert_eq!(copy.transport_to((copy.rank() + 1) % copy.size()), Some(name));
        copy
    })
}

/// Runs `body` on each of `items`, all at once.
fn side_by_side<T: Send>(items: impl IntoIterator<Item = T>, body: impl Fn(T) + Sync) {
    let body = &body;
    std::thread::scope(|scope| items.into_iter().for_each(|it| _ = scope.spawn(move || body(it))));
}

/// An all-reduce that is checked.
fn sum(comm: &Communicator, count: usize) -> Result<()> {
    let mut data = vec![comm.rank() as u32 + 1; count];
    comm.all_reduce(&mut data, Op::Sum)?;
    let expected: u32 = (1..=comm.size() as u32).sum();
    assert!(data.iter().all(|value| *value == expected));
    Ok(())
}

fn sum_until_failure(comm: &Communicator, count: usize) -> Error {
    std::iter::repeat_with(|| sum(comm, count)).find_map(Result::err).unwrap()
}

/// The failure of a rank that makes no call.
fn await_failure(comm: &Communicator) -> Error {
    eventually(|| comm.check().err())
}

fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        sleep(Duration::from_millis(5));
    }
}

/// Asserts that `result` is an error of `kind` that says all of `words`.
#[track_caller]
fn expect<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?}: {error}");
    error
}

/// Runs `child` in a forked process.
fn forked(child: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only the allocator, which glibc keeps usable, and ccl.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let outcome = catch_unwind(AssertUnwindSafe(child));
            std::process::exit(outcome.is_err().into())
        }
    }
}

/// Runs `body` in a process that lacks the test harness's threads, and asserts that it succeeds.
fn on_one_thread(body: impl FnOnce()) {
    let child = forked(|| {
        set_pdeathsig(Signal::SIGKILL).unwrap();
        body();
    });
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

fn die() -> ! {
    raise(Signal::SIGKILL).unwrap();
    unreachable!()
}

fn freeze() {
    raise(Signal::SIGSTOP).unwrap();
}

fn hang() {
    sleep(Duration::MAX);
}

/// Asserts that `ranks` end well, whatever becomes of the others.
#[track_caller]
fn succeed(job: &mut Job, ranks: impl IntoIterator<Item = usize>) -> Vec<Exit> {
    let wait = |rank: usize| {
        let exit = job[rank].wait();
        assert!(exit.status.success(), "rank {rank} failed\n{job}");
        exit
    };
    ranks.into_iter().map(wait).collect()
}
