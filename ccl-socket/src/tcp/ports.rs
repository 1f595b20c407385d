//! The ports on which listeners may open, for firewalls.

use std::ops::RangeInclusive;
use std::{error, fmt, io};

/// The ports of `CCL_PORT_RANGE`. The default leaves the choice to the kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    range: Option<RangeInclusive<u16>>,
    reserved: Vec<u16>,
}

/// The cause of a failure to listen, where no port is free.
#[derive(Debug)]
pub struct PortsExhausted(RangeInclusive<u16>);

impl Ports {
    /// The ports in `range`, but for those that a root at a fixed address may need.
    pub fn new(range: Option<RangeInclusive<u16>>, reserved: Vec<u16>) -> Self {
        Self { range, reserved }
    }

    /// Reads `first-last`.
    pub fn parse_range(text: &str) -> Option<RangeInclusive<u16>> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (0 < first && first <= last).then_some(first..=last)
    }

    /// The names and values that tell a transport of these ports.
    pub fn to_settings(&self) -> [(&'static str, String); 2] {
        let range = self.range.as_ref().map(|range| format!("{}-{}", range.start(), range.end()));
        let reserved: Vec<_> = self.reserved.iter().map(u16::to_string).collect();
        [(RANGE, range.unwrap_or_default()), (RESERVED, reserved.join(","))]
    }

    /// Reads what [`to_settings`](Self::to_settings) gave.
    pub fn from_settings<'a>(setting: impl Fn(&str) -> Option<&'a str>) -> Self {
        let reserved = setting(RESERVED).unwrap_or_default().split(',').flat_map(str::parse);
        Self::new(setting(RANGE).and_then(Self::parse_range), reserved.collect())
    }

    /// Calls `bind` with each port until one is free. It starts at the top, since the roots of
    /// other jobs are usually at the bottom.
    pub(super) fn bind<T>(&self, bind: impl Fn(u16) -> io::Result<T>) -> io::Result<T> {
        let Some(range) = &self.range else { return bind(0) };
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let mut tries = range.clone().rev().filter(|port| !self.reserved.contains(port)).map(bind);
        let outcome = tries.find(|outcome| !outcome.as_ref().is_err_and(is_taken));
        outcome.unwrap_or_else(|| Err(io::Error::other(PortsExhausted(range.clone()))))
    }
}

const RANGE: &str = "CCL_PORT_RANGE";
const RESERVED: &str = "CCL_RESERVED_PORTS";

impl PortsExhausted {
    /// What to do about it.
    pub const REMEDY: &str =
        "widen CCL_PORT_RANGE: each rank of each communicator on a host takes two ports or more";

    /// Whether that is the cause of `error`.
    pub fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl fmt::Display for PortsExhausted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "every port of {RANGE}={}-{} is in use", self.0.start(), self.0.end())
    }
}

impl error::Error for PortsExhausted {}
