//! Takes the fork's changes into the draft, each merged with what the checkout has done to that file.

use std::rc::Rc;

use super::displaced::is_rewritten;
use super::draft::{DraftEntry, MergeDraft, Outcome};
use crate::changes::{Difference, PathChange};
use crate::error::Result;
use crate::history::{History, Ignores};
use crate::policy::may_be_log;
use crate::rewind::merge::{
    ConflictChoice, FileVersion, merge_following, same_contents, whole_overlap,
};
use crate::sys::{Kind, RelPath, escape};
use crate::tree::{Doubt, NOW, Node, OrDoubt, Split};

type Version<'a> = Option<FileVersion<'a>>;

fn version<'a>(history: &'a History, node: Option<Node>) -> Version<'a> {
    node.filter(|node| !node.is_dir()).map(|node| FileVersion {
        tree: Rc::new(history.at(node.at)),
        node,
        edit: None,
    })
}

fn has_rewrite(all: &[Version<'_>; 3]) -> OrDoubt<bool> {
    let [base, ours, theirs] = all
        .each_ref()
        .map(|it| it.as_ref().map_or(Ok(None), FileVersion::text));
    let (base, sides) = (base?.unwrap_or_default(), [ours?, theirs?]);
    Ok(sides.iter().flatten().any(|text| is_rewritten(&base, text)))
}

/// The fork's, if it has changed it.
fn newer<T: PartialEq>([base, ours, theirs]: [Option<T>; 3]) -> Option<T> {
    if base == theirs {
        ours.or(theirs)
    } else {
        theirs
    }
}

impl<'a> MergeDraft<'a> {
    /// Directories come first, since they decide where files go, and new names last, since a file that
    /// leaves makes way for them.
    pub fn take_in(&mut self, changes: &[PathChange]) -> Result<()> {
        let mut changes = Vec::from_iter(changes);
        changes.sort_by_key(|change| (!change.is_dir(), change.before.is_none()));
        for change in changes {
            if let Err(doubt) = self.take(change).split()? {
                let name = change.path.rebased(&self.their_tops[1], &RelPath::root());
                self.doubt(&self.locate(&name.unwrap_or_default())?, &doubt);
            }
        }
        Ok(())
    }

    fn take(&mut self, change: &PathChange) -> OrDoubt<()> {
        if let Difference::Unknown(doubt) = &change.difference
            && change.before.is_none()
        {
            return self.take_unknown(&change.path, doubt);
        }
        let [before, after] = self.names(change);
        let mut live = match (&before, &after) {
            (Some(before), _) => self.locate(before)?,
            (None, Some(after)) => self.counterpart(after)?,
            (None, None) => return Ok(()),
        };
        let (is_free, sides) = (!self.by_live.contains_key(&live), self.sides);
        let now = sides.ours.node(&live, NOW)?;
        let now = now.filter(|now| is_free && now.is_dir() == change.is_dir());
        let outcome = if change.is_dir() {
            dir_outcome(change, now.as_ref())
        } else {
            let base = self.base_version(change.before.clone(), before.as_ref())?;
            let theirs = version(sides.theirs, change.after.clone());
            let all = [base, version(sides.ours, now.clone()), theirs];
            self.file_outcome(&live, before.as_ref(), all)?
        };
        let is_there = now.is_some();
        let is_made = matches!(outcome, Outcome::File(..) | Outcome::Dir(_));
        let mut entry = DraftEntry {
            live: is_there.then(|| std::mem::take(&mut live)),
            named: after.clone().filter(|_| !is_there),
            outcome,
        };
        if let (Some(before), Some(after), true) = (before, after, is_there) {
            self.rename(&mut entry, &before, after)?;
        }
        let stays = matches!(entry.outcome, Outcome::Same) && entry.named.is_none();
        if is_made || (is_there && !stays) {
            self.add(entry);
        }
        Ok(())
    }

    /// Gives a live entry its new name, if the fork has moved it and not only its directory.
    fn rename(
        &mut self,
        entry: &mut DraftEntry<'a>,
        before: &RelPath,
        after: RelPath,
    ) -> OrDoubt<()> {
        let is_carried = before.name() == after.name()
            && self.name_before(&after.parent()) == Some(before.parent());
        if is_carried || after.is_root() {
            return Ok(());
        }
        let live = self.locate(before)?;
        if live != self.locate(&before.parent())?.join(before.name()) {
            let reason = format!("it was renamed from {before} here, and to {after} in the fork");
            if live == self.counterpart(&after)?
                || !self.conflict(&live, reason, ConflictChoice::Side)
            {
                return Ok(());
            }
        }
        entry.named = Some(after);
        Ok(())
    }

    /// For a path of which history cannot say what it was at the base.
    fn take_unknown(&mut self, path: &RelPath, doubt: &Doubt) -> OrDoubt<()> {
        let sides = self.sides;
        let name = path.rebased(&self.their_tops[1], &RelPath::root());
        let (name, node) = (
            name.unwrap_or_default(),
            sides.theirs.node(path, sides.upto)?,
        );
        let (live, is_dir) = (self.locate(&name)?, node.as_ref().is_some_and(Node::is_dir));
        let ours = version(sides.ours, sides.ours.node(&live, NOW)?);
        let theirs = version(sides.theirs, node);
        if *doubt == Doubt::Changing {
            return Err(Doubt::Changing.into());
        } else if !is_dir && same_contents(ours.as_ref(), theirs.as_ref())? {
            return Ok(());
        }
        let outcome = match self.original(&name).filter(|_| !is_dir) {
            Some(base) => self.file_outcome(&live, Some(&name), [base, ours.clone(), theirs])?,
            None => {
                let reason = format!("history cannot tell what the fork has done to it: {doubt}");
                if is_dir {
                    self.conflict(&live, reason, ConflictChoice::Side);
                    return Ok(());
                }
                self.whole_conflict(&live, reason, &[None, ours.clone(), theirs])?
            }
        };
        if !matches!(outcome, Outcome::Same) {
            self.add(DraftEntry {
                named: ours.is_none().then_some(name),
                live: ours.map(|_| live),
                outcome,
            });
        }
        Ok(())
    }

    /// What the fork was given at a path, if the checkout's own history can tell.
    fn original(&self, name: &RelPath) -> Option<Version<'a>> {
        let (ours, first) = (self.sides.ours, self.sides.bases[0].ours);
        let is_known = self.sides.is_origin && first.seq >= ours.base.start.seq;
        let top = ours
            .renames()
            .directory_origin(self.sides.top, first.seq)
            .ok()?;
        let node = ours.node(&top.join(name.as_path()), first).ok()?;
        (is_known && !node.as_ref().is_some_and(Node::is_dir)).then(|| version(ours, node))
    }

    /// If the fork's history lacks the bytes, the origin's may have the file that they were copied from.
    fn base_version(&self, node: Option<Node>, name: Option<&RelPath>) -> OrDoubt<Version<'a>> {
        let stamp = |node: &Node| (node.meta.mode, node.meta.size, node.meta.mtime);
        if let Some((file, name)) = node.as_ref().filter(|it| it.is_file()).zip(name)
            && self.sides.theirs.recipe(file, None).split()?.is_err()
            && let Some(Some(model)) = self.original(name)
            && stamp(&model.node) == stamp(file)
        {
            return Ok(Some(model));
        }
        Ok(version(self.sides.theirs, node))
    }

    /// Whether ours is as the base. A link that was changed to suit the fork counts as the one that it was.
    fn is_as_base(
        &self,
        name: Option<&RelPath>,
        base: &Version<'a>,
        ours: &Version<'a>,
    ) -> OrDoubt<bool> {
        let is_link = |it: &&FileVersion<'_>| it.node.meta.kind() == Kind::Symlink;
        if let (Some(name), Some(base), Some(ours)) = (
            name,
            base.as_ref().filter(is_link),
            ours.as_ref().filter(is_link),
        ) && let Some(target) =
            (self.sides.relocation).link(name, &base.text()?.unwrap_or_default())
            && ours.text()? == Some(target)
        {
            return Ok(true);
        }
        same_contents(base.as_ref(), ours.as_ref())
    }

    /// A server that has run on both sides must not stand in the way of the work.
    fn is_log(&self, live: &RelPath) -> bool {
        let name = live.rebased(self.sides.top, &RelPath::root());
        name.is_some_and(|name| may_be_log(&name))
            && Ignores::new(self.sides.ours, NOW).covers(live, false)
    }

    fn file_outcome(
        &mut self,
        live: &RelPath,
        name: Option<&RelPath>,
        all: [Version<'a>; 3],
    ) -> OrDoubt<Outcome<'a>> {
        let [base, ours, theirs] = &all;
        if same_contents(ours.as_ref(), theirs.as_ref())? {
            return with_attributes(ours.clone(), &all);
        }
        let compared = same_contents(base.as_ref(), theirs.as_ref())
            .and_then(|is_unchanged| Ok((is_unchanged, self.is_as_base(name, base, ours)?)));
        let is_file = |it: &Version<'_>| it.as_ref().is_some_and(|it| it.node.is_file());
        // A log that the fork has made into something else is its work.
        let mut names = name
            .into_iter()
            .chain(theirs.iter().map(|it| &it.node.path));
        let is_named_as_log = names.all(may_be_log);
        let reason = match (compared.split()?, base, ours, theirs) {
            (Ok((true, _)), ..) => return with_attributes(ours.clone(), &all),
            (Ok((_, true)), ..) => return with_attributes(theirs.clone(), &all),
            (Err(Doubt::Changing), ..) => return Err(Doubt::Changing.into()),
            _ if is_named_as_log && self.is_log(live) => {
                self.kept_logs.push(live.clone());
                return Ok(Outcome::Same);
            }
            (Err(doubt), ..) => format!("history cannot give its base: {doubt}"),
            (_, None, ..) => "both have made a file of this name".into(),
            (_, _, None, _) => "the fork has changed it, and it has been deleted here".into(),
            (.., None) => "the fork has deleted it, and it has changed here".into(),
            _ if !all.iter().all(is_file) => {
                "both have changed it, and it is no regular file".into()
            }
            _ if has_rewrite(&all)? => {
                "both have changed it, and one has replaced all of it".into()
            }
            _ => return self.merge_lines(live, &all),
        };
        self.whole_conflict(live, reason, &all)
    }

    /// One that only a whole side settles. It has both sides' lines, if they are text.
    fn whole_conflict(
        &mut self,
        live: &RelPath,
        reason: String,
        all: &[Version<'a>; 3],
    ) -> OrDoubt<Outcome<'a>> {
        let takes_theirs = self.conflict(live, reason, ConflictChoice::Side);
        let [base, ours, theirs] = all.each_ref().map(|side| match side {
            Some(version) => version.text().ok().flatten(),
            None => Some(Vec::new()),
        });
        if let (Some(ours), Some(theirs), Some(conflict)) =
            (ours, theirs, self.conflicts.last_mut())
        {
            conflict.overlaps = vec![whole_overlap(&[base.unwrap_or_default(), ours, theirs])];
        }
        match takes_theirs {
            true => whole(all[2].clone()),
            false => Ok(Outcome::Same),
        }
    }

    fn merge_lines(&mut self, live: &RelPath, all: &[Version<'a>; 3]) -> OrDoubt<Outcome<'a>> {
        let fork = self.sides.relocation.from[0]
            .file_name()
            .unwrap_or_default();
        let label = format!("fork {}", escape(fork));
        self.has_merged_lines = true;
        let merged = merge_following(
            all.each_ref().map(Option::as_ref),
            &|| Ok(Vec::new()),
            &|overlap| self.choices.at(live, overlap),
            &label,
            false,
        )?;
        if let Some((_, choice)) = merged.conflict {
            let reason = match choice {
                ConflictChoice::SideOrMarkers => "both have changed the same lines",
                _ => "both have changed it, and it is binary or too large to merge",
            };
            self.conflict(live, reason, choice);
            if let Some(conflict) = self.conflicts.last_mut() {
                conflict.overlaps = merged.overlaps;
            }
        }
        with_attributes(merged.replacement.unwrap_or(all[1].clone()), all)
    }
}

fn dir_outcome<'a>(change: &PathChange, now: Option<&Node>) -> Outcome<'a> {
    let perm = |node: &Node| node.meta.perm();
    match (&change.before, &change.after, now) {
        (_, None, _) => Outcome::Gone,
        (None, Some(after), None) => Outcome::Dir(after.clone().into()),
        (Some(before), Some(after), Some(_)) if perm(before) != perm(after) => {
            Outcome::Dir(after.clone().into())
        }
        _ => Outcome::Same,
    }
}

/// One side's version, attributes and all.
fn whole(version: Version<'_>) -> OrDoubt<Outcome<'_>> {
    with_attributes(version.clone(), &[None, None, version])
}

/// `contents` with the mode and the xattrs of whichever of the three versions has changed them.
fn with_attributes<'a>(contents: Version<'a>, all: &[Version<'a>; 3]) -> OrDoubt<Outcome<'a>> {
    let Some(contents) = contents else {
        return Ok(Outcome::Gone);
    };
    let is_alike = |it: &&FileVersion<'_>| it.node.meta.kind() == contents.node.meta.kind();
    let alike = all.each_ref().map(|it| it.as_ref().filter(is_alike));
    let perm = newer(alike.map(|it| it.map(FileVersion::perm))).unwrap_or(contents.perm());
    let [base, ours, theirs] = alike.map(|it| it.map(|it| it.tree.extras(&it.node)).transpose());
    let (ours, theirs) = (ours?.map(|it| it.xattrs), theirs?.map(|it| it.xattrs));
    let base = base.map_or_else(|_| theirs.clone(), |base| base.map(|it| it.xattrs));
    let xattrs = newer([base, ours.clone(), theirs]).unwrap_or_default();
    let is_ours = contents.node.at == NOW && contents.edit.is_none();
    Ok(
        match is_ours && perm == contents.perm() && ours.as_ref() == Some(&xattrs) {
            true => Outcome::Same,
            false => Outcome::File(contents.into(), perm, xattrs),
        },
    )
}
