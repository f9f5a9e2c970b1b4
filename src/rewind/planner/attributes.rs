//! Plans the mode, owner, times and xattrs of a path.

use super::Planner;
use crate::history::ACL;
use crate::rewind::plan::{ActionKind, LABEL, Mtime, Verb, Wanted};
use crate::sys::{self, Kind, Meta, RelPath};
use crate::tree::{Extras, Node, OrDoubt};

impl Planner<'_> {
    /// An ordinary user could not verify, or fill, what its mode locks them out of. Such a mode is
    /// therefore set last. `now` is the inode that will be at `path`, if it exists.
    pub(super) fn wanted(
        &mut self,
        path: &RelPath,
        mut meta: Meta,
        extras: Extras,
        mtime: Mtime,
        now: Option<&Node>,
    ) -> Box<Wanted> {
        let needed = match meta.kind() {
            Kind::Dir => 0o700,
            Kind::File => 0o400,
            _ => 0,
        };
        let is_set = now.is_some_and(|now| now.meta.mode == meta.mode);
        let lifted = now.and_then(|now| self.round.lifted.get(&now.meta.ino));
        self.plan.owned.extend(lifted);
        if meta.mode & needed != needed && !is_set && !sys::is_root() {
            self.plan.finally.push((path.clone(), meta.perm()));
            self.plan.list(path, Verb::Attributes);
            meta.mode |= needed;
        }
        Box::new(Wanted {
            meta,
            extras,
            mtime,
        })
    }

    /// Gives the inode `now`, which will be at `path`, the wanted attributes if it lacks them.
    pub(super) fn settle(
        &mut self,
        path: &RelPath,
        mut wanted: Box<Wanted>,
        now: &Node,
        time_moves: bool,
    ) -> OrDoubt<()> {
        let mut extras = self.sides.have.extras(now)?;
        if self.round.ignores_labels
            && wanted.extras.xattrs.remove(LABEL.as_bytes())
                != extras.xattrs.remove(LABEL.as_bytes())
        {
            self.plan.unlabelled.push(path.clone());
        }
        let (want, have) = (&wanted.meta, &now.meta);
        let is_set_last = matches!(self.plan.finally.last(), Some((last, _)) if last == path);
        let differs = (want.mode, want.uid, want.gid) != now.permissions()
            || !same_xattrs(
                &wanted.extras,
                &extras,
                want.mode != have.mode || is_set_last,
            );
        if differs && self.round.newer.has_attributes_of(now) {
            self.plan.spared.push(path.clone());
            self.plan.finally.retain(|(later, _)| later != path);
            return Ok(());
        }
        if differs {
            self.plan.replaces.add(path, Some(now));
            self.note_shared(path, now, Verb::Attributes);
        }
        if differs
            || (wanted.mtime != Mtime::Leave
                && (time_moves || wanted.mtime != Mtime::Exactly(have.mtime)))
        {
            if differs || (!time_moves && matches!(wanted.mtime, Mtime::Exactly(_))) {
                self.plan.list(path, Verb::Attributes);
            }
            let now = Some(Box::new((now.meta, extras)));
            self.plan.push(path, ActionKind::Settle(wanted, now), false);
        }
        Ok(())
    }
}

/// An access ACL holds the mode too, so it cannot be compared while the mode is still to be set.
fn same_xattrs(wanted: &Extras, now: &Extras, mode_pending: bool) -> bool {
    let mut pairs = wanted.xattrs.iter().zip(&now.xattrs);
    wanted.xattrs.keys().eq(now.xattrs.keys())
        && pairs.all(|((name, one), (_, other))| one == other || (mode_pending && name == ACL))
}
