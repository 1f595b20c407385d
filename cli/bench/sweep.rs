//! Goes through every case that the flags ask for.

use ccl::raw::Collective;
use ccl::{DataType, Op, Result};
use indicatif::{ProgressBar, ProgressStyle};

use super::args::{Args, Device, Memory, Reduction};
use super::backend::Backend;
use super::case::Case;
use super::measure::{Runner, Sampling};
use super::pattern::Pattern;
use super::report::{Report, Row, Setup};
use super::workload::Workload;
use crate::output::print;

/// Cases that differ only in size and placement, and so share their data.
struct Series<'a> {
    workload: Workload,
    data_type: DataType,
    reduction: Option<Reduction>,
    sizes: &'a [usize],
}

fn all_series<'a>(args: &Args, sizes: &'a [usize]) -> Vec<Series<'a>> {
    let mut series = Vec::new();
    for workload in args.workloads() {
        if workload.collective == Collective::Barrier {
            series.push(Series { workload, data_type: DataType::U8, reduction: None, sizes: &[0] });
            continue;
        }
        let reductions = match workload.collective.reduces() {
            true => args.reductions().into_iter().map(Some).collect(),
            false => vec![None],
        };
        for data_type in args.data_types() {
            series.extend(reductions.iter().map(|&reduction| Series {
                workload,
                data_type,
                reduction,
                sizes,
            }));
        }
    }
    series
}

/// Runs the benchmark, which rank 0 prints, and returns the number of wrong elements.
pub fn run(args: &Args, backend: &dyn Backend) -> Result<u64> {
    let sizes = args.sizes()?;
    let series = all_series(args, &sizes);
    let sampling = if args.is_survey() { Sampling::SURVEY } else { Sampling::FULL };
    let sampling = Sampling { warm_up_calls: args.warmup_iters, calls: args.iters, ..sampling };
    let capacity = series.iter().filter_map(|series| series.sizes.last()).max();
    let mut runner = Runner::new(backend, sampling, capacity.copied().unwrap_or(0))?;
    let mut report = Report::new(args.format, setup(args, backend));

    let is_rank_0 = backend.ranks().start == 0;
    let steps = series.iter().map(|series| series.sizes.len() as u64).sum();
    let progress = if is_rank_0 { progress_bar(steps) } else { ProgressBar::hidden() };
    let show = |text: String| if is_rank_0 { progress.suspend(|| print(&text)) } else { Ok(true) };

    show(report.start())?;
    let (ranks, root) = (backend.size(), args.root);
    'sweep: for Series { workload, data_type, reduction, sizes } in series {
        let pattern = Pattern::new(data_type, reduction, backend.ranks(), ranks);
        for &size in sizes {
            progress.set_message(format!("{} {data_type} {size} B", workload.name));
            let measure = |&in_place: &bool| {
                let case = Case { workload, data_type, reduction, root, ranks, size, in_place };
                Ok(Row { case, measurement: runner.measure(&case, &pattern)? })
            };
            let rows: Vec<_> =
                args.placements(workload).iter().map(measure).collect::<Result<_>>()?;
            progress.inc(1);
            let reader_left = !show(report.add(&rows))?;
            if runner.combine(reader_left.into(), Op::Max)? != 0 {
                break 'sweep;
            }
        }
    }
    progress.finish_and_clear();
    let memory = backend.working_memory(runner.buffer_bytes());
    let most = runner.combine(memory.map_or(0, |(bytes, _)| bytes), Op::Max)?;
    show(report.end(memory.map(|(_, counted)| (most, counted))))?;
    // A launcher ends the job when a rank exits with a failure, so wait until all is printed.
    runner.combine(0, Op::Max)?;
    Ok(report.wrong.max(runner.wrong_here))
}

fn setup(args: &Args, backend: &dyn Backend) -> Setup {
    let peers = (0..backend.size()).filter(|&peer| peer != backend.ranks().start);
    let mut transports: Vec<_> = peers.filter_map(|peer| backend.transport_to(peer)).collect();
    transports.sort();
    transports.dedup();
    Setup {
        device: if args.device == Device::Cpu { "cpu" } else { "cuda" },
        memory: if args.memory == Memory::Plain { "plain" } else { "ccl" },
        transport: if transports.is_empty() { "none".into() } else { transports.join("+") },
        ranks: backend.size(),
    }
}

/// It draws only on a terminal, and only between measurements.
fn progress_bar(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}");
    let bar = ProgressBar::new(steps).with_style(style.expect("the template is valid"));
    bar.with_finish(indicatif::ProgressFinish::AndClear)
}
