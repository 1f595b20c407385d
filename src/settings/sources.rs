//! Gathers variables from NCCL's files, our own file and the environment. Each overrides the last.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, io};

use ccl_core::plan::Tuning;
use ccl_core::{Error, ErrorKind, Result};

use super::file::{self, Document, Table};
use super::variables::{Variables, items, process_variable};
use super::{FILE_VERSION, SECRET, Settings, tuning};

const ENVIRONMENT: &str = "the environment";

/// Variables that have no field, since a transport or the C interface reads them.
const PASSED_THROUGH: &[&str] = &[
    "CCL_IB_PIN_BYTES",
    "NCCL_IB_PKEY",
    "NCCL_IB_RETRY_CNT",
    "NCCL_IB_SL",
    "NCCL_IB_TC",
    "NCCL_IB_TIMEOUT",
    "NCCL_NET_PLUGIN",
    "NCCL_COMM_BLOCKING",
    "NCCL_DEBUG",
    "NCCL_DEBUG_FILE",
];

/// The same for GPU communicators. Older files have them under `[variables]`, which stays allowed.
const FOR_GPUS: &[&str] =
    &["NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_MEM_SYNC_DOMAIN", "NCCL_MNNVL_ENABLE", "NCCL_P2P_LEVEL"];

/// Variables that describe one process or say where files are, and so have no key in our file.
const NOT_IN_FILE: &[&str] = &[
    "CCL_CONFIG",
    "CCL_LOCAL_RANK",
    "CCL_RANK",
    "CCL_ROOT",
    "CCL_WORLD_SIZE",
    "NCCL_CONF_FILE",
    "NCCL_HOME",
];

/// Two names for one setting. A source that gives either overrides both.
const SYNONYMS: &[[&str; 2]] = &[
    ["CCL_ALGO", "NCCL_ALGO"],
    ["NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS"],
    ["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"],
];

/// A `CCL_` or `NCCL_` variable that is in force.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: String,
    /// Where it was set: `the environment`, or a file and line.
    pub origin: String,
    /// Whether ccl gives it a meaning. A plugin may read the others.
    pub is_known: bool,
}

impl Variable {
    fn new(name: &str, value: &str, origin: &str) -> Self {
        Self {
            name: name.into(),
            value: value.trim().into(),
            origin: origin.into(),
            is_known: false,
        }
    }

    /// Rejects a bad value, with an error that says where it was set.
    fn check(&self) -> Result<()> {
        let alone = |name: &str| (name == self.name).then(|| self.value.clone());
        Settings::parse(Variables(&alone)).map(drop).map_err(|error| {
            if self.origin == ENVIRONMENT {
                return error;
            }
            let problem = format_args!("{}: {}", self.origin, error.problem());
            Error::new(error.kind(), problem, error.remedy())
        })
    }
}

/// The merged variables of all sources.
pub(super) struct Sources {
    variables: BTreeMap<String, Variable>,
    /// The variables that [`Settings::parse`] reads.
    fields: Vec<String>,
    tuning: Tuning,
}

impl Sources {
    /// This process's environment, and the files that apply to it.
    pub fn of_process() -> Result<Self> {
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        Self::gather(&process_variable, names.collect(), Some(Path::new("/etc/nccl.conf")))
    }

    /// The known variables that `lookup` has, and the files that they name.
    pub fn of_lookup(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let fields = field_names();
        let names = file_names(&fields).chain(NOT_IN_FILE.iter().copied());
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

        let mut sources =
            Self { variables: BTreeMap::new(), fields: field_names(), tuning: Tuning::default() };
        for path in [system_file, user_file.as_deref()].into_iter().flatten() {
            sources.overlay(nccl_file(path)?);
        }
        if let Some(path) = environment.text("CCL_CONFIG").or_else(|| sources.get("CCL_CONFIG")) {
            sources.read_own_file(Path::new(&path))?;
        }
        let set = |name: &String| Some(Variable::new(name, &lookup(name)?, ENVIRONMENT));
        sources.overlay(names.iter().filter(|name| is_ours(name)).filter_map(set).collect());
        Ok(sources)
    }

    fn overlay(&mut self, mut layer: Vec<Variable>) {
        layer.retain(|variable| !variable.value.is_empty());
        for variable in &layer {
            let synonyms = SYNONYMS.iter().filter(|names| names.contains(&&*variable.name));
            synonyms.flatten().for_each(|name| _ = self.variables.remove(*name));
        }
        for mut variable in layer {
            variable.is_known = self.is_known(&variable.name);
            self.variables.insert(variable.name.clone(), variable);
        }
    }

    fn read_own_file(&mut self, path: &Path) -> Result<()> {
        let document = Document::open(path)?;
        let mut top = document.top()?;
        let versions = format!("{FILE_VERSION}, or use a newer ccl");
        top.value("version", &versions, |text| (text.parse() == Ok(FILE_VERSION)).then_some(()))?;

        let mut layer = Vec::new();
        for name in file_names(&self.fields) {
            layer.extend(take_variable(&mut top, &key_of(name), name)?);
        }
        if let Some(mut table) = top.table("variables")? {
            for name in table.keys() {
                if !is_ours(&name) || self.is_known(&name) && !FOR_GPUS.contains(&&*name) {
                    let problem =
                        format_args!("{}: {name:?} is no plugin's", table.location(&name));
                    let remedy = "keep [variables] for CCL_ and NCCL_ names that ccl does not know";
                    return Err(Error::new(ErrorKind::InvalidSetting, problem, remedy));
                }
                layer.extend(take_variable(&mut table, &name, &name)?);
            }
        }
        self.tuning = tuning::read(top.table("tuning")?)?;
        top.finish()?;

        // A bad value is rejected even if the environment overrides it, as the next run's may not.
        for variable in layer.iter_mut().filter(|it| self.fields.contains(&it.name)) {
            variable.check()?;
            if variable.name == "CCL_PLUGINS" {
                variable.value = resolve_paths(path, &variable.value);
            }
        }
        self.overlay(layer);
        Ok(())
    }

    fn is_known(&self, name: &str) -> bool {
        file_names(&self.fields).any(|known| known == name) || NOT_IN_FILE.contains(&name)
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.variables.get(name).map(|variable| variable.value.clone())
    }

    pub fn settings(&self) -> Result<Settings> {
        let (typed, others): (Vec<_>, Vec<_>) =
            self.variables.values().partition(|variable| self.fields.contains(&variable.name));
        typed.into_iter().try_for_each(Variable::check)?;
        let others = others.into_iter().filter(|it| !NOT_IN_FILE.contains(&&*it.name));
        Ok(Settings {
            transport_variables: others.map(|it| (it.name.clone(), it.value.clone())).collect(),
            tuning: self.tuning.clone(),
            ..Settings::parse(Variables(&|name| self.get(name)))?
        })
    }

    /// All variables by name, with the secret hidden.
    pub fn into_list(mut self) -> Vec<Variable> {
        self.variables.entry(SECRET.into()).and_modify(|secret| secret.value = "(hidden)".into());
        self.variables.into_values().collect()
    }
}

/// The variables that [`Settings::parse`] reads. Recording its lookups avoids a second list.
fn field_names() -> Vec<String> {
    let asked = RefCell::new(Vec::new());
    _ = Settings::parse(Variables(&|name| {
        asked.borrow_mut().push(name.into());
        None
    }));
    asked.into_inner()
}

/// The variables that have a key in our file.
fn file_names(fields: &[String]) -> impl Iterator<Item = &str> {
    fields.iter().map(String::as_str).chain(PASSED_THROUGH.iter().chain(FOR_GPUS).copied())
}

fn key_of(name: &str) -> String {
    name.split_once('_').map_or(name, |(_prefix, rest)| rest).to_lowercase()
}

fn is_ours(name: &str) -> bool {
    name.starts_with("CCL_") || name.starts_with("NCCL_")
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

/// The `NAME=value` lines of one of NCCL's files. As there, it need not exist or be readable.
fn nccl_file(path: &Path) -> Result<Vec<Variable>> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    let bytes = match file::read(path) {
        Ok(bytes) => bytes,
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | PermissionDenied) => vec![],
        Err(cause) if cause.raw_os_error() == Some(nix::libc::EMFILE) => {
            return Err(ccl_socket::system_error(format_args!("read {}", path.display()), cause));
        }
        Err(cause) => {
            let problem = format_args!("cannot read {}: {cause}", path.display());
            return Err(Error::new(ErrorKind::InvalidSetting, problem, "repair or remove it"));
        }
    };
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    let parse = |(index, line): (usize, &str)| {
        // NCCL ignores what follows a number, so real files have trailing comments.
        let (name, value) = line.split(" #").next()?.split_once('=')?;
        let name = name.trim().trim_start_matches("export ").trim().to_ascii_uppercase();
        let value = value.trim().trim_matches(['"', '\'']);
        let origin = format!("{}, line {}", path.display(), index + 1);
        is_ours(&name).then(|| Variable::new(&name, value, &origin))
    };
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    Ok(lines.enumerate().filter_map(parse).collect())
}
