//! The arenas of an island, mapped side by side in the order of their seats.
//!
//! Each is passed by descriptor, and lives until the last rank lets go of it. So a rank may leave
//! or die while others still write to its arena.

use std::os::fd::OwnedFd;

use ccl_core::{Error, ErrorKind, Exchange, Result};

use crate::driver::system_error;
use crate::geometry::Geometry;
use crate::host_memory::HostMemory;
use crate::kernels::Kernels;
use crate::memory::{Mapping, Physical};
use crate::socket::{Note, Socket};
use crate::{AsStream, Device, Stream};

/// A multiple of every page size, on cards and on hosts.
const PAGE: usize = 2 << 20;

enum Backing {
    Device(Mapping),
    Host(HostMemory),
}

pub struct Arenas {
    backing: Backing,
    pub stride: usize,
}

/// What the ranks of an island need in order to share their arenas.
pub struct Meeting<'a> {
    pub device: &'a Device,
    pub kernels: &'a Kernels,
    pub stream: &'a Stream,
    pub seat: usize,
    /// To the other seats, in order.
    pub sockets: &'a [Socket],
    pub exchange: &'a mut dyn Exchange,
}

impl Arenas {
    /// The device address of `offset` in the arena of `seat`.
    pub fn at(&self, seat: usize, offset: usize) -> u64 {
        let start = match &self.backing {
            Backing::Device(mapping) => mapping.address(),
            Backing::Host(mapping) => mapping.address(),
        };
        start + (seat * self.stride + offset) as u64
    }
}

impl Meeting<'_> {
    /// Makes an arena on the card or on the host, maps the others', and proves that writes arrive.
    /// All ranks call this together. If it does not work on one, the inner result fails on all.
    pub fn share(&mut self, geometry: &Geometry, on_host: bool) -> Result<Result<Arenas>> {
        let stride = geometry.bytes().next_multiple_of(PAGE);
        let offered = self.offer(stride, on_host);
        self.exchange.all_gather(&[])?;
        // Every note is taken, so that a second try starts clean.
        let theirs: Vec<_> = self.sockets.iter().map(|it| it.receive().ok()?.1).collect();
        let arenas = offered.and_then(|own| self.map(own, theirs, stride, on_host));
        let arenas =
            arenas.and_then(|arenas| self.write_proofs(&arenas, geometry).map(|()| arenas));
        self.exchange.all_gather(&[])?;
        let arenas = arenas.and_then(|arenas| self.read_proofs(&arenas, geometry).map(|()| arenas));

        let verdict = arenas.as_ref().err().map_or("", Error::problem);
        let verdicts = self.exchange.all_gather(verdict.as_bytes())?;
        let mut failures = verdicts.iter().enumerate().filter(|(_, verdict)| !verdict.is_empty());
        let Some((rank, problem)) = failures.next().filter(|_| arenas.is_ok()) else {
            return Ok(arenas);
        };
        let problem = format_args!("on rank {rank}: {}", String::from_utf8_lossy(problem));
        Ok(Err(Error::new(ErrorKind::Unavailable, problem, "see that rank's error")))
    }

    fn offer(&self, bytes: usize, on_host: bool) -> Result<OwnedFd> {
        let own = if on_host {
            HostMemory::file(bytes)?
        } else {
            Physical::new(self.device, bytes)?.export()?
        };
        let send = |socket: &Socket| socket.send(&Note::new(Note::ARENA, 0, [0; 2]), Some(&own));
        self.sockets.iter().try_for_each(send).map_err(system_error("pass memory to a peer"))?;
        Ok(own)
    }

    fn map(
        &self,
        own: OwnedFd,
        mut all: Vec<Option<OwnedFd>>,
        stride: usize,
        on_host: bool,
    ) -> Result<Arenas> {
        all.insert(self.seat, Some(own));
        let all: Vec<_> = all.into_iter().collect::<Option<_>>().ok_or_else(|| {
            let remedy = "see that rank's error, and check `ulimit -n`";
            Error::new(ErrorKind::Unavailable, "a peer's memory did not arrive", remedy)
        })?;
        if on_host {
            let backing = Backing::Host(HostMemory::side_by_side(self.device, &all, stride)?);
            return Ok(Arenas { backing, stride });
        }
        let mut mapping = Mapping::reserve(self.device, all.len() * stride)?;
        for descriptor in &all {
            mapping.append(&Physical::import(self.device, descriptor)?, stride)?;
        }
        Ok(Arenas { backing: Backing::Device(mapping), stride })
    }

    /// Clears this rank's arena but for the proofs, which peers may be writing, and writes its own.
    fn write_proofs(&self, arenas: &Arenas, geometry: &Geometry) -> Result<()> {
        let _entered = self.device.enter_relaxed()?;
        let (start, end) = (geometry.proof(0), geometry.credits(0));
        // SAFETY: all ranges are within arenas, which no kernel uses yet.
        unsafe {
            if let Backing::Device(_) = arenas.backing {
                self.stream.clear(arenas.at(self.seat, 0), start)?;
                self.stream.clear(arenas.at(self.seat, end), arenas.stride - end)?;
            }
            for seat in 0..=self.sockets.len() {
                let target = arenas.at(seat, geometry.proof(self.seat));
                let proof = proof(self.seat, seat).to_ne_bytes();
                self.kernels.upload(target, &proof, self.stream.as_raw())?;
            }
        }
        self.stream.synchronize()
    }

    fn read_proofs(&self, arenas: &Arenas, geometry: &Geometry) -> Result<()> {
        let mut found = vec![0_u64; self.sockets.len() + 1];
        let source = arenas.at(self.seat, geometry.proof(0));
        // SAFETY: both hold a word for each seat.
        unsafe { self.stream.copy(found.as_mut_ptr() as u64, source, 8 * found.len())? };
        if found.iter().enumerate().all(|(seat, word)| *word == proof(seat, self.seat)) {
            return Ok(());
        }
        let remedy = "check the IOMMU and PCIe ACS settings";
        Err(Error::new(ErrorKind::Device, "a peer's writes to this rank are lost", remedy))
    }
}

fn proof(writer: usize, owner: usize) -> u64 {
    0x6363_6c00_0000_0000 | (writer as u64) << 20 | owner as u64
}
