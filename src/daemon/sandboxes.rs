//! A new mount spreads into the namespaces of running services, and is writable there even under
//! `ProtectHome=read-only`. This gives those services their protection back.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};

use crate::sys::mount::{self, TableEntry};
use crate::sys::process;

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
    let namespace = File::open(format!("/proc/{pid}/ns/mnt"))?;
    // A thread of its own, since it never comes back.
    let inside = || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(&namespace, CloneFlags::CLONE_NEWNS)?;
        let place = mount::open_place(&cover.point)?;
        if mount::identify(&place)?.mount == cover.id {
            mount::set_read_only(&place)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Call as root, once the mount at `point` serves.
pub fn keep_read_only(point: &Path) {
    let mounts = mount::mounts().unwrap_or_default();
    let Some(cover) = mounts.iter().find(|mount| mount.point == point) else {
        return;
    };
    let namespace = |pid: u32| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let mut seen = HashSet::from([namespace(std::process::id()), None]);
    for pid in process::all().filter(|&pid| seen.insert(namespace(pid))) {
        let table = mount::table(pid).unwrap_or_default();
        if let Some(Err(err)) = opened_cover(&table, cover.device).map(|it| make_read_only(pid, it))
        {
            tracing::warn!(%err, pid, "cannot keep the mount read-only in a sandbox");
        }
    }
}
