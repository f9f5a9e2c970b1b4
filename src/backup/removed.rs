//! What is still known of targets that have been removed. Their snapshots stay, with any secret and any damage.

use std::ffi::{OsStr, OsString};

use serde::{Deserialize, Serialize};

use super::target::TargetRecord;
use crate::error::{Context, Result};
use crate::store::Store;
use crate::sys::{self, Timestamp};

const FILE: &str = "removed-backups";
const READING: &str = "cannot read the list of removed backup targets";

/// It has no password and no keys.
#[derive(Serialize, Deserialize)]
pub struct RemovedTarget {
    pub place: OsString,
    /// No snapshot there is later.
    pub until: Timestamp,
    pub has_purged: bool,
    pub damage: Option<String>,
}

pub struct RemovedTargets<'a> {
    store: &'a Store,
    all: Vec<RemovedTarget>,
}

impl<'a> RemovedTargets<'a> {
    pub fn load(store: &'a Store) -> Result<Self> {
        let bytes = sys::found(std::fs::read(store.layout.file(FILE))).context(READING)?;
        let all = serde_json::from_slice(bytes.as_deref().unwrap_or(b"[]"));
        let all = all.unwrap_or_else(|err| {
            store.report_trouble(format!("{READING}: {err}"));
            Vec::new()
        });
        Ok(Self { store, all })
    }

    fn save(&self) -> Result<()> {
        let bytes = serde_json::to_vec(&self.all).context("cannot encode the targets")?;
        let publish = || self.store.layout.publish(FILE, &bytes);
        let written = self.store.with_reserve(publish);
        written.context("cannot write to the store")
    }

    pub fn find(&self, place: &OsStr) -> Option<&RemovedTarget> {
        self.all.iter().find(|it| it.place == place)
    }

    pub fn add(mut self, record: TargetRecord) -> Result<()> {
        self.all.retain(|it| it.place != record.target.place);
        self.all.push(RemovedTarget {
            place: record.target.place,
            until: Timestamp::now(),
            has_purged: record.findings.has_purged,
            damage: record.findings.damage,
        });
        self.save()
    }

    pub fn forget(mut self, place: &OsStr) -> Result<()> {
        if self.find(place).is_none() {
            return Ok(());
        }
        self.all.retain(|it| it.place != place);
        self.save()
    }

    /// Returns those that may have what was purged, none of which was there before `since`.
    pub fn note_purge(mut self, since: Timestamp) -> Result<Vec<OsString>> {
        let mut places = Vec::new();
        for target in self.all.iter_mut().filter(|it| it.until >= since) {
            target.has_purged = true;
            places.push(target.place.clone());
        }
        if !places.is_empty() {
            self.save()?;
        }
        Ok(places)
    }
}
