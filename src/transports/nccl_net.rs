//! Finds the network plugin that NCCL would use.

use std::path::Path;

use ccl_core::transport::Transport;
use ccl_core::{Error, ErrorKind, Result};
use libloading::os::unix::Library;

use super::Context;
use super::catalog::{Entry, Priority};
use crate::Settings;
use crate::sys::{load_library, warn_once};

pub(super) const NAME: &str = "nccl-net";
pub(super) const VARIABLE: &str = "NCCL_NET_PLUGIN";
const DEFAULT_FILE: &str = "libnccl-net.so";

/// The transport for the plugins that `NCCL_NET_PLUGIN` lists, or else for one that is installed.
pub(super) fn entry(settings: &Settings) -> Option<Entry> {
    let list = settings.transport_variables.get(VARIABLE).map_or("", |list| list.trim());
    let (list, priority) = match list {
        _ if list.eq_ignore_ascii_case("none") => return None,
        "" => {
            // SAFETY: NCCL too loads whatever is installed under this name.
            let failure = unsafe { load_library(DEFAULT_FILE.as_ref()) }.err();
            // If the loader lacks a library that the plugin needs, that one's name comes first.
            if failure.is_some_and(|it| it.starts_with("cannot open shared object")) {
                return None;
            }
            (DEFAULT_FILE, Priority::Hardware)
        }
        _ => (list, Priority::Requested),
    };
    let names: Vec<String> = list.split(',').map(|name| name.trim().into()).collect();
    let open = move |context: &Context| open_first(&names, context);
    Some(Entry::new(NAME, priority, Some(list.into()), open))
}

fn open_first(names: &[String], context: &Context) -> Result<Box<dyn Transport>> {
    let mut failures = Vec::new();
    for name in names.iter().filter(|name| !name.is_empty()) {
        match load(name).and_then(|(library, file)| open(&library, &file, context)) {
            Ok(transport) => {
                for failure in &failures {
                    warn_once(&format!("using {name} from {VARIABLE}, since {failure}"));
                }
                return Ok(transport);
            }
            Err(failure) => failures.push(failure),
        }
    }
    let Some(last) = failures.last() else {
        let remedy = "give a file, or `none`";
        return Err(Error::new(ErrorKind::InvalidSetting, "NCCL_NET_PLUGIN names nothing", remedy));
    };
    let problems: Vec<_> = failures.iter().map(Error::problem).collect();
    Err(Error::new(last.kind(), problems.join(", and "), last.remedy()))
}

/// `name` is a file, or the suffix of one.
fn load(name: &str) -> Result<(Library, String)> {
    let by_suffix =
        (!name.contains('/') && name != DEFAULT_FILE).then(|| format!("libnccl-net-{name}.so"));
    let mut causes = Vec::new();
    for file in [name.to_owned()].into_iter().chain(by_suffix) {
        // SAFETY: the settings name the file, or it is the default one.
        match unsafe { load_library(Path::new(&file)) } {
            Ok(library) => return Ok((library, file)),
            Err(cause) => causes.push(format!("{file} cannot be loaded: {cause}")),
        }
    }
    Err(Error::new(
        ErrorKind::Unavailable,
        format_args!("NCCL plugin {}", causes.join(", and ")),
        "check NCCL_NET_PLUGIN and LD_LIBRARY_PATH, or set NCCL_NET_PLUGIN=none",
    ))
}

#[cfg(feature = "nccl-net")]
fn open(library: &Library, file: &str, context: &Context) -> Result<Box<dyn Transport>> {
    let find = |name: &std::ffi::CStr| {
        // SAFETY: any symbol has an address.
        let symbol = unsafe { library.get::<*mut std::ffi::c_void>(name.to_bytes()) };
        std::ptr::NonNull::new(*symbol.ok()?)
    };
    crate::settings::pin_protocols();
    // SAFETY: a library that exports NCCL's symbols implements its interface, and stays loaded.
    let plugin = unsafe { ccl_net_nccl::NetPlugin::start(find, file) }?;
    let Some(gpu) = context.gpu else {
        return Ok(Box::new(ccl_net_nccl::NetTransport::new(plugin, &context.setup())?));
    };
    // A plugin's names for its devices need not be those of sysfs.
    let mut nics = context.nics.clone();
    nics.add_by_path(&gpu.bus_id, context.settings.gpudirect_level, plugin.devices());
    let setup = Context { nics: &nics, ..*context }.setup();
    let transport = ccl_net_nccl::NetTransport::new(plugin, &setup)?;
    Ok(Box::new(transport.with_thread_init(gpu.init_thread.clone())))
}

#[cfg(not(feature = "nccl-net"))]
fn open(_: &Library, file: &str, _: &Context) -> Result<Box<dyn Transport>> {
    Err(Error::new(
        ErrorKind::Unavailable,
        format_args!("this build cannot use the NCCL plugin {file}"),
        "build ccl with the feature `nccl-net`, or set NCCL_NET_PLUGIN=none",
    ))
}
