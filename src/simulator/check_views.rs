//! Holds each view of history to the record: the log, its prompts, `diff`, the lanes and a run's summary.

use std::collections::BTreeSet;
use std::path::Path;

use super::commands::{self, Change, Counts, Logged};
use super::fault::{Checked, promise};
use super::machine::{AGENTS, RUN_AGENT, run_tag};
use super::record::{Cause, Doubtful, Event, Record};
use super::scenario::{Actor, Earlier, SKIPPED};
use super::snapshot::{Snapshot, join, overlap, parent, within};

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
        let mut paths = &before.differences(after) & &own;
        let doubtful = record.doubtful(record.events[first].op);
        // Only the tree could say that such a change was made, and it has changed unseen since.
        if record.cut_short.contains(&last) {
            paths
                .retain(|path| before.has(path) || record.tree.has(path) || !doubtful.covers(path));
        }
        Some(Self {
            before,
            after,
            paths,
            doubtful,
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
            _ => self.doubtful.covers(if path == "." { "" } else { path }),
        }
    }

    /// Whether a file has changed in a directory that came unseen, as the list says of a directory above.
    /// The list may also doubt the file itself, for a later step.
    fn is_in_unknown_dir(&self, change: &Change, changes: &[Change]) -> bool {
        let old = change.from.as_ref().unwrap_or(&change.path);
        let covers =
            |it: &Change| it.change == "unknown" && (it.path == "." || within(old, &it.path));
        let doubts_itself =
            |it: &Change| it.change == "unknown" && it.path == change.path && self.is_true(it);
        // What came in the place of a file that went unseen is added to a directory that says so.
        let doubts_parent =
            |it: &Change| it.change == "unknown" && join("", &it.path) == parent(old);
        let is_successor =
            change.change == "added" && self.after.has(old) && self.doubtful.covers(old);
        changes.iter().any(doubts_itself)
            || (is_successor && changes.iter().any(doubts_parent))
            || (!self.before.is_dir(parent(old))
                && self.doubtful.covers(old)
                && changes.iter().any(covers))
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
                ("unknown", _) => {
                    within(path, &change.path) || change.path == "." || shares_file(&change.path)
                }
                (_, Some(from)) => {
                    within(path, from) || within(path, &change.path) || shares_file(&change.path)
                }
                _ => change.path == path || shares_file(&change.path),
            })
    }

    /// Where the holes are is no change to a reader.
    fn looks_the_same(&self, path: &str) -> bool {
        let looks = |tree: &'a Snapshot| tree.at(path).map(|it| (it.mode, &it.bytes, &it.xattrs));
        looks(self.before) == looks(self.after)
    }

    /// `None` if a file has another name on either side, since a rename or a link can be told in several ways.
    fn count(&self) -> Option<Counts> {
        let (trees, mut counts) = ([self.before, self.after], Counts::default());
        for &path in self.paths.iter().filter(|path| !within(path, SKIPPED)) {
            let inodes = trees.iter().filter_map(|tree| tree.inode(path));
            let mut names = inodes
                .flat_map(|inode| trees.map(|tree| tree.names_of(inode)))
                .flatten();
            if names.any(|name| name != path) || self.looks_the_same(path) {
                return None;
            }
            let (old, new) = (self.before.at(path), self.after.at(path));
            if old.map(|it| it.is_dir()) == new.map(|it| it.is_dir()) {
                counts.modified += 1;
            } else {
                counts.deleted += usize::from(old.is_some());
                counts.added += usize::from(new.is_some());
            }
        }
        self.doubtful.is_empty().then_some(counts)
    }

    /// `None` stands for a view that leaves the work out.
    fn check_with_counts(&self, view: &str, logged: Option<&Logged>) -> Checked {
        let (changes, counts) =
            logged.map_or((&[][..], Counts::default()), |it| (&it.changes, it.counts));
        self.check(view, changes)?;
        // A file that was saved and then renamed has another inode, and still counts once.
        let has_rename = changes.iter().any(|change| change.from.is_some());
        let counted = self.count().filter(|_| !has_rename).unwrap_or(counts);
        promise!(
            counts == counted,
            "counts are net and exact",
            "{view} has {counts:?} for {counted:?}: {changes:?}"
        );
        Ok(())
    }

    fn check(&self, view: &str, changes: &[Change]) -> Checked {
        for change in changes {
            promise!(
                self.is_true(change) || self.is_in_unknown_dir(change, changes),
                "a view lists only what changed",
                "{view} has {change:?} in {changes:?}"
            );
        }
        self.check_whole(view, changes)
    }

    fn check_whole(&self, view: &str, changes: &[Change]) -> Checked {
        let is_file = |path: &&&str| {
            [self.before, self.after]
                .iter()
                .any(|tree| tree.has(path) && !tree.is_dir(path))
        };
        for path in self.paths.iter().filter(is_file) {
            // What is new in a cache has destroyed nothing, so it leaves no trace in its step once it has expired.
            // Nor does a step that changed nothing else.
            let is_forgotten =
                (!self.before.has(path) || changes.is_empty()) && self.doubtful.covers_cache(path);
            promise!(
                self.is_listed(path, changes)
                    || is_forgotten
                    || within(path, SKIPPED)
                    || self.looks_the_same(path),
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
        difference.check_with_counts(&view, step)?;
    }
    let Some(step) = step else { return Ok(()) };
    let actor = match event.actor() {
        Some(Actor::Agent(agent)) => AGENTS[agent],
        _ => "user",
    };
    promise!(
        step.actor == actor && record.is_prompt_of(event, step.prompt.as_deref()),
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
        difference.check_with_counts(&format!("the prompt {id}"), prompt)?;
        difference.check(&format!("diff {id}"), &commands::diff(root, id)?)?;
    }
    Ok(())
}

/// `logged` has been held to the record.
fn check_lanes(root: &Path, logged: &[&Logged]) -> Checked {
    for block in commands::blocks(root)? {
        let work = logged
            .iter()
            .find(|work| Some(&work.id) == block.id.as_ref());
        let shown = work.map(|work| work.shown).unwrap_or_default();
        promise!(
            block.id.is_none() || (block.paths, block.deleted) == shown,
            "the lanes agree with the log",
            "{block:?} stands for {work:?}"
        );
    }
    Ok(())
}

fn check_run(record: &Record, root: &Path) -> Checked {
    let is_own = |at: &usize| record.events[*at].actor() == Some(Actor::Agent(RUN_AGENT));
    let events = Vec::from_iter((0..record.events.len()).filter(is_own));
    match Difference::of(record, &events).filter(|_| record.expired_before == 0) {
        Some(difference) => {
            difference.check_with_counts("the run", Some(&commands::run_summary(root, run_tag())?))
        }
        None => Ok(()),
    }
}

/// The diff of one repository has all that changed in it, also through a name elsewhere.
fn check_part(mut difference: Difference<'_>, root: &Path, time: &str) -> Checked {
    const PART: &str = "app";
    let (before, after) = (difference.before, difference.after);
    // A file that was renamed is followed beyond the path.
    let stays = |path: &str| before.has(path) && before.inode(path) == after.inode(path);
    difference
        .paths
        .retain(|path| within(path, PART) && stays(path));
    if difference.paths.is_empty() || !difference.doubtful.is_empty() {
        return Ok(());
    }
    difference.check_whole(
        "the diff of one repository",
        &commands::diff_at(root, time, PART)?,
    )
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
    check_lanes(root, &Vec::from_iter(steps.iter().chain(&prompts)))?;
    check_run(record, root)?;
    let Some(time) = record
        .time_before(since)
        .filter(|_| record.blurred_with(since).is_empty())
    else {
        return Ok(());
    };
    let moment = &record.moments[since];
    let difference = Difference {
        before: &moment.tree,
        after: &record.tree,
        paths: moment.tree.differences(&record.tree),
        doubtful: record.doubtful(since),
    };
    match commands::diff(root, &time) {
        Ok(changes) => {
            difference.check(&format!("the diff since operation {since}"), &changes)?;
            check_part(difference, root, &time)
        }
        Err(_) if difference.doubtful.is_everything || record.was_clock_set_back => Ok(()),
        Err(err) => Err(err.into()),
    }
}
