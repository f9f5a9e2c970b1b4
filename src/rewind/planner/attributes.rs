//! Plans the mode, owner, times and xattrs of a path.

use super::Planner;
use crate::rewind::plan::{LABEL, Mtime, PlanAction, Verb, Wanted};
use crate::sys::{self, Meta, RelPath};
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
        let needed = if meta.is_dir() {
            0o700
        } else if meta.is_file() {
            0o400
        } else {
            0
        };
        let is_set = now.is_some_and(|now| now.meta.mode == meta.mode);
        self.plan.owned.extend(
            now.map(|now| now.meta.ino)
                .filter(|ino| self.round.lifted.contains(ino)),
        );
        if meta.mode & needed != needed && !is_set && !sys::is_root() {
            self.plan.finally.push((path.clone(), meta.perm()));
            self.plan
                .summary
                .entry(path.clone())
                .or_insert(Verb::Attributes);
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
        let differs = (want.mode, want.uid, want.gid) != (have.mode, have.uid, have.gid)
            || !same_xattrs(
                &wanted.extras,
                &extras,
                want.mode != have.mode
                    || self
                        .plan
                        .finally
                        .last()
                        .is_some_and(|(last, _)| last == path),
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
                self.plan
                    .summary
                    .entry(path.clone())
                    .or_insert(Verb::Attributes);
            }
            self.plan.actions.push(PlanAction::Settle {
                path: path.clone(),
                wanted,
                now: Some(Box::new((now.meta, extras))),
            });
        }
        Ok(())
    }
}

/// An access ACL holds the mode too, so it cannot be compared while the mode is still to be set.
fn same_xattrs(wanted: &Extras, now: &Extras, mode_pending: bool) -> bool {
    let comparable = |(name, value): (&Vec<u8>, &Vec<u8>)| {
        (
            name.clone(),
            (!mode_pending || name != b"system.posix_acl_access").then(|| value.clone()),
        )
    };
    wanted
        .xattrs
        .iter()
        .map(comparable)
        .eq(now.xattrs.iter().map(comparable))
}
