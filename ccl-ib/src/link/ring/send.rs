//! The sending half of a ring link.

use std::ptr::NonNull;

use ccl_core::transport::Region;
use ccl_core::{Error, Result, Signature};

use super::{MESSAGE, RingLink, SEND_RING};
use crate::registry::Registry;
use crate::verbs::Access;
use crate::window::{HEADER_BYTES, Header, Immediate, MAX_MESSAGE};

impl RingLink {
    pub fn reserve(&mut self, len: usize) -> Result<Option<NonNull<u8>>> {
        self.health()?;
        self.connection.check_peer()?;
        if len > MAX_MESSAGE {
            let problem = format_args!("a message of {len} bytes is too long for verbs");
            return Err(Error::invalid(problem, format_args!("send at most {MAX_MESSAGE}")));
        }
        if self.connection.is_peer_ready() && self.reserved.is_none_or(|(_, room)| room < len) {
            self.reserved = self.window.place(len).map(|offset| (offset, len));
        }
        Ok(self.reserved.and_then(|(offset, _)| NonNull::new(self.slot(offset))))
    }

    fn slot(&self, offset: usize) -> *mut u8 {
        self.rings.at(SEND_RING + offset + HEADER_BYTES)
    }

    /// A rendezvous reserves its payload's room in the ring too, for a receiver that gives no
    /// target.
    ///
    /// # Safety
    ///
    /// As for `Transport::send`.
    pub unsafe fn send(
        &mut self,
        registry: &Registry,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        self.health()?;
        let Some((offset, _)) = self.reserved.take().filter(|&(_, room)| len <= room) else {
            return Err(Error::invalid("a message was sent unreserved", "call reserve first"));
        };
        let mut header = Header { signature, len: len as u32, key: 0, address: 0 };
        let slot = self.slot(offset);
        if data != slot {
            let route = &self.connection.route;
            let (rail, payload) = ((route.rail, &route.device), data.cast_mut());
            // SAFETY: the memory is borrowed until `flush`, which waits for the peer's read, or
            // `cancel`.
            match unsafe { registry.pin(rail, Region::host(payload, len), Access::Source) }? {
                Some(pinned) => {
                    let remote = pinned.keys.remote(data, len);
                    (header.key, header.address) = (remote.key, remote.address);
                    self.rendezvous.push_back(pinned);
                }
                // SAFETY: the slot has room, and memory on a GPU is always pinned.
                None => unsafe { slot.copy_from_nonoverlapping(data, len) },
            }
        }
        // SAFETY: the window placed the message inside the ring, at an aligned offset.
        unsafe { self.rings.at(SEND_RING + offset).cast::<Header>().write(header) };
        self.window.take(offset, len);
        let written = HEADER_BYTES + if header.address == 0 { len } else { 0 };
        let posted = self.write(MESSAGE, Some(offset), written);
        self.check("post a write", posted)
    }

    pub fn flush(&mut self) -> Result<bool> {
        if self.window.unwritten() == 0 && self.rendezvous.is_empty() && !self.rendezvous_lost {
            return Ok(true);
        }
        self.health().map(|()| false)
    }

    /// Takes the peer's returned credit and completed reads. Returns whether its counts are
    /// plausible.
    pub(super) fn take_counts(&mut self, immediate: Immediate) -> bool {
        let completed = usize::from(immediate.fetched.wrapping_sub(self.rendezvous_completed));
        if completed > self.rendezvous.len() {
            return false;
        }
        self.rendezvous.drain(..completed);
        self.rendezvous_completed = immediate.fetched;
        self.window.on_released(immediate.released)
    }
}
