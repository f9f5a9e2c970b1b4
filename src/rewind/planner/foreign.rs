//! Plans the paths of other users, which the daemon puts back on the owner's behalf.

use super::{Planner, Visit};
use crate::history::{Doubt, Live, Node, OrDoubt, Recipe};
use crate::rewind::ForeignRestore;
use crate::rewind::plan::{Mtime, PlanAction, Stash, Verb};
use crate::sys::{Meta, RelPath};

fn attributes(meta: &Meta) -> (u32, u32, u32) {
    (meta.mode, meta.uid, meta.gid)
}

impl Planner<'_> {
    pub fn can_delegate(&self) -> bool {
        !self.round.detached && !self.is_from_earlier()
    }

    /// A directory that is there and open is walked like any other.
    pub fn is_delegated(&self, want: &Node, have: Option<&Live>) -> bool {
        let is_walked = || {
            want.meta.is_dir()
                && have.is_some_and(|have| have.meta.is_dir())
                && self.history.check_open(want).is_ok()
        };
        self.can_delegate() && self.history.is_foreign(want) && !is_walked()
    }

    /// The plan shows it as a change to `shown`.
    pub fn delegate(&mut self, shown: &RelPath, verb: Verb, request: ForeignRestore) {
        if !self.round.delegated.contains(&request.path) {
            self.plan.summary.entry(shown.clone()).or_insert(verb);
            self.plan.actions.push(PlanAction::Delegate {
                path: shown.clone(),
                request: Box::new(request),
            });
        }
    }

    /// For a target in the directory `closed`, of which nothing more is known or shown.
    pub fn delegate_within(&mut self, closed: &RelPath, request: ForeignRestore) {
        let depth = request.from.names().count() - closed.names().count();
        let shown = request.path.ancestors().nth(depth).unwrap_or_default();
        self.delegate(&shown, Verb::Modify, request);
    }

    pub fn foreign(
        &mut self,
        path: &RelPath,
        want: &Node,
        have: Option<Live>,
        visit: Visit,
    ) -> OrDoubt<()> {
        let request = ForeignRestore::new(path, &want.path, want.at, visit.deep);
        if want.meta.is_dir() {
            self.foreign_directory(want, have, request)
        } else {
            self.foreign_file(want, have, request)
        }
    }

    fn foreign_directory(
        &mut self,
        want: &Node,
        have: Option<Live>,
        request: ForeignRestore,
    ) -> OrDoubt<()> {
        let (history, path) = (self.history, &request.path.clone());
        let mut verb = if have.is_some() {
            Verb::Modify
        } else {
            Verb::Create
        };
        match &have {
            Some(have) if have.meta.same_inode(&want.meta) => {
                let is_touched = request.deep && !history.touched(want)?.is_empty();
                if !is_touched && attributes(&have.meta) == attributes(&want.meta) {
                    // Only a look inside could tell what a gap has changed.
                    let is_unsure = request.deep && history.has_gap_after(want.at);
                    return if is_unsure {
                        history.check_open(want)
                    } else {
                        Ok(())
                    };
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
        if let Some(from) = history.home_of_dir(want)?.filter(|home| home != path)
            && let Some(meta) = history.live_meta(&from)?
            && let home = (Live { path: from, meta })
            && request.deep
            && self.claim(&home, path)
        {
            verb = Verb::Move { from: home.path };
        }
        let may_move = matches!(verb, Verb::Move { .. });
        self.delegate(
            path,
            verb,
            ForeignRestore {
                may_move,
                ..request
            },
        );
        Ok(())
    }

    fn foreign_file(
        &mut self,
        want: &Node,
        have: Option<Live>,
        mut request: ForeignRestore,
    ) -> OrDoubt<()> {
        let (history, path) = (self.history, &request.path.clone());
        let key = (want.meta.ino, want.at);
        let first = self.homes.get(&key).cloned();
        let is_right = match (&have, &first) {
            (Some(have), Some((_, inode))) => Some(have.meta.ino) == *inode,
            (Some(have), None) => self.is_as_wanted(want, have)?,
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
                if self.is_as_wanted(want, &home)? {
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
        self.delegate(
            path,
            if replace { Verb::Modify } else { Verb::Create },
            request,
        );
        Ok(())
    }

    /// As far as can be told without reading what may not be read.
    fn is_as_wanted(&self, want: &Node, have: &Live) -> OrDoubt<bool> {
        let (history, old, new) = (self.history, &want.meta, &have.meta);
        if old.same_inode(new) && old.ctime == new.ctime && want.is_unchanged() {
            return Ok(true);
        }
        if (attributes(old), old.size) != (attributes(new), new.size) {
            return Ok(false);
        }
        if history.check_open(want).is_err() {
            let is_written = old.same_inode(new) && history.is_written_since(want)?;
            return Ok(old.mtime == new.mtime && !is_written);
        }
        let recipe = if old.is_file() {
            history.recipe(want, Some(have))?
        } else {
            Recipe::default()
        };
        Ok(history.extras_of(want)? == history.live_extras(have)?
            && self.differences(&recipe, have, 1)?.is_empty())
    }
}
