//! Walks the wanted tree and the live one side by side, going only where history says they may differ.

mod attributes;
mod dirs;
mod files;
mod foreign;
mod links;
mod times;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use super::builds::Builds;
use super::plan::{Plan, PlanAction, STASH, Stash, Verb};
use super::{ForeignRestore, Goal, Target, Times, Want};
use crate::error::Result;
use crate::history::{Doubt, DoubtOrError, History, Links, Live, Node, OrDoubt, Split};
use crate::policy::{self, Rules};
use crate::store::{Instant, StepKind};
use crate::sys::{Ino, RelPath};

/// Which live paths move, and where to.
type Claims = HashMap<RelPath, RelPath>;

/// What one planning of a goal knows of the earlier ones.
#[derive(Debug, Clone)]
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
    pub newer: super::newer::Newer,
    pub ignores_labels: bool,
}

impl Round {
    pub fn first(goal: &Goal, kind: &StepKind) -> Self {
        Self {
            is_first: true,
            times: goal.times,
            lifted: HashSet::new(),
            built: HashMap::new(),
            delegated: HashSet::new(),
            detached: false,
            top: RelPath::root(),
            in_place: *kind != StepKind::Rewind,
            seen: None,
            newer: Default::default(),
            ignores_labels: false,
        }
    }
}

pub fn plan(history: &History, goal: &Goal, round: &Round) -> Result<Plan> {
    let earliest = goal
        .targets
        .iter()
        .map(|target| target.want.at())
        .min()
        .unwrap_or(History::NOW);
    let (skips, builds) = (
        history.skips_since(earliest)?,
        Builds::new(history, earliest),
    );
    let mut times = if round.times == Times::Complete
        && goal.targets.iter().any(|target| {
            skips
                .iter()
                .any(|rules| rules.may_match_within(policy::Action::Skip, &target.path))
        }) {
        Times::Fresh
    } else {
        round.times
    };
    let (mut vacated, mut parted_before, links) = (Claims::new(), BTreeSet::new(), OnceCell::new());
    // Whether a path is emptied by a move only shows once its new place has been visited, so the
    // walk is repeated until it knows. Should that not settle, copying needs no such knowledge.
    for pass in 0.. {
        let may_move = pass < 5 && !round.detached;
        if !may_move {
            vacated.clear();
        }
        let scope = goal
            .targets
            .iter()
            .map(|target| (&target.path, target.deep))
            .collect();
        let (plan, claims, homes, stand_ins, made) = (
            Plan::new(times),
            Claims::new(),
            HashMap::new(),
            HashMap::new(),
            HashSet::new(),
        );
        let mut planner = Planner {
            history,
            goal,
            round,
            skips: &skips,
            source: history.earlier.as_deref().unwrap_or(history),
            earliest,
            builds: &builds,
            projects: RefCell::default(),
            surveys: RefCell::default(),
            links: &links,
            parted_before: &parted_before,
            parted: parted_before.clone(),
            scope,
            vacated: &vacated,
            may_move,
            plan,
            claims,
            homes,
            stand_ins,
            made,
            parent: None,
        };
        goal.targets
            .iter()
            .try_for_each(|target| planner.target(target))?;
        planner.clear_stash(earliest)?;
        let Planner {
            mut plan,
            claims,
            parted,
            ..
        } = planner;
        let has_holes = plan
            .left
            .values()
            .any(|doubt| !matches!(doubt, Doubt::Unreadable(_) | Doubt::Changing));
        if times == Times::Complete && has_holes {
            times = Times::Fresh;
        } else if claims == vacated && parted == parted_before {
            plan.assign_fresh_times();
            return Ok(plan);
        }
        (vacated, parted_before) = (claims, parted);
    }
    unreachable!("a pass without moves claims nothing")
}

pub(super) struct Planner<'a> {
    pub history: &'a History,
    goal: &'a Goal,
    pub round: &'a Round,
    skips: &'a [Rules],
    /// The history that the wanted versions come from.
    source: &'a History,
    /// The earliest instant that a target wants.
    earliest: Instant,
    builds: &'a Builds<'a>,
    /// The project of each directory, and what is known of each project.
    projects: RefCell<HashMap<RelPath, RelPath>>,
    surveys: RefCell<HashMap<RelPath, Rc<times::Survey>>>,
    /// The hard-linked files that the goal covers.
    links: &'a OnceCell<Links>,
    /// The live paths that must leave an inode to its other names, with the directories above
    /// them: as the passes before found them, and with those of this one.
    parted_before: &'a BTreeSet<RelPath>,
    parted: BTreeSet<RelPath>,
    scope: HashMap<&'a RelPath, bool>,
    /// The claims of the pass before.
    vacated: &'a Claims,
    may_move: bool,
    pub plan: Plan,
    claims: Claims,
    /// For each wanted inode with several names: its first new path, and the live inode that serves as it.
    pub homes: HashMap<(Ino, Instant), (RelPath, Option<Ino>)>,
    /// Live inodes that are kept in place of a dead one with the same contents.
    pub stand_ins: HashMap<Ino, Ino>,
    /// Directories that were made because a target lies in them.
    made: HashSet<RelPath>,
    parent: Option<(RelPath, Instant, Option<Node>)>,
}

/// How a path is visited.
#[derive(Debug, Clone, Copy)]
pub(super) struct Visit {
    pub at: Instant,
    pub deep: bool,
    /// A directory above it has moved, so to a build it is a new file.
    pub carried: bool,
}

impl Planner<'_> {
    fn target(&mut self, target: &Target) -> Result<()> {
        let (path, visit) = (
            &target.path,
            Visit {
                at: target.want.at(),
                deep: target.deep,
                carried: false,
            },
        );
        if self.is_newer(path, self.live(path).ok().flatten().as_ref())? {
            self.plan.spared.push(path.clone());
            return Ok(());
        }
        if self.is_overmounted(path) {
            self.leave_overmounted(path, self.is_skipped(path, true));
            return Ok(());
        }
        let want = match &target.want {
            Want::As { from, at } | Want::Edited { from, at, .. } => self.wanted_node(from, *at),
            Want::Earlier { from, then, .. } => self.wanted_node(from, *then),
            Want::Nothing { .. } => Ok(None),
        };
        let have = match &want {
            Ok(Some(node)) if !self.is_off_limits(path, node.meta.is_dir()) => self
                .make_parents(path, node)
                .and_then(|made| if made { Ok(None) } else { self.live(path) }),
            _ => self.live(path),
        };
        match (&target.want, want, have) {
            (Want::Edited { perm, bytes, .. }, Ok(Some(node)), Ok(have)) => {
                let edited = self.edited_file(path, &node, *perm, bytes, have);
                self.note(path, edited)
            }
            (Want::As { from, at }, Err(DoubtOrError::Doubt(Doubt::Closed(dir))), _)
                if self.can_delegate() =>
            {
                self.delegate_within(&dir, ForeignRestore::new(path, from, *at, target.deep));
                Ok(())
            }
            (_, want, have) => self.visit(path, want, have, visit),
        }
    }

    fn wanted_node(&mut self, path: &RelPath, at: Instant) -> OrDoubt<Option<Node>> {
        if path.is_root() {
            return self.source.node(path, at);
        }
        // The targets of an undo can be thousands of neighbours.
        let parent = path.parent();
        if !self
            .parent
            .as_ref()
            .is_some_and(|(known, then, _)| *known == parent && *then == at)
        {
            self.parent = Some((
                parent.clone(),
                at,
                self.source
                    .node(&parent, at)?
                    .filter(|node| node.meta.is_dir()),
            ));
        }
        self.parent
            .as_ref()
            .and_then(|(.., dir)| dir.as_ref())
            .map_or(Ok(None), |dir| self.source.child(dir, path.name()))
    }

    /// Whether the wanted versions are those of another store, whose inodes are not the live ones.
    fn is_from_earlier(&self) -> bool {
        self.history.earlier.is_some()
    }

    /// What is at a live path, unless the plan moves it away.
    pub fn live(&self, path: &RelPath) -> OrDoubt<Option<Live>> {
        if self.round.detached {
            return Ok(None);
        }
        Ok(self
            .history
            .live_meta(path)?
            .map(|meta| Live {
                path: path.clone(),
                meta,
            })
            .filter(|_| !self.vacated.contains_key(path)))
    }

    fn note(&mut self, path: &RelPath, planned: OrDoubt<()>) -> Result<()> {
        if let Err(doubt) = planned.split()? {
            self.plan.left.insert(path.clone(), doubt);
        }
        Ok(())
    }

    fn is_skipped(&self, path: &RelPath, is_dir: bool) -> bool {
        self.skips.iter().any(|rules| {
            rules
                .find(
                    policy::Action::Skip,
                    &self.round.top.join(path.as_path()),
                    is_dir,
                )
                .is_some()
        })
    }

    fn is_off_limits(&self, path: &RelPath, is_dir: bool) -> bool {
        (self.goal.keep_git && path.in_git_dir()) || self.is_skipped(path, is_dir)
    }

    fn is_overmounted(&self, path: &RelPath) -> bool {
        self.history.overmounted.iter().any(|top| path.within(top))
    }

    /// Leaves a path that another file system hides. It is named unless nothing has happened there.
    fn leave_overmounted(&mut self, path: &RelPath, is_unchanged: bool) {
        if !is_unchanged {
            let doubt = Doubt::Failed("another file system is mounted there".into());
            self.plan.left.insert(path.clone(), doubt);
        }
    }

    /// Whether `path`, where `live` is, has been changed since the goal was first planned.
    pub fn is_newer(&self, path: &RelPath, live: Option<&Live>) -> Result<bool> {
        let Some(seen) = self.round.seen else {
            return Ok(false);
        };
        let Some(live) = live else {
            return Ok(self.round.newer.has_path(path));
        };
        Ok(self.round.newer.has_path(path)
            || self.round.newer.has(live)
            || self.history.changed_in_gap(live, seen)?)
    }

    fn visit(
        &mut self,
        path: &RelPath,
        want: OrDoubt<Option<Node>>,
        have: OrDoubt<Option<Live>>,
        visit: Visit,
    ) -> Result<()> {
        let is_dir = matches!(&want, Ok(Some(node)) if node.meta.is_dir())
            || matches!(&have, Ok(Some(live)) if live.meta.is_dir());
        if self.is_off_limits(path, is_dir) {
            self.plan
                .skipped
                .extend(self.is_skipped(path, is_dir).then(|| path.clone()));
            return Ok(());
        }
        if self.is_overmounted(path)
            || matches!(&have, Ok(Some(live)) if self.is_overmounted(&live.path))
        {
            let is_unchanged = matches!((&want, &have), (Ok(Some(want)), Ok(Some(have)))
                if want.is_unchanged() && want.meta == have.meta && self.source.touched(want)?.is_empty());
            self.leave_overmounted(path, is_unchanged);
            return Ok(());
        }
        if !matches!((&want, &have), (Ok(None), Ok(None)))
            && self.is_newer(path, have.as_ref().ok().and_then(Option::as_ref))?
        {
            self.plan.spared.push(path.clone());
            return Ok(());
        }
        if self.round.delegated.contains(path) {
            return Ok(());
        }
        let planned = want.and_then(|want| match (want, have?) {
            (None, None) => Ok(()),
            (None, Some(have)) => self.remove(path, &have, visit.at).map(drop),
            (Some(want), have) if self.is_delegated(&want, have.as_ref()) => {
                self.foreign(path, &want, have, visit)
            }
            (Some(want), have) if want.meta.is_dir() => self.directory(path, &want, have, visit),
            (Some(want), have) => self.file(path, &want, have, visit),
        });
        self.note(path, planned)
    }

    /// Whether the plan may take the thing at a live path away, to put it at `to`.
    pub fn claim(&mut self, live: &Live, to: &RelPath) -> bool {
        // A file system that is mounted inside the tree has numbers of its own, and no renames to the stash.
        let movable = self.may_move
            && !live.path.is_root()
            && live.meta.ino.0 >> 48 == 0
            && self.covers(live)
            && self
                .vacated
                .get(&live.path)
                .is_none_or(|claimed| claimed == to);
        movable
            && self
                .claims
                .entry(live.path.clone())
                .or_insert_with(|| to.clone())
                == to
    }

    fn is_in_deep_target(&self, path: &RelPath) -> bool {
        let mut above = path.ancestors().chain([RelPath::root()]);
        above.any(|above| self.scope.get(&above) == Some(&true))
    }

    /// Whether the goal says what is to be at a live path.
    pub fn covers(&self, live: &Live) -> bool {
        let is_target = self
            .scope
            .get(&live.path)
            .is_some_and(|deep| *deep || !live.meta.is_dir());
        let is_stashed = || live.path.names().next().is_some_and(|top| top == STASH);
        (is_target || self.is_in_deep_target(&live.path) || is_stashed())
            && !self.is_off_limits(&live.path, live.meta.is_dir())
            && !self.round.newer.has(live)
            && !self.is_overmounted(&live.path)
    }

    /// Clears the way at `path`. Returns whether a non-directory is left for the next action to replace.
    pub fn displace(&mut self, path: &RelPath, have: Option<&Live>, at: Instant) -> OrDoubt<bool> {
        match have {
            Some(have) if have.meta.is_dir() && !self.remove(path, have, at)? => Err(
                Doubt::Failed("a directory is in the way, with things in it that must stay".into())
                    .into(),
            ),
            have => Ok(have.is_some_and(|have| !have.meta.is_dir())),
        }
    }

    /// Returns false if something below stays, and so the directory must too.
    fn remove(&mut self, path: &RelPath, have: &Live, at: Instant) -> OrDoubt<bool> {
        let mut emptied = true;
        for name in if have.meta.is_dir() {
            self.history.live_names(&have.path)?
        } else {
            Vec::new()
        } {
            let (inner, Some(child)) = (path.join(&name), self.live(&have.path.join(&name))?)
            else {
                continue;
            };
            if self.is_off_limits(&inner, child.meta.is_dir()) {
                self.plan.skipped.extend(
                    self.is_skipped(&inner, child.meta.is_dir())
                        .then_some(inner),
                );
                emptied = false;
                continue;
            }
            if self.is_overmounted(&child.path) {
                self.leave_overmounted(&inner, false);
                emptied = false;
                continue;
            }
            if self.is_newer(&inner, Some(&child))? {
                self.plan.spared.push(inner);
                emptied = false;
                continue;
            }
            let removed = self.history.appeared_unseen(&child, at)?.map_or_else(
                || self.remove(&inner, &child, at),
                |doubt| Err(doubt.into()),
            );
            emptied &= matches!(removed, Ok(true));
            self.note(&inner, removed.map(drop))?;
        }
        if emptied {
            self.plan.actions.push(PlanAction::Remove {
                path: path.clone(),
                is_dir: have.meta.is_dir(),
            });
            self.plan.summary.insert(path.clone(), Verb::Remove);
        }
        Ok(emptied)
    }

    pub fn bring(&mut self, path: &RelPath, stash: Stash, replace: bool) {
        let verb = match &stash {
            Stash::Move(from) => Verb::Move { from: from.clone() },
            _ if replace => Verb::Modify,
            _ => Verb::Create,
        };
        self.plan.summary.insert(path.clone(), verb);
        self.plan.actions.push(PlanAction::Place {
            path: path.clone(),
            stashed: self.plan.stash.len(),
            replace,
        });
        self.plan.stash.push(stash);
    }

    /// What an interrupted rewind left in the stash, and nothing has claimed, is not wanted.
    fn clear_stash(&mut self, at: Instant) -> Result<()> {
        let path = RelPath::root().join(STASH);
        let cleared = self
            .live(&path)
            .and_then(|stash| stash.map_or(Ok(true), |stash| self.remove(&path, &stash, at)));
        self.plan.summary.retain(|listed, _| !listed.within(&path));
        self.note(&path, cleared.map(drop))
    }
}
