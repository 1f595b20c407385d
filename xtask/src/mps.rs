//! Runs programs whose ranks share a GPU.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::shell::{Run, command, which};

const MPS_CONTROL: &str = "nvidia-cuda-mps-control";

/// A private MPS daemon, where MPS is installed. Without one, processes that share a GPU take
/// turns, and each exchange between them lasts milliseconds.
pub struct Mps(Option<PathBuf>);

impl Mps {
    pub fn start() -> Result<Self> {
        if which(MPS_CONTROL).is_none() {
            eprintln!("{MPS_CONTROL} is not installed, so ranks that share a GPU will be slow");
            return Ok(Self(None));
        }
        // It holds a socket, whose path must be short.
        let folder = std::env::temp_dir().join(format!("ccl-mps-{}", std::process::id()));
        fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let mps = Self(Some(folder));
        mps.serve(&mut command(MPS_CONTROL)).arg("-d").run()?;
        Ok(mps)
    }

    /// Makes `command` a client.
    pub fn serve<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let names = ["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"];
        command.envs(self.0.iter().flat_map(|folder| names.map(|name| (name, folder))))
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        let Some(folder) = &self.0 else { return };
        if let Ok(mut control) = self.serve(&mut command(MPS_CONTROL)).stdin(Stdio::piped()).spawn()
        {
            let _ = control.stdin.take().map(|mut input| input.write_all(b"quit -t 2\n"));
            let _ = control.wait();
        }
        let _ = fs::remove_dir_all(folder);
    }
}
