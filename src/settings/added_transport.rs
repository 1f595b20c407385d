//! Transports that the program itself supplies.

use std::fmt;
use std::sync::Arc;

use ccl_core::Result;
use ccl_core::plugin::Setup;
use ccl_core::transport::Transport;

use super::Settings;

type OpenFn = dyn Fn(&Setup) -> Result<Box<dyn Transport>> + Send + Sync;

/// A transport that was added by [`Settings::add_transport`].
#[derive(Clone)]
pub(crate) struct AddedTransport {
    pub name: String,
    pub open: Arc<OpenFn>,
}

impl PartialEq for AddedTransport {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && Arc::ptr_eq(&self.open, &other.open)
    }
}

impl fmt::Debug for AddedTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Settings {
    /// Adds a transport of the program's own, which `open` makes for each communicator. Unless
    /// [`transports`](Self::transports) gives another order, only shared memory is preferred to it.
    /// It takes the place of a built-in transport of the same `name`.
    pub fn add_transport(
        &mut self,
        name: &str,
        open: impl Fn(&Setup) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) {
        self.added_transports
            .push(AddedTransport { name: name.to_lowercase(), open: Arc::new(open) });
    }
}
