//! The targets of one store, and what can be asked of them.
//!
//! Invariant: a target is current only if its latest snapshot is whole, has every change, and was
//! there when the target was last heard from.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::orders::{DrillResult, HelperReply, HelperTask, Order};
use super::removed::RemovedTargets;
use super::scope::{BackupScope, Patterns, patterns};
use super::snapshots::Snapshot;
use super::target::{BackupTarget, Findings, HelperProcess, Launcher, TargetRecord};
use super::{BackupError, Destination, scan};
use crate::error::{Context, Result};
use crate::recorder::Recorder;
use crate::store::{Instant, Store};
use crate::sys::thread::User;
use crate::sys::{self, Meta, RelPath, Timestamp};

const FILE: &str = "backups";
const DAY: std::time::Duration = std::time::Duration::from_secs(86_400);
const GONE: &str = "the target no longer has the latest snapshot";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BackupState {
    pub place: OsString,
    pub last: Option<Snapshot>,
    /// The time of the oldest change that it lacks.
    pub behind_since: Option<Timestamp>,
    pub is_running: bool,
    pub missing: Vec<(RelPath, String)>,
    pub failure: Option<String>,
    pub has_purged: bool,
}

pub struct Targets {
    recorder: Arc<Recorder>,
    /// If not, the workspace has been deleted.
    has_tree: bool,
    is_mounted: bool,
    launcher: Launcher,
    /// How many there have been.
    purges: AtomicU64,
    /// Held while the list of removed targets is read and written.
    removals: Mutex<()>,
    all: Mutex<Vec<Arc<BackupTarget>>>,
}

impl Targets {
    pub fn load(
        recorder: Arc<Recorder>,
        has_tree: bool,
        is_mounted: bool,
        launcher: Launcher,
    ) -> Self {
        let store = &recorder.store;
        let read = || -> std::io::Result<Vec<TargetRecord>> {
            let bytes = sys::found(std::fs::read(store.layout.file(FILE)))?;
            Ok(serde_json::from_slice(bytes.as_deref().unwrap_or(b"[]"))?)
        };
        let records = read().unwrap_or_else(|_| {
            let what = "the list of backup targets could not be read; add them again";
            store.report_trouble(what.into());
            Vec::new()
        });
        let all = records.into_iter().map(|it| BackupTarget::of(it).into());
        Self {
            all: Mutex::new(all.collect()),
            recorder,
            has_tree,
            is_mounted,
            launcher,
            purges: 0.into(),
            removals: ().into(),
        }
    }

    fn store(&self) -> &Store {
        &self.recorder.store
    }

    fn rules(&self) -> Patterns {
        patterns(&self.recorder.coverage.rules())
    }

    /// Whether changes can go unseen at the moment.
    pub(super) fn is_exposed(&self) -> bool {
        self.recorder.coverage.gaps.is_exposed()
    }

    pub(super) fn all(&self) -> Vec<Arc<BackupTarget>> {
        self.all.lock().clone()
    }

    fn find(&self, place: &OsStr) -> Result<Arc<BackupTarget>> {
        let found = self.all().into_iter().find(|it| it.place() == place);
        let place = place.into();
        Ok(found.ok_or(BackupError::NoSuchTarget { place })?)
    }

    /// It has passwords, and under the system service, others can read the store's directory.
    fn save(&self) -> Result<()> {
        use std::os::unix::fs::OpenOptionsExt;
        let (targets, layout) = (self.all.lock(), &self.store().layout);
        let records = Vec::from_iter(targets.iter().map(|it| it.record.lock().clone()));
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
        let written = self.store().with_reserve(|| layout.publish(FILE, &bytes));
        written.context("cannot write to the store")
    }

    pub(super) fn update(
        &self,
        target: &BackupTarget,
        edit: impl FnOnce(&mut TargetRecord),
    ) -> Result<()> {
        edit(&mut target.record.lock());
        self.save()
    }

    /// Adding one again gives it a new password or new keys. It may be another disk by now, so it
    /// needs a new snapshot. Damage that was found there stands, unless the repository `is_new`.
    /// Returns the target if it is new.
    pub(super) fn add(
        &self,
        target: Destination,
        is_new: bool,
        user: User,
    ) -> Result<Option<Arc<BackupTarget>>> {
        let seed = format!("{:?} {}", self.store().layout, Timestamp::now().0);
        let mut record = TargetRecord {
            user: (user.uid, user.gid),
            session_groups: user.session_groups,
            history: blake3::hash(seed.as_bytes()).to_hex()[..16].to_owned(),
            last: None,
            expired_at: Timestamp::now(),
            findings: Findings::default(),
            target,
        };
        if let Ok(known) = self.find(&record.target.place) {
            known.is_wanted.store(true, SeqCst);
            let replace = |old: &mut TargetRecord| {
                record.history = std::mem::take(&mut old.history);
                record.findings.has_purged = old.findings.has_purged;
                record.findings.damage = old.findings.damage.take().filter(|_| !is_new);
                record.findings.whole = std::mem::take(&mut old.findings.whole);
                *old = record;
            };
            return self.update(&known, replace).map(|()| None);
        }
        let _turn = self.removals.lock();
        let removed = RemovedTargets::load(self.store())?;
        if let Some(old) = removed.find(&record.target.place).filter(|_| !is_new) {
            record.findings.has_purged = old.has_purged;
            record.findings.damage = old.damage.clone();
        }
        let new = Arc::new(BackupTarget::of(record));
        self.all.lock().push(new.clone());
        self.save()?;
        removed.forget(&new.place()).map(|()| Some(new))
    }

    pub(super) fn remove(&self, place: &OsStr) -> Result<()> {
        let (target, _turn) = (self.find(place)?, self.removals.lock());
        let record = target.record.lock().clone();
        RemovedTargets::load(self.store())?.add(record)?;
        self.all.lock().retain(|other| !Arc::ptr_eq(other, &target));
        target.is_removed.store(true, SeqCst);
        self.save()
    }

    /// Whether history or the rules have moved on since its latest snapshot.
    pub(super) fn is_behind(&self, target: &BackupTarget) -> bool {
        let (rules, record) = (self.rules(), target.record.lock());
        record.last.as_ref().is_none_or(|(snapshot, seq)| {
            self.store().last_change() > *seq
                || snapshot.has_old_format()
                || record.findings.unseen_change.is_some()
                || record.findings.rules != rules
        })
    }

    /// A store that is opened again takes its last entry for a change. Call this once capture has ended.
    pub(super) fn pass_over_closing(&self) {
        let last = self.store().next_seq().previous();
        for target in self.all().iter().filter(|it| !self.is_behind(it)) {
            _ = self.update(target, |it| {
                it.last.iter_mut().for_each(|(_, seq)| *seq = last)
            });
        }
    }

    /// With nothing mounted, or a process beneath the mount, only a look at the files tells of a change.
    /// Otherwise that holds only for a file with another name, which may lie outside the tree.
    fn unrecorded_change_after(&self, time: Timestamp) -> Option<Timestamp> {
        let scope = BackupScope::new(&self.rules(), &self.store().layout).ok()?;
        let is_open = !self.is_mounted || self.is_exposed();
        let counts = |meta: &Meta| is_open || meta.has_other_names();
        scan::change_after(&self.recorder.tree, &scope, time, counts)
    }

    /// Has a target count as behind if a change that passed the mount by has made it so.
    pub(super) fn look_for_unseen_change(&self, target: &BackupTarget) {
        let latest = target
            .latest()
            .filter(|_| self.is_mounted && !self.is_behind(target));
        if let Some(found) = latest.and_then(|it| self.unrecorded_change_after(it.time)) {
            _ = self.update(target, |it| it.findings.unseen_change = Some(found));
        }
    }

    pub fn states(&self) -> Vec<BackupState> {
        let state = |target: &Arc<BackupTarget>| {
            let (is_behind, record) = (self.is_behind(target), target.record.lock().clone());
            let behind_since = match &record.last {
                _ if record.findings.unseen_change.is_some() => record.findings.unseen_change,
                None => Some(record.expired_at),
                Some((it, seq)) if is_behind => {
                    self.store().first_change_after(*seq).or(Some(it.time))
                }
                Some((it, _)) if self.has_tree && !self.is_mounted => {
                    self.unrecorded_change_after(it.time)
                }
                Some(_) => None,
            };
            BackupState {
                place: record.target.place,
                last: record.last.map(|(snapshot, _)| snapshot),
                behind_since,
                is_running: target.helper.is_locked(),
                missing: record.findings.missing,
                failure: record.findings.failure.or(record.findings.damage),
                has_purged: record.findings.has_purged,
            }
        };
        self.all().iter().map(state).collect()
    }

    fn order(
        &self,
        target: &BackupTarget,
        helper: &mut Option<HelperProcess>,
        rules: Patterns,
        task: HelperTask,
    ) -> Result<HelperReply> {
        let record = target.record.lock().clone();
        helper.take_if(|it| !it.serves(&record));
        let start = || {
            let tree = self.has_tree.then_some(&self.recorder.tree);
            HelperProcess::start(self.launcher, &record, tree)
        };
        let running = helper.take().map_or_else(start, Ok)?;
        let order = Order {
            target: record.target,
            store: self.store().layout.dir.clone().into(),
            history: record.history,
            whole: record.findings.whole,
            rules,
            task,
        };
        helper.insert(running).order(order, self.store())
    }

    /// Notes why `done` has failed, if it has.
    fn noted<T>(&self, target: &BackupTarget, done: Result<T>) -> Result<T> {
        done.inspect_err(|err| {
            _ = self.update(target, |it| it.findings.failure = Some(err.to_string()))
        })
    }

    pub(super) fn back_up(
        &self,
        target: &BackupTarget,
        helper: &mut Option<HelperProcess>,
    ) -> Result<Snapshot> {
        let (rules, parent) = (self.rules(), target.latest());
        let task = HelperTask::Save { parent };
        let reply = self.order(target, helper, rules.clone(), task);
        let HelperReply::Saved(saved) = self.noted(target, reply)? else {
            return Err(BackupError::HelperEnded.into());
        };
        let keep = |record: &mut TargetRecord| {
            record.last = Some((saved.snapshot.clone(), saved.seq));
            let findings = &mut record.findings;
            findings
                .whole
                .extend(saved.missing.is_empty().then(|| saved.snapshot.id.clone()));
            findings.unseen_change = None;
            (findings.rules, findings.missing, findings.failure) = (rules, saved.missing, None);
        };
        self.update(target, keep).map(|()| saved.snapshot)
    }

    /// Once a day. A failure is no fault of the latest snapshot's.
    pub(super) fn expire(&self, target: &BackupTarget, helper: &mut Option<HelperProcess>) {
        let limits = self.store().limits();
        if target.record.lock().expired_at >= Timestamp::now().minus(DAY.min(limits.retain_for)) {
            return;
        }
        let task = HelperTask::Expire {
            thin_after: limits.thin_after,
            history: limits.retain_for,
        };
        let done = self
            .order(target, helper, Patterns::new(), task)
            .and_then(|reply| {
                self.update(target, |record| {
                    record.expired_at = Timestamp::now();
                    if let HelperReply::Left(left) = reply {
                        (record.findings.whole)
                            .retain(|id| left.iter().any(|it| it.starts_with(id)));
                    }
                })
            });
        if let Err(err) = done {
            self.store()
                .report_trouble(format!("old snapshots could not be deleted: {err}"));
        }
    }

    /// Takes in what the target has said of its latest snapshot.
    fn note_presence(&self, target: &BackupTarget, is_there: bool) -> Result<()> {
        let is_behind = self.is_behind(target);
        if is_there && (is_behind || target.record.lock().findings.failure.is_none()) {
            return Ok(());
        }
        self.update(target, |record| {
            record.last.take_if(|_| !is_there);
            record.findings.failure = (!is_there).then(|| GONE.into());
        })
    }

    /// Asks the target whether it has the latest snapshot.
    pub(super) fn check(
        &self,
        target: &BackupTarget,
        helper: &mut Option<HelperProcess>,
    ) -> Result<()> {
        let Some(latest) = target.latest() else {
            return Ok(());
        };
        let reply = self.order(
            target,
            helper,
            Patterns::new(),
            HelperTask::Check { latest },
        );
        let is_there = matches!(self.noted(target, reply)?, HelperReply::Has(true));
        self.note_presence(target, is_there)
    }

    /// The same for each target that is not busy. The states tell of failures.
    pub fn check_all(&self) {
        for target in self.all() {
            self.look_for_unseen_change(&target);
            _ = (target.helper.try_lock()).map(|mut helper| self.check(&target, &mut helper));
        }
    }

    /// Makes a snapshot now, in one target or in all. It tries each, and returns the first failure.
    /// `forgets_for` is the user who wants all older ones deleted.
    pub fn run(&self, place: Option<&OsStr>, forgets_for: Option<u32>) -> Result<()> {
        let targets = match place {
            Some(place) => vec![self.find(place)?],
            None => self.all(),
        };
        let back_up = |target: &Arc<BackupTarget>| {
            let helper = &mut target.helper.lock();
            // The helper has the rights of whoever added it.
            if forgets_for.is_some_and(|uid| ![0, target.record.lock().user.0].contains(&uid)) {
                return Err(BackupError::AnothersTarget {
                    place: target.place().into(),
                }
                .into());
            }
            let purges = self.purges.load(SeqCst);
            let latest = self.back_up(target, helper)?;
            if forgets_for.is_none() {
                self.expire(target, helper);
                return Ok(());
            }
            self.order(
                target,
                helper,
                Patterns::new(),
                HelperTask::ForgetOlder { latest },
            )?;
            self.update(target, |it| {
                it.findings.has_purged &= self.purges.load(SeqCst) != purges
            })
        };
        let first_failure = targets.iter().map(back_up).reduce(Result::and);
        first_failure.ok_or(BackupError::NoTargets)?
    }

    /// Call after a purge. Nothing that it erased was there before `since`. Returns the removed
    /// targets that may have it.
    pub fn note_purge(&self, since: Timestamp) -> Result<Vec<OsString>> {
        let _turn = self.removals.lock();
        self.purges.fetch_add(1, SeqCst);
        self.all().iter().try_for_each(|target| {
            let may_have_it =
                target.helper.is_locked() || target.latest().is_none_or(|it| it.time >= since);
            self.update(target, |it| it.findings.has_purged |= may_have_it)
        })?;
        RemovedTargets::load(self.store())?.note_purge(since)
    }

    /// Compares each target's latest snapshot with the workspace as it was then.
    pub fn drill(&self) -> Vec<(OsString, std::result::Result<DrillResult, String>)> {
        let all = self.all();
        let drill = |target| {
            self.drill_one(target)
                .unwrap_or_else(|err| Err(err.to_string()))
        };
        all.iter().map(|it| (it.place(), drill(&**it))).collect()
    }

    fn drill_one(&self, target: &BackupTarget) -> Result<std::result::Result<DrillResult, String>> {
        let helper = &mut target.helper.lock();
        let record = target.record.lock().clone();
        let (latest, seq) = match record.last {
            Some((it, _)) if it.has_old_format() => {
                return Ok(Err("its latest snapshot is from an earlier release".into()));
            }
            Some(last) => last,
            None => {
                return Ok(Err(record
                    .findings
                    .failure
                    .unwrap_or("it has no snapshot yet".into())));
            }
        };
        let (lacks, at) = (
            latest.missing.unwrap_or_default(),
            Instant {
                seq,
                time: latest.time,
            },
        );
        let reply = self.order(
            target,
            helper,
            record.findings.rules,
            HelperTask::Drill {
                latest,
                at,
                reads_all: record.findings.damage.is_some(),
            },
        );
        let HelperReply::Drilled(verdict) = self.noted(target, reply)? else {
            return self.note_presence(target, false).map(|()| Err(GONE.into()));
        };
        self.update(target, |it| it.findings.damage = verdict.clone().err())?;
        self.note_presence(target, true)?;
        Ok(match record.findings.missing.first() {
            Some((path, _)) if verdict.is_ok() => Err(format!(
                "the snapshot is incomplete: it lacks {lacks} of the workspace's paths, such as {path}"
            )),
            _ => verdict,
        })
    }
}
