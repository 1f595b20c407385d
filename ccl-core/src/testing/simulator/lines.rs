//! The control channel: real [`Member`]s, on connections that behave as TCP's do.
//!
//! A line is ordered, opens with a handshake, and is refused once its listener has gone. Two ranks
//! that call each other at once have two lines, which are not ordered with each other.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::take;
use core::time::Duration;

use super::world::{Event, PEER_TIMEOUT, World};
use crate::control::{Limits, Member, Output};
use crate::types::Health;

const CALLER: usize = 0;
const LISTENER: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Signal {
    Call,
    Welcome,
    Refusal,
    Frame,
    HangUp,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub line: usize,
    /// The end that it goes to.
    end: usize,
    signal: Signal,
}

/// Each array is indexed by end.
#[derive(Default)]
pub struct Line {
    pub nodes: [usize; 2],
    /// The frames that each end has yet to read.
    frames: [VecDeque<Vec<u8>>; 2],
    last_arrival: [Duration; 2],
    is_welcomed: bool,
}

/// One process's part in one communicator. Its card is its number.
#[derive(Default)]
pub struct Node {
    pub process: usize,
    pub rank: usize,
    pub health: Arc<Health>,
    /// `None` until it knows its rank, during a turn, and once it is closed.
    pub member: Option<Box<Member>>,
    pub is_closed: bool,
    pub frames_sent: usize,
    pub bytes_received: usize,
    /// Its open lines, each with its own end.
    ends: BTreeMap<usize, usize>,
    /// The lines to each peer. The first is used for sending.
    routes: BTreeMap<usize, Vec<usize>>,
    inbox: VecDeque<Packet>,
    next_turn: Option<Duration>,
}

pub fn peer_info(node: usize) -> Vec<u8> {
    (node as u32).to_le_bytes().into()
}

pub fn node_on(peer_info: &[u8]) -> usize {
    u32::from_le_bytes(*peer_info.first_chunk().expect("cards are not altered")) as usize
}

impl World {
    /// A listener, whose callers wait until it is started.
    pub(super) fn open_node(&mut self, process: usize) -> usize {
        self.processes[process].nodes.push(self.nodes.len());
        self.nodes.push(Node { process, ..Node::default() });
        self.nodes.len() - 1
    }

    pub(super) fn start_node(
        &mut self,
        node: usize,
        rank: usize,
        size: usize,
        since: Option<Duration>,
    ) {
        let member = Member::new(rank, size, Limits::new(PEER_TIMEOUT), since.unwrap_or(self.now));
        (self.nodes[node].rank, self.nodes[node].member) = (rank, Some(Box::new(member)));
        self.act(node, |_| ());
    }

    /// Runs `action` and all that follows from it, unless the node is closed.
    pub(super) fn act<T>(
        &mut self,
        node: usize,
        action: impl FnOnce(&mut Member) -> T,
    ) -> Option<T> {
        let mut member = self.nodes[node].member.take()?;
        let health = self.nodes[node].health.clone();
        member.set_time(self.now);
        if let (None, Err(error)) = (member.failure(), health.check()) {
            member.fail(error);
        }
        let result = action(&mut member);
        self.carry_out(node, &mut member);
        while let Some(packet) = self.nodes[node].inbox.pop_front() {
            self.read(node, packet, &mut member);
            self.carry_out(node, &mut member);
        }
        let mut next_turn = member.tick();
        while self.carry_out(node, &mut member) {
            next_turn = member.tick();
        }
        self.plan_turn(node, next_turn);
        if let (Some(error), Ok(())) = (member.failure(), health.check()) {
            let Node { process, rank, .. } = self.nodes[node];
            self.note(format_args!("node {node} (process {process}, rank {rank}) fails: {error}"));
            health.fail(error.clone());
        }
        self.nodes[node].member = Some(member);
        Some(result)
    }

    /// Whether all that the node has sent would outlive it.
    pub(super) fn is_flushed(&self, node: usize) -> bool {
        let is_open =
            |(line, end): (&usize, &usize)| *end == LISTENER || self.lines[*line].is_welcomed;
        self.nodes[node].ends.iter().all(is_open)
    }

    pub(super) fn leave(&mut self, node: usize) {
        if let Some(mut member) = self.nodes[node].member.take() {
            self.note(format_args!("node {node} leaves"));
            member.set_time(self.now);
            if let (None, Err(error)) = (member.failure(), self.nodes[node].health.check()) {
                member.fail(error);
            }
            member.leave();
            self.carry_out(node, &mut member);
        }
        self.close_node(node);
    }

    pub(super) fn close_node(&mut self, node: usize) {
        if core::mem::replace(&mut self.nodes[node].is_closed, true) {
            return;
        }
        self.nodes[node].member = None;
        for (line, end) in take(&mut self.nodes[node].ends) {
            self.emit(line, 1 - end, Signal::HangUp);
        }
        take(&mut self.nodes[node].inbox).into_iter().for_each(|it| self.deliver_on_line(it));
        self.close_wires(node);
    }

    /// A crash may come between any two writes.
    pub(super) fn lose_last_frames(&mut self, node: usize) {
        for (&line, &end) in &self.nodes[node].ends {
            let unread = &mut self.lines[line].frames[1 - end];
            unread.truncate(self.random.below(unread.len() + 1));
        }
    }

    pub(super) fn deliver_on_line(&mut self, packet: Packet) {
        let node = self.lines[packet.line].nodes[packet.end];
        if !self.nodes[node].is_closed {
            self.nodes[node].inbox.push_back(packet);
            let time = self.soon();
            self.plan_turn(node, time);
        } else if packet.signal == Signal::Call {
            self.emit(packet.line, CALLER, Signal::Refusal);
        }
    }

    pub(super) fn take_turn(&mut self, node: usize, planned: Duration) {
        if self.nodes[node].next_turn.take_if(|time| *time == planned).is_some() {
            self.act(node, |_| ());
            self.wake(self.nodes[node].process);
        }
    }

    fn plan_turn(&mut self, node: usize, time: Duration) {
        if self.nodes[node].next_turn.is_none_or(|planned| time < planned) {
            self.nodes[node].next_turn = Some(time);
            self.schedule(time, Event::Turn { node });
        }
    }

    fn emit(&mut self, line: usize, end: usize, signal: Signal) {
        let time = self.arrival(self.lines[line].last_arrival[end]);
        self.lines[line].last_arrival[end] = time;
        self.schedule(time, Event::Line(Packet { line, end, signal }));
    }

    fn read(&mut self, node: usize, Packet { line, end, signal }: Packet, member: &mut Member) {
        let other = self.lines[line].nodes[1 - end];
        let peer = self.nodes[other].rank;
        let Node { ends, routes, bytes_received, .. } = &mut self.nodes[node];
        match signal {
            Signal::Call => {
                ends.insert(line, end);
                self.emit(line, CALLER, Signal::Welcome);
            }
            _ if !ends.contains_key(&line) => {}
            Signal::Welcome => {
                self.lines[line].is_welcomed = true;
                let queued = self.lines[line].frames[LISTENER].len();
                (0..queued).for_each(|_| self.emit(line, LISTENER, Signal::Frame));
            }
            Signal::Frame => {
                let Some(frame) = self.lines[line].frames[end].pop_front() else { return };
                *bytes_received += frame.len();
                let peer = route_of(routes, line).unwrap_or_else(|| {
                    routes.entry(peer).or_default().push(line);
                    peer
                });
                self.note(format_args!("    node {node} reads from node {other}: {frame:?}"));
                member.receive(peer, &frame);
            }
            Signal::Refusal | Signal::HangUp => {
                ends.remove(&line);
                let Some(peer) = route_of(routes, line) else { return };
                let lines = routes.entry(peer).or_default();
                lines.retain(|other| *other != line);
                match signal {
                    _ if !lines.is_empty() => {}
                    Signal::Refusal => member.unreached(peer, true, &"refused"),
                    _ => member.closed(peer),
                }
                self.note(format_args!("    node {node} has a {signal:?} from node {other}"));
            }
        }
    }

    /// Returns whether the member has been called, and so needs a tick.
    fn carry_out(&mut self, node: usize, member: &mut Member) -> bool {
        let mut was_called = false;
        while let Some(output) = member.output() {
            match output {
                Output::Send { peer, bytes } => {
                    let line = self.line_to(node, peer, member);
                    self.write(node, line, bytes);
                }
                Output::Close { peer, bytes } => {
                    for line in self.nodes[node].routes.remove(&peer).unwrap_or_default() {
                        let end = self.write(node, line, bytes.clone());
                        self.nodes[node].ends.remove(&line);
                        self.emit(line, 1 - end, Signal::HangUp);
                    }
                }
                Output::Warn { text } => self.note(format_args!("warning: {text}")),
                Output::Chase(chase) => {
                    was_called = true;
                    if !member.chase(&chase, true) {
                        member.resume(chase);
                    }
                }
            }
        }
        was_called
    }

    /// Returns the writer's end.
    fn write(&mut self, node: usize, line: usize, frame: Vec<u8>) -> usize {
        let end = self.nodes[node].ends[&line];
        self.nodes[node].frames_sent += 1;
        self.lines[line].frames[1 - end].push_back(frame);
        if self.lines[line].is_welcomed {
            self.emit(line, 1 - end, Signal::Frame);
        }
        end
    }

    fn line_to(&mut self, node: usize, peer: usize, member: &Member) -> usize {
        if let Some(line) = self.nodes[node].routes.get(&peer).and_then(|lines| lines.first()) {
            return *line;
        }
        let line = self.lines.len();
        let listener = member.directory().map(|peer_infos| node_on(&peer_infos[peer]));
        self.lines.push(Line { nodes: [node, listener.unwrap_or(node)], ..Line::default() });
        self.nodes[node].ends.insert(line, CALLER);
        self.nodes[node].routes.entry(peer).or_default().push(line);
        match listener {
            Some(_) => self.emit(line, LISTENER, Signal::Call),
            None => self.emit(line, CALLER, Signal::Refusal),
        }
        line
    }
}

fn route_of(routes: &BTreeMap<usize, Vec<usize>>, line: usize) -> Option<usize> {
    routes.iter().find(|(_, lines)| lines.contains(&line)).map(|(peer, _)| *peer)
}
