//! Algorithm selection: the planner, and how settings configure it.

use std::sync::Arc;

pub use ccl_core::Topology;
pub use ccl_core::algorithm::{Across, Algorithm, Schedule, Within};
pub use ccl_core::plan::{Candidate, LinkSpeed, Plan, Planner, Protocol, Rule, Tuning};

use crate::Settings;

/// The planner for calls on GPUs. Of the tuning, only the inter-node link speed applies to them.
/// Launches have the blocks of a large GPU, within the settings' limits.
pub fn gpu_planner(topology: Topology, settings: &Settings) -> Planner {
    const USUAL_BLOCKS: u32 = 32;
    const MOST_BLOCKS: u32 = 64;
    let blocks = settings.min_ctas.unwrap_or(0).clamp(USUAL_BLOCKS, MOST_BLOCKS);
    let blocks = blocks.min(settings.max_ctas.unwrap_or(u32::MAX));
    let topology = topology.with_speeds(LinkSpeed::default(), settings.tuning.across);
    let allows_ll = |collective| settings.protocols.allows(collective, "LL");
    restrict(Planner::for_gpus(Arc::new(topology), blocks as usize, allows_ll), settings)
}

/// The planner for calls on host memory, which is where `ccl tune` measures.
pub fn host_planner(topology: Topology, settings: &Settings) -> Planner {
    let topology = topology.with_speeds(settings.tuning.within, settings.tuning.across);
    restrict(Planner::new(Arc::new(topology)), settings).with_rules(&settings.tuning.rules)
}

fn restrict(planner: Planner, settings: &Settings) -> Planner {
    let planner = planner.restricted(|collective, algorithm| {
        settings.algorithms.allows_any(collective, &[algorithm.name(), nccl_name(algorithm)])
    });
    if settings.reproducible { planner.reproducible() } else { planner }
}

fn nccl_name(algorithm: Algorithm) -> &'static str {
    if algorithm == Algorithm::Bruck { "PAT" } else { algorithm.name() }
}

#[cfg(test)]
mod tests {
    use ccl_core::transport::{LinkClass, LinkCost};
    use ccl_core::{Call, Collective, Counts, DataType, Result};

    use super::*;

    fn planned(variables: &[(&str, &str)], file: &str) -> Result<Planner> {
        let config = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&config, file).unwrap();
        let settings = Settings::from_lookup(|name| match name {
            "CCL_CONFIG" => Some(config.path().display().to_string()),
            _ => variables.iter().find(|it| it.0 == name).map(|it| it.1.into()),
        })?;
        let cost = LinkCost::typical(LinkClass::HostMemory);
        Ok(host_planner(Topology::new(&[[0; 16]; 4], cost, cost), &settings))
    }

    fn choice(planner: &Planner, collective: Collective, bytes: usize) -> Algorithm {
        planner.plan(&Call::new(collective, DataType::U8, Counts::Even(bytes))).algorithm
    }

    #[test]
    fn nccl_algo_chooses_where_there_is_an_equivalent() {
        let planner = planned(&[("NCCL_ALGO", "Ring; AllGather:PAT; Reduce:NVLS")], "").unwrap();
        let chosen = [Collective::AllReduce, Collective::AllGather, Collective::Reduce];
        let expected = [Algorithm::Ring, Algorithm::Bruck, Algorithm::OneShot];
        assert_eq!(chosen.map(|collective| choice(&planner, collective, 8)), expected);
        let planner = planned(&[("NCCL_ALGO", "^PAT,one-shot")], "").unwrap();
        assert_eq!(choice(&planner, Collective::AllGather, 8), Algorithm::Ring);
    }

    #[test]
    fn the_file_sets_speeds_and_rules_which_the_environment_overrides() {
        let file = "[tuning.within]\r\nlatency_ns = 77\r\n\r\n[[tuning.rule]]\r\nranks = 4\r\n\
            hosts = 1\r\ncollective = 'AllReduce'\r\nalgorithm = ' Tree'\r\nmax_bytes = 1_024";
        let planner = planned(&[], file).unwrap();
        assert_eq!(planner.topology().within().latency_ns, 77);
        assert_eq!(choice(&planner, Collective::AllReduce, 1024), Algorithm::Tree);
        assert_ne!(choice(&planner, Collective::AllReduce, 1025), Algorithm::Tree);
        let planner = planned(&[("CCL_ALGO", "star")], file).unwrap();
        assert_eq!(choice(&planner, Collective::AllReduce, 8), Algorithm::Star);
    }

    #[test]
    fn a_fault_in_the_tuning_is_named_with_its_line() {
        for (file, problem) in [
            ("[tuning.across]\nbytes_per_us = 0", "line 2: `bytes_per_us` is 0"),
            ("[tuning.across]\nlatency = 5", "line 2: the key `latency` is unknown here"),
            ("\n[[tuning.rule]]\nranks = 2", "line 2: this rule is incomplete"),
            ("[[tuning.rule]]\nalgorithm = 'spiral'", "line 2: `algorithm` is 'spiral'"),
            ("[tuning]\nrule = 3", "line 2: `rule` is 3"),
        ] {
            let error = planned(&[], file).unwrap_err();
            assert!(error.problem().ends_with(problem), "{error}");
        }
    }
}
