//! What the baseline has of one path. These types are part of the store format.

use minicbor::{Decode, Encode};

use super::layers::Stack;
use crate::store::{Body, Seq};
use crate::sys::Meta;
use crate::sys::xattr::Xattrs;

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Item {
    #[n(0)]
    pub meta: Meta,
    #[n(1)]
    pub xattrs: Xattrs,
    /// The target of a symlink.
    #[cbor(n(2), with = "minicbor::bytes")]
    pub link: Option<Vec<u8>>,
    /// The position in history at which it was like this.
    #[n(3)]
    pub seq: Seq,
    #[n(4)]
    pub holds: Holds,
}

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Holds {
    /// All of anything but a directory.
    #[n(0)]
    Contents(#[n(0)] Body),
    #[n(1)]
    Directory(#[n(0)] Inclusion),
    /// Only that it is there.
    #[n(2)]
    Nothing(#[n(0)] Omitted),
    /// All of a large file that has been changed in place.
    #[n(3)]
    Layers(#[n(0)] Stack),
}

/// Which of the names in a directory have items. A skipped one never has, and a kept one always.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Inclusion {
    #[n(0)]
    All,
    /// In a home, outside its repositories: the directories, since one may become a repository.
    #[n(1)]
    Directories,
    /// In a regenerable tree: the directories that may lead to a kept path.
    #[n(2)]
    Kept,
}

/// Why there is no copy.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Encode, Decode, serde::Serialize, serde::Deserialize,
)]
#[cbor(flat)]
#[serde(rename_all = "snake_case")]
pub enum Omitted {
    #[n(0)]
    Regenerable,
    #[n(1)]
    NoRoom,
    #[n(2)]
    Unreadable,
    /// It never held still, and its changes did not pass the mount.
    #[n(3)]
    Changing,
    /// Until it next changes.
    #[n(4)]
    Purged,
    /// A fork has not changed it, so its origin has it.
    #[n(5)]
    Inherited,
}

impl Item {
    pub fn has_copy(&self) -> bool {
        matches!(self.holds, Holds::Contents(_) | Holds::Layers(_))
    }

    /// `None` also for a copy that has layers.
    pub fn body(&self) -> Option<&Body> {
        match &self.holds {
            Holds::Contents(body) => Some(body),
            _ => None,
        }
    }

    pub fn inclusion(&self) -> Option<Inclusion> {
        match self.holds {
            Holds::Directory(inclusion) => Some(inclusion),
            _ => None,
        }
    }

    pub fn omitted(&self) -> Option<Omitted> {
        match self.holds {
            Holds::Nothing(why) => Some(why),
            _ => None,
        }
    }

    /// The same path without its copy.
    pub fn without(self, why: Omitted) -> Self {
        Self {
            holds: Holds::Nothing(why),
            xattrs: Xattrs::default(),
            link: None,
            ..self
        }
    }

    /// Whether `meta` is the version that this describes.
    pub fn is_version(&self, meta: &Meta) -> bool {
        self.meta.same_inode(meta)
            && (self.meta.ctime, self.meta.mtime, self.meta.size)
                == (meta.ctime, meta.mtime, meta.size)
    }
}
