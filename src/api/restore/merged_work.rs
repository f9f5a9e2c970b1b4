//! The revert of work that was done in another checkout of the project, and merged into this one.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::options::RevertOptions;
use crate::api::report::{PathName, UseError, WorkName, joined};
use crate::api::workspace::{WorkElsewhere, Workspace};
use crate::error::Result;
use crate::history::{History, Selection};
use crate::rewind::revert::{CommitOrigins, ForeignStep, Revert, revert_merged};
use crate::store::{Reversal, StepId, StepSpan, WorkId};
use crate::sys::{RelPath, quoted};

pub(super) struct MergedWork {
    /// The checkout that is changed.
    top: RelPath,
    /// The git directory that it shares with the others.
    repository: PathBuf,
    work: Vec<(WorkName, WorkElsewhere)>,
}

impl MergedWork {
    /// `None` if the steps are to be taken back where they were made.
    pub fn find(
        workspace: &Workspace,
        history: &History,
        options: &RevertOptions,
    ) -> Result<Option<Self>> {
        let names = options.steps.names();
        if names.is_empty() || options.is_roll_back {
            return Ok(None);
        }
        let project = workspace.project(history)?;
        let is_in_part = options.picks.is_some() || options.part.is_some();
        let is_in_place = is_in_part || project.is_in_submodule;
        let reaches_far = options.breadth.all || options.breadth.outside;
        let (mut own, mut work) = (None, Vec::new());
        for &name in names {
            match project.elsewhere((workspace, history), name.0)? {
                // What its hooks have saved here is for `--outside`.
                Some(_) if reaches_far && history.steps().of(name.0).is_ok() => own = Some(name),
                Some(found) if found.history.is_some() && is_in_place => {
                    return Err(only_there(name, &found).into());
                }
                Some(found) if found.history.is_some() || !(is_in_place || reaches_far) => {
                    work.push((name, found))
                }
                _ => own = Some(history.steps().of(name.0).map(|_| name)?),
            }
        }
        if let Some((own, (other, found))) = own.zip(work.first()) {
            let (other, place) = (*other, found.checkout.place().into());
            return Err(UseError::MixedCheckouts { own, other, place }.into());
        }
        Ok((!work.is_empty()).then_some(Self {
            top: project.here.top,
            repository: project.repository,
            work,
        }))
    }

    fn origins(&self, (workspace, history): (&Workspace, &History)) -> Result<CommitOrigins> {
        let reflogs = |keeper: &Workspace, history: &History| {
            let git = keeper.location().relative(&self.repository);
            git.map(|git| history.repositories().reflogs(&git))
                .transpose()
        };
        let all = match reflogs(workspace, history)? {
            Some(all) => all,
            None => match Workspace::open(&self.repository) {
                Ok(keeper) => reflogs(&keeper, &keeper.snapshot()?)?.unwrap_or_default(),
                Err(_) => Vec::new(),
            },
        };
        let [mut here, mut source, mut third] = <[Vec<String>; 3]>::default();
        for (place, reflog) in all {
            match self.work.iter().any(|(_, it)| it.checkout.place() == place) {
                true => source.push(reflog),
                false if place == workspace.place_of(&self.top) => here.push(reflog),
                false => third.push(reflog),
            }
        }
        Ok(CommitOrigins::of(&[here, source, third]))
    }

    /// Oldest first in each checkout.
    fn steps<'a>(&'a self, history: &'a History) -> Vec<ForeignStep<'a>> {
        let (mut steps, mut seen) = (Vec::new(), BTreeSet::new());
        for (_, work) in &self.work {
            let (checkout, history) = (&work.checkout, work.history.as_ref().unwrap_or(history));
            let is_new = |span: &&StepSpan| seen.insert((checkout.place(), span.step.id));
            let top = &checkout.top;
            steps.extend((work.spans.iter().filter(is_new)).map(|span| ForeignStep {
                history,
                top,
                span,
            }));
        }
        steps
    }

    pub fn spans(&self, history: &History) -> Vec<StepSpan> {
        self.steps(history)
            .iter()
            .map(|it| it.span.clone())
            .collect()
    }

    /// For the daemon, which lets an agent revert only its own steps. One of another store is nobody's there.
    pub fn step_ids(&self) -> Vec<StepId> {
        let ids = |work: &WorkElsewhere| match work.history {
            Some(_) => vec![StepId::default()],
            None => work.spans.iter().map(|span| span.step.id).collect(),
        };
        self.work.iter().flat_map(|(_, work)| ids(work)).collect()
    }

    /// It names no steps, since those stand where they were made.
    pub fn reversal(&self, options: &RevertOptions) -> Reversal {
        let spans = self.work.iter().flat_map(|(_, work)| &work.spans);
        let merged = BTreeSet::from_iter(spans.filter_map(|span| span.step.prompt_id()));
        let names_steps =
            |(name, _): &(WorkName, _)| matches!(name.0, WorkId::Step(_) | WorkId::Steps(..));
        let is_part = !options.paths.is_empty() || self.work.iter().any(names_steps);
        Reversal {
            merged: merged.into_iter().collect(),
            partly: Vec::from_iter(is_part.then(RelPath::root)),
            ..Reversal::default()
        }
    }

    pub fn worktrees(&self) -> Vec<PathName> {
        let places = self.work.iter().map(|(_, work)| work.checkout.place());
        BTreeSet::from_iter(places.map(PathName))
            .into_iter()
            .collect()
    }

    /// `None` if none of it has arrived, and it lies within what the command covers all the same.
    pub fn draft(
        &self,
        (workspace, history): (&Workspace, &History),
        selection: &Selection,
        options: &RevertOptions,
    ) -> Result<Option<Revert>> {
        let (steps, is_meant) = (self.steps(history), |path: &RelPath| {
            selection.contains(path)
        });
        let origins = self.origins((workspace, history))?;
        let revert = revert_merged(
            (history, &self.top),
            (&steps, &origins),
            &is_meant,
            options.choices(),
        )?;
        let is_in_reach = |(_, work): &(_, WorkElsewhere)| {
            work.history.is_none() && history.is_live(&work.checkout.top)
        };
        let is_covered = !workspace.keeps_to_repository()? && self.work.iter().all(is_in_reach);
        Ok(match revert {
            None if !is_covered => return Err(self.not_here().into()),
            revert => revert,
        })
    }

    /// Why there is nothing to do.
    pub fn not_here(&self) -> UseError {
        let (names, checkout) = (
            self.work.iter().map(|(name, _)| name),
            &self.work[0].1.checkout,
        );
        let (names, place) = (joined(names, " "), checkout.place());
        let hint = match place.is_dir() {
            true => format!(
                "`overlayctl -C {} revert {names}` takes it back there",
                quoted(&place)
            ),
            false => format!(
                "that is gone, and `overlayctl diff {}` shows what was done",
                self.work[0].0
            ),
        };
        UseError::NotMergedHere {
            names,
            place: place.into(),
            hint,
        }
    }
}

fn only_there(name: WorkName, work: &WorkElsewhere) -> UseError {
    let place = work.checkout.place();
    let (quoted, place) = (quoted(&place), place.into());
    UseError::OnlyThere {
        name,
        place,
        quoted,
    }
}
