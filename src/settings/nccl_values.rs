//! What NCCL makes of values that ccl would refuse.
//!
//! Images and sites set `NCCL_` variables, and their users often cannot change them. So a value
//! with which NCCL starts must not end set-up.

use std::net::IpAddr;
use std::path::Path;

use super::NameFilter;
use crate::sys::LocalAddress;

/// How a value is taken, where that is not as it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    Ignored(&'static str),
    /// The value that is used instead, and why.
    As(String, &'static str),
}

use Reading::{As, Ignored};

const NOT_A_NUMBER: &str = "NCCL reads only the number that it starts with";

impl Reading {
    pub fn value(&self) -> Option<&str> {
        match self {
            Ignored(_) => None,
            As(value, _) => Some(value),
        }
    }

    pub fn reason(&self) -> &'static str {
        let (Ignored(reason) | As(_, reason)) = self;
        reason
    }
}

/// `None` where `text` stands as it is. `is_valid` says whether [`Settings`](super::Settings) takes
/// a value of this variable.
pub(super) fn read(name: &str, text: &str, is_valid: impl Fn(&str) -> bool) -> Option<Reading> {
    match name {
        "NCCL_NET_PLUGIN" => (text.split(',').all(|item| item.trim().is_empty()))
            .then(|| As("none".into(), "in NCCL an empty list turns plugins off")),
        _ if text.is_empty() => None,
        "NCCL_IB_TIMEOUT" => in_field(text, 31, |_| As("0".into(), "32 or more means no limit")),
        "NCCL_IB_RETRY_CNT" => {
            in_field(text, 7, |_| As("7".into(), "a NIC retries at most 7 times"))
        }
        "NCCL_IB_SL" => in_field(text, 15, |it| As((it & 15).to_string(), "it has four bits")),
        "NCCL_IB_TC" => in_field(text, 255, |it| As((it & 255).to_string(), "it has eight bits")),
        "NCCL_IB_GID_INDEX" | "NCCL_IB_PKEY" | "NCCL_IB_ROUTABLE_FLID_GID_INDEX" => {
            in_field(text, 255, |_| Ignored("it must be an index from 0 to 255"))
        }
        "NCCL_IB_ECE_ENABLE" => in_field(text, 1, |_| As("1".into(), "it is a switch")),
        "NCCL_CROSS_NIC" | "NCCL_IB_PCI_RELAXED_ORDERING" => {
            in_field(text, 2, |_| Ignored("it must be 0, 1 or 2"))
        }
        "NCCL_IB_ROCE_VERSION_NUM" => roce_version(text),
        "NCCL_COMM_BLOCKING" => blocking(text),
        "NCCL_CTA_POLICY" => cta_policy(text),
        "NCCL_NUM_RMA_CTX" => in_field(text, i32::MAX.into(), |_| Ignored("it is out of range")),
        "NCCL_IB_ADDR_FAMILY" | "NCCL_SOCKET_FAMILY" => {
            let is_known = ["AF_INET", "AF_INET6"].iter().any(|it| it.eq_ignore_ascii_case(text));
            (!is_known).then_some(Ignored("it must be AF_INET or AF_INET6"))
        }
        "NCCL_IB_ADDR_RANGE" => {
            (!is_subnet(text)).then_some(Ignored("it must be a subnet such as 10.1.0.0/16"))
        }
        "NCCL_TOPO_FILE" => (!Path::new(text).is_file()).then_some(Ignored("it is not a file")),
        "NCCL_IB_HCA" => ports(text),
        "NCCL_SOCKET_IFNAME" => interfaces(text),
        "NCCL_COMM_ID" => address(text),
        _ if is_valid(text) => None,
        "NCCL_ALGO" | "NCCL_PROTO" => Some(call_filter(text, is_valid)),
        _ if name.ends_with("_LEVEL") => Some(level(text)),
        _ => Some(match leading_number(text).map(|it| it.clamp(-1, i32::MAX.into()).to_string()) {
            Some(number) if is_valid(&number) => As(number, NOT_A_NUMBER),
            _ => Ignored("it is out of range"),
        }),
    }
}

/// As C's `strtoll`, which gives 0 for text that starts with no number. `None` on overflow.
pub(super) fn leading_number(text: &str) -> Option<i64> {
    let text = text.trim_start().to_ascii_lowercase();
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(&text);
    let (digits, radix) = unsigned.strip_prefix("0x").map_or((unsigned, 10), |rest| (rest, 16));
    let digits = digits.split(|it: char| !it.is_digit(radix)).next().unwrap_or_default();
    let size = if digits.is_empty() { 0 } else { i64::from_str_radix(digits, radix).ok()? };
    Some(if text.starts_with('-') { -size } else { size })
}

/// A number from 0 to `most`, or -1 for the default.
fn in_field(text: &str, most: i64, above: impl Fn(i64) -> Reading) -> Option<Reading> {
    match leading_number(text) {
        _ if text == "-1" => None,
        None | Some(..0) => Some(Ignored("it is out of range")),
        Some(number) if number > most => Some(above(number)),
        Some(_) if super::variables::integer(text).is_some_and(|_| !text.starts_with('-')) => None,
        Some(number) => Some(As(number.to_string(), NOT_A_NUMBER)),
    }
}

fn roce_version(text: &str) -> Option<Reading> {
    let unknown = || Ignored("it must be 1 or 2");
    if leading_number(text) == Some(0) { Some(unknown()) } else { in_field(text, 2, |_| unknown()) }
}

fn blocking(text: &str) -> Option<Reading> {
    let words = ["0", "1", "true", "yes", "on", "false", "no", "off"];
    match leading_number(text) {
        _ if words.iter().any(|word| word.eq_ignore_ascii_case(text)) => None,
        Some(number @ (0 | 1)) => Some(As(number.to_string(), NOT_A_NUMBER)),
        _ => Some(Ignored("it must be 0 or 1")),
    }
}

/// The bits of `NCCL_CTA_POLICY`: one digit, or names with `|` between them.
pub(super) fn cta_policy_bits(text: &str) -> Option<i64> {
    let bit = |word: &str| {
        let names = ["DEFAULT", "EFFICIENCY", "ZERO"];
        names.iter().position(|name| name.eq_ignore_ascii_case(word.trim())).map(|it| it as i64)
    };
    match text.chars().next()?.to_digit(10) {
        Some(digit) => (digit <= 2).then_some(digit.into()),
        None => text.split('|').filter_map(bit).reduce(|bits, bit| bits | bit),
    }
}

fn cta_policy(text: &str) -> Option<Reading> {
    const EXPECTED: &str = "it must be 0, 1, 2, or some of DEFAULT|EFFICIENCY|ZERO";
    let Some(bits) = cta_policy_bits(text) else { return Some(Ignored(EXPECTED)) };
    let is_name =
        |word: &str| !word.trim().starts_with(char::is_numeric) && cta_policy_bits(word).is_some();
    // ZERO overrules EFFICIENCY.
    (text.len() > 1 && !text.split('|').all(is_name)).then(|| As(bits.min(2).to_string(), EXPECTED))
}

fn is_subnet(text: &str) -> bool {
    let Some((address, bits)) = text.split_once('/') else { return false };
    let (Ok(address), Ok(bits)) = (address.trim().parse::<IpAddr>(), bits.trim().parse::<u8>())
    else {
        return false;
    };
    bits <= if address.is_ipv4() { 32 } else { 128 }
}

fn level(text: &str) -> Reading {
    match &*text.to_ascii_uppercase() {
        "NVL" | "NVB" | "C2C" => As("LOC".into(), "no PCIe device is that near"),
        "P2C" => As("PXB".into(), "ccl does not tell the two apart"),
        _ if text.starts_with(|it: char| it.is_ascii_digit()) => {
            let number = leading_number(text).map_or(5, |number| number.min(5));
            As(number.to_string(), "levels run from 0 to 5")
        }
        _ => Ignored("it must be a level such as LOC, PIX, PXB, PHB or SYS"),
    }
}

/// Splits `^=a,b` into its marks and its list.
fn split_marks(text: &str) -> (&str, &str) {
    let list = text.trim_start_matches('^').trim_start().trim_start_matches('=');
    text.split_at(text.len() - list.len())
}

/// NCCL skips an entry that has no device, and reads a port as it does any number.
fn ports(text: &str) -> Option<Reading> {
    let (marks, list) = split_marks(text);
    let (mut entries, mut is_changed) = (Vec::new(), false);
    for entry in list.split(',').filter(|entry| !entry.trim().is_empty()) {
        let mut fields = entry.split(':').map(str::trim);
        match (fields.next().unwrap_or_default(), fields.next().unwrap_or_default()) {
            ("", _) => is_changed = true,
            (_, port) if port.is_empty() || port.parse::<u8>().is_ok() => {
                entries.push(entry.into())
            }
            (device, port) => {
                is_changed = true;
                entries.push(match leading_number(port) {
                    Some(-1) => device.to_owned(),
                    port => format!("{device}:{}", port.map_or(0, |it| it.clamp(0, 255))),
                });
            }
        }
    }
    if entries.is_empty() {
        return Some(Ignored("it names no device"));
    }
    is_changed.then(|| As(format!("{marks}{}", entries.join(",")), "entries are device[:port]"))
}

/// NCCL ignores a value of one character, and what follows a colon in a name.
fn interfaces(text: &str) -> Option<Reading> {
    let Ok(filter) = text.parse::<NameFilter>() else {
        return Some(Ignored("it names no interface"));
    };
    if text.len() > 1 && !text.contains(':') {
        return None;
    }
    // Both forms can be meant as they stand, such as `eth0:1` for an alias.
    if LocalAddress::all().ok()?.iter().any(|address| filter.matches(&address.interface)) {
        return None;
    }
    let names: Vec<_> = text.split(',').filter_map(|entry| entry.split(':').next()).collect();
    let names = names.join(",");
    Some(match names.len() > 1 && names.parse::<NameFilter>().is_ok() {
        true => As(names, "NCCL ignores what follows a colon"),
        false => Ignored("it names no interface"),
    })
}

/// NCCL takes the first address of a list, and reads its port as it does any number.
fn address(text: &str) -> Option<Reading> {
    let (host, port) = text.rsplit_once(':')?;
    let is_host =
        !host.contains([':', ',']) || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_host && port.parse::<u16>().is_ok() {
        return None;
    }
    let host_len = if text.starts_with('[') { text.find(']')? + 1 } else { text.find(':')? };
    let (host, rest) = text.split_at(host_len);
    let port = u16::try_from(leading_number(rest.strip_prefix(':')?)?).ok()?;
    let address = format!("{host}:{port}");
    (port > 0 && address != text).then_some(As(address, "NCCL ignores what follows the port"))
}

/// NCCL skips empty fields. Its older releases also skip words that they do not know, and scripts
/// that were written for those have such values as `Auto`.
fn call_filter(text: &str, is_valid: impl Fn(&str) -> bool) -> Reading {
    let part = |part: &str| {
        let mut fields = part.split(':').map(str::trim).filter(|field| !field.is_empty());
        let (call, list) = match (fields.next()?, fields.next()) {
            (call, Some(list)) => (format!("{call}:"), list),
            (list, None) => (String::new(), list),
        };
        let excludes = if list.starts_with('^') { "^" } else { "" };
        let words = list.split(',').map(|word| word.trim_matches([' ', '^']));
        let words: Vec<_> = words.filter(|word| !word.is_empty() && is_valid(word)).collect();
        Some(format!("{call}{excludes}{}", words.join(",")))
            .filter(|part| !words.is_empty() && is_valid(part))
    };
    match text.split(';').filter_map(part).collect::<Vec<_>>().join(";") {
        kept if kept.is_empty() => Ignored("it names nothing that ccl knows"),
        kept => As(kept, "the rest names nothing that ccl knows"),
    }
}

#[cfg(test)]
mod tests;
