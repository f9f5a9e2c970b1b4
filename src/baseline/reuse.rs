//! What a new copy of a file takes from an earlier one, and so which ranges it must read.

use std::ops::{ControlFlow, Range};

use crate::error::Result;
use crate::history::History;
use crate::store::baseline::{Holds, Item, Stack};
use crate::store::{Body, Op, Piece, Saved, Store, uncovered};
use crate::tree::{Node, joined};

/// From this size on, a file gets layers, and is reflinked if the disk can.
pub const LARGE: u64 = 1 << 20;
/// What a range of a layer is taken to cost besides its bytes.
const RANGE_WEIGHT: u64 = 1 << 10;

pub enum Reuse {
    /// No byte has changed.
    All(Holds),
    /// These ranges go into a layer on top.
    Stack(Stack, Vec<Range<u64>>),
    /// These pieces still hold, and the rest is cut again.
    Pieces(Body),
    Nothing,
}

/// The ranges that records have changed since `old`. `None` if they do not lead from it to `node`.
fn changed_since(history: &History, old: &Item, node: &Node) -> Result<Option<Vec<Range<u64>>>> {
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
    // Appends save nothing.
    if least < node.meta.size.max(old.meta.size) {
        changed.push(least..u64::MAX);
    }
    let leads_there = ctime == Some(node.meta.ctime) && old.meta.same_inode(&node.meta);
    Ok(leads_there.then(|| joined(changed)))
}

/// The pieces of `body` that lie within `size` and touch none of `changed`.
fn untouched(body: &Body, changed: Vec<Range<u64>>, size: u64) -> Body {
    let changed = joined(changed);
    let holds = |piece: &&Piece| {
        let end = piece.offset + u64::from(piece.len);
        let next = changed.get(changed.partition_point(|range| range.end <= piece.offset));
        end <= size && next.is_none_or(|range| range.start >= end)
    };
    let pieces = body.pieces().iter().filter(holds).copied().collect();
    match body.loose_file() {
        Some(id) => Body::Loose { id, pieces },
        None => Body::Packed(pieces),
    }
}

/// What still holds of the first of an item's `parts`, which is a whole copy, if `changed` has changed too.
pub fn uncovered_by_layers(parts: &[Saved], mut changed: Vec<Range<u64>>, size: u64) -> Body {
    let Some((whole, layers)) = parts.split_first() else {
        return Body::Packed(Vec::new());
    };
    changed.extend(layers.iter().map(|part| part.range.clone()));
    // The last piece is cut again with what was appended, or a log would end up in crumbs.
    if size > whole.range.end {
        changed.push(whole.range.end.saturating_sub(1)..u64::MAX);
    }
    untouched(&whole.body, changed, size)
}

impl Reuse {
    pub fn of(store: &Store, history: &History, node: &Node) -> Result<Self> {
        let old = store.with_baseline(|table| table.copy_of(node.meta.ino))?;
        let Some(old) = old.filter(|old| old.seq <= node.at.seq) else {
            return Ok(Self::Nothing);
        };
        let (Some(changed), size) = (changed_since(history, &old, node)?, node.meta.size) else {
            return Ok(Self::Nothing);
        };
        if changed.is_empty() {
            return Ok(Self::All(old.holds));
        }
        let stack = match &old.holds {
            _ if size < LARGE || old.seq == node.at.seq => None,
            Holds::Contents(body) => Some(Stack::on(body.clone(), old.meta.size, old.seq)),
            Holds::Layers(stack) => Some(stack.clone()),
            _ => None,
        };
        let inside = changed.iter().map(|range| range.start..range.end.min(size));
        let inside = Vec::from_iter(inside.filter(|range| !range.is_empty()));
        if let Some(mut stack) = stack {
            let weights = inside.iter().map(|it| it.end - it.start + RANGE_WEIGHT);
            stack.weight += weights.sum::<u64>() + old.meta.size.saturating_sub(size);
            // So cutting the file again costs at most twice what has changed by then.
            if stack.weight <= size.min(node.meta.blocks * 512) / 2 {
                return Ok(Self::Stack(stack, inside));
            }
        }
        let parts = store.with_baseline(|table| table.parts(&old))?;
        Ok(Self::Pieces(uncovered_by_layers(&parts, changed, size)))
    }

    /// For a copy that goes into the packs, and so cannot share pieces with a reflinked one.
    pub fn for_packs(self) -> Self {
        match self {
            Self::Pieces(Body::Loose { .. }) => Self::Nothing,
            reuse => reuse,
        }
    }

    /// What must be read of a file of `size` bytes.
    pub fn ranges(&self, size: u64) -> Vec<Range<u64>> {
        match self {
            Self::All(_) => Vec::new(),
            Self::Stack(_, ranges) => ranges.clone(),
            Self::Pieces(body) => uncovered(body.pieces(), size),
            Self::Nothing => uncovered(&[], size),
        }
    }
}
