//! Algorithm selection: the planner, and how settings configure it.

use std::sync::{Arc, Once};

use ccl_core::Collective;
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
    let hosts = planner.topology().hosts();
    let needs_one_order = |collective: &Collective| settings.needs_one_order(*collective, hosts);
    let planner = planner.restricted(|collective, algorithm| {
        settings.pins_tree() && needs_one_order(&collective)
            || settings.algorithms.allows_any(collective, &[algorithm.name(), nccl_name(algorithm)])
    });
    if settings.reproducible {
        return planner.reproducible();
    }
    if settings.pins_tree() {
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            log::info!(
                "NCCL_ALGO leaves only the tree, so ccl sums every element in one order, with its \
                 quickest algorithms for that. Only NCCL_MAX_CTAS or maxCTAs keeps it to one block, \
                 and CCL_ALGO=tree gives ccl's own tree"
            );
        });
    }
    Collective::ALL.iter().copied().filter(needs_one_order).fold(planner, Planner::in_one_order)
}

fn nccl_name(algorithm: Algorithm) -> &'static str {
    if algorithm == Algorithm::Bruck { "PAT" } else { algorithm.name() }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use ccl_core::transport::{LinkClass, LinkCost};
    use ccl_core::{Call, Counts, DataType, Result};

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
    fn only_nccl_algo_without_the_ring_asks_for_one_order() {
        let algorithms = |name, value| {
            let planner = planned(&[(name, value)], "").unwrap();
            let call = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(8));
            let names = planner.candidates(&call).into_iter().map(|it| it.plan.algorithm.name());
            Vec::from_iter(BTreeSet::from_iter(names)).join(",")
        };
        for value in ["Tree", "ring,tree;allreduce:tree", "^Ring", "tree,NVLS", "CollnetChain"] {
            assert_eq!(algorithms("NCCL_ALGO", value), "one-shot,star,two-shot", "{value}");
        }
        for value in ["ring", "ring,tree", "halving"] {
            assert_eq!(algorithms("NCCL_ALGO", value), value);
        }
        assert_eq!(algorithms("CCL_ALGO", "tree"), "tree");
    }

    #[test]
    fn one_channel_limits_the_blocks_unless_it_comes_with_the_tree() {
        for (variables, blocks) in [
            ("NCCL_MAX_NCHANNELS=1", 1),
            ("NCCL_MAX_NRINGS=1", 1),
            ("NCCL_MAX_NCHANNELS=1 NCCL_MAX_CTAS=8", 8),
            ("NCCL_MAX_NCHANNELS=1 CCL_ALGO=tree", 1),
            ("NCCL_MAX_NCHANNELS=1 NCCL_ALGO=Tree", 32),
            ("NCCL_MAX_NCHANNELS=8 NCCL_ALGO=Tree", 8),
            ("NCCL_MAX_NCHANNELS=1 NCCL_ALGO=Tree NCCL_MAX_CTAS=1", 1),
        ] {
            let pairs = || variables.split(' ').filter_map(|it| it.split_once('='));
            let lookup = |name: &str| pairs().find(|it| it.0 == name).map(|it| it.1.into());
            let cost = LinkCost::typical(LinkClass::NvLink);
            let topology = Topology::new(&[[0; 16]; 4], cost, cost);
            let planner = gpu_planner(topology, &Settings::from_lookup(lookup).unwrap());
            let call = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(1 << 26));
            assert_eq!(planner.plan(&call).blocks, blocks, "{variables}");
        }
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
