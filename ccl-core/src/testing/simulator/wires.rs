//! The simulated transport. It behaves as badly as the contract of [`Transport`] allows.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::slice;
use core::time::Duration;

use super::connections::{node_of, peer_info};
use super::random::Random;
use super::world::{Event, Shared, World};
use crate::transport::{Arrival, Borrow, LinkId, Transport};
use crate::types::{
    Error, ErrorKind, LinkClass, LinkCost, MIN_LINK_DEPTH, MIN_MESSAGE_LIMIT, Result, Signature,
};

/// Fills memory that nobody should read.
const POISON: u8 = 0xa5;

/// The sending node, the receiving node and the channel.
type Key = (usize, usize, u8);

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub from: usize,
    pub to: usize,
    channel: u8,
    signal: Signal,
}

#[derive(Clone, Copy, Debug)]
enum Signal {
    Message,
    /// Goes against the wire's direction, as each release does.
    Credit,
    /// The node has closed all its links.
    End,
}

struct Message {
    signature: Signature,
    payload: Vec<u8>,
    /// For a zero-copy message, the address of the sender's memory, until the sender revokes it.
    borrowed: Option<usize>,
    is_reclaimed: bool,
}

/// One direction of a link.
#[derive(Default)]
struct Wire {
    messages: VecDeque<Message>,
    /// How many of them have arrived.
    arrived: usize,
    /// How many have been sent and not yet credited.
    in_use: usize,
    last_arrival: Duration,
}

#[derive(Default)]
pub struct Wires {
    depth: usize,
    max_message: usize,
    stripes: u8,
    borrow: Option<Borrow>,
    wires: BTreeMap<Key, Wire>,
    /// Each node that has closed, with a node that knows it.
    ends: BTreeSet<(usize, usize)>,
    /// The same for nodes that cannot be heard. What they have sent may never come.
    severed: BTreeSet<(usize, usize)>,
    /// A planted bug: a message is accepted though its memory had been revoked.
    #[cfg(test)]
    pub accepts_reclaimed: bool,
}

impl Wires {
    pub fn random(random: &mut Random) -> Self {
        Self {
            depth: MIN_LINK_DEPTH + random.pick(&[0, 0, 1, 6]),
            max_message: MIN_MESSAGE_LIMIT * random.pick(&[1, 1, 4]),
            stripes: random.pick(&[1, 1, 2, 3]),
            borrow: random.pick(&[None, Some(Borrow::Briefly), Some(Borrow::UntilFlushed)]),
            ..Self::default()
        }
    }

    fn reclaim(&mut self, node: usize) {
        let outgoing = self.wires.range_mut((node, 0, 0)..(node + 1, 0, 0));
        for message in outgoing.flat_map(|(_, wire)| &mut wire.messages) {
            message.is_reclaimed |= message.borrowed.take().is_some();
        }
    }
}

impl World {
    pub(super) fn deliver_on_wire(&mut self, Packet { from, to, channel, signal }: Packet) {
        let wires = &mut self.wires.wires;
        match signal {
            Signal::Message => wires.entry((from, to, channel)).or_default().arrived += 1,
            Signal::Credit => wires.entry((to, from, channel)).or_default().in_use -= 1,
            Signal::End => _ = self.wires.ends.insert((from, to)),
        }
        self.wake(self.nodes[to].process);
    }

    pub(super) fn sever(&mut self, Packet { from, to, .. }: Packet) {
        self.wires.severed.insert((from, to));
        self.deliver_on_wire(Packet { from, to, channel: 0, signal: Signal::End });
    }

    pub(super) fn close_wires(&mut self, node: usize) {
        self.wires.reclaim(node);
        let outgoing = self.wires.wires.range((node, 0, 0)..(node + 1, 0, 0));
        let peers: BTreeSet<_> = outgoing.map(|(key, _)| key.1).collect();
        peers.into_iter().for_each(|peer| self.announce_end(node, peer));
    }

    fn announce_end(&mut self, from: usize, to: usize) {
        self.send_on_wire(Packet { from, to, channel: 0, signal: Signal::End }, Duration::ZERO);
    }

    fn send_on_wire(&mut self, packet: Packet, after: Duration) -> Duration {
        let time = self.arrival(after);
        self.schedule(time, Event::Wire(packet));
        time
    }
}

struct Link {
    peer: usize,
    outgoing: Key,
    incoming: Key,
    slot: Vec<u8>,
}

pub struct SimulatedTransport {
    world: Shared,
    node: usize,
    links: Vec<Link>,
}

impl SimulatedTransport {
    pub fn new(world: &Shared, node: usize) -> Self {
        Self { world: world.clone(), node, links: Vec::new() }
    }
}

impl Link {
    fn check(&self, wires: &Wires) -> Result<()> {
        let (theirs, ours, _) = self.incoming;
        if wires.ends.contains(&(theirs, ours)) {
            Err(self.lost("closed its link"))
        } else {
            Ok(())
        }
    }

    fn lost(&self, what: &str) -> Error {
        let problem = format_args!("rank {} {what}", self.peer);
        Error::new(ErrorKind::PeerLost, problem, "see its output").with_peer(self.peer)
    }
}

// SAFETY: slots and payloads are heap buffers that stay until they are sent or released. Borrowed
// memory is forgotten on `cancel`, and when its node closes.
unsafe impl Transport for SimulatedTransport {
    fn name(&self) -> &str {
        "simulated"
    }

    fn address(&self) -> Vec<u8> {
        peer_info(self.node)
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        self.world.with(|world| {
            let host = |node: usize| world.processes[world.nodes[node].process].host;
            let is_near = host(self.node) == host(node_of(address));
            let class = if is_near { LinkClass::HostMemory } else { LinkClass::Network };
            let (max_message, stripes) = (world.wires.max_message as u32, world.wires.stripes);
            Some(LinkCost { max_message, stripes, ..LinkCost::typical(class) })
        })
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let (ours, theirs) = (self.node, node_of(address));
        let (outgoing, incoming) = ((ours, theirs, channel), (theirs, ours, channel));
        self.world.with(|world| {
            for key in [outgoing, incoming] {
                world.wires.wires.entry(key).or_default();
            }
            if world.nodes[theirs].is_closed {
                world.announce_end(theirs, ours);
            }
        });
        self.links.push(Link { peer, outgoing, incoming, slot: Vec::new() });
        Ok(self.links.len() - 1)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        let link = &mut self.links[link];
        self.world.with(|World { wires, .. }| {
            assert!(len <= wires.max_message, "a message of {len} bytes is over the limit");
            link.check(wires)?;
            link.slot.resize(len, POISON);
            let has_room = wires.wires[&link.outgoing].in_use < wires.depth;
            Ok(NonNull::new(link.slot.as_mut_ptr()).filter(|_| has_room))
        })
    }

    fn borrows(&self, _: LinkId, _: *const u8, len: usize) -> Borrow {
        self.world.with(|world| world.wires.borrow).filter(|_| len > 0).unwrap_or(Borrow::No)
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        let Link { outgoing: key @ (from, to, channel), ref mut slot, .. } = self.links[link];
        let (mut payload, mut borrowed) = (core::mem::take(slot), None);
        self.world.with(|world| {
            match world.wires.borrow {
                _ if data == payload.as_ptr() => {}
                Some(Borrow::UntilFlushed) => borrowed = Some(data.expose_provenance()),
                // SAFETY: the caller passes `len` readable bytes at `data`.
                _ => payload.copy_from_slice(unsafe { slice::from_raw_parts(data, len) }),
            }
            let packet = Packet { from, to, channel, signal: Signal::Message };
            let last_arrival = world.send_on_wire(packet, world.wires.wires[&key].last_arrival);
            let wire = world.wires.wires.entry(key).or_default();
            wire.messages.push_back(Message { signature, payload, borrowed, is_reclaimed: false });
            (wire.in_use, wire.last_arrival) = (wire.in_use + 1, last_arrival);
        });
        Ok(())
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let link = &self.links[link];
        self.world.with(|World { wires, .. }| {
            let ending = link.check(wires);
            let is_severed = wires.severed.contains(&(link.incoming.0, link.incoming.1));
            let wire = wires.wires.entry(link.incoming).or_default();
            let next = wire.messages.front_mut().filter(|_| wire.arrived > 0 || !is_severed);
            let Some(Message { signature, payload, borrowed, .. }) = next else {
                return ending.map(|()| None);
            };
            let len = payload.len();
            if let Some(address) = *borrowed {
                let source = core::ptr::with_exposed_provenance(address);
                // SAFETY: the sender has neither flushed nor cancelled, so its memory is valid.
                payload.copy_from_slice(unsafe { slice::from_raw_parts(source, len) });
            }
            // A target is written as early as allowed, and borrowed memory is read as late.
            let data = match target.filter(|target| target.len() == len && len % 3 != 0) {
                Some(mut target) => {
                    // SAFETY: the target is valid until the message has arrived.
                    let target = unsafe { target.as_mut() };
                    target.copy_from_slice(payload);
                    target.as_ptr()
                }
                None => payload.as_ptr(),
            };
            Ok((wire.arrived > 0).then_some(Arrival { signature: *signature, data, len }))
        })
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        let link = &self.links[link];
        let (from, to, channel) = link.outgoing;
        self.world.with(|world| {
            let wire = world.wires.wires.entry(link.incoming).or_default();
            let message = wire.messages.pop_front().expect("only an arrival is released");
            wire.arrived -= 1;
            world.send_on_wire(Packet { from, to, channel, signal: Signal::Credit }, world.now);
            #[cfg(test)]
            if world.wires.accepts_reclaimed {
                return Ok(());
            }
            if message.is_reclaimed { Err(link.lost("took its message back")) } else { Ok(()) }
        })
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        let link = &self.links[link];
        self.world.with(|World { wires, .. }| {
            match wires.wires[&link.outgoing].messages.iter().any(|it| it.borrowed.is_some()) {
                true => link.check(wires).map(|()| false),
                false => Ok(true),
            }
        })
    }

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    fn cancel(&mut self) {
        self.world.with(|world| world.wires.reclaim(self.node));
    }
}
