//! What a worker tells the next about the kernel's cache.
//!
//! A new worker has the kernel drop every file's pages, since it cannot know what is in them. But no
//! drop is safe while a file is appended to (see `page_cache`), so after a planned restart the files
//! that are being written keep theirs.

use rustc_hash::FxHashMap;

use super::Overlay;
use crate::sys::Ino;
use crate::sys::clock::seconds_up;

/// The store's file with the inodes whose cached pages are right, each with its `stamp`.
const CACHED: &str = "cached";
/// A file is being written if it has changed within this many seconds.
const LATELY: u32 = 600;

impl Overlay {
    /// Call when the last request has been answered.
    pub fn hand_over_cache(&self) {
        let mut cached = Vec::new();
        let mut inodes = self.inodes.lock();
        for ino in inodes.all() {
            let Ok(node) = inodes.get(ino) else { continue };
            if node.changed_at > 0 && node.changed_at + LATELY >= seconds_up() {
                cached.push((ino.0, node.stamp));
            }
        }
        drop(inodes);
        cached.retain(|&(ino, _)| !self.beneath.is_untold(Ino(ino)));
        let bytes = serde_json::to_vec(&cached).unwrap_or_default();
        // Without the list, the next worker drops all.
        _ = self.store.layout.publish(CACHED, &bytes);
    }

    pub(super) fn take_over_cache(&self) -> FxHashMap<Ino, u64> {
        let file = self.store.layout.file(CACHED);
        let bytes = std::fs::read(&file).unwrap_or_default();
        _ = std::fs::remove_file(&file);
        let cached: Vec<(u64, u64)> = serde_json::from_slice(&bytes).unwrap_or_default();
        cached
            .into_iter()
            .map(|(ino, stamp)| (Ino(ino), stamp))
            .collect()
    }
}
