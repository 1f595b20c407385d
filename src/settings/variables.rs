//! The syntax of variables' values.

use std::time::Duration;

use ccl_core::{Error, ErrorKind, Result, excerpt};

use super::CallFilter;

/// Longer than any job runs, and too short to overflow an `Instant`.
const LONGEST_WAIT_SECONDS: f64 = 1e9;

pub(crate) fn process_variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// A source of variables. Every getter gives `None` for one that is unset or blank.
#[derive(Clone, Copy)]
pub(crate) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// `expected` completes "set it to ...".
    pub fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        parse(&text).map(Some).ok_or_else(|| {
            let problem = format!("{name} is {:?}", excerpt(&text));
            Error::new(ErrorKind::InvalidSetting, problem, format_args!("set it to {expected}"))
        })
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        self.parse(name, &words.join(" or "), |text| {
            choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|choice| choice.1)
        })
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        let flag = self.parse(name, "0 or 1", |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            number => integer(number).map(|number| number != 0),
        });
        Ok(flag?.unwrap_or(false))
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, "a whole number", |text| text.parse().ok())
    }

    /// A number for which NCCL takes a negative value to mean "automatic".
    pub fn index(&self, name: &str) -> Result<Option<u32>> {
        let number = self.parse(name, "a whole number", integer)?;
        Ok(number.and_then(|number| number.try_into().ok()))
    }

    pub fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        self.parse(name, "a number of seconds above zero", |text| {
            let seconds = text.parse::<f64>().ok().filter(|seconds| *seconds > 0.0)?;
            Some(Duration::from_secs_f64(seconds.min(LONGEST_WAIT_SECONDS)))
        })
    }

    pub fn call_filter(&self, name: &str, words: &[&'static str]) -> Result<CallFilter> {
        let (all, first) = (words.join(","), words[0]);
        let expected = format!("some of {all}, or ^{first} for the rest, or allreduce:{first}");
        Ok(self.parse(name, &expected, |text| CallFilter::parse(text, words))?.unwrap_or_default())
    }

    pub fn list(&self, name: &str) -> Result<Option<Vec<String>>> {
        self.parse(name, "names with commas between them", items)
    }
}

/// The items of a comma list, which must have at least one.
pub(super) fn items(text: &str) -> Option<Vec<String>> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    Some(items.map(String::from).collect::<Vec<_>>()).filter(|items| !items.is_empty())
}

/// NCCL accepts hexadecimal too.
pub(super) fn integer(text: &str) -> Option<i32> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => i32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
