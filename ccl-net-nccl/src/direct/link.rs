//! One direct link, as the caller's thread and the set-up thread share it.
//!
//! A request cannot be cancelled, and closing a connection that has one makes some plugins fail
//! all others too. So before a link closes, both ends stop posting and exchange their [`Counts`].
//! Each then completes the other's spare receives with empty sends.

use std::{mem, thread};

use ccl_core::{Error, ErrorKind, Result};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::queue::{MAX_REQUESTS, Queue};
use crate::comm::MemoryHandle;
use crate::errors::attribute_to_peer;

/// The set-up thread takes it only as the link opens and closes, and never while it listens,
/// connects, accepts or registers. The data path never waits for it.
pub struct SharedLink(SpinMutex<Link>);

impl SharedLink {
    pub fn new(peer: usize) -> Self {
        Self(SpinMutex::new(Link { peer, ..Link::default() }))
    }

    #[inline]
    pub fn try_lock(&self) -> Option<SpinMutexGuard<'_, Link>> {
        self.0.try_lock()
    }

    pub fn lock(&self) -> SpinMutexGuard<'_, Link> {
        loop {
            match self.try_lock() {
                Some(link) => return link,
                None => thread::yield_now(),
            }
        }
    }

    /// Deregisters and closes both connections, whatever they have in flight.
    pub fn close(&self) {
        let mut link = self.lock();
        link.is_open = false;
        let queues = [mem::take(&mut link.outgoing), mem::take(&mut link.incoming)];
        drop(link);
        drop(queues);
    }
}

/// All that one end has posted on a link.
#[derive(Clone, Copy)]
pub struct Counts {
    pub sends: u64,
    pub receives: u64,
}

#[derive(Default)]
pub struct Link {
    peer: usize,
    /// Whether both ends have connected, accepted and registered.
    pub is_open: bool,
    pub outgoing: Queue,
    pub incoming: Queue,
    /// Sends that have completed, and that the caller has not asked about.
    completed_sends: usize,
    /// Receives that the caller has got back.
    received: u64,
    /// Receives that the caller posted and the plugin never saw, since no message can come.
    void_receives: usize,
    /// Set once the peer has gone, or has begun to close.
    pub disconnection: Option<Error>,
    peer_counts: Option<Counts>,
}

impl Link {
    pub fn is_ready(&mut self) -> Result<bool> {
        if self.is_open { Ok(true) } else { self.incoming.failure.clone().map_or(Ok(false), Err) }
    }

    pub fn fail(&mut self, failure: &Error) {
        for queue in [&mut self.outgoing, &mut self.incoming] {
            queue.failure.get_or_insert_with(|| failure.clone());
        }
    }

    /// # Safety
    ///
    /// As for `Transport::post_send`, with no more bytes than the device's limit.
    #[inline]
    pub unsafe fn post_send(&mut self, address: usize, len: usize) -> Result<bool> {
        if !self.is_open {
            return self.is_ready();
        }
        let failure = self.outgoing.failure.as_ref().or(self.incoming.failure.as_ref());
        if let Some(failure) = failure.or(self.disconnection.as_ref()) {
            return Err(self.attribute(failure));
        }
        let region = self.outgoing.find_region(address, len).ok_or_else(unregistered)?;
        // SAFETY: the caller's promise.
        if unsafe { self.outgoing.post(MemoryHandle::send, (region, address), len) } {
            return Ok(true);
        }
        self.outgoing.failure.as_ref().map_or(Ok(false), |failure| Err(self.attribute(failure)))
    }

    /// Callers post ahead, also to a peer that has finished and left. So a lost link is reported
    /// only when its receive is tested.
    ///
    /// # Safety
    ///
    /// As for `Transport::post_receive`, with no more bytes than the device's limit.
    #[inline]
    pub unsafe fn post_receive(&mut self, address: usize, capacity: usize) -> Result<bool> {
        if !self.is_open {
            return self.is_ready();
        }
        let queue = &mut self.incoming;
        if queue.failure.is_none() && self.peer_counts.is_none_or(|it| queue.posted < it.sends) {
            let region = queue.find_region(address, capacity).ok_or_else(unregistered)?;
            // SAFETY: the caller's promise.
            if unsafe { queue.post(MemoryHandle::receive, (region, address), capacity) } {
                return Ok(true);
            }
            if queue.len() == 0 {
                drain(queue, &self.disconnection);
            }
            return Ok(false);
        }
        let has_room = queue.len() + self.void_receives < MAX_REQUESTS;
        self.void_receives += usize::from(has_room);
        Ok(has_room)
    }

    #[inline]
    pub fn test_send(&mut self) -> Result<bool> {
        if self.completed_sends == 0 {
            self.poll_send();
        }
        if self.completed_sends > 0 {
            self.completed_sends -= 1;
            return Ok(true);
        }
        drain(&mut self.outgoing, &self.disconnection);
        self.outgoing.failure.as_ref().map_or(Ok(false), |failure| Err(self.attribute(failure)))
    }

    /// Returns whether the oldest send in flight has completed.
    #[inline]
    pub fn poll_send(&mut self) -> bool {
        let len = self.outgoing.finish_send();
        self.completed_sends += usize::from(len.is_some_and(|len| len > 0));
        len.is_some()
    }

    #[inline]
    pub fn test_receive(&mut self) -> Result<Option<usize>> {
        if let Some(disconnection) = &self.disconnection
            && self.peer_counts.is_some_and(|counts| self.received >= counts.sends)
        {
            return Err(disconnection.clone());
        }
        let queue = &mut self.incoming;
        if let Some(len) = queue.finish_receive(self.peer) {
            self.received += 1;
            return Ok(Some(len));
        }
        if queue.has_arrival() {
            return Ok(None);
        }
        drain(queue, &self.disconnection);
        self.incoming.failure.as_ref().map_or(Ok(None), |failure| Err(self.attribute(failure)))
    }

    pub fn counts(&self) -> Counts {
        Counts { sends: self.outgoing.posted, receives: self.incoming.posted }
    }

    /// From now on, this end posts only receives for what the peer has sent.
    pub fn on_peer_closing(&mut self, counts: Counts) {
        let peer = self.peer;
        self.peer_counts.get_or_insert(counts);
        self.disconnection.get_or_insert_with(|| {
            let problem = format_args!("rank {peer} has left");
            Error::new(ErrorKind::PeerLost, problem, "see that rank's own output").with_peer(peer)
        });
    }

    pub fn owes_empty_sends(&self) -> bool {
        let queue = &self.outgoing;
        queue.failure.is_none() && self.peer_counts.is_some_and(|it| queue.posted < it.receives)
    }

    /// Completes what requests it can.
    pub fn poll(&mut self) {
        while self.poll_send() {}
        self.incoming.poll_receives(self.peer);
    }

    /// One turn of closing. Returns whether neither end needs anything more of this one.
    pub fn poll_closing(&mut self) -> bool {
        while self.owes_empty_sends()
            && let Some(place) = self.outgoing.any_region()
            // SAFETY: the send reads nothing.
            && unsafe { self.outgoing.post(MemoryHandle::send, place, 0) }
        {}
        self.poll();
        self.peer_counts.is_some()
            && !self.owes_empty_sends()
            && self.outgoing.is_idle()
            && self.incoming.is_idle()
    }

    #[cold]
    fn attribute(&self, failure: &Error) -> Error {
        attribute_to_peer(self.peer, self.disconnection.as_ref(), failure.clone())
    }
}

/// Fails a queue that has been polled in vain for long enough since its peer disconnected.
#[inline]
fn drain(queue: &mut Queue, disconnection: &Option<Error>) {
    if disconnection.is_some() && queue.failure.is_none() && queue.is_drained() {
        queue.failure.clone_from(disconnection);
    }
}

#[cold]
fn unregistered() -> Error {
    Error::invalid("a message lies outside registered memory", "register its region first")
}
