//! What set-up needs to know of where its settings came from.

use std::fmt;

#[derive(Clone, Default)]
pub(crate) struct Provenance {
    /// One for each value that was not taken as it was written.
    pub warnings: Vec<String>,
    /// The `NCCL_` variables from the environment and NCCL's files. As in NCCL, a job goes on
    /// where a device or plugin that one of these names is missing.
    pub lenient: Vec<String>,
    /// The file and line of `CCL_TRANSPORT`, if a file set it.
    pub transports: Option<String>,
}

impl Provenance {
    pub fn is_lenient(&self, variable: &str) -> bool {
        self.lenient.iter().any(|name| name == variable)
    }
}

/// Settings with equal values are equal, wherever those came from.
impl PartialEq for Provenance {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Provenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provenance").field("warnings", &self.warnings).finish_non_exhaustive()
    }
}
