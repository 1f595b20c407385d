//! The sending half of a link: sends each payload eagerly or by rendezvous, as the tuner chooses.

use std::cell::Cell;
use std::ptr;
use std::time::Instant;

use ccl_core::Signature;

use crate::cache;
use crate::protocol_tuner::{self, MIN_CMA, Protocol, ProtocolTuner};
use crate::ring::{MAX_MESSAGE, MIN_STREAMED, Producer, Rendezvous};
use crate::store_mode::StoreModeProbe;

pub struct Sender {
    pub ring: Producer,
    tuner: ProtocolTuner,
    store_mode: StoreModeProbe,
    /// Replaces the ring's slot while streaming stores are faster, since callers fill a slot with
    /// ordinary stores.
    staging: Vec<u8>,
    /// The payload for which a rendezvous was requested. The caller may still send it eagerly.
    requested: Cell<Option<usize>>,
    /// The length of a CMA rendezvous whose cost is still to be recorded.
    unrecorded_cma_len: Option<usize>,
    last_cma_cost: u32,
}

impl Sender {
    pub fn new(ring: Producer) -> Self {
        Self {
            ring,
            tuner: ProtocolTuner::default(),
            store_mode: StoreModeProbe::default(),
            staging: Vec::new(),
            requested: Cell::new(None),
            unrecorded_cma_len: None,
            last_cma_cost: 0,
        }
    }

    /// The slot for the next message, if there is known to be room. `len` is at most
    /// [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        let slot = self.ring.reserve(len)?;
        if len < MIN_STREAMED || !self.store_mode.streams() {
            return Some(slot);
        }
        self.staging.reserve_exact(MAX_MESSAGE);
        Some(self.staging.as_mut_ptr())
    }

    /// Whether the next payload should go by CMA rendezvous.
    pub fn wants_rendezvous(&self, data: *const u8, len: usize) -> bool {
        let wants = self.is_tuned(len) && self.tuner.protocol(len) == Protocol::Rendezvous;
        self.requested.set(wants.then_some(data.addr()));
        wants
    }

    fn is_tuned(&self, len: usize) -> bool {
        len >= MIN_CMA && self.ring.allows_rendezvous(Rendezvous::Cma { address: 0 })
    }

    /// Sends the reserved message, whose payload is at `data`.
    ///
    /// # Safety
    ///
    /// `data` is readable for `len` bytes, which is the reserved length. If
    /// [`wants_rendezvous`](Self::wants_rendezvous) returned true for it, it stays readable as
    /// [`Producer::send_rendezvous`] requires.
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
        let is_timed = self.is_tuned(len) && self.tuner.count(len);
        self.record_cma_cost();
        if self.requested.take() == Some(data.addr()) {
            self.unrecorded_cma_len = Some(len);
            let rendezvous = Rendezvous::Cma { address: data.addr() as u64 };
            // SAFETY: the caller keeps `data` readable until the flush.
            return unsafe { self.send_rendezvous(signature, data, len, rendezvous) };
        }
        if !ptr::eq(data, slot) {
            let (streams, start) = (self.store_mode.streams(), is_timed.then(Instant::now));
            // SAFETY: the caller vouches for `data`, and the slot holds `len` bytes.
            unsafe { cache::copy(data, slot, len, streams) };
            if let Some(start) = start {
                // The receiver's copy takes about as long, and overlaps this one unless it is
                // sending too. After streaming stores, it takes longer.
                let halves = if is_one_way { 2 } else { 4 } + u32::from(streams);
                let cost = protocol_tuner::ns_per_mib(start.elapsed() * halves / 2, len);
                self.tuner.record(len, Protocol::Eager, cost);
            }
        }
        self.ring.send(signature, len);
        self.ring.prepare_next(len, is_one_way);
        self.count_long(len);
    }

    /// Sends the reserved message, of at least [`MIN_STREAMED`] bytes, by rendezvous.
    ///
    /// # Safety
    ///
    /// As for [`Producer::send_rendezvous`].
    pub unsafe fn send_rendezvous(
        &mut self,
        signature: Signature,
        data: *const u8,
        len: usize,
        rendezvous: Rendezvous,
    ) {
        self.requested.set(None);
        // SAFETY: passed on from the caller.
        unsafe { self.ring.send_rendezvous(signature, data, len, rendezvous) };
        self.count_long(len);
    }

    fn count_long(&mut self, len: usize) {
        if self.ring.is_probe_due(len) {
            self.store_mode.measure(&self.ring);
        }
    }

    /// Whether every rendezvous has completed.
    #[inline]
    pub fn is_flushed(&mut self) -> bool {
        let is_flushed = self.ring.is_flushed();
        if is_flushed {
            self.record_cma_cost();
        }
        is_flushed
    }

    /// Records the cost of a CMA rendezvous, if the receiver has reported a new one.
    #[inline]
    fn record_cma_cost(&mut self) {
        let Some(len) = self.unrecorded_cma_len else { return };
        let cost = self.ring.cma_cost();
        if cost != std::mem::replace(&mut self.last_cma_cost, cost) || !self.ring.has_rendezvous() {
            self.tuner.record(len, Protocol::Rendezvous, cost);
            self.unrecorded_cma_len = None;
        }
    }
}
