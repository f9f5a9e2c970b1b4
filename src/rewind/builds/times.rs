//! Chooses the mtime of a restored file, so that no build keeps a stale output.
//!
//! An input gets a fresh time, which puts it after all that was built from another version. An output
//! gets its old time, which leaves it before the sources that have changed. A file may be both, or
//! its role may not be known. Then the rest of its project shows which of the two is needed.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::roles::{Builds, Role, is_in_package_tree};
use crate::error::Result;
use crate::history::History;
use crate::rewind::goal::{Goal, TargetPaths, Times};
use crate::rewind::plan::Mtime;
use crate::rewind::source::{RestoredFile, TimeRule};
use crate::store::{Instant, PathId, Seq, StepKind};
use crate::sys::RelPath;
use crate::tree::{Node, Split};

pub struct BuildTimes<'a> {
    history: &'a History,
    builds: Builds<'a>,
    scope: TargetPaths<'a>,
    earliest: Instant,
    /// The project of each directory, and what is known of each project.
    projects: RefCell<HashMap<RelPath, RelPath>>,
    surveys: RefCell<HashMap<RelPath, Rc<Survey>>>,
}

/// What has been recorded of a project's files.
#[derive(Debug, Default)]
struct Survey {
    /// The paths that the plan restores, and whether each is gone now. They count in no field below.
    restored: Vec<(RelPath, bool)>,
    /// Whether one of them is an input. That takes long to tell, and few plans ask.
    restores_input: OnceCell<bool>,
    /// The newest mtime of an input.
    newest_input: Option<i128>,
    /// The last record of an output.
    last_output: Seq,
    unknown: Vec<UnknownFile>,
}

#[derive(Debug)]
struct UnknownFile {
    last: Seq,
    mtime: i128,
    /// Its mtime at the goal's instant.
    mtime_then: Option<i128>,
}

impl UnknownFile {
    /// Whether it may have been built while `want`, last seen at `left`, was away or had other bytes.
    fn may_be_built_from(&self, want: &Node, left: Seq, is_rewritten: bool) -> bool {
        self.last > left
            && (is_rewritten || self.mtime_then.is_none_or(|then| then > want.meta.mtime))
    }
}

impl TimeRule for BuildTimes<'_> {
    fn of_file(&self, file: RestoredFile<'_>, times: Times) -> Result<Mtime> {
        let (path, want, is_restored) = (file.path, file.want, file.is_restored);
        let old = want.meta.mtime;
        // Git compares the time of its index with those of the files, to tell which it must read.
        let is_kept = times == Times::Preserve || (times == Times::Complete && path.in_git_dir());
        if is_kept {
            return Ok(Mtime::Exactly(old));
        }
        if !is_restored && file.now.is_some_and(|now| now.meta.mtime == old) {
            return Ok(Mtime::Leave);
        }
        let role = if path.in_git_dir() {
            Role::Input
        } else {
            self.builds.role(self.name_then(path, want))
        };
        // An output that was only touched would look fresh too.
        if !is_restored && !matches!(role, Role::Output { .. }) {
            return Ok(Mtime::Leave);
        }
        let is_rewritten = file.is_rewritten || !is_restored;
        Ok(match self.must_look_new(path, want, &role, is_rewritten)? {
            true if is_restored => Mtime::Fresh(old),
            true => Mtime::Leave,
            false => Mtime::Exactly(old),
        })
    }

    fn of_dir(&self, path: &RelPath, want: &Node, is_filled: bool, times: Times) -> Result<Mtime> {
        let old = match times {
            _ if want.is_implied => None,
            Times::Preserve => Some(self.history.source().mtime_of_dir(want)?),
            _ if is_filled => self.time_of_stale_directory(path, want)?,
            _ => None,
        };
        Ok(old.map_or(Mtime::Leave, Mtime::Exactly))
    }

    fn keeps_times_in(&self, path: &RelPath, dir: &Node, times: Times) -> bool {
        match times {
            Times::Preserve => true,
            Times::Fresh => false,
            Times::Complete => {
                path.in_git_dir() || self.builds.ignores.covers(self.name_then(path, dir), true)
            }
        }
    }

    fn was_built_since(&self, path: &RelPath, want: &Node) -> Result<bool> {
        let step = want.later.first.as_ref().and_then(|it| it.event.step());
        let step = step.filter(|_| self.history.earlier.is_none());
        let left = match step.map_or(Ok(None), |id| self.history.index.step(id))? {
            // A restore builds nothing.
            Some(span) if span.step.kind != StepKind::Command => span.last,
            _ => self.left_at(want),
        };
        self.is_needed_by_others(path, want, left, false)
    }
}

impl<'a> BuildTimes<'a> {
    pub fn new(history: &'a History, goal: &'a Goal) -> Self {
        Self {
            history,
            builds: Builds::new(history, goal.earliest()),
            scope: goal.paths(),
            earliest: goal.earliest(),
            projects: RefCell::default(),
            surveys: RefCell::default(),
        }
    }

    /// The old time of a directory that is a stale target, as with `node_modules: package.json`.
    /// Restoring what is in it would make it look fresh.
    fn time_of_stale_directory(&self, path: &RelPath, want: &Node) -> Result<Option<i128>> {
        if path.in_git_dir() || self.builds.is_regenerable(&want.path.parent()) {
            return Ok(None);
        }
        let Some(Role::Output { sources, .. }) =
            self.builds.role_by_rule(self.name_then(path, want))
        else {
            return Ok(None);
        };
        let old = self.history.source().mtime_of_dir(want)?;
        let is_stale = sources.iter().any(|it| self.is_newer_source(it, old));
        Ok(is_stale.then_some(old))
    }

    /// One that is missing will be newer once it is back.
    fn is_newer_source(&self, source: &RelPath, than: i128) -> bool {
        !matches!(self.history.live_meta(source), Ok(Some(meta)) if meta.mtime <= than)
    }

    fn name_then<'n>(&self, path: &'n RelPath, want: &'n Node) -> &'n RelPath {
        if self.history.earlier.is_some() {
            path
        } else {
            &want.path
        }
    }

    fn must_look_new(
        &self,
        path: &RelPath,
        want: &Node,
        role: &Role,
        is_rewritten: bool,
    ) -> Result<bool> {
        let is_needed = || self.is_needed_by_others(path, want, self.left_at(want), is_rewritten);
        let is_newer = |source| self.is_newer_source(source, want.meta.mtime);
        let is_ignored = || (self.builds.ignores).covers(self.name_then(path, want), false);
        let is_outdated = |by_restored| self.has_newer_input(path, want, is_rewritten, by_restored);
        Ok(match role {
            Role::Input => true,
            // With its own time, it is as if it had never been deleted.
            Role::Tracked if !is_rewritten && self.was_only_deleted(path, want)? => {
                is_needed()? || !is_outdated(false)?
            }
            Role::Tracked => true,
            Role::Output { sources, .. } if sources.iter().any(is_newer) => false,
            Role::Output {
                is_complete: true, ..
            } => is_rewritten || is_needed()?,
            Role::Output { .. } => is_rewritten && is_needed()? && !is_outdated(true)?,
            Role::Unknown if is_needed()? => {
                // If it has both a newer input and a later output, its place and mode decide.
                let is_built = want.meta.mode & 0o100 != 0
                    || self.builds.ignores.covers(&want.path.parent(), true);
                is_in_package_tree(path) || !is_built || !is_outdated(true)?
            }
            Role::Unknown if is_in_package_tree(path) || is_ignored() => {
                is_rewritten && !is_outdated(true)?
            }
            // Inputs that are restored with it keep their order.
            Role::Unknown => !is_outdated(false)?,
        })
    }

    /// Whether no other version has been at the path since `want`.
    fn was_only_deleted(&self, path: &RelPath, want: &Node) -> Result<bool> {
        let last = self.history.index.last_at(path)?;
        Ok(last.is_some_and(|last| last.seq == self.left_at(want)))
    }

    /// The record at which the path stopped being as `want`.
    fn left_at(&self, want: &Node) -> Seq {
        match want.next_record() {
            _ if self.history.earlier.is_some() => Seq(0),
            next => next.unwrap_or(want.at.seq),
        }
    }

    /// Whether something may have been built after the record `left`.
    fn is_needed_by_others(
        &self,
        path: &RelPath,
        want: &Node,
        left: Seq,
        is_rewritten: bool,
    ) -> Result<bool> {
        let project = self.project(path);
        if self.scope.has_all_of(&project) {
            return Ok(false);
        }
        let survey = self.survey(project)?;
        let mut unknown = survey.unknown.iter();
        Ok(survey.last_output > left
            || unknown.any(|file| file.may_be_built_from(want, left, is_rewritten)))
    }

    /// With `by_restored`, an input that the plan restores counts too.
    fn has_newer_input(
        &self,
        path: &RelPath,
        want: &Node,
        is_rewritten: bool,
        by_restored: bool,
    ) -> Result<bool> {
        let (survey, left) = (self.survey(self.project(path))?, self.left_at(want));
        let old = want.meta.mtime;
        let mut unknown = survey.unknown.iter();
        Ok((by_restored && self.restores_input(&survey))
            || survey.newest_input > Some(old)
            || unknown
                .any(|file| file.mtime > old && !file.may_be_built_from(want, left, is_rewritten)))
    }

    fn restores_input(&self, survey: &Survey) -> bool {
        let is_input = |(path, is_gone): &(RelPath, bool)| {
            !(*is_gone && self.is_filled_by_tools(path))
                && matches!(self.history.node(path, self.earliest), Ok(Some(_)))
                && matches!(self.builds.role(path), Role::Input | Role::Tracked)
        };
        *(survey.restores_input).get_or_init(|| survey.restored.iter().any(is_input))
    }

    fn is_filled_by_tools(&self, dir: &RelPath) -> bool {
        self.builds.is_regenerable(dir) || self.builds.ignores.covers(dir, true)
    }

    fn project(&self, path: &RelPath) -> RelPath {
        let mut known = self.projects.borrow_mut();
        let project = known.entry(path.parent());
        project
            .or_insert_with(|| self.history.repositories().project_of(path))
            .clone()
    }

    fn survey(&self, project: RelPath) -> Result<Rc<Survey>> {
        if let Some(known) = self.surveys.borrow().get(&project) {
            return Ok(known.clone());
        }
        let (index, mut survey) = (&self.history.index, Survey::default());
        let mut dirs = Vec::from_iter(index.path_id(&project)?.map(|id| (project.clone(), id)));
        while let Some((dir, id)) = dirs.pop() {
            for (name, id) in index.touched_children(id, Seq(0))? {
                let path = dir.join(&name);
                let now = self.history.live_meta(&path).split()?.ok().flatten();
                match now {
                    _ if name == ".git" => {}
                    None => {
                        self.survey_file(&mut survey, &path, id, None)?;
                        let had_names = !index.touched_children(id, Seq(0))?.is_empty();
                        if had_names && !self.is_filled_by_tools(&path) {
                            dirs.push((path, id));
                        }
                    }
                    Some(now) if !now.is_dir() => {
                        self.survey_file(&mut survey, &path, id, Some(now.mtime))?;
                    }
                    Some(_) if self.is_filled_by_tools(&path) => {
                        self.survey_outputs(&mut survey, &path)?;
                    }
                    Some(_) => dirs.push((path, id)),
                }
            }
        }
        let survey = Rc::new(survey);
        self.surveys.borrow_mut().insert(project, survey.clone());
        Ok(survey)
    }

    /// A tree that tools fill counts as one output, so its size costs nothing.
    fn survey_outputs(&self, survey: &mut Survey, top: &RelPath) -> Result<()> {
        if self.scope.has_all_of(top) {
            return Ok(());
        }
        let index = &self.history.index;
        for step in index.steps_near(top, self.earliest.seq, Seq::END)? {
            let last = index.step(step)?.map(|span| span.last);
            survey.last_output = survey.last_output.max(last.unwrap_or_default());
        }
        Ok(())
    }

    fn survey_file(
        &self,
        survey: &mut Survey,
        path: &RelPath,
        id: PathId,
        mtime: Option<i128>,
    ) -> Result<()> {
        let history: &History = self.history;
        let Some(last) = history.index.last_at_path(id, Seq::END)? else {
            return Ok(());
        };
        let is_restored =
            last.seq > self.earliest.seq && (self.scope.has(path) || self.scope.has_all_of(path));
        let then = || history.node(path, self.earliest).ok().flatten();
        if is_restored {
            survey.restored.push((path.clone(), mtime.is_none()));
        } else if let Some(mtime) = mtime {
            match self.builds.role(path) {
                Role::Input | Role::Tracked => {
                    survey.newest_input = survey.newest_input.max(Some(mtime))
                }
                Role::Output { .. } => survey.last_output = survey.last_output.max(last.seq),
                Role::Unknown => survey.unknown.push(UnknownFile {
                    last: last.seq,
                    mtime,
                    mtime_then: then().map(|node| node.meta.mtime),
                }),
            }
        }
        Ok(())
    }
}
