//! The [`Transport`] itself: a rank's links, and what it sleeps on.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};
use std::{io, process};

use ccl_core::transport::{Arrival, Borrow, Identity, LinkCost, LinkId, Transport};
use ccl_core::{Error, ErrorKind, Result, Signature};
use ccl_socket::tcp::limits::MAX_ADDRESSES;
use ccl_socket::tcp::{
    LinkError, LinkKey, LinkManager, Opened, Ports, PortsExhausted, edge_triggered,
};
use nix::libc::EMFILE;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};

use crate::address::{Address, Endpoint, Interface};
use crate::frame::MAX_PAYLOAD;
use crate::link::Link;
use crate::loans::Loans;
use crate::outbox::Borrowed;
use crate::route::Route;
use crate::watch::{self, Finding, Watch};
use crate::{repair, socket};

/// A rank that is not connecting accepts connections once in this many calls of `progress`.
const ACCEPT_INTERVAL: u32 = 256;
/// A shorter payload is seldom acknowledged before its call ends, so it has to be copied anyway. That
/// is cheapest before it is sent, and saves asking the kernel.
const BORROWED_PAYLOAD: usize = 64 << 10;

/// One rank's TCP links to the other ranks of a communicator.
#[doc(alias = "socket transport", alias = "NET/Socket")]
pub struct TcpTransport {
    identity: Identity,
    endpoints: Vec<Endpoint>,
    sockets_per_interface: u8,
    manager: LinkManager,
    links: Vec<Link>,
    ids: HashMap<LinkKey, LinkId>,
    loans: Loans,
    /// The links that may have bytes to send or to skip.
    backlog: Vec<LinkId>,
    watched: Vec<(LinkId, Watch)>,
    /// When to look at the watched links, if there are any.
    next_look: Option<Instant>,
    /// Holds every open link, `manager` and `wakeup`.
    sleep: Epoll,
    /// Signalled if `progress` advances after `arm`, when the caller may have made its last retry.
    wakeup: EventFd,
    is_armed: bool,
    polls_until_accept: u32,
    process: u32,
}

impl TcpTransport {
    /// Listens on the first 16 of `interfaces`, which are in order of preference, and on nothing
    /// else. One that cannot be used is left out, unless that leaves none.
    pub fn new(identity: &Identity, interfaces: &[Interface]) -> Result<Self> {
        Self::on_ports(identity, interfaces, Ports::default())
    }

    /// [`new`](Self::new), with listeners on `ports` only.
    #[doc(hidden)]
    pub fn on_ports(identity: &Identity, interfaces: &[Interface], ports: Ports) -> Result<Self> {
        let manager = LinkManager::new(identity, "tcp");
        let mut manager = manager.map_err(|error| system_failure(identity, &error))?;
        manager.set_ports(ports);
        let endpoints = listen(&mut manager, identity, interfaces)?;
        let new = || -> io::Result<Self> {
            let sleep = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            sleep.add(&manager, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            sleep.add(&wakeup, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
            Ok(Self {
                identity: identity.clone(),
                endpoints,
                sockets_per_interface: 1,
                manager,
                links: Vec::new(),
                ids: HashMap::new(),
                loans: Loans::default(),
                backlog: Vec::new(),
                watched: Vec::new(),
                next_look: None,
                sleep,
                wakeup,
                is_armed: false,
                polls_until_accept: 0,
                process: process::id(),
            })
        };
        new().map_err(|error| system_failure(identity, &error))
    }

    /// Spreads large messages over `sockets` connections on each interface, and not one. That
    /// helps where the network limits each flow, as clouds and bonded links do.
    #[must_use]
    #[doc(alias = "NCCL_NSOCKS_PERTHREAD")]
    pub fn with_sockets_per_interface(mut self, sockets: u8) -> Self {
        self.sockets_per_interface = sockets.max(1);
        self
    }

    /// Gives up an idle link when the peer's host has been silent for somewhat over `timeout`, and
    /// not 30 s. Nothing else watches a peer that has left while its last data is on the way.
    #[must_use]
    pub fn with_peer_timeout(mut self, timeout: Duration) -> Self {
        self.manager.set_peer_timeout(timeout);
        self
    }

    fn own_address(&self) -> Address<'_> {
        Address { host: self.identity.host, endpoints: &self.endpoints }
    }

    fn route(&self, address: &[u8]) -> Option<Route> {
        Some(Route::new(self.own_address(), Address::decode(address)?))
    }

    fn id(&mut self, link: LinkKey) -> LinkId {
        *self.ids.entry(link).or_insert_with(|| {
            self.links.push(Link::new(link));
            self.links.len() - 1
        })
    }

    /// Takes over the links that have opened or failed, and says whether there were any.
    fn adopt_links(&mut self) -> io::Result<bool> {
        let outcomes = self.manager.take_outcomes();
        let any = !outcomes.is_empty();
        for (key, outcome) in outcomes {
            let id = self.id(key);
            let link = &mut self.links[id];
            match outcome {
                Ok(Opened { stream, is_first }) => {
                    self.sleep.add(&stream, edge_triggered(0))?;
                    socket::disable_pacing_within_host(&stream);
                    socket::limit_backoff(&stream);
                    link.open(stream.into_inner(), is_first);
                    self.list(id);
                    self.watch(id)?;
                }
                Err(LinkError::OutOfFiles(cause)) => {
                    link.fail(system_failure(&self.identity, &cause.into()));
                }
                Err(LinkError::Unreachable(tried)) => repair::after_failed_dial(link, &tried),
            }
            if self.links[id].has_failed() {
                self.manager.close(key);
            }
        }
        Ok(any)
    }

    #[inline]
    fn list(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if link.has_backlog() && !std::mem::replace(&mut link.is_listed, true) {
            self.backlog.push(id);
        }
    }

    /// Dials again if the last use of a link has found its connection broken.
    #[inline]
    fn repair_if_broken(&mut self, id: LinkId) -> Result<()> {
        if !self.links[id].needs_repair() {
            return Ok(());
        }
        self.repair(id).map_err(|error| system_failure(&self.identity, &error))
    }

    #[cold]
    fn repair(&mut self, id: LinkId) -> io::Result<()> {
        repair::after_break(&mut self.links[id], &mut self.manager)?;
        if self.links[id].has_failed() {
            self.manager.close(self.links[id].key());
        }
        self.adopt_links()?;
        self.watch(id)?;
        self.wake()
    }

    fn wake(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_armed) {
            self.wakeup.write(1)?;
        }
        Ok(())
    }

    /// Returns whether the link has borrowed the payload.
    ///
    /// # Safety
    ///
    /// The payload is the slot, or stays valid and unchanged until the link has returned it.
    #[inline(always)]
    unsafe fn queue(&mut self, id: LinkId, signature: Signature, payload: *const [u8]) -> bool {
        let link = &mut self.links[id];
        // SAFETY: passed on from the caller.
        let borrowed = (payload.cast() != link.slot()).then(|| unsafe { Borrowed::new(payload) });
        link.send(signature, payload.len(), borrowed);
        borrowed.is_some()
    }

    #[inline(always)]
    fn after_send(&mut self, id: LinkId) -> Result<()> {
        self.list(id);
        self.repair_if_broken(id)?;
        if !self.links[id].is_watched {
            self.watch(id).map_err(|error| system_failure(&self.identity, &error))?;
        }
        self.links[id].check()
    }

    #[cold]
    fn watch(&mut self, id: LinkId) -> io::Result<()> {
        if !std::mem::replace(&mut self.links[id].is_watched, true) {
            self.watched.push((id, Watch::new()));
        }
        let time = *self.next_look.get_or_insert_with(|| Instant::now() + watch::INTERVAL);
        self.manager.set_alarm(Some(time))
    }

    /// Dials the links that have stalled or broken, and fails those that have stalled for too long.
    /// Says whether any has opened or failed.
    #[cold]
    fn look_at_links(&mut self) -> io::Result<bool> {
        let (mut any, mut outcome) = (false, Ok(()));
        let Self { watched, links, manager, .. } = self;
        watched.retain_mut(|(id, watch)| {
            let link = &mut links[*id];
            let finding = watch.look(link, manager);
            link.is_watched = matches!(finding, Finding::Busy | Finding::Stalled);
            let dialled = match finding {
                Finding::Failed(error) => {
                    link.fail(error);
                    Ok(())
                }
                Finding::Stalled => repair::after_stall(link, manager),
                _ if link.needs_repair() => repair::after_break(link, manager),
                _ => Ok(()),
            };
            if link.has_failed() {
                manager.close(link.key());
                any = true;
            }
            outcome = std::mem::replace(&mut outcome, Ok(())).and(dialled);
            link.is_watched
        });
        outcome?;
        any |= self.adopt_links()?;
        self.next_look = self.watched.first().map(|_| Instant::now() + watch::INTERVAL);
        self.manager.set_alarm(self.next_look).map(|()| any)
    }

    /// Returns whether anything has moved.
    #[inline]
    fn poll(&mut self) -> io::Result<bool> {
        let mut moved = false;
        if self.polls_until_accept == 0 || self.manager.is_connecting() {
            self.polls_until_accept = ACCEPT_INTERVAL;
            self.manager.poll()?;
            moved = self.adopt_links()?;
            if self.next_look.is_some_and(|time| time <= Instant::now()) {
                moved |= self.look_at_links()?;
            }
        }
        self.polls_until_accept -= 1;
        if self.backlog.is_empty() && !moved {
            return Ok(false);
        }
        let mut broken = None;
        self.backlog.retain(|&id| {
            let link = &mut self.links[id];
            moved |= link.advance();
            broken = broken.or(link.needs_repair().then_some(id));
            link.is_listed = link.has_backlog();
            link.is_listed
        });
        match broken {
            Some(id) => self.repair(id)?,
            None if moved => self.wake()?,
            None => {}
        }
        Ok(moved)
    }
}

// SAFETY: slots and arrivals are in heap buffers of their link, which only `reserve` and `receive`
// replace, and not while the caller holds them. Lengths from the wire are checked in `Inbox`.
// The caller's memory is touched only during the `send` or `receive` that names it, and after
// `lend` until `flush` has said yes, or `reclaim` or `cancel` has been called.
unsafe impl Transport for TcpTransport {
    fn name(&self) -> &str {
        "tcp"
    }

    fn address(&self) -> Vec<u8> {
        self.own_address().encode()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        let mut cost = self.route(address)?.cost();
        cost.stripes = cost.stripes.saturating_mul(self.sockets_per_interface);
        // Longer messages are faster, but each link may hold three, and large jobs have many links.
        let is_small_job = self.identity.size <= 4;
        cost.max_message = if is_small_job { MAX_PAYLOAD } else { MAX_PAYLOAD / 2 } as u32;
        cost.best_message = cost.max_message;
        Some(cost)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let route = self.route(address).ok_or_else(|| {
            let problem = format_args!("rank {peer} sent a TCP address that cannot be read");
            Error::new(ErrorKind::Protocol, problem, "use the same version of ccl on all ranks")
                .with_peer(peer)
        })?;
        let (id, addresses) = (self.id((peer, channel)), route.candidates(channel));
        let started = self.manager.connect((peer, channel), &addresses);
        self.links[id].repair.addresses = addresses;
        let started = started.and_then(|()| self.adopt_links()).and_then(|_| self.watch(id));
        started.map(|()| id).map_err(|error| system_failure(&self.identity, &error))
    }

    #[inline]
    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        if len > MAX_PAYLOAD {
            let problem = format_args!("a message of {len} bytes is too long for TCP");
            return Err(Error::invalid(problem, "keep to the link's max_message"));
        }
        let slot = self.links[link].reserve(len);
        self.repair_if_broken(link).and(slot)
    }

    fn borrows(&self, _: LinkId, _: *const u8, len: usize) -> Borrow {
        if len >= BORROWED_PAYLOAD { Borrow::Briefly } else { Borrow::No }
    }

    unsafe fn send(
        &mut self,
        id: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the payload is valid during this call, and is returned below.
        if unsafe { self.queue(id, signature, ptr::slice_from_raw_parts(data, len)) } {
            let link = &mut self.links[id];
            link.return_payload(link.end());
        }
        self.after_send(id)
    }

    unsafe fn lend(
        &mut self,
        id: LinkId,
        signature: Signature,
        (data, len): (*const u8, usize),
        is_stable: bool,
    ) -> Result<()> {
        // SAFETY: the link returns the payload before a flush says yes, and when it fails or is
        // cancelled. Its loan makes it do so before the payload is overwritten.
        unsafe { self.queue(id, signature, ptr::slice_from_raw_parts(data, len)) };
        if !is_stable {
            self.loans.add(data.addr()..data.addr() + len, id, &self.links);
        }
        self.after_send(id)
    }

    #[inline]
    fn reclaim(&mut self, addresses: Range<usize>) {
        if self.loans.overlap(&addresses) {
            self.loans.reclaim(&addresses, &mut self.links);
        }
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let addresses = target.map(|it| it.addr().get()..it.addr().get() + it.len());
        if let Some(addresses) = addresses.filter(|addresses| self.loans.overlap(addresses)) {
            // The later a payload is reclaimed, the less of it has to be copied.
            if self.links[link].has_nothing() {
                return self.repair_if_broken(link).map(|()| None);
            }
            self.reclaim(addresses);
        }
        // SAFETY: the caller keeps the target valid and leaves it alone.
        let arrival = self.links[link].receive(target.map(|mut target| unsafe { target.as_mut() }));
        self.repair_if_broken(link).and(arrival)
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.links[link].release();
        Ok(())
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        let is_flushed = self.links[link].flush(&self.sleep);
        if is_flushed == Ok(true) {
            self.loans.forget(link);
        }
        self.repair_if_broken(link).and(is_flushed)
    }

    #[inline]
    fn progress(&mut self) -> Result<()> {
        self.poll().map(drop).map_err(|error| system_failure(&self.identity, &error))
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        let mut events = [EpollEvent::empty(); 64];
        let mut forget = || self.sleep.wait(&mut events, 0u8).map(|count| count == events.len());
        while forget().map_err(|errno| system_failure(&self.identity, &errno.into()))? {}
        (self.is_armed, self.polls_until_accept) = (true, 0);
        Ok(Some(self.sleep.0.as_raw_fd()))
    }

    fn maintain(&mut self) -> bool {
        // A first connection still waits for a call, so that no program comes to rely on timing.
        self.manager.hold_new_links(true);
        self.polls_until_accept = 0;
        // An error that lasts is reported by the next call.
        let has_moved = self.poll().unwrap_or(false);
        self.manager.hold_new_links(false);
        self.polls_until_accept = 0;
        if self.manager.has_waiting() {
            _ = self.wake();
        }
        has_moved && !self.backlog.is_empty()
    }

    fn cancel(&mut self) {
        let error = Error::new(ErrorKind::Aborted, "the link was cancelled", "open a new one");
        self.links.iter_mut().for_each(|link| link.fail(error.clone()));
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        // A forked child shares its parent's sockets, and must leave their input alone.
        if self.process == process::id() {
            self.links.iter().for_each(Link::prepare_to_close);
        }
    }
}

fn listen(
    manager: &mut LinkManager,
    identity: &Identity,
    interfaces: &[Interface],
) -> Result<Vec<Endpoint>> {
    let (mut endpoints, mut failures) = (Vec::new(), Vec::new());
    for interface @ Interface { name, ip, .. } in interfaces.iter().take(MAX_ADDRESSES) {
        let device = interfaces.iter().take_while(|other| other.name != *name).count() as u8;
        match manager.listen(*ip) {
            Ok(address) => endpoints.push(Endpoint::new(interface, address.port(), device)),
            Err(error) if error.raw_os_error() == Some(EMFILE) => {
                return Err(out_of_files(identity));
            }
            Err(error) if PortsExhausted::caused(&error) => {
                return Err(ccl_socket::system_error(format_args!("listen on {ip}"), error));
            }
            Err(error) => {
                log::debug!("tcp: cannot listen on {ip} of {name}: {error}");
                failures.push(format!("{ip} of {name}: {error}"));
            }
        }
    }
    if endpoints.is_empty() {
        let tried = if failures.is_empty() { "none was given".into() } else { failures.join(", ") };
        return Err(Error::new(
            ErrorKind::Unavailable,
            format_args!("TCP has no address to listen on ({tried})"),
            "set NCCL_SOCKET_IFNAME to an interface that is up",
        ));
    }
    Ok(endpoints)
}

#[cold]
fn system_failure(identity: &Identity, error: &io::Error) -> Error {
    if error.raw_os_error() == Some(EMFILE) {
        return out_of_files(identity);
    }
    let problem = format_args!("the system refused a request of the TCP transport: {error}");
    Error::new(ErrorKind::System, problem, "check the host's free memory and its limits")
}

#[cold]
fn out_of_files(identity: &Identity) -> Error {
    /// Enough for messages and collectives to one peer, with both ends connecting at once.
    const FILES_PER_PEER: u64 = 8;
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
    let needed = limit + MAX_ADDRESSES as u64 + FILES_PER_PEER * identity.size as u64;
    Error::new(
        ErrorKind::System,
        format_args!("the limit of {limit} open files leaves no room for another TCP socket"),
        format_args!("raise it with `ulimit -n {needed}`, which is enough to talk to every rank"),
    )
}
