//! Running other programs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the checkout")
}

/// The folder `name` among cargo's build products, which this makes if need be.
pub fn target(name: &str) -> Result<PathBuf> {
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    let folder = root().join(target).join(name);
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder)
}

/// Makes `folder`, or empties it.
pub fn empty_folder(folder: &Path) -> Result<()> {
    let removed = if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) };
    let made = removed.and_then(|()| fs::create_dir_all(folder));
    made.with_context(|| format!("cannot empty {}", folder.display()))
}

/// A command that runs at the top of the checkout.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root()).stdin(Stdio::null());
    command
}

/// Where `PATH` finds `program`.
pub fn which(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Ways to run a command to its end.
pub trait Run {
    /// Shows its output, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// Returns its standard output, and fails if it does.
    fn read(&mut self) -> Result<String>;
    /// Hides its output, and says whether it worked.
    fn succeeds(&mut self) -> bool;
    /// The program and its arguments, for messages.
    fn describe(&self) -> String;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {}", self.describe()))?;
        ensure!(status.success(), "{} ended with {status}", self.describe());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start {}", self.describe()))?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        ensure!(output.status.success(), "{text}{} ended with {}", self.describe(), output.status);
        Ok(text)
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }

    fn describe(&self) -> String {
        let words: Vec<_> = [self.get_program()].into_iter().chain(self.get_args()).collect();
        format!("`{}`", words.join(OsStr::new(" ")).display())
    }
}
