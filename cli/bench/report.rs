//! The results as text: a table in the manner of nccl-tests, CSV or JSON.

use serde_json::{Value, json};

use super::args::{Format, Reduction};
use super::case::Case;
use super::measure::Measurement;

const COLUMNS: [&str; 12] = [
    "collective",
    "device",
    "transport",
    "ranks",
    "bytes",
    "type",
    "op",
    "in_place",
    "time_us",
    "algbw",
    "busbw",
    "wrong",
];

const TABLE_HEADING: &str = "\
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)
";

/// What all rows share.
pub struct Setup {
    pub device: &'static str,
    pub memory: &'static str,
    pub transport: String,
    pub ranks: usize,
}

/// One case and its result.
pub struct Row {
    pub case: Case,
    pub measurement: Measurement,
}

impl Row {
    fn microseconds(&self) -> f64 {
        self.measurement.seconds * 1e6
    }

    /// In 10^9 bytes a second.
    fn algorithm_bandwidth(&self) -> f64 {
        self.case.bytes() as f64 / self.measurement.seconds * 1e-9
    }

    fn bus_bandwidth(&self) -> f64 {
        self.algorithm_bandwidth() * self.case.workload.bus_factor(self.case.ranks)
    }

    fn op(&self) -> &'static str {
        self.case.reduction.map_or("none", Reduction::name)
    }
}

/// Turns rows into text as they come.
pub struct Report {
    format: Format,
    setup: Setup,
    collective: Option<&'static str>,
    rows: usize,
    bus_bandwidths: f64,
    pub wrong: u64,
}

impl Report {
    pub fn new(format: Format, setup: Setup) -> Self {
        Self { format, setup, collective: None, rows: 0, bus_bandwidths: 0.0, wrong: 0 }
    }

    pub fn start(&self) -> String {
        let Setup { device, memory, transport, ranks } = &self.setup;
        let build =
            if cfg!(debug_assertions) { " (a debug build, so times mean little)" } else { "" };
        match self.format {
            Format::Table => format!(
                "# ccl {}{build}\n# ranks {ranks}, device {device}, transport {transport}, memory {memory}\n",
                env!("CARGO_PKG_VERSION"),
            ),
            Format::Csv => COLUMNS.join(",") + "\n",
            Format::Json => "[".into(),
        }
    }

    /// The text for one size: out of place, in place, or both.
    pub fn add(&mut self, rows: &[Row]) -> String {
        let mut text = String::new();
        for row in rows {
            match self.format {
                Format::Table => {}
                Format::Csv => text += &(self.fields(row).map(csv_field).join(",") + "\n"),
                Format::Json => {
                    let fields = COLUMNS.into_iter().zip(self.fields(row));
                    text += if self.rows == 0 { "\n" } else { ",\n" };
                    text += &Value::from_iter(fields).to_string();
                }
            }
            self.rows += 1;
            self.bus_bandwidths += row.bus_bandwidth();
            self.wrong += row.measurement.wrong;
        }
        if self.format == Format::Table { self.table_line(rows) } else { text }
    }

    /// `working_memory` is in bytes, with a note on what it counts.
    pub fn end(&self, working_memory: Option<(u64, &str)>) -> String {
        match self.format {
            Format::Table => {
                let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
                let mean = self.bus_bandwidths / self.rows as f64;
                let memory = working_memory.map_or(String::new(), |(bytes, counted)| {
                    let mebibytes = bytes as f64 / f64::from(1 << 20);
                    format!("# Peak working memory  : {mebibytes:.1} MiB a rank ({counted})\n")
                });
                format!(
                    "# Out of bounds values : {} {verdict}\n# Avg bus bandwidth    : {mean:.4}\n{memory}",
                    self.wrong
                )
            }
            Format::Csv => String::new(),
            Format::Json => "\n]\n".into(),
        }
    }

    fn fields(&self, row: &Row) -> [Value; COLUMNS.len()] {
        let rounded = |number: f64| json!((number * 1e4).round() / 1e4);
        [
            json!(row.case.workload.name),
            json!(self.setup.device),
            json!(self.setup.transport),
            json!(self.setup.ranks),
            json!(row.case.bytes()),
            json!(row.case.data_type.name()),
            json!(row.op()),
            json!(row.case.in_place),
            rounded(row.microseconds()),
            rounded(row.algorithm_bandwidth()),
            rounded(row.bus_bandwidth()),
            json!(row.measurement.wrong),
        ]
    }

    fn table_line(&mut self, rows: &[Row]) -> String {
        let case = &rows[0].case;
        let name = case.workload.name;
        let mut text = String::new();
        if self.collective.replace(name) != Some(name) {
            text = format!("#\n# {name}\n{TABLE_HEADING}");
        }
        let root = if case.workload.collective.is_rooted() { case.root as i64 } else { -1 };
        let (bytes, count, data_type, op) =
            (case.bytes(), case.count(), case.data_type, rows[0].op());
        text += &format!("{bytes:>12}  {count:>12}  {data_type:>8}  {op:>6}  {root:>6}");
        for in_place in [false, true] {
            let cells = rows.iter().find(|row| row.case.in_place == in_place).map(|row| {
                let time = row.microseconds();
                let decimals = usize::from(time < 1e5) + usize::from(time < 1e4);
                [
                    format!("{time:.decimals$}"),
                    format!("{:.2}", row.algorithm_bandwidth()),
                    format!("{:.2}", row.bus_bandwidth()),
                    row.measurement.wrong.to_string(),
                ]
            });
            let [time, algbw, busbw, wrong] = cells.unwrap_or_else(|| ["N/A"; 4].map(Into::into));
            text += &format!("  {time:>7} {algbw:>7} {busbw:>7} {wrong:>7}");
        }
        text + "\n"
    }
}

/// A plugin chooses its own name, which must stay one field and never become a formula.
fn csv_field(value: Value) -> String {
    let Value::String(text) = value else { return value.to_string() };
    let guard = if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    if text.contains([',', '"', '\n', '\r']) {
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    } else {
        format!("{guard}{text}")
    }
}
