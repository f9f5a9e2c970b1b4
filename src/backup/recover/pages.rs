//! The `history/` of a snapshot, once it is on the disk. Nothing in it is trusted unchecked.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::backup::BackupError;
use crate::backup::contents::HISTORY;
use crate::backup::history_files::{
    self, ABOUT, About, CHANGES, ENTRIES, FORMAT, INODES, SavedInode,
};
use crate::error::{Context, Result};
use crate::store::layout::numbered;
use crate::store::{BlobId, Entry, Piece, Seq};
use crate::sys::{Meta, RelPath};

pub struct DownloadedHistory {
    /// The directory that holds `history/`.
    top: PathBuf,
    pub about: About,
    /// In order of their paths, so that the root is first.
    pub inodes: Vec<SavedInode>,
}

fn read_page<T: for<'a> minicbor::Decode<'a, ()>>(file: &Path) -> Option<T> {
    history_files::decode(&fs::read(file).ok()?)
}

/// Each piece that the entry has saved, or `None` for one that does not match its hash.
pub fn saved_pieces(entry: &Entry, page: &Path) -> impl Iterator<Item = Option<Vec<u8>>> + use<> {
    let pieces = history_files::saved_bytes(entry).map(|saved| saved.body.pieces().to_vec());
    let file = (pieces.as_ref()).and_then(|_| File::open(page.join(entry.seq.0.to_string())).ok());
    pieces
        .into_iter()
        .flatten()
        .map(move |Piece { len, blob, .. }| {
            let mut bytes = Vec::new();
            file.as_ref()?
                .take(len.into())
                .read_to_end(&mut bytes)
                .ok()?;
            (BlobId::of(&bytes) == blob).then_some(bytes)
        })
}

impl DownloadedHistory {
    /// `None` if a part is damaged without which no other can be used. `damaged` are restic's findings.
    pub fn open(top: &Path, damaged: &[RelPath]) -> Result<Option<Self>> {
        let history = RelPath::root().join(HISTORY);
        let (list, changes) = (history.join(INODES), history.join(CHANGES));
        let is_vital = |path: &RelPath| path.within(&list) || changes.within(path);
        let about = read_page::<About>(&top.join(HISTORY).join(ABOUT));
        let Some(about) = about.filter(|_| !damaged.iter().any(is_vital)) else {
            return Ok(None);
        };
        if about.format > FORMAT {
            return Err(BackupError::NewerFormat.into());
        }
        let list = top.join(list.as_path());
        let numbers = numbered(&list, "").context("cannot read the recovered history")?;
        let pages = numbers
            .iter()
            .map(|it| read_page::<Vec<SavedInode>>(&list.join(it.to_string())));
        let Some(pages) = Option::<Vec<_>>::from_iter(pages) else {
            return Ok(None);
        };
        let mut inodes = Vec::from_iter(pages.into_iter().flatten());
        inodes.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        let has_root = inodes.first().is_some_and(|root| root.path.is_root());
        let top = top.to_owned();
        Ok(has_root.then_some(Self { top, about, inodes }))
    }

    pub fn root(&self) -> &Meta {
        &self.inodes[0].meta
    }

    /// The directory of each page of entries, with the number of its first.
    pub fn pages(&self) -> Result<Vec<(Seq, PathBuf)>> {
        let changes = self.top.join(HISTORY).join(CHANGES);
        let numbers = numbered(&changes, "").context("cannot read the recovered history")?;
        Ok(Vec::from_iter(
            numbers
                .into_iter()
                .map(|it| (Seq(it), changes.join(it.to_string()))),
        ))
    }

    pub fn entries(&self, page: &Path) -> Option<Vec<Entry>> {
        read_page(&page.join(ENTRIES))
    }

    /// The entries whose bytes are missing or wrong, each with the path that those have in a snapshot.
    pub fn damaged_versions(&self) -> Result<Vec<(RelPath, Entry)>> {
        let (changes, mut damaged) = (RelPath::root().join(HISTORY).join(CHANGES), Vec::new());
        for (first, page) in self.pages()? {
            for entry in self.entries(&page).into_iter().flatten() {
                if saved_pieces(&entry, &page).any(|bytes| bytes.is_none()) {
                    let path = changes
                        .join(first.0.to_string())
                        .join(entry.seq.0.to_string());
                    damaged.push((path, entry));
                }
            }
        }
        Ok(damaged)
    }
}
