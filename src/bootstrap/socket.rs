//! One non-blocking TCP connection: a mutual proof of the key, then frames.
//!
//! The caller sends a nonce and a proof over it, the listener a nonce and a proof over both, and
//! the caller a proof over both. So neither end reveals the key or accepts a recording, and a
//! stranger is sent nothing and has 32 bytes read.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, connect, socket};

use super::fork::Private;
use super::key::{Key, random};

/// Room for the cards of the largest job. Memory is taken only as bytes arrive.
const MAX_FRAME: usize = 1 << 28;

/// What a connection waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Hello,
    Welcome,
    Confirmation,
    Frames,
}

pub(super) struct Socket {
    pub stream: Private<TcpStream>,
    pub stage: Stage,
    key: Key,
    /// The caller's and the listener's.
    nonces: [[u8; 16]; 2],
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// How much of `outbox` has been written.
    written: usize,
}

impl Socket {
    pub fn accepted(stream: TcpStream, key: Key) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Self::new(stream, key, Stage::Hello)
    }

    pub fn connect(address: SocketAddr, key: Key) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let stream = TcpStream::from(socket(family, SockType::Stream, flags, None)?);
        match connect(stream.as_raw_fd(), &SockaddrStorage::from(address)) {
            Ok(()) | Err(Errno::EINPROGRESS) => {}
            Err(cause) => return Err(cause.into()),
        }
        let mut this = Self::new(stream, key, Stage::Welcome)?;
        this.outbox.extend(this.nonces[0]);
        this.outbox.extend(key.derive("hello", &this.nonces[..1]).0);
        Ok(this)
    }

    fn new(stream: TcpStream, key: Key, stage: Stage) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let nonces = [random().map_err(io::Error::other)?; 2];
        let (inbox, outbox) = Default::default();
        Ok(Self { stream: Private::new(stream), stage, key, nonces, inbox, outbox, written: 0 })
    }

    pub fn queue(&mut self, frame: &[u8]) {
        self.outbox.extend((frame.len() as u32).to_le_bytes());
        self.outbox.extend_from_slice(frame);
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        while self.written < self.outbox.len() && outcome.is_ok() {
            match (&*self.stream).write(&self.outbox[self.written..]) {
                Ok(written) => self.written += written,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => outcome = Err(cause),
            }
        }
        (self.outbox, self.written) = (Vec::new(), 0);
        outcome
    }

    /// Reads all that has arrived. An error ends the connection, after the frames that came first.
    pub fn receive(&mut self, frames: &mut Vec<Vec<u8>>) -> io::Result<()> {
        let mut buffer = [0; 16384];
        loop {
            let wanted = match self.stage {
                Stage::Hello | Stage::Welcome => 32 - self.inbox.len(),
                Stage::Confirmation => 16 - self.inbox.len(),
                Stage::Frames => buffer.len(),
            };
            let read = match (&*self.stream).read(&mut buffer[..wanted]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(read) => read,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => return Err(cause),
            };
            self.inbox.extend_from_slice(&buffer[..read]);
            if self.stage == Stage::Frames {
                self.split_frames(frames)?;
            } else if read == wanted && !self.shake_hands() {
                return Err(ErrorKind::InvalidData.into());
            }
        }
    }

    fn shake_hands(&mut self) -> bool {
        let heard = std::mem::take(&mut self.inbox);
        let (nonce, proof) = heard.split_at(heard.len() - 16);
        let (genuine, next) = match self.stage {
            Stage::Hello => {
                self.nonces[0].copy_from_slice(nonce);
                self.outbox.extend(self.nonces[1]);
                self.outbox.extend(self.key.derive("welcome", &self.nonces).0);
                (self.key.derive("hello", &[nonce]), Stage::Confirmation)
            }
            Stage::Welcome => {
                self.nonces[1].copy_from_slice(nonce);
                self.outbox.extend(self.key.derive("confirm", &self.nonces).0);
                (self.key.derive("welcome", &self.nonces), Stage::Frames)
            }
            _ => (self.key.derive("confirm", &self.nonces), Stage::Frames),
        };
        if genuine.is(proof) {
            self.stage = next;
        } else {
            self.outbox.clear();
        }
        self.stage == next
    }

    fn split_frames(&mut self, frames: &mut Vec<Vec<u8>>) -> io::Result<()> {
        let mut rest = &self.inbox[..];
        while let Some((len, body)) = rest.split_first_chunk() {
            let len = u32::from_le_bytes(*len) as usize;
            if len > MAX_FRAME {
                return Err(ErrorKind::InvalidData.into());
            }
            let Some((frame, after)) = body.split_at_checked(len) else { break };
            frames.push(frame.to_vec());
            rest = after;
        }
        let used = self.inbox.len() - rest.len();
        self.inbox.drain(..used);
        Ok(())
    }
}
