//! Holds one restore to the promises.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::commands::Restored;
use super::expect::{Expected, repository};
use super::fault::{Checked, promise};
use super::record::Doubtful;
use super::scenario::SKIPPED;
use super::snapshot::{Snapshot, Version, in_git, overlap, within};

/// A restore that has ended. The paths in its reports are from the workspace's root.
pub struct Outcome<'a> {
    pub expected: &'a Expected,
    pub doubtful: &'a Doubtful,
    pub preview: &'a Restored,
    /// `None` if the command was killed, and the next daemon finished for it.
    pub report: Option<&'a Restored>,
    /// The tree at the preview, when the commit began, and when it had ended.
    pub seen: &'a Snapshot,
    pub before: &'a Snapshot,
    pub after: &'a Snapshot,
    /// All that has changed since the operation that it reaches back to.
    pub touched_since: BTreeSet<&'a str>,
    /// The trees that history cannot tell from the wanted one.
    pub blurred_with: Vec<Rc<Snapshot>>,
    /// Every name that the files have had which changed after the preview.
    pub names_of_newer: BTreeSet<String>,
    pub is_short_of_room: bool,
    pub is_disk_full: bool,
    /// A step has destroyed something in the skipped path, which must therefore be named.
    pub has_skipped_loss: bool,
}

fn lists(report: &Restored, path: &str) -> bool {
    report.changes.iter().any(|done| match &done.from {
        Some(from) => within(path, from) || within(path, &done.path),
        None => path == done.path || (done.action == "remove" && within(path, &done.path)),
    })
}

/// A dev server must not keep every rewind from being whole, so caches and growing logs are no work.
fn is_tool_output(path: &str, seen: &Snapshot, now: &Snapshot) -> bool {
    let grows = |name: &str| {
        seen.at(name)
            .zip(now.at(name))
            .is_some_and(|(old, new)| new.bytes.starts_with(&old.bytes))
    };
    let mut names = now
        .inode(path)
        .into_iter()
        .flat_map(|inode| now.names_of(inode));
    names.any(|name| name.contains("node_modules/") || (name.ends_with(".log") && grows(name)))
}

fn left(report: &Restored) -> impl Iterator<Item = &str> {
    let left = report.unrestored.iter().chain(&report.conflicts);
    left.map(|left| left.path.as_str())
}

impl Outcome<'_> {
    pub fn check(&self) -> Checked {
        self.check_newer_work()?;
        self.check_reach()?;
        // One that was killed has not said how far a full disk let it get.
        if self.report.is_some() || !self.is_disk_full {
            self.check_result(self.report.unwrap_or(self.preview))?;
        }
        self.report
            .map_or(Ok(()), |report| self.check_statements(report))
    }

    /// What changed between the preview and the commit.
    fn newer(&self) -> BTreeSet<&str> {
        self.seen.touched(self.before)
    }

    fn is_near_newer(&self, path: &str) -> bool {
        let names = |tree: &Snapshot, newer: &str| {
            tree.inode(newer)
                .is_some_and(|inode| self.after.inode(path) == Some(inode))
        };
        let mut newer = self.newer().into_iter();
        newer.any(|newer| {
            overlap(path, newer) || names(self.seen, newer) || names(self.before, newer)
        })
    }

    /// Nothing tells a plan that another name of its file has moved unseen since the preview.
    fn lists(&self, report: &Restored, path: &str) -> bool {
        let inode = self
            .before
            .inode(path)
            .filter(|_| self.is_unseen_newer(path));
        let names = inode.into_iter().flat_map(|it| self.seen.names_of(it));
        names.chain([path]).any(|name| lists(report, name))
    }

    fn is_unseen_newer(&self, path: &str) -> bool {
        self.doubtful.covers(path) && self.newer().contains(path)
    }

    /// What has changed, but for what a lack of room has left half done, and is named for that.
    fn changed(&self, report: &Restored) -> BTreeSet<&str> {
        let may_be_cut_short = self.is_short_of_room && !self.expected.is_all_or_nothing;
        let is_named = |path: &str| {
            let inode = self.after.inode(path);
            left(report)
                .any(|named| named == path || (inode.is_some() && self.after.inode(named) == inode))
        };
        let mut changed = self.before.differences(self.after);
        changed.retain(|path| !(may_be_cut_short && is_named(path)));
        changed
    }

    /// Whether newer work is why `path` is not as `wanted`.
    fn is_left_to_newer(&self, path: &str, wanted: Option<&Rc<Version>>, is_done: bool) -> bool {
        // A revert is merged again with what has become of its files, and keeps git's if those have changed.
        if self.expected.is_all_or_nothing {
            return self.is_near_newer(path)
                || self.names_of_newer.contains(path)
                || (in_git(path) && self.newer().into_iter().any(in_git));
        }
        // A new worktree comes to share git's directory.
        if in_git(path) && self.newer().iter().any(|it| it.contains(".git/worktrees")) {
            return true;
        }
        // Newer work at a file that the plan had no need to change is no failure of that plan.
        let inode = self.after.inode(path);
        let mut names = inode
            .into_iter()
            .flat_map(|it| self.seen.names_of(it))
            .chain([path]);
        self.is_near_newer(path) && (!is_done || names.any(|name| self.seen.at(name) == wanted))
    }

    fn check_newer_work(&self) -> Checked {
        let Self {
            seen,
            before,
            after,
            ..
        } = *self;
        for path in seen
            .differences(before)
            .into_iter()
            .filter(|path| before.is_file(path))
        {
            let bytes = |tree: &Snapshot, path: &str| tree.at(path).map(|it| it.bytes.clone());
            let was_seen = seen
                .paths()
                .any(|old| bytes(seen, old) == bytes(before, path));
            let is_kept = after
                .paths()
                .any(|new| bytes(after, new) == bytes(before, path));
            // A revert may merge with it.
            let mut new_lines = before
                .lines(path)
                .filter(|line| seen.lines(path).all(|old| old != *line));
            let is_merged = self.expected.is_all_or_nothing
                && before.text(path).is_some()
                && new_lines.all(|line| {
                    after
                        .paths()
                        .any(|new| after.lines(new).any(|it| it == line))
                });
            promise!(
                was_seen || is_kept || is_merged || is_tool_output(path, seen, before),
                "bytes that the preview did not see are never replaced",
                "{path} was {:?}, and is {:?}",
                before.at(path),
                after.at(path)
            );
        }
        Ok(())
    }

    fn check_reach(&self) -> Checked {
        let Self {
            expected,
            before,
            after,
            ..
        } = *self;
        for path in before.differences(after) {
            // A directory that came unseen may have taken the place of an older one, with all in it.
            let is_doubted = after.has(path)
                && self.doubtful.covers(path)
                && left(self.preview).any(|named| within(path, named));
            // A directory that has moved keeps what newer work is in.
            let holds_left = after.is_dir(path)
                && (self.report.into_iter().flat_map(left)).any(|named| within(named, path));
            promise!(
                expected.wanted.contains_key(path)
                    || is_doubted
                    || holds_left
                    || expected.free.contains(path)
                    || self.is_near_newer(path),
                "a restore changes only what it was asked about",
                "{path} was {:?}, and is {:?}",
                before.at(path),
                after.at(path)
            );
            // A cache is no work, so below a path that the preview has, it goes back whatever has become of it.
            let mut named =
                left(self.preview).chain(self.preview.changes.iter().map(|it| &*it.path));
            let is_cache_again = self.newer().contains(path)
                && format!("{path}/").contains("node_modules/")
                && named.any(|top| within(path, top));
            // What was shown needs its directory, even if newer work has removed that.
            let is_parent_again = after.is_dir(path)
                && !before.has(path)
                && self.newer().contains(path)
                && self.preview.changes.iter().any(|it| within(&it.path, path));
            let is_merged_again = expected.is_all_or_nothing
                && (self.is_near_newer(path)
                    || self.names_of_newer.iter().any(|it| within(path, it)));
            promise!(
                self.lists(self.preview, path)
                    || is_cache_again
                    || is_parent_again
                    || is_merged_again,
                "a restore does no more than its preview showed",
                "{path} was {:?}, and is {:?}",
                before.at(path),
                after.at(path)
            );
        }
        Ok(())
    }

    fn check_result(&self, report: &Restored) -> Checked {
        let Self {
            expected,
            before,
            after,
            ..
        } = *self;
        let is_done = report.exit_code == 0;
        let uncovered = || report.uncovered.iter().map(|place| place.path.as_str());
        let is_stopped =
            (left(report).next().is_some() && report.changes.is_empty()) || report.rolled_back;
        for (path, wanted) in &expected.wanted {
            // What is new in a skipped path has destroyed nothing, and the rule says to leave it.
            let is_skipped = within(path, SKIPPED) && (wanted.is_none() || !self.has_skipped_loss);
            // Nor has what is new in a cache, so that leaves no trace in its step once it has expired.
            let is_forgotten =
                wanted.is_none() && expected.links.is_none() && self.doubtful.covers_cache(path);
            let is_earlier = self
                .blurred_with
                .iter()
                .any(|it| it.at(path) == after.at(path));
            if after.at(path) == wanted.as_ref() || is_skipped || is_forgotten || is_earlier {
                continue;
            }
            // A git directory that a revert keeps stays whole, and only its refs are named.
            let git_dir = |path: &str| path.split_once(".git/").map(|(top, _)| top.to_owned());
            let is_kept = |named| {
                expected.is_all_or_nothing && in_git(path) && git_dir(named) == git_dir(path)
            };
            let is_named = left(report)
                .chain(uncovered())
                .any(|named| overlap(path, named))
                || uncovered().any(is_kept);
            // The ctime that a lost outcome has left under another name passes for newer work.
            let has_lost_name =
                |inode| after.names_of(inode).count() < before.names_of(inode).count();
            let is_newer = self.is_left_to_newer(path, wanted.as_ref(), is_done)
                || (self.report.is_none() && after.inode(path).is_some_and(has_lost_name));
            let detail = || format!("{path} should be {wanted:?}, and is {:?}", after.at(path));
            promise!(!is_done || is_newer, "exit 0 means equal", "{}", detail());
            promise!(
                is_named || is_newer || is_stopped,
                "each path that differs is named",
                "{}",
                detail()
            );
        }
        for place in uncovered() {
            promise!(
                self.touched_since.iter().any(|path| overlap(path, place)),
                "a place is called uncovered only if it has changed",
                "{place} has not"
            );
        }
        for path in left(report) {
            promise!(
                self.doubtful.covers(path)
                    || !self.newer().is_empty()
                    || expected.may_conflict
                    || self.is_disk_full,
                "a path is left only for a true reason",
                "nothing kept {path} from being restored"
            );
        }
        promise!(
            is_done || left(report).chain(uncovered()).next().is_some() || !report.logs.is_empty(),
            "exit 3 names a path",
            "it names none"
        );
        promise!(
            !is_stopped || self.changed(report).is_empty(),
            "a restore that stops has changed nothing",
            "it changed {:?}",
            before.differences(after)
        );
        let newer = self.newer();
        let is_output = |path: &str| {
            (newer.contains(path) && is_tool_output(path, self.seen, before))
                || (!report.logs.is_empty() && before.is_log(path))
        };
        for log in &report.logs {
            promise!(
                before.is_log(&log.path) && (expected.may_conflict || !self.newer().is_empty()),
                "a log stays only if somebody else has written to it",
                "{log:?}"
            );
        }
        if let Some(lines) = &expected.lines {
            let broken = lines.broken_by([before, after], is_done && newer.is_empty(), is_output);
            promise!(
                broken.is_none(),
                "a revert takes back its lines and no others",
                "{}",
                broken.unwrap_or_default()
            );
        }
        match &expected.links {
            Some(then) if is_done && self.newer().is_empty() && self.blurred_with.is_empty() => {
                self.check_links(then)
            }
            _ => Ok(()),
        }
    }

    fn check_links(&self, then: &Snapshot) -> Checked {
        let is_wanted =
            |path: &&str| self.expected.wanted.contains_key(*path) && !within(path, SKIPPED);
        for path in then
            .paths()
            .filter(|path| is_wanted(path) && then.is_file(path))
        {
            // A name in another repository that needs no change is not among the restored paths.
            let is_joined = |name: &&str| {
                let changes = |name: &str| self.before.at(name) != then.at(name);
                repository(then, name) == repository(then, path)
                    || (changes(name) && changes(path))
                    || self.before.inode(name) == self.before.inode(path)
            };
            let [wanted, has] = [then, self.after].map(|tree| {
                let names = tree
                    .inode(path)
                    .into_iter()
                    .flat_map(|inode| tree.names_of(inode));
                Vec::from_iter(names.filter(is_wanted).filter(is_joined))
            });
            promise!(
                wanted == has,
                "hard links come back",
                "{wanted:?} were one file, and now {has:?} are"
            );
        }
        Ok(())
    }

    fn check_statements(&self, report: &Restored) -> Checked {
        let Self { before, after, .. } = *self;
        let (changed, touched) = (self.changed(report), before.touched(after));
        for path in &changed {
            promise!(
                self.lists(report, path),
                "a report lists all that was changed",
                "it leaves out {path}"
            );
        }
        for done in report.changes.iter().filter(|_| !report.rolled_back) {
            // What lies in a directory that moves goes by the directory's new name.
            let is_in_moved = report
                .changes
                .iter()
                .any(|it| it.from.is_some() && within(&done.path, &it.path));
            let is_true = match &*done.action {
                "create" => after.has(&done.path),
                "remove" => before.has(&done.path) || is_in_moved,
                _ if self.is_unseen_newer(&done.path) => continue,
                _ => after.has(&done.path) || done.path.is_empty(),
            };
            promise!(
                is_true && (is_in_moved || touched.iter().any(|path| within(path, &done.path))),
                "a report lists only what was changed",
                "{done:?}"
            );
        }
        promise!(
            changed.is_empty() || report.step.is_some(),
            "a restore that changes something is a step",
            "it changed {changed:?}"
        );
        let knows = |id: &str| {
            let mut reflogs = after
                .paths()
                .filter(|path| in_git(path) && path.ends_with("logs/HEAD"));
            reflogs.any(|path| {
                after
                    .lines(path)
                    .any(|line| line.split(' ').nth(1) == Some(id))
            })
        };
        if report.exit_code == 0 {
            for commit in &report.lost_commits {
                promise!(
                    !knows(&commit.id),
                    "a commit that is called lost is gone",
                    "{commit:?}"
                );
            }
            for commit in report.kept_commits.iter().filter(|commit| {
                before.paths().any(|path| {
                    before
                        .lines(path)
                        .any(|line| line.split(' ').nth(1) == Some(&commit.id))
                })
            }) {
                promise!(
                    knows(&commit.id),
                    "a commit that is called kept is there",
                    "{commit:?}"
                );
            }
        }
        Ok(())
    }
}
