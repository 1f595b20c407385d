//! The `layers` suite, and the order that it enforces between crates and between modules.

mod imports;
mod rules;
mod source;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::Path;

use anyhow::Result;

use self::rules::Layers;
use self::source::Crate;
use crate::cargo::plain;
use crate::shell::{Run, root};
use crate::suite::Outcome;

/// The back ends share a row, so none depends on another.
const CRATES: Layers = Layers::new(
    "",
    &[
        &["ccl-core"],
        &["ccl-socket"],
        &["ccl-side-channel"],
        &["ccl-cuda", "ccl-ib", "ccl-net-nccl", "ccl-net-tcp", "ccl-shm"],
        &["ccl"],
        &["ccl-ffi", "ccl-ib-plugin", "ccl-python", "ccl-timed", "xtask"],
    ],
);

const CORE: &[Layers] = &[
    Layers::new(
        "",
        &[
            &["types"],
            &["reduce"],
            &["planning"],
            &["transport"],
            &["control"],
            &["executor", "one_sided"],
            &["testing"],
        ],
    )
    .only(&[("control", &["types"])])
    .without_unsafe(&["planning", "control"]),
    Layers::new("planning", &[&["topology"], &["schedule"], &["algorithm"], &["plan", "verify"]]),
];

const CUDA: &[Layers] = &[Layers::new(
    "",
    &[&["driver"], &["kernel"], &["p2p", "net"], &["window"], &["launch"], &["executor"]],
)];

const LIBRARY: &[Layers] = &[
    Layers::new(
        "",
        &[
            &["sys"],
            &["settings"],
            &["logging", "machine"],
            &["bootstrap"],
            &["transports"],
            &["one_sided", "planning", "shape"],
            &["host", "gpu"],
        ],
    ),
    Layers::new(
        "bootstrap",
        &[
            &["runtime"],
            &["net"],
            &["root"],
            &["launcher", "control", "lobby"],
            &["job"],
            &["rendezvous"],
            &["builder", "child"],
        ],
    ),
];

const COMMAND: &[Layers] = &[Layers::new(
    "",
    &[
        &["duplicate", "hardware", "install_paths", "output", "running"],
        &["launch"],
        &["bench"],
        &["check_transport", "exec", "info", "model", "run", "status", "trace"],
        &["doctor", "tune"],
    ],
)];

const SOCKET: &[Layers] = &[Layers::new(
    "tcp",
    &[
        &["address", "key", "limits", "ports"],
        &["socket"],
        &["diagnosis", "framed", "handshake"],
        &["connector", "dial", "listener"],
        &["manager"],
        &["links"],
    ],
)];

/// The root file of each crate that has layers. The other crates are checked for circles only.
const LAYERED: [(&str, &[Layers]); 5] = [
    ("ccl-core/src/lib.rs", CORE),
    ("ccl-socket/src/lib.rs", SOCKET),
    ("ccl-cuda/src/lib.rs", CUDA),
    ("src/lib.rs", LIBRARY),
    ("cli/main.rs", COMMAND),
];

pub fn check() -> Result<Outcome> {
    let mut reports = vec![rules::check_crates(&dependency_tree()?, &CRATES)];
    for file in root_files()? {
        let layers = LAYERED.iter().find(|(name, _)| *name == file).map_or(&[][..], |it| it.1);
        let source = Crate::parse(Path::new(&file), &|it| fs::read_to_string(root().join(it)))?;
        reports.push(rules::check_modules(&source, layers));
    }
    reports.iter().flatten().for_each(|violation| println!("{violation}"));
    let passed = reports.iter().filter(|violations| violations.is_empty()).count();
    if passed < reports.len() {
        println!("Move what is imported to a lower layer. The layers are listed in {}.", file!());
    }
    Ok(Outcome::Ran { passed, failed: reports.len() - passed })
}

fn dependency_tree() -> Result<String> {
    let mut tree = plain("tree");
    tree.args(["--workspace", "--all-features", "--locked", "--edges=normal,build"]);
    tree.args(["--depth=1", "--prefix=depth", "--no-dedupe"]).read()
}

fn root_files() -> Result<Vec<String>> {
    let mut files = Vec::from(LAYERED.map(|(file, _)| file.to_owned()));
    files.push("xtask/src/main.rs".into());
    for entry in fs::read_dir(root())? {
        let file = format!("{}/src/lib.rs", entry?.file_name().display());
        if root().join(&file).exists() && !files.contains(&file) {
            files.push(file);
        }
    }
    Ok(files)
}
