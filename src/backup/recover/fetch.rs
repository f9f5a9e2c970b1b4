//! Gets the files and the history out of a repository, a part at a time, and around any damage.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::pages::{DownloadedHistory, saved_pieces};
use super::place::Placer;
use crate::backup::contents::{FILES, HISTORY};
use crate::backup::history_files::{SavedInode, Share};
use crate::backup::restic::{Pick, Repository};
use crate::backup::snapshots::Snapshot;
use crate::error::{Context, Result};
use crate::store::layout::replace_file;
use crate::sys::{self, RelPath, Timestamp};

pub const WRITING: &str = "cannot write the recovered files";
const DOWNLOAD: &str = ".rewindfs-recovering";
const PROGRESS: &str = "progress";
/// A directory of this size is fetched by itself, so that it need not be fetched again after an interruption.
const LEAST_PART: u64 = 64 << 20;
const MOST_PARTS: u64 = 200;
/// restic matches each pattern against each path.
const MOST_PATTERNS: usize = 500;

/// How far a recovery has got.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RecoveryProgress {
    pub snapshot: String,
    /// The instant that was asked for, as it was typed.
    pub at: Option<String>,
    pub began: Timestamp,
    /// The snapshot that history has been fetched from, and what of that is damaged.
    history: Option<(String, Vec<RelPath>)>,
    parts: BTreeSet<RelPath>,
    damaged: BTreeSet<RelPath>,
    /// The paths that came from an earlier snapshot and may be another version, with its time.
    older: Vec<(RelPath, Timestamp)>,
}

impl RecoveryProgress {
    pub fn new(snapshot: &Snapshot, at: Option<String>) -> Self {
        Self {
            snapshot: snapshot.id.clone(),
            at,
            began: Timestamp::now(),
            ..Self::default()
        }
    }

    pub fn load(work: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(work.join(PROGRESS)).ok()?).ok()
    }
}

pub struct Fetcher<'a> {
    pub repository: &'a dyn Repository,
    /// All that may be drawn on, oldest first, and the position of the one that is wanted.
    pub series: &'a [Snapshot],
    pub chosen: usize,
    /// The directory for history and for the progress, beside the store.
    pub work: &'a Path,
    pub placer: Placer<'a>,
    pub progress: RecoveryProgress,
}

/// What the directory lacks of the snapshot.
#[derive(Debug, Default)]
pub struct Shortfall {
    /// Each with its reason.
    pub missing: BTreeMap<RelPath, String>,
    pub older: Vec<(RelPath, Timestamp)>,
}

fn in_files(path: &RelPath) -> RelPath {
    let files = RelPath::root().join(FILES);
    path.rebased(&RelPath::root(), &files).unwrap_or(files)
}

/// The innermost large directories, with their sizes. What is left is the part of the root.
pub fn parts(inodes: &[SavedInode]) -> BTreeMap<RelPath, u64> {
    let mut sizes = BTreeMap::from([(RelPath::root(), 0)]);
    for file in inodes
        .iter()
        .filter(|it| it.share == Share::Whole && it.meta.is_file())
    {
        for dir in file.path.ancestors().skip(1).chain([RelPath::root()]) {
            *sizes.entry(dir).or_default() += file.meta.size;
        }
    }
    let all = sizes[&RelPath::root()];
    sizes.retain(|dir, size| !dir.is_root() && *size >= LEAST_PART.max(all / MOST_PARTS));
    let parents = BTreeSet::from_iter(sizes.keys().map(RelPath::parent));
    sizes.retain(|dir, _| !parents.contains(dir));
    sizes.insert(RelPath::root(), all - sizes.values().sum::<u64>());
    sizes
}

/// A few paths that hold all of `paths`.
fn covering(paths: impl Iterator<Item = RelPath>) -> Vec<RelPath> {
    let mut paths = RelPath::outermost(&Vec::from_iter(paths));
    while paths.len() > MOST_PATTERNS {
        let deepest = paths.iter().map(|it| it.names().count()).max();
        let up = |it: &RelPath| {
            if Some(it.names().count()) == deepest {
                it.parent()
            } else {
                it.clone()
            }
        };
        paths = RelPath::outermost(&Vec::from_iter(paths.iter().map(up)));
    }
    paths
}

fn fresh_directory(dir: &Path) -> Result<()> {
    let made = sys::remove_tree(dir).and_then(|()| fs::DirBuilder::new().mode(0o700).create(dir));
    made.context(WRITING)
}

/// Removes the damaged files from what was restored into `dir`, under each of their names. Returns all those paths.
fn weed(dir: &Path, mut damaged: Vec<RelPath>) -> std::io::Result<Vec<RelPath>> {
    let file = |path: &RelPath| {
        dir.join(path.as_path())
            .symlink_metadata()
            .ok()
            .filter(|it| it.is_file())
    };
    let linked = damaged
        .iter()
        .filter_map(file)
        .filter(|meta| meta.nlink() > 1);
    let linked = BTreeSet::from_iter(linked.map(|meta| meta.ino()));
    if !linked.is_empty() {
        sys::RootDir::open(dir)?.scan(&RelPath::root(), |path, meta| {
            let is_linked =
                meta.nlink > 1 && file(path).is_some_and(|it| linked.contains(&it.ino()));
            damaged.extend(is_linked.then(|| path.clone()));
            true
        })?;
    }
    for path in damaged.iter().filter(|path| file(path).is_some()) {
        let parent = dir.join(path.parent().as_path());
        super::place::opened(&parent, &parent, || {
            fs::remove_file(dir.join(path.as_path()))
        })?;
    }
    Ok(damaged)
}

impl<'a> Fetcher<'a> {
    pub fn save(&self) -> Result<()> {
        let bytes = serde_json::to_vec(&self.progress).context(WRITING)?;
        replace_file(&self.work.join(PROGRESS), &bytes).context(WRITING)
    }

    pub fn download_dir(&self) -> PathBuf {
        self.placer.dir.join(DOWNLOAD)
    }

    pub fn has_part(&self, part: &RelPath) -> bool {
        self.progress.parts.contains(part)
    }

    /// The chosen snapshot and some before it: the nearest ones, and then ever fewer, down to the first.
    /// Neighbours mostly share their packs, and so their damage.
    fn earlier(&self) -> impl Iterator<Item = &'a Snapshot> + use<'a> {
        let (series, chosen) = (self.series, self.chosen);
        let is_tried = move |&back: &usize| back <= 6 || back.is_power_of_two() || back == chosen;
        (0..=chosen)
            .filter(is_tried)
            .map(move |back| &series[chosen - back])
    }

    fn restore(&self, snapshot: &Snapshot, pick: Pick<'_>, dir: &Path) -> Result<Vec<RelPath>> {
        fresh_directory(dir)?;
        weed(dir, self.repository.restore(snapshot, pick, dir)?).context(WRITING)
    }

    /// That of the latest snapshot in which it can be used, with that snapshot.
    pub fn history(&mut self) -> Result<Option<(DownloadedHistory, &'a Snapshot)>> {
        let top = self.work.join("download");
        if let Some((id, damaged)) = &self.progress.history
            && let Some(snapshot) = self.series.iter().find(|it| it.id == *id)
            && let Some(history) = DownloadedHistory::open(&top, damaged)?
        {
            return Ok(Some((history, snapshot)));
        }
        for snapshot in self.earlier() {
            let damaged =
                self.restore(snapshot, Pick::Only(&[RelPath::root().join(HISTORY)]), &top)?;
            if let Some(history) = DownloadedHistory::open(&top, &damaged)? {
                self.mend_versions(&history, &top)?;
                self.progress.history = Some((snapshot.id.clone(), damaged));
                return self.save().map(|()| Some((history, snapshot)));
            }
        }
        Ok(None)
    }

    /// A version that matches its hashes is right, whichever snapshot it comes from.
    fn mend_versions(&self, history: &DownloadedHistory, top: &Path) -> Result<()> {
        let (mut damaged, spare) = (history.damaged_versions()?, self.work.join("spare"));
        let latest = self
            .series
            .last()
            .filter(|_| self.chosen + 1 < self.series.len());
        for snapshot in latest.into_iter().chain(self.earlier()) {
            if damaged.is_empty() {
                break;
            }
            let wanted = covering(damaged.iter().map(|(path, _)| path.clone()));
            self.restore(snapshot, Pick::Only(&wanted), &spare)?;
            damaged.retain(|(path, entry)| {
                saved_pieces(entry, &spare.join(path.parent().as_path())).any(|it| it.is_none())
                    || fs::rename(spare.join(path.as_path()), top.join(path.as_path())).is_err()
            });
        }
        Ok(())
    }

    /// Fetches one of `all` the parts, and moves it into place.
    pub fn part(&mut self, part: &RelPath, all: &BTreeMap<RelPath, u64>) -> Result<()> {
        let (own, download) = ([in_files(part)], self.download_dir());
        let others = all.keys().filter(|it| !it.is_root()).map(in_files);
        let others = Vec::from_iter(others.chain([RelPath::root().join(HISTORY)]));
        let pick = if part.is_root() {
            Pick::AllBut(&others)
        } else {
            Pick::Only(&own)
        };
        let damaged = self.restore(&self.series[self.chosen], pick, &download)?;
        let inside =
            |path: &RelPath| match path.rebased(&in_files(&RelPath::root()), &RelPath::root()) {
                None => path.is_root().then(|| part.clone()),
                inside => inside,
            };
        self.progress
            .damaged
            .extend(damaged.iter().filter_map(inside));
        let files = download.join(FILES);
        if files.exists() {
            self.placer
                .place(&files, &RelPath::root(), true)
                .context(WRITING)?;
        }
        // A part counts as done only once it would outlive a loss of power.
        fs::File::open(&download)
            .and_then(sys::sync_file_system)
            .context(WRITING)?;
        self.progress.parts.insert(part.clone());
        self.save()
    }

    /// Whether the directory has the path as the list has it.
    pub fn has(&self, inode: &SavedInode) -> bool {
        let found = self
            .placer
            .dir
            .join(inode.path.as_path())
            .symlink_metadata();
        match found {
            Ok(found) => {
                sys::Kind::of(found.mode()) == inode.meta.kind()
                    && (!found.is_file() || found.len() == inode.meta.size)
            }
            // A socket is made later, and a directory's mode may keep even its owner out.
            Err(err) => inode.meta.kind() == sys::Kind::Socket || sys::is_denied(&err),
        }
    }

    /// Looks in the chosen snapshot once more, and then in earlier ones, for what is not there yet.
    /// `inodes` is the list of the chosen one, if that could be read.
    pub fn fill_in(&mut self, inodes: &[SavedInode]) -> Result<Shortfall> {
        const DAMAGED: &str = "it is damaged in the backup";
        let is_known = |path: &RelPath| {
            inodes
                .binary_search_by(|it| it.path.cmp(path))
                .ok()
                .map(|at| &inodes[at])
        };
        // What a damaged directory lacks is in the list.
        let damaged = self
            .progress
            .damaged
            .iter()
            .filter(|it| is_known(it).is_none_or(|it| !it.meta.is_dir()));
        let mut missing =
            BTreeMap::from_iter(damaged.map(|path| (path.clone(), DAMAGED.to_owned())));
        for inode in inodes {
            let reason = match inode.share {
                Share::LeftOut => inode
                    .reason
                    .as_deref()
                    .unwrap_or("it was left out of the backup"),
                Share::Regenerable => continue,
                _ if self.has(inode) => continue,
                _ if matches!(inode.meta.kind(), sys::Kind::Char | sys::Kind::Block) => {
                    "only root can make a device"
                }
                _ => DAMAGED,
            };
            missing.insert(inode.path.clone(), reason.into());
        }
        let older = BTreeSet::from_iter(self.progress.older.iter().map(|(path, _)| path));
        missing.retain(|path, _| {
            self.progress.damaged.contains(path)
                || !path
                    .ancestors()
                    .chain([RelPath::root()])
                    .any(|it| older.contains(&it))
        });
        let download = self.download_dir();
        for snapshot in self.earlier() {
            let outermost = RelPath::outermost(missing.keys());
            if outermost.is_empty() {
                break;
            }
            let wanted = covering(outermost.iter().map(in_files));
            let damaged = self.restore(snapshot, Pick::Only(&wanted), &download)?;
            let is_chosen = snapshot.id == self.progress.snapshot;
            for path in outermost {
                let (inner, listed) = (in_files(&path), is_known(&path));
                let source = download.join(inner.as_path());
                let Ok(found) = source.symlink_metadata() else {
                    continue;
                };
                if found.is_dir() && damaged.iter().any(|it| inner.within(it)) {
                    continue;
                }
                let mtime =
                    i128::from(found.mtime()) * 1_000_000_000 + i128::from(found.mtime_nsec());
                let is_same =
                    |it: &SavedInode| (it.meta.size, it.meta.mtime) == (found.len(), mtime);
                if !(is_chosen || (found.is_file() && listed.is_some_and(is_same))) {
                    self.progress.older.push((path.clone(), snapshot.time));
                }
                self.progress.damaged.remove(&path);
                missing.remove(&path);
                if found.is_dir() {
                    self.progress.damaged.retain(|it| !it.within(&path));
                    missing.retain(|it, _| !it.within(&path));
                }
                let left = damaged.iter().filter_map(|it| it.rebased(&inner, &path));
                for path in left {
                    self.progress.damaged.insert(path.clone());
                    missing.insert(path, DAMAGED.into());
                }
                self.placer
                    .place(&source, &path, is_chosen)
                    .context(WRITING)?;
            }
            self.save()?;
        }
        let outermost = BTreeSet::from_iter(RelPath::outermost(missing.keys()));
        missing.retain(|path, _| outermost.contains(path));
        let older = self.progress.older.clone();
        Ok(Shortfall { missing, older })
    }
}
