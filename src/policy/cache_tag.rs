//! The Cache Directory Tagging Specification: how a directory declares itself a cache.

use crate::sys::{self, Access, Dir};

pub const CACHE_TAG: &str = "CACHEDIR.TAG";
const SIGNATURE: &[u8; 43] = b"Signature: 8a477f597d28d172789f06886806bc55";

pub fn has_cache_tag(dir: Dir<'_>) -> bool {
    let mut start = [0; SIGNATURE.len()];
    let tag = dir
        .open(CACHE_TAG, Access::Path)
        .ok()
        .filter(|tag| tag.metadata().is_ok_and(|meta| meta.is_file()));
    tag.is_some_and(|tag| {
        sys::reopen(tag, Access::Read)
            .and_then(|tag| sys::read_up_to(&tag, &mut start, 0))
            .is_ok()
    }) && start == *SIGNATURE
}
