//! Has a transport fill the slots that a kernel offers.

use std::ptr::NonNull;

use ccl_core::transport::{Arrival, LinkId, Transport};
use ccl_core::{Error, ErrorKind, Result};

use super::Queue;
use crate::kernel::abi::HEADER_BYTES;

/// After a message, the next is looked for on this many turns before the kernel asks for it.
const READ_AHEAD_TURNS: u32 = 256;

#[derive(Default)]
pub(super) struct Receiver {
    /// These count messages, and wrap. Only direct links post.
    posted: u32,
    arrived: u32,
    /// A transport that copies fills a target only if its length is right, and most messages are
    /// like the last.
    likely_len: usize,
    read_ahead: u32,
    cannot_post: bool,
    is_broken: bool,
}

impl Receiver {
    pub fn starting_at(first: u32) -> Self {
        Self { posted: first, arrived: first, ..Self::default() }
    }

    pub fn is_busy(&self, queue: &Queue) -> bool {
        queue.is_wanted(self.arrived)
            || !self.is_broken && (self.read_ahead > 0 || self.can_post(queue).is_some())
    }

    /// Has the next poll look for a message, even if no kernel waits for it.
    pub fn read_ahead_once(&mut self) {
        self.read_ahead = self.read_ahead.max(1);
    }

    fn can_post(&self, queue: &Queue) -> Option<NonNull<[u8]>> {
        // A kernel that polls a slot can be done with it before its receive has completed.
        let is_free = self.posted.wrapping_sub(self.arrived) < queue.depth();
        queue.request(self.posted).filter(|_| queue.is_direct() && is_free && !self.cannot_post)
    }

    /// Says whether anything moved. A peer may leave when it is done, so a broken link fails only
    /// a kernel that still expects a message.
    pub fn poll(
        &mut self,
        queue: &Queue,
        transport: &mut dyn Transport,
        id: LinkId,
        on_lost: &impl Fn(usize),
    ) -> Result<bool> {
        let (before, is_wanted) = ((self.posted, self.arrived), queue.is_wanted(self.arrived));
        let looks = is_wanted || self.read_ahead > 0;
        self.read_ahead = self.read_ahead.saturating_sub(1);
        if self.is_broken {
            if is_wanted {
                on_lost(queue.peer());
            }
            return Ok(false);
        }
        let outcome = match queue.is_direct() {
            true => self.test_and_post(queue, transport, id, looks),
            false if looks => self.copy(queue, transport, id),
            false => Ok(()),
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::Mismatch => return Err(error),
            Err(error) => {
                log::info!("a link has closed: {error}");
                self.is_broken = true;
            }
            Ok(()) => {}
        }
        Ok(before != (self.posted, self.arrived))
    }

    fn on_arrival(&mut self, queue: &Queue) {
        (self.arrived, self.read_ahead) = (self.arrived.wrapping_add(1), READ_AHEAD_TURNS);
        queue.publish(self.arrived, 0);
    }

    fn test_and_post(
        &mut self,
        queue: &Queue,
        transport: &mut dyn Transport,
        id: LinkId,
        looks: bool,
    ) -> Result<()> {
        while looks && self.arrived != self.posted && transport.test_receive(id)?.is_some() {
            self.on_arrival(queue);
        }
        while let Some(slot) = self.can_post(queue) {
            // SAFETY: the slot is in a registered pool, and its last receive has completed.
            match unsafe { transport.post_receive(id, slot.as_ptr().cast(), slot.len()) } {
                Ok(true) => self.posted = self.posted.wrapping_add(1),
                Ok(false) => break,
                // What the peer sent before it left is still to be read.
                Err(_) => self.cannot_post = true,
            }
        }
        if self.cannot_post && self.arrived == self.posted {
            return Err(Error::new(
                ErrorKind::PeerLost,
                "no receive can be posted",
                "see the peer",
            ));
        }
        Ok(())
    }

    /// Fetches one message. Its header is the kernel's to check.
    fn copy(&mut self, queue: &Queue, transport: &mut dyn Transport, id: LinkId) -> Result<()> {
        let Some(slot) = queue.request(self.arrived) else { return Ok(()) };
        let expected = if queue.is_on_demand() { slot.len() } else { self.likely_len };
        let target = NonNull::slice_from_raw_parts(slot.cast::<u8>(), expected);
        // SAFETY: the slot is ours until it is published, and the target changes only after that.
        let arrival = unsafe { transport.receive(id, Some(target).filter(|it| !it.is_empty())) }?;
        let Some(Arrival { data, len, .. }) = arrival else { return Ok(()) };
        if len < HEADER_BYTES {
            return Err(Error::garbled(queue.peer(), "a message for a GPU's queue"));
        }
        if data != slot.as_ptr().cast() && queue.on_device {
            let (peer, theirs, ours) = (queue.peer(), len - HEADER_BYTES, expected - HEADER_BYTES);
            let problem =
                format_args!("rank {peer} sent {theirs} bytes where this rank expects {ours}");
            let remedy = "make the same calls, in the same order, on all ranks";
            return Err(Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer));
        } else if data != slot.as_ptr().cast() {
            // SAFETY: the arrival holds `len` bytes, and no more are copied than fit the slot.
            unsafe {
                slot.cast::<u8>().as_ptr().copy_from_nonoverlapping(data, len.min(slot.len()))
            };
        }
        transport.release(id)?;
        self.likely_len = len.min(slot.len());
        self.on_arrival(queue);
        Ok(())
    }
}
