//! All links of one rank, and the waiting that they share.

use std::collections::HashMap;
use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};
use std::{io, mem};

use ccl_core::plugin::{Open, Setup};
use ccl_core::transport::{
    Arrival, Borrow, LinkClass, LinkCost, LinkId, Region, Registration, Transport,
};
use ccl_core::{Error, ErrorKind, Result, Signature};
use ccl_side_channel::{Event, SideChannel};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::address::{Address, MAX_PORTS};
use crate::limits::Needs;
use crate::link::{self, Frame, Link, Route};
use crate::port;
use crate::rail::Rail;
use crate::registry::Registry;
use crate::settings::Settings;
use crate::verbs;
use crate::window::MAX_MESSAGE;

/// Ports that carry one pair of ranks' collectives. Each costs a link's pinned memory.
pub const MAX_STRIPES: usize = 2;
/// How often a busy rank spends a system call on its sockets.
const SOCKET_INTERVAL: Duration = Duration::from_millis(1);
/// A peer's farewell can overtake its card's acknowledgement of our last writes.
const LAST_WRITES: Duration = Duration::from_millis(500);

/// The transport named `ib`. [`Open::open`] makes one.
pub struct IbTransport {
    links: Vec<Link>,
    link_ids: HashMap<(usize, u8), LinkId>,
    /// Offers for links that this end has not opened yet.
    early_offers: HashMap<(usize, u8), Frame>,
    opening: Vec<LinkId>,
    departures: HashMap<usize, Error>,
    /// Links whose peer has left, and until when their last writes may take.
    ending: Vec<(LinkId, Instant)>,
    rails: Vec<Rail>,
    registry: Registry,
    side: SideChannel<Frame>,
    sockets_served: Instant,
    sleep: Epoll,
    alarm: TimerFd,
    /// Whether the caller may sleep without calling `arm` again.
    armed: bool,
    address: Address,
    settings: Settings,
    needs: Needs,
}

impl Open for IbTransport {
    const NAME: &CStr = c"ib";

    fn open(setup: &Setup) -> Result<Self> {
        let (identity, settings) = (setup.identity(), Settings::new(setup)?);
        let needs = Needs { ranks: identity.size };
        let (ports, devices) = verbs::ports();
        let rail = |(port, gid): (&port::Port, _)| {
            let (_, device) = devices.iter().find(|(name, _)| *name == port.device)?;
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
            let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
            sleep.add(&side, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            sleep.add(&alarm, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            let ports = rails.iter().map(|rail| rail.endpoint).collect();
            Ok(Self {
                links: Vec::new(),
                link_ids: HashMap::new(),
                early_offers: HashMap::new(),
                opening: Vec::new(),
                departures: HashMap::new(),
                ending: Vec::new(),
                address: Address { rank: identity.rank, ports, listeners: side.listeners()? },
                rails,
                registry: Registry::new(settings.pin_bytes),
                side,
                sockets_served: Instant::now(),
                sleep,
                alarm,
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
    fn open_link(
        &mut self,
        peer: &Address,
        channel: u8,
        ports: (usize, usize),
    ) -> io::Result<LinkId> {
        let (id, rail, far) = (self.links.len(), &mut self.rails[ports.0], &peer.ports[ports.1]);
        let far_gid = Ipv6Addr::from(far.gid).to_canonical();
        let route = Route {
            peer: peer.rank,
            channel,
            rail: ports.0,
            device: rail.device.clone(),
            completions: rail.queue_for_link(&self.sleep)?,
            path: rail.path(far, &self.settings),
            loopback: rail.path(&rail.endpoint, &self.settings),
            description: format!("from {} with GID {} to {far_gid}", rail.name, rail.gid),
        };
        log::debug!("verbs: channel {channel} to rank {} runs {}", peer.rank, route.description);
        self.links.push(Link::new(id, route)?);
        self.link_ids.insert((peer.rank, channel), id);
        self.opening.push(id);
        self.side.call(peer.rank, &peer.listeners)?;
        self.side.say(peer.rank, self.links[id].offer())?;
        if let Some(offer) = self.early_offers.remove(&(peer.rank, channel)) {
            self.hear(peer.rank, offer)?;
        }
        if let Some(departure) = self.departures.get(&peer.rank) {
            self.links[id].note_departure(departure.clone());
            self.links[id].halt();
        }
        Ok(id)
    }

    fn hear(&mut self, peer: usize, frame: Frame) -> io::Result<()> {
        let Some(&id) = self.link_ids.get(&(peer, frame.channel)) else {
            self.early_offers.insert((peer, frame.channel), frame);
            return Ok(());
        };
        self.links[id].hear(frame).map_or(Ok(()), |reply| self.side.say(peer, reply))
    }

    fn note_departure(&mut self, peer: usize, departure: Error) {
        if self.departures.contains_key(&peer) {
            return;
        }
        let departure = self.departures.entry(peer).or_insert(departure);
        for &id in (0..=u8::MAX).filter_map(|channel| self.link_ids.get(&(peer, channel))) {
            self.links[id].note_departure(departure.clone());
            self.ending.push((id, Instant::now() + LAST_WRITES));
        }
    }

    fn take_completions(&mut self) -> io::Result<()> {
        let mut failed = Vec::new();
        for queue in self.rails.iter().flat_map(|rail| &rail.queues) {
            queue.drain(|completion| {
                let id = link::owner(&completion);
                if let Some(link) = self.links.get_mut(id) {
                    link.complete(&completion);
                    failed.extend(link.must_close().then_some(id));
                }
            })?;
        }
        // Only now, as messages that came before a failure may be queued behind it.
        failed.into_iter().for_each(|id| self.links[id].close());
        Ok(())
    }

    /// Serves the side channel and ends the links of peers that have left.
    fn serve_sockets(&mut self) -> io::Result<()> {
        self.sockets_served = Instant::now();
        let events = self.side.poll()?;
        let mut changed = !events.is_empty();
        for event in events {
            match event {
                Event::Said(peer, frame) => self.hear(peer, frame)?,
                Event::Gone(peer, departure) => self.note_departure(peer, departure),
            }
        }
        let (links, now) = (&self.links, self.sockets_served);
        let over = |&mut (id, until): &mut (LinkId, _)| links[id].is_quiet() || until <= now;
        for (id, _) in self.ending.extract_if(.., over).collect::<Vec<_>>() {
            self.links[id].halt();
            self.take_completions()?;
            self.links[id].close();
            changed = true;
        }
        self.opening.retain(|&id| self.links[id].is_opening());
        if changed || self.side.has_news() { self.rouse() } else { Ok(()) }
    }

    /// What was just taken off a socket no longer makes the descriptor readable, and the caller
    /// may already have made the retry that it concerns.
    fn rouse(&mut self) -> io::Result<()> {
        if mem::take(&mut self.armed) { self.set_alarm(Some(Duration::ZERO)) } else { Ok(()) }
    }

    fn set_alarm(&self, delay: Option<Duration>) -> io::Result<()> {
        // To the system, a delay of zero means never.
        let delay = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
        Ok(self.alarm.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())?)
    }

    fn prepare_sleep(&mut self) -> io::Result<()> {
        self.armed = false;
        self.rails.iter().try_for_each(Rail::arm)?;
        self.take_completions()?;
        self.serve_sockets()?;
        let first_end = self.ending.iter().map(|&(_, until)| until - self.sockets_served).min();
        self.set_alarm(if self.side.has_news() { Some(Duration::ZERO) } else { first_end })?;
        self.armed = true;
        Ok(())
    }
}

impl Drop for IbTransport {
    fn drop(&mut self) {
        if self.side.is_forked() {
            mem::forget((mem::take(&mut self.links), mem::take(&mut self.rails)));
        }
    }
}

// SAFETY: slots and arrivals lie in a link's rings, which last as long as the transport. A link
// destroys its queue pairs before it reports a failure and on `cancel`, and peers get no key that
// lets them write to the caller's memory.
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
        // Common figures for RDMA cards, not measured.
        (cost.latency_ns, cost.overhead_ns) = (2_000, 300);
        cost.bytes_per_us = (speed * u32::from(cost.stripes)).max(1);
        (cost.max_message, cost.best_message) = (MAX_MESSAGE as u32, MAX_MESSAGE as u32);
        Some(cost)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let address = Address::decode(address).filter(|address| address.rank == peer);
        let pairs = address.as_ref().map(|address| self.address.pairs(address));
        let Some((address, pairs)) = address.zip(pairs).filter(|(_, pairs)| !pairs.is_empty())
        else {
            let problem = format_args!("rank {peer} has no verbs port that this rank can reach");
            let remedy = "run one version of ccl on all ranks, with ports on one fabric";
            return Err(Error::new(ErrorKind::Protocol, problem, remedy).with_peer(peer));
        };
        let ports = pairs[usize::from(channel) % pairs.len()];
        let opened = self.open_link(&address, channel, ports);
        let opened = opened.and_then(|id| self.rouse().map(|()| id));
        opened
            .map_err(|cause| self.needs.explain(format_args!("open a link to rank {peer}"), cause))
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        self.links[link].reserve(len)
    }

    fn borrows(&self, _: LinkId, data: *const u8, len: usize) -> Borrow {
        if self.registry.is_worth_lending(data, len) { Borrow::UntilFlushed } else { Borrow::No }
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.links[link].send(&self.registry, signature, data, len) }
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        // SAFETY: the caller's promise.
        unsafe { self.links[link].receive(&self.registry, target) }
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.links[link].release()
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].flush()
    }

    fn progress(&mut self) -> Result<()> {
        let mut result = self.take_completions();
        if !self.opening.is_empty() || self.sockets_served.elapsed() >= SOCKET_INTERVAL {
            result = result.and_then(|()| self.serve_sockets());
        }
        result.map_err(|cause| self.needs.explain("serve its links", cause))
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        self.prepare_sleep().map_err(|cause| self.needs.explain("prepare to sleep", cause))?;
        Ok(Some(self.sleep.0.as_raw_fd()))
    }

    unsafe fn register(&mut self, region: Region) -> Result<Option<Registration>> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.registry.register(&self.rails, region) })
    }

    fn cancel(&mut self) {
        self.links.iter_mut().for_each(Link::close);
    }
}
