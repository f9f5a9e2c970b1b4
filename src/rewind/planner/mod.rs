//! Walks the wanted tree and the live one side by side, going only where they may differ.

mod attributes;
mod dirs;
mod files;
mod foreign;
mod given;
mod links;
mod skipped;

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::goal::{Goal, Target, TargetPaths, Times, Want};
use super::newer::Newer;
use super::plan::{ActionKind, ForeignRestore, Plan, STASH, Stash, Verb, stash_dir};
use super::source::Sides;
use crate::error::Result;
use crate::history::Links;
use crate::policy::Action::Skip;
use crate::store::{Instant, Seq, StepKind};
use crate::sys::{Ino, Kind, RelPath};
use crate::tree::{
    Doubt, DoubtOrError, Extras, Lookup, Node, OrDoubt, Recipe, Split, Tree, failure,
};

/// A walk may be repeated this often to learn what moves. After that it copies instead.
const PASSES_WITH_MOVES: usize = 5;

/// What one planning of a goal knows of the earlier ones.
#[derive(Debug, Default, Clone)]
pub struct Round {
    /// Later rounds compare bytes but not holes, which a disk need not keep as asked.
    pub is_first: bool,
    pub times: Times,
    /// Inodes whose mode has been opened up, to get at them.
    pub lifted: HashSet<Ino>,
    pub built: super::stage::Built,
    /// The paths of other users that the daemon has put back, and so compared.
    pub delegated: HashSet<RelPath>,
    /// The tree is to be written somewhere else, which is empty.
    pub detached: bool,
    /// The directory of the workspace that the targets' paths start from.
    pub top: RelPath,
    /// A file that was replaced is patched instead of being replaced again, so that a program which
    /// has just opened it does not write into the void.
    pub in_place: bool,
    /// When the goal was first planned, and what has been done since.
    pub seen: Option<Instant>,
    pub newer: Newer,
    pub ignores_labels: bool,
}

impl Round {
    pub fn first(goal: &Goal, kind: &StepKind) -> Self {
        Self {
            is_first: true,
            times: goal.times,
            in_place: *kind != StepKind::Rewind,
            ..Self::default()
        }
    }
}

/// What a walk finds out that it needed to know from the start.
#[derive(Default, PartialEq)]
struct Findings {
    /// Which live paths move, and where to.
    claims: HashMap<RelPath, RelPath>,
    /// The live paths that must leave an inode to its other names, with the directories above them.
    parted: BTreeSet<RelPath>,
    /// The live inodes of which the goal wants one version under one name, and another under another.
    contested: HashSet<Ino>,
    /// The live inodes with one name that are wanted as of a time when they had more.
    linked: HashSet<Ino>,
}

/// How to make the targets of `goal`, in the tree that is there, what they are in the wanted ones.
pub fn plan(sides: &Sides<'_>, goal: &Goal, round: &Round) -> Result<Plan> {
    let has_skips = |target: &Target| {
        let mut sets = sides.skips.iter();
        sets.any(|rules| rules.may_match_within(Skip, &target.path))
    };
    let mut times = match round.times {
        Times::Complete if goal.targets.iter().any(has_skips) => Times::Fresh,
        times => times,
    };
    let (scope, mut known) = (goal.paths(), Findings::default());
    let (links, changed_links) = (OnceCell::new(), OnceCell::new());
    let history = sides
        .records
        .filter(|_| !sides.skips.is_empty() && !round.detached);
    let skipped_losses =
        history.map_or(Ok(Vec::new()), |it| skipped::losses(it, goal.earliest()))?;
    // Whether a path is emptied by a move only shows once its new place has been visited, so the
    // walk is repeated until it knows. Should that not settle, copying needs no such knowledge.
    for pass in 0.. {
        let may_move = pass < PASSES_WITH_MOVES && !round.detached;
        if !may_move {
            known.claims.clear();
        }
        let mut planner = Planner {
            sides,
            goal,
            round,
            scope: &scope,
            links: &links,
            changed_links: &changed_links,
            skipped_losses: &skipped_losses,
            known: &known,
            found: Findings {
                claims: HashMap::new(),
                parted: known.parted.clone(),
                contested: known.contested.clone(),
                linked: known.linked.clone(),
            },
            may_move,
            plan: Plan::new(times),
            homes: HashMap::new(),
            stand_ins: HashMap::new(),
            uses: HashMap::new(),
            shared: Vec::new(),
            made: HashSet::new(),
            lookup: Lookup::default(),
        };
        for target in &goal.targets {
            planner.target(target)?;
        }
        planner.clear_stash()?;
        planner.list_other_names()?;
        planner.note_unsearched();
        planner.note_unmoved();
        let (mut plan, found) = (planner.plan, planner.found);
        if times == Times::Complete && !plan.left.values().all(Doubt::may_pass) {
            times = Times::Fresh;
        } else if found == known {
            plan.assign_fresh_times();
            return Ok(plan);
        }
        known = found;
    }
    unreachable!("a pass without moves claims nothing")
}

/// An inode of the wanted trees. Snapshots from several times share one instant, and there the mtime tells versions apart.
type WantedInode = (Ino, Instant, i128);

fn inode_of(want: &Node) -> WantedInode {
    (want.meta.ino, want.at, want.meta.mtime)
}

struct Planner<'a> {
    sides: &'a Sides<'a>,
    goal: &'a Goal,
    round: &'a Round,
    scope: &'a TargetPaths<'a>,
    /// The hard-linked files that the goal covers.
    links: &'a OnceCell<Links>,
    changed_links: &'a OnceCell<links::ChangedLinks>,
    skipped_losses: &'a [(Seq, RelPath)],
    /// What the pass before has found, and what this one has.
    known: &'a Findings,
    found: Findings,
    may_move: bool,
    plan: Plan,
    /// For each wanted inode with several names: its first new path, and the live inode that serves as it.
    homes: HashMap<WantedInode, (RelPath, Option<Ino>)>,
    /// Live inodes that are kept in place of a dead one with the same contents.
    stand_ins: HashMap<Ino, Ino>,
    /// The first version that is wanted of each live inode that may serve under several names.
    uses: HashMap<Ino, links::Version>,
    /// Live files that have a name besides the path at which the plan changes them, and how it does.
    shared: Vec<(Node, RelPath, Verb)>,
    /// Directories that were made because a target lies in them.
    made: HashSet<RelPath>,
    /// The targets of an undo can be thousands of neighbours.
    lookup: Lookup,
}

/// How a path is visited.
#[derive(Clone, Copy)]
struct Descent<'a> {
    wanted: &'a dyn Tree,
    at: Instant,
    deep: bool,
    /// A directory above it has moved, so to a build it is a new file.
    carried: bool,
}

/// All that is wanted at a path.
struct WantedFile<'a> {
    path: &'a RelPath,
    node: &'a Node,
    recipe: Recipe,
    extras: Extras,
    visit: Descent<'a>,
}

fn found(lookup: &OrDoubt<Option<Node>>) -> Option<&Node> {
    lookup.as_ref().ok()?.as_ref()
}

impl Planner<'_> {
    fn target(&mut self, target: &Target) -> Result<()> {
        let (path, origin) = (&target.path, target.want.origin());
        let at = target.want.at();
        let wanted = self.sides.wanted.tree(origin.map_or(at, |(_, then)| then));
        let visit = Descent {
            wanted: &*wanted,
            at,
            deep: target.deep,
            carried: false,
        };
        if self.spares(path, found(&self.live(path)))? {
            return Ok(());
        }
        if self.is_overmounted(path) {
            self.leave_overmounted(path, self.is_skipped(path, true));
            return Ok(());
        }
        if let Want::Given { given, .. } = &target.want {
            let planned = self.given(path, given, visit);
            return self.note(path, planned);
        }
        let want = origin.map_or(Ok(None), |(from, then)| {
            self.lookup.node(&*wanted, from, then)
        });
        let have = match &want {
            Ok(Some(node)) if !self.is_off_limits(path, node.meta.is_dir()) => self
                .make_parents(path, node, &*wanted)
                .and_then(|made| if made { Ok(None) } else { self.live(path) }),
            _ => self.live(path),
        };
        match (&target.want, want, have) {
            (Want::Edited { perm, bytes, .. }, Ok(Some(node)), Ok(have)) => {
                let edited = self.edited_file(path, (&node, *perm, bytes), have, visit);
                self.note(path, edited)
            }
            (Want::As { from, at }, Err(DoubtOrError::Doubt(Doubt::Closed(dir))), _)
                if self.delegation().is_some() =>
            {
                self.delegate_within(&dir, ForeignRestore::new(path, from, *at, target.deep));
                Ok(())
            }
            (_, want, have) => self.visit(path, want, have, visit),
        }
    }

    /// What is at a live path, unless the plan moves it away.
    fn live(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        let node = self.sides.have.node(path)?;
        Ok(node.filter(|_| !self.known.claims.contains_key(path)))
    }

    fn note(&mut self, path: &RelPath, planned: OrDoubt<()>) -> Result<()> {
        if let Err(doubt) = planned.split()? {
            self.plan.left.insert(path.clone(), doubt);
        }
        Ok(())
    }

    fn is_skipped(&self, path: &RelPath, is_dir: bool) -> bool {
        let mut sets = self.sides.skips.iter();
        let in_workspace = || self.round.top.join(path.as_path());
        sets.any(|rules| rules.find(Skip, &in_workspace(), is_dir).is_some())
    }

    fn is_off_limits(&self, path: &RelPath, is_dir: bool) -> bool {
        (self.goal.keep_git && path.in_git_dir()) || self.is_skipped(path, is_dir)
    }

    /// The same, and notes a path that is skipped.
    fn keeps_off(&mut self, path: &RelPath, is_dir: bool) -> bool {
        let is_off_limits = self.is_off_limits(path, is_dir);
        if is_off_limits && self.is_skipped(path, is_dir) {
            self.plan.skipped.push(path.clone());
        }
        is_off_limits
    }

    fn is_overmounted(&self, path: &RelPath) -> bool {
        self.sides
            .records
            .is_some_and(|it| path.within_any(&it.overmounted))
    }

    /// Leaves a path that another file system hides. It is named unless nothing has happened there.
    fn leave_overmounted(&mut self, path: &RelPath, is_unchanged: bool) {
        if !is_unchanged {
            let doubt = Doubt::Failed("another file system is mounted there".into());
            self.plan.left.insert(path.clone(), doubt);
        }
    }

    /// Leaves `path`, where `live` is, if it has been changed since the goal was first planned.
    fn spares(&mut self, path: &RelPath, live: Option<&Node>) -> Result<bool> {
        let Round { newer, seen, .. } = self.round;
        let is_newer = newer.has_path(path)
            || live.is_some_and(|live| newer.has(live))
            || matches!((self.sides.records, live, *seen), (Some(history), Some(live), Some(seen)) if history.changed_in_gap(live, seen)?);
        self.plan.spared.extend(is_newer.then(|| path.clone()));
        Ok(is_newer)
    }

    fn visit(
        &mut self,
        path: &RelPath,
        want: OrDoubt<Option<Node>>,
        have: OrDoubt<Option<Node>>,
        visit: Descent<'_>,
    ) -> Result<()> {
        let (wanted, live) = (found(&want), found(&have));
        let is_dir = wanted.iter().chain(&live).any(|node| node.meta.is_dir());
        if self.keeps_off(path, is_dir) {
            return Ok(());
        }
        if self.is_overmounted(path) || live.is_some_and(|live| self.is_overmounted(&live.path)) {
            let is_unchanged = match wanted.zip(live).zip(self.sides.wanted.history()) {
                Some(((want, have), history)) => {
                    want.is_unchanged()
                        && want.meta == have.meta
                        && history.touched(want)?.is_empty()
                }
                None => false,
            };
            self.leave_overmounted(path, is_unchanged);
            return Ok(());
        }
        if matches!((&want, &have), (Ok(None), Ok(None)))
            || self.spares(path, live)?
            || self.round.delegated.contains(path)
            || self.keeps_moved_out(path, live, visit.at)?
        {
            return Ok(());
        }
        let planned = want.and_then(|want| match (want, have?) {
            (None, have) => have
                .map_or(Ok(true), |have| self.remove(path, &have, visit.at))
                .map(drop),
            (Some(want), have) => match self.delegation_of(&want, have.as_ref()) {
                Some(history) => {
                    let request = ForeignRestore::new(path, &want.path, want.at, visit.deep);
                    match want.meta.kind() {
                        Kind::Dir => self.foreign_directory(history, &want, have, request),
                        _ => self.foreign_file(history, &want, have, request),
                    }
                }
                None if want.meta.is_dir() => self.directory(path, &want, have, visit),
                None => self.file(path, &want, have, visit),
            },
        });
        self.note(path, planned)
    }

    /// Whether the plan may take the thing at a live path away, to put it at `to`.
    fn claim(&mut self, live: &Node, to: &RelPath) -> bool {
        let claimed = self.known.claims.get(&live.path);
        // A file system that is mounted inside the tree has numbers of its own, and no renames to the stash.
        let movable = self.may_move
            && !live.path.is_root()
            && live.meta.ino.0 >> 48 == 0
            && self.covers(live)
            && claimed.is_none_or(|claimed| claimed == to);
        movable
            && self
                .found
                .claims
                .entry(live.path.clone())
                .or_insert(to.clone())
                == to
    }

    /// What cannot get to its place stays where it is, and that path is not restored either.
    fn note_unmoved(&mut self) {
        for (from, to) in &self.found.claims {
            let moves = |stash: &Stash| matches!(stash, Stash::Move(path) if path == from);
            if let Some(doubt) = self.plan.left.get(to)
                && !self.plan.stash.iter().any(moves)
            {
                self.plan.left.insert(from.clone(), doubt.clone());
            }
        }
    }

    /// Whether the goal says what is to be at a live path.
    fn covers(&self, live: &Node) -> bool {
        let (path, is_dir) = (&live.path, live.meta.is_dir());
        let is_stashed = || path.names().next().is_some_and(|top| top == STASH);
        ((!is_dir && self.scope.has(path)) || self.scope.has_all_of(path) || is_stashed())
            && !self.is_off_limits(path, is_dir)
            && !self.round.newer.has(live)
            && !self.is_overmounted(path)
    }

    /// Clears the way at `path`. Returns whether a non-directory is left for the next action to replace.
    fn displace(&mut self, path: &RelPath, have: Option<&Node>, at: Instant) -> OrDoubt<bool> {
        if let Some(dir) = have.filter(|have| have.is_dir())
            && !self.remove(path, dir, at)?
        {
            return failure("a directory is in the way, with things in it that must stay");
        }
        self.plan.replaces.add(path, have);
        Ok(have.is_some_and(|have| !have.meta.is_dir()))
    }

    /// Returns false if something below stays, and so the directory must too.
    fn remove(&mut self, path: &RelPath, have: &Node, at: Instant) -> OrDoubt<bool> {
        let (mut emptied, is_dir) = (true, have.meta.is_dir());
        let names = is_dir.then(|| self.sides.have.names(have)).transpose()?;
        for name in names.unwrap_or_default() {
            if let Some(child) = self.live(&have.path.join(&name))? {
                emptied &= self.remove_inner(&path.join(&name), &child, at)?;
            }
        }
        if emptied {
            self.plan.replaces.add(path, Some(have));
            self.plan
                .add(Verb::Remove, path, ActionKind::Remove { is_dir }, false);
        }
        Ok(emptied)
    }

    /// The same for what is in a directory that goes.
    fn remove_inner(&mut self, path: &RelPath, have: &Node, at: Instant) -> Result<bool> {
        if self.keeps_off(path, have.meta.is_dir()) {
            return Ok(false);
        }
        if self.is_overmounted(&have.path) {
            self.leave_overmounted(path, false);
            return Ok(false);
        }
        if self.spares(path, Some(have))? || self.keeps_moved_out(path, Some(have), at)? {
            return Ok(false);
        }
        // What came unseen may have been elsewhere at `at`, and so must stay.
        let doubt = self.sides.records.map(|it| it.appeared_unseen(have, at));
        let removed = match doubt.transpose()?.flatten() {
            Some(doubt) => Err(doubt.into()),
            None => self.remove(path, have, at),
        };
        let is_removed = matches!(removed, Ok(true));
        self.note(path, removed.map(drop)).map(|()| is_removed)
    }

    fn bring(&mut self, path: &RelPath, stash: Stash, replace: bool) {
        let verb = match &stash {
            Stash::Move(from) => Verb::Move { from: from.clone() },
            _ => Verb::putting(replace),
        };
        let place = ActionKind::Place(self.plan.stash.len());
        self.plan.add(verb, path, place, replace);
        self.plan.stash.push(stash);
    }

    /// What an interrupted rewind left in the stash, and nothing has claimed, is not wanted.
    fn clear_stash(&mut self) -> Result<()> {
        let (path, at) = (stash_dir(), self.goal.earliest());
        let cleared = self
            .live(&path)
            .and_then(|stash| stash.map_or(Ok(true), |stash| self.remove(&path, &stash, at)));
        self.plan.summary.retain(|listed, _| !listed.within(&path));
        self.note(&path, cleared.map(drop))
    }
}
