//! Gathers variables from NCCL's files, our own file and the environment. Each overrides the last.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

use ccl_core::plan::Tuning;
use ccl_core::{Error, ErrorKind, Result, excerpt};

use super::file::{self, Document, Table};
use super::names::{NOT_IN_FILE, Names, SYNONYMS, is_first, is_ours, key_of};
use super::provenance::Provenance;
use super::variable::{ENVIRONMENT, Variable};
use super::variables::{Variables, items, process_variable};
use super::{FILE_VERSION, SECRET, Settings, tuning};

const PROTOCOLS: &str = "NCCL_PROTO";
static PINNED_PROTOCOLS: OnceLock<Option<String>> = OnceLock::new();

/// Makes later changes to `NCCL_PROTO` in the environment not count. Some plugins set it as they
/// start, and ranks that have not started one would then differ from this one.
#[cfg(feature = "nccl-net")]
pub(crate) fn pin_protocols() {
    PINNED_PROTOCOLS.get_or_init(|| process_variable(PROTOCOLS));
}

/// A program that changes the variable between communicators says so in `NCCL_NO_CACHE`.
fn pinned_protocols() -> Option<&'static Option<String>> {
    let is_listed = |name: &String| [PROTOCOLS, "ALL"].contains(&&*name.to_uppercase());
    let uncached = process_variable("NCCL_NO_CACHE").and_then(|names| items(&names));
    PINNED_PROTOCOLS.get().filter(|_| !uncached.iter().flatten().any(is_listed))
}

/// The merged variables of all sources.
pub(super) struct Sources {
    variables: BTreeMap<String, Variable>,
    names: Names,
    tuning: Tuning,
    /// A warning for each of NCCL's files that could not be read.
    unreadable: Vec<String>,
}

impl Sources {
    /// This process's environment, and the files that apply to it.
    pub fn of_process() -> Result<Self> {
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let pinned = pinned_protocols();
        let lookup = |name: &str| match pinned.filter(|_| name == PROTOCOLS) {
            Some(pinned) => pinned.clone(),
            None => process_variable(name),
        };
        Self::gather(&lookup, names.collect(), Some(Path::new("/etc/nccl.conf")))
    }

    /// The known variables that `lookup` has, and the files that they name.
    pub fn of_lookup(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let known = Names::new();
        let names = known.with_keys().chain(NOT_IN_FILE.iter().copied());
        Self::gather(lookup, names.map(String::from).collect(), None)
    }

    fn gather(
        lookup: &dyn Fn(&str) -> Option<String>,
        names: Vec<String>,
        system_file: Option<&Path>,
    ) -> Result<Self> {
        let environment = Variables(lookup);
        let user_file = environment.text("NCCL_CONF_FILE").map(PathBuf::from);
        let user_file = user_file.or_else(|| Some(Path::new(&lookup("HOME")?).join(".nccl.conf")));

        let (variables, tuning, unreadable) = Default::default();
        let mut sources = Self { variables, names: Names::new(), tuning, unreadable };
        for path in [system_file, user_file.as_deref()].into_iter().flatten() {
            sources.read_nccl_file(path)?;
        }
        if let Some(path) = environment.text("CCL_CONFIG").or_else(|| sources.get("CCL_CONFIG")) {
            sources.read_own_file(Path::new(&path))?;
        }
        let set = |name: &String| Some(Variable::new(name, &lookup(name)?, ENVIRONMENT).lenient());
        sources.overlay(names.iter().filter(|name| is_ours(name)).filter_map(set).collect());
        Ok(sources)
    }

    fn overlay(&mut self, mut layer: Vec<Variable>) {
        layer.retain(|variable| !variable.value.is_empty() || variable.warning.is_some());
        for variable in &layer {
            let synonyms = SYNONYMS.iter().filter(|names| names.contains(&&*variable.name));
            synonyms.copied().flatten().for_each(|name| _ = self.variables.remove(*name));
        }
        for mut variable in layer {
            variable.is_known = self.names.is_known(&variable.name);
            self.variables.insert(variable.name.clone(), variable);
        }
    }

    fn read_own_file(&mut self, path: &Path) -> Result<()> {
        let document = Document::open(path)?;
        let mut top = document.top()?;
        let versions = format!("{FILE_VERSION}, or use a newer ccl");
        top.value("version", &versions, |text| (text.parse() == Ok(FILE_VERSION)).then_some(()))?;

        let mut layer = Vec::new();
        for name in self.names.with_keys() {
            layer.extend(take_variable(&mut top, &key_of(name), name)?);
        }
        // The transports check the older keys that have no field, and allow more than this.
        let is_newer = |it: &&Variable| !self.names.has_field(&it.name) && !is_first(&it.name);
        layer.iter().filter(is_newer).try_for_each(Variable::check_as_written)?;
        if let Some(table) = top.table("variables")? {
            for (name, mut table) in table.into_entries() {
                if !self.names.suits_variables_table(&name) {
                    let problem =
                        format!("{}: {:?} is no plugin's", table.location(&name), excerpt(&name));
                    let remedy = "keep [variables] for CCL_ and NCCL_ names that ccl does not know";
                    return Err(Error::new(ErrorKind::InvalidSetting, problem, remedy));
                }
                layer.extend(take_variable(&mut table, &name, &name)?.map(Variable::lenient));
            }
        }
        self.tuning = tuning::read(top.table("tuning")?)?;
        top.finish()?;

        // A bad value is rejected even if the environment overrides it, as the next run's may not.
        for variable in layer.iter_mut().filter(|it| self.names.has_field(&it.name)) {
            variable.check()?;
            if variable.name == "CCL_PLUGINS" {
                variable.value = resolve_paths(path, &variable.value);
            }
        }
        self.overlay(layer);
        Ok(())
    }

    /// As in NCCL, the file need not exist or be readable.
    fn read_nccl_file(&mut self, path: &Path) -> Result<()> {
        use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        match file::read(path) {
            Ok(bytes) => self.overlay(nccl_lines(path, &bytes)),
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | PermissionDenied) => {}
            Err(cause) if cause.raw_os_error() == Some(nix::libc::EMFILE) => {
                return Err(ccl_socket::system_error(
                    format_args!("read {}", path.display()),
                    cause,
                ));
            }
            Err(cause) => self.unreadable.push(format!(
                "NCCL's file of settings {} is ignored: {cause}; check NCCL_CONF_FILE",
                path.display()
            )),
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.variables.get(name)?.effective().map(String::from)
    }

    pub fn settings(&self) -> Result<Settings> {
        let (typed, others): (Vec<_>, Vec<_>) =
            self.variables.values().partition(|variable| self.names.has_field(&variable.name));
        typed.into_iter().try_for_each(Variable::check)?;
        let others = others.into_iter().filter(|it| !NOT_IN_FILE.contains(&&*it.name));
        let pair = |it: &Variable| Some((it.name.clone(), it.effective()?.into()));
        Ok(Settings {
            transport_variables: others.filter_map(pair).collect(),
            tuning: self.tuning.clone(),
            provenance: self.provenance(),
            ..Settings::parse(Variables(&|name| self.get(name)))?
        })
    }

    fn provenance(&self) -> Provenance {
        let all = || self.variables.values();
        let warnings = all().filter_map(|variable| variable.warning.clone());
        let transports = self.variables.get("CCL_TRANSPORT").map(|it| it.origin.clone());
        Provenance {
            warnings: self.unreadable.iter().cloned().chain(warnings).collect(),
            lenient: all().filter(|it| it.is_lenient).map(|it| it.name.clone()).collect(),
            transports: transports.filter(|origin| origin != ENVIRONMENT),
        }
    }

    /// All variables by name, with the secret hidden.
    pub fn into_list(mut self) -> Vec<Variable> {
        self.variables.entry(SECRET.into()).and_modify(|secret| secret.value = "(hidden)".into());
        self.variables.into_values().collect()
    }
}

fn take_variable(table: &mut Table<'_>, key: &str, name: &str) -> Result<Option<Variable>> {
    let location = table.location(key);
    let expected = "text, a number, true, false, or a list of texts that have no comma";
    table.value(key, expected, |text| Some(Variable::new(name, text, &location)))
}

/// Resolves the relative paths in a list against the folder of `file`. A bare name is left for the
/// loader to find.
fn resolve_paths(file: &Path, paths: &str) -> String {
    let folder = file.parent().unwrap_or(file);
    let resolve = |path: String| {
        if path.contains('/') { folder.join(path).display().to_string() } else { path }
    };
    items(paths).into_iter().flatten().map(resolve).collect::<Vec<_>>().join(",")
}

/// The `NAME=value` lines of one of NCCL's files.
fn nccl_lines(path: &Path, bytes: &[u8]) -> Vec<Variable> {
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    let parse = |(index, line): (usize, &str)| {
        // NCCL ignores what follows a number, so real files have trailing comments.
        let (name, value) = line.split(" #").next()?.split_once('=')?;
        let name = name.trim().trim_start_matches("export ").trim().to_ascii_uppercase();
        let value = value.trim().trim_matches(['"', '\'']);
        let origin = format!("{}, line {}", path.display(), index + 1);
        is_ours(&name).then(|| Variable::new(&name, value, &origin).lenient())
    };
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    lines.enumerate().filter_map(parse).collect()
}
