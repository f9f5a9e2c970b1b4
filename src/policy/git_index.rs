//! Reads and changes what a git index stages, leaving out the file times that `git status` refreshes.

use std::collections::BTreeMap;
use std::path::Path;

use gix_index::entry::{Flags, Mode, Stat};
use gix_index::hash::{Kind, ObjectId};

use crate::sys::Timestamp;
use crate::sys::clock::SECOND;

/// A path, its mode and merge stage, and its object id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Staging {
    pub name: Vec<u8>,
    pub mode: u32,
    pub stage: u32,
    pub object: Vec<u8>,
    /// `git add -N` has named it, and none of its bytes are staged.
    pub is_intended: bool,
}

impl Staging {
    /// Reads a line of `git ls-tree -z`.
    pub fn from_tree_line(line: &[u8]) -> Option<Self> {
        let tab = memchr::memchr(b'\t', line)?;
        let mut fields = str::from_utf8(&line[..tab]).ok()?.split(' ');
        let mode = u32::from_str_radix(fields.next()?, 8).ok()?;
        let object = ObjectId::from_hex(fields.nth(1)?.as_bytes()).ok()?;
        Some(Self {
            name: line[tab + 1..].into(),
            mode,
            stage: 0,
            object: object.as_bytes().into(),
            is_intended: false,
        })
    }

    pub fn object_name(&self) -> String {
        ObjectId::from_bytes_or_panic(&self.object).to_string()
    }

    /// The same with the object of this name.
    pub fn with_object(&self, name: &[u8]) -> Option<Self> {
        let object = ObjectId::from_hex(name).ok()?.as_bytes().into();
        Some(Self {
            object,
            ..self.clone()
        })
    }

    /// Whether it stages the bytes of a regular file, in no conflict.
    pub fn is_file(&self) -> bool {
        [Mode::FILE.bits(), Mode::FILE_EXECUTABLE.bits()].contains(&self.mode)
            && self.stage == 0
            && !self.is_intended
    }

    pub fn is_submodule(&self) -> bool {
        self.mode == Mode::COMMIT.bits()
    }
}

/// What the name of the shared part of a split index starts with. It lies beside the index.
pub const SHARED_PREFIX: &str = "sharedindex.";

/// The file does not say which hash it uses, so both are tried against its checksum.
fn open(file: &Path) -> Option<gix_index::File> {
    let options = gix_index::decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(1 << 30),
        ..Default::default()
    };
    [Kind::Sha1, Kind::Sha256]
        .into_iter()
        .find_map(|hash| gix_index::File::at(file, hash, false, options).ok())
}

/// Sorted by name.
pub fn read(file: &Path) -> Option<Vec<Staging>> {
    let index = open(file)?;
    let staging = |entry: &gix_index::Entry| Staging {
        name: entry.path(&index).to_vec(),
        mode: entry.mode.bits(),
        stage: entry.stage_raw(),
        object: entry.id.as_bytes().to_vec(),
        is_intended: entry.flags.contains(Flags::INTENT_TO_ADD),
    };
    Some(index.entries().iter().map(staging).collect())
}

/// The index, which was last `written` then, with other entries for some names. `None` also if one
/// of those stands for a whole directory, as in a sparse index.
pub fn rewritten(
    file: &Path,
    edits: &BTreeMap<Vec<u8>, Vec<Staging>>,
    written: Timestamp,
) -> Option<Vec<u8>> {
    if edits.keys().any(|name| name.ends_with(b"/")) {
        return None;
    }
    let (mut index, mut marks) = (open(file)?, BTreeMap::new());
    index.remove_entries(|_, name, entry| {
        // Git trusts the times of a file only if they are older than the index, which is about to be new.
        if i64::from(entry.stat.mtime.secs) >= written.0 / SECOND {
            entry.stat.size = 0;
        }
        let edited = edits.get_key_value::<[u8]>(name);
        let own = entry.flags & (Flags::ASSUME_VALID | Flags::SKIP_WORKTREE);
        marks.extend(edited.map(|(name, _)| (name, own)));
        edited.is_some()
    });
    for entry in edits.values().flatten() {
        let mut flags = Flags::from_bits_retain(entry.stage << 12);
        flags |= marks.get(&entry.name).copied().unwrap_or(Flags::empty());
        flags.set(Flags::INTENT_TO_ADD, entry.is_intended);
        let is_extended = flags.intersects(Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE);
        flags.set(Flags::EXTENDED, is_extended);
        let (object, mode) = (
            ObjectId::from_bytes_or_panic(&entry.object),
            Mode::from_bits(entry.mode)?,
        );
        index.dangerously_push_entry(Stat::default(), object, flags, mode, entry.name[..].into());
    }
    index.sort_entries();
    index.remove_tree();
    let mut bytes = Vec::new();
    index.write_to(&mut bytes, Default::default()).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_index_reads_alike_and_survives_fuzzing() {
        let mut dice = fastrand::Rng::with_seed(3);
        for (hash, len) in [("sha1", 20), ("sha256", 32)] {
            for form in ["--index-version 2", "--index-version 4", "--split-index"] {
                let dir = tempfile::tempdir().unwrap();
                let script = format!(
                    "git init -q --object-format={hash}; mkdir src; touch src/a top gone; git add -A; git update-index {form}
                    git config splitIndex.maxPercentChange 100; git rm -qf gone; touch src/abc; echo x > top; git add -A"
                );
                assert!(
                    std::process::Command::new("sh")
                        .args(["-ec", &script])
                        .current_dir(&dir)
                        .status()
                        .unwrap()
                        .success()
                );
                let file = dir.path().join(".git/index");
                let entries = read(&file).unwrap();
                assert_eq!(
                    entries
                        .iter()
                        .map(|entry| &entry.name[..])
                        .collect::<Vec<_>>(),
                    [&b"src/a"[..], b"src/abc", b"top"]
                );
                assert!(
                    entries
                        .iter()
                        .all(|entry| entry.object.len() == len && entry.mode == 0o100644)
                );
                let bytes = std::fs::read(&file).unwrap();
                let renamed = Staging {
                    name: b"new".into(),
                    ..entries[2].clone()
                };
                let edits = [(b"new".into(), vec![renamed]), (b"top".into(), Vec::new())];
                std::fs::write(
                    &file,
                    rewritten(&file, &edits.into(), Timestamp(0)).unwrap(),
                )
                .unwrap();
                let mut git = std::process::Command::new("git");
                let status = git
                    .args(["status", "-s"])
                    .current_dir(&dir)
                    .output()
                    .unwrap();
                assert_eq!(status.stdout, b"AD new\nA  src/a\nA  src/abc\n?? top\n");
                for _ in 0..crate::fuzz::rounds(300) {
                    std::fs::write(&file, crate::fuzz::mutate(&mut dice, &bytes)).unwrap();
                    _ = read(&file);
                }
            }
        }
    }
}
