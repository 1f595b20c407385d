//! What the two ends of a direct link tell each other over the side channel.

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};

use super::link::Counts;
use crate::abi::Handle;

pub enum Message {
    /// The sender listens.
    Offer(Handle),
    /// It has connected, accepted and registered.
    Opened,
    /// It could not, for this reason. Only the end of a long one is sent.
    Failed(String),
    /// It sends no more, and has posted this much.
    Closing(Counts),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    kind: u8,
    /// Its width bounds the links that a peer can make this rank open.
    channel: u8,
    _padding: [u8; 6],
    body: Handle,
}

impl Frame {
    pub fn new(channel: u8, message: Message) -> Self {
        let mut body = Handle::zeroed();
        let kind = match message {
            Message::Offer(handle) => {
                body = handle;
                0
            }
            Message::Opened => 1,
            Message::Failed(cause) => {
                let tail = &cause.as_bytes()[cause.len().saturating_sub(size_of::<Handle>())..];
                bytes_of_mut(&mut body)[..tail.len()].copy_from_slice(tail);
                2
            }
            Message::Closing(Counts { sends, receives }) => {
                [body[0], body[1]] = [sends, receives];
                3
            }
        };
        Self { kind, channel, _padding: [0; _], body }
    }

    /// The channel and the message, unless its kind is unknown.
    pub fn decode(&self) -> Option<(u8, Message)> {
        let text = || String::from_utf8_lossy(bytes_of(&self.body)).replace(char::is_control, "");
        let message = match self.kind {
            0 => Message::Offer(self.body),
            1 => Message::Opened,
            2 => Message::Failed(text()),
            3 => Message::Closing(Counts { sends: self.body[0], receives: self.body[1] }),
            _ => return None,
        };
        Some((self.channel, message))
    }
}
