//! The thread that passes callers' buffers between neighbours, and sees neighbours leave.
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
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::driver::{IpcHandle, system_error};
use crate::memory::{Mapping, Physical, Plain};
use crate::pointer::Piece;
use crate::sharing::{Export, MAX_SHARES, REFUSED, Share, Sharing};
use crate::socket::{Note, Socket};

/// How soon a buffer that was freed is let go of, so that its memory comes back.
const SWEEP: Duration = Duration::from_millis(100);

/// Stops the thread when it is dropped, which unmaps the neighbours' buffers.
pub struct Porter {
    pub sharing: Arc<Sharing>,
    is_dismissed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Porter {
    /// `neighbours` are ranks and their sockets.
    pub fn start(
        sharing: Sharing,
        neighbours: impl Iterator<Item = (usize, Socket)>,
    ) -> Result<Self> {
        let (sharing, is_dismissed) = (Arc::new(sharing), Arc::new(AtomicBool::new(false)));
        let neighbour = |(rank, socket)| Neighbour {
            rank,
            socket: Some(socket),
            outbox: VecDeque::new(),
            imports: HashMap::new(),
        };
        let neighbours = neighbours.map(neighbour).collect();
        let desk = Desk { sharing: sharing.clone(), neighbours, sent: HashMap::new() };
        let flag = is_dismissed.clone();
        let thread =
            thread::Builder::new().name("ccl-porter".into()).spawn(move || desk.run(&flag));
        let thread = Some(thread.map_err(system_error("start a thread"))?);
        Ok(Self { sharing, is_dismissed, thread })
    }
}

impl Drop for Porter {
    fn drop(&mut self) {
        self.is_dismissed.store(true, Release);
        let _ = self.sharing.alarm.write(1);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

enum Import {
    Pieces(Mapping),
    Handle(#[expect(dead_code, reason = "held until it is to be closed")] Plain),
    Failed,
}

struct Neighbour {
    rank: usize,
    /// `None` once it has left. Its buffers stay mapped, as a kernel may still be reading them.
    socket: Option<Socket>,
    outbox: VecDeque<(Note, Option<Arc<OwnedFd>>)>,
    imports: HashMap<u64, Import>,
}

impl Neighbour {
    fn flush(&mut self) {
        while let Some((note, attached)) = self.outbox.front() {
            match self.socket.as_ref().map(|socket| socket.send(note, attached.as_deref())) {
                Some(Err(Errno::EAGAIN)) => return,
                // Without this piece the others would land in the wrong place.
                Some(Err(_)) if note.kind == Note::PIECE => {
                    let share = note.share;
                    self.outbox.retain(|(note, _)| note.kind != Note::PIECE || note.share != share);
                }
                _ => drop(self.outbox.pop_front()),
            }
        }
    }

    /// Maps what `note` brings. Returns the address once the buffer is whole.
    fn import(
        &mut self,
        sharing: &Sharing,
        note: &Note,
        attached: Option<OwnedFd>,
    ) -> Result<Option<u64>> {
        let device = &sharing.device;
        let earlier = self.imports.remove(&note.share);
        // A buffer is forgotten before its place is taken, but those notes may be on their way.
        if self.imports.len() >= 2 * MAX_SHARES {
            return Err(Error::garbled(self.rank, "one of a few buffers"));
        }
        self.imports.insert(note.share, Import::Failed);
        let (import, address) = match (earlier, attached) {
            (None, None) if note.kind == Note::HANDLE => {
                let memory = Plain::open(device, IpcHandle(note.blob))?;
                let address = memory.address();
                (Import::Handle(memory), Some(address))
            }
            (earlier @ (None | Some(Import::Pieces(_))), Some(descriptor)) => {
                let mut mapping = match earlier {
                    Some(Import::Pieces(mapping)) => mapping,
                    _ => Mapping::reserve(device, note.values[1] as usize)?,
                };
                mapping.append(&Physical::import(device, &descriptor)?, note.values[0] as usize)?;
                let address = (mapping.room() == 0).then(|| mapping.address());
                (Import::Pieces(mapping), address)
            }
            _ => return Ok(None),
        };
        self.imports.insert(note.share, import);
        Ok(address)
    }
}

struct Desk {
    sharing: Arc<Sharing>,
    neighbours: Vec<Neighbour>,
    /// The shares that some neighbour may have mapped.
    sent: HashMap<u64, Arc<Share>>,
}

impl Desk {
    fn run(mut self, is_dismissed: &AtomicBool) {
        let device = self.sharing.device.clone();
        let _entered = device.enter_relaxed();
        let mut swept = Instant::now();
        loop {
            let _ = self.sharing.alarm.read();
            if is_dismissed.load(Acquire) {
                return;
            }
            (0..self.neighbours.len()).for_each(|index| self.listen(index));
            let must_sweep = swept.elapsed() >= SWEEP;
            if must_sweep {
                swept = Instant::now();
            }
            self.withdraw(must_sweep);
            self.send_fresh();
            self.sleep();
        }
    }

    fn listen(&mut self, index: usize) {
        let neighbour = &mut self.neighbours[index];
        while let Some(socket) = &neighbour.socket {
            let (note, attached) = match socket.receive() {
                Ok(received) => received,
                Err(Errno::EAGAIN | Errno::EINTR) => return,
                Err(_) => {
                    neighbour.socket = None;
                    self.sent.values().for_each(|it| it.addresses[index].store(REFUSED, Release));
                    return self.sharing.status.mark_departed(neighbour.rank);
                }
            };
            let address = match note.kind {
                Note::MAPPED => {
                    let share = self.sent.get(&note.share);
                    share.inspect(|share| share.addresses[index].store(note.values[0], Release));
                    None
                }
                Note::FORGET => neighbour.imports.remove(&note.share).map(|_| 0),
                _ => neighbour.import(&self.sharing, &note, attached).unwrap_or_else(|error| {
                    log::debug!("a buffer of rank {} stays staged: {error}", neighbour.rank);
                    Some(REFUSED)
                }),
            };
            let reply = |address| (Note::new(Note::MAPPED, note.share, [address, 0]), None);
            neighbour.outbox.extend(address.map(reply));
        }
    }

    /// Has the neighbours unmap buffers that were freed or deregistered.
    fn withdraw(&mut self, must_sweep: bool) {
        let is_freed = |share: &&Arc<Share>| {
            share.pieces.iter().any(|piece| Piece::at(piece.start) != Some(*piece))
        };
        let freed: Vec<_> = self.sent.values().filter(|it| must_sweep && is_freed(it)).collect();
        let ended = self.sharing.status.ended();
        // After a failure, a call may have ended here while a neighbour's kernel still reads.
        if self.sharing.status.is_troubled() {
            return;
        }
        let mut table = self.sharing.table();
        let freed: Vec<_> = freed.into_iter().map(|share| share.id).collect();
        for share in freed.iter().filter_map(|id| self.sent.remove(id)) {
            table.shares.remove(&share.pieces);
        }
        let is_due = |(share, launch): &mut (Arc<Share>, u64)| {
            *launch <= ended && (self.sent.contains_key(&share.id) || freed.contains(&share.id))
        };
        let retired: Vec<_> = table.retired.extract_if(.., is_due).map(|it| it.0).collect();
        for id in freed.into_iter().chain(retired.iter().map(|share| share.id)) {
            let note = (Note::new(Note::FORGET, id, [0; 2]), None);
            self.neighbours.iter_mut().for_each(|it| it.outbox.push_back(note.clone()));
        }
        for share in retired {
            let same = self.sharing.shares_context.iter().zip(&share.addresses).filter(|it| *it.0);
            same.for_each(|(_, address)| address.store(0, Release));
        }
        // Nobody waits for the answers about a share that only this list still has.
        self.sent.retain(|_, share| Arc::strong_count(share) > 1);
    }

    /// Takes one buffer at a time, which bounds the descriptors that are open.
    fn send_fresh(&mut self) {
        loop {
            self.neighbours.iter_mut().for_each(Neighbour::flush);
            if self.neighbours.iter().any(|neighbour| !neighbour.outbox.is_empty()) {
                return;
            }
            let Some((share, export)) = self.sharing.table().fresh.pop() else { return };
            let notes = notes(&share, export).unwrap_or_else(|error| {
                log::debug!("the buffer at {:#x} stays staged: {error}", share.range().start);
                Vec::new()
            });
            for (neighbour, address) in self.neighbours.iter_mut().zip(&share.addresses) {
                if notes.is_empty() || neighbour.socket.is_none() {
                    address.store(REFUSED, Release);
                } else if address.load(Acquire) == 0 {
                    neighbour.outbox.extend(notes.iter().cloned());
                }
            }
            self.sent.insert(share.id, share);
        }
    }

    fn sleep(&self) {
        let mut watched = vec![PollFd::new(self.sharing.alarm.as_fd(), PollFlags::POLLIN)];
        for neighbour in &self.neighbours {
            let mut events = PollFlags::POLLIN;
            events.set(PollFlags::POLLOUT, !neighbour.outbox.is_empty());
            watched.extend(neighbour.socket.iter().map(|it| PollFd::new(it.0.as_fd(), events)));
        }
        let limit = if self.sent.is_empty() { None } else { Some(SWEEP.as_millis() as u16) };
        let _ = poll(&mut watched, PollTimeout::from(limit));
    }
}

fn notes(share: &Share, export: Export) -> Result<Vec<(Note, Option<Arc<OwnedFd>>)>> {
    let range = share.range();
    match export {
        Export::Handle(IpcHandle(blob)) => {
            Ok(vec![(Note { blob, ..Note::new(Note::HANDLE, share.id, [0; 2]) }, None)])
        }
        Export::Pieces(memories) => {
            let note = |(memory, piece): (&Physical, &Piece)| {
                let sizes = [piece.bytes as u64, range.end - range.start];
                Ok((Note::new(Note::PIECE, share.id, sizes), Some(Arc::new(memory.export()?))))
            };
            memories.iter().zip(&share.pieces).map(note).collect()
        }
    }
}
