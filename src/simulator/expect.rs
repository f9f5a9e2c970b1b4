//! What a restore must give, worked out from the record alone.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::commands::HunkLines;
use super::record::{Cause, Event, Record};
use super::scenario::{Earlier, Settle};
use super::snapshot::{Snapshot, Version, ancestors, in_git, join, overlap, within};

/// For a merge, whose result is told by its lines. No two edits write the same line.
#[derive(Debug, Default)]
pub struct Lines {
    /// Any other line that the tree has must still be in it afterwards.
    pub may_go: BTreeSet<String>,
    pub must_go: BTreeSet<String>,
    pub must_come: BTreeSet<String>,
}

/// A path that is neither wanted nor free must stay as it is.
#[derive(Default)]
pub struct Expected {
    /// The operation that it reaches back to.
    pub since: Earlier,
    pub wanted: BTreeMap<String, Option<Rc<Version>>>,
    /// The wanted paths share files as they do in this tree.
    pub links: Option<Rc<Snapshot>>,
    /// Paths for which the promises allow more than one result.
    pub free: BTreeSet<String>,
    pub lines: Option<Lines>,
    /// Later work is in its way.
    pub may_conflict: bool,
    pub is_all_or_nothing: bool,
}

/// Whether a restore that is run in a checkout covers a path.
#[derive(PartialEq)]
enum Share {
    Own,
    Foreign,
    /// Git's objects, and the directories above what belongs to another worktree.
    Common,
}

fn share(dir: &str, path: &str, trees: [&Snapshot; 2]) -> Share {
    const LINKED: [&str; 3] = [
        "app/.git/worktrees/wt",
        "app/.git/refs/heads/wt",
        "app/.git/logs/refs/heads/wt",
    ];
    let [now, then] = trees;
    let is_linked = trees.iter().any(|tree| tree.is_file(&join(dir, ".git")));
    // A branch outlives its worktree.
    let has_linked = dir == "app" && LINKED.iter().any(|top| now.has(top));
    let of_linked = LINKED.iter().any(|top| within(path, top));
    let above_linked = LINKED.iter().any(|top| within(top, path));
    let is_object = within(path, "app/.git/objects");
    // A worktree that has lost some of its parts belongs to whoever can bring them back.
    let is_whole = |tree: &Snapshot, dir: &str| {
        let points_back = |text: &str| text.ends_with(&format!("/work/{dir}/.git\n"));
        tree.has("app/.git/HEAD")
            && tree.has("app/.git/worktrees/wt/HEAD")
            && tree.has(&join(dir, ".git"))
            && tree
                .text("app/.git/worktrees/wt/gitdir")
                .is_some_and(points_back)
    };
    match () {
        () if dir.is_empty() => Share::Own,
        () if is_linked && of_linked && is_whole(now, dir) && is_whole(then, dir) => Share::Own,
        () if is_linked && (of_linked || above_linked || is_object) => Share::Common,
        () if !within(path, dir) => Share::Foreign,
        () if has_linked && within(path, "app/wt") && is_whole(now, "app/wt") => Share::Foreign,
        () if has_linked
            && of_linked
            && ["HEAD", "worktrees/wt/HEAD"]
                .iter()
                .all(|it| now.has(&join("app/.git", it))) =>
        {
            Share::Foreign
        }
        () if has_linked && (within(path, "app/wt") || of_linked || above_linked || is_object) => {
            Share::Common
        }
        () => Share::Own,
    }
}

pub fn repository<'a>(tree: &Snapshot, path: &'a str) -> Option<&'a str> {
    ancestors(path).find(|dir| tree.has(&join(dir, ".git")))
}

fn all_lines(tree: &Snapshot) -> BTreeSet<&str> {
    let files = tree.paths().filter(|path| !in_git(path));
    files.flat_map(|path| tree.lines(path)).collect()
}

fn owned<'a>(texts: impl IntoIterator<Item = &'a str>) -> BTreeSet<String> {
    texts.into_iter().map(str::to_owned).collect()
}

impl Lines {
    /// How `after` breaks these rules, if it does. `is_done` says whether the merge claims to be whole.
    /// The lines of the files that `is_output` may go or stay.
    pub fn broken_by(
        &self,
        [before, after]: [&Snapshot; 2],
        is_done: bool,
        is_output: impl Fn(&str) -> bool,
    ) -> Option<String> {
        let output = before.paths().filter(|path| is_output(path));
        let output = BTreeSet::from_iter(output.flat_map(|path| before.lines(path)));
        let (had, has) = (&all_lines(before) - &output, all_lines(after));
        let lost = had
            .difference(&has)
            .find(|line| !self.may_go.contains(**line));
        let stayed = self
            .must_go
            .iter()
            .find(|line| is_done && has.contains(line.as_str()) && !output.contains(line.as_str()));
        let missing = self
            .must_come
            .iter()
            .find(|line| is_done && !has.contains(line.as_str()));
        lost.map(|line| format!("the line {line:?} is lost"))
            .or(stayed.map(|line| format!("the line {line:?} is still there")))
            .or(missing.map(|line| format!("the line {line:?} has not come back")))
    }
}

impl Expected {
    fn want(&mut self, path: &str, tree: &Snapshot) {
        self.wanted.insert(path.into(), tree.at(path).cloned());
    }

    /// Missing directories are made for what comes back.
    fn free_above(&mut self, path: &str, now: &Snapshot) {
        let missing =
            ancestors(path).filter(|dir| !now.is_dir(dir) && !self.wanted.contains_key(*dir));
        self.free.extend(owned(missing));
    }

    fn of_subtree(since: Earlier, top: &str, then: &Rc<Snapshot>, now: &Snapshot) -> Self {
        let mut expected = Self {
            since,
            links: Some(then.clone()),
            ..Self::default()
        };
        for path in then
            .paths()
            .chain(now.paths())
            .filter(|path| within(path, top))
        {
            expected.want(path, then);
        }
        expected.free_above(top, now);
        expected
    }

    /// The tree as it was before a restore.
    pub fn taking_back(restore: &Event) -> Self {
        Self::of_subtree(restore.op, "", &restore.before, &restore.after)
    }

    pub fn rewind(record: &Record, dir: &str, to: Earlier) -> Self {
        let (then, now) = (&record.moments[to].tree, &*record.tree);
        let mut expected = Self {
            since: to,
            links: Some(then.clone()),
            ..Self::default()
        };
        for path in then.paths().chain(now.paths()) {
            match share(dir, path, [now, then]) {
                Share::Own => expected.want(path, then),
                Share::Common => _ = expected.free.insert(path.into()),
                Share::Foreign => {}
            }
        }
        expected
    }

    /// `None` unless the name was in use then, so that it means itself, and no file is in its way.
    pub fn rewind_path(record: &Record, path: &str, to: Earlier) -> Option<Self> {
        let (then, now) = (&record.moments[to].tree, &record.tree);
        let has_place = ancestors(path).all(|dir| now.is_dir(dir) || !now.has(dir));
        (then.has(path) && has_place).then(|| Self::of_subtree(to, path, then, now))
    }

    /// `None` unless a command deleted the path, in a directory that has stayed where it was.
    pub fn undelete(record: &Record, path: &str) -> Option<Self> {
        let at = record
            .events
            .iter()
            .rposition(|event| event.before.has(path))?;
        let (event, later) = (&record.events[at], &record.events[at..]);
        let is_gone = |inside: &str| {
            let inode = event.before.inode(inside);
            inode.is_some_and(|inode| event.after.names_of(inode).next().is_none())
        };
        let mut inside = event.before.paths().filter(|inside| within(inside, path));
        let is_in_place = |dir: &str| {
            later
                .iter()
                .all(|it| it.after.inode(dir) == event.before.inode(dir))
        };
        let is_plain = !record.tree.has(path)
            && event.actor().is_some()
            && event.midway.is_none()
            && (!event.before.is_dir(path) || inside.clone().count() > 1)
            && inside.all(is_gone)
            && ancestors(path).all(is_in_place);
        is_plain.then(|| Self::of_subtree(event.op, path, &event.before, &record.tree))
    }

    /// Takes back the events of these numbers, where `is_meant` says so of a path.
    fn of_events(record: &Record, events: &[usize], is_meant: impl Fn(&str) -> Share) -> Self {
        let (first, now) = (events[0], &record.tree);
        let own = || events.iter().map(|&at| &record.events[at]);
        let mut expected = Self {
            since: record.events[first].op,
            ..Self::default()
        };
        let touched = owned(own().flat_map(Event::touched));
        let related = record.related(touched.clone(), first);
        let others = (first..record.events.len()).filter(|at| !events.contains(at));
        let later = Vec::from_iter(others.flat_map(|at| record.events[at].touched()));
        let is_contested = (later.iter()).any(|path| related.iter().any(|own| overlap(path, own)));
        let is_split = related.iter().any(|path| is_meant(path) == Share::Own)
            && related.iter().any(|path| is_meant(path) == Share::Foreign);
        if is_contested || is_split {
            expected.may_conflict = true;
            let trees = record.events[first..]
                .iter()
                .flat_map(Event::trees)
                .chain([now]);
            let near = |path: &&str| related.iter().any(|own| overlap(path, own));
            expected.free = owned(trees.flat_map(|tree| tree.paths()).filter(near));
            // A file goes back to its old name in a directory that has a new one.
            let names = owned(related.iter().flat_map(|path| ancestors(path)));
            for dir in record.related(names, first) {
                let inside = related.iter().flat_map(|path| {
                    ancestors(path).map(|above| join(&dir, &path[above.len() + 1..]))
                });
                expected.free.extend(Vec::from_iter(inside));
                expected.free.insert(dir);
            }
            return expected;
        }
        // A step covers the other names of a file only in the repository in which it wrote to it.
        let is_shared = |path: &str| {
            own().flat_map(Event::trees).chain([now]).any(|tree| {
                let mut names = tree
                    .inode(path)
                    .into_iter()
                    .flat_map(|it| tree.names_of(it));
                names.any(|name| repository(now, name) != repository(now, path))
            })
        };
        // A git directory goes back whole, or not at all.
        let shares_git = |own: &String| {
            let git_of = |path| ancestors(path).find(|dir: &&str| dir.ends_with("/.git"));
            git_of(own).is_some_and(|git| later.iter().any(|path| within(path, git)))
        };
        let shared = Vec::from_iter(touched.iter().filter(|path| is_shared(path)));
        expected.may_conflict =
            touched.iter().any(shares_git) || (events.len() > 1 && !shared.is_empty());
        for path in &touched {
            match is_meant(path) {
                Share::Own if shared.iter().any(|it| within(it, path)) => {
                    _ = expected.free.insert(path.clone())
                }
                Share::Own => expected.want(path, &record.events[first].before),
                Share::Common => _ = expected.free.insert(path.clone()),
                Share::Foreign => {}
            }
        }
        expected
    }

    /// Run at the root. With `path`, only what the events did there.
    pub fn revert(record: &Record, events: &[usize], path: Option<&str>, settle: Settle) -> Self {
        let is_meant = |it: &str| match path.is_none_or(|path| within(it, path)) {
            true if overlap(it, "app/.git/objects") => Share::Common,
            true => Share::Own,
            false => Share::Foreign,
        };
        let mut lines = Lines::default();
        for event in events.iter().map(|&at| &record.events[at]) {
            for path in event.differences() {
                let old = BTreeSet::from_iter(event.before.lines(path));
                lines.may_go.extend(owned(
                    event.after.lines(path).filter(|it| !old.contains(it)),
                ));
            }
        }
        // What a command wrote goes, unless a link or a restore has put it somewhere else too.
        let is_single = |tree: &Snapshot| {
            tree.0
                .values()
                .all(|node| tree.names_of(node.inode).count() == 1)
        };
        let is_plain = |event: &Event| {
            event.actor().is_some() && event.midway.is_none() && is_single(&event.after)
        };
        if let ([only], None, Settle::Stop) = (events, path, settle)
            && record.events[*only..].iter().all(is_plain)
        {
            let event = &record.events[*only];
            lines.must_go = owned(&all_lines(&event.after) - &all_lines(&event.before));
        }
        let mut expected = Self::of_events(record, events, is_meant);
        path.inspect(|path| expected.free_above(path, &record.tree));
        // A file that turns binary has no lines to tell by.
        let is_binary = |event: &Event| {
            let mut paths = event.differences().into_iter();
            paths.any(|path| {
                [&event.before, &event.after]
                    .iter()
                    .any(|tree| tree.is_file(path) && tree.text(path).is_none())
            })
        };
        lines.must_go.retain(|line| {
            record
                .tree
                .lines("app/tmp/a")
                .all(|skipped| skipped != line)
        });
        let has_lines =
            settle != Settle::Theirs && !record.events[events[0]..].iter().any(is_binary);
        Self {
            lines: has_lines.then_some(lines),
            is_all_or_nothing: true,
            ..expected
        }
    }

    pub fn revert_hunk(record: &Record, events: &[usize], path: &str, hunk: HunkLines) -> Self {
        let own = record.related(owned([path]), events[0]);
        let is_later = |at: &usize| !events.contains(at);
        let mut later = (events[0]..record.events.len())
            .filter(is_later)
            .flat_map(|at| record.events[at].touched());
        let may_conflict = later.any(|path| own.iter().any(|own| overlap(path, own)));
        let is_alone = own.len() == 1 && !may_conflict;
        let [added, removed] = [hunk.added, hunk.removed].map(BTreeSet::from_iter);
        let elsewhere = |line: &String| {
            record
                .tree
                .paths()
                .any(|other| other != path && record.tree.lines(other).any(|it| it == line))
        };
        let lines = Lines {
            must_go: added
                .difference(&removed)
                .filter(|it| is_alone && !elsewhere(it))
                .cloned()
                .collect(),
            must_come: if is_alone { removed } else { BTreeSet::new() },
            may_go: added,
        };
        Self {
            since: record.events[events[0]].op,
            free: own,
            lines: Some(lines),
            may_conflict,
            is_all_or_nothing: true,
            ..Self::default()
        }
    }

    /// The paths of one event as they were before it, for an `undo` or `redo` that is run in `dir`.
    pub fn undo(record: &Record, dir: &str, at: usize, appended: &[String]) -> Self {
        let event = &record.events[at];
        let is_restore = matches!(event.cause, Cause::Restore { .. });
        let is_meant = |path: &str| match share(dir, path, [&record.tree, &event.before]) {
            _ if appended.iter().any(|kept| within(kept, path)) => Share::Common,
            Share::Foreign if is_restore => Share::Common,
            share => share,
        };
        // Later steps that have been undone in turn are in nobody's way.
        let is_as_left = |path: &&str| record.tree.at(path) == event.after.at(path);
        let related = record.related(owned(event.touched()), at);
        let mut near = record.tree.paths().chain(event.after.paths());
        let is_undisturbed =
            near.all(|path| is_as_left(&path) || !related.iter().any(|own| overlap(path, own)));
        let mut expected = Self::of_events(record, &[at], is_meant);
        if is_undisturbed && related.iter().all(|path| is_meant(path) == Share::Own) {
            let is_single = |path: &&str| {
                [&event.before, &event.after].iter().all(|tree| {
                    (tree.inode(path)).is_none_or(|inode| tree.names_of(inode).count() == 1)
                })
            };
            for path in event.differences().into_iter().filter(is_single) {
                expected.want(path, &event.before);
            }
        }
        Self {
            may_conflict: false,
            ..expected
        }
    }
}
