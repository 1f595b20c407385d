//! Runs a real all-reduce over each transport, and on the GPUs.

use ccl::{Builder, Error, ErrorKind, Op, Result};

use super::finding::{Finding, Level};
use super::host::Host;
use super::job::Job;
use crate::duplicate;

const TOPIC: &str = "all-reduce";
/// One count that is sent inline, and one that takes many chunks and a partial last one.
const COUNTS: [u32; 2] = [2, (1 << 20) + 3];

pub fn run(job: &Job, host: &Host) -> Result<Vec<Finding>> {
    let offers = job.share_text(&host.transports.join(","))?;
    let all_have = |name: &&str| offers.iter().all(|offer| offer.split(',').any(|it| it == *name));
    let mut findings = Vec::new();
    for name in offers[0].split(',').filter(all_have) {
        let color = (name == "shm").then(|| job.leader() as u32);
        let local_comm = job.comm.split(color, 0)?;
        let comm = local_comm.as_ref().unwrap_or(&job.comm);
        let builder = duplicate::builder(comm, job.settings.clone())?
            .configure(|it| it.transports = Some(vec![name.into()]));
        let mine = (comm.size() > 1).then(|| evaluate(name, comm.size(), on_host(builder)));
        findings.extend(job.share_findings(mine.as_slice())?);
    }
    for name in host.transports.iter().filter(|name| !all_have(&name.as_str())) {
        let text = format_args!("{name} works on rank 0 but not on every rank");
        findings.push(Level::Warning.finding(TOPIC, text, "see each host's own findings"));
    }
    #[cfg(feature = "gpu")]
    if !job.share_text(&host.gpus.to_string())?.contains(&"0".into()) {
        findings.extend(job.share_findings(&super::gpu::run(job, host.gpus)?)?);
    }
    Ok(findings)
}

fn on_host(builder: Builder) -> Result<()> {
    let comm = builder.build()?;
    check_sums(comm.rank(), comm.size(), |mut data| {
        comm.all_reduce(&mut data, Op::Sum).map(|()| data)
    })
}

/// Gives `sum` this rank's values, and checks that it returns the sums of all ranks'.
pub fn check_sums(
    rank: usize,
    size: usize,
    sum: impl Fn(Vec<u32>) -> Result<Vec<u32>>,
) -> Result<()> {
    let ranks = (1..=size as u32).fold(0, u32::wrapping_add);
    for count in COUNTS {
        let times = |factor: u32| (1..=count).map(move |index| index.wrapping_mul(factor));
        if !sum(times(rank as u32 + 1).collect())?.into_iter().eq(times(ranks)) {
            let problem = format_args!("the sums of {count} numbers are wrong");
            return Err(Error::new(ErrorKind::Protocol, problem, "avoid this path, and report it"));
        }
    }
    Ok(())
}

pub fn evaluate(path: &str, ranks: usize, outcome: Result<()>) -> Finding {
    let Err(error) = outcome else {
        return Finding::ok(TOPIC, format_args!("{path}: right on {ranks} ranks"));
    };
    // A plugin may serve only some pairs.
    let is_partial =
        error.kind() == ErrorKind::Unavailable && !["shm", "tcp", "cuda"].contains(&path);
    let level = if is_partial { Level::Warning } else { Level::Failure };
    level.finding(TOPIC, format_args!("{path}: {}", error.problem()), error.remedy())
}
