//! Every variable that ccl follows, with its value in force, for the C interface.

use std::collections::BTreeMap;
use std::fmt;

use ccl_core::Result;

use super::names::{NOT_IN_FILE, Names, SYNONYMS};
use super::nccl_values::{cta_policy_bits, leading_number};
use super::sources::Sources;
use super::{SECRET, Settings};

/// What NCCL's counts hold when the choice is the library's.
const AUTOMATIC: i64 = -1;

/// Each switch, and whether it is on by default.
const SWITCHES: [(&str, bool); 10] = [
    ("CCL_EXIT_ON_FAILURE", false),
    ("CCL_REPRODUCIBLE", false),
    ("CCL_SHARE_CUDA_MALLOC", false),
    ("NCCL_COMM_BLOCKING", true),
    ("NCCL_IB_DISABLE", false),
    ("NCCL_IB_ECE_ENABLE", true),
    ("NCCL_LAUNCH_ORDER_IMPLICIT", false),
    ("NCCL_MEM_SYNC_DOMAIN", true),
    ("NCCL_P2P_DISABLE", false),
    ("NCCL_SHM_DISABLE", false),
];

/// Each count, with its default.
const COUNTS: [(&str, i64); 21] = [
    ("CCL_TRAFFIC_CLASS", AUTOMATIC),
    ("NCCL_CROSS_NIC", 2),
    ("NCCL_CTA_POLICY", 0),
    ("NCCL_IB_GID_INDEX", AUTOMATIC),
    ("NCCL_IB_PCI_RELAXED_ORDERING", 2),
    ("NCCL_IB_PKEY", 0),
    ("NCCL_IB_RETRY_CNT", 7),
    ("NCCL_IB_ROCE_VERSION_NUM", AUTOMATIC),
    ("NCCL_IB_ROUTABLE_FLID_GID_INDEX", 1),
    ("NCCL_IB_SL", AUTOMATIC),
    ("NCCL_IB_TC", AUTOMATIC),
    ("NCCL_IB_TIMEOUT", 20),
    ("NCCL_MAX_CTAS", AUTOMATIC),
    ("NCCL_MAX_NCHANNELS", AUTOMATIC),
    ("NCCL_MAX_NRINGS", AUTOMATIC),
    ("NCCL_MIN_CTAS", AUTOMATIC),
    ("NCCL_MIN_NCHANNELS", AUTOMATIC),
    ("NCCL_MNNVL_ENABLE", 2),
    ("NCCL_NSOCKS_PERTHREAD", AUTOMATIC),
    ("NCCL_NUM_RMA_CTX", AUTOMATIC),
    ("NCCL_SOCKET_NTHREADS", AUTOMATIC),
];

/// The other variables that have a default.
const TEXTS: [(&str, &str); 4] = [
    ("CCL_DEVICE", "cuda"),
    ("CCL_LATE_WARNING", "60"),
    ("CCL_PEER_TIMEOUT", "30"),
    ("NCCL_NET_GDR_LEVEL", "PXB"),
];

/// A variable's value. It is for ccl's C library, and may change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// A count, or a switch as 0 or 1.
    Number(i64),
    /// It is empty if the variable is not set and has no default.
    Text(String),
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

impl Settings {
    /// What [`Settings::from_env`] would use for each variable that ccl follows. The secret's value
    /// is hidden.
    #[doc(hidden)]
    pub fn parameters() -> Result<BTreeMap<String, Parameter>> {
        parameters(&Sources::of_process()?)
    }

    /// The count or switch `name` among the `transport_variables`, if it is set.
    #[doc(hidden)]
    pub fn number(&self, name: &str) -> Option<i64> {
        number(name, self.transport_variables.get(name)?)
    }
}

fn parameters(sources: &Sources) -> Result<BTreeMap<String, Parameter>> {
    let settings = sources.settings()?;
    let value = |name: &str| {
        let synonyms = SYNONYMS.iter().find(|names| names.contains(&name));
        let text =
            synonyms.map_or(&[name][..], |names| names).iter().find_map(|it| sources.get(it));
        let number = match name.starts_with("NCCL_MAX_") {
            // Several variables make up this one limit.
            true => settings.max_ctas.map(i64::from),
            false => text.as_ref().and_then(|text| number(name, text)),
        };
        if let Some(default) = find(&SWITCHES, name) {
            Parameter::Number(number.map_or(default, |number| number != 0).into())
        } else if let Some(default) = find(&COUNTS, name) {
            Parameter::Number(number.unwrap_or(default))
        } else {
            let text = text.map(|text| if name == SECRET { "(hidden)".into() } else { text });
            Parameter::Text(text.or(find(&TEXTS, name).map(String::from)).unwrap_or_default())
        }
    };
    let known = Names::new();
    let names = known.with_keys().chain(NOT_IN_FILE.iter().copied());
    Ok(names.map(|name| (name.into(), value(name))).collect())
}

fn find<T: Copy>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
}

/// `None` for a value that leaves the default in force.
fn number(name: &str, text: &str) -> Option<i64> {
    match &*text.to_lowercase() {
        _ if name == "NCCL_CTA_POLICY" => cta_policy_bits(text),
        "true" | "yes" | "on" => Some(1),
        "false" | "no" | "off" => Some(0),
        word if word.starts_with(char::is_alphabetic) => None,
        _ => leading_number(text).filter(|&it| it >= 0 || find(&SWITCHES, name).is_some()),
    }
}

#[cfg(test)]
mod tests {
    use super::Parameter::Number;
    use super::*;

    fn with(name: &str, value: &str) -> BTreeMap<String, Parameter> {
        parameters(&Sources::of_lookup(&|it| (it == name).then(|| value.into())).unwrap()).unwrap()
    }

    #[test]
    fn setting_every_default_changes_nothing() {
        let defaults = with("", "");
        let listed = SWITCHES.map(|it| it.0).into_iter().chain(COUNTS.map(|it| it.0));
        listed.chain(TEXTS.map(|it| it.0)).for_each(|name| _ = defaults[name]);
        let settings = Settings::from_lookup(|name| defaults.get(name).map(Parameter::to_string));
        let settings = Settings { transport_variables: BTreeMap::new(), ..settings.unwrap() };
        assert_eq!(settings, Settings::default());
    }

    #[test]
    fn the_policy_is_read_as_nccl_reads_it() {
        for (values, bits, warns) in [
            (&["2", "ZERO", "zero", "Default | zero"][..], 2, false),
            (&["EFFICIENCY|ZERO"], 3, false),
            (&["1", "efficiency"], 1, false),
            (&["0", "DEFAULT"], 0, false),
            (&["2x", "21", "ZERO|NONE", "ZERO|1"], 2, true),
            (&["3", "none", "-2", "0x2"], 0, true),
        ] {
            for value in values {
                assert_eq!(with("NCCL_CTA_POLICY", value)["NCCL_CTA_POLICY"], Number(bits));
                let lookup = |name: &str| (name == "NCCL_CTA_POLICY").then(|| value.to_string());
                let warnings = Settings::from_lookup(lookup).unwrap().provenance.warnings;
                assert_eq!(!warnings.is_empty(), warns, "{value}");
            }
        }
    }
}
