//! Writes the findings of a recheck into history, as a step by an unknown actor.

use std::collections::{HashMap, HashSet};
use std::fs::File;

use super::recheck::{Finding, Found, Recheck};
use super::{BaselineError, Keeper};
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::baseline::Item;
use crate::store::{
    Author, Blind, Body, Change, Class, Entry, Event, GapCause, Instant, Op, Saved, Seq, Step,
    StepKind, UNKNOWN,
};
use crate::sys::{Ino, Meta, RelPath, Timestamp};

const ENTRIES_AT_ONCE: usize = 4000;

/// Puts the findings in an order in which they can have happened, with times within `from..=to`.
fn order(
    findings: &mut [Finding],
    inode_of: impl Fn(&Finding) -> Result<Ino>,
    from: Timestamp,
    to: Timestamp,
) -> Result<()> {
    let (mut new_paths, mut new_inodes) = (HashMap::new(), HashMap::new());
    for finding in findings.iter_mut() {
        finding.time = finding.time.min(to).max(from);
        if let Found::New(meta) = finding.found {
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
        .filter(|finding| matches!(finding.found, Found::Gone | Found::Lost))
    {
        let ino = (finding.found == Found::Gone && !new_inodes.is_empty())
            .then(|| inode_of(finding))
            .transpose()?;
        let bounds = [
            new_paths.get(&finding.path),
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
            Found::Gone | Found::Lost => 0,
            Found::Changed(_) => 1,
            Found::New(_) => 2,
            Found::Compared { .. } => 3,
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
struct Recorder<'a> {
    keeper: &'a Keeper,
    history: &'a History,
    since: Seq,
    by: Author,
    /// The inodes that have got a name, and those that have lost their last.
    born: HashSet<Ino>,
    dead: HashSet<Ino>,
}

impl Recorder<'_> {
    fn item(&self, path: &RelPath) -> Result<Option<Item>> {
        Ok(self
            .keeper
            .store()
            .with_baseline(|table| table.get(path))?
            .map(|row| row.item))
    }

    /// History gets a name of its own for a held file, since the two let go of it at different times.
    fn saved(&self, item: &Item) -> Result<Option<Saved>> {
        let store = self.keeper.store();
        let body = match item
            .body()
            .filter(|_| item.meta.is_file() && item.meta.size > 0)
            .cloned()
        {
            Some(Body::Loose { id, pieces }) => {
                let own = store.held.fresh_id();
                let linked = File::open(store.layout.held_file(id))
                    .and_then(|file| store.held.link(own, &file));
                linked
                    .and_then(|()| store.held.dir.sync_all())
                    .context("cannot write to the store")?;
                Some(Body::Loose { id: own, pieces })
            }
            body => body,
        };
        Ok(body.map(|body| Saved {
            range: 0..item.meta.size,
            body,
        }))
    }

    /// A tool call whose hook saved the file is a better guess than an unknown actor.
    fn change(&mut self, finding: &Finding) -> Result<Change> {
        let mut change = self.change_by_unknown(finding)?;
        if change.by == self.by
            && let Some(by) = self.history.hook_that_saved(&finding.path, self.since)?
        {
            change.by = by;
        }
        Ok(change)
    }

    fn change_by_unknown(&mut self, Finding { path, found, .. }: &Finding) -> Result<Change> {
        let rules = self.keeper.recorder.coverage.rules();
        let new = |op, meta: Meta| {
            let class = rules
                .treatment(path, meta.is_dir(), None)
                .0
                .unwrap_or(Class::Source);
            Change {
                unseen: Some(self.since),
                ..Change::new(op, self.by, path.clone(), class, meta)
            }
        };
        let lost = Change {
            unseen: Some(self.since),
            ..Change::blind(Blind::Beneath, path.clone())
        };
        if let Found::New(meta) = *found {
            let others = self
                .keeper
                .store()
                .with_baseline(|table| table.of_inode(meta.ino))?;
            let other = others
                .into_iter()
                .map(|(_, row)| row.item)
                .find(|item| item.meta.same_inode(&meta) && !self.dead.contains(&meta.ino));
            let (is_known, link) = (!self.born.insert(meta.ino), Op::Linked { adopted: false });
            return Ok(match other.filter(|_| meta.has_other_names()) {
                // No event tells of the file under its old name, so this may be the first record of the change.
                Some(item) if !is_known && item.body().is_some() => Change {
                    ctime_after: meta.ctime,
                    saved: self.saved(&item)?,
                    xattrs: Some(item.xattrs),
                    ..new(link, item.meta)
                },
                other => new(
                    if other.is_some() || (is_known && meta.has_other_names()) {
                        link
                    } else {
                        Op::Born
                    },
                    meta,
                ),
            });
        }
        // Its copy may have had to make room since it was compared.
        let Some(item) = self.item(path)?.filter(|item| item.omitted().is_none()) else {
            return Ok(lost);
        };
        let destroyed = |op| {
            Ok::<_, crate::error::Error>(Change {
                xattrs: Some(item.xattrs.clone()),
                link: item.link.clone(),
                saved: self.saved(&item)?,
                ..new(op, item.meta)
            })
        };
        Ok(match *found {
            Found::Gone => {
                let change = destroyed(Op::Removed)?;
                self.dead.extend(change.is_death().then_some(item.meta.ino));
                change
            }
            Found::Changed(now) => Change {
                ctime_after: now.ctime,
                ..destroyed(if now.is_file() { Op::Data } else { Op::Attr })?
            },
            Found::Compared {
                now: Some(now),
                has_other_attributes,
            } => {
                // A directory is known by its path, even if another inode has taken its place.
                let old = Meta {
                    ino: now.ino,
                    btime: now.btime,
                    ..item.meta
                };
                let (by, meta) = if has_other_attributes {
                    (self.by, old)
                } else {
                    (
                        Author::default(),
                        Meta {
                            mode: now.mode,
                            uid: now.uid,
                            gid: now.gid,
                            ..old
                        },
                    )
                };
                Change {
                    by,
                    ctime_after: now.ctime,
                    xattrs: has_other_attributes.then_some(item.xattrs),
                    ..new(Op::Attr, meta)
                }
            }
            Found::Compared { now: None, .. } => Change {
                by: Author::default(),
                meta: Meta {
                    btime: Timestamp(0),
                    ..item.meta
                },
                ..destroyed(Op::Attr)?
            },
            Found::New(_) | Found::Lost => lost,
        })
    }
}

impl Keeper {
    pub(super) fn record(
        &self,
        history: &History,
        since: Instant,
        recheck: &Recheck,
        mut findings: Vec<Finding>,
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
        let mut recorder = Recorder {
            keeper: self,
            history,
            since: since.seq,
            by: Author::default(),
            born: HashSet::new(),
            dead: HashSet::new(),
        };
        let inode_of = |finding: &Finding| {
            Ok(recorder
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
        if findings.iter().any(|finding| {
            !matches!(
                finding.found,
                Found::Compared {
                    has_other_attributes: false,
                    ..
                } | Found::Lost
            )
        }) {
            recorder.by.step = self.recorder.actors.take_step_id();
            let kind = StepKind::Unseen {
                from: recheck.gap.map_or(since.time.min(from), |gap| gap.from),
                to: end.time,
            };
            step = Some(entry(
                from,
                Event::Step(Step {
                    kind,
                    ..Step::new(recorder.by.step, UNKNOWN, words(recheck))
                }),
            ));
        }
        for findings in findings.chunks(ENTRIES_AT_ONCE) {
            self.store().insert_unseen(|| {
                let changes = findings
                    .iter()
                    .map(|finding| Ok(entry(finding.time, recorder.change(finding)?.into())));
                step.take().map(Ok).into_iter().chain(changes).collect()
            })?;
        }
        Ok(())
    }
}
