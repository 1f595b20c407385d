//! Owns a rank's transports, and opens links on first use.

mod peer_info;
mod selection;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use crate::planning::topology::Topology;
use crate::transport::fast_path::FastPathCursor;
use crate::transport::link::Link;
use crate::transport::{Direct, Identity, Region, Registration, Transport};
use crate::types::{Error, Exchange, LinkCost, Result};

struct Route {
    transport: usize,
    address: Box<[u8]>,
    cost: LinkCost,
}

/// A rank's transports, and the route to each of its peers.
pub struct Router {
    transports: Vec<Box<dyn Transport>>,
    routes: Vec<Option<Route>>,
    links: BTreeMap<(usize, u8), Link>,
}

impl Router {
    /// Picks, for each peer, the first of `transports` that both have and that reaches it, and
    /// closes the unused ones. All ranks call this together.
    pub fn connect(
        transports: Vec<Box<dyn Transport>>,
        identity: &Identity,
        exchange: &mut dyn Exchange,
    ) -> Result<(Self, Topology)> {
        let (mut routes, topology) = selection::select_routes(&transports, identity, exchange)?;
        let mut used = Vec::new();
        for (index, transport) in transports.into_iter().enumerate() {
            let mut is_used = false;
            for route in routes.iter_mut().flatten().filter(|route| route.transport == index) {
                route.transport = used.len();
                is_used = true;
            }
            used.extend(is_used.then_some(transport));
        }
        Ok((Self { transports: used, routes, links: BTreeMap::new() }, topology))
    }

    /// A router without transports, whose owner adds those and the routes one by one.
    #[doc(hidden)]
    pub fn empty() -> Self {
        Self { transports: Vec::new(), routes: Vec::new(), links: BTreeMap::new() }
    }

    #[doc(hidden)]
    pub fn add_transport(&mut self, transport: Box<dyn Transport>) {
        self.transports.push(transport);
    }

    /// This rank's address on the transport `name`, if it has that.
    #[doc(hidden)]
    pub fn address(&self, name: &str) -> Option<Vec<u8>> {
        self.transports.iter().find(|it| it.name() == name).map(|it| it.address())
    }

    /// Reaches `peer`, a rank of the job, at its `address` on the transport `name`.
    #[doc(hidden)]
    pub fn add_route(&mut self, peer: usize, name: &str, address: &[u8]) -> Result<()> {
        let transport = self.transports.iter().position(|it| it.name() == name);
        let route = transport.and_then(|transport| {
            let cost = self.transports[transport].reach(address)?;
            Some(Route { transport, address: address.into(), cost })
        });
        let route = route.ok_or_else(|| Error::garbled(peer, format_args!("a {name} address")))?;
        self.routes.resize_with(self.routes.len().max(peer + 1), || None);
        self.routes[peer] = Some(route);
        Ok(())
    }

    /// Link number `channel` to `peer`, which is opened if this is its first use.
    pub fn link(&mut self, peer: usize, channel: u8) -> Result<Link> {
        self.open(peer, channel, false)
    }

    /// Like [`Router::link`], for a peer that has [direct links](Router::direct).
    pub fn direct_link(&mut self, peer: usize, channel: u8) -> Result<Link> {
        self.open(peer, channel, true)
    }

    /// What direct links to `peer` can do, if there are any.
    pub fn direct(&self, peer: usize) -> Option<Direct> {
        let route = self.routes.get(peer)?.as_ref()?;
        self.transports[route.transport].direct(&route.address)
    }

    fn open(&mut self, peer: usize, channel: u8, is_direct: bool) -> Result<Link> {
        if let Some(link) = self.links.get(&(peer, channel)) {
            return Ok(*link);
        }
        let Some(Some(route)) = self.routes.get(peer) else {
            return Err(Error::invalid(
                format_args!("rank {peer} is not a peer"),
                "name another rank of this communicator",
            ));
        };
        let transport = &mut self.transports[route.transport];
        let id = match is_direct {
            true => transport.connect_direct(peer, channel, &route.address)?,
            false => transport.connect(peer, channel, &route.address)?,
        };
        let link = Link { id, peer: peer as u32, transport: route.transport as u32 };
        self.links.insert((peer, channel), link);
        Ok(link)
    }

    /// The transport of a link that this router opened.
    #[inline]
    pub fn transport(&mut self, link: Link) -> &mut dyn Transport {
        &mut *self.transports[link.transport as usize]
    }

    /// Calls [`Transport::perform`] on the transport that the cursor's links belong to.
    ///
    /// # Safety
    ///
    /// The cursor's buffers and scratch are valid for the call, and stay so until its last action
    /// is done or the router is cancelled.
    #[inline]
    pub(crate) unsafe fn run_fast_path(
        &mut self,
        cursor: &mut FastPathCursor<'_>,
        polls: u32,
    ) -> Result<bool> {
        // SAFETY: passed on from the caller.
        unsafe { self.transport(cursor.path.link).perform(cursor, polls) }
    }

    #[inline]
    pub(crate) fn has_one_transport(&self) -> bool {
        self.transports.len() == 1
    }

    /// The name of the transport to `peer`, or `None` if that is no peer.
    pub fn transport_name(&self, peer: usize) -> Option<&str> {
        Some(self.transports[self.routes.get(peer)?.as_ref()?.transport].name())
    }

    /// This rank's own estimate of a link to `peer`, or `None` if that is no peer. The peer's may
    /// differ, so plan by the [`Topology`].
    pub fn cost(&self, peer: usize) -> Option<LinkCost> {
        Some(self.routes.get(peer)?.as_ref()?.cost)
    }

    /// Offers `region` to the transport to `peer`, if that is a peer.
    ///
    /// # Safety
    ///
    /// As for [`Transport::register`].
    pub unsafe fn register(&mut self, peer: usize, region: Region) -> Result<Option<Registration>> {
        let Some(Some(route)) = self.routes.get(peer) else { return Ok(None) };
        // SAFETY: passed on from the caller.
        unsafe { self.transports[route.transport].register(region) }
    }

    /// Calls [`Transport::progress`] on every transport.
    #[inline]
    pub fn progress(&mut self) -> Result<()> {
        self.transports.iter_mut().try_for_each(|transport| transport.progress())
    }

    /// Calls [`Transport::arm`] on every transport and adds their descriptors to `descriptors`.
    /// Returns `false` if one has none, so that the caller must wake at intervals.
    pub fn arm(&mut self, descriptors: &mut Vec<i32>) -> Result<bool> {
        let before = descriptors.len();
        for transport in &mut self.transports {
            descriptors.extend(transport.arm()?);
        }
        Ok(descriptors.len() - before == self.transports.len())
    }

    /// Calls [`Transport::reclaim`] on every transport but that of the `writer`.
    #[inline]
    pub(crate) fn reclaim(&mut self, addresses: Range<usize>, writer: Option<Link>) {
        let writer = writer.map(|link| link.transport as usize);
        let others = self.transports.iter_mut().enumerate().filter(|(at, _)| Some(*at) != writer);
        others.for_each(|(_, transport)| transport.reclaim(addresses.clone()));
    }

    /// Calls [`Transport::maintain`] on every transport.
    pub(crate) fn maintain(&mut self) -> bool {
        self.transports.iter_mut().fold(false, |is_busy, it| it.maintain() | is_busy)
    }

    /// Calls [`Transport::cancel`] on every transport.
    pub fn cancel(&mut self) {
        self.transports.iter_mut().for_each(|transport| transport.cancel());
    }
}
