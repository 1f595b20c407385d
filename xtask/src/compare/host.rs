//! ccl against the MPI libraries, on host buffers.

use std::path::PathBuf;
use std::process::Command;
use std::{iter, thread};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::mpi::{Mpi, Placement};
use super::results::{OURS, Results};
use super::timer::{self, Sweep};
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
    /// How often each library runs
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The first size, in bytes
    #[arg(short = 'b', default_value = "8", value_parser = clap::value_parser!(u64).range(4..))]
    first: u64,
    /// The last size, in bytes
    #[arg(short = 'e', default_value = "134217728")]
    last: u64,
    /// The factor between sizes
    #[arg(short = 'f', default_value = "8", value_parser = clap::value_parser!(u64).range(2..))]
    factor: u64,
    /// Sizes in bytes, in place of -b, -e and -f
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["first", "last", "factor"])]
    sizes: Vec<u64>,
    /// Whether each call takes the next part of a 128 MiB pool, or the same buffers
    #[arg(long, default_value = "rotate", value_parser = ["rotate", "reuse"])]
    buffers: String,
    /// Count only times at which the first two cores are about this far apart, or with 0 all times
    /// [default: their usual distance]
    #[arg(long, value_name = "NANOSECONDS")]
    distance: Option<u32>,
    /// [default: all, but without MPICH where ranks outnumber cores, as it spins]
    #[arg(long, value_delimiter = ',')]
    peers: Vec<Mpi>,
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
    let ccl = Ccl::build()?;

    let Args { transport, memory, buffers, rounds, .. } = args;
    let distance = match args.distance {
        Some(distance) => distance,
        None if cores == 1 => 0,
        None => timer::usual_distance(ccl.launch(placement))?,
    };
    let apart = if distance == 0 { String::new() } else { format!(" {distance} ns apart") };
    let mut results = Results::new(format!(
        "f32, {ranks} ranks on {cores} cores{apart}, {transport}, {memory} memory, \
         buffers {buffers}d, median of {rounds} rounds"
    ));
    let is_chosen = |name: &&str| args.collectives.iter().any(|arg| arg == name || arg == "all");
    let mut moved = 0;
    // The machine's speed drifts, so the libraries alternate.
    for round in 1..=*rounds {
        for collective in COLLECTIVES.into_iter().filter(is_chosen) {
            eprintln!("round {round} of {rounds}: {collective}");
            let sizes = sizes(args, collective);
            ensure!(
                !sizes.is_empty(),
                "no size holds an element for each rank; raise -e or --sizes"
            );
            let sweep = Sweep { distance, buffers, collective, sizes: &sizes };
            let mut time = |name, launch, is_own_memory| -> Result<()> {
                results.add(collective, name, &sweep.time(launch, is_own_memory, &mut moved)?);
                Ok(())
            };
            time(OURS, ccl.launch(placement), memory == "ccl")?;
            for peer in &peers {
                let mut launch = isolated();
                peer.launch(&mut launch, placement)?;
                time(peer.mpi.title(), launch, false)?;
            }
        }
    }
    if moved > 0 {
        println!("{moved} batches count although the cores were at another distance");
    }
    let collectives = args.collectives.join("-");
    results
        .publish(&format!("host-{transport}-{ranks}-{memory}-{buffers}-{distance}-{collectives}"))
}

/// In bytes, rounded down to whole blocks of floats.
fn sizes(args: &Args, collective: &str) -> Vec<u64> {
    let has_blocks = matches!(collective, "all_gather" | "reduce_scatter" | "alltoall");
    let unit = 4 * if has_blocks { u64::from(args.ranks) } else { 1 };
    let sizes = iter::successors(Some(args.first), |size| size.checked_mul(args.factor));
    let swept = sizes.take_while(|size| args.sizes.is_empty() && *size <= args.last);
    let sizes = swept.chain(args.sizes.iter().copied());
    sizes.map(|size| size / unit * unit).filter(|size| *size > 0).collect()
}

/// Our launcher, and the timer that is linked with ccl.
struct Ccl {
    program: PathBuf,
    timer: PathBuf,
}

impl Ccl {
    fn build() -> Result<Self> {
        cargo::plain("build").args(["--release", "-p", "ccl", "-p", "ccl-timed"]).run()?;
        let built = target("release")?;
        Ok(Self {
            program: built.join("ccl"),
            timer: timer::build(OURS, &[], &built, "ccl_timed")?,
        })
    }

    /// Each rank is bound to a core, as the MPIs' are.
    fn launch(&self, placement: Placement) -> Command {
        let mut launch = isolated();
        launch.arg(&self.program).args(["run", "--pin", "-n", &placement.ranks.to_string()]);
        launch
            .env("CCL_TRANSPORT", if placement.over_tcp { "tcp" } else { "shm" })
            .arg(&self.timer);
        launch
    }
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
