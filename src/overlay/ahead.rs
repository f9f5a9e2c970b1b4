//! Refuses an agent's write ahead of the kernel's cache.
//!
//! The kernel copies a write into its cache before it asks, and does not ask at all about a store to
//! a mapping. The user's programs share those pages. The mount mostly gets no `open`, so two other questions
//! of the kernel stand in for it:
//!
//! 1. Each `open` asks for the attributes, unless they are cached. Those of a guarded file never are.
//!    The question fails if its asker is opening the file for writing and may not write.
//! 2. Before a write, the kernel asks whether the file has capabilities, and has them removed. An agent
//!    that may not write is told that it has, and the removal fails. This is for a descriptor that
//!    step 1 has missed. The kernel skips it if a write has passed since it last got the attributes.

use std::io;
use std::os::fd::AsFd;

use super::files::KernelInodes;
use super::inherited::Inherited;
use crate::policy::is_regenerable_name;
use crate::recorder::{Caller, Operation, Place, Recorder, Subject, best_kept, permit};
use crate::sys::open_call::{self, Call};
use crate::sys::{self, Access, Ino, Meta, RelPath, open_relay};

/// The extended attribute that holds a file's capabilities.
pub const CAPABILITIES: &str = "security.capability";

fn is_tool_made(path: &RelPath) -> bool {
    path.in_git_dir() || path.names().any(is_regenerable_name)
}

pub struct EarlyGuard<'a>(pub(super) &'a KernelInodes);

impl EarlyGuard<'_> {
    fn recorder(&self) -> &Recorder {
        &self.0.recorder
    }

    fn has_guards(&self) -> bool {
        let Recorder { actors, guards, .. } = self.recorder();
        guards.has_protected() || actors.live_runs.any(|_| true)
    }

    fn is_guarded_path(&self, path: &RelPath, is_dir: bool) -> bool {
        let Recorder { actors, guards, .. } = self.recorder();
        guards.protects(path, is_dir) || actors.live_runs.any(|agent| agent.guards(path, is_dir))
    }

    /// Whether the file's attributes may not be cached, so that each `open` asks for them.
    pub fn must_see_open(&self, meta: &Meta) -> bool {
        self.may_be_locked_beneath(meta) || self.is_guarded(meta)
    }

    fn may_be_locked_beneath(&self, meta: &Meta) -> bool {
        meta.is_file() && self.recorder().coverage.gaps.is_exposed()
    }

    /// Whether some agent may be refused a write to this file.
    fn is_guarded(&self, meta: &Meta) -> bool {
        meta.is_file()
            && (self.recorder().guards.is_braking() || self.has_guards())
            && self.has_guarded_name(meta.ino, meta.nlink)
    }

    fn has_guarded_name(&self, ino: Ino, links: u32) -> bool {
        let paths = self.0.locator().paths_of(ino);
        // A name that nobody has looked up may be the guarded one. Package managers link too many
        // files to doubt them all.
        let is_in_doubt = self.recorder().guards.is_braking() || paths.len() < links as usize;
        paths
            .iter()
            .any(|path| (is_in_doubt && !is_tool_made(path)) || self.is_guarded_path(path, false))
    }

    fn judge<T>(
        &self,
        caller: &Caller,
        ino: Ino,
        judge: impl FnOnce(&Operation<'_>, &[Place<'_>]) -> io::Result<T>,
    ) -> io::Result<T> {
        let at = self.0.locator();
        let (op, names) = (
            Operation::new(at, caller, Subject::Inode(ino, None))?,
            at.names_of(ino)?,
        );
        let places = names
            .iter()
            .filter_map(|name| at.place(name.parent, &name.name, Some(ino), false).ok());
        judge(&op, &places.collect::<Vec<_>>())
    }

    /// Whether the kernel must go on sending each `open`, as nothing else would tell this daemon what
    /// an agent outside a run opens. Once the kernel has been told to stop, it never starts again.
    pub fn needs_open(&self) -> bool {
        !open_call::may_trace_strangers()
            && (self.recorder().guards.has_protected() || self.recorder().guards.has_brake())
    }

    /// Judges an `open` that the kernel has sent.
    pub fn permit_open(&self, caller: &Caller, ino: Ino, flags: i32) -> io::Result<()> {
        let call = Call::Open { flags };
        if call.write_flags().is_none() {
            return Ok(());
        }
        self.permit_call(caller, &self.0.getattr(ino)?.meta, || Some(call))
    }

    /// Judges a request for a file's attributes, which may be a part of an `open`.
    pub fn permit_getattr(&self, caller: &Caller, meta: &Meta) -> io::Result<()> {
        self.permit_call(caller, meta, || open_relay::call_of(caller.pid))
    }

    fn permit_call(
        &self,
        caller: &Caller,
        meta: &Meta,
        call: impl FnOnce() -> Option<Call>,
    ) -> io::Result<()> {
        let (is_guarded, may_be_locked) = (self.is_guarded(meta), self.may_be_locked_beneath(meta));
        if !is_guarded && !may_be_locked {
            return Ok(());
        }
        let call = call();
        // The kernel keeps the mount's locks to itself, so an `open` is the last chance to keep a program
        // from taking one. A call that cannot be told may be an `open`.
        if may_be_locked
            && call != Some(Call::Other)
            && let Ok(file) = self.0.handle(meta.ino, Access::Path)
            && let Ok(file) = sys::reopen(file.as_fd(), Access::Read)
        {
            self.recorder().check_unlocked(&file)?;
        }
        let Some(flags) = call.and_then(|call| call.write_flags()) else {
            return Ok(());
        };
        if !is_guarded || !self.recorder().actors.is_agent(caller.pid) {
            return Ok(());
        }
        let guards = &self.recorder().guards;
        self.judge(caller, meta.ino, |op, places| {
            if op.who.is_sandbox && guards.is_mount_point(meta.ino) {
                return Ok(());
            }
            permit::names(op, meta, places, "open for writing")?;
            // A program that opens a file may only read it, so an `open` never trips the brake.
            let may_overwrite = meta.size > 0 && flags & sys::O_APPEND == 0;
            match best_kept(places).filter(|_| may_overwrite && guards.has_stopped(&op.who)) {
                Some(place) => permit::loss(op, place, meta, "open for writing"),
                None => Ok(()),
            }
        })
    }

    /// Whether the caller's next write to the file is to be refused.
    pub fn would_refuse_write(&self, caller: &Caller, ino: Ino) -> io::Result<bool> {
        let is_near_brake = self.recorder().guards.is_near_brake();
        if !is_near_brake && !self.has_guards() {
            return Ok(false);
        }
        let meta = self.0.getattr(ino)?.meta;
        let is_suspect = meta.is_file() && (is_near_brake || self.is_guarded(&meta));
        if !is_suspect || !self.recorder().actors.is_agent(caller.pid) {
            return Ok(false);
        }
        self.judge(caller, ino, |op, places| {
            let is_braked = best_kept(places).is_some_and(|place| {
                permit::would_brake(op, place, &meta) && may_overwrite(caller, &meta)
            });
            Ok(is_braked || permit::forbids_any_name(op, &meta, places)?)
        })
    }

    /// Refuses, and logs, the write that `would_refuse_write` has found.
    pub fn permit_write(&self, caller: &Caller, ino: Ino) -> io::Result<()> {
        if !self.would_refuse_write(caller, ino)? {
            return Ok(());
        }
        let meta = self.0.getattr(ino)?.meta;
        self.judge(caller, ino, |op, places| {
            permit::names(op, &meta, places, "change")?;
            best_kept(places).map_or(Ok(()), |place| permit::loss(op, place, &meta, "overwrite"))
        })
    }

    /// Has the kernel ask again about each file that is guarded. Call it when a guard has been added.
    pub fn uncache_guarded(&self) {
        if !self.recorder().guards.is_braking() && !self.has_guards() {
            return;
        }
        Inherited(self.0).recall_cached(None);
        let known = self.0.table.lock().all();
        // The kernel keeps the symlinks that it has read.
        for &ino in &known {
            self.0.locator().protect_target(ino);
        }
        known
            .into_iter()
            .for_each(|ino| self.uncache_if_guarded(ino));
    }

    /// The same for files that a move has brought to `to`.
    pub(super) fn uncache_moved(&self, meta: &Meta, from: &RelPath, to: &RelPath) {
        if !self.has_guards() {
            return;
        }
        if !meta.is_dir() {
            return self.uncache_if_guarded(meta.ino);
        }
        // A pattern without a slash inside matches the same children wherever their directory is.
        let by_position = [from, to]
            .iter()
            .any(|end| self.recorder().guards.protects_by_position(end));
        if by_position || self.is_guarded_path(to, true) {
            _ = sys::cores::at_full_priority(|| {
                self.recorder().tree.scan(to, |_, meta| {
                    Inherited(self.0).recall_cached(Some(meta.ino));
                    self.uncache_if_guarded(meta.ino);
                    true
                })
            });
        }
    }

    fn uncache_if_guarded(&self, ino: Ino) {
        let kind = (self.0.table.lock().get(ino)).map(|node| (node.known.is_dir, node.is_linked));
        if let Ok((false, is_linked)) = kind
            && self.has_guarded_name(ino, if is_linked { u32::MAX } else { 1 })
        {
            self.0.stale.expire_attributes(ino);
        }
    }
}

/// Where a write will land is not yet known. Only one that must append is sure to destroy nothing.
fn may_overwrite(caller: &Caller, meta: &Meta) -> bool {
    let held = sys::holders::open_files(caller.pid, false, |_| true);
    let mut own = held.filter(|held| held.inode == meta.ino.0);
    meta.size > 0 && own.any(|held| !held.appends())
}
