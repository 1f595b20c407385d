//! NCCL's syntax for choosing among named devices.

use std::fmt;
use std::str::FromStr;

use ccl_core::{Error, ErrorKind, Result};

use super::variables::items;

/// A list of name prefixes, such as `eth,ib`. A leading `^` excludes them instead, and a leading
/// `=` (after any `^`) asks for whole names.
#[doc(alias = "NCCL_SOCKET_IFNAME")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameFilter {
    excludes: bool,
    exact: bool,
    names: Vec<String>,
}

impl NameFilter {
    pub(super) const SYNTAX: &str = "prefixes such as eth,ib, or =eth0, or ^docker";

    /// Whether `name` passes the filter.
    pub fn matches(&self, name: &str) -> bool {
        let fits = |item: &String| if self.exact { name == item } else { name.starts_with(item) };
        self.names.iter().any(fits) != self.excludes
    }

    pub(crate) fn only(name: &str) -> Self {
        Self { excludes: false, exact: true, names: vec![name.into()] }
    }
}

impl FromStr for NameFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        fn strip(text: &str, mark: char) -> (bool, &str) {
            text.trim().strip_prefix(mark).map_or((false, text), |rest| (true, rest))
        }
        let (excludes, rest) = strip(text, '^');
        let (exact, rest) = strip(rest, '=');
        let names = items(rest).ok_or_else(|| {
            let remedy = format_args!("give {}", Self::SYNTAX);
            Error::new(ErrorKind::InvalidSetting, format_args!("{text:?} names nothing"), remedy)
        })?;
        Ok(Self { excludes, exact, names })
    }
}

impl fmt::Display for NameFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let excludes = if self.excludes { "^" } else { "" };
        let exact = if self.exact { "=" } else { "" };
        write!(f, "{excludes}{exact}{}", self.names.join(","))
    }
}
