//! The control channel: real [`Member`]s, on connections that behave as TCP's do.
//!
//! A connection is ordered, opens with a handshake, and is refused once its listener has closed.
//! Two ranks that connect to each other at once get two, which are not ordered with each other.
//! A reset loses any of the frames that are on their way.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::take;
use core::time::Duration;

use super::fault::Blockage;
use super::world::{Event, PEER_TIMEOUT, World};
use crate::control::{Limits, Member, Output, Refusal, Sessions, Sockets};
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
    /// An error from the end's own kernel.
    Error,
    /// A firewall's answer to a dial, which looks like a refusal.
    Rejection,
    /// The other end has closed with input unread.
    Reset,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub connection: usize,
    /// The end that it goes to.
    end: usize,
    signal: Signal,
}

impl Packet {
    pub fn crosses_network(&self) -> bool {
        !matches!(self.signal, Signal::Error | Signal::Rejection)
    }
}

/// Each array is indexed by end.
#[derive(Default)]
pub struct Connection {
    pub nodes: [usize; 2],
    /// The frames that each end has yet to read.
    frames: [VecDeque<Vec<u8>>; 2],
    last_arrival: [Duration; 2],
    is_broken: bool,
    /// Whether it waits to retransmit, though the network is whole again.
    pub is_backing_off: bool,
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
    sessions: Sessions,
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
        let mut sessions = take(&mut self.nodes[node].sessions);
        let sockets = &mut NodeSockets { world: self, node };
        sockets.carry_out(&mut sessions, &mut member);
        while let Some(packet) = sockets.world.nodes[node].inbox.pop_front() {
            sockets.read(packet, &mut sessions, &mut member);
            sockets.carry_out(&mut sessions, &mut member);
        }
        let mut next_turn = member.tick();
        while sockets.carry_out(&mut sessions, &mut member) {
            next_turn = member.tick();
        }
        let next_turn = sessions.tick(&member, sockets).map_or(next_turn, |it| it.min(next_turn));
        self.nodes[node].sessions = sessions;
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
        self.nodes[node].sessions.is_flushed()
    }

    pub(super) fn leave(&mut self, node: usize) {
        if let Some(mut member) = self.nodes[node].member.take() {
            self.note(format_args!("node {node} leaves"));
            member.set_time(self.now);
            if let (None, Err(error)) = (member.failure(), self.nodes[node].health.check()) {
                member.fail(error);
            }
            self.faults.note_goodbye(self.now);
            let mut sessions = take(&mut self.nodes[node].sessions);
            sessions.leave(&mut member, &mut NodeSockets { world: self, node });
        }
        self.close_node(node);
    }

    pub(super) fn close_node(&mut self, node: usize) {
        if core::mem::replace(&mut self.nodes[node].is_closed, true) {
            return;
        }
        self.nodes[node].member = None;
        for (connection, end) in take(&mut self.nodes[node].ends) {
            let is_read = self.connections[connection].frames[end].is_empty();
            self.emit(connection, 1 - end, if is_read { Signal::Close } else { Signal::Reset });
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

    /// The connections that are open or opening, between ranks that have not left.
    pub(super) fn live_connections(&self) -> Vec<usize> {
        let ends = self.nodes.iter().flat_map(|node| &node.ends);
        let dialled = ends.filter(|(_, end)| **end == CLIENT).map(|(connection, _)| *connection);
        let is_live = |it: &usize| !self.nodes[self.connections[*it].nodes[LISTENER]].is_closed;
        dialled.filter(is_live).collect()
    }

    pub(super) fn break_connection(&mut self, connection: usize) {
        self.connections[connection].is_broken = true;
        for end in [CLIENT, LISTENER] {
            let unread = &mut self.connections[connection].frames[end];
            unread.truncate(self.random.below(unread.len() + 1));
            self.emit(connection, end, Signal::Error);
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
}

/// One node's view of the connections.
struct NodeSockets<'a> {
    world: &'a mut World,
    node: usize,
}

impl NodeSockets<'_> {
    fn read(&mut self, packet: Packet, sessions: &mut Sessions, member: &mut Member) {
        let (Packet { connection, end, signal }, node) = (packet, self.node);
        let (id, world) = (connection as u64, &mut *self.world);
        let other = world.connections[connection].nodes[1 - end];
        match signal {
            Signal::Connect if world.connections[connection].is_broken => {}
            Signal::Connect => {
                world.nodes[node].ends.insert(connection, end);
                world.emit(connection, CLIENT, Signal::Accept);
            }
            _ if !world.nodes[node].ends.contains_key(&connection) => {}
            Signal::Accept => {
                let sent = world.nodes[node].frames_sent;
                sessions.opened(id, member, self);
                // The greeting is part of opening a connection.
                let now_sent = &mut self.world.nodes[node].frames_sent;
                *now_sent = now_sent.saturating_sub(1).max(sent);
            }
            Signal::Frame => {
                let Some(frame) = world.connections[connection].frames[end].pop_front() else {
                    return;
                };
                world.nodes[node].bytes_received += frame.len();
                world.note(format_args!("    node {node} reads from node {other}: {frame:?}"));
                sessions.receive(id, &frame, member, self);
            }
            Signal::Refusal | Signal::Rejection | Signal::Close | Signal::Reset | Signal::Error => {
                world.nodes[node].ends.remove(&connection);
                world.note(format_args!("    node {node} has a {signal:?} from node {other}"));
                match signal {
                    Signal::Refusal | Signal::Rejection => {
                        let is_local = !world.are_apart([node, other]);
                        let refusal = Refusal { is_local, reason: &"refused", remedy: "start it" };
                        sessions.unreached(id, Some(refusal), member, self);
                    }
                    _ => sessions.closed(id, signal == Signal::Close, self),
                }
            }
        }
    }

    /// Returns whether the member has been called, and so needs a tick.
    fn carry_out(&mut self, sessions: &mut Sessions, member: &mut Member) -> bool {
        let mut was_called = false;
        while let Some(output) = sessions.output(member, self) {
            match output {
                Output::Send { .. } | Output::Close { .. } => unreachable!("sessions take these"),
                Output::Warn { text } => self.world.note(format_args!("warning: {text}")),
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
}

impl Sockets for NodeSockets<'_> {
    fn dial(&mut self, _: usize, peer_info: &[u8]) -> u64 {
        let (world, nodes) = (&mut *self.world, [self.node, node_of(peer_info)]);
        let connection = world.connections.len();
        world.connections.push(Connection { nodes, ..Connection::default() });
        world.nodes[self.node].ends.insert(connection, CLIENT);
        match world.faults.blockage {
            _ if !world.is_partitioned(nodes) => world.emit(connection, LISTENER, Signal::Connect),
            Blockage::Drops => world.emit(connection, LISTENER, Signal::Connect),
            Blockage::Rejects if world.are_apart(nodes) => {
                world.emit(connection, CLIENT, Signal::Rejection)
            }
            _ => world.emit(connection, CLIENT, Signal::Error),
        }
        connection as u64
    }

    fn send(&mut self, connection: u64, frame: &[u8]) {
        let (world, connection) = (&mut *self.world, connection as usize);
        let other_end = 1 - world.nodes[self.node].ends[&connection];
        world.nodes[self.node].frames_sent += 1;
        if !world.connections[connection].is_broken {
            world.connections[connection].frames[other_end].push_back(frame.into());
            world.emit(connection, other_end, Signal::Frame);
        }
    }

    fn is_remote(&self, peer: usize) -> bool {
        let world = &*self.world;
        let mut ends = world.nodes[self.node].ends.iter();
        ends.any(|(connection, end)| {
            let nodes = world.connections[*connection].nodes;
            world.nodes[nodes[1 - end]].rank == peer && world.are_apart(nodes)
        })
    }

    fn close(&mut self, connection: u64) {
        if let Some(end) = self.world.nodes[self.node].ends.remove(&(connection as usize)) {
            self.world.emit(connection as usize, 1 - end, Signal::Close);
        }
    }
}
