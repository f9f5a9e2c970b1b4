//! Forks `app` into `try` and merges that back, and holds both to the promises.
//!
//! No two edits write the same line, so the lines of the three trees say what a merge must keep.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use serde::Deserialize;

use super::commands::{self, PathLeft, Restored, Typed, read, restored};
use super::fault::{Checked, promise};
use super::machine::Machine;
use super::record::Record;
use super::scenario::{Earlier, FORK, FORKED, SKIPPED, Settle};
use super::snapshot::{Snapshot, Version, in_git, join, within};
use crate::api::{self, Workspace};
use crate::error::Result;

/// The paths below a directory, from there.
type Files = BTreeMap<String, Rc<Version>>;

#[derive(Deserialize)]
struct Forked {
    from_present: Vec<String>,
    unrestored: Vec<PathLeft>,
}

/// What a merge is held to.
pub struct Attempt {
    /// The fork when it was made, or last merged.
    base: Files,
    /// The origin then, if it was the same.
    in_step: Option<Rc<Snapshot>>,
}

fn below(tree: &Snapshot, top: &str) -> Files {
    let inner = tree.0.iter().filter_map(|(path, node)| {
        Some((
            path.strip_prefix(top)?.strip_prefix('/')?.into(),
            node.version.clone(),
        ))
    });
    inner.collect()
}

/// Without what no merge brings.
fn sources(tree: &Snapshot, top: &str) -> Files {
    let mut files = below(tree, top);
    files.retain(|path, _| {
        let is_cached = path.contains("node_modules/")
            || (path.ends_with("node_modules") && tree.is_dir(&join(top, path)));
        !in_git(path) && !is_cached && !within(&join(FORKED, path), SKIPPED) && !within(path, "wt")
    });
    files
}

/// The files of two trees that differ. A merge writes bytes, and may fill holes.
fn differing<'a>(one: &'a Files, other: &'a Files) -> BTreeSet<&'a String> {
    let file = |files: &'a Files, path| {
        let version = files.get(path).filter(|it| !it.is_dir());
        version.map(|it| (it.mode, &it.bytes, &it.xattrs))
    };
    let paths = one.keys().chain(other.keys());
    paths
        .filter(|path| file(one, *path) != file(other, *path))
        .collect()
}

/// The files that have each line.
fn lines(files: &Files) -> HashMap<String, Vec<&String>> {
    let mut found = HashMap::<_, Vec<_>>::new();
    for (path, version) in files.iter().filter(|(_, it)| it.is_file()) {
        let data = version.data.iter();
        let parts = data.map(|range| &version.bytes[range.start as usize..range.end as usize]);
        let lines = parts.flat_map(|part| part.split(|byte| b"\n\0".contains(byte)));
        for line in lines.filter(|line| line.contains(&b'.')) {
            let line = String::from_utf8_lossy(line).into_owned();
            found.entry(line).or_default().push(path);
        }
    }
    found
}

fn read_tree(machine: &Machine, last: &Snapshot) -> Rc<Snapshot> {
    let tree = Snapshot::read(&machine.root, last).expect("the tree can be read");
    machine.pause();
    tree.into()
}

/// `None` if it makes no sense in this world, or history rightly does not know the instant.
pub fn fork(machine: &Machine, record: &Record, op: Earlier) -> Checked<Option<Attempt>> {
    let (then, doubtful) = (&record.moments[op].tree, record.doubtful(op));
    let is_repository = |tree: &Snapshot| tree.is_dir(&join(FORKED, ".git"));
    let is_possible = is_repository(then) && is_repository(&record.tree) && !record.tree.has(FORK)
        // Git would take that for a real repository, and miss its objects.
        && !record.tree.has(&join(FORKED, ".git/objects"));
    let Some(when) = record.time_before(op).filter(|_| is_possible) else {
        return Ok(None);
    };
    let (dir, branch) = (machine.root.join(FORK), None);
    let workspace = Workspace::open(&machine.stand_in(FORKED))?;
    let report = api::fork(
        &workspace,
        &api::ForkOptions { when, dir, branch },
        &|_, _| (),
    );
    let after = read_tree(machine, &record.tree);
    let mut changed = record.tree.touched(&after);
    changed.retain(|path| report.is_err() || !within(path, FORK));
    promise!(
        changed.is_empty(),
        "a fork changes nothing else",
        "{changed:?}"
    );
    let report: Forked = match report {
        Err(_) if !doubtful.is_empty() || record.was_clock_set_back => return Ok(None),
        report => read(&report?),
    };
    let named = report.unrestored.iter().map(|left| &left.path);
    let named = Vec::from_iter(
        named
            .chain(&report.from_present)
            .map(|path| join(FORKED, path)),
    );
    for path in &named {
        let is_true = doubtful.covers(path) || within(path, SKIPPED);
        promise!(
            is_true,
            "a fork leaves out a path only for a true reason",
            "{path}: {:?}",
            report.unrestored
        );
    }
    let (wanted, got) = (below(then, FORKED), below(&after, FORK));
    let is_blurred = record.moments[op].is_in_gap && record.has_baseline;
    for path in wanted.keys().chain(got.keys()).filter(|_| !is_blurred) {
        let origin = join(FORKED, path);
        let is_worktree = within(path, ".git/worktrees") || within(path, "wt");
        promise!(
            wanted.get(path) == got.get(path)
                || is_worktree
                || within(&origin, SKIPPED)
                || named.iter().any(|named| within(&origin, named)),
            "a fork is the tree of its instant",
            "{path} is {:?}, and was {:?}",
            got.get(path),
            wanted.get(path)
        );
    }
    for (path, node) in after.0.iter().filter(|(path, _)| within(path, FORK)) {
        let names = Vec::from_iter(after.names_of(node.inode));
        let is_apart = names.iter().all(|name| within(name, FORK));
        promise!(
            is_apart,
            "a fork shares no file with its origin",
            "{path}: {names:?}"
        );
    }
    Ok(Some(Attempt::at(&after)))
}

fn merge(dir: &Path, settle: Settle, dry_run: bool) -> Result<Restored> {
    let options = api::MergeOptions {
        fork: Path::new("..").join(FORK),
        on_conflict: settle.into(),
        dry_run,
        command: "merge".into(),
    };
    Ok(restored(&api::merge(
        &Workspace::open(dir)?,
        &options,
        &|_, _| (),
    )?))
}

impl Attempt {
    fn at(tree: &Rc<Snapshot>) -> Self {
        let base = sources(tree, FORK);
        let in_step = (base == sources(tree, FORKED)).then(|| tree.clone());
        Self { base, in_step }
    }

    /// Neither side's work is lost, and what the fork took out is gone.
    fn check_lines(&self, before: &Snapshot, after: &Snapshot, keeps_logs: bool) -> Checked {
        let all = [
            sources(before, FORKED),
            sources(before, FORK),
            sources(after, FORKED),
        ];
        let ([ours, theirs, merged], base) = (all.each_ref().map(lines), lines(&self.base));
        // The checkout may have moved a file to where no merge looks.
        let everything = below(after, FORKED);
        let anywhere = lines(&everything);
        let is_log = |path: &&String| {
            [FORKED, FORK]
                .iter()
                .any(|top| before.is_log(&join(top, path)))
        };
        let is_logged = |line: &String| {
            let mut paths = [&base, &ours, &theirs]
                .into_iter()
                .filter_map(|it| it.get(line))
                .flatten();
            keeps_logs && paths.any(is_log)
        };
        for line in ours
            .keys()
            .chain(theirs.keys())
            .filter(|line| !is_logged(line))
        {
            let [was, here, there, now] =
                [&base, &ours, &theirs, &merged].map(|it| it.get(line).map_or(0, Vec::len));
            promise!(
                anywhere.contains_key(line) || here + there <= was,
                "a merge loses no work",
                "{line} is gone"
            );
            let is_taken_out = there == 0 && ours.get(line) == base.get(line);
            promise!(
                now == 0 || !is_taken_out,
                "a merge brings all of the fork's work",
                "{line} stays"
            );
        }
        Ok(())
    }

    /// With `undoes`, it takes the merge back and makes it again.
    pub fn merge(
        &mut self,
        machine: &Machine,
        before: &Rc<Snapshot>,
        settle: Settle,
        undoes: bool,
    ) -> Checked {
        if !before.is_dir(FORK) || !before.is_dir(&join(FORKED, ".git")) {
            return Ok(());
        }
        let dir = machine.stand_in(FORKED);
        let (preview, report) = (merge(&dir, settle, true)?, merge(&dir, settle, false)?);
        let after = read_tree(machine, before);
        let paths =
            |report: &Restored| Vec::from_iter(report.changes.iter().map(|it| it.path.clone()));
        let is_shown = paths(&report)
            .iter()
            .all(|path| paths(&preview).contains(path));
        promise!(
            is_shown && !report.rolled_back,
            "a merge does what its preview showed",
            "{preview}, then {report}"
        );
        let mut changed = before.differences(&after);
        changed.retain(|path| report.step.is_none() || !within(path, FORKED) || in_git(path));
        promise!(
            changed.is_empty(),
            "a merge changes only the checkout's files",
            "{changed:?}: {report}"
        );
        let is_ours_idle =
            |then: &Rc<Snapshot>| then.touched(before).iter().all(|it| !within(it, FORKED));
        let has_leftovers = below(before, FORKED).len()
            != sources(before, FORKED).len() + below(before, &join(FORKED, ".git")).len() + 1;
        if self.in_step.as_ref().is_some_and(is_ours_idle) && !has_leftovers {
            let (ours, theirs) = (sources(&after, FORKED), sources(&after, FORK));
            let wrong = differing(&ours, &theirs);
            promise!(
                wrong.is_empty(),
                "a merge into an idle checkout gives the fork",
                "{wrong:?}: {report}"
            );
        }
        if report.conflicts.is_empty() {
            self.check_lines(before, &after, !report.kept_logs.is_empty())?;
        } else if report.step.is_none()
            && report.exit_code != 0
            && merge(&dir, settle, true)?.exit_code != 0
        {
            return Ok(());
        }
        if undoes && report.step.is_some() {
            commands::preview(&dir, &Typed::Undo { is_redo: false }, "undo")?.commit()?;
            let undone = read_tree(machine, &after);
            let wrong = before.differences(&undone);
            promise!(
                wrong.is_empty(),
                "every restore can be undone",
                "{wrong:?}: {report}"
            );
            let again = merge(&dir, settle, false)?;
            let (first, second) = (
                below(&after, FORKED),
                below(&read_tree(machine, &undone), FORKED),
            );
            let wrong = differing(&first, &second);
            promise!(
                wrong.is_empty(),
                "a merge that was undone can be made again",
                "{wrong:?}: {again}"
            );
        }
        let again = merge(&dir, Settle::Stop, false)?;
        let is_idle = again.changes.is_empty() && again.exit_code == 0;
        promise!(
            is_idle,
            "merging again brings only what is new",
            "{report}, then {again}"
        );
        if report.step.is_some() || !report.conflicts.is_empty() || !report.kept_logs.is_empty() {
            *self = Self::at(&read_tree(machine, &after));
        }
        Ok(())
    }
}
