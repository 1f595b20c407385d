//! Settings, parsed once into a typed value.

mod filter;
#[cfg(test)]
mod tests;
mod variables;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use ccl_core::{Error, ErrorKind, Result};
pub use filter::NameFilter;
pub(crate) use variables::{Variables, process_variable};

const DEFAULT_SETUP_TIMEOUT: Duration = Duration::from_secs(600);

/// A version of the Internet Protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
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
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// `CCL_TRANSPORT`: the allowed transports, best first, in lower case. `None` allows all.
    pub transports: Option<Vec<String>>,
    /// `CCL_PLUGINS`: transport plugins to load.
    pub plugins: Vec<PathBuf>,
    /// `CCL_TIMEOUT`: how long any wait may last. Without it, set-up has 600 s and calls no limit.
    pub timeout: Option<Duration>,
    /// `CCL_PEER_TIMEOUT`: the silence after which a peer counts as lost.
    pub peer_timeout: Duration,
    /// `CCL_REPRODUCIBLE`: whether sums depend only on the values and the rank count.
    pub reproducible: bool,
    /// `CCL_DEVICE=cpu`: whether the C interface makes host communicators.
    pub host_device: bool,
    /// `CCL_SECRET`: what ranks that meet at an address prove to each other.
    pub secret: Option<Secret>,
    /// `NCCL_COMM_ID`: the `host:port` where rank 0 listens, in place of a fresh one for each id.
    pub comm_id: Option<String>,
    /// `NCCL_P2P_DISABLE`: whether GPUs avoid each other's memory.
    pub p2p_disable: bool,
    /// `NCCL_SHM_DISABLE`: whether shared host memory is avoided.
    pub shm_disable: bool,
    /// `NCCL_IB_DISABLE`: whether verbs are avoided.
    pub ib_disable: bool,
    /// `NCCL_HOSTID`: ranks with different values count as being on different hosts.
    pub host_id: Option<String>,
    /// `NCCL_SOCKET_IFNAME`: the network interfaces to use.
    pub interfaces: Option<NameFilter>,
    /// `NCCL_SOCKET_FAMILY`: the only IP version to use.
    pub family: Option<Family>,
    /// `NCCL_IB_HCA`: the verbs devices and ports to use, in NCCL's syntax.
    pub ib_hca: Option<String>,
    /// `NCCL_IB_GID_INDEX`: the GID to use. `None` picks one.
    pub ib_gid_index: Option<u32>,
    /// `NCCL_MIN_CTAS`: the fewest thread blocks in a launch.
    pub min_ctas: Option<u32>,
    /// `NCCL_MAX_CTAS`: the most thread blocks in a launch.
    pub max_ctas: Option<u32>,
    pub(crate) added_transports: Vec<crate::transports::Added>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::from_lookup(|_| None).expect("every setting has a valid default")
    }
}

impl Settings {
    /// Reads the process's environment.
    pub fn from_env() -> Result<Self> {
        Self::from_lookup(process_variable)
    }

    /// Reads variables through `lookup`. A blank value counts as unset.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(&lookup);
        let blocks = |name, older| -> Result<Option<u32>> {
            Ok(variables.index(name)?.or(variables.index(older)?).filter(|&blocks| blocks > 0))
        };
        let families = [("AF_INET", Family::V4), ("AF_INET6", Family::V6)];
        let devices = [("cpu", true), ("cuda", false)];
        let settings = Self {
            transports: variables
                .list("CCL_TRANSPORT")?
                .map(|names| names.iter().map(|name| name.to_lowercase()).collect()),
            plugins: variables.list("CCL_PLUGINS")?.into_iter().flatten().map(Into::into).collect(),
            timeout: variables.seconds("CCL_TIMEOUT")?,
            peer_timeout: variables.seconds("CCL_PEER_TIMEOUT")?.unwrap_or(Duration::from_secs(30)),
            reproducible: variables.flag("CCL_REPRODUCIBLE")?,
            host_device: variables.choice("CCL_DEVICE", &devices)?.unwrap_or(false),
            secret: variables.text("CCL_SECRET").map(Secret::new),
            comm_id: variables.text("NCCL_COMM_ID"),
            p2p_disable: variables.flag("NCCL_P2P_DISABLE")?,
            shm_disable: variables.flag("NCCL_SHM_DISABLE")?,
            ib_disable: variables.flag("NCCL_IB_DISABLE")?,
            host_id: variables.text("NCCL_HOSTID"),
            interfaces: variables
                .parse("NCCL_SOCKET_IFNAME", NameFilter::SYNTAX, |text| text.parse().ok())?,
            family: variables.choice("NCCL_SOCKET_FAMILY", &families)?,
            ib_hca: variables.text("NCCL_IB_HCA"),
            ib_gid_index: variables.index("NCCL_IB_GID_INDEX")?,
            min_ctas: blocks("NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS")?,
            max_ctas: blocks("NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS")?,
            added_transports: Vec::new(),
        };
        Ok(settings)
    }

    /// Whether the transport called `name` may be used.
    pub fn allows(&self, name: &str) -> bool {
        let disabled = (name == "shm" && self.shm_disable) || (name == "ib" && self.ib_disable);
        let listed = |names: &Vec<String>| names.iter().any(|n| n.eq_ignore_ascii_case(name));
        !disabled && self.transports.as_ref().is_none_or(listed)
    }

    /// How long one step of set-up may last.
    pub(crate) fn setup_timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_SETUP_TIMEOUT)
    }

    /// Refuses values that code can set and variables cannot.
    pub(crate) fn check(&self) -> Result<()> {
        if self.peer_timeout.is_zero() || self.timeout.is_some_and(|limit| limit.is_zero()) {
            let remedy = "set timeout and peer_timeout above zero";
            return Err(Error::new(ErrorKind::InvalidSetting, "a timeout is zero", remedy));
        }
        Ok(())
    }
}
