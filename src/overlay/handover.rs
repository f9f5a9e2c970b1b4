//! What passes from one worker to the next: the names of the inodes that the kernel knows, which of their cached
//! pages are right, and the files that are open but deleted, to which only a descriptor leads.
//!
//! A new worker has the kernel drop every file's pages, since it cannot know what is in them. But no
//! drop is safe while a file is appended to (see `page_cache`), so after a planned restart the files
//! that are being written keep theirs.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::files::KernelInodes;
use super::handles::Orphan;
use super::name_file::{Listed, NameFile};
use super::stale::Stale;
use crate::recorder::{Handle, Inodes, stamp};
use crate::store::HeldId;
use crate::sys::clock::seconds_up;
use crate::sys::socket::{MOST_FDS, receive_byte_and_fds, send_fds};
use crate::sys::{Access, Dir, Ino, Timestamp};

/// The store's file with the inodes whose cached pages are right, each with its `stamp`.
const CACHED: &str = "cached";
/// A file is being written if it has changed within this many seconds.
const LATELY: u32 = 600;
/// Only so many keep their pages, the latest to be written. Programs wait while the list is passed on.
const MOST_CACHED: usize = 50_000;
/// The byte that begins a message: it has deleted files, or the `NameFile`.
const ORPHANS: u8 = 0;
const NAMES: u8 = 1;
/// For each descriptor of a message, its number among the held files, or 0.
const NONE_HELD: [[u8; 8]; MOST_FDS] = [[0; 8]; MOST_FDS];

/// Call when the last request has been answered.
pub fn hand_over_cache(files: &KernelInodes) {
    // Some pages are still from the worker before this one.
    if !files.undropped.lock().is_empty() {
        return;
    }
    let table = files.table.lock();
    let is_written = |at: u32| at > 0 && at + LATELY >= seconds_up();
    let written = table.iter().filter(|(_, node)| is_written(node.changed_at));
    let mut written = Vec::from_iter(written.map(|(ino, it)| (it.changed_at, ino, it.stamp)));
    drop(table);
    if written.len() > MOST_CACHED {
        written.select_nth_unstable_by(MOST_CACHED, |one, other| other.cmp(one));
        written.truncate(MOST_CACHED);
    }
    written.retain(|(_, ino, _)| !files.stale.is_untold(*ino));
    let cached = Vec::from_iter(written.iter().map(|(_, ino, stamp)| (ino.0, *stamp)));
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

/// Call before the first request is read. The kernel goes on using the numbers that it was given, and
/// a number does not say where its inode is. `listed` is what `receive` returned, and `since` is when
/// the last worker ended, if there was one. Returns the work for `Inherited::catch_up`.
pub fn inherit(
    files: &KernelInodes,
    listed: Option<Vec<Listed>>,
    since: Option<Timestamp>,
) -> io::Result<Vec<Listed>> {
    let cached = take_over_cache(files);
    let Some((listed, since)) = listed.zip(since) else {
        since.map_or(Ok(()), |since| scan(files, since, &cached))?;
        files.table.lock().name_file.mark_whole();
        return Ok(Vec::new());
    };
    let not_dirs = listed.iter().filter(|it| !it.is_dir);
    *files.undropped.lock() = not_dirs.map(|it| it.ino).collect();
    files.has_inherited.store(true, Relaxed);
    let mut table = files.table.lock();
    let kept = cached.into_iter().map(|(ino, it)| (Ino(ino), Some(it)));
    // If the last worker did not get through its own catching up, this one does all of that again.
    let unfinished = table.name_file.unchecked_since();
    table.kept_pages = kept.collect();
    let since = unfinished.map_or(since, |it| it.min(since));
    (table.name_file).set_unchecked_since(Some(since.max(Timestamp(1))));
    Ok(listed)
}

/// Enters the whole tree into the table, for want of names. Whatever changed after `since` is marked stale.
fn scan(files: &KernelInodes, since: Timestamp, cached: &FxHashMap<u64, u64>) -> io::Result<()> {
    let mut dirs = vec![Ino::ROOT];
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
        send_fds(socket, ORPHANS, &fds)?;
        io::Write::write_all(&mut socket, held.as_flattened())?;
    }
    Ok(())
}

/// Takes all that waits in `from_last`, and at once leaves the `NameFile` in `to_next`, where it
/// outlives this process. Returns the inodes that the last worker has left names for, unless it could not.
pub fn receive(
    files: &KernelInodes,
    mut from_last: &UnixStream,
    mut to_next: &UnixStream,
) -> Option<Vec<Listed>> {
    let (mut held, mut left) = (NONE_HELD, None);
    while let Ok((kind, mut fds)) = receive_byte_and_fds(from_last)
        && io::Read::read_exact(&mut from_last, held.as_flattened_mut()).is_ok()
    {
        if kind == NAMES {
            left = fds.pop().and_then(|file| NameFile::take_over(file.into()));
        }
        for (file, id) in fds.into_iter().zip(held.map(u64::from_le_bytes)) {
            _ = adopt_orphan(files, file.into(), (id != 0).then_some(HeldId(id)));
        }
    }
    let (names, listed) = left.unzip();
    let names = names.or_else(|| NameFile::new().ok())?;
    let sent = send_fds(to_next, NAMES, names.descriptor().as_slice())
        .and_then(|()| io::Write::write_all(&mut to_next, NONE_HELD.as_flattened()));
    if let Err(err) = sent {
        tracing::warn!(%err, "cannot leave names for the next worker, which will scan the tree");
    }
    files.table.lock().name_file = names;
    listed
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
