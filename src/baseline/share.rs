//! Which names get an item, and what that holds.

use crate::policy::{Action, Rules};
use crate::store::Class;
use crate::store::baseline::Inclusion;
use crate::sys::{Meta, RelPath};

/// How the baseline treats a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ItemKind {
    Copied,
    Listed(Inclusion),
    /// It has an item that only says that it is there.
    Regenerable,
}

/// `None` for a name that gets no item.
pub fn item_kind(
    rules: &Rules,
    parent: Inclusion,
    path: &RelPath,
    meta: &Meta,
) -> Option<ItemKind> {
    let class = rules.treatment(path, meta.is_dir(), None).0?;
    let is_regenerable = class.is_regenerable() || parent == Inclusion::Kept;
    match () {
        () if class == Class::Keep || (parent == Inclusion::All && !is_regenerable) => {
            Some(if meta.is_dir() {
                ItemKind::Listed(Inclusion::All)
            } else {
                ItemKind::Copied
            })
        }
        () if meta.is_dir() && is_regenerable && rules.may_match_within(Action::Keep, path) => {
            Some(ItemKind::Listed(Inclusion::Kept))
        }
        () if is_regenerable => (parent == Inclusion::All).then_some(ItemKind::Regenerable),
        () => meta
            .is_dir()
            .then_some(ItemKind::Listed(Inclusion::Directories)),
    }
}
