//! Changes in the form that `git apply` takes.

use std::fmt::{Display, Write};

use super::change::{Difference, PathChange};
use crate::error::Result;
use crate::history::History;
use crate::history::text::{Hunk, WhiteSpace};
use crate::policy::units::show_size;
use crate::sys::{Kind, RelPath};
use crate::tree::{Doubt, Node, Split};

/// One file's part of a patch.
#[derive(Debug, Default)]
pub struct FilePatch {
    pub header: Vec<String>,
    pub hunks: Vec<Hunk>,
}

/// A patch, and a remark on what a patch cannot say.
#[derive(Debug, Default)]
pub struct Rendered {
    pub patches: Vec<FilePatch>,
    pub remark: Option<String>,
    pub omission: Option<Omission>,
}

/// Why the lines of a file are not in its patch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Omission {
    BinaryOrLarge,
    /// History cannot give them.
    Unknown,
}

impl Rendered {
    pub fn hunks(&self) -> impl Iterator<Item = &Hunk> {
        self.patches.iter().flat_map(|patch| &patch.hunks)
    }

    /// The patch as `git apply` takes it, after the remark as a comment.
    pub fn to_bytes(&self) -> Vec<u8> {
        let remark = self.remark.as_ref().map(|remark| format!("# {remark}\n"));
        let mut text = remark.unwrap_or_default().into_bytes();
        for patch in &self.patches {
            for line in &patch.header {
                text.extend(line.bytes().chain([b'\n']));
            }
            for hunk in &patch.hunks {
                text.extend(hunk.header().bytes().chain([b'\n']));
                for (sign, line) in hunk.lines() {
                    text.push(sign);
                    text.extend(line);
                    if !line.ends_with(b"\n") {
                        text.extend(b"\n\\ No newline at end of file\n");
                    }
                }
            }
        }
        text
    }

    pub fn count(&self, sign: u8) -> usize {
        self.hunks().map(|hunk| hunk.count(sign)).sum()
    }
}

/// As git quotes a name that is not plain.
fn quote(prefix: &str, path: &RelPath) -> String {
    let mut inner = String::from(prefix);
    for &byte in path.as_bytes() {
        match byte {
            b'"' | b'\\' => inner.extend(['\\', byte.into()]),
            b' '..=b'~' => inner.push(byte.into()),
            _ => _ = write!(inner, "\\{byte:03o}"),
        }
    }
    if inner.contains('\\') {
        format!("\"{inner}\"")
    } else {
        inner
    }
}

/// The mode as git records it. `None` for what git does not track.
fn git_mode(node: &Node) -> Option<&'static str> {
    match node.meta.kind() {
        Kind::File if node.meta.mode & 0o100 != 0 => Some("100755"),
        Kind::File => Some("100644"),
        Kind::Symlink => Some("120000"),
        _ => None,
    }
}

fn file_patch(before: Option<&Node>, after: Option<&Node>, hunks: Vec<Hunk>) -> Option<FilePatch> {
    let (old, new) = (&before.or(after)?.path, &after.or(before)?.path);
    let (a, b) = (quote("a/", old), quote("b/", new));
    let mut header = vec![format!("diff --git {a} {b}")];
    match (before.and_then(git_mode), after.and_then(git_mode)) {
        (None, Some(mode)) => header.push(format!("new file mode {mode}")),
        (Some(mode), None) => header.push(format!("deleted file mode {mode}")),
        (Some(was), Some(is)) if was != is => {
            header.extend([format!("old mode {was}"), format!("new mode {is}")])
        }
        _ => {}
    }
    if old != new {
        header.push(format!("rename from {}", quote("", old)));
        header.push(format!("rename to {}", quote("", new)));
    }
    if !hunks.is_empty() {
        // The tab tells where a name with spaces ends.
        let name = |prefix, node: Option<&Node>| match node {
            Some(it) if it.path.as_bytes().contains(&b' ') => quote(prefix, &it.path) + "\t",
            Some(node) => quote(prefix, &node.path),
            None => "/dev/null".into(),
        };
        header.push(format!("--- {}", name("a/", before)));
        header.push(format!("+++ {}", name("b/", after)));
    }
    (header.len() > 1).then_some(FilePatch { header, hunks })
}

impl Rendered {
    pub fn of(history: &History, change: &PathChange) -> Result<Self> {
        Self::with(history, change, WhiteSpace::Shown)
    }

    pub fn with(history: &History, change: &PathChange, white_space: WhiteSpace) -> Result<Self> {
        let (before, after) = (change.before.as_ref(), change.after.as_ref());
        let is_special = |node: &Node| git_mode(node).is_none();
        let hunks = match (&change.difference, before.zip(after)) {
            (Difference::Unknown(doubt), _) => return Ok(Self::unknown(change, doubt)),
            (Difference::Attributes, Some((old, new)))
                if file_patch(before, after, Vec::new()).is_none() =>
            {
                let text = if old.meta.mode == new.meta.mode {
                    "owner or extended attributes changed".into()
                } else {
                    format!("mode {:o} -> {:o}", old.meta.perm(), new.meta.perm())
                };
                return Ok(Self::remark(change, text, None));
            }
            _ if change.is_dir() => return Ok(Self::default()),
            _ if before.into_iter().chain(after).any(is_special) => {
                return Ok(Self::remark(change, "a special file changed", None));
            }
            (Difference::Attributes | Difference::Renamed { modified: false }, _) => Vec::new(),
            (_, Some((old, new))) if old.meta.kind() != new.meta.kind() => {
                return Self::of_new_type(history, change, old, new);
            }
            _ => match history.hunks_with(before, after, white_space).split()? {
                Ok(Some(hunks)) => hunks,
                Ok(None) => return Ok(Self::binary(change)),
                Err(doubt) => return Ok(Self::unknown(change, &doubt)),
            },
        };
        // Git's header tells only whether the owner may run the file.
        let untold = change.modes().filter(|[old, new]| (old ^ new) & 0o100 == 0);
        Ok(Self {
            patches: file_patch(before, after, hunks).into_iter().collect(),
            remark: untold.map(|[old, new]| format!("{}: mode {old:o} -> {new:o}", change.path)),
            ..Self::default()
        })
    }

    /// Git knows a change of type only as a deletion and a creation.
    fn of_new_type(history: &History, change: &PathChange, old: &Node, new: &Node) -> Result<Self> {
        let mut gone = Self::of(history, &PathChange::deleted(old.clone()))?;
        let new = Self::of(history, &PathChange::added(new.clone()))?;
        if gone.remark.is_some() || new.remark.is_some() {
            let omission = gone.omission.or(new.omission);
            let omission = omission.filter(|it| *it == Omission::Unknown);
            return Ok(Self::remark(change, "changed its type", omission));
        }
        gone.patches.extend(new.patches);
        Ok(gone)
    }

    fn binary(change: &PathChange) -> Self {
        let [before, after] = [&change.before, &change.after].map(|node| {
            node.as_ref()
                .map_or("nothing".into(), |node| show_size(node.meta.size))
        });
        let old = change.paths().find(|old| **old != change.path);
        let renamed = old.map_or(String::new(), |old| format!(", renamed from {old}"));
        let text = format!("binary or large file, {before} -> {after}{renamed}");
        Self::remark(change, text, Some(Omission::BinaryOrLarge))
    }

    fn unknown(change: &PathChange, doubt: &Doubt) -> Self {
        Self::remark(change, format!("unknown: {doubt}"), Some(Omission::Unknown))
    }

    fn remark(change: &PathChange, text: impl Display, omission: Option<Omission>) -> Self {
        Self {
            patches: Vec::new(),
            remark: Some(format!("{}: {text}", change.path)),
            omission,
        }
    }
}
