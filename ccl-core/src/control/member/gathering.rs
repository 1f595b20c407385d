//! A member's part in set-up: the directory of peer info, and all-gathers.

use alloc::collections::btree_map::Entry;
use alloc::vec::Vec;

use super::super::Table;
use super::super::errors::{left_early, lost};
use super::super::gather::Gather;
use super::super::message::Message;
use super::super::overlay::Absence;
use super::Member;
use crate::types::{Error, ErrorKind, Result};

/// The most different sets of ranks that may gather within one communicator.
const MAX_SETS: usize = 4096;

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
        self.open_gather(&excluded).ok_or_else(|| {
            Error::invalid(
                "the list of excluded ranks names this rank or one that does not exist",
                format_args!(
                    "list other ranks below {}, in at most {MAX_SETS} different lists",
                    self.overlay.size
                ),
            )
        })?;
        self.gathering = excluded;
        if let Some(gather) = self.gathers.get_mut(&self.gathering)
            && self.expulsion.is_none()
        {
            gather.start(mine, &mut self.overlay);
        }
        Ok(())
    }

    /// The result of the all-gather, once it is complete.
    pub fn take_gathered(&mut self) -> Option<Table> {
        self.gathers.get_mut(&self.gathering)?.take().inspect(|_| self.formed = true)
    }

    /// The rank that an all-gather is waiting to hear from.
    pub fn awaited(&self) -> Option<usize> {
        self.gathers.get(&self.gathering)?.awaited()
    }

    /// Why the all-gather cannot finish. An earlier failure of the communicator does not count.
    pub fn gather_obstacle(&self) -> Option<Error> {
        if self.expulsion.is_some() {
            return self.expulsion.clone();
        }
        let gather = self.gathers.get(&self.gathering)?;
        let (awaited, absent) = (gather.awaited()?, &self.overlay.absent);
        // A rank may leave as soon as it has all blocks, unless it is to be in a new communicator.
        let is_needed = |(rank, why): &(&usize, &Absence)| match why {
            Absence::Left if self.gathering.is_empty() => **rank == awaited,
            _ => gather.includes(**rank) && (**rank == awaited || self.failure.is_some()),
        };
        if let Some((&rank, why)) = absent.iter().find(is_needed) {
            return Some(match why {
                Absence::Left => left_early(rank),
                _ => lost(rank, "has been lost, and is not among the excluded ranks"),
            });
        }
        // An all-gather that includes an absent rank is about to fail, so it is no conflict.
        let is_conflicting = |(excluded, other): &(&Vec<usize>, &Gather)| {
            **excluded != self.gathering && !absent.keys().any(|rank| other.includes(*rank))
        };
        let conflicting = self.gathers.iter().filter(is_conflicting);
        let peer =
            conflicting.flat_map(|(_, it)| it.early_senders()).find(|it| gather.includes(*it))?;
        let problem = format_args!("rank {peer} and this rank exclude different ranks");
        let remedy = "give all the same list, or let the survivors agree on one";
        (!self.gathering.is_empty())
            .then(|| Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer))
    }

    pub(super) fn check_gather(&mut self) {
        if self.failure.is_none()
            && let Some(error) = self.gather_obstacle()
        {
            self.fail(error);
        }
    }

    pub(super) fn receive_blocks(
        &mut self,
        peer: usize,
        excluded: Vec<usize>,
        number: u64,
        blocks: Table,
    ) -> Option<()> {
        self.open_gather(&excluded)?;
        self.gathers.get_mut(&excluded)?.receive(peer, number, blocks, &mut self.overlay)
    }

    fn open_gather(&mut self, excluded: &[usize]) -> Option<()> {
        let has_room = self.gathers.len() < MAX_SETS;
        if let Entry::Vacant(entry) = self.gathers.entry(excluded.into()) {
            entry.insert(Gather::new(excluded, &self.overlay).filter(|_| has_room)?);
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
