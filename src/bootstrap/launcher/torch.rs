//! `torchrun`, whose agent holds `MASTER_PORT` and serves a key-value store there.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use ccl_core::Result;

use super::{Store, unset};
use crate::settings::Variables;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const DELETE: u8 = 8;
const MAGIC: u32 = 0x3C85_F7CE;
const LONGEST_VALUE: u64 = 4096;

pub(super) fn has_store(variables: Variables) -> bool {
    variables.flag("TORCHELASTIC_USE_AGENT_STORE") == Ok(true)
}

/// With no agent, `MASTER_PORT` is left for the store that PyTorch's rank 0 may open.
pub(super) fn spare_address(variables: Variables) -> Result<String> {
    let (host, port) = master(variables)?;
    let port = port.checked_add(1).unwrap_or(port - 1);
    Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}

fn master(variables: Variables) -> Result<(String, u16)> {
    let host = variables.text("MASTER_ADDR").ok_or_else(|| unset("MASTER_ADDR"))?;
    let port = |text: &str| text.parse().ok().filter(|port| *port > 0);
    let port = variables.parse("MASTER_PORT", "a port from 1 to 65535", port)?;
    Ok((host.trim_matches(['[', ']']).into(), port.ok_or_else(|| unset("MASTER_PORT"))?))
}

pub(super) struct Agent {
    address: (String, u16),
    size: usize,
    /// The store outlives a restart of the workers.
    attempt: String,
}

impl Agent {
    pub fn new(variables: Variables, size: usize) -> Result<Self> {
        let attempt = variables.text("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
        Ok(Self { address: master(variables)?, size, attempt })
    }
}

impl Store for Agent {
    fn name(&self) -> &'static str {
        "torchrun's store"
    }

    /// Each rank has a copy of its own to remove, so that the secret does not stay in the store.
    fn broadcast(&mut self, key: &str, rank: usize, offer: Option<&str>) -> io::Result<String> {
        let key_of = |rank| counted(&format!("/{key}/{}/{rank}", self.attempt));
        let mut request = [&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat();
        if let Some(value) = offer.map(counted) {
            (0..self.size).for_each(|to| request.extend([&[SET], &*key_of(to), &value].concat()));
        }
        let key = key_of(rank);
        request.extend([&[WAIT][..], &1_u64.to_ne_bytes(), &key].concat());
        let mut store = TcpStream::connect(&self.address)?;
        let mut call = |request: &[u8], reply_len: u64| {
            let mut reply = vec![0; reply_len.min(LONGEST_VALUE) as usize];
            store.write_all(request).and_then(|()| store.read_exact(&mut reply)).map(|()| reply)
        };
        call(&request, 1)?;
        let len = call(&[&[GET], &*key].concat(), 8)?.try_into().map_or(0, u64::from_ne_bytes);
        let value = call(&[], len)?;
        call(&[&[DELETE], &*key].concat(), 8)?;
        String::from_utf8(value).map_err(io::Error::other)
    }
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}
