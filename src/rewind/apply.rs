//! Carries out a plan. A path that fails is noted, and the rest goes on.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::executor::{Executor, failed};
use super::plan::{Plan, PlanAction, STASH, Stash};
use super::stage;
use super::writer::WritableTree;
use crate::error::Result;
use crate::store::Layout;
use crate::sys::{self, Alter, NewNode, RelPath};
use crate::tree::{Doubt, OrDoubt, Split, Storage};

/// A new directory with at least this many actions in it is built in the store and moved in whole.
const WORTH_STAGING: usize = 8;
/// A path that has failed this often is given up.
const TRIES: u32 = 2;

pub struct Applier<'a> {
    pub executor: Executor<'a>,
    stage: Option<&'a Layout>,
    progress: &'a dyn Fn(usize, usize),
    pub built: stage::Built,
    failures: BTreeMap<RelPath, (Doubt, u32)>,
    /// The paths that failed, or were not tried, in the latest `apply`.
    pub failed_last: HashSet<RelPath>,
    /// All that has been put into the stash, with the path of what was moved there.
    stash_log: Vec<(Option<RelPath>, RelPath)>,
}

impl<'a> Applier<'a> {
    pub fn new(
        writer: &'a mut dyn WritableTree,
        stage: Option<&'a Layout>,
        progress: &'a dyn Fn(usize, usize),
    ) -> Result<Self> {
        Ok(Self {
            executor: Executor::new(writer)?,
            stage,
            progress,
            built: HashMap::new(),
            failures: BTreeMap::new(),
            failed_last: HashSet::new(),
            stash_log: Vec::new(),
        })
    }

    pub fn may_try(&self, path: &RelPath) -> bool {
        self.failures
            .get(path)
            .is_none_or(|(_, tries)| *tries < TRIES)
    }

    /// Opens up what the plan could not read. Returns whether planning again will see more.
    pub fn unlock(&mut self, plan: &Plan) -> bool {
        let locked = plan.left.values().filter_map(|doubt| {
            if let Doubt::Unreadable(path) = doubt {
                Some(path)
            } else {
                None
            }
        });
        locked.fold(false, |any, path| self.executor.lift(path, 0o400) | any)
    }

    fn perform(
        &mut self,
        storage: &dyn Storage,
        action: &PlanAction,
        path: &RelPath,
    ) -> OrDoubt<()> {
        match action {
            PlanAction::Link { to, .. } if self.failed_last.contains(to) => Err(self
                .failures
                .get(to)
                .map_or(Doubt::Changing, |(doubt, _)| doubt.clone())
                .into()),
            _ => self.executor.perform(storage, action, path),
        }
    }

    fn note(&mut self, path: &RelPath, done: OrDoubt<()>) -> Result<bool> {
        let Err(doubt) = done.split()? else {
            return Ok(true);
        };
        let tries = self.failures.get(path).map_or(0, |(_, tries)| *tries)
            + u32::from(doubt != Doubt::Changing);
        self.failures.insert(path.clone(), (doubt, tries));
        self.failed_last.insert(path.clone());
        Ok(false)
    }

    pub fn apply(&mut self, storage: &dyn Storage, plan: &Plan) -> Result<()> {
        self.executor.writer.rest();
        self.executor.batch = sys::Timestamp::now().0;
        self.failed_last.clear();
        let unfilled = self.fill_stash(storage, plan)?;
        // What lies below a directory that could not be put in place must not land in whatever is there.
        let mut blocked: Option<&RelPath> = None;
        let mut at = 0;
        while let Some(action) = plan.actions.get(at) {
            (self.progress)(at, plan.actions.len());
            let path = action.path();
            at += 1;
            if blocked.is_some_and(|blocked| path.within(blocked))
                || !self.may_try(path)
                || path.as_bytes() == STASH.as_bytes()
            {
                blocked = blocked.filter(|blocked| path.within(blocked)).or(matches!(
                    action,
                    PlanAction::Create { .. } | PlanAction::Place { .. }
                )
                .then_some(path));
                self.failed_last.insert(path.clone());
                continue;
            }
            let inside = plan.actions[at..]
                .iter()
                .take_while(|next| next.path().within(path));
            let done = match action {
                PlanAction::Place { stashed, .. } if unfilled.contains_key(stashed) => {
                    Err(unfilled[stashed].clone().into())
                }
                PlanAction::Create {
                    wanted, replace, ..
                } if wanted.meta.is_dir()
                    && self.stage.is_some()
                    && inside.clone().nth(WORTH_STAGING).is_some() =>
                {
                    let count = inside.count();
                    at += count;
                    self.build_and_move_in(
                        storage,
                        action,
                        *replace,
                        &plan.actions[at - count..at],
                        (at - count, plan.actions.len()),
                        &unfilled,
                    )
                }
                _ => self.perform(storage, action, path),
            };
            if !self.note(path, done)?
                && !matches!(
                    action,
                    PlanAction::Remove { .. } | PlanAction::Settle { .. }
                )
            {
                blocked = Some(path);
            }
        }
        let stash = RelPath::root().join(STASH);
        if self
            .executor
            .writer
            .meta(&stash)
            .is_ok_and(|meta| meta.is_some())
        {
            // If something is still in it, the next plan deals with that.
            _ = self.executor.remove(&stash, true);
        }
        self.executor.writer.rest();
        Ok(())
    }

    /// Returns the entries that could not be stashed.
    fn fill_stash(&mut self, storage: &dyn Storage, plan: &Plan) -> Result<HashMap<usize, Doubt>> {
        let mut unfilled = HashMap::new();
        if plan.stash.is_empty() {
            return Ok(unfilled);
        }
        let stash = RelPath::root().join(STASH);
        _ = self
            .executor
            .with_owner_access(&[&RelPath::root()], |writer| {
                writer.make(&stash, NewNode::Dir { perm: 0o700 })
            });
        // Copies read files that links and moves touch, and a move must come before that of its directory.
        let mut order: Vec<(usize, &Stash)> = plan.stash.iter().enumerate().collect();
        order.sort_by_key(|(_, stash)| match stash {
            Stash::Copy(..) => (0, None),
            Stash::Link(_) => (1, None),
            Stash::Move(from) => (2, Some(std::cmp::Reverse(from))),
        });
        for (number, entry) in order {
            let to = self.executor.stashed(number);
            let done = match entry {
                Stash::Copy(wanted, recipe) => {
                    self.executor.create(storage, &to, wanted, recipe, false)
                }
                Stash::Link(from) => self
                    .executor
                    .with_owner_access(&[from], |writer| writer.link(from, &to))
                    .map_err(failed),
                Stash::Move(from) => self.executor.rename(from, &to),
            };
            unfilled.extend(done.split()?.err().map(|doubt| (number, doubt)));
            self.stash_log.push((
                if let Stash::Move(from) = entry {
                    Some(from.clone())
                } else {
                    None
                },
                to,
            ));
        }
        Ok(unfilled)
    }

    /// What could not be put in its place goes back to where it came from, if that is still free.
    fn empty_stash(&mut self) {
        let (stash, mut log) = (
            RelPath::root().join(STASH),
            std::mem::take(&mut self.stash_log),
        );
        if log.is_empty() || !matches!(self.executor.writer.meta(&stash), Ok(Some(_))) {
            return;
        }
        log.sort();
        for (from, stashed) in log {
            match from {
                Some(from) if matches!(self.executor.writer.meta(&from), Ok(None)) => {
                    _ = self.executor.rename(&stashed, &from)
                }
                Some(_) => {}
                None => _ = self.executor.remove(&stashed, false),
            }
        }
        _ = self.executor.remove(&stash, true);
    }

    /// Builds a directory in the store, and has the daemon move it in when asked to make it.
    fn build_and_move_in(
        &mut self,
        storage: &dyn Storage,
        make: &PlanAction,
        replace: bool,
        inside: &[PlanAction],
        (done, all): (usize, usize),
        unfilled: &HashMap<usize, Doubt>,
    ) -> OrDoubt<()> {
        let top = make.path();
        let progress = |count: usize| (self.progress)(done + count.min(inside.len()), all);
        let staged = self
            .stage
            .map(|layout| stage::build(storage, layout, top, inside, &progress))
            .transpose()?
            .flatten();
        if replace {
            self.executor.remove(top, false)?;
        }
        self.executor
            .with_owner_access(&[&top.parent()], |writer| {
                writer.make(top, NewNode::Dir { perm: 0o700 })
            })
            .map_err(failed)?;
        let later = match staged.filter(|staged| !staged.place.exists()) {
            Some(staged) => {
                self.built.extend(staged.built);
                staged.rest
            }
            None => {
                self.stage
                    .take()
                    .into_iter()
                    .for_each(|layout| _ = sys::remove_tree(&layout.stage()));
                inside.iter().collect()
            }
        };
        for action in later {
            let done = match action {
                PlanAction::Place { stashed, .. } if unfilled.contains_key(stashed) => {
                    Err(unfilled[stashed].clone().into())
                }
                _ => self.perform(storage, action, action.path()),
            };
            self.note(action.path(), done)?;
        }
        Ok(())
    }

    /// Sets the modes that had to wait, and puts lifted ones back, innermost first.
    pub fn finish(&mut self, plan: &Plan) -> Result<()> {
        self.empty_stash();
        let mut modes = plan.finally.clone();
        for (ino, (path, perm)) in std::mem::take(&mut self.executor.lifted) {
            if !plan.owned.contains(&ino)
                && self
                    .executor
                    .writer
                    .meta(&path)
                    .is_ok_and(|meta| meta.is_some_and(|meta| meta.ino == ino))
            {
                modes.push((path, perm));
            }
        }
        modes.sort();
        self.failures
            .retain(|path, _| plan.actions.iter().any(|action| action.path() == path));
        for (path, perm) in modes.into_iter().rev() {
            let set = self
                .executor
                .writer
                .alter(&path, Alter::Chmod { perm })
                .map(drop)
                .map_err(failed);
            self.note(&path, set)?;
        }
        self.executor.writer.rest();
        self.stage
            .iter()
            .for_each(|layout| _ = sys::remove_tree(&layout.stage()));
        Ok(())
    }

    /// What failed, and what `plan`, the last one, would still have to do.
    pub fn unfinished(&self, plan: &Plan) -> BTreeMap<RelPath, Doubt> {
        let mut left: BTreeMap<RelPath, Doubt> = self.failures().collect();
        for path in plan.actions.iter().map(PlanAction::path) {
            if !path
                .ancestors()
                .any(|above| self.failures.contains_key(&above))
            {
                left.entry(path.clone()).or_insert(Doubt::Changing);
            }
        }
        left
    }

    pub fn failures(&self) -> impl Iterator<Item = (RelPath, Doubt)> {
        self.failures
            .iter()
            .map(|(path, (doubt, _))| (path.clone(), doubt.clone()))
    }
}
