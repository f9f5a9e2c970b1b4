//! Chooses each next operation from a seed and the record, so that most of them have something to do.

use std::cell::RefCell;
use std::collections::HashSet;

use fastrand::Rng;

use super::edits::LINES;
use super::machine::AGENTS;
use super::record::Record;
use super::scenario::{
    Actor, Background, CHECKOUTS, Earlier, Edit, FORK, FORKED, Instant, Meanwhile, Op, Path,
    Request, SKIPPED, Settle, Setup, Tag, Work,
};
use super::snapshot::{Snapshot, in_git, join, within};

const NAMES: [&str; 8] = [
    "a",
    "b",
    "c",
    "src",
    "doc",
    ".env",
    "run.log",
    "node_modules",
];
/// Below one block, and past the sizes at which a deleted file is moved and a changed one is saved in ranges.
const SIZES: [u64; 8] = [0, 20, 20, 4090, 4090, 9000, 70_000, 1_100_000];
const HOUR: i64 = 3600;

pub struct Generator {
    dice: Rng,
    last_tag: Tag,
    /// Each scenario has only some kinds of trouble, so that the others get to be seen without them.
    has_gaps: bool,
    has_shortage: bool,
    has_clock_jumps: bool,
    has_gc: bool,
    has_git: bool,
    has_skips: bool,
    has_backups: bool,
    is_backed_up: bool,
    /// For the seeds that have subagents and jobs: their agent, and how many operations there have been.
    background: Option<(usize, usize)>,
    /// For the seeds that have retries: their agent.
    retrying: Option<usize>,
    /// The files that were edited lately. Work that overlaps is the hard case.
    hot: Vec<Path>,
}

pub fn intern(path: &str) -> Path {
    thread_local!(static KNOWN: RefCell<HashSet<Path>> = RefCell::default());
    KNOWN.with_borrow_mut(|known| {
        known.get(path).copied().unwrap_or_else(|| {
            let path = &*path.to_owned().leak();
            known.insert(path);
            path
        })
    })
}

/// Git's files and the checkouts themselves have edits of their own.
fn is_ordinary(path: &str) -> bool {
    !in_git(path)
        && !path.ends_with(".gitignore")
        && !CHECKOUTS.contains(&path)
        && !within(path, SKIPPED)
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        let mut dice = Rng::with_seed(seed);
        let [
            has_gaps,
            has_shortage,
            has_clock_jumps,
            has_gc,
            has_git,
            has_skips,
        ] = [3, 6, 5, 5, 3, 8].map(|odds| dice.u8(..odds) == 0);
        Self {
            dice,
            last_tag: 9,
            has_gaps,
            has_shortage,
            has_clock_jumps,
            has_gc,
            has_git,
            has_skips,
            has_backups: seed.is_multiple_of(8),
            is_backed_up: false,
            retrying: (seed % 4 == 3).then_some(seed as usize / 4 % AGENTS.len()),
            background: (seed % 4 == 1).then_some((seed as usize / 4 % AGENTS.len(), 0)),
            hot: Vec::new(),
        }
    }

    pub fn setup(&mut self) -> Setup {
        Setup {
            baseline: self.dice.u8(..4) < if self.has_gaps { 3 } else { 1 },
            by_repository: self.dice.u8(..3) == 0,
        }
    }

    pub fn length(&mut self) -> usize {
        self.dice.usize(8..24) + self.background.map_or(0, |_| 8) + self.retrying.map_or(0, |_| 8)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.dice.usize(..choices.len())]
    }

    fn pick_path<'a>(&mut self, paths: impl Iterator<Item = &'a str>) -> Path {
        let paths: Vec<&str> = paths.collect();
        self.dice.choice(paths).map_or("notes/a", intern)
    }

    fn existing(&mut self, tree: &Snapshot) -> Path {
        self.pick_path(tree.paths().filter(|path| is_ordinary(path)))
    }

    fn file(&mut self, tree: &Snapshot) -> Path {
        self.hot.retain(|path| tree.is_file(path));
        if !self.hot.is_empty() && self.dice.bool() {
            return self.hot[self
                .dice
                .usize(self.hot.len().saturating_sub(2)..self.hot.len())];
        }
        let file = self.pick_path(
            tree.paths()
                .filter(|path| is_ordinary(path) && tree.is_file(path)),
        );
        self.hot.push(file);
        file
    }

    /// A name that may or may not be in use.
    fn name(&mut self, tree: &Snapshot) -> Path {
        let is_shallow_dir = |path: &&str| {
            tree.is_dir(path) && !in_git(path) && *path != SKIPPED && path.matches('/').count() < 2
        };
        let mut path = join(
            self.pick_path(tree.paths().filter(is_shallow_dir).chain([""])),
            self.pick(&NAMES),
        );
        if self.dice.u8(..5) == 0 {
            path = join(&path, self.pick(&NAMES));
        }
        intern(&path)
    }

    fn git_edit(&mut self, tree: &Snapshot, tag: Tag) -> Edit {
        let linked = CHECKOUTS[2..].iter().find(|dir| tree.has(dir));
        match (self.dice.u8(..10), linked) {
            (0..5, None) => Edit::AddWorktree(self.pick(&CHECKOUTS[2..])),
            (0..4, Some(dir)) => Edit::RemoveWorktree(dir),
            (5, _) => Edit::Remove(self.pick(&["app/.git", "lib/.git", "lib", "wt"])),
            _ => Edit::Commit(self.pick(&["app", "lib", linked.unwrap_or(&"app")]), tag),
        }
    }

    fn edit(&mut self, tree: &Snapshot) -> Edit {
        self.last_tag += 1;
        let (tag, line) = (self.last_tag, self.dice.usize(..LINES));
        if self.has_git && self.dice.u8(..3) == 0 {
            return self.git_edit(tree, tag);
        }
        if self.has_skips && self.dice.u8(..6) == 0 {
            return self.pick(&[Edit::Write("app/tmp/a", tag), Edit::Remove(SKIPPED)]);
        }
        match self.dice.u8(..40) {
            0..5 => Edit::Write(self.name(tree), tag),
            5 => Edit::Write(self.file(tree), tag),
            6..11 => Edit::Line(self.file(tree), line, tag),
            11..14 => Edit::Save(self.file(tree), line, tag),
            14..16 => Edit::Ends(self.file(tree), tag),
            16..19 => Edit::Append(self.file(tree), tag),
            19..21 => Edit::Patch(self.file(tree), self.pick(&SIZES), tag),
            21 => Edit::Truncate(self.file(tree), self.pick(&SIZES)),
            22 => Edit::Punch(self.file(tree), self.dice.u64(..3)),
            23 => Edit::Chmod(self.existing(tree), self.pick(&[0o700, 0o755, 0o775])),
            24 => Edit::Xattr(self.existing(tree), tag),
            25 => Edit::Mkdir(self.name(tree)),
            26 => Edit::Symlink(self.name(tree), tag),
            27..30 => Edit::Link(self.file(tree), self.name(tree)),
            30..35 => Edit::Move(self.existing(tree), self.name(tree)),
            _ => Edit::Remove(self.existing(tree)),
        }
    }

    fn actor(&mut self) -> Actor {
        self.pick(&[
            Actor::User,
            Actor::User,
            Actor::Agent(0),
            Actor::Agent(0),
            Actor::Agent(1),
            Actor::Agent(2),
        ])
    }

    fn instant(&mut self, record: &Record) -> Instant {
        let op = self.dice.usize(..record.moments.len());
        self.pick(&[Instant::Time(op), Instant::Time(op), Instant::Before(op)])
    }

    /// Some earlier work, and a path that it changed.
    fn work(&mut self, record: &Record) -> (Work, Path) {
        let Some(event) = self.dice.choice(&record.events) else {
            return (Work::Step(0), "notes/a");
        };
        let (op, path) = (
            event.op,
            self.pick_path(
                event
                    .differences()
                    .into_iter()
                    .filter(|path| is_ordinary(path)),
            ),
        );
        let work = match (event.actor(), self.dice.u8(..4)) {
            (Some(Actor::Agent(_)), 0 | 1) if event.prompt().is_some() => Work::PromptOf(op),
            (Some(Actor::Agent(_)), 2) => Work::SessionOf(op),
            _ => Work::Step(op),
        };
        (work, path)
    }

    fn restore(&mut self, record: &Record) -> Op {
        let (at, (work, path)) = (self.instant(record), self.work(record));
        let then = &record.moments[at.op()].tree;
        let changed = then
            .differences(&record.tree)
            .into_iter()
            .filter(|path| then.has(path) && is_ordinary(path));
        let old = self.pick_path(
            changed
                .flat_map(|path| [path, path, super::snapshot::parent(path)])
                .filter(|it| is_ordinary(it) && !it.is_empty()),
        );
        let settle = self.pick(&[
            Settle::Stop,
            Settle::Stop,
            Settle::Stop,
            Settle::Ours,
            Settle::Theirs,
            Settle::Markers,
        ]);
        let request = match self.dice.u8(..22) {
            0..5 if self.has_gaps && self.dice.bool() => Request::RewindUnseen(at),
            0..5 => Request::Rewind(at),
            5..7 => Request::RewindPath(at, old),
            7 => Request::RestoreFrom(at, old),
            8..10 => {
                let gone = record.events.iter().flat_map(|event| event.before.paths());
                Request::Undelete(
                    self.pick_path(gone.filter(|path| is_ordinary(path) && !record.tree.has(path))),
                )
            }
            10..15 => Request::Revert(work, settle),
            15 => Request::RevertPath(work, path),
            16..18 => Request::RevertHunk(work, path, self.pick(&[0, 0, 1])),
            18..21 => Request::Undo,
            _ => Request::Redo,
        };
        self.hot.push(
            if matches!(
                request,
                Request::Revert(..) | Request::RevertPath(..) | Request::RevertHunk(..)
            ) {
                path
            } else {
                old
            },
        );
        let actor = match work {
            Work::Step(_) => self.actor(),
            Work::PromptOf(op) | Work::SessionOf(op) => record
                .event_of(op)
                .and_then(|at| record.events[at].actor())
                .unwrap_or(Actor::User),
        };
        let meanwhile = match self.dice.u8(..12) {
            // An edit that may put another hunk in the place of the one that is meant.
            5..9 if matches!(request, Request::RevertHunk(..)) => {
                self.last_tag += 1;
                Meanwhile::OnPage(actor, Edit::Line(path, self.dice.usize(..2), self.last_tag))
            }
            0 | 1 => Meanwhile::AtTerminal(actor, self.edit(&record.tree)),
            2 | 3 => Meanwhile::OnPage(actor, self.edit(&record.tree)),
            4 if self.has_gaps => Meanwhile::Killed(self.dice.usize(..4)),
            _ => Meanwhile::Nothing,
        };
        let has_git = self.has_git;
        let checkouts = CHECKOUTS
            .into_iter()
            .filter(|dir| record.tree.has(dir) && (has_git || within(old, dir)));
        Op::Restore(self.pick_path(checkouts.chain([""])), request, meanwhile)
    }

    fn trouble(&mut self, record: &Record, earlier: Earlier) -> Option<Op> {
        let is_full = !record.is_short_of_room;
        Some(match self.dice.u8(..5) {
            0 | 1 if self.has_gaps => self.pick(&[Op::Unmount, Op::Crash, Op::Idle]),
            2 if self.has_shortage => self.pick(&[Op::DiskFull(is_full), Op::QuotaFull(is_full)]),
            3 if self.has_clock_jumps => {
                Op::SetClock(self.pick(&[-1, -HOUR, -50 * HOUR, HOUR, 9000 * HOUR]))
            }
            4 if self.has_gc => self.pick(&[
                Op::Gc,
                Op::GcBefore(earlier),
                Op::Wait(25 * HOUR),
                Op::Wait(200 * HOUR),
            ]),
            _ => return None,
        })
    }

    fn backup(&mut self, tree: &Snapshot, earlier: Earlier) -> Op {
        if self.is_backed_up && self.dice.u8(..3) > 0 {
            self.is_backed_up = false;
            let damage = self.dice.u8(..);
            return Op::Recover(self.pick(&[0, damage]), earlier);
        }
        self.is_backed_up = true;
        Op::BackUp([(); 4].map(|()| self.dice.bool().then(|| self.edit(tree))))
    }

    /// More prompts of one agent, and retries of them.
    fn retry(&mut self, record: &Record) -> Option<Op> {
        let agent = self.retrying?;
        let prompted = record
            .events
            .iter()
            .filter(|event| event.prompt().is_some());
        let ops = Vec::from_iter(prompted.map(|event| event.op));
        Some(match self.dice.u8(..20) {
            0..3 => Op::Prompt(agent),
            3..7 => Op::Do(Actor::Agent(agent), self.edit(&record.tree)),
            7..10 if !ops.is_empty() => {
                let settle = self.pick(&[Settle::Stop, Settle::Stop, Settle::Ours, Settle::Theirs]);
                let meanwhile = match self.dice.u8(..6) {
                    0 => Meanwhile::AtTerminal(self.actor(), self.edit(&record.tree)),
                    1 if self.has_gaps => Meanwhile::Killed(self.dice.usize(..4)),
                    _ => Meanwhile::Nothing,
                };
                Op::Restore("", Request::Retry(self.pick(&ops), settle), meanwhile)
            }
            _ => return None,
        })
    }

    /// Its first operations leave a subagent and a job behind an earlier prompt.
    fn background(&mut self, tree: &Snapshot) -> Option<Op> {
        let (agent, count) = self.background?;
        self.background = Some((agent, count + 1));
        let what = self.pick(&[Background::Subagent, Background::Job]);
        Some(match (count, self.dice.u8(..20)) {
            (0 | 3, _) => Op::Prompt(agent),
            (1, _) => Op::Launch(agent, Background::Subagent),
            (2, _) => Op::Launch(agent, Background::Job),
            (_, 0) => Op::Launch(agent, what),
            (_, 1) => Op::Notice(agent, what),
            (_, 2..7) => Op::InBackground(agent, what, self.edit(tree)),
            (_, 7) => Op::Do(Actor::Agent(agent), self.edit(tree)),
            (4.., 8 | 9) => Op::Look(0),
            _ => return None,
        })
    }

    /// The operation of this number in the fork that every third scenario ends with.
    pub fn attempt(&mut self, record: &Record, number: usize) -> Op {
        (self.has_git, self.has_skips) = (false, false);
        let last = record.moments.len();
        let settle = self.pick(&[
            Settle::Stop,
            Settle::Stop,
            Settle::Ours,
            Settle::Theirs,
            Settle::Markers,
        ]);
        match number {
            0 => Op::Mount,
            1 if self.dice.bool() => Op::Fork(last),
            1 => Op::Fork(self.dice.usize(..last)),
            8 | 13 => Op::Merge(settle, self.dice.bool()),
            _ => {
                let side = self.pick(&[FORK, FORK, FORKED]);
                let mut nodes = record.tree.0.clone();
                nodes.retain(|path, _| within(path, side));
                match self.edit(&Snapshot(nodes)) {
                    Edit::Move(FORK, _) | Edit::Remove(FORK) => Op::Idle,
                    edit => Op::Do(self.actor(), edit),
                }
            }
        }
    }

    pub fn next(&mut self, record: &Record, is_mounted: bool, last: Option<Op>) -> Op {
        let (tree, earlier) = (&record.tree, self.dice.usize(..=record.moments.len()));
        if matches!(last, Some(Op::Restore(..))) && self.dice.u8(..3) == 0 {
            return Op::TakeBack;
        }
        if !is_mounted && self.dice.u8(..3) == 0 {
            return Op::Mount;
        }
        if let Some(op) = self.background(tree).or_else(|| self.retry(record)) {
            return op;
        }
        if self.has_backups && record.events.len() > 2 && self.dice.u8(..4) == 0 {
            return self.backup(tree, earlier);
        }
        if self.dice.u8(..5) < 2
            && let Some(op) = self.trouble(record, earlier)
        {
            return op;
        }
        match self.dice.u8(..40) {
            0..9 if record.events.len() > 2 => self.restore(record),
            9 if record.events.len() > 2 => Op::Look(earlier),
            10..15 => Op::Prompt(self.dice.usize(..AGENTS.len() + 1) % AGENTS.len()),
            15 => self.pick(&[Op::Idle, Op::Wait(90)]),
            16..22 => Op::DoBoth(self.actor(), self.edit(tree), self.edit(tree)),
            _ => Op::Do(self.actor(), self.edit(tree)),
        }
    }
}
