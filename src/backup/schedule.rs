//! When each target gets its next snapshot.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Destination;
use super::target::BackupTarget;
use super::targets::Targets;
use crate::baseline::{BaselineWriter, CatchUp};
use crate::error::Result;
use crate::store::Layout;
use crate::sys::thread::User;

const USUAL_INTERVAL: Duration = Duration::from_secs(300);
const FIRST_RETRY: Duration = Duration::from_secs(5);
/// How often a target is asked whether it still has the latest snapshot.
const BETWEEN_CHECKS: Duration = Duration::from_secs(3600);
/// restic looks at every file each time, so a large workspace gets a longer rest between snapshots.
/// This is about fifty times what a file costs.
const REST_PER_FILE: Duration = Duration::from_millis(3);
/// For the last snapshot. systemd gives a user's services two minutes to stop.
const LAST_PATIENCE: Duration = Duration::from_secs(45);

/// In the store, which more users may read than its list of targets.
const LAST_FAILURES: &str = "last-backup-failures";

/// Why a target got no last snapshot at the latest unmount, a line for each.
pub fn last_failures(layout: &Layout) -> Vec<String> {
    let text = std::fs::read_to_string(layout.file(LAST_FAILURES));
    text.unwrap_or_default().lines().map(Into::into).collect()
}

pub struct Backups {
    pub targets: Targets,
    baseline: Arc<BaselineWriter>,
    /// The setting `backup_every`, once threads run that keep to it. They wait on this lock.
    interval: Mutex<Option<Option<Duration>>>,
    wake: Condvar,
    has_ended: AtomicBool,
}

/// What the thread of one target remembers.
struct Timers {
    /// When it first saw a change that the target lacks.
    noticed: Option<Instant>,
    last_contact: Instant,
    last_look: Instant,
    /// How long to wait after the last contact, if that has failed.
    retry: Option<Duration>,
}

#[derive(PartialEq)]
enum Due {
    Snapshot,
    Check,
    /// At the files, for a change that has no record.
    Look,
    NotFor(Duration),
}

impl Backups {
    pub fn new(targets: Targets, baseline: Arc<BaselineWriter>) -> Arc<Self> {
        Arc::new(Self {
            targets,
            baseline,
            interval: None.into(),
            wake: Condvar::new(),
            has_ended: false.into(),
        })
    }

    /// Keeps the targets current from now on. Calling it again changes the interval.
    pub fn keep_current(self: &Arc<Self>, interval: Option<Duration>) {
        if self.interval.lock().replace(interval).is_none() {
            self.targets
                .all()
                .into_iter()
                .for_each(|target| self.watch(target));
        }
        self.wake_all();
    }

    pub fn wake_all(&self) {
        let _waiters_sleep = self.interval.lock();
        self.wake.notify_all();
    }

    fn watch(self: &Arc<Self>, target: Arc<BackupTarget>) {
        let backups = self.clone();
        let spawned = std::thread::Builder::new()
            .name("backup".into())
            .spawn(move || backups.follow(&target));
        _ = spawned.inspect_err(|err| tracing::error!(%err, "cannot start a thread"));
    }

    pub fn add(self: &Arc<Self>, target: Destination, is_new: bool, user: User) -> Result<()> {
        let new = self.targets.add(target, is_new, user)?;
        if let Some(new) = new.filter(|_| self.interval.lock().is_some()) {
            self.watch(new);
        }
        self.wake_all();
        Ok(())
    }

    pub fn remove(&self, place: &OsStr) -> Result<()> {
        self.targets.remove(place).inspect(|()| self.wake_all())
    }

    /// Has each target that is behind catch up soon, in the background.
    pub fn hasten(&self) {
        for target in self.targets.all() {
            target.is_wanted.store(true, SeqCst);
        }
        self.wake_all();
    }

    /// What the baseline can tell of unseen changes belongs into the history that a snapshot has.
    pub fn settle_history(&self) {
        if self.baseline.needs(CatchUp::Rechecked) {
            _ = self
                .baseline
                .catch_up(CatchUp::Rechecked, Some(LAST_PATIENCE))
                .map(drop);
        }
    }

    fn due(&self, target: &BackupTarget, setting: Option<Duration>, timers: &mut Timers) -> Due {
        let (latest, quiet) = (target.latest(), timers.last_contact.elapsed());
        let files = latest
            .as_ref()
            .map_or(0, |it| it.files.min(u32::MAX.into()) as u32);
        let rest = if setting.is_some() {
            Duration::ZERO
        } else {
            REST_PER_FILE * files
        };
        // The rest of the interval is for noticing the change, and for the upload.
        let delay = rest.max(setting.unwrap_or(USUAL_INTERVAL) * 7 / 10);
        let is_behind = self.targets.is_behind(target);
        timers.noticed = is_behind.then(|| timers.noticed.unwrap_or_else(Instant::now));
        let is_wanted = target.is_wanted.fetch_and(is_behind, SeqCst) && is_behind;
        let is_incomplete = latest.as_ref().is_some_and(|it| it.is_incomplete());
        let has_failed = target.record.lock().findings.failure.is_some();
        match timers.retry {
            _ if is_wanted && quiet >= rest / 3 => Due::Snapshot,
            Some(retry) if quiet < retry => Due::NotFor(FIRST_RETRY.min(retry - quiet)),
            _ if is_behind && (has_failed || latest.is_none_or(|it| it.has_old_format())) => {
                Due::Snapshot
            }
            _ if timers.noticed.is_some_and(|at| at.elapsed() >= delay) => Due::Snapshot,
            // A mode may have been put right, or a disk unmounted, without a record.
            _ if is_incomplete && quiet >= BETWEEN_CHECKS.max(delay) => Due::Snapshot,
            _ if !is_behind && (has_failed || (!is_incomplete && quiet >= BETWEEN_CHECKS)) => {
                Due::Check
            }
            _ if !is_behind && self.targets.is_exposed() && timers.last_look.elapsed() >= delay => {
                Due::Look
            }
            _ => Due::NotFor((setting.unwrap_or(USUAL_INTERVAL) / 10).min(BETWEEN_CHECKS)),
        }
    }

    fn follow(&self, target: &BackupTarget) {
        let mut timers = Timers {
            noticed: None,
            last_contact: Instant::now(),
            last_look: Instant::now(),
            retry: None,
        };
        while !target.is_removed.load(SeqCst) && !self.has_ended.load(SeqCst) {
            let mut guard = self.interval.lock();
            let (setting, before) = (guard.flatten(), target.latest());
            let due = self.due(target, setting, &mut timers);
            if let Due::NotFor(time) = due {
                self.wake
                    .wait_for(&mut guard, time.max(Duration::from_millis(100)));
                continue;
            }
            drop(guard);
            if due == Due::Look {
                self.targets.look_for_unseen_change(target);
                timers.last_look = Instant::now();
                continue;
            }
            target.is_wanted.store(false, SeqCst);
            let helper = &mut target.helper.lock();
            let done = match due {
                // A run by hand has come first.
                _ if target.latest() != before => Ok(()),
                Due::Snapshot => {
                    self.settle_history();
                    let made = self.targets.back_up(target, helper);
                    made.map(|_| self.targets.expire(target, helper))
                }
                _ => self.targets.check(target, helper),
            };
            let longest = setting.unwrap_or(USUAL_INTERVAL).max(FIRST_RETRY);
            let retry = done.err().map(|err| {
                tracing::error!(%err, "a backup failed and will be tried again");
                timers
                    .retry
                    .map_or(FIRST_RETRY, |last| (last * 2).min(longest))
            });
            timers = Timers {
                noticed: None,
                last_contact: Instant::now(),
                last_look: Instant::now(),
                retry,
            };
        }
        target
            .helper
            .lock()
            .take_if(|_| target.is_removed.load(SeqCst));
    }

    /// Gives each target that is behind a last snapshot, or notes why not. Call it once capture has ended.
    pub fn finish(self: &Arc<Self>, layout: &Layout) {
        self.has_ended.store(true, SeqCst);
        let deadline = Instant::now() + LAST_PATIENCE;
        let start = |target: Arc<BackupTarget>| {
            let (backups, own, (end, ended)) =
                (self.clone(), target.clone(), crossbeam_channel::bounded(1));
            _ = std::thread::Builder::new().spawn(move || {
                let targets = &backups.targets;
                targets.look_for_unseen_change(&own);
                // A check or a drill may hold the helper for long, and a current target needs none.
                let helper = targets.is_behind(&own).then(|| own.helper.lock());
                let helper = helper.filter(|_| targets.is_behind(&own));
                let made = helper.map(|mut helper| targets.back_up(&own, &mut helper));
                _ = end.send(made.transpose());
            });
            (target, ended)
        };
        let started = Vec::from_iter(self.targets.all().into_iter().map(start));
        self.targets.pass_over_closing();
        let mut failures = String::new();
        for (target, ended) in started {
            let cause = match ended.recv_deadline(deadline) {
                Ok(Ok(_)) => continue,
                Ok(Err(err)) => err.to_string(),
                Err(_) => format!("it took more than {} seconds", LAST_PATIENCE.as_secs()),
            };
            let failure = format!("no last snapshot was made before the unmount: {cause}");
            let line = format!("{}: {failure}\n", crate::sys::escape(target.place()));
            tracing::error!("{}", line.trim_end());
            failures += &line;
            _ = self
                .targets
                .update(&target, |it| it.findings.failure = Some(failure));
        }
        _ = match &*failures {
            "" => std::fs::remove_file(layout.file(LAST_FAILURES)),
            lines => layout.publish(LAST_FAILURES, lines.as_bytes()),
        };
    }
}
