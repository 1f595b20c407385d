//! Sleeping on file descriptors.

use std::os::fd::RawFd;
use std::time::Duration;

use nix::libc;
use nix::sys::time::TimeSpec;

/// Returns when a descriptor is readable, after `limit`, or on a signal.
pub(crate) fn sleep_on(descriptors: &[RawFd], limit: Option<Duration>) {
    const LONGEST: Duration = Duration::from_secs(i32::MAX as u64);
    let watch = |fd: &RawFd| libc::pollfd { fd: *fd, events: libc::POLLIN, revents: 0 };
    let mut watched: Vec<_> = descriptors.iter().map(watch).collect();
    let limit = TimeSpec::from_duration(limit.map_or(LONGEST, |limit| limit.min(LONGEST)));
    let (count, no_mask) = (watched.len() as libc::nfds_t, std::ptr::null());
    // SAFETY: `watched` holds that many entries, and `ppoll` copes with any descriptor number.
    unsafe { libc::ppoll(watched.as_mut_ptr(), count, limit.as_ref(), no_mask) };
}
