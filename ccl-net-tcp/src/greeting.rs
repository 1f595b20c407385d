//! The first bytes that each end of a connection sends. Nothing else is read before they are
//! found genuine.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::{Identity, Ticket};

use crate::{LinkKey, socket};

/// The last byte is the version of the wire format.
const MAGIC: [u8; 7] = *b"ccltcp\x01";
const LEN: usize = size_of::<Greeting>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 7],
    /// How many addresses the dialler tried before this one.
    attempt: u8,
    ticket: Ticket,
}

/// Greets the peer of `link`, and says whether the socket was connected.
pub(crate) fn greet(
    stream: &TcpStream,
    identity: &Identity,
    link: LinkKey,
    attempt: u8,
) -> io::Result<bool> {
    let greeting = Greeting { magic: MAGIC, attempt, ticket: identity.ticket(link.0, link.1) };
    match socket::send(stream, bytemuck::bytes_of(&greeting), &[])? {
        0 => Ok(false),
        LEN => Ok(true),
        _ => Err(ErrorKind::WriteZero.into()),
    }
}

/// As much of a greeting as has come.
#[derive(Default)]
pub(crate) struct Hearing {
    bytes: [u8; LEN],
    len: usize,
}

impl Hearing {
    /// The link and attempt that a genuine greeting names, once it is complete.
    pub fn listen(
        &mut self,
        mut stream: impl Read,
        identity: &Identity,
    ) -> io::Result<Option<(LinkKey, u8)>> {
        let stranger = || io::Error::new(ErrorKind::InvalidData, "something else answers there");
        while self.len < LEN {
            match stream.read(&mut self.bytes[self.len..]) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "turned away")),
                Ok(len) => self.len += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
            if !MAGIC.starts_with(&self.bytes[..self.len.min(MAGIC.len())]) {
                return Err(stranger());
            }
        }
        let Greeting { attempt, ticket, .. } = bytemuck::cast(self.bytes);
        Ok(Some((identity.admit(&ticket).ok_or_else(stranger)?, attempt)))
    }
}
