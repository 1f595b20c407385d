//! Settings, parsed once into a typed value.

mod added_transport;
mod agreement;
mod call_filter;
mod file;
mod name_filter;
mod names;
mod nccl_values;
mod order;
mod parameters;
mod provenance;
mod sources;
#[cfg(test)]
mod tests;
mod tuning;
mod variable;
mod variables;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use added_transport::AddedTransport;
pub use call_filter::CallFilter;
use ccl_core::plan::Tuning;
use ccl_core::{Error, ErrorKind, Proximity, Result};
use ccl_socket::tcp::Ports;
pub use name_filter::NameFilter;
pub use parameters::Parameter;
use provenance::Provenance;
use sources::Sources;
#[cfg(feature = "nccl-net")]
pub(crate) use sources::pin_protocols;
pub use variable::Variable;
pub(crate) use variables::{Variables, process_variable};

const DEFAULT_SETUP_TIMEOUT: Duration = Duration::from_secs(600);
/// The format of the file that `CCL_CONFIG` names.
const FILE_VERSION: u32 = 1;
const SECRET: &str = "CCL_SECRET";
const PORT_RANGE: &str = "the first and last of a range of ports, as in 29400-29900";
/// NCCL's names for distances, and its older numbers.
const LEVELS: [(&str, Proximity); 12] = {
    use Proximity::*;
    [
        ("LOC", SameCard),
        ("PIX", PcieSwitch),
        ("PXB", PcieSwitch),
        ("PXN", PcieSwitch),
        ("PHB", NumaNode),
        ("SYS", OtherNode),
        ("0", SameCard),
        ("1", PcieSwitch),
        ("2", PcieSwitch),
        ("3", NumaNode),
        ("4", OtherNode),
        ("5", OtherNode),
    ]
};

/// A version of the Internet Protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpFamily {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// A job's password. It is never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(crate) Vec<u8>);

impl Secret {
    /// A secret of any length. Sixteen random bytes are enough.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// How a communicator behaves. Each field names the variable that sets it.
#[doc(alias("ncclConfig_t", "config", "environment variables"))]
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// `CCL_TRANSPORT`: the allowed transports, best first, in lower case. `None` allows all.
    pub transports: Option<Vec<String>>,
    /// `CCL_PLUGINS`: transport plugins to load.
    pub plugins: Vec<PathBuf>,
    /// `CCL_TIMEOUT`: how long any wait may last. Without it, calls have no limit.
    pub timeout: Option<Duration>,
    /// `CCL_SETUP_TIMEOUT`: how long each wait may last in a rendezvous, split, shrink, grow or
    /// admit. Without it, that is [`timeout`](Self::timeout), or else 600 s.
    pub setup_timeout: Option<Duration>,
    /// `CCL_PEER_TIMEOUT`: the silence after which a peer counts as lost.
    pub peer_timeout: Duration,
    /// `CCL_LATE_WARNING`: how long a call waits before it warns of the ranks that are late.
    pub late_warning: Duration,
    /// `CCL_EXIT_ON_FAILURE`: whether a communicator's failure ends the process.
    pub exit_on_failure: bool,
    /// `CCL_REPRODUCIBLE`: whether sums depend only on the values and the rank count.
    pub reproducible: bool,
    /// `CCL_DEVICE=cpu`: whether the C interface makes host communicators.
    pub host_device: bool,
    /// `CCL_SHARE_CUDA_MALLOC`: whether peers may map `cudaMalloc` buffers that were not
    /// registered.
    pub share_cuda_malloc: bool,
    /// `CCL_SECRET`: the shared secret that authenticates ranks which rendezvous at an address.
    pub secret: Option<Secret>,
    /// `NCCL_COMM_ID`: the `host:port` where rank 0 listens, in place of a fresh one for each id.
    pub comm_id: Option<String>,
    /// `CCL_PORT_RANGE`: the TCP ports on which to listen. `None` leaves the choice to the kernel.
    pub port_range: Option<RangeInclusive<u16>>,
    /// `NCCL_P2P_DISABLE`: whether GPUs avoid each other's memory.
    pub p2p_disable: bool,
    /// `NCCL_SHM_DISABLE`: whether shared host memory is avoided.
    pub shm_disable: bool,
    /// `NCCL_IB_DISABLE`: whether verbs are avoided.
    pub ib_disable: bool,
    /// `NCCL_NET`: the only kind of transport between hosts: `Socket`, `IB`, or any other name for
    /// plugins.
    pub network: Option<String>,
    /// `NCCL_HOSTID`: ranks with different values count as being on different hosts.
    pub host_id: Option<String>,
    /// `NCCL_SOCKET_IFNAME`: the network interfaces to use.
    pub interfaces: Option<NameFilter>,
    /// `NCCL_SOCKET_FAMILY`: the only IP version to use.
    pub family: Option<IpFamily>,
    /// `NCCL_IB_HCA`: the verbs devices and ports to use, in NCCL's syntax.
    pub ib_hca: Option<String>,
    /// `NCCL_IB_GID_INDEX`: the GID to use. `None` picks one.
    pub ib_gid_index: Option<u32>,
    /// `CCL_TRAFFIC_CLASS`: the quality of service, for NCCL's plugins, and for verbs where
    /// `NCCL_IB_SL` and `NCCL_IB_TC` do not give it.
    pub traffic_class: Option<u32>,
    /// `NCCL_MIN_CTAS`: the fewest thread blocks in a launch.
    pub min_ctas: Option<u32>,
    /// `NCCL_MAX_CTAS`: the most thread blocks in a launch.
    pub max_ctas: Option<u32>,
    /// `NCCL_SOCKET_NTHREADS`: the threads, up to 4, that carry a GPU's data over the network.
    pub socket_threads: Option<u32>,
    /// `NCCL_NET_GDR_LEVEL`: how far a NIC may be from a GPU whose memory it reads and
    /// writes. `LOC`, which is [`Proximity::SameCard`], means never.
    pub gpudirect_level: Proximity,
    /// `NCCL_NSOCKS_PERTHREAD`: the TCP connections to a peer on each interface, up to 8 in all.
    pub sockets: Option<u32>,
    /// `NCCL_PROTO`: the protocols that GPUs may use. `LL` has flags inside the data.
    pub protocols: CallFilter,
    /// `CCL_ALGO` or `NCCL_ALGO`: the algorithms to use, for the calls that any of them can run.
    /// An `NCCL_ALGO` that leaves an all-reduce only the tree asks for one order of summation.
    pub algorithms: CallFilter,
    /// The `[tuning]` section of the file, which `ccl tune` writes.
    pub tuning: Tuning,
    /// The `CCL_` and `NCCL_` variables that have no field here, for transports to read.
    pub transport_variables: BTreeMap<String, String>,
    pub(crate) added_transports: Vec<AddedTransport>,
    /// Ports in the range that are left to a root at a fixed address, or to the launcher.
    pub(crate) reserved_ports: Vec<u16>,
    pub(crate) provenance: Provenance,
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse(Variables(&|_| None)).expect("every setting has a valid default")
    }
}

impl Settings {
    /// Reads NCCL's files, the file that `CCL_CONFIG` names and the environment. Each overrides the
    /// last. A blank value counts as unset. An `NCCL_` value outside that file is read as NCCL
    /// reads it, and set-up warns of one that is not taken as written.
    pub fn from_env() -> Result<Self> {
        Sources::of_process()?.settings()
    }

    /// Like [`Settings::from_env`], with `lookup` for the environment, and no `/etc/nccl.conf`.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        Sources::of_lookup(&lookup)?.settings()
    }

    /// Every `CCL_` and `NCCL_` variable that [`Settings::from_env`] would find, by name. The
    /// secret's value is hidden.
    pub fn variables() -> Result<Vec<Variable>> {
        Sources::of_process().map(Sources::into_list)
    }

    /// The value of one of [`Settings::variables`]. Where a file is broken, only the environment
    /// counts, so that logging can be set up to say so.
    pub fn variable(name: &str) -> Option<String> {
        match Sources::of_process() {
            Ok(sources) => sources.get(name),
            Err(_) => Variables(&process_variable).text(name),
        }
    }

    /// This looks up every variable, whatever the others hold, because `names` finds the known
    /// names by recording the lookups.
    fn parse(variables: Variables) -> Result<Self> {
        let algorithms = tuning::algorithms(variables)?;
        let min_ctas = variables.index("NCCL_MIN_CTAS")?.or(variables.index("NCCL_MIN_NCHANNELS")?);
        let families = [("AF_INET", IpFamily::V4), ("AF_INET6", IpFamily::V6)];
        let devices = [("cpu", true), ("cuda", false)];
        let settings = Self {
            transports: variables
                .list("CCL_TRANSPORT")?
                .map(|names| names.iter().map(|name| name.to_lowercase()).collect()),
            plugins: variables.list("CCL_PLUGINS")?.into_iter().flatten().map(Into::into).collect(),
            timeout: variables.seconds("CCL_TIMEOUT")?,
            setup_timeout: variables.seconds("CCL_SETUP_TIMEOUT")?,
            peer_timeout: variables.seconds("CCL_PEER_TIMEOUT")?.unwrap_or(Duration::from_secs(30)),
            late_warning: variables.seconds("CCL_LATE_WARNING")?.unwrap_or(Duration::from_secs(60)),
            exit_on_failure: variables.flag("CCL_EXIT_ON_FAILURE")?,
            reproducible: variables.flag("CCL_REPRODUCIBLE")?,
            host_device: variables.choice("CCL_DEVICE", &devices)?.unwrap_or(false),
            share_cuda_malloc: variables.flag("CCL_SHARE_CUDA_MALLOC")?,
            secret: variables.text(SECRET).map(Secret::new),
            comm_id: variables.text("NCCL_COMM_ID"),
            port_range: variables.parse("CCL_PORT_RANGE", PORT_RANGE, Ports::parse_range)?,
            p2p_disable: variables.flag("NCCL_P2P_DISABLE")?,
            shm_disable: variables.flag("NCCL_SHM_DISABLE")?,
            ib_disable: variables.flag("NCCL_IB_DISABLE")?,
            network: variables.text("NCCL_NET"),
            host_id: variables.text("NCCL_HOSTID"),
            interfaces: variables
                .parse("NCCL_SOCKET_IFNAME", NameFilter::SYNTAX, |text| text.parse().ok())?,
            family: variables.choice("NCCL_SOCKET_FAMILY", &families)?,
            ib_hca: variables.text("NCCL_IB_HCA"),
            ib_gid_index: variables.index("NCCL_IB_GID_INDEX")?,
            traffic_class: variables.index("CCL_TRAFFIC_CLASS")?,
            min_ctas: min_ctas.filter(|&blocks| blocks > 0),
            max_ctas: order::max_blocks(variables, algorithms.pin)?,
            socket_threads: variables.index("NCCL_SOCKET_NTHREADS")?,
            gpudirect_level: variables
                .choice("NCCL_NET_GDR_LEVEL", &LEVELS)?
                .unwrap_or(Proximity::PcieSwitch),
            sockets: variables.index("NCCL_NSOCKS_PERTHREAD")?,
            protocols: variables.call_filter("NCCL_PROTO", &["LL", "LL128", "Simple"])?,
            algorithms,
            tuning: Tuning::default(),
            transport_variables: BTreeMap::new(),
            added_transports: Vec::new(),
            reserved_ports: Vec::new(),
            provenance: Provenance::default(),
        };
        Ok(settings)
    }

    /// Whether the transport called `name` may be used.
    pub fn allows(&self, name: &str) -> bool {
        let disabled = (name == "shm" && self.shm_disable) || (name == "ib" && self.ib_disable);
        let listed = |names: &Vec<String>| names.iter().any(|n| n.eq_ignore_ascii_case(name));
        let is_network = |network: &String| match network.to_lowercase().as_str() {
            "socket" => name == "tcp",
            "ib" => name == "ib",
            _ => name != "tcp" && name != "ib",
        };
        !disabled
            && (name == "shm" || self.network.as_ref().is_none_or(is_network))
            && self.transports.as_ref().is_none_or(listed)
    }

    /// How long one step of set-up may last.
    #[doc(hidden)]
    pub fn setup_timeout(&self) -> Duration {
        self.setup_timeout.unwrap_or(self.window_timeout())
    }

    /// How long a call may wait for a peer to register or map memory.
    pub(crate) fn window_timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_SETUP_TIMEOUT)
    }

    /// The ports on which to listen.
    pub(crate) fn ports(&self) -> Ports {
        let root = self.comm_id.iter().filter_map(|id| id.rsplit(':').next()?.parse().ok());
        Ports::new(self.port_range.clone(), root.chain(self.reserved_ports.clone()).collect())
    }

    /// Rejects invalid values that only code can set.
    pub(crate) fn check(&self) -> Result<()> {
        if [Some(self.peer_timeout), self.timeout, self.setup_timeout]
            .contains(&Some(Duration::ZERO))
        {
            let remedy = "set timeout, setup_timeout and peer_timeout above zero";
            return Err(Error::new(ErrorKind::InvalidSetting, "a timeout is zero", remedy));
        }
        if let Some(range) = self.port_range.as_ref().filter(|it| it.is_empty() || it.contains(&0))
        {
            let problem = format_args!("port_range is {range:?}");
            let remedy = "give it at least one port, and not 0";
            return Err(Error::new(ErrorKind::InvalidSetting, problem, remedy));
        }
        Ok(())
    }
}
