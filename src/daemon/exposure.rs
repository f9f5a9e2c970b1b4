//! Processes that are inside the bare directory, where their writes bypass capture.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::overlay::Overlay;
use crate::store::{Event, Gap, GapCause};
use crate::sys::Timestamp;
use crate::sys::process::{self, Hold};

const RECHECK: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bystander {
    pub pid: u32,
    pub name: String,
    /// It has a file open for writing, rather than only its working directory there.
    pub writes: bool,
}

/// The processes that hold something below `dir` on `device`, other than RewindFS itself.
pub fn bystanders(dir: &Path, device: u64) -> Vec<Bystander> {
    among(process::all(), dir, device)
}

fn among(pids: impl Iterator<Item = u32>, dir: &Path, device: u64) -> Vec<Bystander> {
    let inspect = |pid: u32| {
        let holds = Some(process::holds(pid, dir, |found| found == device)).filter(|holds| !holds.is_empty())?;
        let name = Some(process::stat(pid)?.name).filter(|name| name != "overlayctl" && name != "overlayd")?;
        Some(Bystander { pid, name, writes: holds.contains(&Hold::OpenForWriting) })
    };
    pids.filter(|&pid| pid != std::process::id()).filter_map(inspect).collect()
}

pub fn beneath(overlay: &Overlay, root: &Path) -> Vec<Bystander> {
    overlay.tree.root().metadata().map_or(Vec::new(), |meta| bystanders(root, meta.dev()))
}

/// Only directories that the kernel has looked at are watched. So while anyone is beneath the
/// mount, history is marked as possibly blind, and a rewind over that time scans the tree.
/// Returns when they have all left.
pub fn track(overlay: &Overlay, root: &Path, since: Timestamp, is_reachable: bool) -> std::io::Result<()> {
    let mut inside = beneath(overlay, root);
    if inside.is_empty() && !is_reachable {
        return Ok(());
    }
    overlay.store.note(&[Event::Exposed { since }])?;
    if is_reachable {
        return Ok(());
    }
    let device = overlay.tree.root().metadata()?.dev();
    while !inside.is_empty() {
        std::thread::sleep(RECHECK);
        inside = among(inside.iter().map(|bystander| bystander.pid), root, device);
        if inside.is_empty() {
            // They may have left children behind.
            inside = bystanders(root, device);
        }
    }
    overlay.store.note(&[Event::Gap(Gap { from: since, to: Timestamp::now(), cause: GapCause::Beneath })]).map(drop)
}
