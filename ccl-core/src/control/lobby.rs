//! The lobby: where processes wait to be admitted to an elastic job that is already running.
//!
//! It is part of the job's root. Members and waiting processes each hold a connection to it, so a
//! death shows at once. It keeps nothing that they cannot tell its successor.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::time::Duration;

use super::wire::{Wire, wire_enum};
use super::{PROTOCOL_VERSION, Table};
use crate::types::MAX_RANKS;

/// Stands where a check-in has its protocol version.
const MARK: u32 = u32::MAX;
/// A waiting process that has not answered a roll call by then is left out.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// Well above the peer info of a host that listens on all the addresses that it may.
const MAX_PEER_INFO_BYTES: usize = 4096;

/// A message to or from a [`Lobby`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LobbyMessage {
    /// From a member of the running job.
    Attend,
    /// From a process that wants to be admitted.
    Wait {
        /// The rank that it was started as, by which newcomers are ordered.
        rank: usize,
    },
    /// From either, to show that it is alive. It is answered with the status.
    Heartbeat,
    /// From the lobby.
    Status {
        /// Whether a member attends.
        is_running: bool,
        /// The processes that wait.
        waiting: usize,
    },
    /// From the member that leads an admission.
    Admit {
        /// The job's key, masked.
        key: u128,
        /// The members' peer info.
        members: Table,
        /// Admits exactly so many processes or none, and otherwise all.
        count: Option<usize>,
    },
    /// From the lobby, to the processes that are about to be admitted.
    RollCall,
    /// The answer to a roll call.
    Present {
        /// How to reach that process.
        peer_info: Vec<u8>,
    },
    /// From the lobby, to the leading member and to those that are admitted.
    Admitted {
        /// As in `Admit`.
        key: u128,
        /// The peer info of the members, and then of the newcomers.
        directory: Table,
    },
    /// From the lobby, as the member that runs it leaves the job in order.
    Closing,
}

wire_enum!(LobbyMessage {
    0 => Attend {},
    1 => Wait { rank },
    2 => Heartbeat {},
    3 => Status { is_running, waiting },
    4 => Admit { key, members, count },
    5 => RollCall {},
    6 => Present { peer_info },
    7 => Admitted { key, directory },
    8 => Closing {},
});

impl LobbyMessage {
    /// Whether `frame` is for a lobby and not for a roster, in any version of the protocol.
    pub fn is_marked(mut frame: &[u8]) -> bool {
        u32::take(&mut frame) == Some(MARK)
    }

    /// The frame that carries it.
    pub fn encode(&self) -> Vec<u8> {
        [(MARK, PROTOCOL_VERSION).to_bytes(), self.to_bytes()].concat()
    }

    /// Reads a frame.
    pub fn decode(frame: &[u8]) -> Option<Self> {
        Self::from_bytes(frame.strip_prefix(&(MARK, PROTOCOL_VERSION).to_bytes()[..])?)
    }
}

fn is_peer_info(bytes: &[u8]) -> bool {
    (1..=MAX_PEER_INFO_BYTES).contains(&bytes.len())
}

#[derive(Debug, PartialEq, Eq)]
enum Role {
    Member,
    Waiting { rank: usize },
    Called,
}

#[derive(Debug)]
struct Client {
    role: Role,
    heard: Duration,
}

#[derive(Debug)]
struct Admission {
    leader: u64,
    key: u128,
    members: Table,
    count: Option<usize>,
    deadline: Duration,
    /// The connections that were called, in order of rank, with their answers.
    called: Vec<(u64, Option<Vec<u8>>)>,
}

/// One root's lobby. Connections are known by numbers. It has no timer, since heartbeats drive it.
#[derive(Debug)]
pub struct Lobby {
    peer_timeout: Duration,
    clients: BTreeMap<u64, Client>,
    admission: Option<Admission>,
    /// The status that all clients have been sent.
    announced: Option<LobbyMessage>,
    outputs: Vec<(u64, Option<LobbyMessage>)>,
}

impl Lobby {
    /// An empty lobby, which drops a client after `peer_timeout` of silence.
    pub fn new(peer_timeout: Duration) -> Self {
        let (clients, admission, announced, outputs) = Default::default();
        Self { peer_timeout, clients, admission, announced, outputs }
    }

    /// Whether a member attends. No new job may form at this root then.
    pub fn is_running(&self) -> bool {
        self.clients.values().any(|client| client.role == Role::Member)
    }

    /// Handles a frame that has arrived on `connection`.
    pub fn receive(&mut self, connection: u64, frame: &[u8], now: Duration) {
        self.clients.entry(connection).and_modify(|client| client.heard = now);
        match LobbyMessage::decode(frame) {
            Some(LobbyMessage::Attend) => self.enter(connection, Role::Member, now),
            Some(LobbyMessage::Wait { rank }) => {
                self.enter(connection, Role::Waiting { rank }, now);
            }
            Some(LobbyMessage::Heartbeat) => self.outputs.push((connection, Some(self.status()))),
            Some(LobbyMessage::Admit { key, members, count })
                if members.len() <= MAX_RANKS && members.iter().all(|it| is_peer_info(it)) =>
            {
                let (leader, deadline, called) = (connection, now + ROLL_CALL_TIMEOUT, Vec::new());
                self.start(Admission { leader, key, members, count, deadline, called });
            }
            Some(LobbyMessage::Present { peer_info }) if is_peer_info(&peer_info) => {
                let mut called = self.admission.iter_mut().flat_map(|it| &mut it.called);
                if let Some((_, answer)) = called.find(|(called, _)| *called == connection) {
                    *answer = Some(peer_info);
                }
            }
            _ => self.dismiss(connection),
        }
    }

    /// Handles the end of `connection`.
    pub fn closed(&mut self, connection: u64) {
        self.clients.remove(&connection);
        if self.admission.as_ref().is_some_and(|it| it.leader == connection) {
            self.cancel();
        }
    }

    /// Tells all clients that the member which runs this lobby leaves.
    pub fn close(&mut self) {
        self.outputs.extend(self.clients.keys().map(|id| (*id, Some(LobbyMessage::Closing))));
    }

    /// Does what is due, and returns the messages to send. `None` closes that connection.
    pub fn take_outputs(&mut self, now: Duration) -> Vec<(u64, Option<LobbyMessage>)> {
        let is_silent = |(_, client): &(&u64, &Client)| now > client.heard + self.peer_timeout;
        let silent: Vec<_> = self.clients.iter().filter(is_silent).map(|(id, _)| *id).collect();
        silent.into_iter().for_each(|connection| self.dismiss(connection));
        self.finish_if_due(now);
        let status = Some(self.status());
        if self.announced != status {
            self.outputs.extend(self.clients.keys().map(|id| (*id, status.clone())));
            self.announced = status;
        }
        core::mem::take(&mut self.outputs)
    }

    fn enter(&mut self, connection: u64, role: Role, heard: Duration) {
        self.clients.insert(connection, Client { role, heard });
        self.announced = None;
    }

    /// The rank and the connection of each process that waits.
    fn waiting(&self) -> impl Iterator<Item = (usize, u64)> {
        self.clients.iter().filter_map(|(id, client)| match client.role {
            Role::Waiting { rank } => Some((rank, *id)),
            _ => None,
        })
    }

    fn status(&self) -> LobbyMessage {
        LobbyMessage::Status { is_running: self.is_running(), waiting: self.waiting().count() }
    }

    fn dismiss(&mut self, connection: u64) {
        self.closed(connection);
        self.outputs.push((connection, None));
    }

    fn start(&mut self, mut admission: Admission) {
        self.cancel();
        let mut waiting: Vec<_> = self.waiting().collect();
        waiting.sort_unstable();
        let wanted = waiting.get(..admission.count.unwrap_or(waiting.len())).unwrap_or_default();
        for &(_, connection) in wanted {
            self.clients.entry(connection).and_modify(|client| client.role = Role::Called);
            self.outputs.push((connection, Some(LobbyMessage::RollCall)));
            admission.called.push((connection, None));
        }
        self.admission = Some(admission);
    }

    /// Processes that are dismissed come back on a new connection.
    fn cancel(&mut self) {
        if let Some(Admission { leader, called, .. }) = self.admission.take() {
            self.dismiss(leader);
            called.into_iter().for_each(|(connection, _)| self.dismiss(connection));
        }
    }

    fn finish_if_due(&mut self, now: Duration) {
        let is_here = |id: &u64| self.clients.contains_key(id);
        let is_settled = |(id, answer): &(u64, Option<_>)| answer.is_some() || !is_here(id);
        let is_due = |it: &mut Admission| now >= it.deadline || it.called.iter().all(is_settled);
        let Some(admission) = self.admission.take_if(is_due) else { return };
        let Admission { leader, key, members: mut directory, count, called, .. } = admission;
        let (mut present, mut absent): (Vec<_>, Vec<_>) =
            called.into_iter().partition(|(id, answer)| answer.is_some() && is_here(id));
        if count.is_some_and(|count| present.len() < count) {
            absent.append(&mut present);
        }
        absent.into_iter().for_each(|(connection, _)| self.dismiss(connection));
        directory.extend(present.iter_mut().filter_map(|(_, answer)| answer.take()));
        let admitted = LobbyMessage::Admitted { key, directory };
        for connection in present.into_iter().map(|(id, _)| id).chain([leader]) {
            self.clients.remove(&connection);
            self.outputs.push((connection, Some(admitted.clone())));
        }
    }
}
