//! Saves paths ahead of a tool call whose changes will not pass the mount.
//!
//! Each gets the record of a change that changes nothing. History then has the path as it was, and
//! sees from the live tree what became of it.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;

use super::Overlay;
use crate::store::{Author, Change, Need, Op, StepId};
use crate::sys::{Access, Cursor, Dir, Kind, RelPath, xattr};

impl Overlay {
    /// Returns the paths that could not be saved. `user` can read the store, so only their own files go there.
    pub fn save_at_risk(&self, step: StepId, user: u32, paths: Vec<RelPath>) -> Vec<RelPath> {
        let mut cursor = self.tree.cursor();
        paths
            .into_iter()
            .filter(|path| {
                crate::sys::found(self.save_unchanged(&mut cursor, (step, user), path)).is_err()
            })
            .collect()
    }

    fn save_unchanged(
        &self,
        cursor: &mut Cursor,
        (step, user): (StepId, u32),
        path: &RelPath,
    ) -> io::Result<()> {
        let _open = self.locks.pass_gate()?;
        let Some(seen) = cursor.meta(path)? else {
            return Ok(());
        };
        let (Some(class), _) = self.guards.rules().treatment(path, seen.is_dir(), None) else {
            return Ok(());
        };
        let _locked = self.locks.lock(seen.ino);
        let file = cursor.open(
            path,
            if seen.is_file() {
                Access::Read
            } else {
                Access::Path
            },
        )?;
        let meta = self.tree.numbering.of(&file)?;
        if ![meta.uid, self.owner.0].contains(&user) {
            return Err(crate::sys::errno(libc::EACCES));
        }
        let bytes = if meta.is_file() { meta.size } else { 0 };
        if !self.store.admit(Need {
            bytes,
            class,
            is_removal: false,
            is_rewind: false,
        })? {
            return Ok(());
        }
        let (op, by) = (
            if meta.is_file() { Op::Data } else { Op::Attr },
            Author {
                step,
                ..Author::default()
            },
        );
        let change = Change {
            xattrs: Some(xattr::all(file.as_fd())?),
            link: (meta.kind() == Kind::Symlink)
                .then(|| Dir::of(&file).read_link("").map(OsStringExt::into_vec))
                .transpose()?,
            saved: (bytes > 0)
                .then(|| self.store.save(&file, bytes, 0..bytes))
                .transpose()?,
            ..Change::new(op, by, path.clone(), class, meta)
        };
        // A program beneath the mount takes no lock, and a torn copy is no version of the file.
        if self.ctime_of(&file) != meta.ctime {
            return Err(crate::sys::errno(libc::EAGAIN));
        }
        let _no_moves = self.locks.topology.read();
        let seq = self.store.begin(&[change.into()])?;
        self.store
            .finish(crate::store::Outcome::new(seq, true, vec![meta.ctime]));
        Ok(())
    }
}
