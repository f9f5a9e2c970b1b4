//! Copies one file as it was at the instant of a pass, reading as little of it as its records allow.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::cut::{CopySource, READING, bytes_in};
use super::pass::Pass;
use super::reuse::{LARGE, Reuse};
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::baseline::{Holds, Item, Layer, Omitted};
use crate::store::{Body, HeldId, Piece, Saved, for_each_block};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{self, Access, Dir, Meta, RelPath};
use crate::tree::{Doubt, DoubtOrError, Node, OrDoubt, Split};

const BYTES_AT_ONCE: u64 = 32 << 20;
const TRIES: usize = 3;

/// An unnamed file with some ranges of a live one, the live one's attributes afterwards, and those ranges.
type RoughCopy = (File, Meta, Vec<Range<u64>>);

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
        let is_still = |pass: &Self| -> OrDoubt<()> {
            let now = pass.meta_of(&file)?;
            let is_still = (now.ctime, now.size) == (node.meta.ctime, size);
            is_still.then_some(()).ok_or(Doubt::Changing.into())
        };
        let store = self.input.store();
        let reuse = Reuse::of(store, &history, node)?;
        let is_cut_again = matches!(reuse, Reuse::Pieces(_) | Reuse::Nothing);
        let clone = is_cut_again.then(|| self.reflink(&file, size)).flatten();
        let reuse = if clone.is_some() {
            reuse
        } else {
            reuse.for_packs()
        };
        let copy = || -> OrDoubt<Option<Holds>> {
            if !self.has_room(&node.meta, &reuse.ranges(size)) {
                return Ok(None);
            }
            let Some((id, clone)) = &clone else {
                let holds = self.complete(reuse, CopySource::File(&file), size)?;
                return is_still(self).map(|()| Some(holds));
            };
            is_still(self)?;
            let pieces = self.all_pieces(&reuse, CopySource::Held(clone), size)?;
            (clone.sync_all())
                .and_then(|()| store.held.dir.sync_all())
                .context("cannot write to the store")?;
            Ok(Some(Holds::Contents(Body::Loose { id: *id, pieces })))
        };
        let copied = copy();
        if let (Some((id, _)), Ok(None) | Err(_)) = (&clone, &copied) {
            store.held.discard(*id);
        }
        Ok(Some(match copied? {
            None => self.bare(node.meta, Omitted::NoRoom),
            Some(holds) => Item {
                meta: node.meta,
                xattrs,
                link: None,
                seq: self.at.seq,
                holds,
            },
        }))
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

    fn fresh_history(&mut self) -> Result<Arc<History>> {
        Ok(self.later.insert(Arc::new(self.input.history()?)).clone())
    }

    /// A snapshot that knows the file as it was at the instant. One that lacks the latest writes takes the
    /// live file for that version, to which no records lead, and so all of it would be read.
    fn history_that_has(&mut self, node: &Node) -> OrDoubt<Arc<History>> {
        let mut history = self.later.clone().unwrap_or_else(|| self.history.clone());
        for _ in (0..TRIES).filter(|_| node.meta.size >= LARGE) {
            let seen = history.sighting_at(&node.path, self.at)?;
            let may_be_later =
                |it: Node| it.is_unchanged() && it.meta.ctime.plus(FILE_CLOCK_LAG) > history.synced;
            if !seen.is_some_and(may_be_later) {
                break;
            }
            history = self.fresh_history()?;
        }
        Ok(history)
    }

    /// A file that programs are changing. What is read of it may be torn, but each byte that was
    /// changed since the instant has been saved, so laying those over the copy gives that version.
    fn copy_busy(&mut self, node: &Node) -> OrDoubt<Option<Item>> {
        let (mut history, mut copy) = (self.history_that_has(node)?, None);
        for is_fresh in [false, true] {
            if is_fresh {
                history = self.fresh_history()?;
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
            let reuse = Reuse::of(self.input.store(), &history, &node)?.for_packs();
            let ranges = reuse.ranges(node.meta.size);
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
            let holds = self.complete(reuse, CopySource::History(contents), node.meta.size)?;
            return Ok(Some(self.describe(&history, &node, holds)?));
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

    /// Packs what `reuse` lacks of a file of `size` bytes.
    fn complete(&mut self, reuse: Reuse, mut source: CopySource<'_>, size: u64) -> OrDoubt<Holds> {
        match reuse {
            Reuse::All(holds) => Ok(holds),
            Reuse::Stack(mut stack, ranges) => {
                let (seq, mut parts) = (self.at.seq, Vec::new());
                for range in ranges {
                    let body = Body::Packed(self.cut(&mut source, range.clone(), size)?);
                    parts.push(Saved { range, body });
                }
                stack.new.push(Layer { seq, parts });
                Ok(Holds::Layers(stack))
            }
            reuse => {
                let pieces = self.all_pieces(&reuse, source, size)?;
                Ok(Holds::Contents(Body::Packed(pieces)))
            }
        }
    }

    fn all_pieces(
        &mut self,
        reuse: &Reuse,
        mut source: CopySource<'_>,
        size: u64,
    ) -> OrDoubt<Vec<Piece>> {
        let mut pieces = match reuse {
            Reuse::Pieces(body) => body.pieces().to_vec(),
            _ => Vec::new(),
        };
        for range in reuse.ranges(size) {
            pieces.extend(self.cut(&mut source, range, size)?);
        }
        pieces.sort_by_key(|piece| piece.offset);
        Ok(pieces)
    }

    fn cut(
        &mut self,
        source: &mut CopySource<'_>,
        range: Range<u64>,
        size: u64,
    ) -> OrDoubt<Vec<Piece>> {
        source.cut(self.input.store(), range, size, |bytes| {
            self.unsynced += bytes;
            if self.unsynced >= BYTES_AT_ONCE {
                self.commit()?;
            }
            self.pace.tick()
        })
    }
}
