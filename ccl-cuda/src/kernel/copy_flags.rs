//! The words by which streams pass a barrier without a kernel, in a collective that is made of copies.
//!
//! They are in host memory that all ranks share, so that an abort can end a wait with no CUDA call.
//! A word's low half is written by a peer's stream and cleared by its owner's, which works alike in
//! a graph. Its high half is the host's, and makes every wait on it pass, or none.
//!
//! Each write or wait takes a stream almost a microsecond, so the barriers are by dissemination: in
//! round k a rank signals the one 2^k after it, and waits for the one 2^k before it.

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bytemuck::{Pod, Zeroable};
use ccl_core::{Error, ErrorKind, ReplayWait, Result, Signature};

use crate::driver::{Device, HostMemory, WordOps};
use crate::kernel::faults::{HAS_LEFT, lost};

/// The calls that a rank keeps for its peers' error messages.
const KNOWN_CALLS: usize = 64;
const MAX_ROUNDS: usize = CopyFlags::MAX_RANKS.ilog2() as usize;

/// Values of a word's high half.
const RELEASED: u32 = 1;
const BLOCKED: u32 = 3 << 30;
/// In the high half of a rank's word in [`Shared::waiting`]. The host counts its polls in the bits below.
const IS_REPLAY: u32 = 1 << 31;
/// A mismatch lasts, so what was read is trusted only after this many polls.
const POLLS_OF_A_MISMATCH: u32 = 3;
/// A replay's wait is reported only after this many polls. The pause between two such waits then
/// tells them apart, though their tokens are the same.
const POLLS_OF_A_STALL: u32 = 25;

#[repr(C, align(8))]
struct Word {
    token: AtomicU32,
    host: AtomicU32,
}

#[repr(C)]
struct Shared {
    /// Each rank's token, while its stream is in the first barrier.
    waiting: [Word; CopyFlags::MAX_RANKS],
    inboxes: [Inbox; CopyFlags::MAX_RANKS],
}

#[repr(C)]
struct Inbox {
    /// For each round, a word of the barrier before the copies, and one of that after them.
    rounds: [[Word; 2]; MAX_ROUNDS],
    calls: [[AtomicU32; 7]; KNOWN_CALLS],
}

/// The words of both barriers that one round writes and reads.
struct Round<'a> {
    outgoing: &'a [Word; 2],
    incoming: &'a [Word; 2],
    sender: usize,
}

/// What all ranks must agree on in such a collective.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct CopyCall {
    /// Its sequence number is 0, since a graph repeats it.
    pub signature: Signature,
    pub offset: u64,
    pub window: u32,
}

impl CopyCall {
    /// Added to the offset of a scatter in place, whose outputs lie elsewhere on each rank.
    pub const IN_PLACE: u64 = 1 << 63;

    /// A hash that is never 0. A wait passes a token that is no lower than its own, so if ranks
    /// differ, the one with the highest holds up all others.
    fn token(self) -> u32 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |hash: u64, word: u32| (hash.rotate_left(29) ^ u64::from(word)).wrapping_mul(ODD);
        (bytemuck::cast::<_, [u32; 7]>(self).into_iter().fold(1, mix) >> 32).max(1) as u32
    }
}

pub struct CopyFlags {
    memory: HostMemory,
    rank: usize,
    ranks: usize,
}

impl CopyFlags {
    pub const MAX_RANKS: usize = 128;

    /// The size of the file that the ranks share.
    pub const BYTES: usize = size_of::<Shared>().next_multiple_of(HostMemory::LARGEST_PAGE);

    pub fn new(device: &Device, file: OwnedFd, rank: usize, ranks: usize) -> Result<Self> {
        Ok(Self { memory: HostMemory::side_by_side(device, &[file], Self::BYTES)?, rank, ranks })
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the memory starts at a page, is long enough, and is only used atomically.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// Where the GPU sees `word`.
    fn address(&self, word: &Word) -> u64 {
        self.memory.address()
            + (std::ptr::from_ref(word).addr() - self.memory.as_ptr().addr()) as u64
    }

    /// See [`Status::ready_flags`](super::abi::Status::ready_flags).
    pub fn ready_flags(&self) -> u64 {
        self.address(&self.shared().waiting[0])
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(|distance| (self.rank + distance) % self.ranks)
    }

    fn rounds(&self) -> impl Iterator<Item = Round<'_>> {
        let Self { rank, ranks, .. } = *self;
        let words = |owner: usize, round: usize| &self.shared().inboxes[owner].rounds[round];
        (0..MAX_ROUNDS).take_while(move |round| 1 << round < ranks).map(move |round| Round {
            outgoing: words((rank + (1 << round)) % ranks, round),
            incoming: words(rank, round),
            sender: (rank + ranks - (1 << round)) % ranks,
        })
    }

    /// What comes before the copies, and what after. No word is written again before it has been
    /// cleared, since the other barrier lies between.
    pub fn barriers(&self, call: CopyCall, is_replay: bool) -> [WordOps; 2] {
        let (token, rank) = (call.token(), self.rank);
        let known = &self.shared().inboxes[rank].calls[token as usize % KNOWN_CALLS];
        let fields: [u32; 7] = bytemuck::cast(call);
        known.iter().zip(fields).for_each(|(at, field)| at.store(field, Relaxed));

        let mut barriers = [WordOps::default(), WordOps::default()];
        let own = self.address(&self.shared().waiting[rank]);
        barriers[0]
            .write_64(own, u64::from(IS_REPLAY * u32::from(is_replay)) << 32 | u64::from(token));
        for (barrier, ops) in barriers.iter_mut().enumerate() {
            for Round { outgoing, incoming, .. } in self.rounds() {
                ops.write_32(self.address(&outgoing[barrier]), token);
                ops.wait_64(self.address(&incoming[barrier]), token.into());
            }
            self.rounds().for_each(|it| ops.write_32(self.address(&it.incoming[barrier]), 0));
        }
        barriers[0].write_64(own, 0);
        barriers
    }

    /// Ends this rank's waits, now and later. Its stream then runs ahead, so first it ensures that
    /// no peer believes it any more.
    pub fn release(&self) {
        for word in self.rounds().flat_map(|round| round.outgoing) {
            let _ = word.host.compare_exchange(0, BLOCKED, SeqCst, SeqCst);
        }
        for word in self.rounds().flat_map(|round| round.incoming) {
            word.host.store(RELEASED, SeqCst);
        }
    }

    fn known_call(&self, owner: usize, token: u32) -> Option<CopyCall> {
        let known = &self.shared().inboxes[owner].calls[token as usize % KNOWN_CALLS];
        let call: CopyCall = bytemuck::cast(known.each_ref().map(|field| field.load(Relaxed)));
        (call.token() == token).then_some(call)
    }

    fn describe(&self, owner: usize, token: u32) -> String {
        let Some(CopyCall { signature, offset, window }) = self.known_call(owner, token) else {
            return "a collective by copies".into();
        };
        let call = signature.to_string().replace(" #0", "");
        let (offset, how) = (
            offset & !CopyCall::IN_PLACE,
            if offset < CopyCall::IN_PLACE { "" } else { ", in place" },
        );
        format!("{call} by copies to offset {offset} of window {window}{how}")
    }

    /// The error of this rank's call, which is `mine`, if `peer` waits to start another.
    pub fn mismatch(&self, mine: impl Display, peer: usize) -> Error {
        self.mismatch_with(mine, (peer, self.shared().waiting[peer].token.load(SeqCst)))
    }

    fn mismatch_with(&self, mine: impl Display, (peer, token): (usize, u32)) -> Error {
        let theirs = self.describe(peer, token);
        let problem = format_args!("this rank asked for {mine}, but rank {peer} for {theirs}");
        let remedy = "make the same calls on all ranks; under NCCL_CTA_POLICY_ZERO, pass the \
                      output at the same place of the same window on all of them, or on none";
        Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer)
    }

    /// Does for a waiting stream what a waiting kernel does for itself. One thread calls it about
    /// every 20 ms.
    pub fn poll(&self, has_left: impl Fn(usize) -> bool) -> Result<()> {
        // No rank ends a call while another is still in its first barrier.
        let absent = self.peers().find(|peer| has_left(*peer));
        let own = &self.shared().waiting[self.rank];
        let token = own.token.load(SeqCst);
        if token == 0 {
            return Ok(());
        } else if let Some(peer) = absent {
            return Err(lost(peer, HAS_LEFT));
        }
        let mut tokens = self.rounds().map(|it| (it.sender, it.incoming[0].token.load(SeqCst)));
        let other = tokens.find(|it| ![0, token].contains(&it.1));
        // The stream resets the count as it goes on, so all the above is of one wait.
        let count = |polls| (polls & !IS_REPLAY < POLLS_OF_A_STALL).then_some(polls + 1);
        let (Ok(polls) | Err(polls)) = own.host.fetch_update(SeqCst, SeqCst, count);
        match other.filter(|_| polls & !IS_REPLAY >= POLLS_OF_A_MISMATCH) {
            Some(other) => Err(self.mismatch_with(self.describe(self.rank, token), other)),
            None => Ok(()),
        }
    }

    /// The ranks for which a graph's replay has waited long.
    pub fn replay_waits(&self) -> Vec<ReplayWait> {
        let own = &self.shared().waiting[self.rank];
        let is_stalled = own.host.load(SeqCst) == IS_REPLAY | POLLS_OF_A_STALL;
        let call = self.known_call(self.rank, own.token.load(SeqCst)).filter(|_| is_stalled);
        let is_late = |peer: &usize| self.shared().waiting[*peer].token.load(SeqCst) == 0;
        let wait = |peer| call.map(|call| ReplayWait::new(call.signature, peer, false));
        self.peers().filter(is_late).filter_map(wait).collect()
    }
}
