//! Finds the steps that cancel out: one that was undone, and its undo.

use super::Renames;
use std::collections::HashMap;

use parking_lot::Mutex;

use crate::error::Result;
use crate::store::{Seq, StepId, StepKind};
use crate::sys::RelPath;

/// What has been learnt by going back through the steps.
#[derive(Default)]
pub struct UndoneCache(Mutex<UndonePairs>);

#[derive(Default)]
struct UndonePairs {
    /// The end of the oldest step seen.
    reached: Option<Seq>,
    /// Undos whose step is still to come, by that step.
    unpaired: HashMap<StepId, (StepId, RelPath)>,
    /// For both steps of a pair, where the first began and what the undo covered.
    pairs: HashMap<StepId, (Seq, RelPath)>,
}

impl Renames<'_> {
    /// Whether what `step` did to `path` is half of a pair that lies wholly after `since`.
    pub(super) fn cancels_out(self, step: StepId, path: &RelPath, since: Seq) -> Result<bool> {
        let _index_first = self.index.lock();
        let known = &mut *self.history.undone.0.lock();
        while known.reached.is_none_or(|reached| reached > since) {
            let reached = known.reached.unwrap_or(Seq::END);
            let Some(span) = self.index.step_ending_before(reached)? else {
                known.reached = Some(Seq(0));
                break;
            };
            known.reached = Some(span.last);
            let done = match span.step.kind {
                StepKind::Undo { of, scope } => {
                    known.unpaired.insert(of, (span.step.id, scope));
                    continue;
                }
                StepKind::Redo { of, .. } => of,
                _ => span.step.id,
            };
            if let Some((undo, scope)) = known.unpaired.remove(&done) {
                known
                    .pairs
                    .insert(span.step.id, (span.first, scope.clone()));
                known.pairs.insert(undo, (span.first, scope));
            }
        }
        let pair = known.pairs.get(&step);
        Ok(pair.is_some_and(|(began, scope)| *began > since && path.within(scope)))
    }
}
