//! The changes that can be made to a workspace, by inode. Each new name comes back pinned.

use std::ffi::OsStr;
use std::io;

use super::actors::Attribution;
use super::caller::Caller;
use super::locator::Locator;
use super::operation::{Operation, Subject};
use super::state::Recorder;
use super::{alter, create, remove, rename};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{self, Alter, Ino, Meta, NewNode, RelPath, Timestamp};

#[derive(Clone, Copy)]
pub struct Capture<'a> {
    pub at: Locator<'a>,
    pub caller: Caller,
}

impl Capture<'_> {
    /// Returns the bytes written and the inode afterwards.
    pub fn alter(&self, ino: Ino, change: Alter<'_>) -> io::Result<(u64, Meta)> {
        let offset = match change {
            Alter::Write { offset, .. } => Some(offset),
            _ => None,
        };
        self.run(Subject::Inode(ino, offset), |op| {
            alter::alter(op, ino, change)
        })
    }

    pub fn make(&self, parent: Ino, name: &OsStr, new: NewNode<'_>) -> io::Result<Meta> {
        self.run(Subject::Name(parent, name), |op| {
            create::make(op, parent, name, new)
        })
    }

    /// A file without a name has no record until it is linked.
    pub fn tmpfile(&self, parent: Ino, perm: u32) -> io::Result<Meta> {
        let op = Operation::by(self.at, &self.caller, Attribution::default());
        create::tmpfile(&op, parent, perm)
    }

    pub fn link(&self, ino: Ino, parent: Ino, name: &OsStr) -> io::Result<Meta> {
        self.run(Subject::Name(parent, name), |op| {
            create::link(op, ino, parent, name)
        })
    }

    pub fn remove(&self, parent: Ino, name: &OsStr, is_dir: bool) -> io::Result<()> {
        self.run(Subject::Name(parent, name), |op| {
            remove::remove(op, parent, name, is_dir)
        })
    }

    /// Returns each inode that has moved, with its old path and its new one.
    pub fn rename(
        &self,
        from: (Ino, &OsStr),
        to: (Ino, &OsStr),
        flags: u32,
    ) -> io::Result<Vec<(Meta, RelPath, RelPath)>> {
        self.run(Subject::Name(to.0, to.1), |op| {
            rename::rename(op, from, to, flags)
        })
    }

    /// Makes a change. The owner of a home is never locked out of it: if the store cannot take a
    /// change that they make outside any repository, it is made again without being saved.
    fn run<T>(
        &self,
        subject: Subject<'_>,
        change: impl Fn(&Operation<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let Recorder {
            actors,
            coverage,
            locks,
            store,
            ..
        } = self.at.recorder;
        if coverage.gaps.is_exposed() {
            // Events are otherwise read in batches, and these must come first.
            self.at.record_unseen_or_log();
        }
        let saved = || {
            let _open = locks.pass_gate()?;
            change(&Operation::new(self.at, &self.caller, subject)?)
        };
        if !coverage.is_home {
            return saved();
        }
        let refusals = store.refusals();
        let is_full = |err: &io::Error| err.raw_os_error() == Some(sys::ENOSPC);
        let refusal = match saved() {
            Err(err) if is_full(&err) && store.give_back(0) => saved(),
            done => done,
        };
        let refusal = match refusal {
            Err(err) if store.refusals() != refusals => err,
            done => return done,
        };
        if actors.agent_of(self.caller.pid).is_some() || actors.is_rewinder(self.caller.pid) {
            return Err(refusal);
        }
        let began = Timestamp::now().plus(-FILE_CLOCK_LAG);
        let who = Attribution {
            is_unsaved: true,
            ..Attribution::default()
        };
        let op = Operation::by(self.at, &self.caller, who);
        let done = locks.pass_gate().and_then(|_open| change(&op));
        done.inspect(|_| coverage.gaps.passed_unsaved(began))
            .map_err(|_| refusal)
    }
}
