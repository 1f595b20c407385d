//! The control channel: real [`Member`]s, on connections that behave as TCP's do.
//!
//! A connection is ordered, opens with a handshake, and is refused once its listener has closed.
//! Two ranks that connect to each other at once get two, which are not ordered with each other.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::take;
use core::time::Duration;

use super::world::{Event, PEER_TIMEOUT, World};
use crate::control::{Limits, Member, Output};
use crate::types::Health;

const CLIENT: usize = 0;
const LISTENER: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Signal {
    Connect,
    Accept,
    Refusal,
    Frame,
    Close,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub connection: usize,
    /// The end that it goes to.
    end: usize,
    signal: Signal,
}

/// Each array is indexed by end.
#[derive(Default)]
pub struct Connection {
    pub nodes: [usize; 2],
    /// The frames that each end has yet to read.
    frames: [VecDeque<Vec<u8>>; 2],
    last_arrival: [Duration; 2],
    is_accepted: bool,
}

/// One process's part in one communicator. Its peer info is its number.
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
    /// Its open connections, each with its own end.
    ends: BTreeMap<usize, usize>,
    /// The connections to each peer. The first is used for sending.
    routes: BTreeMap<usize, Vec<usize>>,
    inbox: VecDeque<Packet>,
    next_turn: Option<Duration>,
}

pub fn peer_info(node: usize) -> Vec<u8> {
    (node as u32).to_le_bytes().into()
}

pub fn node_of(peer_info: &[u8]) -> usize {
    u32::from_le_bytes(*peer_info.first_chunk().expect("peer info is not altered")) as usize
}

impl World {
    /// A listener, whose incoming connections wait until it is started.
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
        let is_open = |(connection, end): (&usize, &usize)| {
            *end == LISTENER || self.connections[*connection].is_accepted
        };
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
        for (connection, end) in take(&mut self.nodes[node].ends) {
            self.emit(connection, 1 - end, Signal::Close);
        }
        take(&mut self.nodes[node].inbox).into_iter().for_each(|it| self.deliver_on_connection(it));
        self.close_wires(node);
    }

    /// A crash may come between any two writes.
    pub(super) fn lose_last_frames(&mut self, node: usize) {
        for (&connection, &end) in &self.nodes[node].ends {
            let unread = &mut self.connections[connection].frames[1 - end];
            unread.truncate(self.random.below(unread.len() + 1));
        }
    }

    pub(super) fn deliver_on_connection(&mut self, packet: Packet) {
        let node = self.connections[packet.connection].nodes[packet.end];
        if !self.nodes[node].is_closed {
            self.nodes[node].inbox.push_back(packet);
            let time = self.soon();
            self.plan_turn(node, time);
        } else if packet.signal == Signal::Connect {
            self.emit(packet.connection, CLIENT, Signal::Refusal);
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

    fn emit(&mut self, connection: usize, end: usize, signal: Signal) {
        let time = self.arrival(self.connections[connection].last_arrival[end]);
        self.connections[connection].last_arrival[end] = time;
        self.schedule(time, Event::Connection(Packet { connection, end, signal }));
    }

    fn read(
        &mut self,
        node: usize,
        Packet { connection, end, signal }: Packet,
        member: &mut Member,
    ) {
        let other = self.connections[connection].nodes[1 - end];
        let peer = self.nodes[other].rank;
        let Node { ends, routes, bytes_received, .. } = &mut self.nodes[node];
        match signal {
            Signal::Connect => {
                ends.insert(connection, end);
                self.emit(connection, CLIENT, Signal::Accept);
            }
            _ if !ends.contains_key(&connection) => {}
            Signal::Accept => {
                self.connections[connection].is_accepted = true;
                let queued = self.connections[connection].frames[LISTENER].len();
                (0..queued).for_each(|_| self.emit(connection, LISTENER, Signal::Frame));
            }
            Signal::Frame => {
                let Some(frame) = self.connections[connection].frames[end].pop_front() else {
                    return;
                };
                *bytes_received += frame.len();
                let peer = route_of(routes, connection).unwrap_or_else(|| {
                    routes.entry(peer).or_default().push(connection);
                    peer
                });
                self.note(format_args!("    node {node} reads from node {other}: {frame:?}"));
                member.receive(peer, &frame);
            }
            Signal::Refusal | Signal::Close => {
                ends.remove(&connection);
                let Some(peer) = route_of(routes, connection) else { return };
                let connections = routes.entry(peer).or_default();
                connections.retain(|other| *other != connection);
                match signal {
                    _ if !connections.is_empty() => {}
                    Signal::Refusal => {
                        member.unreached(peer, true, &"refused", "check that it runs")
                    }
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
                    let connection = self.connection_to(node, peer, member);
                    self.write(node, connection, bytes);
                }
                Output::Close { peer, bytes } => {
                    for connection in self.nodes[node].routes.remove(&peer).unwrap_or_default() {
                        let end = self.write(node, connection, bytes.clone());
                        self.nodes[node].ends.remove(&connection);
                        self.emit(connection, 1 - end, Signal::Close);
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
    fn write(&mut self, node: usize, connection: usize, frame: Vec<u8>) -> usize {
        let end = self.nodes[node].ends[&connection];
        self.nodes[node].frames_sent += 1;
        self.connections[connection].frames[1 - end].push_back(frame);
        if self.connections[connection].is_accepted {
            self.emit(connection, 1 - end, Signal::Frame);
        }
        end
    }

    fn connection_to(&mut self, node: usize, peer: usize, member: &Member) -> usize {
        if let Some(connection) =
            self.nodes[node].routes.get(&peer).and_then(|connections| connections.first())
        {
            return *connection;
        }
        let connection = self.connections.len();
        let listener = member.directory().map(|peer_infos| node_of(&peer_infos[peer]));
        self.connections
            .push(Connection { nodes: [node, listener.unwrap_or(node)], ..Connection::default() });
        self.nodes[node].ends.insert(connection, CLIENT);
        self.nodes[node].routes.entry(peer).or_default().push(connection);
        match listener {
            Some(_) => self.emit(connection, LISTENER, Signal::Connect),
            None => self.emit(connection, CLIENT, Signal::Refusal),
        }
        connection
    }
}

fn route_of(routes: &BTreeMap<usize, Vec<usize>>, connection: usize) -> Option<usize> {
    routes.iter().find(|(_, connections)| connections.contains(&connection)).map(|(peer, _)| *peer)
}
