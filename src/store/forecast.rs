//! What a collection would drop. It goes through the same pruning, and writes nothing.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::{BlobId, Body, Event, HeldId, Index, Seq, StepId, Store};
use crate::error::Result;
use crate::sys::Timestamp;

#[derive(Debug, Serialize, Deserialize)]
pub struct Forecast {
    pub start: Timestamp,
    /// The steps of which nothing would be left.
    pub steps: u64,
    /// About how much smaller the store would be.
    pub bytes: u64,
    /// How much more would then have to go, to fit the quota.
    pub over_quota: u64,
}

/// What some entries refer to.
#[derive(Default)]
struct Contents {
    entries: u64,
    steps: HashSet<StepId>,
    blobs: HashSet<BlobId>,
    loose: HashSet<HeldId>,
}

impl Contents {
    fn add(&mut self, event: &Event) {
        self.entries += 1;
        self.steps.extend(event.step());
        self.add_body(event.body());
    }

    fn add_body(&mut self, body: Option<&Body>) {
        self.loose.extend(body.and_then(Body::loose_file));
        let pieces = body.map_or(&[][..], Body::pieces);
        self.blobs.extend(pieces.iter().map(|piece| piece.blob));
    }

    fn of(index: &Index) -> Result<Self> {
        let mut all = Self::default();
        index.scan(Seq(0), Seq::END, |entry| {
            all.add(&entry.event);
            Ok(())
        })?;
        Ok(all)
    }
}

impl Store {
    /// For `collect` with the same time.
    pub fn forecast(&self, before: Option<Timestamp>) -> Result<Forecast> {
        let _alone = self.maintenance.lock();
        self.drain()?;
        let instant = |time| self.read(|index| index.instant_at(time));
        let before = before.map_or(Ok(None), instant)?.unwrap_or_default();
        let (cutoffs, _) = self.age_limits(before)?;
        let ((index, generation), mut kept) = (self.snapshot()?, Contents::default());
        let base = self.pruner(cutoffs, true)(&index, &mut |entry| {
            kept.add(&entry.event);
            Ok(())
        })?;
        super::baseline::read_if_sound(&self.layout, |table| {
            table.bodies(|body| {
                kept.add_body(Some(body));
                Ok(())
            })
        })?;
        let (all, layout) = (Contents::of(&index)?, &self.layout);
        let size = |path: std::path::PathBuf| path.metadata().map_or(0, |it| it.blocks() * 512);
        let records = size(layout.ledger(generation)) + size(layout.index(generation));
        let dropped = all.entries.saturating_sub(kept.entries);
        let mut bytes = (records as f64 * dropped as f64 / all.entries.max(1) as f64) as u64;
        for blob in all.blobs.difference(&kept.blobs) {
            bytes += index.place(blob)?.map_or(0, |place| u64::from(place.size));
        }
        let loose = all.loose.difference(&kept.loose);
        bytes += loose.map(|id| size(layout.held_file(*id))).sum::<u64>();
        Ok(Forecast {
            start: base.start.time,
            steps: all.steps.difference(&kept.steps).count() as u64,
            bytes,
            over_quota: (-self.spare().0 - bytes as i64).max(0) as u64,
        })
    }
}
