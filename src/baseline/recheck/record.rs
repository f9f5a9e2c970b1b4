//! Writes the findings of a recheck into history, as a step by an unknown actor.

use std::collections::{HashMap, HashSet};
use std::fs::File;

use super::finding::{Recheck, UnseenChange, UnseenKind};
use crate::baseline::error::BaselineError;
use crate::baseline::flatten::flatten;
use crate::baseline::input::BaselineInput;
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::baseline::{Holds, Item};
use crate::store::{
    Author, Blind, Body, Change, Class, Entry, Event, GapCause, Instant, Op, Saved, Seq, Step,
    StepKind, UNKNOWN,
};
use crate::sys::{Ino, Meta, RelPath, Timestamp};

const ENTRIES_AT_ONCE: usize = 4000;

/// Puts the findings in an order in which they can have happened, with times within `from..=to`.
fn order(
    findings: &mut [UnseenChange],
    inode_of: impl Fn(&UnseenChange) -> Result<Ino>,
    from: Timestamp,
    to: Timestamp,
) -> Result<()> {
    let (mut new_paths, mut new_inodes) = (HashMap::new(), HashMap::new());
    for finding in findings.iter_mut() {
        finding.time = finding.time.min(to).max(from);
        if let UnseenKind::New(meta) = finding.found {
            new_paths.insert(finding.path.clone(), finding.time);
            new_inodes
                .entry(meta.ino)
                .and_modify(|time: &mut Timestamp| *time = finding.time.min(*time))
                .or_insert(finding.time);
        }
    }
    // A thing has gone before its name or its inode turns up anew, and before its directory goes.
    let mut gone: HashMap<RelPath, Timestamp> = HashMap::new();
    for finding in findings
        .iter_mut()
        .rev()
        .filter(|finding| matches!(finding.found, UnseenKind::Gone | UnseenKind::Lost))
    {
        let ino = (finding.found == UnseenKind::Gone && !new_inodes.is_empty())
            .then(|| inode_of(finding))
            .transpose()?;
        // A file's time is that of its last change. It may have replaced the old one long before.
        if let Some(&replaced) = new_paths.get(&finding.path) {
            finding.time = replaced;
        }
        let bounds = [
            ino.and_then(|ino| new_inodes.get(&ino)),
            gone.get(&finding.path.parent()),
            gone.get(&finding.path),
        ];
        finding.time = bounds
            .into_iter()
            .flatten()
            .fold(finding.time, |time, bound| time.min(*bound));
        gone.insert(finding.path.clone(), finding.time);
    }
    findings.sort_by_key(|finding| {
        let phase = match finding.found {
            UnseenKind::Gone | UnseenKind::Lost => 0,
            UnseenKind::Changed(_) => 1,
            UnseenKind::New(_) => 2,
            UnseenKind::Compared { .. } => 3,
        };
        (finding.time, phase)
    });
    Ok(())
}

fn words(recheck: &Recheck) -> &'static str {
    match recheck.gap.map(|gap| gap.cause) {
        Some(GapCause::Unmounted) => "changes while the workspace was not mounted",
        Some(GapCause::Crash) => "changes while the daemon was down",
        Some(GapCause::Full) => "changes that the store could not save",
        _ => "changes that did not pass the mount",
    }
}

/// Turns findings into records, one after the other.
struct StepWriter<'a> {
    input: &'a BaselineInput,
    history: &'a History,
    since: Seq,
    by: Author,
    /// The inodes that have got a name, and those that have lost their last.
    born: HashSet<Ino>,
    dead: HashSet<Ino>,
    /// Those whose old version has its record.
    changed: HashSet<Ino>,
}

impl StepWriter<'_> {
    fn item(&self, path: &RelPath) -> Result<Option<Item>> {
        Ok(self.input.row(path)?.map(|row| row.item))
    }

    /// History gets a name of its own for a held file, since the two let go of it at different times.
    fn saved(&self, item: &Item) -> Result<Option<Saved>> {
        let store = self.input.store();
        let body = match item.holds.clone() {
            _ if !item.meta.is_file() || item.meta.size == 0 => None,
            Holds::Layers(_) => Some(flatten(store, self.history, item)?),
            Holds::Contents(Body::Loose { id, pieces }) => {
                let own = store.held.fresh_id();
                let linked = File::open(store.layout.held_file(id))
                    .and_then(|file| store.held.link(own, &file));
                linked
                    .and_then(|()| store.held.dir.sync_all())
                    .context("cannot write to the store")?;
                Some(Body::Loose { id: own, pieces })
            }
            _ => item.body().cloned(),
        };
        Ok(body.map(|body| Saved {
            range: 0..item.meta.size,
            body,
        }))
    }

    /// A tool call whose hook saved the file is a better guess than an unknown actor.
    fn change(&mut self, finding: &UnseenChange) -> Result<Change> {
        let mut change = self.change_by_unknown(finding)?;
        if change.by == self.by
            && let Some(by) = self
                .history
                .deleted()
                .hook_that_saved(&finding.path, self.since)?
        {
            change.by = by;
        }
        Ok(change)
    }

    fn record(&self, op: Op, path: &RelPath, meta: Meta) -> Change {
        let rules = self.input.recorder.coverage.rules();
        let class = rules.treatment(path, meta.is_dir(), None).0;
        Change {
            unseen: Some(self.since),
            ..Change::new(
                op,
                self.by,
                path.clone(),
                class.unwrap_or(Class::Source),
                meta,
            )
        }
    }

    /// The record of a change that destroyed what `item` has.
    fn destruction(&self, op: Op, path: &RelPath, item: Item) -> Result<Change> {
        let record = self.record(op, path, item.meta);
        // A file that was not as its records said has kept an item from before them.
        let copied = if item.meta.is_dir() {
            self.since
        } else {
            item.seq
        };
        Ok(Change {
            unseen: Some(copied.min(self.since)),
            saved: self.saved(&item)?,
            xattrs: Some(item.xattrs),
            link: item.link,
            ..record
        })
    }

    fn arrival(&mut self, path: &RelPath, meta: Meta) -> Result<Change> {
        let others = (self.input.store()).with_baseline(|table| table.of_inode(meta.ino))?;
        let is_linked = meta.has_other_names();
        let mut others = others.into_iter().map(|(_, row)| row.item);
        let other = others.find(|item| {
            is_linked && item.meta.same_inode(&meta) && !self.dead.contains(&meta.ino)
        });
        let (is_known, link) = (!self.born.insert(meta.ino), Op::Linked { adopted: false });
        Ok(match other {
            // No event tells of the file under its old name, so this may be the first record of the change.
            Some(item) if !is_known && !self.changed.contains(&meta.ino) && item.has_copy() => {
                Change {
                    ctime_after: meta.ctime,
                    link: None,
                    ..self.destruction(link, path, item)?
                }
            }
            None if !(is_known && is_linked) => self.record(Op::Born, path, meta),
            _ => self.record(link, path, meta),
        })
    }

    fn change_by_unknown(
        &mut self,
        UnseenChange { path, found, .. }: &UnseenChange,
    ) -> Result<Change> {
        // Its copy may have had to make room since it was compared.
        let item = self.item(path)?.filter(|item| item.omitted().is_none());
        Ok(match (*found, item) {
            (UnseenKind::New(meta), _) => self.arrival(path, meta)?,
            (UnseenKind::Lost, _) | (_, None) => Change {
                unseen: Some(self.since),
                ..Change::blind(Blind::Beneath, path.clone())
            },
            (UnseenKind::Gone, Some(item)) => {
                let change = self.destruction(Op::Removed, path, item)?;
                self.dead
                    .extend(change.is_death().then_some(change.meta.ino));
                change
            }
            (UnseenKind::Changed(now), Some(item)) => {
                self.changed.insert(now.ino);
                Change {
                    ctime_after: now.ctime,
                    ..self.destruction(
                        if now.is_file() { Op::Data } else { Op::Attr },
                        path,
                        item,
                    )?
                }
            }
            (
                UnseenKind::Compared {
                    now: Some(now),
                    has_other_attributes,
                },
                Some(item),
            ) => {
                let mut change = self.record(Op::Attr, path, item.meta);
                let meta = &mut change.meta;
                // A directory is known by its path, even if another inode has taken its place.
                (meta.ino, meta.btime, change.ctime_after) = (now.ino, now.btime, now.ctime);
                if has_other_attributes {
                    change.xattrs = Some(item.xattrs);
                } else {
                    (meta.mode, meta.uid, meta.gid) = (now.mode, now.uid, now.gid);
                    change.by = Author::default();
                }
                change
            }
            (UnseenKind::Compared { now: None, .. }, Some(item)) => {
                let mut change = self.destruction(Op::Attr, path, item)?;
                (change.by, change.meta.btime) = (Author::default(), Timestamp(0));
                change
            }
        })
    }
}

pub fn write_step(
    input: &BaselineInput,
    history: &History,
    since: Instant,
    recheck: &Recheck,
    mut findings: Vec<UnseenChange>,
) -> Result<()> {
    let end = recheck.at;
    let before = history
        .index
        .entry_up_to(end.seq.previous())?
        .map_or(history.base.start, |entry| entry.instant());
    // A recheck that was cut short has used some of the numbers.
    let mut next = before
        .seq
        .plus(1)
        .max(Seq(end.seq.0.saturating_sub(Seq::ROOM)));
    if next.plus(findings.len() + 1) > end.seq {
        return Err(BaselineError::TooMuch.into());
    }
    let mut writer = StepWriter {
        input,
        history,
        since: since.seq,
        by: Author::default(),
        born: HashSet::new(),
        dead: HashSet::new(),
        changed: HashSet::new(),
    };
    let inode_of = |finding: &UnseenChange| {
        Ok(writer
            .item(&finding.path)?
            .map(|item| item.meta.ino)
            .unwrap_or_default())
    };
    let from = before.time.min(end.time);
    order(&mut findings, inode_of, from, end.time)?;
    let mut entry = |time, event| {
        next = next.plus(1);
        Entry {
            seq: next.previous(),
            time,
            event,
        }
    };
    let mut step = None;
    let is_change = |it: &UnseenChange| !it.is_only_evidence() && it.found != UnseenKind::Lost;
    if findings.iter().any(is_change) {
        writer.by.step = input.recorder.actors.take_step_id();
        let kind = StepKind::Unseen {
            from: recheck.gap.map_or(since.time.min(from), |gap| gap.from),
            to: end.time,
        };
        step = Some(entry(
            from,
            Event::Step(Step {
                kind,
                ..Step::new(writer.by.step, UNKNOWN, words(recheck))
            }),
        ));
    }
    for findings in findings.chunks(ENTRIES_AT_ONCE) {
        input.store().insert_unseen(|| {
            let changes = findings
                .iter()
                .map(|finding| Ok(entry(finding.time, writer.change(finding)?.into())));
            step.take().map(Ok).into_iter().chain(changes).collect()
        })?;
    }
    Ok(())
}
