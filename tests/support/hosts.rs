//! Hosts that are network namespaces, each joined by a veth pair to a switch.
//!
//! The namespaces have no names. They last as long as their descriptors and processes, so even a
//! killed test leaves nothing behind, and the machine's own network is never touched.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::thread;

use nix::sched::{CloneFlags, unshare};

use super::{Process, Ranks};

struct Namespace(File);

impl Namespace {
    fn new() -> Self {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("only root can make network namespaces");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        thread::spawn(make).join().unwrap()
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    fn prefix(&self) -> [String; 2] {
        ["nsenter".into(), format!("--net={}", self.path())]
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let [nsenter, namespace] = self.prefix();
        let mut command = Command::new(nsenter);
        command.arg(namespace).arg(program);
        command
    }

    fn shell(&self, script: &str) -> String {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
        Process::run(self.command("sh").args(["-ec", &script])).success()
    }
}

/// A test's own cluster. It needs root, so mark the test `#[ignore = "needs root"]`.
///
/// In a rank, which runs its test from the top, all of this does nothing.
pub struct Hosts {
    /// The switch comes last. Empty in a rank.
    namespaces: Vec<Namespace>,
}

impl Hosts {
    /// Hosts with [`Hosts::address`] on `eth0`.
    pub fn new(count: usize) -> Self {
        Self::unconnected(count).network("eth0", |host| format!("{}/24", Self::address(host)))
    }

    pub fn address(host: usize) -> String {
        format!("10.0.0.{}", host + 1)
    }

    /// Hosts that have only loopback.
    pub fn unconnected(count: usize) -> Self {
        let count = if Ranks::is_rank() { 0 } else { count + 1 };
        let namespaces: Vec<_> = (0..count).map(|_| Namespace::new()).collect();
        namespaces.iter().for_each(|namespace| _ = namespace.shell("ip link set lo up"));
        Self { namespaces }
    }

    /// Gives each host an interface `name` on a new switch, with the addresses that `addresses`
    /// lists for it, as in `10.1.0.2/24 fd00::2/64`.
    pub fn network(self, name: &str, addresses: impl Fn(usize) -> String) -> Self {
        let Some((switch, hosts)) = self.namespaces.split_last() else { return self };
        switch.shell(&format!("ip link add name {name} up type bridge"));
        for (index, host) in hosts.iter().enumerate() {
            let (port, path) = (format!("{name}-{index}"), host.path());
            switch.shell(&format!(
                "ip link add name {port} up master {name} type veth peer name {name} netns {path}"
            ));
            let add = |address: &str| {
                let at_once = if address.contains(':') { "nodad" } else { "" };
                format!("; ip address add {address} dev {name} {at_once}")
            };
            let additions: String = addresses(index).split_whitespace().map(add).collect();
            host.shell(&format!("ip link set dev {name} up{additions}"));
        }
        self
    }

    /// Limits what each host sends on `name`.
    pub fn slow(self, name: &str, megabits_per_second: u32) -> Self {
        let shape = format!("rate {megabits_per_second}mbit burst 16kb limit 16mb");
        for host in self.namespaces.iter().rev().skip(1) {
            host.shell(&format!("tc qdisc replace dev {name} root tbf {shape}"));
        }
        self
    }

    /// Makes new connections to `host` start with a window of a few KiB, which grows as it reads.
    pub fn start_with_small_windows(&self, host: usize) {
        self.shell(host, "echo 4096 4096 6291456 >/proc/sys/net/ipv4/tcp_rmem");
    }

    /// Makes the switch `name` silently drop packets of more than `bytes` from and to `host`. That
    /// host's kernel sees its own packets being dropped, and the others' kernels do not.
    pub fn limit_packets(&self, name: &str, host: usize, bytes: usize) {
        for host in 0..self.namespaces.len().saturating_sub(1) {
            // A bridge would pass a large packet that is still to be segmented.
            self.shell(host, &format!("ip link set dev {name} gso_max_segs 1"));
        }
        self.on_switch(&format!("ip link set dev {name}-{host} mtu {bytes}"));
    }

    /// Makes every host drop the TCP packets that it sends to others, but for those from or to
    /// `ports`, which are given as `first-last`.
    pub fn firewall(&self, ports: &str) {
        for host in 0..self.namespaces.len().saturating_sub(1) {
            let rules = format!(
                "ip link add name sink up arp off type bridge
                ip route add default dev sink table 7
                ip rule add priority 1 sport {ports} table main
                ip rule add priority 2 dport {ports} table main
                ip rule add priority 3 ipproto tcp table 7"
            );
            self.shell(host, &rules);
        }
    }

    /// Makes the switch `name` drop all packets from and to `host`, whose interface stays up.
    pub fn cut(&self, name: &str, host: usize) {
        self.on_switch(&format!("ip link set dev {name}-{host} nomaster"));
    }

    /// Undoes [`Hosts::cut`].
    pub fn restore(&self, name: &str, host: usize) {
        self.on_switch(&format!("ip link set dev {name}-{host} master {name}"));
    }

    /// Makes a firewall on `host` answer all TCP from and to other hosts with a reset, or with an
    /// ICMP message.
    pub fn reject(&self, host: usize, with_reset: bool) {
        let how = if with_reset { "with tcp reset" } else { "" };
        let chain = |hook, own| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority 0; {own} lo accept; \
                 tcp flags & rst == 0 reject {how}; }}"
            )
        };
        let (input, output) = (chain("input", "iif"), chain("output", "oif"));
        self.shell(host, &format!("nft 'table inet wall {{ {input}; {output}; }}'"));
    }

    /// Makes a firewall on `host` drop the TCP that other hosts send, while its own still goes out.
    pub fn drop_input(&self, host: usize) {
        let chain = "type filter hook input priority 0; iif lo accept; meta l4proto tcp drop;";
        self.shell(host, &format!("nft 'table inet wall {{ chain input {{ {chain} }}; }}'"));
    }

    /// Undoes [`Hosts::reject`] and [`Hosts::drop_input`].
    pub fn admit(&self, host: usize) {
        self.shell(host, "nft flush ruleset");
    }

    /// Resets the connections of `host` that `filter` selects, in the words of `ss`.
    pub fn reset(&self, host: usize, filter: &str) {
        self.shell(host, &format!("ss -HKt {filter} >/dev/null"));
    }

    fn on_switch(&self, script: &str) {
        self.namespaces.last().map(|switch| switch.shell(script));
    }

    /// Runs a script on `host`, asserts that it succeeds, and gives its output.
    pub fn shell(&self, host: usize, script: &str) -> String {
        self.namespaces.get(host).map(|host| host.shell(script)).unwrap_or_default()
    }

    /// A command that runs `program` on `host`. Not for use in a rank.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        self.namespaces[host].command(program)
    }

    /// The words that run the rest of a command line on `host`.
    pub fn prefix(&self, host: usize) -> Vec<String> {
        self.namespaces.get(host).into_iter().flat_map(Namespace::prefix).collect()
    }

    /// A job with rank `r` on host `placement[r]`, free to use any of the host's interfaces.
    pub fn ranks(&self, placement: &[usize]) -> Ranks {
        let ranks = Ranks::new(placement.len()).env_remove("NCCL_SOCKET_IFNAME");
        let places = placement.iter().enumerate();
        // Without this, /sys would show the machine's interfaces in place of the host's.
        let own_sys =
            ["unshare", "--mount", "sh", "-c", r#"mount -nt sysfs sysfs /sys; exec "$@""#, "sh"];
        places.fold(ranks, |ranks, (rank, &host)| {
            ranks.wrap(rank, self.prefix(host)).wrap(rank, own_sys)
        })
    }
}
