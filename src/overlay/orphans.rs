//! Takes files that are open but deleted from one worker to the next. Only a descriptor leads to them.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::fs::{OFlags, fcntl_getfl};

use super::Overlay;
use super::handles::{Handle, Orphan};
use crate::store::HeldId;
use crate::sys::Access;
use crate::sys::socket::{MOST_FDS, receive_fds, send_fds};

/// For each descriptor of a message, its number among the held files, or 0.
const NONE_HELD: [[u8; 8]; MOST_FDS] = [[0; 8]; MOST_FDS];

impl Overlay {
    /// Call when the last request has been answered. The descriptors wait in the socket, which must not block.
    pub fn send_orphans(&self, mut socket: &UnixStream) -> io::Result<()> {
        let handles = self.handles.lock();
        for batch in Vec::from_iter(handles.orphans.values()).chunks(MOST_FDS) {
            let mut held = NONE_HELD;
            for (id, orphan) in held.iter_mut().zip(batch) {
                *id = orphan.held.map_or(0, |id| id.0).to_le_bytes();
            }
            let files = Vec::from_iter(batch.iter().map(|orphan| orphan.handle.file.as_fd()));
            send_fds(socket, 0, &files)?;
            io::Write::write_all(&mut socket, held.as_flattened())?;
        }
        Ok(())
    }

    /// Takes all that waits in the socket. Call before the first request is read.
    pub fn receive_orphans(&self, mut socket: &UnixStream) {
        let mut held = NONE_HELD;
        while let Ok(files) = receive_fds(socket)
            && io::Read::read_exact(&mut socket, held.as_flattened_mut()).is_ok()
        {
            for (file, id) in files.into_iter().zip(held.map(u64::from_le_bytes)) {
                _ = self.adopt_orphan(file.into(), (id != 0).then_some(HeldId(id)));
            }
        }
    }

    fn adopt_orphan(&self, file: File, held: Option<HeldId>) -> io::Result<()> {
        let (meta, flags) = (self.tree.numbering.of(&file)?, fcntl_getfl(&file)?);
        let access = match () {
            () if flags.contains(OFlags::PATH) => Access::Path,
            () if flags.contains(OFlags::RDWR) => Access::ReadWrite,
            () => Access::Read,
        };
        let handle = Handle {
            file: file.into(),
            access,
        };
        // Nothing can look it up again, so the kernel's next `forget` is its last.
        self.inodes.lock().enter(&meta, 1);
        let orphan = Orphan { handle, held };
        self.handles.lock().orphans.insert(meta.ino, orphan);
        Ok(())
    }
}
