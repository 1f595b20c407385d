//! The topics of `ccl info`.

use std::path::{Path, PathBuf};

use ccl::machine::{Device, Machine};
use ccl::transports::Catalog;
use ccl::{Settings, Variable};
use serde_json::{Value, json};

use super::installation::Installation;
use super::{Section, probe, search};
use crate::hardware::{self, Gpu, Interface, Port};
use crate::install_paths::{InstallPaths, SONAME};

impl Section {
    /// A line and a JSON value for each item.
    fn list(
        title: &'static str,
        key: &'static str,
        items: impl IntoIterator<Item = (String, Value)>,
    ) -> Self {
        let (lines, values) = items.into_iter().unzip();
        Self { title, lines, key, json: Value::Array(values) }
    }
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

pub fn ccl(install: &InstallPaths) -> Section {
    let (version, program) = (env!("CARGO_PKG_VERSION"), text(&install.program));
    let (prefix, library) =
        (install.prefix.as_deref().map(text), install.library.as_deref().map(text));
    let include = prefix.as_ref().map(|prefix| format!("{prefix}/include"));
    let kernels = hardware::ARCHITECTURES;
    let absent = "none; it comes in the archive and the wheel";
    let lines = vec![
        format!("version    {version}"),
        format!("kernels    {}", kernels.unwrap_or("none; this build has no GPU back end")),
        format!("program    {program}"),
        format!("library    {}", library.as_deref().unwrap_or(absent)),
        format!("headers    {}", include.as_deref().unwrap_or(absent)),
        format!("NCCL_HOME  {}", prefix.as_deref().unwrap_or("none")),
    ];
    let json = json!({
        "version": version, "kernels": kernels, "program": program,
        "library": library, "include": include, "home": prefix,
    });
    Section { title: "ccl", lines, key: "ccl", json }
}

/// Broken settings are reported in their own section, and this one then uses the defaults.
pub fn transports() -> Section {
    let settings = Settings::from_env().unwrap_or_default();
    let catalog = Catalog::load(&settings).or_else(|_| Catalog::load(&Settings::default()));
    let describe = |catalog: &Catalog, name: &str| {
        let (file, allowed) = (catalog.file(name).map(text), settings.allows(name));
        let error = hardware::try_transport(catalog, name).err().map(|error| error.to_string());
        let state = if allowed { "usable" } else { "turned off by the settings" };
        let from = file.as_ref().map(|file| format!(" (from {file})")).unwrap_or_default();
        let line = format!("{name:4} {}", error.clone().unwrap_or(format!("{state}{from}")));
        (line, json!({ "name": name, "plugin": file, "allowed": allowed, "error": error }))
    };
    let all = catalog.iter().flat_map(|it| it.names().map(|name| describe(it, name)));
    Section::list("Transports", "transports", all)
}

pub fn settings() -> Section {
    let describe = |Variable { name, value, origin, is_known, warning, .. }: Variable| {
        let note = if is_known { "" } else { "; not one of ccl's" };
        let note = warning.as_ref().map_or(note.into(), |warning| format!("; {warning}"));
        let line = format!("{name}={} (from {origin}{note})", value.escape_debug());
        (
            line,
            json!({ "name": name, "value": value, "origin": origin, "known": is_known, "warning": warning }),
        )
    };
    let variables = Settings::variables().unwrap_or_default().into_iter().map(describe);
    let mut section = Section::list("Settings", "settings", variables);
    let error = Settings::from_env().and_then(|settings| Catalog::load(&settings)).err();
    section.lines.extend(error.iter().map(|error| format!("error: {error}")));
    section.json = json!({ "variables": section.json, "error": error.map(|it| it.to_string()) });
    section
}

pub fn modules() -> Section {
    let modules = search::modules().into_iter().map(|name| (name.clone(), name.into()));
    Section::list("Environment modules", "modules", modules)
}

pub fn nccl(installations: &[Installation]) -> Section {
    let describe = |it: &Installation| {
        (format!("{}\n    {}", text(it.file()), it.lines().join("\n    ")), it.to_json())
    };
    Section::list("NCCL libraries", "nccl", installations.iter().map(describe))
}

pub fn loads(
    install: &InstallPaths,
    programs: impl Iterator<Item = PathBuf>,
    installations: &[Installation],
) -> Section {
    let describe = |program: Option<String>, library: Option<PathBuf>| {
        let known = installations.iter().find(|it| Some(it.file()) == library.as_deref());
        let title = known.map(|it| format!(" ({})", it.title())).unwrap_or_default();
        let library = library.as_deref().map(text);
        let who = program.as_deref().unwrap_or("a program with no copy of its own");
        let line = format!("{who} loads {}{title}", library.as_deref().unwrap_or("no NCCL"));
        (line, json!({ "program": program, "library": library }))
    };
    let by_name = probe::load(&install.program, Path::new(SONAME)).ok().map(|loaded| loaded.file);
    let linked = programs.map(|it| describe(Some(text(&it)), search::linked_by(&it)));
    let all = [describe(None, by_name)].into_iter().chain(linked);
    let mut section = Section::list("What programs load", "loads", all);
    let hint = "`ccl exec -- PROGRAM` makes any of them load ccl";
    section.lines.extend(install.library.is_some().then(|| hint.into()));
    section
}

pub fn gpus() -> Section {
    let (gpus, driver) = (Gpu::all(), Gpu::driver());
    let describe = |(ordinal, gpu): (usize, &Gpu)| {
        let Gpu { name, bus_id, capability: (major, minor) } = gpu;
        let capability = format!("{major}.{minor}");
        let json = json!({ "name": name, "bus_id": bus_id, "capability": capability });
        (format!("device {ordinal}: {gpu}"), json)
    };
    let mut section =
        Section::list("GPUs", "gpus", gpus.iter().flatten().enumerate().map(describe));
    let error = gpus.err().map(|error| error.to_string());
    section.lines.extend(error.clone());
    section.lines.extend(driver.iter().map(|version| format!("driver {version}")));
    section.json = json!({ "devices": section.json, "driver": driver, "error": error });
    section
}

pub fn interfaces() -> Section {
    let describe = |it: Interface| {
        let addresses: Vec<_> = it.addresses.iter().map(ToString::to_string).collect();
        (
            it.to_string(),
            json!({ "name": it.name, "addresses": addresses, "megabits": it.megabits }),
        )
    };
    Section::list("Network interfaces", "interfaces", Interface::all().into_iter().map(describe))
}

pub fn verbs_ports() -> Section {
    let describe = |port: Port| {
        let Port { name, state, link_layer, rate } = &port;
        let json = json!({ "name": name, "state": state, "link_layer": link_layer, "rate": rate });
        (port.to_string(), json)
    };
    let ports = Port::all(Path::new(hardware::VERBS_DEVICES));
    Section::list("Verbs ports", "verbs_ports", ports.into_iter().map(describe))
}

pub fn topology() -> Section {
    let machine = Machine::discover();
    let describe = |device: &Device| {
        let path = |gpu: &Device| (gpu.name().into(), format!("{:?}", device.path_to(gpu)).into());
        let paths: serde_json::Map<_, _> = machine.gpus().iter().map(path).collect();
        let (name, bus_id, node) = (device.name(), device.bus_id(), device.numa_node());
        json!({ "name": name, "bus_id": bus_id, "numa_node": node, "paths": paths })
    };
    let devices: Vec<_> = machine.gpus().iter().chain(machine.nics()).map(describe).collect();
    let table = if devices.is_empty() { String::new() } else { machine.to_string() };
    let lines = table.lines().map(String::from).collect();
    Section { title: "How GPUs and NICs connect", lines, key: "topology", json: devices.into() }
}
