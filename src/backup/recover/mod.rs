//! Makes a workspace and its store from a snapshot.
//!
//! Invariant: it deletes nothing that it has got right. Whatever stops it, running it again goes on,
//! and the store takes its place only when all is done.

mod fetch;
mod import;
mod pages;
mod place;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

pub use fetch::RecoveryProgress;
use fetch::{Fetcher, Shortfall, WRITING};
use import::Importer;
use pages::DownloadedHistory;
use place::Placer;

use super::BackupError;
use super::history_files::{SavedInode, Share};
use super::restic::Repository;
use super::scope::STORES_IN_HOME;
use super::snapshots::Snapshot;
use crate::error::{Context, Result};
use crate::store::{Identity, Layout};
use crate::sys::{self, RelPath, RootDir, Timestamp, escape};

/// The name in a recovered store of the file with the history that it came from.
pub const RECOVERED_FROM: &str = "recovered-from";
const LOGIN_KEYS: &str = ".ssh/authorized_keys";

pub struct Recovery<'a> {
    pub repository: &'a dyn Repository,
    /// Oldest first, and the position of the one that is wanted.
    pub series: &'a [Snapshot],
    pub chosen: usize,
    pub dir: &'a Path,
    /// The store, which is not there yet.
    pub layout: &'a Layout,
    pub is_home: bool,
    /// Hears how many bytes are done, how many the next part has, and how many there are.
    pub on_part: &'a dyn Fn([u64; 3]),
}

#[derive(Debug, Default)]
pub struct Recovered {
    pub files: u64,
    pub bytes: u64,
    pub regenerable: Vec<RelPath>,
    /// Each with its reason.
    pub missing: BTreeMap<RelPath, String>,
    /// What came from an earlier snapshot, with its time.
    pub older: Vec<(RelPath, Timestamp)>,
    /// Where the files are that were in the way.
    pub replaced: Option<PathBuf>,
    /// How far history reaches. `None` if it is lost.
    pub history_until: Option<Timestamp>,
    pub damaged_versions: BTreeSet<RelPath>,
    pub has_lost_entries: bool,
    /// Whether it is a home's of format 2, which has only the repositories.
    pub is_partial: bool,
}

/// Where an unfinished recovery into the store `layout` keeps its progress.
pub fn work_dir(layout: &Layout) -> PathBuf {
    layout.dir.with_added_extension("recovering")
}

impl Recovery<'_> {
    pub fn run(&self, progress: RecoveryProgress) -> Result<Recovered> {
        let (work, dir) = (work_dir(self.layout), self.dir);
        fs::create_dir_all(dir).context(format_args!("cannot create {}", escape(dir)))?;
        let made = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&work);
        let lock = made.and_then(|()| fs::File::open(&work)).context(WRITING)?;
        lock.try_lock()
            .map_err(|_| BackupError::Recovering { dir: dir.into() })?;
        let began = progress.began.zoned().strftime("%Y%m%d-%H%M%S");
        let aside = dir.join(format!(".rewindfs-replaced-{began}"));
        let mut fetcher = Fetcher {
            repository: self.repository,
            series: self.series,
            chosen: self.chosen,
            work: &work,
            placer: Placer {
                dir,
                aside: aside.clone(),
            },
            progress,
        };
        fetcher.save()?;
        let history = fetcher.history()?;
        let is_exact = |from: &Snapshot| from.id == self.series[self.chosen].id;
        let list = history.as_ref().filter(|(_, from)| is_exact(from));
        let list = list.map_or(&[][..], |(history, _)| &history.inodes);
        let Shortfall { missing, older } = self.fetch_files(&mut fetcher, list)?;
        let mut recovered = Recovered {
            missing,
            older,
            replaced: aside.exists().then_some(aside),
            ..Recovered::default()
        };
        let has_new_keys = keep_login_keys(&fetcher.placer.aside, dir).context(WRITING)?;
        let mut skips = Vec::from_iter(has_new_keys.then(|| format!("/{LOGIN_KEYS}")));
        skips.extend(self.is_home.then(|| STORES_IN_HOME.into()));
        if let Some((history, from)) = &history {
            let unlike = unlike(&fetcher, &history.inodes, &recovered, is_exact(from));
            self.finish(history, (unlike, skips), &work, &mut recovered)?;
            recovered.history_until = Some(from.time);
        }
        if list.is_empty() {
            (recovered.files, recovered.bytes) = count(dir).context(WRITING)?;
        }
        sys::remove_tree(&work).context(WRITING).map(|()| recovered)
    }

    fn fetch_files(&self, fetcher: &mut Fetcher<'_>, list: &[SavedInode]) -> Result<Shortfall> {
        let parts = fetch::parts(list);
        let (mut done, all) = (0, parts.values().sum());
        // The root's part is last, since it has the directories above the others.
        for (part, &size) in parts.iter().rev() {
            if !fetcher.has_part(part) {
                (self.on_part)([done, size, all]);
                fetcher.part(part, &parts)?;
            }
            done += size;
        }
        (self.on_part)([all, 0, all]);
        let shortfall = fetcher.fill_in(list)?;
        sys::remove_tree(&fetcher.download_dir())
            .context(WRITING)
            .map(|()| shortfall)
    }

    /// Amends the files, and makes the store.
    fn finish(
        &self,
        history: &DownloadedHistory,
        (unlike, skips): (BTreeSet<RelPath>, Vec<String>),
        work: &Path,
        recovered: &mut Recovered,
    ) -> Result<()> {
        const STORING: &str = "cannot write to the store";
        let draft = Layout::new(work.join("store"));
        sys::remove_tree(&draft.dir).context(STORING)?;
        draft.create()?;
        let tree =
            RootDir::open(self.dir).context(format_args!("cannot open {}", escape(self.dir)))?;
        let tree = draft.numbered_tree(tree, true);
        let mut cursor = tree.cursor();
        let alike = || {
            history
                .inodes
                .iter()
                .filter(|it| !unlike.contains(&it.path))
        };
        place::amend(&mut cursor, alike()).context(WRITING)?;
        for SavedInode {
            path, meta, share, ..
        } in &history.inodes
        {
            if *share == Share::Regenerable {
                recovered.regenerable.push(path.clone());
            } else if meta.is_file() && !unlike.contains(path) {
                recovered.files += 1;
                recovered.bytes += meta.size;
            }
        }
        recovered.is_partial = history.inodes[0].share == Share::Part;
        let mut importer = Importer::run(history, &unlike, skips, &mut cursor, &draft)?;
        recovered.damaged_versions = std::mem::take(&mut importer.damaged);
        recovered.has_lost_entries = importer.lost_pages > 0;
        fs::File::open(self.dir)
            .and_then(sys::sync_file_system)
            .context(WRITING)?;
        importer.finish()?;
        let source = &self.series[self.chosen].history;
        Identity::of(self.dir, &tree)
            .and_then(|identity| draft.set_identity(&identity))
            .and_then(|()| draft.set_home(self.is_home))
            .and_then(|()| draft.publish(RECOVERED_FROM, source.as_bytes()))
            .and_then(|()| fs::rename(&draft.dir, &self.layout.dir))
            .context(STORING)
    }
}

/// The paths of the list that the directory does not have in that version. If the list is that of an
/// earlier snapshot, only a file's mtime tells.
fn unlike(
    fetcher: &Fetcher<'_>,
    list: &[SavedInode],
    recovered: &Recovered,
    is_exact: bool,
) -> BTreeSet<RelPath> {
    let older = BTreeSet::from_iter(recovered.older.iter().map(|(path, _)| path));
    let is_named = |path: RelPath| older.contains(&path) || recovered.missing.contains_key(&path);
    let has_mtime = |SavedInode { path, meta, .. }: &SavedInode| {
        let found = fetcher.placer.dir.join(path.as_path()).symlink_metadata();
        found.is_ok_and(|found| {
            i128::from(found.mtime()) * 1_000_000_000 + i128::from(found.mtime_nsec()) == meta.mtime
        })
    };
    let is_unlike = |it: &&SavedInode| {
        it.share != Share::Regenerable
            && (it.path.ancestors().chain([RelPath::root()]).any(is_named)
                || !(is_exact || (fetcher.has(it) && has_mtime(it))))
    };
    list.iter()
        .filter(is_unlike)
        .map(|it| it.path.clone())
        .collect()
}

fn count(dir: &Path) -> std::io::Result<(u64, u64)> {
    let (mut files, mut bytes) = (0, 0);
    RootDir::open(dir)?.scan(&RelPath::root(), |_, meta| {
        if meta.is_file() {
            (files, bytes) = (files + 1, bytes + meta.size);
        }
        true
    })?;
    Ok((files, bytes))
}

/// Whoever could log in to the new machine still can. Returns whether that took adding their keys.
fn keep_login_keys(aside: &Path, dir: &Path) -> std::io::Result<bool> {
    let Some(keys) = sys::found(fs::read(aside.join(LOGIN_KEYS)))? else {
        return Ok(false);
    };
    let file = dir.join(LOGIN_KEYS);
    fs::write(&file, [fs::read(&file)?, keys].join(&b'\n')).map(|()| true)
}
