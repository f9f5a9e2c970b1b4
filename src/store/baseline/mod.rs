//! The store's own copy of the current files. Its blobs lie in the packs, shared with history.

mod item;
mod table;

pub use item::{Holds, Inclusion, Item, Omitted};
pub use table::{ItemEdit, Position, Row, Table, Total};

use super::generation::is_damage;
use super::{BlobReader, Index, Layout};
use crate::error::Result;

/// A damaged baseline is as good as none: it is about to be made again.
pub(super) fn read_if_sound(
    layout: &Layout,
    read: impl FnOnce(&Table) -> Result<()>,
) -> Result<()> {
    match Table::snapshot(layout).and_then(|table| table.as_ref().map_or(Ok(()), read)) {
        Err(err) if is_damage(&err) => Ok(()),
        done => done,
    }
}

/// Whether every byte of the item's copy can be read, and matches its hash.
pub fn is_intact(item: &Item, index: &Index, reader: &mut BlobReader) -> bool {
    item.body().is_none_or(|body| {
        body.pieces()
            .iter()
            .all(|piece| matches!(reader.read(index, piece, body.loose_file()), Ok(Ok(_))))
    })
}
