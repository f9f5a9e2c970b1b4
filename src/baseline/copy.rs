//! Copies one file as it was at the instant of a pass, reading as little of it as its records allow.

use std::fs::File;
use std::ops::{ControlFlow, Range};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::pass::Pass;
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::baseline::{Holds, Item, Omitted};
use crate::store::{Body, HeldId, Op, Piece, for_each_block, uncovered};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{self, Access, Dir, Meta, RelPath};
use crate::tree::{Contents, Doubt, DoubtOrError, Node, OrDoubt, Split, join};

/// This much is cut into blobs at a time, under the archive's lock. It is twice the longest blob.
const WINDOW: u64 = 2 << 20;
const BYTES_AT_ONCE: u64 = 32 << 20;
/// From this size on, a file is reflinked if the disk can.
const LARGE: u64 = 1 << 20;
const TRIES: usize = 3;
const READING: &str = "cannot read a file for the baseline";

/// An unnamed file with some ranges of a live one, the live one's attributes afterwards, and those ranges.
type RoughCopy = (File, Meta, Vec<Range<u64>>);

/// Where the bytes of a version come from.
enum CopySource<'a> {
    File(&'a File),
    History(Contents<'a>),
}

impl CopySource<'_> {
    fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>> {
        match self {
            Self::File(file) => Ok(sys::data_extents(file, range).context(READING)?),
            Self::History(contents) => contents.data(range),
        }
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()> {
        match self {
            Self::File(file)
                if sys::read_up_to(file, buffer, offset).context(READING)? == buffer.len() =>
            {
                Ok(())
            }
            Self::File(_) => Err(Doubt::Changing.into()),
            Self::History(contents) => contents.read(offset, buffer),
        }
    }
}

/// About how much of the disk these ranges of a file take.
fn bytes_in(meta: &Meta, ranges: &[Range<u64>]) -> i64 {
    let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    bytes.min(meta.blocks * 512) as i64
}

/// The pieces of an earlier copy that no change since has touched.
fn unchanged_pieces(history: &History, old: &Item, node: &Node) -> Result<Option<Vec<Piece>>> {
    let (mut changed, mut least, mut ctime) = (Vec::new(), node.meta.size, Some(old.meta.ctime));
    history.index.of_inode(node.meta.ino, old.seq, |entry| {
        let Some(change) = entry.change().filter(|_| entry.seq <= node.at.seq) else {
            return Ok(ControlFlow::Break(()));
        };
        let joins = ctime == Some(change.meta.ctime) && change.op != Op::Born && !change.is_death();
        ctime = joins.then_some(change.ctime_after);
        if change.op == Op::Data {
            least = least.min(change.meta.size);
            changed.extend(change.saved.as_ref().map(|saved| saved.range.clone()));
        }
        Ok(if joins {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        })
    })?;
    if ctime != Some(node.meta.ctime) || !old.meta.same_inode(&node.meta) {
        return Ok(None);
    }
    // The last piece is cut again with what was appended, or a log would end up in crumbs.
    if least < node.meta.size.max(old.meta.size) {
        changed.push(least.saturating_sub(1)..u64::MAX);
    }
    changed.sort_by_key(|range| range.start);
    let mut ranges = Vec::new();
    changed
        .into_iter()
        .for_each(|range| join(&mut ranges, range));
    let is_touched = |piece: &Piece| {
        let next = ranges.get(ranges.partition_point(|range| range.end <= piece.offset));
        next.is_some_and(|range| range.start < piece.offset + u64::from(piece.len))
    };
    Ok(old.body().map(|body| {
        body.pieces()
            .iter()
            .filter(|piece| !is_touched(piece))
            .copied()
            .collect()
    }))
}

impl Pass<'_, '_> {
    /// Whether the workspace's owner, who can read the baseline, could not read this.
    pub(super) fn is_private(&self, node: &Node) -> bool {
        self.is_private_in(&self.history, node)
    }

    fn is_private_in(&self, history: &History, node: &Node) -> bool {
        let owner = self.input.store().owner.as_ref();
        owner.filter(|owner| owner.uid != node.meta.uid).is_some_and(|owner| {
            let is_open = |dir: RelPath| {
                matches!(history.sighting_at(&dir, node.at), Ok(Some(dir)) if history.was_open_to(owner, &dir))
            };
            !history.was_open_to(owner, node) || !node.path.ancestors().skip(1).all(is_open)
        })
    }

    /// `None` if it turns out not to have been there at the pass's instant.
    pub(super) fn copy(&mut self, node: &Node) -> Result<Option<Item>> {
        let history = self.history.clone();
        if self.is_private(node) {
            return Ok(Some(self.bare(node.meta, Omitted::Unreadable)));
        }
        if !node.meta.is_file() {
            return self
                .describe(&history, node, Holds::Contents(Body::Packed(Vec::new())))
                .map(Some);
        }
        // In the tick of that instant, a ctime does not tell an earlier change from a later one.
        let is_quiet = node.is_unchanged()
            && !(self.at.time.plus(-FILE_CLOCK_LAG)..=sys::Timestamp::now())
                .contains(&node.meta.ctime);
        let mut copied = if is_quiet {
            self.copy_quiet(node).split()?
        } else {
            Err(Doubt::Changing)
        };
        for _ in 0..TRIES {
            if copied == Err(Doubt::Changing) {
                copied = self.copy_busy(node).split()?;
            }
        }
        let why = match copied {
            Ok(item) => return Ok(item),
            Err(Doubt::Unreadable(_)) => Omitted::Unreadable,
            Err(_) => Omitted::Changing,
        };
        Ok(Some(self.bare(node.meta, why)))
    }

    /// The file, if it is still in the tree.
    fn open(&mut self, history: &History, node: &Node) -> OrDoubt<Option<File>> {
        let Some(home) = history.home(node, None)? else {
            return Ok(None);
        };
        let opened = sys::found(self.cursor.open(&home.path, Access::Read))
            .map_err(|err| DoubtOrError::reading(&home.path, err))?;
        let file = opened.filter(|file| {
            self.meta_of(file)
                .is_ok_and(|meta| meta.same_inode(&node.meta))
        });
        file.iter().for_each(sys::keep_atime);
        // The cursor may be in a directory that has moved.
        file.is_none().then(|| self.cursor.reset());
        file.map(Some).ok_or(Doubt::Changing.into())
    }

    fn meta_of(&self, file: &File) -> Result<Meta> {
        self.input.recorder.meta(file).context(READING)
    }

    /// An earlier copy, and those of its pieces that still hold.
    fn earlier(&self, history: &History, node: &Node) -> Result<Option<(Body, Vec<Piece>)>> {
        let old = self
            .input
            .store()
            .with_baseline(|table| table.copy_of(node.meta.ino))?
            .filter(|old| old.seq <= node.at.seq);
        let pieces = old
            .as_ref()
            .map(|old| unchanged_pieces(history, old, node))
            .transpose()?
            .flatten();
        Ok(old.and_then(|old| old.body().cloned()).zip(pieces))
    }

    fn has_room(&mut self, meta: &Meta, ranges: &[Range<u64>]) -> bool {
        let bytes = bytes_in(meta, ranges);
        let has_room = bytes == 0 || bytes <= self.room;
        self.room -= if has_room { bytes } else { 0 };
        has_room
    }

    /// A file that has not changed since the instant. If it does meanwhile, the answer is `Changing`.
    fn copy_quiet(&mut self, node: &Node) -> OrDoubt<Option<Item>> {
        let (history, size) = (self.history.clone(), node.meta.size);
        let file = self.open(&history, node)?.ok_or(Doubt::Changing)?;
        let xattrs = sys::xattr::all(file.as_fd()).context(READING)?;
        let (earlier, seq) = (self.earlier(&history, node)?, self.at.seq);
        let item = |body| Item {
            meta: node.meta,
            xattrs,
            link: None,
            seq,
            holds: Holds::Contents(body),
        };
        let is_still = |pass: &Self| {
            pass.meta_of(&file)
                .map(|now| (now.ctime, now.size) == (node.meta.ctime, size))
        };
        let body = match earlier {
            Some((body, pieces))
                if pieces == body.pieces() && uncovered(&pieces, size).is_empty() =>
            {
                body
            }
            earlier => {
                let clone = self.reflink(&file, size);
                let usable =
                    earlier.filter(|(body, _)| clone.is_some() || body.loose_file().is_none());
                let mut pieces = usable.map(|(_, pieces)| pieces).unwrap_or_default();
                let ranges = uncovered(&pieces, size);
                let cut = match &clone {
                    _ if !self.has_room(&node.meta, &ranges) => Ok(false),
                    Some(_) if !is_still(self)? => Err(Doubt::Changing.into()),
                    Some((_, clone)) => self
                        .cut(CopySource::File(clone), ranges, size, false, &mut pieces)
                        .map(|()| true),
                    None => self
                        .cut(CopySource::File(&file), ranges, size, true, &mut pieces)
                        .map(|()| true),
                };
                match (cut, clone) {
                    (Ok(true), Some((id, clone))) => {
                        clone
                            .sync_all()
                            .and_then(|()| self.input.store().held.dir.sync_all())
                            .context("cannot write to the store")?;
                        return Ok(Some(item(Body::Loose { id, pieces })));
                    }
                    (Ok(true), None) => Body::Packed(pieces),
                    (cut, clone) => {
                        clone
                            .iter()
                            .for_each(|(id, _)| self.input.store().held.discard(*id));
                        return cut.map(|_| Some(self.bare(node.meta, Omitted::NoRoom)));
                    }
                }
            }
        };
        if !is_still(self)? {
            return Err(Doubt::Changing.into());
        }
        Ok(Some(item(body)))
    }

    fn reflink(&self, file: &File, size: u64) -> Option<(HeldId, File)> {
        let held = &self.input.store().held;
        let id = (size >= LARGE).then(|| held.fresh_id())?;
        let clone = Dir::of(&held.dir).create(id.0.to_string(), 0o644).ok()?;
        sys::reflink(file, &clone, 0..size)
            .inspect_err(|_| held.discard(id))
            .ok()
            .map(|()| (id, clone))
    }

    /// A file that programs are changing. What is read of it may be torn, but each byte that was
    /// changed since the instant has been saved, so laying those over the copy gives that version.
    fn copy_busy(&mut self, node: &Node) -> OrDoubt<Option<Item>> {
        let mut history = self.later.clone().unwrap_or_else(|| self.history.clone());
        let mut copy = None;
        for is_fresh in [false, true] {
            if is_fresh {
                history = self.later.insert(Arc::new(self.input.history()?)).clone();
            }
            let Some(node) = history
                .sighting_at(&node.path, self.at)?
                .filter(|node| node.meta.is_file())
            else {
                // An earlier snapshot cannot tell a later deletion from one before the instant.
                if is_fresh { return Ok(None) } else { continue }
            };
            // It may show that another file was there, or this one with another mode.
            if self.is_private_in(&history, &node) {
                return Ok(Some(self.bare(node.meta, Omitted::Unreadable)));
            }
            let packed = self
                .earlier(&history, &node)?
                .filter(|(body, _)| body.loose_file().is_none());
            let mut pieces = packed.map(|(_, pieces)| pieces).unwrap_or_default();
            let ranges = uncovered(&pieces, node.meta.size);
            let made = copy
                .take()
                .filter(|(_, meta, had): &RoughCopy| meta.same_inode(&node.meta) && *had == ranges);
            let recipe = match history
                .recipe_over_copy(&node, made.as_ref().map(|(_, meta, _)| meta.ctime))
            {
                Err(DoubtOrError::Doubt(Doubt::Changing)) if !is_fresh => {
                    if bytes_in(&node.meta, &ranges) > self.room.max(0) {
                        return Ok(Some(self.bare(node.meta, Omitted::NoRoom)));
                    }
                    copy = match self.copy_ranges(&history, &node, ranges) {
                        Err(DoubtOrError::Doubt(Doubt::Changing)) => None,
                        copy => copy?,
                    };
                    continue;
                }
                recipe => recipe?,
            };
            if !self.has_room(&node.meta, &ranges) {
                return Ok(Some(self.bare(node.meta, Omitted::NoRoom)));
            }
            let contents = match made {
                Some((file, ..)) => history.contents(&recipe).over(crate::tree::OnDisk {
                    file,
                    version: None,
                }),
                None => history.contents(&recipe),
            };
            self.cut(
                CopySource::History(contents),
                ranges,
                node.meta.size,
                true,
                &mut pieces,
            )?;
            return Ok(Some(self.describe(
                &history,
                &node,
                Holds::Contents(Body::Packed(pieces)),
            )?));
        }
        Err(Doubt::Changing.into())
    }

    fn copy_ranges(
        &mut self,
        history: &History,
        node: &Node,
        ranges: Vec<Range<u64>>,
    ) -> OrDoubt<Option<RoughCopy>> {
        let Some(file) = self.open(history, node)? else {
            return Ok(None);
        };
        let copy = tempfile::tempfile_in(self.input.store().layout.held())
            .context("cannot write to the store")?;
        for range in &ranges {
            self.pace.tick()?;
            for_each_block(&file, range.clone(), |offset, bytes| {
                copy.write_all_at(bytes, offset)
            })
            .context(READING)?;
        }
        Ok(Some((copy, self.meta_of(&file)?, ranges)))
    }

    /// Adds the pieces of `ranges` of a file of `size` bytes.
    fn cut(
        &mut self,
        mut source: CopySource<'_>,
        ranges: Vec<Range<u64>>,
        size: u64,
        pack: bool,
        pieces: &mut Vec<Piece>,
    ) -> OrDoubt<()> {
        let mut buffer = Vec::new();
        for range in ranges {
            for extent in source.data(range)? {
                let mut at = extent.start;
                buffer.clear();
                while at < extent.end {
                    self.pace.tick()?;
                    let kept = buffer.len();
                    buffer.resize(WINDOW.min(extent.end - at) as usize, 0);
                    source.read(at + kept as u64, &mut buffer[kept..])?;
                    let is_last = at + buffer.len() as u64 == extent.end;
                    let used =
                        self.input
                            .store()
                            .cut(&buffer, (at, size), (is_last, pack), pieces)?;
                    buffer.drain(..used);
                    (at, self.unsynced) = (at + used as u64, self.unsynced + used as u64);
                    if self.unsynced >= BYTES_AT_ONCE {
                        self.commit()?;
                    }
                }
            }
        }
        pieces.sort_by_key(|piece| piece.offset);
        Ok(())
    }
}
