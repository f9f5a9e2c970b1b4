//! The files under `history/` in a snapshot. This is a format: `docs/backups.md` describes it.
//!
//! They are cut so that neither new history nor a `gc` changes more than a few of them, which is
//! what keeps a backup small. The store's own files would not do for that.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use minicbor::{Decode, Encode};

use crate::error::{Context, Result};
use crate::history::{ACL, History, is_open_to};
use crate::store::{
    Base, Body, Change, Entry, Event, Index, Instant, Layout, Loss, Owner, Saved, Seq,
};
use crate::sys::{self, Meta, RelPath};
use crate::tree::{Doubt, Split};

pub const FORMAT: u32 = 4;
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
    pub xattrs: sys::xattr::Xattrs,
    /// Why it is left out. Format 2 does not say.
    #[n(6)]
    pub reason: Option<String>,
}

/// How much of a path is in the snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Share {
    #[n(0)]
    Whole,
    /// In format 2, a directory without some of its names.
    #[n(1)]
    Part,
    #[n(2)]
    Regenerable,
    #[n(3)]
    LeftOut,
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

/// How many bytes of saved versions go into a backup.
pub fn saved_size(history: &History) -> Result<u64> {
    let mut blobs = HashMap::new();
    history.index.scan(Seq(0), Seq::END, |entry| {
        let pieces = saved_bytes(&entry).map_or(&[][..], |saved| saved.body.pieces());
        blobs.extend(
            pieces
                .iter()
                .map(|piece| (piece.blob, u64::from(piece.len))),
        );
        Ok(())
    })?;
    Ok(blobs.values().sum())
}

/// Takes out of entries what the workspace's owner, who can read the backup, could not have read.
pub struct Privacy<'a> {
    /// `None` unless root keeps the store for another user.
    owner: Option<Owner>,
    history: &'a History,
    /// Whether a directory is closed to them, or a record shows that it was.
    closed: HashMap<RelPath, bool>,
}

impl<'a> Privacy<'a> {
    pub fn new(layout: &Layout, history: &'a History) -> Result<Self> {
        let is_roots = layout.dir.metadata().is_ok_and(|dir| dir.uid() == 0);
        let root = history.live_meta(&RelPath::root()).split()?.ok().flatten();
        let uids = root.map(|root| root.uid).into_iter().chain([sys::uid()]);
        let owner = uids
            .filter(|_| is_roots)
            .find(|&uid| uid != 0)
            .map(Owner::with_id);
        let mut closed = HashMap::new();
        if let Some(owner) = &owner {
            history.index.scan(Seq(0), Seq::END, |entry| {
                let dir = entry.change().filter(|change| {
                    change.meta.is_dir()
                        && change.op.is_departure()
                        && !is_open_to(owner, &change.meta, change.xattrs.as_ref())
                });
                closed.extend(dir.map(|change| (change.path.clone(), true)));
                Ok(())
            })?;
        }
        Ok(Self {
            owner,
            history,
            closed,
        })
    }

    /// Entries from before the mark are judged by their owner and mode, and those of the directories above.
    fn is_private(&mut self, change: &Change) -> bool {
        let Some(owner) = self
            .owner
            .as_ref()
            .filter(|owner| owner.uid != change.meta.uid)
        else {
            return change.is_private;
        };
        let history = self.history;
        let is_closed = |dir: &RelPath| match history.files().node(dir).split() {
            Ok(Ok(dir)) => dir.is_some_and(|dir| !history.was_open_to(owner, &dir)),
            Ok(Err(doubt)) => matches!(doubt, Doubt::Unreadable(_)),
            Err(_) => true,
        };
        change.is_private
            || (change.meta.is_file() && !is_open_to(owner, &change.meta, change.xattrs.as_ref()))
            || (change.path.ancestors().skip(1))
                .any(|dir| *self.closed.entry(dir).or_insert_with_key(is_closed))
    }

    fn conceal(&mut self, entry: &mut Entry) {
        if let Event::Change(change) = &mut entry.event
            && self.is_private(change)
        {
            change.link = None;
            for xattrs in change.xattrs.iter_mut() {
                xattrs.retain(|name, _| name == ACL);
            }
            for saved in change.saved.iter_mut() {
                saved.body = Body::Lost(Loss::Private);
            }
        }
    }
}

/// Gives `each` the entries up to `upto`, a page at a time. Where a page starts depends only on its first number.
pub fn pages_of_entries(
    index: &Index,
    upto: Seq,
    privacy: &mut Privacy<'_>,
    mut each: impl FnMut(&[Entry]) -> Result<()>,
) -> Result<()> {
    let mut page = Vec::new();
    index.scan(Seq(0), upto, |mut entry| {
        privacy.conceal(&mut entry);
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
