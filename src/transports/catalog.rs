//! The transports that this process can open, and the choice among them.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ccl_core::transport::{Identity, Transport};
use ccl_core::{Error, ErrorKind, Result};

use super::fallback::{self, Attempts};
use super::{Context, nccl_net, packaged, plugin};
use crate::Settings;
use crate::machine::NearNics;
use crate::settings::AddedTransport;
use crate::sys::{Heap, LocalAddress, warn_once};

type Opened = Result<Box<dyn Transport>>;
type BuiltIn = (&'static str, Priority, fn(&Context) -> Opened);

const BUILT_IN: &[BuiltIn] = &[
    #[cfg(feature = "shm")]
    ("shm", Priority::SharedMemory, |context| {
        let transport = ccl_shm::ShmTransport::new(context.identity, &context.heap.shared)?;
        Ok(Box::new(transport.with_transit_timeout(context.settings.peer_timeout)))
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
        let ports = context.settings.ports();
        let tcp = ccl_net_tcp::TcpTransport::on_ports(context.identity, &interfaces, ports)?;
        let tcp = tcp.with_peer_timeout(context.settings.peer_timeout);
        Ok(Box::new(tcp.with_sockets_per_interface(sockets)))
    }),
];

/// The default order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    #[cfg(feature = "shm")]
    SharedMemory,
    /// The user or the program asked for it.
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
        let (ip, interface) = (Ipv4Addr::LOCALHOST.into(), "lo".into());
        let loopback = [LocalAddress { ip, prefix: 8, interface, is_isolated: false }];
        let (settings, heap, nics) = (&self.settings, &Heap::default(), &NearNics::default());
        let context = Context { identity, addresses: &loopback, settings, heap, gpu: None, nics };
        self.open_in(name, &context)
    }

    pub(super) fn open_in(&self, name: &str, context: &Context) -> Opened {
        (self.find(name)?.open)(context)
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
    pub(super) fn open_allowed(
        &self,
        context: &Context,
    ) -> Result<(Vec<Box<dyn Transport>>, Attempts)> {
        let (settings, chosen) = (&self.settings, self.allowed()?);
        for entry in self.entries.iter().filter(|entry| entry.priority == Priority::Requested) {
            if !settings.allows(&entry.name) {
                let (name, origin) = (&entry.name, entry.origin());
                warn_once(&format!("the settings do not allow `{name}`, from {origin}"));
            }
        }
        let (mut opened, mut attempts) = (Vec::new(), Attempts::default());
        for entry in chosen {
            let outcome = match (entry.open)(context) {
                Err(error) if self.can_go_without(&entry.name, &error) => Err(error),
                transport => Ok(transport?),
            };
            attempts.0.push((entry.name.clone(), outcome.map(|transport| opened.push(transport))));
        }
        Ok((opened, attempts))
    }

    /// Whether a job goes on when the transport `name` fails to open with `error`.
    #[doc(hidden)]
    pub fn can_go_without(&self, name: &str, error: &Error) -> bool {
        let (settings, Ok(entry)) = (&self.settings, self.find(name)) else { return false };
        let is_last = |chosen: Vec<&Entry>| chosen.last().is_some_and(|it| it.name == entry.name);
        let is_last_resort = (settings.transports.is_some() || settings.network.is_some())
            && self.allowed().is_ok_and(is_last);
        let is_optional = entry.priority == Priority::Hardware
            || entry.name == nccl_net::NAME && settings.provenance.is_lenient(nccl_net::VARIABLE);
        let is_missing =
            error.kind() == ErrorKind::Unavailable || fallback::is_lenient(error, settings);
        is_optional && is_missing && !is_last_resort
    }

    fn find(&self, name: &str) -> Result<&Entry> {
        self.entries.iter().find(|entry| entry.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known: Vec<_> = self.names().collect();
            let place = self.settings.provenance.transports.as_ref();
            let place = place.map(|origin| format!("{origin}: ")).unwrap_or_default();
            Error::new(
                ErrorKind::InvalidSetting,
                format_args!("{place}CCL_TRANSPORT names `{name}`, which this build does not have"),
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
