use serde_json::json;

use super::restore::{Flags, Restore, own_command};
use super::{Context, Exit};
use crate::daemon::Job;
use crate::error::{Error, Result};
use crate::rewind::undo::{Choice, redo, undo};
use crate::store::{Seq, StepKind, StepSpan};
use crate::sys::{RelPath, escape};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Cover the whole workspace, even from inside one of its repositories
    #[arg(long)]
    all: bool,
    /// Also put back what was saved outside the mount before the step
    #[arg(long)]
    outside: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Back,
    Forward,
}

/// A step in a few words.
pub fn label(span: &StepSpan) -> String {
    let command = escape(&span.step.command);
    let short = command.char_indices().nth(60).map_or(command.clone(), |(at, _)| format!("{}…", &command[..at]));
    format!("{} ({short})", span.step.id)
}

pub fn run(context: &Context, args: Args, direction: Direction) -> Result<Exit> {
    let session = context.session()?;
    let _turn = session.rewind_turn()?;
    session.flush_mappings();
    let history = session.history()?;
    let latest = history.steps(Seq(0)).take(8).map(|span| Ok(history.bounds(&span?)?.0)).collect::<Result<Vec<_>>>()?;
    let scope = if args.all { RelPath::root() } else { context.repository(&session, &history, &latest) };
    let within =
        if scope.is_root() { String::new() } else { format!(" in {}", super::rewind::scope_name(&session, &scope)) };
    let (choice, verb, none) = match direction {
        Direction::Back => (undo(&history, &scope)?, ["Undo", "Undid"], "there is no step to undo"),
        Direction::Forward => (
            redo(&history, &scope)?,
            ["Redo", "Redid"],
            "there is no undo to take back, or something has changed since",
        ),
    };
    let Choice { step, reversed, goal, passed } = choice.ok_or_else(|| {
        Error::refused(
            format!("{none}{within}"),
            "`overlayctl log` lists the steps, and `overlayctl rewind STEP` goes to just before one",
        )
    })?;
    let of = step.step.id;
    let kind = if direction == Direction::Back { StepKind::Undo { of, scope } } else { StepKind::Redo { of, scope } };
    let remarks = passed
        .iter()
        .map(|span| format!("Passed over {}, which only refreshed git's index or wrote caches.", label(span)))
        .collect();
    let fields = json!({ "target": of.to_string(), "passed_over": passed.iter().map(|span| span.step.id.to_string()).collect::<Vec<_>>() });
    let job = Job { goal, command: own_command(), kind, reverts: Vec::new() };
    // It is small, and taken back as easily as it is done.
    let flags = Flags { yes: true, ..args.flags };
    // A rewind that was told to reach outside is taken back in whole.
    let is_wanted = args.outside || reversed.step.kind != StepKind::Command;
    let outside = super::outside::of_steps(&history, &[reversed], is_wanted)?;
    let restore = Restore {
        outside,
        context,
        session: &session,
        job,
        flags,
        verb,
        object: format!("{}{within}", label(&step)),
        fields,
        remarks,
    };
    Ok(restore.run(history)?.0)
}
