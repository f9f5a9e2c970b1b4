//! Plans a path whose wanted version is in the goal itself, and in no history.

use super::{Descent, Planner};
use crate::rewind::goal::{Given, GivenBytes};
use crate::rewind::plan::{ActionKind, Mtime, Verb};
use crate::sys::{Kind, Meta, RelPath};
use crate::tree::{Doubt, Extras, Node, OrDoubt, Recipe};

impl Planner<'_> {
    /// The goal has targets for the directories that it needs.
    pub(super) fn given(
        &mut self,
        path: &RelPath,
        given: &Given,
        visit: Descent<'_>,
    ) -> OrDoubt<()> {
        if self.keeps_off(path, given.meta.is_dir()) {
            return Ok(());
        }
        let is_in_new = path.above().any(|above| self.made.contains(&above));
        let have = if is_in_new { None } else { self.live(path)? };
        let (xattrs, link) = (given.xattrs.clone(), given.link.clone());
        let (extras, meta) = (Extras { xattrs, link }, given.meta);
        let alike = have.as_ref().filter(|have| have.meta.kind() == meta.kind());
        match (meta.kind(), alike) {
            (Kind::File, _) => {
                let recipe = match &given.bytes {
                    GivenBytes::Here(bytes) => Recipe::of_bytes(bytes.clone()),
                    GivenBytes::In(file) => Recipe::of_live(&Node::beyond(file.clone(), meta)),
                    GivenBytes::AsTheyAre => Recipe::of_live(alike.ok_or(Doubt::Changing)?),
                    GivenBytes::SharedWith(to) => return self.link(path, to, have, visit),
                };
                self.file_of(path, (meta, recipe), |_, _| Ok(extras.clone()), have, visit)
            }
            (Kind::Dir, Some(dir)) => {
                let (mode, extras) = (meta.mode, self.sides.have.extras(dir)?);
                let wanted = self.wanted(
                    path,
                    Meta { mode, ..dir.meta },
                    extras,
                    Mtime::Leave,
                    Some(dir),
                );
                self.settle(path, wanted, dir, false)
            }
            (Kind::Dir, None) => {
                let wanted = self.wanted(path, meta, extras, Mtime::Leave, None);
                self.made.insert(path.clone());
                self.make_dir(path, wanted.clone(), have.as_ref());
                (self.plan).push(path, ActionKind::Settle(wanted, None), false);
                Ok(())
            }
            (_, Some(now))
                if (now.meta.mode, now.meta.rdev) == (meta.mode, meta.rdev)
                    && self.sides.have.extras(now)?.link == extras.link =>
            {
                Ok(())
            }
            _ => {
                let replace = self.displace(path, have.as_ref(), visit.at)?;
                let wanted = self.wanted(path, meta, extras, Mtime::Leave, None);
                let create = ActionKind::Create(wanted, Recipe::default());
                self.plan.add(Verb::putting(replace), path, create, replace);
                Ok(())
            }
        }
    }

    fn link(
        &mut self,
        path: &RelPath,
        to: &RelPath,
        have: Option<Node>,
        visit: Descent<'_>,
    ) -> OrDoubt<()> {
        let files = have.as_ref().zip(self.live(to)?);
        if !files.is_some_and(|(have, other)| have.meta.same_inode(&other.meta)) {
            let replace = self.displace(path, have.as_ref(), visit.at)?;
            let link = ActionKind::Link(to.clone());
            self.plan.add(Verb::putting(replace), path, link, replace);
        }
        Ok(())
    }
}
