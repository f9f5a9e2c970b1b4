//! Carries out a plan. A path that fails is noted, and the rest goes on.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::executor::{Executor, failed};
use super::plan::{ActionKind, Plan, PlanAction, Stash, stash_dir};
use super::stage;
use super::writer::WritableTree;
use crate::error::Result;
use crate::store::Layout;
use crate::sys::{self, Alter, Meta, NewNode, RelPath};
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
    /// The paths to which something has been moved, from the stash or by the daemon.
    pub placed: HashSet<RelPath>,
    /// The entries of the latest plan that could not be stashed.
    unfilled: HashMap<usize, Doubt>,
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
            placed: HashSet::new(),
            stash_log: Vec::new(),
            unfilled: HashMap::new(),
        })
    }

    pub fn may_try(&self, path: &RelPath) -> bool {
        self.failures
            .get(path)
            .is_none_or(|(_, tries)| *tries < TRIES)
    }

    /// Opens up what the plan could not read. Returns whether planning again will see more.
    pub fn unlock(&mut self, plan: &Plan) -> bool {
        plan.left.values().fold(false, |any, doubt| {
            matches!(doubt, Doubt::Unreadable(path) if self.executor.lift(path, 0o400)) | any
        })
    }

    fn perform(&mut self, storage: &dyn Storage, action: &PlanAction) -> OrDoubt<()> {
        let doubt = match &action.kind {
            ActionKind::Place(stashed) if self.unfilled.contains_key(stashed) => {
                &self.unfilled[stashed]
            }
            ActionKind::Link(to) if self.failed_last.contains(to) => {
                self.failures.get(to).map_or(&Doubt::Changing, |it| &it.0)
            }
            kind => {
                self.executor.perform(storage, action, &action.path)?;
                if matches!(kind, ActionKind::Place(_) | ActionKind::Delegate(_)) {
                    self.placed.insert(action.path.clone());
                }
                return Ok(());
            }
        };
        Err(doubt.clone().into())
    }

    fn exists(&mut self, path: &RelPath) -> Option<Meta> {
        self.executor.writer.meta(path).ok().flatten()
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
        self.fill_stash(storage, plan)?;
        // What lies below a directory that could not be put in place must not land in whatever is there.
        let mut blocked: Option<&RelPath> = None;
        let mut at = 0;
        while let Some(action) = plan.actions.get(at) {
            (self.progress)(at, plan.actions.len());
            let path = &action.path;
            at += 1;
            if blocked.is_some_and(|blocked| path.within(blocked))
                || !self.may_try(path)
                || *path == stash_dir()
            {
                let puts = matches!(action.kind, ActionKind::Create(..) | ActionKind::Place(_));
                blocked = blocked
                    .filter(|it| path.within(it))
                    .or(puts.then_some(path));
                self.failed_last.insert(path.clone());
                continue;
            }
            let inside = plan.actions[at..]
                .iter()
                .take_while(|next| next.path.within(path));
            let done = match (&action.kind, self.stage) {
                (ActionKind::Create(wanted, _), Some(layout))
                    if wanted.meta.is_dir() && inside.clone().nth(WORTH_STAGING).is_some() =>
                {
                    let (first, inside) = (at, &plan.actions[at..at + inside.count()]);
                    at += inside.len();
                    let progress =
                        |done: usize| (self.progress)(at.min(first + done), plan.actions.len());
                    let staged = stage::build(storage, layout, path, inside, &progress)?;
                    self.move_in(storage, action, inside, staged)
                }
                _ => self.perform(storage, action),
            };
            let is_harmless = matches!(
                action.kind,
                ActionKind::Remove { .. } | ActionKind::Settle(..)
            );
            if !self.note(path, done)? && !is_harmless {
                blocked = Some(path);
            }
        }
        if self.exists(&stash_dir()).is_some() {
            // If something is still in it, the next plan deals with that.
            _ = self.executor.remove(&stash_dir(), true);
        }
        self.executor.writer.rest();
        Ok(())
    }

    fn fill_stash(&mut self, storage: &dyn Storage, plan: &Plan) -> Result<()> {
        self.unfilled.clear();
        if !plan.stash.is_empty() {
            _ = self.executor.make(&stash_dir(), NewNode::PRIVATE_DIR);
        }
        // Copies read files that links and moves touch, and a move must come before that of its directory.
        let mut order: Vec<(usize, &Stash)> = plan.stash.iter().enumerate().collect();
        order.sort_by_key(|(_, stash)| match stash {
            Stash::Copy(..) => (0, None),
            Stash::Link(_) => (1, None),
            Stash::Move(from) => (2, Some(std::cmp::Reverse(from))),
        });
        for (number, entry) in order {
            let (to, executor) = (self.executor.stashed(number), &mut self.executor);
            let (done, moved) = match entry {
                Stash::Copy(wanted, bytes) => {
                    (executor.create(storage, &to, wanted, bytes, false), None)
                }
                Stash::Link(from) => (executor.link(from, &to), None),
                Stash::Move(from) => (executor.rename(from, &to), Some(from.clone())),
            };
            self.unfilled
                .extend(done.split()?.err().map(|doubt| (number, doubt)));
            self.stash_log.push((moved, to));
        }
        Ok(())
    }

    /// What could not be put in its place goes back to where it came from, if that is still free.
    fn empty_stash(&mut self) {
        let mut log = std::mem::take(&mut self.stash_log);
        if log.is_empty() || self.exists(&stash_dir()).is_none() {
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
        _ = self.executor.remove(&stash_dir(), true);
    }

    /// Has the daemon move in a directory that was built in the store, by asking it to make that.
    fn move_in(
        &mut self,
        storage: &dyn Storage,
        top: &PlanAction,
        inside: &[PlanAction],
        staged: Option<stage::StagedDir<'_>>,
    ) -> OrDoubt<()> {
        if top.replace {
            self.executor.remove(&top.path, false)?;
        }
        self.executor.make(&top.path, NewNode::PRIVATE_DIR)?;
        let later = match staged.filter(|staged| !staged.place.exists()) {
            Some(staged) => {
                self.built.extend(staged.built);
                staged.rest
            }
            None => {
                self.drop_stage();
                inside.iter().collect()
            }
        };
        for action in later {
            let done = self.perform(storage, action);
            self.note(&action.path, done)?;
        }
        Ok(())
    }

    fn drop_stage(&mut self) {
        if let Some(layout) = self.stage.take() {
            _ = sys::remove_tree(&layout.stage());
        }
    }

    /// Sets the modes that had to wait, and puts lifted ones back, innermost first.
    pub fn finish(&mut self, plan: &Plan) -> Result<()> {
        self.empty_stash();
        let mut modes = plan.finally.clone();
        for (ino, (path, perm)) in std::mem::take(&mut self.executor.lifted) {
            if !plan.owned.contains(&ino) && self.exists(&path).is_some_and(|it| it.ino == ino) {
                modes.push((path, perm));
            }
        }
        modes.sort();
        self.failures
            .retain(|path, _| plan.actions.iter().any(|action| action.path == *path));
        for (path, perm) in modes.into_iter().rev() {
            let set = self.executor.writer.alter(&path, Alter::Chmod { perm });
            self.note(&path, set.map(drop).map_err(failed))?;
        }
        self.executor.writer.rest();
        self.drop_stage();
        Ok(())
    }

    /// What failed, and what `plan`, the last one, would still have to do.
    pub fn unfinished(&self, plan: &Plan) -> BTreeMap<RelPath, Doubt> {
        let mut left: BTreeMap<RelPath, Doubt> = self.failures().collect();
        let has_failed = |path: RelPath| self.failures.contains_key(&path);
        for PlanAction { path, .. } in &plan.actions {
            if !path.ancestors().any(has_failed) {
                left.entry(path.clone()).or_insert(Doubt::Changing);
            }
        }
        for (name, path) in &plan.other_names {
            left.extend(left.get(path).map(|doubt| (name.clone(), doubt.clone())));
        }
        left
    }

    pub fn failures(&self) -> impl Iterator<Item = (RelPath, Doubt)> {
        self.failures
            .iter()
            .map(|(path, (doubt, _))| (path.clone(), doubt.clone()))
    }
}
