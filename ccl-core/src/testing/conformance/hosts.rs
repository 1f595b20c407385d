//! Checks what a transport says of ranks on other hosts.

use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::vec::Vec;
use std::{format, fs};

use nix::sys::socket::{SockaddrStorage, UnixAddr, getpeername, getsockname};

use super::rig::{Rig, fresh_secret};
use super::{Checked, Outcome, Suite, ensure};
use crate::transport::{Identity, LinkClass};

const REMEDY: &str = "put the host's identity in the address, and compare it in `reach`";

/// The ranks only claim to be on two hosts, so any link works. What it is made of gives away one
/// that would not.
pub fn other_host(suite: &Suite) -> Checked {
    let before = open_files()?;
    let (mut rig, secret) = (Rig::closed(suite, 2), fresh_secret());
    for rank in 0..2 {
        rig.open_as(suite, &Identity::new(rank, 2, [rank as u8 + 1; 16], secret))?;
    }
    let addresses = rig.addresses.clone();
    let [there, back] = [0, 1].map(|rank| rig.transport(rank).reach(&addresses[1 - rank]));
    ensure!(there.is_some() == back.is_some(), "ranks on two hosts disagree on whether they reach");
    let Some(cost) = there else { return Ok(()) };
    ensure!(
        cost.class != LinkClass::HostMemory,
        "reach offers host memory to a rank on another host; {REMEDY}"
    );
    rig.establish(0, 1, 0)?;
    let during = open_files()?;
    drop(rig);
    // What outlasts the transports belongs to other threads, or to a library that they use.
    let after = open_files()?;
    let opened: Vec<_> = during.iter().filter(|file| !before.contains(file)).collect();
    let own = || opened.iter().filter(|file| !after.contains(file));
    let is_own_name = |name| own().any(|file| file.unix_names[0] == Some(name));
    let is_joined_locally = own().any(|file| file.unix_names[1].is_some_and(is_own_name));
    ensure!(
        !is_joined_locally || opened.iter().any(|file| file.may_leave_host),
        "reach accepts a rank on another host, but only Unix sockets join the two; {REMEDY}"
    );
    Ok(())
}

#[derive(PartialEq)]
struct OpenFile {
    descriptor: i32,
    target: PathBuf,
    /// A Unix socket's own name and its peer's.
    unix_names: [Option<UnixAddr>; 2],
    /// Whether it is another kind of socket, or a device.
    may_leave_host: bool,
}

fn open_files() -> Checked<Vec<OpenFile>> {
    let entries = fs::read_dir("/proc/self/fd")
        .map_err(|error| Outcome::Skipped(format!("cannot read /proc/self: {error}")))?;
    let describe = |entry: fs::DirEntry| {
        let descriptor = entry.file_name().to_str()?.parse().ok()?;
        let names: [Option<SockaddrStorage>; 2] =
            [getsockname(descriptor).ok(), getpeername(descriptor).ok()];
        let unix = names.map(|name| name?.as_unix_addr().copied());
        let is_device = fs::metadata(entry.path()).ok()?.file_type().is_char_device();
        Some(OpenFile {
            descriptor,
            target: fs::read_link(entry.path()).ok()?,
            unix_names: unix.map(|name| name.filter(|name| !name.is_unnamed())),
            may_leave_host: is_device || names[0].is_some() && unix[0].is_none(),
        })
    };
    Ok(entries.flatten().filter_map(describe).collect())
}
