//! Bootstrap listener, opened before rendezvous. Peers that connect early wait in the TCP accept
//! backlog.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ccl_core::Result;
use ccl_socket::system_error;
use ccl_socket::tcp::{Key, Ports, random};

use super::contact::Contact;
use super::pool::ConnectionPool;
use crate::bootstrap::runtime::clock;

pub struct BootstrapListener {
    pub pool: ConnectionPool,
    pub key: Key,
    pub peer_info: Vec<u8>,
    /// No peer can have been waiting for this rank since before this time.
    pub advertised_at: Duration,
    contact: Contact,
}

impl BootstrapListener {
    pub fn open(key: Key, addresses: &[IpAddr], ports: Ports) -> Result<Self> {
        let mut contact = Contact { token: random()?, addresses: any_port(addresses) };
        let mut pool = ConnectionPool::new(contact.listener_key(&key))?;
        contact.addresses =
            pool.listen(&contact.addresses, ports).map_err(|e| system_error("listen", e))?;
        Ok(Self { pool, key, peer_info: contact.encode(), advertised_at: clock(), contact })
    }

    /// For a job whose key is chosen in the exchange of peer info.
    pub fn set_key(&mut self, key: Key) {
        self.key = key;
        self.pool.set_key(self.contact.listener_key(&key));
    }
}

pub fn any_port(addresses: &[IpAddr]) -> Vec<SocketAddr> {
    addresses.iter().map(|&ip| SocketAddr::new(ip, 0)).collect()
}
