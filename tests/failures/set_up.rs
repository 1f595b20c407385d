//! Rendezvous and its failures. Every port here is on loopback and belongs to the test.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::pin::pin;
use std::sync::{Arc, Barrier, Mutex};
use std::task::{Context, Poll, Wake};
use std::thread::{self, sleep};
use std::time::Duration;

use ccl::ErrorKind::{InvalidArgument, InvalidSetting, Mismatch, PeerLost, System, Timeout};
use ccl::{Builder, Communicator, Secret, Settings, UniqueId};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::support::{Process, Ranks};
use crate::{die, eventually, expect, freeze, join, side_by_side, succeed, sum};

fn on_loopback() -> Settings {
    let mut settings = Settings::default();
    settings.interfaces = Some("=lo".parse().unwrap());
    settings.timeout = Some(Duration::from_secs(90));
    settings
}

fn builder(rank: usize, size: usize) -> Builder {
    Builder::new().settings(on_loopback()).rank(rank, size)
}

/// Below the ports that the system hands out, which another test could be given meanwhile.
fn free_address(test: u32) -> String {
    let first = 20_000 + 5000 * test + std::process::id() % 4000;
    let mut addresses = (first..).map(|port| format!("127.0.0.1:{port}"));
    addresses.find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

fn briefly(builder: Builder) -> Builder {
    builder.configure(|settings| settings.timeout = Some(Duration::from_secs(1)))
}

#[test]
fn ranks_start_in_any_order_at_a_file_or_an_address() {
    let folder = tempfile::tempdir().unwrap();
    let (file, address) = (folder.path().join("root"), free_address(0));
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        side_by_side(order.into_iter().enumerate(), |(place, rank)| {
            for builder in [builder(rank, 3).file(&file), builder(rank, 3).address(&address)] {
                sleep(Duration::from_millis(20 * place as u64));
                sum(&builder.build().unwrap(), 1).unwrap();
            }
        });
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn several_roots_share_the_ranks() {
    let ids = [(); 3].map(|()| UniqueId::with_settings(&on_loopback()).unwrap());
    side_by_side(0..8, |rank| sum(&builder(rank, 8).unique_ids(&ids).build().unwrap(), 1).unwrap());
}

#[test]
fn a_rank_that_never_joins_is_named_and_all_try_again() {
    Ranks::new(3).run(|rank| {
        let flag = format!("{}.failed", &std::env::var("CCL_ROOT").unwrap()["file:".len()..]);
        let has_failed = |rank| std::path::Path::new(&format!("{flag}{rank}")).exists();
        if rank < 2 {
            let error = expect(briefly(Builder::new()).build(), Timeout, &["did not join"]);
            assert!(error.problem().contains('2') || error.peer() == Some(0), "{error}");
            std::fs::write(format!("{flag}{rank}"), "").unwrap();
        }
        eventually(|| (has_failed(0) && has_failed(1)).then_some(()));
        sum(&join(), 1).unwrap();
    });
}

#[test]
fn a_rank_that_dies_in_set_up_is_named() {
    let body = |rank| {
        // A transport is opened after rendezvous, and before any has finished.
        let builder = Builder::new().configure(|settings| {
            if rank == 1 {
                settings.add_transport("fatal", |_| die());
                settings.transports = Some(vec!["fatal".into()]);
            }
        });
        assert_eq!(expect(builder.build(), PeerLost, &["rank 1 died"]).peer(), Some(1));
        sum(&Builder::new().rank(rank / 2, 2).build().unwrap(), 1).unwrap();
    };
    Ranks::new(3).supervise(body, |job| drop(succeed(job, [0, 2])));
}

#[test]
fn a_frozen_root_is_named_before_and_after_a_rank_has_checked_in() {
    let body = |rank| {
        if rank != 0 {
            freeze();
        }
        let words = ["rank 0", "silent for 2 s", "CCL_PEER_TIMEOUT"];
        assert_eq!(expect(Builder::new().build(), PeerLost, &words).peer(), Some(0));
    };
    let ranks = Ranks::new(3).env("CCL_PEER_TIMEOUT", "2").env("CCL_LATE_WARNING", "0.1");
    let await_stop = |rank: &Process| {
        let status = waitpid(Pid::from_raw(rank.id() as i32), Some(WaitPidFlag::WUNTRACED));
        assert!(matches!(status, Ok(WaitStatus::Stopped(..))), "{rank}");
    };
    ranks.supervise(body, |job| {
        (1..3).for_each(|rank| await_stop(&job[rank]));
        // A rank warns only once, of what is missing then. So rank 0 must check in first.
        job[0].wait_for("did not join");
        job[1].signal(Signal::SIGCONT);
        job[1].wait_for("rank 2 of 3 did not join");
        job[0].signal(Signal::SIGSTOP);
        await_stop(&job[0]);
        job[2].signal(Signal::SIGCONT);
        succeed(job, [1, 2]);
    });
}

#[test]
fn a_pipe_is_no_place_to_meet() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for rank in 0..2 {
        expect(builder(rank, 2).file(&pipe).build(), InvalidSetting, &["it is a pipe"]);
    }
}

#[test]
fn duplicate_ranks_and_different_sizes_are_named() {
    for (positions, words) in [
        ([(1, 3), (1, 3)], "two processes claim rank 1"),
        ([(0, 3), (1, 4)], "disagree on the job's size"),
    ] {
        let id = UniqueId::with_settings(&on_loopback()).unwrap();
        side_by_side(positions, |(rank, size)| {
            expect(builder(rank, size).unique_id(id).build(), Mismatch, &[words]);
        });
    }
}

#[test]
fn unauthenticated_connections_and_other_jobs_neither_join_nor_delay() {
    let address = free_address(1);
    let member = |rank, secret: &str| {
        let builder = builder(rank, 2).address(&address);
        builder.configure(|settings| settings.secret = Some(Secret::new(secret)))
    };
    thread::scope(|scope| {
        scope.spawn(|| sum(&member(0, "ours").build().unwrap(), 1).unwrap());
        let connect = || eventually(|| TcpStream::connect(&address).ok());
        let silent: Vec<_> = (0..100).map(|_| connect()).collect();
        for noise in [&b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"[..], &[0xff; 1 << 16], b"x"] {
            _ = connect().write_all(noise);
        }
        expect(member(0, "theirs").build(), InvalidSetting, &["another program"]);
        expect(briefly(member(1, "theirs")).build(), Timeout, &["another program, job or secret"]);
        sum(&member(1, "ours").build().unwrap(), 1).unwrap();
        drop(silent);
    });
}

#[test]
fn bad_ids_ranks_and_files_are_refused() {
    let id = UniqueId::from_bytes([7; UniqueId::BYTES]);
    expect(builder(0, 2).unique_id(id).build(), InvalidArgument, &["not made by ccl"]);
    expect(builder(2, 2).unique_id(id).build(), InvalidArgument, &["rank 2 is not one of"]);
    expect(builder(0, 1 << 21).unique_id(id).build(), InvalidArgument, &["1 to 1048576 ranks"]);
    expect(builder(0, 2).address("127.0.0.1").build(), InvalidSetting, &["host:port"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "precious").unwrap();
    expect(builder(0, 2).file(file.path()).build(), InvalidSetting, &["ccl did not write it"]);
    assert_eq!(std::fs::read(&file).unwrap(), b"precious");
}

#[test]
fn a_low_limit_on_open_files_is_named() {
    Ranks::new(1).run(|_| {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        // Each limit runs out at another step of set-up.
        let joined = (3..100).find_map(|limit| {
            setrlimit(Resource::RLIMIT_NOFILE, limit, most).unwrap();
            match Communicator::from_env() {
                Ok(comm) if limit > 3 => return Some(comm),
                built => expect(built, System, &["open files", "ulimit -n"]),
            };
            None
        });
        sum(&joined.unwrap(), 1).unwrap();
    });
}

#[test]
fn the_embedder_can_supply_the_rendezvous() {
    let shared = Arc::new((Mutex::new(vec![Vec::new(); 3]), Barrier::new(3)));
    side_by_side(0..3, |rank| {
        let shared = shared.clone();
        let builder = builder(rank, 3).exchange(rank, 3, move |mine| {
            shared.0.lock().unwrap()[rank] = mine.to_vec();
            shared.1.wait();
            Ok(shared.0.lock().unwrap().clone())
        });
        sum(&builder.build().unwrap(), 1).unwrap();
    });
    let short = builder(0, 2).exchange(0, 2, |mine| Ok(vec![mine.to_vec()]));
    expect(short.build(), InvalidArgument, &["2 entries"]);
}

#[test]
fn one_thread_awaits_the_set_up_of_several_ranks() {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(thread::current())).into();
    let started: Vec<_> = Builder::local(3).unwrap().into_iter().map(Builder::start).collect();
    let mut all = pin!(async {
        let mut comms = Vec::new();
        for connecting in started {
            comms.push(connecting.await.unwrap());
        }
        comms
    });
    let comms = loop {
        match all.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(comms) => break comms,
            Poll::Pending => thread::park(),
        }
    };
    side_by_side(comms, |comm| sum(&comm, 1).unwrap());
}

#[test]
fn the_file_of_a_job_that_is_gone_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("root");
    let abandoned = builder(0, 2).file(&file).start();
    let stale = eventually(|| std::fs::read(&file).ok());
    drop(abandoned);
    eventually(|| (!file.exists()).then_some(()));
    std::fs::write(&file, stale).unwrap();
    side_by_side(0..2, |rank| sum(&builder(rank, 2).file(&file).build().unwrap(), 1).unwrap());
}
