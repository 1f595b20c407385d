//! The thread that passes callers' buffers between local peers, and sees local peers leave.
//!
//! Mapping takes the driver milliseconds, and no kernel or call waits for it.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ccl_core::{Error, Result};
use ccl_socket::system_error;
use ccl_socket::unix::{Received, Socket};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::mailbox::Letter;
use super::sharing::{Export, MAX_SHARED_BUFFERS, REFUSED, SharedBuffer, Sharing};
use super::socket::Packet;
use crate::driver::bindings::IpcHandle;
use crate::driver::pointer::Piece;
use crate::driver::{MallocMemory, Mapping, PhysicalMemory};

/// How soon a buffer that was freed is unmapped, which returns its memory to the driver.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// Stops the thread when it is dropped, which unmaps the local peers' buffers.
pub struct IpcMapper {
    pub sharing: Arc<Sharing>,
    must_stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl IpcMapper {
    /// `local_peers` are ranks and their sockets. Those on other hosts have none, and map nothing.
    pub fn start(
        sharing: Sharing,
        local_peers: impl Iterator<Item = (usize, Option<Socket>)>,
    ) -> Result<Self> {
        let (sharing, must_stop) = (Arc::new(sharing), Arc::new(AtomicBool::new(false)));
        let local_peer = |(rank, socket)| LocalPeer {
            rank,
            socket,
            outbox: VecDeque::new(),
            imports: HashMap::new(),
        };
        let local_peers = local_peers.map(local_peer).collect();
        let state = MapperThread { sharing: sharing.clone(), local_peers, sent: HashMap::new() };
        let flag = must_stop.clone();
        let thread = thread::Builder::new().name("ccl-ipc".into()).spawn(move || state.run(&flag));
        let thread = Some(thread.map_err(|cause| system_error("start a thread", cause))?);
        Ok(Self { sharing, must_stop, thread })
    }
}

impl Drop for IpcMapper {
    fn drop(&mut self) {
        self.must_stop.store(true, Release);
        let _ = self.sharing.wakeup.write(1);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

enum Import {
    Pieces(Mapping),
    Handle(#[expect(dead_code, reason = "held until it is to be closed")] MallocMemory),
    Failed,
}

struct LocalPeer {
    rank: usize,
    /// `None` once it has left. Its buffers stay mapped, as a kernel may still be reading them.
    socket: Option<Socket>,
    outbox: VecDeque<Letter>,
    imports: HashMap<u64, Import>,
}

impl LocalPeer {
    fn flush(&mut self) {
        while let Some((packet, attached)) = self.outbox.front() {
            match self.socket.as_ref().map(|socket| socket.send(packet, attached.as_deref())) {
                Some(Err(Errno::EAGAIN)) => return,
                // Without this piece the others would land in the wrong place.
                Some(Err(_)) if packet.kind == Packet::PIECE => {
                    let buffer = packet.buffer;
                    self.outbox.retain(|(packet, _)| {
                        packet.kind != Packet::PIECE || packet.buffer != buffer
                    });
                }
                // A thread of the peer may wait for it, and learns that the memory did not come.
                Some(Err(_)) if attached.is_some() => self.outbox[0].1 = None,
                _ => drop(self.outbox.pop_front()),
            }
        }
    }

    /// Maps what `packet` brings. Returns the address once the buffer is whole.
    fn import(
        &mut self,
        sharing: &Sharing,
        packet: &Packet,
        attached: nix::Result<Option<OwnedFd>>,
    ) -> Result<Option<u64>> {
        let device = &sharing.device;
        let earlier = self.imports.remove(&packet.buffer);
        // Twice the limit, since requests to unmap older buffers may still be on their way.
        if self.imports.len() >= 2 * MAX_SHARED_BUFFERS {
            return Err(Error::garbled(self.rank, "one of a few buffers"));
        }
        self.imports.insert(packet.buffer, Import::Failed);
        let attached = attached.map_err(|cause| system_error("receive its descriptor", cause))?;
        let (import, address) = match (earlier, attached) {
            (None, None) if packet.kind == Packet::HANDLE => {
                let memory = MallocMemory::open(device, IpcHandle(packet.blob))?;
                let address = memory.address();
                (Import::Handle(memory), Some(address))
            }
            (earlier @ (None | Some(Import::Pieces(_))), Some(descriptor)) => {
                let mut mapping = match earlier {
                    Some(Import::Pieces(mapping)) => mapping,
                    _ => Mapping::reserve(device, packet.values[1] as usize)?,
                };
                mapping.append(
                    &PhysicalMemory::import(device, &descriptor)?,
                    packet.values[0] as usize,
                )?;
                let address = (mapping.room() == 0).then(|| mapping.address());
                (Import::Pieces(mapping), address)
            }
            _ => return Ok(None),
        };
        self.imports.insert(packet.buffer, import);
        Ok(address)
    }
}

struct MapperThread {
    sharing: Arc<Sharing>,
    local_peers: Vec<LocalPeer>,
    /// The buffers that some local peer may have mapped.
    sent: HashMap<u64, Arc<SharedBuffer>>,
}

impl MapperThread {
    fn run(mut self, must_stop: &AtomicBool) {
        let device = self.sharing.device.clone();
        let _entered = device.enter_relaxed();
        let mut swept = Instant::now();
        loop {
            let _ = self.sharing.wakeup.read();
            if must_stop.load(Acquire) {
                // A peer may be waiting for a window that was registered just now.
                self.take_letters();
                return self.local_peers.iter_mut().for_each(LocalPeer::flush);
            }
            (0..self.local_peers.len()).for_each(|index| self.receive(index));
            let must_sweep = swept.elapsed() >= SWEEP_INTERVAL;
            if must_sweep {
                swept = Instant::now();
            }
            self.withdraw(must_sweep);
            self.take_letters();
            self.send_new();
            self.sleep();
        }
    }

    fn receive(&mut self, index: usize) {
        let local_peer = &mut self.local_peers[index];
        while let Some(socket) = &local_peer.socket {
            let (packet, attached) = match socket.receive::<Packet>() {
                Ok(Received::Message(packet, attached)) => (packet, attached),
                Ok(Received::Nothing) | Err(Errno::EINTR) => return,
                Ok(Received::Closed) | Err(_) => {
                    local_peer.socket = None;
                    self.sent.values().for_each(|it| it.addresses[index].store(REFUSED, Release));
                    self.sharing.mailbox.note_departure(local_peer.rank);
                    return self.sharing.status.mark_exited(local_peer.rank);
                }
            };
            let address = match packet.kind {
                Packet::MAPPED => {
                    let buffer = self.sent.get(&packet.buffer);
                    buffer
                        .inspect(|buffer| buffer.addresses[index].store(packet.values[0], Release));
                    None
                }
                Packet::UNMAP => local_peer.imports.remove(&packet.buffer).map(|_| 0),
                Packet::PIECE | Packet::HANDLE => {
                    local_peer.import(&self.sharing, &packet, attached).unwrap_or_else(|error| {
                        log::debug!("a buffer of rank {} stays staged: {error}", local_peer.rank);
                        Some(REFUSED)
                    })
                }
                _ => {
                    let Sharing { mailbox, device, shares_context, .. } = &*self.sharing;
                    mailbox.deliver(
                        device,
                        (local_peer.rank, shares_context[index]),
                        &packet,
                        attached,
                    );
                    None
                }
            };
            let reply = |address| (Packet::new(Packet::MAPPED, packet.buffer, [address, 0]), None);
            local_peer.outbox.extend(address.map(reply));
        }
    }

    /// Has the local peers unmap buffers that were freed or deregistered.
    fn withdraw(&mut self, must_sweep: bool) {
        let is_freed = |buffer: &&Arc<SharedBuffer>| {
            buffer.pieces.iter().any(|piece| Piece::at(piece.start) != Some(*piece))
        };
        let freed: Vec<_> = self.sent.values().filter(|it| must_sweep && is_freed(it)).collect();
        let ended = self.sharing.status.ended();
        // After a failure, a call may have ended here while a local peer's kernel still reads.
        if self.sharing.status.is_failed() {
            return;
        }
        let mut table = self.sharing.table();
        let freed: Vec<_> = freed.into_iter().map(|buffer| buffer.id).collect();
        for buffer in freed.iter().filter_map(|id| self.sent.remove(id)) {
            table.buffers.remove(&buffer.pieces);
        }
        let is_due = |(buffer, launch): &mut (Arc<SharedBuffer>, u64)| {
            *launch <= ended && (self.sent.contains_key(&buffer.id) || freed.contains(&buffer.id))
        };
        let retired: Vec<_> = table.retired.extract_if(.., is_due).map(|it| it.0).collect();
        for id in freed.into_iter().chain(retired.iter().map(|buffer| buffer.id)) {
            let packet = (Packet::new(Packet::UNMAP, id, [0; 2]), None);
            self.local_peers.iter_mut().for_each(|it| it.outbox.push_back(packet.clone()));
        }
        for buffer in retired {
            let same = self.sharing.shares_context.iter().zip(&buffer.addresses).filter(|it| *it.0);
            same.for_each(|(_, address)| address.store(0, Release));
        }
        // Nobody waits for the answers about a buffer that only this map refers to.
        self.sent.retain(|_, buffer| Arc::strong_count(buffer) > 1);
    }

    fn take_letters(&mut self) {
        for (rank, letter) in self.sharing.mailbox.outgoing().drain(..) {
            if let Some(local_peer) = self.local_peers.iter_mut().find(|it| it.rank == rank) {
                local_peer.outbox.push_back(letter);
            }
        }
    }

    /// Takes one buffer at a time, which bounds the descriptors that are open.
    fn send_new(&mut self) {
        loop {
            self.local_peers.iter_mut().for_each(LocalPeer::flush);
            if self.local_peers.iter().any(|local_peer| !local_peer.outbox.is_empty()) {
                return;
            }
            let Some((buffer, export)) = self.sharing.table().unsent.pop() else { return };
            let packets = packets(&buffer, export).unwrap_or_else(|error| {
                log::debug!("the buffer at {:#x} stays staged: {error}", buffer.range().start);
                Vec::new()
            });
            for (local_peer, address) in self.local_peers.iter_mut().zip(&buffer.addresses) {
                if packets.is_empty() || local_peer.socket.is_none() {
                    address.store(REFUSED, Release);
                } else if address.load(Acquire) == 0 {
                    local_peer.outbox.extend(packets.iter().cloned());
                }
            }
            self.sent.insert(buffer.id, buffer);
        }
    }

    fn sleep(&self) {
        let mut watched = vec![PollFd::new(self.sharing.wakeup.as_fd(), PollFlags::POLLIN)];
        for local_peer in &self.local_peers {
            let mut events = PollFlags::POLLIN;
            events.set(PollFlags::POLLOUT, !local_peer.outbox.is_empty());
            watched.extend(local_peer.socket.iter().map(|it| PollFd::new(it.as_fd(), events)));
        }
        let limit =
            if self.sent.is_empty() { None } else { Some(SWEEP_INTERVAL.as_millis() as u16) };
        let _ = poll(&mut watched, PollTimeout::from(limit));
    }
}

fn packets(buffer: &SharedBuffer, export: Export) -> Result<Vec<Letter>> {
    let range = buffer.range();
    match export {
        Export::Handle(IpcHandle(blob)) => {
            Ok(vec![(Packet { blob, ..Packet::new(Packet::HANDLE, buffer.id, [0; 2]) }, None)])
        }
        Export::Pieces(memories) => {
            let packet = |(memory, piece): (&PhysicalMemory, &Piece)| {
                let sizes = [piece.bytes as u64, range.end - range.start];
                Ok((Packet::new(Packet::PIECE, buffer.id, sizes), Some(Arc::new(memory.export()?))))
            };
            memories.iter().zip(&buffer.pieces).map(packet).collect()
        }
    }
}
