//! Prepares `restore`: named paths, as they were last or at an instant.

use super::earlier::restore_from_earlier;
use super::options::{RestoreOptions, RewindOptions};
use super::outside::OutsideRestore;
use super::prepared::{Prepared, prepare, settled_history};
use super::report::Purpose;
use super::rewind::prepare_rewind;
use super::uncovered::Asked;
use super::undelete::undeletion;
use crate::api::workspace::Workspace;
use crate::baseline::CatchUp;
use crate::error::Result;
use crate::history::{History, Selection};
use crate::protocol::Job;
use crate::store::StepKind;

pub fn prepare_restore(workspace: &Workspace, options: &RestoreOptions) -> Result<Prepared> {
    let RestoreOptions {
        paths,
        from,
        command,
    } = options.clone();
    if let Some(when) = from {
        return prepare_rewind(
            workspace,
            &RewindOptions {
                when,
                paths,
                command,
                must_have_existed: true,
                unseen: true,
                ..RewindOptions::default()
            },
        );
    }
    if let Some(successor) = &workspace.successor {
        return restore_from_earlier(workspace, successor, options);
    }
    workspace.client.catch_up(CatchUp::RecheckedIfBlind, None)?;
    let history = settled_history(workspace)?;
    let scope = workspace.scope(&history, &[], false)?;
    let goal = undeletion(workspace, &history, &scope, &paths)?;
    let purpose = Purpose::Restore {
        scope: scope.names(goal.targets.iter().map(|target| &target.path)),
    };
    let targets = || goal.targets.iter();
    let selection = Selection {
        is_named: true,
        ..Selection::of(targets().map(|target| target.path.clone()))
    };
    let since = targets().map(|target| target.want.at()).min();
    let asked = Asked::since(&history, &scope, &selection, since.unwrap_or(History::NOW))?;
    let job = Job {
        goal,
        command,
        kind: StepKind::Rewind,
        reverts: Vec::new(),
        unseen: true,
    };
    let mut prepared = prepare(
        workspace,
        &history,
        scope.clone(),
        job,
        OutsideRestore::default(),
        purpose,
    )?;
    (asked.with_whole_steps()).name_uncovered(workspace, &mut prepared.report)?;
    prepared.needs_confirmation = prepared.job.goal.targets.len() > paths.len();
    Ok(prepared)
}
