//! Tries paths until all that are left work, and says what was lost.

use std::collections::BTreeSet;

use ccl_core::{Error, ErrorKind, Result};

use crate::executor::Bootstrap;
use crate::executor::peers::{PeerTable, flag};
use crate::kernel::{BufferLayout, LayoutParams};
use crate::p2p::{Failure, Loss, Paths, SymmetricBuffers, SymmetricSetup};

const FABRIC_REMEDY: &str = "check that nvidia-imex runs on all hosts (nvidia-imex-ctl -N), and \
    that the job can open a channel in /dev/nvidia-caps-imex-channels; or set NCCL_MNNVL_ENABLE=0";
const PEER_ACCESS_REMEDY: &str = "let each process open all the job's GPUs on its host (under \
    Slurm, --gpu-bind=none), and turn off PCIe ACS and the IOMMU; if the GPUs have no peer access, \
    set NCCL_P2P_LEVEL=NVL";

/// All ranks call this together. Each try gives up at least one path, so there is a last.
pub fn share(
    mut setup: SymmetricSetup<'_>,
    paths: &mut Paths<'_>,
    table: &PeerTable,
    blocks: usize,
    bootstrap: &impl Bootstrap,
) -> Result<(SymmetricBuffers, BufferLayout)> {
    loop {
        let (ranks, local_ranks, class) = (table.peers.len(), paths.most_ranks(), paths.slowest());
        let layout = BufferLayout::new(LayoutParams { ranks, local_ranks, blocks, class });
        let failures = match setup.share(paths, &layout)? {
            Ok(symmetric) => return Ok((symmetric, layout)),
            Err(failures) => failures,
        };
        let each = || failures.iter().flat_map(|it| it.peers.iter().map(move |peer| (it, *peer)));
        let pairs: Vec<_> = each().map(|(failure, peer)| [failure.rank, peer]).collect();
        let losses = paths.give_up(&pairs);
        if let Some(index) = losses.iter().position(Option::is_none) {
            return Err(Error::garbled(pairs[index][0], "a list of paths that it uses"));
        }
        let of = |loss| each().zip(&losses).filter(move |it| *it.1 == Some(loss)).map(|it| it.0);
        if let Some((failure, _)) = of(Loss::Fabric).next() {
            let problem = format!("NVLink between hosts does not work {}", cause(failure));
            if table.peers.iter().any(|peer| peer.has(flag::REQUIRES_FABRIC)) {
                let problem = format_args!("NCCL_MNNVL_ENABLE is 1, but {problem}");
                return Err(Error::new(ErrorKind::Unavailable, problem, FABRIC_REMEDY));
            }
            if setup.rank == 0 {
                let text = format!("{problem}, so they use the slower network; {FABRIC_REMEDY}");
                bootstrap.warn("fabric", &text);
            }
        }
        if let Some(first) = of(Loss::PeerAccess).next().filter(|_| setup.rank == 0) {
            let ordered = |(it, peer): (&Failure, usize)| (it.rank.min(peer), it.rank.max(peer));
            let pairs = of(Loss::PeerAccess).map(ordered).collect::<BTreeSet<_>>().len();
            bootstrap.warn("peer access", &lost_peer_access(first, pairs, table));
        }
    }
}

fn cause(failure: &Failure) -> String {
    format!("(on rank {}: {})", failure.rank, failure.problem)
}

fn lost_peer_access((failure, peer): (&Failure, usize), pairs: usize, table: &PeerTable) -> String {
    let (rank, cause) = (failure.rank, cause(failure));
    let path = if table.all_have(flag::ALLOWS_HOST_MEMORY) { "host memory" } else { "the network" };
    if rank == peer {
        return format!(
            "rank {rank} cannot share its GPU's memory {cause}, so its data takes the slower path \
             through {path}; free some of that memory, or set NCCL_P2P_DISABLE=1"
        );
    }
    let among = if pairs > 1 { format!(", one of {pairs} such pairs") } else { String::new() };
    format!(
        "there is no peer access between ranks {} and {}{among} {cause}, so their data takes the \
         slower path through {path}, which slows the whole job; {PEER_ACCESS_REMEDY}",
        rank.min(peer),
        rank.max(peer),
    )
}
