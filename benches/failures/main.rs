//! Times failures and recovery with real processes, which are this program again.

mod chaos;
mod figures;
mod network;
mod restarts;
#[path = "../../tests/support/mod.rs"]
mod support;
mod survivor;
mod workers;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo bench --bench failures --")]
struct Args {
    /// Ranks in the job
    #[arg(long, global = true, default_value_t = 4, value_parser = clap::value_parser!(u8).range(3..))]
    ranks: u8,
    /// The transport between them
    #[arg(long, global = true, default_value = "shm")]
    transport: String,
    /// Passed by cargo
    #[arg(long, global = true, hide = true)]
    bench: bool,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// Kill ranks or disturb their network at random, while they recover and check every result
    #[command(override_usage = "cargo xtask chaos [OPTIONS]")]
    Chaos {
        #[command(flatten)]
        kills: chaos::Args,
        #[command(flatten)]
        network: network::Args,
    },
    #[command(hide = true)]
    NetworkRank,
    #[command(hide = true)]
    Survivor,
    #[command(hide = true)]
    ElasticRank,
    #[command(hide = true)]
    ScenarioRank { scenario: usize },
}

fn main() {
    let Args { ranks, transport, role, .. } = Args::parse();
    let pool = || workers::WorkerPool::new(ranks.into(), &transport);
    match role {
        None => figures::run(pool),
        Some(Role::Chaos { kills, network }) => match network.faults {
            Some(faults) => network::run(faults, network.jobs, kills.seed),
            None => chaos::run(pool(), &kills),
        },
        Some(Role::NetworkRank) => network::run_rank(),
        Some(Role::ElasticRank) => restarts::run_rank(),
        Some(Role::Survivor) => survivor::run(ranks.into()),
        Some(Role::ScenarioRank { scenario }) => figures::run_rank(scenario),
    }
}
