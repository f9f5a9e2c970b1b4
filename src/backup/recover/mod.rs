//! Makes a workspace and its store from a snapshot.
//!
//! Invariant: it deletes nothing that it has got right. Whatever stops it, running it again goes on,
//! and the store takes its place only when all is done.

mod fetch;
mod import;
mod pages;
mod parts;
mod place;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use fetch::{Fetcher, WRITING, mtime_of};
pub use fetch::{Recovered, RecoveryProgress};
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
use crate::sys::{self, Access, Alter, RelPath, RootDir, escape};

/// The name in a recovered store of the file with the history that it came from.
pub const RECOVERED_FROM: &str = "recovered-from";
const STORING: &str = "cannot write to the store";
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

/// Where a recovery into the store `layout` keeps its progress. Whoever has reported its result removes that.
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
        if let Some(result) = progress.result.as_ref().filter(|_| self.layout.exists()) {
            return Ok(result.clone());
        }
        let began = progress.began.zoned().strftime("%Y%m%d-%H%M%S");
        let aside = format!(".rewindfs-replaced-{began}");
        let mut fetcher = Fetcher {
            repository: self.repository,
            series: self.series,
            chosen: self.chosen,
            work: &work,
            placer: Placer {
                dir,
                aside: dir.join(&aside),
            },
            progress,
            splits: 0.into(),
        };
        fetcher.save()?;
        let history = fetcher.history()?;
        let is_exact = |from: &Snapshot| from.id == self.series[self.chosen].id;
        let list = history.as_ref().filter(|(_, from)| is_exact(from));
        let list = list.map_or(&[][..], |(history, _)| &history.inodes);
        let mut recovered = self.fetch_files(&mut fetcher, list)?;
        let new_keys = keep_login_keys(dir, &aside);
        let mut skips =
            Vec::from_iter(matches!(new_keys, Ok(true)).then(|| format!("/{LOGIN_KEYS}")));
        skips.extend(self.is_home.then(|| STORES_IN_HOME.into()));
        recovered.keys_fault = new_keys.err().map(|err| sys::describe(&err));
        recovered.replaced = dir.join(&aside).exists().then_some(aside);
        let draft = Layout::new(work.join("store"));
        if let Some((history, from)) = &history {
            let unlike = unlike(&fetcher, &history.inodes, &recovered, is_exact(from));
            self.finish(history, (unlike, skips), &draft, &mut recovered)?;
            recovered.history_until = Some(from.time);
        }
        if list.is_empty() {
            (recovered.files, recovered.bytes) = count(dir).context(WRITING)?;
        }
        fetcher.progress.result = Some(recovered.clone());
        fetcher.save()?;
        let published = history.map(|_| fs::rename(&draft.dir, &self.layout.dir));
        published.transpose().context(STORING).map(|_| recovered)
    }

    fn fetch_files(&self, fetcher: &mut Fetcher<'_>, list: &[SavedInode]) -> Result<Recovered> {
        let parts = parts::parts(list);
        let (mut done, all) = (0, parts.iter().map(|(_, size)| size).sum());
        for (number, (paths, size)) in parts.iter().enumerate() {
            if number >= fetcher.progress.parts {
                (self.on_part)([done, *size, all]);
                fetcher.part(paths)?;
            }
            done += size;
        }
        (self.on_part)([all, 0, all]);
        let recovered = fetcher.fill_in(list)?;
        sys::remove_tree(&fetcher.download_dir())
            .context(WRITING)
            .map(|()| recovered)
    }

    /// Amends the files, and makes the store.
    fn finish(
        &self,
        history: &DownloadedHistory,
        (unlike, skips): (BTreeSet<RelPath>, Vec<String>),
        draft: &Layout,
        recovered: &mut Recovered,
    ) -> Result<()> {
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
        let mut importer = Importer::run(history, &unlike, skips, &mut cursor, draft)?;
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
            .context(STORING)
    }
}

/// The paths that the directory does not have as the list has them. If the list is that of an
/// earlier snapshot, only the mtime and the mode tell.
fn unlike(
    fetcher: &Fetcher<'_>,
    list: &[SavedInode],
    recovered: &Recovered,
    is_exact: bool,
) -> BTreeSet<RelPath> {
    let older = BTreeSet::from_iter(recovered.older.iter().map(|(path, _)| path));
    let is_named = |path: RelPath| older.contains(&path) || recovered.missing.contains_key(&path);
    let has_stamp = |SavedInode { path, meta, .. }: &SavedInode| {
        let found = fetcher.placer.dir.join(path.as_path()).symlink_metadata();
        // The top directory was there before, and has its mode from no snapshot.
        found.is_ok_and(|found| {
            mtime_of(&found) == meta.mtime && (path.is_root() || found.mode() == meta.mode)
        })
    };
    let is_unlike = |it: &&SavedInode| {
        it.share != Share::Regenerable
            && (it.path.ancestors().chain([RelPath::root()]).any(is_named)
                || !(is_exact || (fetcher.has(it) && has_stamp(it))))
    };
    list.iter()
        .filter(is_unlike)
        .map(|it| &it.path)
        .chain(older.iter().copied())
        .cloned()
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
/// It follows no symlink, since root may be recovering another user's files.
fn keep_login_keys(dir: &Path, aside: &str) -> io::Result<bool> {
    let (mut cursor, mut keys) = (RootDir::open(dir)?.cursor(), vec![b'\n']);
    let (own, path) = (
        RelPath::root().join(aside),
        RelPath::root().join(LOGIN_KEYS),
    );
    let Some(mut old) = sys::found(cursor.open(&own.join(LOGIN_KEYS), Access::Read))? else {
        return Ok(false);
    };
    old.read_to_end(&mut keys)?;
    let file = cursor.open(&path, Access::Read)?;
    let meta = cursor.tree().numbering.of(&file)?;
    Alter::Chmod { perm: 0o600 }.apply(&file)?;
    let mut writable = sys::reopen(&file, Access::ReadWrite)?;
    writable.read_to_end(&mut Vec::new())?;
    writable.write_all(&keys)?;
    Alter::Chmod { perm: meta.perm() }
        .apply(&file)
        .map(|_| true)
}
