//! Makes set-up fail when ranks differ in a setting that they must share.

use std::hash::Hasher;

use ccl_core::{Error, ErrorKind, Exchange, Result};
use siphasher::sip::SipHasher13;

use super::Settings;
use super::order::Pin;

/// A longer value is sent, and shown, as its digest.
const MAX_QUOTED_BYTES: usize = 60;

impl Settings {
    /// The settings that all ranks must share. Equal values have equal text.
    fn shared(&self) -> Vec<(&'static str, String)> {
        let order = match self.algorithms.pin {
            Pin::None => "",
            Pin::Tree => "the tree",
            Pin::TreeOnOneChannel => "the tree on one channel",
        };
        vec![
            ("CCL_DEVICE", if self.host_device { "cpu" } else { "cuda" }.into()),
            // A rank sends heartbeats often enough for its own limit only.
            ("CCL_PEER_TIMEOUT", self.peer_timeout.as_secs_f64().to_string()),
            ("CCL_REPRODUCIBLE", u8::from(self.reproducible).to_string()),
            ("CCL_ALGO", self.algorithms.to_string()),
            ("the order that NCCL_ALGO and NCCL_MAX_NCHANNELS ask for", order.into()),
            ("the [tuning] of CCL_CONFIG", format!("{:?}", self.tuning)),
            ("NCCL_PROTO", self.protocols.to_string()),
        ]
    }

    /// These settings with the lowest `max_ctas` of any rank. All ranks call this together.
    pub(crate) fn with_common_blocks(&self, exchange: &mut dyn Exchange) -> Result<Self> {
        let mine = self.max_ctas.map(|blocks| u8::try_from(blocks).unwrap_or(u8::MAX));
        let lowest = exchange.all_gather(mine.as_slice())?.into_iter().flatten().min();
        Ok(Self { max_ctas: lowest.map(u32::from), ..self.clone() })
    }

    /// All ranks call this together, and all get the same error. Where they agree, it costs one
    /// all-gather of eight bytes.
    pub(crate) fn agree(&self, exchange: &mut dyn Exchange) -> Result<()> {
        let shared = self.shared();
        let values: Vec<_> = shared.iter().map(|(_, value)| shorten(value)).collect();
        let mine = values.join("\n");
        let digests = exchange.all_gather(&digest(&mine).to_le_bytes())?;
        let Some(peer) = digests.iter().position(|theirs| *theirs != digests[0]) else {
            return Ok(());
        };

        let is_quoted = [0, peer].contains(&exchange.rank());
        let all = exchange.all_gather(if is_quoted { mine.as_bytes() } else { &[] })?;
        let [first, other] = [0, peer].map(|rank| String::from_utf8_lossy(&all[rank]));
        let mut pairs = shared.iter().zip(first.split('\n').zip(other.split('\n')));
        let Some(((name, _), (first, other))) = pairs.find(|(_, (a, b))| a != b) else {
            return Err(Error::garbled(peer, "a list of settings"));
        };
        let (first, other) = (shorten(first), shorten(other));
        let problem = format_args!("{name} is {first} on rank 0, but {other} on rank {peer}");
        let remedy = "give all ranks the same value; `ccl info` shows where each one comes from";
        Err(Error::new(ErrorKind::InvalidSetting, problem, remedy).with_peer(peer))
    }
}

fn shorten(value: &str) -> String {
    if value.is_empty() {
        "unset".into()
    } else if value.len() > MAX_QUOTED_BYTES || value.contains(char::is_control) {
        format!("a value with the digest {:016x}", digest(value))
    } else {
        value.into()
    }
}

fn digest(text: &str) -> u64 {
    let mut hasher = SipHasher13::new();
    hasher.write(text.as_bytes());
    hasher.finish()
}
