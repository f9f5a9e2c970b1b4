//! Holds each view of history to the record: the log, its prompts, `diff` and the lanes.

use std::collections::BTreeSet;
use std::path::Path;

use super::commands::{self, Change, Logged};
use super::fault::{Checked, promise};
use super::machine::AGENTS;
use super::record::{Cause, Doubtful, Event, Record};
use super::scenario::{Actor, Earlier};
use super::snapshot::{Snapshot, overlap, within};

/// What a list of changes should say.
struct Difference<'a> {
    before: &'a Snapshot,
    after: &'a Snapshot,
    /// The paths that differ between the two and are meant.
    paths: BTreeSet<&'a str>,
    doubtful: Doubtful,
}

impl<'a> Difference<'a> {
    /// Of some events. `None` if another came between them and touched the same files.
    fn of(record: &'a Record, events: &[usize]) -> Option<Self> {
        let (first, last) = (*events.first()?, *events.last()?);
        let (before, after) = (&*record.events[first].before, &*record.events[last].after);
        let own: BTreeSet<&str> = events
            .iter()
            .flat_map(|&at| record.events[at].touched())
            .collect();
        let others = (first..last).filter(|at| !events.contains(at));
        let mut between = others.flat_map(|at| record.events[at].touched());
        if between.any(|path| own.iter().any(|own| overlap(path, own))) {
            return None;
        }
        if !record.doubtful(record.events[first].op).is_empty() {
            return None;
        }
        let paths = &before.differences(after) & &own;
        Some(Self {
            before,
            after,
            paths,
            doubtful: record.doubtful(record.events[first].op),
        })
    }

    fn is_true(&self, Change { path, change, from }: &Change) -> bool {
        let (old, new) = (self.before.at(path), self.after.at(path));
        let changes_kind = old
            .zip(new)
            .is_some_and(|(old, new)| old.is_dir() != new.is_dir());
        let has_same_bytes = old
            .zip(new)
            .map(|(old, new)| old.bytes == new.bytes && old.is_file() == new.is_file());
        match &**change {
            "added" => new.is_some() && (old.is_none() || changes_kind),
            "deleted" => old.is_some() && (new.is_none() || changes_kind),
            "modified" => has_same_bytes.is_some() && old != new,
            "attributes" => has_same_bytes == Some(true) && old != new,
            "renamed" => new.is_some() && from.as_ref().is_some_and(|from| self.before.has(from)),
            _ => self.doubtful.covers(path),
        }
    }

    fn is_listed(&self, path: &str, changes: &[Change]) -> bool {
        let shares_file = |listed: &str| {
            let trees = [self.before, self.after];
            trees.iter().all(|tree| tree.has(path))
                && trees
                    .iter()
                    .any(|tree| tree.inode(path) == tree.inode(listed))
        };
        changes
            .iter()
            .any(|change| match (&*change.change, &change.from) {
                ("unknown", _) => within(path, &change.path) || change.path == ".",
                (_, Some(from)) => {
                    within(path, from) || within(path, &change.path) || shares_file(&change.path)
                }
                _ => change.path == path || shares_file(&change.path),
            })
    }

    fn check(&self, view: &str, changes: &[Change]) -> Checked {
        for change in changes {
            promise!(
                self.is_true(change),
                "a view lists only what changed",
                "{view} has {change:?} in {changes:?}"
            );
        }
        let is_file = |path: &&&str| {
            [self.before, self.after]
                .iter()
                .any(|tree| tree.has(path) && !tree.is_dir(path))
        };
        for path in self.paths.iter().filter(is_file) {
            // Where the holes are is no change to a reader.
            let looks =
                |tree: &'a Snapshot| tree.at(path).map(|it| (it.mode, &it.bytes, &it.xattrs));
            promise!(
                self.is_listed(path, changes) || looks(self.before) == looks(self.after),
                "a view lists all that changed",
                "{view} lacks {path} in {changes:?}"
            );
        }
        Ok(())
    }
}

fn check_step(record: &Record, at: usize, steps: &[Logged]) -> Checked {
    let event = &record.events[at];
    let step = steps
        .iter()
        .find(|step| Some(&step.id) == event.step.as_ref());
    if let Some(difference) = Difference::of(record, &[at]) {
        let view = format!("the step of operation {}", event.op);
        difference.check(&view, step.map_or(&[], |step| &step.changes))?;
    }
    let Some(step) = step else { return Ok(()) };
    let actor = match event.actor() {
        Some(Actor::Agent(agent)) => AGENTS[agent],
        _ => "user",
    };
    promise!(
        step.actor == actor && step.prompt.as_deref() == event.prompt(),
        "a step has its actor and its prompt",
        "{:?} became {step:?}",
        event.cause
    );
    Ok(())
}

fn check_prompts(record: &Record, root: &Path, steps: &[Logged], prompts: &[Logged]) -> Checked {
    let ids = BTreeSet::from_iter(
        steps
            .iter()
            .filter_map(|step| step.prompt_id.as_ref().zip(step.prompt.as_deref())),
    );
    for (id, text) in ids {
        let is_own = |at: &usize| record.events[*at].prompt() == Some(text);
        let events = Vec::from_iter((0..record.events.len()).filter(is_own));
        let Some(difference) =
            Difference::of(record, &events).filter(|it| !it.doubtful.is_everything)
        else {
            continue;
        };
        let prompt = prompts.iter().find(|prompt| prompt.id == *id);
        difference.check(
            &format!("the prompt {id}"),
            prompt.map_or(&[], |it| &it.changes),
        )?;
        difference.check(&format!("diff {id}"), &commands::diff(root, id)?)?;
    }
    Ok(())
}

/// `since` is the operation that `diff` compares the present with.
pub fn check(record: &Record, root: &Path, since: Earlier) -> Checked {
    let steps = commands::steps(root)?;
    let is_recorded = |event: &Event| {
        event.step.is_some()
            && event.cause != Cause::RolledBack
            && event.op >= record.expired_before
    };
    for at in (0..record.events.len()).filter(|&at| is_recorded(&record.events[at])) {
        check_step(record, at, &steps)?;
    }
    for step in &steps {
        promise!(
            step.kind == "unseen"
                || record.event_of_step(&step.id).is_some()
                || step.command.contains("revert ("),
            "the log has only steps that happened",
            "{step:?}"
        );
    }
    let prompts = commands::prompts(root)?;
    check_prompts(record, root, &steps, &prompts)?;
    if since < record.expired_before && record.was_clock_set_back {
        return Ok(());
    }
    let moment = &record.moments[since];
    let difference = Difference {
        before: &moment.tree,
        after: &record.tree,
        paths: moment.tree.differences(&record.tree),
        doubtful: record.doubtful(since),
    };
    match commands::diff(root, &moment.time.exact()) {
        Ok(changes) => difference.check(&format!("the diff since operation {since}"), &changes),
        Err(_) if difference.doubtful.is_everything || record.was_clock_set_back => Ok(()),
        Err(err) => Err(err.into()),
    }
}
