//! The shared-memory transport keeps the contract of `Transport`.

use ccl_core::conformance::Suite;
use ccl_shm::{SharedHeap, ShmTransport};

#[test]
fn conforms() {
    let suite =
        Suite::new(|identity| Ok(Box::new(ShmTransport::new(identity, &SharedHeap::default())?)));
    // SAFETY: this is the only test in its program, so no other thread holds a lock at the fork.
    let report = unsafe { suite.with_fork() }.run();
    assert!(report.passed(), "{report}");
}
