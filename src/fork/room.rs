//! Refuses a fork that would fill its disk, before anything is copied.

use std::collections::HashSet;

use super::listing::{Listing, Source};
use super::moment::Moment;
use crate::error::{Context, Result, causes};
use crate::policy::units::show_size;
use crate::sys::{self, Access, BLOCK, Dir, RootDir};

/// What is to stay free, so that the fork can be worked in: a hundredth of the disk, up to this.
const MOST_MARGIN: u64 = 256 << 20;
/// About what a name and its inode take.
const BYTES_PER_NAME: u64 = 256;

causes! {
    enum RoomError {
        Bytes { needed: String, free: String } => "the fork needs {needed}, and its disk has only {free} to spare",
            "make room, or choose a directory on another disk";
        Inodes { needed: u64, free: u64 } => "the fork has {needed} files and directories, and its disk has inodes for only {free}",
            "delete some files there, or choose a directory on another disk";
    }
}

/// Whether files in `into` can share their blocks with the live ones.
fn can_reflink(listing: &Listing, moment: &Moment<'_>, into: &RootDir) -> bool {
    let sample = listing.items.values().find_map(|item| match &item.source {
        Source::Unchanged(live) | Source::Present(live) if item.meta.size > 0 => Some(live),
        Source::Recorded(parts) => parts.0.base.as_ref().map(|base| &base.path),
        _ => None,
    });
    sample.is_some_and(|live| {
        let from = moment.live.cursor().open(live, Access::Read);
        from.and_then(|from| sys::reflink(&from, &Dir::of(into).tmpfile(0o600)?, 0..1))
            .is_ok()
    })
}

pub fn check_room(listing: &Listing, moment: &Moment<'_>, into: &RootDir) -> Result<()> {
    const DOING: &str = "cannot tell how much room the disk has";
    let (shares, mut linked) = (can_reflink(listing, moment, into), HashSet::new());
    let (mut needed, mut inodes) = (0, 0);
    for item in listing.items.values() {
        let meta = &item.meta;
        if meta.has_other_names() && !linked.insert((meta.ino, meta.btime)) {
            continue;
        }
        let own = match &item.source {
            _ if meta.is_dir() => BLOCK,
            Source::Unchanged(_) | Source::Present(_) if shares => 0,
            Source::Recorded(parts) if shares => {
                let shared = parts.0.in_base().map(|range| range.end - range.start);
                meta.size.saturating_sub(shared.sum())
            }
            _ => meta.size,
        };
        needed += own.next_multiple_of(BLOCK).min(meta.blocks * 512) + BYTES_PER_NAME;
        inodes += 1;
    }
    let space = sys::space(into).context(DOING)?;
    let free = space
        .free
        .saturating_sub(MOST_MARGIN.min(space.total / 100));
    if needed > free {
        let (needed, free) = (show_size(needed), show_size(free));
        return Err(RoomError::Bytes { needed, free }.into());
    }
    // A disk that makes inodes as it goes says that it has none at all.
    let disk = sys::fstatvfs(into).context(DOING)?;
    let (needed, free) = (inodes, disk.files_available());
    if disk.files() > 0 && needed > free {
        return Err(RoomError::Inodes { needed, free }.into());
    }
    Ok(())
}
