//! One variable, and where it was set.

use std::fmt::Display;

use ccl_core::{Error, ErrorKind, Result, excerpt};

use super::Settings;
use super::nccl_values::{self, Reading};
use super::variables::Variables;

pub(super) const ENVIRONMENT: &str = "the environment";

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
    /// What is used in place of the value, where ccl follows NCCL in not taking it as written.
    pub warning: Option<String>,
    reading: Option<Reading>,
    pub(super) is_lenient: bool,
}

impl Variable {
    pub(super) fn new(name: &str, value: &str, origin: &str) -> Self {
        Self {
            name: name.into(),
            value: value.trim().into(),
            origin: origin.into(),
            is_known: false,
            warning: None,
            reading: None,
            is_lenient: false,
        }
    }

    /// Takes one of NCCL's variables as NCCL would.
    pub(super) fn lenient(mut self) -> Self {
        self.is_lenient = self.name.starts_with("NCCL_");
        self.reading = self.is_lenient.then(|| self.nccl_reading()).flatten();
        self.warning = self.reading.as_ref().map(|reading| {
            let (Self { name, origin, .. }, value) = (&self, excerpt(&self.value));
            let place = if origin == ENVIRONMENT { String::new() } else { format!(" in {origin}") };
            let outcome = reading
                .value()
                .map_or("is ignored".into(), |it| format!("counts as {}", excerpt(it)));
            format!("{name} is {value:?}{place}, and {outcome}: {}", reading.reason())
        });
        self
    }

    /// The value to use, which is `None` for one that is blank or ignored.
    pub(super) fn effective(&self) -> Option<&str> {
        self.reading.as_ref().map_or(Some(&*self.value), Reading::value).filter(|it| !it.is_empty())
    }

    /// Rejects a bad value, with an error that says where it was set.
    pub(super) fn check(&self) -> Result<()> {
        let parsed = self.parse(self.effective().unwrap_or_default());
        parsed.map_err(|error| self.error(error.problem(), error.remedy()))
    }

    /// Rejects a value that NCCL would not take as written.
    pub(super) fn check_as_written(&self) -> Result<()> {
        let Some(reading) = self.nccl_reading() else { return Ok(()) };
        let problem = format!("{} is {:?}", self.name, excerpt(&self.value));
        Err(self.error(problem, format_args!("correct or remove it, as {}", reading.reason())))
    }

    fn nccl_reading(&self) -> Option<Reading> {
        nccl_values::read(&self.name, &self.value, |value| self.parse(value).is_ok())
    }

    fn parse(&self, value: &str) -> Result<()> {
        Settings::parse(Variables(&|name| (name == self.name).then(|| value.into()))).map(drop)
    }

    fn error(&self, problem: impl Display, remedy: impl Display) -> Error {
        let place =
            if self.origin == ENVIRONMENT { "".into() } else { format!("{}: ", self.origin) };
        Error::new(ErrorKind::InvalidSetting, format_args!("{place}{problem}"), remedy)
    }
}
