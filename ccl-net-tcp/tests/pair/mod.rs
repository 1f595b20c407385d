//! Two ranks on loopback, driven by one thread.

// Each test program uses a part of this.
#![allow(dead_code)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl_core::transport::{Identity, LinkId, Transport};
use ccl_core::{Result, Signature};
use ccl_net_tcp::{Interface, TcpTransport};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const HOST: usize = 16;
const ENDPOINT: usize = 24;

pub fn identity(rank: usize, secret: u8) -> Identity {
    Identity::new(rank, 2, [0; HOST], [secret; 16])
}

pub fn open(rank: usize, secret: u8) -> Result<TcpTransport> {
    TcpTransport::new(&identity(rank, secret), &[Interface::new("lo", LOOPBACK, 8)])
}

/// Where `transport` listens.
pub fn listener_of(transport: &TcpTransport) -> SocketAddr {
    let address = transport.address();
    let ip = Ipv6Addr::from(*address[HOST..].first_chunk::<16>().unwrap()).to_canonical();
    SocketAddr::new(ip, u16::from_le_bytes(*address[HOST + 16..].first_chunk().unwrap()))
}

/// An address like that of `transport`, with these ports in order of preference.
pub fn address_with(transport: &TcpTransport, ports: &[u16]) -> Vec<u8> {
    let address = transport.address();
    let (host, endpoint) = address.split_at(HOST);
    let moved =
        |port: &u16| [&endpoint[..16], &port.to_le_bytes(), &endpoint[18..ENDPOINT]].concat();
    host.iter().copied().chain(ports.iter().flat_map(moved)).collect()
}

pub fn until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !done() {
        assert!(Instant::now() < deadline, "it never happened");
        sleep(Duration::from_micros(100));
    }
}

/// Sends an empty message, if there is room.
pub fn send(transport: &mut TcpTransport, link: LinkId) -> Result<bool> {
    let Some(slot) = transport.reserve(link, 0)? else { return Ok(false) };
    // SAFETY: the slot was reserved for this length.
    unsafe { transport.send(link, Signature::default(), slot.as_ptr(), 0) }.map(|()| true)
}

pub fn receive(transport: &mut TcpTransport, link: LinkId) -> Result<bool> {
    transport.progress()?;
    // SAFETY: there is no target.
    let arrived = unsafe { transport.receive(link, None) }?.is_some();
    if arrived {
        transport.release(link)?;
    }
    Ok(arrived)
}

/// Passes a message from `from` to `to` on links that have been connected.
pub fn pass(from: (&mut TcpTransport, LinkId), to: (&mut TcpTransport, LinkId)) {
    assert!(send(from.0, from.1).unwrap());
    until(|| {
        from.0.progress().unwrap();
        receive(to.0, to.1).unwrap()
    });
}

/// Connects both ends of a link and passes a message over it.
pub fn join(low: &mut TcpTransport, high: &mut TcpTransport, channel: u8) -> [LinkId; 2] {
    let near = low.connect(1, channel, &high.address()).unwrap();
    let far = high.connect(0, channel, &low.address()).unwrap();
    pass((low, near), (high, far));
    [near, far]
}
