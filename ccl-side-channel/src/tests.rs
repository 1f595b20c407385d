use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl_core::transport::Identity;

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
    let (mut client, mut server, mut other_job) = (side(0, 1, 1), side(1, 1, 3), side(1, 2, 1));
    let silent = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let wrong = [silent.local_addr().unwrap(), other_job.listeners().unwrap().0[0]];
    client.call(1, &Listeners([&wrong[..], &server.listeners().unwrap().0].concat())).unwrap();
    for _ in 0..2 {
        client.say(1, FRAME).unwrap();
        let events = next_events(&mut [&mut server, &mut client, &mut other_job]);
        assert_eq!(events, [Event::Said(0, FRAME)]);
    }
    drop(client);
    assert!(matches!(next_events(&mut [&mut server])[..], [Event::Gone(0, _)]));
}

#[test]
fn a_peer_that_dials_again_is_refused_and_not_given_a_gap_in_its_frames() {
    let (mut first, mut second, mut server) = (side(0, 1, 1), side(0, 1, 1), side(1, 1, 1));
    first.call(1, &server.listeners().unwrap()).and(first.say(1, FRAME)).unwrap();
    assert_eq!(next_events(&mut [&mut server, &mut first]), [Event::Said(0, FRAME)]);
    second.call(1, &server.listeners().unwrap()).and(second.say(1, FRAME)).unwrap();
    assert!(matches!(next_events(&mut [&mut second, &mut server])[..], [Event::Gone(1, _)]));
}

#[test]
fn another_job_is_refused_and_told_the_address() {
    let (mut client, mut server) = (side(0, 1, 1), side(1, 2, 1));
    let address = server.listeners().unwrap().0[0];
    client.call(1, &Listeners(vec![address])).unwrap();
    client.say(1, FRAME).unwrap();
    let events = next_events(&mut [&mut client, &mut server]);
    let [Event::Gone(1, error)] = &events[..] else { panic!("{events:?}") };
    assert!(error.problem().contains(&address.to_string()), "{error}");
}

#[test]
fn unauthenticated_connections_delay_no_frame() {
    let (mut client, mut server) = (side(0, 1, 1), side(1, 1, 1));
    let address = server.listeners().unwrap().0[0];
    client.call(1, &Listeners(vec![address])).unwrap();
    let connect = |index: usize| {
        let mut stream = TcpStream::connect(address).unwrap();
        let junk: [&[u8]; 3] = [
            b"",
            b"half",
            b"GET / HTTP/1.1
Host: localhost

",
        ];
        stream.write_all(junk[index % 3]).unwrap();
        assert_eq!(server.poll().unwrap(), []);
        stream
    };
    let _unauthenticated: Vec<_> = (0..192).map(connect).collect();
    client.say(1, FRAME).unwrap();
    assert_eq!(next_events(&mut [&mut server, &mut client]), [Event::Said(0, FRAME)]);
}

/// The sender leaves with input unread, so its connection is reset.
#[test]
fn a_long_burst_arrives_in_order_before_the_senders_exit() {
    let (mut sender, mut receiver) = (side(0, 1, 1), side(1, 1, 1));
    sender.call(1, &receiver.listeners().unwrap()).unwrap();
    receiver.call(0, &sender.listeners().unwrap()).and(receiver.say(0, FRAME)).unwrap();
    assert_eq!(next_events(&mut [&mut sender, &mut receiver]), [Event::Said(1, FRAME)]);
    let frames = || (0..5000).map(|index| [index as u8; 32]);
    frames().for_each(|frame| sender.say(1, frame).unwrap());
    let mut events = Vec::new();
    while events.len() < frames().len() {
        events.extend(next_events(&mut [&mut receiver, &mut sender]));
    }
    assert!(events.into_iter().eq(frames().map(|frame| Event::Said(0, frame))));

    receiver.say(0, FRAME).and(sender.say(1, FRAME)).unwrap();
    drop(sender);
    receiver.say(0, FRAME).unwrap();
    let mut events = next_events(&mut [&mut receiver]);
    if events.len() == 1 {
        events.extend(next_events(&mut [&mut receiver]));
    }
    assert!(matches!(events[..], [Event::Said(0, FRAME), Event::Gone(0, _)]), "{events:?}");
}

#[test]
fn a_frame_of_another_size_ends_the_connection() {
    fn check(frame: impl Pod) {
        let setup = Setup::new(Identity::new(0, 2, [0; 16], [1; 16]), [LOOPBACK]);
        let (mut client, mut server) = (SideChannel::new(&setup).unwrap(), side(1, 1, 1));
        client.call(1, &server.listeners().unwrap()).and(client.say(1, frame)).unwrap();
        let mut poll = || client.poll().and_then(|_| server.poll()).unwrap().pop();
        let Some(Event::Gone(0, error)) = (0..1_000_000).find_map(|_| poll()) else { panic!() };
        assert!(error.problem().contains("wrong size"), "{error}");
    }
    check([0_u8; 16]);
    check([0_u8; 64]);
}
