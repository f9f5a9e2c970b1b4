//! What one snapshot holds: `files/`, which is a manifest, and `history/`.
//!
//! restic reads a file again unless its inode number, size and times are as before. So these follow
//! from what a file is, and not from when it is shown.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::history_files::{
    self, ABOUT, About, CHANGES, ENTRIES, FORMAT, INODES, Privacy, SavedInode, Share, encode,
};
use super::manifest::{Listed, Manifest, ManifestSummary, Refresh};
use super::reader::FileReader;
use super::scope::BackupScope;
use crate::error::Result;
use crate::history::History;
use crate::store::{Base, Body, Instant, Layout, Loss};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{self, Ino, Meta, RootDir, Timestamp};
use crate::tree::{Doubt, OrDoubt, Recipe, Split};

pub const FILES: &str = "files";
pub const HISTORY: &str = "history";
/// Inodes with neighbouring numbers share a page.
const INODES_IN_PAGE: u64 = 1024;

/// Something that is not below `files/`.
enum Made {
    Directory(Vec<(String, Made)>),
    File(MadeFile),
}

#[derive(Clone)]
enum MadeFile {
    Bytes(Arc<[u8]>),
    /// The bytes that an entry has saved, one piece after the other.
    Saved(Arc<Body>),
}

pub struct SnapshotTree {
    /// After the workspace's items come those of `history/`, and of the top.
    pub manifest: Manifest,
    pub top: usize,
    /// The files that could not be read, and why.
    pub failures: BTreeMap<Ino, String>,
    /// Whether a version in history was gone when its turn came.
    pub has_expired: bool,
    made: FxHashMap<usize, MadeFile>,
    /// The directory `history/inodes`.
    inodes: usize,
    reader: FileReader,
}

fn number_of(text: &[u8]) -> u64 {
    let hash = blake3::hash(text);
    (hash.as_bytes().first_chunk()).map_or(0, |head| u64::from_le_bytes(*head))
}

fn encoded(value: &impl minicbor::Encode<()>) -> Result<Made> {
    Ok(Made::File(MadeFile::Bytes(encode(value)?.into())))
}

/// All of `history/` but the inodes.
fn history_up_to(history: History, layout: &Layout, at: Instant) -> Result<Vec<(String, Made)>> {
    let about = About {
        format: FORMAT,
        at,
        base: Base {
            adopted: history.index.adopted()?,
            last_step: history.index.progress()?.last_step,
            ..history.base.clone()
        },
    };
    let (mut privacy, mut pages) = (Privacy::new(layout, &history)?, Vec::new());
    history_files::pages_of_entries(&history.index, at.seq, &mut privacy, |entries| {
        let mut files = vec![(ENTRIES.into(), encoded(&entries)?)];
        for entry in entries {
            let saved = history_files::saved_bytes(entry);
            let file = saved.map(|saved| Made::File(MadeFile::Saved(saved.body.clone().into())));
            files.extend(file.map(|file| (entry.seq.0.to_string(), file)));
        }
        pages.push((entries[0].seq.0.to_string(), Made::Directory(files)));
        Ok(())
    })?;
    Ok(vec![
        (ABOUT.into(), encoded(&about)?),
        (CHANGES.into(), Made::Directory(pages)),
        (INODES.into(), Made::Directory(Vec::new())),
    ])
}

impl SnapshotTree {
    /// As of `at`, or else of now.
    pub fn take(
        layout: &Layout,
        tree: Option<&RootDir>,
        scope: &BackupScope,
        at: Option<Instant>,
        refresh: Refresh<'_>,
    ) -> Result<Self> {
        let history = refresh()?;
        let at = at.map_or_else(|| history.last_instant(), Ok)?;
        let (pages, manifest) = std::thread::scope(|threads| {
            let pages = threads.spawn(|| history_up_to(history, layout, at));
            let manifest = Manifest::take(tree, scope, at, refresh);
            let pages = pages.join();
            (
                pages.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                manifest,
            )
        });
        let mut manifest = manifest?;
        let top = manifest.items.len();
        let mut root = Listed::new("", top, made_meta(Ino::ROOT, None));
        root.children = top + 1..top + 3;
        let files = Listed {
            name: FILES.into(),
            share: Share::Whole,
            ..manifest.items[0].clone()
        };
        let ino = Ino(number_of(HISTORY.as_bytes()) | 1 << 63);
        let history = Listed::new(HISTORY, top, made_meta(ino, None));
        manifest.items.extend([root, files, history]);
        let mut contents = Self {
            manifest,
            top,
            failures: BTreeMap::new(),
            has_expired: false,
            made: FxHashMap::default(),
            inodes: 0,
            reader: FileReader::new(tree),
        };
        contents.fill(top + 2, pages?);
        contents.inodes = contents.manifest.items[top + 2].children.end - 1;
        contents.leave_out_failures().map(|()| contents)
    }

    fn fill(&mut self, dir: usize, mut names: Vec<(String, Made)>) {
        names.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        let items = &mut self.manifest.items;
        let (first, above) = (items.len(), items[dir].meta.ino.0);
        items[dir].children = first..first + names.len();
        for (name, made) in &names {
            let ino = Ino(number_of(format!("{above}/{name}").as_bytes()) | 1 << 63);
            let file = match made {
                Made::File(file) => Some(file),
                Made::Directory(_) => None,
            };
            items.push(Listed::new(name, dir, made_meta(ino, file)));
        }
        for (index, (_, made)) in (first..).zip(names) {
            match made {
                Made::File(file) => _ = self.made.insert(index, file),
                Made::Directory(names) => self.fill(index, names),
            }
        }
    }

    /// Takes the files that could not be read out of the snapshot, and lists the inodes as they are then.
    pub fn leave_out_failures(&mut self) -> Result<()> {
        for item in &mut self.manifest.items {
            self.failures
                .get(&item.meta.ino)
                .into_iter()
                .for_each(|it| item.leave_out(it));
        }
        self.failures.clear();
        let (manifest, mut pages) = (&self.manifest, Vec::new());
        let (mut order, ino) = (manifest.reached(), |index: &usize| {
            manifest.items[*index].meta.ino
        });
        order.sort_by_key(ino);
        let number = |index: &usize| ino(index).0 / INODES_IN_PAGE;
        for page in order.chunk_by(|one, other| number(one) == number(other)) {
            let saved = page.iter().map(|&index| {
                let Listed {
                    meta,
                    share,
                    details,
                    ..
                } = &manifest.items[index];
                let details = details.as_deref().cloned().unwrap_or_default();
                SavedInode {
                    path: manifest.path(index),
                    // A file that was only read must not have its page sent again.
                    meta: Meta {
                        atime: meta.mtime,
                        ..*meta
                    },
                    link: details.extras.link,
                    holes: details.holes,
                    share: *share,
                    xattrs: details.extras.xattrs,
                    reason: details.fault,
                }
            });
            pages.push((
                number(&page[0]).to_string(),
                encoded(&Vec::from_iter(saved))?,
            ));
        }
        self.fill(self.inodes, pages);
        Ok(())
    }

    pub fn summary(&self) -> ManifestSummary {
        let mut summary = self.manifest.summary();
        for index in self.saved_versions() {
            let reason = |fault| {
                format!("it is an earlier version, and {fault}; run `overlayctl verify --repair`")
            };
            let fault = self.manifest.items[index].fault();
            summary
                .missing
                .extend(fault.map(|fault| (self.path(index), reason(fault))));
        }
        summary
    }

    /// The attributes that restic is shown.
    pub fn shown(&self, index: usize) -> Meta {
        let (meta, now) = (self.manifest.items[index].meta, self.manifest.at.time);
        if index == self.top || index > self.top + 1 {
            return meta;
        }
        // A file's ctime can stay as it is over a change in the same tick, so a new one is read again next time.
        let tick = if meta.ctime.0 % SECOND == 0 {
            2 * SECOND
        } else {
            2 * FILE_CLOCK_LAG
        };
        let is_new = meta.is_file() && (now.plus(-tick)..=Timestamp::now()).contains(&meta.ctime);
        Meta {
            // FUSE keeps 1 for its own root.
            ino: Ino(meta.ino.0.wrapping_add(1)),
            ctime: if is_new { now } else { meta.ctime },
            ..meta
        }
    }

    pub fn children(&self, dir: usize) -> Range<usize> {
        self.manifest.items[dir].children.clone()
    }

    pub fn has(&self, index: usize) -> bool {
        self.manifest.items[index].share == Share::Whole
    }

    pub fn has_xattrs(&self) -> bool {
        let mut extras = self.manifest.items.iter().filter_map(Listed::extras);
        extras.any(|extras| !extras.xattrs.is_empty())
    }

    /// The files with the bytes that history has saved.
    pub fn saved_versions(&self) -> impl Iterator<Item = usize> {
        let saved = self
            .made
            .iter()
            .filter(|(_, file)| matches!(file, MadeFile::Saved(_)));
        saved.map(|(index, _)| *index)
    }

    /// From the top of the snapshot.
    pub fn path(&self, index: usize) -> sys::RelPath {
        let item = &self.manifest.items[index];
        match index {
            0 => sys::RelPath::root().join(FILES),
            _ if index == self.top => sys::RelPath::root(),
            _ if index < self.top => self.path(0).join(self.manifest.path(index).as_path()),
            _ => self.path(item.parent).join(&item.name),
        }
    }

    /// Up to `size` bytes. A file that cannot be read is noted among the failures.
    pub fn read(
        &mut self,
        index: usize,
        offset: u64,
        size: u64,
        refresh: Refresh<'_>,
    ) -> Option<Vec<u8>> {
        let end = self.manifest.items[index].meta.size.min(offset + size);
        let fault = match self
            .read_range(index, offset.min(end)..end, refresh)
            .split()
        {
            Ok(Ok(bytes)) => return Some(bytes),
            // The store has let go of it since the instant.
            Ok(Err(Doubt::Lost(Loss::Expired))) if index > self.top => {
                self.has_expired = true;
                return None;
            }
            Ok(Err(doubt)) => doubt.to_string(),
            Err(err) => err.to_string(),
        };
        self.failures
            .insert(self.manifest.items[index].meta.ino, fault);
        None
    }

    fn read_range(
        &mut self,
        index: usize,
        range: Range<u64>,
        refresh: Refresh<'_>,
    ) -> OrDoubt<Vec<u8>> {
        match self.made.get(&index) {
            _ if range.is_empty() => Ok(Vec::new()),
            None => self.reader.read(&self.manifest, index, range, refresh),
            Some(MadeFile::Bytes(bytes)) => {
                Ok(bytes[range.start as usize..range.end as usize].to_vec())
            }
            Some(MadeFile::Saved(body)) => {
                self.reader
                    .read_saved(index, || Recipe::of_pieces(body), range, refresh)
            }
        }
    }

    pub fn release_history(&mut self) {
        self.reader.release_history();
    }
}

fn made_meta(ino: Ino, file: Option<&MadeFile>) -> Meta {
    let (mode, size, version) = match file {
        None => (sys::S_IFDIR | 0o700, 0, 0),
        Some(MadeFile::Bytes(bytes)) => {
            (sys::S_IFREG | 0o600, bytes.len() as u64, number_of(bytes))
        }
        Some(MadeFile::Saved(body)) => {
            let blobs = Vec::from_iter(body.pieces().iter().map(|piece| piece.blob.0));
            let size = body.pieces().iter().map(|piece| u64::from(piece.len)).sum();
            (sys::S_IFREG | 0o600, size, number_of(blobs.as_flattened()))
        }
    };
    // As a time, that lies between 1970 and 2006.
    let version = (version >> 4) as i64;
    Meta {
        ino,
        mode,
        size,
        nlink: 1,
        uid: sys::uid(),
        gid: sys::gid(),
        mtime: version.into(),
        ctime: Timestamp(version),
        ..Meta::default()
    }
}
