//! Where in the tree a change lands, and how well it is kept there.

use std::ffi::OsStr;

use crate::policy::Treatment;
use crate::sys::{Ino, RelPath};

/// What lies on the way from the root to an inode. Depths count names.
#[derive(Debug, Default)]
pub struct Route {
    pub path: RelPath,
    pub outermost_tag: Option<u32>,
    pub innermost_adopted: Option<u32>,
    pub is_in_repository: bool,
    /// Directories that have not been checked for a cache tag.
    pub unchecked: Vec<Ino>,
}

#[derive(Debug)]
pub struct Place<'a> {
    pub parent: Ino,
    pub name: &'a OsStr,
    pub path: RelPath,
    pub treatment: Treatment,
    /// Only known in a home.
    pub is_in_repository: bool,
    /// How many directories had moved when `path` was worked out.
    pub(super) moves: u64,
}

/// Of several names, the one that is kept best decides.
pub fn best_kept<'a, 'b>(places: &'a [Place<'b>]) -> Option<&'a Place<'b>> {
    places.iter().rev().max_by_key(|place| place.treatment)
}
