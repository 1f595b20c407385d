//! Which variables ccl knows, and where each may be set.

use std::cell::RefCell;

use super::Settings;
use super::variables::Variables;

/// Variables that have no field, since a transport, a GPU communicator, discovery or the C
/// interface reads them.
const PASSED_THROUGH: &[&str] = &[
    "CCL_IB_PIN_BYTES",
    "NCCL_CROSS_NIC",
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_ADDR_RANGE",
    "NCCL_IB_ECE_ENABLE",
    "NCCL_IB_PCI_RELAXED_ORDERING",
    "NCCL_IB_PKEY",
    "NCCL_IB_RETRY_CNT",
    "NCCL_IB_ROCE_VERSION_NUM",
    "NCCL_IB_ROUTABLE_FLID_GID_INDEX",
    "NCCL_IB_SL",
    "NCCL_IB_TC",
    "NCCL_IB_TIMEOUT",
    "NCCL_LAUNCH_ORDER_IMPLICIT",
    "NCCL_MEM_SYNC_DOMAIN",
    "NCCL_MNNVL_ENABLE",
    "NCCL_NET_PLUGIN",
    "NCCL_P2P_LEVEL",
    "NCCL_TOPO_FILE",
    "NCCL_COMM_BLOCKING",
    "NCCL_CTA_POLICY",
    "NCCL_NUM_RMA_CTX",
    "NCCL_DEBUG",
    "NCCL_DEBUG_FILE",
];

/// Variables that describe one process or say where files are, and so have no key in our file.
pub(super) const NOT_IN_FILE: &[&str] = &[
    "CCL_CONFIG",
    "CCL_LOCAL_RANK",
    "CCL_RANK",
    "CCL_ROOT",
    "CCL_RUN_PROGRESS",
    "CCL_RUN_ROOT",
    "CCL_WORLD_SIZE",
    "NCCL_CONF_FILE",
    "NCCL_HOME",
    "NCCL_NO_CACHE",
];

/// The keys of the first release. Its files hold any other variable under `[variables]`, so that
/// stays allowed when such a variable gets a key.
const FIRST_KEYS: &str = "algo comm_blocking comm_id debug debug_file device exit_on_failure \
    hostid ib_disable ib_gid_index ib_hca ib_pin_bytes ib_pkey ib_retry_cnt ib_sl ib_tc ib_timeout \
    late_warning max_ctas max_nchannels min_ctas min_nchannels net net_gdr_level net_plugin \
    nsocks_perthread p2p_disable peer_timeout plugins proto reproducible secret \
    share_cuda_malloc shm_disable socket_family socket_ifname socket_nthreads timeout transport";

/// Names for one setting. A source that gives any of them overrides all.
pub(super) const SYNONYMS: &[&[&str]] = &[
    &["CCL_ALGO", "NCCL_ALGO"],
    &["NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS"],
    &["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS"],
];

pub(super) struct Names {
    fields: Vec<String>,
}

impl Names {
    /// Recording the lookups of [`Settings::parse`] avoids a second list of its variables.
    pub fn new() -> Self {
        let asked = RefCell::new(Vec::<String>::new());
        _ = Settings::parse(Variables(&|name| {
            if !asked.borrow().iter().any(|known| known == name) {
                asked.borrow_mut().push(name.into());
            }
            None
        }));
        Self { fields: asked.into_inner() }
    }

    /// Whether [`Settings::parse`] reads it.
    pub fn has_field(&self, name: &str) -> bool {
        self.fields.iter().any(|field| field == name)
    }

    /// The variables that have a key in our file.
    pub fn with_keys(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(String::as_str).chain(PASSED_THROUGH.iter().copied())
    }

    pub fn is_known(&self, name: &str) -> bool {
        self.with_keys().any(|known| known == name) || NOT_IN_FILE.contains(&name)
    }

    /// Whether our file may hold it under `[variables]`.
    pub fn suits_variables_table(&self, name: &str) -> bool {
        is_ours(name) && !NOT_IN_FILE.contains(&name) && !(self.is_known(name) && is_first(name))
    }
}

/// Whether the first release had its key.
pub(super) fn is_first(name: &str) -> bool {
    let key = key_of(name);
    FIRST_KEYS.split(' ').any(|first| first == key)
}

pub(super) fn key_of(name: &str) -> String {
    name.split_once('_').map_or(name, |(_prefix, rest)| rest).to_lowercase()
}

pub(super) fn is_ours(name: &str) -> bool {
    name.starts_with("CCL_") || name.starts_with("NCCL_")
}
