//! Carries a [`Member`]'s messages over the lines of a [`Hub`].

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ccl_core::control::{Limits, Member, Output};

use super::Setup;
use super::contact::Contact;
use super::door::Door;
use super::hub::{Attempts, Event, Hub, Line};
use super::key::Key;
use super::status::StatusPort;
use crate::sys::LocalAddress;

/// Starts a caller's first frame, which gives its rank.
const INTRODUCTION: u8 = 0xff;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time as members are told it.
pub(super) fn clock() -> Duration {
    ORIGIN.elapsed()
}

/// Distant times move onto a grid, so that many idle communicators share a wake-up.
fn instant(time: Duration) -> Instant {
    const GRID_MILLIS: u64 = 50;
    let on_grid =
        Duration::from_millis((time.as_millis() as u64 + 1).next_multiple_of(GRID_MILLIS));
    let is_distant = time > clock() + Duration::from_millis(5 * GRID_MILLIS);
    *ORIGIN + if is_distant { on_grid } else { time }
}

/// How a question put to a listener outside the overlay ended.
pub(super) enum Reply {
    Answered(Vec<u8>),
    HungUp,
    Unreached(Attempts),
}

pub(super) struct State {
    pub member: Member,
    pub hub: Hub,
    /// The line on which set-up has asked a question, and the reply once it has come.
    pub question: Option<(Line, Option<Reply>)>,
    /// Until set-up is over, running out of descriptors is a failure and not a delay.
    pub setting_up: bool,
    pub status: Option<StatusPort>,
    /// What the member asks for that must be done without this state's lock.
    pub errands: Vec<Output>,
    pub next_turn: Instant,
    pub has_left: bool,
    pub key: Key,
    rank: usize,
    addresses: Vec<LocalAddress>,
    /// The first is used for sending. There are two when both ends called at once.
    lines: BTreeMap<usize, Vec<Line>>,
    peers: BTreeMap<Line, usize>,
}

impl State {
    pub fn new(door: Door, (rank, size): (usize, usize), setup: &Setup) -> Self {
        let settings = &setup.settings;
        let mut limits = Limits::new(settings.peer_timeout);
        (limits.late_warning, limits.timeout) = (settings.late_warning, settings.timeout);
        Self {
            member: Member::new(rank, size, limits, door.promised_at),
            hub: door.hub,
            question: None,
            setting_up: true,
            status: None,
            errands: Vec::new(),
            next_turn: Instant::now(),
            has_left: false,
            rank,
            key: door.key,
            addresses: setup.addresses.clone(),
            lines: BTreeMap::new(),
            peers: BTreeMap::new(),
        }
    }

    /// Says goodbye and closes every socket, without waiting.
    pub fn leave(&mut self) {
        self.member.leave();
        self.carry_out();
        self.hub.close_all();
        (self.status, self.has_left) = (None, true);
    }

    /// Calls the listener on `card`.
    pub fn dial(&mut self, card: &[u8]) -> Line {
        let Some(mut card) = Contact::decode(card) else { return self.hub.dial(self.key, &[]) };
        let is_near = |ip| self.addresses.iter().any(|own| own.is_near(ip) && !own.is_bridge());
        card.addresses.sort_by_key(|address| !is_near(address.ip()));
        self.hub.dial(card.card_key(&self.key), &card.addresses)
    }

    pub fn advance(&mut self) {
        if self.has_left {
            return;
        }
        self.carry_out();
        // A line may end before another to the same peer has been read for the first time.
        let mut events = self.hub.poll();
        events.sort_by_key(|event| !matches!(event, Event::Frame(..)));
        for event in events {
            self.handle(event);
            self.carry_out();
        }
        let tick = instant(self.member.tick());
        self.carry_out();
        if let Some((port, text)) = self.status.as_mut().zip(self.member.take_status()) {
            port.answer(&text);
        }
        self.next_turn = self.hub.deadline().map_or(tick, |deadline| deadline.min(tick));
    }

    fn handle(&mut self, event: Event) {
        let (line, reply) = match event {
            Event::Frame(line, frame) => (line, Reply::Answered(frame)),
            Event::Closed(line) => (line, Reply::HungUp),
            Event::Unreached(line, attempts) => (line, Reply::Unreached(attempts)),
            Event::Starved(error) if self.setting_up => return self.member.fail(error),
            Event::Starved(_) => return,
            Event::Knock => {
                if self.status.as_mut().is_some_and(StatusPort::admit) {
                    self.member.start_status();
                }
                return;
            }
        };
        if let Some((_, slot)) = self.question.as_mut().filter(|(asked, _)| *asked == line) {
            slot.get_or_insert(reply);
            return self.hub.close(line);
        }
        match (self.peers.get(&line), reply) {
            (Some(&peer), Reply::Answered(frame)) => self.member.receive(peer, &frame),
            (Some(&peer), ending) => {
                self.peers.remove(&line);
                let lines = self.lines.entry(peer).or_default();
                lines.retain(|other| *other != line);
                match ending {
                    _ if !lines.is_empty() => {}
                    Reply::Unreached(attempts) => {
                        self.member.unreached(peer, attempts.were_refused(), &attempts);
                    }
                    _ => self.member.closed(peer),
                }
            }
            (None, Reply::Answered(frame)) => match frame[..] {
                [INTRODUCTION, a, b, c, d] => {
                    self.attach(line, u32::from_le_bytes([a, b, c, d]) as usize);
                }
                _ => self.hub.close(line),
            },
            (None, _) => {}
        }
    }

    fn attach(&mut self, line: Line, peer: usize) {
        self.peers.insert(line, peer);
        self.lines.entry(peer).or_default().push(line);
    }

    fn carry_out(&mut self) {
        while let Some(output) = self.member.output() {
            match output {
                Output::Send { peer, bytes } => {
                    let line = self.line_to(peer);
                    self.hub.send(line, &bytes);
                }
                Output::Close { peer, bytes } => {
                    for line in self.lines.remove(&peer).unwrap_or_default() {
                        self.hub.send(line, &bytes);
                        self.hub.close(line);
                        self.peers.remove(&line);
                    }
                }
                errand => self.errands.push(errand),
            }
        }
    }

    fn line_to(&mut self, peer: usize) -> Line {
        if let Some(line) = self.lines.get(&peer).and_then(|lines| lines.first()) {
            return *line;
        }
        let card = self.member.directory().and_then(|cards| cards.get(peer)).cloned();
        let line = self.dial(&card.unwrap_or_default());
        self.hub.send(line, &[&[INTRODUCTION][..], &(self.rank as u32).to_le_bytes()].concat());
        self.attach(line, peer);
        line
    }
}
