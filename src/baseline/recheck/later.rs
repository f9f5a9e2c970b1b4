//! A recheck reads the tree some seconds after its instant, and may see what changed unseen since.
//! That is left to the later recheck whose time it is, unless a captured change lies between the
//! two: the later one would take that record for the whole story.

use super::compare::{Comparison, Parent};
use crate::error::Result;
use crate::store::baseline::{Inclusion, Row};
use crate::store::{Op, PathId, Seq};
use crate::sys::RelPath;
use crate::tree::Node;

impl Comparison<'_, '_> {
    /// Returns whether a later recheck will find what became of `path`, where `now` is.
    pub(super) fn leave_to_later(
        &mut self,
        path: &RelPath,
        row: Option<&Row>,
        now: Option<&Node>,
    ) -> Result<bool> {
        let Some(later) = self.later.iter().find(|later| later.covers(path)) else {
            return Ok(false);
        };
        let (index, until) = (&self.history.index, later.at.seq);
        for above in path.ancestors() {
            let Some(id) = index.path_id(&above)? else {
                continue;
            };
            let is_own = above == *path;
            let is_entered = is_own && now.is_some_and(|now| now.meta.is_dir());
            if self.has_record(id, until, |op| is_own || op.changes_name())?
                || (is_entered && self.has_record_below(id, until)?)
            {
                return Ok(false);
            }
        }
        if let Some(row) = row {
            self.compare_before_it_goes(path, row)?;
        }
        Ok(true)
    }

    /// Whether a change that `counts` was captured at a path between this recheck and `until`.
    fn has_record(&self, id: PathId, until: Seq, counts: impl Fn(&Op) -> bool) -> Result<bool> {
        let mut after = self.recheck.at.seq;
        while let Some(entry) = self.history.index.first_at_path(id, after, until)? {
            if entry
                .change()
                .is_some_and(|change| !matches!(change.op, Op::Blind(_)) && counts(&change.op))
            {
                return Ok(true);
            }
            after = entry.seq;
        }
        Ok(false)
    }

    fn has_record_below(&self, dir: PathId, until: Seq) -> Result<bool> {
        let mut dirs = vec![dir];
        while let Some(dir) = dirs.pop() {
            for (_, id) in self
                .history
                .index
                .touched_children(dir, self.recheck.at.seq)?
            {
                if self.has_record(id, until, |_| true)? {
                    return Ok(true);
                }
                dirs.push(id);
            }
        }
        Ok(false)
    }

    /// If `row` is a directory that was still there, compares the names in it that cannot wait.
    fn compare_before_it_goes(&mut self, path: &RelPath, row: &Row) -> Result<()> {
        let Some(inclusion) = row.item.inclusion() else {
            return Ok(());
        };
        let records = self.records(path, usize::MAX)?;
        if records.iter().any(|change| change.op.changes_name()) {
            return Ok(());
        }
        let node = Node::implied(path.clone(), self.recheck.at);
        let parent = Parent {
            node: Some(&node),
            inclusion,
            is_listed: inclusion == Inclusion::All && !row.is_due,
            goes_later: true,
            time: self.recheck.at.time,
        };
        for name in self.recorded_names(path)? {
            self.pace.tick()?;
            self.name(parent, &path.join(&name), true)?;
        }
        Ok(())
    }
}
