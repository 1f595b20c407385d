//! The [`Transport`] itself: a rank's links, and what it sleeps on.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};
use std::{io, process, slice};

use ccl_core::transport::{Arrival, Borrow, Identity, LinkCost, LinkId, Transport};
use ccl_core::{Error, ErrorKind, Result, Signature};
use ccl_socket::tcp::limits::MAX_ADDRESSES;
use ccl_socket::tcp::{LinkError, LinkKey, LinkManager, Ports, PortsExhausted, edge_triggered};
use nix::libc::EMFILE;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};

use crate::address::{Address, Endpoint, Interface};
use crate::frame::MAX_PAYLOAD;
use crate::link::Link;
use crate::route::Route;
use crate::socket;
use crate::watch::{self, Watch};

/// A shorter payload is copied next to its header, as `send` is faster than `sendmsg`.
const BORROWED_PAYLOAD: usize = 4096;
/// A rank that is not connecting accepts connections once in this many calls of `progress`.
const ACCEPT_INTERVAL: u32 = 256;

/// One rank's TCP links to the other ranks of a communicator.
#[doc(alias = "socket transport", alias = "NET/Socket")]
pub struct TcpTransport {
    identity: Identity,
    endpoints: Vec<Endpoint>,
    sockets_per_interface: u8,
    manager: LinkManager,
    links: Vec<Link>,
    ids: HashMap<LinkKey, LinkId>,
    /// The links that may have messages waiting for the kernel.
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
        for (key @ (peer, _), outcome) in outcomes {
            let id = self.id(key);
            match outcome {
                Ok(stream) => {
                    self.sleep.add(&stream, edge_triggered(0))?;
                    socket::disable_pacing_within_host(&stream);
                    self.links[id].open(stream.into_inner());
                    self.watch(id)?;
                }
                Err(LinkError::OutOfFiles(cause)) => {
                    self.links[id].fail(system_failure(&self.identity, &cause.into()));
                }
                Err(LinkError::Unreachable(tried)) => {
                    self.links[id].fail(watch::unreachable(peer, &tried));
                }
            }
        }
        Ok(any)
    }

    #[cold]
    fn watch(&mut self, id: LinkId) -> io::Result<()> {
        if !std::mem::replace(&mut self.links[id].is_watched, true) {
            self.watched.push((id, Watch::new(self.links[id].key())));
        }
        let time = *self.next_look.get_or_insert_with(|| Instant::now() + watch::INTERVAL);
        self.manager.set_alarm(Some(time))
    }

    /// Fails the links that have stalled for too long, and says whether there were any.
    #[cold]
    fn look_at_links(&mut self) -> io::Result<bool> {
        let mut any = false;
        self.watched.retain_mut(|(id, watch)| {
            let link = &mut self.links[*id];
            let outcome = watch.look(link, &self.manager);
            link.is_watched = outcome == Ok(true) || outcome.is_ok() && link.is_sending();
            any |= outcome.map_err(|error| link.fail(error)).is_err();
            link.is_watched
        });
        self.next_look = self.watched.first().map(|_| Instant::now() + watch::INTERVAL);
        self.manager.set_alarm(self.next_look).map(|()| any)
    }

    #[inline]
    fn poll(&mut self) -> io::Result<()> {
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
        self.backlog.retain(|&id| {
            let link = &mut self.links[id];
            let before = link.waiting();
            // The next call on the link reports its failure.
            let _ = link.push();
            moved |= link.waiting() < before;
            link.is_listed = link.waiting() > 0;
            link.is_listed
        });
        if moved && std::mem::take(&mut self.is_armed) {
            self.wakeup.write(1)?;
        }
        Ok(())
    }
}

// SAFETY: slots and arrivals are in heap buffers of their link, which only `reserve` and `receive`
// replace, and not while the caller holds them. Lengths from the wire are checked in `Inbox`.
// The caller's memory is touched only during the `send` or `receive` that names it.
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
        let started = self.manager.connect((peer, channel), &route.candidates(channel));
        let id = self.id((peer, channel));
        let started = started.and_then(|()| self.adopt_links()).and_then(|_| self.watch(id));
        started.map(|()| id).map_err(|error| system_failure(&self.identity, &error))
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        if len > MAX_PAYLOAD {
            let problem = format_args!("a message of {len} bytes is too long for TCP");
            return Err(Error::invalid(problem, "keep to the link's max_message"));
        }
        self.links[link].reserve(len)
    }

    fn borrows(&self, _: LinkId, _: *const u8, len: usize) -> Borrow {
        if len > BORROWED_PAYLOAD { Borrow::Briefly } else { Borrow::No }
    }

    unsafe fn send(
        &mut self,
        id: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        let link = &mut self.links[id];
        // SAFETY: `data` is valid for `len` bytes during this call, and is not the link's memory.
        let borrowed = (data != link.slot()).then(|| unsafe { slice::from_raw_parts(data, len) });
        link.send(signature, len, borrowed)?;
        if link.waiting() > 0 && !std::mem::replace(&mut link.is_listed, true) {
            self.backlog.push(id);
        }
        if !link.is_watched {
            self.watch(id).map_err(|error| system_failure(&self.identity, &error))?;
        }
        Ok(())
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        // SAFETY: the caller keeps the target valid and leaves it alone.
        self.links[link].receive(target.map(|mut target| unsafe { target.as_mut() }))
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.links[link].release();
        Ok(())
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].flush(&self.sleep)
    }

    fn progress(&mut self) -> Result<()> {
        self.poll().map_err(|error| system_failure(&self.identity, &error))
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        let mut events = [EpollEvent::empty(); 64];
        let mut forget = || self.sleep.wait(&mut events, 0u8).map(|count| count == events.len());
        while forget().map_err(|errno| system_failure(&self.identity, &errno.into()))? {}
        (self.is_armed, self.polls_until_accept) = (true, 0);
        Ok(Some(self.sleep.0.as_raw_fd()))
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
