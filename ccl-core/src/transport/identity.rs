//! The rank that a transport belongs to, and the handshake that authenticates it to peers.

use core::fmt;
use core::hash::Hasher;

use bytemuck::{Pod, Zeroable};
use siphasher::sip128::{Hasher128, SipHasher24};

/// The rank that a transport is made for.
#[derive(Clone)]
#[non_exhaustive]
pub struct Identity {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Equal for ranks on one host.
    pub host: [u8; 16],
    /// Known to the ranks of this communicator alone, and different for every communicator.
    pub secret: [u8; 16],
}

/// The handshake that opens a connection. It names the link and proves knowledge of the secret
/// without revealing it. Accept each link only once, so that a ticket cannot be replayed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[doc(alias("handshake", "auth token"))]
pub struct Ticket {
    from: u32,
    channel: u32,
    proof: [u8; 16],
}

impl Identity {
    /// Rank `rank` of `size`.
    pub fn new(rank: usize, size: usize, host: [u8; 16], secret: [u8; 16]) -> Self {
        Self { rank, size, host, secret }
    }

    /// The ticket for this rank's link number `channel` to `peer`.
    pub fn ticket(&self, peer: usize, channel: u8) -> Ticket {
        let (from, channel) = (self.rank as u32, channel.into());
        Ticket { from, channel, proof: self.proof(from, peer as u32, channel).to_le_bytes() }
    }

    /// The peer and channel of a ticket made for this rank, or `None` for any other bytes.
    pub fn admit(&self, ticket: &Ticket) -> Option<(usize, u8)> {
        let expected = self.proof(ticket.from, self.rank as u32, ticket.channel);
        let peer = ticket.from as usize;
        let genuine = u128::from_le_bytes(ticket.proof) == expected && peer < self.size;
        genuine.then_some((peer, ticket.channel.try_into().ok()?))
    }

    fn proof(&self, from: u32, to: u32, channel: u32) -> u128 {
        let mut hasher = SipHasher24::new_with_key(&self.secret);
        [from, to, channel].iter().for_each(|word| hasher.write(&word.to_le_bytes()));
        hasher.finish128().as_u128()
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.size)
    }
}
