//! Processes that can write to the bare directory, where their changes bypass capture.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::protocol::ProcessInside;
use crate::sys::holders::{self, OpenPath};
use crate::sys::mount::{self, Mount, TableEntry};
use crate::sys::{self, process};

const SQLITE_HEADER: &[u8; 16] = b"SQLite format 3\0";

/// A place where some process finds a directory, or a part of it.
#[derive(Debug)]
struct VisiblePath {
    path: PathBuf,
    /// `None` for any mount of the device.
    mount: Option<u64>,
    device: u64,
    /// It was bound there for a container, which may write to it at any time.
    is_bound: bool,
}

impl VisiblePath {
    fn shows(&self, held: &OpenPath) -> bool {
        let on_mount = self
            .mount
            .zip(held.mount)
            .map_or(self.device == held.device, |(own, theirs)| own == theirs);
        on_mount && held.path.starts_with(&self.path)
    }
}

/// The views of a directory, for each process.
#[derive(Default)]
pub struct Views {
    /// For a bare directory, the mount that it is on and its path in that file system.
    bare: Option<(TableEntry, PathBuf)>,
    own: Rc<[VisiblePath]>,
    by_namespace: HashMap<PathBuf, Rc<[VisiblePath]>>,
}

impl Views {
    pub fn of_mount(mount: &Mount) -> Self {
        let view = VisiblePath {
            path: mount.point.clone(),
            mount: None,
            device: mount.device,
            is_bound: false,
        };
        Self {
            own: [view].into(),
            ..Self::default()
        }
    }

    pub fn of_bare(root: &Path) -> Self {
        let table = mount::table("thread-self").unwrap_or_default();
        let holding = table
            .iter()
            .filter(|entry| !entry.is_rewindfs && root.starts_with(&entry.point));
        let disk = holding.max_by_key(|entry| entry.point.as_os_str().len());
        let bare = disk.and_then(|disk| {
            let inside = disk.root.join(root.strip_prefix(&disk.point).ok()?);
            Some((disk.clone(), inside))
        });
        let mut views = Self {
            bare,
            ..Self::default()
        };
        let mut own = views.in_table(&table);
        own.iter_mut().for_each(|view| view.is_bound = false);
        views.own = own.into();
        views
            .by_namespace
            .extend(sys::namespace::of("thread-self").map(|own| (own, views.own.clone())));
        views
    }

    fn in_table(&self, table: &[TableEntry]) -> Vec<VisiblePath> {
        let Some((disk, inside)) = &self.bare else {
            return Vec::new();
        };
        let view = |entry: &TableEntry| {
            let below = inside
                .strip_prefix(&entry.root)
                .ok()
                .or(entry.root.starts_with(inside).then_some("".as_ref()))?;
            let path: PathBuf = entry.point.join(below).components().collect();
            let covers = || table.iter().filter(|cover| cover.is_rewindfs);
            // It is bound back from beneath on purpose.
            if covers().any(|cover| entry.lies_below(&cover.point)) {
                return None;
            }
            let is_covered = covers().any(|cover| path.starts_with(&cover.point));
            let is_elsewhere = (&entry.root, &entry.point) != (&disk.root, &disk.point);
            Some(VisiblePath {
                is_bound: is_elsewhere && !is_covered && !entry.is_read_only,
                path,
                mount: Some(entry.id),
                device: entry.device,
            })
        };
        table
            .iter()
            .filter(|entry| entry.device == disk.device)
            .filter_map(view)
            .collect()
    }

    fn of_process(&mut self, pid: u32) -> Rc<[VisiblePath]> {
        let namespace = sys::namespace::of(pid);
        if let Some(known) = namespace.as_ref().and_then(|it| self.by_namespace.get(it)) {
            return known.clone();
        }
        let Some((disk, _)) = &self.bare else {
            return self.own.clone();
        };
        // Another user's namespace has no name for this user, but its table can be read.
        let table = mount::table(pid).unwrap_or_default();
        let views: Rc<[VisiblePath]> = if table.iter().any(|entry| entry.id == disk.id) {
            self.own.clone()
        } else {
            self.in_table(&table).into()
        };
        self.by_namespace
            .extend(namespace.map(|namespace| (namespace, views.clone())));
        views
    }

    /// The processes that are inside, have a file open for writing there, or have it bound.
    pub fn users(&mut self) -> Vec<ProcessInside> {
        self.users_among(process::all())
    }

    pub fn users_among(&mut self, pids: impl Iterator<Item = u32>) -> Vec<ProcessInside> {
        let inspect = |pid: u32| {
            let views = self.of_process(pid);
            let is_below = |path: &Path| views.iter().any(|view| path.starts_with(&view.path));
            let is_shown = |held: OpenPath| views.iter().any(|view| view.shows(&held));
            let writing =
                !views.is_empty() && holders::open_files(pid, false, is_below).any(is_shown);
            let is_inside = holders::working_directory(pid, is_below).is_some_and(is_shown);
            (writing || is_inside || views.iter().any(|view| view.is_bound))
                .then(|| describe(pid, writing))?
        };
        pids.filter_map(inspect).collect()
    }

    /// The processes that rely on a lock or a shared mapping of a file there, each with one such file.
    pub fn lock_holders(&mut self) -> Vec<(ProcessInside, PathBuf)> {
        // Between two transactions, SQLite holds no lock unless it has a write-ahead log.
        let is_database = |held: &OpenPath| {
            let mut header = [0; SQLITE_HEADER.len()];
            let read = |file: std::fs::File| sys::read_up_to(&file, &mut header, 0).is_ok();
            held.is_file
                && held.is_writable
                && std::fs::File::open(&held.link).is_ok_and(read)
                && header == *SQLITE_HEADER
        };
        let inspect = |pid: u32| {
            let views = Some(self.of_process(pid)).filter(|views| !views.is_empty())?;
            let is_below = |path: &Path| views.iter().any(|view| path.starts_with(&view.path));
            let mut open = holders::open_files(pid, true, is_below)
                .filter(|held| views.iter().any(|view| view.shows(held)));
            let mapped = || {
                let mut shared = holders::shared_mappings_of(pid).filter(|it| it.is_writable);
                shared.find(|mapping| {
                    views.iter().any(|view| {
                        view.device == mapping.device && mapping.path.starts_with(&view.path)
                    })
                })
            };
            let locked = open.find(|held| held.is_locked() || is_database(held));
            let file = locked
                .map(|held| held.path)
                .or_else(|| mapped().map(|mapping| mapping.path))?;
            Some((describe(pid, false)?, file))
        };
        process::all().filter_map(inspect).collect()
    }
}

/// `None` for RewindFS itself.
fn describe(pid: u32, writing: bool) -> Option<ProcessInside> {
    let name = process::stat(pid).filter(|stat| stat.state != 'Z')?.name;
    (pid != std::process::id() && name != "overlayctl" && name != "overlayd")
        .then_some(ProcessInside { pid, name, writing })
}
