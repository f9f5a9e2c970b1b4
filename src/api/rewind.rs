//! Prepares a rewind, an undo or a redo.

use std::path::PathBuf;

use super::paths::Repository;
use super::{Prepared, Purpose, RestoreScope, StepRef, Time, UseError, Workspace, names, outside};
use crate::error::Result;
use crate::history::History;
use crate::protocol::Job;
use crate::rewind::undo::{Choice, redo, undo};
use crate::rewind::{Goal, Times, Want};
use crate::store::{Seq, StepKind, USER};
use crate::sys::{RelPath, quoted};

#[derive(Debug, Default, Clone)]
pub struct RewindOptions {
    pub when: String,
    /// The default is the repository that holds the directory, or else the whole workspace.
    pub paths: Vec<PathBuf>,
    pub all: bool,
    pub keep_git: bool,
    pub preserve_times: bool,
    pub outside: bool,
    /// What the log is to call the step.
    pub command: String,
}

#[derive(Debug, Default, Clone)]
pub struct UndoOptions {
    pub is_redo: bool,
    pub all: bool,
    pub outside: bool,
    /// What the log is to call the step.
    pub command: String,
}

impl Workspace {
    fn extent(&self, Repository { now, then }: &Repository) -> RestoreScope {
        if now.is_root() {
            RestoreScope::Workspace(self.place().into())
        } else {
            RestoreScope::Repository(now.into(), (then != now).then(|| then.into()))
        }
    }

    /// The start of history, if `options.when` is an age that reaches further back.
    pub fn rewind_falls_short(&self, options: &RewindOptions) -> Result<Option<Time>> {
        let resolved = self.resolve_for(
            &self.snapshot()?,
            &options.when,
            &self.paths(&options.paths)?,
        )?;
        Ok(resolved.is_cut_short.then_some(Time(resolved.at.time)))
    }

    pub fn prepare_rewind(&self, options: &RewindOptions) -> Result<Prepared> {
        let paths = self.paths(&options.paths)?;
        let history = self.settled_history()?;
        let resolved = self.resolve_for(&history, &options.when, &paths)?;
        // Going less far back than was asked for is not for this layer to decide.
        let at = if resolved.is_cut_short {
            history.resolve(&options.when)?
        } else {
            resolved.at
        };
        let is_whole = paths.is_empty() || paths.iter().any(RelPath::is_root);
        let repository = if paths.is_empty() && !options.all {
            self.repository(&history, &[at])?
        } else {
            Repository::default()
        };

        let mut goal = Goal::rewind(
            if is_whole {
                std::slice::from_ref(&repository.now)
            } else {
                &paths
            },
            at,
        );
        for target in &mut goal.targets {
            let from = if is_whole {
                repository.then.clone()
            } else {
                self.name_at(&history, &target.path, at)?
            };
            // With both of its names given, a rename is taken back.
            if is_whole || !paths.iter().any(|named| from.within(named)) {
                target.want = Want::As { from, at };
            }
        }
        for path in &paths {
            let is_free = |path: &RelPath, at| matches!(history.node(path, at), Ok(None));
            if is_free(path, History::NOW) && is_free(&self.name_at(&history, path, at)?, at) {
                return Err(UseError::NeverThere {
                    path: path.into(),
                    time: Time(at.time),
                    quoted: quoted(path.as_path()),
                }
                .into());
            }
        }
        goal.keep_git = options.keep_git;
        goal.times = match () {
            () if options.preserve_times => Times::Preserve,
            () if is_whole => Times::Complete,
            () => Times::Fresh,
        };

        let purpose = Purpose::Rewind {
            time: Time(at.time),
            scope: if is_whole {
                names([&repository.now])
            } else {
                names(&paths)
            },
            extent: if is_whole {
                self.extent(&repository)
            } else {
                RestoreScope::Paths
            },
        };
        let outside = if is_whole {
            outside::since(&history, at, options.outside)?
        } else {
            outside::OutsideRestore::default()
        };
        let job = Job {
            goal,
            command: options.command.clone(),
            kind: StepKind::Rewind,
            reverts: Vec::new(),
        };
        let mut prepared = self.prepare(&history, job, outside, purpose)?;
        prepared.needs_confirmation = true;
        Ok(prepared)
    }

    pub fn prepare_undo(&self, options: &UndoOptions) -> Result<Prepared> {
        let history = self.settled_history()?;
        let latest = history
            .steps(Seq(0))
            .take(8)
            .map(|span| Ok(history.bounds(&span?)?.0))
            .collect::<Result<Vec<_>>>()?;
        let scope = if options.all {
            RelPath::root()
        } else {
            self.repository(&history, &latest)?.now
        };
        let within = if scope.is_root() {
            String::new()
        } else {
            format!(" in the repository {scope} (--all covers the whole workspace)")
        };
        let Choice {
            step,
            reversed,
            goal,
            passed,
            appended,
            included,
        } = if options.is_redo {
            redo(&history, &scope)?.ok_or(UseError::NothingToRedo { within })?
        } else {
            undo(&history, &scope)?.ok_or(UseError::NothingToUndo { within })?
        };
        let purpose = Purpose::Undo {
            target: (&step).into(),
            passed_over: passed.iter().map(StepRef::from).collect(),
            appended: appended.iter().map(Into::into).collect(),
            also_taken_back: included.iter().map(StepRef::from).collect(),
            is_redo: options.is_redo,
            extent: self.extent(&Repository {
                now: scope.clone(),
                then: scope.clone(),
            }),
        };
        let of = step.step.id;
        let kind = if options.is_redo {
            StepKind::Redo { of, scope }
        } else {
            StepKind::Undo { of, scope }
        };
        // A rewind that was told to reach outside is taken back in whole.
        let is_command = reversed.step.kind == StepKind::Command;
        let is_own_work = is_command && reversed.step.actor == USER;
        let outside = outside::of_steps(&history, &[reversed], options.outside || !is_command)?;
        let mut prepared = self.prepare(
            &history,
            Job {
                goal,
                command: options.command.clone(),
                kind,
                reverts: Vec::new(),
            },
            outside,
            purpose,
        )?;
        prepared.needs_confirmation =
            is_own_work || !included.is_empty() || !prepared.report.lost_commits.is_empty();
        Ok(prepared)
    }
}
