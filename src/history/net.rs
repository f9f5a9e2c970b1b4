//! The net change of several steps, without what others did between them.

use std::collections::HashMap;

use super::{Difference, History, Node, PathChange, Selection, Split};
use crate::error::Result;
use crate::store::StepSpan;
use crate::sys::RelPath;

impl History {
    /// The net change of some steps, which are oldest first. About `limit` changes of each are worked out.
    pub fn work_changes(
        &self,
        spans: &[StepSpan],
        selection: &Selection,
        limit: usize,
    ) -> Result<Vec<PathChange>> {
        let each = spans
            .iter()
            .map(|span| Ok(self.step_changes_in(span, selection, limit)?.0));
        let mut each = each.collect::<Result<Vec<_>>>()?;
        if each.len() == 1 {
            Ok(each.remove(0))
        } else {
            self.net_of(each.into_iter().flatten())
        }
    }
    /// Joins each change with the next one to its file, unless somebody else changed that file between
    /// them. Then both stay, in order. `changes` are those of the steps, oldest first.
    pub fn net_of(&self, changes: impl IntoIterator<Item = PathChange>) -> Result<Vec<PathChange>> {
        let (mut net, mut latest) = (
            Vec::<Option<PathChange>>::new(),
            HashMap::<RelPath, usize>::new(),
        );
        for change in changes {
            let from = change
                .before
                .as_ref()
                .map_or(&change.path, |before| &before.path);
            let at = latest.remove(from).filter(|&at| {
                net[at]
                    .as_ref()
                    .is_some_and(|earlier| self.leads_to(earlier, &change))
            });
            let joined = match at.and_then(|at| net[at].take()) {
                Some(earlier) => self.change_between(earlier.before, change.after)?,
                None => Some(change),
            };
            if let Some(joined) = joined {
                latest.insert(joined.path.clone(), net.len());
                net.push(Some(joined));
            }
        }
        let mut net: Vec<PathChange> = net.into_iter().flatten().collect();
        net.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(net)
    }

    /// A change that an earlier snapshot worked out, as this one has it.
    pub fn afresh(&self, change: PathChange) -> Result<PathChange> {
        let again = |node: Option<Node>| {
            node.map(|node| self.node(&node.path, node.at).or_refuse(&node.path))
                .transpose()
                .map(Option::flatten)
        };
        Ok(PathChange {
            before: again(change.before)?,
            after: again(change.after)?,
            ..change
        })
    }

    fn leads_to(&self, earlier: &PathChange, later: &PathChange) -> bool {
        let is_known = |change: &PathChange| !matches!(change.difference, Difference::Unknown(_));
        is_known(earlier)
            && is_known(later)
            && earlier.is_dir() == later.is_dir()
            && match (&earlier.after, &later.before) {
                (Some(left), Some(found)) => matches!(self.difference(left, found), Ok(None)),
                (left, found) => left.is_none() && found.is_none(),
            }
    }

    fn change_between(
        &self,
        before: Option<Node>,
        after: Option<Node>,
    ) -> Result<Option<PathChange>> {
        let (path, difference) = match (&before, &after) {
            (None, None) => return Ok(None),
            (Some(old), None) => (&old.path, Some(Difference::Deleted)),
            (None, Some(new)) => (&new.path, Some(Difference::Added)),
            (Some(old), Some(new)) => (
                &new.path,
                match self.difference(old, new).split()? {
                    Err(doubt) => Some(Difference::Unknown(doubt)),
                    Ok(difference) if old.path == new.path => difference,
                    Ok(difference) => Some(Difference::Renamed {
                        modified: difference == Some(Difference::Modified),
                    }),
                },
            ),
        };
        let path = path.clone();
        Ok(difference.map(|difference| PathChange {
            path,
            difference,
            before,
            after,
        }))
    }
}
