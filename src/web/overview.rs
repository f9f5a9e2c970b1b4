//! What the timeline draws: every workspace, with its state and its lanes.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::address::{Address, Query};
use crate::api::{
    self, ListedWorkspace, Millis, MountState, TimelineCache, TimelineFork, Workspace, show_size,
};
use crate::error::Result;
use crate::sys::quoted;

/// One answer reads steps for this long. The page asks again for the rest.
const PATIENCE: Duration = Duration::from_millis(350);
const STATUS_EVERY: Duration = Duration::from_secs(10);
/// Unless a span is asked for, it shows this much of the latest work.
const USUAL_SPAN: Millis = 12.0 * 3_600_000.0;
const GRAIN_PIXELS: f64 = 5.0;

#[derive(Default)]
struct Known {
    steps: TimelineCache,
    status: Option<(Instant, MountState, Value)>,
    trouble: Option<String>,
    /// Where programs find it, which addresses name it by.
    place: Option<PathBuf>,
}

#[derive(Default)]
pub struct Overview(BTreeMap<PathBuf, Known>);

fn describe(workspace: &Workspace) -> Result<Value> {
    let status = api::status(workspace)?;
    let backups = status.backups.iter().map(|backup| json!({ "target": backup.target, "time": backup.time, "current": backup.current, "incomplete": backup.incomplete, "error": backup.error }));
    Ok(json!({
        "used": status.store_bytes,
        "quota": status.quota_bytes,
        "store": status.quota_bytes.map_or(show_size(status.store_bytes), |quota| format!("{} of {}", show_size(status.store_bytes), show_size(quota))),
        "backups": backups.collect::<Vec<_>>(),
        "warnings": status.warnings,
    }))
}

impl Known {
    fn update(&mut self, listed: &ListedWorkspace, patience: Duration) -> Result<()> {
        let is_fresh = self.status.as_ref().is_some_and(|(at, state, _)| {
            *state == listed.state
                && (at.elapsed() < STATUS_EVERY
                    || *state != MountState::Mounted && at.elapsed() < 6 * STATUS_EVERY)
        });
        // Without a daemon, each look opens the store, and there is seldom anything new.
        if is_fresh && listed.state != MountState::Mounted && !self.steps.is_partial {
            return Ok(());
        }
        let is_first = self.status.is_none();
        if !is_fresh {
            self.status = Some((Instant::now(), listed.state, Value::Null));
        }
        let workspace = Workspace::open(&listed.workspace.0)?.without_spared();
        self.place = Some(workspace.place().into());
        api::update_timeline(&workspace, &mut self.steps, patience)?;
        // A long history's first answer does not wait for this too.
        let is_hurried = is_first && self.steps.is_partial;
        if !is_hurried && let Some((.., status @ Value::Null)) = &mut self.status {
            *status = describe(&workspace)?;
        }
        self.trouble = None;
        Ok(())
    }
}

impl Overview {
    pub fn report(&mut self, query: &Query) -> Value {
        let (mut all, began) = (api::list(), Instant::now());
        all.retain(|listed| listed.covered_by.is_none());
        let shown = query.path("w");
        let is_shown = |listed: &ListedWorkspace, known: Option<&Known>| {
            let place = known.and_then(|known| known.place.as_ref());
            shown
                .as_ref()
                .is_some_and(|it| *it == listed.workspace.0 || Some(it) == place)
        };
        all.sort_by_key(|listed| {
            let known = self.0.get(&listed.workspace.0);
            (
                !is_shown(listed, known),
                listed.state != MountState::Mounted,
            )
        });
        self.0
            .retain(|path, _| all.iter().any(|listed| listed.workspace.0 == *path));
        for listed in &all {
            let known = self.0.entry(listed.workspace.0.clone()).or_default();
            if let Err(err) = known.update(listed, PATIENCE.saturating_sub(began.elapsed())) {
                known.trouble = Some(err.into_message().to_string());
            }
        }
        let now = crate::sys::Timestamp::now().0 as f64 / 1e6;
        let works = self
            .0
            .values()
            .filter_map(|known| known.steps.latest_work(USUAL_SPAN));
        let (starts, ends): (Vec<_>, Vec<_>) = works.unzip();
        let end = ends.iter().copied().reduce(f64::max).unwrap_or(now);
        let recent = std::iter::zip(starts, ends).filter(|work| work.1 >= end - USUAL_SPAN);
        let start = recent.map(|work| work.0).fold(end - 5000.0, f64::min);
        let margin = (end - start) * 0.04;
        let (from, to) = query
            .parsed("from")
            .zip(query.parsed("to"))
            .filter(|(from, to): &(Millis, Millis)| from < to && (to - from).is_finite())
            .unwrap_or((start - margin, end + margin));
        let grain =
            (to - from) / query.parsed::<f64>("width").unwrap_or(1000.0).max(100.0) * GRAIN_PIXELS;
        let caches = Vec::from_iter(self.0.values().map(|known| &known.steps));
        let workspace = |listed: &ListedWorkspace| {
            let (known, place) = (&self.0[&listed.workspace.0], &listed.workspace.0);
            let word = quoted(place);
            let next = match listed.state {
                MountState::Mounted => None,
                MountState::Dead | MountState::Unmounted => {
                    Some(format!("overlayctl mount {word}"))
                }
                MountState::Missing => Some(format!("overlayctl -C {word} export WHEN NEW_DIR")),
            };
            let fork = |fork: &TimelineFork| {
                let (mut fields, dir) = (json!(fork), &fork.directory.0);
                fields["name"] = dir.file_name().map(crate::sys::escape).into();
                fields["address"] = Address::of("compare")
                    .with("w", place)
                    .with("left", dir)
                    .to_string()
                    .into();
                fields
            };
            json!({
                "name": super::page::short(place),
                "directory": listed.workspace,
                "query": Address::of("").with("w", place).query(),
                "is_shown": is_shown(listed, Some(known)),
                "forks": known.steps.forks().iter().map(fork).collect::<Vec<_>>(),
                "state": listed.state,
                "next": next,
                "trouble": known.trouble,
                "status": known.status.as_ref().map(|(.., status)| status),
                "timeline": known.steps.timeline(from, to, grain, &caches),
            })
        };
        let mut version = DefaultHasher::new();
        for (place, known) in &self.0 {
            let state = known.status.as_ref().map(|(_, state, _)| *state as u8);
            (place, state, known.steps.version, &known.trouble).hash(&mut version);
        }
        json!({
            "now": now,
            "from": from,
            "to": to,
            "version": version.finish().to_string(),
            "is_partial": self.0.values().any(|known| known.steps.is_partial),
            "workspaces": all.iter().map(workspace).collect::<Vec<_>>(),
        })
    }
}
