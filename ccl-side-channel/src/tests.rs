use std::io::Write;
use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::*;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const FRAME: [u8; 32] = [7; 32];

type Side = SideChannel<[u8; 32]>;

fn side(rank: usize, secret: u8, listeners: usize) -> Side {
    let identity = Identity::new(rank, 2, [0; 16], [secret; 16]);
    SideChannel::new(&Setup::new(identity, vec![LOOPBACK; listeners])).unwrap()
}

/// Serves all sides until the first has something to report.
fn next_events(sides: &mut [&mut Side]) -> Vec<Event<[u8; 32]>> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        sides[1..].iter_mut().for_each(|side| assert_eq!(side.poll().unwrap(), []));
        let events = sides[0].poll().unwrap();
        if !events.is_empty() {
            return events;
        }
        assert!(Instant::now() < deadline, "nothing happened");
        sleep(Duration::from_micros(100));
    }
}

#[test]
fn a_frame_arrives_once_whichever_addresses_work() {
    let (mut caller, mut callee, mut other_job) = (side(0, 1, 1), side(1, 1, 3), side(1, 2, 1));
    let silent = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let wrong = [silent.local_addr().unwrap(), other_job.listeners().unwrap().0[0]];
    caller.call(1, &Listeners([&wrong[..], &callee.listeners().unwrap().0].concat())).unwrap();
    for _ in 0..2 {
        caller.say(1, FRAME).unwrap();
        let events = next_events(&mut [&mut callee, &mut caller, &mut other_job]);
        assert_eq!(events, [Event::Said(0, FRAME)]);
    }
    drop(caller);
    assert!(matches!(next_events(&mut [&mut callee])[..], [Event::Gone(0, _)]));
}

#[test]
fn another_job_is_turned_away_and_told_where_it_called() {
    let (mut caller, mut callee) = (side(0, 1, 1), side(1, 2, 1));
    let address = callee.listeners().unwrap().0[0];
    caller.call(1, &Listeners(vec![address])).unwrap();
    caller.say(1, FRAME).unwrap();
    let events = next_events(&mut [&mut caller, &mut callee]);
    let [Event::Gone(1, fate)] = &events[..] else { panic!("{events:?}") };
    assert!(fate.problem().contains(&address.to_string()), "{fate}");
}

#[test]
fn strangers_are_bounded_and_a_peer_that_they_push_out_calls_again() {
    let (mut caller, mut callee) = (side(0, 1, 1), side(1, 1, 1));
    let address = callee.listeners().unwrap().0[0];
    caller.call(1, &Listeners(vec![address])).unwrap();
    let visit = |index: usize| {
        let mut stranger = TcpStream::connect(address).unwrap();
        let greetings: [&[u8]; 3] = [b"", b"half", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"];
        stranger.write_all(greetings[index % 3]).unwrap();
        assert_eq!(callee.poll().unwrap(), []);
        assert!(callee.connections.len() <= MAX_STRANGERS);
        stranger
    };
    let _strangers: Vec<_> = (0..3 * MAX_STRANGERS).map(visit).collect();
    caller.say(1, FRAME).unwrap();
    assert_eq!(next_events(&mut [&mut callee, &mut caller]), [Event::Said(0, FRAME)]);
}
