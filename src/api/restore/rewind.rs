//! Prepares a rewind, an undo or a redo.

use std::path::Path;

use super::earlier::rewind_to_earlier;
use super::git_part;
use super::options::{RewindOptions, UndoOptions};
use super::outside::{OutsideRestore, of_steps, since};
use super::prepared::{Prepared, job, prepare, settled_history};
use super::report::{Purpose, RestoreScope};
use super::uncovered::Asked;
use super::undelete::excluded_paths;
use crate::api::report::{PromptRef, StepRef, Time, UseError};
use crate::api::workspace::{Repository, Spec, View, Workspace, named};
use crate::baseline::CatchUp;
use crate::changes;
use crate::error::Result;
use crate::history::{Checkout, History, Pattern, Selection};
use crate::rewind::undo::{UndoExtent, redo, undo};
use crate::rewind::{Goal, Target, Times, Want};
use crate::store::{EntryKind, Event, Instant, Reversal, Seq, StepId, StepKind};
use crate::sys::RelPath;

fn branch_names(checkout: &Checkout) -> Vec<String> {
    let names = checkout.foreign_branches.iter().map(ToString::to_string);
    names
        .map(|name| name.trim_start_matches("refs/heads/").to_owned())
        .collect()
}

fn extent_of(workspace: &Workspace, Repository { now, then }: &Repository) -> RestoreScope {
    if now.is_root() {
        RestoreScope::Workspace(workspace.place().into())
    } else {
        RestoreScope::Repository(now.into(), (then != now).then(|| then.into()))
    }
}

/// What a restore without paths covers. Whatever the settings say, it keeps to the repository.
fn restored_repository(
    view: View<'_>,
    instants: &[Instant],
    all: bool,
) -> Result<(Repository, Checkout)> {
    let (history, scope) = (view.history, view.scope);
    if all {
        return Ok(Default::default());
    }
    let mut repository = view.workspace.repository(history, instants)?;
    let since = instants.iter().copied().min().unwrap_or(history.base.start);
    if repository.now != *scope.top() && !scope.top().is_root() {
        repository = Repository {
            now: scope.top().clone(),
            then: history.renames().directory_origin(scope.top(), since.seq)?,
        };
    }
    let checkout = history.repositories().checkout(&repository.now, since)?;
    Ok((repository, checkout))
}

/// `--outside` removes the worktrees that agents have added since `at`, and so their branches go too.
fn checkout_after_outside(view: View<'_>, dir: &RelPath, at: Instant) -> Result<Checkout> {
    let (workspace, history) = (view.workspace, view.history);
    let rest = view.scope.reached_elsewhere(history, at)?;
    let saved = history.index.of_kind(EntryKind::Outside, at.seq)?;
    let goes = |worktree: &Path| {
        match workspace.location().relative(worktree) {
        Some(inside) => rest.as_ref().is_some_and(|rest| rest.contains(&inside)) && matches!(history.node(&inside, at), Ok(None)),
        None => saved.iter().any(|entry| {
            matches!(&entry.event, Event::Outside(saved) if saved.meta.is_none() && worktree.starts_with(saved.path.absolute()))
        }),
    }
    };
    history.repositories().checkout_without(dir, at, &goes)
}

fn check_not_whole_home(workspace: &Workspace, top: &RelPath, all: bool) -> Result<()> {
    if top.is_root() && !all && workspace.location().layout.is_home() {
        let place = workspace.place().into();
        return Err(UseError::WholeHome { place }.into());
    }
    Ok(())
}

/// The start of history, if `options.when` is an age that reaches further back.
pub fn rewind_falls_short(workspace: &Workspace, options: &RewindOptions) -> Result<Option<Time>> {
    let history = workspace.snapshot()?;
    let specs = workspace.specs(&history, &options.paths)?;
    let paths = Vec::from_iter(specs.into_iter().map(|spec| spec.path));
    let resolved = workspace.resolve_for(&history, &options.when, &paths)?;
    Ok(resolved.cut_short_at())
}

/// The paths that one word names for a rewind to `at`.
fn named_paths(
    view: View<'_>,
    spec: &Spec,
    options: &RewindOptions,
    at: Instant,
) -> Result<Vec<RelPath>> {
    let (history, scope) = (view.history, view.scope);
    if spec.glob.is_some() {
        let selection = Selection {
            skips_git: !spec.path.in_git_dir(),
            ..view.select(std::slice::from_ref(spec))?
        };
        let mut changes = changes::since(history, at, &selection)?;
        changes.retain(|change| {
            change.lies_in(&selection)
                && !change.is_dir()
                && (change.before.is_some() || !options.must_have_existed)
        });
        if let Some(miss) = view.unmatched(std::slice::from_ref(spec))?.pop()
            && changes.is_empty()
        {
            let (hint, glob) = (miss.hint(), miss.typed);
            return Err(UseError::NothingMatches { glob, hint }.into());
        }
        let present_name = |path: &RelPath| {
            let renamed = scope
                .tops()
                .iter()
                .find_map(|top| path.rebased(top, scope.top()));
            renamed.unwrap_or_else(|| path.clone())
        };
        let paths = changes.iter().flat_map(|change| change.paths());
        return Ok(paths.map(present_name).collect());
    }
    let is_free = |path: &RelPath, at| matches!(history.node(path, at), Ok(None));
    let path = scope.name(&spec.path);
    let time = Time(at.time);
    let is_gone = is_free(&spec.path, History::NOW);
    if (is_gone || options.must_have_existed)
        && is_free(&view.workspace.name_at(history, &spec.path, at)?, at)
    {
        let hint = view.where_to_look(&spec.typed, &spec.path, &options.when)?;
        return Err(if is_gone {
            UseError::NeverThere { path, time, hint }
        } else {
            UseError::NotThereThen { path, time, hint }
        }
        .into());
    }
    Ok(vec![spec.path.clone()])
}

fn goal_for_paths(view: View<'_>, paths: &[RelPath], at: Instant) -> Result<Goal> {
    let (mut goal, named) = (Goal::rewind(paths, at), Pattern::literal(paths.to_vec()));
    for target in &mut goal.targets {
        // With both of its names given, a rename is taken back.
        let from = view.workspace.name_at(view.history, &target.path, at)?;
        if !named.matches(&from) {
            target.want = Want::As { from, at };
        }
    }
    Ok(goal)
}

/// The history that a rewind reads, the instant that it goes back to, and the words that name its paths.
fn history_to_rewind(
    workspace: &Workspace,
    options: &RewindOptions,
) -> Result<(History, Instant, Vec<Spec>)> {
    let history = if options.unseen {
        let goal = if options.must_have_existed {
            CatchUp::RecheckedIfBlind
        } else {
            CatchUp::Rescanned
        };
        workspace.client.catch_up(goal, None)?;
        settled_history(workspace)?
    } else {
        settled_history(workspace)?.hiding_unseen()
    };
    // A step that nobody saw names an instant all the same.
    let mut words = options.when.split(['+', ' ']);
    let names_step = !options.unseen && words.any(|word| StepId::parse(word).is_some());
    let whole = names_step.then(|| workspace.history()).transpose()?;
    let specs = workspace.specs(&history, &options.paths)?;
    let paths = Vec::from_iter(named(&specs).map(|spec| spec.path.clone()));
    let resolved =
        workspace.resolve_for(whole.as_ref().unwrap_or(&history), &options.when, &paths)?;
    // Going less far back than was asked for is not for this layer to decide.
    let at = if resolved.is_cut_short {
        history.instants().resolve(&options.when)?
    } else {
        resolved.at
    };
    Ok((history, at, specs))
}

/// What hooks have saved outside the mount since `at`, for a rewind of all of `scope`.
fn saved_outside(view: View<'_>, at: Instant, is_wanted: bool) -> Result<OutsideRestore> {
    let (history, scope) = (view.history, view.scope);
    if scope.top().is_root() {
        return since(history, at, is_wanted);
    }
    let steps = scope.far_reaching_steps(history, at.seq)?;
    of_steps(history, &steps, is_wanted)
}

pub fn prepare_rewind(workspace: &Workspace, options: &RewindOptions) -> Result<Prepared> {
    if let Some(successor) = &workspace.successor {
        return rewind_to_earlier(workspace, successor, options);
    }
    let (history, at, specs) = history_to_rewind(workspace, options)?;
    let (exclusions, mut named): (Vec<_>, _) = specs.into_iter().partition(|it| it.is_exclusion);
    let (scope, mut paths) = (workspace.scope(&history, &[at], options.all)?, Vec::new());
    let view = View::new(workspace, &history, &scope);
    for spec in &mut named {
        spec.follow_link(&history, at);
        paths.extend(named_paths(view, spec, options, at)?);
    }
    let is_whole = named.is_empty() || paths.iter().any(RelPath::is_root);
    let all = options.all || !named.is_empty();
    let (repository, mut checkout) = restored_repository(view, &[at], all)?;
    if options.outside && !checkout.foreign.is_empty() {
        checkout = checkout_after_outside(view, &repository.now, at)?;
    }
    let (mut goal, outside, extent, rest);
    if is_whole {
        check_not_whole_home(workspace, &repository.now, options.all)?;
        let whole = Target::deep(repository.now.clone(), repository.then.clone(), at);
        goal = Goal::partial(vec![whole]);
        outside = saved_outside(view, at, options.outside)?;
        extent = extent_of(workspace, &repository);
        rest = scope.reached_elsewhere(&history, at)?;
    } else {
        goal = goal_for_paths(view, &paths, at)?;
        (outside, extent, rest) = (OutsideRestore::default(), RestoreScope::Paths, None);
    }
    goal.keep_git = options.keep_git;
    goal.times = match () {
        () if options.preserve_times => Times::Preserve,
        () if is_whole && exclusions.is_empty() => Times::Complete,
        () => Times::Fresh,
    };
    let mut doubts = goal.keep_to(&history, &checkout, at)?;
    for path in paths.iter().filter(|_| !is_whole) {
        doubts.extend(history.absence_doubt(path, at)?);
    }
    let mut elsewhere = Vec::new();
    match rest {
        Some(rest) if options.outside => {
            let mut beyond = Goal::rewind(&rest.roots(at.seq), at);
            doubts.extend(beyond.spare(&history, &[scope.tops(), &checkout.own].concat())?);
            goal.targets.extend(beyond.targets);
        }
        Some(rest) => {
            elsewhere = scope.sum_up(&changes::between(&history, at, History::NOW, &rest)?)
        }
        None => {}
    }
    let mut spared = scope.unlisted.clone();
    spared.retain(|unlisted| !paths.iter().any(|path| path.within(unlisted)));
    spared.extend(excluded_paths(&history, &goal, &exclusions, at)?);
    doubts.extend(goal.spare(&history, &spared)?);
    if is_whole {
        paths = vec![repository.now];
    }
    let purpose = Purpose::Rewind {
        time: Time(at.time),
        scope: scope.names(&paths),
        extent,
    };
    let job = job(goal, StepKind::Rewind, &options.command, options.unseen);
    let selection = Selection {
        excluded: vec![Pattern::literal(spared)],
        is_named: !is_whole,
        ..Selection::of(paths)
    };
    let mut prepared = prepare(view, job, outside, purpose)?;
    Asked::since(view, &selection, at)?.name_uncovered(&mut prepared.report)?;
    prepared.report.offers_unseen =
        !options.unseen && workspace.settings()?.baseline != Some(false);
    prepared.add_doubts(doubts);
    (prepared.report.elsewhere, prepared.report.other_worktrees) =
        (elsewhere, branch_names(&checkout));
    if is_whole {
        git_part::add_to_rewind(view, (at, options), &mut prepared)?;
    }
    prepared.needs_confirmation = true;
    Ok(prepared)
}

pub fn prepare_undo(workspace: &Workspace, options: &UndoOptions) -> Result<Prepared> {
    let history = settled_history(workspace)?.hiding_unseen();
    let near = Selection::of([workspace.here().ancestors().last().unwrap_or_default()]);
    let latest = history
        .steps()
        .within(&near, Seq(0))
        .take(8)
        .map(|span| Ok(history.steps().bounds(&span?)?.0))
        .collect::<Result<Vec<_>>>()?;
    let scope = workspace.scope(&history, &latest, options.all)?;
    let view = View::new(workspace, &history, &scope);
    let dir = restored_repository(view, &latest, options.all)?.0.now;
    check_not_whole_home(workspace, &dir, options.all)?;
    let checkout = if options.all {
        Checkout::default()
    } else {
        history.repositories().checkout(&dir, history.base.start)?
    };
    let extent = UndoExtent {
        checkout,
        elsewhere: scope.elsewhere.clone(),
        is_outside_wanted: options.outside,
        unlisted: scope.unlisted.clone(),
    };
    let within = if dir.is_root() {
        String::new()
    } else {
        format!(" in the repository {dir} (--all covers the whole workspace)")
    };
    let choice = if options.is_redo {
        redo(&history, &extent)?.ok_or(UseError::NothingToRedo { within })?
    } else {
        undo(&history, &extent)?.ok_or(UseError::NothingToUndo { within })?
    };
    let (reversed, included) = (choice.reversed, choice.included);
    let (now, then) = (dir.clone(), dir.clone());
    let purpose = Purpose::Undo {
        target: (&choice.step).into(),
        passed_over: choice.passed.iter().map(StepRef::from).collect(),
        appended: scope.names(&choice.appended),
        also_taken_back: included.iter().map(StepRef::from).collect(),
        pushed_commits: choice.pushed.into_iter().map(Into::into).collect(),
        is_redo: options.is_redo,
        extent: extent_of(workspace, &Repository { now, then }),
    };
    let of = choice.step.step.id;
    let selection = Selection::of([dir.clone()]);
    let kind = if options.is_redo {
        StepKind::Redo { of, scope: dir }
    } else {
        StepKind::Undo { of, scope: dir }
    };
    // A rewind that was told to reach outside is taken back in whole.
    let is_command = reversed.step.kind == StepKind::Command;
    let elsewhere = match &scope.elsewhere {
        Some(rest) if is_command && !options.outside && reversed.step.session.is_some() => {
            scope.sum_up(&changes::of_step(&history, &reversed, rest)?)
        }
        _ => Vec::new(),
    };
    let steps = [&included[..], std::slice::from_ref(&reversed)].concat();
    let asked = Asked::of_steps(view, &selection, &steps)?;
    let outside = of_steps(&history, &[reversed], options.outside || !is_command)?;
    let mut job = job(choice.goal, kind, &options.command, false);
    let mut covered = [selection.roots(Seq(0)), extent.checkout.own].concat();
    covered.extend(job.reversal.paths.drain(..).map(|(path, _)| path));
    covered.extend(job.goal.targets.iter().map(|target| target.path.clone()));
    covered.extend((!is_command).then(RelPath::root));
    let ids = steps.iter().map(|span| span.step.id).collect();
    job.reversal = Reversal::of_steps(ids, RelPath::outermost(&covered));
    job.reversal.except.extend(choice.left.keys().cloned());
    let mut prepared = prepare(view, job, outside, purpose)?;
    prepared.add_doubts(choice.left);
    prepared.report.prompts = PromptRef::of_steps(&steps);
    asked.name_uncovered(&mut prepared.report)?;
    if !options.is_redo {
        asked.name_later_effects(&mut prepared.report)?;
    }
    prepared.report.elsewhere = elsewhere;
    git_part::add_to_undo(view, &steps[steps.len() - 1], &mut prepared)?;
    if let Some(dir) = history.steps().only_touches(&steps[steps.len() - 1])? {
        prepared.insist_on_step(dir);
    }
    prepared.needs_confirmation =
        !options.is_redo || !included.is_empty() || !prepared.report.lost_commits.is_empty();
    Ok(prepared)
}
