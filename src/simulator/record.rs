//! The checker's own history: the tree before and after everything that happened.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::scenario::{Actor, Earlier, SKIPPED};
use super::snapshot::{Inode, Snapshot, join, overlap, parent, within};
use crate::sys::Timestamp;
use crate::sys::clock::SECOND;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    /// `prompt` is the text of the agent's latest.
    Command {
        actor: Actor,
        prompt: Option<String>,
    },
    /// A revert that could not be completed, with the step that took it back.
    RolledBack,
    /// A command while nothing recorded.
    Unseen,
    /// `undid` is the step that an `undo` named as its target.
    Restore {
        dir: &'static str,
        undid: Option<String>,
        is_redo: bool,
    },
}

/// Something that changed the tree, or tried to.
pub struct Event {
    pub op: Earlier,
    /// The id of the step that it became.
    pub step: Option<String>,
    /// The tree between its edits, if it made two. A version may have come and gone within it.
    pub midway: Option<Rc<Snapshot>>,
    pub cause: Cause,
    pub before: Rc<Snapshot>,
    pub after: Rc<Snapshot>,
}

/// The instant just before an operation.
#[derive(Clone)]
pub struct Moment {
    pub time: Timestamp,
    pub tree: Rc<Snapshot>,
    /// How many events lie before it.
    pub events: usize,
    pub is_in_gap: bool,
}

#[derive(Default)]
pub struct Record {
    pub tree: Rc<Snapshot>,
    pub events: Vec<Event>,
    /// One for each operation so far.
    pub moments: Vec<Moment>,
    /// The settings let history drop what it had of the operations before this one.
    pub expired_before: Earlier,
    /// The same for regenerable trees.
    pub may_lack_caches: bool,
    /// Some times were on the clock twice, or lie ahead of it.
    pub was_clock_set_back: bool,
    pub has_baseline: bool,
    /// The events just before a crash that lost the outcome of their last change.
    pub cut_short: BTreeSet<usize>,
    /// A retry has taken back prompts that had no net change, which no event shows.
    pub has_empty_retry: bool,
    /// For each retry, its agent and how many of that one's prompts it kept.
    pub retried: Vec<(usize, usize)>,
    /// Nothing was mounted for a while.
    pub has_gap: bool,
    /// The disk or the quota is full, so a change may be refused.
    pub is_short_of_room: bool,
}

/// The paths and files of which history may rightly say that it does not know them.
#[derive(Default)]
pub struct Doubtful {
    paths: BTreeSet<String>,
    /// Directories whose entries have changed.
    listings: BTreeSet<String>,
    pub is_everything: bool,
    has_caches: bool,
    /// The clock has been set back, so any ctime may be from a gap.
    has_unclear_gap: bool,
}

impl Event {
    pub fn differences(&self) -> BTreeSet<&str> {
        self.before.differences(&self.after)
    }

    pub fn touched(&self) -> BTreeSet<&str> {
        self.before.touched(&self.after)
    }

    /// The trees that it found.
    pub fn trees(&self) -> impl Iterator<Item = &Rc<Snapshot>> {
        [&self.before].into_iter().chain(&self.midway)
    }

    /// Whether history has no step for it. An agent's is one if it destroyed something.
    pub fn is_only_skipped(&self) -> bool {
        let touched = self.touched();
        touched.iter().all(|path| within(path, SKIPPED))
            && (self.actor() == Some(Actor::User) || !self.destroys_skipped())
    }

    fn destroys_skipped(&self) -> bool {
        let mut touched = self.touched().into_iter();
        touched.any(|path| within(path, SKIPPED) && self.before.has(path))
    }

    pub fn actor(&self) -> Option<Actor> {
        match self.cause {
            Cause::Command { actor, .. } => Some(actor),
            _ => None,
        }
    }

    pub fn prompt(&self) -> Option<&str> {
        match &self.cause {
            Cause::Command { prompt, .. } => prompt.as_deref(),
            _ => None,
        }
    }
}

impl Doubtful {
    pub fn covers(&self, path: &str) -> bool {
        self.is_everything
            || self.has_unclear_gap
            || self.covers_cache(&format!("{path}/"))
            || self.paths.iter().any(|unseen| overlap(path, unseen))
            || self.listings.iter().any(|dir| within(dir, path))
    }

    pub fn covers_cache(&self, path: &str) -> bool {
        self.has_caches && path.contains("node_modules/")
    }

    pub fn is_empty(&self) -> bool {
        !self.is_everything && !self.has_unclear_gap && !self.has_caches && self.listings.is_empty()
    }
}

impl Record {
    /// The time just before an operation. `None` if the clock has passed it more than once: history
    /// refuses such a time only where it has records of both.
    pub fn time_before(&self, op: Earlier) -> Option<String> {
        let time = self.moments[op].time;
        let times = self.moments.iter().map(|moment| moment.time);
        let times = Vec::from_iter(times.chain([Timestamp::now().plus(SECOND)]));
        let passes = |(at, pair): (usize, &[Timestamp])| {
            let is_near = |end: usize| end != op && times[end].0.abs_diff(time.0) < SECOND as u64;
            match pair[0] <= pair[1] {
                true => at != op && at + 1 != op && (pair[0]..=pair[1]).contains(&time),
                false => is_near(at) || is_near(at + 1),
            }
        };
        let is_unclear = op < self.expired_before || times.windows(2).enumerate().any(passes);
        (!self.was_clock_set_back || !is_unclear).then(|| time.exact())
    }

    /// Whether these are the words of an event's prompt. Those from before the start of history may have gone.
    pub fn is_prompt_of(&self, event: &Event, words: Option<&str>) -> bool {
        let typed_at = |words: &str| words.rsplit('-').next()?.parse::<Earlier>().ok();
        let has_expired =
            (event.prompt().and_then(typed_at)).is_some_and(|op| op < self.expired_before);
        words == event.prompt() || (words.is_none() && has_expired)
    }

    pub fn events_since(&self, op: Earlier) -> &[Event] {
        &self.events[self.moments[op].events..]
    }

    pub fn event_of(&self, op: Earlier) -> Option<usize> {
        self.events.iter().rposition(|event| event.op == op)
    }

    pub fn event_of_step(&self, id: &str) -> Option<usize> {
        self.events
            .iter()
            .rposition(|event| event.step.as_deref() == Some(id))
    }

    /// Every name that the files at `paths` have had from the event `since` on, and the names of
    /// the files that have had those.
    pub fn related(&self, mut paths: BTreeSet<String>, since: usize) -> BTreeSet<String> {
        let trees = self.events[since..].iter().flat_map(Event::trees);
        let trees: Vec<&Snapshot> = trees.chain([&self.tree]).map(Rc::as_ref).collect();
        loop {
            let at_paths =
                |tree: &&Snapshot| Vec::from_iter(paths.iter().filter_map(|it| tree.inode(it)));
            let inodes: BTreeSet<Inode> = trees.iter().flat_map(at_paths).collect();
            let nodes = trees.iter().flat_map(|tree| &tree.0);
            let names =
                nodes.filter(|(path, node)| inodes.contains(&node.inode) && !paths.contains(*path));
            let more: Vec<String> = names.map(|(path, _)| path.clone()).collect();
            if more.is_empty() {
                return paths;
            }
            paths.extend(more);
        }
    }

    /// For an instant between unseen changes, the trees that went before it in that gap. The baseline
    /// dates a change by the last time that its file or directory shows, which a restore moves too, and a new cache by the end of
    /// the gap, so it may give any of them.
    pub fn blurred_with(&self, op: Earlier) -> Vec<Rc<Snapshot>> {
        let (earlier, later) = self.events.split_at(self.moments[op].events);
        let is_unseen = |event: &&Event| event.cause == Cause::Unseen;
        let earlier = earlier.iter().rev().take_while(is_unseen);
        let mut touched = earlier.clone().flat_map(Event::touched);
        let is_blurred = self.has_baseline
            && self.moments[op].is_in_gap
            && (later.iter().any(|it| self.moments[it.op].is_in_gap)
                || touched.any(|it| it.contains("node_modules")));
        let trees = earlier.flat_map(Event::trees).filter(|_| is_blurred);
        trees.cloned().collect()
    }

    /// Whether a step has destroyed something in the skipped path, from the operation `since` on.
    pub fn has_skipped_loss(&self, since: Earlier) -> bool {
        // What comes after the preview is newer work.
        let mut events =
            (self.events_since(since).iter()).filter(|it| it.op + 1 < self.moments.len());
        events.any(|it| it.step.is_some() && it.destroys_skipped() && !it.is_only_skipped())
    }

    /// What history need not know of the time from the operation `since` on.
    pub fn doubtful(&self, since: Earlier) -> Doubtful {
        let first = self.moments[since].events;
        let unseen = self
            .events_since(since)
            .iter()
            .filter(|event| event.cause == Cause::Unseen);
        let (mut paths, mut stirred) = (BTreeSet::new(), Vec::new());
        for event in unseen {
            for tree in event.trees() {
                paths.extend(tree.touched(&event.after).into_iter().map(str::to_owned));
                stirred.extend(tree.stirred_dirs(&event.after).map(str::to_owned));
            }
        }
        // A ctime that a lost outcome has left on a file shows under its other names.
        for event in self.cut_short.range(first..).map(|&at| &self.events[at]) {
            let is_shared = |path: &&str| {
                let inode = event.before.inode(path);
                inode.is_some_and(|it| event.before.names_of(it).count() > 1)
            };
            paths.extend(
                event
                    .touched()
                    .into_iter()
                    .filter(is_shared)
                    .map(str::to_owned),
            );
        }
        // What a restore has just built in the store has no records, and a ctime as near to the crash.
        for event in self.cut_short.range(first..).map(|&at| &self.events[at]) {
            let is_new =
                |path: &&str| event.actor().is_none() && !event.before.is_dir(parent(path));
            paths.extend(
                event
                    .touched()
                    .into_iter()
                    .filter(is_new)
                    .map(str::to_owned),
            );
        }
        // A cache's marker stands for all earlier history of its name, also of what was moved there.
        for event in self
            .events_since(since)
            .iter()
            .filter(|_| self.may_lack_caches)
        {
            let moved = event.touched().into_iter().filter(|path| {
                let inode = event
                    .before
                    .inode(path)
                    .filter(|_| event.before.is_dir(path));
                let mut names = inode.into_iter().flat_map(|it| event.after.names_of(it));
                names.any(|name| name.ends_with("node_modules"))
            });
            paths.extend(moved.map(str::to_owned));
        }
        // Changes there leave no record, so the gap of a crash may begin before them.
        let mut touched = self.events_since(since).iter().flat_map(Event::touched);
        if self.has_gap && touched.any(|path| within(path, SKIPPED)) {
            paths.insert(SKIPPED.into());
        }
        let mut paths = self.related(paths, first);
        // What came into a directory unseen may have been there under its other names.
        for path in paths.clone() {
            let name = path.rsplit('/').next().unwrap_or_default();
            let dirs = self.related([parent(&path).to_owned()].into(), first);
            paths.extend(dirs.iter().map(|dir| join(dir, name)));
        }
        let listings = paths.iter().map(|path| parent(path).to_owned());
        Doubtful {
            listings: self.related(listings.chain(stirred).collect(), first),
            paths,
            is_everything: since < self.expired_before,
            has_caches: self.may_lack_caches,
            has_unclear_gap: self.has_gap && self.was_clock_set_back,
        }
    }
}
