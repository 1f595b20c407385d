//! What a check found, and the report of all of them.

use std::fmt::Display;

use ccl::Error;
use serde_json::{Value, json};

use crate::output::Format;

/// More hosts than this are counted and not named.
const MAX_NAMED_HOSTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// Something is absent or ignored, which may well be intended.
    Note,
    /// Jobs run, but slower than they could or only some of them.
    Warning,
    Failure,
}

impl Level {
    const ALL: [Self; 4] = [Self::Ok, Self::Note, Self::Warning, Self::Failure];

    fn word(self) -> &'static str {
        ["ok", "note", "warning", "failure"][self as usize]
    }

    pub fn finding(self, topic: &str, text: impl Display, fix: impl Display) -> Finding {
        let (topic, text, fix) = (topic.into(), text.to_string(), fix.to_string());
        Finding { level: self, topic, text, fix, hosts: Vec::new() }
    }

    pub fn error(self, topic: &str, error: &Error) -> Finding {
        self.finding(topic, error.problem(), error.remedy())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub level: Level,
    pub topic: String,
    pub text: String,
    /// Empty where all is well.
    pub fix: String,
    /// Where it holds, under a launcher.
    pub hosts: Vec<String>,
}

impl Finding {
    pub fn ok(topic: &str, text: impl Display) -> Self {
        Level::Ok.finding(topic, text, "")
    }

    fn to_json(&self) -> Value {
        let Self { level, topic, text, fix, hosts } = self;
        let fix = Some(fix).filter(|fix| !fix.is_empty());
        json!({ "level": level.word(), "topic": topic, "text": text, "fix": fix, "hosts": hosts })
    }

    fn from_json(value: &Value) -> Option<Self> {
        let level = Level::ALL.into_iter().find(|level| value["level"] == level.word())?;
        let fix = value["fix"].as_str().unwrap_or_default();
        Some(level.finding(value["topic"].as_str()?, value["text"].as_str()?, fix))
    }

    fn to_text(&self) -> String {
        let Self { level, topic, text, fix, hosts } = self;
        let named = hosts[..hosts.len().min(MAX_NAMED_HOSTS)].join(", ");
        let place = match hosts.len() {
            0 => String::new(),
            1..=MAX_NAMED_HOSTS => format!(" (on {named})"),
            count => format!(" (on {named} and {} more)", count - MAX_NAMED_HOSTS),
        };
        let fix = if fix.is_empty() { String::new() } else { format!("{:23}fix: {fix}\n", "") };
        format!("{:8} {topic:13} {text}{place}\n{fix}", level.word())
    }
}

/// For another process, which knows the host.
pub fn encode(findings: &[Finding]) -> Vec<u8> {
    Value::from_iter(findings.iter().map(Finding::to_json)).to_string().into_bytes()
}

pub fn decode(bytes: &[u8]) -> Option<Vec<Finding>> {
    serde_json::from_slice::<Value>(bytes)
        .ok()?
        .as_array()?
        .iter()
        .map(Finding::from_json)
        .collect()
}

/// Joins the findings of several hosts, so that each that they share stands once.
pub fn merge(by_host: impl Iterator<Item = (String, Vec<Finding>)>) -> Vec<Finding> {
    let mut merged: Vec<Finding> = Vec::new();
    let mut places = std::collections::HashMap::new();
    for (host, findings) in by_host {
        for finding in findings {
            let key = (finding.topic.clone(), finding.text.clone());
            let place = *places.entry(key).or_insert_with(|| {
                merged.push(finding);
                merged.len() - 1
            });
            if !merged[place].hosts.contains(&host) {
                merged[place].hosts.push(host.clone());
            }
        }
    }
    let topics: Vec<_> = merged.iter().map(|finding| finding.topic.clone()).collect();
    merged.sort_by_cached_key(|finding| topics.iter().position(|topic| *topic == finding.topic));
    merged
}

pub fn render(findings: &[Finding], format: Format) -> String {
    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (failures, warnings) = (count(Level::Failure), count(Level::Warning));
    if format == Format::Json {
        let findings = Value::from_iter(findings.iter().map(Finding::to_json));
        let report = json!({ "findings": findings, "failures": failures, "warnings": warnings });
        return format!("{report:#}\n");
    }
    let lines: String = findings.iter().map(Finding::to_text).collect();
    format!("{lines}\nfailures: {failures}, warnings: {warnings}\n")
}
