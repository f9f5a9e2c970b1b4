//! Asks git what work is uncommitted, and makes a guard of it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::error::AgentError;
use crate::error::{Context, Result};
use crate::location::{Location, paths_in};
use crate::store::{Guard, Staged};
use crate::sys::RelPath;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum GuardKind {
    /// If anything is uncommitted, the whole repository is read-only
    Tree,
    /// Only modified and untracked files, and what is staged, are read-only
    Files,
}

/// A path that `git status` lists. `staged` is the object in the index, if that differs from HEAD:
/// all zeros for a staged deletion.
struct Dirty<'a> {
    name: &'a [u8],
    staged: Option<&'a [u8]>,
}

/// `command` is split at its blanks, and `files` follow it.
fn git(dir: &Path, command: &str, files: &[&OsStr]) -> Result<Vec<u8>> {
    let output = Command::new("git")
        // Neither of these caches may stand in for a look at the files.
        .args(["-c", "core.fsmonitor=false"])
        .args(["-c", "core.untrackedCache=false"])
        .args(command.split(' '))
        .args(files)
        // Or `git status` would refresh the index, and so make a step of its own.
        .current_dir(dir)
        .env("GIT_OPTIONAL_LOCKS", "0")
        .stdin(Stdio::null())
        .output()
        .context("a guard needs git, which cannot be run")?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let (dir, message) = (
        dir.into(),
        String::from_utf8_lossy(&output.stderr).trim().into(),
    );
    Err(AgentError::NoRepository { dir, message }.into())
}

/// The changed files that `git status` has been told not to look at, as by `--skip-worktree` or `--assume-unchanged`.
fn hidden_work(top: &Path) -> Result<Vec<Vec<u8>>> {
    let listing = git(top, "ls-files -z -v --stage --recurse-submodules", &[])?;
    let records = listing.split(|&byte| byte == 0);
    let flagged = records.filter(|record| matches!(record, [b'S' | b'a'..=b'z', ..]));
    // Each record is a tag, a mode, an object and a stage, and after a tab the name.
    let entries = flagged.filter_map(|record| {
        let (head, name) = record.split_at(record.iter().position(|&byte| byte == b'\t')?);
        let name = OsStr::from_bytes(&name[1..]);
        Some((
            name,
            head.split(|&byte| byte == b' ').nth(2)?,
            top.join(name).symlink_metadata().ok()?,
        ))
    });
    let (files, others): (Vec<_>, Vec<_>) = entries.partition(|(.., meta)| meta.is_file());
    let mut work: Vec<Vec<u8>> = others
        .iter()
        .filter(|(.., meta)| !meta.is_dir())
        .map(|(name, ..)| name.as_bytes().to_vec())
        .collect();
    for files in files.chunks(256) {
        let names = Vec::from_iter(files.iter().map(|(name, ..)| *name));
        let hashes = git(top, "hash-object --", &names)?;
        let changed = files
            .iter()
            .zip(hashes.split(|&byte| byte == b'\n'))
            .filter(|((_, staged, _), now)| staged != now);
        work.extend(changed.map(|((name, ..), _)| name.as_bytes().to_vec()));
    }
    Ok(work)
}

/// Reads `git status --porcelain=v2 -z --no-renames`.
fn parse(status: &[u8]) -> Vec<Dirty<'_>> {
    let records = status.split(|&byte| byte == 0).filter_map(|record| {
        let fields = |count| Vec::from_iter(record.splitn(count, |&byte| byte == b' '));
        let (name, staged) = match record.first()? {
            b'?' => (record.get(2..)?, None),
            b'u' => (*fields(11).get(10)?, None),
            b'1' => {
                let [_, state, .., object, name] = <[&[u8]; 9]>::try_from(fields(9)).ok()?;
                (name, (!state.starts_with(b".")).then_some(object))
            }
            _ => return None,
        };
        Some(Dirty { name, staged })
    });
    records.collect()
}

/// The guard for the repository that holds `dir`, and the work that it guards. `None` if all is
/// committed, or if there is no repository and none is `required`.
pub fn guard(
    kind: GuardKind,
    workspace: &Location,
    dir: &Path,
    required: bool,
) -> Result<Option<(Guard, Vec<RelPath>)>> {
    let find = "rev-parse --path-format=absolute --show-toplevel --git-dir --git-common-dir";
    let places = match git(dir, find, &[]) {
        Err(err) if !required && err.cause::<AgentError>().is_some() => return Ok(None),
        places => places?,
    };
    let places: Vec<PathBuf> = places
        .split(|&byte| byte == b'\n')
        .take(3)
        .map(|line| OsStr::from_bytes(line).into())
        .collect();
    let [top, git_dir, common_dir] = &places[..] else {
        return Err(AgentError::OldGit.into());
    };
    let list =
        "status --porcelain=v2 -z --no-renames --untracked-files=all --ignore-submodules=none";
    let status = git(dir, list, &[])?;
    let (mut dirty, hidden) = (parse(&status), hidden_work(top)?);
    dirty.extend(hidden.iter().map(|name| Dirty { name, staged: None }));
    if dirty.is_empty() {
        return Ok(None);
    }
    let work: Vec<RelPath> = dirty
        .iter()
        .filter_map(|dirty| workspace.relative(&top.join(OsStr::from_bytes(dirty.name))))
        .collect();
    if kind == GuardKind::Tree {
        // The repository may be larger than the workspace.
        let dirs = [git_dir, common_dir]
            .into_iter()
            .filter_map(|dir| workspace.relative(dir))
            .chain([workspace.relative(top).unwrap_or_default()]);
        return Ok(Some((Guard::Tree(dirs.collect()), work)));
    }

    let (mut paths, mut staged) = (work.clone(), Vec::new());
    for (name, hex) in dirty
        .iter()
        .filter_map(|dirty| Some((dirty.name, String::from_utf8_lossy(dirty.staged?))))
    {
        let object: Vec<u8> = (0..hex.len() / 2)
            .filter_map(|at| u8::from_str_radix(hex.get(2 * at..2 * at + 2)?, 16).ok())
            .collect();
        let object = Some(object).filter(|object| object.iter().any(|&byte| byte != 0));
        if let Some((fan, rest)) = hex.split_at_checked(2).filter(|_| object.is_some()) {
            // Staged contents may exist nowhere else.
            let loose = common_dir.join("objects").join(fan).join(rest);
            let files = match loose.exists() {
                true => vec![loose],
                false => paths_in(&common_dir.join("objects/pack")).collect(),
            };
            paths.extend(files.iter().filter_map(|file| workspace.relative(file)));
        }
        if let Some(index) = workspace.relative(&git_dir.join("index")) {
            staged.push(Staged {
                index,
                name: name.to_vec(),
                object,
            });
        }
    }
    paths.sort();
    paths.dedup();
    Ok(Some((Guard::Files { paths, staged }, work)))
}
