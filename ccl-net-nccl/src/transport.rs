//! The [`Transport`] implementation: all links of one rank.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use ccl_core::plugin::Setup;
use ccl_core::transport::{
    Arrival, Direct, LinkClass, LinkCost, LinkId, MIN_MESSAGE_LIMIT, Region, Registration,
    Transport,
};
use ccl_core::{Error, Result, Signature};
use ccl_side_channel::{Event, Listeners, SideChannel};

use crate::NetPlugin;
use crate::abi::Handle;
use crate::devices::Devices;
use crate::direct::DirectLinks;
use crate::errors::{LONGEST_POLL, socket_error};
use crate::link::{HEADER_BYTES, Link};
use crate::plugin::Device;
use crate::poll_timer::PollTimer;

/// Changes with anything that this crate puts on the wire.
const PROTOCOL: u8 = 4;
const MAX_MESSAGE: usize = 256 << 10;
const MAX_STRIPES: usize = 4;
/// How often a busy rank spends a system call on its side channel.
const SIDE_CHANNEL_INTERVAL: Duration = Duration::from_millis(1);

/// The listen handle that one end of a link sends to the other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    channel: u64,
    handle: Handle,
}

struct Peer {
    /// The side channels of ordinary links, and of direct ones.
    ordinary: Listeners,
    direct: Listeners,
    /// Whether links to it use only this rank's nearest devices.
    is_on_nearest: bool,
}

/// The transport named [`NetTransport::NAME`].
pub struct NetTransport {
    plugin: &'static NetPlugin,
    rank: usize,
    devices: Devices,
    max_message: usize,
    /// The prefix of every compatible address: protocol version, message limit and plugin name.
    address_prefix: Vec<u8>,
    listeners: Listeners,
    links: Vec<Link>,
    link_ids: HashMap<(usize, u8), LinkId>,
    busy: BTreeSet<LinkId>,
    /// Offers for links that this end has not opened yet.
    early_offers: HashMap<(usize, u8), Handle>,
    disconnections: HashMap<usize, Error>,
    side: SideChannel<Offer>,
    side_channel_polled: Instant,
    polled: Instant,
    timer: PollTimer,
    direct: AssertUnwindSafe<DirectLinks>,
}

impl NetTransport {
    /// The name that settings know it by.
    pub const NAME: &str = "nccl-net";

    /// Makes the transport for one rank of one communicator.
    pub fn new(plugin: &'static NetPlugin, setup: &Setup) -> Result<Self> {
        let class = setup.setting("CCL_TRAFFIC_CLASS").and_then(|class| class.parse().ok());
        let plugin = class.map_or(Ok(plugin), |class| plugin.with_traffic_class(class))?;
        let devices = Devices::choose(plugin, setup);
        let room = |device: &Device| device.max_message.saturating_sub(HEADER_BYTES);
        let max_message = plugin.devices.iter().map(room).fold(MAX_MESSAGE, usize::min);
        if max_message < MIN_MESSAGE_LIMIT {
            return Err(plugin.error(format_args!("carries only {max_message} bytes at a time")));
        }
        let side = SideChannel::new(setup).map_err(socket_error)?;
        Ok(Self {
            plugin,
            rank: setup.identity().rank,
            direct: AssertUnwindSafe(DirectLinks::new(&devices, setup).map_err(socket_error)?),
            devices,
            max_message,
            address_prefix: format!("{PROTOCOL} {max_message} {}\0", plugin.name).into(),
            listeners: side.listeners().map_err(socket_error)?,
            links: Vec::new(),
            link_ids: HashMap::new(),
            busy: BTreeSet::new(),
            early_offers: HashMap::new(),
            disconnections: HashMap::new(),
            side,
            side_channel_polled: Instant::now(),
            polled: Instant::now(),
            timer: PollTimer::new().map_err(socket_error)?,
        })
    }

    /// Has the thread that opens direct links call `init` first. Plugins make CUDA calls there, so
    /// `init` should make the GPU's context current.
    #[must_use]
    pub fn with_thread_init(mut self, init: Arc<dyn Fn() + Send + Sync>) -> Self {
        self.direct.init_thread = Some(init);
        self
    }

    /// Reads a peer's address, and takes note of its rails.
    fn peer_at(&self, address: &[u8]) -> Option<Peer> {
        let mut rest = address.strip_prefix(&self.address_prefix[..])?;
        let mut part = || {
            let len = u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?);
            rest.split_off(..usize::from(len))
        };
        let (ordinary, direct) = (Listeners::decode(part()?)?, Listeners::decode(part()?)?);
        Some(Peer { ordinary, direct, is_on_nearest: self.devices.note_peer(part()?)? })
    }

    fn busy_link(&mut self, link: LinkId) -> &mut Link {
        self.busy.insert(link);
        &mut self.links[link]
    }

    fn poll_side_channel(&mut self) -> Result<()> {
        self.side_channel_polled = self.polled;
        self.direct.start_if_called()?;
        for event in self.side.poll().map_err(socket_error)? {
            match event {
                Event::Said(peer, Offer { channel, handle }) => {
                    match self.link_ids.get(&(peer, channel as u8)) {
                        Some(&link) => self.links[link].on_peer_handle(handle),
                        None => drop(self.early_offers.insert((peer, channel as u8), handle)),
                    }
                }
                Event::Gone(peer, disconnection) => {
                    for channel in 0..=u8::MAX {
                        if let Some(&link) = self.link_ids.get(&(peer, channel)) {
                            self.busy_link(link).on_disconnection(&disconnection);
                        }
                    }
                    self.disconnections.entry(peer).or_insert(disconnection);
                }
            }
        }
        Ok(())
    }
}

impl Drop for NetTransport {
    fn drop(&mut self) {
        if self.side.is_forked() {
            mem::forget(mem::take(&mut self.links));
        }
    }
}

// SAFETY: slots and arrivals lie in a link's rings, which last as long as the transport. The plugin
// sees the caller's memory only on direct links, whose connections `cancel` closes.
unsafe impl Transport for NetTransport {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn address(&self) -> Vec<u8> {
        let parts =
            [self.listeners.encode(), self.direct.listeners.encode(), self.devices.encode()];
        let counted = parts.map(|part| [&(part.len() as u16).to_le_bytes()[..], &part].concat());
        [self.address_prefix.clone(), counted.concat()].concat()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        self.peer_at(address)?;
        let (mut cost, device) = (LinkCost::typical(LinkClass::Network), self.devices.nearest[0]);
        cost.stripes = self.devices.nearest.len().min(MAX_STRIPES) as u8;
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
        let listeners =
            self.peer_at(address).ok_or_else(|| Error::garbled(peer, "an address"))?.ordinary;
        // Both ends take the same rail, and the ranks of a host take different ones.
        let device = self.devices.for_link(self.rank, peer, channel);
        let (mut offer, id) = (Offer { channel: channel.into(), handle: [0; _] }, self.links.len());
        let route = (peer, device.index);
        let mut link = Link::new(self.plugin, route, self.max_message, &mut offer.handle)?;
        self.side
            .call(peer, &listeners)
            .and_then(|()| self.side.say(peer, offer))
            .map_err(socket_error)?;
        self.early_offers
            .remove(&(peer, channel))
            .into_iter()
            .for_each(|it| link.on_peer_handle(it));
        self.disconnections.get(&peer).into_iter().for_each(|it| link.on_disconnection(it));
        self.links.push(link);
        self.link_ids.insert((peer, channel), id);
        self.busy.insert(id);
        self.timer.last_progress = Instant::now();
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

    fn probe(&mut self, link: LinkId) -> Result<bool> {
        self.busy_link(link).probe()
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.busy_link(link).release();
        Ok(())
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].flush()
    }

    fn progress(&mut self) -> Result<()> {
        self.direct.progress();
        // A GPU's proxy has only direct links, and cannot spare the time for the clock.
        if self.links.is_empty() && self.direct.is_started() {
            return Ok(());
        }
        let before = mem::replace(&mut self.polled, Instant::now());
        let is_opening = self.busy.iter().any(|&link| self.links[link].awaits_handle());
        if is_opening || self.polled - self.side_channel_polled >= SIDE_CHANNEL_INTERVAL {
            self.poll_side_channel()?;
        }
        let polled = LONGEST_POLL.min(self.polled - before);
        self.busy.retain(|&link| {
            if self.links[link].progress(polled) {
                self.timer.last_progress = self.polled;
            }
            self.links[link].is_busy()
        });
        Ok(())
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        if mem::take(&mut self.direct.has_moved) {
            self.timer.last_progress = Instant::now();
        }
        self.timer.start().map(Some).map_err(socket_error)
    }

    unsafe fn register(&mut self, region: Region) -> Result<Option<Registration>> {
        // SAFETY: the caller's promise.
        unsafe { self.direct.register(region) }
    }

    fn direct(&self, address: &[u8]) -> Option<Direct> {
        let mut direct = self.direct.properties;
        // Nothing is known of what the other devices can do with this rank's GPU.
        if !self.peer_at(address)?.is_on_nearest {
            (direct.on_device, direct.writes_whole_words) = (false, false);
        }
        Some(direct)
    }

    fn connect_direct(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let listeners =
            self.peer_at(address).ok_or_else(|| Error::garbled(peer, "an address"))?.direct;
        self.direct.connect((peer, channel), listeners)
    }

    fn is_ready(&mut self, link: LinkId) -> Result<bool> {
        self.direct.is_ready(link)
    }

    unsafe fn post_send(&mut self, link: LinkId, data: *const u8, len: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.direct.post_send(link, data, len) }
    }

    unsafe fn post_receive(
        &mut self,
        link: LinkId,
        data: *mut u8,
        capacity: usize,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.direct.post_receive(link, data, capacity) }
    }

    fn test_send(&mut self, link: LinkId) -> Result<bool> {
        self.direct.test_send(link)
    }

    fn test_receive(&mut self, link: LinkId) -> Result<Option<usize>> {
        self.direct.test_receive(link)
    }

    fn cancel(&mut self) {
        self.direct.cancel();
    }
}
