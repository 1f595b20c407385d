//! One rank's end of a communicator's control channel: its links, heartbeats and failure.

mod gathering;
mod recovery;
mod watchdog;

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Display;
use core::time::Duration;

use super::Table;
use super::agreement::Agreement;
use super::errors::{for_peers, left_early, lost};
use super::gather::Gather;
use super::message::Message;
use super::overlay::{Absence, Link, Output, Overlay};
use super::status_query::QUERY_TIMEOUT;
use super::wire::Wire;
use crate::types::{Error, ErrorKind};
use watchdog::Watchdog;

/// How long a suspected failure waits for another rank to report the root cause.
const ROOT_CAUSE_WAIT: Duration = Duration::from_millis(400);
const HEARTBEATS_PER_TIMEOUT: u32 = 5;

/// A member's timeouts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The silence after which a peer counts as lost.
    pub peer_timeout: Duration,
    /// How long a call waits before the ranks that are late for it are named in a warning.
    pub late_warning: Duration,
    /// How long any wait may last. The member itself times only calls on streams.
    pub timeout: Option<Duration>,
}

impl Limits {
    /// Gives up on a peer after `peer_timeout` of silence, and warns of a late one after a minute.
    pub fn new(peer_timeout: Duration) -> Self {
        Self { peer_timeout, late_warning: Duration::from_secs(60), timeout: None }
    }
}

/// What a member's owner can tell of a connection on which a peer is silent.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    /// The peer's address, and what has happened there.
    pub detail: String,
    /// Set where the network is the likely cause.
    pub remedy: Option<&'static str>,
}

impl Diagnosis {
    /// Adds it to `error`.
    pub fn explain(&self, error: &Error) -> Error {
        let problem = format_args!("{} ({})", error.problem(), self.detail);
        let explained = Error::new(error.kind(), problem, self.remedy.unwrap_or(error.remedy()));
        error.peer().into_iter().fold(explained, Error::with_peer)
    }
}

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
    directory: Option<Table>,
    asked_for_directory: Option<usize>,
    /// Whether an all-gather has finished, which proves that every rank arrived.
    formed: bool,
    /// By the ranks that they exclude.
    gathers: BTreeMap<Vec<usize>, Gather>,
    /// The ranks that the latest all-gather excludes.
    gathering: Vec<usize>,
    agreement: Agreement,
    watchdog: Option<Watchdog>,
    suspicion: Option<(Error, Duration)>,
    failure: Option<Error>,
    /// The failure as worded for peers. It is sent once the directory is known.
    announcement: Option<Error>,
    /// Why this rank is no longer a member.
    expulsion: Option<Error>,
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
            directory: None,
            asked_for_directory: None,
            formed: false,
            gathers: BTreeMap::new(),
            gathering: Vec::new(),
            agreement: Agreement::default(),
            watchdog: None,
            suspicion: None,
            failure: None,
            announcement: None,
            expulsion: None,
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
    }

    /// Sets the time for the calls that follow.
    pub fn set_time(&mut self, now: Duration) {
        // A rank that was suspended, perhaps with the whole job, must not time out its peers.
        if now > self.next_heartbeat + self.heartbeat_interval() {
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
        let (now, timeout) = (self.overlay.now, self.limits.peer_timeout);
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat_interval();
            self.overlay.send_to_all(&Message::Heartbeat);
        }
        let expiry = |link: &Link| link.opened.max(link.heard.unwrap_or_default()) + timeout;
        while let Some((&peer, _)) = self.overlay.links.iter().find(|(_, it)| expiry(it) <= now) {
            self.overlay.lose(peer, Absence::Silent);
            let seconds = timeout.as_secs_f64();
            let what = format_args!(
                "has been silent for {seconds} s (CCL_PEER_TIMEOUT): it is frozen or cut off"
            );
            let error = lost(peer, what);
            self.fail(diagnose(peer).map(|it| it.explain(&error)).unwrap_or(error));
        }
        let next_scan = self.watch_calls();
        if let Some((error, _)) = self.suspicion.take_if(|(_, until)| *until <= now) {
            self.fail(error);
        }
        self.check_gather();
        self.recover();
        let others = self.suspicion.as_ref().map(|(_, until)| *until).into_iter().chain(next_scan);
        self.overlay
            .links
            .values()
            .map(expiry)
            .chain(others)
            .fold(self.next_heartbeat, Duration::min)
    }

    /// Handles a message from `peer`.
    pub fn receive(&mut self, peer: usize, bytes: &[u8]) {
        if peer >= self.overlay.size || peer == self.overlay.rank {
            return;
        }
        if self.expulsion.is_some() {
            return self.overlay.close(peer, &Message::Heartbeat);
        }
        if let Some(&absence) = self.overlay.absent.get(&peer) {
            return self.overlay.close(peer, &absence.last_message());
        }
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

    /// Handles the end of the link to `peer`.
    pub fn closed(&mut self, peer: usize) {
        self.break_link(peer, true, lost(peer, "died: it was killed or crashed"));
    }

    /// Handles the failure to open a link to `peer`. `refused` says that its host answered.
    pub fn unreached(&mut self, peer: usize, refused: bool, reason: &dyn Display, remedy: &str) {
        let rank = self.overlay.rank;
        let problem = format_args!("rank {peer} died, or rank {rank} cannot reach it ({reason})");
        let error = Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(peer);
        self.break_link(peer, refused, error);
    }

    fn break_link(&mut self, peer: usize, has_answered: bool, error: Error) {
        self.accept_goodbye(peer, true);
        let Some(link) = self.overlay.links.get(&peer) else { return };
        let was_heard = link.heard.is_some();
        let is_dead = has_answered && (was_heard || !self.may_have_been_expelled());
        self.overlay.lose(peer, if is_dead { Absence::Dead } else { Absence::Silent });
        // A distant rank that never answered may have left in good order. Its neighbours know.
        if !self.formed || was_heard || self.overlay.is_neighbour(peer) {
            self.fail(error);
        }
        self.request_directory();
    }

    /// If so, a peer that refuses a connection may have continued without this rank, not died.
    fn may_have_been_expelled(&self) -> bool {
        let Limits { peer_timeout, timeout, .. } = self.limits;
        let limit = timeout.map_or(peer_timeout, |timeout| timeout.min(peer_timeout));
        let is_late = !self.formed && self.overlay.now >= self.expected_since + limit;
        is_late || self.was_stopped || self.overlay.silent().next().is_some()
    }

    /// Marks `peer` as left once its goodbye and all earlier messages are in, or the link closes.
    fn accept_goodbye(&mut self, peer: usize, is_closed: bool) {
        let Some(Link { goodbye, received, .. }) = self.overlay.links.get_mut(&peer) else {
            return;
        };
        if let Some((_, finished)) = goodbye.take_if(|(sent, _)| is_closed || *sent <= *received) {
            self.overlay.lose(peer, Absence::Left);
            self.record_final_sequences(peer, finished);
            if self.suspicion.take_if(|(error, _)| error.peer() == Some(peer)).is_some() {
                self.fail(left_early(peer));
            }
        }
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
            Message::Blocks { excluded, number, blocks } => {
                self.receive_blocks(peer, excluded, number, blocks)?;
            }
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
            Message::Disbanded => self.disband(),
            Message::Facts { facts } => self.learn(facts)?,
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

    fn heartbeat_interval(&self) -> Duration {
        self.limits.peer_timeout / HEARTBEATS_PER_TIMEOUT
    }
}
