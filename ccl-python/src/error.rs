//! Turns ccl's errors into the exceptions of `ccl/errors.py`.

use std::fmt::Display;

use ccl::Error;
use pyo3::prelude::*;

/// An error of ccl's, or an exception that Python code has raised.
pub enum Failure {
    Ccl(Error),
    Python(PyErr),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn invalid(problem: impl Display, remedy: impl Display) -> Self {
        Self::Ccl(Error::invalid(problem, remedy))
    }

    pub fn map(self, change: impl FnOnce(Error) -> Error) -> Self {
        match self {
            Self::Ccl(error) => Self::Ccl(change(error)),
            Self::Python(_) => self,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ccl(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Ccl(error) => {
                Python::attach(|py| exception(py, &error).unwrap_or_else(|it| it))
            }
            Failure::Python(error) => error,
        }
    }
}

fn exception(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    let details = (format!("{:?}", error.kind()), error.to_string(), error.rank(), error.peer());
    py.import("ccl.errors")?.call_method1("_of_kind", details).map(PyErr::from_value)
}
