//! A port in use, with the completion queues of its links.

use std::io;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use crate::address::Endpoint;
use crate::port::{Gid, Port};
use crate::settings::Settings;
use crate::verbs::{CompletionChannel, CompletionQueue, Device, Path, RECEIVE_DEPTH, SEND_DEPTH};

/// A completion queue is unusable after an overrun, so each has room for all that its links can
/// have in flight.
const LINKS_PER_QUEUE: usize = 32;
/// The 1 is for a link's loopback pair.
const ENTRIES_PER_LINK: usize = SEND_DEPTH + RECEIVE_DEPTH + 1;

pub struct Rail {
    pub name: String,
    pub device: Arc<Device>,
    pub endpoint: Endpoint,
    pub gid: Gid,
    pub queues: Vec<Arc<CompletionQueue>>,
    port: u8,
    channel: Option<Arc<CompletionChannel>>,
    links: usize,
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
            port: port.number,
            channel: None,
            links: 0,
        }
    }

    pub fn path(&self, to: &Endpoint, settings: &Settings) -> Path {
        Path::new(self.port, self.gid.index, &self.endpoint, to, settings)
    }

    /// The queue for one more link. Its events make `sleep` readable.
    pub fn queue_for_link(&mut self, sleep: &Epoll) -> io::Result<Arc<CompletionQueue>> {
        let index = self.links / LINKS_PER_QUEUE;
        if index == self.queues.len() {
            let channel = match &self.channel {
                Some(channel) => channel,
                None => {
                    let channel = CompletionChannel::new(&self.device)?;
                    sleep.add(&channel, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
                    self.channel.insert(Arc::new(channel))
                }
            };
            let queue = CompletionQueue::new(channel, LINKS_PER_QUEUE * ENTRIES_PER_LINK)?;
            queue.notify()?;
            self.queues.push(Arc::new(queue));
        }
        self.links += 1;
        Ok(self.queues[index].clone())
    }

    /// Consumes earlier events, and requests one at the next completion.
    pub fn arm(&self) -> io::Result<()> {
        self.channel.iter().for_each(|channel| channel.clear());
        self.queues.iter().try_for_each(|queue| queue.notify())
    }
}
