//! Lasting tags for the btrfs subvolumes in a tree, whose device numbers change with each mount of the disk.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use parking_lot::Mutex;

/// The tags of file systems inside a tree go from 1 to this.
pub const MOST_TAG: u64 = 0xfff1;

/// A file has a line for each subvolume: its file system id and its tag. The tag is the one that its
/// device number gave when it was first met, so history from before there was such a file stays valid.
#[derive(Debug)]
pub struct Subvolumes {
    file: PathBuf,
    /// Only whoever writes the store adds to the file. A reader comes to the same tags by the same rule.
    may_write: bool,
    by_device: Mutex<HashMap<u64, u64>>,
}

impl Subvolumes {
    pub fn new(file: PathBuf, may_write: bool) -> Self {
        Self {
            file,
            may_write,
            by_device: Mutex::default(),
        }
    }

    /// `usual` is the tag by device number. `id` gives the file system id, or `None` if it is not btrfs.
    pub fn tag(&self, device: u64, usual: u64, id: impl FnOnce() -> Option<u64>) -> u64 {
        *self
            .by_device
            .lock()
            .entry(device)
            .or_insert_with(|| id().map_or(usual, |id| self.lasting_tag(id, usual)))
    }

    fn lasting_tag(&self, id: u64, usual: u64) -> u64 {
        let text = std::fs::read_to_string(&self.file).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        let known: HashMap<u64, u64> = pairs
            .filter_map(|(id, tag)| id.parse().ok().zip(tag.parse().ok()))
            .collect();
        if let Some(&tag) = known.get(&id) {
            return tag;
        }
        let tag = (usual..=MOST_TAG)
            .chain(1..usual)
            .find(|tag| !known.values().any(|taken| taken == tag))
            .unwrap_or(usual);
        if self.may_write {
            let file = File::options().append(true).create(true).open(&self.file);
            _ = file.and_then(|mut file| {
                file.write_all(format!("{id} {tag}\n").as_bytes())
                    .and_then(|()| file.sync_data())
            });
        }
        tag
    }
}
