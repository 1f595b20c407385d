//! Replacements join an elastic job. Ranks are threads here, and one that aborts stands for a death.

use std::net::TcpListener;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ccl::ErrorKind::{Aborted, InvalidArgument, InvalidSetting, PeerLost, Timeout};
use ccl::{Builder, Communicator, NameFilter, Result, Settings, UniqueId};
use tempfile::TempDir;

use crate::support::Ranks;
use crate::{eventually, expect, sum};

enum Root {
    File(TempDir),
    Address(String),
}

impl Root {
    fn file() -> Self {
        Self::File(tempfile::tempdir().unwrap())
    }

    /// Another loopback address than the usual one keeps other tests off the port.
    fn address() -> Self {
        Self::Address(TcpListener::bind("127.0.16.1:0").unwrap().local_addr().unwrap().to_string())
    }

    fn builder(&self, rank: usize, size: usize) -> Builder {
        let builder = Builder::new().settings(settings()).rank(rank, size);
        match self {
            Self::File(folder) => builder.file(folder.path().join("root")),
            Self::Address(address) => builder.address(address),
        }
    }

    fn start(&self, rank: usize, size: usize) -> JoinHandle<Result<Communicator>> {
        start(self.builder(rank, size).elastic())
    }

    fn job(&self, size: usize) -> Vec<Communicator> {
        joined((0..size).map(|rank| self.start(rank, size)).collect())
    }
}

fn settings() -> Settings {
    let mut settings = Settings::default();
    (settings.interfaces, settings.setup_timeout) =
        ("=lo".parse::<NameFilter>().ok(), Some(Duration::from_secs(60)));
    settings
}

fn start(builder: Builder) -> JoinHandle<Result<Communicator>> {
    thread::spawn(|| builder.build())
}

fn joined(ranks: Vec<JoinHandle<Result<Communicator>>>) -> Vec<Communicator> {
    ranks.into_iter().map(|rank| rank.join().unwrap().unwrap()).collect()
}

fn on_each<T: Send>(job: &[Communicator], call: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let ranks: Vec<_> = job.iter().map(|comm| scope.spawn(|| call(comm))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn await_waiting(job: &[Communicator], count: usize) {
    eventually(|| job.iter().all(|comm| comm.waiting_ranks() == count).then_some(()));
}

fn admit(
    job: &[Communicator],
    waiting: Vec<JoinHandle<Result<Communicator>>>,
) -> Vec<Communicator> {
    await_waiting(job, waiting.len());
    let mut larger = on_each(job, |comm| comm.admit().unwrap());
    larger.extend(joined(waiting));
    assert!(larger.iter().map(Communicator::rank).eq(0..larger[0].size()));
    on_each(&larger, |comm| sum(comm, 1000).unwrap());
    larger
}

#[test]
fn any_ranks_are_replaced_again_and_again() {
    for root in [Root::file(), Root::address()] {
        let (mut job, mut started_as) = (root.job(3), vec![0, 1, 2]);
        for victims in [&[0][..], &[1, 2], &[0, 2], &[1]] {
            for victim in victims {
                let at = started_as.iter().position(|rank| rank == victim).unwrap();
                started_as.remove(at);
                job.remove(at).abort();
            }
            let waiting = victims.iter().map(|rank| root.start(*rank, 3)).collect();
            job = on_each(&job, |comm| comm.shrink().unwrap());
            job = admit(&job, waiting);
            started_as.extend(victims);
        }
    }
}

#[test]
fn a_rank_is_replaced_while_rank_0_is_missing() {
    for root in [Root::file(), Root::address()] {
        let mut job = root.job(3);
        job.drain(..2).for_each(|comm| comm.abort());
        assert_eq!(admit(&[job[0].shrink().unwrap()], vec![root.start(1, 3)]).len(), 2);
    }
}

#[test]
fn a_replacement_outlasts_an_admission_that_fails() {
    let root = Root::file();
    let mut job = root.job(2);
    let waiting = root.start(1, 2);
    await_waiting(&job, 1);
    job.remove(1).abort();
    job[0].admit().unwrap_err();
    admit(&[job[0].shrink().unwrap()], vec![waiting]);
}

#[test]
fn a_process_that_gives_up_is_not_waited_for() {
    let root = Root::file();
    let job = root.job(2);
    let builder = root.builder(1, 2).elastic();
    let (canceller, waiting) = (builder.canceller(), start(builder));
    await_waiting(&job, 1);
    canceller.cancel();
    expect(waiting.join().unwrap(), Aborted, &[]);
    let hasty = root.builder(0, 2).configure(|it| it.setup_timeout = Some(Duration::from_secs(1)));
    expect(hasty.elastic().build(), Timeout, &["CCL_SETUP_TIMEOUT"]);
    assert_eq!(admit(&job, Vec::new()).len(), 2);
}

#[test]
fn a_replacement_learns_that_the_job_has_ended() {
    let root = Root::file();
    let job = root.job(2);
    let waiting = root.start(0, 2);
    await_waiting(&job, 1);
    drop(job);
    expect(waiting.join().unwrap(), PeerLost, &["the job has ended"]);
    on_each(&root.job(2), |comm| sum(comm, 1).unwrap());
}

#[test]
fn a_job_starts_afresh_after_all_ranks_were_killed() {
    let root = Root::file();
    let Root::File(folder) = &root else { unreachable!() };
    let (job, path) = (root.job(2), folder.path().join("root"));
    let stale = std::fs::read(&path).unwrap();
    drop(job);
    std::fs::write(&path, stale).unwrap();
    on_each(&root.job(2), |comm| sum(comm, 1).unwrap());
}

#[test]
fn grown_jobs_stay_elastic_and_splits_do_not() {
    let root = Root::file();
    let (job, newcomer) = (root.job(2), vec![root.start(2, 3)]);
    let mut job = on_each(&job, |comm| comm.grow(3, None).unwrap());
    job.extend(joined(newcomer));
    let id = UniqueId::with_settings(&settings()).unwrap();
    let newcomer = vec![start(root.builder(3, 4).unique_id(id))];
    job = on_each(&job, |comm| comm.grow(4, Some(id)).unwrap());
    let waiting = vec![root.start(0, 2)];
    await_waiting(&job, 1);
    job.extend(joined(newcomer));
    let larger = on_each(&job, |comm| {
        let split = comm.split(Some(0), 0).unwrap().unwrap();
        assert_eq!(split.waiting_ranks(), 0);
        expect(split.admit(), InvalidArgument, &["not elastic"]);
        comm.admit().unwrap()
    });
    assert_eq!((larger[3].size(), joined(waiting)[0].rank()), (5, 4));
}

#[test]
fn processes_that_do_not_fit_are_told_why() {
    let root = Root::address();
    let job = root.job(2);
    expect(root.builder(1, 2).build(), InvalidSetting, &["an elastic job is running"]);
    let odd = start(root.builder(1, 2).configure(|it| it.reproducible = true).elastic());
    await_waiting(&job, 1);
    on_each(&job, |comm| comm.admit().unwrap_err());
    expect(odd.join().unwrap(), InvalidSetting, &["CCL_REPRODUCIBLE"]);
    on_each(&job, |comm| sum(comm, 1).unwrap());
    let local = Builder::local(2).unwrap().remove(0);
    expect(local.elastic().build(), InvalidArgument, &["a file or an address"]);
}

#[test]
fn a_launchers_store_is_refused() {
    let ranks = Ranks::new(1).env_remove("CCL_RANK").env_remove("CCL_ROOT");
    let ranks = ranks.env("RANK", "1").env("WORLD_SIZE", "2").env("MASTER_ADDR", "127.0.0.1");
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let ranks = ranks.env("MASTER_PORT", port.local_addr().unwrap().port().to_string());
    ranks.env("TORCHELASTIC_USE_AGENT_STORE", "True").run(|_| {
        expect(Builder::new().elastic().build(), InvalidSetting, &["torchrun", "CCL_ROOT"]);
    });
}

#[test]
fn calls_and_set_up_have_their_own_timeouts() {
    const SHORT: Duration = Duration::from_millis(50);
    let root = Root::file();
    let builder = |rank| root.builder(rank, 2).configure(|it| it.timeout = Some(SHORT));
    let early = start(builder(0));
    thread::sleep(4 * SHORT);
    let job = joined(vec![early, start(builder(1))]);
    let job = on_each(&job, |comm| {
        thread::sleep(4 * SHORT * comm.rank() as u32);
        let limits = (None, Some(Duration::from_secs(5)));
        let child = comm.child().configure(|it| (it.timeout, it.setup_timeout) = limits);
        child.split(Some(0), 0).unwrap().unwrap()
    });
    on_each(&job, |comm| {
        thread::sleep(Duration::from_millis(5200) * comm.rank() as u32);
        sum(comm, 1).unwrap();
    });
}
