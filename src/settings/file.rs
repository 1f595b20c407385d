//! Reads the TOML file of settings, with errors that give the line.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use ccl_core::{Error, ErrorKind, Result, excerpt};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use crate::sys::read_small_file;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The most brackets within each other, and the most dots in a key. No setting needs over three.
const MAX_DEPTH: usize = 8;

/// The bytes of a file of settings.
pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_small_file(path, MAX_FILE_BYTES)
}

/// The text of a TOML file.
pub(super) struct Document {
    path: PathBuf,
    text: String,
    line_ends: Vec<usize>,
}

impl Document {
    pub fn open(path: &Path) -> Result<Self> {
        let text = read(path).and_then(|bytes| String::from_utf8(bytes).map_err(io::Error::other));
        let text = text.map_err(|cause| {
            let problem = format_args!("cannot read {}: {cause}", path.display());
            let remedy = "set CCL_CONFIG to a TOML file in UTF-8 that every rank can read";
            Error::new(ErrorKind::InvalidSetting, problem, remedy)
        })?;
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        Ok(Self { path: path.into(), text, line_ends })
    }

    /// The keys at the top of the file.
    pub fn top(&self) -> Result<Table<'_>> {
        self.check_depth()?;
        let entries = DeTable::parse(&self.text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            self.error(at, error.message(), "write it as TOML, with text in quotes")
        })?;
        Ok(Table {
            document: self,
            start: 0,
            entries: entries.into_inner(),
            known_keys: Vec::new(),
        })
    }

    /// The parser's own limits multiply, to more levels than a small stack has room for.
    fn check_depth(&self) -> Result<()> {
        let (mut brackets, mut dots) = (0_usize, 0);
        for token in Source::new(&self.text).lex() {
            match token.kind() {
                TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => brackets += 1,
                TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                    brackets = brackets.saturating_sub(1);
                }
                TokenKind::Dot => dots += 1,
                TokenKind::Equals | TokenKind::Comma | TokenKind::Newline => dots = 0,
                _ => {}
            }
            if brackets.max(dots) > MAX_DEPTH {
                let problem = format_args!("this is nested more than {MAX_DEPTH} levels deep");
                let remedy = "write `key = value` lines, with text in quotes";
                return Err(self.error(token.span().start(), problem, remedy));
            }
        }
        Ok(())
    }

    fn location(&self, offset: usize) -> String {
        let line = self.line_ends.partition_point(|&end| end < offset) + 1;
        format!("{}, line {line}", self.path.display())
    }

    fn error(&self, offset: usize, problem: impl Display, remedy: impl Display) -> Error {
        let problem = format_args!("{}: {problem}", self.location(offset));
        Error::new(ErrorKind::InvalidSetting, problem, remedy)
    }
}

/// The keys of one table that have not been taken yet. Call [`Table::finish`] on each.
pub(super) struct Table<'a> {
    document: &'a Document,
    start: usize,
    entries: DeTable<'a>,
    known_keys: Vec<String>,
}

impl<'a> Table<'a> {
    /// Splits a table whose keys are the user's into one table for each key. Taking a key from a
    /// table costs time for each other key.
    pub fn into_entries(self) -> impl Iterator<Item = (String, Self)> {
        let Self { document, start, entries, .. } = self;
        entries.into_iter().map(move |(key, value)| {
            let (name, entries) = (key.get_ref().to_string(), DeTable::from_iter([(key, value)]));
            (name, Self { document, start, entries, known_keys: Vec::new() })
        })
    }

    /// The file and line of `key`, or of the table if it has no such key.
    pub fn location(&self, key: &str) -> String {
        self.document.location(self.entries.get(key).map_or(self.start, |value| value.span().start))
    }

    /// Takes a value, which `parse` gets as a variable would hold it: a list has commas between
    /// its items. `expected` completes "set it to ...".
    pub fn value<T>(
        &mut self,
        key: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let parsed = as_text(value.get_ref()).and_then(|text| parse(text.trim()));
        parsed.map(Some).ok_or_else(|| self.invalid_value(key, &value, expected))
    }

    /// Takes a `[table]`.
    pub fn table(&mut self, key: &str) -> Result<Option<Self>> {
        self.take(key).map(|value| self.child(key, value)).transpose()
    }

    /// Takes each `[[table]]` of one name.
    pub fn tables(&mut self, key: &str) -> Result<Vec<Self>> {
        let Some(value) = self.take(key) else { return Ok(Vec::new()) };
        let items = value.get_ref().as_array();
        let items =
            items.ok_or_else(|| self.invalid_value(key, &value, "tables in double brackets"))?;
        items.iter().map(|item| self.child(key, item.clone())).collect()
    }

    /// Fails on the first key that has not been taken.
    pub fn finish(self) -> Result<()> {
        let Some(key) = self.entries.keys().min_by_key(|key| key.span().start) else {
            return Ok(());
        };
        let problem =
            format!("the key `{}` is unknown here", excerpt(key.get_ref()).escape_debug());
        let lower_case = key.get_ref().to_lowercase();
        let meant = ["nccl_", "ccl_"].iter().find_map(|prefix| lower_case.strip_prefix(prefix));
        let remedy =
            match self.known_keys.iter().find(|known| *known == meant.unwrap_or(&lower_case)) {
                Some(known) => format!("write `{known}`, in lower case and with no prefix"),
                None => format!("use one of: {}", self.known_keys.join(", ")),
            };
        Err(self.document.error(key.span().start, problem, remedy))
    }

    fn take(&mut self, key: &str) -> Option<Spanned<DeValue<'a>>> {
        // `CCL_ALGO` and `NCCL_ALGO` have one key.
        if !self.known_keys.iter().any(|known| known == key) {
            self.known_keys.push(key.into());
        }
        self.entries.remove(key)
    }

    fn child(&self, key: &str, value: Spanned<DeValue<'a>>) -> Result<Self> {
        let (document, span) = (self.document, value.span());
        match value.into_inner() {
            DeValue::Table(entries) => {
                Ok(Self { document, start: span.start, entries, known_keys: Vec::new() })
            }
            other => Err(self.invalid_value(key, &Spanned::new(span, other), "a table")),
        }
    }

    fn invalid_value(&self, key: &str, value: &Spanned<DeValue<'_>>, expected: &str) -> Error {
        let written = self.document.text.get(value.span()).unwrap_or_default();
        let problem = format!(
            "`{}` is {}",
            excerpt(key),
            excerpt(written.lines().next().unwrap_or_default())
        );
        self.document.error(value.span().start, problem, format_args!("set it to {expected}"))
    }
}

fn as_text(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).ok().map(|it| it.to_string())
        }
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(flag) => Some(u8::from(*flag).to_string()),
        DeValue::Array(items) if items.is_empty() => Some(String::new()),
        DeValue::Array(items) => {
            let items = items.iter().map(|it| it.get_ref().as_str().filter(|it| !it.contains(',')));
            Some(items.collect::<Option<Vec<_>>>()?.join(","))
        }
        DeValue::Datetime(_) | DeValue::Table(_) => None,
    }
}
