//! What `rewind`, `undo`, `redo` and `revert` share: show the plan, ask, apply, report.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::output::{self, Colour, count, json_rel, paint};
use super::{Context, Exit};
use crate::daemon::{Job, Session};
use crate::error::{Error, Result};
use crate::history::{Doubt, History};
use crate::rewind::review::{Cautions, cautions};
use crate::rewind::{self, Outcome, Round, Verb};
use crate::store::StepId;
use crate::sys::{RelPath, escape};

#[derive(Debug, Default, Clone, Copy, clap::Args)]
pub struct Flags {
    /// Show what would change, and change nothing
    #[arg(long, short = 'n')]
    pub dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

pub struct Restore<'a> {
    pub context: &'a Context,
    pub session: &'a Session,
    pub job: Job,
    pub flags: Flags,
    /// The verb, before and after: "Rewind" and "Rewound".
    pub verb: [&'a str; 2],
    /// What the verb applies to.
    pub object: String,
    /// The command's own JSON fields.
    pub fields: Value,
    /// Lines to show along with the plan.
    pub remarks: Vec<String>,
    pub outside: super::outside::Outside,
}

/// The command line as it was typed, for the log.
pub fn own_command() -> String {
    std::iter::once("overlayctl".into())
        .chain(std::env::args_os().skip(1).map(output::quoted))
        .collect::<Vec<String>>()
        .join(" ")
}

fn word(verb: &Verb) -> (&'static str, Colour) {
    match verb {
        Verb::Create => ("create", Colour::Green),
        Verb::Remove => ("remove", Colour::Red),
        Verb::Modify => ("modify", Colour::Yellow),
        Verb::Move { .. } => ("move", Colour::Cyan),
        Verb::Attributes => ("attributes", Colour::Dim),
    }
}

fn tally(changes: &BTreeMap<RelPath, Verb>) -> String {
    let kinds = [
        ("create", "created"),
        ("modify", "modified"),
        ("move", "moved"),
        ("remove", "removed"),
        ("attributes", "with other attributes"),
    ];
    let counts =
        kinds.iter().map(|(kind, label)| (changes.values().filter(|verb| word(verb).0 == *kind).count(), label));
    counts
        .filter(|(number, _)| *number > 0)
        .map(|(number, label)| format!("{} {label}", indicatif::HumanCount(number as u64)))
        .collect::<Vec<_>>()
        .join(", ")
}

/// For a person, all of a `.git` is one line.
fn lines(changes: &BTreeMap<RelPath, Verb>, fold: bool) -> Vec<String> {
    let mut in_git: BTreeMap<RelPath, usize> = BTreeMap::new();
    let mut lines = Vec::new();
    for (path, verb) in changes {
        if let Some(git) = path.ancestors().filter(|above| fold && above.name() == ".git").last() {
            *in_git.entry(git).or_default() += 1;
            continue;
        }
        let ((label, colour), from) =
            (word(verb), if let Verb::Move { from } = verb { format!("{from} -> ") } else { String::new() });
        lines.push(format!("{} {from}{path}", paint(colour, format_args!("{label:10}"))));
    }
    in_git
        .iter()
        .map(|(git, number)| {
            format!("{} {git}/ ({})", paint(Colour::Dim, format_args!("{:10}", "restore")), count(*number, "path"))
        })
        .chain(lines)
        .collect()
}

pub fn left_json(left: &BTreeMap<RelPath, Doubt>) -> Value {
    left.iter().map(|(path, doubt)| json!({ "path": json_rel(path), "reason": doubt.to_string() })).collect()
}

pub fn print_left(left: &BTreeMap<RelPath, Doubt>, skipped: &[RelPath]) {
    if !skipped.is_empty() {
        println!("Left alone by a skip rule:");
        output::list(skipped.iter().map(ToString::to_string), output::most_listed());
    }
    if !left.is_empty() {
        println!("{}", paint(Colour::Red, format_args!("History cannot restore {}:", count(left.len(), "path"))));
        output::list(left.iter().map(|(path, doubt)| format!("{path}: {doubt}")), output::most_listed());
    }
}

impl Restore<'_> {
    /// The caller has the session's `rewind_turn`.
    pub fn run(mut self, history: History) -> Result<(Exit, Option<StepId>)> {
        let plan = rewind::plan(&history, &self.job.goal, &Round::first(&self.job.goal))?;
        let cautions = cautions(&history, &self.job.goal, &plan)?;
        let planned = Outcome { changed: plan.summary.clone(), left: plan.left.clone(), skipped: plan.skipped.clone() };
        let mut outside = self.outside.plan(self.session)?.map_or_else(Outcome::default, |(_, plan)| Outcome {
            changed: plan.summary,
            left: plan.left,
            skipped: Vec::new(),
        });
        let reaches_outside = self.outside.is_wanted && !outside.changed.is_empty();
        let has_work = !plan.actions.is_empty()
            || !plan.finally.is_empty()
            || reaches_outside
            || plan.left.values().any(|doubt| matches!(doubt, Doubt::Unreadable(_) | Doubt::Changing));
        let asks = has_work && !self.flags.dry_run && !self.flags.yes && !self.context.json && output::can_ask();
        let ([verb, _], object) = (self.verb, &self.object);
        if (self.flags.dry_run || asks) && has_work && !self.context.json {
            println!(
                "{verb} {object}: {}",
                Some(tally(&planned.changed))
                    .filter(|tally| !tally.is_empty())
                    .unwrap_or_else(|| "no path in the workspace changes".into())
            );
            let most = if self.flags.dry_run { usize::MAX } else { output::LISTED };
            output::list(lines(&planned.changed, !self.flags.dry_run).into_iter(), most);
            self.print_cautions(&cautions);
            print_left(&planned.left, &planned.skipped);
            self.print_outside(&outside);
        }
        if self.flags.dry_run || !has_work {
            return Ok((self.report(&planned, &outside, &cautions, None, has_work), None));
        }
        if asks && !output::confirm(&format!("{verb}?"))? {
            return Err(Error::refused("cancelled; nothing was changed", ""));
        }
        // Whatever was done while the question waited is not in this plan.
        let plan = (!asks).then_some((history, plan));
        let also = &mut |_: &mut Outcome| {
            if reaches_outside { self.outside.restore(self.session).map(|done| outside = done) } else { Ok(()) }
        };
        let (step, outcome) =
            output::with_progress(|progress| self.session.rewind(self.job.clone(), plan, progress, also))?;
        if asks {
            self.remarks.clear();
        }
        Ok((
            self.report(&outcome, &outside, &if asks { Cautions::default() } else { cautions }, Some(step), false),
            Some(step),
        ))
    }

    fn print_cautions(&self, cautions: &Cautions) {
        self.remarks.iter().for_each(|remark| println!("{remark}"));
        if !cautions.commits.is_empty() {
            println!(
                "{}",
                paint(
                    Colour::Yellow,
                    format_args!(
                        "This takes {} out of the repository (--keep-git leaves .git alone):",
                        count(cautions.commits.len(), "commit")
                    )
                )
            );
            output::list(
                cautions.commits.iter().map(|commit| format!("{:.10} {}", escape(&commit.id), escape(&commit.subject))),
                output::LISTED,
            );
        }
        for lock in &cautions.locks {
            println!(
                "{}",
                paint(
                    Colour::Yellow,
                    format_args!(
                        "{lock} comes back, because git was at work then. Git will not go on until you delete it."
                    )
                )
            );
        }
        if cautions.actors.len() > 1 && self.job.kind == crate::store::StepKind::Rewind {
            let actors: Vec<String> = cautions
                .actors
                .iter()
                .map(|(actor, steps)| format!("{} ({})", escape(actor), count(steps.len(), "step")))
                .collect();
            println!(
                "{}",
                paint(
                    Colour::Yellow,
                    format_args!("This takes back the work of several actors: {}.", actors.join(", "))
                )
            );
            println!("To take back only one's: overlayctl revert --actor NAME --since WHEN");
        }
    }

    fn print_outside(&self, outside: &Outcome) {
        if !outside.changed.is_empty() {
            println!(
                "{}",
                if self.outside.is_wanted {
                    "Outside the mount:"
                } else {
                    "These also differ from what hooks saved outside the mount; --outside puts them back:"
                }
            );
            output::list(
                outside.changed.iter().map(|(path, verb)| format!("{:10} /{path}", word(verb).0)),
                output::most_listed(),
            );
        }
        if !outside.left.is_empty() && self.outside.is_wanted {
            println!("{}", paint(Colour::Red, "Cannot be restored outside the mount:"));
            output::list(outside.left.iter().map(|(path, doubt)| format!("/{path}: {doubt}")), output::most_listed());
        }
    }

    fn report(
        &self,
        outcome: &Outcome,
        outside: &Outcome,
        cautions: &Cautions,
        step: Option<StepId>,
        was_shown: bool,
    ) -> Exit {
        if self.context.json {
            let change = |(path, verb): (&RelPath, &Verb)| json!({ "path": json_rel(path), "action": word(verb).0, "from": if let Verb::Move { from } = verb { Some(json_rel(from)) } else { None } });
            let mut document = json!({
                "dry_run": self.flags.dry_run,
                "step": step.map(|step| step.to_string()),
                "changes": outcome.changed.iter().map(change).collect::<Value>(),
                "unrestored": left_json(&outcome.left),
                "outside": {
                    "included": self.outside.is_wanted,
                    "changes": outside.changed.iter().map(|(path, verb)| json!({ "path": output::json_path(path.absolute()), "action": word(verb).0 })).collect::<Value>(),
                    "unrestored": outside.left.iter().map(|(path, doubt)| json!({ "path": output::json_path(path.absolute()), "reason": doubt.to_string() })).collect::<Value>(),
                },
                "skipped": outcome.skipped.iter().map(json_rel).collect::<Value>(),
                "lost_commits": cautions.commits.iter().map(|commit| json!({ "id": commit.id, "subject": commit.subject })).collect::<Value>(),
                "lock_files": cautions.locks.iter().map(json_rel).collect::<Value>(),
                "actors": cautions.actors.keys().collect::<Vec<_>>(),
            });
            self.fields.as_object().into_iter().flatten().for_each(|(key, value)| document[key] = value.clone());
            output::json(&document);
        } else if !was_shown {
            match step.filter(|_| !outcome.changed.is_empty()) {
                Some(step) => {
                    println!("{} {}: {}. This is step {step}.", self.verb[1], self.object, tally(&outcome.changed))
                }
                None => println!("{} {}: no path in the workspace changes.", self.verb[0], self.object),
            }
            self.print_cautions(cautions);
            print_left(&outcome.left, &outcome.skipped);
            self.print_outside(outside);
        }
        Exit::complete_if(outcome.left.is_empty() && (outside.left.is_empty() || !self.outside.is_wanted))
    }
}
