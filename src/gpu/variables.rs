//! NCCL's variables that only GPU communicators read. As in NCCL, no value of theirs ends set-up.

use ccl_cuda::{Fabric, SyncDomain};

use crate::Settings;
use crate::machine::PeerLevel;

/// NCCL's names for distances. ccl relays nothing through a third GPU, so some mean the same.
const LEVELS: [(&str, PeerLevel); 10] = {
    use PeerLevel::*;
    [
        ("LOC", Never),
        ("NVL", NvLink),
        ("NVB", NvLink),
        ("C2C", NvLink),
        ("PIX", OneSwitch),
        ("PXB", Switches),
        ("P2C", Switches),
        ("PXN", Switches),
        ("PHB", NumaNode),
        ("SYS", Any),
    ]
};

#[derive(Debug, PartialEq, Eq)]
pub(super) struct GpuVariables {
    pub peer_level: Option<PeerLevel>,
    pub fabric: Fabric,
    pub sync_domain: SyncDomain,
    pub orders_communicators: bool,
    /// Each variable whose value is ignored, with a warning.
    pub ignored: Vec<(&'static str, String)>,
}

impl GpuVariables {
    pub fn of(settings: &Settings) -> Self {
        let mut reader = Reader { settings, ignored: Vec::new() };
        let fabric = |text: &str| match switch(text)? {
            0 => Some(Fabric::Off),
            1 => Some(Fabric::Required),
            _ => Some(Fabric::Automatic),
        };
        let domain = |text: &str| match number(text)? {
            0 => Some(SyncDomain::Default),
            1 => Some(SyncDomain::Remote),
            _ => None,
        };
        Self {
            peer_level: reader.read("NCCL_P2P_LEVEL", "LOC, NVL, PIX, PXB, PHB or SYS", level),
            fabric: reader
                .read("NCCL_MNNVL_ENABLE", "0, 1 or 2", fabric)
                .unwrap_or(Fabric::Automatic),
            sync_domain: reader
                .read("NCCL_MEM_SYNC_DOMAIN", "0 or 1", domain)
                .unwrap_or(SyncDomain::Remote),
            orders_communicators: reader
                .read("NCCL_LAUNCH_ORDER_IMPLICIT", "0 or 1", switch)
                .is_some_and(|it| it != 0),
            ignored: reader.ignored,
        }
    }
}

struct Reader<'a> {
    settings: &'a Settings,
    ignored: Vec<(&'static str, String)>,
}

impl Reader<'_> {
    fn read<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.settings.transport_variables.get(name)?.trim();
        let value = parse(&text.to_ascii_uppercase());
        if value.is_none() && !text.is_empty() {
            self.ignored.push((
                name,
                format!(
                    "{name} is {:?}, which is ignored; set it to {expected}",
                    ccl_core::excerpt(text)
                ),
            ));
        }
        value
    }
}

/// A name, or a number of NCCL's first releases.
fn level(text: &str) -> Option<PeerLevel> {
    use PeerLevel::*;
    let numbered =
        |number| [Never, OneSwitch, Switches, NumaNode].get(number).copied().unwrap_or(Any);
    let named = LEVELS.iter().find(|(name, _)| *name == text).map(|(_, level)| *level);
    named.or_else(|| usize::try_from(number(text)?).ok().map(numbered))
}

fn switch(text: &str) -> Option<i64> {
    match text {
        "TRUE" | "YES" | "ON" => Some(1),
        "FALSE" | "NO" | "OFF" => Some(0),
        _ => number(text),
    }
}

/// As in NCCL, the number that `text` starts with.
fn number(text: &str) -> Option<i64> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (radix, text) = text.strip_prefix("0X").map_or((10, text), |rest| (16, rest));
    let digits = text.chars().map_while(|it| it.to_digit(radix)).map(i64::from);
    let size = digits.reduce(|size, digit| size.saturating_mul(radix.into()).saturating_add(digit));
    size.map(|size| sign * size)
}

#[cfg(test)]
mod tests {
    use super::PeerLevel::*;
    use super::*;

    fn with(name: &str, value: &str) -> GpuVariables {
        GpuVariables::of(&Settings::from_lookup(|it| (it == name).then(|| value.into())).unwrap())
    }

    #[test]
    fn the_level_is_read_as_nccl_reads_it() {
        for (values, expected) in [
            (&["LOC", "0"][..], Never),
            (&["NVL", " nvl ", "NVB"], NvLink),
            (&["PIX", "1"], OneSwitch),
            (&["PXB", "PXN", "2", "0x2"], Switches),
            (&["Phb", "3", "3 # one node"], NumaNode),
            (&["SYS", "4", "5", "99999999999999999999"], Any),
        ] {
            for value in values {
                let GpuVariables { peer_level, ignored, .. } = with("NCCL_P2P_LEVEL", value);
                assert_eq!((peer_level, ignored), (Some(expected), vec![]), "{value}");
            }
        }
    }

    #[test]
    fn switches_take_numbers_and_words() {
        let fabric = ["0", "off", "1", "2", ""].map(|it| with("NCCL_MNNVL_ENABLE", it).fabric);
        let (off, automatic) = (Fabric::Off, Fabric::Automatic);
        assert_eq!(fabric, [off, off, Fabric::Required, automatic, automatic]);
        let orders = |value| with("NCCL_LAUNCH_ORDER_IMPLICIT", value).orders_communicators;
        assert_eq!(["1", "True", "0", ""].map(orders), [true, true, false, false]);
    }

    #[test]
    fn any_other_value_gives_the_default_and_a_warning() {
        for (name, value) in [
            ("NCCL_P2P_LEVEL", "NVLINK"),
            ("NCCL_P2P_LEVEL", "-1"),
            ("NCCL_MNNVL_ENABLE", "auto"),
            ("NCCL_MEM_SYNC_DOMAIN", "2"),
            ("NCCL_LAUNCH_ORDER_IMPLICIT", "please"),
        ] {
            let mut variables = with(name, value);
            let (_, warning) = variables.ignored.pop().unwrap();
            assert!(warning.starts_with(&format!("{name} is \"{value}\"")), "{warning}");
            assert_eq!(variables, with(name, ""));
        }
    }
}
