//! ccl against the MPI libraries, on host buffers.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::mpi::{Installed, Mpi, Placement};
use super::results::{OURS, Results};
use super::steady::Steady;
use crate::shell::{Run, command, target};
use crate::{cargo, install};

const COLLECTIVES: [&str; 6] =
    ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "alltoall", "sendrecv"];

#[derive(clap::Args)]
pub struct Args {
    /// all_reduce, all_gather, reduce_scatter, broadcast, alltoall, sendrecv, or all
    #[arg(value_name = "COLLECTIVE", default_value = "all_reduce", hide_possible_values = true)]
    #[arg(value_parser = [&COLLECTIVES[..], &["all"]].concat())]
    collectives: Vec<String>,
    /// Processes on this host
    #[arg(long, default_value = "2", value_parser = clap::value_parser!(u8).range(2..=200))]
    ranks: u8,
    #[arg(long, default_value = "shm", value_parser = ["shm", "tcp"])]
    transport: String,
    /// Who allocates ccl's buffers
    #[arg(long, default_value = "plain", value_parser = ["plain", "ccl"])]
    memory: String,
    /// How often each contender runs
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The first size, as for `ccl bench`
    #[arg(short = 'b', value_name = "SIZE", default_value = "8")]
    first: String,
    /// The last size
    #[arg(short = 'e', value_name = "SIZE", default_value = "128M")]
    last: String,
    /// The factor between sizes
    #[arg(short = 'f', default_value = "8")]
    factor: String,
    /// [default: all, but without MPICH where ranks outnumber cores, as it spins]
    #[arg(long, value_delimiter = ',')]
    peers: Vec<Mpi>,
    /// Time this `ccl` program, and do not build one
    #[arg(long, value_name = "PATH")]
    ccl: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    install::apt(&["iproute2"])?;
    ensure!(
        isolated().arg("true").succeeds(),
        "cannot make a network namespace; run as root, or allow user namespaces"
    );
    let (ranks, cores) = (usize::from(args.ranks), thread::available_parallelism()?.get());
    let placement = Placement { ranks, over_tcp: args.transport == "tcp", crowded: ranks > cores };
    let is_wanted = |mpi: &&Mpi| match args.peers.is_empty() {
        true => !(placement.crowded && **mpi == Mpi::Mpich),
        false => args.peers.contains(mpi),
    };
    let peers = Mpi::value_variants().iter().filter(is_wanted).map(|mpi| mpi.install());
    let peers = peers.collect::<Result<Vec<_>>>()?;
    let ccl = args.ccl.as_ref().map_or_else(build_ccl, |ccl| Ok(path::absolute(ccl)?))?;

    let Args { transport, memory, rounds, .. } = args;
    let mut steady = Steady::new()?;
    let mut results = Results::new(format!(
        "f32, {ranks} ranks on {cores} cores {:.0} ns apart, {transport}, {memory} memory, median of {rounds} rounds",
        steady.usual
    ));
    let is_chosen = |name: &&str| args.collectives.iter().any(|arg| arg == name || arg == "all");
    // The machine's speed drifts, so the contenders take turns.
    for round in 1..=*rounds {
        for collective in COLLECTIVES.into_iter().filter(is_chosen) {
            eprintln!("round {round} of {rounds}: {collective}");
            let ours = steady.run(|| time_ccl(&ccl, args, collective))?;
            let sizes: Vec<_> = ours.iter().map(|&(bytes, _)| bytes).collect();
            results.add(collective, OURS, &ours);
            for peer in &peers {
                let times = steady.run(|| time_mpi(peer, placement, collective, &sizes))?;
                results.add(collective, peer.mpi.title(), &times);
            }
        }
    }
    if steady.unsteady > 0 {
        println!("{} runs count although the cores had moved", steady.unsteady);
    }
    results.publish(&format!("host-{transport}-{ranks}-{memory}-{}", args.collectives.join("-")))
}

fn build_ccl() -> Result<PathBuf> {
    cargo::plain("build").args(["--release", "--package", "ccl", "--bin", "ccl"]).run()?;
    Ok(target("release")?.join("ccl"))
}

/// A command to add a program to. It runs where there is only loopback, because MPI's launchers
/// listen on every interface.
fn isolated() -> Command {
    let mut unshare = command("unshare");
    unshare.args(["--net"]).args((!install::is_root()).then_some("--map-root-user"));
    let script = r#"PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@""#;
    unshare.args(["sh", "-c", script, "sh"]).env_remove("LD_LIBRARY_PATH");
    unshare
}

/// Microseconds for each size in bytes.
fn time_ccl(ccl: &Path, args: &Args, collective: &str) -> Result<Vec<(u64, f64)>> {
    // MPI's broadcast has one buffer.
    let in_place = if collective == "broadcast" { "yes" } else { "no" };
    let mut bench = isolated();
    bench.arg(ccl).args(["bench", collective, "--format", "csv", "--in-place", in_place]);
    bench.args(["--ranks", &args.ranks.to_string(), "--transport", &args.transport]);
    bench.args(["--memory", &args.memory, "-b", &args.first, "-e", &args.last, "-f", &args.factor]);
    let parse = |line: &str| {
        let fields: Vec<_> = line.split(',').collect();
        Some((fields.get(4)?.parse().ok()?, fields.get(8)?.parse().ok()?))
    };
    let times: Option<Vec<_>> = bench.read()?.lines().skip(1).map(parse).collect();
    let mut times = times.context("cannot read the output of `ccl bench`")?;
    times.retain(|&(bytes, _)| bytes > 0);
    ensure!(!times.is_empty(), "no size holds an element for each rank; raise -e");
    Ok(times)
}

fn time_mpi(
    peer: &Installed,
    placement: Placement,
    collective: &str,
    sizes: &[u64],
) -> Result<Vec<(u64, f64)>> {
    let mut timer = isolated();
    peer.launch(&mut timer, placement)?;
    let output = timer.arg(collective).args(sizes.iter().map(u64::to_string)).read()?;
    let parse = |line: &str| {
        let (bytes, time) = line.strip_prefix("time ")?.split_once(' ')?;
        Some((bytes.parse().ok()?, time.parse().ok()?))
    };
    let times: Vec<_> = output.lines().filter_map(parse).collect();
    ensure!(times.len() == sizes.len(), "{} left sizes out:\n{output}", peer.mpi.title());
    Ok(times)
}
