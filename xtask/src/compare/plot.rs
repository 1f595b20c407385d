//! Draws a comparison: for each table, the times on the left and our speedup on the right.

use std::ops::Range;

use super::results::{Row, Table, size_label};

const WIDTH: f64 = 900.0;
const HEADER_HEIGHT: f64 = 30.0;
const TABLE_HEIGHT: f64 = 300.0;
const PANEL_WIDTH: f64 = 360.0;
const PANEL_HEIGHT: f64 = 220.0;
/// A palette that is safe for colour-blind readers.
const COLOURS: [&str; 4] = ["#d55e00", "#0072b2", "#009e73", "#cc79a7"];

pub fn svg(method: &str, tables: &[Table]) -> String {
    let height = HEADER_HEIGHT + TABLE_HEIGHT * tables.len() as f64;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' \
         font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n"
    );
    svg += &text(WIDTH / 2.0, 20.0, "middle", "#555", method);
    for (index, table) in tables.iter().enumerate() {
        let top = HEADER_HEIGHT + TABLE_HEIGHT * index as f64 + 35.0;
        svg += &(times(table, top) + &speedups(table, top));
    }
    svg + "</svg>\n"
}

fn times(table: &Table, top: f64) -> String {
    let rows = table.rows();
    let decades = || rows.iter().flat_map(|row| &row.medians).map(|time| time.log10());
    let low = decades().fold(f64::INFINITY, f64::min).floor();
    let high = decades().fold(low + 1.0, f64::max).ceil();
    let panel = Panel { left: 65.0, top, rows: &rows, y: low..high };
    let ticks =
        (low as i32..=high as i32).map(|power| (power.into(), 10_f64.powi(power).to_string()));
    let mut svg = panel.frame(&format!("{}: microseconds per call", table.name), ticks);
    for (index, name) in table.libraries.iter().enumerate().rev() {
        let colour = COLOURS[index % COLOURS.len()];
        svg += &panel.curve(colour, |row| row.medians[index].log10());
        svg += &text(panel.left + 10.0, top + 16.0 * (index + 1) as f64, "start", colour, name);
    }
    svg
}

fn speedups(table: &Table, top: f64) -> String {
    let rows = table.rows();
    let most = rows.iter().map(Row::speedup).fold(1.5, f64::max);
    let step = (most / 4.0).ceil() / 2.0;
    let steps = (most / step).ceil();
    let panel = Panel { left: 510.0, top, rows: &rows, y: 0.0..steps * step };
    let ticks = (0..=steps as u32)
        .map(|i| f64::from(i) * step)
        .map(|speedup| (speedup, format!("{speedup}×")));
    let title = format!("ccl's speed over the best peer's: mean {:.2}×", table.mean_lead());
    panel.frame(&title, ticks) + &panel.rule(1.0, "black") + &panel.curve(COLOURS[0], Row::speedup)
}

/// The x axis is the size, on a logarithmic scale.
struct Panel<'a> {
    left: f64,
    top: f64,
    rows: &'a [Row],
    y: Range<f64>,
}

impl Panel<'_> {
    fn x(&self, row: &Row) -> f64 {
        let octaves = |row: &Row| (row.bytes as f64 / self.rows[0].bytes as f64).log2();
        self.left + PANEL_WIDTH * octaves(row) / octaves(&self.rows[self.rows.len() - 1]).max(1.0)
    }

    fn y(&self, value: f64) -> f64 {
        self.top + PANEL_HEIGHT * (self.y.end - value) / (self.y.end - self.y.start)
    }

    fn rule(&self, value: f64, colour: &str) -> String {
        format!("<path d='M{} {:.1}h{PANEL_WIDTH}' stroke='{colour}'/>\n", self.left, self.y(value))
    }

    fn frame(&self, title: &str, ticks: impl Iterator<Item = (f64, String)>) -> String {
        let mut svg = text(self.left, self.top - 12.0, "start", "black", title);
        for (value, label) in ticks {
            svg += &self.rule(value, "#ddd");
            svg += &text(self.left - 8.0, self.y(value) + 4.0, "end", "#555", &label);
        }
        for row in self.rows.iter().step_by(self.rows.len().div_ceil(6)) {
            let below = self.top + PANEL_HEIGHT + 18.0;
            svg += &text(self.x(row), below, "middle", "#555", &size_label(row.bytes));
        }
        svg
    }

    fn curve(&self, colour: &str, value: impl Fn(&Row) -> f64) -> String {
        let (mut points, mut dots) = (String::new(), String::new());
        for (x, y) in self.rows.iter().map(|row| (self.x(row), self.y(value(row)))) {
            points += &format!("{x:.1},{y:.1} ");
            dots += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='2.5' fill='{colour}'/>");
        }
        format!(
            "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>{dots}\n"
        )
    }
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}' fill='{colour}'>{words}</text>\n")
}
