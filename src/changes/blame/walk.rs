//! Follows lines back through the versions of one file.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::origin::{Credit, Origin};
use super::sought::{Block, Removed, Tracked, Transport};
use crate::error::Result;
use crate::history::{FileText, History, Revision};
use crate::lines::{LineKey, Lines, Rewrite, rewrites};
use crate::store::{Instant, Seq, StepId, USER};
use crate::sys::{self, RelPath};

/// A version of a file: its instant, and its path then.
pub type Place = (Instant, RelPath);

/// So many versions are read ahead.
const AHEAD: usize = 8;

pub struct Walk<'a> {
    history: &'a History,
    checkout: usize,
    /// In the version at hand, in order.
    tracked: Vec<Tracked>,
    /// Lines to take up on the way, by the version that they are in.
    pub waiting: BTreeMap<Place, Vec<Tracked>>,
    /// What was added and has not been found before that.
    pub blocks: Vec<Block>,
    /// The blocks with a line, by its key.
    by_key: FxHashMap<LineKey, Vec<usize>>,
    /// How many heirs are in blocks that may be found at any earlier time.
    seekers: usize,
    /// What each step took out of this file, and from which version.
    pub removals: Vec<(StepId, Place, Removed)>,
    /// The names that the file has had.
    pub names: BTreeSet<RelPath>,
}

/// How the lines of a block may have come from any earlier version.
fn at_any_time(block: &Block) -> Option<Transport> {
    let is_users = block
        .origin
        .credit()
        .is_some_and(|it| it.step.actor == USER);
    match () {
        () if block.is_carried => Some(Transport::Carried),
        () => (is_users && block.keys.len() > 1).then_some(Transport::Pasted),
    }
}

impl<'a> Walk<'a> {
    pub fn new(
        history: &'a History,
        checkout: usize,
        waiting: BTreeMap<Place, Vec<Tracked>>,
    ) -> Self {
        Self {
            history,
            checkout,
            tracked: Vec::new(),
            waiting,
            blocks: Vec::new(),
            by_key: FxHashMap::default(),
            seekers: 0,
            removals: Vec::new(),
            names: BTreeSet::new(),
        }
    }

    fn origin_of(&self, revision: &Revision) -> Result<Origin> {
        let span = revision
            .step
            .map_or(Ok(None), |id| self.history.index.step(id))?;
        Ok(span.map_or(Origin::Unknown, |span| {
            Origin::Written(Rc::new(Credit {
                step: span.step,
                time: revision.after.at.time,
                checkout: self.checkout,
            }))
        }))
    }

    /// Moves the tracked lines to the version before. Returns those that it does not have.
    fn step_back(&mut self, rewrites: &[Rewrite]) -> BTreeMap<usize, Vec<usize>> {
        let (mut added, mut inherited) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        // From the end, so that the lines which are still to move have their old numbers.
        for rewrite in rewrites.iter().rev() {
            let first_from = |line| self.tracked.partition_point(|it| it.0 < line);
            let inside = first_from(rewrite.new.start)..first_from(rewrite.new.end);
            for (line, heir) in self.tracked.drain(inside.clone()) {
                match &rewrite.sources[line - rewrite.new.start] {
                    Some(lines) => inherited.extend(lines.clone().map(|line| (line, heir))),
                    None => added.entry(line).or_default().push(heir),
                }
            }
            if rewrite.old.len() != rewrite.new.len() {
                let shift = |it: &mut Tracked| it.0 = it.0 + rewrite.old.len() - rewrite.new.len();
                self.tracked[inside.start..].iter_mut().for_each(shift);
            }
        }
        self.take_up(inherited);
        added
    }

    fn take_up(&mut self, lines: Vec<Tracked>) {
        if !lines.is_empty() {
            self.tracked.extend(lines);
            self.tracked.sort();
            self.tracked.dedup();
        }
    }

    fn add_blocks(
        &mut self,
        revision: &Revision,
        rewrites: &[Rewrite],
        mut added: BTreeMap<usize, Vec<usize>>,
        origin: &Origin,
    ) {
        for rewrite in rewrites {
            if added.range(rewrite.new.clone()).next().is_none() {
                continue;
            }
            let lines = Lines::of(&revision.after.text[rewrite.bytes[1].clone()]).all();
            let keys = lines.into_iter().map(LineKey::of).zip(&rewrite.sources);
            let block = Block {
                keys: keys
                    .map(|(key, source)| (key.weight == 0 || source.is_none()).then_some(key))
                    .collect(),
                heirs: rewrite
                    .new
                    .clone()
                    .map(|line| added.remove(&line).unwrap_or_default())
                    .collect(),
                origin: origin.clone(),
                is_carried: revision.is_carried,
                is_edit: rewrite.new.len() == 1 && rewrite.old.len() == 1,
            };
            for key in block.keys.iter().flatten() {
                let all = self.by_key.entry(*key).or_default();
                all.extend((all.last() != Some(&self.blocks.len())).then_some(self.blocks.len()));
            }
            self.seekers +=
                at_any_time(&block).map_or(0, |_| block.heirs.iter().map(Vec::len).sum());
            self.blocks.push(block);
        }
    }

    /// Takes up again the lines of later blocks that this revision, of `origin`, has removed.
    fn find_again(&mut self, removed: &mut Removed, origin: &Origin) {
        let keys = removed.set();
        let has_word = keys.iter().any(|key| key.weight > 0);
        let telling = keys.iter().filter(|key| key.weight > 0 || !has_word);
        let candidates = BTreeSet::from_iter(
            telling
                .flat_map(|key| self.by_key.get(key))
                .flatten()
                .copied(),
        );
        let work = |origin: &Origin| origin.credit().map(|it| it.work());
        let mut found = Vec::new();
        for at in candidates.into_iter().rev() {
            let block = &mut self.blocks[at];
            let is_moved =
                !block.is_carried && work(origin).is_some() && work(origin) == work(&block.origin);
            let lasting = at_any_time(block);
            if let Some(transport) = is_moved
                .then_some(Transport::Moved)
                .or(lasting)
                .filter(|_| block.is_open())
            {
                let lines = removed.claim(block, transport);
                self.seekers -= lasting.map_or(0, |_| lines.len());
                found.extend(lines);
            }
        }
        self.take_up(found);
    }

    /// Returns whether anything is left to follow.
    fn revise(&mut self, revision: &Revision) -> Result<bool> {
        let (before, rewrites) = (
            &revision.before,
            rewrites(&revision.before.text, &revision.after.text),
        );
        let place = (before.at, before.path.clone());
        if !self.names.contains(&before.path) {
            self.names.insert(before.path.clone());
        }
        if !rewrites.is_empty() {
            let (origin, added) = (self.origin_of(revision)?, self.step_back(&rewrites));
            self.add_blocks(revision, &rewrites, added, &origin);
            let mut removed = Removed::of(before, &rewrites);
            self.find_again(&mut removed, &origin);
            self.removals
                .extend(revision.step.map(|step| (step, place.clone(), removed)));
        }
        let waiting = self.waiting.remove(&place);
        self.take_up(waiting.unwrap_or_default());
        Ok(!self.tracked.is_empty() || self.seekers > 0 || !self.waiting.is_empty())
    }

    /// Follows `lines` of `file`. Those that end up in no block are older than history.
    pub fn follow(&mut self, file: FileText, lines: Vec<Tracked>) -> Result<()> {
        self.names.insert(file.path.clone());
        self.take_up(lines);
        let (history, (sender, revisions)) = (self.history, crossbeam_channel::bounded(AHEAD));
        std::thread::scope(|scope| {
            let read = move || history.revisions(file, Seq(0), |it| sender.send(it).is_ok());
            let reader = sys::thread::spawn_in(scope, read);
            let mut results = revisions.into_iter().map(|revision| self.revise(&revision));
            let last = results.find(|result| !matches!(result, Ok(true)));
            drop(results);
            sys::thread::join(reader).and(last.unwrap_or(Ok(false)).map(drop))
        })
    }
}
