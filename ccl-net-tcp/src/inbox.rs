//! A link's receive buffer, which splits the byte stream into messages.

use std::io::{self, ErrorKind, IoSliceMut, Read};
use std::ops::Range;

use crate::frame::{FrameBuffer, HEADER, Header, MAX_PAYLOAD};

/// A shorter payload is copied to its target, as that is cheaper than a second system call.
const DIRECT_PAYLOAD: usize = 16 << 10;
/// The most that is read before its header is known. What belongs in a target is copied again.
const READ_AHEAD: usize = (64 << 10) + HEADER;

#[derive(Default)]
pub(crate) struct Inbox {
    buffer: FrameBuffer,
    /// The bytes in the buffer that have been read and not consumed.
    unread: Range<usize>,
    /// The oldest message's header, which has been checked and consumed.
    header: Option<Header>,
    /// How much of its payload is in the caller's target, if it goes there.
    in_target: Option<usize>,
    /// How many messages have been released, wrapping.
    pub released: u32,
    /// The peer's own count, as of its latest message.
    pub released_by_peer: u32,
}

impl Inbox {
    /// The oldest message and where its payload is. It fails with `WouldBlock` until all is there,
    /// and with `InvalidData` on a length that no sender uses.
    #[inline(always)]
    pub fn receive(
        &mut self,
        mut stream: impl Read,
        target: Option<&mut [u8]>,
    ) -> io::Result<(Header, *const u8)> {
        let target = target.filter(|target| target.len() >= DIRECT_PAYLOAD);
        let (header, is_new) = match self.header {
            Some(header) => (header, false),
            None => (self.read_header(&mut stream, target.is_some())?, true),
        };
        let len = header.len as usize;
        match target.filter(|target| target.len() == len && (is_new || self.in_target.is_some())) {
            Some(target) => {
                self.fill_target(&mut stream, target)?;
                Ok((header, target.as_ptr()))
            }
            None => {
                if self.unread.len() < len {
                    self.make_room(len);
                    // Stopping after the next header leaves little to move to the front.
                    self.fill(&mut stream, len, len + HEADER)?;
                }
                Ok((header, self.buffer[self.unread.clone()].as_ptr()))
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.header.is_none() && self.unread.is_empty()
    }

    #[inline]
    pub fn release(&mut self) {
        let Some(header) = self.header.take() else { return };
        if self.in_target.take().is_none() {
            self.unread.start += header.len as usize;
        }
        self.released = self.released.wrapping_add(1);
    }

    #[inline(always)]
    fn read_header(&mut self, stream: &mut impl Read, has_target: bool) -> io::Result<Header> {
        if self.unread.len() < HEADER {
            self.move_unread(0, 0);
            self.fill(stream, HEADER, if has_target { HEADER } else { READ_AHEAD })?;
        }
        let header: Header =
            bytemuck::pod_read_unaligned(&self.buffer[self.unread.start..][..HEADER]);
        if header.len as usize > MAX_PAYLOAD {
            let problem = format!("it announced a message of {} bytes", header.len);
            return Err(io::Error::new(ErrorKind::InvalidData, problem));
        }
        self.unread.start += HEADER;
        self.released_by_peer = header.seen;
        Ok(*self.header.insert(header))
    }

    fn make_room(&mut self, payload: usize) {
        if self.unread.start + payload + HEADER > self.buffer.len() || self.unread.is_empty() {
            self.move_unread(HEADER, payload);
        }
    }

    /// Moves the unread bytes to `start`, in a buffer that fits `payload`.
    #[inline]
    fn move_unread(&mut self, start: usize, payload: usize) {
        let moved = start..start + self.unread.len();
        if !self.buffer.fits(payload) {
            let mut larger = FrameBuffer::new(payload);
            larger[moved.clone()].copy_from_slice(&self.buffer[self.unread.clone()]);
            self.buffer = larger;
        } else if !moved.is_empty() {
            self.buffer.copy_within(self.unread.clone(), start);
        }
        self.unread = moved;
    }

    /// Reads until at least `least` bytes are unread, and at most `most`.
    #[inline(always)]
    fn fill(&mut self, stream: &mut impl Read, least: usize, most: usize) -> io::Result<()> {
        let end = self.buffer.len().min(self.unread.start + most);
        while self.unread.len() < least {
            self.unread.end += some(stream.read(&mut self.buffer[self.unread.end..end])?)?;
        }
        Ok(())
    }

    fn fill_target(&mut self, stream: &mut impl Read, target: &mut [u8]) -> io::Result<()> {
        let filled = self.in_target.get_or_insert_with(|| {
            let early = self.unread.len().min(target.len());
            target[..early].copy_from_slice(&self.buffer[self.unread.start..][..early]);
            self.unread.start += early;
            early
        });
        while *filled < target.len() {
            let (rest, next_header) = (&mut target[*filled..], &mut self.buffer[..HEADER]);
            let missing = rest.len();
            let read = some(stream.read_vectored(&mut [rest, next_header].map(IoSliceMut::new))?)?;
            *filled += read.min(missing);
            self.unread = 0..read.saturating_sub(missing);
        }
        Ok(())
    }
}

#[inline]
fn some(read: usize) -> io::Result<usize> {
    if read == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(read) }
}

#[cfg(test)]
mod tests;
