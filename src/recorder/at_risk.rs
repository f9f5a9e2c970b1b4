//! Saves paths ahead of a tool call whose changes will not pass the mount.
//!
//! Each gets the record of a change that changes nothing. History then has the path as it was, and
//! sees from the live tree what became of it.

use std::io;
use std::os::fd::AsFd;

use super::actors::Attribution;
use super::place::Route;
use super::state::Recorder;
use crate::store::{Change, Op, Outcome, StepId};
use crate::sys::{self, Access, Cursor, RelPath, xattr};

/// Returns the paths that could not be saved. `user` can read the store, so only their own files go there.
pub fn save_at_risk(
    recorder: &Recorder,
    step: StepId,
    user: u32,
    mut paths: Vec<RelPath>,
) -> Vec<RelPath> {
    let (mut cursor, mut who) = (recorder.tree.cursor(), Attribution::default());
    who.author.step = step;
    paths.retain(|path| sys::found(save(recorder, &mut cursor, &who, user, path)).is_err());
    paths
}

fn save(
    recorder: &Recorder,
    cursor: &mut Cursor,
    who: &Attribution,
    user: u32,
    path: &RelPath,
) -> io::Result<()> {
    let Recorder { locks, store, .. } = recorder;
    let _open = locks.pass_gate()?;
    let Some(seen) = cursor.meta(path)? else {
        return Ok(());
    };
    let route = Route {
        path: path.clone(),
        ..Route::default()
    };
    let Some(class) = recorder.coverage.treatment(&route, seen.is_dir()) else {
        return Ok(());
    };
    let _locked = locks.lock(seen.ino);
    let file = cursor.open(path, Access::for_bytes(seen.is_file()))?;
    let meta = recorder.meta(&file)?;
    if ![meta.uid, recorder.own.uid].contains(&user) {
        return Err(sys::errno(sys::EACCES));
    }
    let (op, bytes) = if meta.is_file() {
        (Op::Data, meta.size)
    } else {
        (Op::Attr, 0)
    };
    if !store.admit(who.need(bytes, class))? {
        return Ok(());
    }
    let change = Change {
        xattrs: Some(xattr::all(file.as_fd())?),
        link: sys::link_target(&file, &meta)?,
        saved: (bytes > 0)
            .then(|| store.save(&file, bytes, 0..bytes))
            .transpose()?,
        ..Change::new(op, who.author, route.path, class, meta)
    };
    // A program beneath the mount takes no lock, and a torn copy is no version of the file.
    if recorder.ctime_of(&file) != meta.ctime {
        return Err(sys::errno(sys::EAGAIN));
    }
    let _no_moves = locks.topology.read();
    let seq = store.begin(&[change.into()])?;
    store.finish(Outcome::new(seq, true, vec![meta.ctime]));
    Ok(())
}
