//! Writes the tree of an instant into another directory, and checks such a copy.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use super::apply::Applier;
use super::plan::{Bytes, PlanAction};
use super::{Direct, Goal, RestoreOutcome, Round, Times, plan};
use crate::error::{Context, Result};
use crate::history::{Doubt, DoubtOrError, History, OrDoubt, Split};
use crate::store::{Instant, Op, Seq, StepKind};
use crate::sys::{self, Access, Cursor, RelPath, Tree, escape};

#[derive(Debug, Default)]
pub struct Exported {
    pub outcome: RestoreOutcome,
    pub files: u64,
    pub bytes: u64,
}

/// Writes what `goal` wants into the empty directory `into`, which stands for `top`. Then
/// reads every file back.
pub fn export(
    history: &History,
    mut goal: Goal,
    top: &RelPath,
    into: &Path,
    progress: &dyn Fn(usize, usize),
) -> Result<Exported> {
    let tree = Tree::open(into).context(format_args!("cannot open {}", escape(into)))?;
    goal.times = Times::Preserve;
    goal.targets.retain_mut(|target| {
        target
            .path
            .rebased(top, &RelPath::root())
            .map(|inside| target.path = inside)
            .is_some()
    });
    let mut plan = plan(
        history,
        &goal,
        &Round {
            detached: true,
            top: top.clone(),
            ..Round::first(&goal, &StepKind::Rewind)
        },
    )?;
    let mut writer = Direct::new(&tree);
    let mut applier = Applier::new(&mut writer, None, progress)?;
    applier.apply(history, &plan)?;
    let mut left: BTreeMap<RelPath, Doubt> = applier.failures().collect();
    let (mut exported, mut cursor) = (Exported::default(), tree.cursor());
    for action in plan
        .actions
        .iter()
        .filter(|action| !left.contains_key(action.path()))
        .collect::<Vec<_>>()
    {
        if let PlanAction::Create {
            path,
            wanted,
            bytes: Bytes::Recipe(recipe),
            ..
        } = action
            && wanted.meta.is_file()
        {
            left.extend(
                read_back(history, &mut cursor, path, recipe)
                    .split()?
                    .err()
                    .map(|doubt| (path.clone(), doubt)),
            );
            (exported.files, exported.bytes) = (exported.files + 1, exported.bytes + recipe.size);
        }
    }
    applier.finish(&plan)?;
    left.extend(applier.failures().chain(std::mem::take(&mut plan.left)));
    exported.outcome = RestoreOutcome {
        changed: plan.summary,
        left,
        skipped: plan.skipped,
        ..RestoreOutcome::default()
    };
    Ok(exported)
}

/// The paths that an export may have got wrong, because names came or went after `seen`, where its
/// snapshot of history ended. `history` is a later snapshot.
pub fn overtaken(
    history: &History,
    seen: Seq,
    (top, at): (&RelPath, Instant),
    into: &Path,
) -> Result<Vec<RelPath>> {
    let (mut paths, mut new_dirs, mut moved_dirs) =
        (BTreeSet::new(), HashSet::new(), HashSet::new());
    history.index.scan(seen, Seq::END, |entry| {
        let Some(change) = entry.change().filter(|change| change.op.changes_name()) else {
            return Ok(());
        };
        // A new tree, such as the export itself in a covered home, is checked at its top alone.
        if !new_dirs.contains(&change.path.parent()) {
            paths.insert(change.path.clone());
        }
        match change.op {
            Op::Born if change.meta.is_dir() => _ = new_dirs.insert(change.path.clone()),
            Op::MovedOut { .. } if change.meta.is_dir() => _ = moved_dirs.insert(change.meta.ino),
            _ => {}
        }
        Ok(())
    })?;
    let mut wrong = Vec::new();
    for path in history.former_names(&Vec::from_iter(paths), at.seq)?.all() {
        let inside = path.rebased(top, &RelPath::root());
        if let Some(inside) = inside.or_else(|| top.within(path).then(RelPath::root))
            && let Ok(wanted) = history.node(path, at).split()?
            && (wanted.is_some() != into.join(inside.as_path()).symlink_metadata().is_ok()
                || wanted.is_some_and(|node| moved_dirs.contains(&node.meta.ino)))
        {
            wrong.push(inside);
        }
    }
    Ok(wrong)
}

/// Saved bytes are checked against their recorded hashes as they are read.
fn read_back(
    history: &History,
    cursor: &mut Cursor,
    path: &RelPath,
    recipe: &crate::history::Recipe,
) -> OrDoubt<()> {
    let differs =
        || DoubtOrError::from(Doubt::Failed("the copy differs from what was saved".into()));
    let file = cursor.open(path, Access::Read).map_err(|_| differs())?;
    let mut copy = Vec::new();
    history
        .contents(recipe)
        .stream(0..recipe.size, |offset, bytes| {
            copy.resize(bytes.len(), 0);
            if sys::read_up_to(&file, &mut copy, offset).is_ok_and(|len| copy[..len] == *bytes) {
                Ok(())
            } else {
                Err(differs())
            }
        })?;
    if file.metadata().is_ok_and(|meta| meta.len() == recipe.size) {
        Ok(())
    } else {
        Err(differs())
    }
}
