//! The ways to say where the root is, and hosting a root at each.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ccl_core::control::Table;
use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::system_error;
use ccl_socket::tcp::{Key, random};
use nix::libc::EMFILE;

use super::server::Root;
use super::unique_id::UniqueId;
use crate::bootstrap::net::{Contact, MAX_ADDRESSES, local_addresses};
use crate::sys::lock;
use crate::{IpFamily, Settings};

/// How ranks find the root.
#[derive(Clone, Debug)]
pub enum RootLocation {
    Ids(Vec<UniqueId>),
    /// An id whose root closes once no rank of this process can need it.
    Own(Arc<HostedRoot>, UniqueId),
    /// Rank 0 listens at `host:port`. Ranks with different tags never join one job.
    Address {
        address: String,
        source: &'static str,
        tag: String,
    },
    /// Rank 0 writes an id there.
    File(PathBuf),
    /// There is no root.
    Exchange(UserExchange),
}

type AllGather = Box<dyn FnOnce(&[u8]) -> Result<Table> + Send>;

/// An all-gather that the application supplies, for one use.
#[derive(Clone)]
pub struct UserExchange(Arc<Mutex<Option<AllGather>>>);

impl UserExchange {
    pub fn new(all_gather: impl FnOnce(&[u8]) -> Result<Table> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(all_gather)))))
    }

    pub fn take(&self) -> Result<AllGather> {
        lock(&self.0).take().ok_or_else(|| {
            Error::invalid("one exchange was given to several ranks", "give each rank its own")
        })
    }
}

impl std::fmt::Debug for UserExchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

/// A root that this process runs for as long as it is setting up.
pub struct HostedRoot {
    pub root: Arc<Root>,
    contact: Contact,
    /// The file that holds the root's id.
    file: Option<(PathBuf, UniqueId)>,
}

impl HostedRoot {
    pub fn with_id(settings: &Settings) -> Result<(Self, UniqueId)> {
        let (id, root) = UniqueId::open(settings)?;
        Ok((Self { root, contact: id.unpack()?.1, file: None }, id))
    }

    pub fn contact(&self) -> Contact {
        self.contact.clone()
    }

    /// Listens at a fixed address, or gives `None` if something else does.
    ///
    /// A host's own name often resolves to a loopback address on that host alone, and there may
    /// be NAT in between. It therefore listens on the job's interfaces too.
    pub fn at(contact: &Contact, settings: &Settings) -> Result<Option<Self>> {
        let mut addresses = contact.addresses.clone();
        for local in local_addresses(settings)? {
            let address = SocketAddr::new(local.ip, addresses[0].port());
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        match Root::open(Key(contact.token), &addresses, settings.setup_timeout())? {
            Ok((root, addresses)) => {
                Ok(Some(Self { root, contact: Contact { addresses, ..*contact }, file: None }))
            }
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(cause) => Err(system_error(format_args!("listen on {}", addresses[0]), cause)),
        }
    }

    /// Puts a new root's id in a file that only this user can read, or gives `None` if the file
    /// exists. A hard link makes it appear atomically and for one writer only, on NFS too.
    pub fn in_file(path: &Path, settings: &Settings) -> Result<Option<Self>> {
        let (mut hosted, id) = Self::with_id(settings)?;
        let mut draft = path.as_os_str().to_owned();
        draft.push(format!(".{:032x}", u128::from_ne_bytes(random()?)));
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft);
        let written = file.and_then(|mut file| writeln!(file, "{}", id.to_hex()));
        let linked = written.and_then(|()| fs::hard_link(&draft, path));
        _ = fs::remove_file(&draft);
        match linked {
            Ok(()) => hosted.file = Some((path.into(), id)),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            Err(cause) => return Err(failed_file(path, cause)),
        }
        Ok(Some(hosted))
    }
}

impl std::fmt::Debug for HostedRoot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("HostedRoot").field(&self.contact.addresses).finish()
    }
}

impl Drop for HostedRoot {
    fn drop(&mut self) {
        if let Some((path, id)) = &self.file {
            remove_id(path, *id);
        }
        self.root.close();
    }
}

/// The id in a rendezvous file, or `None` if there is no file yet.
pub fn read_id(path: &Path) -> Result<Option<UniqueId>> {
    let mut text = Vec::new();
    let limit = 4 * UniqueId::BYTES as u64;
    match fs::File::open(path).and_then(|file| file.take(limit).read_to_end(&mut text)) {
        Ok(_) => UniqueId::from_hex(&String::from_utf8_lossy(&text))
            .map(Some)
            .ok_or_else(|| unusable_file(path, "it exists, and ccl did not write it")),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) if cause.kind() == io::ErrorKind::StaleNetworkFileHandle => Ok(None),
        Err(cause) => Err(failed_file(path, cause)),
    }
}

/// Removes a rendezvous file if it still holds `id`.
pub fn remove_id(path: &Path, id: UniqueId) {
    if read_id(path) == Ok(Some(id)) {
        _ = fs::remove_file(path);
    }
}

fn failed_file(path: &Path, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(EMFILE) => system_error(format_args!("open {}", path.display()), cause),
        _ => unusable_file(path, cause),
    }
}

fn unusable_file(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        format_args!("cannot meet through {}: {cause}", path.display()),
        "name a file that does not exist yet, in a folder that all ranks share and rank 0 can write",
    )
}

/// Resolves `host:port`, which came from the setting `source`.
pub fn fixed_contact(
    address: &str,
    source: &str,
    tag: &str,
    settings: &Settings,
) -> Result<Contact> {
    let bad = |cause: &dyn std::fmt::Display| {
        let problem = format_args!("{source} is {address:?}: {cause}");
        let remedy = "give rank 0's host:port, ipv4:port or [ipv6]:port";
        Error::new(ErrorKind::InvalidSetting, problem, remedy)
    };
    let mut addresses: Vec<_> = address.to_socket_addrs().map_err(|cause| bad(&cause))?.collect();
    if addresses.iter().all(|address| address.port() == 0) {
        return Err(bad(&"the other ranks cannot know a port that the system picks"));
    }
    addresses.sort_by_key(|address| address.is_ipv6() != (settings.family == Some(IpFamily::V6)));
    addresses.truncate(MAX_ADDRESSES);
    let secret = settings.secret.as_ref().map_or(&[][..], |secret| &secret.0);
    Ok(Contact { token: Key::PUBLIC.derive("address", &[secret, tag.as_bytes()]).0, addresses })
}

/// Whether `host:port` is literally a loopback address, so that the whole job is on this host.
pub fn is_loopback(address: &str) -> bool {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
