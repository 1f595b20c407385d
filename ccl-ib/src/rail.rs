//! A port in use, with the completion queues and memory that its links share.

use std::io;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use crate::address::Endpoint;
use crate::port::{Gid, Port};
use crate::settings::Settings;
use crate::verbs::{Access, Buffer, BufferPart, CompletionChannel, CompletionQueue, Device, Path};

/// The entries of a rail's first completion queue.
const FIRST_QUEUE: usize = 4095;
/// Small parts of pinned memory are cut from buffers of this size, to save registrations.
const BUFFER_BYTES: usize = 32 << 10;

pub struct Rail {
    pub name: String,
    pub device: Arc<Device>,
    pub endpoint: Endpoint,
    pub gid: Gid,
    pub queues: Vec<Arc<CompletionQueue>>,
    /// Whether `CCL_GPUDIRECT_NICS` names it, and it has refused no GPU memory.
    pub has_gpudirect: bool,
    port: u8,
    channel: Option<Arc<CompletionChannel>>,
    /// The entries of the newest queue, and those of them that no link has claimed.
    queue_entries: usize,
    free_entries: usize,
    /// The newest buffer, and the bytes of it that are taken.
    buffer: Option<(Arc<Buffer>, usize)>,
}

impl Rail {
    pub fn new(device: Arc<Device>, port: &Port, gid: Gid, settings: &Settings) -> Self {
        let preferred = settings.near.contains(&port.device);
        Self {
            name: port.to_string(),
            device,
            endpoint: Endpoint::new(port, gid, preferred),
            gid,
            queues: Vec::new(),
            has_gpudirect: settings.allows_gpudirect(&port.device),
            port: port.number,
            channel: None,
            queue_entries: 0,
            free_entries: 0,
            buffer: None,
        }
    }

    pub fn path(&self, to: &Endpoint, settings: &Settings) -> Path {
        Path::new(self.port, self.gid.index, &self.endpoint, to, settings)
    }

    /// The queue for one more link. Its events make `sleep` readable.
    ///
    /// A queue is unusable after an overrun, so each link claims all the `entries` that it can have
    /// waiting. Each queue is twice the size of the last, so thousands of links have few to poll.
    pub fn queue_for_link(
        &mut self,
        entries: usize,
        sleep: &Epoll,
    ) -> io::Result<Arc<CompletionQueue>> {
        if self.free_entries < entries {
            let channel = match &self.channel {
                Some(channel) => channel,
                None => {
                    let channel = CompletionChannel::new(&self.device)?;
                    sleep.add(&channel, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
                    self.channel.insert(Arc::new(channel))
                }
            };
            // Providers add one entry, and round up to a power of two.
            let size = FIRST_QUEUE.max(2 * self.queue_entries + 1);
            let size = size.min(self.device.max_completions()).max(entries);
            let queue = CompletionQueue::new(channel, size)?;
            queue.notify()?;
            self.queues.push(Arc::new(queue));
            (self.queue_entries, self.free_entries) = (size, size);
        }
        self.free_entries -= entries;
        Ok(self.queues[self.queues.len() - 1].clone())
    }

    /// A few pinned bytes for one more link, for which peers have no key.
    pub fn memory_for_link(&mut self, len: usize) -> io::Result<BufferPart> {
        let (buffer, start) = match self.buffer.take() {
            Some((buffer, taken)) if taken + len <= BUFFER_BYTES => (buffer, taken),
            _ => (Arc::new(Buffer::new(&self.device, BUFFER_BYTES, Access::Target)?), 0),
        };
        self.buffer = Some((buffer.clone(), start + len));
        Ok(BufferPart { buffer, start })
    }

    /// Consumes earlier events, and requests one at the next completion.
    pub fn arm(&self) -> io::Result<()> {
        self.channel.iter().for_each(|channel| channel.clear());
        self.queues.iter().try_for_each(|queue| queue.notify())
    }
}

/// Each device once. The ports of one follow each other.
pub fn devices_of(rails: &[Rail]) -> impl Iterator<Item = &Device> {
    rails.chunk_by(|a, b| Arc::ptr_eq(&a.device, &b.device)).map(|rails| &*rails[0].device)
}
