//! One rank's end of a communicator's control channel.
//!
//! Each rank keeps links to the ranks 1, 2, 4, ... places above and below it. News floods this
//! overlay in a logarithmic number of hops, and goes round any rank that dies. Other links open
//! when a rank has a question for a particular peer.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::fmt::Display;
use core::time::Duration;

use super::Table;
use super::gather::Gather;
use super::message::Message;
use super::wire::Wire;
use crate::{Error, ErrorKind};

/// How long a suspicion waits for the true cause to arrive from elsewhere.
const INQUIRY: Duration = Duration::from_millis(400);
const BEATS_PER_TIMEOUT: u32 = 5;
const RECOVER: &str = "find the cause in that rank's output, then shrink or restart the job";

/// How patient a member is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The silence after which a peer counts as lost.
    pub peer_timeout: Duration,
}

impl Limits {
    /// Gives up on a peer after `peer_timeout` of silence.
    pub fn new(peer_timeout: Duration) -> Self {
        Self { peer_timeout }
    }
}

/// What a [`Member`] asks its owner to do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Output {
    /// Deliver `bytes` to `peer` in order, opening a link if there is none.
    Send { peer: usize, bytes: Vec<u8> },
    /// Send `bytes` if that is possible at once, and close the link.
    Close { peer: usize, bytes: Vec<u8> },
}

#[derive(Debug)]
struct Link {
    heard: Option<Duration>,
    opened: Duration,
    knows_of_failure: bool,
}

/// Why a peer is no longer there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Absence {
    Left,
    /// Its link closed, or it refused a new one.
    Dead,
    /// It may be running still, beyond a cut in the network.
    Silent,
}

/// The control logic of one rank. Times are measured from any fixed moment.
#[derive(Debug)]
pub struct Member {
    rank: usize,
    size: usize,
    limits: Limits,
    now: Duration,
    next_beat: Duration,
    directory: Option<Table>,
    asked_for_directory: Option<usize>,
    links: BTreeMap<usize, Link>,
    absent: BTreeMap<usize, Absence>,
    /// Whether an all-gather has finished, which proves that every rank arrived.
    formed: bool,
    gather: Gather,
    suspicion: Option<(Error, Duration)>,
    failure: Option<Error>,
    /// A failure as peers are told of it. It waits here until the directory is known.
    news: Option<Error>,
    outputs: VecDeque<Output>,
}

impl Member {
    /// Rank `rank` of `size`, which cannot open links until it has the directory.
    pub fn new(rank: usize, size: usize, limits: Limits, now: Duration) -> Self {
        Self {
            rank,
            size,
            limits,
            now,
            next_beat: now,
            directory: None,
            asked_for_directory: None,
            links: BTreeMap::new(),
            absent: BTreeMap::new(),
            formed: false,
            gather: Gather::new(rank, size),
            suspicion: None,
            failure: None,
            news: None,
            outputs: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Every rank's card, once known.
    pub fn directory(&self) -> Option<&Table> {
        self.directory.as_ref()
    }

    /// The communicator's first failure.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether every neighbour has confirmed that it knows of the failure.
    pub fn has_told_everyone(&self) -> bool {
        self.links.values().all(|link| link.knows_of_failure)
    }

    /// Supplies every rank's card. It is enough that one rank is given them.
    pub fn set_directory(&mut self, cards: Table) {
        if self.directory.is_some() {
            return;
        }
        if cards.len() != self.size {
            let problem = format_args!("{} ranks met, not {}", cards.len(), self.size);
            return self.fail(Error::new(ErrorKind::Mismatch, problem, "give all the same size"));
        }
        self.directory = Some(cards);
        for distance in (0..usize::BITS).map(|k| 1 << k) {
            if distance >= self.size {
                break;
            }
            self.send((self.rank + distance) % self.size, &Message::Beat);
        }
        self.spread();
    }

    /// Starts an all-gather. The directory must be known, and the last all-gather taken.
    pub fn start_gather(&mut self, mine: Vec<u8>) {
        let messages = self.gather.start(mine);
        self.continue_gather(messages);
    }

    /// The result of the all-gather, once it is complete.
    pub fn take_gathered(&mut self) -> Option<Table> {
        self.gather.take().inspect(|_| self.formed = true)
    }

    /// The rank that an all-gather is waiting to hear from.
    pub fn awaited(&self) -> Option<usize> {
        self.gather.awaited()
    }

    /// Records a failure of this rank's own, and tells all others.
    pub fn fail(&mut self, error: Error) {
        let rank = self.rank;
        let news = match error.kind() {
            ErrorKind::Aborted => lost(rank, "aborted the communicator"),
            ErrorKind::PeerLost | ErrorKind::Mismatch if error.peer().is_some() => error.clone(),
            kind => {
                let problem = format_args!("rank {rank} failed: {}", error.problem());
                Error::new(kind, problem, error.remedy()).with_peer(error.peer().unwrap_or(rank))
            }
        };
        self.adopt(error, news);
    }

    /// Like [`fail`](Self::fail), for a transport's report that a peer is lost. That peer may only
    /// have passed on another's failure, so the verdict waits a moment for the true cause.
    pub fn suspect(&mut self, error: Error) {
        let blamed = error.peer().filter(|peer| *peer < self.size && *peer != self.rank);
        match blamed.filter(|_| error.kind() == ErrorKind::PeerLost) {
            _ if self.failure.is_some() || self.suspicion.is_some() => {}
            Some(peer) if self.absent.get(&peer) == Some(&Absence::Left) => {
                self.fail(left_early(peer));
            }
            Some(peer) => {
                self.suspicion = Some((error, self.now + INQUIRY));
                self.send(peer, &Message::Ping);
            }
            None => self.fail(error),
        }
    }

    /// Says goodbye. Nothing else may be called afterwards but [`output`](Self::output).
    pub fn leave(&mut self) {
        for peer in core::mem::take(&mut self.links).into_keys() {
            self.outputs.push_back(Output::Close { peer, bytes: Message::Goodbye.to_bytes() });
        }
    }

    /// Sets the time for the calls that follow.
    pub fn set_time(&mut self, now: Duration) {
        // A rank that was itself stopped, as when a whole job is suspended, cannot judge others.
        if now > self.next_beat + self.beat_interval() {
            for link in self.links.values_mut() {
                link.opened = now;
            }
            self.next_beat = now;
        }
        self.now = now;
    }

    /// Does what is due, and returns when to call again. Deliver waiting messages first.
    pub fn tick(&mut self) -> Duration {
        if let Some((error, _)) = self.suspicion.take_if(|(_, until)| *until <= self.now) {
            self.fail(error);
        }
        if self.now >= self.next_beat {
            self.next_beat = self.now + self.beat_interval();
            self.send_to_all(&Message::Beat);
        }
        let patience = self.limits.peer_timeout;
        let expiry = |link: &Link| link.opened.max(link.heard.unwrap_or_default()) + patience;
        while let Some((&peer, _)) = self.links.iter().find(|(_, link)| expiry(link) <= self.now) {
            self.lose(peer, Absence::Silent);
            let seconds = patience.as_secs_f64();
            let what = format_args!(
                "has been silent for {seconds} s (CCL_PEER_TIMEOUT): it is frozen or cut off"
            );
            self.fail(lost(peer, what));
        }
        let suspicion = self.suspicion.as_ref().map(|(_, until)| *until);
        self.links.values().map(expiry).chain(suspicion).fold(self.next_beat, Duration::min)
    }

    /// Handles a message from `peer`.
    pub fn receive(&mut self, peer: usize, bytes: &[u8]) {
        if peer >= self.size || peer == self.rank {
            return;
        }
        if self.absent.contains_key(&peer) {
            return self
                .outputs
                .push_back(Output::Close { peer, bytes: Message::Expelled.to_bytes() });
        }
        let is_new = !self.links.contains_key(&peer);
        self.link(peer).heard = Some(self.now);
        if is_new && let Some(error) = self.news.clone().filter(|_| self.directory.is_some()) {
            self.send(peer, &Message::Failure { error });
        }
        if Message::from_bytes(bytes).and_then(|message| self.handle(peer, message)).is_none() {
            let problem = format_args!("rank {peer} sent a malformed control message");
            let remedy = "use the same build of ccl on every rank";
            self.fail(Error::new(ErrorKind::Protocol, problem, remedy).with_peer(peer));
        }
        self.seek_directory();
    }

    /// Handles the end of the link to `peer`.
    pub fn closed(&mut self, peer: usize) {
        self.break_link(peer, Absence::Dead, lost(peer, "died: it was killed or crashed"));
    }

    /// Handles the failure to open a link to `peer`. `refused` says that its host answered.
    pub fn unreached(&mut self, peer: usize, refused: bool, reason: &dyn Display) {
        let problem =
            format_args!("rank {peer} died, or rank {} cannot reach it ({reason})", self.rank);
        let remedy = "check that it runs, and that NCCL_SOCKET_IFNAME names a shared network";
        let error = Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(peer);
        self.break_link(peer, if refused { Absence::Dead } else { Absence::Silent }, error);
    }

    fn break_link(&mut self, peer: usize, absence: Absence, error: Error) {
        let Some(link) = self.links.get(&peer) else { return };
        // A distant rank that never answered may have left in good order. Its neighbours know.
        let is_witness = !self.formed || link.heard.is_some() || self.is_neighbour(peer);
        self.lose(peer, absence);
        if is_witness {
            self.fail(error);
        }
        self.seek_directory();
    }

    /// Gives `None` for a message that no correct peer sends.
    fn handle(&mut self, peer: usize, message: Message) -> Option<()> {
        match message {
            Message::Beat => {}
            Message::Ping => self.send(peer, &Message::Pong),
            Message::Pong => {
                if let Some((error, _)) = self.take_suspicion_of(peer) {
                    self.fail(error);
                }
            }
            Message::WantDirectory => {
                self.send(peer, &Message::Directory { cards: self.directory.clone()? });
            }
            Message::Directory { cards } => self.set_directory(cards),
            Message::Blocks { number, blocks } => {
                let messages = self.gather.receive(peer, number, blocks)?;
                self.continue_gather(messages);
            }
            Message::Failure { error } => {
                self.link(peer).knows_of_failure = true;
                self.adopt(error.clone(), error);
            }
            Message::Goodbye => {
                self.lose(peer, Absence::Left);
                if self.take_suspicion_of(peer).is_some() {
                    self.fail(left_early(peer));
                }
                self.continue_gather(Vec::new());
            }
            Message::Expelled => {
                self.lose(peer, Absence::Silent);
                self.fail(lost(self.rank, "was silent for so long that the others gave it up"));
            }
        }
        Some(())
    }

    fn take_suspicion_of(&mut self, peer: usize) -> Option<(Error, Duration)> {
        self.suspicion.take_if(|(error, _)| error.peer() == Some(peer))
    }

    fn continue_gather(&mut self, messages: Vec<(usize, Message)>) {
        for (peer, message) in messages {
            self.send(peer, &message);
        }
        if let Some(peer) = self.gather.awaited().filter(|peer| self.absent.contains_key(peer)) {
            self.fail(left_early(peer));
        }
    }

    /// Only a rank that has the directory opens links, so any neighbour can supply it.
    fn seek_directory(&mut self) {
        let asked = self.asked_for_directory.is_some_and(|peer| self.links.contains_key(&peer));
        if self.directory.is_none() && !asked {
            self.asked_for_directory = self.links.keys().next().copied();
            if let Some(peer) = self.asked_for_directory {
                self.send(peer, &Message::WantDirectory);
            }
        }
    }

    fn adopt(&mut self, error: Error, news: Error) {
        if self.failure.is_none() {
            (self.failure, self.news, self.suspicion) = (Some(error), Some(news), None);
            self.spread();
        }
    }

    fn spread(&mut self) {
        if let Some(error) = self.news.clone().filter(|_| self.directory.is_some()) {
            self.send_to_all(&Message::Failure { error });
        }
    }

    fn lose(&mut self, peer: usize, absence: Absence) {
        self.absent.insert(peer, absence);
        self.links.remove(&peer);
        let last = if absence == Absence::Silent { Message::Expelled } else { Message::Beat };
        self.outputs.push_back(Output::Close { peer, bytes: last.to_bytes() });
    }

    fn link(&mut self, peer: usize) -> &mut Link {
        let opened = self.now;
        self.links.entry(peer).or_insert(Link { heard: None, opened, knows_of_failure: false })
    }

    fn send(&mut self, peer: usize, message: &Message) {
        if !self.absent.contains_key(&peer) {
            self.link(peer);
            self.outputs.push_back(Output::Send { peer, bytes: message.to_bytes() });
        }
    }

    fn send_to_all(&mut self, message: &Message) {
        let bytes = message.to_bytes();
        let sends = self.links.keys().map(|&peer| Output::Send { peer, bytes: bytes.clone() });
        self.outputs.extend(sends);
    }

    fn is_neighbour(&self, peer: usize) -> bool {
        let distance = self.rank.abs_diff(peer);
        distance.is_power_of_two() || (self.size - distance).is_power_of_two()
    }

    fn beat_interval(&self) -> Duration {
        self.limits.peer_timeout / BEATS_PER_TIMEOUT
    }
}

fn lost(peer: usize, what: impl Display) -> Error {
    Error::new(ErrorKind::PeerLost, format_args!("rank {peer} {what}"), RECOVER).with_peer(peer)
}

fn left_early(peer: usize) -> Error {
    lost(peer, "exited or destroyed its communicator while others still needed it")
}
