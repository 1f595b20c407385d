//! A link's connections, read as one stream of bytes.
//!
//! A link has one connection, until that breaks or stalls. Each end starts a later one with the
//! position from which it sends again: the first byte that the other's host had not acknowledged.
//! Earlier bytes are in that host's old socket, where Linux keeps them even after a reset. So an
//! old socket stays until they have been read, and bytes that come twice are skipped.

use std::io::{self, ErrorKind, IoSliceMut, Read};
use std::net::TcpStream;

use crate::socket;

/// The most connections that may hold unread data.
const MAX_CONNECTIONS: usize = 64;

struct Connection {
    stream: TcpStream,
    /// The position of the next byte in it, once the peer has said where it starts.
    position: Option<u64>,
    /// Whether the peer has used it.
    has_received: bool,
    /// The kernel reports this once, and from then on an ordinary end.
    error: Option<io::Error>,
}

impl Connection {
    /// Gives `None` if there is nothing to read, for now or for good, and 0 if the peer has closed.
    #[inline(always)]
    fn read(&mut self, read: impl FnOnce(&TcpStream) -> io::Result<usize>) -> Option<usize> {
        let error = match read(&self.stream) {
            Ok(0) if self.has_received && self.error.is_none() => return Some(0),
            // The peer may have given up its dial just as this end accepted it.
            Ok(0) => ErrorKind::UnexpectedEof.into(),
            Ok(len) => {
                self.has_received = true;
                return Some(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) => error,
        };
        self.error.get_or_insert(error);
        None
    }

    /// Drops what has come of the bytes before `end`. The outcome is that of [`read`](Self::read).
    fn skip_to(&mut self, end: u64) -> Option<usize> {
        let position = self.position.filter(|position| *position < end)?;
        let len = self.read(|stream| socket::discard(stream, end - position))?;
        self.position = Some(position + len as u64);
        Some(len)
    }

    fn read_start(&mut self) {
        let mut start = [0; 8];
        if self.position.is_none() && self.read(|it| it.peek(&mut start)) == Some(start.len()) {
            self.read(|mut stream| stream.read(&mut start));
            self.position = Some(u64::from_le_bytes(start));
        }
    }
}

#[derive(Default)]
pub(crate) struct Connections {
    /// Oldest first. Only the last is written to.
    list: Vec<Connection>,
    /// How many bytes of the link have been read.
    position: u64,
}

impl Connections {
    /// The present connection, even if it has broken.
    #[inline]
    pub fn last(&self) -> Option<&TcpStream> {
        self.list.last().map(|connection| &connection.stream)
    }

    /// The present connection, unless it has broken.
    #[inline]
    pub fn working(&self) -> Option<&TcpStream> {
        self.list.last().filter(|it| it.error.is_none()).map(|connection| &connection.stream)
    }

    /// Why the present connection has broken.
    #[inline]
    pub fn error(&self) -> Option<&io::Error> {
        self.list.last()?.error.as_ref()
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether an old socket may yet be closed without a read.
    pub fn is_changing(&self) -> bool {
        self.list.last().is_some_and(|connection| connection.position.is_none())
    }

    /// Whether the present connection may bring bytes that have been read from an earlier one.
    #[inline]
    pub fn may_repeat(&self) -> bool {
        match &self.list[..] {
            [] => false,
            [.., last] if last.error.is_some() => false,
            [only] => only.position.is_none_or(|position| position < self.position),
            _ => true,
        }
    }

    /// Drops the bytes that have come twice, and returns whether there were any. That cannot wait
    /// for a read: this end may expect nothing more, while the peer waits for room to send them.
    #[cold]
    pub fn skip_repeated(&mut self) -> bool {
        self.prune();
        self.list.last_mut().and_then(|last| last.skip_to(self.position)).is_some_and(|len| len > 0)
    }

    /// Whether a read is sure to find nothing.
    pub fn has_nothing(&mut self) -> bool {
        match &mut self.list[..] {
            [] => true,
            [only] if only.position.is_some() => only.read(|it| it.peek(&mut [0])).is_none(),
            _ => false,
        }
    }

    /// Records the outcome of a write to the present connection.
    #[inline]
    pub fn note(&mut self, outcome: io::Result<()>) {
        if let (Err(error), Some(connection)) = (outcome, self.list.last_mut()) {
            connection.error.get_or_insert(error);
        }
    }

    /// Adds a connection. `start` is where this end sends from, for all but a link's first.
    /// Returns `false` if there are too many.
    pub fn add(&mut self, stream: TcpStream, start: Option<u64>) -> bool {
        // A new socket takes so few bytes whole or not at all.
        let error =
            start.and_then(|start| match socket::send(&stream, &start.to_le_bytes(), &[]) {
                Ok(8) => None,
                sent => Some(sent.err().unwrap_or(ErrorKind::WriteZero.into())),
            });
        let position = start.is_none().then_some(0);
        self.list.push(Connection { stream, position, has_received: false, error });
        self.prune();
        self.list.len() <= MAX_CONNECTIONS
    }

    /// Closes the old sockets that hold nothing that a later one lacks.
    pub fn prune(&mut self) {
        // Newest first: once a start has come, all bytes before it are in the older sockets.
        let mut earliest_later = None;
        for index in (0..self.list.len()).rev() {
            let is_last = index + 1 == self.list.len();
            let connection = &mut self.list[index];
            connection.read_start();
            let is_needed = match (connection.position, earliest_later) {
                (Some(position), Some(later)) => position.max(self.position) < later,
                (Some(_), None) => true,
                (None, later) => is_last || later.is_none() && connection.error.is_none(),
            };
            match is_needed {
                true => earliest_later = connection.position.or(earliest_later),
                false => drop(self.list.remove(index)),
            }
        }
    }

    /// Closing a socket with unread input resets it, which also stops the retransmission of what
    /// this end has sent.
    pub fn discard_input(&self) {
        self.list.iter().for_each(|connection| _ = socket::discard(&connection.stream, 1 << 30));
    }

    /// A broken connection reads as one that has nothing yet.
    #[inline(always)]
    fn read_with(
        &mut self,
        mut read: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let len = match &mut self.list[..] {
            [only] if only.position == Some(self.position) => only.read(read),
            _ => self.read_across(&mut read)?,
        };
        let len = len.ok_or(ErrorKind::WouldBlock)?;
        self.position += len as u64;
        self.list[0].position = Some(self.position);
        Ok(len)
    }

    /// Reads from the oldest connection that has the next byte, which is then the first.
    #[cold]
    fn read_across(
        &mut self,
        read: &mut dyn FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<Option<usize>> {
        self.prune();
        while let [first, later @ ..] = &mut self.list[..]
            && let Some(position) = first.position
        {
            let repeated = self.position.checked_sub(position).ok_or_else(|| {
                let problem = "it went on after bytes that never arrived";
                io::Error::new(ErrorKind::InvalidData, problem)
            })?;
            let len = match repeated {
                0 => first.read(&mut *read),
                _ => first.skip_to(self.position),
            };
            match len {
                Some(1..) if repeated > 0 => {}
                Some(1..) => return Ok(len),
                _ if later.iter().any(|it| it.position.is_some()) => drop(self.list.remove(0)),
                _ => return Ok(len.filter(|_| later.is_empty())),
            }
        }
        Ok(None)
    }
}

impl Read for Connections {
    #[inline(always)]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(|mut stream| stream.read(buffer))
    }

    #[inline]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.read_with(|mut stream| stream.read_vectored(buffers))
    }
}

#[cfg(test)]
mod tests;
