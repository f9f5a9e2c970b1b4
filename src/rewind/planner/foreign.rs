//! Plans the paths of other users, which the daemon puts back on the owner's behalf.

use super::{Planner, inode_of};
use crate::history::History;
use crate::rewind::plan::{ActionKind, ForeignRestore, Mtime, Stash, Verb};
use crate::sys::RelPath;
use crate::tree::{Doubt, Node, OrDoubt};

impl<'a> Planner<'a> {
    pub(super) fn delegation(&self) -> Option<&'a History> {
        let history = self.sides.wanted.history();
        history.filter(|_| !self.round.detached)
    }

    /// The same if `want` is another user's. A directory that is there and open is walked like any other.
    pub(super) fn delegation_of(&self, want: &Node, have: Option<&Node>) -> Option<&'a History> {
        let is_there = want.meta.is_dir() && have.is_some_and(|have| have.meta.is_dir());
        self.delegation().filter(|history| {
            history.is_foreign(want) && !(is_there && history.check_open(want).is_ok())
        })
    }

    /// The plan shows it as a change to `shown`.
    pub(super) fn delegate(&mut self, shown: &RelPath, verb: Verb, request: ForeignRestore) {
        if !self.round.delegated.contains(&request.path) {
            self.plan.list(shown, verb);
            self.plan
                .push(shown, ActionKind::Delegate(request.into()), false);
        }
    }

    /// For a target in the directory `closed`, of which nothing more is known or shown.
    pub(super) fn delegate_within(&mut self, closed: &RelPath, request: ForeignRestore) {
        let depth = request.from.names().count() - closed.names().count();
        let shown = request.path.ancestors().nth(depth).unwrap_or_default();
        self.delegate(&shown, Verb::Modify, request);
    }

    pub(super) fn foreign_directory(
        &mut self,
        history: &History,
        want: &Node,
        have: Option<Node>,
        mut request: ForeignRestore,
    ) -> OrDoubt<()> {
        let path = &request.path.clone();
        let mut verb = Verb::putting(have.is_some());
        match &have {
            Some(have) if have.meta.same_inode(&want.meta) => {
                let is_touched = request.deep && !history.touched(want)?.is_empty();
                if !is_touched && have.permissions() == want.permissions() {
                    // Only a look inside could tell what a gap has changed.
                    let is_unsure = request.deep && history.has_gap_after(want.at);
                    if is_unsure {
                        history.check_open(want)?;
                    }
                    return Ok(());
                }
            }
            Some(have) if !have.meta.is_dir() || have.meta.uid != want.meta.uid => {
                if !self.remove(path, have, want.at)? {
                    return Err(Doubt::Failed("a directory is in the way".into()).into());
                }
                self.plan.summary.remove(path);
            }
            _ => {}
        }
        if let Some(home) = history.home(want, None)?.filter(|home| home.path != *path)
            && request.deep
            && self.claim(&home, path)
        {
            (verb, request.may_move) = (Verb::Move { from: home.path }, true);
        }
        self.delegate(path, verb, request);
        Ok(())
    }

    pub(super) fn foreign_file(
        &mut self,
        history: &History,
        want: &Node,
        have: Option<Node>,
        mut request: ForeignRestore,
    ) -> OrDoubt<()> {
        let path = &request.path.clone();
        let key = inode_of(want);
        let first = self.homes.get(&key).cloned();
        let is_right = match (&have, &first) {
            (Some(have), Some((_, inode))) => Some(have.meta.ino) == *inode,
            (Some(have), None) => is_as_wanted(history, want, have)?,
            (None, _) => false,
        };
        if want.meta.has_other_names() {
            let inode = have.as_ref().filter(|_| is_right).map(|have| have.meta.ino);
            self.homes.entry(key).or_insert((path.clone(), inode));
        }
        if is_right {
            return Ok(());
        }
        let replace = self.displace(path, have.as_ref(), want.at)?;
        request.twin = first.map(|(first, _)| first);
        match history.home(want, have.as_ref())? {
            Some(home) if want.meta.has_other_names() => {
                if is_as_wanted(history, want, &home)? {
                    request.twin.get_or_insert(home.path);
                } else {
                    self.part(&home)?;
                }
            }
            Some(home) if home.path != *path && self.claim(&home, path) => {
                self.bring(path, Stash::Move(home.path), replace);
            }
            _ => {}
        }
        // No build of this user's reads a file that they cannot.
        request.is_fresh = history.check_open(want).is_ok()
            && matches!(
                self.mtime(path, want, None, true, replace)?,
                Mtime::Fresh(_)
            );
        self.delegate(path, Verb::putting(replace), request);
        Ok(())
    }
}

/// As far as can be told without reading what may not be read.
fn is_as_wanted(history: &History, want: &Node, have: &Node) -> OrDoubt<bool> {
    let (old, new) = (&want.meta, &have.meta);
    if old.same_inode(new) && old.ctime == new.ctime && want.is_unchanged() {
        return Ok(true);
    }
    if (want.permissions(), old.size) != (have.permissions(), new.size) {
        return Ok(false);
    }
    if history.check_open(want).is_err() {
        let is_written = old.same_inode(new) && history.is_written_since(want)?;
        return Ok(old.mtime == new.mtime && !is_written);
    }
    history.equals_live(want, have)
}
