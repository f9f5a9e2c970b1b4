//! Tells what servers have added to their logs from anybody's work.

use std::cell::OnceCell;

use super::{History, Ignores};
use crate::error::Result;
use crate::policy::may_be_log;
use crate::store::{Entry, Instant, Op, Seq, StepSpan};
use crate::sys::RelPath;
use crate::tree::Node;

pub struct Logs<'a> {
    history: &'a History,
    ignored_now: OnceCell<Ignores<'a>>,
}

impl<'a> Logs<'a> {
    pub fn new(history: &'a History) -> Self {
        Self {
            history,
            ignored_now: OnceCell::new(),
        }
    }

    fn ignored_now(&self) -> &Ignores<'a> {
        (self.ignored_now).get_or_init(|| Ignores::new(self.history, History::NOW))
    }

    /// Whether `path` is a log that git ignores, or did `then`.
    pub fn is_ignored(&self, path: &RelPath, then: Instant) -> bool {
        may_be_log(path)
            && (self.ignored_now().covers(path, false)
                || Ignores::new(self.history, then).covers(path, false))
    }

    /// Whether the step is only what a program that runs on has appended to such a log.
    pub fn is_output(&self, span: &StepSpan) -> bool {
        span.step.log.as_ref().is_some_and(|path| {
            let bounds = self.history.steps().bounds(span);
            bounds.is_ok_and(|(before, _)| self.is_ignored(path, before))
        })
    }

    /// Whether every write between two versions made the file longer. To compare their bytes would take
    /// all later records, and a log has no end of those.
    pub fn only_grew(&self, before: Option<&Node>, after: Option<&Node>) -> Result<bool> {
        let Some((old, new)) = before.zip(after) else {
            return Ok(false);
        };
        if !old.is_file() || !old.meta.same_inode(&new.meta) || old.path != new.path {
            return Ok(false);
        }
        let mut size = None;
        let grew =
            (self.history.index).find_change(old.meta.ino, old.at.seq, |entry, change| {
                if entry.seq > new.at.seq {
                    return Some(true);
                }
                let is_longer = size.replace(change.meta.size) < Some(change.meta.size);
                (change.op != Op::Data || !is_longer).then_some(false)
            })?;
        Ok(grew != Some(false) && size < Some(new.meta.size))
    }

    /// Whether a change only appended to a log that then went on as such a step. A server writes its first
    /// lines before it is known for one.
    pub fn begins_output(&self, before: Option<&Node>, after: Option<&Node>) -> Result<bool> {
        let Some(log) = after.filter(|it| may_be_log(&it.path)) else {
            return Ok(false);
        };
        Ok(self.holds_output(self.next_record(&log.path, log.at.seq)?)?
            && self.only_grew(before, after)?)
    }

    /// Whether an ignored file of any name has been treated like a log since `seq`: it has had several
    /// appends, and nothing else.
    pub fn keeps_growing(&self, path: &RelPath, seq: Seq) -> Result<bool> {
        const SEVERAL: usize = 3;
        let index = &self.history.index;
        let records =
            (index.path_id(path)?).map_or(Ok(Vec::new()), |id| index.at_path(id, seq, Seq::END))?;
        let changes = Vec::from_iter(records.iter().filter_map(Entry::change));
        Ok(changes.len() >= SEVERAL
            && changes.iter().all(|change| change.op == Op::Data)
            && changes.is_sorted_by(|one, next| one.meta.size < next.meta.size)
            && !path.in_git_dir()
            && self.ignored_now().covers(path, false))
    }

    /// The first record at `path` after `seq`.
    pub fn next_record(&self, path: &RelPath, seq: Seq) -> Result<Option<Entry>> {
        let index = &self.history.index;
        (index.path_id(path)?).map_or(Ok(None), |id| index.first_at_path(id, seq, Seq::END))
    }

    /// Whether a record is a part of such a step.
    pub fn holds_output(&self, record: Option<Entry>) -> Result<bool> {
        let step = record.and_then(|entry| entry.event.step());
        let span = step.map_or(Ok(None), |id| self.history.index.step(id))?;
        Ok(span.is_some_and(|span| self.is_output(&span)))
    }
}
