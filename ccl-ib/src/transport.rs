//! The [`Transport`] implementation: all links of one rank, and the descriptor that it sleeps on.

use std::collections::HashMap;
use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};
use std::{io, mem};

use ccl_core::plugin::{Open, Setup};
use ccl_core::transport::{
    Arrival, Borrow, Direct, LinkClass, LinkCost, LinkId, Region, Registration, Transport,
};
use ccl_core::{Error, ErrorKind, Result, Signature};
use ccl_side_channel::{Event, SideChannel};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::address::{Address, MAX_PORTS};
use crate::limits::ResourceNeeds;
use crate::link::{
    self, DirectLink, Handshake, Link, LinkKind, MAX_DIRECT_MESSAGE, RingLink, Route,
};
use crate::port;
use crate::rail::{Rail, devices_of};
use crate::registry::Registry;
use crate::settings::Settings;
use crate::verbs::{self, Counter, Device};
use crate::window::MAX_MESSAGE;

/// The most ports that one pair of ranks stripes over. Each costs a link's pinned memory.
pub const MAX_STRIPES: usize = 2;
/// How often a busy rank spends a system call on its sockets.
const SIDE_CHANNEL_INTERVAL: Duration = Duration::from_millis(1);
/// While a link opens, sockets are polled on every call, until they have been quiet for this long.
/// The peer may be much later than that, and other links must not pay for it.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(10);
/// A peer's disconnection can overtake its NIC's acknowledgement of our last writes, so they get
/// this long to complete.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// The transport named `ib`. [`Open::open`] makes one.
#[doc(alias("verbs", "InfiniBand", "RoCE", "RDMA"))]
pub struct IbTransport {
    links: Vec<Link>,
    link_ids: HashMap<(usize, u8), LinkId>,
    /// The peers' announcements of links that this end has not opened yet.
    early_announcements: HashMap<(usize, u8), Handshake>,
    opening: Vec<LinkId>,
    /// The links that could not resolve their peer's address, and will try again.
    retrying: Vec<LinkId>,
    last_handshake: Instant,
    disconnections: HashMap<usize, Error>,
    /// Links whose peer has disconnected, with the deadline for their last writes.
    draining: Vec<(LinkId, Instant)>,
    rails: Vec<Rail>,
    registry: Registry,
    side: SideChannel<Handshake>,
    side_channel_polled: Instant,
    sleep: Epoll,
    /// Holds the descriptors of the devices' asynchronous events.
    events: Epoll,
    timer: TimerFd,
    /// Whether the caller may sleep without calling `arm` again.
    armed: bool,
    address: Address,
    settings: Settings,
    needs: ResourceNeeds,
}

impl Open for IbTransport {
    const NAME: &CStr = c"ib";

    fn open(setup: &Setup) -> Result<Self> {
        let (identity, settings) = (setup.identity(), Settings::new(setup)?);
        let needs = ResourceNeeds { ranks: identity.size, is_open_ended: false };
        let (ports, devices) = verbs::ports(settings.relaxed_ordering);
        let rail = |(port, gid): (&port::Port, _)| {
            let device = devices.iter().find(|device| device.name == port.device)?;
            Some(Rail::new(device.clone(), port, gid, &settings))
        };
        let chosen = port::choose(&ports, &settings)?;
        let rails: Vec<_> = chosen.into_iter().filter_map(rail).take(MAX_PORTS).collect();
        for Rail { name, gid, .. } in &rails {
            log::info!("verbs: rank {} has port {name} with GID {gid}", identity.rank);
        }
        let assemble = || {
            let side = SideChannel::new(setup)?;
            let sleep = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
            sleep.add(&side, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            sleep.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            for device in devices_of(&rails) {
                events
                    .add(device, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
            }
            sleep.add(&events.0, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            let ports = rails.iter().map(|rail| rail.endpoint).collect();
            let keeps_rails = settings.keeps_rails;
            Ok(Self {
                links: Vec::new(),
                link_ids: HashMap::new(),
                early_announcements: HashMap::new(),
                opening: Vec::new(),
                retrying: Vec::new(),
                last_handshake: Instant::now(),
                disconnections: HashMap::new(),
                draining: Vec::new(),
                address: Address {
                    rank: identity.rank,
                    ports,
                    keeps_rails,
                    listeners: side.listeners()?,
                },
                rails,
                registry: Registry::new(settings.pin_bytes),
                side,
                side_channel_polled: Instant::now(),
                sleep,
                events,
                timer,
                armed: false,
                settings,
                needs,
            })
        };
        assemble()
            .map_err(|cause| needs.explain(format_args!("listen on {:?}", setup.listen()), cause))
    }
}

impl IbTransport {
    fn connect_as(
        &mut self,
        kind: LinkKind,
        peer: usize,
        channel: u8,
        address: &[u8],
    ) -> Result<LinkId> {
        let address = Address::decode(address).filter(|address| address.rank == peer);
        let pairs = address.as_ref().map(|address| self.address.pairs(address));
        let Some((address, pairs)) = address.zip(pairs).filter(|(_, pairs)| !pairs.is_empty())
        else {
            let problem = format_args!("rank {peer} has no verbs port that this rank can reach");
            let remedy = "run one version of ccl on all ranks, with ports on one fabric";
            return Err(Error::new(ErrorKind::Protocol, problem, remedy).with_peer(peer));
        };
        let ports = pairs[usize::from(channel) % pairs.len()];
        let opened = self.open_link(kind, &address, channel, ports);
        let opened = opened.and_then(|id| self.wake_if_armed().map(|()| id));
        opened
            .map_err(|cause| self.needs.explain(format_args!("open a link to rank {peer}"), cause))
    }

    fn open_link(
        &mut self,
        kind: LinkKind,
        peer: &Address,
        channel: u8,
        ports: (usize, usize),
    ) -> io::Result<LinkId> {
        let (id, rail, remote) = (self.links.len(), &mut self.rails[ports.0], &peer.ports[ports.1]);
        let remote_gid = Ipv6Addr::from(remote.gid).to_canonical();
        let route = Route {
            id,
            peer: peer.rank,
            channel,
            rail: ports.0,
            device: rail.device.clone(),
            completions: rail.queue_for_link(kind.completions(), &self.sleep)?,
            path: rail.path(remote, &self.settings),
            loopback: rail.path(&rail.endpoint, &self.settings),
            uses_ece: self.settings.uses_ece,
            chooses_ece: peer.rank < self.address.rank,
            peer_timeout: self.settings.peer_timeout,
            description: format!("from {} with GID {} to {remote_gid}", rail.name, rail.gid),
        };
        log::debug!("verbs: channel {channel} to rank {} runs {}", peer.rank, route.description);
        self.links.push(match kind {
            LinkKind::Ring => Link::Ring(RingLink::new(route)?),
            LinkKind::Direct => {
                self.registry.pin_host_memory(ports.0, rail)?;
                let memory = rail.memory_for_link(DirectLink::MEMORY_BYTES)?;
                Link::Direct(DirectLink::new(route, memory, self.registry.needs_flush(ports.0))?)
            }
        });
        self.link_ids.insert((peer.rank, channel), id);
        self.opening.push(id);
        self.last_handshake = Instant::now();
        self.side.call(peer.rank, &peer.listeners)?;
        self.side.say(peer.rank, self.links[id].connection().announcement)?;
        if let Some(announcement) = self.early_announcements.remove(&(peer.rank, channel)) {
            self.on_handshake(peer.rank, announcement)?;
        }
        if let Some(disconnection) = self.disconnections.get(&peer.rank) {
            self.links[id].connection().on_disconnection(disconnection.clone());
            self.links[id].connection().halt();
        }
        Ok(id)
    }

    fn on_handshake(&mut self, peer: usize, handshake: Handshake) -> io::Result<()> {
        let Some(&id) = self.link_ids.get(&(peer, handshake.channel)) else {
            self.early_announcements.insert((peer, handshake.channel), handshake);
            return Ok(());
        };
        let reply = self.links[id].on_handshake(handshake);
        if self.links[id].connection().retry_due().is_some() && !self.retrying.contains(&id) {
            self.retrying.push(id);
        }
        reply.map_or(Ok(()), |reply| self.side.say(peer, reply))
    }

    /// Retries one link that is due, as the kernel may take a second over it. Returns whether there
    /// was one.
    fn retry_connection(&mut self) -> io::Result<bool> {
        self.retrying.retain(|&id| self.links[id].connection().retry_due().is_some());
        let Some((_, id)) = self.next_retry().filter(|(due, _)| *due <= Instant::now()) else {
            return Ok(false);
        };
        let (reply, peer) = (self.links[id].retry(), self.links[id].connection().peer_rank());
        reply.map_or(Ok(()), |reply| self.side.say(peer, reply)).map(|()| true)
    }

    fn next_retry(&mut self) -> Option<(Instant, LinkId)> {
        let due = |&id: &LinkId| Some((self.links[id].connection().retry_due()?, id));
        self.retrying.iter().filter_map(due).min()
    }

    /// Reads the devices' events, and returns whether any link has failed by them.
    fn take_events(&mut self) -> io::Result<bool> {
        let count = self.events.wait(&mut [EpollEvent::empty(); MAX_PORTS], 0_u8)?;
        devices_of(&self.rails).filter(|_| count > 0).for_each(Device::take_events);
        if !devices_of(&self.rails).any(Device::has_failed) {
            return Ok(false);
        }
        self.links.iter_mut().for_each(|link| link.connection().check_device());
        let failed =
            self.links.iter_mut().filter_map(|it| it.connection().must_close().then_some(it));
        Ok(failed.map(Link::close).count() > 0)
    }

    fn on_disconnection(&mut self, peer: usize, disconnection: Error) {
        if self.disconnections.contains_key(&peer) {
            return;
        }
        let disconnection = self.disconnections.entry(peer).or_insert(disconnection);
        for &id in (0..=u8::MAX).filter_map(|channel| self.link_ids.get(&(peer, channel))) {
            self.links[id].connection().on_disconnection(disconnection.clone());
            self.draining.push((id, Instant::now() + DRAIN_TIMEOUT));
        }
    }

    fn take_completions(&mut self) -> io::Result<()> {
        let mut failed = Vec::new();
        for queue in self.rails.iter().flat_map(|rail| &rail.queues) {
            queue.drain(|completion| {
                let id = link::owner(&completion);
                if let Some(link) = self.links.get_mut(id) {
                    link.complete(&completion);
                    failed.extend(link.connection().must_close().then_some(id));
                }
            })?;
        }
        // Close only after draining, as messages that arrived before a failure may be queued behind
        // it.
        failed.into_iter().for_each(|id| self.links[id].close());
        Ok(())
    }

    /// Polls the side channel, and closes the links of peers that have disconnected.
    fn poll_side_channel(&mut self) -> io::Result<()> {
        self.side_channel_polled = Instant::now();
        let events = self.side.poll()?;
        let mut changed = !events.is_empty();
        if changed {
            self.last_handshake = self.side_channel_polled;
        }
        for event in events {
            match event {
                Event::Said(peer, handshake) => self.on_handshake(peer, handshake)?,
                Event::Gone(peer, disconnection) => self.on_disconnection(peer, disconnection),
            }
        }
        changed |= self.retry_connection()? | self.take_events()?;
        let (links, now) = (&self.links, self.side_channel_polled);
        let over = |&mut (id, until): &mut (LinkId, _)| links[id].is_drained() || until <= now;
        for (id, _) in self.draining.extract_if(.., over).collect::<Vec<_>>() {
            self.links[id].connection().halt();
            self.take_completions()?;
            self.links[id].close();
            changed = true;
        }
        if changed {
            self.opening.retain(|&id| self.links[id].connection().is_opening());
        }
        if changed || self.side.has_news() { self.wake_if_armed() } else { Ok(()) }
    }

    fn is_side_channel_due(&self) -> bool {
        let now = Instant::now();
        now - self.side_channel_polled >= SIDE_CHANNEL_INTERVAL
            || !self.opening.is_empty() && now - self.last_handshake < HANDSHAKE_PATIENCE
    }

    /// Makes an armed descriptor readable. An event that was just read from a socket no longer
    /// does, and the caller may already have made the retry that it concerns.
    fn wake_if_armed(&mut self) -> io::Result<()> {
        if mem::take(&mut self.armed) { self.set_timer(Some(Duration::ZERO)) } else { Ok(()) }
    }

    fn set_timer(&self, delay: Option<Duration>) -> io::Result<()> {
        // A zero delay would disarm the timerfd.
        let delay = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
        Ok(self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())?)
    }

    fn prepare_sleep(&mut self) -> io::Result<()> {
        self.armed = false;
        self.rails.iter().try_for_each(Rail::arm)?;
        self.take_completions()?;
        self.poll_side_channel()?;
        let retry = self.next_retry().map(|(due, _)| due);
        let first_end = self.draining.iter().map(|&(_, until)| until).chain(retry).min();
        let first_end = first_end.map(|time| time - self.side_channel_polled);
        self.set_timer(if self.side.has_news() { Some(Duration::ZERO) } else { first_end })?;
        self.armed = true;
        Ok(())
    }

    fn log_counters(&self) {
        let totals = Counter::ALL.map(|(counter, name)| {
            let total: u64 =
                devices_of(&self.rails).map(|device| device.counters.get(counter)).sum();
            format!("{name}={total}")
        });
        log::debug!("verbs: rank {} closes after {}", self.address.rank, totals.join(" "));
    }
}

impl Drop for IbTransport {
    fn drop(&mut self) {
        if self.side.is_forked() {
            mem::forget((mem::take(&mut self.links), mem::take(&mut self.rails)));
        } else if !self.links.is_empty() {
            self.log_counters();
        }
    }
}

// SAFETY: slots and arrivals lie in a link's rings, which last as long as the transport. A link
// destroys its queue pair before it reports a failure and on `cancel`. Of the caller's memory,
// peers can write only to what `register` was given.
unsafe impl Transport for IbTransport {
    fn name(&self) -> &str {
        "ib"
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        let peer = Address::decode(address)?;
        let pairs = self.address.pairs(&peer);
        let &(here, there) = pairs.first()?;
        let speed = self.address.ports[here].bytes_per_us.min(peer.ports[there].bytes_per_us);
        let mut cost = LinkCost::typical(LinkClass::Network);
        cost.stripes = pairs.len().min(MAX_STRIPES) as u8;
        // Common figures for RDMA NICs, not measured.
        (cost.latency_ns, cost.overhead_ns) = (2_000, 300);
        cost.bytes_per_us = (speed * u32::from(cost.stripes)).max(1);
        (cost.max_message, cost.best_message) = (MAX_MESSAGE as u32, MAX_MESSAGE as u32);
        Some(cost)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        self.connect_as(LinkKind::Ring, peer, channel, address)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        self.links[link].ring()?.reserve(len)
    }

    fn borrows(&self, _: LinkId, data: *const u8, len: usize) -> Borrow {
        if self.registry.prefers_rendezvous(data, len) { Borrow::UntilFlushed } else { Borrow::No }
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.links[link].ring()?.send(&self.registry, signature, data, len) }
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        // SAFETY: the caller's promise.
        unsafe { self.links[link].ring()?.receive(&self.registry, target) }
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.links[link].ring()?.release()
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].ring()?.flush()
    }

    fn progress(&mut self) -> Result<()> {
        let mut result = self.take_completions();
        if self.is_side_channel_due() {
            result = result.and_then(|()| self.poll_side_channel());
        }
        result.map_err(|cause| self.needs.explain("serve its links", cause))
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        self.prepare_sleep().map_err(|cause| self.needs.explain("prepare to sleep", cause))?;
        Ok(Some(self.sleep.0.as_raw_fd()))
    }

    unsafe fn register(&mut self, region: Region) -> Result<Option<Registration>> {
        self.needs.is_open_ended = true;
        // SAFETY: the caller's promise.
        Ok(unsafe { self.registry.register(&mut self.rails, region) })
    }

    fn direct(&self, address: &[u8]) -> Option<Direct> {
        let peer = Address::decode(address)?;
        let pairs = self.address.pairs(&peer);
        let mut direct = Direct::new(MAX_DIRECT_MESSAGE);
        direct.on_device = pairs.iter().all(|&(here, _)| self.rails[here].has_gpudirect);
        // NCCL's LL protocol asks the same of every RDMA NIC.
        direct.writes_whole_words = pairs.iter().all(|&(here, there)| {
            !self.address.ports[here].is_software() && !peer.ports[there].is_software()
        });
        (!pairs.is_empty()).then_some(direct)
    }

    fn connect_direct(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        self.needs.is_open_ended = true;
        self.connect_as(LinkKind::Direct, peer, channel, address)
    }

    unsafe fn post_send(&mut self, link: LinkId, data: *const u8, len: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.links[link].direct()?.post_send(&self.registry, data, len) }
    }

    unsafe fn post_receive(
        &mut self,
        link: LinkId,
        data: *mut u8,
        capacity: usize,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.links[link].direct()?.post_receive(&self.registry, data, capacity) }
    }

    fn test_send(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].direct()?.test_send()
    }

    fn test_receive(&mut self, link: LinkId) -> Result<Option<usize>> {
        self.links[link].direct()?.test_receive()
    }

    fn cancel(&mut self) {
        self.links.iter_mut().for_each(Link::cancel);
    }
}
