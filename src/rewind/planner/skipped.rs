//! Keeps what has been moved out of a skipped path. A restore cannot put it back there, so to remove it would lose it.

use super::Planner;
use crate::error::Result;
use crate::history::History;
use crate::store::{EntryKind, Event, Instant, Seq, UncoveredBy};
use crate::sys::RelPath;
use crate::tree::{Doubt, Node};

/// The skipped paths from which a step has taken something since `at` that it had not made itself.
pub(super) fn losses(history: &History, at: Instant) -> Result<Vec<(Seq, RelPath)>> {
    let marks = history.index.of_kind(EntryKind::Uncovered, at.seq)?;
    let losses = marks.into_iter().filter_map(|entry| match entry.event {
        Event::Uncovered(mark) if mark.by == UncoveredBy::SkipRule => Some((entry.seq, mark.path)),
        _ => None,
    });
    Ok(losses.collect())
}

impl Planner<'_> {
    /// Leaves `path` and names it, if `live`, which is there, was in a skipped path at `at`.
    pub(super) fn keeps_moved_out(
        &mut self,
        path: &RelPath,
        live: Option<&Node>,
        at: Instant,
    ) -> Result<bool> {
        let may_be = |live: &&Node| !self.skipped_losses.is_empty() && live.meta.btime <= at.time;
        let Some((history, live)) = self.sides.records.zip(live.filter(may_be)) else {
            return Ok(false);
        };
        let is_lost = |origin: &RelPath| {
            let mut losses = self.skipped_losses.iter();
            losses.any(|(seq, top)| *seq > at.seq && origin.within(top))
        };
        let Some(origin) = history.renames().origin(&live.path, at)?.filter(is_lost) else {
            return Ok(false);
        };
        let cause = format!(
            "it was moved here from {origin}, which a `skip` rule covers; move it back with `mv`"
        );
        self.plan.left.insert(path.clone(), Doubt::Failed(cause));
        Ok(true)
    }
}
