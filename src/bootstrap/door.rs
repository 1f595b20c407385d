//! A rank's listener before it knows its place in the job. Callers wait in the kernel meanwhile.

use std::net::SocketAddr;
use std::time::Duration;

use ccl_core::Result;
use ccl_socket::system_error;

use super::contact::Contact;
use super::hub::Hub;
use super::key::{Key, random};
use super::state::clock;
use crate::sys::LocalAddress;

pub(super) struct Door {
    pub hub: Hub,
    pub key: Key,
    pub card: Vec<u8>,
    /// No other rank waits behind it before this time.
    pub promised_at: Duration,
    contact: Contact,
}

impl Door {
    pub fn open(key: Key, addresses: &[LocalAddress]) -> Result<Self> {
        let mut contact = Contact { token: random()?, addresses: any_port(addresses) };
        let mut hub = Hub::new(contact.card_key(&key))?;
        contact.addresses =
            hub.listen(&contact.addresses).map_err(|e| system_error("listen", e))?;
        Ok(Self { hub, key, card: contact.encode(), promised_at: clock(), contact })
    }

    /// For a job whose key is settled only as its cards are exchanged.
    pub fn set_key(&mut self, key: Key) {
        self.key = key;
        self.hub.set_key(self.contact.card_key(&key));
    }
}

pub(super) fn any_port(addresses: &[LocalAddress]) -> Vec<SocketAddr> {
    addresses.iter().map(|address| SocketAddr::new(address.ip, 0)).collect()
}
