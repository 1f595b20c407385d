//! A transport and a rendezvous for ranks that share one address space.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ptr::NonNull;

use ccl_core::transport::{
    Arrival, LinkClass, LinkCost, LinkId, MIN_LINK_DEPTH, MIN_MESSAGE_LIMIT, Transport,
};
use ccl_core::{Exchange, Result, Signature};
use spin::Mutex;

use crate::{RANKS, platform};

/// Sender, receiver and channel.
type Route = (usize, usize, u8);
type Message = (Signature, Vec<u8>);

static QUEUES: Mutex<BTreeMap<Route, VecDeque<Message>>> = Mutex::new(BTreeMap::new());
/// By round and rank.
static CONTRIBUTIONS: Mutex<BTreeMap<(usize, usize), Vec<u8>>> = Mutex::new(BTreeMap::new());

struct Link {
    outward: Route,
    inward: Route,
    slot: Vec<u8>,
}

pub struct Mailboxes {
    rank: usize,
    links: Vec<Link>,
}

impl Mailboxes {
    pub fn new(rank: usize) -> Self {
        Self { rank, links: Vec::new() }
    }
}

// SAFETY: a slot belongs to its link until it is sent. A payload is on the heap, and only its
// receiver removes it, in `release`. The caller's memory is never borrowed.
unsafe impl Transport for Mailboxes {
    fn name(&self) -> &str {
        "mailbox"
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _address: &[u8]) -> Option<LinkCost> {
        let mut cost = LinkCost::typical(LinkClass::HostMemory);
        cost.max_message = MIN_MESSAGE_LIMIT as u32;
        cost.best_message = cost.max_message;
        Some(cost)
    }

    fn connect(&mut self, peer: usize, channel: u8, _address: &[u8]) -> Result<LinkId> {
        let (outward, inward) = ((self.rank, peer, channel), (peer, self.rank, channel));
        self.links.push(Link { outward, inward, slot: Vec::new() });
        Ok(self.links.len() - 1)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        let link = &mut self.links[link];
        if QUEUES.lock().entry(link.outward).or_default().len() == MIN_LINK_DEPTH {
            return Ok(None);
        }
        link.slot.resize(len, 0);
        Ok(NonNull::new(link.slot.as_mut_ptr()))
    }

    unsafe fn send(&mut self, link: LinkId, call: Signature, _: *const u8, _: usize) -> Result<()> {
        let Link { outward, slot, .. } = &mut self.links[link];
        QUEUES.lock().entry(*outward).or_default().push_back((call, core::mem::take(slot)));
        Ok(())
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        _: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let queues = QUEUES.lock();
        let oldest = queues.get(&self.links[link].inward).and_then(VecDeque::front);
        Ok(oldest.map(|(call, bytes)| Arrival {
            signature: *call,
            data: bytes.as_ptr(),
            len: bytes.len(),
        }))
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        QUEUES.lock().entry(self.links[link].inward).or_default().pop_front();
        Ok(())
    }

    fn flush(&mut self, _link: LinkId) -> Result<bool> {
        Ok(true)
    }

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The bootstrap all-gather: each rank stores its bytes in a shared map, and waits for the others.
pub struct SharedExchange {
    rank: usize,
    round: usize,
}

impl SharedExchange {
    pub fn new(rank: usize) -> Self {
        Self { rank, round: 0 }
    }
}

impl Exchange for SharedExchange {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        RANKS
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        CONTRIBUTIONS.lock().insert((self.round, self.rank), mine.to_vec());
        let round = (self.round, 0)..(self.round, RANKS);
        while CONTRIBUTIONS.lock().range(round.clone()).count() < RANKS {
            platform::relax();
        }
        Ok(CONTRIBUTIONS.lock().range(round).map(|(_, bytes)| bytes.clone()).collect())
    }
}
