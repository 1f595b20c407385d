//! One direction of one link, carrying messages whose every byte is known.

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::vec::Vec;
use std::{fmt, iter, slice, vec};

use super::{Checked, Outcome, ensure};
use crate::transport::{Borrow, LinkId, Transport};
use crate::types::{Error, Signature};

/// Fills targets and their surroundings, and memory that a transport may no longer read.
pub const POISON: u8 = 0xa5;
/// Bytes on each side of a target. It is odd, as callers' memory need not be aligned.
pub const GUARD: usize = 33;

/// Payloads repeat this noise. Its length is prime, so that misplaced blocks do not match.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    iter::successors(Some(1), next).map(|state| (state >> 24) as u8).take(65_521).collect()
});

/// Whether an attempt made progress, or the link's error.
pub type Attempt = Result<bool, Error>;

#[derive(Default)]
pub struct Flow {
    pub from: usize,
    pub to: usize,
    pub channel: u8,
    /// The length of each message.
    pub sizes: Vec<usize>,
    /// Send from the caller's memory where the transport wants that, and name receive targets.
    pub zero_copy: bool,
    pub sent: usize,
    pub received: usize,
    /// Whether `flush` has returned `true` since the last send.
    pub flushed: bool,
    borrowed: Vec<Vec<u8>>,
    /// Memory taken back from the transport, kept so that a late read finds poison.
    reclaimed: Vec<Vec<u8>>,
    target: Vec<u8>,
}

impl Flow {
    pub fn new(from: usize, to: usize, channel: u8, sizes: Vec<usize>) -> Self {
        Self { from, to, channel, sizes, ..Self::default() }
    }

    pub fn zero_copy(self, zero_copy: bool) -> Self {
        Self { zero_copy, ..self }
    }

    pub fn all_sent(&self) -> bool {
        self.sent == self.sizes.len()
    }

    pub fn all_received(&self) -> bool {
        self.received == self.sizes.len()
    }

    fn tag(&self) -> u32 {
        u32::from_le_bytes([self.from as u8, self.to as u8, self.channel, 0xc1])
    }

    fn signature(&self, index: usize) -> [u32; 4] {
        [index as u32, self.tag(), !(index as u32), !self.tag()]
    }

    pub fn payload(&self, index: usize) -> Vec<u8> {
        let len = self.sizes[index];
        let mut noise = &NOISE[(self.tag() as usize + 131 * index) % NOISE.len()..];
        let mut payload = Vec::with_capacity(len);
        while payload.len() < len {
            payload.extend_from_slice(&noise[..noise.len().min(len - payload.len())]);
            noise = &NOISE;
        }
        payload
    }

    /// Sends the next message if there is room.
    pub fn send(&mut self, transport: &mut dyn Transport, link: LinkId) -> Attempt {
        let Some(&len) = self.sizes.get(self.sent) else { return Ok(false) };
        let Some(slot) = transport.reserve(link, len)? else { return Ok(false) };
        let signature: Signature = bytemuck::cast(self.signature(self.sent));
        let mut payload = self.payload(self.sent);
        let borrow = match self.zero_copy {
            true => transport.borrows(link, payload.as_ptr(), len),
            false => Borrow::No,
        };
        // SAFETY: the slot has room for `len` bytes, and a borrowed payload is kept unchanged
        // below for as long as the transport asked.
        let sent = unsafe {
            if borrow == Borrow::No {
                slot.as_ptr().copy_from_nonoverlapping(payload.as_ptr(), len);
                transport.send(link, signature, slot.as_ptr(), len)
            } else {
                transport.send(link, signature, payload.as_ptr(), len)
            }
        };
        match borrow {
            Borrow::No => {}
            Borrow::UntilFlushed => self.borrowed.push(payload),
            Borrow::Briefly => {
                payload.fill(POISON);
                self.reclaimed.push(payload);
            }
        }
        self.sent += 1;
        self.flushed = false;
        sent.map(|()| true)
    }

    pub fn flush(&mut self, transport: &mut dyn Transport, link: LinkId) -> Attempt {
        self.flushed = transport.flush(link)?;
        if self.flushed {
            self.reclaim();
        }
        Ok(self.flushed)
    }

    /// Overwrites all memory that the transport had borrowed.
    pub fn reclaim(&mut self) {
        self.borrowed.iter_mut().for_each(|payload| payload.fill(POISON));
        self.reclaimed.append(&mut self.borrowed);
    }

    /// Receives, checks and releases the next message if it has arrived.
    pub fn receive(&mut self, transport: &mut dyn Transport, link: LinkId) -> Checked<Attempt> {
        let target = self.next_target();
        // SAFETY: the target is neither moved nor touched until the message has arrived.
        let arrival = match unsafe { transport.receive(link, target) } {
            Ok(Some(arrival)) => arrival,
            other => return Ok(other.map(|_| false)),
        };
        let payload = match arrival.len {
            0 => Vec::new(),
            // SAFETY: an arrival's payload is readable until it is released.
            len => unsafe { slice::from_raw_parts(arrival.data, len) }.to_vec(),
        };
        if let Err(error) = transport.release(link) {
            return Ok(Err(error));
        }
        if let Some(target) = target {
            let used = if target.len() == payload.len() { target.len() } else { 0 };
            let mut outside = self.target[..GUARD].iter().chain(&self.target[GUARD + used..]);
            ensure!(
                outside.all(|&byte| byte == POISON),
                "{self}: receive wrote outside its target, or into one of another length"
            );
            self.target.clear();
        }
        self.verify(arrival.signature, &payload)?;
        self.received += 1;
        Ok(Ok(true))
    }

    /// Most targets fit their message. Every fifth is a byte short, and must stay unused.
    fn next_target(&mut self) -> Option<NonNull<[u8]>> {
        let len = *self.sizes.get(self.received).filter(|_| self.zero_copy)?;
        let len = len.saturating_sub(usize::from(self.received % 5 == 4));
        if self.target.is_empty() {
            self.target = vec![POISON; len + 2 * GUARD];
        }
        let start = NonNull::new(self.target.as_mut_ptr().wrapping_add(GUARD))?;
        Some(NonNull::slice_from_raw_parts(start, len))
    }

    pub fn target(&self) -> &[u8] {
        &self.target
    }

    pub fn verify(&self, signature: Signature, payload: &[u8]) -> Checked {
        let (index, words) = (self.received, bytemuck::cast::<_, [u32; 4]>(signature));
        let found = words[0] as usize;
        ensure!(
            words == self.signature(found),
            "{self}: message {index} has a damaged signature, or one from another link"
        );
        ensure!(
            found == index && index < self.sizes.len(),
            "{self}: message {found} arrived in place of message {index}, so one was lost, \
             repeated or overtaken"
        );
        self.verify_payload(payload)
    }

    /// Fails unless `payload` is that of the next message to be received.
    pub fn verify_payload(&self, payload: &[u8]) -> Checked {
        let (index, expected) = (self.received, self.payload(self.received));
        let (len, got) = (expected.len(), payload.len());
        ensure!(got == len, "{self}: message {index} of {len} bytes arrived with {got}");
        if payload == expected {
            return Ok(());
        }
        let offset = iter::zip(payload, &expected).take_while(|(a, b)| a == b).count();
        let cause = match payload[offset] {
            POISON if self.zero_copy => {
                "; was the caller's memory used after the borrow had ended?"
            }
            _ => "",
        };
        Err(Outcome::Failed(std::format!(
            "{self}: message {index} of {len} bytes is wrong from byte {offset}{cause}"
        )))
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} to rank {} on channel {}", self.from, self.to, self.channel)
    }
}
