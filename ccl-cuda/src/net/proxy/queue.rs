//! The proxy's end of a kernel's queue. kernels/fifo.cuh is the other.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::kernel::abi::link_flag::{EXACT, ON_DEMAND, SENDER};
use crate::kernel::abi::{
    self, HEADER_BYTES, MAX_DEPTH, QueueControl, REQUEST_ADDRESS_BITS, REQUEST_LENGTH_BITS,
};

const TAG_SHIFT: u32 = REQUEST_ADDRESS_BITS + REQUEST_LENGTH_BITS;

pub struct Queue {
    link: abi::Link,
    pool: u64,
    pub on_device: bool,
    /// The number of the first message on its present link.
    pub first: u32,
}

impl Queue {
    /// The queue of `link`, whose slots lie in the pool at `pool`. If it receives into slots of
    /// its own, all but one are offered at once.
    ///
    /// # Safety
    ///
    /// The link's control block is zeroed host memory that nothing but kernels uses besides. It
    /// and the pool outlive the result.
    pub unsafe fn new(link: &abi::Link, pool: u64, on_device: bool) -> Self {
        let queue = Self { link: *link, pool, on_device, first: 0 };
        let stride = HEADER_BYTES * (1 + usize::from(link.slot_units));
        if link.flags & (SENDER | ON_DEMAND) == 0 {
            for number in 0..queue.depth() - 1 {
                queue.post(number, link.ring + u64::from(number) * stride as u64, stride);
            }
        }
        queue
    }

    /// The same queue on a new link, once `first` messages have been sent and received. Its offers
    /// are still in the control block.
    ///
    /// # Safety
    ///
    /// As for [`Queue::new`], with the control block as the old queue has left it.
    pub unsafe fn resumed(link: &abi::Link, pool: u64, on_device: bool, first: u32) -> Self {
        let queue = Self { link: *link, pool, on_device, first };
        queue.publish(first, first);
        queue
    }

    pub fn peer(&self) -> usize {
        self.link.peer as usize
    }

    /// Its number among all of the rank's queues.
    pub fn number(&self) -> usize {
        self.link.counters as usize
    }

    /// The slots that it receives into.
    pub fn depth(&self) -> u32 {
        if self.is_on_demand() { 1 } else { self.link.depth.into() }
    }

    pub fn sends(&self) -> bool {
        self.link.flags & SENDER != 0
    }

    pub fn is_direct(&self) -> bool {
        self.link.flags & EXACT == 0
    }

    /// Whether the kernel offers a slot only when it waits for the message.
    pub fn is_on_demand(&self) -> bool {
        self.link.flags & ON_DEMAND != 0
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, outlives the queue, and both ends access it whole.
        unsafe { AtomicU64::from_ptr((self.link.credits as usize + offset) as *mut u64) }
    }

    fn request_word(&self, number: u32) -> &AtomicU64 {
        self.word(offset_of!(QueueControl, requests) + number as usize % MAX_DEPTH * 8)
    }

    /// Does what a kernel does to post message `number`.
    pub fn post(&self, number: u32, address: u64, bytes: usize) {
        let address = address / HEADER_BYTES as u64 % (1 << REQUEST_ADDRESS_BITS);
        let tag = u64::from(number.wrapping_add(1)) << TAG_SHIFT;
        let request = tag | address << REQUEST_LENGTH_BITS | bytes as u64;
        self.request_word(number).store(request, Ordering::Release);
    }

    /// The memory to send as message `number`, or to receive it into, once the kernel has said.
    #[inline]
    pub fn request(&self, number: u32) -> Option<NonNull<[u8]>> {
        let request = self.request_word(number).load(Ordering::Acquire);
        if (request ^ u64::from(number.wrapping_add(1)) << TAG_SHIFT) >> TAG_SHIFT != 0 {
            return None;
        }
        // Only the low bits of the address fit, which is enough within the pool.
        let low = (request >> REQUEST_LENGTH_BITS).wrapping_mul(HEADER_BYTES as u64);
        let offset = low.wrapping_sub(self.pool) % ((HEADER_BYTES as u64) << REQUEST_ADDRESS_BITS);
        let data = NonNull::new((self.pool + offset) as *mut u8)?;
        Some(NonNull::slice_from_raw_parts(data, request as usize % (1 << REQUEST_LENGTH_BITS)))
    }

    /// Whether the kernel waits for message `number`, or has read it. It offers a slot as it starts
    /// on each message, and one that it polls for it may pass before the proxy has seen it arrive.
    #[inline]
    pub fn is_wanted(&self, number: u32) -> bool {
        let offer = number.wrapping_add(self.depth() - 1);
        let tag = (self.request_word(offer).load(Ordering::Relaxed) >> TAG_SHIFT) as u32;
        // The word has this offer, a later one, or an earlier one.
        (tag.wrapping_sub(offer.wrapping_add(1)) << (TAG_SHIFT - 32)) as i32 >= 0
    }

    /// Tells the kernel how many messages are done with their slots, and how many of those that
    /// it sent need nothing more from it or its peer.
    #[inline]
    pub fn publish(&self, completed: u32, handed_over: u32) {
        let progress = u64::from(handed_over) << 32 | u64::from(completed);
        self.word(offset_of!(QueueControl, progress)).store(progress, Ordering::Release);
    }
}
