//! The targets of one store, and when each gets its next snapshot.

use std::ffi::{OsStr, OsString};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::helper::{HelperReply, HelperTask, Order};
use super::{BackupError, Destination, DrillResult, Snapshot};
use crate::baseline::{BaselineWriter, CatchUp};
use crate::error::{Context, Error, Result};
use crate::store::{Seq, Store};
use crate::sys::thread::User;
use crate::sys::{self, Timestamp};
use crate::wire::{self, Answer};

const FILE: &str = "backups";
const DAY: Duration = Duration::from_secs(86_400);
const USUAL_INTERVAL: Duration = Duration::from_secs(300);
const FIRST_RETRY: Duration = Duration::from_secs(5);

/// Makes the command line of a helper process.
pub type Launcher = fn() -> Command;

/// What the store's file has of a target.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct TargetRecord {
    target: Destination,
    /// Whoever added it. The helper has their rights.
    user: (u32, u32),
    #[serde(default)]
    session_groups: Vec<u32>,
    history: String,
    /// The latest snapshot, and the position in history that it has reached.
    last: Option<(Snapshot, Seq)>,
    expired_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BackupState {
    pub place: OsString,
    pub last: Option<Snapshot>,
    /// The time of the oldest change that it lacks.
    pub behind_since: Option<Timestamp>,
    pub is_running: bool,
    pub failure: Option<String>,
}

struct HelperProcess {
    child: Child,
    user: User,
}

/// A destination, with how far it has got.
struct BackupTarget {
    record: Mutex<TargetRecord>,
    /// Held for a whole task.
    helper: Mutex<Option<HelperProcess>>,
    failure: Mutex<Option<String>>,
    is_wanted: AtomicBool,
    is_removed: AtomicBool,
}

pub struct Backups {
    store: Arc<Store>,
    baseline: Arc<BaselineWriter>,
    launcher: Launcher,
    targets: Mutex<Vec<Arc<BackupTarget>>>,
    /// The interval, once threads run that keep to it. They wait on this lock.
    interval: Mutex<Option<Duration>>,
    wake: Condvar,
}

impl BackupTarget {
    fn of(record: TargetRecord) -> Arc<Self> {
        Arc::new(Self {
            record: record.into(),
            helper: None.into(),
            failure: None.into(),
            is_wanted: false.into(),
            is_removed: false.into(),
        })
    }

    fn latest(&self) -> Option<Snapshot> {
        Some(self.record.lock().last.clone()?.0)
    }

    /// How far into history its latest snapshot reaches.
    fn reached(&self) -> Option<Seq> {
        Some(self.record.lock().last.as_ref()?.1)
    }

    fn place(&self) -> OsString {
        self.record.lock().target.place.clone()
    }
}

impl Backups {
    pub fn load(store: Arc<Store>, baseline: Arc<BaselineWriter>, launcher: Launcher) -> Arc<Self> {
        let read = || -> std::io::Result<Vec<TargetRecord>> {
            let bytes = sys::found(std::fs::read(store.layout.file(FILE)))?;
            Ok(serde_json::from_slice(bytes.as_deref().unwrap_or(b"[]"))?)
        };
        let records = read().unwrap_or_else(|_| {
            let what = "the list of backup targets could not be read; add them again";
            store.report_trouble(what.into());
            Vec::new()
        });
        let targets = records.into_iter().map(BackupTarget::of).collect();
        Arc::new(Self {
            store,
            baseline,
            launcher,
            targets: Mutex::new(targets),
            interval: None.into(),
            wake: Condvar::new(),
        })
    }

    /// It has passwords, and under the system service, others can read the store's directory.
    fn save(&self) -> Result<()> {
        use std::os::unix::fs::OpenOptionsExt;
        let (targets, layout) = (self.targets.lock(), &self.store.layout);
        let records: Vec<TargetRecord> = targets
            .iter()
            .map(|target| target.record.lock().clone())
            .collect();
        if !layout.file(FILE).exists() {
            let made = std::fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(layout.file(FILE));
            made.and_then(|mut file| std::io::Write::write_all(&mut file, b"[]"))
                .context("cannot write to the store")?;
        }
        let bytes = serde_json::to_vec(&records).context("cannot encode the targets")?;
        layout
            .publish(FILE, &bytes)
            .context("cannot write to the store")
    }

    /// Keeps the targets current from now on. Calling it again changes the interval.
    pub fn keep_current(self: &Arc<Self>, interval: Option<Duration>) {
        let interval = interval.unwrap_or(USUAL_INTERVAL);
        if self.interval.lock().replace(interval).is_none() {
            self.all().into_iter().for_each(|target| self.watch(target));
        }
        self.wake.notify_all();
    }

    fn watch(self: &Arc<Self>, target: Arc<BackupTarget>) {
        let backups = self.clone();
        let spawned = std::thread::Builder::new()
            .name("backup".into())
            .spawn(move || backups.follow(&target));
        _ = spawned.inspect_err(|err| tracing::error!(%err, "cannot start a thread"));
    }

    /// Adding one again gives it a new password or new keys.
    pub fn add(self: &Arc<Self>, target: Destination, user: User) -> Result<()> {
        let (user, session_groups) = ((user.uid, user.gid), user.session_groups);
        if let Ok(known) = self.find(&target.place) {
            let mut record = known.record.lock();
            (record.target, record.user, record.session_groups) = (target, user, session_groups);
            known.is_wanted.store(true, SeqCst);
        } else {
            let history =
                blake3::hash(format!("{:?} {}", self.store.layout, Timestamp::now().0).as_bytes())
                    .to_hex()[..16]
                    .to_owned();
            let target = BackupTarget::of(TargetRecord {
                target,
                user,
                session_groups,
                history,
                last: None,
                expired_at: Timestamp::now(),
            });
            self.targets.lock().push(target.clone());
            if self.interval.lock().is_some() {
                self.watch(target);
            }
        }
        self.wake.notify_all();
        self.save()
    }

    fn find(&self, place: &OsStr) -> Result<Arc<BackupTarget>> {
        let found = self
            .all()
            .into_iter()
            .find(|target| target.place() == place);
        let place = place.into();
        Ok(found.ok_or(BackupError::NoSuchTarget { place })?)
    }

    pub fn remove(&self, place: &OsStr) -> Result<()> {
        let target = self.find(place)?;
        self.targets
            .lock()
            .retain(|other| !Arc::ptr_eq(other, &target));
        target.is_removed.store(true, SeqCst);
        self.wake.notify_all();
        self.save()
    }

    /// Has each target that is behind catch up now, in the background.
    pub fn hasten(&self) {
        self.targets
            .lock()
            .iter()
            .for_each(|target| target.is_wanted.store(true, SeqCst));
        let _waiters_sleep = self.interval.lock();
        self.wake.notify_all();
    }

    fn behind_since(&self, target: &BackupTarget) -> Option<Timestamp> {
        let Some((snapshot, seq)) = target.record.lock().last.clone() else {
            return Some(target.record.lock().expired_at);
        };
        (self.store.last_change() > seq)
            .then(|| self.store.first_change_after(seq).unwrap_or(snapshot.time))
    }

    pub fn states(&self) -> Vec<BackupState> {
        let state = |target: &Arc<BackupTarget>| BackupState {
            place: target.place(),
            behind_since: self.behind_since(target),
            last: target.latest(),
            is_running: target.helper.is_locked(),
            failure: target.failure.lock().clone(),
        };
        self.all().iter().map(state).collect()
    }

    fn all(&self) -> Vec<Arc<BackupTarget>> {
        self.targets.lock().clone()
    }

    fn follow(&self, target: &BackupTarget) {
        let (mut not_before, mut delay, mut noticed) =
            (Instant::now(), FIRST_RETRY, None::<Instant>);
        while !target.is_removed.load(SeqCst) {
            let mut guard = self.interval.lock();
            let interval = guard.unwrap_or(USUAL_INTERVAL);
            let last = target.reached();
            noticed = last
                .is_none_or(|seq| self.store.last_change() > seq)
                .then(|| noticed.unwrap_or_else(Instant::now));
            // The rest of the interval is for noticing the change, and for the upload.
            let is_due =
                last.is_none() || noticed.is_some_and(|at| at.elapsed() >= interval * 7 / 10);
            let is_wanted = target.is_wanted.swap(false, SeqCst) && noticed.is_some();
            // The first copy of the tree is made at its own pace.
            let is_ready = self.baseline.is_filled() || !self.baseline.is_on();
            if !(is_ready && (is_wanted || (is_due && Instant::now() >= not_before))) {
                target.is_wanted.fetch_or(is_wanted, SeqCst);
                let soon = if is_due || is_wanted {
                    Duration::from_secs(1)
                } else {
                    interval / 10
                };
                self.wake
                    .wait_for(&mut guard, soon.clamp(Duration::from_millis(100), DAY));
                continue;
            }
            drop(guard);
            let mut helper = target.helper.lock();
            // A run by hand may have come first.
            if target.reached() == last
                && let Err(err) = self.back_up(target, &mut helper, false)
            {
                tracing::error!(%err, "a backup failed and will be tried again");
                not_before = Instant::now() + delay;
                delay = (delay * 2).min(interval.max(FIRST_RETRY));
            } else {
                (delay, noticed) = (FIRST_RETRY, None);
            }
        }
        end(target.helper.lock().take());
    }

    /// Gives the helper a task, and returns its last word. `held` is dropped when it has opened the store.
    fn order<T>(
        &self,
        target: &BackupTarget,
        helper: &mut Option<HelperProcess>,
        task: HelperTask,
        held: T,
    ) -> Result<HelperReply> {
        let record = target.record.lock().clone();
        let user = User {
            session_groups: record.session_groups,
            ..record.user.into()
        };
        let start = || {
            let mut command = (self.launcher)();
            if sys::is_root() && user.uid != 0 {
                user.run(&mut command);
                let variables = record.target.environment.iter().cloned();
                let variables = variables.filter(|(name, _)| !name.starts_with("AWS_"));
                command.env_clear().envs(variables);
            }
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            let (child, user) = (command.current_dir("/").spawn(), user.clone());
            let child = child.context("cannot start the process that makes backups");
            child.map(|child| HelperProcess { child, user })
        };
        // Adding the target again may have changed whose settings and program it is given.
        end(helper.take_if(|it| it.user != user || !matches!(it.child.try_wait(), Ok(None))));
        let running = helper.take().map_or_else(start, Ok)?;
        let (child, mut held) = (&mut helper.insert(running).child, Some(held));
        let order = Order {
            target: record.target,
            store: self.store.layout.dir.clone().into(),
            history: record.history,
            task,
        };
        let mut converse = || {
            wire::send(child.stdin.as_mut()?, &order).ok()?;
            loop {
                match wire::receive::<Answer<HelperReply>>(child.stdout.as_mut()?).ok()? {
                    Ok(HelperReply::Opened) => drop(held.take()),
                    last => return Some(last),
                }
            }
        };
        let Some(answer) = converse() else {
            end(helper.take());
            return Err(BackupError::HelperEnded.into());
        };
        answer.map_err(Error::Refused)
    }

    fn back_up(
        &self,
        target: &BackupTarget,
        helper: &mut Option<HelperProcess>,
        forgets_older: bool,
    ) -> Result<()> {
        let mut back_up = || {
            // After a failure, the cause may be that the parent has been forgotten. restic then finds one itself.
            let parent = target.latest().filter(|_| target.failure.lock().is_none());
            let turn = self.baseline.catch_up(CatchUp::Exact, None)?;
            let HelperReply::Saved(latest, seq) =
                self.order(target, helper, HelperTask::Save { parent }, turn)?
            else {
                return Err(BackupError::HelperEnded.into());
            };
            target.record.lock().last = Some((latest.clone(), seq));
            self.save()?;
            let limits = self.store.limits();
            let task = match () {
                () if forgets_older => HelperTask::ForgetOlder { latest },
                () if target.record.lock().expired_at
                    < Timestamp::now().minus(DAY.min(limits.retain_for)) =>
                {
                    HelperTask::Expire {
                        thin_after: limits.thin_after,
                        history: limits.retain_for,
                    }
                }
                () => return Ok(()),
            };
            self.order(target, helper, task, ())?;
            target.record.lock().expired_at = Timestamp::now();
            self.save()
        };
        let done: Result<()> = back_up();
        *target.failure.lock() = done.as_ref().err().map(ToString::to_string);
        done
    }

    /// Makes a snapshot now, in one target or in all. It tries each, and returns the first failure.
    pub fn run(&self, place: Option<&OsStr>, forgets_older: bool) -> Result<()> {
        let targets = match place {
            Some(place) => vec![self.find(place)?],
            None => self.all(),
        };
        let back_up = |target: &Arc<BackupTarget>| {
            self.back_up(target, &mut target.helper.lock(), forgets_older)
        };
        let first_failure = targets.iter().map(back_up).reduce(Result::and);
        first_failure.ok_or(BackupError::NoTargets)?
    }

    /// Restores from each target's latest snapshot.
    pub fn drill(&self) -> Vec<(OsString, std::result::Result<DrillResult, String>)> {
        let drill = |target: &BackupTarget| {
            let mut helper = target.helper.lock();
            let task = target.latest().map(|latest| HelperTask::Drill { latest });
            match task.map(|task| self.order(target, &mut helper, task, ())) {
                Some(Ok(HelperReply::Drilled(result))) => Ok(result),
                Some(Err(err)) => Err(err.to_string()),
                _ => Err("it has no snapshot yet".into()),
            }
        };
        let all = self.all();
        all.iter()
            .map(|target| (target.place(), drill(target)))
            .collect()
    }
}

/// Its input closes as it is waited for, which ends it.
fn end(helper: Option<HelperProcess>) {
    _ = helper.map(|mut helper| helper.child.wait());
}
