//! `ccl info`: what is installed, and where.

mod installation;
mod probe;
mod search;
mod sections;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use ccl::{Error, Result};
use serde_json::{Map, Value};

use crate::install_paths::InstallPaths;
use crate::output::{Format, print};

#[derive(clap::Args)]
pub struct Args {
    /// Programs or libraries, to say which NCCL each would load
    #[arg(value_name = "PROGRAM")]
    programs: Vec<PathBuf>,
    /// How to print it
    #[arg(long, default_value = "text", ignore_case = true)]
    format: Format,
    #[arg(long, hide = true)]
    probe: Option<OsString>,
}

/// One topic, for people and for programs.
struct Section {
    title: &'static str,
    lines: Vec<String>,
    key: &'static str,
    json: Value,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let text = match &args.probe {
        Some(library) => format!("\n{}\n", probe::answer(library)),
        None => render(gather(&args.programs)?, args.format),
    };
    print(&text).map(|_| ExitCode::SUCCESS)
}

fn gather(programs: &[PathBuf]) -> Result<Vec<Section>> {
    if let Some(missing) = programs.iter().find(|program| !program.is_file()) {
        let problem = format_args!("{} is not a file", missing.display());
        return Err(Error::invalid(problem, "give the path of a program or a library"));
    }
    let install = InstallPaths::find()?;
    let python_path = search::python_path();
    let found = search::libraries(&install, &python_path).into_iter();
    let installations: Vec<_> =
        found.map(|found| installation::Installation::inspect(found, &install)).collect();
    let pytorch = python_path.iter().map(|folder| folder.join("torch/lib/libtorch_cuda.so"));
    let programs = programs.iter().cloned().chain(pytorch.filter(|file| file.is_file()).take(1));
    Ok(vec![
        sections::ccl(&install),
        sections::transports(),
        sections::settings(),
        sections::modules(),
        sections::nccl(&installations),
        sections::loads(&install, programs, &installations),
        sections::gpus(),
        sections::interfaces(),
        sections::verbs_ports(),
        sections::topology(),
    ])
}

fn render(sections: Vec<Section>, format: Format) -> String {
    if format == Format::Json {
        let fields = sections.into_iter().map(|section| (section.key.into(), section.json));
        return format!("{:#}\n", Value::Object(fields.collect::<Map<_, _>>()));
    }
    let text = |Section { title, lines, .. }: &Section| {
        let body = if lines.is_empty() { "none".into() } else { lines.join("\n  ") };
        format!("{title}\n  {body}\n")
    };
    sections.iter().map(text).collect::<Vec<_>>().join("\n")
}
