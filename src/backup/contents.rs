//! What one snapshot holds: `files/`, from the baseline, and `history/`. It reads only the store.
//!
//! restic reads a file again unless its inode number, size and times are as before. So these follow
//! from what a file is, and not from when it is shown.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use super::BackupError;
use super::history_files::{self, ABOUT, About, CHANGES, ENTRIES, FORMAT, INODES, Privacy, encode};
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::baseline::{Item, Table};
use crate::store::{Body, Instant, Layout, Piece, Seq};
use crate::sys::{self, Ino, Meta, RelPath, Timestamp};

pub const FILES: &str = "files";
pub const HISTORY: &str = "history";

enum Node {
    Directory(BTreeMap<OsString, Ino>),
    Bytes(Vec<u8>),
    /// The bytes that an entry has saved, one piece after the other.
    Saved {
        seq: Seq,
        size: u64,
    },
    /// A path of the baseline.
    Item(RelPath),
}

pub struct Contents {
    pub at: Instant,
    pub files: u64,
    layout: Layout,
    table: Arc<Table>,
    /// For blobs and entries. It is let go of now and then, or the index's log would grow for as long as an upload takes.
    history: Option<History>,
    nodes: HashMap<Ino, Node>,
    /// The file that was read last, and its blob that was.
    open: Option<(Ino, Body)>,
    blob: Option<(Piece, Vec<u8>)>,
}

fn number_of(text: &[u8]) -> u64 {
    blake3::hash(text)
        .as_bytes()
        .first_chunk()
        .map_or(0, |head| u64::from_le_bytes(*head))
}

/// FUSE keeps 1 for its own root.
fn shown_number(meta: &Meta) -> Ino {
    Ino(meta.ino.0.wrapping_add(1))
}

impl Contents {
    /// The baseline must be exact, and stay as it is until this returns.
    pub fn open(layout: &Layout) -> Result<Self> {
        let table = Table::snapshot(layout)?.ok_or(crate::baseline::BaselineError::SwitchedOff)?;
        let (at, history) = (
            table
                .position()?
                .map(|position| position.at)
                .unwrap_or_default(),
            History::open(layout, None, Timestamp::now())?,
        );
        let nodes = HashMap::from([(Ino::ROOT, Node::Directory(BTreeMap::new()))]);
        Ok(Self {
            at,
            files: table.totals()?[0].0,
            layout: layout.clone(),
            table: Arc::new(table),
            history: Some(history),
            nodes,
            open: None,
            blob: None,
        })
    }

    fn add(&mut self, parent: Ino, name: &str, node: Node) -> Ino {
        let ino = match &node {
            Node::Item(_) => Ino(Ino::ROOT.0 + 1),
            _ => Ino(number_of(format!("{}/{name}", parent.0).as_bytes()) | 1 << 63),
        };
        if let Some(Node::Directory(names)) = self.nodes.get_mut(&parent) {
            names.insert(name.into(), ino);
        }
        self.nodes.insert(ino, node);
        ino
    }

    /// Lays out both directories.
    pub fn build(&mut self) -> Result<()> {
        let (history, directory) = (self.take_history()?, || Node::Directory(BTreeMap::new()));
        self.add(Ino::ROOT, FILES, Node::Item(RelPath::root()));
        let top = self.add(Ino::ROOT, HISTORY, directory());
        let base = crate::store::Base {
            adopted: history.index.adopted()?,
            last_step: history.index.progress()?.last_step,
            ..history.base.clone()
        };
        self.add(
            top,
            ABOUT,
            Node::Bytes(encode(&About {
                format: FORMAT,
                at: self.at,
                base,
            })?),
        );
        let [inodes, changes] = [INODES, CHANGES].map(|name| self.add(top, name, directory()));
        let mut pages = Vec::new();
        history_files::pages_of_inodes(&self.table, |number, page| {
            encode(&page).map(|bytes| pages.push((number, bytes)))
        })?;
        for (number, bytes) in pages {
            self.add(inodes, &number.to_string(), Node::Bytes(bytes));
        }
        let table = self.table.clone();
        let privacy = Privacy::new(&self.layout, &table, &history.index)?;
        history_files::pages_of_entries(&history.index, self.at.seq, &privacy, |entries| {
            let page = self.add(changes, &entries[0].seq.0.to_string(), directory());
            self.add(page, ENTRIES, Node::Bytes(encode(&entries)?));
            for (seq, saved) in entries
                .iter()
                .filter_map(|entry| Some((entry.seq, history_files::saved_bytes(entry)?)))
            {
                let size = saved
                    .body
                    .pieces()
                    .iter()
                    .map(|piece| u64::from(piece.len))
                    .sum();
                self.add(page, &seq.0.to_string(), Node::Saved { seq, size });
            }
            Ok(())
        })
    }

    fn take_history(&mut self) -> Result<History> {
        self.history
            .take()
            .map_or_else(|| History::open(&self.layout, None, Timestamp::now()), Ok)
    }

    pub fn release_history(&mut self) {
        self.history = None;
    }

    /// `None` for what has no copy.
    fn item_at(&self, path: &RelPath) -> Result<Option<Item>> {
        Ok(self
            .table
            .get(path)?
            .map(|row| row.item)
            .filter(|item| item.omitted().is_none()))
    }

    pub fn item(&self, ino: Ino) -> Result<Option<Item>> {
        match self.nodes.get(&ino) {
            Some(Node::Item(path)) => self.item_at(path),
            _ => Ok(None),
        }
    }

    pub fn meta(&self, ino: Ino) -> Result<Option<Meta>> {
        let (mode, size, version) = match self.nodes.get(&ino) {
            None => return Ok(None),
            Some(Node::Item(_)) => {
                return Ok(self.item(ino)?.map(|item| Meta { ino, ..item.meta }));
            }
            Some(Node::Directory(_)) => (libc::S_IFDIR | 0o700, 0, 0),
            Some(Node::Bytes(bytes)) => (
                libc::S_IFREG | 0o600,
                bytes.len() as u64,
                number_of(bytes) >> 4,
            ),
            Some(Node::Saved { size, .. }) => (libc::S_IFREG | 0o600, *size, 0),
        };
        let (time, own) = (Timestamp(version as i64), crate::recorder::Caller::own());
        Ok(Some(Meta {
            ino,
            mode,
            size,
            nlink: 1,
            uid: own.uid,
            gid: own.gid,
            mtime: time.0.into(),
            ctime: time,
            ..Meta::default()
        }))
    }

    pub fn lookup(&mut self, dir: Ino, name: &OsStr) -> Result<Option<Meta>> {
        match self.nodes.get(&dir) {
            Some(Node::Directory(names)) => names.get(name).map_or(Ok(None), |&ino| self.meta(ino)),
            Some(Node::Item(dir)) => {
                let path = dir.join(name);
                let meta = self.item_at(&path)?.map(|item| Meta {
                    ino: shown_number(&item.meta),
                    ..item.meta
                });
                self.nodes
                    .extend(meta.map(|meta| (meta.ino, Node::Item(path))));
                Ok(meta)
            }
            _ => Ok(None),
        }
    }

    /// `lookup` may find that some of them have no copy.
    pub fn names(&self, dir: Ino) -> Result<Vec<OsString>> {
        match self.nodes.get(&dir) {
            Some(Node::Directory(names)) => Ok(names.keys().cloned().collect()),
            Some(Node::Item(dir)) => self.table.names(dir),
            _ => Ok(Vec::new()),
        }
    }

    /// Where the bytes of a file lie in it.
    fn body(&self, history: &History, ino: Ino) -> Result<Option<Body>> {
        let Some(&Node::Saved { seq, .. }) = self.nodes.get(&ino) else {
            return Ok(self.item(ino)?.and_then(|item| item.body().cloned()));
        };
        Ok(history
            .index
            .entry(seq)?
            .and_then(|entry| history_files::saved_bytes(&entry).map(|saved| saved.body.clone())))
    }

    /// Fills `buffer`, which is zeroed and ends within the file.
    pub fn read(&mut self, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let is_saved = match self.nodes.get(&ino) {
            Some(Node::Bytes(bytes)) => {
                buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
                return Ok(());
            }
            node => matches!(node, Some(Node::Saved { .. })),
        };
        let (history, missing) = (self.take_history()?, || BackupError::Malformed {
            what: "source in the store".into(),
        });
        let body = match self.open.take().filter(|(open, _)| *open == ino) {
            Some((_, body)) => body,
            None => self.body(&history, ino)?.ok_or_else(missing)?,
        };
        let (mut next, end) = (0, offset + buffer.len() as u64);
        for piece in body.pieces() {
            let start = if is_saved { next } else { piece.offset };
            next = start + u64::from(piece.len);
            if start >= end {
                break;
            }
            if next > offset {
                let bytes = match self.blob.take().filter(|(last, _)| last == piece) {
                    Some((_, bytes)) => bytes,
                    None => match crate::tree::Split::split(crate::tree::Storage::blob(
                        &history,
                        &crate::tree::Blob {
                            piece: *piece,
                            loose: body.loose_file(),
                            may_expire: true,
                        },
                    ))? {
                        Ok(bytes) => bytes.to_vec(),
                        // History that `verify` reports as damaged must not stop every later backup. `recover` checks the hashes.
                        Err(_) if is_saved => vec![0; piece.len as usize],
                        Err(_) => {
                            return Err(sys::errno(libc::EIO)).context("cannot read the baseline");
                        }
                    },
                };
                let part = start.max(offset)..next.min(end);
                buffer[(part.start - offset) as usize..(part.end - offset) as usize]
                    .copy_from_slice(
                        &bytes[(part.start - start) as usize..(part.end - start) as usize],
                    );
                self.blob = Some((*piece, bytes));
            }
        }
        (self.open, self.history) = (Some((ino, body)), Some(history));
        Ok(())
    }
}
