//! A prompt works in a linked worktree, its files are merged, and it is reverted in the main checkout.
//!
//! Every edit writes lines that no other does, so the lines alone tell what must go and what must stay.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::commands::Restored;
use super::edits::LINES;
use super::fault::{Checked, promise};
use super::generate::intern;
use super::record::Record;
use super::scenario::{Actor, CHECKOUTS, Earlier, Edit, Op, Tag};
use super::snapshot::{Snapshot, in_git, join, within};
use crate::error::Result;

const MAIN: &str = CHECKOUTS[0];
/// Beyond those of the generator.
const FIRST_TAG: Tag = 9000;

/// What every fourth seed does at its end.
pub fn scenario(seed: u64, record: &Record) -> Vec<Op> {
    if seed % 4 != 3 {
        return Vec::new();
    }
    let mut dice = Rng::with_seed(!seed);
    let known = CHECKOUTS[2..].iter().find(|dir| record.tree.has(dir));
    let worktree = *known.unwrap_or(&CHECKOUTS[dice.usize(2..4)]);
    let [[ours, theirs], [our_new, their_new]] = ["src/merged", "doc/moved"]
        .map(|name| [MAIN, worktree].map(|top| intern(&join(top, name))));
    let mut edit = |path, tag: Tag| match dice.u8(..8) {
        0..3 => Edit::Line(path, dice.usize(..LINES), FIRST_TAG + tag),
        3 => Edit::Save(path, dice.usize(..LINES), FIRST_TAG + tag),
        4 => Edit::Append(path, FIRST_TAG + tag),
        5 if path == theirs => Edit::Move(path, their_new),
        6 if path == theirs => Edit::Write(their_new, FIRST_TAG + tag),
        7 if path == theirs => Edit::Remove(path),
        _ => Edit::Move(path, intern(&join(MAIN, "renamed"))),
    };
    let edits = [edit(theirs, 1), edit(theirs, 2), edit(ours, 3)];
    let (user, agent) = (
        |edit| Op::Do(Actor::User, edit),
        |edit| Op::Do(Actor::Agent(2), edit),
    );
    let mut ops = vec![
        Op::Mount,
        user(Edit::AddWorktree(worktree)),
        user(Edit::Write(ours, FIRST_TAG)),
        user(Edit::CheckOut(ours, theirs)),
        Op::Prompt(2),
        agent(edits[0]),
    ];
    let first = record.moments.len() + ops.len() - 1;
    let merge = [(theirs, ours), (their_new, our_new)].map(|(from, to)| Edit::CheckOut(from, to));
    let optional = [
        (2, agent(edits[1])),
        (2, agent(Edit::Commit(worktree, FIRST_TAG))),
        (8, Op::DoBoth(Actor::User, merge[0], merge[1])),
        (2, user(edits[2])),
        (2, user(Edit::RemoveWorktree(worktree))),
    ];
    ops.extend((optional.into_iter()).filter_map(|(odds, op)| (dice.u8(..odds) > 0).then_some(op)));
    ops.extend([Op::RevertMerged(first), Op::TakeBack]);
    ops
}

fn is_in_main(path: &str) -> bool {
    within(path, MAIN) && !in_git(path) && !within(path, CHECKOUTS[2])
}

/// The lines of all files that count.
fn lines(tree: &Snapshot, counts: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let files = tree.paths().filter(|path| counts(path));
    files
        .flat_map(|path| tree.lines(path))
        .map(Into::into)
        .collect()
}

pub struct MergedPrompt {
    began: Earlier,
    worktree: &'static str,
    added: BTreeSet<String>,
    removed: BTreeSet<String>,
    /// Those that it found in the files that it changed.
    found: BTreeSet<String>,
    /// Each file that it changed, by its path in the main checkout, with its text before and after.
    files: Vec<(String, [Option<String>; 2])>,
    /// When it began, the main checkout had those files as the worktree did.
    began_alike: bool,
}

impl MergedPrompt {
    /// `None` unless these events, one after the other, changed text files of one worktree and no others.
    pub fn of(record: &Record, events: &[usize]) -> Option<Self> {
        let (first, last) = (
            &record.events[*events.first()?],
            &record.events[*events.last()?],
        );
        let trees = [&first.before, &last.after];
        let is_linked = |top: &&&str| {
            let parts = [join(top, ".git"), "app/.git/worktrees/wt/gitdir".into()];
            trees
                .iter()
                .all(|tree| parts.iter().all(|it| tree.is_file(it)))
        };
        let worktree = *CHECKOUTS[2..].iter().find(is_linked)?;
        let mut changed = trees[0].differences(trees[1]);
        changed.retain(|path| !in_git(path) && !trees.iter().any(|tree| tree.is_dir(path)));
        let file = |path: &&str| {
            let is_text = trees
                .iter()
                .all(|it| it.has(path) == it.text(path).is_some());
            let name = path
                .strip_prefix(worktree)
                .filter(|name| is_text && name.starts_with('/'))?;
            Some((
                format!("{MAIN}{name}"),
                trees.map(|tree| tree.text(path).map(Into::into)),
            ))
        };
        let files: Vec<(String, [Option<String>; 2])> =
            Option::from_iter(changed.iter().map(file))?;
        let [before, after] = trees.map(|tree| lines(tree, |path| changed.contains(path)));
        let is_in_a_row = events.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        (is_in_a_row && !files.is_empty() && record.tree.has("app/.git/HEAD")).then(|| Self {
            began: first.op,
            worktree,
            added: &after - &before,
            removed: &before - &after,
            found: before,
            began_alike: files
                .iter()
                .all(|(path, [old, _])| trees[0].text(path) == old.as_deref()),
            files,
        })
    }

    /// `before` is the tree that the revert found.
    pub fn check(&self, record: &Record, before: &Snapshot, report: &Result<Restored>) -> Checked {
        let (after, said) = (
            &record.tree,
            format!("{:?}", report.as_ref().map(Restored::to_string)),
        );
        let (changed, is_done) = (
            before.differences(after),
            matches!(report, Ok(it) if it.exit_code == 0),
        );
        promise!(
            is_done || changed.is_empty(),
            "a restore that fails has changed nothing",
            "{changed:?}: {said}"
        );
        let has = |tree: &Snapshot, side: usize| {
            (self.files.iter()).all(|(path, texts)| tree.text(path) == texts[side].as_deref())
        };
        let [old, new] = [before, after].map(|tree| lines(tree, is_in_main));
        // A file that the prompt removed may only have another name here.
        let is_plain = self.began_alike && has(before, 1) && old.is_disjoint(&self.removed);
        let is_sure = record.doubtful(self.began).is_empty() && !record.is_short_of_room;
        promise!(
            !(is_plain && is_sure) || (is_done && has(after, 0)),
            "work that was merged comes out of the main checkout",
            "{said}"
        );
        // With nothing of it here, it may be taken back in the worktree.
        if changed
            .iter()
            .all(|path| within(path, self.worktree) || in_git(path))
        {
            promise!(
                !is_done || old.is_disjoint(&self.added),
                "exit 0 means all of it",
                "{:?} stay: {said}",
                &old & &self.added
            );
            return Ok(());
        }
        promise!(
            changed.iter().all(|path| is_in_main(path)),
            "a restore changes the checkout that it is run in",
            "{changed:?}: {said}"
        );
        let (lost, gained) = (&old - &new, &new - &old);
        promise!(
            lost.is_subset(&self.added)
                && gained.is_subset(&self.found)
                && new.is_disjoint(&self.added),
            "a revert takes back its steps' lines, and no others",
            "lost {lost:?}, gained {gained:?}: {said}"
        );
        Ok(())
    }
}
