//! The daemon's part in the copies: of the settings, the baseline and the backups.

use std::time::Duration;

use super::Service;
use crate::baseline::{BaselineError, CatchUp, Turn};
use crate::error::Result;
use crate::protocol::{Config, Reply, RestoreIntent};
use crate::store::{Index, Seq, StoreError};
use crate::sys::RelPath;

/// For `status`, which tells of a baseline that takes longer than this as being behind.
const STATUS_PATIENCE: Duration = Duration::from_millis(400);
/// For the last changes before an unmount.
pub const LAST_PATIENCE: Duration = Duration::from_secs(5);

impl Service {
    /// `forgetter` is the user who has asked to forget the older snapshots, if one has.
    pub(super) fn run_backup(
        &self,
        place: Option<&std::ffi::OsStr>,
        forgetter: Option<u32>,
    ) -> Result<()> {
        self.catch_up(CatchUp::Rechecked, None)?;
        self.backups.targets.run(place, forgetter)
    }

    pub(super) fn check_backups(&self) {
        self.backups.targets.check_all();
        self.backups.wake_all();
    }

    pub(super) fn drill_backups(&self) -> Reply {
        let results = self.backups.targets.drill();
        self.backups.wake_all();
        Reply::BackupsDrilled(results)
    }

    /// The settings in force.
    pub fn config(&self) -> Config {
        self.config.lock().0.clone()
    }

    /// Starts the threads that keep the baseline and the backups current.
    pub fn keep_copies(&self) -> std::io::Result<()> {
        let baseline = self.baseline.clone();
        std::thread::Builder::new()
            .name("baseline".into())
            .spawn(move || baseline.run())?;
        self.backups.keep_current(self.config.lock().1.backup_every);
        Ok(())
    }

    /// With a patience, the caller makes do with history as it is, whatever keeps the baseline from catching up.
    pub(super) fn catch_up(&self, goal: CatchUp, patience: Option<Duration>) -> Result<()> {
        if goal == CatchUp::Rescanned && !self.baseline.is_on() {
            return Err(BaselineError::SwitchedOff.into());
        }
        let looked = self.record_unseen();
        let done = looked.and_then(|()| {
            self.baseline
                .needs(goal)
                .then(|| self.baseline.catch_up(goal, patience).map(drop))
                .transpose()
        });
        if goal == CatchUp::Rescanned {
            done.map(drop)
        } else {
            Ok(())
        }
    }

    pub(super) fn copies(&self) -> Result<Reply> {
        let is_current = !self.baseline.needs(CatchUp::Complete)
            || self
                .baseline
                .catch_up(CatchUp::Complete, Some(STATUS_PATIENCE))
                .is_ok();
        Ok(Reply::Copies(
            self.baseline.state(is_current).into(),
            self.backups.targets.states(),
        ))
    }

    pub(super) fn purge(&self, paths: &[RelPath], outside: &[RelPath]) -> Result<Reply> {
        let _turn = self.prepare_to_drop(false)?;
        // A file that is still there may have no record, and history that has expired may be in a snapshot.
        let mut cursor = self.recorder.tree.cursor();
        let may_be_older = paths
            .iter()
            .any(|path| !matches!(cursor.meta(path), Ok(None)))
            || self.store().read(Index::base)?.start.seq > Seq(0);
        let purged = self.store().purge(paths, outside)?;
        self.recorder.actors.forget_purged()?;
        let since = purged.since.filter(|_| !may_be_older).unwrap_or_default();
        self.backups
            .targets
            .note_purge(since)
            .map(|removed| Reply::Purged(purged, removed))
    }

    /// Call before history is dropped, or the baseline would keep the versions that are to go. If
    /// it cannot catch up, it is deleted and made again.
    pub(super) fn prepare_to_drop(&self, needs_room: bool) -> Result<Option<Turn<'_>>> {
        if RestoreIntent::exists(&self.store().layout) {
            return Err(StoreError::RestoreInProgress.into());
        }
        self.recorder.actors.close_steps();
        if !self.store().has_baseline() {
            return Ok(None);
        }
        let followed = (!needs_room)
            .then(|| self.baseline.catch_up(CatchUp::Followed, None).ok())
            .flatten();
        followed
            .map_or_else(|| self.baseline.start_over(), Ok)
            .map(Some)
    }
}
