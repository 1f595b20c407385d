//! The host's end of a kernel's queue. kernels/queue.cuh is the other.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ccl_core::Signature;
use ccl_core::transport::Region;

use crate::kernel::abi::{
    self, BROKEN_LINK, CREDIT_BYTES, HEADER_BYTES, ON_DEVICE, ON_DEVICE_BYTES,
};

/// Where one queue lies in pinned memory.
pub struct Queue {
    /// `depth` slots, each a header and `slot_bytes` of payload.
    ring: *mut u8,
    /// The counts of slots that the receiver has released, and that the proxy has flushed.
    credits: *const [AtomicU32; 2],
    /// A power of two.
    depth: u32,
    pub slot_bytes: usize,
    /// The distance from the ring to its device ring, or 0 if it has none.
    device_offset: usize,
}

// SAFETY: `Queue::new` gets the only host end of the queue, for any one thread.
unsafe impl Send for Queue {}

/// Each word of a header holds four bytes of it below a flag, which is the slot's number plus one.
type Header = [AtomicU64; 6];

impl Queue {
    /// Queue `index` of `link`.
    ///
    /// # Safety
    ///
    /// The link has such a queue, in zeroed host memory that outlives the result, and that nothing
    /// but kernels uses besides.
    pub unsafe fn new(link: &abi::Link, index: usize) -> Self {
        let (depth, slot_bytes) = (u32::from(link.depth), link.slot_bytes as usize);
        let ring = link.ring as usize + index * depth as usize * (HEADER_BYTES + slot_bytes);
        let credits = link.credits as usize + index * CREDIT_BYTES;
        Self {
            ring: ring as _,
            credits: credits as _,
            depth,
            slot_bytes,
            device_offset: link.device_offset as usize,
        }
    }

    /// All its slots.
    pub fn region(&self) -> Region {
        Region::host(self.ring, self.depth as usize * (HEADER_BYTES + self.slot_bytes))
    }

    fn slot(&self, number: u32) -> NonNull<u8> {
        let index = (number & (self.depth - 1)) as usize;
        // SAFETY: the ring holds `depth` slots.
        unsafe { NonNull::new_unchecked(self.ring.add(index * (HEADER_BYTES + self.slot_bytes))) }
    }

    fn header(&self, number: u32) -> &Header {
        // SAFETY: slots start with an aligned header, which both ends access in whole words.
        unsafe { self.slot(number).cast().as_ref() }
    }

    fn credits(&self) -> &[AtomicU32; 2] {
        // SAFETY: the memory outlives the proxy, and both ends access it in whole words.
        unsafe { &*self.credits }
    }

    pub fn payload(&self, number: u32) -> NonNull<u8> {
        // SAFETY: the payload follows the header.
        unsafe { self.slot(number).add(HEADER_BYTES) }
    }

    /// The slot in the device ring, if a payload of `len` bytes goes there.
    pub fn payload_on_device(&self, number: u32, len: usize) -> Option<NonNull<u8>> {
        let address = self.payload(number).as_ptr().addr().wrapping_add(self.device_offset);
        NonNull::new(address as *mut u8)
            .filter(|_| self.device_offset != 0 && len >= ON_DEVICE_BYTES)
    }

    /// The signature and length of message `number`, once the kernel has sent it.
    pub fn peek(&self, number: u32) -> Option<(Signature, usize)> {
        let mut parts = [0; 6];
        for (part, word) in parts.iter_mut().zip(self.header(number)) {
            let word = word.load(Ordering::Acquire);
            if (word >> 32) as u32 != number.wrapping_add(1) {
                return None;
            }
            *part = word as u32;
        }
        let [signature @ .., len, _access] = parts;
        Some((bytemuck::cast(signature), (len as usize).min(self.slot_bytes)))
    }

    /// Lets the kernel reuse the slots of the first `count` messages.
    pub fn release(&self, count: u32) {
        self.credits()[0].store(count, Ordering::Release);
    }

    /// Tells the kernel that the first `count` messages will arrive even if this process exits.
    pub fn mark_flushed(&self, count: u32) {
        self.release(count);
        self.credits()[1].store(count, Ordering::Release);
    }

    /// Whether the kernel is done with the slot for message `number`.
    pub fn has_room(&self, number: u32) -> bool {
        number.wrapping_sub(self.credits()[0].load(Ordering::Acquire)) < self.depth
    }

    /// Hands the kernel message `number`. It never grants access, so a peer on the network cannot
    /// make the kernel follow an address.
    pub fn publish(&self, number: u32, signature: Signature, len: u32, is_on_device: bool) {
        let [a, b, c, d]: [u32; 4] = bytemuck::cast(signature);
        let stamp = u64::from(number.wrapping_add(1)) << 32;
        for (word, part) in self.header(number).iter().zip([
            a,
            b,
            c,
            d,
            len,
            if is_on_device { ON_DEVICE } else { 0 },
        ]) {
            word.store(stamp | u64::from(part), Ordering::Release);
        }
    }

    /// Fails the call that needs message `number`, if there ever is one.
    pub fn publish_broken(&self, number: u32) {
        self.publish(number, Signature::default(), BROKEN_LINK, false);
    }
}
