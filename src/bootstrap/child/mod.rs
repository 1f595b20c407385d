//! Communicators that are made from another: by split, shrink or grow.

mod grow;
mod shrink;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ccl_core::control::{Ballots, Table};
use ccl_core::{Error, Health, Result};

use super::door::Door;
use super::service::{self, lock};
use super::{Job, Ordering, Setup};
use crate::Settings;

/// How long a rank may need to come out of a call or a meeting that has failed.
const UNWINDING: Duration = Duration::from_secs(2);

/// The first byte of a rank's part in an agreement. Ranks may be in different calls.
#[derive(Clone, Copy)]
enum Vote {
    /// Followed by the rank's card.
    Shrink,
    HasGrown,
    HasNotGrown,
}

/// A job's ties to its parent and children.
#[derive(Default)]
pub(super) struct Family {
    pub parent_ranks: Vec<usize>,
    /// The children that are being made.
    attempts: Mutex<Vec<Weak<Health>>>,
    /// Held while a child is made. It says whether the survivors have already gone on.
    has_shrunk: Mutex<bool>,
}

impl Family {
    pub fn cancel(&self, error: &Error) {
        let attempts = std::mem::take(&mut *lock(&self.attempts));
        attempts.iter().filter_map(Weak::upgrade).for_each(|it| _ = it.fail(error.clone()));
        service::wake();
    }
}

/// Puts a communicator together, once it is certain that its job goes on.
type Assemble<'a, C> = Box<dyn FnOnce(Job) -> C + 'a>;
type Connect<'a, C> = Box<dyn Fn(&Job) -> Result<Assemble<'a, C>> + 'a>;

/// A communicator that is about to be made from another, whose settings it inherits.
///
/// Aborting the parent cancels the making.
#[must_use = "it does nothing until it is split, shrunk or grown"]
pub struct Child<'a, C> {
    parent: &'a Job,
    settings: Settings,
    connect: Connect<'a, C>,
    /// Fails if the parent is aborted.
    attempt: Arc<Health>,
}

impl Job {
    /// `connect` does the rest of a communicator's set-up, and may be run on several jobs in turn.
    pub fn child<'a, T: 'a, C: 'a>(
        &'a self,
        connect: impl Fn(&Self) -> Result<T> + 'a,
        assemble: fn(Self, T) -> C,
    ) -> Child<'a, C> {
        let attempt = Arc::default();
        let mut attempts = lock(&self.family.attempts);
        attempts.retain(|attempt| attempt.strong_count() > 0);
        attempts.push(Arc::downgrade(&attempt));
        let connect: Connect<C> = Box::new(move |job| {
            let parts = job.connect(&connect)?;
            Ok(Box::new(move |job| assemble(job, parts)))
        });
        Child { parent: self, settings: self.settings().clone(), connect, attempt }
    }

    /// An all-gather that ends alike on all survivors. Ranks that do not come in time are left out.
    fn agree(&self, vote: Vote, card: &[u8], attempt: &Health) -> Result<Ballots> {
        self.node.act(|state| state.member.start_agreement([&[vote as u8], card].concat()));
        loop {
            let deadline = Instant::now() + self.settings().setup_timeout() + UNWINDING;
            let outcome = self.node.wait(deadline, |state| {
                state.member.take_agreed().or_else(|| attempt.check().err().map(Err))
            });
            match outcome {
                Some(outcome) => return outcome.inspect_err(|error| self.withdraw(error)),
                None => self.node.act(|state| state.member.expel_laggards()),
            }
        }
    }

    fn withdraw(&self, error: &Error) {
        self.node.act(|state| state.member.withdraw(error.clone()));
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
    pub fn split(self, color: Option<u32>, key: i64) -> Result<Option<C>> {
        self.run("split", |_| {
            let parent = self.parent;
            let is_revoked = parent.is_revoked.load(Ordering::Relaxed);
            let gather = |mine| {
                parent.gather(&[], mine, if is_revoked { &self.attempt } else { parent.health() })
            };
            let Some(color) = color.map(u32::to_be_bytes) else {
                return gather(Vec::new()).map(|_| None);
            };
            let door = self.door()?;
            // Big-endian with the sign bit flipped, so that keys sort as bytes.
            let order = (key ^ i64::MIN).to_be_bytes();
            let all = gather([&color[..], &order, &door.card].concat())?;
            let member = |(rank, entry): (usize, &Vec<u8>)| {
                let (order, card) = entry.strip_prefix(&color)?.split_first_chunk::<8>()?;
                Some((*order, rank, card.to_vec()))
            };
            let mut members: Vec<_> = all.iter().enumerate().filter_map(member).collect();
            members.sort();
            self.make(door, members.into_iter().map(|(_, rank, card)| (rank, card))).map(Some)
        })
    }

    /// Makes a communicator of the ranks that are not `excluded`, in their order. Those ranks call
    /// this, with the same list. The excluded ones may be running, frozen or dead.
    ///
    /// The parent stays as it is, failed or not. Nothing keeps two sides of a cut from both going
    /// on, and the call fails if a rank that is not excluded is lost.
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
            let door = self.door()?;
            let cards = self.parent.gather(excluded, door.card.clone(), &self.attempt)?;
            self.make(door, (0..size).filter(|rank| is_kept[*rank]).zip(cards))
        })
    }

    /// One child is made at a time. `make` is told whether the parent has been shrunk.
    fn run<T>(&self, call: &str, make: impl FnOnce(&mut bool) -> Result<T>) -> Result<T> {
        let made =
            self.settings.check().and_then(|()| make(&mut lock(&self.parent.family.has_shrunk)));
        made.map_err(|error| error.in_call(call).on_rank(self.parent.rank()))
    }

    fn setup(&self) -> Setup {
        let health = Arc::default();
        pass_on(&self.attempt, &health);
        Setup { settings: self.settings.clone(), health, ..self.parent.setup.clone() }
    }

    /// The others would wait for this rank, so they are told if it cannot listen.
    fn door(&self) -> Result<Door> {
        self.parent.setup.door(self.parent.key).inspect_err(|it| _ = self.parent.fail(it.clone()))
    }

    fn make(&self, door: Door, members: impl Iterator<Item = (usize, Vec<u8>)>) -> Result<C> {
        let (mut job, cards) = self.start(door, members)?;
        job.form(Some(cards))?;
        Ok((self.connect)(&job)?(job))
    }

    /// `members` are the child's ranks, each with its rank in the parent and its card.
    fn start(
        &self,
        door: Door,
        members: impl Iterator<Item = (usize, Vec<u8>)>,
    ) -> Result<(Job, Table)> {
        let (parent_ranks, cards): (Vec<_>, Table) = members.unzip();
        let rank = cards.iter().position(|card| *card == door.card);
        let rank = rank.ok_or_else(|| Error::garbled(self.parent.rank(), "its own card"))?;
        let mut job = self.setup().start(door, rank, cards.len())?;
        job.family.parent_ranks = parent_ranks;
        Ok((job, cards))
    }
}

/// Makes a failure of `from` one of `to` as well, for as long as both exist.
fn pass_on(from: &Health, to: &Arc<Health>) {
    let to = Arc::downgrade(to);
    from.on_failure(move |error| _ = to.upgrade().map(|to| to.fail(error.clone())));
}

impl<C> fmt::Debug for Child<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("settings", &self.settings).finish_non_exhaustive()
    }
}
