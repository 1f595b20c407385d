//! Completion queues, and the descriptor that wakes a rank for them.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::{Counter, Device, check_object, check_status, sys};

/// A work completion.
pub struct Completion<'a>(&'a sys::ibv_wc);

impl Completion<'_> {
    pub fn id(&self) -> u64 {
        self.0.wr_id()
    }

    pub fn immediate(&self) -> Option<u32> {
        self.0.imm_data()
    }

    /// What went wrong, if anything did.
    pub fn fault(&self) -> Option<String> {
        let (status, vendor_code) = self.0.error()?;
        // SAFETY: it gives a static string for any status.
        let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) }.to_string_lossy();
        Some(format!("{text} (status {status}, vendor code {vendor_code:#x})"))
    }
}

pub struct CompletionChannel {
    channel: NonNull<sys::ibv_comp_channel>,
    pub(super) device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionChannel {}
// SAFETY: as above.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        // SAFETY: the context is open.
        let channel =
            check_object(unsafe { sys::ibv_create_comp_channel(device.context.as_ptr()) })?;
        let channel = Self { channel, device: device.clone() };
        fcntl(&channel, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(channel)
    }

    /// Takes all events, after which the descriptor is no longer readable.
    pub fn clear(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: an event names a live queue, since destroying a queue removes its events.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut context) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queues hold on to it, so they are gone.
        unsafe { sys::ibv_destroy_comp_channel(self.channel.as_ptr()) };
    }
}

pub struct CompletionQueue {
    pub(super) queue: NonNull<sys::ibv_cq>,
    pub(super) channel: Arc<CompletionChannel>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(channel: &Arc<CompletionChannel>, entries: usize) -> io::Result<Self> {
        let (context, events) = (channel.device.context.as_ptr(), channel.channel.as_ptr());
        // SAFETY: the context and its channel are open.
        let queue =
            unsafe { sys::ibv_create_cq(context, entries as i32, ptr::null_mut(), events, 0) };
        let queue = check_object(queue)?;
        channel.device.counters.add(Counter::CompletionQueues);
        Ok(Self { queue, channel: channel.clone() })
    }

    /// Hands every waiting completion to `handle`.
    pub fn drain(&self, mut handle: impl FnMut(Completion)) -> io::Result<()> {
        const BATCH: usize = 16;
        let poll = self.channel.device.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        // Zeroed, since providers fill in only the fields that apply.
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::zeroed() }; BATCH];
        loop {
            // SAFETY: the batch has room for that many.
            let count =
                unsafe { poll(self.queue.as_ptr(), BATCH as i32, batch.as_mut_ptr().cast()) };
            let count = usize::try_from(count).map_err(|_| io::ErrorKind::InvalidData)?;
            // SAFETY: all fields are integers.
            batch[..count]
                .iter()
                .for_each(|entry| handle(Completion(unsafe { entry.assume_init_ref() })));
            if count < BATCH {
                return Ok(());
            }
        }
    }

    /// Asks for one event on the channel, at the next completion.
    pub fn notify(&self) -> io::Result<()> {
        let notify = self.channel.device.operations().req_notify_cq;
        // SAFETY: the queue is live.
        check_status(unsafe { notify.ok_or(io::ErrorKind::Unsupported)?(self.queue.as_ptr(), 0) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold on to it, so they are gone.
        unsafe { sys::ibv_destroy_cq(self.queue.as_ptr()) };
    }
}
