//! `torchrun`, whose agent holds `MASTER_PORT` and serves a key-value store there.

use std::time::{Duration, Instant};
use std::{io, thread};

use ccl_core::Result;
use ccl_socket::tcp::Key;

use super::tcp_store::TcpStore;
use super::{Store, derived_port, is_allowed, unset};
use crate::Settings;
use crate::settings::Variables;

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub(super) fn has_store(variables: Variables) -> bool {
    variables.flag("TORCHELASTIC_USE_AGENT_STORE") == Ok(true)
}

/// With no agent, `MASTER_PORT` is left for the store that PyTorch's rank 0 may open.
pub(super) fn spare_address(
    variables: Variables,
    tag: &str,
    settings: &Settings,
) -> Result<String> {
    let (host, store) = master(variables)?;
    let next = store.checked_add(1).unwrap_or(store - 1);
    let others = [derived_port(tag, settings), store - 1];
    let is_spare = |&port: &u16| port != store && is_allowed(port, settings);
    let port = [next].into_iter().chain(others).find(is_spare).unwrap_or(others[0]);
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
    deadline: Instant,
}

impl Agent {
    pub fn new(variables: Variables, size: usize, deadline: Instant) -> Result<Self> {
        Ok(Self { address: master(variables)?, size, deadline })
    }
}

/// The store outlives a restart of the workers, and each agent counts restarts by itself, so no
/// variable tells this attempt's keys from an earlier one's. Each rank therefore takes a ticket,
/// which no rank has had before, and rank 0 answers the tickets that have been taken.
impl Store for Agent {
    fn name(&self) -> &'static str {
        "torchrun's store"
    }

    fn broadcast(&mut self, key: &str, offer: Option<&str>) -> io::Result<String> {
        let mut store = TcpStore::connect(&self.address, self.deadline)?;
        let Some(offer) = offer else { return fetch(&mut store, key) };
        let (key, value) = (key.to_owned(), offer.to_owned());
        let (others, deadline) = (self.size as i64 - 1, self.deadline);
        // Rank 0 goes on to its root meanwhile, which can name the ranks that never come.
        let serve = move || {
            let served = serve(&mut store, &key, &value, others, deadline);
            served.inspect_err(|cause| log::warn!("torchrun's store has failed: {cause}"))
        };
        thread::Builder::new().name("ccl-launcher".into()).spawn(serve)?;
        Ok(offer.into())
    }
}

/// Each rank removes its answer, so that the secret does not stay in the store.
fn fetch(store: &mut TcpStore, key: &str) -> io::Result<String> {
    let answer = answer_key(key, store.add(&tickets_key(key), 1)?);
    let value = store.wait_and_get(&answer)?;
    store.delete(&answer)?;
    store.add(&receipts_key(key, &value), 1)?;
    Ok(value)
}

/// Answers tickets until all `others` have the value.
fn serve(
    store: &mut TcpStore,
    key: &str,
    value: &str,
    others: i64,
    deadline: Instant,
) -> io::Result<()> {
    // The ranks that are waiting hold the latest tickets. Some of those may be of ranks that died.
    let first = store.add(&tickets_key(key), 0)?.saturating_sub(others).max(0);
    let (mut answered, mut pause) = (first, Duration::from_millis(1));
    loop {
        let taken = store.add(&tickets_key(key), 0)?.min(answered.saturating_add(others));
        if store.add(&receipts_key(key, value), 0)? >= others || Instant::now() >= deadline {
            break;
        }
        (answered..taken).try_for_each(|ticket| store.set(&answer_key(key, ticket + 1), value))?;
        answered = answered.max(taken);
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    (first..answered).try_for_each(|ticket| store.delete(&answer_key(key, ticket + 1)))
}

fn tickets_key(key: &str) -> String {
    format!("/{key}/tickets")
}

fn answer_key(key: &str, ticket: i64) -> String {
    format!("/{key}/answers/{ticket}")
}

fn receipts_key(key: &str, value: &str) -> String {
    format!("/{key}/receipts/{:x}", u128::from_le_bytes(Key::PUBLIC.derive("receipts", &[value]).0))
}

#[cfg(test)]
mod tests;
