//! The targets of one store, and when each gets its next snapshot.

use std::ffi::{OsStr, OsString};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::helper::{Order, Step, Task};
use super::{BackupError, Snapshot, Target, Tried};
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
struct Record {
    target: Target,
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

struct Helper {
    child: Child,
    user: User,
}

struct Copy {
    record: Mutex<Record>,
    /// Held for a whole task.
    helper: Mutex<Option<Helper>>,
    failure: Mutex<Option<String>>,
    is_wanted: AtomicBool,
    is_removed: AtomicBool,
}

pub struct Backups {
    store: Arc<Store>,
    baseline: Arc<BaselineWriter>,
    launcher: Launcher,
    copies: Mutex<Vec<Arc<Copy>>>,
    /// The interval, once threads run that keep to it. They wait on this lock.
    interval: Mutex<Option<Duration>>,
    wake: Condvar,
}

impl Copy {
    fn of(record: Record) -> Arc<Self> {
        Arc::new(Self {
            record: record.into(),
            helper: None.into(),
            failure: None.into(),
            is_wanted: false.into(),
            is_removed: false.into(),
        })
    }

    fn place(&self) -> OsString {
        self.record.lock().target.place.clone()
    }
}

impl Backups {
    pub fn load(store: Arc<Store>, baseline: Arc<BaselineWriter>, launcher: Launcher) -> Arc<Self> {
        let records = sys::found(std::fs::read(store.layout.file(FILE))).and_then(|bytes| {
            Ok(bytes
                .map(|bytes| serde_json::from_slice::<Vec<Record>>(&bytes))
                .transpose()?)
        });
        let records = records.inspect_err(|_| {
            store.report_trouble(
                "the list of backup targets could not be read; add them again".into(),
            )
        });
        let copies = records
            .ok()
            .flatten()
            .unwrap_or_default()
            .into_iter()
            .map(Copy::of)
            .collect();
        Arc::new(Self {
            store,
            baseline,
            launcher,
            copies: Mutex::new(copies),
            interval: None.into(),
            wake: Condvar::new(),
        })
    }

    /// It has passwords, and under the system service, others can read the store's directory.
    fn save(&self) -> Result<()> {
        use std::os::unix::fs::OpenOptionsExt;
        let (copies, layout) = (self.copies.lock(), &self.store.layout);
        let records: Vec<Record> = copies
            .iter()
            .map(|copy| copy.record.lock().clone())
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
        layout
            .publish(
                FILE,
                &serde_json::to_vec(&records).context("cannot encode the targets")?,
            )
            .context("cannot write to the store")
    }

    /// Keeps the targets current from now on. Calling it again changes the interval.
    pub fn keep_current(self: &Arc<Self>, interval: Option<Duration>) {
        if self
            .interval
            .lock()
            .replace(interval.unwrap_or(USUAL_INTERVAL))
            .is_none()
        {
            self.copies
                .lock()
                .iter()
                .for_each(|copy| self.watch(copy.clone()));
        }
        self.wake.notify_all();
    }

    fn watch(self: &Arc<Self>, copy: Arc<Copy>) {
        let backups = self.clone();
        let spawned = std::thread::Builder::new()
            .name("backup".into())
            .spawn(move || backups.follow(&copy));
        _ = spawned.inspect_err(|err| tracing::error!(%err, "cannot start a thread"));
    }

    /// Adding one again gives it a new password or new keys.
    pub fn add(self: &Arc<Self>, target: Target, user: impl Into<User>) -> Result<()> {
        let User {
            uid,
            gid,
            session_groups,
        } = user.into();
        let user = (uid, gid);
        if let Ok(known) = self.find(&target.place) {
            let mut record = known.record.lock();
            (record.target, record.user, record.session_groups) = (target, user, session_groups);
            known.is_wanted.store(true, SeqCst);
        } else {
            let history =
                blake3::hash(format!("{:?} {}", self.store.layout, Timestamp::now().0).as_bytes())
                    .to_hex()[..16]
                    .to_owned();
            let copy = Copy::of(Record {
                target,
                user,
                session_groups,
                history,
                last: None,
                expired_at: Timestamp::now(),
            });
            self.copies.lock().push(copy.clone());
            if self.interval.lock().is_some() {
                self.watch(copy);
            }
        }
        self.wake.notify_all();
        self.save()
    }

    fn find(&self, place: &OsStr) -> Result<Arc<Copy>> {
        let found = self
            .copies
            .lock()
            .iter()
            .find(|copy| copy.place() == place)
            .cloned();
        found.ok_or_else(|| {
            BackupError::NoSuchTarget {
                place: place.into(),
            }
            .into()
        })
    }

    pub fn remove(&self, place: &OsStr) -> Result<()> {
        let copy = self.find(place)?;
        self.copies
            .lock()
            .retain(|other| !Arc::ptr_eq(other, &copy));
        copy.is_removed.store(true, SeqCst);
        self.wake.notify_all();
        self.save()
    }

    /// Has each target that is behind catch up now, in the background.
    pub fn hasten(&self) {
        self.copies
            .lock()
            .iter()
            .for_each(|copy| copy.is_wanted.store(true, SeqCst));
        let _waiters_sleep = self.interval.lock();
        self.wake.notify_all();
    }

    fn behind_since(&self, copy: &Copy) -> Option<Timestamp> {
        let Some((snapshot, seq)) = copy.record.lock().last.clone() else {
            return Some(copy.record.lock().expired_at);
        };
        (self.store.last_change() > seq)
            .then(|| self.store.first_change_after(seq).unwrap_or(snapshot.time))
    }

    pub fn states(&self) -> Vec<BackupState> {
        let state = |copy: &Arc<Copy>| BackupState {
            place: copy.place(),
            behind_since: self.behind_since(copy),
            last: copy
                .record
                .lock()
                .last
                .clone()
                .map(|(snapshot, _)| snapshot),
            is_running: copy.helper.is_locked(),
            failure: copy.failure.lock().clone(),
        };
        self.all().iter().map(state).collect()
    }

    fn all(&self) -> Vec<Arc<Copy>> {
        self.copies.lock().clone()
    }

    fn follow(&self, copy: &Copy) {
        let (mut not_before, mut delay, mut noticed) =
            (Instant::now(), FIRST_RETRY, None::<Instant>);
        while !copy.is_removed.load(SeqCst) {
            let mut guard = self.interval.lock();
            let interval = guard.unwrap_or(USUAL_INTERVAL);
            let last = copy.record.lock().last.as_ref().map(|(_, seq)| *seq);
            noticed = last
                .is_none_or(|seq| self.store.last_change() > seq)
                .then(|| noticed.unwrap_or_else(Instant::now));
            // The rest of the interval is for noticing the change, and for the upload.
            let is_due =
                last.is_none() || noticed.is_some_and(|at| at.elapsed() >= interval * 7 / 10);
            let is_wanted = copy.is_wanted.swap(false, SeqCst) && noticed.is_some();
            // The first copy of the tree is made at its own pace.
            let is_ready = self.baseline.is_filled() || !self.baseline.is_on();
            if !(is_ready && (is_wanted || (is_due && Instant::now() >= not_before))) {
                copy.is_wanted.fetch_or(is_wanted, SeqCst);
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
            let mut helper = copy.helper.lock();
            // A run by hand may have come first.
            if copy.record.lock().last.as_ref().map(|(_, seq)| *seq) == last
                && let Err(err) = self.back_up(copy, &mut helper, false)
            {
                tracing::error!(%err, "a backup failed and will be tried again");
                (not_before, delay) = (
                    Instant::now() + delay,
                    (delay * 2).min(interval.max(FIRST_RETRY)),
                );
            } else {
                (delay, noticed) = (FIRST_RETRY, None);
            }
        }
        end(copy.helper.lock().take());
    }

    /// Gives the helper a task, and returns its last word. `held` is dropped when it has opened the store.
    fn order<T>(
        &self,
        copy: &Copy,
        helper: &mut Option<Helper>,
        task: Task,
        held: T,
    ) -> Result<Step> {
        let Record {
            target,
            user: (uid, gid),
            session_groups,
            history,
            ..
        } = copy.record.lock().clone();
        let user = User {
            uid,
            gid,
            session_groups,
        };
        let start = || {
            let mut command = (self.launcher)();
            if sys::is_root() && uid != 0 {
                user.run(&mut command);
                command.env_clear().envs(
                    target
                        .environment
                        .iter()
                        .filter(|(name, _)| !name.starts_with("AWS_"))
                        .cloned(),
                );
            }
            command
                .current_dir("/")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .map(|child| Helper {
                    child,
                    user: user.clone(),
                })
                .context("cannot start the process that makes backups")
        };
        // Adding the target again may have changed whose settings and program it is given.
        end(helper.take_if(|it| it.user != user || !matches!(it.child.try_wait(), Ok(None))));
        let running = helper.take().map_or_else(start, Ok)?;
        let (child, mut held) = (&mut helper.insert(running).child, Some(held));
        let order = Order {
            target,
            store: self.store.layout.dir.clone().into(),
            history,
            task,
        };
        let answer = child
            .stdin
            .as_mut()
            .zip(child.stdout.as_mut())
            .and_then(|(input, output)| {
                wire::send(input, &order).ok()?;
                loop {
                    match wire::receive::<Answer<Step>>(&mut *output).ok()? {
                        Ok(Step::Opened) => drop(held.take()),
                        last => return Some(last),
                    }
                }
            });
        let answer = answer.ok_or_else(|| {
            end(helper.take());
            BackupError::HelperEnded
        });
        answer?.map_err(Error::Refused)
    }

    fn back_up(&self, copy: &Copy, helper: &mut Option<Helper>, forgets_older: bool) -> Result<()> {
        let mut back_up = || {
            // After a failure, the cause may be that the parent has been forgotten. restic then finds one itself.
            let parent = copy
                .record
                .lock()
                .last
                .clone()
                .filter(|_| copy.failure.lock().is_none())
                .map(|(snapshot, _)| snapshot);
            let turn = self.baseline.catch_up(CatchUp::Exact, None)?;
            let Step::Saved(latest, seq) = self.order(copy, helper, Task::Save { parent }, turn)?
            else {
                return Err(BackupError::HelperEnded.into());
            };
            copy.record.lock().last = Some((latest.clone(), seq));
            self.save()?;
            let limits = self.store.limits();
            let task = match () {
                () if forgets_older => Task::ForgetOlder { latest },
                () if copy.record.lock().expired_at
                    < Timestamp::now().minus(DAY.min(limits.retain_for)) =>
                {
                    Task::Expire {
                        thin_after: limits.thin_after,
                        history: limits.retain_for,
                    }
                }
                () => return Ok(()),
            };
            self.order(copy, helper, task, ())?;
            copy.record.lock().expired_at = Timestamp::now();
            self.save()
        };
        let done: Result<()> = back_up();
        *copy.failure.lock() = done.as_ref().err().map(ToString::to_string);
        done
    }

    /// Makes a snapshot now, in one target or in all. It tries each, and returns the first failure.
    pub fn run(&self, place: Option<&OsStr>, forgets_older: bool) -> Result<()> {
        let copies = place.map_or_else(
            || Ok(self.all()),
            |place| self.find(place).map(|copy| vec![copy]),
        )?;
        let results: Vec<Result<()>> = copies
            .iter()
            .map(|copy| self.back_up(copy, &mut copy.helper.lock(), forgets_older))
            .collect();
        if results.is_empty() {
            Err(BackupError::NoTargets.into())
        } else {
            results.into_iter().collect()
        }
    }

    /// Restores from each target's latest snapshot.
    pub fn drill(&self) -> Vec<(OsString, std::result::Result<Tried, String>)> {
        let drill = |copy: &Arc<Copy>| {
            let mut helper = copy.helper.lock();
            let latest = copy
                .record
                .lock()
                .last
                .clone()
                .map(|(snapshot, _)| snapshot);
            let tried = match latest
                .map(|latest| self.order(copy, &mut helper, Task::Drill { latest }, ()))
            {
                Some(Ok(Step::Tried(tried))) => Ok(tried),
                Some(Err(err)) => Err(err.to_string()),
                _ => Err("it has no snapshot yet".into()),
            };
            (copy.place(), tried)
        };
        self.all().iter().map(drill).collect()
    }
}

/// Its input closes as it is waited for, which ends it.
fn end(helper: Option<Helper>) {
    _ = helper.map(|mut helper| helper.child.wait());
}
