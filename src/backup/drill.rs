//! Compares a snapshot in its target with what it should have: every path, and a sample of bytes.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;

use super::contents::{HISTORY, SnapshotTree};
use super::manifest::Refresh;
use super::orders::DrillResult;
use super::snapshots::Snapshot;
use super::{BackupError, Restic};
use crate::error::Result;
use crate::history::History;
use crate::store::{EntryKind, Instant};
use crate::sys::{Kind, RelPath, Timestamp};

/// restic is started once for each.
const FILES_TRIED: usize = 4;
const VERSIONS_TRIED: usize = 2;
/// A longer file is tried only if there are too few others.
const LONGEST_TRIED: u64 = 64 << 20;
/// So much of the repository is read and checked against its hashes besides.
const DATA_CHECKED: &str = "--read-data-subset=64M";
const AT_ONCE: u64 = 1 << 20;

/// A path as restic lists it.
#[derive(Debug, PartialEq, Eq, Hash, Deserialize)]
struct ListedPath {
    path: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    size: u64,
    /// Kept only for history, where it follows from the bytes.
    #[serde(default, deserialize_with = "nanoseconds")]
    mtime: i128,
}

fn nanoseconds<'de, D: serde::Deserializer<'de>>(text: D) -> std::result::Result<i128, D::Error> {
    let time = String::deserialize(text)?.parse::<jiff::Timestamp>();
    Ok(time.map_or(0, |time| time.as_nanosecond()))
}

/// `contents` is what the snapshot should have. The inner error says how it differs.
pub fn run(
    restic: &Restic<'_>,
    snapshot: &Snapshot,
    mut contents: SnapshotTree,
    refresh: Refresh<'_>,
    reads_all: bool,
) -> Result<std::result::Result<DrillResult, String>> {
    let data = if reads_all {
        "--read-data"
    } else {
        DATA_CHECKED
    };
    let compared = restic
        .run(&["check", "--no-lock", data])
        .and_then(|_| compare(restic, snapshot, &mut contents, refresh));
    match compared {
        Err(err) if matches!(err.cause(), Some(BackupError::Restic { .. })) => {
            // Unless it has only gone away meanwhile.
            restic.impatient().snapshots()?;
            Ok(Err(format!("the repository is damaged: {err}")))
        }
        compared => compared,
    }
}

fn compare(
    restic: &Restic<'_>,
    snapshot: &Snapshot,
    contents: &mut SnapshotTree,
    refresh: Refresh<'_>,
) -> Result<std::result::Result<DrillResult, String>> {
    let listed = list(restic, snapshot)?;
    let (manifest, mut result) = (&contents.manifest, DrillResult::default());
    let is_blind = is_blind_since(&refresh()?, manifest.at)?;
    // Where history cannot say what a path was, a later ctime on the way to it shows that it may have changed.
    let may_have_changed = |index: usize| {
        let above = std::iter::successors(Some(index), |&it| {
            Some(manifest.items[it].parent).filter(|_| it != 0)
        });
        is_blind
            && above
                .map(|it| &manifest.items[it])
                .any(|it| it.meta.ctime > manifest.at.time)
    };
    let (mut files, mut wrong, mut unsure) = (Vec::new(), Vec::new(), HashSet::new());
    for index in manifest
        .reached()
        .into_iter()
        .filter(|&it| contents.has(it))
    {
        let meta = &manifest.items[index].meta;
        if listed.contains(&as_listed(contents, index)) {
            result.listed += 1;
            unsure.extend(may_have_changed(index).then_some(index));
            files.extend((meta.is_file() && meta.ctime <= manifest.at.time).then_some(index));
        } else if meta.kind() != Kind::Socket && !may_have_changed(index) {
            wrong.push(manifest.path(index));
        }
    }
    // What an incomplete one lacks has been named.
    if let Some(first) = wrong.first().filter(|_| !snapshot.is_incomplete()) {
        let count = wrong.len();
        return Ok(Err(format!(
            "the snapshot lacks {count} of the workspace's paths, such as {first}"
        )));
    }
    // A collection may have written an entry again since.
    let mut versions = Vec::from_iter(contents.saved_versions());
    let has_versions = !versions.is_empty();
    versions.retain(|&index| listed.contains(&as_listed(contents, index)));
    if has_versions && versions.is_empty() && !is_blind {
        return Ok(Err(
            "the snapshot has none of the versions that history has saved".into(),
        ));
    }
    let seed = Timestamp::now().0.to_le_bytes();
    for (mut candidates, wanted) in [(files, FILES_TRIED), (versions, VERSIONS_TRIED)] {
        candidates.sort_by_cached_key(|&index| {
            let size = contents.manifest.items[index].meta.size;
            let lot = blake3::hash(&[seed, index.to_le_bytes()].concat());
            (size == 0, size.max(LONGEST_TRIED), *lot.as_bytes())
        });
        let done = result.files;
        for index in candidates {
            if result.files - done == wanted as u64 {
                break;
            }
            let Some(hash) = own_hash(contents, index, refresh) else {
                continue;
            };
            let path = contents.path(index);
            if hash != backed_up_hash(restic, snapshot, &path)? {
                if unsure.contains(&index) {
                    continue;
                }
                return Ok(Err(format!("the snapshot has other bytes at {path}")));
            }
            result.files += 1;
            result.versions += u64::from(index > contents.top);
            result.bytes += contents.manifest.items[index].meta.size;
        }
    }
    Ok(Ok(result))
}

fn is_blind_since(history: &History, at: Instant) -> Result<bool> {
    let thinned = history.base.thinned.iter().map(|(_, end)| end);
    Ok(history.has_gap_after(at)
        || thinned
            .chain([&history.base.start])
            .any(|end| end.seq > at.seq)
        || !history.index.of_kind(EntryKind::Blind, at.seq)?.is_empty())
}

/// restic and Rust put different numbers of these in the place of bytes that are not UTF-8.
fn without_replacements(text: &str) -> String {
    text.replace(char::REPLACEMENT_CHARACTER, "")
}

fn as_listed(contents: &SnapshotTree, index: usize) -> ListedPath {
    let meta = &contents.manifest.items[index].meta;
    let kind = match meta.kind() {
        Kind::File => "file",
        Kind::Dir => "dir",
        Kind::Symlink => "symlink",
        Kind::Fifo => "fifo",
        Kind::Socket => "socket",
        Kind::Char => "chardev",
        Kind::Block => "dev",
    };
    ListedPath {
        path: without_replacements(&contents.path(index).absolute().to_string_lossy()),
        kind: kind.into(),
        size: meta.size * u64::from(meta.is_file()),
        mtime: if index > contents.top { meta.mtime } else { 0 },
    }
}

fn list(restic: &Restic<'_>, snapshot: &Snapshot) -> Result<HashSet<ListedPath>> {
    let command = restic.command(&["ls", "--json", "--no-lock", &snapshot.id]);
    restic.stream(command, |output| {
        let mut listed = HashSet::new();
        for line in BufReader::new(output).split(b'\n') {
            if let Ok(node) = serde_json::from_slice::<ListedPath>(&line?) {
                let path = without_replacements(&node.path);
                let is_history = std::path::Path::new(&path).starts_with(format!("/{HISTORY}"));
                let mtime = if is_history { node.mtime } else { 0 };
                listed.insert(ListedPath {
                    path,
                    mtime,
                    ..node
                });
            }
        }
        Ok(listed)
    })
}

/// `None` if the store no longer has that version.
fn own_hash(
    contents: &mut SnapshotTree,
    index: usize,
    refresh: Refresh<'_>,
) -> Option<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    for offset in (0..contents.manifest.items[index].meta.size).step_by(AT_ONCE as usize) {
        hasher.update(&contents.read(index, offset, AT_ONCE, refresh)?);
    }
    Some(hasher.finalize())
}

fn backed_up_hash(
    restic: &Restic<'_>,
    snapshot: &Snapshot,
    path: &RelPath,
) -> Result<blake3::Hash> {
    let mut command = restic.command(&["dump", "--no-lock", &snapshot.id]);
    command.arg(path.absolute());
    restic.stream(command, |output: &mut dyn Read| {
        let mut hasher = blake3::Hasher::new();
        io::copy(output, &mut hasher).map(|_| hasher.finalize())
    })
}
