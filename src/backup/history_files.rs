//! The files under `history/` in a snapshot. This is a format: `docs/backups.md` describes it.
//!
//! They are cut so that neither new history nor a `gc` changes more than a few of them, which is
//! what keeps a backup small. The store's own files would not do for that.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use minicbor::{Decode, Encode};

use crate::error::{Context, Result};
use crate::history::{ACL, is_open_to};
use crate::store::baseline::{Holds, Inclusion, Item, Omitted, Table};
use crate::store::{
    Base, Body, Change, Entry, Event, Index, Instant, Layout, Loss, Owner, Saved, Seq,
};
use crate::sys::{Meta, RelPath};

pub const FORMAT: u32 = 2;
pub const ABOUT: &str = "about";
pub const INODES: &str = "inodes";
pub const CHANGES: &str = "changes";
pub const ENTRIES: &str = "entries";
const USUAL_PAGE: u32 = 512;
const LONGEST_PAGE: u64 = 512 << 20;

#[derive(Debug, Encode, Decode)]
pub struct About {
    #[n(0)]
    pub format: u32,
    #[n(1)]
    pub at: Instant,
    #[n(2)]
    pub base: Base,
}

/// What history knew a path by, and what restic does not keep of it.
#[derive(Debug, Encode, Decode)]
pub struct SavedInode {
    #[n(0)]
    pub path: RelPath,
    #[n(1)]
    pub meta: Meta,
    #[cbor(n(2), with = "minicbor::bytes")]
    pub link: Option<Vec<u8>>,
    #[n(3)]
    pub holes: Vec<std::ops::Range<u64>>,
    #[n(4)]
    pub share: Share,
    #[n(5)]
    pub xattrs: crate::sys::xattr::Xattrs,
}

/// How much of a path is in the snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Share {
    #[n(0)]
    Whole,
    /// A directory, without some of its names.
    #[n(1)]
    Part,
    #[n(2)]
    Regenerable,
    #[n(3)]
    LeftOut,
}

impl SavedInode {
    fn of(path: RelPath, item: Item) -> Self {
        let share = match &item.holds {
            Holds::Contents(_) | Holds::Directory(Inclusion::All) => Share::Whole,
            Holds::Directory(_) => Share::Part,
            Holds::Nothing(Omitted::Regenerable) => Share::Regenerable,
            Holds::Nothing(_) => Share::LeftOut,
        };
        let pieces = item
            .body()
            .filter(|_| item.meta.is_file())
            .map(|body| body.pieces());
        let holes = pieces
            .map(|pieces| crate::store::uncovered(pieces, item.meta.size))
            .unwrap_or_default();
        Self {
            path,
            meta: item.meta,
            link: item.link,
            holes,
            share,
            xattrs: item.xattrs,
        }
    }
}

pub fn encode(value: &impl Encode<()>) -> Result<Vec<u8>> {
    let plain = minicbor::to_vec(value).map_err(|err| std::io::Error::other(err.to_string()));
    plain
        .and_then(|plain| zstd::bulk::compress(&plain, 1))
        .context("cannot encode history")
}

pub fn decode<T: for<'a> Decode<'a, ()>>(bytes: &[u8]) -> Option<T> {
    use std::io::Read;
    let mut plain = Vec::new();
    zstd::Decoder::new(bytes)
        .ok()?
        .take(LONGEST_PAGE)
        .read_to_end(&mut plain)
        .ok()?;
    minicbor::decode(&plain).ok()
}

/// The bytes of an entry that go into a backup. Regenerable ones do not.
pub fn saved_bytes(entry: &Entry) -> Option<&Saved> {
    let is_included = !entry.is_regenerable() && !entry.event.pieces().is_empty();
    entry.event.saved().filter(|_| is_included)
}

/// Takes out of entries what the workspace's owner, who can read the backup, could not have read.
pub struct Privacy<'a> {
    /// `None` unless root keeps the store for another user.
    owner: Option<Owner>,
    table: &'a Table,
    /// The paths at which a record shows a directory that was closed to them.
    closed: HashSet<RelPath>,
}

impl<'a> Privacy<'a> {
    pub fn new(layout: &Layout, table: &'a Table, index: &Index) -> Result<Self> {
        let is_roots = layout.dir.metadata().is_ok_and(|dir| dir.uid() == 0);
        let uid = table.get(&RelPath::root())?.map(|row| row.item.meta.uid);
        let owner = uid.filter(|&uid| is_roots && uid != 0).map(Owner::with_id);
        let mut closed = HashSet::new();
        if let Some(owner) = &owner {
            index.scan(Seq(0), Seq::END, |entry| {
                let dir = entry.change().filter(|change| {
                    change.meta.is_dir()
                        && change.op.is_departure()
                        && !is_open_to(owner, &change.meta, change.xattrs.as_ref())
                });
                closed.extend(dir.map(|change| change.path.clone()));
                Ok(())
            })?;
        }
        Ok(Self {
            owner,
            table,
            closed,
        })
    }

    /// Entries from before the mark are judged by their owner and mode, and those of the directories above.
    fn is_private(&self, change: &Change) -> Result<bool> {
        let Some(owner) = self
            .owner
            .as_ref()
            .filter(|owner| owner.uid != change.meta.uid)
        else {
            return Ok(change.is_private);
        };
        let mut is_private = change.is_private
            || (change.meta.is_file() && !is_open_to(owner, &change.meta, change.xattrs.as_ref()));
        for dir in change.path.ancestors().skip(1) {
            is_private = is_private
                || self.closed.contains(&dir)
                || self
                    .table
                    .get(&dir)?
                    .is_some_and(|row| row.item.omitted() == Some(Omitted::Unreadable));
        }
        Ok(is_private)
    }

    pub fn conceal(&self, entry: &mut Entry) -> Result<()> {
        if let Event::Change(change) = &mut entry.event
            && self.is_private(change)?
        {
            change.link = None;
            for xattrs in change.xattrs.iter_mut() {
                xattrs.retain(|name, _| name == ACL);
            }
            for saved in change.saved.iter_mut() {
                saved.body = Body::Lost(Loss::Private);
            }
        }
        Ok(())
    }
}

/// Gives `each` the entries up to `upto`, a page at a time. Where a page starts depends only on its first number.
pub fn pages_of_entries(
    index: &Index,
    upto: Seq,
    privacy: &Privacy<'_>,
    mut each: impl FnMut(&[Entry]) -> Result<()>,
) -> Result<()> {
    let mut page = Vec::new();
    index.scan(Seq(0), upto, |mut entry| {
        privacy.conceal(&mut entry)?;
        let starts_page = blake3::hash(&entry.seq.0.to_le_bytes())
            .as_bytes()
            .first_chunk()
            .is_some_and(|head| u32::from_le_bytes(*head) % USUAL_PAGE == 0);
        if starts_page && !page.is_empty() {
            each(&std::mem::take(&mut page))?;
        }
        page.push(entry);
        Ok(())
    })?;
    if page.is_empty() { Ok(()) } else { each(&page) }
}

/// Gives `each` the items, in pages of neighbouring inode numbers, with the page's number.
pub fn pages_of_inodes(
    table: &Table,
    mut each: impl FnMut(u64, &[SavedInode]) -> Result<()>,
) -> Result<()> {
    let (mut page, mut number) = (Vec::new(), 0);
    table.scan(|path, item| {
        let own = item.meta.ino.0 / u64::from(2 * USUAL_PAGE);
        if own != number && !page.is_empty() {
            each(number, &std::mem::take(&mut page))?;
        }
        number = own;
        page.push(SavedInode::of(path, item));
        Ok(true)
    })?;
    each(number, &page)
}
