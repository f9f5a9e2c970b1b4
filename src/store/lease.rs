//! Lets history be dropped while commands are still reading it.
//!
//! A reader holds a shared lock on `packs/`. A file that history no longer needs moves to
//! `retired/`, where readers look next, and is deleted once no reader is left. Nobody waits.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::layout::{Layout, remove_if_present};
use crate::sys;

/// While this lives, the saved bytes that the index named when it was taken stay readable.
#[derive(Debug)]
pub struct Lease {
    _lock: Option<File>,
}

impl Layout {
    /// Take it before opening the index.
    pub fn lease(&self) -> Lease {
        let packs = File::open(self.packs()).ok();
        let _lock = packs.filter(|packs| packs.lock_shared().is_ok());
        Lease { _lock }
    }

    pub(super) fn retired(&self) -> PathBuf {
        self.file("retired")
    }

    /// Where a pack or held file is once it has been retired.
    pub(super) fn retired_path(&self, file: &Path) -> PathBuf {
        let dir = file.parent().and_then(Path::file_name);
        let mut name = dir.unwrap_or_default().to_owned();
        name.extend(["-".as_ref(), file.file_name().unwrap_or_default()]);
        self.retired().join(name)
    }

    /// On a disk too full for the new name, the file is deleted at once.
    pub(super) fn retire(&self, file: &Path) -> io::Result<()> {
        fs::rename(file, self.retired_path(file)).or_else(|_| remove_if_present(file))
    }

    /// Deletes the retired files, unless somebody has a lease. Call it when the index no longer names them.
    pub(super) fn delete_retired(&self, despite_leases: bool) -> io::Result<()> {
        let listing = sys::found(fs::read_dir(self.retired()))?;
        let files = Vec::from_iter(listing.into_iter().flatten().flatten());
        // A reader who comes after this look has no use for these files, so the lock need not be kept.
        if !files.is_empty() && (despite_leases || File::open(self.packs())?.try_lock().is_ok()) {
            files
                .iter()
                .try_for_each(|file| remove_if_present(&file.path()))?;
        }
        Ok(())
    }
}
