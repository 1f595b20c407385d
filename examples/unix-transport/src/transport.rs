//! A transport over Unix sequenced-packet sockets. Each end of a link opens one socket to send
//! on, and accepts one to receive from.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::ptr::NonNull;
use std::{fmt, io};

use ccl_core::plugin::{Open, Setup};
use ccl_core::transport::{Arrival, Identity, LinkClass, LinkCost, LinkId, Ticket, Transport};
use ccl_core::{Error, ErrorKind, Result, Signature};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};

const HEADER: usize = size_of::<Signature>();
const COST: LinkCost = LinkCost::typical(LinkClass::Network);
const PACKET: usize = HEADER + COST.max_message as usize;
/// Edge-triggered, so a socket that is merely writable does not keep waking the rank.
const EDGES: EpollFlags =
    EpollFlags::EPOLLIN.union(EpollFlags::EPOLLOUT).union(EpollFlags::EPOLLET);

/// One rank's Unix sockets.
pub struct UnixTransport {
    identity: Identity,
    address: Vec<u8>,
    listener: UnixListener,
    epoll: Epoll,
    /// Accepted sockets whose ticket has yet to come.
    unnamed: Vec<UnixStream>,
    inbound: HashMap<(usize, u8), UnixStream>,
    links: Vec<Link>,
}

struct Link {
    peer: usize,
    channel: u8,
    /// `None` if the peer was gone when this end connected.
    outbound: Option<UnixStream>,
    /// The packet being sent, and its length while the socket has no room for it.
    outgoing: (Vec<u8>, Option<usize>),
    /// The packet last received, and its length until it is released.
    incoming: (Vec<u8>, Option<usize>),
}

fn system(error: impl fmt::Display) -> Error {
    Error::new(ErrorKind::System, format!("Unix socket: {error}"), "check `ulimit -n`")
}

fn lost(peer: usize) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {peer} is gone"), "see its log").with_peer(peer)
}

fn new_socket() -> nix::Result<std::os::fd::OwnedFd> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)
}

impl Open for UnixTransport {
    const NAME: &CStr = c"unix";

    /// Listens under a name that the kernel picks.
    fn open(setup: &Setup) -> Result<Self> {
        let identity = setup.identity();
        let open = || -> io::Result<Self> {
            let listener = new_socket()?;
            socket::bind(listener.as_raw_fd(), &UnixAddr::new_unnamed())?;
            socket::listen(&listener, Backlog::MAXCONN)?;
            let name: UnixAddr = socket::getsockname(listener.as_raw_fd())?;
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            epoll.add(&listener, EpollEvent::new(EDGES, 0))?;
            Ok(Self {
                identity: identity.clone(),
                address: [&identity.host, name.as_abstract().unwrap_or_default()].concat(),
                listener: listener.into(),
                epoll,
                unnamed: Vec::new(),
                inbound: HashMap::new(),
                links: Vec::new(),
            })
        };
        open().map_err(system)
    }
}

impl Link {
    /// Hands the waiting packet to the kernel, and says whether none is left.
    fn push(&mut self) -> Result<bool> {
        let (packet, Some(len)) = &self.outgoing else { return Ok(true) };
        let socket = self.outbound.as_ref().ok_or_else(|| lost(self.peer))?;
        match socket::send(socket.as_raw_fd(), &packet[..*len], MsgFlags::MSG_NOSIGNAL) {
            Ok(_) => self.outgoing.1 = None,
            Err(Errno::EAGAIN) => {}
            Err(_) => return Err(lost(self.peer)),
        }
        Ok(self.outgoing.1.is_none())
    }

    /// Peers never write to our outbound socket, so anything but "not yet" means they closed it.
    fn hung_up(&self) -> bool {
        let read =
            |socket: &UnixStream| socket::recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty());
        self.outbound.as_ref().map(read) != Some(Err(Errno::EAGAIN))
    }
}

// SAFETY: slots and arrivals are heap buffers of one link each, which are never resized. No memory
// of the caller's is kept.
unsafe impl Transport for UnixTransport {
    fn name(&self) -> &str {
        "unix"
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        address.starts_with(&self.identity.host).then_some(COST)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let name = address.strip_prefix(&self.identity.host).ok_or_else(|| lost(peer))?;
        let name = UnixAddr::new_abstract(name).map_err(system)?;
        let outbound = new_socket().map_err(system)?;
        self.epoll.add(&outbound, EpollEvent::new(EDGES, 0)).map_err(system)?;
        let (fd, ticket) = (outbound.as_raw_fd(), self.identity.ticket(peer, channel));
        let opened = socket::connect(fd, &name)
            .and_then(|()| socket::send(fd, bytemuck::bytes_of(&ticket), MsgFlags::MSG_NOSIGNAL));
        // A peer that has left may have sent something first, so that is no error yet.
        let outbound = opened.is_ok().then(|| outbound.into());
        let empty = || (vec![0; PACKET], None);
        self.links.push(Link { peer, channel, outbound, outgoing: empty(), incoming: empty() });
        Ok(self.links.len() - 1)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        let link = &mut self.links[link];
        Ok(link.push()?.then(|| NonNull::from(&mut link.outgoing.0[HEADER..][..len]).cast()))
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        _: *const u8,
        len: usize,
    ) -> Result<()> {
        let link = &mut self.links[link];
        link.outgoing.0[..HEADER].copy_from_slice(bytemuck::bytes_of(&signature));
        link.outgoing.1 = Some(HEADER + len);
        link.push().map(drop)
    }

    unsafe fn receive(&mut self, id: LinkId, _: Option<NonNull<[u8]>>) -> Result<Option<Arrival>> {
        let key @ (peer, _) = (self.links[id].peer, self.links[id].channel);
        if !self.inbound.contains_key(&key) {
            // Check for a hang-up before accepting, so that no earlier connection is missed.
            let gone = self.links[id].hung_up();
            self.progress()?;
            if !self.inbound.contains_key(&key) {
                return if gone { Err(lost(peer)) } else { Ok(None) };
            }
        }
        let (packet, held) = &mut self.links[id].incoming;
        let fd = self.inbound[&key].as_raw_fd();
        let len = match held.map_or_else(|| socket::recv(fd, packet, MsgFlags::MSG_DONTWAIT), Ok) {
            Ok(len @ HEADER..) => *held.insert(len),
            Err(Errno::EAGAIN) => return Ok(None),
            _ => return Err(lost(peer)),
        };
        let (header, payload) = packet[..len].split_at(HEADER);
        let signature = bytemuck::pod_read_unaligned(header);
        Ok(Some(Arrival { signature, data: payload.as_ptr(), len: payload.len() }))
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.links[link].incoming.1 = None;
        Ok(())
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].push()
    }

    fn progress(&mut self) -> Result<()> {
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    self.epoll.add(&stream, EpollEvent::new(EDGES, 0)).map_err(system)?;
                    self.unnamed.push(stream);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(system(error)),
            }
        }
        for stream in std::mem::take(&mut self.unnamed) {
            let mut ticket = [0; size_of::<Ticket>()];
            match socket::recv(stream.as_raw_fd(), &mut ticket, MsgFlags::MSG_DONTWAIT) {
                Err(Errno::EAGAIN) => self.unnamed.push(stream),
                _ => {
                    if let Some(key) = self.identity.admit(&bytemuck::cast(ticket)) {
                        self.inbound.entry(key).or_insert(stream);
                    }
                }
            }
        }
        // A link's failure is reported by the next call on that link.
        self.links.iter_mut().for_each(|link| drop(link.push()));
        Ok(())
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        let mut events = [EpollEvent::empty(); 64];
        while self.epoll.wait(&mut events, 0u8).map_err(system)? == events.len() {}
        Ok(Some(self.epoll.0.as_raw_fd()))
    }
}
