//! Shared memory where a container takes things away, and what it leaves behind.

use std::fs;
use std::io::IoSliceMut;

use ccl::{Communicator, Op};
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::Signal;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::getpid;

use crate::support::Ranks;
use crate::support::host::run;
use crate::support::reference::{KINDS, sweep};
use crate::sweeps::large;

fn over_shared_memory(ranks: usize) -> Ranks {
    Ranks::new(ranks).env("CCL_TRANSPORT", "shm")
}

fn exercise(comm: &Communicator, seed: u64) {
    run(comm, &sweep(seed, comm.size(), 2 * KINDS.len(), 256 << 10));
    run(comm, &large(seed, comm.size()));
    assert_eq!(comm.transport_to((comm.rank() + 1) % comm.size()), Some("shm"));
}

/// Makes `process_vm_readv` fail on this thread and those that it starts, as Docker's filter did.
fn forbid_cross_process_reads() {
    let instruction = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        // The number of the call comes first in `seccomp_data`.
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_process_vm_readv as u32, 1),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program is valid, and the kernel copies it.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).unwrap();

    let own = RemoteIoVec { base: filter.as_ptr().addr(), len: 1 };
    let read = process_vm_readv(getpid(), &mut [IoSliceMut::new(&mut [0])], &[own]);
    assert_eq!(read, Err(Errno::EPERM));
}

#[test]
fn works_where_cross_process_reads_are_forbidden() {
    for forbidden_on in [&[0, 1, 2][..], &[1]] {
        over_shared_memory(3).run(|rank| {
            if forbidden_on.contains(&rank) {
                forbid_cross_process_reads();
            }
            exercise(&Communicator::from_env().unwrap(), 10);
        });
    }
}

#[test]
fn works_when_cross_process_reads_are_forbidden_midway() {
    over_shared_memory(2).run(|_| {
        let comm = Communicator::from_env().unwrap();
        exercise(&comm, 11);
        forbid_cross_process_reads();
        exercise(&comm, 12);
    });
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn works_in_containers_with_a_tiny_or_read_only_dev_shm() {
    for options in ["size=4k", "ro"] {
        let script = "mount -t tmpfs -o \"$0\" tmpfs /dev/shm && exec \"$@\"";
        let container = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, options];
        (0..3).fold(over_shared_memory(3), |ranks, rank| ranks.wrap(rank, container)).run(|_| {
            assert!(fs::write("/dev/shm/probe", [0; 8192]).is_err());
            exercise(&Communicator::from_env().unwrap(), 13);
        });
    }
}

#[test]
fn nothing_is_left_after_sigkill() {
    let scratch = (!Ranks::is_rank()).then(|| tempfile::tempdir().unwrap());
    let mut ranks = over_shared_memory(3);
    if let Some(scratch) = &scratch {
        for name in ["TMPDIR", "HOME", "XDG_RUNTIME_DIR"] {
            ranks = ranks.env(name, scratch.path());
        }
    }
    let body = |_| {
        let comm = Communicator::from_env().unwrap();
        exercise(&comm, 14);
        let mut data = comm.allocate::<u32>(1 << 16).unwrap();
        comm.all_reduce(&mut data[..], Op::Sum).unwrap();
        println!("ready");
        // No rank may get to clean up, not even after a peer has gone.
        loop {
            std::thread::park();
        }
    };
    ranks.supervise(body, |job| {
        for rank in 0..3 {
            job[rank].wait_for("ready");
            let maps = fs::read_to_string(format!("/proc/{}/maps", job[rank].id())).unwrap();
            let is_shared =
                |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
            let shared: Vec<_> = maps.lines().filter(is_shared).collect();
            assert!(!shared.is_empty());
            assert!(shared.iter().all(|line| line.contains("/memfd:")), "{shared:#?}");
            for entry in fs::read_dir(format!("/proc/{}/fd", job[rank].id())).unwrap() {
                let target = fs::read_link(entry.unwrap().path()).unwrap_or_default();
                assert!(!target.starts_with("/dev/shm"), "{target:?}");
            }
        }
        (0..3).for_each(|rank| job[rank].signal(Signal::SIGKILL));
        job.wait();
        let left: Vec<_> = fs::read_dir(scratch.as_ref().unwrap()).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    });
}
