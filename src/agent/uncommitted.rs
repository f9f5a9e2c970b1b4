//! Asks git what work is uncommitted, and makes a guard of it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::error::AgentError;
use crate::error::{Context, Result};
use crate::location::Location;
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

fn git(dir: &Path, args: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
    let output = Command::new("git")
        // Neither of these caches may stand in for a look at the files.
        .args([
            "-c",
            "core.fsmonitor=false",
            "-c",
            "core.untrackedCache=false",
        ])
        .args(args)
        // Or `git status` would refresh the index, and so make a step of its own.
        .current_dir(dir)
        .env("GIT_OPTIONAL_LOCKS", "0")
        .stdin(Stdio::null())
        .output()
        .context("a guard needs git, which cannot be run")?;
    let message = String::from_utf8_lossy(&output.stderr).trim().into();
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(AgentError::NoRepository {
            dir: dir.into(),
            message,
        }
        .into())
    }
}

/// The changed files that `git status` has been told not to look at, as by `--skip-worktree` or `--assume-unchanged`.
fn hidden_work(top: &Path) -> Result<Vec<Vec<u8>>> {
    let listing = git(
        top,
        &["ls-files", "-z", "-v", "--stage", "--recurse-submodules"],
    )?;
    let flagged = listing.split(|&byte| byte == 0).filter(|record| {
        record
            .first()
            .is_some_and(|tag| *tag == b'S' || tag.is_ascii_lowercase())
    });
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
        let args: Vec<&OsStr> = ["hash-object", "--"]
            .map(OsStr::new)
            .into_iter()
            .chain(files.iter().map(|(name, ..)| *name))
            .collect();
        let hashes = git(top, &args)?;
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
        let fields = |count| {
            record
                .splitn(count, |&byte| byte == b' ')
                .collect::<Vec<_>>()
        };
        match record.first()? {
            b'?' => Some(Dirty {
                name: record.get(2..)?,
                staged: None,
            }),
            b'u' => Some(Dirty {
                name: fields(11).get(10)?,
                staged: None,
            }),
            b'1' => <[&[u8]; 9]>::try_from(fields(9))
                .ok()
                .map(|[_, state, .., object, name]| Dirty {
                    name,
                    staged: (!state.starts_with(b".")).then_some(object),
                }),
            _ => None,
        }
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
    let places = match git(
        dir,
        &[
            "rev-parse",
            "--path-format=absolute",
            "--show-toplevel",
            "--git-dir",
            "--git-common-dir",
        ],
    ) {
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
    let status = git(
        dir,
        &[
            "status",
            "--porcelain=v2",
            "-z",
            "--no-renames",
            "--untracked-files=all",
            "--ignore-submodules=none",
        ],
    )?;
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
            let packs = || {
                std::fs::read_dir(common_dir.join("objects/pack"))
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path())
                    .collect()
            };
            paths.extend(
                if loose.exists() { vec![loose] } else { packs() }
                    .iter()
                    .filter_map(|file| workspace.relative(file)),
            );
        }
        staged.extend(
            workspace
                .relative(&git_dir.join("index"))
                .map(|index| Staged {
                    index,
                    name: name.to_vec(),
                    object,
                }),
        );
    }
    paths.sort();
    paths.dedup();
    Ok(Some((Guard::Files { paths, staged }, work)))
}
