//! Descriptors for inodes. The mount gets no `open` or `release`, so they hang on inodes in a
//! bounded cache and are opened again by name when needed.

use std::fs::File;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::recorder::Handle;
use crate::store::HeldId;
use crate::sys::Ino;

/// An inode without a name. Only its descriptor leads to it, so that stays until the kernel forgets it.
#[derive(Debug)]
pub struct Orphan {
    pub handle: Handle,
    /// The inode itself lies in the store, and must be swapped for a copy before it changes.
    pub held: Option<HeldId>,
}

/// Two generations: when the young one is full the old one is closed, which approximates LRU.
#[derive(Debug, Default)]
pub struct Handles {
    young: FxHashMap<Ino, Handle>,
    old: FxHashMap<Ino, Handle>,
    pub orphans: FxHashMap<Ino, Orphan>,
    /// Of inodes that the kernel has forgotten. They wait for `close_forgotten`.
    pub forgotten: Vec<Arc<File>>,
    descriptor_limit: usize,
}

/// Descriptors to close once no lock is held: closing the last one of a file can take long.
type Closing = FxHashMap<Ino, Handle>;

impl Handles {
    pub fn new(descriptor_limit: u64) -> Self {
        Self {
            descriptor_limit: descriptor_limit.try_into().unwrap_or(usize::MAX),
            ..Self::default()
        }
    }

    /// Orphans cannot be closed, so the cache makes way for them.
    fn per_generation(&self) -> usize {
        (self.descriptor_limit.saturating_sub(self.orphans.len()) / 5).clamp(8, 512)
    }

    pub fn get(&mut self, ino: Ino) -> Option<Handle> {
        if let Some(handle) = self
            .orphans
            .get(&ino)
            .map(|orphan| &orphan.handle)
            .or(self.young.get(&ino))
        {
            return Some(handle.clone());
        }
        let handle = self.old.remove(&ino)?;
        self.young.insert(ino, handle.clone());
        Some(handle)
    }

    #[must_use]
    pub fn put(&mut self, ino: Ino, handle: Handle) -> Closing {
        if let Some(orphan) = self.orphans.get_mut(&ino) {
            orphan.handle = handle;
            return Closing::default();
        }
        self.young.insert(ino, handle);
        if self.young.len() < self.per_generation() {
            Closing::default()
        } else {
            self.age()
        }
    }

    #[must_use]
    pub fn age(&mut self) -> Closing {
        std::mem::replace(&mut self.old, std::mem::take(&mut self.young))
    }

    /// Keeps them open, unless too many are waiting.
    pub fn close_later(&mut self, handles: &[Option<Handle>]) {
        if self.forgotten.len() < self.per_generation() / 2 {
            let files = handles.iter().flatten().map(|handle| handle.file.clone());
            self.forgotten.extend(files);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.young.is_empty() && self.old.is_empty()
    }

    #[must_use]
    pub fn remove(&mut self, ino: Ino) -> [Option<Handle>; 3] {
        [
            self.young.remove(&ino),
            self.old.remove(&ino),
            self.orphans.remove(&ino).map(|orphan| orphan.handle),
        ]
    }
}
