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

/// The `packed-refs` that has the remotes' refs of `now`, and all others of `then`.
pub fn with_remotes_of(then: &[u8], now: &[u8]) -> Vec<u8> {
    let mut refs = std::collections::BTreeMap::<&[u8], Vec<u8>>::new();
    for (packed, gives_remotes) in [(then, false), (now, true)] {
        let mut name = &b""[..];
        for line in packed.split_inclusive(|&byte| byte == b'\n') {
            // A line with `^` says what the tag above it points to.
            name = match line.iter().position(|&byte| byte == b' ') {
                Some(_) if line.starts_with(b"#") => b"",
                Some(space) => line[space + 1..].trim_ascii_end(),
                None => name,
            };
            if name.starts_with(b"refs/remotes/") == gives_remotes {
                refs.entry(name).or_default().extend(line);
            }
        }
    }
    refs.into_values().flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn packed_refs_go_back_but_for_those_of_remotes() {
        let then = "# pack-refs\n1 refs/heads/a\n1 refs/remotes/o/gone\n2 refs/tags/v\n^1\n";
        let now = "# pack-refs\n3 refs/heads/b\n3 refs/remotes/o/new\n";
        let wanted = "# pack-refs\n1 refs/heads/a\n3 refs/remotes/o/new\n2 refs/tags/v\n^1\n";
        let merged = super::with_remotes_of(then.as_bytes(), now.as_bytes());
        assert_eq!(String::from_utf8(merged).unwrap(), wanted);
    }
}
