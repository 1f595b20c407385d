//! The variables that tell a rank its place in the job.

use std::env;
use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;

const LOOPBACK_ONLY: &str = "=lo";

pub struct Environment {
    ranks: usize,
    root: OsString,
    /// The host and port of PyTorch's `env://`.
    master: Option<(OsString, OsString)>,
}

impl Environment {
    /// For ranks that are this program, and meet through a file in `folder`.
    pub fn private(ranks: usize, folder: &Path) -> Self {
        let mut root = OsString::from("file:");
        root.push(folder.join("root"));
        Self { ranks, root, master: None }
    }

    /// For a user's program. It keeps a master that the user has chosen, and with `keeps_root` a root.
    pub fn for_user(ranks: usize, folder: &Path, keeps_root: bool) -> Self {
        let private = Self::private(ranks, folder);
        // Intel's oneAPI sets the variable to a folder.
        let is_root = |root: &OsString| {
            keeps_root && root.as_encoded_bytes().contains(&b':') && !Path::new(root).is_absolute()
        };
        let host = chosen("MASTER_ADDR").unwrap_or_else(|| "127.0.0.1".into());
        let master = chosen("MASTER_PORT").or_else(free_port).map(|port| (host, port));
        Self { root: chosen("CCL_ROOT").filter(is_root).unwrap_or(private.root), master, ranks }
    }

    pub fn apply(&self, command: &mut Command, rank: usize) {
        let (rank, size) = (rank.to_string(), self.ranks.to_string());
        command.env("CCL_ROOT", &self.root).env("CCL_RUN_ROOT", &self.root);
        command.env("CCL_RANK", &rank).env("CCL_LOCAL_RANK", &rank).env("CCL_WORLD_SIZE", &size);
        command.env("NCCL_SOCKET_IFNAME", LOOPBACK_ONLY).env_remove("CCL_RUN_PROGRESS");
        if let Some((host, port)) = &self.master {
            command.env("MASTER_ADDR", host).env("MASTER_PORT", port);
            command.env("RANK", &rank).env("LOCAL_RANK", &rank);
            command.env("WORLD_SIZE", &size).env("LOCAL_WORLD_SIZE", &size);
            command.env_remove("TORCHELASTIC_USE_AGENT_STORE");
        }
    }

    /// What a replacement needs that is started by hand.
    pub fn describe(&self) -> String {
        let (root, size) = (self.root.display(), self.ranks);
        format!("CCL_ROOT={root} CCL_WORLD_SIZE={size} NCCL_SOCKET_IFNAME={LOOPBACK_ONLY}")
    }
}

/// A variable that the user has set. Inside a rank of another job, it is that job's.
fn chosen(name: &str) -> Option<OsString> {
    let value = |name| env::var_os(name).filter(|value| !value.is_empty());
    value(name).filter(|_| value("CCL_RANK").or(value("RANK")).is_none())
}

fn free_port() -> Option<OsString> {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?.local_addr().ok()?;
    Some(address.port().to_string().into())
}
