//! Prepares `restore`: named paths, as they were last or at an instant.

use super::earlier::restore_from_earlier;
use super::options::{RestoreOptions, RewindOptions};
use super::outside::OutsideRestore;
use super::prepared::{Prepared, job, prepare, settled_history};
use super::report::Purpose;
use super::rewind::prepare_rewind;
use super::uncovered::Asked;
use super::undelete::{settle_for_older, undeletion};
use crate::api::workspace::{View, Workspace};
use crate::baseline::CatchUp;
use crate::error::Result;
use crate::history::Selection;
use crate::store::StepKind;

pub fn prepare_restore(workspace: &Workspace, options: &RestoreOptions) -> Result<Prepared> {
    let RestoreOptions { paths, command, .. } = options;
    if let Some(when) = &options.from {
        let options = RewindOptions {
            when: when.clone(),
            paths: paths.clone(),
            command: command.clone(),
            must_have_existed: true,
            unseen: true,
            ..RewindOptions::default()
        };
        return prepare_rewind(workspace, &options);
    }
    if let Some(successor) = &workspace.successor {
        return restore_from_earlier(workspace, successor, options);
    }
    workspace.client.catch_up(CatchUp::RecheckedIfBlind, None)?;
    let history = settled_history(workspace)?;
    let scope = workspace.scope(&history, &[], false)?;
    let view = View::new(workspace, &history, &scope);
    let mut goal = undeletion(view, paths)?;
    let older = settle_for_older(&history, &mut goal)?;
    let targets = || goal.targets.iter().map(|target| &target.path);
    let purpose = Purpose::Restore {
        scope: scope.names(targets()),
    };
    let selection = Selection {
        is_named: true,
        ..Selection::of(targets().cloned())
    };
    let asked = Asked::since(view, &selection, goal.earliest())?;
    let job = job(goal, StepKind::Rewind, command, true);
    let mut prepared = prepare(view, job, OutsideRestore::default(), purpose)?;
    (asked.with_whole_steps()).name_uncovered(&mut prepared.report)?;
    prepared.add_doubts(older);
    prepared.needs_confirmation = prepared.job.goal.targets.len() > paths.len();
    Ok(prepared)
}
