//! Further communicators over the same ranks.

use ccl::{Builder, Communicator, Result, Settings, UniqueId};

/// A builder for the ranks of `comm`, with other `settings`. All ranks call this together. Unlike
/// a split, the new communicator can fail without affecting `comm`.
pub fn builder(comm: &Communicator, settings: Settings) -> Result<Builder> {
    let mut id = [0; UniqueId::BYTES];
    if comm.rank() == 0 {
        id = UniqueId::with_settings(&settings)?.to_bytes();
    }
    comm.broadcast(&mut id, 0)?;
    let builder = Builder::new().settings(settings).unique_id(UniqueId::from_bytes(id));
    Ok(builder.rank(comm.rank(), comm.size()))
}
