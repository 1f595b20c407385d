//! Opens the transports that a job may use.

use ccl_core::transport::Transport;
use ccl_core::{Error, ErrorKind, Result};

use crate::host::Heap;
use crate::job::Job;

type Open = fn(&Job, &Heap) -> Result<Box<dyn Transport>>;

/// The transports in this build, best first.
const BUILT_IN: &[(&str, Open)] = &[
    #[cfg(feature = "shm")]
    ("shm", |job, heap| Ok(Box::new(ccl_shm::ShmTransport::new(job.identity(), &heap.shared)?))),
];

/// The allowed transports, best first. They send buffers from `heap` without a copy if they can.
pub(crate) fn open(job: &Job, heap: &Heap) -> Result<Vec<Box<dyn Transport>>> {
    let settings = job.settings();
    let chosen = match &settings.transports {
        Some(names) => names.iter().map(|name| find(name)).collect::<Result<_>>()?,
        None => BUILT_IN.to_vec(),
    };
    let allowed = chosen.into_iter().filter(|(name, _)| settings.allows(name));
    allowed.map(|(_, open)| open(job, heap)).collect()
}

fn find(name: &str) -> Result<(&'static str, Open)> {
    let found = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| {
        let known: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
        Error::new(
            ErrorKind::InvalidSetting,
            format_args!("CCL_TRANSPORT names `{name}`, which this build does not have"),
            format_args!("choose from: {}", known.join(", ")),
        )
    })
}
