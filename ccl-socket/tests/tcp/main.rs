//! The shared TCP layer. Every socket here is on loopback and belongs to the test.

mod connections;
mod links;

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::socket::{Backlog, listen};

const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;

fn until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        sleep(Duration::from_micros(200));
    }
}

/// A listener that says nothing.
fn plain_listener() -> (SocketAddr, TcpListener) {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    (listener.local_addr().unwrap(), listener)
}

/// A port that refuses connections for as long as the sockets are kept.
fn closed_port() -> (SocketAddr, impl Sized) {
    let (address, listener) = plain_listener();
    let stream = TcpStream::connect(address).unwrap();
    (stream.local_addr().unwrap(), (listener, stream))
}

/// A port that drops packets, because its backlog is full.
fn black_hole(ip: Ipv4Addr) -> (SocketAddr, impl Sized) {
    let listener = TcpListener::bind((ip, 0)).unwrap();
    listen(&listener, Backlog::new(0).unwrap()).unwrap();
    let address = listener.local_addr().unwrap();
    (address, (TcpStream::connect(address).unwrap(), listener))
}

fn send_raw(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(bytes).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

/// The next `LEN` bytes of a non-blocking stream, once all have come.
fn try_read<const LEN: usize>(mut stream: &TcpStream) -> Option<[u8; LEN]> {
    let mut bytes = [0; LEN];
    stream.peek(&mut bytes).ok().filter(|len| *len == LEN)?;
    stream.read_exact(&mut bytes).ok().map(|()| bytes)
}

/// Also asserts that the other end has sent nothing.
fn is_closed(mut stream: &TcpStream) -> bool {
    match stream.read(&mut [0]) {
        Ok(len) => assert_eq!(len, 0),
        Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
        Err(_) => {}
    }
    true
}

#[track_caller]
fn assert_joined(near: &TcpStream, far: &TcpStream) {
    assert_eq!(near.local_addr().unwrap(), far.peer_addr().unwrap());
    // No byte of the handshake is left over for the owner to read.
    for (mut from, to) in [(near, far), (far, near)] {
        from.write_all(b"data").unwrap();
        assert_eq!(&until(|| try_read(to)), b"data");
    }
}
