//! The sending half of a link: puts each payload into the ring, or lends it, as the race says.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use ccl_core::Signature;

use crate::cache;
use crate::race::{self, MIN_RACED, Race, Turn, Way};
use crate::ring::{Loan, MAX_MESSAGE, Producer};

pub struct Sender {
    pub ring: Producer,
    race: Race,
    /// Stands in for the ring's slot while streaming wins, since callers use ordinary stores.
    staging: Vec<u8>,
    /// The address that was asked for as a loan. The turn may change before it is sent.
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
        if len < MIN_RACED || !self.race.streams(len) {
            return Some(slot);
        }
        self.staging.reserve_exact(MAX_MESSAGE);
        Some(self.staging.as_mut_ptr())
    }

    /// Whether the next payload, at least [`MIN_RACED`] long, should be lent.
    pub fn wants_loan(&self, data: *const u8, len: usize, is_one_way: bool) -> bool {
        let wants = self.turn(len, is_one_way).way == Way::Remote;
        self.requested.set(wants.then_some(data.addr()));
        wants
    }

    fn turn(&self, len: usize, is_one_way: bool) -> Turn {
        if !self.ring.is_warm() {
            return Turn { way: Way::Cached, is_timed: false };
        }
        let may_lend = self.ring.may_lend(Loan::Remote { address: 0 });
        self.race.turn(len, may_lend, is_one_way)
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
        if len >= MIN_RACED {
            // SAFETY: passed on from the caller.
            return unsafe { self.send_raced(signature, data, len, is_one_way) };
        }
        if !ptr::eq(data, slot) {
            // SAFETY: the caller vouches for `data`, and the slot holds `len` bytes.
            unsafe { ptr::copy_nonoverlapping(data, slot, len) };
        }
        self.ring.send(signature, len);
        self.ring.prepare_next(len, is_one_way);
    }

    #[inline(never)]
    unsafe fn send_raced(
        &mut self,
        signature: Signature,
        data: *const u8,
        len: usize,
        is_one_way: bool,
    ) {
        let slot = self.ring.reserved(len);
        let Turn { way, is_timed } = self.turn(len, is_one_way);
        self.race.count(len, way);
        self.record_loan();
        if self.requested.take() == Some(data.addr()) && way == Way::Remote {
            self.unpaced_loan = Some(len);
            let loan = Loan::Remote { address: data.addr() as u64 };
            // SAFETY: the caller vouches for the loan.
            return unsafe { self.ring.lend(signature, data, len, loan) };
        }
        if !ptr::eq(data, slot) {
            let streams =
                if way == Way::Remote { self.race.streams(len) } else { way == Way::Streamed };
            let start = (is_timed && way != Way::Remote).then(Instant::now);
            // SAFETY: the caller vouches for `data`, and the slot holds `len` bytes.
            unsafe { cache::copy(data, slot, len, streams) };
            if let Some(start) = start {
                // Stores that are still on their way belong to the time.
                fence(Ordering::SeqCst);
                self.race.record(len, way, race::pace(start.elapsed(), len));
            }
        }
        self.ring.send(signature, len);
        self.ring.prepare_next(len, is_one_way);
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
            self.race.record(len, Way::Remote, pace);
            self.unpaced_loan = None;
        }
    }
}
