//! A client of PyTorch's `TCPStore`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind};
use ccl_socket::tcp::ConnectError;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const DELETE: u8 = 8;
const MAGIC: u32 = 0x3C85_F7CE;
const LONGEST_VALUE: u64 = 4096;
/// The limit on one attempt to connect, and the pause between attempts.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(250);

pub(super) struct TcpStore(TcpStream);

impl TcpStore {
    /// Tries until shortly before `deadline`, so that the caller still hears why that has failed.
    pub fn connect((host, port): &(String, u16), deadline: Instant) -> io::Result<Self> {
        loop {
            let left = || deadline.saturating_duration_since(Instant::now() + PAUSE);
            let (cause, remedy) = match (&**host, *port).to_socket_addrs() {
                Err(cause) => (
                    format!("MASTER_ADDR is {host:?}, which does not resolve: {cause}"),
                    "check the name and this host's name service, or raise CCL_SETUP_TIMEOUT",
                ),
                Ok(addresses) => match connect_to_any(addresses.collect(), left()) {
                    Ok(stream) => return Self::start(stream),
                    Err(tried) => (tried.to_string(), tried.obstacle().remedy()),
                },
            };
            if left() <= PAUSE {
                let problem = format_args!("torchrun's store cannot be reached ({cause})");
                return Err(io::Error::other(Error::new(ErrorKind::Timeout, problem, remedy)));
            }
            thread::sleep(PAUSE);
        }
    }

    fn start(mut stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(Self(stream))
    }

    pub fn set(&mut self, key: &str, value: &str) -> io::Result<()> {
        self.0.write_all(&[&[SET], &*counted(key), &counted(value)].concat())
    }

    /// Adds to a counter that starts at 0, and gives the sum.
    pub fn add(&mut self, key: &str, amount: i64) -> io::Result<i64> {
        self.call(&[&[ADD], &*counted(key), &amount.to_ne_bytes()].concat()).map(i64::from_ne_bytes)
    }

    pub fn wait_and_get(&mut self, key: &str) -> io::Result<String> {
        self.call::<1>(&[&[WAIT][..], &1_u64.to_ne_bytes(), &counted(key)].concat())?;
        let len = u64::from_ne_bytes(self.call(&[&[GET], &*counted(key)].concat())?);
        let mut value = vec![0; len.min(LONGEST_VALUE) as usize];
        self.0.read_exact(&mut value)?;
        String::from_utf8(value).map_err(io::Error::other)
    }

    pub fn delete(&mut self, key: &str) -> io::Result<()> {
        self.call::<8>(&[&[DELETE], &*counted(key)].concat()).map(drop)
    }

    fn call<const LEN: usize>(&mut self, request: &[u8]) -> io::Result<[u8; LEN]> {
        let mut reply = [0; LEN];
        self.0.write_all(request).and_then(|()| self.0.read_exact(&mut reply)).map(|()| reply)
    }
}

fn connect_to_any(addresses: Vec<SocketAddr>, limit: Duration) -> Result<TcpStream, ConnectError> {
    let share = limit / addresses.len().max(1) as u32;
    let mut tried = ConnectError::default();
    for address in addresses {
        match TcpStream::connect_timeout(&address, share.clamp(PAUSE / 4, ATTEMPT_TIMEOUT)) {
            Ok(stream) => return Ok(stream),
            Err(cause) => tried.add(address, &cause),
        }
    }
    Err(tried)
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}
