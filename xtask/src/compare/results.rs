//! Gathers the rounds of a comparison into tables.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;

use super::plot;
use crate::shell::target;

/// The library that the others are compared with.
pub const OURS: &str = "ccl";

/// Times in microseconds.
pub struct Results {
    /// How they were measured.
    method: String,
    tables: Vec<Table>,
}

/// One collective's times.
pub struct Table {
    pub name: String,
    /// Ours first.
    pub libraries: Vec<&'static str>,
    /// By size in bytes, library and round.
    times: BTreeMap<u64, Vec<Vec<f64>>>,
}

/// One size.
pub struct Row {
    pub bytes: u64,
    /// For each library.
    pub medians: Vec<f64>,
}

impl Row {
    /// The index of the fastest peer.
    fn best_peer(&self) -> usize {
        let peers = 1..self.medians.len();
        peers.min_by(|&a, &b| self.medians[a].total_cmp(&self.medians[b])).expect("there is a peer")
    }

    /// The fastest peer's time over ours.
    pub fn speedup(&self) -> f64 {
        self.medians[self.best_peer()] / self.medians[0]
    }
}

impl Table {
    pub fn rows(&self) -> Vec<Row> {
        let row = |(&bytes, times): (_, &Vec<Vec<f64>>)| Row {
            bytes,
            medians: times.iter().cloned().map(median).collect(),
        };
        self.times.iter().map(row).collect()
    }

    /// The geometric mean over sizes.
    pub fn mean_lead(&self) -> f64 {
        geometric_mean(&self.rows().iter().map(Row::speedup).collect::<Vec<_>>())
    }

    fn text(&self) -> String {
        let mut text = format!("\n{}, microseconds\n{:>10}", self.name, "size");
        text.extend(self.libraries.iter().map(|name| format!("{name:>12}")));
        text += "   best peer   its time / ours\n";
        let rows = self.rows();
        for row in &rows {
            text += &format!("{:>10}", size_label(row.bytes));
            text.extend(row.medians.iter().map(|time| format!("{time:>12.2}")));
            text += &format!("{:>12}{:>18.2}\n", self.libraries[row.best_peer()], row.speedup());
        }
        let worst = rows.iter().map(Row::speedup).fold(f64::INFINITY, f64::min);
        text + &format!("geometric mean {:.2}, worst size {worst:.2}\n", self.mean_lead())
    }
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() - 1) / 2].midpoint(times[times.len() / 2])
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|it| it.ln()).sum::<f64>() / values.len() as f64).exp()
}

/// `bytes` in the largest unit that divides it.
pub fn size_label(bytes: u64) -> String {
    let unit = (bytes.trailing_zeros() / 10).min(3);
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit as usize])
}

pub fn position_or_push<T>(
    list: &mut Vec<T>,
    is_it: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> usize {
    list.iter().position(is_it).unwrap_or_else(|| {
        list.push(new());
        list.len() - 1
    })
}

impl Results {
    pub fn new(method: String) -> Self {
        Self { method, tables: Vec::new() }
    }

    /// Adds one round of one library to the table `name`. All must time the same sizes.
    pub fn add(&mut self, name: &str, library: &'static str, times: &[(u64, f64)]) {
        let new = || Table { name: name.into(), libraries: vec![OURS], times: BTreeMap::new() };
        let table = position_or_push(&mut self.tables, |table| table.name == name, new);
        let table = &mut self.tables[table];
        let column = position_or_push(&mut table.libraries, |&name| name == library, || library);
        for &(bytes, time) in times {
            let columns = table.times.entry(bytes).or_default();
            columns.resize(table.libraries.len(), Vec::new());
            columns[column].push(time);
        }
    }

    /// Our speedup at each size of each table.
    pub fn speedups(&self) -> Vec<f64> {
        self.tables.iter().flat_map(Table::rows).map(|row| row.speedup()).collect()
    }

    /// Prints the tables, and writes `name`.csv and `name`.svg.
    pub fn publish(&self, name: &str) -> Result<()> {
        println!("{}", self.method);
        self.tables.iter().for_each(|table| print!("{}", table.text()));
        let path = target("compare")?.join(name);
        fs::write(path.with_extension("csv"), self.csv())?;
        fs::write(path.with_extension("svg"), plot::svg(&self.method, &self.tables))?;
        println!("\nwrote {}.csv and .svg", path.display());
        Ok(())
    }

    fn csv(&self) -> String {
        let mut csv = String::from("collective,bytes,library,median_us,min_us,max_us\n");
        for Table { name, libraries, times } in &self.tables {
            for (bytes, columns) in times {
                for (library, rounds) in libraries.iter().zip(columns) {
                    let least = rounds.iter().copied().fold(f64::INFINITY, f64::min);
                    let most = rounds.iter().copied().fold(0.0, f64::max);
                    let median = median(rounds.clone());
                    csv += &format!("{name},{bytes},{library},{median:.4},{least:.4},{most:.4}\n");
                }
            }
        }
        csv
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lead_is_over_the_best_median_at_each_size() {
        let mut results = Results::new(String::new());
        for noise in [1.0, 100.0, 1.0] {
            results.add("x", OURS, &[(8, noise), (1024, 10.0)]);
            results.add("x", "a", &[(8, 8.0), (1024, 50.0)]);
            results.add("x", "b", &[(8, 9.0), (1024, 5.0)]);
        }
        let table = &results.tables[0];
        assert_eq!(table.rows().iter().map(Row::speedup).collect::<Vec<_>>(), [8.0, 0.5]);
        assert!(table.text().ends_with("geometric mean 2.00, worst size 0.50\n"));
        assert!(results.csv().contains("\nx,8,ccl,1.0000,1.0000,100.0000\n"));
        assert!(plot::svg("a < b", &results.tables).contains("a &lt; b"));
    }
}
