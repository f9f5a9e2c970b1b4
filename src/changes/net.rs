//! The net change of several steps, without what others did between them.

use std::collections::{HashMap, HashSet};

use super::change::{Difference, PathChange};
use crate::error::Result;
use crate::history::History;
use crate::tree::Node;

/// Joins each change with the next one to its file, unless somebody else changed that file between
/// them. Then both stay, in order. `steps` has the changes of each step, oldest first.
pub fn net(history: &History, mut steps: Vec<Vec<PathChange>>) -> Result<Vec<PathChange>> {
    if steps.len() == 1 {
        return Ok(steps.remove(0));
    }
    let (mut net, mut latest) = (Vec::<Option<PathChange>>::new(), HashMap::<_, usize>::new());
    for change in steps.into_iter().flatten() {
        let earlier = change.paths().next().and_then(|from| latest.remove(from));
        let earlier =
            earlier.and_then(|at| net[at].take_if(|earlier| leads_to(history, earlier, &change)));
        let joined = match earlier {
            Some(earlier) => change_between(history, earlier.before, change.after)?,
            None => Some(change),
        };
        if let Some(joined) = joined {
            latest.insert(joined.path.clone(), net.len());
            net.push(Some(joined));
        }
    }
    let mut net = split_renames(net.into_iter().flatten().collect());
    net.sort_by(|one, other| one.path.cmp(&other.path));
    join_replacements(history, net)
}

/// A rename to a name whose file was deleted is a deletion and an addition, as it is within one step.
/// Otherwise a name that is in use would be listed as gone.
fn split_renames(mut changes: Vec<PathChange>) -> Vec<PathChange> {
    loop {
        let name = |change: &PathChange| (change.path.clone(), change.is_dir());
        let deleted = changes
            .iter()
            .filter(|it| it.difference == Difference::Deleted);
        let deleted: HashSet<_> = deleted.map(name).collect();
        let clashes = |change: &mut PathChange| {
            matches!(change.difference, Difference::Renamed { .. })
                && deleted.contains(&name(change))
        };
        let renames = Vec::from_iter(changes.extract_if(.., clashes));
        if renames.is_empty() {
            return changes;
        }
        for PathChange { before, after, .. } in renames {
            changes.extend(before.map(PathChange::deleted));
            changes.extend(after.map(PathChange::added));
        }
    }
}

/// A file that was deleted and one that came to its name later, by way of another, are one change.
fn join_replacements(history: &History, sorted: Vec<PathChange>) -> Result<Vec<PathChange>> {
    let replaces = |new: &PathChange, old: &PathChange| {
        (old.difference == Difference::Deleted && new.difference == Difference::Added)
            && (&old.path, old.is_dir()) == (&new.path, new.is_dir())
            && (old.before.as_ref().zip(new.after.as_ref()))
                .is_some_and(|(old, new)| old.at < new.at)
    };
    let mut joined: Vec<PathChange> = Vec::with_capacity(sorted.len());
    for change in sorted {
        match joined.pop_if(|last| replaces(last, &change) || replaces(&change, last)) {
            Some(last) => {
                let (before, after) = (last.before.or(change.before), last.after.or(change.after));
                joined.extend(change_between(history, before, after)?);
            }
            None => joined.push(change),
        }
    }
    Ok(joined)
}

fn leads_to(history: &History, earlier: &PathChange, later: &PathChange) -> bool {
    !earlier.is_unknown()
        && !later.is_unknown()
        && earlier.is_dir() == later.is_dir()
        && match (&earlier.after, &later.before) {
            (Some(left), Some(found)) => matches!(history.mismatch(left, found), Ok(None)),
            (left, found) => left.is_none() && found.is_none(),
        }
}

fn change_between(
    history: &History,
    before: Option<Node>,
    after: Option<Node>,
) -> Result<Option<PathChange>> {
    let (before, after) = match (before, after) {
        (Some(before), Some(after)) => (before, after),
        (Some(before), None) => return Ok(Some(PathChange::deleted(before))),
        (None, after) => return Ok(after.map(PathChange::added)),
    };
    let difference = match Difference::of(history.mismatch(&before, &after))? {
        unknown @ Some(Difference::Unknown(_)) => unknown,
        difference if before.path == after.path => difference,
        difference => Some(Difference::Renamed {
            modified: difference == Some(Difference::Modified),
        }),
    };
    Ok(difference.map(|difference| PathChange::of_pair(difference, before, after)))
}
