//! Goes on from where a file's own versions end: into the files that lines were moved from, and the
//! checkouts that they were merged from.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use super::origin::{Credit, Origin};
use super::sought::{Block, Keys, Removed, Tracked, Transport};
use super::walk::{Place, Walk};
use crate::error::Result;
use crate::history::{FileText, History};
use crate::lines::{LineKey, Lines, rewrites};
use crate::store::{Entry, Instant, Op, Seq, StepId, StepSpan, WorkId};
use crate::sys::{RelPath, Timestamp};
use crate::tree::Split;

/// A line is followed through at most this many moves to another file, and this many merges.
const MOST_MOVES: usize = 16;
const MOST_MERGES: usize = 2;
/// So many bytes of other files are searched for moved lines.
const MOST_SEARCHED: u64 = 64 << 20;
/// Somebody who cuts and pastes saves the two files within this many steps of each other.
const NEAR_STEPS: u64 = 3;

/// A copy of the project's files: the blamed file's own, a worktree or a fork.
pub struct Checkout {
    pub history: Rc<History>,
    pub top: RelPath,
    /// Set if it was made out of another.
    pub copied: Option<Copied>,
}

#[derive(Clone, Copy)]
pub struct Copied {
    /// When its files were all there.
    pub at: Timestamp,
    /// The instant of the other that they are from.
    pub from: Timestamp,
}

/// The lines of a whole file, and the origin of each.
struct Blamed {
    keys: Keys,
    origins: Vec<Origin>,
}

struct Tracer<'a> {
    own: &'a Checkout,
    list_others: &'a dyn Fn() -> Result<Vec<Checkout>>,
    others: &'a OnceCell<Vec<Checkout>>,
    /// What each step of a checkout took out of files.
    removals: HashMap<(usize, StepId), Vec<(Place, Removed)>>,
    blamed: HashMap<(usize, RelPath, Seq), Rc<Blamed>>,
    searched: u64,
}

fn keys_of(text: &[u8]) -> Keys {
    let lines = Lines::of(text).all().into_iter();
    lines.map(|line| Some(LineKey::of(line))).collect()
}

/// The steps in which lines may have been cut that `credit` pasted.
fn steps_near(history: &History, credit: &Credit, reaches_far: bool) -> Result<Vec<StepSpan>> {
    let own = credit.step.id.0;
    let ids = match credit.work() {
        WorkId::Prompt(id) => history.index.steps_of_prompt(id)?,
        _ if reaches_far => (own.saturating_sub(NEAR_STEPS)..=own + NEAR_STEPS)
            .map(StepId)
            .collect(),
        _ => vec![credit.step.id],
    };
    let spans = ids
        .into_iter()
        .filter_map(|id| history.index.step(id).transpose());
    let mut spans = spans.collect::<Result<Vec<_>>>()?;
    spans.retain(|span| span.step.actor == credit.step.actor);
    Ok(spans)
}

impl<'a> Tracer<'a> {
    fn others(&self) -> Result<&'a [Checkout]> {
        if self.others.get().is_none() {
            _ = self.others.set((self.list_others)()?);
        }
        Ok(self.others.get().map_or(&[], Vec::as_slice))
    }

    fn checkout(&self, number: usize) -> Result<&'a Checkout> {
        Ok(if number == 0 {
            self.own
        } else {
            &self.others()?[number - 1]
        })
    }

    /// What a step took out of the files that are not among `known`.
    fn read_removals(
        &mut self,
        history: &History,
        span: &StepSpan,
        known: &BTreeSet<RelPath>,
    ) -> Result<Vec<(Place, Removed)>> {
        let mut files = BTreeMap::<RelPath, (Entry, Instant, bool)>::new();
        history.index.of_step(span, |entry| {
            if let Some(change) = entry.change()
                && change.meta.is_file()
                && !(change.class.is_regenerable()
                    || change.path.in_git_dir()
                    || known.contains(&change.path))
            {
                let destroys = change.saved.is_some() || matches!(change.op, Op::MovedOut { .. });
                let file = (files.entry(change.path.clone()))
                    .or_insert_with(|| (entry.clone(), entry.instant(), false));
                (file.1, file.2) = (entry.instant(), file.2 || destroys);
            }
            Ok(())
        })?;
        let mut all = Vec::new();
        for (path, (first, ended, destroys)) in files {
            let Some(node) = first
                .node_before()
                .filter(|_| destroys && self.searched < MOST_SEARCHED)
            else {
                continue;
            };
            self.searched += node.meta.size.clamp(4 << 10, 1 << 20);
            let [before, after] = [node.at, ended].map(|at| history.file_text(&path, at).split());
            if let (Ok(before), Ok(after)) = (before?, after?) {
                let removed = Removed::of(&before, &rewrites(&before.text, &after.text));
                all.push(((node.at, path), removed));
            }
        }
        Ok(all)
    }

    /// Takes out of the blocks the lines that their step or prompt removed from somewhere.
    fn find_moved(
        &mut self,
        checkout: usize,
        walk: &mut Walk<'_>,
    ) -> Result<BTreeMap<Place, Vec<Tracked>>> {
        let (history, mut found) = (
            &*self.checkout(checkout)?.history,
            BTreeMap::<_, Vec<_>>::new(),
        );
        let mut by_work = BTreeMap::<_, Vec<&mut Block>>::new();
        for block in walk
            .blocks
            .iter_mut()
            .filter(|it| it.is_open() && (it.is_carried || !it.is_edit))
        {
            if let Some(work) = block.origin.credit().map(|it| it.work()) {
                by_work.entry(work).or_default().push(block);
            }
        }
        let mut own = HashMap::<_, Vec<_>>::new();
        for (step, place, removed) in walk.removals.drain(..) {
            own.entry(step).or_default().push((place, removed));
        }
        for (work, mut blocks) in by_work.into_iter().rev() {
            let Some(credit) = blocks[0].origin.credit().cloned() else {
                continue;
            };
            for span in steps_near(history, &credit, blocks.iter().any(|it| it.keys.len() > 1))? {
                let id = span.step.id;
                let mut others = match self.removals.remove(&(checkout, id)) {
                    Some(known) => known,
                    None => self.read_removals(history, &span, &walk.names)?,
                };
                let is_same_work = matches!(work, WorkId::Prompt(_)) || id == credit.step.id;
                let is_later =
                    |block: &Block| block.origin.credit().is_some_and(|it| it.step.id < id);
                let own = own.get_mut(&id).into_iter().flatten().map(|it| (it, true));
                for ((place, removed), is_own) in others.iter_mut().map(|it| (it, false)).chain(own)
                {
                    let keys = removed.set();
                    let may_match = |it: &&mut &mut Block| {
                        !keys.is_empty() && (!is_own || is_later(it)) && it.may_be_in(&keys)
                    };
                    for block in blocks.iter_mut().filter(may_match) {
                        let transport = if is_same_work {
                            Transport::Moved
                        } else {
                            Transport::Pasted
                        };
                        let lines = removed.claim(block, transport);
                        if !lines.is_empty() {
                            found.entry(place.clone()).or_default().extend(lines);
                        }
                    }
                }
                self.removals.insert((checkout, id), others);
            }
        }
        Ok(found)
    }

    /// A file of a checkout as it was at `time`, or if it had gone by then, as it last was.
    fn blame_there(
        &mut self,
        checkout: usize,
        path: RelPath,
        time: Timestamp,
        merges: usize,
    ) -> Result<Option<Rc<Blamed>>> {
        let history = &self.checkout(checkout)?.history;
        let Some(at) = history.index.instant_at(time)? else {
            return Ok(None);
        };
        let key = (checkout, path, at.seq);
        if let Some(known) = self.blamed.get(&key) {
            return Ok(Some(known.clone()));
        }
        let Ok(mut file) = history.file_text(&key.1, at).split()? else {
            return Ok(None);
        };
        if file.text.is_empty() {
            history.revisions(file.clone(), Seq(0), |revision| {
                file = revision.before;
                file.text.is_empty()
            })?;
        }
        let keys = keys_of(&file.text);
        let origins = self.trace(checkout, file, 0..keys.len(), merges)?;
        let blamed = Rc::new(Blamed { keys, origins });
        self.blamed.insert(key, blamed.clone());
        Ok(Some(blamed))
    }

    /// The origins that other checkouts have for the heirs of a block which came at `time`.
    fn find_merged(
        &mut self,
        (checkout, names): (usize, &BTreeSet<RelPath>),
        block: &Block,
        time: Timestamp,
        merges: usize,
    ) -> Result<HashMap<usize, Origin>> {
        let (mut found, top) = (
            HashMap::<usize, Origin>::new(),
            &self.checkout(checkout)?.top,
        );
        let (time, transport) = match self.checkout(checkout)?.copied {
            Some(copied) if time <= copied.at => (copied.from, Transport::Copied),
            _ => (time, Transport::Carried),
        };
        for other in (0..=self.others()?.len()).filter(|&other| other != checkout) {
            let there = &self.checkout(other)?.top;
            for path in names.iter().filter_map(|name| name.rebased(top, there)) {
                let Some(blamed) = self.blame_there(other, path, time, merges + 1)? else {
                    continue;
                };
                for (line, heir) in block.clone().find_in(&mut blamed.keys.clone(), transport) {
                    // Others may have got the line from the same place, later.
                    let rank =
                        |origin: &Origin| origin.credit().map_or(Timestamp::MAX, |it| it.time);
                    let origin = &blamed.origins[line];
                    if !matches!(origin, Origin::Unknown)
                        && found.get(&heir).is_none_or(|it| rank(origin) < rank(it))
                    {
                        found.insert(heir, origin.clone());
                    }
                }
            }
        }
        Ok(found)
    }

    /// The origins of the lines of `file`, of which only the `wanted` ones are worked out.
    fn trace(
        &mut self,
        checkout: usize,
        file: FileText,
        wanted: std::ops::Range<usize>,
        merges: usize,
    ) -> Result<Vec<Origin>> {
        let history = &*self.checkout(checkout)?.history;
        let mut origins = vec![Origin::Old; wanted.end];
        // What put each line into this file.
        let mut arrivals = origins.clone();
        let (text, asked, mut names) = (file.text.clone(), wanted.clone(), BTreeSet::new());
        let mut next = Some((file, Vec::from_iter(wanted.map(|line| (line, line))), 0));
        // By the number of moves behind them.
        let mut waiting = vec![BTreeMap::<Place, Vec<Tracked>>::new(); MOST_MOVES + 1];
        while let Some((file, lines, moves)) = next.take() {
            let mut walk = Walk::new(history, checkout, std::mem::take(&mut waiting[moves]));
            walk.follow(file, lines)?;
            for block in walk.blocks.iter().filter(|_| moves == 0) {
                for heir in block.heirs.iter().flatten() {
                    arrivals[*heir].join(block.origin.clone());
                }
            }
            if moves < MOST_MOVES {
                for (place, lines) in self.find_moved(checkout, &mut walk)? {
                    waiting[moves + 1].entry(place).or_default().extend(lines);
                }
            }
            for block in walk.blocks.iter().filter(|block| block.is_open()) {
                let mut merged = HashMap::new();
                if let Some(credit) = block
                    .origin
                    .credit()
                    .filter(|_| block.is_carried && merges < MOST_MERGES)
                {
                    merged =
                        self.find_merged((checkout, &walk.names), block, credit.time, merges)?;
                }
                for heir in block.heirs.iter().flatten() {
                    origins[*heir].join(merged.get(heir).unwrap_or(&block.origin).clone());
                }
            }
            waiting[moves] = walk.waiting;
            names.extend(walk.names);
            for (moves, places) in waiting.iter_mut().enumerate() {
                while next.is_none()
                    && let Some(((at, path), lines)) = places.pop_last()
                {
                    match history.file_text(&path, at).split()? {
                        Ok(file) => next = Some((file, lines, moves)),
                        Err(_) => lines
                            .iter()
                            .for_each(|(_, heir)| origins[*heir] = Origin::Unknown),
                    }
                }
            }
        }
        // A copy that was made later and then deleted looks like the place that they were cut from.
        for (origin, arrival) in origins.iter_mut().zip(arrivals) {
            if origin.is_after(&arrival) {
                *origin = arrival;
            }
        }
        if let Some(copied) = self
            .checkout(checkout)?
            .copied
            .filter(|_| merges < MOST_MERGES)
        {
            let is_old =
                |line: &usize| asked.contains(line) && matches!(origins[*line], Origin::Old);
            let keys = keys_of(&text);
            let block = Block {
                heirs: (0..keys.len())
                    .map(|line| Vec::from_iter(Some(line).filter(is_old)))
                    .collect(),
                keys,
                origin: Origin::Old,
                is_carried: true,
                is_edit: false,
            };
            for (heir, origin) in self.find_merged((checkout, &names), &block, copied.at, merges)? {
                origins[heir] = origin;
            }
        }
        Ok(origins)
    }
}

/// The origins of some lines of `file`, which is in the checkout `own`. `list_others` gives the
/// project's other checkouts, which count from 1. It is asked only if lines may have come from one.
pub fn blame(
    own: &Checkout,
    list_others: &dyn Fn() -> Result<Vec<Checkout>>,
    file: FileText,
    lines: std::ops::Range<usize>,
) -> Result<Vec<Origin>> {
    let mut tracer = Tracer {
        own,
        list_others,
        others: &OnceCell::new(),
        removals: HashMap::new(),
        blamed: HashMap::new(),
        searched: 0,
    };
    Ok(tracer
        .trace(0, file, lines.clone(), 0)?
        .split_off(lines.start))
}
