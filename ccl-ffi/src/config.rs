//! `ncclConfig_t` and `cclConfig_t`, of any version.

use std::ffi::{c_char, c_int};
use std::ops::RangeInclusive;
use std::time::Duration;

use ccl::Settings;

use crate::backend::Overrides;
use crate::pointers::{In, SelfSized, Versioned};
use crate::signals::SignalLayout;
use crate::status::{Failure, Result};

/// 2.32.3. Clients that were built for a later patch ask only for an equal minor version.
pub const NCCL_VERSION: c_int = 23203;
pub const MAGIC: u32 = 0xcafe_beef;
pub const UNDEFINED: c_int = c_int::MIN;
pub const LAUNCH_ORDER: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";
/// The bit of `CTAPolicy` that asks for collectives which hold no multiprocessor.
const POLICY_ZERO: i64 = 2;
/// Longer than any job runs, and too short to overflow an `Instant`.
const LONGEST_WAIT_SECONDS: f64 = 1e9;

/// `ncclConfig_t`, up to its last field that is checked.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct NcclConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: In<c_char>,
    split_share: c_int,
    traffic_class: c_int,
    comm_name: In<c_char>,
    collnet_enable: c_int,
    cta_policy: c_int,
    shrink_share: c_int,
    nvls_ctas: c_int,
    channels_per_net_peer: c_int,
    nvlink_centric_sched: c_int,
    graph_usage_mode: c_int,
    rma_contexts: c_int,
    max_p2p_peers: c_int,
    graph_stream_ordering: c_int,
    launch_order_implicit: c_int,
    rma_signals: c_int,
}

// SAFETY: the size comes first, and the fields are integers and pointers.
unsafe impl SelfSized for NcclConfig {}

/// `cclConfig_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CclConfig {
    size: usize,
    device: c_int,
    reproducible: c_int,
    timeout: f64,
    peer_timeout: f64,
    nccl: Versioned<NcclConfig>,
}

// SAFETY: the size comes first, and the fields are numbers and a pointer.
unsafe impl SelfSized for CclConfig {}

/// One communicator's options, from the variables and its config.
#[derive(Clone)]
pub struct Options {
    pub settings: Settings,
    pub is_blocking: bool,
    pub name: Option<String>,
    pub signals: SignalLayout,
    /// `CTAPolicy`, and whether the variable gave it.
    cta_policy: (i64, bool),
}

impl Options {
    /// Variables override NCCL's config, as they do in NCCL.
    pub fn from_nccl(config: Versioned<NcclConfig>) -> Result<Self> {
        let config = NcclConfig::read(config)?.unwrap_or_else(NcclConfig::undefined);
        let defined = |value: c_int| u32::try_from(value).ok();
        let mut settings = Settings::from_env()?;
        settings.min_ctas = settings.min_ctas.or(defined(config.min_ctas));
        settings.max_ctas = settings.max_ctas.or(defined(config.max_ctas));
        settings.network = settings.network.or(config.net_name.text());
        settings.traffic_class = settings.traffic_class.or(defined(config.traffic_class));
        if config.launch_order_implicit != UNDEFINED && settings.number(LAUNCH_ORDER).is_none() {
            let switch = config.launch_order_implicit.to_string();
            settings.transport_variables.insert(LAUNCH_ORDER.into(), switch);
        }
        let contexts = settings.number("NCCL_NUM_RMA_CTX").and_then(|it| it.try_into().ok());
        let signals =
            SignalLayout::new(contexts.unwrap_or(config.rma_contexts), config.rma_signals);
        let cta_policy = match settings.number("NCCL_CTA_POLICY") {
            Some(bits) => (bits, true),
            None => (defined(config.cta_policy).unwrap_or(0).into(), false),
        };
        let variables = &settings.transport_variables;
        let blocking = variables.get("NCCL_COMM_BLOCKING").map(|flag| flag.to_lowercase());
        let is_blocking = match blocking.as_deref() {
            None => config.blocking != 0,
            Some("0" | "false" | "no" | "off") => false,
            Some("1" | "true" | "yes" | "on") => true,
            Some(other) => {
                let problem = format_args!("NCCL_COMM_BLOCKING is {other:?}");
                return Err(Failure::usage(problem, "set it to 0 or 1"));
            }
        };
        let name = config.comm_name.text();
        Ok(Self { settings, is_blocking, name, signals, cta_policy })
    }

    /// Whether a collective asks for `NCCL_CTA_POLICY_ZERO`, given the policy of its own config.
    /// As in NCCL, the variable overrides that too.
    #[inline]
    pub fn wants_zero_ctas(&self, own_policy: Option<u32>) -> bool {
        let (bits, is_from_variable) = self.cta_policy;
        own_policy.filter(|_| !is_from_variable).map_or(bits, i64::from) & POLICY_ZERO != 0
    }

    /// ccl's config overrides variables, as code does everywhere in ccl.
    pub fn from_ccl(config: Versioned<CclConfig>) -> Result<Self> {
        let given = config.read_over(CclConfig::default());
        if given.is_some_and(|config| config.size < size_of::<CclConfig>()) {
            let remedy = "start from CCL_CONFIG_INITIALIZER";
            return Err(Failure::argument("the config's size is wrong", remedy));
        }
        let config = given.unwrap_or_default();
        let mut options = Self::from_nccl(config.nccl)?;
        let settings = &mut options.settings;
        match config.device {
            0 => {}
            1 | 2 => settings.host_device = config.device == 2,
            other => return Err(bad_field("device", other, "a cclDevice_t")),
        }
        match config.reproducible {
            0 => {}
            1 | -1 => settings.reproducible = config.reproducible == 1,
            other => return Err(bad_field("reproducible", other, "1, -1 or 0")),
        }
        settings.timeout = seconds("timeout", config.timeout)?.or(settings.timeout);
        settings.peer_timeout =
            seconds("peerTimeout", config.peer_timeout)?.unwrap_or(settings.peer_timeout);
        Ok(options)
    }

    /// A child takes from `config` what is local to a rank, and inherits the rest.
    pub fn for_child(&self, config: Versioned<NcclConfig>) -> Result<Self> {
        if NcclConfig::read(config)?.is_none() {
            return Ok(self.clone());
        }
        let own = Self::from_nccl(config)?;
        let mut settings = self.settings.clone();
        Overrides::of(&own.settings).apply(&mut settings);
        Ok(Self { settings, ..own })
    }
}

impl NcclConfig {
    fn undefined() -> Self {
        Self {
            size: 0,
            magic: 0,
            version: 0,
            blocking: UNDEFINED,
            cga_cluster_size: UNDEFINED,
            min_ctas: UNDEFINED,
            max_ctas: UNDEFINED,
            net_name: In::default(),
            split_share: UNDEFINED,
            traffic_class: UNDEFINED,
            comm_name: In::default(),
            collnet_enable: UNDEFINED,
            cta_policy: UNDEFINED,
            shrink_share: UNDEFINED,
            nvls_ctas: UNDEFINED,
            channels_per_net_peer: UNDEFINED,
            nvlink_centric_sched: UNDEFINED,
            graph_usage_mode: UNDEFINED,
            rma_contexts: UNDEFINED,
            max_p2p_peers: UNDEFINED,
            graph_stream_ordering: UNDEFINED,
            launch_order_implicit: UNDEFINED,
            rma_signals: UNDEFINED,
        }
    }

    fn read(config: Versioned<Self>) -> Result<Option<Self>> {
        let Some(mut config) = config.read_over(Self::undefined()) else { return Ok(None) };
        check_magic(config.magic, "NCCL_CONFIG_INITIALIZER")?;
        config.reset_newer_fields();
        config.check().map(|()| Some(config))
    }

    /// Resets the fields that the caller's version lacks. An older struct's size includes its
    /// padding, which may hold anything.
    fn reset_newer_fields(&mut self) {
        if self.version < 21700 {
            (self.cga_cluster_size, self.min_ctas, self.max_ctas) = [UNDEFINED; 3].into();
            self.net_name = In::default();
        }
        if self.version < 21800 {
            self.split_share = UNDEFINED;
        }
        if self.version < 22600 {
            self.traffic_class = UNDEFINED;
        }
        if self.version < 22700 {
            (self.collnet_enable, self.cta_policy, self.shrink_share, self.nvls_ctas) =
                [UNDEFINED; 4].into();
            self.comm_name = In::default();
        }
        if self.version < 22900 {
            self.rma_contexts = UNDEFINED;
        }
        if self.version < 23100 {
            (self.launch_order_implicit, self.rma_signals) = (UNDEFINED, UNDEFINED);
        }
    }

    fn check(&self) -> Result<()> {
        check_fields([
            ("blocking", self.blocking, 0..=1),
            ("cgaClusterSize", self.cga_cluster_size, 0..=c_int::MAX),
            ("minCTAs", self.min_ctas, 1..=c_int::MAX),
            ("maxCTAs", self.max_ctas, self.min_ctas.max(1)..=c_int::MAX),
            ("splitShare", self.split_share, 0..=1),
            ("collnetEnable", self.collnet_enable, 0..=1),
            ("CTAPolicy", self.cta_policy, 0..=3),
            ("shrinkShare", self.shrink_share, 0..=1),
            ("nvlsCTAs", self.nvls_ctas, 1..=c_int::MAX),
            ("numRmaCtx", self.rma_contexts, 0..=c_int::MAX),
            ("launchOrderImplicit", self.launch_order_implicit, 0..=1),
            ("numRmaSig", self.rma_signals, 0..=c_int::MAX),
        ])
    }
}

pub fn check_magic(magic: u32, initializer: &str) -> Result<()> {
    if magic != MAGIC {
        let remedy = format_args!("start from {initializer}");
        return Err(Failure::argument("the config has not been initialised", remedy));
    }
    Ok(())
}

/// Each field has a name, a value that may be undefined, and the values that it allows.
pub fn check_fields<const N: usize>(
    fields: [(&str, c_int, RangeInclusive<c_int>); N],
) -> Result<()> {
    for (name, value, allowed) in fields {
        if value != UNDEFINED && !allowed.contains(&value) {
            let expected = match allowed.into_inner() {
                (least, c_int::MAX) => format!("{least} or more"),
                (least, most) => format!("a value from {least} to {most}"),
            };
            return Err(bad_field(name, value, &expected));
        }
    }
    Ok(())
}

fn seconds(name: &str, value: f64) -> Result<Option<Duration>> {
    if value.is_nan() || value < 0.0 {
        return Err(bad_field(name, value, "a number of seconds, or 0 for the default"));
    }
    Ok((value > 0.0).then(|| Duration::from_secs_f64(value.min(LONGEST_WAIT_SECONDS))))
}

pub fn bad_field(name: &str, value: impl std::fmt::Display, expected: &str) -> Failure {
    let problem = format_args!("the config's {name} is {value}");
    Failure::argument(problem, format_args!("set it to {expected}"))
}
