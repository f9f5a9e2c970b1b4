//! The file with which `init` tries a mount. It is captured like any other, and is nobody's work.

use crate::sys::RelPath;

const PREFIX: &str = ".rewindfs-drill-";

pub fn probe_name() -> String {
    format!("{PREFIX}{}", std::process::id())
}

pub fn is_probe(path: &RelPath) -> bool {
    let pid = path
        .name()
        .as_encoded_bytes()
        .strip_prefix(PREFIX.as_bytes());
    pid.is_some_and(|pid| !pid.is_empty() && pid.iter().all(u8::is_ascii_digit))
}
