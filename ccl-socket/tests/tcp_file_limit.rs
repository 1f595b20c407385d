//! The TCP layer in a process that is out of descriptors. It is one test, as the limit is global.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl_socket::tcp::{ConnectionManager, Connector, Event, Key};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const KEY: Key = Key([1; 16]);

/// Lets the process open `count` more descriptors.
fn leave_room_for(count: u64) {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let first_free = File::open("/dev/null").unwrap().as_raw_fd() as u64;
    setrlimit(Resource::RLIMIT_NOFILE, first_free + count, hard).unwrap();
}

/// Polls until there are events for which `is_done` holds.
fn poll_until(manager: &mut ConnectionManager, is_done: impl Fn(&[Event]) -> bool) -> Vec<Event> {
    let (mut events, deadline) = (Vec::new(), Instant::now() + Duration::from_secs(20));
    while !is_done(&events) {
        assert!(Instant::now() < deadline, "it never happened");
        events.extend(manager.poll());
        sleep(Duration::from_micros(200));
    }
    events
}

#[test]
fn both_ends_report_the_limit_and_go_on_once_there_is_room() {
    let mut manager = ConnectionManager::new(KEY).unwrap();
    let address = manager.listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    leave_room_for(0);
    manager.connect(1, Connector::new(KEY, &[address]));
    assert!(matches!(manager.poll()[..], [Event::OutOfFiles(1, Errno::EMFILE), ..]));
    leave_room_for(1);
    poll_until(&mut manager, |it| matches!(it, [Event::CannotAccept(Errno::EMFILE), ..]));
    // Taking the last descriptor is no error, as no other connection waits.
    leave_room_for(1);
    let events = poll_until(&mut manager, |events| events.len() >= 2);
    assert!(matches!(events[..], [Event::Connected(1, _), Event::Incoming(_)]));
}
