//! Picks a transport for every peer, and agrees with the others on what links cost.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

use super::Route;
use super::peer_info::{Endpoint, PeerInfo, RouteSummary, WorstCost};
use crate::planning::topology::Topology;
use crate::transport::{Identity, Transport};
use crate::types::{Error, ErrorKind, Exchange, LinkClass, LinkCost, Result};

/// Returns each peer's route, with `None` for this rank itself.
pub(super) fn select_routes(
    transports: &[Box<dyn Transport>],
    identity: &Identity,
    exchange: &mut dyn Exchange,
) -> Result<(Vec<Option<Route>>, Topology)> {
    let addresses: Vec<_> = transports.iter().map(|transport| transport.address()).collect();
    let endpoints = transports.iter().zip(&addresses);
    let endpoints =
        endpoints.map(|(it, address)| Endpoint { name: it.name().as_bytes(), address }).collect();
    let mine = PeerInfo { host: identity.host, endpoints };
    let encoded = exchange.all_gather(&mine.encode())?;
    let peer_infos = decode_all(&encoded, PeerInfo::decode)?;

    let mut found = RouteSummary::default();
    let mut routes = Vec::with_capacity(peer_infos.len());
    for (peer, theirs) in peer_infos.iter().enumerate() {
        // The lower rank's order of preference decides, so that both ends agree.
        let preferred = if peer < identity.rank { theirs } else { &mine };
        let route =
            preferred.endpoints.iter().filter(|_| peer != identity.rank).find_map(|endpoint| {
                let transport = mine.endpoints.iter().position(|it| it.name == endpoint.name)?;
                let address = theirs.endpoints.iter().find(|it| it.name == endpoint.name)?.address;
                let cost = transports[transport].reach(address)?;
                Some(Route { transport, address: address.into(), cost })
            });
        match &route {
            Some(route) if theirs.host == mine.host => {
                found.within_host.merge(WorstCost::of(route.cost));
            }
            Some(route) => found.across_hosts.merge(WorstCost::of(route.cost)),
            None if peer == identity.rank => {}
            None => found.unreachable = peer as u32 + 1,
        }
        routes.push(route);
    }

    let summaries = exchange.all_gather(bytemuck::bytes_of(&found))?;
    let summaries =
        decode_all(&summaries, |it| bytemuck::try_pod_read_unaligned::<RouteSummary>(it).ok())?;
    for (rank, summary) in summaries.iter().enumerate() {
        if let Some(peer) = summary.unreachable.checked_sub(1) {
            return Err(no_path(&peer_infos, rank, peer as usize));
        }
        found.within_host.merge(summary.within_host);
        found.across_hosts.merge(summary.across_hosts);
    }
    let within = found.within_host.cost().unwrap_or(LinkCost::typical(LinkClass::HostMemory));
    let across = found.across_hosts.cost().unwrap_or(LinkCost::typical(LinkClass::Network));
    let hosts: Vec<_> = peer_infos.iter().map(|peer_info| peer_info.host).collect();
    Ok((routes, Topology::new(&hosts, within, across)))
}

fn decode_all<'a, T>(all: &'a [Vec<u8>], decode: impl Fn(&'a [u8]) -> Option<T>) -> Result<Vec<T>> {
    let garbled = |peer| Error::garbled(peer, "a description of its transports");
    all.iter().enumerate().map(|(peer, bytes)| decode(bytes).ok_or_else(|| garbled(peer))).collect()
}

fn no_path(peer_infos: &[PeerInfo<'_>], rank: usize, peer: usize) -> Error {
    let Some(theirs) = peer_infos.get(peer) else {
        return Error::garbled(rank, "a rank number");
    };
    let names = |peer_info: &PeerInfo<'_>| {
        let names: Vec<_> =
            peer_info.endpoints.iter().map(|it| String::from_utf8_lossy(it.name)).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    };
    let place = if peer_infos[rank].host == theirs.host { "one host" } else { "different hosts" };
    Error::new(
        ErrorKind::Unavailable,
        format_args!(
            "no transport joins rank {rank} (which has {}) and rank {peer} (which has {}), on {place}",
            names(&peer_infos[rank]),
            names(theirs),
        ),
        "allow one that both can use: see CCL_TRANSPORT, NCCL_SHM_DISABLE and NCCL_SOCKET_IFNAME",
    )
}
