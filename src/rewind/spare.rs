//! Narrows a goal so that it leaves some paths alone: those that the user excludes, and those of
//! other worktrees.

use std::collections::{BTreeMap, BTreeSet};

use super::{Goal, Target, Want};
use crate::changes::{self, Difference};
use crate::error::Result;
use crate::history::{Checkout, Doubt, History, Pattern, Selection, Split};
use crate::store::Instant;
use crate::sys::RelPath;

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
                Ok(node) => node.filter(|node| node.meta.is_dir()),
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
            let mut names =
                BTreeSet::from_iter(history.live_names(&target.path).or_refuse(&target.path)?);
            if let Some(dir) = &wanted {
                names.extend(history.candidates(dir).or_refuse(from)?);
                doubts.extend(
                    history
                        .directory_doubt(dir)?
                        .map(|doubt| (target.path.clone(), doubt)),
                );
                // A directory that is not there is made for the first target in it.
                self.targets.extend(is_there.then(|| Target {
                    deep: false,
                    ..target.clone()
                }));
            }
            let inner = names
                .iter()
                .rev()
                .filter(|name| *name != super::plan::STASH);
            open.extend(inner.map(|name| Target {
                path: target.path.join(name),
                want: Want::As {
                    from: from.join(name),
                    at: *at,
                },
                deep: true,
            }));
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
        let Some(git) = &checkout.git else {
            return Ok(Doubts::new());
        };
        let mut doubts = self.spare(history, &checkout.spared())?;
        if self.keep_git {
            return Ok(doubts);
        }
        let git_then = history.directory_origin(&git.dir, at.seq)?;
        let as_it_was = |path: &RelPath| Target {
            path: path.clone(),
            want: Want::As {
                from: path
                    .rebased(&git.dir, &git_then)
                    .unwrap_or_else(|| path.clone()),
                at,
            },
            deep: true,
        };
        self.targets.extend(checkout.own.iter().map(as_it_was));
        let objects = Selection {
            top: git.dir.clone(),
            excluded: vec![Pattern::literal(
                [&git.dir, &git_then].map(|git| git.join("objects/info")),
            )],
            ..Selection::of([git.objects()])
        };
        for change in changes::between(&history, at, History::NOW, &objects)?
            .iter()
            .filter(|change| !change.is_dir())
        {
            let lost = change
                .before
                .as_ref()
                .filter(|_| change.difference != Difference::Attributes);
            self.targets.extend(
                lost.and_then(|old| old.path.rebased(&git_then, &git.dir))
                    .as_ref()
                    .map(as_it_was),
            );
        }
        // `packed-refs` is shared too. A ref's own file overrides it.
        let (present, mut overrides) = (history.resolve("now")?, Vec::new());
        for branch in &checkout.own_branches {
            let wanted = history.ref_at(&git_then, branch, at)?;
            let is_packed = history
                .file_at(&git_then.join(branch.as_path()), at)?
                .is_none();
            overrides.extend(
                wanted
                    .filter(|_| is_packed)
                    .map(|wanted| (branch, wanted, History::NOW)),
            );
        }
        for branch in &checkout.foreign_branches {
            let is_packed = history
                .file_at(&git.dir.join(branch.as_path()), History::NOW)?
                .is_none();
            overrides.extend(
                history
                    .ref_at(&git.dir, branch, History::NOW)?
                    .filter(|_| is_packed)
                    .map(|wanted| (branch, wanted, at)),
            );
        }
        for (branch, bytes, packed_as_of) in overrides {
            let packed_in = if packed_as_of == at {
                &git_then
            } else {
                &git.dir
            };
            if history
                .packed_ref_at(packed_in, branch, packed_as_of)?
                .as_ref()
                != Some(&bytes)
            {
                let path = git.dir.join(branch.as_path());
                self.targets.retain(|target| target.path != path);
                let want = Want::Edited {
                    from: git.dir.join("HEAD"),
                    at: present,
                    perm: 0o644,
                    bytes,
                };
                self.targets.push(Target {
                    path,
                    want,
                    deep: false,
                });
            }
        }
        let table = git.dir.join("reftable");
        if !changes::between(history, at, History::NOW, &Selection::of([table.clone()]))?.is_empty()
        {
            self.spare(history, std::slice::from_ref(&table))?;
            doubts.insert(
                table,
                Doubt::Failed(
                    "it holds the branches of all worktrees, so only --all takes it back".into(),
                ),
            );
        }
        Ok(doubts)
    }
}
