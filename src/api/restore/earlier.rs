//! Prepares a restore from the history that a project had before a larger mount took it over.

use super::options::{RestoreOptions, RewindOptions};
use super::outside::OutsideRestore;
use super::prepared::{Prepared, job, prepare, settled_history};
use super::report::{Purpose, RestoreScope};
use super::uncovered::Asked;
use super::undelete::undeletion;
use crate::api::report::{PathName, Time, UseError};
use crate::api::workspace::{Scope, Successor, View, Workspace, named};
use crate::changes::{self, Difference};
use crate::client::Client;
use crate::error::Result;
use crate::history::{History, Selection};
use crate::policy::Action;
use crate::rewind::{EarlierStore, Goal, Target, Times, Want};
use crate::store::StepKind;
use crate::sys::{self, RelPath};

pub(in crate::api) fn restore_from_earlier(
    workspace: &Workspace,
    successor: &Successor,
    options: &RestoreOptions,
) -> Result<Prepared> {
    let history = workspace.snapshot()?;
    let goal = undeletion(
        View::new(workspace, &history, &Scope::default()),
        &options.paths,
    )?;
    let later = successor.workspace.snapshot()?;
    for target in &goal.targets {
        let path = successor.now.join(target.path.as_path());
        if let Ok(Some(_)) = later.live_meta(&path) {
            let path = successor.workspace.as_typed(&path);
            let quoted = sys::quoted(&path.0);
            return Err(UseError::StillThere { path, quoted }.into());
        }
    }
    successor.prepare(&workspace.client, goal, &options.command, |scope| {
        Purpose::Restore { scope }
    })
}

pub(in crate::api) fn rewind_to_earlier(
    workspace: &Workspace,
    successor: &Successor,
    options: &RewindOptions,
) -> Result<Prepared> {
    let (history, later) = (workspace.snapshot()?, successor.workspace.snapshot()?);
    let at = history.instants().resolve(&options.when)?;
    let specs = workspace.specs(&history, &options.paths)?;
    let scope = Scope::default();
    let view = View::new(workspace, &history, &scope);
    let was_free = |path: &RelPath| matches!(history.node(path, at), Ok(None));
    let mut literal = named(&specs).filter(|spec| spec.glob.is_none());
    if let Some(spec) = literal.find(|spec| options.must_have_existed && was_free(&spec.path)) {
        let (path, time) = (scope.name(&spec.path), Time(at.time));
        let hint = view.where_to_look(&spec.typed, &spec.path, &options.when)?;
        return Err(UseError::NotThereThen { path, time, hint }.into());
    }
    let mut selection = view.select(&specs)?;
    if options.paths.is_empty() && !options.all {
        selection = Selection::of([workspace.repository(&history, &[at])?.then]);
    }
    selection.skips_git = options.keep_git;
    // Only what differs in either history is read.
    let project = Selection {
        top: successor.now.clone(),
        ..Selection::of([successor.now.clone()])
    };
    let since = changes::between(&later, later.base.start, History::NOW, &project)?;
    let inside = |path: &RelPath| {
        path.rebased(&successor.now, &RelPath::root())
            .or_else(|| path.rebased(&successor.then, &RelPath::root()))
    };
    let mut paths: Vec<RelPath> = since
        .iter()
        .flat_map(|change| change.paths())
        .filter_map(inside)
        .filter(|path| selection.contains(path))
        .collect();
    let mut before = changes::between(&history, at, History::NOW, &selection)?;
    paths.extend(before.iter().flat_map(|change| change.paths()).cloned());
    let mut spared = workspace.scope(&history, &[at], options.all)?.unlisted;
    spared.retain(|unlisted| !named(&specs).any(|it| it.path.within(unlisted)));
    for rules in history.skips_since(at)? {
        let is_skipped = |path: &RelPath| rules.find(Action::Skip, path, true).is_some();
        let tops = paths
            .iter()
            .filter_map(|path| path.ancestors().filter(is_skipped).last());
        spared.extend(tops);
    }
    let spared = RelPath::outermost(&spared);
    before.retain(|change| !spared.iter().any(|it| change.path.within(it)));
    // A glob names only what was there. What a named directory has gained since goes.
    let is_named =
        |path: &RelPath| named(&specs).any(|it| it.glob.is_none() && path.within(&it.path));
    paths.retain(|path| {
        !path.is_root() && (!options.must_have_existed || is_named(path) || !was_free(path))
    });
    let purpose = |scope| Purpose::Rewind {
        time: Time(at.time),
        scope,
        extent: RestoreScope::Paths,
    };
    let mut goal = Goal::rewind(&paths, at);
    let mut doubts = goal.spare(&history, &spared)?;
    if options.preserve_times {
        goal.times = Times::Preserve;
    }
    let mut prepared = successor.prepare(&workspace.client, goal, &options.command, purpose)?;
    doubts.extend(
        before
            .into_iter()
            .filter_map(|change| match change.difference {
                Difference::Unknown(doubt) => Some((change.path, doubt)),
                _ => None,
            }),
    );
    let named_now = |(path, doubt): (RelPath, _)| (successor.now.join(path.as_path()), doubt);
    Asked::since(view, &selection, at)?.name_uncovered(&mut prepared.report)?;
    prepared.add_doubts(doubts.into_iter().map(named_now).collect());
    Ok(prepared)
}

impl Successor {
    /// Prepares, in the later workspace, what `goal` wants of the earlier history.
    fn prepare(
        &self,
        earlier: &Client,
        goal: Goal,
        command: &str,
        purpose: impl FnOnce(Vec<PathName>) -> Purpose,
    ) -> Result<Prepared> {
        let workspace = &self.workspace;
        let mut history = settled_history(workspace)?;
        history.earlier = Some(Box::new(self.history_of(earlier)?));
        let store = EarlierStore {
            dir: earlier.workspace.layout.dir.clone().into(),
            top: self.then.clone(),
        };
        let target = |old: Target| {
            let Want::As { from, at } = old.want else {
                return None;
            };
            Some(Target {
                path: self.now.join(old.path.as_path()),
                want: Want::Earlier {
                    store: store.clone(),
                    from,
                    then: at,
                    at: history.base.start,
                },
                deep: old.deep,
            })
        };
        let times = goal.times;
        let mut goal = Goal::partial(goal.targets.into_iter().filter_map(target).collect());
        if times == Times::Preserve {
            goal.times = times;
        }
        let scope = workspace.scope(&history, &[], false)?;
        let purpose = purpose(scope.names(goal.targets.iter().map(|target| &target.path)));
        let view = View::new(workspace, &history, &scope);
        let job = job(goal, StepKind::Rewind, command, false);
        let mut prepared = prepare(view, job, OutsideRestore::default(), purpose)?;
        prepared.needs_confirmation = true;
        Ok(prepared)
    }
}
