//! What a user may be shown of a history that root keeps for them: only what they could have read then.
//!
//! It is judged by the recorded owners, modes and ACLs, so it also holds for entries that have no mark.

use std::os::unix::fs::MetadataExt;

use super::History;
use crate::store::{Instant, Layout, Owner};
use crate::sys::xattr::Xattrs;
use crate::sys::{self, Kind, Meta, RelPath};
use crate::tree::{Doubt, DoubtOrError, Node, OrDoubt};

const READ: u32 = sys::R_OK as u32;
const SEARCH: u32 = sys::X_OK as u32;
pub const ACL: &[u8] = b"system.posix_acl_access";

/// The user of this process, if the store is root's and they are not.
pub(super) fn reader_of(layout: &Layout) -> Option<Owner> {
    let user = sys::uid();
    let is_roots = || layout.dir.metadata().is_ok_and(|dir| dir.uid() == 0);
    (user != 0 && is_roots()).then(|| Owner::with_id(user))
}

/// Whether `user` can read a file or look into a directory, once they have reached it.
pub fn is_open_to(user: &Owner, meta: &Meta, xattrs: Option<&Xattrs>) -> bool {
    let acl = xattrs.and_then(|xattrs| xattrs.get(ACL)).map(Vec::as_slice);
    match meta.kind() {
        Kind::Dir => user.may(READ, meta, acl) && user.may(SEARCH, meta, acl),
        Kind::File => user.may(READ, meta, acl),
        _ => true,
    }
}

impl History {
    /// As `is_open_to`. In doubt it was not.
    pub fn was_open_to(&self, user: &Owner, node: &Node) -> bool {
        node.meta.uid == user.uid
            || self
                .extras_of(node)
                .is_ok_and(|extras| is_open_to(user, &node.meta, Some(&extras.xattrs)))
    }

    /// Whether the node is another user's, so that only the daemon can put it back.
    pub fn is_foreign(&self, node: &Node) -> bool {
        let reader = self.reader.as_ref();
        reader.is_some_and(|reader| reader.uid != node.meta.uid && !node.path.is_root())
    }

    /// Fails if what is in the node may not be shown.
    pub fn check_open(&self, node: &Node) -> OrDoubt<()> {
        let Some(reader) = self.reader.as_ref().filter(|_| self.is_foreign(node)) else {
            return Ok(());
        };
        match (node.later.is_open).get_or_init(|| self.was_open_to(reader, node)) {
            true => Ok(()),
            false if node.is_dir() => Err(Doubt::Closed(node.path.clone()).into()),
            false => Err(Doubt::Private.into()),
        }
    }

    /// Whether even the name may not be shown.
    pub fn is_hidden(&self, path: &RelPath, at: Instant) -> bool {
        let is_closed = |err| matches!(err, DoubtOrError::Doubt(Doubt::Closed(_)));
        self.reader.is_some() && self.node(path, at).is_err_and(is_closed)
    }
}
