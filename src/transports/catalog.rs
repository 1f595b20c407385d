//! The transports that this process can open, and the choice among them.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ccl_core::transport::{Identity, Transport};
use ccl_core::{Error, ErrorKind, Result};

use super::{Context, nccl_net, packaged, plugin};
use crate::Settings;
use crate::machine::NearNics;
use crate::settings::AddedTransport;
use crate::sys::{Heap, LocalAddress};

type Opened = Result<Box<dyn Transport>>;
type BuiltIn = (&'static str, Priority, fn(&Context) -> Opened);

const BUILT_IN: &[BuiltIn] = &[
    #[cfg(feature = "shm")]
    ("shm", Priority::SharedMemory, |context| {
        Ok(Box::new(ccl_shm::ShmTransport::new(context.identity, &context.heap.shared)?))
    }),
    #[cfg(feature = "ib")]
    ("ib", Priority::Hardware, |context| {
        Ok(Box::new(<ccl_ib::IbTransport as super::Open>::open(&context.setup())?))
    }),
    #[cfg(feature = "tcp")]
    ("tcp", Priority::Sockets, |context| {
        let interface =
            |it: &LocalAddress| ccl_net_tcp::Interface::new(&it.interface, it.ip, it.prefix);
        let interfaces: Vec<_> = context.addresses.iter().map(interface).collect();
        let sockets = context.settings.sockets.unwrap_or(1).try_into().unwrap_or(u8::MAX);
        let tcp = ccl_net_tcp::TcpTransport::new(context.identity, &interfaces)?;
        let tcp = tcp.with_peer_timeout(context.settings.peer_timeout);
        Ok(Box::new(tcp.with_sockets_per_interface(sockets)))
    }),
];

/// The default order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    #[cfg(feature = "shm")]
    SharedMemory,
    /// The user or the program asked for it, so a failure to open it is an error.
    Requested,
    /// Used where the host has what it needs.
    Hardware,
    #[cfg(feature = "tcp")]
    Sockets,
}

pub(super) struct Entry {
    name: String,
    priority: Priority,
    file: Option<PathBuf>,
    open: Box<dyn Fn(&Context) -> Opened>,
}

impl Entry {
    pub fn new(
        name: &str,
        priority: Priority,
        file: Option<PathBuf>,
        open: impl Fn(&Context) -> Opened + 'static,
    ) -> Self {
        Self { name: name.into(), priority, file, open: Box::new(open) }
    }

    fn added(AddedTransport { name, open }: AddedTransport) -> Self {
        Self::new(&name.clone(), Priority::Requested, None, move |context| {
            let transport = open(&context.setup())?;
            if transport.name() == name {
                return Ok(transport);
            }
            Err(Error::new(
                ErrorKind::InvalidSetting,
                format_args!("the transport added as `{name}` calls itself `{}`", transport.name()),
                "add it under its own name",
            ))
        })
    }

    fn plugin(file: &Path) -> Result<Self> {
        let remedy =
            "check its path in CCL_PLUGINS (./NAME for this folder) and what `ldd` says of it";
        let plugin = plugin::load(file, remedy)?;
        let name = plugin.name().to_owned();
        let open = move |context: &Context| plugin.open(&context.setup());
        Ok(Self::new(&name, Priority::Requested, Some(file.into()), open))
    }

    fn origin(&self) -> String {
        self.file.as_ref().map_or("the program".into(), |file| format!("plugin {}", file.display()))
    }
}

/// The transports that this process can open: built in, added by the program, or in plugins.
#[doc(alias = "registry")]
pub struct Catalog {
    entries: Vec<Entry>,
    settings: Settings,
}

impl Catalog {
    /// Loads the plugins that `settings` name. It fails if one of them cannot be loaded.
    pub fn load(settings: &Settings) -> Result<Self> {
        let added = settings.added_transports.iter().cloned().map(|added| Ok(Entry::added(added)));
        let plugins = settings.plugins.iter().map(|file| Entry::plugin(file));
        let mut entries: Vec<Entry> = Vec::new();
        for entry in added.chain(plugins) {
            let entry = entry?;
            if let Some(duplicate) = entries.iter().find(|other| other.name == entry.name) {
                let (one, other, name) = (duplicate.origin(), entry.origin(), &entry.name);
                let problem = format_args!("{one} and {other} both bring a transport `{name}`");
                return Err(Error::new(ErrorKind::InvalidSetting, problem, "leave one out"));
            }
            entries.push(entry);
        }
        let built_in =
            BUILT_IN.iter().map(|&(name, priority, open)| Entry::new(name, priority, None, open));
        for entry in packaged::verbs().into_iter().chain(built_in).chain(nccl_net::entry(settings))
        {
            if entries.iter().all(|other| other.name != entry.name) {
                entries.push(entry);
            }
        }
        entries.sort_by_key(|entry| entry.priority);
        Ok(Self { entries, settings: settings.clone() })
    }

    /// All names in the default order of preference, whether or not the settings allow them.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    /// The shared library that the transport `name` comes from, if it is a plugin.
    pub fn file(&self, name: &str) -> Option<&Path> {
        self.find(name).ok()?.file.as_deref()
    }

    /// Opens the transport `name` outside any job, as for checks. It is told to listen on loopback.
    /// [`ErrorKind::Unavailable`] means that this host lacks what it needs.
    pub fn open(&self, name: &str, identity: &Identity) -> Result<Box<dyn Transport>> {
        let loopback =
            [LocalAddress { ip: Ipv4Addr::LOCALHOST.into(), prefix: 8, interface: "lo".into() }];
        let (settings, heap, nics) = (&self.settings, &Heap::default(), &NearNics::default());
        let context = Context { identity, addresses: &loopback, settings, heap, gpu: None, nics };
        (self.find(name)?.open)(&context)
    }

    /// Fails if the settings ask for a transport that does not exist.
    #[cfg(feature = "gpu")]
    pub(crate) fn check(settings: &Settings) -> Result<()> {
        Self::load(settings)?.allowed().map(drop)
    }

    /// The transports that the settings allow, best first.
    fn allowed(&self) -> Result<Vec<&Entry>> {
        let settings = &self.settings;
        let mut chosen: Vec<_> = match &settings.transports {
            Some(names) => names.iter().map(|name| self.find(name)).collect::<Result<_>>()?,
            None => self.entries.iter().collect(),
        };
        chosen.retain(|entry| settings.allows(&entry.name));
        if let (Some(network), None) = (&settings.network, &settings.transports)
            && chosen.iter().all(|entry| entry.name == "shm")
        {
            let problem =
                format_args!("NCCL_NET is {network:?}, and there is no such network here");
            let remedy = "unset it, set it to Socket, or load that network's plugin";
            return Err(Error::new(ErrorKind::InvalidSetting, problem, remedy));
        }
        Ok(chosen)
    }

    /// Opens the transports that the settings allow, best first.
    pub(super) fn open_allowed(&self, context: &Context) -> Result<Vec<Box<dyn Transport>>> {
        let (settings, chosen) = (&self.settings, self.allowed()?);
        for entry in self.entries.iter().filter(|entry| entry.priority == Priority::Requested) {
            if !settings.allows(&entry.name) {
                log::warn!("the settings do not allow `{}`, from {}", entry.name, entry.origin());
            }
        }
        let is_expected = settings.transports.is_some() || settings.ib_hca.is_some();
        let level = if is_expected { log::Level::Warn } else { log::Level::Info };
        let mut opened = Vec::new();
        for (position, entry) in chosen.iter().enumerate() {
            let is_last_resort = position + 1 == chosen.len()
                && (settings.transports.is_some() || settings.network.is_some());
            let is_optional = entry.priority == Priority::Hardware && !is_last_resort;
            match (entry.open)(context) {
                Err(error) if is_optional && error.kind() == ErrorKind::Unavailable => {
                    let is_plugin = entry.name == nccl_net::NAME;
                    let level = if is_plugin { nccl_net::unusable_level() } else { level };
                    log::log!(level, "going on without `{}`: {error}", entry.name);
                }
                transport => opened.push(transport?),
            }
        }
        Ok(opened)
    }

    fn find(&self, name: &str) -> Result<&Entry> {
        self.entries.iter().find(|entry| entry.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known: Vec<_> = self.names().collect();
            Error::new(
                ErrorKind::InvalidSetting,
                format_args!("CCL_TRANSPORT names `{name}`, which this build does not have"),
                format_args!("choose from: {}, or load it with CCL_PLUGINS", known.join(", ")),
            )
        })
    }
}

impl std::fmt::Debug for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}
