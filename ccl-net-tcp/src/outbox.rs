//! A link's send buffers: the reserved slot, and all that the peer's host has not acknowledged.
//!
//! The kernel drops those bytes when a connection breaks, so they are kept here to be sent again.
//! Positions count the bytes of the link, over all its connections.

use std::collections::VecDeque;
use std::io;
use std::mem::take;
use std::net::TcpStream;
use std::ptr::NonNull;

use ccl_core::transport::MIN_LINK_DEPTH;

use crate::frame::{FrameBuffer, HEADER, Header};
use crate::socket;

/// A message with a payload up to this long may share a buffer with others.
const SHORT_PAYLOAD: usize = 4 << 10;
/// Short messages share a buffer until it holds this much.
const SHARED_BYTES: usize = 16 << 10;
/// A peer that answers each message leaves no more buffers than this in use. Up to here, short
/// messages are not copied together, and the kernel is not asked about them.
const FEW_SEGMENTS: usize = 2;
/// Twice what a socket holds by default.
const MAX_SPARE_BYTES: usize = 8 << 20;

/// A payload in the caller's memory.
#[derive(Clone, Copy)]
pub(crate) struct Borrowed(*const [u8]);

// SAFETY: it is only read, and stands for a shared slice.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl Borrowed {
    /// # Safety
    ///
    /// `payload` stays valid and unchanged until its outbox has returned or abandoned it.
    pub unsafe fn new(payload: *const [u8]) -> Self {
        Self(payload)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: vouched for by the caller of `new`.
        unsafe { &*self.0 }
    }
}

/// One message, and any short ones that follow it.
struct Segment {
    start: u64,
    len: usize,
    buffer: FrameBuffer,
    /// Stands in for all of `buffer` after the first header.
    borrowed: Option<Borrowed>,
}

impl Segment {
    fn end(&self) -> u64 {
        self.start + self.len as u64
    }

    /// Copies what is not `acknowledged` of a borrowed payload.
    fn return_payload(&mut self, acknowledged: u64) {
        if let Some(payload) = self.borrowed.take() {
            let done = acknowledged.saturating_sub(self.start + HEADER as u64) as usize;
            self.buffer[HEADER + done..self.len].copy_from_slice(&payload.bytes()[done..]);
        }
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    slot: FrameBuffer,
    is_reserved: bool,
    segments: VecDeque<Segment>,
    spares: Vec<FrameBuffer>,
    /// Where the latest messages end, oldest first. The kernel's buffers can be of any size, so the
    /// depth that a link promises is kept here.
    ends: [u64; MIN_LINK_DEPTH],
    /// Up to here, bytes have been handed to the present connection.
    written: u64,
    acknowledged: u64,
    has_borrowed: bool,
}

impl Outbox {
    #[inline]
    pub fn end(&self) -> u64 {
        self.ends[MIN_LINK_DEPTH - 1]
    }

    /// How many bytes wait for room in the kernel.
    #[inline]
    pub fn waiting(&self) -> u64 {
        self.end() - self.written
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Whether all is known to have been acknowledged.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    #[inline]
    pub fn has_borrowed(&self) -> bool {
        self.has_borrowed
    }

    #[inline]
    pub fn reserve(&mut self, stream: Option<&TcpStream>, len: usize) -> Option<NonNull<u8>> {
        if self.ends[0] > self.written && !self.is_reserved {
            return None;
        }
        if !self.slot.fits(len) {
            self.replace_slot(stream, len);
        }
        self.is_reserved = true;
        Some(NonNull::from(&mut self.slot[HEADER..]).cast())
    }

    /// Where the reserved message's payload goes.
    #[inline]
    pub fn slot(&self) -> *const u8 {
        self.slot[HEADER..].as_ptr()
    }

    /// Queues the reserved message, whose payload is `borrowed` or else in the slot.
    #[inline(always)]
    pub fn add(&mut self, header: Header, borrowed: Option<Borrowed>) {
        let (start, len) = (self.end(), HEADER + header.len as usize);
        self.slot[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        self.ends.rotate_left(1);
        (self.ends[MIN_LINK_DEPTH - 1], self.is_reserved) = (start + len as u64, false);
        self.has_borrowed |= borrowed.is_some();
        let is_short = borrowed.is_none() && len <= HEADER + SHORT_PAYLOAD;
        let shares = is_short && self.segments.len() >= FEW_SEGMENTS;
        match self.segments.back_mut() {
            Some(last) if shares && last.borrowed.is_none() && last.len + len <= SHARED_BYTES => {
                last.buffer[last.len..][..len].copy_from_slice(&self.slot[..len]);
                last.len += len;
            }
            _ => {
                let buffer = take(&mut self.slot);
                self.segments.push_back(Segment { start, len, buffer, borrowed });
            }
        }
    }

    /// Hands waiting bytes to the kernel for as long as it has room.
    #[inline(always)]
    pub fn push(&mut self, stream: &TcpStream) -> io::Result<()> {
        let first = self.segments.partition_point(|segment| segment.end() <= self.written);
        for segment in self.segments.range(first..) {
            let done = (self.written - segment.start) as usize;
            self.written += match &segment.borrowed {
                None => socket::send(stream, &segment.buffer[done..segment.len], &[]),
                Some(payload) => {
                    let header = &segment.buffer[done.min(HEADER)..HEADER];
                    socket::send(stream, header, &payload.bytes()[done.saturating_sub(HEADER)..])
                }
            }? as u64;
            if self.written < segment.end() {
                break;
            }
        }
        Ok(())
    }

    /// Frees what the peer's host has acknowledged on `stream`, which may have broken since.
    pub fn trim(&mut self, stream: Option<&TcpStream>) {
        let Some(stream) = stream.filter(|_| self.acknowledged < self.written) else { return };
        self.acknowledge(self.written.saturating_sub(socket::unacknowledged(stream)));
    }

    /// Frees all but the latest `unreleased` messages, without a system call.
    #[inline(always)]
    pub fn trim_released(&mut self, unreleased: usize) {
        if let Some(&end) = self.ends.iter().rev().nth(unreleased) {
            self.acknowledge(end.min(self.written));
        }
    }

    #[inline(always)]
    fn acknowledge(&mut self, acknowledged: u64) {
        self.acknowledged = self.acknowledged.max(acknowledged);
        while self.segments.front().is_some_and(|segment| segment.end() <= self.acknowledged) {
            let has_room = self.spares.iter().map(|it| it.len()).sum::<usize>() < MAX_SPARE_BYTES;
            self.spares.extend(self.segments.pop_front().map(|it| it.buffer).filter(|_| has_room));
        }
    }

    /// Stops using the caller's memory for the message that ends at `end`.
    pub fn return_one(&mut self, end: u64) {
        if let Some(segment) = self.segments.iter_mut().find(|segment| segment.end() == end) {
            segment.return_payload(self.acknowledged);
        }
        self.has_borrowed = self.segments.iter().any(|segment| segment.borrowed.is_some());
    }

    /// Stops using the caller's memory.
    pub fn return_all(&mut self) {
        self.segments.iter_mut().for_each(|segment| segment.return_payload(self.acknowledged));
        self.has_borrowed = false;
    }

    /// Goes back to the oldest byte that may not have arrived, and returns its position.
    pub fn rewind(&mut self) -> u64 {
        self.written = self.acknowledged;
        self.written
    }

    /// Forgets all that has been sent, for a link that will send no more. The slot stays.
    pub fn abandon(&mut self) {
        *self = Self { slot: take(&mut self.slot), ..Self::default() };
    }

    /// The buffer that was freed last is the likeliest to be in the cache.
    fn replace_slot(&mut self, stream: Option<&TcpStream>, len: usize) {
        let needs_long = len > SHORT_PAYLOAD && !self.spares.last().is_some_and(|it| it.fits(len));
        if needs_long || self.segments.len() > FEW_SEGMENTS {
            self.trim(stream);
        }
        let fitting = std::iter::from_fn(|| self.spares.pop()).find(|buffer| buffer.fits(len));
        self.slot = fitting.unwrap_or_else(|| FrameBuffer::new(len.max(SHARED_BYTES)));
    }
}

#[cfg(test)]
mod tests;
