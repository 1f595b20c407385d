//! What ranks tell each other about their GPUs, and the blocks that follow from it.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::Identity;
use ccl_core::{Error, ErrorKind, Exchange, Result};

use crate::driver::Device;
use crate::executor::{Config, Fabric};
use crate::kernel::abi;

/// What a rank tells all others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PeerInfo {
    host: [u8; 16],
    pub uuid: [u8; 16],
    /// Abstract sockets reach only as far as this network namespace.
    namespace: u64,
    /// The process's PID namespace, its id, and the context.
    context: [u64; 3],
    /// Under MPS, those that the process's thread percentage leaves it.
    pub multiprocessors: u32,
    min_blocks: u32,
    max_blocks: u32,
    flags: u32,
}

pub mod flag {
    pub const ALLOWS_PEER_MEMORY: u32 = 1;
    pub const ALLOWS_HOST_MEMORY: u32 = 2;
    pub const ALLOWS_FABRIC: u32 = 4;
    pub const REQUIRES_FABRIC: u32 = 8;
    pub const HAS_FABRIC_HANDLES: u32 = 16;
    pub const USES_MPS: u32 = 32;
    pub const HAS_WIDE_STREAM_OPS: u32 = 64;
}

impl PeerInfo {
    pub fn new(device: &Device, config: &Config, identity: &Identity) -> Result<Self> {
        let namespace =
            |kind| std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |it| it.ino());
        let flags = [
            (flag::ALLOWS_PEER_MEMORY, config.allows_peer_memory),
            (flag::ALLOWS_HOST_MEMORY, config.allows_host_memory),
            (flag::ALLOWS_FABRIC, config.fabric != Fabric::Off),
            (flag::REQUIRES_FABRIC, config.fabric == Fabric::Required),
            (flag::HAS_FABRIC_HANDLES, device.has_fabric_handles()),
            (flag::USES_MPS, device.uses_mps()),
            (flag::HAS_WIDE_STREAM_OPS, device.has_wide_stream_ops()),
        ];
        Ok(Self {
            host: identity.host,
            uuid: device.uuid()?,
            namespace: namespace("net"),
            context: [namespace("pid"), std::process::id().into(), device.context() as u64],
            multiprocessors: device.multiprocessors(),
            min_blocks: config.min_blocks.unwrap_or(1),
            max_blocks: config.max_blocks.unwrap_or(u32::MAX),
            flags: flags.iter().filter(|it| it.1).map(|it| it.0).sum(),
        })
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    pub fn shares_process(&self, other: &Self) -> bool {
        self.host == other.host && self.context[..2] == other.context[..2]
    }

    pub fn shares_context(&self, other: &Self) -> bool {
        (self.uuid, self.context) == (other.uuid, other.context)
    }

    /// The blocks that this rank wants, if `ranks_on_gpu` ranks are on its GPU.
    ///
    /// Blocks wait for their peers' blocks, so all must be resident at once, and each may fill a
    /// multiprocessor. By default, room is left for the application and for a second communicator.
    fn blocks(&self, ranks_on_gpu: usize) -> usize {
        const ENOUGH: u32 = 32;
        let room = self.multiprocessors / ranks_on_gpu as u32;
        let usual = if ranks_on_gpu == 1 { (room / 4).min(ENOUGH) } else { room / 2 };
        let blocks = usual.max(self.min_blocks).min(self.max_blocks).min(room);
        (blocks as usize).clamp(1, abi::MAX_BLOCKS)
    }
}

/// All ranks' peer info.
pub struct PeerTable {
    pub peers: Vec<PeerInfo>,
    /// Each rank's host, named by its lowest rank. Network namespaces count as hosts.
    pub hosts: Vec<usize>,
    ranks_on_gpu: HashMap<[u8; 16], Vec<usize>>,
}

impl PeerTable {
    pub fn gather(own: PeerInfo, exchange: &mut dyn Exchange) -> Result<Self> {
        let decode = |(rank, bytes): (usize, &Vec<u8>)| {
            bytemuck::try_pod_read_unaligned(bytes)
                .map_err(|_| Error::garbled(rank, "a description of its GPU"))
        };
        let peers = exchange.all_gather(bytemuck::bytes_of(&own))?;
        let peers: Vec<PeerInfo> = peers.iter().enumerate().map(decode).collect::<Result<_>>()?;
        let (mut first_ranks, mut hosts) = (HashMap::new(), Vec::new());
        let mut ranks_on_gpu = HashMap::<_, Vec<_>>::new();
        for (rank, peer) in peers.iter().enumerate() {
            hosts.push(*first_ranks.entry((peer.host, peer.namespace)).or_insert(rank));
            ranks_on_gpu.entry(peer.uuid).or_default().push(rank);
        }
        Ok(Self { peers, hosts, ranks_on_gpu })
    }

    pub fn all_have(&self, flag: u32) -> bool {
        self.peers.iter().all(|peer| peer.has(flag))
    }

    /// The ranks on the GPU of `rank`, with itself.
    pub fn on_gpu(&self, rank: usize) -> &[usize] {
        &self.ranks_on_gpu[&self.peers[rank].uuid]
    }

    /// How many ranks use the context of `rank`, with itself.
    pub fn in_context(&self, rank: usize) -> usize {
        let shares = |peer: &&usize| self.peers[**peer].shares_context(&self.peers[rank]);
        self.on_gpu(rank).iter().filter(shares).count()
    }

    /// Whether the ranks of some host are on different GPUs.
    pub fn has_gpus_on_one_host(&self) -> bool {
        self.peers.iter().zip(&self.hosts).any(|(peer, first)| peer.uuid != self.peers[*first].uuid)
    }

    /// Whether the job spans hosts, and may use NVLink between them. One GPU on two hosts means
    /// that `NCCL_HOSTID` has made them up, which asks for the network.
    pub fn may_use_fabric(&self) -> bool {
        let is_on_one_host =
            |ranks: &Vec<usize>| ranks.iter().all(|rank| self.hosts[*rank] == self.hosts[ranks[0]]);
        self.all_have(flag::ALLOWS_FABRIC)
            && self.all_have(flag::ALLOWS_PEER_MEMORY)
            && self.hosts.iter().any(|host| *host != 0)
            && self.ranks_on_gpu.values().all(is_on_one_host)
    }

    /// The most blocks in a launch. Fails if even one for each rank cannot be resident.
    pub fn blocks(&self) -> Result<usize> {
        (0..self.peers.len()).try_for_each(|rank| self.check_residency(rank))?;
        let wanted = |rank: usize| self.peers[rank].blocks(self.on_gpu(rank).len());
        Ok((0..self.peers.len()).map(wanted).min().unwrap_or(1))
    }

    /// Without MPS contexts take turns, and each has the whole GPU in its turn. With it, nothing
    /// says that clients with a thread percentage get different multiprocessors.
    fn check_residency(&self, rank: usize) -> Result<()> {
        let (peer, uses_mps) = (&self.peers[rank], self.peers[rank].has(flag::USES_MPS));
        let together = if uses_mps { self.on_gpu(rank).len() } else { self.in_context(rank) };
        if together <= peer.multiprocessors as usize {
            return Ok(());
        }
        let problem = format_args!(
            "the launches of {together} ranks cannot all be resident on the GPU of rank {rank}: \
             each needs a multiprocessor, and that rank may use {}",
            peer.multiprocessors
        );
        let remedy = match uses_mps {
            true => "put fewer ranks on the GPU, or raise CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
            false => "put fewer ranks on the GPU",
        };
        Err(Error::new(ErrorKind::Unavailable, problem, remedy))
    }
}
