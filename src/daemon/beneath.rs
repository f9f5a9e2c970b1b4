//! The worker's threads that watch for changes and for processes beneath the mount.

use std::path::Path;
use std::thread;
use std::time::Duration;

use crate::host::exposure::Views;
use crate::overlay::KernelInodes;
use crate::recorder::Recorder;
use crate::store::{Event, Gap, GapCause};
use crate::sys::{Timestamp, stream};

/// Events from beneath are read in batches, because the daemon's own changes come as events too.
const BETWEEN_LOOKS: Duration = Duration::from_millis(25);
const RECHECK: Duration = Duration::from_secs(2);

pub fn watch_changes(files: &KernelInodes) {
    let Some(watches) = &files.watches else {
        return;
    };
    loop {
        _ = stream::wait_readable(watches.events(), None);
        thread::sleep(BETWEEN_LOOKS);
        files.locator().record_unseen_or_log();
    }
}

/// Only directories that the kernel has looked at are watched. So while anyone is beneath the
/// mount, history is marked as possibly blind, and a rewind over that time scans the tree.
/// Returns when they have all left.
pub fn track_processes(
    recorder: &Recorder,
    root: &Path,
    since: Timestamp,
    is_reachable: bool,
) -> std::io::Result<()> {
    let mut inside = Views::of_bare(root).users();
    if inside.is_empty() && !is_reachable {
        recorder.coverage.gaps.set_exposed(None);
        return Ok(());
    }
    recorder.store.note(&[Event::Exposed { since }])?;
    if is_reachable {
        return Ok(());
    }
    while !inside.is_empty() {
        thread::sleep(RECHECK);
        let mut views = Views::of_bare(root);
        inside = views.users_among(inside.iter().map(|process| process.pid));
        if inside.is_empty() {
            // They may have left children behind.
            inside = views.users();
        }
    }
    // First, since only the recheck of this gap makes it safe to stop looking before each change.
    let gap = Gap::new(since..Timestamp::now(), GapCause::Beneath);
    let noted = recorder.store.note(&[Event::Gap(gap)]);
    recorder.coverage.gaps.set_exposed(None);
    noted.map(drop)
}
