//! Tells whether somebody else has changed a path outside the mount after a tool call. Nothing is
//! captured there, so the only sign is a ctime later than the call's end.

use std::collections::HashMap;

use crate::store::{Entry, Event, Seq, StepId};
use crate::sys::{RelPath, Timestamp};

/// What some tool calls saved, and when they ended.
#[derive(Debug, Default)]
pub struct ToolCalls {
    /// Each snapshot of a path, with the ctime that it found.
    saved: HashMap<RelPath, Vec<(Seq, StepId, Option<Timestamp>)>>,
    ended: HashMap<StepId, Timestamp>,
}

impl ToolCalls {
    pub fn new(entries: &[Entry]) -> Self {
        let mut calls = Self::default();
        for entry in entries {
            match &entry.event {
                Event::Outside(saved) => {
                    let sight = (entry.seq, saved.step, saved.meta.map(|meta| meta.ctime));
                    let sights = calls.saved.entry(saved.path.clone()).or_default();
                    sights.push(sight);
                }
                Event::CallEnded { step } => _ = calls.ended.insert(*step, entry.time),
                _ => {}
            }
        }
        calls
    }

    /// The call after which the file at `path`, whose ctime is now `ctime`, was changed by another hand.
    pub fn changed_after(&self, path: &RelPath, ctime: Timestamp) -> Option<StepId> {
        let mut sights = Vec::new();
        for above in path.ancestors() {
            let saved = self.saved.get(&above).into_iter().flatten();
            sights.extend(
                saved.map(|&(seq, step, ctime)| (seq, step, ctime.filter(|_| above == *path))),
            );
        }
        sights.sort_by_key(|(seq, ..)| *seq);
        // A call's snapshot of a directory comes before those of its files.
        let by_call: Vec<_> = sights
            .chunk_by(|one, other| one.1 == other.1)
            .filter_map(<[_]>::last)
            .collect();
        let next_seen = by_call
            .iter()
            .skip(1)
            .map(|(.., ctime)| *ctime)
            .chain([Some(ctime)]);
        by_call
            .iter()
            .zip(next_seen)
            .find_map(|((_, step, _), next)| (next? > *self.ended.get(step)?).then_some(*step))
    }
}
