//! What git's small files say: `.git`, `HEAD`, `gitdir` and `packed-refs`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::sys::RelPath;

/// The path in a `.git` or `gitdir` file that lies in `dir`.
pub fn pointer(dir: &Path, contents: &[u8]) -> PathBuf {
    let written = contents
        .strip_prefix(b"gitdir: ")
        .unwrap_or(contents)
        .trim_ascii_end();
    let mut path = PathBuf::new();
    for part in dir.join(OsStr::from_bytes(written)).components() {
        match part {
            Component::ParentDir => _ = path.pop(),
            part => path.push(part),
        }
    }
    path
}

/// The branch that a `HEAD` names, such as `refs/heads/main`.
pub fn branch(head: &[u8]) -> Option<RelPath> {
    RelPath::from_path(OsStr::from_bytes(head.strip_prefix(b"ref: ")?.trim_ascii_end()).as_ref())
}

/// The file of a ref, and its reflog.
pub fn ref_files(git: &RelPath, name: &RelPath) -> [RelPath; 2] {
    [
        git.join(name.as_path()),
        git.join("logs").join(name.as_path()),
    ]
}

/// What the file of the ref `name` would hold, if `packed-refs` has it.
pub fn packed_ref(packed: &[u8], name: &RelPath) -> Option<Vec<u8>> {
    let mut lines = packed.split(|&byte| byte == b'\n');
    let object = lines.find_map(|line| line.strip_suffix(name.as_bytes())?.strip_suffix(b" "))?;
    Some([object, b"\n"].concat())
}
