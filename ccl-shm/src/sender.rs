//! The sending half of a link: puts each payload into the ring, or lends it, as the race says.

use std::cell::Cell;
use std::ptr;
use std::time::Instant;

use ccl_core::Signature;

use crate::cache;
use crate::gauge::Gauge;
use crate::race::{self, MIN_LENT, Race, Way};
use crate::ring::{Loan, MAX_MESSAGE, MIN_STREAMED, Producer};

pub struct Sender {
    pub ring: Producer,
    race: Race,
    gauge: Gauge,
    /// Stands in for the ring's slot while streaming wins, since callers use ordinary stores.
    staging: Vec<u8>,
    /// The address that was asked for as a loan. The caller may send a copy all the same.
    requested: Cell<Option<usize>>,
    /// The length of a remote loan whose pace is still to be recorded.
    unpaced_loan: Option<usize>,
    last_remote_pace: u32,
}

impl Sender {
    pub fn new(ring: Producer) -> Self {
        Self {
            ring,
            race: Race::default(),
            gauge: Gauge::default(),
            staging: Vec::new(),
            requested: Cell::new(None),
            unpaced_loan: None,
            last_remote_pace: 0,
        }
    }

    /// The slot for the next message, if there is room. `len` is at most [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        let slot = self.ring.reserve(len)?;
        if len < MIN_STREAMED || !self.gauge.streams() {
            return Some(slot);
        }
        self.staging.reserve_exact(MAX_MESSAGE);
        Some(self.staging.as_mut_ptr())
    }

    /// Whether the next payload should be lent.
    pub fn wants_loan(&self, data: *const u8, len: usize) -> bool {
        let wants = self.is_raced(len) && self.race.way(len) == Way::Lend;
        self.requested.set(wants.then_some(data.addr()));
        wants
    }

    fn is_raced(&self, len: usize) -> bool {
        len >= MIN_LENT && self.ring.may_lend(Loan::Remote { address: 0 })
    }

    /// Sends the reserved message, whose payload is at `data`.
    ///
    /// # Safety
    ///
    /// `data` is readable for `len` bytes, which is the reserved length. If
    /// [`wants_loan`](Self::wants_loan) said so of it, it stays so as [`Producer::lend`] asks.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        signature: Signature,
        data: *const u8,
        len: usize,
        is_one_way: bool,
    ) {
        let slot = self.ring.reserved(len);
        if len >= MIN_STREAMED {
            // SAFETY: passed on from the caller.
            return unsafe { self.send_long(signature, data, len, is_one_way) };
        }
        if !ptr::eq(data, slot) {
            // SAFETY: the caller vouches for `data`, and the slot holds `len` bytes.
            unsafe { ptr::copy_nonoverlapping(data, slot, len) };
        }
        self.ring.send(signature, len);
        self.ring.prepare_next(len, is_one_way);
    }

    /// # Safety
    ///
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn send_long(
        &mut self,
        signature: Signature,
        data: *const u8,
        len: usize,
        is_one_way: bool,
    ) {
        let slot = self.ring.reserved(len);
        let is_timed = self.is_raced(len) && self.race.count(len);
        self.record_loan();
        if self.requested.take() == Some(data.addr()) {
            self.unpaced_loan = Some(len);
            // SAFETY: the caller vouches for the loan.
            return unsafe {
                self.lend(signature, data, len, Loan::Remote { address: data.addr() as u64 })
            };
        }
        if !ptr::eq(data, slot) {
            let (streams, start) = (self.gauge.streams(), is_timed.then(Instant::now));
            // SAFETY: the caller vouches for `data`, and the slot holds `len` bytes.
            unsafe { cache::copy(data, slot, len, streams) };
            if let Some(start) = start {
                // The receiver copies about as quickly, and at the same time unless it sends too.
                // After streaming stores it is the slower.
                let halves = if is_one_way { 2 } else { 4 } + u32::from(streams);
                self.race.record(len, Way::Copy, race::pace(start.elapsed() * halves / 2, len));
            }
        }
        self.ring.send(signature, len);
        self.ring.prepare_next(len, is_one_way);
        self.count_long(len);
    }

    /// Sends the reserved message, of at least [`MIN_STREAMED`] bytes, as a loan.
    ///
    /// # Safety
    ///
    /// As for [`Producer::lend`].
    pub unsafe fn lend(&mut self, signature: Signature, data: *const u8, len: usize, loan: Loan) {
        self.requested.set(None);
        // SAFETY: passed on from the caller.
        unsafe { self.ring.lend(signature, data, len, loan) };
        self.count_long(len);
    }

    fn count_long(&mut self, len: usize) {
        if self.ring.are_patches_due(len) {
            self.gauge.read(&self.ring);
        }
    }

    /// Whether every loan is back.
    #[inline]
    pub fn is_flushed(&mut self) -> bool {
        let is_flushed = self.ring.is_flushed();
        if is_flushed {
            self.record_loan();
        }
        is_flushed
    }

    /// Records the pace of a remote loan, if the receiver has reported a new one.
    #[inline]
    fn record_loan(&mut self) {
        let Some(len) = self.unpaced_loan else { return };
        let pace = self.ring.remote_pace();
        if pace != std::mem::replace(&mut self.last_remote_pace, pace) || !self.ring.has_loans() {
            self.race.record(len, Way::Lend, pace);
            self.unpaced_loan = None;
        }
    }
}
