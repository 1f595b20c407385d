//! Three hosts, and what is done to them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::job::{Job, PEER_TIMEOUT, Violation};
use crate::support::Hosts;
use crate::workers::mix;

const HOSTS: usize = 3;
const MEGABITS_PER_SECOND: u32 = 2;
const MOST_MILLISECONDS_TO_RESET: usize = 200;
/// Two outages count as one unless the ranks have had time to hear from each other in between.
const CALM: Duration = Duration::from_millis(1200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Reset,
    ResetAll,
    ShortOutage,
    ShortFreeze,
    InterfaceLoss,
    /// A communicator that is being made cannot tell this from a death.
    ShortFirewall,
    LongOutage,
    LongFreeze,
    Cut,
    /// The host that hears nothing gives the others up and tells them so, which may end the job.
    OneWayCut,
    Freeze,
    Kill,
}

impl Fault {
    /// Whether no rank may notice it.
    pub fn is_harmless(self) -> bool {
        self < Self::ShortFirewall
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Reset => "resets of one connection",
            Self::ResetAll => "resets of all connections of a host, up to ten times in a row",
            Self::ShortOutage => "outages of a host, for up to 0.9 peer timeouts",
            Self::ShortFreeze => "freezes of a rank, for as long",
            Self::InterfaceLoss => "losses of one of a host's two interfaces",
            Self::ShortFirewall => "firewalls that reset all, for up to 0.9 peer timeouts",
            Self::LongOutage => "outages of a host, for 1 to 2 peer timeouts",
            Self::LongFreeze => "freezes of a rank, for as long",
            Self::Cut => "cuts that last",
            Self::OneWayCut => "cuts in one direction that last",
            Self::Freeze => "freezes that last until the others have gone on",
            Self::Kill => "kills",
        }
    }
}

/// How a host is disconnected.
#[derive(Clone, Copy, PartialEq)]
enum Outage {
    Drop,
    DropInput,
    InterfaceDown,
    Reject,
    RejectWithReset,
}

pub struct Cluster {
    hosts: Hosts,
    interfaces: &'static [&'static str],
    /// The host whose interfaces may need mending.
    disconnected: Option<usize>,
    draws: u64,
}

impl Cluster {
    /// Every other cluster has two networks. In every other pair, what is sent again after a reset
    /// does not fit the new connection's window, as on a fast network.
    pub fn new(seed: u64, index: u8) -> Self {
        let interfaces = &["eth0", "eth1"][..1 + usize::from(index % 2)];
        let add = |hosts: Hosts, (network, name): (usize, &&str)| {
            let hosts = hosts.network(name, |host| format!("10.{network}.0.{}/24", host + 1));
            hosts.slow(name, MEGABITS_PER_SECOND)
        };
        let hosts = interfaces.iter().enumerate().fold(Hosts::unconnected(HOSTS), add);
        if index % 4 >= 2 {
            (0..HOSTS).for_each(|host| hosts.start_with_small_windows(host));
        }
        Self { hosts, interfaces, disconnected: None, draws: mix(mix(seed) ^ u64::from(index)) }
    }

    pub fn start_job(&mut self) -> Job {
        let mut placement: Vec<_> = (0..HOSTS).collect();
        for _ in 0..self.draw(4) {
            placement.insert(self.draw(placement.len() + 1), self.draw(HOSTS));
        }
        Job::start(&self.hosts, &placement)
    }

    pub fn choose_fault(&mut self) -> Fault {
        use Fault::*;
        let other = if self.interfaces.len() > 1 { InterfaceLoss } else { ShortOutage };
        let harmless = [Reset, Reset, ResetAll, ResetAll, ShortOutage, ShortFreeze, other];
        let severe = [ShortFirewall, LongOutage, LongFreeze, Cut, Cut, OneWayCut, Freeze, Kill];
        let faults: &[_] = if self.draw(3) == 0 { &severe } else { &harmless };
        faults[self.draw(faults.len())]
    }

    /// Injects `fault`, waits for the job to settle, and checks it. On a loaded machine a short
    /// fault may last for the peer timeout, and `fault` then becomes the long one.
    pub fn inject(&mut self, fault: &mut Fault, job: &mut Job) -> Result<(), Violation> {
        let (host, rank) = (self.draw(HOSTS), self.draw(job.size()));
        let length = match *fault < Fault::LongOutage {
            true => PEER_TIMEOUT * self.draw(91) as u32 / 100,
            false => PEER_TIMEOUT * (100 + self.draw(101) as u32) / 100,
        };
        sleep(Duration::from_millis(self.draw(200) as u64));
        let start = Instant::now();
        match *fault {
            Fault::Reset => self.reset_one(host),
            Fault::ResetAll => (0..=self.draw(10)).for_each(|_| self.hosts.reset(host, "")),
            Fault::ShortOutage | Fault::ShortFirewall | Fault::LongOutage => {
                self.disconnect(*fault, host, self.interfaces);
                sleep(length.saturating_sub(start.elapsed()));
                self.mend();
                if start.elapsed() >= PEER_TIMEOUT {
                    *fault = Fault::LongOutage;
                }
                sleep(CALM);
            }
            Fault::ShortFreeze | Fault::LongFreeze => {
                job.signal(rank, Signal::SIGSTOP);
                sleep(length);
                job.signal(rank, Signal::SIGCONT);
                if start.elapsed() >= PEER_TIMEOUT {
                    *fault = Fault::LongFreeze;
                }
                sleep(CALM);
            }
            Fault::InterfaceLoss => {
                let lost = self.interfaces[self.draw(2)];
                self.disconnect(*fault, host, &[lost]);
                sleep(2 * PEER_TIMEOUT);
            }
            Fault::Cut | Fault::OneWayCut => {
                self.disconnect(*fault, host, self.interfaces);
                sleep(PEER_TIMEOUT);
            }
            Fault::Freeze => {
                job.signal(rank, Signal::SIGSTOP);
                job.settle()?;
                job.signal(rank, Signal::SIGCONT);
            }
            Fault::Kill => job.signal(rank, Signal::SIGKILL),
        }
        job.settle()?;
        match *fault {
            _ if fault.is_harmless() && job.has_failed() => Err(Violation::FalseAlarm),
            Fault::Cut | Fault::Freeze | Fault::Kill if job.has_ended() => {
                Err(Violation::NeedlessLoss)
            }
            _ => Ok(()),
        }
    }

    /// Undoes any cut.
    pub fn mend(&mut self) {
        let Some(host) = self.disconnected.take() else { return };
        self.hosts.admit(host);
        for name in self.interfaces {
            self.hosts.shell(host, &format!("ip link set dev {name} up"));
            self.hosts.restore(name, host);
        }
    }

    /// Connections may be reset too, as when a kernel gives up on them.
    fn disconnect(&mut self, fault: Fault, host: usize, interfaces: &[&str]) {
        use Outage::*;
        self.disconnected = Some(host);
        let outages: &[_] = match fault {
            Fault::InterfaceLoss => &[Drop, InterfaceDown],
            Fault::ShortOutage => &[Drop, DropInput, InterfaceDown, Reject],
            Fault::ShortFirewall => &[RejectWithReset],
            Fault::Cut => &[Drop, InterfaceDown, Reject, RejectWithReset],
            Fault::OneWayCut => &[DropInput],
            _ => &[Drop, DropInput, InterfaceDown, Reject, RejectWithReset],
        };
        match outages[self.draw(outages.len())] {
            Drop => interfaces.iter().for_each(|name| self.hosts.cut(name, host)),
            DropInput => self.hosts.drop_input(host),
            InterfaceDown => interfaces.iter().for_each(|name| {
                self.hosts.shell(host, &format!("ip link set dev {name} down"));
            }),
            outage => self.hosts.reject(host, outage == RejectWithReset),
        }
        // Meanwhile data may arrive whose acknowledgements are lost.
        sleep(Duration::from_millis(self.draw(MOST_MILLISECONDS_TO_RESET) as u64));
        let reset = self.draw(2 * HOSTS);
        if reset < HOSTS {
            self.hosts.reset(reset, "");
        }
    }

    fn reset_one(&mut self, host: usize) {
        let listed = self.hosts.shell(host, "ss -Htn state established");
        let rows: Vec<Vec<_>> =
            listed.lines().map(|row| row.split_whitespace().collect()).collect();
        if let Some([_, _, ours, theirs]) = rows.get(self.draw(rows.len())).map(Vec::as_slice) {
            self.hosts.reset(host, &format!("src {ours} dst {theirs}"));
        }
    }

    fn draw(&mut self, limit: usize) -> usize {
        self.draws = self.draws.wrapping_add(1);
        mix(self.draws) as usize % limit.max(1)
    }
}
