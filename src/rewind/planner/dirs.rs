//! Plans one path that is to be a directory.

use std::collections::BTreeSet;
use std::ffi::OsString;

use super::{Planner, Visit};
use crate::history::{Doubt, Live, Node, OrDoubt, Recipe};
use crate::rewind::plan::{Bytes, Mtime, PlanAction, STASH, Stash, Verb, Wanted};
use crate::rewind::{ForeignRestore, Times};
use crate::sys::RelPath;

impl Planner<'_> {
    /// Makes the directories that `path` needs. Returns whether its parent is a new one.
    pub(super) fn make_parents(&mut self, path: &RelPath, node: &Node) -> OrDoubt<bool> {
        if self.made.contains(&path.parent()) {
            return Ok(true);
        }
        if self
            .live(&path.parent())?
            .is_some_and(|parent| parent.meta.is_dir())
            && !path
                .ancestors()
                .skip(1)
                .any(|above| self.made.contains(&above))
            || path.is_root()
        {
            return Ok(false);
        }
        let mut models = node
            .path
            .ancestors()
            .skip(1)
            .chain(std::iter::repeat(RelPath::root()));
        let above: Vec<_> = path.ancestors().skip(1).zip(&mut models).collect();
        let mut fresh = false;
        for (dir, model) in above.into_iter().rev() {
            fresh |= self.made.contains(&dir);
            let have = if fresh { None } else { self.live(&dir)? };
            if self.made.contains(&dir) || have.as_ref().is_some_and(|have| have.meta.is_dir()) {
                continue;
            }
            let model = self.source.node(&model, node.at)?.ok_or(Doubt::Unseen)?;
            self.made.insert(dir.clone());
            fresh = true;
            if self.is_delegated(&model, None) {
                let request = ForeignRestore::new(&dir, &model.path, model.at, false);
                self.delegate(&dir, Verb::Create, request);
                continue;
            }
            let wanted = self.wanted(
                &dir,
                model.meta,
                self.source.extras_of(&model)?,
                Mtime::Leave,
                None,
            );
            self.make_dir(&dir, &wanted, have.is_some());
            self.plan.actions.push(PlanAction::Settle {
                path: dir.clone(),
                wanted,
                now: None,
            });
        }
        Ok(fresh)
    }

    pub(super) fn make_dir(&mut self, path: &RelPath, wanted: &Wanted, replace: bool) {
        self.plan.actions.push(PlanAction::Create {
            path: path.clone(),
            wanted: Box::new(wanted.clone()),
            bytes: Bytes::Recipe(Recipe::default()),
            replace,
        });
        self.plan.summary.insert(path.clone(), Verb::Create);
    }

    pub(super) fn directory(
        &mut self,
        path: &RelPath,
        want: &Node,
        have: Option<Live>,
        mut visit: Visit,
    ) -> OrDoubt<()> {
        let (history, source) = (self.history, self.source);
        source.check_open(want)?;
        let home = source
            .home_of_dir(want)?
            .filter(|_| !self.is_from_earlier())
            .map(|path| {
                Ok::<_, crate::history::DoubtOrError>(
                    history.live_meta(&path)?.map(|meta| Live { path, meta }),
                )
            })
            .transpose()?;
        let home = home.flatten().filter(|home| home.meta.is_dir());
        let extras = self.extras(want, home.as_ref())?;
        if let Some(doubt) = source.directory_doubt(want)?.filter(|_| visit.deep) {
            self.plan.left.insert(path.clone(), doubt);
        }
        let stays = home.is_some()
            && home.as_ref().map(|home| &home.path) == have.as_ref().map(|have| &have.path);
        let moves =
            !stays && visit.deep && home.as_ref().is_some_and(|home| self.claim(home, path));
        let now = if stays || moves {
            home
        } else {
            have.clone().filter(|have| have.meta.is_dir())
        };
        visit.carried |= moves && !self.keeps_times_in(path, want);

        let mut names = BTreeSet::<OsString>::new();
        if visit.deep {
            let only_touched =
                (stays || moves) && !visit.carried && !history.has_gap_after(visit.at);
            names = if only_touched {
                history.touched(want)?
            } else {
                source.candidates(want)?
            };
            names.extend(
                now.as_ref()
                    .filter(|_| !stays && !moves)
                    .map(|now| history.live_names(&now.path))
                    .transpose()?
                    .into_iter()
                    .flatten(),
            );
            names.extend(now.iter().flat_map(|now| self.parted_names(&now.path)));
            names.retain(|name| !path.is_root() || name != STASH);
        }
        let mtime = if self.plan.times == Times::Preserve && !want.is_implied {
            Mtime::Exactly(source.mtime_of_dir(want)?)
        } else {
            Mtime::Leave
        };
        let mut wanted = self.wanted(path, want.meta, extras, mtime, now.as_ref());
        match &now {
            Some(home) if moves => {
                let replace = self.displace(path, have.as_ref(), visit.at)?;
                self.bring(path, Stash::Move(home.path.clone()), replace);
            }
            None if path.is_root() => {}
            None => self.make_dir(path, &wanted, have.is_some()),
            Some(_) => {}
        }

        let before = self.plan.actions.len();
        for name in names {
            let have = now
                .as_ref()
                .map_or(Ok(None), |now| self.live(&now.path.join(&name)));
            let inner = path.join(&name);
            if !matches!(&have, Ok(Some(have)) if self.round.built.get(&inner) == Some(&have.meta))
            {
                self.visit(&inner, source.child(want, &name), have, visit)?;
            }
        }
        let is_filled = self.plan.actions.len() > before;
        if is_filled && mtime == Mtime::Leave {
            wanted.mtime = self
                .time_of_stale_directory(path, want)?
                .map_or(mtime, Mtime::Exactly);
        }
        let time_moves = is_filled && wanted.mtime != Mtime::Leave;
        match &now {
            // Its own attributes are not known.
            Some(_) if want.is_implied => Ok(()),
            Some(now) => self.settle(path, wanted, now, time_moves),
            None => {
                self.plan.actions.push(PlanAction::Settle {
                    path: path.clone(),
                    wanted,
                    now: None,
                });
                Ok(())
            }
        }
    }
}
