//! The symmetric buffers of a P2P domain, mapped side by side in the order of their local ranks.
//!
//! Each is passed by descriptor, and lives until the last rank unmaps it. So a rank may leave
//! or die while others still write to its symmetric buffer.

use std::os::fd::OwnedFd;

use ccl_core::{Error, ErrorKind, Exchange, Result};
use ccl_socket::system_error;
use ccl_socket::unix::{Received, Socket};

use super::socket::Packet;
use crate::driver::{AsStream, Device, HostMemory, Mapping, PhysicalMemory, Stream};
use crate::kernel::{BufferLayout, Kernels};

/// A multiple of every page size, on GPUs and on hosts.
const PAGE: usize = 2 << 20;

enum Backing {
    Device(Mapping),
    Host(HostMemory),
}

pub struct SymmetricBuffers {
    backing: Backing,
    pub stride: usize,
}

/// What the ranks of a P2P domain need in order to share their symmetric buffers.
pub struct SymmetricSetup<'a> {
    pub device: &'a Device,
    pub kernels: &'a Kernels,
    pub stream: &'a Stream,
    pub local_rank: usize,
    /// To the other local ranks, in order.
    pub sockets: &'a [Socket],
    pub exchange: &'a mut dyn Exchange,
}

impl SymmetricBuffers {
    /// The device address of `offset` in the symmetric buffer of `local_rank`.
    pub fn at(&self, local_rank: usize, offset: usize) -> u64 {
        let start = match &self.backing {
            Backing::Device(mapping) => mapping.address(),
            Backing::Host(mapping) => mapping.address(),
        };
        start + (local_rank * self.stride + offset) as u64
    }
}

impl SymmetricSetup<'_> {
    /// Makes a symmetric buffer on the GPU or on the host, maps the others', and checks that writes
    /// arrive. All ranks call this together. If it fails on one, the inner result fails on all.
    pub fn share(
        &mut self,
        layout: &BufferLayout,
        on_host: bool,
    ) -> Result<Result<SymmetricBuffers>> {
        let stride = layout.bytes().next_multiple_of(PAGE);
        let offered = self.offer(stride, on_host);
        self.exchange.all_gather(&[])?;
        // Every packet is taken, so that a second try starts clean.
        let theirs: Vec<_> = self.sockets.iter().map(receive_descriptor).collect();
        let symmetric = offered.and_then(|own| self.map(own, theirs, stride, on_host));
        let symmetric = symmetric
            .and_then(|symmetric| self.write_probes(&symmetric, layout).map(|()| symmetric));
        self.exchange.all_gather(&[])?;
        let symmetric = symmetric
            .and_then(|symmetric| self.read_probes(&symmetric, layout).map(|()| symmetric));

        let problem = symmetric.as_ref().err().map_or("", Error::problem);
        let problems = self.exchange.all_gather(problem.as_bytes())?;
        let mut failures = problems.iter().enumerate().filter(|(_, problem)| !problem.is_empty());
        let Some((rank, problem)) = failures.next().filter(|_| symmetric.is_ok()) else {
            return Ok(symmetric);
        };
        let problem = format_args!("on rank {rank}: {}", String::from_utf8_lossy(problem));
        Ok(Err(Error::new(ErrorKind::Unavailable, problem, "see that rank's error")))
    }

    fn offer(&self, bytes: usize, on_host: bool) -> Result<OwnedFd> {
        let own = if on_host {
            HostMemory::file(bytes)?
        } else {
            PhysicalMemory::new(self.device, bytes)?.export()?
        };
        let send = |socket: &Socket| {
            socket.send(&Packet::new(Packet::SYMMETRIC_BUFFER, 0, [0; 2]), Some(&own))
        };
        self.sockets
            .iter()
            .try_for_each(send)
            .map_err(|cause| system_error("pass memory to a peer", cause))?;
        Ok(own)
    }

    fn map(
        &self,
        own: OwnedFd,
        mut all: Vec<Result<OwnedFd>>,
        stride: usize,
        on_host: bool,
    ) -> Result<SymmetricBuffers> {
        all.insert(self.local_rank, Ok(own));
        let all: Vec<_> = all.into_iter().collect::<Result<_>>()?;
        if on_host {
            let backing = Backing::Host(HostMemory::side_by_side(self.device, &all, stride)?);
            return Ok(SymmetricBuffers { backing, stride });
        }
        let mut mapping = Mapping::reserve(self.device, all.len() * stride)?;
        for descriptor in &all {
            mapping.append(&PhysicalMemory::import(self.device, descriptor)?, stride)?;
        }
        Ok(SymmetricBuffers { backing: Backing::Device(mapping), stride })
    }

    /// Clears this rank's symmetric buffer except for the probe words, which peers may be
    /// writing. Then writes this rank's probe word into every symmetric buffer.
    fn write_probes(&self, symmetric: &SymmetricBuffers, layout: &BufferLayout) -> Result<()> {
        let _entered = self.device.enter_relaxed()?;
        let (start, end) = (layout.probe(0), layout.credits(0));
        // SAFETY: all ranges are within symmetric buffers, which no kernel uses yet.
        unsafe {
            if let Backing::Device(_) = symmetric.backing {
                self.stream.clear(symmetric.at(self.local_rank, 0), start)?;
                self.stream.clear(symmetric.at(self.local_rank, end), symmetric.stride - end)?;
            }
            for local_rank in 0..=self.sockets.len() {
                let target = symmetric.at(local_rank, layout.probe(self.local_rank));
                let probe = probe(self.local_rank, local_rank).to_ne_bytes();
                self.kernels.upload(target, &probe, self.stream.as_raw())?;
            }
        }
        self.stream.synchronize()
    }

    fn read_probes(&self, symmetric: &SymmetricBuffers, layout: &BufferLayout) -> Result<()> {
        let mut found = vec![0_u64; self.sockets.len() + 1];
        let source = symmetric.at(self.local_rank, layout.probe(0));
        // SAFETY: both hold a word for each local rank.
        unsafe { self.stream.copy(found.as_mut_ptr() as u64, source, 8 * found.len())? };
        if found
            .iter()
            .enumerate()
            .all(|(local_rank, word)| *word == probe(local_rank, self.local_rank))
        {
            return Ok(());
        }
        let remedy = "check the IOMMU and PCIe ACS settings";
        Err(Error::new(ErrorKind::Device, "a peer's writes to this rank are lost", remedy))
    }
}

/// Takes the symmetric buffer that a peer has already sent.
fn receive_descriptor(socket: &Socket) -> Result<OwnedFd> {
    match socket.receive::<Packet>() {
        Ok(Received::Message(_, Ok(Some(descriptor)))) => Ok(descriptor),
        Ok(Received::Message(_, Err(cause))) | Err(cause) => {
            Err(system_error("receive a peer's memory", cause))
        }
        Ok(_) => {
            let remedy = "see that rank's error, and check `ulimit -n`";
            Err(Error::new(ErrorKind::Unavailable, "a peer's memory did not arrive", remedy))
        }
    }
}

fn probe(writer: usize, owner: usize) -> u64 {
    0x6363_6c00_0000_0000 | (writer as u64) << 20 | owner as u64
}
