//! A link's send buffers: the reserved slot, and the messages that the kernel had no room for.

use std::io;
use std::net::TcpStream;
use std::ops::Range;
use std::ptr::NonNull;

use ccl_core::transport::MIN_LINK_DEPTH;

use crate::frame::{FrameBuffer, HEADER, Header};
use crate::socket;

#[derive(Default)]
struct Frame {
    buffer: FrameBuffer,
    unsent: Range<usize>,
}

/// The kernel's buffers can be of any size, so the depth that a link promises is kept here. While
/// the kernel keeps up, only the first frame is ever used.
#[derive(Default)]
pub(crate) struct Outbox {
    /// The frames that wait, oldest first, and then the slot.
    frames: [Frame; MIN_LINK_DEPTH],
    waiting: usize,
}

impl Outbox {
    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<NonNull<u8>> {
        let Frame { buffer, .. } = self.frames.get_mut(self.waiting)?;
        if !buffer.fits(len) {
            *buffer = FrameBuffer::new(len);
        }
        Some(NonNull::from(&mut buffer[HEADER..]).cast())
    }

    /// Sends the reserved message, whose payload is `borrowed` or else in the slot. What the
    /// kernel does not take at once is copied.
    #[inline]
    pub fn send(
        &mut self,
        stream: Option<&TcpStream>,
        header: Header,
        borrowed: Option<&[u8]>,
    ) -> io::Result<()> {
        let stream = stream.filter(|_| self.waiting == 0);
        let Frame { buffer, unsent } = &mut self.frames[self.waiting];
        let frame = &mut buffer[..HEADER + header.len as usize];
        frame[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        let sent = match (stream, borrowed) {
            (None, _) => 0,
            (Some(stream), None) => socket::send(stream, frame, &[])?,
            (Some(stream), Some(payload)) => socket::send(stream, &frame[..HEADER], payload)?,
        };
        if sent < frame.len() {
            if let Some(payload) = borrowed {
                let done = sent.saturating_sub(HEADER);
                frame[HEADER + done..].copy_from_slice(&payload[done..]);
            }
            *unsent = sent..frame.len();
            self.waiting += 1;
        }
        Ok(())
    }

    /// Hands waiting frames to the kernel for as long as it has room.
    #[inline]
    pub fn push(&mut self, stream: &TcpStream) -> io::Result<()> {
        while self.waiting > 0 {
            let Frame { buffer, unsent } = &mut self.frames[0];
            unsent.start += socket::send(stream, &buffer[unsent.clone()], &[])?;
            if unsent.start < unsent.end {
                break;
            }
            self.frames.rotate_left(1);
            self.waiting -= 1;
        }
        Ok(())
    }

    /// Where the reserved message's payload goes.
    #[inline]
    pub fn slot(&self) -> *const u8 {
        self.frames[self.waiting].buffer[HEADER..].as_ptr()
    }
}
