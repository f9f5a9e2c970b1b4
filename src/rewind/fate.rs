//! What has become of some steps' work: whether it still stands, and whether the user has seen it.
//!
//! Each restore records what it takes back. Going through those records in order tells for one change
//! whether it is in effect, whatever has been written over it since.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use memchr::memmem;

use super::undo::grows_ignored_file;
use crate::changes::{self, Difference, PathChange, leaves};
use crate::error::Result;
use crate::history::text::Hunk;
use crate::history::{History, Ignores, Pattern, RegenerableTrees, Selection};
use crate::store::{EntryKind, Event, PromptId, Reversal, Review, Seq, StepId, StepSpan};
use crate::sys::RelPath;
use crate::tree::Split;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Stands,
    PartlyGone,
    Gone,
}

/// A `Reversal`, ready to be asked about many paths.
struct Restore {
    /// Where it ended.
    at: Seq,
    by: Option<StepId>,
    steps: HashSet<StepId>,
    paths: HashMap<RelPath, Seq>,
    earliest: Seq,
    except: HashSet<RelPath>,
    partly: HashSet<RelPath>,
    keeps_git: bool,
}

fn with_root(path: &RelPath) -> impl Iterator<Item = RelPath> + use<> {
    path.ancestors().chain([RelPath::root()])
}

impl Restore {
    fn new(at: Seq, reversal: Reversal) -> Self {
        let positions = reversal.paths.iter().map(|(_, since)| *since);
        Self {
            at,
            by: reversal.by,
            earliest: positions.min().unwrap_or(Seq::END),
            steps: reversal.steps.into_iter().collect(),
            paths: reversal.paths.into_iter().collect(),
            except: reversal.except.into_iter().collect(),
            partly: reversal.partly.into_iter().collect(),
            keeps_git: reversal.keeps_git,
        }
    }

    fn is_rewind(&self) -> bool {
        self.steps.is_empty()
    }

    fn may_take_back(&self, span: &StepSpan) -> bool {
        match self.is_rewind() {
            true => self.earliest < span.last && span.first < self.at,
            false => self.steps.contains(&span.step.id),
        }
    }

    /// If it covers a file of one of these names: after which position, and how much of it.
    fn covers(&self, names: &[RelPath]) -> Option<(Seq, Fate)> {
        let above = || names.iter().flat_map(with_root);
        if above().any(|path| self.except.contains(&path))
            || (self.keeps_git && names.iter().any(RelPath::in_git_dir))
        {
            return None;
        }
        let since = above().find_map(|path| self.paths.get(&path))?;
        let is_partial = names.iter().any(|name| self.partly.contains(name));
        Some((*since, [Fate::Gone, Fate::PartlyGone][is_partial as usize]))
    }

    /// Whether it may know a file by a later name than a step did.
    fn names_files(&self) -> bool {
        let is_whole = self.paths.contains_key(&RelPath::root());
        let leaves_some = !self.except.is_empty() || !self.partly.is_empty();
        !self.is_rewind() && (leaves_some || !is_whole)
    }
}

/// What one step did to one file, or to one regenerable tree.
struct Unit<'a> {
    span: &'a StepSpan,
    names: Vec<RelPath>,
    /// Where it had happened.
    done: Seq,
    weight: Weight,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    /// Caches and logs.
    Incidental,
    Git,
    Work,
}

/// The restores that keep a change out at some point, by their positions, and how much of it.
type Marks = BTreeMap<Seq, Fate>;

/// All that history says of reviews and restores.
pub struct Fates<'a> {
    history: &'a History,
    selection: Selection,
    /// In order.
    restores: Vec<Restore>,
    accepted: HashMap<PromptId, Seq>,
    accepted_dirs: Vec<(RelPath, Seq)>,
}

impl<'a> Fates<'a> {
    /// What happens below the `unlisted` paths is nobody's work.
    pub fn load(history: &'a History, unlisted: &[RelPath]) -> Result<Self> {
        let mut fates = Self {
            history,
            selection: Selection {
                excluded: vec![Pattern::literal(unlisted.to_vec())],
                ..Selection::default()
            },
            restores: Vec::new(),
            accepted: HashMap::new(),
            accepted_dirs: Vec::new(),
        };
        let (start, mut restores) = (history.base.start.seq, BTreeMap::new());
        for entry in history.index.of_kind(EntryKind::Review, start)? {
            let Event::Review(review) = entry.event else {
                continue;
            };
            match *review {
                Review::Accepted {
                    prompts,
                    seen,
                    all_in,
                } => {
                    for id in prompts {
                        let known = fates.accepted.entry(id).or_default();
                        *known = seen.max(*known);
                    }
                    fates.accepted_dirs.extend(all_in.map(|dir| (dir, seen)));
                }
                Review::TakenBack(reversal) => {
                    // A restore that stopped before its first change has no entries.
                    let at = match reversal.by {
                        Some(step) => history.index.step(step)?.map(|span| span.last),
                        None => Some(entry.seq),
                    };
                    restores.extend(at.map(|at| (at, Restore::new(at, reversal))));
                }
            }
        }
        fates.restores = restores.into_values().collect();
        Ok(fates)
    }

    /// How far history went when all in `dir` was last accepted.
    pub fn seen_in(&self, dir: &RelPath) -> Seq {
        let above = (self.accepted_dirs.iter()).filter(|(top, _)| dir.within(top));
        above.map(|(_, seen)| *seen).max().unwrap_or_default()
    }

    /// How far history went when a prompt was last accepted.
    pub fn accepted_at(&self, id: PromptId) -> Option<Seq> {
        self.accepted.get(&id).copied()
    }

    /// Whether a prompt has been accepted, and has done nothing of note since. `spans` are its steps.
    pub fn is_accepted(&self, id: PromptId, spans: &[StepSpan]) -> Result<bool> {
        let Some(&seen) = self.accepted.get(&id) else {
            return Ok(false);
        };
        for span in spans.iter().filter(|span| span.last > seen) {
            let changes = changes::of_step(self.history, span, &self.selection)?;
            let is_news = |unit: &Unit<'_>| unit.done > seen && unit.weight > Weight::Incidental;
            if self.units(span, &changes)?.iter().any(is_news) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The steps that a restore, which made this step, took back.
    pub fn taken_back_by(&self, step: StepId) -> Option<&HashSet<StepId>> {
        let restore = self.restores.iter().find(|it| it.by == Some(step))?;
        Some(&restore.steps).filter(|_| !restore.is_rewind())
    }

    /// `spans` are oldest first. Caches, logs and git's own files count as work only if there is no other.
    pub fn of(&self, spans: &[StepSpan]) -> Result<Fate> {
        let concerns = |it: &Restore| spans.iter().any(|span| it.may_take_back(span));
        let Some(first) = self.restores.iter().position(concerns) else {
            return Ok(Fate::Stands);
        };
        let each = (spans.iter()).map(|span| changes::of_step(self.history, span, &self.selection));
        let each = each.collect::<Result<Vec<_>>>()?;
        let net = changes::net(self.history, each.clone())?;
        let lasting: HashSet<&RelPath> = net.iter().flat_map(PathChange::paths).collect();
        let mut units = Vec::new();
        for (span, mut changes) in spans.iter().zip(each) {
            changes.retain(|it| net.is_empty() || it.paths().any(|path| lasting.contains(path)));
            units.extend(self.units(span, &changes)?);
        }
        if units.is_empty() {
            units.extend(spans.iter().map(|span| Unit {
                span,
                names: vec![span.step.directory.clone().unwrap_or_default()],
                done: span.last,
                weight: Weight::Work,
            }));
        }
        let heaviest = units.iter().map(|unit| unit.weight).max();
        let (mut is_any_gone, mut is_all_gone) = (false, true);
        for unit in &units {
            let counts = Some(unit.weight) == heaviest;
            if !counts && (is_any_gone || unit.weight == Weight::Incidental) {
                continue;
            }
            let mut fate = self.of_unit(unit, &self.restores[first..])?;
            if fate == Fate::PartlyGone && self.has_no_line_left(unit, &net)? {
                fate = Fate::Gone;
            }
            is_any_gone |= fate != Fate::Stands;
            is_all_gone &= fate == Fate::Gone || !counts;
            if is_any_gone && !is_all_gone {
                return Ok(Fate::PartlyGone);
            }
        }
        Ok([Fate::Stands, Fate::Gone][is_any_gone as usize])
    }

    fn units<'s>(&self, span: &'s StepSpan, changes: &[PathChange]) -> Result<Vec<Unit<'s>>> {
        let history = self.history;
        let ignores = Ignores::new(history, history.steps().bounds(span)?.0);
        let (mut trees, mut seen) = (RegenerableTrees::new(history), HashSet::new());
        let mut units = Vec::new();
        for change in leaves(changes).filter(|change| !change.refreshes_index(history)) {
            let tree = change.regenerable_tree(&mut trees);
            let weight = match () {
                () if change.path.in_git_dir() => Weight::Git,
                () if tree.is_some() && change.difference != Difference::Deleted => {
                    Weight::Incidental
                }
                () if grows_ignored_file(history, &ignores, change)? => Weight::Incidental,
                () => Weight::Work,
            };
            if tree
                .as_ref()
                .is_some_and(|it| !seen.insert((it.clone(), weight as u8)))
            {
                continue;
            }
            let done = change.after.as_ref().map(|node| node.at.seq);
            units.push(Unit {
                span,
                names: tree.map_or_else(|| change.paths().cloned().collect(), |tree| vec![tree]),
                done: done.unwrap_or(span.last),
                weight,
            });
        }
        Ok(units)
    }

    fn home(&self, unit: &Unit<'_>) -> Result<RelPath> {
        let path = unit.names.last().cloned().unwrap_or_default();
        self.history.renames().home_of(&path, unit.done)
    }

    fn of_unit(&self, unit: &Unit<'_>, restores: &[Restore]) -> Result<Fate> {
        // The restores that have changed the marks, each with the marks before and after it.
        let mut turns = Vec::<(&Restore, Marks, Marks)>::new();
        let (mut marks, all_names) = (Marks::new(), OnceCell::new());
        // A rewind takes back all since its instant, but not itself.
        let is_later = |it: &&Restore| it.at > unit.span.first && it.by != Some(unit.span.step.id);
        for restore in restores.iter().filter(is_later) {
            let before = marks.clone();
            let is_meant = |by: Option<StepId>| by.is_some_and(|id| restore.steps.contains(&id));
            let is_own = is_meant(Some(unit.span.step.id));
            // What was found to be gone already may have come back with any restore.
            let found_gone = turns.iter().filter(|(turn, ..)| turn.by.is_none());
            for (turn, ..) in found_gone {
                if self.has_changed(restore, unit)? {
                    marks.remove(&turn.at);
                }
            }
            let concerns =
                restore.is_rewind() || is_own || turns.iter().any(|(turn, ..)| is_meant(turn.by));
            if concerns && restore.names_files() && all_names.get().is_none() {
                _ = all_names.set([&unit.names[..], &[self.home(unit)?]].concat());
            }
            let names = all_names.get().filter(|_| restore.names_files());
            let cover = concerns.then(|| restore.covers(names.unwrap_or(&unit.names)));
            match cover.flatten() {
                None => {}
                Some((since, _)) if restore.is_rewind() && since >= unit.done => {
                    let then = turns.iter().rfind(|(turn, ..)| turn.at <= since);
                    marks = then.map(|(.., after)| after.clone()).unwrap_or_default();
                }
                Some((since, _)) if restore.is_rewind() => {
                    let is_whole = since < unit.span.first;
                    let fate = [Fate::PartlyGone, Fate::Gone][is_whole as usize];
                    marks = Marks::from([(restore.at, fate)]);
                }
                Some((_, fate)) => {
                    for (_, old, new) in turns.iter().rev().filter(|it| is_meant(it.0.by)) {
                        marks.retain(|at, _| old.contains_key(at) || !new.contains_key(at));
                        marks.extend(old.iter().filter(|(at, _)| !new.contains_key(at)));
                    }
                    let is_gone = marks.values().any(|fate| *fate == Fate::Gone);
                    if (is_own && !is_gone) || (fate == Fate::PartlyGone && marks != before) {
                        marks.insert(restore.at, fate);
                    }
                }
            }
            if marks != before {
                turns.push((restore, before, marks.clone()));
            }
        }
        Ok(marks.into_values().max().unwrap_or(Fate::Stands))
    }

    fn has_changed(&self, restore: &Restore, unit: &Unit<'_>) -> Result<bool> {
        let step = restore.by.map(|id| self.history.index.step(id));
        let Some(span) = step.transpose()?.flatten() else {
            return Ok(false);
        };
        Ok(!self.history.steps().reach(&span, &unit.names)?.is_empty())
    }

    /// Whether the file's hunks have all been taken back, one by one.
    fn has_no_line_left(&self, unit: &Unit<'_>, net: &[PathChange]) -> Result<bool> {
        let history = self.history;
        let now = history.file_at(&self.home(unit)?, History::NOW)?;
        let mut changes = net.iter().filter(|it| unit.names.contains(&it.path));
        let (Some(now), Some(change), None) = (now, changes.next(), changes.next()) else {
            return Ok(false);
        };
        let hunks = history.hunks(change.before.as_ref(), change.after.as_ref());
        let hunks = hunks.split()?.ok().flatten().filter(|_| change.is_edit());
        Ok(hunks.is_some_and(|hunks| hunks.iter().all(|hunk| is_absent(hunk, &now))))
    }
}

/// Whether `text` has the lines that a hunk replaced, and not those that it put in their place.
fn is_absent(hunk: &Hunk, text: &[u8]) -> bool {
    let [old, new] = [b'+', b'-'].map(|other| {
        let lines = hunk.lines().filter(|(sign, _)| *sign != other);
        Vec::from_iter(lines.flat_map(|(_, line)| line.iter().copied()))
    });
    let has = |text: &[u8], part: &[u8]| memmem::find(text, part).is_some();
    has(text, &old) && (!has(text, &new) || has(&old, &new))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::text::hunks;

    #[test]
    fn a_hunk_is_absent_only_from_the_text_that_it_was_made_to() {
        let old = b"a\nb\nc\n";
        for new in ["a\nB\nc\n", "a\nb\nc\nd\n", "a\nb\n", "z\na\nb\nc\n", ""] {
            let hunk = &hunks(old, new.as_bytes())[0];
            assert!(
                is_absent(hunk, old) && !is_absent(hunk, new.as_bytes()),
                "{new}"
            );
        }
    }
}
