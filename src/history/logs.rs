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

    /// Whether `path` is a log that git ignores, or did `then`.
    pub fn is_ignored(&self, path: &RelPath, then: Instant) -> bool {
        let now = || (self.ignored_now).get_or_init(|| Ignores::new(self.history, History::NOW));
        may_be_log(path)
            && (now().covers(path, false) || Ignores::new(self.history, then).covers(path, false))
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
