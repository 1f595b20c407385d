//! Looks for variables that slow a job down, break it, or do nothing.

use std::env;

use ccl::{Settings, Variable};

use super::finding::{Finding, Level};

const TOPIC: &str = "settings";

/// What `name` does to a job with these `settings`, if that is worth a warning.
fn harm(name: &str, settings: &Settings) -> Option<&'static str> {
    Some(match name {
        "NCCL_P2P_DISABLE" if settings.p2p_disable => "sends GPU traffic through host memory",
        "NCCL_SHM_DISABLE" if settings.shm_disable => "makes ranks on one host use the network",
        "NCCL_IB_DISABLE" if settings.ib_disable => "turns InfiniBand and RoCE off",
        "NCCL_HOSTID" => "decides who shares a host, so each host needs a value of its own",
        "NCCL_COMM_ID" => "makes every communicator rendezvous at one address, one at a time",
        "CCL_ALGO" | "NCCL_ALGO" | "NCCL_PROTO" => "overrides the choice made for each size",
        "NCCL_MAX_CTAS" | "NCCL_MAX_NCHANNELS" | "NCCL_MAX_NRINGS"
            if settings.max_ctas.is_some_and(|it| it < 8) =>
        {
            "leaves too few blocks for full bandwidth"
        }
        "CCL_DEVICE" if settings.host_device => "makes NCCL programs take buffers for host memory",
        _ => return None,
    })
}

pub fn check(settings: &Settings) -> Vec<Finding> {
    let variables = Settings::variables().unwrap_or_default();
    let mut findings: Vec<_> =
        variables.iter().filter_map(|it| evaluate(it, settings, &variables)).collect();
    if env::var("CUDA_LAUNCH_BLOCKING").is_ok_and(|value| value.trim() == "1") {
        let text = "CUDA_LAUNCH_BLOCKING=1 hangs a thread that drives several GPU ranks";
        findings.push(Level::Warning.finding(TOPIC, text, "unset it"));
    }
    if findings.is_empty() {
        findings.push(Finding::ok(TOPIC, "nothing suspicious is set"));
    }
    findings
}

fn evaluate(variable: &Variable, settings: &Settings, all: &[Variable]) -> Option<Finding> {
    let Variable { name, value, origin, is_known, warning, .. } = variable;
    if let Some(warning) = warning {
        let fix = format_args!("correct it, or remove it from {origin}");
        return Some(Level::Warning.finding(TOPIC, warning, fix));
    }
    if *is_known {
        let text = format_args!("{name}={} {}", value.escape_debug(), harm(name, settings)?);
        let fix = format_args!("remove it from {origin}, unless you mean that");
        return Some(Level::Warning.finding(TOPIC, text, fix));
    }
    // The config file admits such a name only under `[variables]`, which is there for plugins.
    let is_source = |it: &Variable| it.name == "CCL_CONFIG" && origin.starts_with(&it.value);
    if all.iter().any(is_source) {
        return None;
    }
    // NCCL has some two hundred variables, and images set them freely. So has Intel's oneCCL.
    let is_intels = |it: &Variable| {
        it.name == "CCL_CONFIGURATION" || it.name == "CCL_ROOT" && it.value.starts_with('/')
    };
    let is_suspect = name.starts_with("CCL_") && !all.iter().any(is_intels);
    let level = if is_suspect { Level::Warning } else { Level::Note };
    let fix =
        format_args!("check its spelling, or remove it from {origin} if nothing else reads it");
    Some(level.finding(TOPIC, format_args!("{name} means nothing to ccl"), fix))
}
