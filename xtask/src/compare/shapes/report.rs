//! Sums up the timer's output in one line for each row.

use anyhow::Result;

use super::rows::{F32_SUM, Kind, Row};
use crate::compare::nccl_timer::{PEER, Paired, pair};
use crate::compare::results::{OURS, geometric_mean, median, size_label};

const NOT_TIMED: &str = "not timed";

pub fn table(rows: &[Row], csv: &str) -> Result<String> {
    let times = pair(csv)?;
    let mut text = format!(
        "{PEER}'s time over ours, as the geometric mean and at the worst size or series\n\
         {:30}{:>6}{:>8}{:>8}\n",
        "", "ranks", "mean", "worst"
    );
    for row in rows {
        let figures = match row.kind {
            Kind::Late => slowdowns(row, &times),
            _ => speedups(row, &times),
        };
        let figures = figures.unwrap_or_else(|| format!("{NOT_TIMED:>16}"));
        text += &format!("{:30}{:>6}{figures}\n", row.name, row.settings.ranks);
    }
    Ok(text)
}

/// One size of one series.
struct Point<'a> {
    series: &'a str,
    size: u64,
    ours: f64,
    speedup: f64,
}

impl Point<'_> {
    /// The series without the words that all in its row have.
    fn elements(&self) -> String {
        self.series.trim_start_matches("all_reduce/").replace("/plain/eager", "")
    }
}

/// Ours first. Rounding down to whole blocks takes less than half of a size.
fn medians(row: &Row, times: &Paired, series: &str, size: u64) -> Option<[f64; 2]> {
    let name = row.settings.name_of(series);
    let key = |bytes| (name.clone(), 1, row.settings.ranks, bytes);
    let (_, rounds) = times.range(key(size / 2 + 1)..=key(size)).next_back()?;
    Some(rounds.clone().map(median))
}

fn speedups(row: &Row, times: &Paired) -> Option<String> {
    let wanted = row.series.iter().flat_map(|series| row.sizes().map(move |size| (series, size)));
    let (mut points, mut missing) = (Vec::new(), 0);
    for (series, size) in wanted {
        match medians(row, times, series, size) {
            Some([ours, theirs]) => {
                points.push(Point { series, size, ours, speedup: theirs / ours })
            }
            None => missing += 1,
        }
    }
    let worst = points.iter().min_by(|a, b| a.speedup.total_cmp(&b.speedup))?;
    let mean = geometric_mean(&points.iter().map(|point| point.speedup).collect::<Vec<_>>());
    let mut text = format!("{mean:>8.2}{:>8.2}  ", worst.speedup);
    if row.kind == Kind::Elements {
        text += &worst.elements();
        let slowest = points.iter().max_by(|a, b| a.ours.total_cmp(&b.ours))?;
        if let Some([sum, _]) = medians(row, times, F32_SUM, slowest.size) {
            let (name, ratio) = (slowest.elements(), slowest.ours / sum);
            text += &format!("; our slowest, {name}, takes {ratio:.2} times the aligned f32 sum");
        }
    } else {
        text += &size_label(worst.size);
    }
    if missing > 0 {
        text += &format!("; {missing} of {} {NOT_TIMED}", missing + points.len());
    }
    Some(text)
}

fn slowdowns(row: &Row, times: &Paired) -> Option<String> {
    let (series, size) = (row.series.first()?, row.sizes().next()?);
    let part = |name| medians(row, times, &format!("{series}/{name}"), size);
    let (alone, beside) = (part("alone")?, part("beside")?);
    let [ours, theirs] = [0, 1].map(|library| beside[library] / alone[library]);
    Some(format!("{:18}products slow by {ours:.2} beside {OURS}, {theirs:.2} beside {PEER}", ""))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::shapes::rows;

    #[test]
    fn each_row_takes_only_its_own_times() {
        const VLLM: &str =
            "all_reduce/bf16/plain/eager blocks=default NCCL_ALGO=allreduce:tree NCCL_PROTO=Simple";
        let csv = [
            (2, "all_reduce/f32/plain/eager", 128, 1, 8),
            (2, "all_reduce/f32/plain/eager", 256 << 20, 10, 5),
            (2, "all_reduce/f32/plain/eager NCCL_ALGO=Ring", 128, 2, 3),
            (4, VLLM, 128, 2, 5),
            (2, "all_reduce/f32/plain/eager blocks=3", 256 << 20, 4, 9),
            (9, "all_gather/f32/plain/eager", 864, 1, 3),
            (4, "all_reduce/f32/plain/graph/mixed8", 4 << 20, 5, 6),
            (2, "all_reduce/f32/plain/eager", 64 << 20, 100, 400),
            (2, "all_reduce/u8/plain/eager/max", 64 << 20, 110, 110),
            (2, "all_reduce/e4m3/plain/eager", 64 << 20, 150, 300),
            (2, "all_reduce/bf16/plain/eager/skewed", 64 << 20, 120, 360),
            (2, "all_gather/bf16/plain/late/alone blocks=default", 256 << 20, 100, 200),
            (2, "all_gather/bf16/plain/late/beside blocks=default", 256 << 20, 103, 300),
        ]
        .map(|(ranks, series, bytes, ours, theirs)| {
            format!(
                "ccl,{ranks},1,{series},{bytes},{ours}\nNCCL,{ranks},1,{series},{bytes},{theirs}\n"
            )
        });
        let table = table(&rows::all(256 << 20), &csv.concat()).unwrap();
        let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let lines: Vec<_> = table.lines().map(squeeze).collect();
        for line in [
            "all_reduce 2 2.00 0.50 256 MiB; 6 of 8 not timed",
            "all_reduce 4 not timed",
            "all_gather 9 3.00 3.00 1 KiB; 7 of 8 not timed",
            "mixed8, graph 4 1.20 1.20 4 MiB; 5 of 6 not timed",
            "types and operators, 64 MiB 2 2.00 1.00 u8/max; \
             our slowest, e4m3, takes 1.50 times the aligned f32 sum; 69 of 72 not timed",
            "offset and skewed, 64 MiB 2 3.00 3.00 bf16/skewed; \
             our slowest, bf16/skewed, takes 1.20 times the aligned f32 sum; 7 of 8 not timed",
            "NCCL_ALGO=Ring 2 1.50 1.50 128 B; 7 of 8 not timed",
            "vLLM's invariant mode 4 2.50 2.50 128 B; 7 of 8 not timed",
            "the same in 1 block 4 not timed",
            "3 blocks, 256 MiB 2 2.25 2.25 256 MiB",
            "late peer, all_gather 2 products slow by 1.03 beside ccl, 1.50 beside NCCL",
        ] {
            assert!(lines.contains(&line.into()), "{line}\n{table}");
        }
    }
}
