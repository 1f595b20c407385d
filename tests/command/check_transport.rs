//! `ccl check-transport`.

use crate::support::Process;
use crate::{ccl, refused};

#[test]
#[cfg(feature = "tcp")]
fn a_built_in_transport_passes() {
    let report = Process::run(&mut ccl("check-transport TCP")).success();
    assert!(report.contains("ok       peer death") && !report.contains("skipped"), "{report}");
    assert!(report.contains(": 0 of "), "{report}");
}

#[test]
fn an_unknown_name_or_check_lists_the_known_ones() {
    refused(&mut ccl("check-transport pigeon"), "no transport `pigeon`; choose from:");
    refused(&mut ccl("check-transport tcp --only speed"), "back-pressure");
}
