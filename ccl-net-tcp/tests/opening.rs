//! Links open despite wrong addresses and unauthenticated connections, or fail with the reason.

mod pair;

use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;

use ccl_core::ErrorKind;
use ccl_core::transport::Transport;
use ccl_net_tcp::{Interface, TcpTransport};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{Backlog, listen};
use pair::{LOOPBACK, address_with, identity, join, listener_of, open, pass, receive, until};

/// A port that refuses connections for as long as the sockets are kept.
fn closed_port() -> (u16, impl Sized) {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (stream.local_addr().unwrap().port(), (listener, stream))
}

/// A port that drops packets, because its queue of connections is full.
fn black_hole() -> (u16, impl Sized) {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    listen(&listener, Backlog::new(0).unwrap()).unwrap();
    let address = listener.local_addr().unwrap();
    (address.port(), (TcpStream::connect(address).unwrap(), listener))
}

fn send_raw(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(bytes).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn is_dropped(mut stream: &TcpStream) -> bool {
    match stream.read(&mut [0]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() != IoKind::WouldBlock,
    }
}

/// The hello that rank 1 sends for its link number `channel` to rank 0.
fn hello(secret: u8, channel: u8) -> Vec<u8> {
    let (mut rank, recorder) =
        (open(1, secret).unwrap(), TcpListener::bind((LOOPBACK, 0)).unwrap());
    rank.connect(0, channel, &address_with(&rank, &[recorder.local_addr().unwrap().port()]))
        .unwrap();
    let (stream, mut hello) = (recorder.accept().unwrap().0, vec![0; 32]);
    stream.set_nonblocking(true).unwrap();
    until(|| rank.progress().is_ok() && stream.peek(&mut hello).is_ok_and(|len| len == 32));
    hello
}

#[test]
fn wrong_addresses_are_passed_over_by_a_rank_that_sleeps() {
    let (mut client, mut peer) = (open(0, 1).unwrap(), open(1, 1).unwrap());
    let mut other_job = open(1, 2).unwrap();
    let silent = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let ((closed, _closed), (hole, _hole)) = (closed_port(), black_hole());
    let listening = [listener_of(&other_job), silent.local_addr().unwrap(), listener_of(&peer)]
        .map(|it| it.port());
    let address = address_with(&peer, &[[closed, hole].as_slice(), &listening].concat());
    let link = client.connect(1, 0, &address).unwrap();
    pair::send(&mut client, link).unwrap();
    loop {
        let descriptors = [&mut client, &mut peer, &mut other_job].map(|it| it.arm().unwrap());
        if client.flush(link).unwrap() {
            break;
        }
        [&mut client, &mut peer, &mut other_job].into_iter().for_each(|it| it.progress().unwrap());
        // SAFETY: the transports keep their descriptors open.
        let watch = |fd: Option<i32>| unsafe { BorrowedFd::borrow_raw(fd.unwrap()) };
        let mut watched = descriptors.map(|fd| PollFd::new(watch(fd), PollFlags::POLLIN));
        assert_ne!(poll(&mut watched, 20_000u16), Ok(0), "nothing woke the client");
    }
    let link = peer.connect(0, 0, &client.address()).unwrap();
    until(|| receive(&mut peer, link).unwrap());
}

#[test]
fn one_direction_that_works_is_enough() {
    let (hole, _hole) = black_hole();
    for blocked in [0, 1] {
        let mut ranks = [open(0, 1).unwrap(), open(1, 1).unwrap()];
        let mut addresses = ranks.each_ref().map(Transport::address);
        addresses[blocked] = address_with(&ranks[blocked], &[hole]);
        let links =
            [0, 1].map(|rank| ranks[rank].connect(1 - rank, 0, &addresses[1 - rank]).unwrap());
        let [low, high] = &mut ranks;
        pass((low, links[0]), (high, links[1]));
    }
}

#[test]
fn an_unreachable_peer_is_named_with_each_address_that_was_tried() {
    let mut rank = open(0, 1).unwrap();
    let ((first, _first), (second, _second)) = (closed_port(), closed_port());
    let link = rank.connect(1, 0, &address_with(&rank, &[first, second])).unwrap();
    until(|| receive(&mut rank, link).is_err());
    let error = receive(&mut rank, link).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)));
    for port in [first, second] {
        assert!(
            error.problem().contains(&format!("127.0.0.1:{port}: Connection refused")),
            "{error}"
        );
    }
}

#[test]
fn no_usable_interface_is_an_error() {
    let error = TcpTransport::new(&identity(0, 1), &[]).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let unscoped = Interface::new("lo", "fe80::1".parse().unwrap(), 64);
    let error = TcpTransport::new(&identity(0, 1), &[unscoped]).err().unwrap();
    assert!(error.problem().contains("fe80::1 of lo"), "{error}");
}

#[test]
fn unauthenticated_connections_are_dropped_and_hold_up_no_link() {
    let (mut low, mut high) = (open(0, 1).unwrap(), open(1, 1).unwrap());
    let flood =
        |bytes: &[u8], count| (0..count).map(|_| send_raw(listener_of(&low), bytes)).collect();
    let _silent: Vec<_> = flood(b"", 100);
    let stalling: Vec<_> = flood(b"ccl", 100);
    let junk =
        [b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".as_slice(), &[0xff; 4000], &hello(2, 0)];
    let junk = junk.map(|bytes| send_raw(listener_of(&low), bytes));
    join(&mut low, &mut high, 0);
    let replay = send_raw(listener_of(&low), &hello(1, 0));
    until(|| {
        low.progress().unwrap();
        let kept = stalling.iter().filter(|stream| !is_dropped(stream)).count();
        kept <= 16 && junk.iter().all(is_dropped) && is_dropped(&replay)
    });
    join(&mut low, &mut high, 1);
}

#[test]
fn a_peer_that_announces_a_huge_message_is_named() {
    let mut rank = open(0, 1).unwrap();
    let _peer = send_raw(listener_of(&rank), &[hello(1, 0), vec![0xff; 24]].concat());
    let (hole, _hole) = black_hole();
    let link = rank.connect(1, 0, &address_with(&rank, &[hole])).unwrap();
    until(|| receive(&mut rank, link).is_err());
    let error = receive(&mut rank, link).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::Protocol, Some(1)));
}
