//! Works out what brings back the deleted things that a user names.

use crate::api::query::{deleted_files, select_deleted};
use crate::api::report::UseError;
use crate::api::workspace::{Scope, Spec, Workspace};
use crate::changes;
use crate::error::Result;
use crate::history::{Deletion, History, Pattern, Selection};
use crate::rewind::{Goal, Target, Want};
use crate::store::Instant;
use crate::sys::{RelPath, quoted};
use crate::tree::Split;
use std::path::PathBuf;

/// The instant before the step that removed a path began on it.
fn before_step(history: &History, gone: &Deletion, path: &RelPath) -> Result<Instant> {
    let step = history.steps().get(gone.step)?;
    let reach = history.steps().reach(&step, std::slice::from_ref(path))?;
    let first = reach.iter().map(|reach| reach.before).min();
    Ok(first.unwrap_or(gone.before))
}

/// A directory as it was before the step that removed it began on it. `None` if it was empty by then.
fn whole_directory(history: &History, gone: &Deletion) -> Result<Option<Want>> {
    let at = before_step(history, gone, &gone.from)?;
    let Some(dir) = history
        .node(&gone.from, at)
        .or_refuse(&gone.from)?
        .filter(|node| node.meta.is_dir())
    else {
        return Ok(None);
    };
    let has_entries = history
        .candidates(&dir)
        .or_refuse(&gone.from)?
        .iter()
        .any(|name| !matches!(history.child(&dir, name), Ok(None)));
    Ok(has_entries.then(|| Want::As {
        from: gone.from.clone(),
        at,
    }))
}

/// Of a file that the step emptied first, as `shred -u` does, that is the version from before.
fn last_version(history: &History, path: RelPath, gone: &Deletion) -> Result<Target> {
    let size = |path: &RelPath, at| {
        let node = history.sighting_at(path, at).ok().flatten()?;
        node.meta.is_file().then_some(node.meta.size)
    };
    let (mut from, mut at) = (gone.from.clone(), gone.before);
    if size(&from, at) == Some(0) {
        // The step may have renamed it too.
        let earlier = before_step(history, gone, &path)?;
        if size(&path, earlier) > Some(0) {
            (from, at) = (path.clone(), earlier);
        }
    }
    Ok(Target {
        path,
        want: Want::As { from, at },
        deep: true,
    })
}

/// What brings back the deleted things that one word names.
fn targets_for(
    workspace: &Workspace,
    history: &History,
    scope: &Scope,
    spec: &Spec,
    exclusions: &[Spec],
) -> Result<Vec<Target>> {
    let (path, is_path) = (&spec.path, spec.glob.is_none());
    let live = history.live_meta(path).or_refuse(path)?;
    if is_path && live.is_some_and(|meta| !meta.is_dir()) {
        return Err(UseError::StillThere {
            path: scope.name(path),
            quoted: quoted(&spec.typed),
        }
        .into());
    }
    let selection = select_deleted(
        workspace,
        history,
        scope,
        &[std::slice::from_ref(spec), exclusions].concat(),
        false,
    )?;
    let own = if is_path && live.is_none() {
        history.deleted().of(path)?
    } else {
        None
    };
    if let Some(gone) = &own {
        if !gone.is_dir {
            return Ok(vec![last_version(history, path.clone(), gone)?]);
        }
        if let Some(want) = whole_directory(history, gone)? {
            return Ok(vec![Target {
                path: path.clone(),
                want,
                deep: true,
            }]);
        }
    }
    let mut targets: Vec<Target> = deleted_files(history, &selection)?
        .iter()
        .map(|gone| last_version(history, gone.path.clone(), gone))
        .collect::<Result<_>>()?;
    targets.extend(
        own.filter(|_| targets.is_empty())
            .map(|gone| last_version(history, path.clone(), &gone))
            .transpose()?,
    );
    if targets.is_empty() {
        let miss = workspace.near_miss(history, scope, spec)?;
        let hint = if miss.near.is_empty() {
            "`overlayctl log --deleted` lists the deleted files".into()
        } else {
            miss.hint()
        };
        return Err(UseError::NotDeleted {
            path: miss.typed,
            hint,
        }
        .into());
    }
    Ok(targets)
}

/// The targets that bring back the last version of what the words name.
pub(in crate::api) fn undeletion(
    workspace: &Workspace,
    history: &History,
    scope: &Scope,
    typed: &[PathBuf],
) -> Result<Goal> {
    let (exclusions, mut named): (Vec<_>, Vec<_>) = workspace
        .specs(history, typed)?
        .into_iter()
        .partition(|spec| spec.is_exclusion);
    let mut targets = Vec::new();
    for spec in &mut named {
        spec.follow_link(history, History::NOW);
        targets.extend(targets_for(workspace, history, scope, spec, &exclusions)?);
    }
    targets.sort_by(|one, other| one.path.as_path().cmp(other.path.as_path()));
    targets.dedup_by(|later, earlier| later.path.within(&earlier.path));
    for Target { path, .. } in &targets {
        let is_no_directory =
            |dir: &RelPath| matches!(history.live_meta(dir), Ok(Some(meta)) if !meta.is_dir());
        if let Some(obstacle) = path.ancestors().skip(1).find(is_no_directory) {
            return Err(UseError::InTheWay {
                path: scope.name(path),
                obstacle: scope.name(&obstacle),
            }
            .into());
        }
    }
    let mut goal = Goal::partial(targets);
    let earliest = goal
        .targets
        .iter()
        .map(|target| target.want.at())
        .min()
        .unwrap_or(History::NOW);
    goal.spare(
        history,
        &excluded_paths(history, &goal, &exclusions, earliest)?,
    )?;
    Ok(goal)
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
        let changes = changes::since(
            history,
            at,
            &Selection::of(goal.targets.iter().map(|target| target.path.clone())),
        )?;
        paths.extend(
            changes
                .iter()
                .flat_map(|change| change.paths())
                .filter(|path| pattern.matches(path))
                .cloned(),
        );
    }
    Ok(RelPath::outermost(&paths))
}
