//! Plans one path that is to be a file, a symlink or a special file.
//!
//! An inode that still lives is reused, moved back and patched, so that hard links and open
//! descriptors hold. A dead one is made anew, unless an equal one is already in its place.

use super::links::Reuse;
use super::{Planner, Visit};
use crate::history::{Extras, Live, Node, OrDoubt, Recipe};
use crate::rewind::plan::{Bytes, Mtime, PlanAction, Stash, Verb};
use crate::sys::{Ino, Meta, RelPath};

impl Planner<'_> {
    pub fn file(
        &mut self,
        path: &RelPath,
        want: &Node,
        have: Option<Live>,
        visit: Visit,
    ) -> OrDoubt<()> {
        let key = (want.meta.ino, want.at);
        if let Some((first, inode)) = self.homes.get(&key).cloned() {
            if have
                .as_ref()
                .is_none_or(|have| Some(have.meta.ino) != inode)
            {
                let replace = self.displace(path, have.as_ref(), visit.at)?;
                self.plan.summary.insert(
                    path.clone(),
                    if replace { Verb::Modify } else { Verb::Create },
                );
                self.plan.actions.push(PlanAction::Link {
                    path: path.clone(),
                    to: first,
                    replace,
                });
            }
            return Ok(());
        }
        let inode = self.first_name(path, want, have, visit)?;
        if want.meta.has_other_names() {
            self.homes.insert(key, (path.clone(), inode));
        }
        Ok(())
    }

    /// Returns the live inode that will be at `path`, or `None` for a new one.
    fn first_name(
        &mut self,
        path: &RelPath,
        want: &Node,
        have: Option<Live>,
        visit: Visit,
    ) -> OrDoubt<Option<Ino>> {
        let history = self.history;
        if want.is_unchanged()
            && have.as_ref().is_some_and(|have| have.meta == want.meta)
            && !visit.carried
        {
            return Ok(Some(want.meta.ino));
        }
        let home = if self.is_from_earlier() {
            None
        } else {
            history.home(want, have.as_ref())?
        };
        if home.as_ref().is_some_and(|home| self.round.newer.has(home)) {
            self.plan.spared.push(path.clone());
            return Ok(None);
        }
        let recipe = if want.meta.is_file() {
            let mut recipe = self.source.recipe(want, home.as_ref())?;
            recipe.is_earlier = self.is_from_earlier();
            recipe
        } else {
            Recipe::default()
        };
        let extras = self.extras(want, home.as_ref())?;
        if have.as_ref().is_some_and(|have| have.meta.is_dir()) {
            // The directory goes first, so it must be certain that the file can follow.
            history
                .contents(&recipe)
                .stream(0..recipe.size, |_, _| Ok(()))?;
        }

        if let Some(home) = home.filter(|_| !self.round.detached) {
            let stays = have.as_ref() == Some(&home);
            let is_new_here = !stays || visit.carried;
            let reuse = self.reuse(path, (want, &recipe, &extras), &home, is_new_here)?;
            let stash = if stays || reuse == Reuse::Not {
                None
            } else {
                self.fetch(path, want, &home)?
            };
            if reuse != Reuse::Not && (stays || stash.is_some()) {
                let ranges = self.differences(&recipe, &home, usize::MAX)?;
                if let Some(stash) = stash {
                    let replace = self.displace(path, have.as_ref(), visit.at)?;
                    self.bring(path, stash, replace);
                }
                if reuse == Reuse::AsItIs {
                    return Ok(Some(home.meta.ino));
                }
                let replaces = !stays && have.is_some();
                return self.patch(
                    path,
                    (want, extras),
                    (recipe, ranges),
                    &home,
                    (is_new_here, replaces),
                );
            }
        }
        if let Some(have) = &have
            && self.can_stand_in(have, want, &recipe, &extras)?
            && let reuse = self.reuse(path, (want, &recipe, &extras), have, visit.carried)?
            && reuse != Reuse::Not
        {
            self.stand_ins.insert(have.meta.ino, want.meta.ino);
            if reuse == Reuse::Freely {
                let mtime = self.mtime(path, want, Some(have), visit.carried, false)?;
                let wanted = self.wanted(path, want.meta, extras, mtime, Some(have));
                self.settle(path, wanted, have, false)?;
            }
            return Ok(Some(have.meta.ino));
        }

        if let Some(have) = &have
            && self.can_take_bytes(have, want, &recipe)?
        {
            self.stand_ins.insert(have.meta.ino, want.meta.ino);
            let ranges = self.differences(&recipe, have, usize::MAX)?;
            return self.patch(path, (want, extras), (recipe, ranges), have, (true, true));
        }
        let replace = self.displace(path, have.as_ref(), visit.at)?;
        let mtime = self.mtime(path, want, None, true, replace)?;
        let wanted = self.wanted(path, want.meta, extras, mtime, None);
        if recipe.base.is_some() && !self.round.detached {
            self.bring(path, Stash::Copy(wanted, recipe), replace);
        } else {
            self.plan.summary.insert(
                path.clone(),
                if replace { Verb::Modify } else { Verb::Create },
            );
            self.plan.actions.push(PlanAction::Create {
                path: path.clone(),
                wanted,
                bytes: Bytes::Recipe(recipe),
                replace,
            });
        }
        Ok(None)
    }

    /// Has `live`, which will be at `path` and differs in `ranges`, become what is wanted.
    fn patch(
        &mut self,
        path: &RelPath,
        (want, extras): (&Node, Extras),
        (recipe, ranges): (Recipe, Vec<std::ops::Range<u64>>),
        live: &Live,
        (is_new_here, replaces): (bool, bool),
    ) -> OrDoubt<Option<Ino>> {
        let patches = want.meta.is_file() && (!ranges.is_empty() || recipe.size != live.meta.size);
        let mtime = self.mtime(
            path,
            want,
            Some(live),
            patches || is_new_here,
            patches || replaces,
        )?;
        let wanted = self.wanted(path, want.meta, extras, mtime, Some(live));
        if patches {
            let verb = self
                .plan
                .summary
                .entry(path.clone())
                .or_insert(Verb::Modify);
            if *verb == Verb::Attributes {
                *verb = Verb::Modify;
            }
            self.plan.actions.push(PlanAction::Patch {
                path: path.clone(),
                wanted: wanted.clone(),
                bytes: Bytes::Recipe(recipe),
                ranges,
                size_now: live.meta.size,
            });
        }
        self.settle(path, wanted, live, patches)
            .map(|()| Some(live.meta.ino))
    }

    /// Whether `have`, which has replaced the wanted file, may be patched into it. Programs and
    /// git's own files are mapped by whoever uses them, so those are replaced again.
    fn can_take_bytes(&self, have: &Live, want: &Node, recipe: &Recipe) -> OrDoubt<bool> {
        let is_plain = |meta: &Meta| {
            meta.is_file() && meta.nlink == 1 && meta.size <= crate::rewind::executor::IN_MEMORY
        };
        let (new, old) = (&have.meta, &want.meta);
        let is_program = || {
            let mut magic = [0; 4];
            new.size >= 4
                && self
                    .history
                    .contents(&Recipe::of_live(have))
                    .read(0, &mut magic)
                    .is_ok()
                && magic == *b"\x7fELF"
        };
        Ok(self.round.in_place
            && is_plain(new)
            && is_plain(old)
            && (new.uid, new.gid) == (old.uid, old.gid)
            && recipe.base.is_none()
            && !have.path.in_git_dir()
            && !is_program()
            && !self.history.existed_at(new, want.at)?)
    }

    /// How the inode gets from where it lives to `path`. `None` if it must stay there as it is.
    fn fetch(&mut self, path: &RelPath, want: &Node, home: &Live) -> OrDoubt<Option<Stash>> {
        if self.is_overmounted(&home.path) {
            return Ok(None);
        }
        if !want.meta.has_other_names() {
            return Ok(self
                .claim(home, path)
                .then(|| Stash::Move(home.path.clone())));
        }
        let was_there = || {
            Ok::<_, crate::history::DoubtOrError>(
                self.history
                    .node(&home.path, want.at)?
                    .is_some_and(|node| node.meta.same_inode(&want.meta)),
            )
        };
        Ok((self.covers(home) || was_there()?).then(|| Stash::Link(home.path.clone())))
    }

    pub(super) fn differences(
        &self,
        recipe: &Recipe,
        live: &Live,
        most: usize,
    ) -> OrDoubt<Vec<std::ops::Range<u64>>> {
        if !live.meta.is_file() {
            return Ok(Vec::new());
        }
        self.history.contents(recipe).differences(
            &mut self.history.contents(&Recipe::of_live(live)),
            self.round.is_first,
            most,
        )
    }

    fn can_stand_in(
        &self,
        have: &Live,
        want: &Node,
        recipe: &Recipe,
        extras: &Extras,
    ) -> OrDoubt<bool> {
        let (new, old) = (&have.meta, &want.meta);
        if (new.kind(), new.rdev) != (old.kind(), old.rdev)
            || (old.is_file() && new.size != old.size)
        {
            return Ok(false);
        }
        // It must not be needed as itself, nor join two files that were apart.
        if self
            .stand_ins
            .get(&new.ino)
            .is_some_and(|other| *other != old.ino)
            || (!self.is_from_earlier() && self.history.existed_at(new, want.at)?)
        {
            return Ok(false);
        }
        Ok(
            (extras.link.is_none() || extras.link == self.history.live_extras(have)?.link)
                && self.differences(recipe, have, 1)?.is_empty(),
        )
    }

    /// `home` is where the wanted inode lives now.
    pub(super) fn extras(&self, want: &Node, home: Option<&Live>) -> OrDoubt<Extras> {
        if self.is_from_earlier() {
            self.source.extras_of(want)
        } else {
            self.history.extras(want, home)
        }
    }

    /// Plans a file with given bytes, such as the result of a merge.
    pub fn edited_file(
        &mut self,
        path: &RelPath,
        model: &Node,
        perm: u32,
        bytes: &[u8],
        have: Option<Live>,
    ) -> OrDoubt<()> {
        let (history, size) = (self.history, bytes.len() as u64);
        let (fresh, literal) = (Mtime::Fresh(model.meta.mtime), || {
            Bytes::Literal(bytes.to_vec())
        });
        let file = have.clone().filter(|have| have.meta.is_file());
        let mut now = vec![
            0;
            file.as_ref()
                .map_or(0, |file| file.meta.size.min(size + 1) as usize)
        ];
        if let Some(file) = &file {
            history.contents(&Recipe::of_live(file)).read(0, &mut now)?;
        }
        let patches = now != bytes;
        let is_shared = match &file {
            Some(file) if patches || file.meta.perm() != perm => self.has_names_beyond(file)?,
            _ => false,
        };
        let Some(have) = file.filter(|_| !is_shared) else {
            let replace = self.displace(path, have.as_ref(), model.at)?;
            let wanted = self.wanted(
                path,
                Meta {
                    mode: libc::S_IFREG | perm,
                    size,
                    ..model.meta
                },
                history.extras_of(model)?,
                fresh,
                None,
            );
            let verb = if is_shared {
                Verb::Modify
            } else {
                Verb::Create
            };
            self.plan.summary.insert(path.clone(), verb);
            self.plan.actions.push(PlanAction::Create {
                path: path.clone(),
                wanted,
                bytes: literal(),
                replace,
            });
            return Ok(());
        };
        let meta = Meta {
            mode: libc::S_IFREG | perm,
            size,
            ..have.meta
        };
        let wanted = self.wanted(
            path,
            meta,
            history.live_extras(&have)?,
            if patches { fresh } else { Mtime::Leave },
            Some(&have),
        );
        if patches {
            self.plan.summary.insert(path.clone(), Verb::Modify);
            self.plan.actions.push(PlanAction::Patch {
                path: path.clone(),
                wanted: wanted.clone(),
                bytes: literal(),
                ranges: std::iter::once(0..size).collect(),
                size_now: have.meta.size,
            });
        }
        self.settle(path, wanted, &have, patches)
    }
}
