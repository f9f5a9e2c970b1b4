//! Makes everything read-only to an agent but the covered directories and an allowance.
//!
//! A mount namespace does that where one may be made. Landlock is the fallback, because it forbids
//! the mounts that an agent's own sandbox needs.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    path_beneath_rules,
};

use super::error::{AgentError, CannotStart};
use super::git::GitDirs;
use crate::error::{Result, describe};
use crate::location::{Location, absolute, state_dir};
use crate::policy::{Settings, config_dir};
use crate::sys;

/// The first version that covers truncation: Linux 6.2.
const LANDLOCK: ABI = ABI::V3;

/// Temporary files, devices, caches, and the state of well-known agents.
const ALLOWANCE: &[&str] = &[
    "/tmp",
    "/var/tmp",
    "/dev",
    "/proc",
    "~/.cache",
    "~/.npm",
    "~/.cargo/registry",
    "~/.cargo/git",
    "~/.cargo/.package-cache",
    "~/.cargo/.global-cache",
    "~/.claude",
    "~/.claude.json",
    "~/.codex",
    "~/.gemini",
    "~/.cursor",
    "~/.aider",
    "~/.copilot",
    "~/.qwen",
    "~/.local/share/amp",
    "~/.local/share/opencode",
    "~/.local/state/opencode",
];

#[derive(Debug)]
pub struct Confinement {
    writable: Vec<PathBuf>,
    /// Parts of the allowance that stay read-only, each with the store or settings that it holds.
    pub withheld: Vec<(PathBuf, PathBuf)>,
    pub uses_landlock: bool,
}

/// This program, about to enter a namespace. That takes a process with one thread.
fn helper() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("overlayctl").arg("confined");
    command
}

pub fn can_use_namespace() -> bool {
    helper()
        .current_dir("/")
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success())
}

/// Becomes `command`, in a namespace. With no command, only tries whether that is allowed.
pub fn exec_in_namespace(writable: &[PathBuf], command: &[OsString]) -> Result<()> {
    sys::namespace::enter_read_only(writable).map_err(|err| AgentError::CannotConfine {
        cause: describe(&err),
    })?;
    let Some((program, args)) = command.split_first() else {
        return Ok(());
    };
    Err(CannotStart::new(program, &Command::new(program).args(args).exec()).into())
}

/// `dirs` are the covered directories.
pub fn choose(
    workspaces: &[&Location],
    dirs: &[PathBuf],
    settings: &Settings,
) -> Result<Confinement> {
    let guarded = workspaces
        .iter()
        .map(|workspace| workspace.layout.dir.clone())
        .chain([state_dir(), config_dir()])
        .map(|dir| absolute(&dir))
        .collect::<Result<Vec<_>>>()?;
    let listed = ALLOWANCE
        .iter()
        .copied()
        .chain(settings.agents.writable.iter().map(String::as_str))
        .map(sys::expand_home);
    let from_environment = [
        "TMPDIR",
        "XDG_CACHE_HOME",
        "CLAUDE_CONFIG_DIR",
        "CODEX_HOME",
    ]
    .into_iter()
    .filter_map(std::env::var_os)
    .map(PathBuf::from);
    let mut paths = dirs.to_vec();
    // A linked worktree commits into the git directory of another.
    let gits = dirs.iter().filter_map(|dir| Some(GitDirs::of(dir)?.common));
    paths.extend(gits.filter(|git| !dirs.iter().any(|dir| git.starts_with(dir))));
    let mut withheld = Vec::new();
    for path in listed
        .chain(from_environment)
        .flat_map(|it| it.canonicalize())
    {
        let overlaps = |dir: &&PathBuf| dir.starts_with(&path) || path.starts_with(dir);
        match guarded.iter().find(overlaps) {
            Some(dir) => withheld.push((path, dir.clone())),
            None => paths.push(path),
        }
    }
    Ok(Confinement {
        writable: paths,
        withheld,
        uses_landlock: !can_use_namespace(),
    })
}

/// The command that runs `words`, in a namespace if `confinement` uses one.
pub fn command(words: &[OsString], confinement: Option<&Confinement>) -> Command {
    let Some(confinement) = confinement.filter(|it| !it.uses_landlock) else {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        return command;
    };
    let mut helper = helper();
    helper.args(&confinement.writable).arg("--").args(words);
    helper
}

impl Confinement {
    /// With Landlock, confines this thread and all that it starts.
    pub fn restrict_thread(&self) -> Result<()> {
        if !self.uses_landlock {
            return Ok(());
        }
        let writes = AccessFs::from_write(LANDLOCK);
        let restrict = || {
            Ruleset::default()
                .set_compatibility(CompatLevel::HardRequirement)
                .handle_access(writes)?
                .create()?
                .add_rules(path_beneath_rules(&self.writable, writes))?
                .restrict_self()
        };
        restrict().map_err(|err| AgentError::CannotConfine {
            cause: err.to_string(),
        })?;
        Ok(())
    }
}
