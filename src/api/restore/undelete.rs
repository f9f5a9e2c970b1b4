//! Works out what brings back the deleted things that a user names.

use crate::api::query::deleted_files;
use crate::api::report::UseError;
use crate::api::workspace::{Spec, View};
use crate::changes;
use crate::error::Result;
use crate::history::{Deletion, History, Pattern, Selection};
use crate::rewind::{Doubts, Goal, Target, Want};
use crate::store::Instant;
use crate::sys::{RelPath, quoted};
use crate::tree::{Doubt, Split};
use std::path::PathBuf;

/// A directory as it was before the step that removed it began on it. `None` if it was empty by then.
fn whole_directory(history: &History, gone: &Deletion, path: &RelPath) -> Result<Option<Target>> {
    let at = history.deleted().before_step(gone, &gone.from)?;
    let node = history.node(&gone.from, at).or_refuse(&gone.from)?;
    let Some(dir) = node.filter(|node| node.meta.is_dir()) else {
        return Ok(None);
    };
    let names = history.candidates(&dir).or_refuse(&gone.from)?;
    let has_entries = names
        .iter()
        .any(|name| !matches!(history.child(&dir, name), Ok(None)));
    Ok(has_entries.then(|| Target::deep(path.clone(), gone.from.clone(), at)))
}

fn last_version(history: &History, path: RelPath, gone: &Deletion) -> Result<Target> {
    let (from, at) = history.deleted().last_version(&path, gone)?;
    Ok(Target::deep(path, from, at))
}

/// What brings back the deleted things that one word names.
fn targets_for(view: View<'_>, spec: &Spec, exclusions: &[Spec]) -> Result<Vec<Target>> {
    let (history, scope) = (view.history, view.scope);
    let (path, is_path) = (&spec.path, spec.glob.is_none());
    let live = history.live_meta(path).or_refuse(path)?;
    if is_path && live.is_some_and(|meta| !meta.is_dir()) {
        let (path, quoted) = (scope.name(path), quoted(&spec.typed));
        return Err(UseError::StillThere { path, quoted }.into());
    }
    let specs = [std::slice::from_ref(spec), exclusions].concat();
    let selection = view.select_deleted(&specs, false)?;
    let own = if is_path && live.is_none() {
        history.deleted().of(path)?
    } else {
        None
    };
    if let Some(gone) = &own {
        if !gone.is_dir {
            return Ok(vec![last_version(history, path.clone(), gone)?]);
        }
        if let Some(target) = whole_directory(history, gone, path)? {
            return Ok(vec![target]);
        }
    }
    let mut targets: Vec<Target> = deleted_files(history, &selection)?
        .iter()
        .map(|gone| last_version(history, gone.path.clone(), gone))
        .collect::<Result<_>>()?;
    if targets.is_empty()
        && let Some(gone) = own
    {
        targets.push(last_version(history, path.clone(), &gone)?);
    }
    if targets.is_empty() {
        let miss = view.near_miss(spec)?;
        let hint = if miss.near.is_empty() {
            "`overlayctl log --deleted` lists the deleted files".into()
        } else {
            miss.hint()
        };
        let path = miss.typed;
        return Err(UseError::NotDeleted { path, hint }.into());
    }
    Ok(targets)
}

/// The targets that bring back the last version of what the words name.
pub(super) fn undeletion(view: View<'_>, typed: &[PathBuf]) -> Result<Goal> {
    let (history, scope) = (view.history, view.scope);
    let specs = view.workspace.specs(history, typed)?.into_iter();
    let (exclusions, mut named): (Vec<_>, Vec<_>) = specs.partition(|spec| spec.is_exclusion);
    let mut targets = Vec::new();
    for spec in &mut named {
        spec.follow_link(history, History::NOW);
        targets.extend(targets_for(view, spec, &exclusions)?);
    }
    targets.sort_by(|one, other| one.path.as_path().cmp(other.path.as_path()));
    targets.dedup_by(|later, earlier| later.path.within(&earlier.path));
    for Target { path, .. } in &targets {
        let is_no_directory =
            |dir: &RelPath| matches!(history.live_meta(dir), Ok(Some(meta)) if !meta.is_dir());
        if let Some(obstacle) = path.ancestors().skip(1).find(is_no_directory) {
            let (path, obstacle) = (scope.name(path), scope.name(&obstacle));
            return Err(UseError::InTheWay { path, obstacle }.into());
        }
    }
    let mut goal = Goal::partial(targets);
    let excluded = excluded_paths(history, &goal, &exclusions, goal.earliest())?;
    goal.spare(history, &excluded)?;
    Ok(goal)
}

/// Where the last version of a file was lost before the baseline had it, has `goal` take the one
/// that the baseline does have. Returns those paths.
pub(super) fn settle_for_older(history: &History, goal: &mut Goal) -> Result<Doubts> {
    const OLDER: &str = "its last change was lost with it, so this is the version from before";
    let mut doubts = Doubts::new();
    for target in &mut goal.targets {
        if let Want::As { from, at } = &mut target.want
            && let Ok(Some(node)) = history.sighting_at(from, *at).split()?
            && let Some(seq) = history.outdated_since(&node)?.filter(|_| !node.is_dir())
            && let Some(then) = history.index.entry_up_to(seq)?
            && matches!(history.node(from, then.instant()), Ok(Some(_)))
        {
            *at = then.instant();
            doubts.insert(target.path.clone(), Doubt::Failed(OLDER.into()));
        }
    }
    Ok(doubts)
}

/// The paths that exclusions name. A glob stands for those of its matches that differ.
pub(in crate::api) fn excluded_paths(
    history: &History,
    goal: &Goal,
    exclusions: &[Spec],
    at: Instant,
) -> Result<Vec<RelPath>> {
    let mut paths = Vec::new();
    for spec in exclusions {
        if spec.glob.is_none() {
            paths.push(spec.path.clone());
            continue;
        }
        let pattern = Pattern {
            glob: spec.glob.clone(),
            ..Pattern::literal([spec.path.clone()])
        };
        let targets = Selection::of(goal.targets.iter().map(|target| target.path.clone()));
        for change in changes::since(history, at, &targets)? {
            paths.extend(change.paths().filter(|path| pattern.matches(path)).cloned());
        }
    }
    Ok(RelPath::outermost(&paths))
}
