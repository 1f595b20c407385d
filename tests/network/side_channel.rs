//! The side channel of verbs and NCCL's plugins, which alone watches a peer after it has left.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl::transports::{Identity, Setup};
use ccl_side_channel::{Event, SideChannel};

use crate::support::Hosts;

#[test]
#[ignore = "needs root"]
fn it_notices_a_network_that_has_gone_silent() {
    Hosts::new(1).ranks(&[0]).run(|_| {
        let [mut client, mut server] = [0, 1].map(|rank| {
            let setup =
                Setup::new(Identity::new(rank, 2, [0; 16], [1; 16]), [Ipv4Addr::LOCALHOST.into()]);
            SideChannel::<u8>::new(&setup.with_setting("CCL_PEER_TIMEOUT", 1)).unwrap()
        });
        client.call(1, &server.listeners().unwrap()).and(client.say(1, 7)).unwrap();
        while server.poll().unwrap() != [Event::Said(0, 7)] {
            assert_eq!(client.poll().unwrap(), []);
        }

        let cut = std::process::Command::new("ip").args(["link", "set", "lo", "down"]).status();
        assert!(cut.unwrap().success());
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
