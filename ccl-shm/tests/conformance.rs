//! The shared-memory transport keeps the contract of `Transport`.

use ccl_core::conformance::Suite;
use ccl_core::transport::Identity;
use ccl_shm::{SharedHeap, ShmTransport};

#[test]
fn conforms() {
    let suite =
        Suite::new(|identity| Ok(Box::new(ShmTransport::new(identity, &SharedHeap::default())?)));
    // SAFETY: this is the only test in its program, so no other thread holds a lock at the fork.
    let report = unsafe { suite.with_fork() }.run();
    assert!(report.passed(), "{report}");

    // A large job has elastic rings.
    let suite = Suite::new(|it| {
        let identity = Identity::new(it.rank, 256, it.host, it.secret);
        Ok(Box::new(ShmTransport::new(&identity, &SharedHeap::default())?))
    });
    let checks = ["order", "sizes", "back-pressure", "loans", "wake-ups", "flush"];
    let report = suite.run_where(|check| checks.contains(&check));
    assert!(report.passed() && report.outcomes().count() == checks.len(), "{report}");
}
