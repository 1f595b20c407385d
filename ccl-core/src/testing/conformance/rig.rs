//! A few ranks that one thread drives in turn, and the flows between them.

use std::boxed::Box;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::string::String;
use std::time::{Duration, Instant};
use std::vec::Vec;
use std::{format, thread};

use super::direct_flow::DirectFlow;
use super::flow::{Attempt, Flow};
use super::{Checked, Suite, ensure, fail};
use crate::transport::{Identity, LinkId, Transport};
use crate::types::{Error, Result};

/// How long a check watches for something that need not, or must not, happen.
const A_WHILE: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_micros(50);
/// Caps the messages of a transport whose own limit would not fit in memory.
const LARGEST_MESSAGE: usize = 16 << 20;

/// A rank, its peer and a channel.
type LinkEnd = (usize, usize, u8);

pub struct Rig {
    /// `None` once closed. Declared before the flows, whose memory they may hold until dropped.
    pub transports: Vec<Option<Box<dyn Transport>>>,
    pub addresses: Vec<Vec<u8>>,
    pub flows: Vec<Flow>,
    pub direct_flows: Vec<DirectFlow>,
    /// Ranks that make no calls for now.
    pub frozen: Vec<usize>,
    pub timeout: Duration,
    links: HashMap<LinkEnd, LinkId>,
    /// The direct links for which `is_ready` has been true.
    ready: Vec<LinkEnd>,
}

pub fn fresh_secret() -> [u8; 16] {
    bytemuck::cast([0, 1].map(|half| RandomState::new().hash_one(half)))
}

pub fn identity(rank: usize, size: usize, secret: [u8; 16]) -> Identity {
    Identity::new(rank, size, *b"conformance host", secret)
}

impl Rig {
    pub fn new(suite: &Suite, size: usize) -> Checked<Self> {
        let (mut rig, secret) = (Self::closed(suite, size), fresh_secret());
        (0..size).try_for_each(|rank| rig.open(suite, rank, secret))?;
        Ok(rig)
    }

    /// A rig whose ranks have yet to be opened.
    pub fn closed(suite: &Suite, size: usize) -> Self {
        Self {
            transports: (0..size).map(|_| None).collect(),
            addresses: std::vec![Vec::new(); size],
            flows: Vec::new(),
            direct_flows: Vec::new(),
            frozen: Vec::new(),
            timeout: suite.timeout,
            links: HashMap::new(),
            ready: Vec::new(),
        }
    }

    pub fn open(&mut self, suite: &Suite, rank: usize, secret: [u8; 16]) -> Checked {
        self.open_as(suite, &identity(rank, self.transports.len(), secret))
    }

    pub fn open_as(&mut self, suite: &Suite, identity: &Identity) -> Checked {
        let transport = (suite.open)(identity)?;
        self.addresses[identity.rank] = transport.address();
        self.transports[identity.rank] = Some(transport);
        Ok(())
    }

    pub fn close(&mut self, rank: usize) {
        self.transports[rank] = None;
    }

    pub fn transport(&mut self, rank: usize) -> &mut dyn Transport {
        self.transports[rank].as_deref_mut().expect("checks use open ranks only")
    }

    /// The ranks that make calls.
    pub fn running(&self) -> Vec<usize> {
        let runs = |rank: &usize| self.transports[*rank].is_some() && !self.frozen.contains(rank);
        (0..self.transports.len()).filter(runs).collect()
    }

    /// The largest message between the first two ranks.
    pub fn limit(&self) -> Checked<usize> {
        let rank = self.running()[0];
        let reach = |transport: &dyn Transport| transport.reach(&self.addresses[1 - rank]);
        match self.transports[rank].as_deref().and_then(reach) {
            Some(cost) => Ok(LARGEST_MESSAGE.min(cost.max_message as usize)),
            None => fail!("reach finds no way between two ranks on one host"),
        }
    }

    pub fn add(&mut self, flow: Flow) -> usize {
        self.flows.push(flow);
        self.flows.len() - 1
    }

    /// Connects on first use.
    pub fn link(&mut self, rank: usize, peer: usize, channel: u8) -> Result<LinkId> {
        self.link_by((rank, peer, channel), |transport, to| transport.connect(peer, channel, to))
    }

    /// The same for a direct link, which is `None` until it is ready.
    pub fn direct_link(&mut self, rank: usize, peer: usize, channel: u8) -> Result<Option<LinkId>> {
        let end = (rank, peer, channel);
        let link =
            self.link_by(end, |transport, to| transport.connect_direct(peer, channel, to))?;
        if !self.ready.contains(&end) && self.transport(rank).is_ready(link)? {
            self.ready.push(end);
        }
        Ok(self.ready.contains(&end).then_some(link))
    }

    fn link_by(
        &mut self,
        end @ (rank, peer, _): LinkEnd,
        connect: impl FnOnce(&mut dyn Transport, &[u8]) -> Result<LinkId>,
    ) -> Result<LinkId> {
        if let Some(&link) = self.links.get(&end) {
            return Ok(link);
        }
        let address = self.addresses[peer].clone();
        let link = connect(self.transport(rank), &address)?;
        self.links.insert(end, link);
        Ok(link)
    }

    /// Calls `step` on the end of a direct flow that `rank` has, if its link is ready.
    pub fn at_direct_end<T>(
        &mut self,
        rank: usize,
        index: usize,
        step: impl FnOnce(&mut DirectFlow, &mut dyn Transport, LinkId) -> Result<T>,
    ) -> Result<Option<T>> {
        let Flow { from, to, channel, .. } = self.direct_flows[index].flow;
        let link = self.direct_link(rank, if rank == from { to } else { from }, channel)?;
        let transport = self.transports[rank].as_deref_mut().expect("checks use open ranks only");
        link.map(|link| step(&mut self.direct_flows[index], transport, link)).transpose()
    }

    /// Does all that `rank` can do for one direct flow.
    pub fn work_direct(&mut self, rank: usize, index: usize) -> Checked<Attempt> {
        let Flow { from, to, .. } = self.direct_flows[index].flow;
        let attempt = match rank {
            _ if rank == from => self.at_direct_end(rank, index, DirectFlow::send),
            _ if rank == to => self.at_direct_end(rank, index, DirectFlow::receive),
            _ => Ok(None),
        };
        self.direct_flows[index].verify()?;
        Ok(attempt.map(|moved| moved == Some(true)))
    }

    fn end(
        &mut self,
        flow: usize,
        sending: bool,
    ) -> Result<(&mut Flow, &mut dyn Transport, LinkId)> {
        let Flow { from, to, channel, .. } = self.flows[flow];
        let (rank, peer) = if sending { (from, to) } else { (to, from) };
        let link = self.link(rank, peer, channel)?;
        let transport = self.transports[rank].as_deref_mut().expect("checks use open ranks only");
        Ok((&mut self.flows[flow], transport, link))
    }

    pub fn send(&mut self, flow: usize) -> Attempt {
        let (flow, transport, link) = self.end(flow, true)?;
        flow.send(transport, link)
    }

    pub fn flush(&mut self, flow: usize) -> Attempt {
        let (flow, transport, link) = self.end(flow, true)?;
        flow.flush(transport, link)
    }

    pub fn receive(&mut self, flow: usize) -> Checked<Attempt> {
        let (flow, transport, link) = self.end(flow, false)?;
        flow.receive(transport, link)
    }

    /// Sends what there is room for, and flushes after the last message. `true` means progress.
    pub fn push(&mut self, flow: usize) -> Attempt {
        let mut moved = false;
        while self.send(flow)? {
            moved = true;
        }
        let unflushed = self.flows[flow].all_sent() && !self.flows[flow].flushed;
        Ok(unflushed && self.flush(flow)? || moved)
    }

    /// Does all that `rank` can do for its flows. `true` means progress.
    pub fn work(&mut self, rank: usize) -> Checked<bool> {
        let mut moved = false;
        for flow in 0..self.flows.len() {
            moved |= self.flows[flow].from == rank && self.push(flow)?;
            while self.flows[flow].to == rank && !self.flows[flow].all_received() {
                if !self.receive(flow)?? {
                    break;
                }
                moved = true;
            }
        }
        for index in 0..self.direct_flows.len() {
            moved |= self.work_direct(rank, index)??;
        }
        self.transport(rank).progress()?;
        Ok(moved)
    }

    /// What `rank` still waits for.
    pub fn awaited(&self, rank: usize) -> Option<String> {
        let awaited = self.flows.iter().find_map(|flow| match flow {
            _ if flow.to == rank && !flow.all_received() => {
                Some(format!("message {} ({flow})", flow.received))
            }
            _ if flow.from != rank || flow.all_sent() && flow.flushed => None,
            _ if flow.all_sent() => Some(format!("flush ({flow})")),
            _ => Some(format!("room for message {} ({flow})", flow.sent)),
        });
        awaited.or_else(|| self.direct_flows.iter().find_map(|flow| flow.awaited(rank)))
    }

    /// What the running ranks still wait for; empty if nothing.
    pub fn all_awaited(&self) -> String {
        let clause = |rank| Some(format!("rank {rank} waits for {}", self.awaited(rank)?));
        self.running().into_iter().filter_map(clause).collect::<Vec<_>>().join(", and ")
    }

    /// Works until the running ranks have sent, flushed and received everything.
    pub fn finish(&mut self) -> Checked {
        let mut deadline = Instant::now() + self.timeout;
        loop {
            let (late, mut moved) = (Instant::now() > deadline, false);
            for rank in self.running() {
                moved |= self.work(rank)?;
            }
            let awaited = self.all_awaited();
            if awaited.is_empty() {
                return Ok(());
            } else if moved {
                deadline = Instant::now() + self.timeout;
            } else {
                ensure!(!late, "nothing moved for {:?}: {awaited}", self.timeout);
                thread::sleep(PAUSE);
            }
        }
    }

    /// Finishes after only `early` has worked for a while. Meanwhile `frozen` makes no calls.
    pub fn finish_after_head_start(&mut self, early: usize, frozen: Option<usize>) -> Checked {
        self.frozen.extend(frozen);
        self.for_a_while(|rig| rig.work(early).map(|_| false))?;
        self.frozen.clear();
        self.finish()
    }

    /// Repeats `done`, with progress in between, until it is `true`. Else fails with `message`.
    pub fn until(
        &mut self,
        message: &str,
        done: impl FnMut(&mut Self) -> Checked<bool>,
    ) -> Checked {
        ensure!(self.within(self.timeout, done)?, "{message} (waited {:?})", self.timeout);
        Ok(())
    }

    /// Like `until`, but gives up soon, and returns the last result of `done`.
    pub fn for_a_while(&mut self, done: impl FnMut(&mut Self) -> Checked<bool>) -> Checked<bool> {
        self.within(A_WHILE, done)
    }

    fn within(
        &mut self,
        limit: Duration,
        mut done: impl FnMut(&mut Self) -> Checked<bool>,
    ) -> Checked<bool> {
        let deadline = Instant::now() + limit;
        loop {
            let (late, done) = (Instant::now() > deadline, done(self)?);
            for rank in self.running() {
                self.transport(rank).progress()?;
            }
            if done || late {
                return Ok(done);
            }
            thread::sleep(PAUSE);
        }
    }

    /// Opens both ends of a link and passes a message each way.
    pub fn establish(&mut self, one: usize, other: usize, channel: u8) -> Checked {
        self.add(Flow::new(one, other, channel, std::vec![1]));
        self.add(Flow::new(other, one, channel, std::vec![1]));
        self.finish()?;
        self.flows.clear();
        Ok(())
    }
}

pub fn names_peer(error: &Error, peer: usize) -> Checked {
    ensure!(
        error.peer() == Some(peer),
        "an error lacks `with_peer({peer})`, or in C `error->peer = {peer}`: {error}"
    );
    Ok(())
}
