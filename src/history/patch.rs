//! Changes in the form that `git apply` takes.

use std::fmt::Write;

use super::text::Hunk;
use super::{Difference, History, Node, PathChange, Split};
use crate::error::Result;
use crate::policy::units::show_size;
use crate::sys::{Kind, RelPath};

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
        let mut text: Vec<u8> = self
            .remark
            .iter()
            .flat_map(|remark| format!("# {remark}\n").into_bytes())
            .collect();
        for patch in &self.patches {
            text.extend(
                patch
                    .header
                    .iter()
                    .flat_map(|line| line.bytes().chain([b'\n'])),
            );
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
    let mut header = vec![format!(
        "diff --git {} {}",
        quote("a/", old),
        quote("b/", new)
    )];
    match (before.and_then(git_mode), after.and_then(git_mode)) {
        (None, Some(mode)) => header.push(format!("new file mode {mode}")),
        (Some(mode), None) => header.push(format!("deleted file mode {mode}")),
        (Some(was), Some(is)) if was != is => {
            header.extend([format!("old mode {was}"), format!("new mode {is}")])
        }
        _ => {}
    }
    if old != new {
        header.extend([
            format!("rename from {}", quote("", old)),
            format!("rename to {}", quote("", new)),
        ]);
    }
    if !hunks.is_empty() {
        // The tab tells where a name with spaces ends.
        let name = |prefix, node: Option<&Node>| {
            node.map_or("/dev/null".into(), |node| {
                quote(prefix, &node.path)
                    + if node.path.as_bytes().contains(&b' ') {
                        "\t"
                    } else {
                        ""
                    }
            })
        };
        header.extend([
            format!("--- {}", name("a/", before)),
            format!("+++ {}", name("b/", after)),
        ]);
    }
    (header.len() > 1).then_some(FilePatch { header, hunks })
}

impl History {
    pub fn render(&self, change: &PathChange) -> Result<Rendered> {
        let (before, after, path) = (change.before.as_ref(), change.after.as_ref(), &change.path);
        let omit = |omission, text: String| {
            Ok(Rendered {
                patches: Vec::new(),
                remark: Some(format!("{path}: {text}")),
                omission,
            })
        };
        let remark = |text| omit(None, text);
        let size =
            |node: Option<&Node>| node.map_or("nothing".into(), |node| show_size(node.meta.size));
        let attributes = || {
            let (old, new) = (before?.meta, after?.meta);
            Some(if old.mode == new.mode {
                "owner or extended attributes changed".into()
            } else {
                format!("mode {:o} -> {:o}", old.perm(), new.perm())
            })
        };
        let hunks = match &change.difference {
            Difference::Unknown(doubt) => {
                return omit(Some(Omission::Unknown), format!("unknown: {doubt}"));
            }
            Difference::Attributes if file_patch(before, after, Vec::new()).is_none() => {
                return remark(attributes().unwrap_or_default());
            }
            _ if change.is_dir() => return Ok(Rendered::default()),
            _ if [before, after]
                .into_iter()
                .flatten()
                .any(|node| git_mode(node).is_none()) =>
            {
                return remark("a special file changed".into());
            }
            Difference::Attributes | Difference::Renamed { modified: false } => Vec::new(),
            // Git knows a change of type only as a deletion and a creation.
            _ if before
                .zip(after)
                .is_some_and(|(old, new)| old.meta.kind() != new.meta.kind()) =>
            {
                let half = |before: Option<&Node>, after: Option<&Node>| {
                    self.render(&PathChange {
                        path: path.clone(),
                        difference: Difference::Modified,
                        before: before.cloned(),
                        after: after.cloned(),
                    })
                };
                let (mut gone, new) = (half(before, None)?, half(None, after)?);
                gone.patches.extend(new.patches);
                let omission = gone
                    .omission
                    .or(new.omission)
                    .filter(|omission| *omission == Omission::Unknown);
                return gone
                    .remark
                    .take()
                    .or(new.remark)
                    .map_or(Ok(gone), |_| omit(omission, "changed its type".into()));
            }
            _ => match self.hunks(before, after).split()? {
                Ok(Some(hunks)) => hunks,
                Ok(None) => {
                    return omit(
                        Some(Omission::BinaryOrLarge),
                        format!(
                            "binary or large file, {} -> {}{}",
                            size(before),
                            size(after),
                            change
                                .paths()
                                .find(|old| *old != path)
                                .map_or(String::new(), |old| format!(", renamed from {old}"))
                        ),
                    );
                }
                Err(doubt) => return omit(Some(Omission::Unknown), format!("unknown: {doubt}")),
            },
        };
        Ok(Rendered {
            patches: file_patch(before, after, hunks).into_iter().collect(),
            ..Rendered::default()
        })
    }
}
