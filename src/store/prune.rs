//! Decides which entries a collection drops, and leaves a trace wherever history becomes blind.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::entry::Sink;
use super::policy::PathTest;
use super::thin::Thinner;
use super::{
    Base, Blind, Change, Class, Conversation, Entry, EntryKind, Event, Exemption, ExpiredStep,
    InSession, Index, Instant, Op, PromptId, Seq, SessionId, Step, StepId,
};
use crate::error::Result;
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{Ino, RelPath, Timestamp};

/// An agent that was started longer ago than this is taken to have ended.
const LONGEST_RUN: Duration = Duration::from_secs(90 * 86_400);

#[derive(Debug, Clone, Copy)]
pub struct Cutoffs {
    /// The new start of history, and that of paths which `is_kept`.
    pub start: Instant,
    pub keep_start: Instant,
    pub regenerable_up_to: Seq,
    pub thin_up_to: Seq,
}

pub struct Prune<'a> {
    pub cutoffs: Cutoffs,
    pub is_kept: super::policy::PathTest<'a>,
    pub skipped: Option<Skipped<'a>>,
    /// The paths at and above the deletions that outlast their regenerable trees. `run` finds them.
    pub lasting: HashSet<RelPath>,
}

/// What the entries that survive depend on.
#[derive(Default)]
struct Needs {
    steps: HashSet<StepId>,
    sessions: HashSet<SessionId>,
    processes: HashSet<Seq>,
    /// For each regenerable tree, the last of its entries to go.
    expired: HashMap<RelPath, Seq>,
    /// The same for what each step destroyed there that was older than the step.
    destroyed: HashMap<(StepId, RelPath), Seq>,
    began: HashMap<StepId, Timestamp>,
    /// The first entry of each step, whether it expires or not.
    first: HashMap<StepId, Seq>,
    kept_paths: bool,
    /// The steps that lose changes to the new start, each with the time of the last.
    cut: BTreeMap<StepId, Timestamp>,
    /// Each session's latest prompt, which may still be at work.
    last_prompts: HashMap<SessionId, PromptId>,
}

impl Needs {
    /// Whether a step of the prompt stays.
    fn has_steps(&self, index: &Index, prompt: PromptId) -> Result<bool> {
        let steps = index.steps_of_prompt(prompt)?;
        Ok(steps.iter().any(|step| self.steps.contains(step)))
    }

    /// Of the steps that have lost changes, `earlier` or now, those that tell of work that stays or
    /// may go on. A session that has been idle since `ended` is over.
    fn expired_steps(
        &self,
        index: &Index,
        mut all: Vec<ExpiredStep>,
        ended: Timestamp,
    ) -> Result<Vec<ExpiredStep>> {
        for (&id, &time) in &self.cut {
            let step = index.step(id)?.map(|span| span.step);
            let step = step.filter(|step| step.log.is_none());
            all.extend(step.map(|Step { session, .. }| ExpiredStep { id, session, time }));
        }
        let (mut kept, mut sessions, mut prompts) = (Vec::new(), HashSet::new(), HashSet::new());
        for step in all.into_iter().rev() {
            let mut tells = self.steps.contains(&step.id);
            if let Some(InSession { id, prompt, .. }) = step.session {
                tells |= sessions.insert(id) && (self.sessions.contains(&id) || step.time > ended);
                if let Some(prompt) = prompt.filter(|&prompt| prompts.insert(prompt)) {
                    tells |= self.has_steps(index, prompt)?;
                }
            }
            kept.extend(tells.then_some(step));
        }
        kept.reverse();
        Ok(kept)
    }

    /// Whether a change in a regenerable tree destroyed something that its step had not made.
    fn is_loss(&self, change: &Change) -> bool {
        let is_own = |began: &Timestamp| change.meta.btime >= began.plus(-FILE_CLOCK_LAG);
        let destroys = change.alters() || change.op.is_departure();
        let is_older = !self.began.get(&change.by.step).is_some_and(is_own);
        (change.op == Op::Blind(Blind::Expired) && !change.only_begins_step)
            || (change.class.is_regenerable() && destroys && is_older)
    }
}

impl Prune<'_> {
    pub fn run(mut self, index: &Index, sink: Sink<'_>) -> Result<Base> {
        index.scan_changes(self.cutoffs.start.seq, |_, change| {
            if change.exemption == Some(Exemption::DeletionInCache) {
                self.lasting.extend(change.path.ancestors());
            }
        })?;
        let mut needs = Needs::default();
        index.scan(Seq(0), Seq::END, |entry| {
            self.note(&entry, &mut needs);
            Ok(())
        })?;
        let mut base = index.base()?;
        base.start = base.start.max(self.cutoffs.start);
        base.keep_start = if needs.kept_paths {
            base.keep_start.max(self.cutoffs.keep_start)
        } else {
            base.start
        };
        base.thinned
            .retain(|(_, end)| end.seq > base.keep_start.seq);

        let standing = standing(index, base.keep_start.seq)?;
        // A step or process that is still going will be named by entries yet to come.
        let recent = index.progress()?.last.time.minus(Duration::from_secs(60));
        let capture = index.last_of_kind(EntryKind::Capture, Seq::END)?;
        let opened = capture.filter(|entry| entry.event == Event::Opened);
        let opened = opened.map_or(Seq::END, |entry| entry.seq);
        let may_be_alive = |entry: &Entry| entry.seq > opened && entry.time > recent;
        let ended = recent.minus(LONGEST_RUN);
        base.expired = needs.expired_steps(index, base.expired, ended)?;

        let thinned_up_to = base.thinned.last().map_or(Seq(0), |(_, end)| end.seq);
        let mut thinner = Thinner::new(index, thinned_up_to, self.cutoffs.thin_up_to)?;
        index.scan(Seq(0), Seq::END, |mut entry| {
            if let Some(tree) = self.expires(&entry) {
                // A step that stays gets a marker of its own, so that taking it back can name the tree.
                // Its beginning must stay too, or the instant before it would move past what has expired.
                let is_loss = |step| needs.destroyed.get(&(step, tree.clone())) == Some(&entry.seq);
                let step = entry.change().map(|change| change.by.step).filter(|&step| {
                    needs.steps.contains(&step)
                        && (is_loss(step) || needs.first.get(&step) == Some(&entry.seq))
                });
                let only_begins_step = step.is_some_and(|step| !is_loss(step));
                if step.is_none() && needs.expired.get(&tree) != Some(&entry.seq) {
                    return Ok(());
                }
                let mut marker = Change::blind(Blind::Expired, tree);
                marker.by.step = step.unwrap_or_default();
                marker.only_begins_step = only_begins_step;
                entry.event = marker.into();
            }
            if let Event::Prompt { text, .. } = &mut entry.event
                && entry.seq <= base.start.seq
            {
                text.clear();
            }
            let has_work = |session, prompt| -> Result<bool> {
                let may_go_on = needs.last_prompts.get(&session) == Some(&prompt);
                Ok((may_go_on && entry.time > ended) || needs.has_steps(index, prompt)?)
            };
            let is_old = entry.seq <= base.keep_start.seq;
            let survives = match &entry.event {
                // History may start between a prompt and its work, which can then still be retried.
                Event::Prompt { id, session, .. } if is_old && has_work(*session, *id)? => true,
                Event::Conversation(record) if is_old => match &**record {
                    Conversation::Turn(turn) => has_work(turn.session, turn.prompt)?,
                    Conversation::Retried { .. } => entry.time > ended,
                },
                // One that goes on must be found again by the next daemon.
                Event::Session { id, .. } if needs.sessions.contains(id) || entry.time > ended => {
                    true
                }
                Event::Step(step) => {
                    needs.steps.contains(&step.id)
                        || may_be_alive(&entry)
                        || step.kind != super::StepKind::Command && entry.seq > base.start.seq
                }
                Event::Process { .. } => {
                    needs.processes.contains(&entry.seq) || may_be_alive(&entry)
                }
                Event::Fork(_, event) if **event != super::ForkEvent::Read => true,
                Event::Run(_) | Event::Origin { .. } => entry.time > ended,
                Event::Change(_) => self.is_in_range(&entry) && entry.seq > base.keep_start.seq,
                Event::Refused { .. } | Event::Outside(_) | Event::Irreversible { .. } => {
                    entry.seq > base.start.seq
                }
                Event::Uncovered(mark) => {
                    entry.seq > base.start.seq
                        && (needs.steps.contains(&mark.step) || may_be_alive(&entry))
                }
                // History may start at a checkpoint, which must still be there to name that instant.
                Event::Checkpoint { .. } => entry.seq >= base.keep_start.seq,
                _ => entry.seq > base.keep_start.seq || standing.contains(&entry.seq),
            };
            if survives {
                thinner.push(entry, sink)?;
            }
            Ok(())
        })?;
        base.thinned.extend(thinner.finish(sink)?);
        Ok(base)
    }

    fn note(&self, entry: &Entry, needs: &mut Needs) {
        match entry.event {
            Event::Prompt { id, session, .. } => _ = needs.last_prompts.insert(session, id),
            Event::Change(_) | Event::Outside(_) if entry.seq <= self.cutoffs.start.seq => {
                (needs.cut).extend(entry.event.step().map(|step| (step, entry.time)));
            }
            _ => {}
        }
        if !self.is_in_range(entry) {
            return;
        }
        if let Some(step) = entry.change().map(|it| it.by.step).or(entry.event.step()) {
            needs.first.entry(step).or_insert(entry.seq);
        }
        if let Some(tree) = self.expires(entry) {
            if let Some(change) = entry.change().filter(|it| needs.is_loss(it)) {
                (needs.destroyed).insert((change.by.step, tree.clone()), entry.seq);
            }
            needs.expired.insert(tree, entry.seq);
            return;
        }
        needs.steps.extend(entry.event.step());
        match &entry.event {
            Event::Change(change) => {
                needs.processes.insert(change.by.process);
                needs.kept_paths |= entry.seq <= self.cutoffs.start.seq && self.is_precious(change);
            }
            Event::Refused { by, .. } => _ = needs.processes.insert(by.process),
            Event::Step(step) => {
                needs.sessions.extend(step.session_id());
                needs.began.insert(step.id, entry.time);
            }
            _ => {}
        }
    }

    fn is_precious(&self, change: &Change) -> bool {
        change.class == Class::Keep || (self.is_kept)(&change.path, false)
    }

    fn is_in_range(&self, entry: &Entry) -> bool {
        // A kept path is found through the history of the directories above it.
        let kept = |change: &Change| {
            self.is_precious(change) || (change.meta.is_dir() && change.op.changes_name())
        };
        entry.seq > self.cutoffs.start.seq
            || (entry.seq > self.cutoffs.keep_start.seq && entry.change().is_some_and(kept))
    }

    /// The regenerable tree that this entry expires with.
    fn expires(&self, entry: &Entry) -> Option<RelPath> {
        let change = entry
            .change()
            .filter(|_| entry.seq > self.cutoffs.start.seq)?;
        if let Some(tree) = self.skipped.as_ref().and_then(|it| it.expires(change)) {
            return Some(tree);
        }
        if entry.seq > self.cutoffs.regenerable_up_to {
            return None;
        }
        let depth = match (change.class, &change.op) {
            (_, Op::Blind(Blind::Expired)) => return Some(change.path.clone()),
            // An adopted directory may be inside, and must still be followed.
            (_, Op::MovedIn { .. } | Op::MovedOut { .. }) if change.meta.is_dir() => return None,
            (Class::Regenerable { depth }, _) if !(self.is_kept)(&change.path, false) => {
                depth as usize
            }
            _ => return None,
        };
        // A marker hides all history below it, so it goes beside what lasts.
        let below_top = change.path.names().count().saturating_sub(depth);
        let tree = (change.path.ancestors().take(below_top + 1))
            .take_while(|above| !self.lasting.contains(above))
            .last()?;
        // That the tree itself came and went is worth knowing, and costs little.
        (below_top > 0).then_some(tree)
    }
}

/// The entries that stay although history is to start after them.
fn standing(index: &Index, start: Seq) -> Result<HashSet<Seq>> {
    let mut entries = Vec::new();
    // These say what was in force when history starts.
    for kind in [EntryKind::Capture, EntryKind::Gap, EntryKind::Skips] {
        entries.extend(index.last_of_kind(kind, start)?);
    }
    // These keep their numbers from being used again.
    let sessions = index.of_kind(EntryKind::Session, Seq(0))?.into_iter();
    entries.extend(sessions.max_by_key(|entry| match entry.event {
        Event::Session { id, .. } => id,
        _ => SessionId(0),
    }));
    entries.extend(index.last_of_kind(EntryKind::Prompt, Seq::END)?);
    Ok(entries.iter().map(|entry| entry.seq).collect())
}

/// Finds the history that a `skip` rule has made useless: that of paths which no rewind touches.
///
/// What was moved or linked into a skipped tree, or out of it, has history elsewhere too. Its
/// records in the tree may hold the only copy of its bytes, so they stay.
pub struct Skipped<'a> {
    is_skipped: PathTest<'a>,
    shared_files: HashSet<(Ino, Timestamp)>,
    shared_trees: HashSet<RelPath>,
}

impl<'a> Skipped<'a> {
    pub fn find(index: &Index, is_skipped: PathTest<'a>) -> Result<Self> {
        let mut found = Self {
            is_skipped,
            shared_files: HashSet::new(),
            shared_trees: HashSet::new(),
        };
        index.scan_changes(Seq(0), |_, change| {
            let (meta, inode) = (&change.meta, (change.meta.ino, change.meta.btime));
            if let Op::MovedOut { to, .. } = &change.op {
                let ends = [&change.path, to].map(|path| found.tree_of(path, meta.is_dir()));
                match () {
                    () if ends[0] == ends[1] => {}
                    () if meta.is_dir() => found.shared_trees.extend(ends.into_iter().flatten()),
                    () => _ = found.shared_files.insert(inode),
                }
            }
            if meta.has_other_names() || matches!(change.op, Op::Linked { .. }) {
                found.shared_files.insert(inode);
            }
        })?;
        Ok(found)
    }

    /// The outermost skipped path at or above `path`.
    fn tree_of(&self, path: &RelPath, is_dir: bool) -> Option<RelPath> {
        path.ancestors()
            .take_while(|above| (self.is_skipped)(above, is_dir || above != path))
            .last()
    }

    /// The skipped tree or file that this record can expire with.
    pub fn expires(&self, change: &Change) -> Option<RelPath> {
        let meta = &change.meta;
        self.tree_of(&change.path, meta.is_dir()).filter(|tree| {
            !(self.shared_trees.contains(tree)
                || self.shared_files.contains(&(meta.ino, meta.btime))
                || (*tree == change.path && meta.is_dir()))
        })
    }
}
