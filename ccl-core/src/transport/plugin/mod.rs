//! Both sides of the C table of `include/ccl_transport.h`: `export` fills one in, and `import`
//! calls one. The public path is `ccl_core::plugin`.

mod direct_link;
mod export;
mod import;
mod setup;
mod status;
mod table;

use core::ffi::CStr;

#[doc(hidden)]
pub use export::{CatchPanic, table_of};
pub use import::Plugin;
pub use setup::Setup;
pub use table::{ENTRY_SYMBOL, Entry, Table, VERSION};

use crate::transport::Transport;
use crate::types::Result;

/// A transport that can be exported as a plugin.
pub trait Open: Transport + Sized {
    /// Its name in settings such as `CCL_TRANSPORT`: lower-case letters, digits, `-` and `_`.
    const NAME: &'static CStr;

    /// Makes the transport for one rank of one communicator.
    fn open(setup: &Setup) -> Result<Self>;
}
