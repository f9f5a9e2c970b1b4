//! The store's own copy of the current files. Its blobs lie in the packs, shared with history.

mod item;
mod layers;
mod table;

pub use item::{Holds, Inclusion, Item, Omitted};
pub use layers::{Layer, Stack};
pub use table::{ItemEdit, Position, Row, Table, Total};

use super::generation::is_damage;
use super::{BlobReader, Index, Layout, Saved};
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
pub fn is_intact(table: &Table, item: &Item, index: &Index, reader: &mut BlobReader) -> bool {
    let is_whole = |Saved { body, .. }: &Saved| {
        (body.pieces().iter())
            .all(|piece| matches!(reader.read(index, piece, body.loose_file()), Ok(Ok(_))))
    };
    let parts = table.parts(item);
    parts.is_ok_and(|parts| parts.is_empty() != item.has_copy() && parts.iter().all(is_whole))
}
