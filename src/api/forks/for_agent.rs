//! Makes and removes the worktrees that Claude Code asks its hooks for.
//!
//! The hooks are the user's, for every project. So where nothing is covered, git makes the worktree.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;

use super::find::Fork;
use super::make::{ForkOptions, fork};
use super::remove::remove_fork;
use crate::api::workspace::{Workspace, locate};
use crate::error::{Context, Result, causes};
use crate::fork::worktree::GitError;
use crate::location::{Location, repositories_above};
use crate::sys::{Escaped, RelPath, escape};

/// Where Claude Code keeps them itself, in the repository.
const WORKTREES: &str = ".claude/worktrees";

causes! {
    enum WorktreeError {
        BadEvent { cause: String } => "the input is no WorktreeCreate or WorktreeRemove event: {cause}",
            "this command is meant to be started by Claude Code; `overlayctl setup claude --worktrees` installs it";
        BadName { name: Escaped } => "\"{name}\" cannot name a worktree", "choose a name without `..` that does not start with /";
        NoRepository { dir: Escaped } => "{dir} is in no repository, and no mount covers it", "run `git init` or `overlayctl init` there";
        NotAllGone { dir: Escaped, reason: String } => "{dir} is not all gone: {reason}", "`overlayctl fork --remove` lists what stays";
    }
}

#[derive(Deserialize)]
#[serde(tag = "hook_event_name")]
enum WorktreeEvent {
    WorktreeCreate { cwd: PathBuf, name: PathBuf },
    WorktreeRemove { worktree_path: PathBuf },
}

fn git_worktree(dir: &Path, words: &[&OsStr]) -> Result<()> {
    let mut git = Command::new("git");
    git.arg("worktree")
        .args(words)
        .current_dir(dir)
        .stdin(Stdio::null());
    let output = git.output().context("cannot run git")?;
    if !output.status.success() {
        let cause = String::from_utf8_lossy(output.stderr.trim_ascii())
            .into_owned()
            .into();
        let command = "worktree".into();
        return Err(GitError::Failed { command, cause }.into());
    }
    Ok(())
}

fn create(cwd: &Path, name: &Path) -> Result<PathBuf> {
    let relative = RelPath::from_path(name).filter(|it| !it.is_root());
    let relative = relative.ok_or(WorktreeError::BadName { name: name.into() })?;
    let (cwd, home) = (locate("/".as_ref(), cwd)?, crate::sys::home());
    let top = repositories_above(&cwd).next();
    let dir = match top {
        Some(top) => top.join(WORKTREES),
        // A fork that is no worktree cannot lie in its origin.
        None => home.join(WORKTREES).join(Location::name_of(&cwd)),
    };
    let dir = dir.join(relative.as_path());
    // A session that is resumed asks for the one that it had.
    if dir.join(".git").is_file() || Fork::find(&dir)?.is_some() {
        return Ok(dir);
    } else if Location::mounted_at(top.unwrap_or(&cwd)).is_some() {
        let (when, branch) = ("now".into(), None);
        let options = ForkOptions { when, dir, branch };
        return Ok(fork(&Workspace::open(&cwd)?, &options, &|_, _| ())?
            .directory
            .0);
    }
    let top = top.ok_or(WorktreeError::NoRepository { dir: (&cwd).into() })?;
    git_worktree(top, &["add".as_ref(), dir.as_ref()]).map(|()| dir)
}

fn remove(dir: &Path) -> Result<()> {
    let Some(fork) = Fork::find(dir)? else {
        // Nothing could bring its work back, so git refuses if there is any.
        return git_worktree(dir, &["remove".as_ref(), dir.as_ref()]);
    };
    let (origin, command) = (
        fork.origin(),
        format!("overlayctl fork --remove {}", escape(dir)),
    );
    match remove_fork(&origin, dir, &command, &|_, _| ())?
        .left
        .first()
    {
        Some(left) => {
            let (dir, reason) = (dir.into(), left.to_string());
            Err(WorktreeError::NotAllGone { dir, reason }.into())
        }
        None => Ok(()),
    }
}

/// Returns the worktree, if the event asks for one.
pub fn answer_worktree_event(input: impl std::io::Read) -> Result<Option<PathBuf>> {
    let event = serde_json::from_reader(std::io::BufReader::new(input));
    match event.map_err(|err| WorktreeError::BadEvent {
        cause: escape(err.to_string()),
    })? {
        WorktreeEvent::WorktreeCreate { cwd, name } => create(&cwd, &name).map(Some),
        WorktreeEvent::WorktreeRemove { worktree_path } => {
            remove(&locate("/".as_ref(), &worktree_path)?).map(|()| None)
        }
    }
}
