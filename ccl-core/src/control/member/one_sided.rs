//! A member's part in one-sided calls: it opens their links, and tells the lengths of windows.
//!
//! A member answers for its rank, so that a put needs no call by the target's program. Nothing is
//! sent until some rank makes a one-sided call.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use super::super::errors::{left_early, lost};
use super::super::message::Message;
use super::super::overlay::Absence;
use super::Member;
use crate::types::{Error, Result};

/// A thread asks for one window at a time, and waits for the answer.
const MAX_OPEN_QUESTIONS: usize = 4096;

/// What the owner of the one-sided links must act on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum PeerNews {
    /// Connect to `peer` at `address`, and answer with [`Member::offer_link`].
    Link { peer: usize, address: Vec<u8> },
    /// A watched peer has gone without ever sending anything. Otherwise its link reports the end.
    Gone { peer: usize, error: Error },
}

#[derive(Debug, Default)]
struct Peer {
    was_offered_link: bool,
    has_offered_link: bool,
    /// Its windows that this rank has asked for and has no answer about.
    asked: BTreeSet<u32>,
    /// Its answers. `None` is a window that has been deregistered.
    lengths: BTreeMap<u32, Option<u64>>,
    /// This rank's future windows that it has asked for.
    questions: BTreeSet<u32>,
}

#[derive(Debug, Default)]
pub(super) struct OneSided {
    /// This rank's windows: the length of each, and the peers that know it.
    windows: BTreeMap<u32, (u64, BTreeSet<usize>)>,
    last_window: Option<u32>,
    peers: BTreeMap<usize, Peer>,
    watched: BTreeSet<usize>,
    news: Vec<PeerNews>,
}

impl Member {
    /// Lets peers learn that `window` has `len` bytes. Numbers must increase.
    pub fn declare_window(&mut self, window: u32, len: usize) {
        self.one_sided.windows.insert(window, (len as u64, BTreeSet::new()));
        self.one_sided.last_window = Some(window);
        let mut due = Vec::new();
        for (&peer, Peer { questions, .. }) in &mut self.one_sided.peers {
            while let Some(&asked) = questions.first().filter(|asked| **asked <= window) {
                questions.remove(&asked);
                due.push((peer, asked));
            }
        }
        due.into_iter().for_each(|(peer, window)| self.tell_length(peer, window));
    }

    /// Tells the peers that know `window` that it is gone.
    pub fn withdraw_window(&mut self, window: u32) {
        for peer in self.one_sided.windows.remove(&window).into_iter().flat_map(|it| it.1) {
            self.overlay.send(peer, &Message::Window { window, len: None });
        }
    }

    /// Asks `peer` for the length of its `window`, unless that has been done. It answers once it
    /// has registered the window.
    pub fn ask_for_window(&mut self, peer: usize, window: u32) {
        let Peer { asked, lengths, .. } = self.one_sided.peers.entry(peer).or_default();
        if !lengths.contains_key(&window) && asked.insert(window) {
            self.overlay.send(peer, &Message::WantWindow { window });
        }
    }

    /// The answer, if it has come. `Some(None)` is a window that has been deregistered.
    pub fn window_len(&self, peer: usize, window: u32) -> Option<Option<usize>> {
        let len = self.one_sided.peers.get(&peer)?.lengths.get(&window)?;
        Some(len.map(|len| len.try_into().unwrap_or(usize::MAX)))
    }

    /// The same after [`ask_for_window`](Self::ask_for_window), when an answer that has been
    /// forgotten again means that the window is gone.
    pub fn settled_window_len(&self, peer: usize, window: u32) -> Option<Option<usize>> {
        let is_open = self.one_sided.peers.get(&peer)?.asked.contains(&window);
        (!is_open).then(|| self.window_len(peer, window).flatten())
    }

    /// Tells `peer` where to connect, unless that has been done.
    pub fn offer_link(&mut self, peer: usize, address: Vec<u8>) {
        let state = self.one_sided.peers.entry(peer).or_default();
        if !core::mem::replace(&mut state.was_offered_link, true) {
            self.overlay.send(peer, &Message::Link { address });
        }
    }

    /// Whether both ends have offered the link. Data may be sent only then, so that a peer that is
    /// gone without an offer has sent none.
    pub fn has_link(&self, peer: usize) -> bool {
        self.one_sided.peers.get(&peer).is_some_and(|it| it.was_offered_link && it.has_offered_link)
    }

    /// Asks for [`PeerNews::Gone`], once.
    pub fn watch_peer(&mut self, peer: usize) {
        if self.one_sided.watched.insert(peer) {
            self.contact(peer);
        }
    }

    /// Links to `peer`, so that [`check_present`](Self::check_present) learns if it is gone.
    pub fn contact(&mut self, peer: usize) {
        self.overlay.send(peer, &Message::Heartbeat);
    }

    /// Fails if `peer` is no longer in the job.
    pub fn check_present(&self, peer: usize) -> Result<()> {
        match self.overlay.absent.get(&peer) {
            None => Ok(()),
            Some(Absence::Left) => Err(left_early(peer)),
            Some(_) => Err(lost(peer, "has exited or died, or cannot be reached")),
        }
    }

    /// What has happened since the last call.
    pub fn take_peer_news(&mut self) -> Vec<PeerNews> {
        for &peer in self.overlay.absent.keys() {
            let has_link = self.one_sided.peers.get(&peer).is_some_and(|it| it.has_offered_link);
            if self.one_sided.watched.remove(&peer)
                && !has_link
                && let Err(error) = self.check_present(peer)
            {
                self.one_sided.news.push(PeerNews::Gone { peer, error });
            }
        }
        core::mem::take(&mut self.one_sided.news)
    }

    /// Returns `None` for a message that no correct peer sends.
    pub(super) fn handle_one_sided(&mut self, peer: usize, message: Message) -> Option<()> {
        let OneSided { peers, last_window, news, .. } = &mut self.one_sided;
        let state = peers.entry(peer).or_default();
        match message {
            Message::Link { address } if !state.has_offered_link => {
                state.has_offered_link = true;
                news.push(PeerNews::Link { peer, address });
            }
            Message::WantWindow { window } if Some(window) <= *last_window => {
                self.tell_length(peer, window);
            }
            Message::WantWindow { window } if state.questions.len() < MAX_OPEN_QUESTIONS => {
                state.questions.insert(window);
            }
            Message::Window { window, len } if state.asked.contains(&window) => {
                state.asked.remove(&window);
                state.lengths.insert(window, len);
            }
            // It is forgotten, so that a long job does not keep an entry for each window.
            Message::Window { window, len: None } => _ = state.lengths.remove(&window)?,
            _ => return None,
        }
        Some(())
    }

    fn tell_length(&mut self, peer: usize, window: u32) {
        let len = self.one_sided.windows.get_mut(&window).map(|(len, informed)| {
            informed.insert(peer);
            *len
        });
        self.overlay.send(peer, &Message::Window { window, len });
    }
}
