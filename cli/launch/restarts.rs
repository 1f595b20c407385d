//! Decides which ranks start again, and when a job is over though replacements still run.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Members that outlast a replacement which saw the job end by this long are not finishing.
const FINISHING_TIME: Duration = Duration::from_secs(5);

/// What a process has written to the file that `CCL_RUN_PROGRESS` names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// It has not joined, or is not a program that uses ccl.
    Started,
    Joined,
    /// The job has ended while it was waiting.
    Late,
}

pub enum Verdict {
    /// With the number of this restart.
    Restart(usize),
    /// It came too late, and the job's own end will tell whether that matters.
    Postpone,
    Fail,
}

pub struct Restarts {
    pub limit: usize,
    used: usize,
    folder: PathBuf,
    is_replacement: Vec<bool>,
    postponed_since: Vec<Option<Instant>>,
    /// Whether a process that had joined the job has exited with status 0.
    has_success: bool,
}

impl Restarts {
    pub fn new(limit: usize, ranks: usize, folder: &Path) -> Self {
        let (is_replacement, postponed_since) = (vec![false; ranks], vec![None; ranks]);
        Self {
            limit,
            used: 0,
            folder: folder.into(),
            is_replacement,
            postponed_since,
            has_success: false,
        }
    }

    /// Makes the empty file for the next process of `rank`.
    pub fn new_progress_file(&self, rank: usize) -> io::Result<PathBuf> {
        let path = self.progress_file(rank);
        fs::write(&path, "").map(|()| path)
    }

    pub fn note_success(&mut self, rank: usize) {
        self.has_success |= self.progress(rank) == Progress::Joined;
    }

    /// Decides about `rank`, which has failed while the `running` ranks go on.
    pub fn judge(&mut self, rank: usize, running: &[usize]) -> Verdict {
        let has_members = running.iter().any(|rank| self.progress(*rank) == Progress::Joined);
        if self.progress(rank) == Progress::Late && (has_members || self.has_success) {
            let since = self.postponed_since[rank].get_or_insert_with(Instant::now);
            if self.has_success || self.used == self.limit || since.elapsed() < FINISHING_TIME {
                return Verdict::Postpone;
            }
        }
        self.postponed_since[rank] = None;
        if self.used == self.limit || self.has_success && !has_members {
            return Verdict::Fail;
        }
        self.used += 1;
        self.is_replacement[rank] = true;
        Verdict::Restart(self.used)
    }

    /// Whether the job has finished, and the `running` ranks are replacements that missed it.
    pub fn are_all_late(&self, running: &[usize]) -> bool {
        let is_late =
            |&rank: &usize| self.is_replacement[rank] && self.progress(rank) != Progress::Joined;
        self.has_success && running.iter().all(is_late)
    }

    fn progress_file(&self, rank: usize) -> PathBuf {
        self.folder.join(format!("progress-{rank}"))
    }

    fn progress(&self, rank: usize) -> Progress {
        match fs::read_to_string(self.progress_file(rank)).unwrap_or_default().lines().last() {
            Some("joined") => Progress::Joined,
            Some("late") => Progress::Late,
            _ => Progress::Started,
        }
    }
}
