//! Reads what a git index stages, leaving out the file times that `git status` refreshes.

use std::path::Path;

use gix_index::hash::Kind;

/// A path, its mode and merge stage, and its object id.
#[derive(Debug, PartialEq, Eq)]
pub struct Staging {
    pub name: Vec<u8>,
    pub mode: u32,
    pub stage: u32,
    pub object: Vec<u8>,
}

/// What the name of the shared part of a split index starts with. It lies beside the index.
pub const SHARED_PREFIX: &str = "sharedindex.";

/// Sorted by name. The file does not say which hash it uses, so both are tried against its checksum.
pub fn read(file: &Path) -> Option<Vec<Staging>> {
    let options = gix_index::decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(1 << 30),
        ..Default::default()
    };
    let index = [Kind::Sha1, Kind::Sha256]
        .into_iter()
        .find_map(|hash| gix_index::File::at(file, hash, false, options).ok())?;
    let staging = |entry: &gix_index::Entry| Staging {
        name: entry.path(&index).to_vec(),
        mode: entry.mode.bits(),
        stage: entry.stage_raw(),
        object: entry.id.as_bytes().to_vec(),
    };
    Some(index.entries().iter().map(staging).collect())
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
                for _ in 0..crate::fuzz::rounds(300) {
                    std::fs::write(&file, crate::fuzz::mutate(&mut dice, &bytes)).unwrap();
                    _ = read(&file);
                }
            }
        }
    }
}
