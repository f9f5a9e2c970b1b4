//! Keeps a revert away from the logs that programs have gone on writing to. Such a file never holds
//! still, and would keep all other files from going back.

use std::collections::{BTreeMap, BTreeSet};

use super::rejection::Rejection;
use crate::changes::PathChange;
use crate::error::Result;
use crate::history::{History, Logs};
use crate::policy::is_surely_log;
use crate::store::{Seq, StepId};
use crate::sys::RelPath;

/// The logs that stay as they are, each with the step that destroyed some of it, if one did.
pub type KeptLogs = BTreeMap<RelPath, Option<StepId>>;

/// What is known to be in a revert's way.
pub struct Obstacles {
    pub conflicts: BTreeSet<RelPath>,
    /// An earlier try, which was planned here, has failed because some file was written meanwhile.
    pub busy_since: Option<Seq>,
}

impl Obstacles {
    fn has_log(&self, history: &History, logs: &Logs<'_>, change: &PathChange) -> Result<bool> {
        let path = &change.path;
        let node = change.after.as_ref().or(change.before.as_ref());
        // Half a rename must not go back.
        if node.is_some_and(|node| !node.is_file()) || change.paths().count() > 1 {
            return Ok(false);
        }
        // History cannot tell the versions of a file that changes while it looks.
        let at = node.map_or(History::NOW, |node| node.at);
        let is_named = is_surely_log(path) || logs.is_ignored(path, at);
        if let Some(since) = self.busy_since
            && logs.next_record(path, since)?.is_some()
        {
            return Ok(is_named || logs.keeps_growing(path, since)?);
        }
        if !is_named {
            return Ok(false);
        }
        let Some(live) = history.live_meta(path).ok().flatten() else {
            return Ok(false);
        };
        let last = history.index.last_of_inode(live.ino, Seq::END)?;
        let Some(last) = last.filter(|last| last.seq > at.seq) else {
            return Ok(false);
        };
        let size = last.change().map_or(0, |last| last.meta.size);
        let has_grown = live.is_file() && size <= live.size && (size > 0 || !change.is_edit());
        Ok((has_grown && self.conflicts.contains(path)) || logs.holds_output(Some(last))?)
    }

    /// Takes the changes to such logs out of the rejections.
    pub fn spare_logs(&self, history: &History, rejections: &mut [Rejection]) -> Result<KeptLogs> {
        let (logs, mut kept) = (Logs::new(history), KeptLogs::new());
        for (change, _) in rejections.iter().flat_map(|it| &it.changes) {
            if !self.has_log(history, &logs, change)? {
                continue;
            }
            let loser = kept.entry(change.path.clone()).or_default();
            if let Some(before) = &change.before
                && loser.is_none()
                && !logs.only_grew(Some(before), change.after.as_ref())?
            {
                let record = logs.next_record(&change.path, before.at.seq)?;
                *loser = record.and_then(|entry| entry.event.step());
            }
        }
        for rejection in rejections {
            let is_kept = |it: &PathChange| kept.contains_key(&it.path) && it.paths().count() == 1;
            rejection.changes.retain(|(change, _)| !is_kept(change));
        }
        Ok(kept)
    }
}
