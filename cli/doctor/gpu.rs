//! Runs a real all-reduce on the GPUs, and looks at the paths that it took.

use ccl::gpu::{Device, GpuBuffer, Stream};
use ccl::{Builder, Op, Result};

use super::all_reduce::{check_sums, evaluate};
use super::finding::{Finding, Level};
use super::job::Job;

const TOPIC: &str = "peer access";

/// The ranks of a host take its `gpus` in turn.
pub fn run(job: &Job, gpus: usize) -> Result<Vec<Finding>> {
    let (builder, mut findings) =
        (crate::duplicate::builder(&job.comm, job.settings.clone())?, Vec::new());
    let outcome = all_reduce(job, builder, gpus, &mut findings);
    findings.push(evaluate("cuda", job.comm.size(), outcome));
    Ok(findings)
}

fn all_reduce(job: &Job, builder: Builder, gpus: usize, findings: &mut Vec<Finding>) -> Result<()> {
    let (rank, size) = (job.comm.rank(), job.comm.size());
    let local_ranks: Vec<_> = (0..size).filter(|&it| job.hosts[it] == job.hosts[rank]).collect();
    let ordinal = |rank| local_ranks.partition_point(|&other| other < rank) % gpus;
    let device = Device::new(ordinal(rank))?;
    let (comm, stream) = (builder.build_gpu(&device)?, Stream::new(&device)?);

    for &peer in local_ranks.iter().filter(|&&peer| peer > rank) {
        findings.push(match comm.transport_to(peer).unwrap_or_default() {
            "p2p" => Finding::ok(TOPIC, "ranks reach each other's GPU memory"),
            path => {
                let (mine, theirs) = (ordinal(rank), ordinal(peer));
                let text = format_args!("ranks on GPUs {mine} and {theirs} fall back to {path}");
                let fix = "that is best for GPUs without NVLink or a common PCIe switch; for others, \
                    unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, and turn off PCIe ACS and the IOMMU; \
                    GeForce GPUs have no peer access";
                Level::Warning.finding(TOPIC, text, fix)
            }
        });
    }
    check_sums(rank, size, |data| {
        comm.all_reduce(GpuBuffer::from_slice(&device, &data)?, Op::Sum, &stream)?.wait()?.to_vec()
    })
}
