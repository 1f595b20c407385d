//! One link that copies: its connection set-up, and the messages in its two rings.
//!
//! A request cannot be cancelled, and closing a connection that has one makes some plugins fail
//! all others too. So a receive is posted only for a message that is sure to come: one that the
//! caller asks for, or that the header of an earlier one has announced. Only a probe cannot
//! know that, so a connection with a probe's receive in flight is leaked instead of closed.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::Arrival;
use ccl_core::{Error, Result, Signature};

use crate::NetPlugin;
use crate::abi::Handle;
use crate::comm::{Comm, Listener};
use crate::connection::{Connection, DEPTH, Ring};
use crate::errors::{DRAIN_TIMEOUT, attribute_to_peer};

/// Messages in the other slots stay queued, so that the headers of these can announce them.
const SENDS_IN_FLIGHT: u64 = DEPTH / 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    signature: Signature,
    /// The messages that were sent on this link when this one was posted, itself included.
    announced: u64,
}

/// A whole cache line, so that the payload is aligned.
pub const HEADER_BYTES: usize = 64;

/// One direction. Its messages are numbered from 0.
struct Direction {
    /// `None` before it has opened, and after a failure.
    connection: Option<Connection>,
    ring: ManuallyDrop<Ring>,
    failure: Option<Error>,
    /// Whether it was closed with requests in flight, for which the plugin may still use the ring.
    has_lost_requests: bool,
    /// Whether only a probe has asked for the next message.
    is_probed: bool,
    finished: u64,
    /// The lengths of messages that wait to be posted, or that have arrived.
    waiting: VecDeque<usize>,
}

impl Direction {
    fn new() -> io::Result<Self> {
        let (ring, waiting) = (ManuallyDrop::new(Ring::new()?), VecDeque::new());
        Ok(Self {
            connection: None,
            ring,
            failure: None,
            has_lost_requests: false,
            is_probed: false,
            finished: 0,
            waiting,
        })
    }

    fn open(&mut self, comm: Option<Comm>) -> Result<()> {
        self.connection = comm.map(|comm| Connection::new(comm, &self.ring)).transpose()?;
        Ok(())
    }

    fn is_opening(&self) -> bool {
        self.connection.is_none() && self.failure.is_none()
    }

    fn posted(&self) -> u64 {
        self.finished + self.connection.as_ref().map_or(0, Connection::in_flight)
    }

    fn state(&self) -> (bool, u64, u64) {
        (self.is_opening(), self.posted(), self.finished)
    }

    fn close(&mut self) {
        let busy = self.connection.take().filter(|it| it.in_flight() > 0);
        self.has_lost_requests |= busy.is_some();
        if self.is_probed {
            std::mem::forget(busy);
        }
    }

    fn fail(&mut self, failure: Error) {
        self.failure.get_or_insert(failure);
        self.close();
    }

    fn health(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl Drop for Direction {
    fn drop(&mut self) {
        self.close();
        // SAFETY: the ring is not used again.
        let ring = unsafe { ManuallyDrop::take(&mut self.ring) };
        if self.has_lost_requests {
            ring.abandon();
        }
    }
}

pub struct Link {
    plugin: &'static NetPlugin,
    peer: usize,
    device: c_int,
    /// The longest message, with its header.
    limit: usize,
    outgoing: Direction,
    incoming: Direction,
    listener: Option<Listener>,
    /// Boxed, since a plugin may keep a pointer to it while it connects.
    peer_handle: Option<Box<Handle>>,
    announced: u64,
    /// Set once the peer has disconnected, with the polling time since the last progress.
    disconnection: Option<(Error, Duration)>,
}

impl Link {
    /// Fills `handle`, for the peer.
    pub fn new(
        plugin: &'static NetPlugin,
        (peer, device): (usize, c_int),
        max_message: usize,
        handle: &mut Handle,
    ) -> Result<Self> {
        let direction =
            || Direction::new().map_err(|cause| plugin.error(format!("has no ring: {cause}")));
        Ok(Self {
            plugin,
            peer,
            device,
            limit: HEADER_BYTES + max_message,
            outgoing: direction()?,
            incoming: direction()?,
            listener: Some(Listener::new(plugin, device, handle)?),
            peer_handle: None,
            announced: 0,
            disconnection: None,
        })
    }

    pub fn on_peer_handle(&mut self, handle: Handle) {
        self.peer_handle.get_or_insert_with(|| handle.into());
    }

    pub fn on_disconnection(&mut self, disconnection: &Error) {
        self.disconnection.get_or_insert((disconnection.clone(), Duration::ZERO));
    }

    pub fn awaits_handle(&self) -> bool {
        self.peer_handle.is_none() && self.incoming.failure.is_none()
    }

    /// Whether [`progress`](Self::progress) could have anything to do.
    pub fn is_busy(&self) -> bool {
        let is_active = |direction: &Direction| {
            direction.is_opening() || direction.posted() > direction.finished
        };
        is_active(&self.outgoing)
            || is_active(&self.incoming)
            || (self.outgoing.failure.is_none() && !self.outgoing.waiting.is_empty())
            || (self.incoming.failure.is_none() && self.disconnection.is_some())
    }

    /// Returns whether there was progress. `polled` is how long the caller has been polling since
    /// its last call.
    pub fn progress(&mut self, polled: Duration) -> bool {
        let before = [self.outgoing.state(), self.incoming.state()];
        if let Err(failure) = self.progress_sends() {
            self.outgoing.fail(self.attribute_to_peer(failure));
        }
        if let Err(failure) = self.progress_receives() {
            self.incoming.fail(self.attribute_to_peer(failure));
        }
        let moved = before != [self.outgoing.state(), self.incoming.state()];
        if let Some((disconnection, idle)) = &mut self.disconnection {
            *idle = if moved { Duration::ZERO } else { *idle + polled };
            if *idle > DRAIN_TIMEOUT || self.peer_handle.is_none() {
                self.outgoing.fail(disconnection.clone());
                self.incoming.fail(disconnection.clone());
            }
        }
        moved
    }

    fn attribute_to_peer(&self, failure: Error) -> Error {
        attribute_to_peer(self.peer, self.disconnection.as_ref().map(|it| &it.0), failure)
    }

    fn progress_sends(&mut self) -> Result<()> {
        let direction = &mut self.outgoing;
        if let (true, Some(handle)) = (direction.is_opening(), &mut self.peer_handle) {
            direction.open(Comm::connect(self.plugin, self.device, handle)?)?;
        }
        let Some(connection) = &mut direction.connection else { return Ok(()) };
        while connection.finish_oldest()?.is_some() {
            direction.finished += 1;
        }
        while let Some(&len) = direction.waiting.front()
            && connection.in_flight() < SENDS_IN_FLIGHT
        {
            let number = direction.finished + connection.in_flight();
            let slot = direction.ring.slot(number);
            // SAFETY: the slot is aligned, and `reserve` returns it again only after the request.
            let posted = unsafe {
                (*slot.cast::<Header>()).announced = number + direction.waiting.len() as u64;
                connection.send(slot, HEADER_BYTES + len)?
            };
            if !posted {
                break;
            }
            direction.waiting.pop_front();
        }
        Ok(())
    }

    fn progress_receives(&mut self) -> Result<()> {
        let direction = &mut self.incoming;
        if let (true, Some(listener)) = (direction.is_opening(), &mut self.listener)
            && self.peer_handle.is_some()
        {
            direction.open(listener.accept()?)?;
            self.listener.take_if(|_| direction.connection.is_some());
        }
        let Some(connection) = &mut direction.connection else { return Ok(()) };
        while let Some(len) = connection.finish_oldest()? {
            let len = usize::try_from(len).ok().filter(|len| *len <= self.limit);
            let len = len.and_then(|len| len.checked_sub(HEADER_BYTES));
            direction.waiting.push_back(len.ok_or_else(|| Error::garbled(self.peer, "a message"))?);
            // SAFETY: the slot is aligned, and any bytes make a header.
            let header = unsafe { direction.ring.slot(direction.finished).cast::<Header>().read() };
            self.announced = self.announced.max(header.announced);
            direction.finished += 1;
        }
        let released = direction.finished - direction.waiting.len() as u64;
        for number in
            direction.finished + connection.in_flight()..self.announced.min(released + DEPTH)
        {
            // SAFETY: the slot's last message was released, and it is read only after the request.
            if !unsafe { connection.receive(direction.ring.slot(number), self.limit) }? {
                break;
            }
        }
        Ok(())
    }

    fn next_number(&self) -> u64 {
        self.outgoing.posted() + self.outgoing.waiting.len() as u64
    }

    pub fn reserve(&mut self, len: usize) -> Result<Option<NonNull<u8>>> {
        self.outgoing.health()?;
        if let Some((disconnection, _)) = &self.disconnection {
            return Err(disconnection.clone());
        }
        if len > self.limit - HEADER_BYTES {
            let problem = format_args!("a message of {len} bytes is too long for the plugin");
            return Err(Error::invalid(problem, "keep to max_message"));
        }
        // A sender may exit once it has flushed, so the peer's connection must be accepted by then.
        let is_open = !self.outgoing.is_opening() && !self.incoming.is_opening();
        let number = self.next_number();
        let slot = self.outgoing.ring.slot(number).wrapping_add(HEADER_BYTES);
        Ok(NonNull::new(slot).filter(|_| is_open && number < self.outgoing.finished + DEPTH))
    }

    /// # Safety
    ///
    /// `reserve` has returned a slot for `len` bytes.
    pub unsafe fn send(&mut self, signature: Signature, len: usize) -> Result<()> {
        self.outgoing.health()?;
        let slot = self.outgoing.ring.slot(self.next_number());
        // SAFETY: the slot is reserved, and aligned.
        unsafe { slot.cast::<Header>().write(Header { signature, announced: 0 }) };
        self.outgoing.waiting.push_back(len);
        Ok(())
    }

    pub fn flush(&mut self) -> Result<bool> {
        let direction = &self.outgoing;
        if direction.waiting.is_empty()
            && direction.posted() == direction.finished
            && !direction.has_lost_requests
        {
            return Ok(true);
        }
        direction.health().map(|()| false)
    }

    pub fn probe(&mut self) -> Result<bool> {
        let arrival = self.receive();
        self.incoming.is_probed = !matches!(arrival, Ok(Some(_)));
        arrival.map(|arrival| arrival.is_some())
    }

    pub fn receive(&mut self) -> Result<Option<Arrival>> {
        self.incoming.is_probed = false;
        let direction = &self.incoming;
        let Some(&len) = direction.waiting.front() else {
            self.announced = self.announced.max(direction.finished + 1);
            return direction.health().map(|()| None);
        };
        let slot = direction.ring.slot(direction.finished - direction.waiting.len() as u64);
        // SAFETY: the slot is aligned, and any bytes make a header.
        let signature = unsafe { slot.cast::<Header>().read() }.signature;
        Ok(Some(Arrival { signature, data: slot.wrapping_add(HEADER_BYTES), len }))
    }

    pub fn release(&mut self) {
        self.incoming.waiting.pop_front();
    }
}
