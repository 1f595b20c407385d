//! A member's part in set-up: the directory of peer info, and all-gathers.

use alloc::collections::btree_map::{BTreeMap, Entry};
use alloc::vec::Vec;
use core::time::Duration;

use super::super::Table;
use super::super::errors::{left_early, lost};
use super::super::gather::{Gather, Set};
use super::super::message::Message;
use super::super::overlay::Absence;
use super::Member;
use super::stalled_gather::Progress;
use crate::types::{Error, ErrorKind, Result};

/// The most different sets of ranks that may gather within one communicator.
const MAX_SETS: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Gathers {
    pub all: BTreeMap<Set, Gather>,
    /// The ranks of the latest all-gather, and how that stands.
    pub latest: Set,
    pub progress: Progress,
    /// The attempt that this rank's next shrink belongs to, and why it gave up the one before.
    pub attempt: u32,
    pub given_up: Option<Error>,
}

impl Gathers {
    pub fn current(&self) -> Option<&Gather> {
        self.all.get(&self.latest)
    }
}

impl Member {
    /// Every rank's peer info, once known.
    pub fn directory(&self) -> Option<&Table> {
        self.directory.as_ref()
    }

    /// Supplies every rank's peer info. One rank is enough, since the others fetch it from there.
    pub fn set_directory(&mut self, peer_infos: Table) {
        let (rank, size) = (self.overlay.rank, self.overlay.size);
        if self.directory.is_some() {
            return;
        }
        if peer_infos.len() != size {
            let problem = format_args!("{} ranks met, not {size}", peer_infos.len());
            return self.fail(Error::new(ErrorKind::Mismatch, problem, "give all the same size"));
        }
        self.directory = Some(peer_infos);
        for distance in (0..usize::BITS).map(|k| 1 << k).take_while(|distance| *distance < size) {
            self.overlay.send(self.overlay.above(rank, distance), &Message::Heartbeat);
        }
        self.announce_failure();
    }

    /// Starts an all-gather. The directory must be known, and the last all-gather taken.
    pub fn start_gather(&mut self, mine: Vec<u8>) {
        _ = self.start_gather_without(Vec::new(), mine);
    }

    /// Starts an all-gather in which the `excluded` ranks take no part, whatever their state.
    pub fn start_gather_without(&mut self, mut excluded: Vec<usize>, mine: Vec<u8>) -> Result<()> {
        excluded.sort_unstable();
        excluded.dedup();
        let attempt = if excluded.is_empty() { 0 } else { self.gathers.attempt };
        self.start_gather_in(Set { attempt, excluded }, mine)
    }

    /// Starts an all-gather among ranks that have all revoked the communicator. It takes nothing
    /// from an earlier one, which some of them may have started or finished.
    pub fn start_gather_after_revoke(&mut self, mine: Vec<u8>) -> Result<()> {
        self.start_gather_in(Set::AFTER_REVOKE, mine)
    }

    fn start_gather_in(&mut self, set: Set, mine: Vec<u8>) -> Result<()> {
        if let Some(error) = self.gathers.all.get(&set).and_then(|it| it.abandoned.clone()) {
            return Err(error);
        }
        self.open_gather(&set).ok_or_else(|| {
            Error::invalid(
                "the list of excluded ranks names this rank or one that does not exist",
                format_args!(
                    "list other ranks below {}, in at most {MAX_SETS} different lists",
                    self.overlay.size
                ),
            )
        })?;
        self.gathers.latest = set;
        self.gathers.progress = Progress::new(self.overlay.now, self.failure.is_none());
        if let Some(gather) = self.gathers.all.get_mut(&self.gathers.latest)
            && self.expulsion.is_none()
        {
            gather.start(mine, &mut self.overlay);
        }
        Ok(())
    }

    /// The result of the all-gather, once it is complete.
    pub fn take_gathered(&mut self) -> Option<Table> {
        self.gathers.all.get_mut(&self.gathers.latest)?.take().inspect(|_| self.formed = true)
    }

    /// The rank that an all-gather is waiting to hear from.
    pub fn awaited(&self) -> Option<usize> {
        self.gathers.current()?.awaited()
    }

    /// Why the all-gather cannot finish. An earlier failure of the communicator does not count.
    pub fn gather_obstacle(&self) -> Option<Error> {
        if self.expulsion.is_some() {
            return self.expulsion.clone();
        }
        let (set, Some(gather)) = (&self.gathers.latest, self.gathers.current()) else {
            return self.gathers.given_up.clone();
        };
        let awaited = gather.awaited()?;
        // A rank may leave as soon as it has all blocks, unless it is to be in a new communicator.
        let is_needed = |(rank, why): &(&usize, &Absence)| match why {
            Absence::Left if !set.is_shrink() => **rank == awaited,
            _ => set.includes(**rank) && (**rank == awaited || self.failure.is_some()),
        };
        self.overlay.absent.iter().find(is_needed).map(|(&rank, why)| match why {
            Absence::Left => left_early(rank),
            _ => lost(rank, "has been lost, and is not among the excluded ranks"),
        })
    }

    /// Does what is due, and returns when there is more.
    pub(super) fn check_gather(&mut self) -> Option<Duration> {
        if self.failure.is_none()
            && let Some(error) = self.gather_obstacle()
        {
            self.fail(error);
        }
        self.watch_gather()
    }

    pub(super) fn receive_blocks(
        &mut self,
        peer: usize,
        set: Set,
        number: u64,
        blocks: Table,
    ) -> Option<()> {
        if set.is_shrink() && set.attempt < self.gathers.attempt {
            self.answer_gathering(peer, set, number);
            return Some(());
        }
        self.open_gather(&set)?;
        self.gathers.all.get_mut(&set)?.receive(peer, number, blocks, &mut self.overlay)
    }

    fn open_gather(&mut self, set: &Set) -> Option<()> {
        let has_room = self.gathers.all.len() < MAX_SETS;
        if let Entry::Vacant(entry) = self.gathers.all.entry(set.clone()) {
            entry.insert(Gather::new(set, &self.overlay).filter(|_| has_room)?);
        }
        Some(())
    }

    /// Only a rank that has the directory opens links, so any neighbour can supply it.
    pub(super) fn request_directory(&mut self) {
        let links = &self.overlay.links;
        let has_asked = self.asked_for_directory.is_some_and(|peer| links.contains_key(&peer));
        if self.directory.is_none() && !has_asked {
            self.asked_for_directory = links.keys().next().copied();
            if let Some(peer) = self.asked_for_directory {
                self.overlay.send(peer, &Message::WantDirectory);
            }
        }
    }
}
