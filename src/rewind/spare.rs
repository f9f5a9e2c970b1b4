//! Narrows a goal so that it leaves some paths alone: those that the user excludes, and those of
//! other worktrees.

use std::collections::{BTreeMap, BTreeSet};

use super::goal::{Goal, Target, Want};
use super::plan::STASH;
use crate::changes::{self, Difference};
use crate::error::Result;
use crate::history::{Checkout, History, Pattern, Selection};
use crate::store::Instant;
use crate::sys::RelPath;
use crate::tree::{Doubt, NOW, Split};

/// What is not known of the directories that had to be taken apart. No plan comes across that any more.
pub type Doubts = BTreeMap<RelPath, Doubt>;

impl Goal {
    /// Replaces each target above one of the `spared` paths by targets for its other entries.
    pub fn spare(&mut self, history: &History, spared: &[RelPath]) -> Result<Doubts> {
        let above: BTreeSet<RelPath> = spared
            .iter()
            .flat_map(|path| path.parent().ancestors().chain([RelPath::root()]))
            .collect();
        let spared: BTreeSet<&RelPath> = spared.iter().collect();
        let (mut doubts, mut open) = (Doubts::new(), std::mem::take(&mut self.targets));
        open.reverse();
        while let Some(target) = open.pop() {
            if target.path.ancestors().any(|path| spared.contains(&path)) {
                continue;
            }
            let (Want::As { from, at }, true) =
                (&target.want, target.deep && above.contains(&target.path))
            else {
                self.targets.push(target);
                continue;
            };
            let wanted = match history.node(from, *at).split()? {
                Ok(node) => node.filter(|node| node.is_dir()),
                Err(doubt) => {
                    doubts.insert(target.path, doubt);
                    continue;
                }
            };
            let is_there =
                matches!(history.live_meta(&target.path), Ok(Some(meta)) if meta.is_dir());
            if wanted.is_none() && !is_there {
                self.targets.push(target);
                continue;
            }
            let mut names = history.live_names(&target.path).or_refuse(&target.path)?;
            if let Some(dir) = &wanted {
                names.extend(history.candidates(dir).or_refuse(from)?);
                let doubt = history.directory_doubt(dir)?;
                doubts.extend(doubt.map(|doubt| (target.path.clone(), doubt)));
                // A directory that is not there is made for the first target in it.
                self.targets.extend(is_there.then(|| Target {
                    deep: false,
                    ..target.clone()
                }));
            }
            let inner = names.iter().rev().filter(|name| *name != STASH);
            open.extend(inner.map(|it| Target::deep(target.path.join(it), from.join(it), *at)));
        }
        Ok(doubts)
    }

    /// Makes a rewind of a worktree's directory one of that worktree, and of no other. Git's objects
    /// are shared, so those that are missing come back and none is removed.
    pub fn keep_to(
        &mut self,
        history: &History,
        checkout: &Checkout,
        at: Instant,
    ) -> Result<Doubts> {
        for path in checkout.own.iter().filter(|_| !self.keep_git) {
            let dir = checkout.git.as_ref().map_or(path, |git| &git.dir);
            let from = path.rebased(dir, &history.renames().directory_origin(dir, at.seq)?);
            let from = from.unwrap_or_else(|| path.clone());
            self.targets.push(Target::deep(path.clone(), from, at));
        }
        let Some(git) = &checkout.git else {
            return Ok(Doubts::new());
        };
        let mut doubts = self.spare(history, &checkout.spared())?;
        if self.keep_git {
            return Ok(doubts);
        }
        let git_then = history.renames().directory_origin(&git.dir, at.seq)?;
        let as_it_was = |path: &RelPath| {
            let from = path.rebased(&git.dir, &git_then);
            Target::deep(path.clone(), from.unwrap_or_else(|| path.clone()), at)
        };
        let mut objects = Selection::of([git.objects()]);
        let info = [&git.dir, &git_then].map(|git| git.join("objects/info"));
        (objects.top, objects.excluded) = (git.dir.clone(), vec![Pattern::literal(info)]);
        for change in changes::between(history, at, NOW, &objects)? {
            if !change.is_dir()
                && change.difference != Difference::Attributes
                && let Some(lost) =
                    (change.before).and_then(|it| it.path.rebased(&git_then, &git.dir))
            {
                self.targets.push(as_it_was(&lost));
            }
        }
        let (then, now) = ((&git_then, at), (&git.dir, NOW));
        for branch in &checkout.own_branches {
            self.unpack(history, &git.dir, branch, then, now)?;
        }
        for branch in &checkout.foreign_branches {
            self.unpack(history, &git.dir, branch, now, then)?;
        }
        let table = git.dir.join("reftable");
        if !changes::between(history, at, NOW, &Selection::of([table.clone()]))?.is_empty() {
            self.spare(history, std::slice::from_ref(&table))?;
            let cause = "it holds the branches of all worktrees, so only --all takes it back";
            doubts.insert(table, Doubt::Failed(cause.into()));
        }
        Ok(doubts)
    }

    /// `packed-refs` is shared too. So a branch that is packed in the git directory as `wanted`, and
    /// otherwise in the one that `remains`, gets a file of its own, which overrides that.
    fn unpack(
        &mut self,
        history: &History,
        git: &RelPath,
        branch: &RelPath,
        wanted: (&RelPath, Instant),
        remains: (&RelPath, Instant),
    ) -> Result<()> {
        let packed = |(git, at)| history.repositories().packed_ref_at(git, branch, at);
        let loose = history.file_at(&wanted.0.join(branch.as_path()), wanted.1)?;
        if loose.is_none()
            && let Some(bytes) = packed(wanted)?
            && packed(remains)?.as_ref() != Some(&bytes)
        {
            let (path, deep) = (git.join(branch.as_path()), false);
            let want = Want::Edited {
                from: git.join("HEAD"),
                at: history.instants().resolve("now")?,
                perm: 0o644,
                bytes,
            };
            self.targets.retain(|target| target.path != path);
            self.targets.push(Target { path, want, deep });
        }
        Ok(())
    }
}
