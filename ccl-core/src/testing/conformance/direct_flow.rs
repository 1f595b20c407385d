//! One direction of one direct link, with the registered memory at both of its ends.

use std::string::String;
use std::vec::Vec;
use std::{format, slice, vec};

use super::flow::{Attempt, Flow, GUARD, POISON};
use super::{Checked, ensure, fail};
use crate::transport::{DIRECT_DEPTH, LinkId, Region, Registration, Transport};

/// Registered host memory, with a slot between guards for each message that may be posted.
pub struct Pool {
    /// Declared before the memory, which must outlive it.
    _registration: Registration,
    /// Used only through its pointer, as a transport may write to other slots at any time.
    memory: Vec<u8>,
    stride: usize,
}

impl Pool {
    pub fn register(transport: &mut dyn Transport, slot_len: usize) -> Checked<Self> {
        let stride = slot_len + 2 * GUARD;
        let mut memory = vec![POISON; DIRECT_DEPTH * stride];
        let region = Region::host(memory.as_mut_ptr(), memory.len());
        // SAFETY: the memory is writable, is never resized and outlives the registration.
        let Some(_registration) = (unsafe { transport.register(region) })? else {
            fail!("register declined host memory, which direct links need");
        };
        Ok(Self { _registration, memory, stride })
    }

    /// The slot of message `index` with both guards, which must not be posted.
    fn guarded_slot(&mut self, index: usize) -> &mut [u8] {
        let start = self.slot(index).wrapping_sub(GUARD);
        // SAFETY: it lies in the memory, and no transport may use it now.
        unsafe { slice::from_raw_parts_mut(start, self.stride) }
    }

    fn slot(&mut self, index: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(index % DIRECT_DEPTH * self.stride + GUARD)
    }

    /// Whether nothing has been written, apart from the first `len` bytes of the first slot.
    /// Nothing may be posted on a link that still works.
    pub fn is_untouched_beyond(&mut self, len: usize) -> bool {
        (0..DIRECT_DEPTH).all(|index| {
            is_poison_beyond(self.guarded_slot(index), if index == 0 { len } else { 0 })
        })
    }
}

fn is_poison_beyond(guarded_slot: &[u8], len: usize) -> bool {
    guarded_slot[..GUARD].iter().chain(&guarded_slot[GUARD + len..]).all(|&byte| byte == POISON)
}

pub struct DirectFlow {
    /// The messages. `sent` counts completed sends, and `received` checked receives.
    pub flow: Flow,
    /// The capacity of each receive to post. There may be more or fewer than there are messages.
    pub capacities: Vec<usize>,
    pub posted_sends: usize,
    pub posted_receives: usize,
    /// The length of a completed receive that has yet to be checked.
    completed: Option<usize>,
    source: Pool,
    pub target: Pool,
}

impl DirectFlow {
    /// The pools have slots of `slot_len` bytes. Every other receive has just the room it needs.
    pub fn new(flow: Flow, slot_len: usize, source: Pool, target: Pool) -> Self {
        let capacity = |(index, &len)| if index % 2 == 0 { len } else { slot_len };
        Self {
            capacities: flow.sizes.iter().enumerate().map(capacity).collect(),
            flow: flow.zero_copy(true),
            posted_sends: 0,
            posted_receives: 0,
            completed: None,
            source,
            target,
        }
    }

    /// Posts all the sends that the link takes, up to its depth.
    pub fn post_sends(&mut self, transport: &mut dyn Transport, link: LinkId) -> Attempt {
        let before = self.posted_sends;
        for index in before..self.flow.sizes.len().min(self.flow.sent + DIRECT_DEPTH) {
            let payload = self.flow.payload(index);
            self.source.guarded_slot(index)[GUARD..][..payload.len()].copy_from_slice(&payload);
            // SAFETY: the slot is registered, and is left alone until the send has completed.
            if !unsafe { transport.post_send(link, self.source.slot(index), payload.len()) }? {
                break;
            }
            self.posted_sends += 1;
        }
        Ok(self.posted_sends > before)
    }

    /// The same for receives.
    pub fn post_receives(&mut self, transport: &mut dyn Transport, link: LinkId) -> Attempt {
        let before = self.posted_receives;
        for index in before..self.capacities.len().min(self.flow.received + DIRECT_DEPTH) {
            let (slot, capacity) = (self.target.slot(index), self.capacities[index]);
            // SAFETY: the slot is registered, and is left alone until the receive has completed.
            if !unsafe { transport.post_receive(link, slot, capacity) }? {
                break;
            }
            self.posted_receives += 1;
        }
        Ok(self.posted_receives > before)
    }

    /// Posts sends and ends those that have completed, whose memory it then overwrites.
    pub fn send(&mut self, transport: &mut dyn Transport, link: LinkId) -> Attempt {
        let mut moved = self.post_sends(transport, link)?;
        while self.flow.sent < self.posted_sends && transport.test_send(link)? {
            self.source.guarded_slot(self.flow.sent).fill(POISON);
            self.flow.sent += 1;
            moved = true;
        }
        Ok(moved)
    }

    /// Posts receives and ends the oldest if it has completed. [`Self::verify`] must follow.
    pub fn receive(&mut self, transport: &mut dyn Transport, link: LinkId) -> Attempt {
        let moved = self.post_receives(transport, link)?;
        if self.flow.received < self.posted_receives {
            self.completed = transport.test_receive(link)?;
        }
        Ok(moved || self.completed.is_some())
    }

    /// Checks the receive that has just completed, if there is one.
    pub fn verify(&mut self) -> Checked {
        let Some(len) = self.completed.take() else { return Ok(()) };
        let (index, flow) = (self.flow.received, &mut self.flow);
        let (slot, capacity) = (self.target.guarded_slot(index), self.capacities[index]);
        ensure!(index < self.posted_sends, "{flow}: message {index} arrived before it was sent");
        ensure!(len <= capacity, "{flow}: a receive with room for {capacity} bytes got {len}");
        ensure!(is_poison_beyond(slot, capacity), "{flow}: a receive was written outside its room");
        let payload = &slot[GUARD..][..len];
        let later = (index..self.posted_sends).find(|&it| flow.payload(it) == payload);
        if let Some(found) = later.filter(|&found| found != index) {
            fail!("{flow}: message {found} arrived in place of message {index}");
        }
        flow.verify_payload(payload)?;
        slot.fill(POISON);
        flow.received += 1;
        Ok(())
    }

    /// What `rank` still waits for. Receives beyond the last message only have to be posted.
    pub fn awaited(&self, rank: usize) -> Option<String> {
        let Self { flow, posted_sends, posted_receives, .. } = self;
        let (what, index) = match () {
            _ if rank == flow.to && flow.received < flow.sizes.len().min(*posted_receives) => {
                ("test_receive", flow.received)
            }
            _ if rank == flow.to && *posted_receives < self.capacities.len() => {
                ("post_receive", *posted_receives)
            }
            _ if rank != flow.from || flow.all_sent() => return None,
            _ if flow.sent < *posted_sends => ("test_send", flow.sent),
            _ => ("post_send", flow.sent),
        };
        Some(format!("{what} of message {index} ({flow})"))
    }
}
