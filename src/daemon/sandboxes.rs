//! A new mount spreads into the namespaces of running services, and is writable there even under
//! `ProtectHome=read-only`. This gives those services their protection back.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use crate::sys::mount::{self, TableEntry};
use crate::sys::{namespace, process};

/// The cover in this table, if all that it hides was read-only.
fn opened_cover(table: &[TableEntry], device: u64) -> Option<&TableEntry> {
    let parent = |entry: &TableEntry| table.iter().find(|other| other.id == entry.parent);
    let mut covers = table.iter().filter(|entry| entry.device == device);
    covers.find(|cover| {
        let hides_writable = table.iter().any(|entry| {
            entry.parent == cover.parent && entry.lies_below(&cover.point) && !entry.is_read_only
        });
        !cover.is_read_only && !hides_writable && parent(cover).is_some_and(|it| it.is_read_only)
    })
}

fn make_read_only(pid: u32, cover: &TableEntry) -> io::Result<()> {
    namespace::inside(pid, || {
        let place = mount::open_place(&cover.point)?;
        if mount::identify(&place)?.mount == cover.id {
            mount::set_read_only(&place)?;
        }
        Ok(())
    })
}

/// Call as root, once the mount at `point` serves.
pub fn keep_read_only(point: &Path) {
    let mounts = mount::mounts().unwrap_or_default();
    let Some(cover) = mounts.iter().find(|mount| mount.point == point) else {
        return;
    };
    let mut seen = HashSet::from([namespace::of(std::process::id()), None]);
    for pid in process::all().filter(|&pid| seen.insert(namespace::of(pid))) {
        let table = mount::table(pid).unwrap_or_default();
        if let Some(Err(err)) = opened_cover(&table, cover.device).map(|it| make_read_only(pid, it))
        {
            tracing::warn!(%err, pid, "cannot keep the mount read-only in a sandbox");
        }
    }
}
