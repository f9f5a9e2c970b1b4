//! Every version of one file, under each name that it has had.
//!
//! A file goes with a rename, and outlives a save that replaces its inode, or being deleted and made
//! again. One that is moved to its name, or made there once it has moved on, is another file.
//! Invariant: versions come from the file's own records, so steps that overlap lose none.

use std::collections::HashSet;

use super::History;
use crate::error::Result;
use crate::store::{Change, Entry, Instant, Op, Seq, StepId};
use crate::sys::{Meta, RelPath};

/// How the names end under which programs keep the old file when they save.
const BACKUP_ENDINGS: [&str; 4] = ["~", ".bak", ".orig", ".old"];

/// Another file, by a path and an instant at which it was there.
type Namesake = (RelPath, Instant);

/// A file as one step left it.
#[derive(Debug, Clone)]
pub struct LineageVersion {
    /// `None` for how it was before its first record.
    pub step: Option<StepId>,
    pub at: Instant,
    pub path: RelPath,
    pub is_deleted: bool,
}

#[derive(Debug)]
pub struct Lineage {
    /// Oldest first.
    pub versions: Vec<LineageVersion>,
    /// The last file that had one of its names before it did, at the last instant that it had it.
    pub namesake: Option<Namesake>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Effect {
    Arrives,
    Alters,
    Moves,
    Leaves,
    /// New times, or one more link.
    Nothing,
}

/// One record, as it concerns the file.
struct Touch {
    effect: Effect,
    step: StepId,
    /// Before and after.
    instants: [Instant; 2],
    paths: [RelPath; 2],
    /// `None` if the record is of a directory above, or of a change that nobody saw.
    inode: Option<Meta>,
}

impl Touch {
    fn of(entry: &Entry, change: &Change, path: &RelPath) -> Self {
        let effect = match &change.op {
            op if op.is_arrival() => Effect::Arrives,
            op if op.is_departure() => Effect::Leaves,
            _ if change.alters() => Effect::Alters,
            _ => Effect::Nothing,
        };
        let is_sure = change.unseen.is_none() || change.op.changes_name();
        Self {
            effect,
            step: change.by.step,
            instants: [entry.just_before(), entry.instant()],
            paths: [path.clone(), path.clone()],
            inode: is_sure.then_some(change.meta),
        }
    }

    /// By the two entries of a rename.
    fn moved([left, arrived]: [&Entry; 2], paths: [RelPath; 2]) -> Option<Self> {
        let change = left.change()?;
        Some(Self {
            effect: Effect::Moves,
            step: change.by.step,
            instants: [left.just_before(), arrived.instant()],
            paths,
            inode: Some(change.meta).filter(|meta| !meta.is_dir()),
        })
    }
}

/// The change that a step made to something other than a directory.
fn of_file(entry: &Entry) -> Option<&Change> {
    entry.event.step()?;
    entry.change().filter(|change| !change.meta.is_dir())
}

impl History {
    /// The last entry at `path` between two positions that `counts`.
    fn last_where(
        &self,
        path: &RelPath,
        [after, mut before]: [Seq; 2],
        counts: impl Fn(&Entry) -> bool,
    ) -> Result<Option<Entry>> {
        let Some(id) = self.index.path_id(path)? else {
            return Ok(None);
        };
        loop {
            match self.index.last_at_path(id, before)? {
                Some(entry) if entry.seq > after && !counts(&entry) => before = entry.seq,
                entry => return Ok(entry.filter(|entry| entry.seq > after)),
            }
        }
    }

    /// The first half of the rename that came from `from`, and ended at `arrived`.
    fn departure(&self, from: &RelPath, arrived: Seq) -> Result<Option<Entry>> {
        self.last_where(
            from,
            [Seq(0), arrived],
            |entry| matches!(entry.change(), Some(it) if matches!(it.op, Op::MovedOut { .. })),
        )
    }

    /// Whether a rename only took the old file out of the way of a save.
    fn is_set_aside(&self, seq: Seq, change: &Change) -> Result<bool> {
        let Op::MovedOut { to, arrives } = &change.op else {
            return Ok(false);
        };
        let goes_on = |path: &RelPath, after: Seq, how: fn(&Op) -> bool| -> Result<bool> {
            let (id, during) = (self.index.path_id(path)?, (after, Seq::END));
            let next = (self.index).find_at(id, during, |_, it| Ok(it.op.changes_name()))?;
            let next = next.as_ref().and_then(Entry::change);
            Ok(next.is_some_and(|next| next.by.step == change.by.step && how(&next.op)))
        };
        let is_backup = |ending: &&str| to.as_bytes().ends_with(ending.as_bytes());
        Ok(goes_on(&change.path, seq, Op::is_arrival)?
            && (BACKUP_ENDINGS.iter().any(is_backup)
                || goes_on(to, seq.plus((*arrives).into()), |op| *op == Op::Removed)?))
    }

    /// The first half of a rename that brought a file with a past. `None` for any other change, and
    /// for a file that the step had only just written, as a save does.
    fn brought_by(&self, seq: Seq, change: &Change) -> Result<Option<Entry>> {
        let Op::MovedIn { from, .. } = &change.op else {
            return Ok(None);
        };
        let Some(left) = self.departure(from, seq)? else {
            return Ok(None);
        };
        let is_own = |it: &Change| it.by.step == change.by.step;
        let origin = self.last_where(from, [Seq(0), left.seq], |entry| {
            of_file(entry).is_some_and(|it| it.op.changes_name() || !is_own(it))
        })?;
        let origin = origin.as_ref().and_then(Entry::change);
        let is_new = |it: &Change| is_own(it) && matches!(it.op, Op::Born | Op::Linked { .. });
        Ok((!origin.is_some_and(is_new)).then_some(left))
    }

    /// What was done to the file between two positions, newest first, and its namesake.
    fn touches_before(
        &self,
        mut path: RelPath,
        [since, mut before]: [Seq; 2],
    ) -> Result<(Vec<Touch>, Option<Namesake>)> {
        let (mut touches, mut namesake) = (Vec::new(), None);
        let is_rename = |op: &Op| matches!(op, Op::MovedIn { .. } | Op::MovedOut { .. });
        let is_of_file = |entry: &Entry| of_file(entry).is_some();
        'name: loop {
            let above = self.last_arrival_above(&path, [since, before], is_rename)?;
            let after = above.as_ref().map_or(since, |entry| entry.seq);
            while let Some(entry) = self.last_where(&path, [after, before], is_of_file)?
                && let Some(change) = entry.change()
            {
                before = entry.seq;
                if matches!(change.op, Op::MovedOut { .. }) && !self.is_set_aside(before, change)? {
                    return Ok((touches, namesake.or(Some((path, entry.just_before())))));
                }
                let Some(left) = self.brought_by(before, change)? else {
                    touches.push(Touch::of(&entry, change, &path));
                    continue;
                };
                let earlier = self.last_where(&path, [after, before], is_of_file)?;
                namesake = namesake.or(earlier.map(|it| (path.clone(), it.just_before())));
                let from = left.change().map_or(&path, |it| &it.path).clone();
                touches.extend(Touch::moved([&left, &entry], [from.clone(), path]));
                (path, before) = (from, left.seq);
                continue 'name;
            }
            let Some((entry, change)) = above.as_ref().and_then(|it| Some((it, it.change()?)))
            else {
                return Ok((touches, namesake));
            };
            let Op::MovedIn { from, .. } = &change.op else {
                return Ok((touches, namesake.or(Some((path, entry.just_before())))));
            };
            let left = self.departure(from, entry.seq)?;
            let Some((left, from)) = left.zip(path.rebased(&change.path, from)) else {
                return Ok((touches, namesake));
            };
            touches.extend(Touch::moved([&left, entry], [from.clone(), path]));
            (path, before) = (from, left.seq);
        }
    }

    /// What was done to the file after a position, oldest first.
    fn touches_after(&self, mut path: RelPath, mut after: Seq) -> Result<Vec<Touch>> {
        let mut touches = Vec::new();
        'name: loop {
            let stays = self.trail(&path.parent(), after)?.stays;
            let (id, before) = (self.index.path_id(&path)?, stays[0].before);
            while let Some(entry) = self.index.find_at(id, (after, before), |_, _| Ok(true))? {
                after = entry.seq;
                let Some(change) = of_file(&entry) else {
                    continue;
                };
                if let Op::MovedOut { to, arrives } = &change.op
                    && !self.is_set_aside(after, change)?
                    && let Some(arrived) = self.index.entry(after.plus((*arrives).into()))?
                {
                    touches.extend(Touch::moved([&entry, &arrived], [path, to.clone()]));
                    (path, after) = (to.clone(), arrived.seq);
                    continue 'name;
                }
                if self.brought_by(after, change)?.is_some() {
                    return Ok(touches);
                }
                touches.push(Touch::of(&entry, change, &path));
            }
            after = match stays.get(1) {
                None if before == Seq::END => return Ok(touches),
                None => before,
                Some(next) => {
                    let to = next.path.join(path.name());
                    let paths = [std::mem::replace(&mut path, to.clone()), to];
                    let (left, arrived) =
                        (self.index.entry(before)?, self.index.entry(next.after)?);
                    let both = left.as_ref().zip(arrived.as_ref());
                    touches.extend(both.and_then(|both| Touch::moved(both.into(), paths)));
                    next.after
                }
            };
        }
    }

    /// What was done to an inode between two positions under any name, as if that had been `path`.
    fn touches_of_inode(
        &self,
        inode: &Meta,
        path: &RelPath,
        [after, before]: [Seq; 2],
    ) -> Result<Vec<Touch>> {
        let mut touches = Vec::new();
        self.index.find_change(inode.ino, after, |entry, change| {
            if entry.seq >= before {
                return Some(());
            }
            if of_file(entry).is_some() && change.alters() && change.meta.same_inode(inode) {
                touches.push(Touch::of(entry, change, path));
            }
            None
        })?;
        Ok(touches)
    }

    /// Leaves out what happened while the file was not there, and adds what was done through its hard
    /// links. `held` is its inode before the first of `touches`, and `path` its name then.
    fn with_other_links(
        &self,
        touches: Vec<Touch>,
        (mut held, mut path): (Option<Meta>, RelPath),
        mut after: Seq,
    ) -> Result<Vec<Touch>> {
        let (mut all, mut linked) = (Vec::new(), Vec::new());
        for touch in touches {
            // A program may go on writing to a file that has been deleted.
            let is_held = |held: Meta| touch.inode.is_none_or(|it| it.same_inode(&held));
            let is_about_name = matches!(touch.effect, Effect::Arrives | Effect::Leaves);
            if !is_about_name && !held.is_some_and(is_held) {
                path.clone_from(&touch.paths[1]);
                continue;
            }
            if is_about_name || touch.effect == Effect::Moves {
                let during = [after, touch.instants[1].seq];
                if let Some(inode) = &held {
                    linked.extend(self.touches_of_inode(inode, &path, during)?);
                }
                (after, path) = (during[1], touch.paths[1].clone());
            }
            if is_about_name {
                held = touch.inode.filter(|_| touch.effect == Effect::Arrives);
            }
            all.extend((touch.effect != Effect::Nothing).then_some(touch));
        }
        if let Some(inode) = &held {
            linked.extend(self.touches_of_inode(inode, &path, [after, Seq::END])?);
        }
        let own: HashSet<Seq> = all.iter().map(|touch| touch.instants[1].seq).collect();
        all.extend((linked.into_iter()).filter(|touch| !own.contains(&touch.instants[1].seq)));
        all.sort_by_key(|touch| touch.instants[1].seq);
        Ok(all)
    }

    /// The versions after `since` of the file that had the name `path` at `at`, or had it last. One of
    /// them is as the file was at `at`, even if that was in the middle of a step.
    pub fn lineage(&self, path: &RelPath, at: Instant, since: Seq) -> Result<Lineage> {
        let (mut touches, namesake) = self.touches_before(path.clone(), [since, at.seq.plus(1)])?;
        touches.reverse();
        touches.extend(self.touches_after(path.clone(), at.seq)?);
        let (first_name, first_instant) = touches.first().map_or((path.clone(), at), |first| {
            (first.paths[0].clone(), first.instants[0])
        });
        let held = match touches.iter().find(|touch| touch.inode.is_some()) {
            Some(first) => first.inode.filter(|_| first.effect != Effect::Arrives),
            None => (self.sighting_at(&first_name, first_instant).ok().flatten())
                .map(|node| node.meta)
                .filter(|meta| !meta.is_dir()),
        };
        let touches = self.with_other_links(touches, (held, first_name.clone()), since)?;
        let mut versions = Vec::from_iter(held.map(|_| {
            LineageVersion {
                step: None,
                at: touches
                    .first()
                    .map_or(at, |first| first.instants[0].min(at)),
                path: first_name,
                is_deleted: false,
            }
        }));
        let is_later = |touch: &Touch| touch.instants[1].seq > at.seq;
        for run in touches.chunk_by(|a, b| a.step == b.step && is_later(a) == is_later(b)) {
            let ends = match run {
                // What a step wrote before it deleted the file is a version too.
                [.., _, last] if last.effect == Effect::Leaves => &run[run.len() - 2..],
                _ => &run[run.len() - 1..],
            };
            versions.extend(ends.iter().map(|touch| LineageVersion {
                step: Some(touch.step),
                at: touch.instants[1],
                path: touch.paths[1].clone(),
                is_deleted: touch.effect == Effect::Leaves,
            }));
        }
        let was_there = |(path, at): &Namesake| matches!(self.sighting_at(path, *at), Ok(Some(node)) if !node.is_dir());
        Ok(Lineage {
            versions,
            // It may have had the name itself, and come back to it.
            namesake: namesake.filter(was_there).filter(|(path, at)| {
                let is_own = |it: &Touch| it.instants[0] == *at && it.paths[0] == *path;
                !touches.iter().any(is_own)
            }),
        })
    }
}
