//! The rendezvous root's list of the ranks that have checked in.
//!
//! A root only ever answers, so it holds no connection open for a rank that waits. The rank whose
//! check-in completes the list is handed all of it, and passes it on to the others. A rank that
//! waits long asks again now and then, which is how it learns of a failure, and how it gets
//! the list if the last rank died with it.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use super::ranks::name_ranks;
use super::wire::{Wire, wire_enum, wire_struct};
use super::{PROTOCOL_VERSION, Table};
use crate::types::{Error, ErrorKind, MAX_RANKS};

/// What a rank asks of a root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Intent {
    /// To be listed.
    Join,
    /// To be listed in place of a claimant that no longer answers.
    Replace {
        /// That claimant's peer info.
        stale: Vec<u8>,
    },
    /// To report that the other claimant of its rank is alive.
    Dispute,
    /// To learn who is still missing.
    Ask {
        /// The roster that listed it.
        roster: u128,
    },
    /// To be taken off the list.
    Withdraw,
}

wire_enum!(Intent {
    0 => Join {},
    1 => Replace { stale },
    2 => Dispute {},
    3 => Ask { roster },
    4 => Withdraw {},
});

/// A rank's message to a root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckIn {
    /// What it wants.
    pub intent: Intent,
    /// The ranks in the job.
    pub size: usize,
    /// The first of the ranks that meet at this root.
    pub start: usize,
    /// One past the last of them.
    pub end: usize,
    /// The rank of the first entry of `peer_infos`.
    pub rank: usize,
    /// How to reach that rank, or a run of ranks that met at another root. Each entry is unique to
    /// one attempt of one process.
    pub peer_infos: Table,
}

wire_struct!(CheckIn { intent, size, start, end, rank, peer_infos });

impl CheckIn {
    /// The bytes for [`Roster::answer`].
    pub fn encode(&self) -> Vec<u8> {
        [PROTOCOL_VERSION.to_bytes(), self.to_bytes()].concat()
    }

    fn is_valid(&self) -> bool {
        let Self { size, start, end, rank, ref peer_infos, .. } = *self;
        let inside = start <= rank && rank.saturating_add(peer_infos.len()) <= end && end <= size;
        inside && !peer_infos.is_empty() && size <= MAX_RANKS
    }
}

/// A root's reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The attempt has failed. Every version of the protocol encodes this alike.
    Failed {
        /// Why.
        error: Error,
    },
    /// Others are missing.
    Waiting {
        /// Tells this roster from a later one at the same address.
        roster: u128,
        /// What to report if they never come.
        missing: Error,
    },
    /// Another process has claimed the rank, and may have died since.
    Taken {
        /// That process's peer info.
        peer_info: Vec<u8>,
    },
    /// Every rank has checked in.
    Complete {
        /// The peer info of all ranks that meet here.
        peer_infos: Table,
    },
    /// The roster that listed the rank no longer exists.
    Gone,
    /// An elastic job is running, so the rank can only wait in its lobby.
    Running,
}

wire_enum!(Answer {
    0 => Failed { error },
    1 => Waiting { roster, missing },
    2 => Taken { peer_info },
    3 => Complete { peer_infos },
    4 => Gone {},
    5 => Running {},
});

impl Answer {
    /// Reads what [`Roster::answer`] returned.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::from_bytes(bytes)
    }
}

/// One root's state. After a failed attempt it starts afresh, so that ranks can try again.
#[derive(Debug)]
pub struct Roster {
    id: u128,
    size: usize,
    span: Range<usize>,
    peer_infos: BTreeMap<usize, Vec<u8>>,
    /// No rank of the span below this is missing.
    first_missing: usize,
    withdrawn: BTreeSet<usize>,
    /// The last failure, and the peer info of the ranks that have yet to hear of it.
    failure: Option<(Error, BTreeSet<Vec<u8>>)>,
    complete: bool,
}

impl Roster {
    /// An empty roster. `id` must be random.
    pub fn new(id: u128) -> Self {
        let (peer_infos, withdrawn) = Default::default();
        let (size, span, first_missing) = (0, 0..0, 0);
        Self {
            id,
            size,
            span,
            peer_infos,
            first_missing,
            withdrawn,
            failure: None,
            complete: false,
        }
    }

    /// How often a waiting rank asks again: seldom enough that a root gets at most a few thousand
    /// questions a second.
    pub fn asking_interval(size: usize) -> Duration {
        Duration::from_millis(250 + size as u64 * 4).min(Duration::from_secs(60))
    }

    /// Whether the full list has been handed out.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// How long to keep a complete roster for ranks that ask again.
    pub fn retention(&self) -> Duration {
        if self.is_first() { 4 * Self::asking_interval(self.size) } else { Duration::ZERO }
    }

    fn is_first(&self) -> bool {
        self.span.len() == self.size
    }

    /// Whether ranks have come, and all have given up or been told of a failure since.
    pub fn is_abandoned(&self) -> bool {
        self.size > 0 && self.peer_infos.is_empty() && self.has_told_everyone() && !self.complete
    }

    /// Whether every rank of a failed attempt has heard of its failure.
    pub fn has_told_everyone(&self) -> bool {
        self.failure.as_ref().is_none_or(|(_, unannounced)| unannounced.is_empty())
    }

    /// Fails the attempt for all ranks that are listed.
    pub fn fail(&mut self, error: Error) {
        if self.complete {
            return;
        }
        let mut unannounced =
            self.failure.take().map(|(_, unannounced)| unannounced).unwrap_or_default();
        unannounced.extend(core::mem::take(&mut self.peer_infos).into_values());
        self.failure = Some((error, unannounced));
    }

    /// Handles one encoded [`CheckIn`] and returns the encoded [`Answer`].
    pub fn answer(&mut self, mut request: &[u8]) -> Vec<u8> {
        let version = u32::take(&mut request).unwrap_or(0);
        let answer = match CheckIn::from_bytes(request).filter(CheckIn::is_valid) {
            Some(CheckIn { intent: Intent::Ask { roster }, .. })
                if self.complete && self.is_first() && roster == self.id =>
            {
                self.full_list()
            }
            _ if self.complete => Answer::Gone,
            Some(check_in) if version == PROTOCOL_VERSION => self.handle(check_in),
            _ if version == PROTOCOL_VERSION => Answer::Failed {
                error: Error::new(
                    ErrorKind::Protocol,
                    "the root could not read this rank's check-in",
                    "use the same build of ccl on every rank",
                ),
            },
            _ => self.conflict(
                &format!(
                    "a rank speaks protocol version {version}, the root version {PROTOCOL_VERSION}"
                ),
                "use the same release of ccl on every rank",
            ),
        };
        answer.to_bytes()
    }

    /// Like [`answer`](Self::answer) while an elastic job runs. It lists nobody.
    pub fn turn_away(&mut self, request: &[u8]) -> Vec<u8> {
        match u32::take(&mut &*request) {
            Some(PROTOCOL_VERSION) => Answer::Running.to_bytes(),
            _ => self.answer(request),
        }
    }

    /// Forgets all ranks, and becomes another roster.
    pub fn clear(&mut self) {
        *self = Self::new(self.id.wrapping_add(1));
    }

    fn handle(&mut self, check_in: CheckIn) -> Answer {
        let CheckIn { rank, ref peer_infos, .. } = check_in;
        if let Some((error, unannounced)) = &mut self.failure
            && unannounced.remove(&peer_infos[0])
        {
            return Answer::Failed { error: error.clone() };
        }
        let listed = self.peer_infos.get(&rank) == Some(&peer_infos[0]);
        match check_in.intent {
            Intent::Ask { roster } if roster == self.id && listed => self.waiting(),
            Intent::Withdraw if listed => {
                let answer = self.waiting();
                for rank in rank..rank + peer_infos.len() {
                    self.peer_infos.remove(&rank);
                    self.withdrawn.insert(rank);
                }
                self.first_missing = self.first_missing.min(rank);
                answer
            }
            Intent::Ask { .. } | Intent::Withdraw => Answer::Gone,
            Intent::Dispute => self.conflict(
                &format!("two processes claim rank {rank}"),
                "give each process its own rank, and each job its own root",
            ),
            Intent::Join | Intent::Replace { .. } => self.list(check_in),
        }
    }

    fn list(&mut self, check_in: CheckIn) -> Answer {
        let CheckIn { intent, size, start, end, rank, peer_infos } = check_in;
        match self.peer_infos.keys().next() {
            None => (self.size, self.span, self.first_missing) = (size, start..end, start),
            Some(other) if size != self.size => {
                let problem = format!(
                    "ranks disagree on the job's size: rank {rank} says {size}, rank {other} says {}",
                    self.size
                );
                return self.conflict(&problem, "give every rank the same size");
            }
            Some(other) if (start..end) != self.span => {
                let problem = format!("ranks {rank} and {other} were given different lists of ids");
                return self.conflict(&problem, "give every rank the same ids in the same order");
            }
            Some(_) => {}
        }
        if let Some(peer_info) = self.peer_infos.get(&rank)
            && *peer_info != peer_infos[0]
            && !matches!(&intent, Intent::Replace { stale } if stale == peer_info)
        {
            return Answer::Taken { peer_info: peer_info.clone() };
        }
        self.peer_infos.extend((rank..).zip(peer_infos));
        while self.peer_infos.contains_key(&self.first_missing) {
            self.first_missing += 1;
        }
        if self.peer_infos.len() < self.span.len() {
            return self.waiting();
        }
        self.complete = true;
        self.full_list()
    }

    fn full_list(&self) -> Answer {
        Answer::Complete { peer_infos: self.peer_infos.values().cloned().collect() }
    }

    fn conflict(&mut self, problem: &str, remedy: &str) -> Answer {
        let error = Error::new(ErrorKind::Mismatch, problem, remedy);
        self.fail(error.clone());
        Answer::Failed { error }
    }

    /// A rank that gave up waiting is named only if nobody else is missing. The search is bounded,
    /// so that a check-in costs the same in a job of any size.
    fn waiting(&self) -> Answer {
        const SEARCHED: usize = 256;
        let absent = |rank: &usize| !self.peer_infos.contains_key(rank);
        let missing = (self.first_missing..self.span.end).take(SEARCHED).filter(absent);
        let (gave_up, never_came): (Vec<_>, Vec<_>) =
            missing.partition(|rank| self.withdrawn.contains(rank));
        let count = self.span.len() - self.peer_infos.len();
        let (named, count) = match never_came.is_empty() {
            true => (gave_up, count),
            false => (never_came, count - gave_up.len()),
        };
        let missing = Error::new(
            ErrorKind::Timeout,
            format_args!(
                "{} of {} did not join",
                name_ranks(named.iter().copied(), count),
                self.size
            ),
            "check that every rank was started and can reach the root, or raise CCL_SETUP_TIMEOUT",
        );
        Answer::Waiting { roster: self.id, missing: missing.with_peer(self.first_of(&named)) }
    }

    fn first_of(&self, ranks: &[usize]) -> usize {
        ranks.first().copied().unwrap_or(self.first_missing)
    }
}
