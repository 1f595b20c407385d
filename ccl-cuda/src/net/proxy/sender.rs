//! Passes a kernel's outgoing slots to a transport.

use ccl_core::transport::{Borrow, LinkId, Transport};
use ccl_core::{Error, ErrorKind, Result, Signature};

use super::Queue;

/// The fields count messages, and wrap.
pub(super) struct Sender {
    posted: u32,
    completed: u32,
    /// On a direct link this is `posted`, and a drop or `exit` waits for the rest. On another,
    /// the messages that have been flushed.
    handed_over: u32,
}

impl Sender {
    pub fn starting_at(first: u32) -> Self {
        Self { posted: first, completed: first, handed_over: first }
    }

    pub fn is_busy(&self, queue: &Queue) -> bool {
        self.is_sending() || queue.request(self.posted).is_some()
    }

    /// Whether the transport still needs this process for a message.
    pub fn is_sending(&self) -> bool {
        self.completed != self.posted || self.handed_over != self.posted
    }

    /// Says whether anything moved.
    pub fn poll(
        &mut self,
        queue: &Queue,
        transport: &mut dyn Transport,
        id: LinkId,
    ) -> Result<bool> {
        let before = (self.posted, self.completed, self.handed_over);
        match queue.is_direct() {
            true => self.post(queue, transport, id)?,
            false => self.copy(queue, transport, id)?,
        }
        let moved = before != (self.posted, self.completed, self.handed_over);
        if moved {
            queue.publish(self.completed, self.handed_over);
        }
        Ok(moved)
    }

    fn post(&mut self, queue: &Queue, transport: &mut dyn Transport, id: LinkId) -> Result<()> {
        while let Some(slot) = queue.request(self.posted)
            // SAFETY: the slot is in a registered pool, and the kernel gets it back only once the
            // send has completed.
            && unsafe { transport.post_send(id, slot.as_ptr().cast(), slot.len()) }?
        {
            self.posted = self.posted.wrapping_add(1);
            self.handed_over = self.posted;
        }
        while self.completed != self.posted && transport.test_send(id)? {
            self.completed = self.completed.wrapping_add(1);
        }
        Ok(())
    }

    /// Passes on one message, and flushes if no other follows.
    fn copy(&mut self, queue: &Queue, transport: &mut dyn Transport, id: LinkId) -> Result<()> {
        if let Some(slot) = queue.request(self.posted) {
            let (mut data, len) = (slot.cast::<u8>(), slot.len());
            let Some(reserved) = transport.reserve(id, len)? else { return Ok(()) };
            let borrow = transport.borrows(id, data.as_ptr(), len);
            if borrow == Borrow::No && queue.on_device {
                return Err(refuses_device_memory(transport));
            } else if borrow == Borrow::No {
                // SAFETY: both hold `len` bytes, and the kernel is done with its own.
                unsafe { reserved.copy_from_nonoverlapping(data, len) };
                data = reserved;
            }
            // SAFETY: the kernel gets the slot back only once the transport has no more use for it.
            unsafe { transport.send(id, Signature::default(), data.as_ptr(), len) }?;
            let is_free =
                matches!(borrow, Borrow::No | Borrow::Briefly) && self.completed == self.posted;
            self.posted = self.posted.wrapping_add(1);
            self.completed = self.completed.wrapping_add(is_free.into());
        }
        if self.is_sending() && queue.request(self.posted).is_none() && transport.flush(id)? {
            (self.completed, self.handed_over) = (self.posted, self.posted);
        }
        Ok(())
    }
}

#[cold]
fn refuses_device_memory(transport: &dyn Transport) -> Error {
    let problem = format_args!(
        "the transport {} has registered GPU memory, but cannot send from it",
        transport.name()
    );
    Error::new(ErrorKind::Unavailable, problem, "set NCCL_NET_GDR_LEVEL=LOC")
}
