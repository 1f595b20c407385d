//! The ranks that run the checks together.

use ccl::{Builder, Communicator, Error, Result, Settings, UniqueId};

use super::finding::{self, Finding};

/// Far more than a rank has to say.
const MAX_SHARED_BYTES: u32 = 1 << 16;

pub struct Team {
    pub comm: Communicator,
    pub settings: Settings,
    /// Each rank's host name.
    pub hosts: Vec<String>,
}

impl Team {
    pub fn join(settings: Settings) -> Result<Self> {
        let comm = Builder::new().settings(settings.clone()).build()?;
        let name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let mut team = Self { comm, hosts: Vec::new(), settings };
        team.hosts = team.share_text(&team.settings.host_id.clone().unwrap_or_else(name))?;
        Ok(team)
    }

    /// As in `node7 (rank 3)`.
    pub fn name(&self, rank: usize) -> String {
        format!("{} (rank {rank})", self.hosts[rank])
    }

    /// The lowest rank that shares memory with this one.
    pub fn leader(&self) -> usize {
        let rank = self.comm.rank();
        (0..rank).find(|&peer| self.comm.transport_to(peer) == Some("shm")).unwrap_or(rank)
    }

    /// Every rank's bytes.
    pub fn share(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut lengths = vec![0; self.comm.size()];
        self.comm.all_gather((&[mine.len() as u32], &mut lengths))?;
        if let Some(peer) = lengths.iter().position(|&length| length > MAX_SHARED_BYTES) {
            return Err(Error::garbled(peer, "a short report"));
        }
        let counts: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
        let mut all = vec![0; counts.iter().sum()];
        self.comm.all_gather_v((mine, &mut all), &counts)?;
        let mut rest = all.into_iter();
        Ok(counts.into_iter().map(|count| rest.by_ref().take(count).collect()).collect())
    }

    pub fn share_text(&self, mine: &str) -> Result<Vec<String>> {
        let all = self.share(mine.as_bytes())?;
        Ok(all.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect())
    }

    /// Every rank's findings, each once and with the hosts that have it.
    pub fn share_findings(&self, mine: &[Finding]) -> Result<Vec<Finding>> {
        let decode = |(peer, bytes): (usize, &Vec<u8>)| {
            finding::decode(bytes).ok_or_else(|| Error::garbled(peer, "a list of findings"))
        };
        let all = self.share(&finding::encode(mine))?;
        let all: Vec<_> = all.iter().enumerate().map(decode).collect::<Result<_>>()?;
        Ok(finding::merge(self.hosts.iter().cloned().zip(all)))
    }

    /// A builder for the ranks of `comm`, whose failure leaves `comm` as it is.
    pub fn rebuild(&self, comm: &Communicator) -> Result<Builder> {
        let mut id = [0; UniqueId::BYTES];
        if comm.rank() == 0 {
            id = UniqueId::with_settings(&self.settings)?.to_bytes();
        }
        comm.broadcast(&mut id, 0)?;
        let builder = Builder::new().settings(self.settings.clone());
        Ok(builder.rank(comm.rank(), comm.size()).unique_id(UniqueId::from_bytes(id)))
    }
}
