//! Makes a fork a linked worktree, with the commit, the index and the submodules of its instant.
//!
//! `git worktree add` would want an empty directory, and run the user's hooks. So git is asked only
//! for refs and objects, and the few files that make a worktree are written here.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Seek, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::copy::copy;
use super::listing::Listing;
use super::moment::Moment;
use crate::error::{Context, Result, causes};
use crate::policy::git_files;
use crate::policy::git_index::{self, SHARED_PREFIX};
use crate::store::ForkId;
use crate::sys::{self, Escaped, RelPath, RootDir, escape};
use crate::tree::Doubt;

/// What a worktree has of its own, besides HEAD. A rebase is not among it: it would move the origin's branch.
const OWN_FILES: &[&str] = &[
    "index",
    "config.worktree",
    "info/sparse-checkout",
    "MERGE_HEAD",
    "MERGE_MODE",
    "MERGE_MSG",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
];
/// In the fork's git directory. It tells the fork from a later worktree in the same place.
const MARK: &str = "rewindfs-fork";

causes! {
    pub enum GitError {
        Failed { command: String, cause: Escaped } => "`git {command}` failed: {cause}", "`git fsck` checks the repository";
        BadBranch { name: Escaped } => "\"{name}\" cannot name a branch", "choose another with --branch", usage;
        BranchExists { name: Escaped } => "there is already a branch {name}", "choose another with --branch, or leave that out";
    }
}

/// The files of a git directory that could not be copied there, and why.
pub type Missing = BTreeMap<PathBuf, Doubt>;

/// A git directory, to run git on.
#[derive(Debug, Clone)]
pub struct Git(pub PathBuf);

impl Git {
    /// Returns what git printed, without the last newline.
    fn feed(&self, words: &[&OsStr], input: &[u8]) -> Result<String> {
        let mut git = Command::new("git");
        // A hook or an alias that has started this command may have pointed git elsewhere.
        for name in [
            "WORK_TREE",
            "INDEX_FILE",
            "COMMON_DIR",
            "OBJECT_DIRECTORY",
            "NAMESPACE",
        ] {
            git.env_remove(format!("GIT_{name}"));
        }
        git.env("GIT_DIR", &self.0).env("GIT_NO_LAZY_FETCH", "1");
        git.args(["-c", "core.hooksPath=/dev/null"]).args(words);
        let output = sys::stream::memory_file("input").and_then(|mut file| {
            file.write_all(input).and_then(|()| file.rewind())?;
            git.current_dir("/").stdin(Stdio::from(file)).output()
        });
        let output = output.context("cannot run git")?;
        if !output.status.success() {
            let cause = OsStr::from_bytes(output.stderr.trim_ascii()).into();
            let command = escape(words[0]);
            return Err(GitError::Failed { command, cause }.into());
        }
        Ok(String::from_utf8_lossy(output.stdout.trim_ascii_end()).into())
    }

    fn run(&self, words: &[&str]) -> Result<String> {
        self.feed(&Vec::from_iter(words.iter().map(OsStr::new)), b"")
    }

    /// Fails if git is not installed.
    pub fn is_repository(&self) -> Result<bool> {
        match self.run(&["rev-parse", "--git-dir"]) {
            Err(err) if err.cause::<GitError>().is_some() => Ok(false),
            asked => asked.map(|_| true),
        }
    }

    fn resolve(&self, name: &str) -> Option<String> {
        self.run(&["rev-parse", "--quiet", "--verify", name]).ok()
    }

    /// The branch that is checked out.
    pub fn branch(&self) -> Option<String> {
        self.run(&["symbolic-ref", "--quiet", "--short", "HEAD"])
            .ok()
    }

    /// Goes on to a new branch at the same commit.
    pub fn start_branch(&self, name: &str) -> Result<()> {
        let branch = format!("refs/heads/{name}");
        if let Some(commit) = self.resolve("HEAD") {
            self.run(&["update-ref", &branch, &commit, ""])?;
        }
        self.run(&["symbolic-ref", "HEAD", &branch]).map(drop)
    }

    /// The id and the subject of each commit since `start` that `other` lacks, newest first.
    pub fn commits_since(
        &self,
        start: Option<&str>,
        other: Option<&Self>,
    ) -> Vec<(String, String)> {
        let theirs = other.and_then(|other| other.resolve("HEAD"));
        let mut words = vec![
            "rev-list",
            "--format=oneline",
            "--ignore-missing",
            "HEAD",
            "--not",
        ];
        words.extend(start.into_iter().chain(theirs.as_deref()));
        let listed = self.run(&words).unwrap_or_default();
        let commit = |line: &str| line.split_once(' ').map(|it| (it.0.into(), it.1.into()));
        listed.lines().filter_map(commit).collect()
    }

    /// Whether the name is a branch's, or a directory of branches, or that of an unborn one.
    fn has_branch(&self, name: &str) -> Result<bool> {
        let full = format!("refs/heads/{name}");
        let heads = crate::location::paths_in(&self.0.join("worktrees")).chain([self.0.clone()]);
        let mut heads =
            heads.filter_map(|dir| git_files::branch(&std::fs::read(dir.join("HEAD")).ok()?));
        Ok(heads.any(|branch| branch.as_bytes() == full.as_bytes())
            || !self.run(&["for-each-ref", "--count=1", &full])?.is_empty())
    }

    /// Whether this is the git directory of some other worktree than that fork.
    pub fn is_anothers(&self, fork: ForkId) -> bool {
        let mark = std::fs::read_to_string(self.0.join(MARK));
        self.0.exists() && mark.ok() != Some(format!("{}\n", fork.0))
    }
}

/// A checkout's git directories, in the tree of a `Moment`.
pub struct GitPaths {
    pub own: RelPath,
    pub common: RelPath,
}

/// What git knew of a checkout at an instant.
pub struct GitState {
    paths: GitPaths,
    /// `None` before the first commit.
    pub commit: Option<String>,
    files: Vec<(PathBuf, Vec<u8>)>,
}

fn put(file: &Path, bytes: &[u8]) -> Result<()> {
    let made = file.parent().map_or(Ok(()), std::fs::create_dir_all);
    (made.and_then(|()| std::fs::write(file, bytes)))
        .context(format_args!("cannot write {}", escape(file)))
}

/// The commit of HEAD. Refs can be kept in several ways, so git reads a copy of those that matter.
fn head_commit(moment: &mut Moment<'_>, paths: &GitPaths) -> Result<Option<String>> {
    let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
    let (common, own) = (scratch.path().join("git"), scratch.path().join("own"));
    let head = moment.read(&paths.own.join("HEAD"))?.unwrap_or_default();
    let branch = git_files::branch(&head).filter(|it| it.name() != ".invalid");
    let mut shared =
        Vec::from(["HEAD", "config", "packed-refs"].map(|it| RelPath::root().join(it)));
    shared.extend(branch);
    let mut private = vec![RelPath::root().join("HEAD")];
    for (dir, names) in [(&paths.common, &mut shared), (&paths.own, &mut private)] {
        let tables = moment.names(&dir.join("reftable"))?.unwrap_or_default();
        names.extend(
            tables
                .iter()
                .map(|it| RelPath::root().join("reftable").join(it)),
        );
    }
    for (dir, names, copy) in [
        (&paths.common, shared, &common),
        (&paths.own, private, &own),
    ] {
        for name in names {
            let bytes = moment.read(&dir.join(name.as_path()))?;
            bytes.map_or(Ok(()), |bytes| put(&copy.join(name.as_path()), &bytes))?;
        }
    }
    put(&own.join("commondir"), b"../git\n")?;
    for dir in ["objects", "refs"] {
        std::fs::create_dir_all(common.join(dir)).context("cannot make a temporary directory")?;
    }
    let git = Git(if paths.own == paths.common {
        common
    } else {
        own
    });
    git.run(&["rev-parse", "--git-dir"])?;
    Ok(git.resolve("HEAD"))
}

impl GitState {
    pub fn read(moment: &mut Moment<'_>, paths: GitPaths) -> Result<Self> {
        let mut names = moment.names(&paths.own)?.unwrap_or_default();
        names.retain(|name| name.as_bytes().starts_with(SHARED_PREFIX.as_bytes()));
        let mut files = Vec::new();
        for name in names
            .into_iter()
            .chain(OWN_FILES.iter().map(OsString::from))
        {
            let bytes = moment.read(&paths.own.join(&name))?;
            files.extend(bytes.map(|bytes| (name.into(), bytes)));
        }
        let commit = head_commit(moment, &paths)?;
        Ok(Self {
            paths,
            commit,
            files,
        })
    }
}

/// The parts of a repository that belong to one fork.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Worktree {
    /// Its own git directory, in that of the repository.
    own: OsString,
    pub branch: String,
    commit: Option<String>,
}

impl Worktree {
    /// Chooses the names, and takes that of its git directory. Also returns whether this process may do so.
    pub fn reserve(
        common: &Git,
        dir: &Path,
        branch: Option<&str>,
        state: &GitState,
    ) -> Result<(Self, bool)> {
        let name = dir.file_name().unwrap_or_default().to_string_lossy();
        let name = name.replace(|c: char| !c.is_alphanumeric() && c != '_', "-");
        let name = Some(name.trim_matches('-')).filter(|it| !it.is_empty() && *it != "HEAD");
        let name = name.unwrap_or("fork");
        if let Some(name) = branch {
            let is_valid = common.run(&["check-ref-format", &format!("refs/heads/{name}")]);
            if is_valid.is_err() || name.starts_with('-') || name == "HEAD" {
                return Err(GitError::BadBranch { name: name.into() }.into());
            } else if common.has_branch(name)? {
                return Err(GitError::BranchExists { name: name.into() }.into());
            }
        }
        let (list, mut number) = (common.0.join("worktrees"), 0);
        loop {
            number += 1;
            let name = if number == 1 {
                name.into()
            } else {
                format!("{name}-{number}")
            };
            if branch.is_none() && common.has_branch(&name)? {
                continue;
            }
            // Forks that are made at once agree on their names by this.
            let own = list.join(&name);
            let made = std::fs::create_dir_all(&list).and_then(|()| std::fs::create_dir(&own));
            let is_reserved = match made.as_ref().map_err(io::Error::raw_os_error) {
                Err(Some(sys::EEXIST)) if own.exists() => continue,
                Err(Some(sys::EROFS | sys::EPERM | sys::EACCES)) => false,
                _ => made
                    .map(|()| true)
                    .context(format_args!("cannot create {}", escape(&own)))?,
            };
            let worktree = Self {
                own: own.into(),
                branch: branch.map_or(name, Into::into),
                commit: state.commit.clone(),
            };
            return Ok((worktree, is_reserved));
        }
    }

    pub fn own(&self) -> &Path {
        self.own.as_ref()
    }

    fn common(&self) -> Git {
        Git(self.own().ancestors().nth(2).unwrap_or(self.own()).into())
    }

    /// What the fork's `.git` holds.
    pub fn pointer(&self) -> Vec<u8> {
        [b"gitdir: ", self.own.as_bytes(), b"\n"].concat()
    }

    /// Whether the repository has the commit, with all that it needs, and what the index stages.
    fn has_objects(&self) -> Result<bool> {
        let git = self.common();
        let staged = git_index::read(&self.own().join("index")).unwrap_or_default();
        let blobs = staged
            .iter()
            .filter(|entry| entry.mode & sys::S_IFMT != 0o160000);
        let hex = |id: &[u8]| String::from_iter(id.iter().map(|byte| format!("{byte:02x}"))) + "\n";
        let ids = String::from_iter(blobs.map(|entry| hex(&entry.object)));
        let words = ["cat-file", "--batch-check=%(objectname)", "--buffer"].map(OsStr::new);
        let is_whole = |commit: &String| {
            let words = ["rev-list", "--quiet", "--objects", commit, "--not", "--all"];
            git.run(&words).is_ok()
        };
        Ok(!git.feed(&words, ids.as_bytes())?.contains("missing")
            && self.commit.iter().all(is_whole))
    }

    /// Makes the branch and the git directory of the fork at `dir`.
    pub fn register(
        &self,
        (id, dir): (ForkId, &Path),
        moment: &mut Moment<'_>,
        state: &GitState,
    ) -> Result<Missing> {
        let (own, common) = (self.own(), self.common());
        put(&own.join(MARK), format!("{}\n", id.0).as_bytes())?;
        for (name, bytes) in &state.files {
            put(&own.join(name), bytes)?;
        }
        for key in ["core.worktree", "core.bare"] {
            _ = set_config(
                &own.join("config.worktree"),
                &["--unset".as_ref(), key.as_ref()],
            );
        }
        let modules = state.paths.own.join("modules");
        let mut missing = copy_missing(moment, &modules, &own.join("modules"))?;
        // A rewind or `git gc` may have removed them since.
        if !self.has_objects()? {
            let objects = state.paths.common.join("objects");
            let mut lost = copy_missing(moment, &objects, &common.0.join("objects"))?;
            if !lost.is_empty() && !self.has_objects()? {
                missing.append(&mut lost);
            }
        }
        let branch = format!("refs/heads/{}", self.branch);
        if let Some(commit) = &self.commit {
            let message = format!("fork {}", id.0);
            common.run(&[
                "update-ref",
                "--create-reflog",
                "-m",
                &message,
                &branch,
                commit,
                "",
            ])?;
        }
        let dot_git = dir.join(".git").into_os_string().into_vec();
        put(&own.join("commondir"), b"../..\n")?;
        if common.0.join("reftable").exists() {
            put(&own.join("HEAD"), b"ref: refs/heads/.invalid\n")?;
            put(&own.join("reftable/tables.list"), b"")?;
            Git(own.into()).run(&["symbolic-ref", "HEAD", &branch])?;
        } else {
            put(&own.join("HEAD"), format!("ref: {branch}\n").as_bytes())?;
        }
        put(&own.join("gitdir"), &[&dot_git[..], b"\n"].concat()).map(|()| missing)
    }

    /// Takes away as much as `register` has made, and nothing of a fork that chose the same names.
    pub fn unregister(&self, id: ForkId) -> Result<()> {
        let (own, common) = (self.own(), self.common());
        _ = std::fs::remove_dir(own);
        if !Git(own.into()).is_anothers(id) {
            sys::remove_tree(own).context(format_args!("cannot remove {}", escape(own)))?;
        }
        _ = std::fs::remove_dir(common.0.join("worktrees"));
        let branch = format!("refs/heads/{}", self.branch);
        let made_by = common.run(&["reflog", "show", "--format=%gs", &branch, "--"]);
        if let Some(commit) = &self.commit
            && made_by.is_ok_and(|message| message == format!("fork {}", id.0))
        {
            common.run(&["update-ref", "-d", &branch, commit])?;
        }
        Ok(())
    }
}

pub(super) fn set_config(file: &Path, words: &[&OsStr]) -> Result<()> {
    if !file.exists() {
        return Ok(());
    }
    let start = ["config".as_ref(), "--file".as_ref(), file.as_os_str()];
    let outside = Git("/nonexistent".into());
    outside.feed(&[&start, words].concat(), b"").map(drop)
}

/// Copies a directory of the instant, without what `to` has already. Returns what is missing there still.
pub(super) fn copy_missing(moment: &mut Moment<'_>, from: &RelPath, to: &Path) -> Result<Missing> {
    let mut listing = Listing::of(moment, from, true)?;
    let place = |(path, doubt): (RelPath, Doubt)| (to.join(path.as_path()), doubt);
    let mut missing = Missing::from_iter(std::mem::take(&mut listing.left).into_iter().map(place));
    missing.retain(|path, _| !path.is_file());
    if !listing.has(&RelPath::root()) {
        return Ok(missing);
    }
    listing.retain_files(|path| to.join(path.as_path()).symlink_metadata().is_err());
    let opened = std::fs::create_dir_all(to).and_then(|()| RootDir::open(to));
    let into = opened.context(format_args!("cannot write {}", escape(to)))?;
    let mut copied = copy(&listing, moment, &into, &|_, _| ())?;
    copied.finish()?;
    missing.extend(copied.left.into_iter().map(place));
    Ok(missing)
}
