//! A message on the wire: a header, then the payload.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use ccl_core::Signature;

/// Bounds a link's memory, which is three messages and what its socket holds.
pub(crate) const MAX_PAYLOAD: usize = 1 << 20;
pub(crate) const HEADER: usize = size_of::<Header>();
const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub signature: Signature,
    /// The payload's length.
    pub len: u32,
    /// How many messages the sender has received from the other end, wrapping.
    pub seen: u32,
}

/// Room for frames, placed so that the payload of the first starts a cache line.
#[derive(Default)]
pub(crate) struct FrameBuffer {
    bytes: Box<[u8]>,
    offset: usize,
}

impl FrameBuffer {
    /// Has room for `payload` bytes between two headers. Pages cost nothing until they are used.
    pub fn new(payload: usize) -> Self {
        let len = payload.max(1024).next_power_of_two() + 2 * HEADER;
        let bytes = vec![0; len + CACHE_LINE].into_boxed_slice();
        Self { offset: (bytes.as_ptr().addr() + HEADER).wrapping_neg() % CACHE_LINE, bytes }
    }

    #[inline]
    pub fn fits(&self, payload: usize) -> bool {
        self.bytes.len() >= payload + 2 * HEADER + CACHE_LINE
    }
}

impl Deref for FrameBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.offset..]
    }
}

impl DerefMut for FrameBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.offset..]
    }
}
