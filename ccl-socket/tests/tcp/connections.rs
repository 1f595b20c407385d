//! The listener, the connector and the handshake, as bootstrap uses them.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Instant;

use ccl_socket::tcp::limits::{
    CONNECT_STAGGER, HANDSHAKE_STAGGER, HANDSHAKE_TIMEOUT, MAX_TRIES, MAX_UNAUTHENTICATED,
    MAX_UNCONFIRMED,
};
use ccl_socket::tcp::{
    ConnectError, ConnectionManager, Connector, Event, FramedStream, Key, Stream,
};

use crate::{LOOPBACK, assert_joined, black_hole, closed_port, is_closed, plain_listener};
use crate::{send_raw, try_read, until};

const KEY: Key = Key([1; 16]);

fn server(key: Key) -> (SocketAddr, ConnectionManager) {
    let mut manager = ConnectionManager::new(key).unwrap();
    (manager.listen((LOOPBACK, 0).into()).unwrap(), manager)
}

fn client(addresses: &[SocketAddr]) -> ConnectionManager {
    let mut manager = ConnectionManager::new(KEY).unwrap();
    manager.connect(7, Connector::new(KEY, addresses));
    manager
}

fn accepted(server: &mut ConnectionManager) -> Vec<Stream> {
    let accept = |event| match event {
        Event::Incoming(incoming) => incoming.accept(),
        _ => panic!("a listener reported something else"),
    };
    server.poll().into_iter().map(accept).collect()
}

fn outcome(client: &mut ConnectionManager) -> Option<Result<Stream, ConnectError>> {
    client.poll().pop().map(|event| match event {
        Event::Connected(7, stream) => Ok(stream),
        Event::Unreachable(7, error) => Err(error),
        _ => panic!("a connector reported something else"),
    })
}

fn join(client: &mut ConnectionManager, server: &mut ConnectionManager) -> (Stream, Stream) {
    let near = until(|| {
        assert!(accepted(server).is_empty(), "it was admitted before its confirmation");
        outcome(client)
    });
    let (near, far) = (near.unwrap(), until(|| accepted(server).pop()));
    assert_joined(&near, &far);
    (near, far)
}

fn hello(nonce: [u8; 16]) -> Vec<u8> {
    [nonce, KEY.derive("hello", &[nonce]).0].concat()
}

/// Ranks of different releases compare their versions only after this handshake.
#[test]
fn the_handshake_keeps_its_bytes() {
    assert_eq!(
        u128::from_be_bytes(KEY.derive("hello", &[[2; 16]]).0),
        0xda1e_bc1f_79a0_3844_038a_627e_bb3d_70a3
    );
    let (address, mut server) = server(KEY);
    let mut stream = send_raw(address, &hello([2; 16]));
    let welcome: [u8; 32] = until(|| {
        assert!(accepted(&mut server).is_empty());
        try_read(&stream)
    });
    let nonces = [&[2; 16], &welcome[..16]];
    assert_eq!(welcome[16..], KEY.derive("welcome", &nonces).0);
    // One byte at a time, since TCP may split a message anywhere.
    for byte in KEY.derive("confirm", &nonces).0 {
        assert!(accepted(&mut server).is_empty());
        stream.write_all(&[byte]).unwrap();
    }
    assert_joined(&stream, &until(|| accepted(&mut server).pop()));
}

#[test]
fn a_replayed_handshake_is_refused() {
    let (address, mut server) = server(KEY);
    let mut confirm = None;
    for is_replay in [false, true] {
        let mut stream = send_raw(address, &hello([2; 16]));
        let welcome: [u8; 32] = until(|| server.poll().is_empty().then(|| try_read(&stream))?);
        let confirm = confirm.get_or_insert(KEY.derive("confirm", &[&[2; 16], &welcome[..16]]));
        stream.write_all(&confirm.0).unwrap();
        let is_admitted = until(|| match accepted(&mut server).pop() {
            Some(_) => Some(true),
            None => is_closed(&stream).then_some(false),
        });
        assert_eq!(is_admitted, !is_replay);
    }
}

#[test]
fn a_listener_without_the_key_gets_a_few_tries_and_no_confirmation() {
    let (address, listener) = plain_listener();
    listener.set_nonblocking(true).unwrap();
    let (mut client, mut streams) = (client(&[address]), Vec::new());
    let failure = until(|| {
        if let Ok((mut stream, _)) = listener.accept() {
            stream.write_all(&[9; 32]).and(stream.set_nonblocking(true)).unwrap();
            streams.push(stream);
        }
        outcome(&mut client)
    });
    let error = failure.err().unwrap();
    assert_eq!(error.to_string(), format!("{address}: answered by another program, job or secret"));
    assert_eq!(streams.len(), MAX_TRIES.into());
    for stream in streams {
        until(|| try_read::<32>(&stream));
        until(|| is_closed(&stream).then_some(()));
    }
}

#[test]
fn every_failed_address_is_named_with_its_cause() {
    let ((closed, _closed), (other, mut other_job)) = (closed_port(), server(Key([2; 16])));
    let mut client = client(&[closed, other]);
    let failure = until(|| {
        assert!(accepted(&mut other_job).is_empty());
        outcome(&mut client)
    });
    let error = failure.err().unwrap();
    let causes = format!("{closed}: Connection refused, {other}: answered by another program");
    assert!(error.to_string().starts_with(&causes) && error.was_refused(), "{error}");
    assert!(client.is_idle() && client.deadline().is_none());
}

#[test]
fn an_address_that_drops_packets_delays_the_next_and_is_then_tried_last() {
    let ((hole, _hole), (address, mut server)) =
        (black_hole(Ipv4Addr::new(127, 0, 0, 2)), server(KEY));
    let started = Instant::now();
    let mut client = client(&[hole, address]);
    assert!(client.deadline().unwrap() <= Instant::now() + CONNECT_STAGGER);
    join(&mut client, &mut server);
    assert!(started.elapsed() >= CONNECT_STAGGER);

    let started = Instant::now();
    client.connect(7, Connector::new(KEY, &[hole, address]));
    // The longer stagger applies only once an address has connected.
    until(|| {
        assert!(outcome(&mut client).is_none());
        client.deadline().filter(|deadline| *deadline >= started + HANDSHAKE_STAGGER)
    });
    join(&mut client, &mut server);
}

#[test]
fn unauthenticated_connections_are_bounded_and_delay_no_peer() {
    let (address, mut server) = server(KEY);
    let stalled: Vec<_> = (0..100).map(|_| send_raw(address, b"part")).collect();
    let junk = send_raw(address, &[0xff; 4000]);
    join(&mut client(&[address]), &mut server);
    let (evicted, kept) = stalled.split_at(stalled.len() - MAX_UNAUTHENTICATED);
    until(|| evicted.iter().chain([&junk]).all(is_closed).then_some(()));
    assert!(!kept.iter().any(is_closed));
    assert!(server.deadline().unwrap() <= Instant::now() + HANDSHAKE_TIMEOUT);
}

#[test]
fn peers_beyond_the_limit_wait_in_the_backlog() {
    let (address, mut server) = server(KEY);
    let streams = (0..=MAX_UNCONFIRMED).map(|index| send_raw(address, &hello([index as u8; 16])));
    let mut streams: Vec<_> = streams.collect();
    let last = streams.pop().unwrap();
    let mut welcome = |stream: &TcpStream| {
        assert!(accepted(&mut server).is_empty());
        try_read::<32>(stream)
    };
    streams.iter().for_each(|stream| _ = until(|| welcome(stream)));
    assert!(welcome(&last).is_none() && !is_closed(&last) && !streams.iter().any(is_closed));
    streams.pop();
    until(|| welcome(&last));
}

#[test]
fn frames_sent_early_arrive_whole_and_an_overlong_one_is_an_error() {
    let (address, mut server) = server(KEY);
    let (near, far) = join(&mut client(&[address]), &mut server);
    let [mut sender, mut receiver] = [FramedStream::default(), FramedStream::default()];
    let sent = [vec![], vec![1; 8 << 20], vec![2]];
    sent.iter().for_each(|frame| sender.send(frame));
    assert!(!sender.is_flushed());
    sender.open(near);
    receiver.open(far);
    let mut frames = Vec::new();
    until(|| {
        sender.flush();
        while receiver.receive(8 << 20, &mut frames).unwrap() {}
        (frames.len() == sent.len()).then_some(())
    });
    assert!(frames == sent && sender.is_flushed());
    sender.send(&[3; 5]);
    assert_eq!(until(|| receiver.receive(4, &mut frames).err()).kind(), ErrorKind::InvalidData);
}
