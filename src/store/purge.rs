//! Erases what was saved of some paths. Their names and sizes stay, so that history stays honest.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::entry::Sink;
use super::{Base, BlobId, Body, Entry, Event, Index, Loss, Op, PromptId, Seq, StepId};
use crate::error::Result;
use crate::sys::{Ino, Meta, RelPath, Timestamp};

const ERASED: &str = "(purged)";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Purged {
    /// Saved versions and ranges that were erased.
    pub versions: u64,
    /// Other paths whose history has some of the same bytes, which therefore remain.
    pub copies: BTreeSet<RelPath>,
    /// None of the files was there before this, as far as history reaches. `None` if none has a record.
    pub since: Option<Timestamp>,
}

/// A path, and the part of history in which it held what is to be erased.
type Alias = (RelPath, Range<Seq>);

/// One file, from its birth to its death. It is known by the number of its first record.
type Life = Seq;

/// Tells apart the files that have had one inode number, also where the disk keeps no birth times.
#[derive(Default)]
struct Lives(HashMap<Ino, LastRecord>);

struct LastRecord {
    life: Life,
    born: Timestamp,
    ctime: Timestamp,
    name: std::ffi::OsString,
}

impl Lives {
    /// Must be given every entry, in order.
    fn of(&mut self, entry: &Entry) -> Option<Life> {
        let change = entry
            .change()
            .filter(|change| !matches!(change.op, Op::Blind(_)))?;
        let (meta, name) = (&change.meta, change.path.name());
        // Without birth times, a file that has changed unseen and has another name is taken for another file.
        let goes_on = |known: &LastRecord| {
            change.op != Op::Born
                && (known.born == meta.btime || meta.btime.0 == 0)
                && (meta.btime.0 != 0 || known.ctime == meta.ctime || known.name == name)
        };
        let life = self
            .0
            .remove(&meta.ino)
            .filter(goes_on)
            .map_or(entry.seq, |known| known.life);
        if !change.is_death() {
            let record = LastRecord {
                life,
                born: meta.btime,
                ctime: change.ctime_after,
                name: name.to_owned(),
            };
            self.0.insert(meta.ino, record);
        }
        Some(life)
    }
}

/// Visits every entry, with the file that it is about, if any.
fn scan_lives(
    index: &Index,
    mut each: impl FnMut(Entry, Option<Life>) -> Result<()>,
) -> Result<()> {
    let mut lives = Lives::default();
    index.scan(Seq(0), Seq::END, |entry| {
        let life = lives.of(&entry);
        each(entry, life)
    })
}

#[derive(Default)]
struct Taint {
    files: HashSet<Life>,
    steps: HashSet<StepId>,
    /// Each prompt that has steps, and whether one of them is tainted.
    prompts: HashMap<PromptId, bool>,
    processes: HashSet<Seq>,
    blobs: HashSet<BlobId>,
}

impl Taint {
    fn covers(&self, event: &Event, life: Option<Life>, outside: &[RelPath]) -> bool {
        match event {
            Event::Change(_) => life.is_some_and(|life| self.files.contains(&life)),
            Event::Outside(saved) => saved.path.within_any(outside),
            _ => false,
        }
    }
}

/// Follows `paths` through the renames of directories, forwards and backwards.
fn aliases(index: &Index, paths: &[RelPath]) -> Result<Vec<Alias>> {
    let mut moves = Vec::new();
    index.scan_changes(Seq(0), |entry, change| {
        if change.meta.is_dir()
            && let Op::MovedOut { to, .. } = &change.op
        {
            moves.push((entry.seq, change.path.clone(), to.clone()));
        }
    })?;
    let mut known = Vec::from_iter(paths.iter().map(|path| (path.clone(), Seq(0)..Seq::END)));
    let mut follow = |seq: Seq, from: &RelPath, to: &RelPath, during: Range<Seq>| {
        let carried = known.iter().filter(|(_, span)| span.contains(&seq));
        let carried = carried.filter_map(|(path, _)| {
            path.rebased(from, to)
                .or_else(|| from.within(path).then(|| to.clone()))
        });
        for path in carried.collect::<BTreeSet<_>>() {
            known.push((path, during.clone()));
        }
    };
    for (seq, from, to) in moves.iter().rev() {
        follow(*seq, to, from, Seq(0)..*seq);
    }
    for (seq, from, to) in &moves {
        follow(*seq, from, to, seq.plus(1)..Seq::END);
    }
    Ok(known)
}

/// Editors save by putting a new file in the place of the old one. This adds those earlier versions
/// to `files`, under whichever name the file had then.
fn add_predecessors(index: &Index, files: &mut HashSet<Life>) -> Result<()> {
    let mut namings = Vec::new();
    scan_lives(index, |entry, life| {
        if let (Some(change), Some(life)) = (entry.change(), life)
            && !change.meta.is_dir()
            && !change.class.is_regenerable()
            && change.op.changes_name()
        {
            namings.push((change.path.clone(), change.op.clone(), life));
        }
        Ok(())
    })?;
    let mut taken_over = HashSet::new();
    for (path, op, life) in namings.into_iter().rev() {
        let is_backup = |to: &RelPath| to.as_bytes().strip_suffix(b"~") == Some(path.as_bytes());
        // A file that moved on to another name has a life of its own.
        let ends = op == Op::Removed || matches!(&op, Op::MovedOut { to, .. } if is_backup(to));
        if op.is_arrival() && files.contains(&life) {
            taken_over.insert(path);
        } else if op.is_departure() && taken_over.remove(&path) && ends {
            files.insert(life);
        }
    }
    Ok(())
}

fn taint(index: &Index, paths: &[RelPath], outside: &[RelPath]) -> Result<Taint> {
    let aliases = aliases(index, paths)?;
    let mut taint = Taint::default();
    scan_lives(index, |entry, life| {
        let mut current = aliases.iter().filter(|(_, span)| span.contains(&entry.seq));
        if let Some(change) = entry.change()
            && current.any(|(alias, _)| change.path.within(alias))
        {
            taint.files.extend(life);
        }
        Ok(())
    })?;
    add_predecessors(index, &mut taint.files)?;
    scan_lives(index, |entry, life| {
        if taint.covers(&entry.event, life, outside) {
            // The command that wrote a secret often spells it out.
            taint.steps.extend(entry.event.step());
            taint
                .processes
                .extend(entry.change().map(|change| change.by.process));
            let blobs = entry.event.pieces().iter().map(|piece| piece.blob);
            taint.blobs.extend(blobs);
        }
        Ok(())
    })?;
    index.scan(Seq(0), Seq::END, |entry| {
        if let Event::Step(step) = &entry.event
            && let Some(prompt) = step.prompt_id()
        {
            *taint.prompts.entry(prompt).or_default() |= taint.steps.contains(&step.id);
        }
        Ok(())
    })?;
    Ok(taint)
}

/// Feeds `sink` all of history, without what was saved of `paths` and of `outside`. Also returns
/// the files that this was about and that are still there, under whatever name.
pub fn run(
    index: &Index,
    paths: &[RelPath],
    outside: &[RelPath],
    sink: Sink<'_>,
    purged: &mut Purged,
) -> Result<(Base, Vec<Meta>)> {
    let taint = taint(index, paths, outside)?;
    *purged = Purged::default();
    let mut erase = |event: &mut Event, life| {
        let covered = taint.covers(event, life, outside);
        if covered && !matches!(event.body(), None | Some(Body::Lost(_))) {
            purged.versions += u64::from(!event.pieces().is_empty());
            event.lose_bytes(Loss::Purged);
        }
        let is_copy = (event.pieces().iter()).any(|piece| taint.blobs.contains(&piece.blob));
        match event {
            Event::Change(change) if is_copy => _ = purged.copies.insert(change.path.clone()),
            Event::Change(change) if covered => change
                .xattrs
                .iter_mut()
                .for_each(|xattrs| xattrs.retain(|name, _| !name.starts_with(b"user."))),
            Event::Outside(saved) if covered => saved.xattrs.clear(),
            Event::Step(step) if taint.steps.contains(&step.id) => {
                (step.command, step.prompt) = (ERASED.into(), None)
            }
            Event::Step(step) if step.prompt_id().is_some_and(|id| taint.prompts[&id]) => {
                step.prompt = None
            }
            // A prompt that changed nothing is shown nowhere, and may be where the secret was pasted.
            Event::Prompt { id, text, .. } if taint.prompts.get(id) != Some(&false) => text.clear(),
            _ => {}
        }
    };
    let (mut since, mut living) = (Vec::new(), HashMap::new());
    scan_lives(index, |mut entry, life| {
        let is_covered = taint.covers(&entry.event, life, outside);
        if let Some(change) = entry.change().filter(|_| life.is_some()) {
            living.remove(&change.meta.ino);
            let lives_on = is_covered && change.meta.is_file() && !change.is_death();
            living.extend(lives_on.then_some((change.meta.ino, change.meta)));
        }
        if is_covered {
            since.push(
                entry
                    .change()
                    .map_or(entry.time, |change| change.meta.btime),
            );
        }
        erase(&mut entry.event, life);
        if let Event::Process { command, .. } = &mut entry.event
            && taint.processes.contains(&entry.seq)
        {
            *command = ERASED.into();
        }
        sink(entry)
    })?;
    purged.since = since.into_iter().min();
    Ok((index.base()?, living.into_values().collect()))
}
