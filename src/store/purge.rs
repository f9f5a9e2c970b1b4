//! Erases what was saved of some paths. Their names and sizes stay, so that history stays honest.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use super::archive::Archive;
use super::rewrite::Sweep;
use super::{BlobId, Body, Change, Event, Index, Loss, Op, Seq, StepId};
use crate::error::Result;
use crate::sys::{Ino, RelPath, Timestamp};

const ERASED: &str = "(purged)";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Purged {
    /// Saved versions and ranges that were erased.
    pub versions: u64,
    /// Other paths whose history has some of the same bytes, which therefore remain.
    pub copies: BTreeSet<RelPath>,
}

/// A path, and the part of history in which it held what is to be erased.
type Alias = (RelPath, Range<Seq>);

#[derive(Default)]
struct Taint {
    inodes: HashSet<(Ino, Timestamp)>,
    steps: HashSet<StepId>,
    processes: HashSet<Seq>,
    blobs: HashSet<BlobId>,
}

impl Taint {
    fn covers(&self, event: &Event, outside: &[RelPath]) -> bool {
        match event {
            Event::Change(change) => self.inodes.contains(&(change.meta.ino, change.meta.btime)),
            Event::Outside(saved) => outside.iter().any(|path| saved.path.within(path)),
            _ => false,
        }
    }
}

/// Follows `paths` through the renames of directories, forwards and backwards.
fn aliases(index: &Index, paths: &[RelPath]) -> Result<Vec<Alias>> {
    let mut moves = Vec::new();
    index.scan(Seq(0), Seq::END, |entry| {
        if let Some(change) = entry.change().filter(|change| change.meta.is_dir())
            && let Op::MovedOut { to, .. } = &change.op
        {
            moves.push((entry.seq, change.path.clone(), to.clone()));
        }
        Ok(())
    })?;
    let mut known: Vec<Alias> = paths.iter().map(|path| (path.clone(), Seq(0)..Seq::END)).collect();
    let mut follow = |seq: Seq, from: &RelPath, to: &RelPath, during: Range<Seq>| {
        let carried = known.iter().filter(|(_, span)| span.contains(&seq));
        let carried =
            carried.filter_map(|(path, _)| path.rebased(from, to).or_else(|| from.within(path).then(|| to.clone())));
        for path in carried.collect::<BTreeSet<_>>() {
            known.push((path, during.clone()));
        }
    };
    moves.iter().rev().for_each(|(seq, from, to)| follow(*seq, to, from, Seq(0)..*seq));
    moves.iter().for_each(|(seq, from, to)| follow(*seq, from, to, seq.plus(1)..Seq::END));
    Ok(known)
}

/// Editors save by putting a new file in the place of the old one. This adds those earlier versions
/// to `inodes`, under whichever name the file had then.
fn add_predecessors(index: &Index, inodes: &mut HashSet<(Ino, Timestamp)>) -> Result<()> {
    let mut namings = Vec::new();
    index.scan(Seq(0), Seq::END, |entry| {
        let is_source = |change: &&Change| !change.meta.is_dir() && !change.class.is_regenerable();
        let naming = entry.change().filter(is_source).filter(|change| change.op.changes_name());
        namings.extend(naming.map(|it| (it.path.clone(), it.op.clone(), (it.meta.ino, it.meta.btime))));
        Ok(())
    })?;
    let mut taken_over = HashSet::new();
    for (path, op, inode) in namings.into_iter().rev() {
        let is_backup = |to: &RelPath| {
            to.as_path().as_os_str().as_bytes().strip_suffix(b"~") == Some(path.as_path().as_os_str().as_bytes())
        };
        // A file that moved on to another name has a life of its own.
        let ends = op == Op::Removed || matches!(&op, Op::MovedOut { to, .. } if is_backup(to));
        if op.is_arrival() && inodes.contains(&inode) {
            taken_over.insert(path);
        } else if op.is_departure() && taken_over.remove(&path) && ends {
            inodes.insert(inode);
        }
    }
    Ok(())
}

fn taint(index: &Index, paths: &[RelPath], outside: &[RelPath]) -> Result<Taint> {
    let aliases = aliases(index, paths)?;
    let mut taint = Taint::default();
    index.scan(Seq(0), Seq::END, |entry| {
        let named =
            |path: &RelPath| aliases.iter().any(|(alias, span)| span.contains(&entry.seq) && path.within(alias));
        taint.inodes.extend(
            entry.change().filter(|change| named(&change.path)).map(|change| (change.meta.ino, change.meta.btime)),
        );
        Ok(())
    })?;
    add_predecessors(index, &mut taint.inodes)?;
    index.scan(Seq(0), Seq::END, |entry| {
        if taint.covers(&entry.event, outside) {
            // The command that wrote a secret often spells it out.
            taint.steps.extend(entry.event.step());
            taint.processes.extend(entry.change().map(|change| change.by.process));
            taint
                .blobs
                .extend(entry.event.saved().iter().flat_map(|saved| saved.body.pieces()).map(|piece| piece.blob));
        }
        Ok(())
    })?;
    Ok(taint)
}

impl Archive {
    /// `paths` are in the workspace; `outside` are relative to `/`.
    pub fn purge(&mut self, paths: &[RelPath], outside: &[RelPath]) -> Result<Purged> {
        let taint = taint(&self.volume.index, paths, outside)?;
        let mut purged = Purged::default();
        let mut erase = |event: &mut Event| {
            let covered = taint.covers(event, outside);
            if let Some(saved) = event.saved_mut().filter(|saved| covered && !matches!(saved.body, Body::Lost(_))) {
                purged.versions += u64::from(!saved.body.pieces().is_empty());
                saved.body = Body::Lost(Loss::Purged);
            }
            let is_copy = event
                .saved()
                .is_some_and(|saved| saved.body.pieces().iter().any(|piece| taint.blobs.contains(&piece.blob)));
            match event {
                Event::Change(change) if is_copy => _ = purged.copies.insert(change.path.clone()),
                Event::Change(change) if covered => {
                    change.xattrs.iter_mut().for_each(|xattrs| xattrs.retain(|name, _| !name.starts_with(b"user.")))
                }
                Event::Outside(saved) if covered => saved.xattrs.clear(),
                Event::Step(step) if taint.steps.contains(&step.id) => {
                    (step.command, step.prompt) = (ERASED.into(), None)
                }
                _ => {}
            }
        };
        let produce = |index: &Index, sink: super::rewrite::Sink<'_>| {
            index.scan(Seq(0), Seq::END, |mut entry| {
                erase(&mut entry.event);
                if let (Event::Process { command, .. }, true) = (&mut entry.event, taint.processes.contains(&entry.seq))
                {
                    *command = ERASED.into();
                }
                sink(entry)
            })?;
            index.base()
        };
        self.rewrite(produce, Sweep::Thorough)?;
        Ok(purged)
    }
}
