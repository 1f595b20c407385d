//! Allocates and maps the symmetric buffers of a P2P domain, and proves each path with real data.
//!
//! Within a host, memory is passed by descriptor. A domain that spans hosts uses fabric handles.

use std::os::fd::OwnedFd;

use ccl_core::transport::LinkClass::HostMemory as ThroughHost;
use ccl_core::{Error, ErrorKind, Exchange, Result};
use ccl_socket::system_error;
use ccl_socket::unix::{Received, Socket};

use super::failure::{Failure, Step};
use super::socket::Packet;
use super::{Paths, SymmetricBuffers};
use crate::driver::bindings::FabricHandle;
use crate::driver::{AsStream, Device, HostMemory, Mapping, PhysicalMemory, Stream};
use crate::kernel::{BufferLayout, Kernels};

/// A multiple of every page size, on GPUs and on hosts.
const PAGE: usize = 2 << 20;

/// What a rank needs in order to share symmetric buffers.
pub struct SymmetricSetup<'a> {
    pub device: &'a Device,
    pub kernels: &'a Kernels,
    pub stream: &'a Stream,
    pub rank: usize,
    /// The other ranks on this host, each with its socket.
    pub sockets: &'a [(usize, Socket)],
    /// The ranks to whose GPUs the driver says that there is no peer access.
    pub inaccessible: &'a [usize],
    pub exchange: &'a mut dyn Exchange,
}

/// The descriptors of one rank's symmetric buffers.
#[derive(Default)]
struct Descriptors {
    on_device: Option<OwnedFd>,
    on_host: Option<OwnedFd>,
}

/// One try at the paths of one domain.
struct Attempt<'a> {
    domain: &'a [usize],
    local_rank: usize,
    uses_host: bool,
    layout: &'a BufferLayout,
    buffers: SymmetricBuffers,
    failure: Failure,
}

impl Attempt<'_> {
    /// The local ranks whose device memory this rank means to use, and has not failed to.
    fn on_device(&self) -> Vec<usize> {
        let has_failed = |rank: usize| self.failure.peers.contains(&rank);
        let is_usable = |index: &usize| {
            !(self.buffers.is_through_host(*index)
                || has_failed(self.domain[*index])
                || has_failed(self.failure.rank))
        };
        (0..self.domain.len()).filter(is_usable).collect()
    }

    /// Each local rank with each kind of memory that must carry its writes.
    fn probes(&self) -> Vec<(usize, bool)> {
        let on_host = (0..self.domain.len()).filter(|_| self.uses_host).map(|it| (it, true));
        self.on_device().into_iter().map(|index| (index, false)).chain(on_host).collect()
    }
}

impl SymmetricSetup<'_> {
    /// Tries `paths`. All ranks call this together, and all get the same failures, or none.
    ///
    /// Nothing can replace host memory, so a failure of that is an error.
    pub fn share(
        &mut self,
        paths: &Paths<'_>,
        layout: &BufferLayout,
    ) -> Result<Result<SymmetricBuffers, Vec<Failure>>> {
        let mut attempt = self.plan(paths, layout);
        let (own, handle) = self.offer(&mut attempt)?;
        let handles = self.exchange.all_gather(handle.as_ref().map_or(&[], |it| &it.0))?;
        let mut all: Vec<_> =
            attempt.domain.iter().map(|it| self.receive(*it)).collect::<Result<_>>()?;
        all[attempt.local_rank] = own;
        self.map_device_memory(&mut attempt, &all, &handles)?;
        if attempt.uses_host {
            attempt.buffers.on_host = Some(self.map_host_memory(&attempt, all)?);
        }
        self.write_probes(&attempt)?;
        self.exchange.all_gather(&[])?;
        self.read_probes(&mut attempt)?;
        let failures = attempt.failure.gather(self.exchange)?;
        Ok(if failures.is_empty() { Ok(attempt.buffers) } else { Err(failures) })
    }

    fn plan<'a>(&self, paths: &'a Paths<'_>, layout: &'a BufferLayout) -> Attempt<'a> {
        let domain = paths.domain(self.rank);
        let local_rank = domain.partition_point(|peer| *peer < self.rank);
        let uses_host = paths.slowest_among(domain) == ThroughHost;
        let mut is_through_host: Vec<_> =
            domain.iter().map(|peer| paths.link(self.rank, *peer) == ThroughHost).collect();
        // A rank with no peer access has no use for a buffer on the device.
        is_through_host[local_rank] |=
            uses_host && is_through_host.iter().filter(|it| !**it).count() == 1;
        let stride = layout.bytes().next_multiple_of(PAGE);
        let (uses_fabric, failure) = (paths.uses_fabric(self.rank), Failure::none(self.rank));
        let (on_device, on_host, own) = (None, None, None);
        let buffers =
            SymmetricBuffers { on_device, on_host, is_through_host, own, uses_fabric, stride };
        Attempt { domain, local_rank, uses_host, layout, buffers, failure }
    }

    fn socket(&self, peer: usize) -> Option<&Socket> {
        self.sockets.iter().find(|(rank, _)| *rank == peer).map(|(_, socket)| socket)
    }

    /// Allocates this rank's buffers, and sends their descriptors to the peers that need them.
    fn offer(&self, attempt: &mut Attempt<'_>) -> Result<(Descriptors, Option<FabricHandle>)> {
        let (mut own, mut handle, bytes) = (Descriptors::default(), None, attempt.buffers.stride);
        let mut allocate = || {
            let memory;
            if attempt.buffers.uses_fabric {
                memory = PhysicalMemory::for_fabric(self.device, bytes)?;
                handle = Some(memory.export_to_fabric()?);
            } else {
                memory = PhysicalMemory::new(self.device, bytes)?;
                own.on_device = Some(memory.export()?);
            }
            Ok::<_, Error>(memory)
        };
        if !attempt.buffers.is_through_host(attempt.local_rank) {
            match allocate() {
                Ok(memory) => attempt.buffers.own = Some(memory),
                Err(error) => attempt.failure.add(self.rank, Step::Allocate, error.problem()),
            }
        }
        own.on_host = attempt.uses_host.then(|| HostMemory::file(bytes)).transpose()?;
        for (index, peer) in attempt.domain.iter().enumerate() {
            let Some(socket) = self.socket(*peer) else { continue };
            let on_device =
                own.on_device.as_ref().filter(|_| !attempt.buffers.is_through_host(index));
            for (is_on_host, descriptor) in [(0, on_device), (1, own.on_host.as_ref())] {
                let packet = Packet::new(Packet::SYMMETRIC_BUFFER, 0, [is_on_host, 0]);
                let sent = descriptor.map_or(Ok(()), |it| socket.send(&packet, Some(it)));
                sent.map_err(|cause| system_error("pass memory to a peer", cause))?;
            }
        }
        Ok((own, handle))
    }

    /// Takes all that `peer` has already sent, so that another try starts clean.
    fn receive(&self, peer: usize) -> Result<Descriptors> {
        let mut theirs = Descriptors::default();
        let Some(socket) = self.socket(peer) else { return Ok(theirs) };
        let failed = |cause| system_error("receive a peer's memory", cause);
        for _kind in 0..2 {
            if let Received::Message(packet, attached) =
                socket.receive::<Packet>().map_err(failed)?
            {
                let is_on_host = packet.values[0] != 0;
                *(if is_on_host { &mut theirs.on_host } else { &mut theirs.on_device }) =
                    attached.map_err(failed)?;
            }
        }
        Ok(theirs)
    }

    fn map_device_memory(
        &self,
        attempt: &mut Attempt<'_>,
        descriptors: &[Descriptors],
        handles: &[Vec<u8>],
    ) -> Result<()> {
        let (Some(own), stride) = (&attempt.buffers.own, attempt.buffers.stride) else {
            return Ok(());
        };
        let mut mapping = Mapping::reserve(self.device, attempt.domain.len() * stride)?;
        for index in attempt.on_device() {
            let peer = attempt.domain[index];
            let mut map = |memory: &PhysicalMemory| mapping.map(index * stride, memory, stride);
            let mapped = if peer == self.rank {
                map(own)
            } else if self.inaccessible.contains(&peer) {
                attempt.failure.add(peer, Step::Map, "the driver reports no peer access");
                continue;
            } else if let Some(descriptor) = &descriptors[index].on_device {
                PhysicalMemory::import(self.device, descriptor).and_then(|it| map(&it))
            } else if let Ok(handle) = handles[peer][..].try_into().map(FabricHandle) {
                PhysicalMemory::import_from_fabric(self.device, &handle).and_then(|it| map(&it))
            } else {
                attempt.failure.add(peer, Step::Receive, "a peer's memory did not arrive");
                continue;
            };
            if let Err(error) = mapped {
                attempt.failure.add(peer, Step::Map, error.problem());
            }
        }
        attempt.buffers.on_device = Some(mapping);
        Ok(())
    }

    fn map_host_memory(&self, attempt: &Attempt<'_>, all: Vec<Descriptors>) -> Result<HostMemory> {
        let file = |(theirs, peer): (Descriptors, &usize)| {
            theirs.on_host.ok_or_else(|| {
                let problem = format_args!("the host memory of rank {peer} did not arrive");
                let remedy = "see that rank's error, and check `ulimit -n`";
                Error::new(ErrorKind::Unavailable, problem, remedy).with_peer(*peer)
            })
        };
        let files: Vec<_> = all.into_iter().zip(attempt.domain).map(file).collect::<Result<_>>()?;
        HostMemory::side_by_side(self.device, &files, attempt.buffers.stride)
    }

    /// Clears this rank's device buffer except for the probe words, which peers may be writing.
    /// Then writes this rank's probe word along every path.
    fn write_probes(&self, attempt: &Attempt<'_>) -> Result<()> {
        let _entered = self.device.enter_relaxed()?;
        let Attempt { buffers, layout, local_rank: own, .. } = attempt;
        let (start, end) = (layout.probe(0), layout.credits(0));
        // SAFETY: all ranges are within symmetric buffers that are mapped, and no kernel uses them yet.
        unsafe {
            if attempt.on_device().contains(own) {
                self.stream.clear(buffers.address(false, *own, 0), start)?;
                self.stream.clear(buffers.address(false, *own, end), buffers.stride - end)?;
            }
            for (owner, on_host) in attempt.probes() {
                let target = buffers.address(on_host, owner, layout.probe(*own));
                let probe = probe(*own, owner).to_ne_bytes();
                self.kernels.upload(target, &probe, self.stream.as_raw())?;
            }
        }
        self.stream.synchronize()
    }

    fn read_probes(&self, attempt: &mut Attempt<'_>) -> Result<()> {
        let (own, probes) = (attempt.local_rank, attempt.probes());
        for kind in probes.chunk_by(|a, b| a.1 == b.1) {
            let (on_host, mut found) = (kind[0].1, vec![0_u64; attempt.domain.len()]);
            let source = attempt.buffers.address(on_host, own, attempt.layout.probe(0));
            // SAFETY: both hold a word for each local rank.
            unsafe { self.stream.copy(found.as_mut_ptr() as u64, source, 8 * found.len())? };
            for &(writer, _) in kind.iter().filter(|it| found[it.0] != probe(it.0, own)) {
                let peer = attempt.domain[writer];
                let problem = format!("the writes of rank {peer} do not arrive");
                if on_host {
                    let remedy = "check the IOMMU's settings, or set NCCL_SHM_DISABLE=1";
                    return Err(Error::new(ErrorKind::Device, problem, remedy).with_peer(peer));
                }
                attempt.failure.add(peer, Step::Probe, &problem);
            }
        }
        Ok(())
    }
}

fn probe(writer: usize, owner: usize) -> u64 {
    0x6363_6c00_0000_0000 | (writer as u64) << 20 | owner as u64
}
