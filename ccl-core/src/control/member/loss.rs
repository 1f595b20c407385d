//! How a member decides that a peer has left, is dead, or is silent.
//!
//! Only silent ranks count against a quorum, so a rank that still runs must never count as dead.

use alloc::string::String;
use core::fmt::Display;
use core::time::Duration;

use super::super::errors::{left_early, lost};
use super::super::overlay::{Absence, Link};
use super::Member;
use crate::types::{Error, ErrorKind};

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

impl Member {
    /// Handles the news, from `peer` or from its host, that it has ended.
    pub fn closed(&mut self, peer: usize) {
        let rank = self.overlay.rank;
        let error = match self.may_have_been_expelled(peer) {
            true => lost(peer, format_args!("died, or has gone on without rank {rank}")),
            false => lost(peer, "died: it was killed or crashed"),
        };
        self.break_link(peer, true, error);
    }

    /// Gives up the link to `peer`. `refused` says that it is known to have ended.
    pub fn unreached(&mut self, peer: usize, refused: bool, reason: &dyn Display, remedy: &str) {
        if refused && self.was_heard(peer) {
            return self.closed(peer);
        }
        let rank = self.overlay.rank;
        let problem = format_args!("rank {peer} died, or rank {rank} cannot reach it ({reason})");
        let error = Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(peer);
        self.break_link(peer, refused, error);
    }

    /// Drops the link to a `peer` that was never reached, if only the watchdog wanted it, and returns
    /// whether it has. No absence is recorded: the peer may live, and its neighbours watch it.
    pub(in crate::control) fn forget(&mut self, peer: usize) -> bool {
        let is_calm = self.formed && self.failure.is_none() && !self.agreement.is_open();
        let is_spare = !self.overlay.is_neighbour(peer)
            && self.overlay.links.get(&peer).is_some_and(|it| it.heard.is_none() && !it.is_needed);
        if is_calm && is_spare {
            self.overlay.links.remove(&peer);
            self.overlay.unreached.insert(peer);
        }
        is_calm && is_spare
    }

    /// Takes note that all linked peers have heard from this rank at `time` or later.
    pub(in crate::control) fn set_confirmed(&mut self, time: Option<Duration>, is_cut_off: bool) {
        (self.confirmed, self.is_cut_off) = (time, is_cut_off);
    }

    /// Gives up the peers that have been silent for too long.
    pub(super) fn expire_links(&mut self, diagnose: &dyn Fn(usize) -> Option<Diagnosis>) {
        let (rank, now) = (self.overlay.rank, self.overlay.now);
        while let Some((&peer, _)) =
            self.overlay.links.iter().find(|(_, link)| self.expiry(link) <= now)
        {
            self.overlay.lose(peer, Absence::Silent);
            let seconds = self.limits.peer_timeout.as_secs_f64();
            let what = format_args!(
                "has been silent for {seconds} s (CCL_PEER_TIMEOUT): it is frozen or cut off from \
                 rank {rank}"
            );
            let error = lost(peer, what);
            self.fail(diagnose(peer).map(|it| it.explain(&error)).unwrap_or(error));
        }
    }

    pub(super) fn expiry(&self, link: &Link) -> Duration {
        link.opened.max(link.heard.unwrap_or_default()) + self.limits.longest_silence()
    }

    /// Marks `peer` as left once its goodbye and all earlier messages are in, or it has ended.
    pub(super) fn accept_goodbye(&mut self, peer: usize, has_ended: bool) {
        let Some(Link { goodbye, received, .. }) = self.overlay.links.get_mut(&peer) else {
            return;
        };
        if let Some((_, finished)) = goodbye.take_if(|(sent, _)| has_ended || *sent <= *received) {
            self.overlay.lose(peer, Absence::Left);
            self.record_final_sequences(peer, finished);
            if self.suspicion.take_if(|(error, _)| error.peer() == Some(peer)).is_some() {
                self.fail(left_early(peer));
            }
        }
    }

    fn break_link(&mut self, peer: usize, has_ended: bool, error: Error) {
        self.accept_goodbye(peer, true);
        if !self.overlay.links.contains_key(&peer) {
            return;
        }
        let was_heard = self.was_heard(peer);
        let is_dead = has_ended && !self.may_have_been_expelled(peer);
        self.overlay.lose(peer, if is_dead { Absence::Dead } else { Absence::Silent });
        // A distant rank that never answered may have left in good order. Its neighbours know.
        if !self.formed || was_heard || self.overlay.is_neighbour(peer) {
            self.fail(error);
        }
        self.request_directory();
    }

    fn was_heard(&self, peer: usize) -> bool {
        self.overlay.links.get(&peer).is_some_and(|link| link.heard.is_some())
    }

    /// If so, a `peer` that has ended its part here may have gone on without this rank, not died.
    fn may_have_been_expelled(&self, peer: usize) -> bool {
        let (now, peer_timeout) = (self.overlay.now, self.limits.peer_timeout);
        let setup_timeout = self.limits.setup_timeout.or(self.limits.timeout);
        let limit = setup_timeout.map_or(peer_timeout, |timeout| timeout.min(peer_timeout));
        let is_late = !self.formed && now >= self.expected_since + limit;
        self.confirmed.is_some_and(|time| now >= time + peer_timeout)
            || self.is_cut_off
            || self.overlay.silent().next().is_some()
            || (is_late || self.was_stopped) && !self.was_heard(peer)
    }
}
