//! Meeting through an all-gather that the embedder supplies, with no root.

use std::fmt;
use std::sync::{Arc, Mutex};

use ccl_core::control::{PROTOCOL_VERSION, Table};
use ccl_core::{Error, ErrorKind, Result};

use super::key::Key;
use super::service::lock;
use super::{Job, Setup};

type AllGather = Box<dyn FnOnce(&[u8]) -> Result<Table> + Send>;

#[derive(Clone)]
pub(crate) struct OwnExchange(Arc<Mutex<Option<AllGather>>>);

impl OwnExchange {
    pub fn new(all_gather: impl FnOnce(&[u8]) -> Result<Table> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(all_gather)))))
    }

    /// Each rank offers a key beside its card, and rank 0's becomes the job's.
    pub(super) fn meet(&self, setup: &Setup, rank: usize, size: usize) -> Result<Job> {
        let all_gather = lock(&self.0).take().ok_or_else(|| {
            Error::invalid("one exchange was given to several ranks", "give each rank its own")
        })?;
        let mut door = setup.door(Key::random()?)?;
        let version = PROTOCOL_VERSION.to_le_bytes();
        let mine = [&version[..], &door.key.0, &door.card].concat();
        let all = all_gather(&mine)?;
        if all.len() != size || all[rank] != mine {
            let problem = format_args!(
                "the exchange did not return {size} entries with this rank's at place {rank}"
            );
            return Err(Error::invalid(problem, "return every rank's bytes, in rank order"));
        }
        let parse = |(peer, entry): (usize, &Vec<u8>)| {
            let parts = entry.strip_prefix(&version).and_then(<[u8]>::split_first_chunk);
            parts.map(|(key, card)| (Key(*key), card.to_vec())).ok_or_else(|| {
                let problem = format_args!("rank {peer} speaks another protocol version");
                let remedy = "use the same release of ccl on every rank, and pass its bytes whole";
                Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer)
            })
        };
        let (keys, cards): (Vec<_>, Table) =
            all.iter().enumerate().map(parse).collect::<Result<_>>()?;
        door.set_key(keys[0]);
        let mut job = setup.start(door, rank, size)?;
        job.form(Some(cards)).map(|()| job)
    }
}

impl fmt::Debug for OwnExchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
