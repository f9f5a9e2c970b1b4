//! Chooses the step that `undo` takes back, and the one that `redo` puts back.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::slice::from_ref;

use super::commits::Commit;
use super::revert::{is_only_exchange, keep_remotes};
use super::{Doubts, Goal, Target, Want};
use crate::changes::{Difference, PathChange, sample};
use crate::error::Result;
use crate::history::{Checkout, History, Ignores, Logs, Reach, Selection};
use crate::store::{Event, Seq, StepId, StepKind, StepSpan};
use crate::sys::RelPath;
use crate::tree::{Doubt, Lookup, Node, Split};

/// A step to act on, and the later ones that were passed over to reach it.
#[derive(Debug)]
pub struct UndoChoice {
    pub step: StepSpan,
    /// The step whose paths go back: the same, or for a redo, the undo.
    pub reversed: StepSpan,
    pub goal: Goal,
    pub passed: Vec<StepSpan>,
    /// The ignored files that the passed steps appended to. They stay as they are.
    pub appended: BTreeSet<RelPath>,
    /// Later steps that appended to a file which must go back, so that their bytes go too.
    pub included: Vec<StepSpan>,
    /// The commits of `reversed` that a remote has.
    pub pushed: Vec<Commit>,
    /// What the goal leaves out.
    pub left: Doubts,
}

/// The steps that have been passed over, each with the ignored files that it appended to.
#[derive(Default)]
struct PassedOver {
    steps: Vec<(StepSpan, Vec<RelPath>)>,
    growing: BTreeSet<RelPath>,
}

impl PassedOver {
    fn add(&mut self, span: StepSpan, appended: Vec<RelPath>) {
        self.growing.extend(appended.iter().cloned());
        self.steps.push((span, appended));
    }

    /// Takes `reversed` back, but for the growing files that it only made or appended to itself.
    fn choose(
        mut self,
        history: &History,
        step: StepSpan,
        reversed: StepSpan,
        scope: &StepScope<'_>,
    ) -> Result<UndoChoice> {
        let mut goal = before(history, &reversed, scope)?;
        let pushed = keep_remotes(history, &reversed, &mut goal)?;
        let ignores = Ignores::new(history, history.steps().bounds(&reversed)?.0);
        for path in &self.growing {
            let reach = history.steps().reach(&reversed, from_ref(path))?;
            let (changes, _) = sample(history, reach, 2)?;
            if let [change] = &changes[..]
                && (change.difference == Difference::Added
                    || grows_ignored_file(history, &ignores, change)?)
            {
                goal.targets.retain(|target| target.path != *path);
            }
        }
        let mut left = changed_unseen_since(history, &reversed, &goal)?;
        if !left.is_empty() {
            let paths = Vec::from_iter(left.keys().cloned());
            left.extend(goal.spare(history, &paths)?);
        }
        let goes_back = |path: &RelPath| goal.targets.iter().any(|target| target.covers(path));
        self.growing.retain(|path| !goes_back(path));
        let (passed, included): (Vec<_>, Vec<_>) = self
            .steps
            .into_iter()
            .partition(|(_, paths)| paths.iter().all(|path| self.growing.contains(path)));
        let spans = |steps: Vec<(StepSpan, _)>| steps.into_iter().map(|(span, _)| span).collect();
        Ok(UndoChoice {
            step,
            reversed,
            goal,
            passed: spans(passed),
            appended: self.growing,
            included: spans(included),
            pushed,
            left,
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Significance {
    Nothing,
    /// It only refreshed git's index, wrote caches or appended to these ignored files.
    Incidental(Vec<RelPath>),
    Real,
}

/// The directory that an undo keeps to, as it is called now, and before and after one step.
struct StepScope<'a> {
    extent: &'a UndoExtent,
    now: RelPath,
    before: RelPath,
    after: RelPath,
}

/// What an undo covers.
#[derive(Debug, Default)]
pub struct UndoExtent {
    pub checkout: Checkout,
    /// The rest of the workspace, and whether what its agents did there is taken back.
    pub elsewhere: Option<Selection>,
    pub is_outside_wanted: bool,
    /// What is taken back only if it is named.
    pub unlisted: Vec<RelPath>,
}

impl UndoExtent {
    fn selection(&self, history: &History) -> Result<Selection> {
        let paths = [&self.checkout.own, from_ref(&self.checkout.dir)].concat();
        let mut selection = Selection::default();
        selection.included[0].names = history.renames().former_names(&paths, Seq(0))?;
        Ok(selection)
    }

    fn spared(&self) -> Vec<RelPath> {
        [self.checkout.spared(), self.unlisted.clone()].concat()
    }
}

impl<'a> StepScope<'a> {
    fn during(history: &History, extent: &'a UndoExtent, span: &StepSpan) -> Result<Self> {
        let now = &extent.checkout.dir;
        let name_at = |seq| history.renames().directory_origin(now, seq);
        Ok(Self {
            extent,
            now: now.clone(),
            before: name_at(span.first.previous())?,
            after: name_at(span.last)?,
        })
    }

    /// Whether the step is a restore that was run in this checkout, and not in a worktree inside it.
    fn is_restore_from_here(&self, span: &StepSpan) -> bool {
        let foreign = &self.extent.checkout.foreign;
        let is_here = |dir: &RelPath| dir.within(&self.after) && !dir.within_any(foreign);
        span.step.kind != StepKind::Command && span.step.directory.as_ref().is_some_and(is_here)
    }

    /// Where the step's changes are not this checkout's. A worktree that a restore brought back is
    /// that restore's work.
    fn spared(&self, history: &History, span: &StepSpan) -> Result<Vec<RelPath>> {
        let mut spared = self.extent.spared();
        if self.is_restore_from_here(span) {
            spared.clear();
        } else if span.step.kind != StepKind::Command && span.step.directory.is_none() {
            let before = history.steps().bounds(span)?.0;
            spared.retain(|path| !matches!(history.node(path, before), Ok(None)));
        }
        Ok(spared)
    }

    /// What the step did beyond the directory and is taken back with it. A restore goes back whole.
    fn reach_beyond(&self, history: &History, span: &StepSpan) -> Result<Vec<Reach>> {
        let mut reach = history.steps().reach(span, &self.extent.checkout.own)?;
        if self.is_restore_from_here(span) {
            let all = history.steps().reach(span, &[RelPath::root()])?.into_iter();
            reach.extend(
                all.filter(|it| !it.path.within(&self.before) && !it.path.within(&self.after)),
            );
        } else if let Some(elsewhere) = &self.extent.elsewhere
            && span.step.session.is_some()
            && self.extent.is_outside_wanted
        {
            reach.extend(history.steps().reach_in(span, elsewhere)?);
        }
        Ok(reach)
    }

    /// Whether the path only came along when the directory itself was renamed.
    fn only_carries(&self, change: &PathChange) -> bool {
        let carried = |old: &Node| old.path.rebased(&self.before, &self.after);
        change.difference == Difference::Renamed { modified: false }
            && change.before.as_ref().and_then(carried).as_ref() == Some(&change.path)
    }
}

/// Whether a change only added to the end of a file that git ignores, as to a log.
pub(super) fn grows_ignored_file(
    history: &History,
    ignores: &Ignores<'_>,
    change: &PathChange,
) -> Result<bool> {
    let Some((before, after)) = change.before.as_ref().zip(change.after.as_ref()) else {
        return Ok(false);
    };
    let (old, new) = (&before.meta, &after.meta);
    let grows = old.is_file()
        && old.same_inode(new)
        && old.size < new.size
        && old.mode == new.mode
        && before.path == after.path;
    Ok(grows
        && ignores.covers(&change.path, false)
        && (Logs::new(history).begins_output(Some(before), Some(after))?
            || history.keeps_bytes(before, after).split()? == Ok(true)))
}

/// Making one of the `growing` files is no more than appending to it: a server has begun its log.
fn significance(
    history: &History,
    span: &StepSpan,
    scope: &StepScope<'_>,
    growing: &BTreeSet<RelPath>,
) -> Result<Significance> {
    // Most steps show what they are in their first few changes.
    const FEW: usize = 64;
    if let Some(log) = span.step.log.as_ref().filter(|it| it.within(&scope.after))
        && Logs::new(history).is_output(span)
    {
        return Ok(Significance::Incidental(vec![log.clone()]));
    }
    if let Some(dir) = history.steps().only_touches(span)?
        && dir.within(&scope.after)
        && !dir.within_any(&scope.extent.spared())
    {
        return Ok(Significance::Real);
    }
    let (mut caches, mut restored_outside) = (HashSet::new(), false);
    history.index.of_step(span, |entry| {
        restored_outside |=
            span.step.kind != StepKind::Command && matches!(entry.event, Event::Outside(_));
        let cache = entry.change().filter(|it| it.class.is_regenerable());
        caches.extend(cache.map(|change| change.path.clone()));
        Ok(())
    })?;
    let (beyond, _) = sample(history, scope.reach_beyond(history, span)?, FEW)?;
    if restored_outside || beyond.iter().any(|change| !change.refreshes_index(history)) {
        return Ok(Significance::Real);
    }
    let spared = scope.spared(history, span)?;
    let is_spared = |change: &PathChange| {
        spared
            .iter()
            .any(|path| change.path.within(path) || (change.is_dir() && path.within(&change.path)))
    };
    let ignores = Ignores::new(history, history.steps().bounds(span)?.0);
    // Half of a list pairs no renames, and a directory that was renamed is all renames.
    let limits = if scope.before == scope.after {
        &[FEW, usize::MAX][..]
    } else {
        &[usize::MAX]
    };
    for &limit in limits {
        let names = [scope.before.clone(), scope.after.clone()];
        let (mut changes, is_partial) =
            sample(history, history.steps().reach(span, &names)?, limit)?;
        changes.retain(|change| !scope.only_carries(change) && !is_spared(change));
        let mut appended = Vec::new();
        for change in &changes {
            if span.step.kind != StepKind::Command {
                return Ok(Significance::Real);
            }
            let writes_cache = change.difference != Difference::Deleted
                && change.paths().all(|path| caches.contains(path));
            if writes_cache || change.refreshes_index(history) {
                continue;
            }
            let begins_log =
                change.difference == Difference::Added && growing.contains(&change.path);
            if !begins_log && !grows_ignored_file(history, &ignores, change)? {
                return Ok(Significance::Real);
            }
            appended.push(change.path.clone());
        }
        if !is_partial {
            return Ok(if changes.is_empty() {
                Significance::Nothing
            } else {
                Significance::Incidental(appended)
            });
        }
    }
    Ok(Significance::Incidental(Vec::new()))
}

/// The ignored files that a step appended to, if `undo` would pass over it.
pub fn appended_if_incidental(history: &History, step: StepId) -> Result<Option<Vec<RelPath>>> {
    let Some(span) = &history.index.step(step)? else {
        return Ok(None);
    };
    let everything = UndoExtent::default();
    let scope = StepScope::during(history, &everything, span)?;
    let significance = significance(history, span, &scope, &BTreeSet::new())?;
    Ok(match significance {
        Significance::Nothing => Some(Vec::new()),
        Significance::Incidental(appended) => Some(appended),
        Significance::Real => None,
    })
}

/// The paths of a step as they were before it, in the directory under its present name.
fn before(history: &History, span: &StepSpan, scope: &StepScope<'_>) -> Result<Goal> {
    let target = |path: RelPath, at, deep| {
        Some(Target {
            path: path.rebased(&scope.before, &scope.now)?,
            want: Want::As { from: path, at },
            deep,
        })
    };
    if scope.before != scope.after {
        let whole = target(scope.before.clone(), history.steps().bounds(span)?.0, true);
        return Ok(Goal::partial(Vec::from_iter(whole)));
    }
    let steps = history.steps();
    let inside = steps
        .reach_through_links(span, from_ref(&scope.before), &[span.step.id].into())?
        .into_iter();
    let beyond = scope.reach_beyond(history, span)?.into_iter();
    let targets = inside
        .filter_map(|it| target(it.path, it.before, it.deep))
        .chain(beyond.map(|it| Target::as_it_was(it.path, it.before, it.deep)));
    let mut goal = Goal::partial(targets.collect());
    if span.step.kind == StepKind::Command {
        goal.spare(history, &scope.extent.spared())?;
    }
    Ok(goal)
}

/// The files in the goal that somebody has changed after the step, without passing the mount. That is
/// later work, although `undo` finds no step for it.
fn changed_unseen_since(history: &History, span: &StepSpan, goal: &Goal) -> Result<Doubts> {
    let ended = history.steps().bounds(span)?.1;
    if !history.has_gap_after(ended) || history.steps().works_unseen(span)? {
        return Ok(Doubts::new());
    }
    let (mut files, mut doubts, mut lookup) = (Vec::new(), Doubts::new(), Lookup::default());
    for target in &goal.targets {
        if let Ok(Some(top)) = history.files().node(&target.path).split()?
            && (target.deep || !top.is_dir())
        {
            let note = &mut |it: &Node| files.extend((!it.is_dir()).then(|| it.path.clone()));
            history.files().scan(top, note)?;
        }
    }
    for path in files {
        let then = lookup.node(&history.at(ended), &path, ended).split()?;
        if let Err(doubt @ (Doubt::Gap(_) | Doubt::Unseen)) = then {
            doubts.insert(path, doubt);
        }
    }
    Ok(doubts)
}

/// Tracks, while going back through the steps, which are undone at present.
#[derive(Default)]
struct Undone(HashMap<StepId, bool>);

impl Undone {
    /// Returns false for an ordinary step.
    fn note(&mut self, span: &StepSpan, here: &StepScope<'_>) -> bool {
        let (StepKind::Undo { of, scope } | StepKind::Redo { of, scope }) = &span.step.kind else {
            return false;
        };
        if here.after.within(scope) {
            let is_undo = matches!(span.step.kind, StepKind::Undo { .. });
            self.0.entry(*of).or_insert(is_undo);
        }
        true
    }

    fn has(&self, id: StepId) -> bool {
        self.0.get(&id) == Some(&true)
    }
}

pub fn undo(history: &History, extent: &UndoExtent) -> Result<Option<UndoChoice>> {
    let (mut undone, mut passed) = (Undone::default(), PassedOver::default());
    let selection = extent.selection(history)?;
    for span in history.steps().within(&selection, Seq(0)) {
        let span = span?;
        let scope = &StepScope::during(history, extent, &span)?;
        if undone.note(&span, scope) || undone.has(span.step.id) {
            continue;
        }
        match significance(history, &span, scope, &passed.growing)? {
            Significance::Nothing => {}
            Significance::Incidental(appended) => passed.add(span, appended),
            Significance::Real if is_only_exchange(history, &span)? => passed.add(span, Vec::new()),
            Significance::Real => {
                return passed.choose(history, span.clone(), span, scope).map(Some);
            }
        }
    }
    Ok(None)
}

/// The latest undo that still holds, unless real work has been done since.
pub fn redo(history: &History, extent: &UndoExtent) -> Result<Option<UndoChoice>> {
    let (mut undone, mut passed) = (Undone::default(), PassedOver::default());
    let selection = extent.selection(history)?;
    for span in history.steps().within(&selection, Seq(0)) {
        let span = span?;
        let scope = &StepScope::during(history, extent, &span)?;
        if let StepKind::Undo { of, .. } = span.step.kind
            && !undone.0.contains_key(&of)
            && significance(history, &span, scope, &passed.growing)? == Significance::Real
        {
            let step = history.steps().get(of)?;
            return passed.choose(history, step, span, scope).map(Some);
        }
        if undone.note(&span, scope) {
            continue;
        }
        match significance(history, &span, scope, &passed.growing)? {
            Significance::Nothing => {}
            Significance::Incidental(appended) => passed.add(span, appended),
            Significance::Real if is_only_exchange(history, &span)? => passed.add(span, Vec::new()),
            Significance::Real => break,
        }
    }
    Ok(None)
}
