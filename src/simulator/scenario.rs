//! What a scenario is made of. Its `Debug` form is Rust, ready to paste into `regressions`.
//!
//! Invariant: any list of operations is a scenario. One that cannot be done, as when its file is
//! missing, does nothing. That is what lets shrinking drop any of them.

use std::ops::Range;

/// From the workspace's root, which is itself the empty path.
pub type Path = &'static str;
/// The position of an earlier operation in the list. As an instant, it is the one just before that.
pub type Earlier = usize;
/// A number that no other edit has. It makes the lines that an edit writes unique.
pub type Tag = u32;

/// Where the repositories are. The last two are the places for a linked worktree of the first.
pub const CHECKOUTS: [Path; 4] = ["app", "lib", "app/wt", "wt"];

/// The checkout that is forked, and the place of its fork.
pub const FORKED: Path = "app";
pub const FORK: Path = "try";
/// A `skip` rule covers it.
pub const SKIPPED: Path = "app/tmp";

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Setup {
    pub baseline: bool,
    /// The setting `scope = "repository"`.
    pub by_repository: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Actor {
    User,
    /// Each has one conversation, and works in the checkout of that number.
    Agent(usize),
}

/// What an agent leaves at work, for the prompt that it had then.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Background {
    Subagent,
    /// A process that has outlived its tool call, and has lost its parent.
    Job,
}

/// What one command does to the files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edit {
    /// Creates or truncates a file, and writes text.
    Write(Path, Tag),
    /// Replaces the line of this number, in place.
    Line(Path, usize, Tag),
    /// The same as an editor does it, by renaming a new file over the old one.
    Save(Path, usize, Tag),
    /// Replaces one line near each end, which makes two hunks.
    Ends(Path, Tag),
    Append(Path, Tag),
    /// Writes bytes that are not text at this offset.
    Patch(Path, u64, Tag),
    Truncate(Path, u64),
    /// Makes a hole of the block of this number.
    Punch(Path, u64),
    Chmod(Path, u32),
    Xattr(Path, Tag),
    Mkdir(Path),
    Symlink(Path, Tag),
    Link(Path, Path),
    Move(Path, Path),
    /// As `rm -r` does.
    Remove(Path),
    /// Writes git's files for a commit in this checkout.
    Commit(Path, Tag),
    AddWorktree(Path),
    RemoveWorktree(Path),
    /// Makes the second path as the first is, the way that git checks a file out or merges it.
    CheckOut(Path, Path),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Instant {
    Time(Earlier),
    /// By the id of the step that the operation became.
    Before(Earlier),
}

/// The step that an operation became, or the prompt or session of that step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Step(Earlier),
    PromptOf(Earlier),
    SessionOf(Earlier),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settle {
    Stop,
    Ours,
    Theirs,
    Markers,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Rewind(Instant),
    RewindUnseen(Instant),
    RewindPath(Instant, Path),
    RestoreFrom(Instant, Path),
    Undelete(Path),
    Revert(Work, Settle),
    RevertPath(Work, Path),
    RevertHunk(Work, Path, usize),
    Undo,
    Redo,
    /// From the prompt of that operation on.
    Retry(Earlier, Settle),
}

/// What happens between the preview of a restore and its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Meanwhile {
    Nothing,
    /// An edit while a terminal asks, which then commits the plan that it holds.
    AtTerminal(Actor, Edit),
    /// An edit while the page shows the preview. Confirming it is a new request.
    OnPage(Actor, Edit),
    /// The command and the daemon die after this many actions. The next daemon finishes the restore.
    Killed(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// A command, or an agent's tool call. With nothing mounted, it is not recorded.
    Do(Actor, Edit),
    /// The same with two edits.
    DoBoth(Actor, Edit, Edit),
    Prompt(usize),
    /// A restore that is run in this directory.
    Restore(Path, Request, Meanwhile),
    /// Takes back the restore just before, with `undo` or `redo`.
    TakeBack,
    /// Compares the views of history with the record. `diff` compares with that instant.
    Look(Earlier),
    Unmount,
    Crash,
    Mount,
    /// Lets the indexer and the baseline catch up.
    Idle,
    /// Lets this many seconds pass.
    Wait(i64),
    /// Sets the clock forward or back by this many seconds.
    SetClock(i64),
    DiskFull(bool),
    QuotaFull(bool),
    Gc,
    GcBefore(Earlier),
    /// Makes a snapshot. The user makes the edits just after its instant, after its look at the tree,
    /// before its files are read, and when a busy one is.
    BackUp([Option<Edit>; 4]),
    /// Recovers from the latest snapshot into a new directory, and rewinds that to the instant. The
    /// number decides what is damaged in the repository. With 0, nothing is.
    Recover(u8, Earlier),
    /// The agent starts one, in the place of its last.
    Launch(usize, Background),
    InBackground(usize, Background, Edit),
    /// The agent hears that it has ended, and goes back to that prompt.
    Notice(usize, Background),
    /// Forks that instant. Only edits and merges may follow.
    Fork(Earlier),
    /// Merges the fork. With `true`, undoes that and merges again.
    Merge(Settle, bool),
    /// Reverts that operation's prompt from the main checkout, if it worked only in a linked worktree.
    RevertMerged(Earlier),
    /// Has the scenario end with a server that writes to its log this often.
    Serve(u32),
}

impl Request {
    fn reference(&mut self) -> Option<&mut Earlier> {
        use Request::*;
        match self {
            Rewind(at) | RewindUnseen(at) | RewindPath(at, _) | RestoreFrom(at, _) => {
                let (Instant::Time(op) | Instant::Before(op)) = at;
                Some(op)
            }
            Revert(work, _) | RevertPath(work, _) | RevertHunk(work, ..) => {
                let (Work::Step(op) | Work::PromptOf(op) | Work::SessionOf(op)) = work;
                Some(op)
            }
            Retry(op, _) => Some(op),
            Undelete(_) | Undo | Redo => None,
        }
    }
}

impl Instant {
    pub fn op(self) -> Earlier {
        let (Self::Time(op) | Self::Before(op)) = self;
        op
    }
}

impl Op {
    fn reference(&mut self) -> Option<&mut Earlier> {
        match self {
            Self::Restore(_, request, _) => request.reference(),
            Self::Look(op)
            | Self::Fork(op)
            | Self::GcBefore(op)
            | Self::Recover(_, op)
            | Self::RevertMerged(op) => Some(op),
            _ => None,
        }
    }

    /// Plainer operations to try in its place.
    pub fn simpler(self) -> Vec<Self> {
        match self {
            Self::DoBoth(actor, one, other) => vec![Self::Do(actor, one), Self::Do(actor, other)],
            Self::Do(Actor::Agent(_), edit) => vec![Self::Do(Actor::User, edit)],
            Self::Restore(dir, request, meanwhile) => vec![
                Self::Restore(dir, request, Meanwhile::Nothing),
                Self::Restore("", request, meanwhile),
            ],
            Self::BackUp(edits) => {
                let without = |gone| std::array::from_fn(|at| edits[at].filter(|_| at != gone));
                (0..edits.len()).map(without).map(Self::BackUp).collect()
            }
            Self::InBackground(agent, _, edit) => vec![Self::Do(Actor::Agent(agent), edit)],
            Self::Recover(_, to) => vec![Self::Recover(0, to)],
            _ => Vec::new(),
        }
    }
}

/// `ops` without some. A reference to one of those passes to the next that stays.
pub fn without(ops: &[Op], dropped: Range<usize>) -> Vec<Op> {
    let mut rest = [&ops[..dropped.start], &ops[dropped.end..]].concat();
    for op in rest.iter_mut().filter_map(Op::reference) {
        *op -= (*op).clamp(dropped.start, dropped.end) - dropped.start;
    }
    rest
}
