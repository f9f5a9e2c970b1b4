//! Plans one path that is to be a directory.

use super::{Descent, Planner};
use crate::rewind::plan::{ActionKind, ForeignRestore, Mtime, STASH, Stash, Verb, Wanted};
use crate::sys::RelPath;
use crate::tree::{Doubt, Names, Node, OrDoubt, Recipe, Tree};

impl Planner<'_> {
    /// Makes the directories that `path` needs, like those that `node` lies in. Returns whether its parent is a new one.
    pub(super) fn make_parents(
        &mut self,
        path: &RelPath,
        node: &Node,
        tree: &dyn Tree,
    ) -> OrDoubt<bool> {
        if self.made.contains(&path.parent()) {
            return Ok(true);
        }
        let is_dir = |live: &Option<Node>| live.as_ref().is_some_and(|live| live.meta.is_dir());
        let is_in_new = || path.above().any(|above| self.made.contains(&above));
        if path.is_root() || (is_dir(&self.live(&path.parent())?) && !is_in_new()) {
            return Ok(false);
        }
        let models = node.path.above();
        let models = models.chain(std::iter::repeat(RelPath::root()));
        let above: Vec<_> = path.above().zip(models).collect();
        let mut fresh = false;
        for (dir, model) in above.into_iter().rev() {
            fresh |= self.made.contains(&dir);
            let have = if fresh { None } else { self.live(&dir)? };
            if self.made.contains(&dir) || is_dir(&have) {
                continue;
            }
            let model = tree.node(&model)?.ok_or(Doubt::Unseen)?;
            self.made.insert(dir.clone());
            fresh = true;
            if self.delegation_of(&model, None).is_some() {
                let request = ForeignRestore::new(&dir, &model.path, model.at, false);
                self.delegate(&dir, Verb::Create, request);
                continue;
            }
            let wanted = self.wanted(&dir, model.meta, tree.extras(&model)?, Mtime::Leave, None);
            self.make_dir(&dir, wanted.clone(), have.as_ref());
            self.plan
                .push(&dir, ActionKind::Settle(wanted, None), false);
        }
        Ok(fresh)
    }

    pub(super) fn make_dir(&mut self, path: &RelPath, wanted: Box<Wanted>, have: Option<&Node>) {
        self.plan.replaces.add(path, have);
        let create = ActionKind::Create(wanted, Recipe::default());
        self.plan.add(Verb::Create, path, create, have.is_some());
    }

    /// The names to visit in `want`. `now` is the live directory that will serve as it, and with `is_home`, is it.
    fn names(
        &self,
        want: &Node,
        now: Option<&Node>,
        is_home: bool,
        visit: Descent<'_>,
    ) -> OrDoubt<Names> {
        let touched = (is_home && !visit.carried).then(|| self.sides.wanted.touched(want));
        let touched = touched.transpose()?.flatten();
        let follows_records = touched.is_some();
        let mut names = touched.map_or_else(|| visit.wanted.names(want), Ok)?;
        if let Some(now) = now {
            if !is_home {
                names.extend(self.sides.have.names(now)?);
            } else if follows_records {
                names.extend(self.linked_names(&now.path)?);
            }
            names.extend(self.parted_names(&now.path));
        }
        Ok(names)
    }

    pub(super) fn directory(
        &mut self,
        path: &RelPath,
        want: &Node,
        have: Option<Node>,
        mut visit: Descent<'_>,
    ) -> OrDoubt<()> {
        let (source, times) = (self.sides.wanted, self.sides.times);
        source.check_open(want)?;
        let home = source.home(want, have.as_ref())?;
        let extras = source.extras(want, home.as_ref())?;
        if let Some(doubt) = visit.wanted.listing_doubt(want)?.filter(|_| visit.deep) {
            self.plan.left.insert(path.clone(), doubt);
        }
        let stays = matches!((&home, &have), (Some(home), Some(have)) if home.path == have.path);
        let moves =
            !stays && visit.deep && home.as_ref().is_some_and(|home| self.claim(home, path));
        let now = if stays || moves {
            home.as_ref()
        } else {
            have.as_ref().filter(|have| have.is_dir())
        };
        visit.carried |= moves && !times.keeps_times_in(path, want, self.plan.times);
        let names = visit
            .deep
            .then(|| self.names(want, now, stays || moves, visit));
        let mut names = names.transpose()?.unwrap_or_default();
        names.retain(|name| !path.is_root() || name != STASH);

        let mut wanted = self.wanted(path, want.meta, extras, Mtime::Leave, now);
        match now {
            Some(home) if moves => {
                let replace = self.displace(path, have.as_ref(), visit.at)?;
                self.bring(path, Stash::Move(home.path.clone()), replace);
            }
            None if !path.is_root() => {
                self.made.extend((!visit.deep).then(|| path.clone()));
                self.make_dir(path, wanted.clone(), have.as_ref())
            }
            _ => {}
        }
        let before = self.plan.actions.len();
        for name in names {
            let have = now.map_or(Ok(None), |now| self.live(&now.path.join(&name)));
            let inner = path.join(&name);
            if !matches!(&have, Ok(Some(have)) if self.round.built.get(&inner) == Some(&have.meta))
            {
                self.visit(&inner, visit.wanted.child(want, &name), have, visit)?;
            }
        }
        let is_filled = self.plan.actions.len() > before;
        wanted.mtime = times.of_dir(path, want, is_filled, self.plan.times)?;
        let time_moves = is_filled && wanted.mtime != Mtime::Leave;
        match now {
            // Its own attributes are not known.
            Some(_) if want.is_implied => {}
            Some(now) => self.settle(path, wanted, now, time_moves)?,
            None => self
                .plan
                .push(path, ActionKind::Settle(wanted, None), false),
        }
        Ok(())
    }
}
