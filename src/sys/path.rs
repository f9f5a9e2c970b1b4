//! Paths below a workspace's root. They are bytes, of any length.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use minicbor::{Decoder, Encoder, decode, encode};
use serde::{Deserialize, Serialize};

/// Names joined by `/`, with no `.` or `..`. The root is empty. A parent sorts before its children.
#[derive(Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "serde_bytes::ByteBuf", into = "serde_bytes::ByteBuf")]
pub struct RelPath(Vec<u8>);

impl RelPath {
    pub const fn root() -> Self {
        Self(Vec::new())
    }

    /// `None` if the path is absolute or climbs.
    pub fn from_path(path: &Path) -> Option<Self> {
        path.components()
            .try_fold(Self::root(), |so_far, part| match part {
                Component::Normal(name) => Some(so_far.join(name)),
                Component::CurDir => Some(so_far),
                _ => None,
            })
    }

    /// `path`, taken as relative to `dir`. `None` if it does not lie within that.
    pub fn below(dir: &Path, path: &Path) -> Option<Self> {
        Self::from_path(path.strip_prefix(dir).ok()?)
    }

    /// An absolute path, taken as relative to `/`.
    pub fn from_root(path: &Path) -> Option<Self> {
        Self::below("/".as_ref(), path)
    }

    /// The reverse of `from_root`.
    pub fn absolute(&self) -> std::path::PathBuf {
        Path::new("/").join(self.as_path())
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn push(&mut self, name: impl AsRef<OsStr>) {
        let name = name.as_ref().as_bytes();
        if !self.0.is_empty() && !name.is_empty() {
            self.0.push(b'/');
        }
        self.0.extend_from_slice(name);
    }

    pub fn join(&self, name: impl AsRef<OsStr>) -> Self {
        let mut joined = Self(Vec::with_capacity(self.0.len() + 1 + name.as_ref().len()));
        joined.0.extend_from_slice(&self.0);
        joined.push(name);
        joined
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &OsStr> {
        self.0
            .split(|&byte| byte == b'/')
            .filter(|name| !name.is_empty())
            .map(OsStr::from_bytes)
    }

    pub fn name(&self) -> &OsStr {
        self.names().next_back().unwrap_or_default()
    }

    /// The first name alone.
    pub fn top(&self) -> Self {
        Self::root().join(self.names().next().unwrap_or_default())
    }

    /// The root is its own parent.
    pub fn parent(&self) -> Self {
        let cut = self.0.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
        Self(self.0[..cut].to_vec())
    }

    /// This path and all above it, up to but without the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), |path| Some(path.parent()))
            .take_while(|path| !path.is_root())
    }

    /// The same without this path itself.
    pub fn above(&self) -> impl Iterator<Item = Self> + use<> {
        self.ancestors().skip(1)
    }

    pub fn within_any<'a>(&self, dirs: impl IntoIterator<Item = &'a Self>) -> bool {
        dirs.into_iter().any(|dir| self.within(dir))
    }

    /// Whether this is `dir` or lies below it.
    pub fn within(&self, dir: &Self) -> bool {
        dir.is_root()
            || (self.0.starts_with(&dir.0) && matches!(self.0.get(dir.0.len()), None | Some(b'/')))
    }

    /// Where this path is once `from` has moved to `to`. `None` if it is not within `from`.
    pub fn rebased(&self, from: &Self, to: &Self) -> Option<Self> {
        self.within(from).then(|| {
            let rest = &self.0[from.0.len()..];
            to.join(OsStr::from_bytes(rest.strip_prefix(b"/").unwrap_or(rest)))
        })
    }

    /// Those of `paths` that lie within no other, in order.
    pub fn outermost<'a>(paths: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let all: std::collections::BTreeSet<&Self> = paths.into_iter().collect();
        if all.contains(&Self::root()) {
            return vec![Self::root()];
        }
        let is_outermost = |path: &&Self| !path.above().any(|above| all.contains(&above));
        all.iter().copied().filter(is_outermost).cloned().collect()
    }

    /// The deepest path that both lie within.
    pub fn common_ancestor(&self, other: &Self) -> Self {
        self.ancestors()
            .find(|above| other.within(above))
            .unwrap_or_default()
    }

    pub fn in_git_dir(&self) -> bool {
        self.names().any(|name| name == ".git")
    }
}

impl TryFrom<serde_bytes::ByteBuf> for RelPath {
    type Error = &'static str;

    fn try_from(bytes: serde_bytes::ByteBuf) -> Result<Self, Self::Error> {
        let bad = |name: &[u8]| matches!(name, b"" | b"." | b"..") || name.contains(&0);
        if !bytes.is_empty() && bytes.split(|&byte| byte == b'/').any(bad) {
            return Err("not a path inside the workspace");
        }
        Ok(Self(bytes.into_vec()))
    }
}

impl<C> minicbor::Encode<C> for RelPath {
    fn encode<W: encode::Write>(
        &self,
        out: &mut Encoder<W>,
        _: &mut C,
    ) -> Result<(), encode::Error<W::Error>> {
        out.bytes(&self.0)?.ok()
    }
}

impl<C> minicbor::Decode<'_, C> for RelPath {
    fn decode(input: &mut Decoder<'_>, _: &mut C) -> Result<Self, decode::Error> {
        Self::try_from(serde_bytes::ByteBuf::from(input.bytes()?)).map_err(decode::Error::message)
    }
}

impl From<RelPath> for serde_bytes::ByteBuf {
    fn from(path: RelPath) -> Self {
        path.0.into()
    }
}

impl fmt::Display for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() {
            f.pad(".")
        } else {
            f.pad(&escape(self.as_path()))
        }
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// Text that is safe on a terminal: control characters and bytes that are not UTF-8 become `\xNN`.
pub fn escape(text: impl AsRef<OsStr>) -> String {
    let mut out = String::new();
    let hex = |out: &mut String, bytes: &[u8]| {
        bytes
            .iter()
            .for_each(|byte| _ = write!(out, "\\x{byte:02x}"))
    };
    for chunk in text.as_ref().as_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            match c {
                '\n' => out.push_str("\\n"),
                '\t' => out.push_str("\\t"),
                _ if c.is_control() || reorders_text => {
                    hex(&mut out, c.encode_utf8(&mut [0; 4]).as_bytes())
                }
                _ => out.push(c),
            }
        }
        hex(&mut out, chunk.invalid());
    }
    out
}

/// A name or path for a message. It is escaped when it is shown.
#[derive(Debug, Clone)]
pub struct Escaped(std::ffi::OsString);

impl<T: AsRef<OsStr>> From<T> for Escaped {
    fn from(text: T) -> Self {
        Self(text.as_ref().to_owned())
    }
}

impl fmt::Display for Escaped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&escape(&self.0))
    }
}

/// A word that a shell reads back as it is, and that is safe on a terminal.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    // No NUL is left after escaping, so quoting cannot fail.
    shlex::try_quote(&escape(word))
        .unwrap_or_default()
        .into_owned()
}

/// Undoes the `\ooo` escapes of the kernel's tables.
pub(super) fn unescape(mut field: &[u8]) -> std::path::PathBuf {
    let mut bytes = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let octal = rest
            .get(..3)
            .and_then(|digits| u8::from_str_radix(std::str::from_utf8(digits).ok()?, 8).ok());
        match octal {
            Some(value) if byte == b'\\' => (bytes.push(value), field = &rest[3..]),
            _ => (bytes.push(byte), field = rest),
        };
    }
    OsStr::from_bytes(&bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::from_path(Path::new(text)).unwrap()
    }

    #[test]
    fn a_longer_name_is_not_a_child() {
        assert!(path("src/a").within(&path("src")));
        assert!(!path("src2/a").within(&path("src")));
        assert_eq!(
            path("a/b/c").rebased(&path("a"), &path("x/y")),
            Some(path("x/y/b/c"))
        );
        assert_eq!(path("a").rebased(&path("a"), &path("x")), Some(path("x")));
        assert_eq!(
            path("a/b").rebased(&path("a"), &RelPath::root()),
            Some(path("b"))
        );
    }

    #[test]
    fn a_decoded_path_cannot_climb() {
        for bad in ["..", "a/../b", "/a", "a//b", "a/"] {
            assert!(
                RelPath::try_from(serde_bytes::ByteBuf::from(bad)).is_err(),
                "{bad}"
            );
        }
    }

    #[test]
    fn control_characters_and_stray_bytes_are_escaped() {
        assert_eq!(
            escape(OsStr::from_bytes(b"a\x1b[2J\n\xff\xc3\xa9")),
            "a\\x1b[2J\\n\\xffé"
        );
    }
}
