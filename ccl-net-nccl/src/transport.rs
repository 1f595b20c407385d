//! All links of one rank.

use std::collections::{BTreeSet, HashMap};
use std::ptr::NonNull;
use std::time::{Duration, Instant};
use std::{io, mem};

use bytemuck::{Pod, Zeroable};
use ccl_core::plugin::Setup;
use ccl_core::transport::{Arrival, LinkClass, LinkCost, LinkId, MIN_MESSAGE_LIMIT, Transport};
use ccl_core::{Error, Result, Signature};
use ccl_side_channel::{Event, Listeners, SideChannel};
use ccl_socket::system_error_with;

use crate::NetPlugin;
use crate::abi::Handle;
use crate::link::{HEADER_BYTES, Link};
use crate::nap::Nap;
use crate::plugin::Device;

/// Changes with anything that this crate puts on the wire.
const PROTOCOL: u8 = 1;
const MAX_MESSAGE: usize = 256 << 10;
const MAX_STRIPES: usize = 4;
/// How often a busy rank spends a system call on its side channel.
const SOCKET_INTERVAL: Duration = Duration::from_millis(1);
/// A longer gap between two calls of `progress` means that the rank was away, not polling.
const LONGEST_POLL: Duration = Duration::from_millis(20);

/// One end's invitation to connect.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    channel: u64,
    handle: Handle,
}

/// The transport named [`NetTransport::NAME`].
pub struct NetTransport {
    plugin: &'static NetPlugin,
    rank: usize,
    devices: Vec<&'static Device>,
    max_message: usize,
    /// The start of every address that this rank can reach.
    family: Vec<u8>,
    listeners: Listeners,
    links: Vec<Link>,
    link_ids: HashMap<(usize, u8), LinkId>,
    busy: BTreeSet<LinkId>,
    /// Offers for links that this end has not opened yet.
    early_offers: HashMap<(usize, u8), Handle>,
    departures: HashMap<usize, Error>,
    side: SideChannel<Offer>,
    sockets_served: Instant,
    polled: Instant,
    nap: Nap,
}

impl NetTransport {
    /// The name that settings know it by.
    pub const NAME: &str = "nccl-net";

    /// Makes the transport for one rank of one communicator.
    pub fn new(plugin: &'static NetPlugin, setup: &Setup) -> Result<Self> {
        let near = setup.setting("CCL_NEAR_NICS").unwrap_or_default();
        let is_near = |device: &&Device| near.split(',').any(|name| name.trim() == device.name);
        let mut devices: Vec<_> = plugin.devices.iter().collect();
        if devices.iter().any(is_near) {
            devices.retain(is_near);
        }
        let room = |device: &Device| device.max_message.saturating_sub(HEADER_BYTES);
        let max_message = plugin.devices.iter().map(room).fold(MAX_MESSAGE, usize::min);
        if max_message < MIN_MESSAGE_LIMIT {
            return Err(plugin.error(format_args!("carries only {max_message} bytes at a time")));
        }
        let side = SideChannel::new(setup).map_err(socket_error)?;
        Ok(Self {
            plugin,
            rank: setup.identity().rank,
            devices,
            max_message,
            family: format!("{PROTOCOL} {max_message} {}\0", plugin.name).into(),
            listeners: side.listeners().map_err(socket_error)?,
            links: Vec::new(),
            link_ids: HashMap::new(),
            busy: BTreeSet::new(),
            early_offers: HashMap::new(),
            departures: HashMap::new(),
            side,
            sockets_served: Instant::now(),
            polled: Instant::now(),
            nap: Nap::new().map_err(socket_error)?,
        })
    }

    fn listeners_at(&self, address: &[u8]) -> Option<Listeners> {
        Listeners::decode(address.strip_prefix(&self.family[..])?)
    }

    fn busy_link(&mut self, link: LinkId) -> &mut Link {
        self.busy.insert(link);
        &mut self.links[link]
    }

    fn serve_sockets(&mut self) -> Result<()> {
        self.sockets_served = self.polled;
        for event in self.side.poll().map_err(socket_error)? {
            match event {
                Event::Said(peer, Offer { channel, handle }) => {
                    match self.link_ids.get(&(peer, channel as u8)) {
                        Some(&link) => self.links[link].hear(handle),
                        None => drop(self.early_offers.insert((peer, channel as u8), handle)),
                    }
                }
                Event::Gone(peer, departure) => {
                    for channel in 0..=u8::MAX {
                        if let Some(&link) = self.link_ids.get(&(peer, channel)) {
                            self.busy_link(link).note_departure(&departure);
                        }
                    }
                    self.departures.entry(peer).or_insert(departure);
                }
            }
        }
        Ok(())
    }
}

fn socket_error(cause: impl Into<io::Error>) -> Error {
    let action = "use a socket or timer in the adapter for NCCL plugins";
    system_error_with(action, cause, "check NCCL_SOCKET_IFNAME")
}

impl Drop for NetTransport {
    fn drop(&mut self) {
        if self.side.is_forked() {
            mem::forget(mem::take(&mut self.links));
        }
    }
}

// SAFETY: slots and arrivals lie in a link's rings, which last as long as the transport. The plugin
// never sees the caller's memory.
unsafe impl Transport for NetTransport {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn address(&self) -> Vec<u8> {
        [&self.family[..], &self.listeners.encode()].concat()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        self.listeners_at(address)?;
        let (mut cost, device) = (LinkCost::typical(LinkClass::Network), self.devices[0]);
        cost.stripes = self.devices.len().min(MAX_STRIPES) as u8;
        if device.bytes_per_us > 0 {
            cost.bytes_per_us = device.bytes_per_us * u32::from(cost.stripes);
        }
        if device.latency_ns > 0 {
            cost.latency_ns = device.latency_ns;
        }
        (cost.max_message, cost.best_message) = (self.max_message as u32, self.max_message as u32);
        Some(cost)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let listeners = self.listeners_at(address);
        let listeners = listeners.ok_or_else(|| Error::garbled(peer, "an address"))?;
        // Both ends take the same rail, and the ranks of a host take different ones.
        let rail = (self.rank.min(peer) + usize::from(channel)) % self.devices.len();
        let (mut offer, id) = (Offer { channel: channel.into(), handle: [0; _] }, self.links.len());
        let route = (peer, self.devices[rail].index);
        let mut link = Link::new(self.plugin, route, self.max_message, &mut offer.handle)?;
        self.side
            .call(peer, &listeners)
            .and_then(|()| self.side.say(peer, offer))
            .map_err(socket_error)?;
        self.early_offers.remove(&(peer, channel)).into_iter().for_each(|it| link.hear(it));
        self.departures.get(&peer).into_iter().for_each(|it| link.note_departure(it));
        self.links.push(link);
        self.link_ids.insert((peer, channel), id);
        self.busy.insert(id);
        self.nap.last_movement = Instant::now();
        Ok(id)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        self.links[link].reserve(len)
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        _: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.busy_link(link).send(signature, len) }
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        _: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        self.busy_link(link).receive()
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.busy_link(link).release();
        Ok(())
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].flush()
    }

    fn progress(&mut self) -> Result<()> {
        let before = mem::replace(&mut self.polled, Instant::now());
        let is_opening = self.busy.iter().any(|&link| self.links[link].awaits_handle());
        if is_opening || self.polled - self.sockets_served >= SOCKET_INTERVAL {
            self.serve_sockets()?;
        }
        let polled = LONGEST_POLL.min(self.polled - before);
        self.busy.retain(|&link| {
            if self.links[link].progress(polled) {
                self.nap.last_movement = self.polled;
            }
            self.links[link].is_busy()
        });
        Ok(())
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        self.nap.start().map(Some).map_err(socket_error)
    }
}
