//! Plans one path that is to be a file, a symlink or a special file.
//!
//! An inode that still lives is reused, moved back and patched, so that hard links and open
//! descriptors hold. A dead one is made anew, unless an equal one is already in its place.

use std::ops::Range;

use super::links::{Reuse, Version};
use super::{Descent, Planner, WantedFile, inode_of};
use crate::error::Result;
use crate::rewind::executor::IN_MEMORY;
use crate::rewind::plan::{ActionKind, Mtime, RangePatch, Stash, Verb, Wanted};
use crate::rewind::source::RestoredFile;
use crate::store::Instant;
use crate::sys::{self, Ino, Kind, Meta, RelPath};
use crate::tree::{Extras, Node, OrDoubt, Recipe};

impl Planner<'_> {
    pub(super) fn file(
        &mut self,
        path: &RelPath,
        want: &Node,
        have: Option<Node>,
        visit: Descent<'_>,
    ) -> OrDoubt<()> {
        let Some((to, inode)) = self.homes.get(&inode_of(want)).cloned() else {
            let inode = self.first_name(path, want, have.as_ref(), visit)?;
            // A name that is left as it is has nothing for the others to link to.
            if want.meta.has_other_names() && self.plan.spared.last() != Some(path) {
                self.homes.insert(inode_of(want), (path.clone(), inode));
            }
            return Ok(());
        };
        if !matches!(&have, Some(have) if Some(have.meta.ino) == inode) {
            let replace = self.displace(path, have.as_ref(), visit.at)?;
            self.plan
                .add(Verb::putting(replace), path, ActionKind::Link(to), replace);
        }
        Ok(())
    }

    /// Returns the live inode that will be at `path`, or `None` for a new one.
    fn first_name(
        &mut self,
        path: &RelPath,
        want: &Node,
        have: Option<&Node>,
        visit: Descent<'_>,
    ) -> OrDoubt<Option<Ino>> {
        let is_as_it_was = |have: &&Node| want.is_unchanged() && have.meta == want.meta;
        if let Some(have) = have.filter(is_as_it_was).filter(|_| !visit.carried) {
            // Within one target, all names want the same instant.
            if have.meta.has_other_names() && self.goal.targets.len() > 1 {
                let extras = self.sides.have.extras(have)?;
                self.is_contested(have, Version::of(want, &extras));
            }
            return Ok(Some(want.meta.ino));
        }
        let source = self.sides.wanted;
        let home = source.home(want, have)?;
        if home.as_ref().is_some_and(|home| self.round.newer.has(home)) {
            self.plan.spared.push(path.clone());
            return Ok(None);
        }
        let recipe = match want.meta.kind() {
            Kind::File => source.recipe(want, home.as_ref())?,
            _ => Recipe::default(),
        };
        let file = WantedFile {
            path,
            node: want,
            recipe,
            extras: source.extras(want, home.as_ref())?,
            visit,
        };
        if have.is_some_and(|have| have.meta.is_dir()) {
            // The directory goes first, so it must be certain that the file can follow.
            let mut contents = visit.wanted.contents(&file.recipe);
            contents.stream(0..file.recipe.size, |_, _| Ok(()))?;
        }
        if let Some(home) = home.filter(|_| !self.round.detached)
            && self.reuse_home(&file, &home, have)?
        {
            return Ok(Some(home.meta.ino));
        }
        if let Some(have) = have
            && self.reuse_successor(&file, have)?
        {
            self.stand_ins.insert(have.meta.ino, want.meta.ino);
            return Ok(Some(have.meta.ino));
        }
        let replace = self.displace(path, have, visit.at)?;
        let mtime = self.mtime(path, want, None, true, replace)?;
        let wanted = self.wanted(path, want.meta, file.extras, mtime, None);
        if file.recipe.base.is_some() && !self.round.detached {
            self.bring(path, Stash::Copy(wanted, file.recipe), replace);
        } else {
            let create = ActionKind::Create(wanted, file.recipe);
            self.plan.add(Verb::putting(replace), path, create, replace);
        }
        Ok(None)
    }

    pub(super) fn mtime(
        &self,
        path: &RelPath,
        want: &Node,
        now: Option<&Node>,
        is_restored: bool,
        is_rewritten: bool,
    ) -> OrDoubt<Mtime> {
        let file = RestoredFile {
            path,
            want,
            now,
            is_restored,
            is_rewritten,
        };
        Ok(self.sides.times.of_file(file, self.plan.times)?)
    }

    /// Has the wanted inode, which lives at `home`, serve again. Returns false if it cannot.
    fn reuse_home(
        &mut self,
        file: &WantedFile<'_>,
        home: &Node,
        have: Option<&Node>,
    ) -> OrDoubt<bool> {
        let stays = have.is_some_and(|have| (&have.path, have.meta) == (&home.path, home.meta));
        let is_new_here = !stays || file.visit.carried;
        let reuse = self.reuse(file, home, is_new_here)?;
        let stash = match reuse {
            Reuse::Not => return Ok(false),
            _ if stays => None,
            _ => match self.fetch(file, home)? {
                None => return Ok(false),
                stash => stash,
            },
        };
        let ranges = self.differences(&file.recipe, file.visit, home, usize::MAX)?;
        if let Some(stash) = stash {
            let replace = self.displace(file.path, have, file.visit.at)?;
            self.bring(file.path, stash, replace);
        }
        if reuse == Reuse::Freely {
            self.restore_inode(file, home, ranges, is_new_here, !stays && have.is_some())?;
        }
        Ok(true)
    }

    /// Has the inode that took the wanted one's place serve as it. Returns false if it cannot.
    fn reuse_successor(&mut self, file: &WantedFile<'_>, have: &Node) -> OrDoubt<bool> {
        if self.can_stand_in(file, have)? {
            match self.reuse(file, have, file.visit.carried)? {
                Reuse::Freely => {
                    self.restore_inode(file, have, Vec::new(), file.visit.carried, false)?;
                    return Ok(true);
                }
                Reuse::AsItIs => return Ok(true),
                Reuse::Not => {}
            }
        }
        if !self.can_take_bytes(file, have)? {
            return Ok(false);
        }
        let ranges = self.differences(&file.recipe, file.visit, have, usize::MAX)?;
        self.restore_inode(file, have, ranges, true, true)
            .map(|()| true)
    }

    /// Has `live`, which will be at the path and differs in `ranges`, become what is wanted.
    fn restore_inode(
        &mut self,
        file: &WantedFile<'_>,
        live: &Node,
        ranges: Vec<Range<u64>>,
        is_new_here: bool,
        replaces: bool,
    ) -> OrDoubt<()> {
        let (path, want) = (file.path, file.node);
        let patches =
            want.meta.is_file() && (!ranges.is_empty() || want.meta.size != live.meta.size);
        let (is_restored, is_rewritten) = (patches || is_new_here, patches || replaces);
        let mtime = self.mtime(path, want, Some(live), is_restored, is_rewritten)?;
        let wanted = self.wanted(path, want.meta, file.extras.clone(), mtime, Some(live));
        if patches {
            self.patch(path, &wanted, file.recipe.clone(), ranges, live);
        }
        self.settle(path, wanted, live, patches)
    }

    fn patch(
        &mut self,
        path: &RelPath,
        wanted: &Wanted,
        bytes: Recipe,
        ranges: Vec<Range<u64>>,
        live: &Node,
    ) {
        let verb = match self.plan.summary.get(path) {
            None | Some(Verb::Attributes) => Verb::Modify,
            Some(verb) => verb.clone(),
        };
        let patch = RangePatch {
            bytes,
            ranges,
            size_now: live.meta.size,
        };
        self.plan.add(
            verb,
            path,
            ActionKind::Patch(wanted.clone().into(), patch),
            false,
        );
        self.plan.replaces.add(path, Some(live));
        self.note_shared(path, live, Verb::Modify);
    }

    /// Whether `have`, which has replaced the wanted file, may be patched into it. Programs and
    /// git's own files are mapped by whoever uses them, so those are replaced again.
    fn can_take_bytes(&self, file: &WantedFile<'_>, have: &Node) -> OrDoubt<bool> {
        let is_plain = |meta: &Meta| meta.is_file() && meta.nlink == 1 && meta.size <= IN_MEMORY;
        let (new, old) = (&have.meta, &file.node.meta);
        let is_program = || {
            let (mut magic, recipe) = ([0; 4], Recipe::of_live(have));
            let mut contents = self.sides.have.contents(&recipe);
            new.size >= 4 && contents.read(0, &mut magic).is_ok() && magic == *b"\x7fELF"
        };
        Ok(self.round.in_place
            && is_plain(new)
            && is_plain(old)
            && (new.uid, new.gid) == (old.uid, old.gid)
            && file.recipe.base.is_none()
            && !have.path.in_git_dir()
            && !is_program()
            && !self.existed_at(have, file.node.at)?)
    }

    /// Whether a live inode was there at `at`, and so may be wanted as itself.
    fn existed_at(&self, live: &Node, at: Instant) -> Result<bool> {
        let history = self.sides.wanted.history();
        history.map_or(Ok(false), |it| it.existed_at(&live.meta, at))
    }

    /// How the inode gets from where it lives to its path. `None` if it must stay there as it is.
    fn fetch(&mut self, file: &WantedFile<'_>, home: &Node) -> OrDoubt<Option<Stash>> {
        let (want, from) = (&file.node.meta, home.path.clone());
        if self.is_overmounted(&from) {
            return Ok(None);
        }
        if !want.has_other_names() {
            return Ok(self.claim(home, file.path).then_some(Stash::Move(from)));
        }
        let may_link = self.covers(home)
            || matches!(file.visit.wanted.node(&from)?, Some(then) if then.meta.same_inode(want));
        if may_link {
            return Ok(Some(Stash::Link(from)));
        }
        Ok(self.covered_name(home)?.map(Stash::Link))
    }

    pub(super) fn differences(
        &self,
        recipe: &Recipe,
        visit: Descent<'_>,
        live: &Node,
        most: usize,
    ) -> OrDoubt<Vec<Range<u64>>> {
        if !live.meta.is_file() {
            return Ok(Vec::new());
        }
        let now = Recipe::of_live(live);
        let mut now = self.sides.have.contents(&now);
        let mut wanted = visit.wanted.contents(recipe);
        wanted.differences(&mut now, self.round.is_first, most)
    }

    fn can_stand_in(&self, file: &WantedFile<'_>, have: &Node) -> OrDoubt<bool> {
        let (new, old, link) = (&have.meta, &file.node.meta, &file.extras.link);
        Ok((new.kind(), new.rdev) == (old.kind(), old.rdev)
            && (!old.is_file() || new.size == old.size)
            // It must not be needed as itself, nor join two files that were apart.
            && self.stand_ins.get(&new.ino).is_none_or(|other| *other == old.ino)
            && !self.existed_at(have, file.node.at)?
            && (link.is_none() || *link == self.sides.have.extras(have)?.link)
            && self.differences(&file.recipe, file.visit, have, 1)?.is_empty())
    }

    /// Plans a file with a given mode and bytes, such as the result of a merge, and otherwise like `model`.
    pub(super) fn edited_file(
        &mut self,
        path: &RelPath,
        (model, perm, bytes): (&Node, u32, &[u8]),
        have: Option<Node>,
        visit: Descent<'_>,
    ) -> OrDoubt<()> {
        let (mode, recipe) = (sys::S_IFREG | perm, Recipe::of_bytes(bytes.to_vec()));
        let extras = |planner: &Self, live: Option<&Node>| match live {
            Some(live) => planner.sides.have.extras(live),
            None => visit.wanted.extras(model),
        };
        self.file_of(
            path,
            (Meta { mode, ..model.meta }, recipe),
            extras,
            have,
            visit,
        )
    }

    /// Plans a file with these bytes and the mode of `model`. `extras` gets the live file, if that serves as it.
    pub(super) fn file_of(
        &mut self,
        path: &RelPath,
        (model, recipe): (Meta, Recipe),
        extras: impl Fn(&Self, Option<&Node>) -> OrDoubt<Extras>,
        have: Option<Node>,
        visit: Descent<'_>,
    ) -> OrDoubt<()> {
        let (mode, perm, size) = (model.mode, model.perm(), recipe.size);
        let edited = |like: Meta| Meta { mode, size, ..like };
        let (fresh, mut verb) = (Mtime::Fresh(model.mtime), Verb::Create);
        if let Some(file) = have.as_ref().filter(|have| have.is_file()) {
            let ranges = self.differences(&recipe, visit, file, usize::MAX)?;
            let patches = !ranges.is_empty() || size != file.meta.size;
            let is_contested =
                self.is_linked(file) && self.is_contested(file, Version::of_new(&model, &recipe));
            let (meta, extras) = (edited(file.meta), extras(self, Some(file))?);
            let stays_the_same = !patches
                && file.meta.perm() == perm
                && extras.xattrs == self.sides.have.extras(file)?.xattrs;
            if stays_the_same || !(is_contested || self.has_names_beyond(file)?) {
                let mtime = if patches { fresh } else { Mtime::Leave };
                let wanted = self.wanted(path, meta, extras, mtime, Some(file));
                if patches {
                    self.patch(path, &wanted, recipe, ranges, file);
                }
                return self.settle(path, wanted, file, patches);
            }
            verb = Verb::Modify;
        }
        let replace = self.displace(path, have.as_ref(), visit.at)?;
        let (meta, extras) = (edited(model), extras(self, None)?);
        let wanted = self.wanted(path, meta, extras, fresh, None);
        self.plan
            .add(verb, path, ActionKind::Create(wanted, recipe), replace);
        Ok(())
    }
}
