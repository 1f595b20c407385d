//! The checks that one process can make alone.

use std::path::Path;

use ccl::machine::Machine;
use ccl::transports::Catalog;
use ccl::{ErrorKind, IpFamily, Settings};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::finding::{Finding, Level};
use super::variables;
use crate::hardware::{self, Gpu, Interface, Port};

/// Enough for a few communicators that each talk to a hundred peers.
const ENOUGH_FILES: u64 = 1024;
const ENOUGH_LOCKED_BYTES: u64 = 1 << 30;
const OLDEST_GPU: (u32, u32) = (6, 0);

/// What this host has, and what is wrong with it.
pub struct Host {
    pub findings: Vec<Finding>,
    /// The transports that open, and that the settings allow.
    pub transports: Vec<String>,
    pub gpus: usize,
}

impl Host {
    pub fn check(settings: &Settings) -> Self {
        let mut host = Self { findings: variables::check(settings), transports: vec![], gpus: 0 };
        let ports = Port::all(Path::new(hardware::VERBS_DEVICES));
        let has_verbs = ports.iter().any(Port::is_active);
        host.check_driver();
        host.findings.extend(limits(has_verbs));
        host.findings.extend(cross_process_reads());
        host.findings.push(interfaces(&Interface::all(), settings));
        host.findings.extend(verbs(&ports, Path::new("/dev/infiniband").exists()));
        match Catalog::load(settings) {
            Ok(catalog) => host.check_transports(&catalog, settings, has_verbs),
            Err(error) => host.findings.push(Level::Failure.error("transports", &error)),
        }
        host
    }

    fn check_driver(&mut self) {
        const TOPIC: &str = "GPU driver";
        let gpus = match Gpu::all() {
            Ok(gpus) if gpus.is_empty() => {
                let fix = "check CUDA_VISIBLE_DEVICES, if this host has one";
                return self.findings.push(Level::Note.finding(TOPIC, "it shows no GPU", fix));
            }
            Ok(gpus) => gpus,
            Err(error) => {
                let has_gpu = !Machine::discover().gpus().is_empty();
                let level = match error.kind() {
                    ErrorKind::Unavailable if has_gpu => Level::Warning,
                    ErrorKind::Unavailable => Level::Note,
                    _ => Level::Failure,
                };
                return self.findings.push(level.error(TOPIC, &error));
            }
        };
        let version = Gpu::driver().unwrap_or_else(|| "unknown".into());
        self.findings.push(Finding::ok(TOPIC, format_args!("version {version}")));
        self.gpus = gpus.len();
        self.findings.extend(gpus.iter().map(|gpu| {
            if gpu.capability >= OLDEST_GPU {
                return Finding::ok("GPUs", gpu);
            }
            let fix = "hide it with CUDA_VISIBLE_DEVICES; ccl needs sm_60 or later";
            Level::Failure.finding("GPUs", format_args!("{gpu} is too old"), fix)
        }));
    }

    fn check_transports(&mut self, catalog: &Catalog, settings: &Settings, has_verbs: bool) {
        const TOPIC: &str = "transports";
        let is_named = |name: &str| settings.transports.iter().flatten().any(|it| it == name);
        let missing = settings.transports.iter().flatten().map(String::as_str);
        let missing = missing.filter(|name| catalog.names().all(|known| known != *name));
        for name in catalog.names().chain(missing).filter(|name| settings.allows(name)) {
            match hardware::try_transport(catalog, name) {
                Ok(()) => self.transports.push(name.into()),
                Err(error) => {
                    let is_expected = name != "ib" || has_verbs || is_named(name);
                    let level = match catalog.can_go_without(name, &error) {
                        true if is_expected || settings.ib_hca.is_some() => Level::Warning,
                        true => Level::Note,
                        false => Level::Failure,
                    };
                    let text = format_args!("{name}: {}", error.problem());
                    self.findings.push(level.finding(TOPIC, text, error.remedy()));
                }
            }
        }
        if has_verbs && catalog.names().all(|name| name != "ib") {
            let text = "this build has no verbs transport, so the RDMA ports go unused";
            let fix = "use the archive or the wheel, or build with `--features ib`";
            self.findings.push(Level::Warning.finding(TOPIC, text, fix));
        }
        if !self.transports.is_empty() {
            self.findings.push(Finding::ok(TOPIC, self.transports.join(", ")));
        }
    }
}

fn limits(has_verbs: bool) -> Vec<Finding> {
    const TOPIC: &str = "limits";
    let limit = |resource| getrlimit(resource).map_or(RLIM_INFINITY, |(soft, _hard)| soft);
    let (files, locked) = (limit(Resource::RLIMIT_NOFILE), limit(Resource::RLIMIT_MEMLOCK));
    let mut findings = vec![if files < ENOUGH_FILES {
        let text = format_args!("{files} open files are too few for a large job");
        Level::Warning.finding(TOPIC, text, format_args!("run `ulimit -n {ENOUGH_FILES}`"))
    } else {
        Finding::ok(TOPIC, format_args!("{files} open files"))
    }];
    if has_verbs && locked < ENOUGH_LOCKED_BYTES {
        let text = format_args!("verbs pin memory, and only {} KiB may be locked", locked >> 10);
        let fix = "run `ulimit -l unlimited`, or give the container `--ulimit memlock=-1`";
        findings.push(Level::Warning.finding(TOPIC, text, fix));
    }
    findings
}

/// Shared memory is anonymous, so the size of `/dev/shm` does not matter.
fn cross_process_reads() -> Option<Finding> {
    let scope: u32 = hardware::read("/proc/sys/kernel/yama/ptrace_scope")?.parse().ok()?;
    let text = "ranks may not read each other's memory, so large host messages take two copies";
    let fix = "use buffers that ccl allocates, or run `sysctl kernel.yama.ptrace_scope=0`";
    let is_forbidden = scope >= if nix::unistd::geteuid().is_root() { 3 } else { 1 };
    is_forbidden.then(|| Level::Note.finding("shared memory", text, fix))
}

fn interfaces(all: &[Interface], settings: &Settings) -> Finding {
    const TOPIC: &str = "interfaces";
    let is_allowed = |interface: &&Interface| {
        let in_family =
            |family| interface.addresses.iter().any(|ip| ip.is_ipv4() == (family == IpFamily::V4));
        settings.interfaces.as_ref().is_none_or(|filter| filter.matches(&interface.name))
            && settings.family.is_none_or(in_family)
    };
    let show = |chosen: Vec<&Interface>| {
        chosen.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
    };
    let (loopback, outward): (Vec<_>, Vec<_>) =
        all.iter().filter(is_allowed).partition(|interface| interface.is_loopback());
    let mut unusable = Interface::without_address();
    unusable.retain(|name| settings.interfaces.as_ref().is_none_or(|filter| filter.matches(name)));
    let unusable = match unusable.join(", ") {
        names if names.is_empty() => names,
        names => format!(": there is no usable address on {names}"),
    };
    if all.is_empty() {
        Level::Failure.finding(TOPIC, "no interface is up", "run `ip link set lo up`")
    } else if !outward.is_empty() {
        Finding::ok(TOPIC, show(outward))
    } else if loopback.is_empty() {
        let text =
            format_args!("no interface fits NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY{unusable}");
        Level::Failure.finding(
            TOPIC,
            text,
            format_args!("choose among {}", show(all.iter().collect())),
        )
    } else {
        let text =
            format_args!("only loopback is in use, so a job cannot leave this host{unusable}");
        Level::Note.finding(TOPIC, text, "bring an interface up, or change NCCL_SOCKET_IFNAME")
    }
}

fn verbs(ports: &[Port], has_device_files: bool) -> Vec<Finding> {
    const TOPIC: &str = "verbs ports";
    if ports.is_empty() {
        let text = "there is no RDMA device";
        return vec![Level::Note.finding(TOPIC, text, "load its driver, if this host has one")];
    }
    let evaluate = |port: &Port| match port.state.as_str() {
        "ACTIVE" => Finding::ok(TOPIC, port),
        "INIT" => Level::Warning.finding(TOPIC, port, "start a subnet manager, such as opensm"),
        _ => Level::Note.finding(TOPIC, port, "check its cable and switch port, if it is in use"),
    };
    let hidden = (!has_device_files).then(|| {
        let fix = "load ib_uverbs, or give the container `--device /dev/infiniband`";
        Level::Warning.finding(TOPIC, "/dev/infiniband is missing", fix)
    });
    ports.iter().map(evaluate).chain(hidden).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn verbs_ports_are_judged_by_their_state() {
        let sysfs = tempfile::tempdir().unwrap();
        for (device, state) in
            [("mlx5_0", "4: ACTIVE"), ("mlx5_1", "2: INIT"), ("mlx5_2", "1: DOWN")]
        {
            let port = sysfs.path().join(device).join("ports/1");
            fs::create_dir_all(&port).unwrap();
            for (file, text) in
                [("state", state), ("link_layer", "InfiniBand"), ("rate", "200 Gb/sec")]
            {
                fs::write(port.join(file), format!("{text}\n")).unwrap();
            }
        }
        let findings = verbs(&Port::all(sysfs.path()), false);
        let levels: Vec<_> = findings.iter().map(|finding| finding.level).collect();
        assert_eq!(levels, [Level::Ok, Level::Warning, Level::Note, Level::Warning]);
        assert_eq!(findings[0].text, "mlx5_0:1 ACTIVE, InfiniBand, 200 Gb/sec");
        assert!(findings[1].fix.contains("subnet manager"));
    }
}
