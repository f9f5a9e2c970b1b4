use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::diff::{hunk_text, patch_text};
use super::log::{change_name, letter};
use super::output::{self, Colour, count, json_rel, paint};
use super::restore::{Flags, Restore, own_command};
use super::undo::label;
use super::{Context, Exit, outside};
use crate::daemon::{Job, Session};
use crate::error::{Context as _, Error, Result};
use crate::history::{History, PathChange, Split};
use crate::rewind::merge::OnConflict;
use crate::rewind::rejection::{Rejection, narrow};
use crate::rewind::revert::{Conflict, Cure, Revert, revert};
use crate::rewind::{self, Round};
use crate::store::{StepId, StepKind, StepSpan};
use crate::sys::escape;

/// Take back some steps, and keep the work that was done since
#[derive(Debug, clap::Args)]
#[command(
    after_help = "All or nothing: on a conflict nothing changes, the conflicts are listed, and the exit code is 3."
)]
pub struct Args {
    /// Steps, as `overlayctl log` lists them
    #[arg(value_name = "STEP", required_unless_present = "actor", conflicts_with = "actor", value_parser = step_id)]
    steps: Vec<StepId>,
    /// Every step of this agent, or of `user`
    #[arg(long, value_name = "NAME", requires = "since")]
    actor: Option<String>,
    /// With --actor: the steps that began after this
    #[arg(long, value_name = "WHEN", requires = "actor")]
    since: Option<String>,
    /// Only what the steps did at or below these
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Ask about each hunk
    #[arg(long, short)]
    patch: bool,
    /// Where lines conflict, write both versions between markers
    #[arg(long, group = "side")]
    markers: bool,
    /// Where there is a conflict, keep what is there now
    #[arg(long, group = "side")]
    ours: bool,
    /// Where there is a conflict, take what was there before the step
    #[arg(long, group = "side")]
    theirs: bool,
    /// Leave .git alone, so that commits and the index stay
    #[arg(long)]
    keep_git: bool,
    /// Run this shell command afterwards, and undo the revert if it fails
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// Also put back what hooks saved outside the mount before those steps
    #[arg(long)]
    outside: bool,
    #[command(flatten)]
    flags: Flags,
}

fn step_id(text: &str) -> std::result::Result<StepId, &'static str> {
    StepId::parse(text).ok_or("a step looks like s42")
}

fn chosen_steps(history: &History, args: &Args) -> Result<Vec<StepSpan>> {
    let Some((actor, since)) = args.actor.as_ref().zip(args.since.as_deref()) else {
        return args.steps.iter().collect::<BTreeSet<_>>().into_iter().map(|&id| history.step(id)).collect();
    };
    let since = history.resolve_since(since)?;
    let all = history
        .steps(since.seq)
        .filter(|span| !matches!(span, Ok(span) if span.first <= since.seq))
        .collect::<Result<Vec<_>>>()?;
    let actors: BTreeSet<String> = all.iter().map(|span| escape(&span.step.actor)).collect();
    let steps: Vec<StepSpan> = all.into_iter().filter(|span| span.step.actor == *actor).collect();
    let hint = if actors.is_empty() {
        "nobody has; choose an earlier time".into()
    } else {
        format!("those who have are: {}", Vec::from_iter(actors).join(", "))
    };
    if steps.is_empty() {
        Err(Error::refused(format!("{} has made no step since {}", escape(actor), since.time), hint))
    } else {
        Ok(steps)
    }
}

/// The revert, with whatever its plan cannot do counted as a conflict.
pub fn prepare(
    history: &History,
    rejections: Vec<Rejection>,
    reverts: Vec<StepId>,
    on_conflict: OnConflict,
    keep_git: bool,
) -> Result<(Revert, Job)> {
    let mut revert = revert(history, rejections, &reverts, on_conflict, keep_git)?;
    let left = rewind::plan(history, &revert.goal, &Round::first(&revert.goal))?.left.into_iter();
    let left = left.filter(|(_, doubt)| !matches!(doubt, crate::history::Doubt::Unreadable(_)));
    revert.conflicts.extend(left.map(|(path, doubt)| Conflict {
        is_outside: false,
        path,
        step: reverts[0],
        reason: doubt.to_string(),
        cure: Cure::Nothing,
    }));
    let job = Job { goal: revert.goal.clone(), command: own_command(), kind: StepKind::Revert, reverts };
    Ok((revert, job))
}

/// Undoes a revert, and keeps what has been changed since. The caller has the session's `rewind_turn`.
pub fn roll_back(session: &Session, step: StepId, why: &str) -> Result<()> {
    let (history, scope) = (session.history()?, crate::sys::RelPath::root());
    let Some(span) = history.index.step(step)? else { return Ok(()) };
    let rejection = Rejection::whole(&history, span)?;
    let Revert { goal, conflicts, .. } = revert(&history, vec![rejection], &[step], OnConflict::Stop, false)?;
    if let Some(Conflict { path, reason, .. }) = conflicts.first() {
        return Err(Error::refused(
            format!("cannot undo the revert {step} ({why}). {path}: {reason}"),
            format!("`overlayctl revert {step} --theirs` undoes it all the same"),
        ));
    }
    let job = Job {
        goal,
        command: format!("overlayctl revert ({why})"),
        kind: StepKind::Undo { of: step, scope },
        reverts: vec![step],
    };
    session.rewind(job, None, &|_, _| (), &mut |_| Ok(())).map(drop)
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    if args.patch && context.json {
        return Err(Error::usage("--patch asks questions, which --json cannot carry", "leave out one of them"));
    }
    let session = context.session()?;
    let scope = context.paths_or_all(&session, &args.paths)?;
    let mut turn = Some(session.rewind_turn()?);
    session.flush_mappings();
    let mut history = session.history()?;
    let spans = chosen_steps(&history, &args)?;
    let each = |history: &History| {
        let all = spans.iter().map(|span| Rejection::whole(history, span.clone()));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        narrow(history, &mut all, &scope).map(|()| all)
    };
    let rejections = if args.patch {
        let mut rejections = each(&history)?;
        pick(&history, &mut rejections)?;
        // The merge must start from the files as they are now, not as they were before the questions.
        history = session.history()?;
        refresh(&history, &mut rejections).map(|()| rejections)?
    } else {
        let mut joined = Rejection::joined(&history, &spans)?;
        // A path that the steps changed and changed back is not in their net change.
        narrow(&history, &mut joined, &scope).map(|()| joined).or_else(|_| each(&history))?
    };
    let sides = [(args.markers, OnConflict::Markers), (args.ours, OnConflict::Ours), (args.theirs, OnConflict::Theirs)];
    let on_conflict = sides.into_iter().find(|(chosen, _)| *chosen).map_or(OnConflict::Stop, |(_, side)| side);
    let reverts: Vec<StepId> = spans.iter().map(|span| span.step.id).collect();
    let attempt = |rejections| prepare(&history, rejections, reverts.clone(), on_conflict, args.keep_git);
    let is_joined = rejections.len() < spans.len();
    let mut best = attempt(rejections)?;
    // A net change hides a rename whose old name was used again, which single steps show.
    if is_joined && !best.0.conflicts.is_empty() {
        best = std::cmp::min_by_key(attempt(each(&history)?)?, best, |(revert, _)| revert.conflicts.len());
    }
    let (Revert { mut conflicts, overlaps, .. }, job) = best;
    let mut outside = outside::of_steps(&history, &spans, args.outside)?;
    let changed_outside = outside.conflicts(&session)?;
    if on_conflict == OnConflict::Ours {
        outside.keep(&changed_outside);
    }
    conflicts.extend(changed_outside);

    let line = |conflict: &Conflict| {
        let root = if conflict.is_outside { "/" } else { "" };
        format!("{root}{}: {} (in taking back {})", conflict.path, conflict.reason, conflict.step)
    };
    let as_json = |conflict: &Conflict| {
        let path =
            if conflict.is_outside { output::json_path(conflict.path.absolute()) } else { json_rel(&conflict.path) };
        json!({ "path": path, "step": conflict.step.to_string(), "reason": conflict.reason })
    };
    let ids = |spans: &[StepSpan]| spans.iter().map(|span| span.step.id.to_string()).collect::<Value>();
    let mut fields = json!({ "steps": ids(&spans), "conflicts": conflicts.iter().map(as_json).collect::<Value>(), "overlaps": ids(&overlaps) });
    if conflicts.iter().any(|conflict| !conflict.is_settled_by(on_conflict)) {
        if context.json {
            (fields["step"], fields["changes"]) = (Value::Null, json!([]));
            output::json(&fields);
        } else {
            println!(
                "{}",
                paint(
                    Colour::Red,
                    format_args!("Nothing was changed, because of {}:", count(conflicts.len(), "conflict"))
                )
            );
            output::list(conflicts.iter().map(line), output::most_listed());
            let sides = "--ours keeps what is there now, and --theirs takes what was there before.";
            match conflicts.iter().map(|conflict| conflict.cure).min() {
                Some(Cure::SideOrMarkers) => println!("--markers writes both versions of conflicting lines, {sides}"),
                Some(Cure::Side) => println!("{sides}"),
                _ => println!("To take back only the other paths, name them after `--`."),
            }
        }
        return Ok(Exit::Incomplete);
    }

    let settled = if on_conflict == OnConflict::Markers { "Left conflict markers in" } else { "Settled a conflict in" };
    let mut remarks: Vec<String> = conflicts.iter().map(|conflict| format!("{settled} {}", line(conflict))).collect();
    if !overlaps.is_empty() {
        let steps: Vec<String> =
            overlaps.iter().take(5).map(|span| format!("{} by {}", label(span), escape(&span.step.actor))).collect();
        remarks.push(paint(
            Colour::Yellow,
            format_args!(
                "Later steps changed the same files, and may depend on what is taken back: {}{}",
                steps.join(", "),
                if overlaps.len() > 5 { ", …" } else { "" }
            ),
        ));
    }
    let object = if let [only] = &spans[..] { label(only) } else { count(spans.len(), "step") };
    // The merge is only good for the files as they are this moment, so there is no question to wait on.
    let flags = Flags { yes: true, ..args.flags };
    let restore = Restore {
        context,
        session: &session,
        job,
        flags,
        verb: ["Revert", "Reverted"],
        object,
        fields,
        remarks,
        outside,
    };
    let (exit, Some(step)) = restore.run(history)? else { return Ok(Exit::Done) };
    if exit != Exit::Done {
        roll_back(&session, step, "it could not be completed")?;
        output::warn("the revert could not be completed, so it has been undone");
        return Ok(exit);
    }
    if let Some(check) = &args.check {
        // The command may itself use overlayctl.
        drop(turn.take());
        let status = std::process::Command::new("sh")
            .args(["-c", check])
            .current_dir(&context.dir)
            .stdout(std::io::stderr())
            .status();
        if !status.as_ref().is_ok_and(std::process::ExitStatus::success) {
            session.rewind_turn().and_then(|_turn| roll_back(&session, step, "its check failed"))?;
            output::warn(format_args!(
                "the check failed ({}), so the revert has been undone",
                status.map_or_else(|err| err.to_string(), |status| status.to_string())
            ));
            return Ok(Exit::Code(1));
        }
    }
    Ok(Exit::complete_if(on_conflict != OnConflict::Markers || conflicts.is_empty()))
}

/// Looks the chosen changes up again in a newer history.
pub fn refresh(history: &History, rejections: &mut [Rejection]) -> Result<()> {
    for rejection in rejections {
        let chosen: Vec<_> = std::mem::take(&mut rejection.changes);
        let chosen: std::collections::HashMap<_, _> =
            chosen.into_iter().map(|(change, hunks)| ((change.path.clone(), change.is_dir()), hunks)).collect();
        let all = Rejection::whole(history, rejection.span.clone())?.changes.into_iter();
        rejection.changes = all
            .filter_map(|(change, _)| {
                chosen.get(&(change.path.clone(), change.is_dir())).map(|hunks| (change, hunks.clone()))
            })
            .collect();
    }
    Ok(())
}

/// Keeps the changes and hunks that the user says yes to. The inside of `.git` is never picked.
fn pick(history: &History, rejections: &mut [Rejection]) -> Result<()> {
    let mut has_quit = false;
    for rejection in rejections {
        println!("{}", paint(Colour::Yellow, label(&rejection.span)));
        let mut picked = Vec::new();
        for (change, _) in
            std::mem::take(&mut rejection.changes).into_iter().filter(|(change, _)| !change.path.in_git_dir())
        {
            if !has_quit && !change.is_dir() {
                picked.extend(pick_hunks(history, &change, &mut has_quit)?.map(|hunks| (change, hunks)));
            }
        }
        rejection.changes = picked;
    }
    Ok(())
}

/// `None` for nothing, `Some(None)` for the whole change.
fn pick_hunks(history: &History, change: &PathChange, has_quit: &mut bool) -> Result<Option<Option<BTreeSet<usize>>>> {
    let is_edit =
        [&change.before, &change.after].iter().all(|node| node.as_ref().is_some_and(|node| node.meta.is_file()));
    let hunks = if is_edit {
        history.hunks(change.before.as_ref(), change.after.as_ref()).split()?.ok().flatten().unwrap_or_default()
    } else {
        Vec::new()
    };
    let parts: Vec<Vec<u8>> = if hunks.is_empty() {
        vec![patch_text(&history.render(change)?, true)]
    } else {
        hunks.iter().map(|hunk| hunk_text(hunk, true)).collect()
    };
    println!("{}", paint(Colour::Bold, format_args!("{} {}", letter(change).0, change_name(change))));
    let (mut chosen, mut rest) = (BTreeSet::new(), None);
    for (number, part) in parts.iter().enumerate() {
        if rest.is_none() {
            std::io::stdout().write_all(part).context("cannot write the output")?;
        }
        let yes = loop {
            if let Some(answer) = rest {
                break answer;
            }
            match output::ask(&format!(
                "Take this back ({}/{})? [y]es, [n]o, [a]ll of this file, [d]one with it, [q]uit:",
                number + 1,
                parts.len()
            ))?
            .as_deref()
            {
                Some("y" | "yes") => break true,
                Some("n" | "no") => break false,
                Some("a") => rest = Some(true),
                Some("d") => rest = Some(false),
                Some("q") | None => (rest, *has_quit) = (Some(false), true),
                Some(_) => {}
            }
        };
        chosen.extend(yes.then_some(number));
    }
    Ok((!chosen.is_empty()).then(|| (!hunks.is_empty()).then_some(chosen)))
}
