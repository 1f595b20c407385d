//! A root that this process runs for as long as it is setting up, or is in an elastic job.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use ccl_core::Result;
use ccl_socket::system_error;
use ccl_socket::tcp::Key;

use super::file;
use super::server::Root;
use crate::Settings;
use crate::bootstrap::net::{Addresses, Contact, MAX_LISTED};

pub struct HostedRoot {
    pub root: Arc<Root>,
    pub contact: Contact,
    /// The file that holds the contact.
    file: Option<PathBuf>,
}

impl HostedRoot {
    /// Listens on up to `count` addresses, with a new secret.
    pub fn open(settings: &Settings, count: usize) -> Result<Self> {
        let (root, contact) = Root::open_anywhere(settings, count)?;
        Ok(Self { root, contact, file: None })
    }

    /// Listens at a fixed address, or gives `None` if something else does.
    ///
    /// A host's own name often resolves to a loopback address on that host alone, and there may
    /// be NAT in between. It therefore listens on the job's interfaces too.
    pub fn at(contact: &Contact, own: &Addresses, settings: &Settings) -> Result<Option<Self>> {
        let mut addresses = contact.addresses.clone();
        for ip in own.best(MAX_LISTED) {
            let address = SocketAddr::new(ip, addresses[0].port());
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        match Root::open(Key(contact.token), &addresses, settings)? {
            Ok((root, addresses)) => {
                Ok(Some(Self { root, contact: Contact { addresses, ..*contact }, file: None }))
            }
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(cause) => Err(system_error(format_args!("listen on {}", addresses[0]), cause)),
        }
    }

    /// Puts a new root's contact in a file, or gives `None` if the file exists.
    pub fn in_file(path: &Path, settings: &Settings) -> Result<Option<Self>> {
        let mut hosted = Self::open(settings, MAX_LISTED)?;
        hosted.file = file::create(path, &hosted.contact)?.then(|| path.into());
        Ok(hosted.file.is_some().then_some(hosted))
    }

    /// False once its file no longer leads to it. Two processes that replace a stale file at the
    /// same time can cause that.
    pub fn is_current(&self) -> bool {
        !self.file.as_ref().is_some_and(|path| file::has_lost(path, &self.contact))
    }
}

impl fmt::Debug for HostedRoot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostedRoot").field(&self.contact).finish()
    }
}

impl Drop for HostedRoot {
    fn drop(&mut self) {
        self.file.iter().for_each(|path| file::remove(path, &self.contact));
        self.root.close();
    }
}
