//! The transport leaves the rest of its process alone. These checks change or count what belongs
//! to the whole process, so they are one test.

mod pair;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use ccl_core::transport::Transport;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use pair::{join, open, receive, send, until};

#[test]
fn handles_fork_exec_sigpipe_and_the_file_limit() {
    a_forked_child_can_take_over_unused_transports();
    no_descriptor_survives_exec();
    a_closed_peer_raises_no_signal();
    a_low_file_limit_is_named_with_one_that_works();
}

fn a_forked_child_can_take_over_unused_transports() {
    let (mut low, mut high) = (open(0, 1).unwrap(), open(1, 1).unwrap());
    // SAFETY: this is the only test in the process, so no other thread holds a lock.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let joined = catch_unwind(AssertUnwindSafe(|| join(&mut low, &mut high, 0)));
            std::process::exit(joined.is_err().into());
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
    }
}

fn no_descriptor_survives_exec() {
    let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
    let before = inherited();
    let (mut low, mut high) = (open(0, 1).unwrap(), open(1, 1).unwrap());
    join(&mut low, &mut high, 0);
    assert_eq!(inherited(), before);
}

fn a_closed_peer_raises_no_signal() {
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
    let (mut low, mut high) = (open(0, 1).unwrap(), open(1, 1).unwrap());
    let [link, _] = join(&mut low, &mut high, 0);
    drop(high);
    until(|| {
        low.progress().unwrap();
        send(&mut low, link).is_err()
    });
}

fn a_low_file_limit_is_named_with_one_that_works() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    let (mut low, mut high) = (open(0, 1).unwrap(), open(1, 1).unwrap());
    setrlimit(Resource::RLIMIT_NOFILE, 3, hard).unwrap();
    let link = low.connect(1, 0, &high.address()).unwrap();
    let errors = [open(0, 1).err().unwrap(), receive(&mut low, link).unwrap_err()];
    for error in &errors {
        assert!(error.problem().contains("limit of 3 open files"), "{error}");
    }
    let mut numbers = errors[1].remedy().split([' ', '`']).filter_map(|word| word.parse().ok());
    setrlimit(Resource::RLIMIT_NOFILE, numbers.next().unwrap(), hard).unwrap();
    join(&mut low, &mut high, 1);
}
