//! The ranks that run the checks together.

use ccl::{Builder, Communicator, Error, Result, Settings};

use super::finding::{self, Finding};

/// Bounds what a peer can make this rank allocate. Real reports are far shorter.
const MAX_SHARED_BYTES: u32 = 1 << 16;

pub struct Job {
    pub comm: Communicator,
    pub settings: Settings,
    /// Each rank's host name.
    pub hosts: Vec<String>,
}

impl Job {
    pub fn join(settings: Settings) -> Result<Self> {
        let comm = Builder::new().settings(settings.clone()).build()?;
        let name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let mut job = Self { comm, hosts: Vec::new(), settings };
        job.hosts = job.share_text(&job.settings.host_id.clone().unwrap_or_else(name))?;
        Ok(job)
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

    /// All-gathers byte strings of different lengths.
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
}
