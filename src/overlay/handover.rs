//! What passes from one worker to the next: the inodes that the kernel knows, which of their cached
//! pages are right, and the files that are open but deleted, to which only a descriptor leads.
//!
//! A new worker has the kernel drop every file's pages, since it cannot know what is in them. But no
//! drop is safe while a file is appended to (see `page_cache`), so after a planned restart the files
//! that are being written keep theirs.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustc_hash::FxHashMap;

use super::files::KernelInodes;
use super::handles::Orphan;
use super::stale::Stale;
use crate::recorder::{Handle, Inodes, NameTable, stamp};
use crate::store::HeldId;
use crate::sys::clock::seconds_up;
use crate::sys::socket::{MOST_FDS, receive_fds, send_fds};
use crate::sys::{Access, Dir, Ino, Timestamp};

/// The store's file with the inodes whose cached pages are right, each with its `stamp`.
const CACHED: &str = "cached";
/// A file is being written if it has changed within this many seconds.
const LATELY: u32 = 600;
/// For each descriptor of a message, its number among the held files, or 0.
const NONE_HELD: [[u8; 8]; MOST_FDS] = [[0; 8]; MOST_FDS];

/// Call when the last request has been answered.
pub fn hand_over_cache(files: &KernelInodes) {
    let table = files.table.lock();
    let is_written = |at: u32| at > 0 && at + LATELY >= seconds_up();
    let written = |ino: Ino| {
        let node = table.find(ino).filter(|node| is_written(node.changed_at))?;
        (!files.stale.is_untold(ino)).then_some((ino.0, node.stamp))
    };
    let cached = Vec::from_iter(table.all().into_iter().filter_map(written));
    drop(table);
    let bytes = serde_json::to_vec(&cached).unwrap_or_default();
    // Without the list, the next worker drops all.
    _ = files.recorder.store.layout.publish(CACHED, &bytes);
}

fn take_over_cache(files: &KernelInodes) -> FxHashMap<u64, u64> {
    let file = files.recorder.store.layout.file(CACHED);
    let bytes = std::fs::read(&file).unwrap_or_default();
    _ = std::fs::remove_file(&file);
    let cached: Vec<(u64, u64)> = serde_json::from_slice(&bytes).unwrap_or_default();
    cached.into_iter().collect()
}

/// Enters the whole tree into the table, when taking over a mount from a daemon that has died:
/// the kernel goes on using the numbers that it was given, and a number does not say where its inode is.
/// Whatever changed after `since` is marked stale.
pub fn inherit(files: &KernelInodes, since: Timestamp) -> io::Result<()> {
    let (mut dirs, cached) = (vec![Ino::ROOT], take_over_cache(files));
    while let Some(ino) = dirs.pop() {
        let Ok(dir) = files.dir(ino) else { continue };
        let dir_changed = files.recorder.ctime_of(&dir) > since;
        for name in Dir::of(&dir).list().unwrap_or_default() {
            let Ok(meta) = files.look(ino, &dir, &name, 0) else {
                continue;
            };
            let seen_before =
                std::mem::replace(&mut files.table.lock().get(meta.ino)?.inherited, true);
            dirs.extend((meta.is_dir() && !seen_before).then_some(meta.ino));
            // A write that the death cut short has failed, yet its bytes are in the kernel's cache.
            if meta.is_file() && cached.get(&meta.ino.0) == Some(&stamp(&meta)) {
                files.stale.push(Stale::Attributes(meta.ino));
            } else if meta.is_file() || meta.ctime > since {
                files.stale.push(Stale::Inode(meta.ino));
            }
            // The entries of an older directory have moved its ctime, so that says nothing of its name.
            let only_filled =
                meta.is_dir() && meta.btime <= since && meta.mtime == meta.ctime.0.into();
            if dir_changed && meta.ctime > since && !only_filled {
                files.stale.push(Stale::Entry(ino, name));
            }
        }
    }
    files.stale.push(Stale::Inode(Ino::ROOT));
    Ok(())
}

/// Call when the last request has been answered. The descriptors wait in the socket, which must not block.
pub fn send_orphans(files: &KernelInodes, mut socket: &UnixStream) -> io::Result<()> {
    let handles = files.handles.lock();
    for batch in Vec::from_iter(handles.orphans.values()).chunks(MOST_FDS) {
        let mut held = NONE_HELD;
        for (id, orphan) in held.iter_mut().zip(batch) {
            *id = orphan.held.map_or(0, |id| id.0).to_le_bytes();
        }
        let fds = Vec::from_iter(batch.iter().map(|orphan| orphan.handle.file.as_fd()));
        send_fds(socket, 0, &fds)?;
        io::Write::write_all(&mut socket, held.as_flattened())?;
    }
    Ok(())
}

/// Takes all that waits in the socket. Call before the first request is read.
pub fn receive_orphans(files: &KernelInodes, mut socket: &UnixStream) {
    let mut held = NONE_HELD;
    while let Ok(fds) = receive_fds(socket)
        && io::Read::read_exact(&mut socket, held.as_flattened_mut()).is_ok()
    {
        for (file, id) in fds.into_iter().zip(held.map(u64::from_le_bytes)) {
            _ = adopt_orphan(files, file.into(), (id != 0).then_some(HeldId(id)));
        }
    }
}

fn adopt_orphan(files: &KernelInodes, file: File, held: Option<HeldId>) -> io::Result<()> {
    let (meta, access) = (files.recorder.meta(&file)?, Access::of(&file)?);
    let handle = Handle {
        file: file.into(),
        access,
    };
    // Nothing can look it up again, so the kernel's next `forget` is its last.
    files.table.lock().enter(&meta, 1);
    let orphan = Orphan { handle, held };
    files.handles.lock().orphans.insert(meta.ino, orphan);
    Ok(())
}
