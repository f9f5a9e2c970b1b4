//! The user who may read a store that root writes, and which files that user could read.

use std::fs::File;
use std::os::fd::AsFd;

use crate::sys::{self, Access, Cursor, Meta, RelPath, RootDir, xattr};

const ACL: &str = "system.posix_acl_access";
const USER: u16 = 0x02;
pub const READ: u32 = 4;
pub const SEARCH: u32 = 1;

#[derive(Debug, Clone)]
pub struct Owner {
    pub uid: u32,
    groups: Vec<u32>,
}

/// The tag, the permissions and the id of each entry after an ACL's header.
fn acl_entries(acl: &[u8]) -> impl Iterator<Item = (u16, u32, u32)> {
    let entry = |&[t0, t1, bits, _, id @ ..]: &[u8; 8]| {
        (
            u16::from_le_bytes([t0, t1]),
            bits.into(),
            u32::from_le_bytes(id),
        )
    };
    acl.as_chunks().0.iter().map(entry)
}

/// Whose history the store at `dir` has: the one user that root lets in, or else its owner.
pub(super) fn user_of_store(dir: &std::path::Path) -> std::io::Result<u32> {
    let dir = File::open(dir)?;
    let xattrs = xattr::all(dir.as_fd()).unwrap_or_default();
    let acl = xattrs.get(ACL.as_bytes()).and_then(|acl| acl.get(4..));
    let guest = acl_entries(acl.unwrap_or_default()).find(|(tag, ..)| *tag == USER);
    let owner = std::os::unix::fs::MetadataExt::uid(&dir.metadata()?);
    Ok(guest.filter(|_| owner == 0).map_or(owner, |(.., id)| id))
}

impl Owner {
    pub fn with_id(uid: u32) -> Self {
        let groups = sys::user::groups_of(uid);
        Self { uid, groups }
    }

    /// `None` unless this process can read more than the tree's owner.
    pub(super) fn of(tree: &RootDir) -> Option<Self> {
        let uid = tree.numbering.of(tree).ok()?.uid;
        (sys::is_root() && uid != 0).then(|| Self::with_id(uid))
    }

    /// Whether mode and ACL grant `READ` or `SEARCH`. Their own inodes do, since they may change the mode.
    pub fn may(&self, wanted: u32, meta: &Meta, acl: Option<&[u8]>) -> bool {
        const OWNING_GROUP: u16 = 0x04;
        const GROUP: u16 = 0x08;
        // With an ACL, the group's bits of the mode are a mask over all of these entries.
        let mask = meta.mode >> 3;
        let entries: Vec<(u16, u32, u32)> = match acl.and_then(|acl| acl.get(4..)) {
            None => vec![(OWNING_GROUP, mask, 0)],
            Some(acl) => acl_entries(acl).collect(),
        };
        let granted = |applies: &dyn Fn(u16, u32) -> bool| {
            let applying = entries.iter().filter(|&&(tag, _, id)| applies(tag, id));
            applying
                .map(|(_, bits, _)| bits & mask)
                .reduce(|a, b| a | b)
        };
        let bits = granted(&|tag, id| tag == USER && id == self.uid).or_else(|| {
            granted(&|tag, id| match tag {
                OWNING_GROUP => self.groups.contains(&meta.gid),
                tag => tag == GROUP && self.groups.contains(&id),
            })
        });
        meta.uid == self.uid || bits.unwrap_or(meta.mode) & wanted != 0
    }

    /// As `may`, for an inode that is open. In doubt they may not.
    pub fn may_use(&self, wanted: u32, file: &File, meta: &Meta) -> bool {
        meta.uid == self.uid
            || xattr::all(file.as_fd()).is_ok_and(|xattrs| {
                self.may(wanted, meta, xattrs.get(ACL.as_bytes()).map(Vec::as_slice))
            })
    }

    /// Whether they could reach and read `file`, which is at `path` now.
    pub fn can_read(&self, cursor: &mut Cursor, path: &RelPath, file: &File, meta: &Meta) -> bool {
        let mut can_search = |dir: &RelPath| {
            let opened = cursor.open(dir, Access::Path);
            opened.is_ok_and(|dir| {
                let meta = cursor.tree().numbering.of(&dir);
                meta.is_ok_and(|meta| self.may_use(SEARCH, &dir, &meta))
            })
        };
        meta.uid == self.uid
            || (self.may_use(READ, file, meta) && path.above().all(|dir| can_search(&dir)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn may_read(mode: u32, gid: u32, acl: &[(u16, u16, u32)]) -> bool {
        let entry = |(tag, bits, id): &(u16, u16, u32)| {
            [
                &tag.to_le_bytes()[..],
                &bits.to_le_bytes(),
                &id.to_le_bytes(),
            ]
            .concat()
        };
        let bytes: Vec<u8> = [2, 0, 0, 0]
            .into_iter()
            .chain(acl.iter().flat_map(entry))
            .collect();
        let owner = Owner {
            uid: 1000,
            groups: vec![1000, 27],
        };
        let meta = Meta {
            mode,
            gid,
            ..Meta::default()
        };
        owner.may(READ, &meta, (!acl.is_empty()).then_some(&bytes))
    }

    #[test]
    fn the_closest_class_decides() {
        assert!(may_read(0o644, 0, &[]) && may_read(0o640, 27, &[]));
        assert!(!may_read(0o640, 0, &[]) && !may_read(0o604, 27, &[]));
    }

    #[test]
    fn an_acl_grants_and_denies_within_its_mask() {
        assert!(may_read(0o640, 0, &[(2, 4, 1000)]) && may_read(0o640, 0, &[(8, 4, 27)]));
        assert!(!may_read(0o600, 0, &[(2, 4, 1000)]) && !may_read(0o644, 0, &[(2, 0, 1000)]));
        assert!(!may_read(0o640, 27, &[(2, 4, 7), (4, 0, 0)]));
    }
}
