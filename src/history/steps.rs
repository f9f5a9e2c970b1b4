//! Steps: when each was, and which paths it reached.

use std::collections::{BTreeMap, BTreeSet};

use super::error::no_such;
use super::{Logs, Steps};
use crate::error::Result;
use crate::store::{
    Blind, Change, InSession, Instant, Op, Seq, SessionId, StepId, StepKind, StepSpan, WorkId,
};
use crate::sys::{Ino, RelPath};

/// A path that a step changed, with the instants before and after it did.
#[derive(Debug, Clone)]
pub struct Reach {
    pub path: RelPath,
    pub before: Instant,
    pub after: Instant,
    /// A directory came or went, so all below the path is the step's too.
    pub deep: bool,
    /// The inode that its last record there left at the path.
    pub left: Option<Ino>,
}

/// Joins each reach with those at its path, and a deep one with those below it.
pub fn outermost(mut all: Vec<Reach>) -> Vec<Reach> {
    all.sort_by(|one, other| one.path.cmp(&other.path));
    let mut outermost: BTreeMap<RelPath, Reach> = BTreeMap::new();
    for reach in all {
        let covers = |path: &RelPath| matches!(outermost.get(path), Some(it) if it.deep || *path == reach.path);
        let cover = reach.path.ancestors().find(covers);
        match cover.and_then(|above| outermost.get_mut(&above)) {
            Some(cover) => {
                if cover.path == reach.path && cover.after < reach.after {
                    cover.left = reach.left;
                }
                (cover.before, cover.after) =
                    (cover.before.min(reach.before), cover.after.max(reach.after));
                cover.deep |= reach.deep;
            }
            None => _ = outermost.insert(reach.path.clone(), reach),
        }
    }
    outermost.into_values().collect()
}

/// Whether a hook saved the file, ahead of a change that did not pass the mount.
pub(super) fn is_saved_by_hook(change: &Change) -> bool {
    change.op == Op::Data && change.ctime_after == change.meta.ctime && change.saves_whole_file()
}

impl<'a> Steps<'a> {
    /// The steps that ended after `since`, the one that ended last first.
    pub fn since(self, since: Seq) -> impl Iterator<Item = Result<StepSpan>> {
        let mut before = Some(Seq::END);
        let since = since.max(self.history.base.start.seq);
        std::iter::from_fn(move || {
            let next = self.index.step_ending_before(before.take()?).transpose();
            let next = next.filter(|span| !matches!(span, Ok(span) if span.last <= since))?;
            before = next.as_ref().ok().map(|span| span.last);
            Some(next)
        })
    }

    pub fn get(self, id: StepId) -> Result<StepSpan> {
        Ok(self.of(WorkId::Step(id))?.remove(0))
    }

    /// The steps that an id names, in the order in which they began. There is at least one.
    pub fn of(self, id: WorkId) -> Result<Vec<StepSpan>> {
        let mut spans = self.all_of(id)?;
        if spans.is_empty() {
            return Err(no_such(id));
        }
        spans.sort_by_key(|span| span.first);
        Ok(spans)
    }

    /// The same in no order, and with none for what has changed nothing.
    pub fn all_of(self, id: WorkId) -> Result<Vec<StepSpan>> {
        let mut spans = match id {
            WorkId::Step(step) => self.with_entries(vec![step]),
            WorkId::Prompt(prompt) => self.with_entries(self.index.steps_of_prompt(prompt)?),
            WorkId::Session(session) => self.with_entries(self.index.steps_of_session(session)?),
            WorkId::Prompts(from, to) => self.of_prompts(from, to),
            WorkId::Steps(from, to) => self.of_steps(from, to),
        }?;
        spans.retain(|span| span.last > self.history.base.start.seq);
        // What its servers have logged is no part of a prompt.
        let logs = Logs::new(self.history);
        spans.retain(|span| id == WorkId::Step(span.step.id) || !logs.is_output(span));
        Ok(spans)
    }

    /// Whether some of the work that an id names lies before the start of history.
    pub fn has_expired_part(self, id: WorkId) -> bool {
        let expired = &self.history.base.expired;
        let has = |is_part: &dyn Fn(InSession) -> bool| {
            expired.iter().filter_map(|it| it.session).any(is_part)
        };
        match id {
            WorkId::Step(step) | WorkId::Steps(step, _) => expired.iter().any(|it| it.id == step),
            WorkId::Prompt(prompt) | WorkId::Prompts(prompt, _) => {
                has(&|it| it.prompt == Some(prompt))
            }
            WorkId::Session(session) => has(&|it| it.id == session),
        }
    }

    /// The sessions whose commands have changed `path` before `before`.
    pub fn sessions_at(self, path: &RelPath, before: Seq) -> Result<BTreeSet<SessionId>> {
        let mut sessions = BTreeSet::new();
        if let Some(path) = self.index.path_id(path)? {
            for id in self.index.steps_at(path, Seq(0), before.previous())? {
                sessions.extend(self.index.step(id)?.and_then(|span| span.step.session_id()));
            }
        }
        Ok(sessions)
    }

    /// The instants just before and just after all the steps that an id names.
    pub fn bounds_of(self, id: WorkId) -> Result<(Instant, Instant)> {
        if let WorkId::Prompt(prompt) | WorkId::Prompts(prompt, _) = id
            && self.all_of(id)?.is_empty()
        {
            return self.prompt(prompt).map(|prompt| (prompt.at, prompt.at));
        }
        let spans = self.of(id)?;
        let last = spans.iter().map(|span| span.last).max().unwrap_or_default();
        let first = self.beginning_of(&spans[0])?;
        self.bounds(&StepSpan {
            first,
            last,
            ..spans[0].clone()
        })
    }

    /// A step's first entry, or the marker that is left of it if it has expired.
    fn beginning_of(self, span: &StepSpan) -> Result<Seq> {
        let marker = self.history.markers()?.first.get(&span.step.id);
        Ok(marker.map_or(span.first, |&marker| marker.min(span.first)))
    }

    /// When a step was begun, which may be well before its first change. The present, if that is not known.
    pub fn announcement_of(self, id: StepId) -> Result<Instant> {
        self.index
            .step_description(id)?
            .map_or_else(|| self.history.latest(), |entry| Ok(entry.instant()))
    }

    /// The instants just before and just after a step.
    pub fn bounds(self, span: &StepSpan) -> Result<(Instant, Instant)> {
        let (start, first) = (self.history.base.start, self.index.entry(span.first)?);
        let before = first.map(|entry| entry.just_before());
        let before = before.filter(|it| it.seq >= start.seq).unwrap_or(start);
        let last = self.index.entry(span.last)?;
        Ok((before, last.map_or(before, |entry| entry.instant())))
    }

    /// The directory that a merge has touched, if that is all it did. A merge that only settles conflicts
    /// does so to be a step, and so do its undo and redo.
    pub fn only_touches(self, span: &StepSpan) -> Result<Option<RelPath>> {
        let kind = &span.step.kind;
        let may = matches!(
            kind,
            StepKind::Merge | StepKind::Undo { .. } | StepKind::Redo { .. }
        );
        if !may || span.first != span.last {
            return Ok(None);
        }
        let entry = self.index.entry(span.first)?;
        let change = entry.as_ref().and_then(|entry| entry.change());
        let touch = change.filter(|it| it.op == Op::Attr && it.meta.is_dir() && !it.alters());
        Ok(touch.map(|it| it.path.clone()))
    }

    /// Whether some of the step's own changes did not pass the mount.
    pub fn works_unseen(self, span: &StepSpan) -> Result<bool> {
        let mut found = false;
        self.index.of_step(span, |entry| {
            let is_unseen =
                |it: &Change| is_saved_by_hook(it) || it.op == Op::Blind(Blind::Beneath);
            found |= entry.change().is_some_and(is_unseen);
            Ok(())
        })?;
        Ok(found)
    }

    /// The outermost paths that the step changed within `scope`.
    pub fn reach(self, span: &StepSpan, scope: &[RelPath]) -> Result<Vec<Reach>> {
        self.reach_where(span, scope, |_, _| true)
    }

    /// The same for the changes that `counts`, given whether all below their path changed with it.
    pub(super) fn reach_where(
        self,
        span: &StepSpan,
        scope: &[RelPath],
        counts: impl Fn(&Change, bool) -> bool,
    ) -> Result<Vec<Reach>> {
        // Where steps overlap, each path has its own instants, which leave out the others' work.
        let is_alone = !self.index.is_interleaved(span)?;
        let shared = is_alone.then(|| self.bounds(span)).transpose()?;
        let start = self.history.base.start.seq;
        let mut reached: BTreeMap<RelPath, Reach> = BTreeMap::new();
        self.index.of_step_near(span, scope, |entry| {
            let Some(change) = entry.change().filter(|_| entry.seq > start) else {
                return Ok(());
            };
            let deep = change.meta.is_dir() && change.op.changes_name();
            if !counts(change, deep) {
                return Ok(());
            }
            let (before, after) = shared.unwrap_or((entry.just_before(), entry.instant()));
            let narrowed = |within: &RelPath| {
                if change.path.within(within) {
                    Some(change.path.clone())
                } else {
                    (deep && within.within(&change.path)).then(|| within.clone())
                }
            };
            let stays = !change.op.is_departure()
                && !matches!(change.op, Op::Blind(_))
                && !is_saved_by_hook(change);
            for path in scope.iter().filter_map(narrowed) {
                let left = (stays && path == change.path).then_some(change.meta.ino);
                let reach = reached.entry(path.clone()).or_insert(Reach {
                    path,
                    before,
                    after,
                    deep,
                    left,
                });
                (reach.after, reach.deep, reach.left) = (after, reach.deep || deep, left);
            }
            Ok(())
        })?;
        Ok(outermost(reached.into_values().collect()))
    }
}
