//! One rank's end of a communicator's control channel: its links, heartbeats and failure.

mod gathering;
mod limits;
mod loss;
mod one_sided;
mod recovery;
mod stalled_gather;
mod watchdog;

use alloc::vec::Vec;
use core::time::Duration;

use super::Table;
use super::agreement::Agreement;
use super::errors::{broken_link, for_peers, left_early};
use super::message::Message;
use super::overlay::{Absence, Link, Output, Overlay};
use super::status_query::QUERY_TIMEOUT;
use super::wire::Wire;
use crate::types::{Error, ErrorKind, Series};
use gathering::Gathers;
pub use limits::Limits;
pub use loss::Diagnosis;
use one_sided::OneSided;
pub use one_sided::PeerNews;
use watchdog::Watchdog;

/// How long a suspected failure waits for another rank to report the root cause.
const ROOT_CAUSE_WAIT: Duration = Duration::from_millis(400);

/// The control logic of one rank. Times are measured from any fixed moment.
///
/// Call [`tick`](Self::tick) after every batch of other calls.
#[derive(Debug)]
pub struct Member {
    overlay: Overlay,
    limits: Limits,
    next_heartbeat: Duration,
    /// The earliest that other ranks can have started to wait for this one.
    expected_since: Duration,
    /// Whether this rank was suspended for so long that a connecting peer may have timed out on it.
    was_stopped: bool,
    /// All linked peers have heard from this rank since then, if the owner keeps track of that.
    confirmed: Option<Duration>,
    /// Whether some peer has been out of reach for long enough to have given this rank up.
    is_cut_off: bool,
    directory: Option<Table>,
    asked_for_directory: Option<usize>,
    /// Whether an all-gather has finished, which proves that every rank arrived.
    formed: bool,
    gathers: Gathers,
    agreement: Agreement,
    watchdog: Option<Watchdog>,
    one_sided: OneSided,
    suspicion: Option<(Error, Duration)>,
    failure: Option<Error>,
    /// The failure as worded for peers. It is sent once the directory is known.
    announcement: Option<Error>,
    /// Why this rank is no longer a member.
    expulsion: Option<Error>,
    /// What this rank had finished, once it has left.
    finished: Option<Vec<(Series, u32)>>,
}

impl Member {
    /// Rank `rank` of `size`, which cannot open links until it has the directory. Where the ranks
    /// come from an agreement, `now` is the parent's [`agreed_at`](Self::agreed_at).
    pub fn new(rank: usize, size: usize, limits: Limits, now: Duration) -> Self {
        Self {
            overlay: Overlay::new(rank, size, now),
            limits,
            next_heartbeat: now,
            expected_since: now,
            was_stopped: false,
            confirmed: None,
            is_cut_off: false,
            directory: None,
            asked_for_directory: None,
            formed: false,
            gathers: Gathers::default(),
            agreement: Agreement::default(),
            watchdog: None,
            one_sided: OneSided::default(),
            suspicion: None,
            failure: None,
            announcement: None,
            expulsion: None,
            finished: None,
        }
    }

    /// The next thing to do.
    pub fn output(&mut self) -> Option<Output> {
        self.overlay.outputs.pop_front()
    }

    /// The communicator's first failure.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether every neighbour has confirmed that it knows of the failure.
    pub fn has_told_everyone(&self) -> bool {
        self.overlay.links.values().all(|link| link.knows_of_failure)
    }

    /// Records a failure of this rank's own, and tells all others.
    pub fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            let announcement = for_peers(self.overlay.rank, &error);
            self.adopt(error, announcement);
        }
    }

    /// Like [`fail`](Self::fail), but the verdict may take up to a second. A peer that a transport
    /// reports as lost may only have passed on another's failure, and a call that has timed out
    /// does not know who is late.
    pub fn suspect(&mut self, error: Error) {
        let Overlay { rank, size, now, .. } = self.overlay;
        match (error.kind(), error.peer().filter(|peer| *peer < size && *peer != rank)) {
            _ if self.failure.is_some() || self.suspicion.is_some() => {}
            (ErrorKind::PeerLost, Some(peer)) => {
                if self.overlay.absent.get(&peer) == Some(&Absence::Left) {
                    return self.fail(left_early(peer));
                }
                self.suspicion = Some((error, now + ROOT_CAUSE_WAIT));
                self.overlay.send(peer, &Message::Heartbeat);
            }
            (ErrorKind::Timeout, _) if self.query_late_ranks() => {
                self.suspicion = Some((error, now + QUERY_TIMEOUT));
            }
            _ => self.fail(error),
        }
    }

    /// Leaves in good order. Only [`output`](Self::output) may be called afterwards.
    pub fn leave(&mut self) {
        self.recover();
        let finished = self.final_sequences();
        while let Some((peer, Link { sent, .. })) = self.overlay.links.pop_first() {
            self.overlay.close(peer, &Message::Goodbye { sent, finished: finished.clone() });
        }
        self.finished = Some(finished);
    }

    /// Sets the time for the calls that follow.
    pub fn set_time(&mut self, now: Duration) {
        // A rank that was suspended, perhaps with the whole job, must not time out its peers.
        if now > self.next_heartbeat + 2 * self.limits.heartbeat_interval() {
            self.overlay.links.values_mut().for_each(|link| link.opened = now);
            self.next_heartbeat = now;
        }
        self.was_stopped |= now > self.overlay.now + self.limits.peer_timeout / 2;
        self.overlay.now = now;
    }

    /// Does what is due, and returns when to call again. Deliver waiting messages first.
    pub fn tick(&mut self) -> Duration {
        self.tick_with(&|_| None)
    }

    /// [`tick`](Self::tick), for an owner that can `diagnose` the connection to a silent peer.
    pub fn tick_with(&mut self, diagnose: &dyn Fn(usize) -> Option<Diagnosis>) -> Duration {
        let now = self.overlay.now;
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.limits.heartbeat_interval();
            self.overlay.send_to_all(&Message::Heartbeat);
        }
        self.expire_links(diagnose);
        let next_scan = self.watch_calls();
        if let Some((error, _)) = self.suspicion.take_if(|(_, until)| *until <= now) {
            self.fail(broken_link(self.overlay.rank, error));
        }
        let next_scan = next_scan.into_iter().chain(self.check_gather());
        self.recover();
        let others = self.suspicion.as_ref().map(|(_, until)| *until).into_iter().chain(next_scan);
        self.overlay
            .links
            .values()
            .map(|link| self.expiry(link))
            .chain(others)
            .fold(self.next_heartbeat, Duration::min)
    }

    /// Handles a message from `peer`.
    pub fn receive(&mut self, peer: usize, bytes: &[u8]) {
        if !self.greet(peer) || self.expulsion.is_some() || !self.overlay.is_present(peer) {
            return;
        }
        self.overlay.unreached.remove(&peer);
        let now = self.overlay.now;
        let link = self.overlay.link(peer);
        link.received += 1;
        let is_new = link.heard.replace(now).is_none();
        if is_new
            && let Some(error) = self.announcement.clone().filter(|_| self.directory.is_some())
        {
            self.overlay.send(peer, &Message::Failure { error });
        }
        if Message::from_bytes(bytes).and_then(|message| self.handle(peer, message)).is_none() {
            self.fail(Error::garbled(peer, "a control message"));
        }
        self.accept_goodbye(peer, false);
        self.request_directory();
    }

    /// Links to a `peer` that has made contact, or else tells it why not. Returns `false` if there
    /// is no such peer.
    pub(super) fn greet(&mut self, peer: usize) -> bool {
        if peer >= self.overlay.size || peer == self.overlay.rank {
            return false;
        }
        match self.overlay.absent.get(&peer) {
            _ if self.expulsion.is_some() => self.overlay.close(peer, &Message::Withdrawn),
            Some(absence) => self.overlay.close(peer, &absence.last_message()),
            None => match self.finished.clone() {
                Some(finished) => self.overlay.close(peer, &Message::Goodbye { sent: 0, finished }),
                None => _ = self.overlay.link(peer),
            },
        }
        true
    }

    pub(super) fn rank(&self) -> usize {
        self.overlay.rank
    }

    pub(super) fn now(&self) -> Duration {
        self.overlay.now
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Returns `None` for a message that no correct peer sends.
    fn handle(&mut self, peer: usize, message: Message) -> Option<()> {
        match message {
            Message::Heartbeat => {}
            Message::WantDirectory => {
                self.overlay
                    .send(peer, &Message::Directory { peer_infos: self.directory.clone()? });
            }
            Message::Directory { peer_infos } => self.set_directory(peer_infos),
            Message::Blocks { set, number, blocks } => {
                self.receive_blocks(peer, set, number, blocks)?
            }
            Message::Gathering { set, number } => self.answer_gathering(peer, set, number),
            Message::GatherWaits { set, number, late } => {
                self.note_late(peer, &set, number, late)?
            }
            Message::GaveUp { attempt, error } => self.hear_of_giving_up(peer, attempt, error),
            Message::Failure { error } => {
                self.overlay.link(peer).knows_of_failure = true;
                self.adopt(error.clone(), error);
            }
            Message::Goodbye { sent, finished } => {
                let link = self.overlay.link(peer);
                link.received -= 1;
                link.goodbye = Some((sent, finished));
            }
            Message::Expelled => self.be_expelled(),
            Message::Withdrawn => self.closed(peer),
            Message::Disbanded => self.disband(),
            Message::Facts { facts } => self.learn(facts)?,
            Message::Link { .. } | Message::WantWindow { .. } | Message::Window { .. } => {
                self.handle_one_sided(peer, message)?
            }
            Message::Recent { .. }
            | Message::Probe { .. }
            | Message::Question { .. }
            | Message::Answer { .. } => self.handle_watchdog(peer, message)?,
        }
        Some(())
    }

    fn adopt(&mut self, error: Error, announcement: Error) {
        if self.failure.is_none() {
            (self.failure, self.announcement, self.suspicion) =
                (Some(error), Some(announcement), None);
            self.announce_failure();
        }
    }

    fn announce_failure(&mut self) {
        if let Some(error) = self.announcement.clone().filter(|_| self.directory.is_some()) {
            self.overlay.send_to_all(&Message::Failure { error });
        }
    }
}
