//! The side channel of verbs and NCCL's plugins, which alone watches a peer after it has left.

use std::net::Ipv4Addr;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl::transports::{Identity, Setup};
use ccl_side_channel::{Event, SideChannel};

use crate::support::Hosts;

/// Ranks 0 and 1, of which the first has started to connect and to send a 7.
fn pair(peer_timeout: u32) -> [SideChannel<u8>; 2] {
    let [mut client, server] = [0, 1].map(|rank| {
        let setup =
            Setup::new(Identity::new(rank, 2, [0; 16], [1; 16]), [Ipv4Addr::LOCALHOST.into()]);
        SideChannel::new(&setup.with_setting("CCL_PEER_TIMEOUT", peer_timeout)).unwrap()
    });
    client.call(1, &server.listeners().unwrap()).and(client.say(1, 7)).unwrap();
    [client, server]
}

fn set_loopback(state: &str) {
    assert!(Command::new("ip").args(["link", "set", "lo", state]).status().unwrap().success());
}

/// The outage starts between the hello and the welcome.
#[test]
#[ignore = "needs root"]
fn it_opens_across_an_outage() {
    Hosts::new(1).ranks(&[0]).run(|_| {
        let [mut client, mut server] = pair(30);
        assert_eq!(client.poll().unwrap(), []);
        set_loopback("down");
        let end = Instant::now() + Duration::from_secs(5);
        while Instant::now() < end {
            assert_eq!((client.poll().unwrap(), server.poll().unwrap()), (vec![], vec![]));
            sleep(Duration::from_millis(10));
        }
        set_loopback("up");
        let events = loop {
            assert_eq!(client.poll().unwrap(), []);
            match server.poll().unwrap() {
                events if events.is_empty() => sleep(Duration::from_millis(10)),
                events => break events,
            }
        };
        assert_eq!(events, [Event::Said(0, 7)]);
    });
}

#[test]
#[ignore = "needs root"]
fn it_notices_a_network_that_has_gone_silent() {
    Hosts::new(1).ranks(&[0]).run(|_| {
        let [mut client, mut server] = pair(1);
        while server.poll().unwrap() != [Event::Said(0, 7)] {
            assert_eq!(client.poll().unwrap(), []);
        }

        set_loopback("down");
        // One end now has an unacknowledged frame, and the other is idle.
        client.say(1, 8).unwrap();
        let deadline = Instant::now() + Duration::from_secs(120);
        for (side, peer) in [(&mut client, 1), (&mut server, 0)] {
            while !matches!(side.poll().unwrap()[..], [Event::Gone(rank, _)] if rank == peer) {
                assert!(Instant::now() < deadline, "the silence went unnoticed");
                sleep(Duration::from_millis(20));
            }
        }
    });
}
