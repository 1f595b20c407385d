//! Rendezvous through an all-gather that the application supplies, with no root.

use ccl_core::control::{PROTOCOL_VERSION, Table};
use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::tcp::Key;

use crate::bootstrap::job::{Job, Setup};
use crate::bootstrap::root::UserExchange;

/// Each rank offers a key with its peer info, and rank 0's becomes the job's.
pub(super) fn join(
    exchange: &UserExchange,
    setup: &Setup,
    rank: usize,
    size: usize,
) -> Result<Job> {
    let all_gather = exchange.take()?;
    let mut listener = setup.listen(Key::random()?)?;
    let version = PROTOCOL_VERSION.to_le_bytes();
    let mine = [&version[..], &listener.key.0, &listener.peer_info].concat();
    let all = all_gather(&mine)?;
    if all.len() != size || all[rank] != mine {
        let problem = format_args!(
            "the exchange did not return {size} entries with this rank's at place {rank}"
        );
        return Err(Error::invalid(problem, "return every rank's bytes, in rank order"));
    }
    let parse = |(peer, entry): (usize, &Vec<u8>)| {
        let parts = entry.strip_prefix(&version).and_then(<[u8]>::split_first_chunk);
        parts.map(|(key, peer_info)| (Key(*key), peer_info.to_vec())).ok_or_else(|| {
            let problem = format_args!("rank {peer} speaks another protocol version");
            let remedy = "use the same release of ccl on every rank, and pass its bytes whole";
            Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer)
        })
    };
    let (keys, peer_infos): (Vec<_>, Table) =
        all.iter().enumerate().map(parse).collect::<Result<_>>()?;
    listener.set_key(keys[0]);
    let mut job = Job::start(setup.clone(), listener, rank, size)?;
    job.form(Some(peer_infos)).map(|()| job)
}
