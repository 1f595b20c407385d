//! Chooses the addresses at which to dial a peer, and remembers what came of it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ccl_core::control::{Diagnosis, Sessions, Sockets};
use ccl_socket::tcp::{ConnectError, Connector, Key};

use crate::bootstrap::net::{Addresses, ConnectionPool, Contact};

pub struct Dialer {
    key: Key,
    addresses: Addresses,
    /// Where the root has answered, which is also where the ranks on its host can be reached.
    root: Option<IpAddr>,
    /// Where each peer was last reached.
    reached: BTreeMap<usize, IpAddr>,
    /// Why the latest dial to each peer has failed, if nothing has come from it since.
    failures: BTreeMap<usize, ConnectError>,
}

impl Dialer {
    pub fn new(key: Key, addresses: Addresses) -> Self {
        Self { key, addresses, root: None, reached: BTreeMap::new(), failures: BTreeMap::new() }
    }

    /// Tries the `known` address first, and then this host's own subnets.
    pub fn connector(&self, peer_info: &[u8], known: Option<IpAddr>) -> Connector {
        let Some(mut contact) = Contact::decode(peer_info) else {
            return Connector::new(self.key, &[]);
        };
        let distance = |ip| (known != Some(ip), self.root != Some(ip), self.addresses.distance(ip));
        contact.addresses.sort_by_cached_key(|address| distance(address.ip()));
        Connector::new(contact.listener_key(&self.key), &contact.addresses).known_at(known)
    }

    pub fn with<'a>(&'a self, pool: &'a mut ConnectionPool) -> PoolSockets<'a> {
        PoolSockets { dialer: self, pool }
    }

    pub fn note_root(&mut self, address: Option<SocketAddr>) {
        self.root = address.map(|it| it.ip()).or(self.root);
    }

    pub fn note_connection(&mut self, peer: usize, address: SocketAddr) {
        self.reached.insert(peer, address.ip());
        self.note_frame(peer);
    }

    pub fn note_frame(&mut self, peer: usize) {
        self.failures.remove(&peer);
    }

    pub fn note_failure(&mut self, peer: usize, error: ConnectError) {
        self.failures.insert(peer, error);
    }

    /// Says where `peer` is looked for, and whether the network is why nothing comes from it.
    pub fn diagnose(
        &self,
        peer: usize,
        sessions: &Sessions,
        pool: &ConnectionPool,
    ) -> Option<Diagnosis> {
        let failure = self.failures.get(&peer).map(|tried| Diagnosis {
            detail: tried.to_string(),
            remedy: Some(tried.obstacle().remedy()),
        });
        failure.or_else(|| pool.diagnose(sessions.connection(peer)?))
    }
}

pub struct PoolSockets<'a> {
    dialer: &'a Dialer,
    pool: &'a mut ConnectionPool,
}

impl Sockets for PoolSockets<'_> {
    fn dial(&mut self, peer: usize, peer_info: &[u8]) -> u64 {
        self.pool.start(self.dialer.connector(peer_info, self.dialer.reached.get(&peer).copied()))
    }

    fn send(&mut self, connection: u64, frame: &[u8]) {
        self.pool.send(connection, frame);
    }

    fn is_remote(&self, peer: usize) -> bool {
        let Dialer { reached, addresses, .. } = self.dialer;
        reached.get(&peer).is_some_and(|&ip| !ip.is_loopback() && !addresses.has(ip))
    }

    fn close(&mut self, connection: u64) {
        self.pool.close(connection);
    }
}
