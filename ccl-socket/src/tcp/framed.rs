//! Length-prefixed frames over a connection, for control messages.

use std::io::{self, ErrorKind, Read, Write};

use super::socket::Stream;

/// Frames in both directions. Those sent before the connection is open are queued.
#[derive(Default)]
pub struct FramedStream {
    stream: Option<Stream>,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// How much of `outbox` has been written.
    written: usize,
    /// The kernel reports a reset once, and from then on an ordinary end.
    has_write_failed: bool,
}

impl FramedStream {
    /// Supplies the connection, and writes what is queued.
    pub fn open(&mut self, stream: Stream) {
        self.stream = Some(stream);
        self.flush();
    }

    /// The connection, once it is open.
    pub fn stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    /// Writes `frame`, and queues what the kernel has no room for.
    pub fn send(&mut self, frame: &[u8]) {
        self.outbox.extend((frame.len() as u32).to_le_bytes());
        self.outbox.extend_from_slice(frame);
        self.flush();
    }

    /// Whether all frames have reached the kernel, and so would outlive this process.
    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Writes what is queued. After an error it drops the queue, and leaves the report to
    /// [`receive`](Self::receive), which first delivers the peer's last frames.
    pub fn flush(&mut self) {
        let Some(mut stream) = self.stream.as_deref() else { return };
        while self.written < self.outbox.len() {
            match stream.write(&self.outbox[self.written..]) {
                Ok(written) => self.written += written,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(_) => {
                    self.has_write_failed = true;
                    break;
                }
            }
        }
        (self.outbox, self.written) = (Vec::new(), 0);
    }

    /// Reads once, appends the frames that are complete, and returns whether more may be waiting.
    /// Memory is taken only as bytes arrive. An error, or a frame above `max_len`, ends the
    /// connection. `UnexpectedEof` says that the peer has closed it in order.
    pub fn receive(&mut self, max_len: usize, frames: &mut Vec<Vec<u8>>) -> io::Result<bool> {
        let Some(mut stream) = self.stream.as_deref() else { return Ok(false) };
        let mut buffer = [0; 16384];
        match stream.read(&mut buffer) {
            Ok(0) if self.has_write_failed => return Err(ErrorKind::ConnectionReset.into()),
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(false),
            read => self.inbox.extend_from_slice(&buffer[..read?]),
        }
        let mut rest = &self.inbox[..];
        while let Some((len, body)) = rest.split_first_chunk() {
            let len = u32::from_le_bytes(*len) as usize;
            if len > max_len {
                return Err(ErrorKind::InvalidData.into());
            }
            let Some((frame, after)) = body.split_at_checked(len) else { break };
            frames.push(frame.to_vec());
            rest = after;
        }
        self.inbox.drain(..self.inbox.len() - rest.len());
        Ok(true)
    }
}
