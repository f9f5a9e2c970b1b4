//! Writes the tree of an instant into another directory, and checks such a copy.

use std::collections::BTreeMap;
use std::path::Path;

use super::apply::Applier;
use super::plan::{Bytes, PlanAction};
use super::{Direct, Goal, RestoreOutcome, Round, Times, plan};
use crate::error::{Context, Result};
use crate::history::{Doubt, DoubtOrError, History, OrDoubt, Split};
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
            ..Round::first(&goal, &crate::store::StepKind::Rewind)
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
