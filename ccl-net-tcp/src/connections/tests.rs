use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use super::*;

/// Adds a connection on which the peer has sent `bytes` from `start`, and returns the peer's end.
fn add(connections: &mut Connections, start: Option<u64>, bytes: &[u8]) -> TcpStream {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let start_bytes = start.iter().flat_map(|start| start.to_le_bytes());
    let sent = Vec::from_iter(start_bytes.chain(bytes.iter().copied()));
    theirs.write_all(&sent).unwrap();
    let ours = listener.accept().unwrap().0;
    while ours.peek(&mut [0; 64]).unwrap() < sent.len() {}
    ours.set_nonblocking(true).unwrap();
    assert!(connections.add(ours, start.map(|_| 0)));
    theirs
}

/// All that can be read now, and why no more.
fn read_all(connections: &mut Connections) -> (String, ErrorKind) {
    let mut text = Vec::new();
    let ending = connections.read_to_end(&mut text).map_err(|error| error.kind());
    (String::from_utf8(text).unwrap(), ending.err().unwrap_or(ErrorKind::UnexpectedEof))
}

#[test]
fn every_byte_is_read_once_wherever_later_connections_start() {
    let text = b"abcdefgh";
    for (read, second, third) in (0..4 * 6 * 7).map(|it| (it % 4, it / 4 % 6, it / 24)) {
        let (mut connections, third) = (Connections::default(), third.max(second));
        let _first = add(&mut connections, None, &text[..5]);
        connections.read_exact(&mut vec![0; read]).unwrap();
        let _second = add(&mut connections, Some(second as u64), &text[second..6]);
        let _third = add(&mut connections, Some(third as u64), &text[third..]);
        let (rest, ending) = read_all(&mut connections);
        assert_eq!((rest.as_bytes(), ending), (&text[read..], ErrorKind::WouldBlock));
        assert_eq!(connections.list.len(), 1);
    }
}

#[test]
fn bytes_that_come_twice_are_skipped_without_a_read_and_no_others() {
    let text = b"abcdefgh";
    for (read, start) in (0..6 * 6).map(|it| (it % 6, it / 6)) {
        let mut connections = Connections::default();
        let _first = add(&mut connections, None, &text[..5]);
        assert!(!connections.may_repeat());
        connections.read_exact(&mut vec![0; read]).unwrap();
        let _second = add(&mut connections, Some(start as u64), &text[start..]);
        assert_eq!(connections.skip_repeated(), start < read);
        let unread = connections.last().unwrap().peek(&mut [0; 8]).unwrap();
        assert_eq!(unread, text.len() - start.max(read));
        // A read from the old socket may yet go past the new one's start.
        assert_eq!(connections.may_repeat(), read < start);
        assert_eq!(read_all(&mut connections).0.as_bytes(), &text[read..]);
        assert!(!connections.may_repeat());
    }
}

#[test]
fn a_gap_is_an_error() {
    let mut connections = Connections::default();
    let _first = add(&mut connections, None, b"abc");
    let _second = add(&mut connections, Some(4), b"efg");
    assert_eq!(read_all(&mut connections), ("abc".into(), ErrorKind::InvalidData));
}

#[test]
fn only_the_end_of_the_last_connection_is_the_peers_end() {
    let mut connections = Connections::default();
    drop(add(&mut connections, None, b"abc"));
    let mut second = add(&mut connections, Some(3), b"de");
    assert_eq!(read_all(&mut connections), ("abcde".into(), ErrorKind::WouldBlock));
    second.read_exact(&mut [0; 8]).unwrap();
    drop(second);
    let deadline = Instant::now() + Duration::from_secs(20);
    while read_all(&mut connections).1 != ErrorKind::UnexpectedEof {
        assert!(Instant::now() < deadline, "the end never came");
    }
}
