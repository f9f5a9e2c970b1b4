//! Landlock: everything read-only but the covered directories and an allowance.

use std::path::PathBuf;

use landlock::{ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};

use crate::daemon::{Workspace, absolute, state_dir};
use crate::error::{Error, Result};
use crate::policy::{Settings, config_dir};
use crate::sys::{self, escape};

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
];

/// The paths that stay writable. One that holds a store or the settings does not.
pub fn writable(workspaces: &[&Workspace], settings: &Settings) -> Result<Vec<PathBuf>> {
    let guarded = workspaces
        .iter()
        .map(|workspace| workspace.layout.dir.clone())
        .chain([state_dir(), config_dir()])
        .map(|dir| absolute(&dir))
        .collect::<Result<Vec<_>>>()?;
    let listed =
        ALLOWANCE.iter().copied().chain(settings.agents.writable.iter().map(String::as_str)).map(sys::expand_home);
    let from_environment = ["TMPDIR", "XDG_CACHE_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME"]
        .into_iter()
        .filter_map(std::env::var_os)
        .map(PathBuf::from);
    let mut paths: Vec<PathBuf> = workspaces.iter().map(|workspace| workspace.place().to_owned()).collect();
    for path in listed.chain(from_environment).filter_map(|path| path.canonicalize().ok()) {
        match guarded.iter().find(|dir| dir.starts_with(&path) || path.starts_with(dir)) {
            Some(dir) => eprintln!("overlayctl: {} stays read-only, because of {}", escape(&path), escape(dir)),
            None => paths.push(path),
        }
    }
    Ok(paths)
}

pub fn restrict_thread(writable: &[PathBuf]) -> Result<()> {
    let writes = AccessFs::from_write(LANDLOCK);
    let rules = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(writes)
        .and_then(Ruleset::create);
    let restricted = rules
        .and_then(|rules| rules.add_rules(path_beneath_rules(writable, writes)))
        .and_then(landlock::RulesetCreated::restrict_self);
    restricted.map(drop).map_err(|err| {
        Error::refused(
            format!("cannot confine the command, so it was not run: {err}"),
            "--confine needs Linux 6.2 or later with Landlock enabled",
        )
    })
}
