//! Communicators that are made from another: by split, shrink, grow or admit.

mod admit;
mod blame;
mod grow;
mod shrink;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::control::{Ballots, Table};
use ccl_core::{ChildCall, Error, ErrorKind, Health, Result};

use crate::Settings;
use crate::bootstrap::job::{Job, Setup, forward_failure};
use crate::bootstrap::lobby::Attendance;
use crate::bootstrap::net::BootstrapListener;
use crate::sys::lock;

/// How long a rank may need to return from a call or a rendezvous that has failed.
const UNWIND_TIME: Duration = Duration::from_secs(2);

/// The first byte of a rank's part in an agreement. Ranks may be in different calls.
#[derive(Clone, Copy)]
enum Vote {
    /// Followed by the rank's peer info.
    Shrink,
    HasGrown,
    HasNotGrown,
}

/// Builds the communicator, once all ranks have agreed to use its job.
type Assemble<'a, C> = Box<dyn FnOnce(Job) -> C + 'a>;
type Connect<'a, C> = Box<dyn Fn(&Job) -> Result<Assemble<'a, C>> + 'a>;

/// A communicator that is about to be made from another, whose settings it inherits.
///
/// Aborting the parent cancels the split, shrink, grow or admit.
#[doc(alias = "sub-communicator", alias = "subgroup")]
#[must_use = "it does nothing until it is split, shrunk or grown"]
pub struct Child<'a, C> {
    parent: &'a Job,
    settings: Settings,
    connect: Connect<'a, C>,
    /// Fails if the parent is aborted.
    attempt: Arc<Health>,
    /// Set if the child is to be elastic.
    attendance: Option<Arc<Attendance>>,
}

impl Job {
    /// `connect` does the rest of a communicator's set-up, and may be run on several jobs in turn.
    pub(crate) fn child<'a, T: 'a, C: 'a>(
        &'a self,
        connect: impl Fn(&Self) -> Result<T> + 'a,
        assemble: fn(Self, T) -> C,
    ) -> Child<'a, C> {
        let attempt = self.children.start_attempt();
        let connect: Connect<C> = Box::new(move |job| {
            let parts = job.connect(&connect)?;
            Ok(Box::new(move |job| assemble(job, parts)))
        });
        let attendance = self.setup.attendance.clone();
        Child { parent: self, settings: self.settings().clone(), connect, attempt, attendance }
    }

    /// An all-gather with the same result on all survivors. Ranks that are too late are left out.
    fn agree(&self, vote: Vote, peer_info: &[u8], attempt: &Health) -> Result<Ballots> {
        self.control.act(|state| state.member.start_agreement([&[vote as u8], peer_info].concat()));
        loop {
            let deadline = Instant::now() + self.settings().setup_timeout() + UNWIND_TIME;
            let outcome = self.control.wait(deadline, |state| {
                state.member.take_agreed().or_else(|| attempt.check().err().map(Err))
            });
            match outcome {
                Some(outcome) => return outcome.inspect_err(|error| self.withdraw(error)),
                None => self.control.act(|state| state.member.expel_laggards()),
            }
        }
    }

    /// The all-gather of `call`, one of those below. It fails if some rank has made another.
    pub fn gather_for(&self, call: &str, mine: &[u8]) -> Result<Table> {
        const CALLS: [&str; 5] = ["split", "grow", "suspend", "resume", "admit"];
        let tag = CALLS.iter().position(|it| *it == call).expect("it is listed") as u8;
        let mut all = self.gather([&[tag], mine].concat())?;
        if let Some(peer) = all.iter().position(|entry| entry.first() != Some(&tag)) {
            let other = all[peer].first().and_then(|tag| CALLS.get(usize::from(*tag)));
            let other = other.unwrap_or(&"make another call");
            let problem = format_args!("rank {peer} asked to {other}, but this rank to {call}");
            let remedy = "make the same calls on all ranks, in the same order";
            let error = Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer);
            self.fail(error.clone());
            return Err(error);
        }
        all.iter_mut().for_each(|entry| _ = entry.remove(0));
        Ok(all)
    }

    fn withdraw(&self, error: &Error) {
        self.control.act(|state| state.member.withdraw(error.clone()));
    }
}

impl<C> Child<'_, C> {
    /// Changes some of the inherited settings.
    pub fn configure(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// their rank in the parent. All ranks call this; those that pass `None` get none.
    #[doc(alias = "ncclCommSplit", alias = "MPI_Comm_split")]
    pub fn split(mut self, color: Option<u32>, key: i64) -> Result<Option<C>> {
        self.attendance = None;
        self.run("split", |_| {
            self.parent.record_child(ChildCall::Split, || self.split_by(color, key))
        })
    }

    fn split_by(&self, color: Option<u32>, key: i64) -> Result<Option<C>> {
        let parent = self.parent;
        let was_revoked = parent.is_revoked();
        let gather = |mine: &[u8]| match was_revoked {
            true => parent
                .gather_in_recovery(&self.attempt, |it| it.start_gather_after_revoke(mine.into())),
            false => parent.gather_for("split", mine),
        };
        let Some(color) = color.map(u32::to_be_bytes) else {
            return gather(&[]).map(|_| None);
        };
        let listener = self.listen()?;
        // Big-endian with the sign bit flipped, so that keys sort as bytes.
        let order = (key ^ i64::MIN).to_be_bytes();
        let all = gather(&[&color[..], &order, &listener.peer_info].concat())?;
        let member = |(rank, entry): (usize, &Vec<u8>)| {
            let (order, peer_info) = entry.strip_prefix(&color)?.split_first_chunk::<8>()?;
            Some((*order, rank, peer_info.to_vec()))
        };
        let mut members: Vec<_> = all.iter().enumerate().filter_map(member).collect();
        members.sort();
        let members = members.into_iter().map(|(_, rank, peer_info)| (rank, peer_info));
        let is_cause = |failure: &Error| match failure.kind() {
            ErrorKind::Aborted => !was_revoked,
            _ => self.lost_rank(failure).is_some(),
        };
        self.make(listener, members).map(Some).map_err(|error| self.lost_member(error, is_cause))
    }

    /// Makes a communicator of the ranks that are not `excluded`, in their order. Those ranks call
    /// this, with the same list. The excluded ones may be running, frozen or dead.
    ///
    /// The parent stays as it is, failed or not. Both sides of a network partition can continue
    /// this way, and the call fails if a rank that is not excluded is lost. If lists differ, the
    /// parent fails, and so does the call on every rank that makes it. They can then try again.
    #[doc(alias = "ncclCommShrink")]
    pub fn shrink_excluding(self, excluded: &[usize]) -> Result<C> {
        self.run("shrink", |_| {
            let (rank, size) = (self.parent.rank(), self.parent.size());
            let mut is_kept = vec![true; size];
            for &other in excluded {
                *is_kept.get_mut(other).filter(|_| other != rank).ok_or_else(|| {
                    let remedy = format_args!("exclude only other ranks, below {size}");
                    Error::invalid(format_args!("rank {other} cannot be excluded"), remedy)
                })? = false;
            }
            if excluded.is_empty() {
                return Err(Error::invalid("no rank is excluded", "list those that are to go"));
            }
            self.parent.record_child(ChildCall::ShrinkExcluding(excluded), || {
                let listener = self.listen()?;
                let peer_infos = self.parent.gather_in_recovery(&self.attempt, |member| {
                    member.start_gather_without(excluded.into(), listener.peer_info.clone())
                })?;
                let made = self.make(listener, (0..size).filter(|it| is_kept[*it]).zip(peer_infos));
                let is_cause = |it: &Error| self.lost_rank(it).is_some_and(|rank| is_kept[rank]);
                made.map_err(|error| self.lost_member(error, is_cause))
            })
        })
    }

    /// One child is made at a time. `make` is told whether the parent has been shrunk.
    fn run<T>(&self, call: &str, make: impl FnOnce(&mut bool) -> Result<T>) -> Result<T> {
        let made =
            self.settings.check().and_then(|()| make(&mut lock(&self.parent.children.has_shrunk)));
        made.map_err(|error| error.in_call(call).on_rank(self.parent.rank()))
    }

    fn setup(&self) -> Setup {
        let health = Arc::default();
        forward_failure(&self.attempt, &health);
        let (settings, attendance) = (self.settings.clone(), self.attendance.clone());
        Setup { settings, health, attendance, ..self.parent.setup.clone() }
    }

    /// The others would wait for this rank, so they are told if it cannot listen.
    fn listen(&self) -> Result<BootstrapListener> {
        self.parent.setup.listen(self.parent.key).inspect_err(|it| _ = self.parent.fail(it.clone()))
    }

    fn make(
        &self,
        listener: BootstrapListener,
        members: impl Iterator<Item = (usize, Vec<u8>)>,
    ) -> Result<C> {
        let (mut job, peer_infos) = self.start(listener, members)?;
        let assemble = job.form(Some(peer_infos)).and_then(|()| (self.connect)(&job));
        Ok(assemble.map_err(|error| self.in_parent(&error, &job))?(job))
    }

    /// `members` are the child's ranks, each with its rank in the parent and its peer info.
    fn start(
        &self,
        listener: BootstrapListener,
        members: impl Iterator<Item = (usize, Vec<u8>)>,
    ) -> Result<(Job, Table)> {
        let (parent_ranks, peer_infos): (Vec<_>, Table) = members.unzip();
        let rank = peer_infos.iter().position(|peer_info| *peer_info == listener.peer_info);
        let rank = rank.ok_or_else(|| Error::garbled(self.parent.rank(), "its own peer info"))?;
        let mut job = Job::start(self.setup(), listener, rank, peer_infos.len())?;
        job.parent_ranks = parent_ranks;
        Ok((job, peer_infos))
    }
}

impl<C> fmt::Debug for Child<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("settings", &self.settings).finish_non_exhaustive()
    }
}
