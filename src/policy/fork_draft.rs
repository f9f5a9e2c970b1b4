//! The hidden directory in which a fork is made, beside its place. It is no part of any tree.

use std::ffi::OsStr;

const PREFIX: &str = ".rewindfs-fork-";

/// For a fork that is to be called `name`.
pub fn draft_name(name: &OsStr) -> String {
    let hash = blake3::hash(name.as_encoded_bytes()).to_hex();
    format!("{PREFIX}{}", &hash[..16])
}

pub fn is_draft_name(name: &OsStr) -> bool {
    let hash = name.as_encoded_bytes().strip_prefix(PREFIX.as_bytes());
    hash.is_some_and(|hash| hash.len() == 16 && hash.iter().all(u8::is_ascii_hexdigit))
}
