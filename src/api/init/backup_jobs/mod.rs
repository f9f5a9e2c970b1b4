//! Finds the user's own backup jobs that would leave a covered home out.
//!
//! To a program that stays on one file system, the mount is another one: it skips the home, and
//! exits 0. Jobs are only read here, never run.

mod schedules;
mod script;
mod tools;
mod wrappers;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::api::report::{Report, joined};
use crate::error::{Result, causes};
use crate::location::paths_in;
use crate::sys::{Escaped, escape, mount};

const LONGEST_FILE: u64 = 1 << 20;

causes! {
    enum BackupJobError {
        WouldSkipHome { home: Escaped, jobs: String, otherwise: &'static str } =>
            "these backup jobs stay on one file system, so they leave {home} out while it is covered, and still succeed: {jobs}",
            "add {home} to the paths that each backs up{otherwise}";
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BackupJob {
    pub tool: String,
    /// The file that says what it backs up.
    pub file: String,
    /// The timer or crontab that starts it.
    pub schedule: String,
}

impl Report for Vec<BackupJob> {}

impl std::fmt::Display for BackupJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {}", self.tool, self.file)?;
        if self.file == self.schedule {
            return Ok(());
        }
        write!(f, ", started by {}", self.schedule)
    }
}

/// What one run of a backup program reads.
#[derive(Debug, Default)]
struct Backup {
    tool: &'static str,
    file: PathBuf,
    stays_on_one_disk: bool,
    /// Absolute paths, which may be globs. With none, they could not be worked out.
    sources: Vec<String>,
    excluded: Vec<String>,
}

/// Where a job's relative paths start.
struct JobDirs<'a> {
    home: &'a Path,
    dir: PathBuf,
}

impl JobDirs<'_> {
    /// A word as an absolute path, unless a part of it is unknown.
    fn path(&self, word: &str) -> Option<PathBuf> {
        let in_home = Path::new(word)
            .strip_prefix("~")
            .map(|rest| self.home.join(rest));
        (!word.is_empty() && !word.contains(['$', '`']))
            .then(|| in_home.unwrap_or_else(|_| self.dir.join(word)))
    }
}

fn matches(pattern: &str, path: &Path) -> bool {
    let options = glob::MatchOptions {
        require_literal_separator: true,
        ..Default::default()
    };
    let tidy: PathBuf = Path::new(pattern).components().collect();
    tidy == path
        || tidy.canonicalize().is_ok_and(|real| real == path)
        || glob::Pattern::new(&tidy.to_string_lossy())
            .is_ok_and(|glob| glob.matches_path_with(path, options))
}

impl Backup {
    fn names(&self, dir: &Path) -> bool {
        self.sources.iter().any(|source| matches(source, dir))
    }

    /// Whether it starts above `home`, at or below `top`, and stops at the mount.
    fn stops_at(&self, home: &Path, top: &Path) -> bool {
        let is_excluded = |dir: &Path| self.excluded.iter().any(|it| matches(it, dir));
        let is_above = |dir: &Path| dir.starts_with(top) && self.names(dir);
        self.stays_on_one_disk
            && !self.names(home)
            && !home.ancestors().any(is_excluded)
            && (self.sources.is_empty() || home.ancestors().any(is_above))
    }
}

/// The text of a regular file of moderate size.
fn read_text(file: &Path) -> Option<String> {
    (file.metadata().ok()).filter(|meta| meta.is_file() && meta.len() <= LONGEST_FILE)?;
    let bytes = std::fs::read(file)
        .ok()
        .filter(|bytes| !bytes.contains(&0))?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn files_in(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(paths_in(dir.as_ref()));
    files.sort();
    files
}

/// Of the jobs that this process can read, those that would leave `home` out.
pub fn jobs_that_skip(home: &Path) -> Vec<BackupJob> {
    let mut backups = Vec::new();
    for schedule in schedules::all(home) {
        let found = script::backups_of(&schedule).into_iter();
        backups.extend(found.map(|backup| (schedule.file.clone(), backup)));
    }
    // If the home's own disk has a job, one that starts on another disk was never meant for it.
    let table = mount::table("thread-self").unwrap_or_default();
    let disks = table
        .iter()
        .filter(|disk| !disk.is_rewindfs && home.starts_with(&disk.point));
    let top = disks.map(|disk| &*disk.point).max().filter(|top| {
        let mut on_disk = home.ancestors().filter(|dir| dir.starts_with(top));
        on_disk.any(|dir| backups.iter().any(|(_, backup)| backup.names(dir)))
    });
    let mut jobs: Vec<BackupJob> = backups
        .iter()
        .filter(|(_, backup)| backup.stops_at(home, top.unwrap_or("/".as_ref())))
        .map(|(schedule, backup)| BackupJob {
            tool: backup.tool.into(),
            file: escape(&backup.file),
            schedule: escape(schedule),
        })
        .collect();
    jobs.sort();
    jobs.dedup();
    jobs
}

/// Fails if there are any `jobs`. `otherwise` ends the hint.
pub fn refuse_jobs(home: &Path, jobs: &[BackupJob], otherwise: &'static str) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let (home, jobs) = (home.into(), joined(jobs, "; "));
    Err(BackupJobError::WouldSkipHome {
        home,
        jobs,
        otherwise,
    }
    .into())
}
