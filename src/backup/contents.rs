//! What one snapshot holds: `files/`, from the baseline, and `history/`. It reads only the store.
//!
//! restic reads a file again unless its inode number, size and times are as before. So these follow
//! from what a file is, and not from when it is shown.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::history_files::{self, ABOUT, About, CHANGES, ENTRIES, FORMAT, INODES, Privacy, encode};
use crate::error::Result;
use crate::history::History;
use crate::store::baseline::Table;
use crate::store::{Base, Instant, Layout, Piece, Seq};
use crate::sys::{self, Ino, Meta, RelPath, Timestamp};
use crate::tree::{
    BaselineTree, Blob, Doubt, Extras, Names, Node, OrDoubt, Recipe, Split, Storage, Tree,
};

pub const FILES: &str = "files";
pub const HISTORY: &str = "history";

/// Something that is not below `files/`.
enum Made {
    Directory(Names),
    Bytes(Vec<u8>),
    /// The bytes that an entry has saved, one piece after the other.
    Saved {
        seq: Seq,
        size: u64,
    },
}

#[derive(Default)]
struct MadePaths(HashMap<RelPath, Made>);

impl MadePaths {
    fn add(&mut self, parent: &RelPath, name: &str, made: Made) -> RelPath {
        if let Some(Made::Directory(names)) = self.0.get_mut(parent) {
            names.insert(name.into());
        }
        self.0.insert(parent.join(name), made);
        parent.join(name)
    }
}

pub struct SnapshotTree {
    pub at: Instant,
    pub files: u64,
    layout: Layout,
    table: Table,
    /// For blobs and entries. It is let go of now and then, or the index's log would grow for as long as an upload takes.
    history: RefCell<Option<History>>,
    made: MadePaths,
    last_blob: RefCell<Option<(Piece, Arc<Vec<u8>>)>>,
}

fn number_of(text: &[u8]) -> u64 {
    blake3::hash(text)
        .as_bytes()
        .first_chunk()
        .map_or(0, |head| u64::from_le_bytes(*head))
}

impl SnapshotTree {
    /// The baseline must be exact, and stay as it is until this returns.
    pub fn open(layout: &Layout) -> Result<Self> {
        let table = Table::snapshot(layout)?.ok_or(crate::baseline::BaselineError::SwitchedOff)?;
        Ok(Self {
            at: table.position()?.map(|it| it.at).unwrap_or_default(),
            files: table.totals()?[0].0,
            layout: layout.clone(),
            table,
            history: Some(History::open(layout, None, Timestamp::now())?).into(),
            made: MadePaths::default(),
            last_blob: RefCell::default(),
        })
    }

    /// Lays out both directories.
    pub fn build(&mut self) -> Result<()> {
        let (history, directory) = (self.take_history()?, || Made::Directory(Names::new()));
        let (made, at, root) = (&mut self.made, self.at, RelPath::root());
        made.0
            .insert(root.clone(), Made::Directory([FILES.into()].into()));
        let top = made.add(&root, HISTORY, directory());
        let base = Base {
            adopted: history.index.adopted()?,
            last_step: history.index.progress()?.last_step,
            ..history.base.clone()
        };
        let about = About {
            format: FORMAT,
            at,
            base,
        };
        made.add(&top, ABOUT, Made::Bytes(encode(&about)?));
        let [inodes, changes] = [INODES, CHANGES].map(|name| made.add(&top, name, directory()));
        history_files::pages_of_inodes(&self.table, |number, page| {
            made.add(&inodes, &number.to_string(), Made::Bytes(encode(&page)?));
            Ok(())
        })?;
        let privacy = Privacy::new(&self.layout, &self.table, &history.index)?;
        history_files::pages_of_entries(&history.index, at.seq, &privacy, |entries| {
            let page = made.add(&changes, &entries[0].seq.0.to_string(), directory());
            made.add(&page, ENTRIES, Made::Bytes(encode(&entries)?));
            for entry in entries.iter() {
                if let Some(saved) = history_files::saved_bytes(entry) {
                    let (seq, size) = (entry.seq, Recipe::of_pieces(&saved.body).size);
                    made.add(&page, &seq.0.to_string(), Made::Saved { seq, size });
                }
            }
            Ok(())
        })
    }

    fn take_history(&self) -> Result<History> {
        let kept = self.history.take();
        kept.map_or_else(|| History::open(&self.layout, None, Timestamp::now()), Ok)
    }

    fn with_history<T>(&self, read: impl FnOnce(&History) -> T) -> Result<T> {
        let history = self.take_history()?;
        let value = read(&history);
        self.history.replace(Some(history));
        Ok(value)
    }

    pub fn release_history(&self) {
        self.history.take();
    }

    fn baseline(&self) -> BaselineTree<'_> {
        BaselineTree {
            table: &self.table,
            at: self.at,
            storage: self,
        }
    }
}

/// The path in the baseline, for one at or below `files/`.
fn in_baseline(path: &RelPath) -> Option<RelPath> {
    path.rebased(&RelPath::root().join(FILES), &RelPath::root())
}

fn original(node: &Node) -> Option<Node> {
    Some(Node::new(in_baseline(&node.path)?, node.at, node.meta))
}

impl Tree for SnapshotTree {
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        let node = |meta| Node::new(path.clone(), self.at, meta);
        if let Some(inside) = in_baseline(path) {
            // FUSE keeps 1 for its own root.
            let shown = |meta: Meta| Meta {
                ino: Ino(meta.ino.0.wrapping_add(1)),
                ..meta
            };
            return Ok(self
                .baseline()
                .node(&inside)?
                .map(|it| node(shown(it.meta))));
        }
        let (mode, size, version) = match self.made.0.get(path) {
            None => return Ok(None),
            Some(Made::Directory(_)) => (sys::S_IFDIR | 0o700, 0, 0),
            Some(Made::Bytes(bytes)) => (
                sys::S_IFREG | 0o600,
                bytes.len() as u64,
                number_of(bytes) >> 4,
            ),
            Some(Made::Saved { size, .. }) => (sys::S_IFREG | 0o600, *size, 0),
        };
        let number = Ino(number_of(path.as_bytes()) | 1 << 63);
        Ok(Some(node(Meta {
            ino: if path.is_root() { Ino::ROOT } else { number },
            mode,
            size,
            nlink: 1,
            uid: sys::uid(),
            gid: sys::gid(),
            mtime: version.into(),
            ctime: Timestamp(version as i64),
            ..Meta::default()
        })))
    }

    fn names(&self, dir: &Node) -> OrDoubt<Names> {
        match (original(dir), self.made.0.get(&dir.path)) {
            (Some(dir), _) => self.baseline().names(&dir),
            (_, Some(Made::Directory(names))) => Ok(names.clone()),
            _ => Ok(Names::new()),
        }
    }

    fn extras(&self, node: &Node) -> OrDoubt<Extras> {
        original(node).map_or(Ok(Extras::default()), |node| self.baseline().extras(&node))
    }

    fn recipe(&self, file: &Node) -> OrDoubt<Recipe> {
        match (original(file), self.made.0.get(&file.path)) {
            (Some(file), _) => self.baseline().recipe(&file),
            (_, Some(Made::Bytes(bytes))) => Ok(Recipe::of_bytes(bytes.clone())),
            (_, Some(Made::Saved { seq, .. })) => {
                let entry = self.with_history(|history| history.index.entry(*seq))??;
                let saved = entry.as_ref().and_then(history_files::saved_bytes);
                Ok(Recipe::of_pieces(&saved.ok_or(Doubt::Changing)?.body))
            }
            _ => Ok(Recipe::default()),
        }
    }

    fn storage(&self) -> &dyn Storage {
        self
    }
}

impl Storage for SnapshotTree {
    fn blob(&self, blob: &Blob) -> OrDoubt<Arc<Vec<u8>>> {
        let bytes = match self
            .last_blob
            .take()
            .filter(|(last, _)| *last == blob.piece)
        {
            Some((_, bytes)) => bytes,
            None => match self.with_history(|history| history.blob(blob))?.split()? {
                // History that `verify` reports as damaged must not stop every later backup. `recover` checks the hashes.
                Err(_) if blob.may_expire => Arc::new(vec![0; blob.piece.len as usize]),
                bytes => bytes?,
            },
        };
        self.last_blob.replace(Some((blob.piece, bytes.clone())));
        Ok(bytes)
    }
}
