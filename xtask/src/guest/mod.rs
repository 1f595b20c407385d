//! An emulated machine with two Soft-RoCE NICs, `rxe0` and `rxe1`, on one switch of its own.

mod image;

use std::path::Path;
use std::process::Command;
use std::{env, fs, process};

use anyhow::{Context, Result, bail, ensure};

use crate::cargo;
use crate::shell::{Run, command, target};
use crate::suite::Outcome;

/// The guest's timeout. Only a hang should reach it.
const LIMIT_SECONDS: &str = "900";

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments. It sees this machine's files but can write only to $TMPDIR
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

/// The suite `verbs`.
pub fn test() -> Result<Outcome> {
    if let Some(reason) = image::unsupported_reason() {
        return Ok(Outcome::Skipped(reason.into()));
    }
    // Tests alone do not build the plugin. With them, it shares their dependencies' features.
    cargo::workspace("build")?.args(["--lib", "--tests"]).run()?;
    // Not `current_exe`, which a build of the workspace may have replaced by now.
    let xtask = target("debug")?.join("xtask");
    let runner = format!("target.'cfg(unix)'.runner=[{xtask:?}, 'guest']");
    let tests = ["--test", "plugins", "--", "--ignored", "--test-threads=1", "verbs::"];
    cargo::test(&[&["--config", &runner], &tests[..]].concat())
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(reason) = image::unsupported_reason() {
        bail!(reason);
    }
    let (image, job) = (image::prepare()?, target(&format!("guest/{}", process::id()))?);
    fs::write(job.join("command"), script(&args.command)?)?;
    image::pack(&image, &job.join("initrd"))?;
    let emulated = emulator(&image, &job).status().context("cannot start the emulator")?;
    let status = fs::read_to_string(job.join("status"));
    let console = fs::read_to_string(job.join("console")).unwrap_or_default();
    fs::remove_dir_all(job)?;
    ensure!(emulated.code() != Some(124), "the guest ran for over {LIMIT_SECONDS} s\n{console}");
    let status = status.with_context(|| format!("the guest failed\n{console}"))?;
    process::exit(status.trim().parse()?)
}

fn script(words: &[String]) -> Result<String> {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let is_passed = |name: &str| ["CCL_", "NCCL_", "RUST_"].iter().any(|it| name.starts_with(it));
    let variables = env::vars_os()
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .filter(|variable| is_passed(variable));
    let words: Vec<_> = variables.chain(words.iter().cloned()).map(|word| quote(&word)).collect();
    let folder = quote(&env::current_dir()?.to_string_lossy());
    Ok(format!("ulimit -l unlimited; cd {folder} && exec env {}\n", words.join(" ")))
}

/// It runs in the folder `job`, and gives the guest no NIC that leads outside.
fn emulator(image: &Path, job: &Path) -> Command {
    let part = |path: &str| image.join("emulator").join(path);
    let libraries = [part("usr/lib/x86_64-linux-gnu"), part("lib/x86_64-linux-gnu")];
    let mut qemu = command("timeout");
    qemu.args(["--foreground", LIMIT_SECONDS]).arg(part("usr/bin/qemu-system-x86_64"));
    qemu.env("LD_LIBRARY_PATH", libraries.map(|it| it.into_os_string()).join(":".as_ref()));
    qemu.env("QEMU_MODULE_DIR", part("usr/lib/x86_64-linux-gnu/qemu")).current_dir(job);
    qemu.arg("-L").arg(part("usr/share/qemu")).arg("-L").arg(part("usr/share/seabios"));
    // KVM can hang where the machine is itself a guest, so this always emulates.
    let options = "-accel tcg -cpu max -smp 2 -m 2G -nodefaults -display none -no-reboot \
        -initrd initrd -serial file:console \
        -device virtio-serial -chardev stdio,id=output -device virtconsole,chardev=output \
        -virtfs local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap \
        -virtfs local,path=.,mount_tag=job,security_model=none";
    qemu.args(options.split_whitespace()).arg("-kernel").arg(image.join("kernel"));
    qemu.args([
        "-append",
        "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check",
    ]);
    qemu
}
