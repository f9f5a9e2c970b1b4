//! Gets the files and the history out of a repository, a part at a time, and around any damage.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::pages::{DownloadedHistory, saved_pieces};
use super::parts::MOST_PATTERNS;
use super::place::Placer;
use crate::backup::contents::{FILES, HISTORY};
use crate::backup::history_files::{SavedInode, Share};
use crate::backup::restic::Repository;
use crate::backup::snapshots::Snapshot;
use crate::error::{Context, Result};
use crate::store::layout::replace_file;
use crate::sys::{self, RelPath, Timestamp};

pub const WRITING: &str = "cannot write the recovered files";
const DOWNLOAD: &str = ".rewindfs-recovering";
const PROGRESS: &str = "progress";
/// So often, a restore that damage has stopped is tried again in halves.
const MOST_SPLITS: usize = 200;

/// How far a recovery has got.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RecoveryProgress {
    pub snapshot: String,
    /// The instant that was asked for, as it was typed.
    pub at: Option<String>,
    pub began: Timestamp,
    /// The snapshot that history has been fetched from, and what of that is damaged.
    history: Option<(String, Vec<RelPath>)>,
    /// How many of the parts are done.
    pub parts: usize,
    damaged: BTreeSet<RelPath>,
    /// The paths that came from an earlier snapshot and may be another version, with its time.
    older: Vec<(RelPath, Timestamp)>,
    /// Set once only the store has yet to take its place.
    pub result: Option<Recovered>,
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
        postcard::from_bytes(&fs::read(work.join(PROGRESS)).ok()?).ok()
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
    pub splits: Cell<usize>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Recovered {
    pub files: u64,
    pub bytes: u64,
    pub regenerable: Vec<RelPath>,
    /// Each with its reason.
    pub missing: BTreeMap<RelPath, String>,
    /// What came from an earlier snapshot, with its time.
    pub older: Vec<(RelPath, Timestamp)>,
    /// The name of the directory with the files that were in the way.
    pub replaced: Option<String>,
    /// Why the keys of the new machine were not added to the recovered ones.
    pub keys_fault: Option<String>,
    /// How far history reaches. `None` if it is lost.
    pub history_until: Option<Timestamp>,
    pub damaged_versions: BTreeSet<RelPath>,
    pub has_lost_entries: bool,
    /// Whether it is a home's of format 2, which has only the repositories.
    pub is_partial: bool,
}

pub fn mtime_of(meta: &fs::Metadata) -> i128 {
    i128::from(meta.mtime()) * i128::from(sys::clock::SECOND) + i128::from(meta.mtime_nsec())
}

fn in_files(path: &RelPath) -> RelPath {
    let files = RelPath::root().join(FILES);
    path.rebased(&RelPath::root(), &files).unwrap_or(files)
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
        let bytes = postcard::to_allocvec(&self.progress)
            .map_err(std::io::Error::other)
            .context(WRITING)?;
        replace_file(&self.work.join(PROGRESS), &bytes).context(WRITING)
    }

    pub fn download_dir(&self) -> PathBuf {
        self.placer.dir.join(DOWNLOAD)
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

    /// Leaves in `dir` only whole files. Returns the paths that are damaged.
    fn restore(
        &self,
        snapshot: &Snapshot,
        paths: Vec<RelPath>,
        dir: &Path,
    ) -> Result<Vec<RelPath>> {
        let (attempt, mut damaged) = (dir.with_added_extension("part"), Vec::new());
        let aside = attempt.join("twice");
        let mut groups = VecDeque::from([paths]);
        fresh_directory(dir)?;
        while let Some(mut group) = groups.pop_front() {
            fresh_directory(&attempt)?;
            if let Some(found) = self.repository.restore(snapshot, &group, &attempt)? {
                damaged.extend(weed(&attempt, found).context(WRITING)?);
                let placer = Placer {
                    dir,
                    aside: aside.clone(),
                };
                placer
                    .place(&attempt, &RelPath::root(), false)
                    .context(WRITING)?;
                continue;
            }
            let may_split = self.splits.replace(self.splits.get() + 1) < MOST_SPLITS;
            let inner = match &group[..] {
                _ if !may_split => Vec::new(),
                [one] => self.repository.children(snapshot, one),
                _ => std::mem::take(&mut group),
            };
            damaged.extend(group.into_iter().filter(|_| inner.is_empty()));
            let size = inner.len().div_ceil(2).clamp(1, MOST_PATTERNS);
            groups.extend(inner.chunks(size).map(<[_]>::to_vec));
        }
        sys::remove_tree(&attempt)
            .context(WRITING)
            .map(|()| damaged)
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
            let damaged = self.restore(snapshot, vec![RelPath::root().join(HISTORY)], &top)?;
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
            self.restore(snapshot, wanted, &spare)?;
            damaged.retain(|(path, entry)| {
                saved_pieces(entry, &spare.join(path.parent().as_path())).any(|it| it.is_none())
                    || fs::rename(spare.join(path.as_path()), top.join(path.as_path())).is_err()
            });
        }
        Ok(())
    }

    /// Fetches the next part, and moves it into place.
    pub fn part(&mut self, paths: &[RelPath]) -> Result<()> {
        let (wanted, download) = (paths.iter().map(in_files).collect(), self.download_dir());
        for path in self.restore(&self.series[self.chosen], wanted, &download)? {
            match path.rebased(&in_files(&RelPath::root()), &RelPath::root()) {
                Some(inside) => _ = self.progress.damaged.insert(inside),
                None => self.progress.damaged.extend(paths.iter().cloned()),
            }
        }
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
        self.progress.parts += 1;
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
    pub fn fill_in(&mut self, inodes: &[SavedInode]) -> Result<Recovered> {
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
            let damaged = self.restore(snapshot, wanted, &download)?;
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
                let stamp = (found.len(), mtime_of(&found), found.mode());
                let is_same =
                    |it: &SavedInode| (it.meta.size, it.meta.mtime, it.meta.mode) == stamp;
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
        Ok(Recovered {
            missing,
            older,
            ..Recovered::default()
        })
    }
}
