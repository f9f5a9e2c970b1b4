//! Follows a file forward, as a person would: through renames, and across saves that replace its inode.

use super::Renames;
use std::collections::BTreeMap;

use crate::error::Result;
use crate::store::{Change, Entry, Instant, Op, Seq, StepId, StepKind};
use crate::sys::RelPath;
use crate::tree::OrDoubt;

impl Renames<'_> {
    /// The next time after `seq` that the name `path` comes or goes, under whatever its directory is called by then.
    /// With `net_since`, steps after it that were undone do not count, nor do their undos.
    fn next_name_change(
        self,
        path: &RelPath,
        seq: Seq,
        net_since: Option<Seq>,
    ) -> Result<Option<Entry>> {
        let stays = self.history.trail(&path.parent(), seq)?.stays;
        self.index.find_named(&stays, path.name(), |_, _, change| {
            let is_undone = |since| self.cancels_out(change.by.step, &change.path, since);
            Ok(change.op.changes_name() && !net_since.map_or(Ok(false), is_undone)?)
        })
    }

    /// Where the file that was at `path` just after `seq` is now, or would be had it not been deleted.
    /// It is not followed through a change of name that `stops` at, given the record and its number.
    pub fn whereabouts(
        self,
        path: &RelPath,
        seq: Seq,
        stops: impl FnMut(&Change, Seq) -> bool,
    ) -> Result<RelPath> {
        self.follow_name(path, seq, Some(seq), stops)
    }

    /// The same for the name that it had at `until`, whatever was undone later.
    pub fn whereabouts_at(self, path: &RelPath, seq: Seq, until: Seq) -> Result<RelPath> {
        self.follow_name(path, seq, None, |_, seq| seq > until)
    }

    fn follow_name(
        self,
        path: &RelPath,
        mut seq: Seq,
        net_since: Option<Seq>,
        mut stops: impl FnMut(&Change, Seq) -> bool,
    ) -> Result<RelPath> {
        let mut path = path.clone();
        while let Some(entry) = self.next_name_change(&path, seq, net_since)? {
            let Some(change) = entry.change().filter(|change| !stops(change, entry.seq)) else {
                break;
            };
            (path, seq) = (change.path.clone(), entry.seq);
            if let Op::MovedOut { to, arrives } = &change.op {
                // An editor moves the old file aside and writes a new one: that is no rename.
                let next = self.next_name_change(&path, seq, net_since)?;
                let is_save = *arrives == 1
                    && next.and_then(|next| Some(next.change()?.by.step)) == Some(change.by.step);
                if !is_save {
                    (path, seq) = (to.clone(), seq.plus((*arrives).into()));
                }
            }
        }
        self.place_now(&path, seq)
    }

    /// The steps that have put another file in the place of the one that was at `path` just after `seq`.
    /// A save is none: it takes the old inode away and makes the new one in the same step.
    pub fn replacers(self, path: &RelPath, seq: Seq) -> Result<Vec<StepId>> {
        let (mut arrivals, mut left_in) = (Vec::new(), None);
        self.whereabouts(path, seq, |change, seq| {
            if change.op.is_arrival() {
                arrivals.push((change.by.step, change.meta.ino, seq, left_in));
            }
            left_in = Some(change.by.step);
            false
        })?;
        let mut replacers = Vec::new();
        for (step, ino, arrived, left_in) in arrivals {
            let span = self.index.step(step)?;
            let Some(span) = span.filter(|span| span.step.kind == StepKind::Command) else {
                continue;
            };
            let during = (span.first.previous(), arrived.plus(1));
            let is_new = (self.index).has_change(ino, during, |_, it| it.op == Op::Born)?;
            replacers.extend((!is_new || left_in != Some(step)).then_some(step));
        }
        Ok(replacers)
    }

    /// What `path`, as of `seq`, is called now that directories have moved, even if some are gone.
    pub fn place_now(self, path: &RelPath, seq: Seq) -> Result<RelPath> {
        for dir in path.above() {
            let trail = self.history.trail(&dir, seq)?;
            if let Some(moved) = trail.home().and_then(|home| path.rebased(&dir, home)) {
                return Ok(moved);
            }
        }
        Ok(path.clone())
    }

    /// Where `path`, as of `at`, belongs once the live directories in `moves` have gone to their new
    /// places. A directory that took one of its names later has no say.
    pub fn place_after(
        self,
        path: &RelPath,
        at: Instant,
        moves: &BTreeMap<RelPath, RelPath>,
    ) -> OrDoubt<RelPath> {
        for dir in path.above() {
            if self.history.node(&dir, at)?.is_some_and(|it| it.is_dir())
                && let Some(home) = self.history.trail(&dir, at.seq)?.home()
                && let Some(moved) = path.rebased(&dir, moves.get(home).unwrap_or(home))
            {
                return Ok(moved);
            }
        }
        Ok(path.clone())
    }
}
