//! Which ranks can map each other's windows, and the flags of their collectives without kernels.

use ccl_core::transport::LinkClass;
use ccl_core::{Error, ErrorKind, Exchange, Result};
use ccl_socket::unix::Socket;

use crate::driver::Device;
use crate::executor::peers::{PeerTable, flag};
use crate::kernel::CopyFlags;
use crate::p2p::{Paths, share_file};
use crate::window::Neighbours;

/// Windows are passed by descriptor, so they reach only as far as a host, even in an NVLink fabric.
pub fn find(rank: usize, paths: &Paths<'_>, table: &PeerTable) -> Neighbours {
    let is_direct = |a: usize, b: usize| {
        paths.shares_host(a, b)
            && paths.domain(a)[0] == paths.domain(b)[0]
            && paths.link(a, b) != LinkClass::HostMemory
    };
    let ranks = table.peers.len();
    // Teams are equally long, so their length divides that of each run of ranks.
    let (mut size, mut first) = (ranks, 0);
    for next in 1..ranks {
        if !(first..next).all(|member| is_direct(member, next)) {
            (size, first) = (greatest_common_divisor(size, next), next);
        }
    }
    let peers = paths.domain(rank).iter().filter(|peer| **peer != rank && is_direct(rank, **peer));
    let with_context = |&peer: &usize| (peer, table.peers[peer].shares_context(&table.peers[rank]));
    let start = rank / size * size;
    let peers: Vec<_> = peers.map(with_context).collect();
    let is_in_process = |peer: usize| table.peers[peer].shares_process(&table.peers[rank]);
    let can_open_handles = peers.iter().all(|it| it.1 || !is_in_process(it.0));
    Neighbours { peers, team: start..start + size, can_open_handles }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// `None` if the job can have no collectives without kernels. All ranks call this together.
pub fn copy_flags(
    device: &Device,
    (neighbours, table): (&Neighbours, &PeerTable),
    sockets: &[(usize, Socket)],
    exchange: &mut dyn Exchange,
) -> Result<Option<CopyFlags>> {
    let (rank, ranks) = (exchange.rank(), exchange.size());
    let is_possible = neighbours.team.len() == ranks && table.all_have(flag::HAS_WIDE_STREAM_OPS);
    if !is_possible || !(2..=CopyFlags::MAX_RANKS).contains(&ranks) {
        return Ok(None);
    }
    let file = share_file(CopyFlags::BYTES, sockets, exchange)?.ok_or_else(|| {
        let remedy = "see that rank's error, and check `ulimit -n`";
        Error::new(ErrorKind::Unavailable, "the host memory of rank 0 did not arrive", remedy)
    })?;
    CopyFlags::new(device, file, rank, ranks).map(Some)
}
