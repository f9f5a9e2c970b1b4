//! The process that talks to one target. Its standard input is a socket, on which it gets the
//! workspace's directory and then its orders. It ends when that closes.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, unbounded};
use parking_lot::Mutex;

use super::complaints::Complaints;
use super::contents::{FILES, HISTORY, SnapshotTree};
use super::orders::{FromHelper, HelperReply, HelperTask, NewSnapshot, Order, ToHelper};
use super::recover::RECOVERED_FROM;
use super::restic::{Ended, read_all};
use super::scope::BackupScope;
use super::snapshots::{Series, Snapshot, into_series, own_machine, series_of};
use super::view::{SharedRefresh, SnapshotView};
use super::{BackupError, Restic, drill, retention};
use crate::error::{Context, Error, Result};
use crate::history::History;
use crate::store::Layout;
use crate::sys::{self, RootDir, Timestamp};
use crate::wire::{self, Answer};

const TALKING: &str = "cannot talk to the daemon";
const MOST_RUNS: usize = 4;
/// So many of the paths that a snapshot lacks are kept for `status`.
const MOST_NAMED: usize = 10_000;

static HAS_ENDED: AtomicBool = AtomicBool::new(false);

struct Helper {
    tree: Option<RootDir>,
    daemon: Arc<Mutex<(UnixStream, Receiver<Answer<Timestamp>>)>>,
    view: Option<SnapshotView>,
}

/// What one order works with.
struct Errand<'a> {
    order: &'a Order,
    restic: Restic<'a>,
    layout: Layout,
    tree: Option<RootDir>,
    refresh: SharedRefresh,
}

pub fn serve() -> Result<()> {
    sys::thread::set_name(c"overlay-backup");
    sys::thread::lower_priority();
    let socket = std::io::stdin().as_fd().try_clone_to_owned();
    let socket = UnixStream::from(socket.context(TALKING)?);
    let tree = sys::socket::receive_fds(&socket).context(TALKING)?.pop();
    let ((to_orders, orders), (to_syncs, syncs)) = (unbounded(), unbounded());
    let input = socket.try_clone().context(TALKING)?;
    std::thread::spawn(move || {
        while let Ok(message) = wire::receive(&input) {
            match message {
                ToHelper::Order(order) => _ = to_orders.send(order),
                ToHelper::Synced(answer) => _ = to_syncs.send(answer),
            }
        }
        HAS_ENDED.store(true, SeqCst);
        drop((to_orders, to_syncs));
        // Time for restic to take its lock out, whatever else this process is stuck in.
        std::thread::sleep(Duration::from_secs(6));
        std::process::exit(0);
    });
    let tree = tree.map(RootDir::new).transpose();
    let mut helper = Helper {
        tree: tree.context("cannot open the workspace")?,
        daemon: Arc::new(Mutex::new((socket, syncs))),
        view: None,
    };
    for order in orders {
        let answer = helper.carry_out(&order).map_err(Error::into_message);
        wire::send(&helper.daemon.lock().0, &FromHelper::Done(answer)).context(TALKING)?;
        helper.view.iter().for_each(SnapshotView::clear_cache);
        sys::thread::trim_heap();
    }
    Ok(())
}

/// That of the snapshot which `restic backup` has saved.
fn saved_id(ended: &Ended<Vec<u8>>) -> Option<String> {
    let id_in = |line: &[u8]| {
        let json = serde_json::from_slice::<serde_json::Value>(line).ok()?;
        json["snapshot_id"].as_str().map(str::to_owned)
    };
    let output = ended.output.as_deref().unwrap_or_default();
    output.split(|&byte| byte == b'\n').rev().find_map(id_in)
}

impl Helper {
    fn carry_out(&mut self, order: &Order) -> Result<HelperReply> {
        let layout = Layout::new(&order.store);
        let tree = (self.tree.clone()).map(|tree| layout.numbered_tree(tree, false));
        let (daemon, store, files) = (self.daemon.clone(), layout.clone(), tree.clone());
        let refresh = move || {
            let (socket, answers) = &*daemon.lock();
            wire::send(socket, &FromHelper::Sync).context(TALKING)?;
            let synced = answers.recv().map_err(|_| BackupError::HelperEnded)?;
            let synced = synced.map_err(Error::Refused)?;
            let open = || History::open(&store, files.as_ref(), synced);
            // A collection may have replaced the index just now.
            open().or_else(|_| open())
        };
        let mut restic = Restic::new(&order.target);
        restic.goes_on = &|_| !HAS_ENDED.load(SeqCst);
        let job = Errand {
            order,
            restic,
            layout,
            tree,
            refresh: Arc::new(refresh),
        };
        match &order.task {
            HelperTask::Save { parent } => self.save(&job, parent.clone()).map(HelperReply::Saved),
            HelperTask::Check { latest } => job.check(latest).map(HelperReply::Has),
            HelperTask::Expire {
                thin_after,
                history,
            } => job.expire(*thin_after, *history),
            HelperTask::ForgetOlder { latest } => job.forget_older(latest),
            HelperTask::Drill {
                latest,
                at,
                reads_all,
            } if job.check(latest)? => {
                let contents = job.contents(Some(*at))?;
                drill::run(&restic, latest, contents, &*job.refresh, *reads_all)
                    .map(HelperReply::Drilled)
            }
            HelperTask::Drill { .. } => Ok(HelperReply::Has(false)),
        }
    }

    /// restic saves a snapshot even if it could not read every file. Each further run reads only those.
    fn save(&mut self, job: &Errand<'_>, mut parent: Option<Snapshot>) -> Result<NewSnapshot> {
        if parent.is_none() {
            parent = series_of(job.restic.snapshots()?, &job.order.history).pop();
        }
        let (mut contents, mut mislabelled) = (job.contents(None)?, Vec::new());
        let saved = loop {
            let saved;
            (saved, contents) = match self.upload(job, contents, &mut parent) {
                Ok(uploaded) => uploaded,
                Err(err) => break Err(err),
            };
            if contents.failures.is_empty() {
                break Ok(saved);
            }
            parent = Some(saved.snapshot.clone());
            mislabelled.push(saved.snapshot);
            let next = match mislabelled.len() {
                // The second run is short, so there is less time for a version to be lost in.
                1 => job.contents(None).map(|later| contents = later),
                MOST_RUNS => Err(BackupError::Unsteady.into()),
                _ => contents.leave_out_failures(),
            };
            if let Err(err) = next {
                break Err(err);
            }
        };
        _ = job
            .restic
            .forget(&mislabelled)
            .inspect_err(|err| tracing::warn!(%err, "a partial snapshot stays"));
        saved
    }

    fn upload(
        &mut self,
        job: &Errand<'_>,
        contents: SnapshotTree,
        parent: &mut Option<Snapshot>,
    ) -> Result<(NewSnapshot, SnapshotTree)> {
        let (at, mut summary) = (contents.manifest.at, contents.summary());
        let workspace = job.layout.identity().map(|identity| identity.path);
        let mut snapshot = Snapshot {
            time: at.time,
            workspace: Snapshot::name_of_workspace(&workspace.unwrap_or_default()),
            history: job.order.history.clone(),
            files: summary.files,
            machine: own_machine(),
            missing: Some(summary.missing.len() as u64),
            is_home: job.layout.is_home(),
            ..Snapshot::default()
        };
        let has_xattrs = contents.has_xattrs();
        let known = self
            .view
            .take()
            .filter(|view| view.has_xattrs || !has_xattrs);
        let view = (self.view).insert(known.map_or_else(|| SnapshotView::mount(has_xattrs), Ok)?);
        view.show(contents, job.refresh.clone());
        let ended = job.back_up(view, &snapshot, parent);
        let (mut contents, ended) = (view.take().ok_or(BackupError::HelperEnded)?, ended?);
        snapshot.id = saved_id(&ended).ok_or(BackupError::HelperEnded)?;
        let top = format!("{FILES}/");
        for (path, cause) in Complaints::new(&ended.errors)
            .unread(&top)
            .filter(|_| ended.code != Some(0))
        {
            if let Some(index) = contents.manifest.find(&path) {
                let ino = contents.manifest.items[index].meta.ino;
                contents.failures.entry(ino).or_insert_with(|| cause.into());
            }
        }
        if ended.code != Some(0) && contents.failures.is_empty() && !contents.has_expired {
            return Err(job.restic.failure(&ended).into());
        }
        summary.missing.truncate(MOST_NAMED);
        let (seq, missing) = (at.seq, summary.missing);
        Ok((
            NewSnapshot {
                snapshot,
                seq,
                missing,
            },
            contents,
        ))
    }
}

impl Errand<'_> {
    fn contents(&self, at: Option<crate::store::Instant>) -> Result<SnapshotTree> {
        let scope = BackupScope::new(&self.order.rules, &self.layout)?;
        SnapshotTree::take(&self.layout, self.tree.as_ref(), &scope, at, &*self.refresh)
    }

    /// Returns once restic has saved a snapshot.
    fn back_up(
        &self,
        view: &SnapshotView,
        snapshot: &Snapshot,
        parent: &mut Option<Snapshot>,
    ) -> Result<Ended<Vec<u8>>> {
        let released = std::cell::Cell::new(Instant::now());
        let goes_on = |written| {
            if released.get().elapsed() > Duration::from_secs(2) {
                view.release_history();
                released.set(Instant::now());
            }
            (self.restic.goes_on)(written)
        };
        let mut restic = self.restic;
        restic.goes_on = &goes_on;
        // With the fraction, since restic's `latest` goes by this time alone.
        let time = jiff::Timestamp::from_nanosecond(snapshot.time.0.into()).unwrap_or_default();
        let time = time.strftime("%Y-%m-%d %H:%M:%S%.f").to_string();
        let mut has_unlocked = false;
        loop {
            let mut command = restic.command(&["backup", "--json", "--quiet", FILES, HISTORY]);
            command.args(["--tag", &snapshot.tags(), "--time", &time]);
            // Left to itself, it would take any workspace's snapshot for the parent.
            match &parent {
                Some(parent) => command.args(["--parent", &parent.id]),
                None => command.arg("--force"),
            };
            // A detached mount has no path, and restic takes the word of `PWD` for where it is.
            command
                .current_dir(view.path())
                .env("PWD", "/proc/self/cwd");
            let ended = restic.execute(command, read_all)?;
            match restic.failure(&ended) {
                // It may find a parent in its cache that has been pruned since.
                _ if ended.code == Some(3)
                    && parent.is_some()
                    && Complaints::new(&ended.errors).lacks_tree() =>
                {
                    saved_id(&ended)
                        .map(|id| restic.run(&["forget", &id]))
                        .transpose()?;
                    *parent = None;
                }
                _ if matches!(ended.code, Some(0 | 3)) => return Ok(ended),
                // A restic that was killed has left its lock.
                BackupError::Locked { .. } if !std::mem::replace(&mut has_unlocked, true) => {
                    restic.run(&["unlock"])?;
                }
                failure @ BackupError::Restic { .. }
                    if ended.code.is_some() && parent.is_some() =>
                {
                    let mut own = series_of(restic.impatient().snapshots()?, &self.order.history);
                    if own
                        .iter()
                        .any(|it| parent.as_ref().is_some_and(|parent| it.is(parent)))
                    {
                        return Err(failure.into());
                    }
                    *parent = own.pop();
                }
                failure => return Err(failure.into()),
            }
        }
    }

    fn check(&self, latest: &Snapshot) -> Result<bool> {
        let listed = self.restic.impatient().snapshots()?;
        Ok(listed.iter().any(|it| it.is(latest)))
    }

    /// Those of the workspace, and those of others. One that the daemon never heard of may lack more than its tags say.
    fn series(&self) -> Result<(Series, Vec<Series>)> {
        let mut all = self.restic.snapshots()?;
        for snapshot in all.iter_mut().filter(|it| it.history == self.order.history) {
            if snapshot.missing == Some(0)
                && !self
                    .order
                    .whole
                    .iter()
                    .any(|id| snapshot.id.starts_with(id))
            {
                snapshot.missing = Some(1);
            }
        }
        let mut all = into_series(all);
        let own = all
            .iter()
            .position(|series| series.iter().any(|it| it.history == self.order.history));
        Ok((own.map(|own| all.remove(own)).unwrap_or_default(), all))
    }

    fn expire(&self, thin_after: Duration, history: Duration) -> Result<HelperReply> {
        let (own, _) = self.series()?;
        let expired = retention::expired(&own, Timestamp::now(), thin_after, history);
        if !expired.is_empty() {
            self.restic.run(&["unlock"])?;
            self.restic.forget(expired.iter().copied())?;
            self.restic.run(&["prune"])?;
        }
        let left = own.iter().filter(|it| !expired.contains(it));
        Ok(HelperReply::Left(left.map(|it| it.id.clone()).collect()))
    }

    fn forget_older(&self, latest: &Snapshot) -> Result<HelperReply> {
        let (own, others) = self.series()?;
        let older = Vec::from_iter(own.iter().filter(|it| !it.is(latest)));
        let place = (&self.order.target.place).into();
        if latest.is_incomplete() && older.iter().any(|it| it.missing == Some(0)) {
            return Err(BackupError::KeepsWhole { place }.into());
        }
        self.restic.run(&["unlock"])?;
        self.restic.forget(older)?;
        self.restic.run(&["prune", "--max-unused", "0"])?;
        let source = std::fs::read_to_string(self.layout.file(RECOVERED_FROM)).unwrap_or_default();
        match others
            .iter()
            .find(|series| series.iter().any(|it| it.history == source))
        {
            None => Ok(HelperReply::Done),
            Some(series) => {
                let tags = series
                    .iter()
                    .map(|it| format!("--tag history={}", sys::quoted(&it.history)));
                let tags = Vec::from_iter(std::collections::BTreeSet::from_iter(tags)).join(" ");
                let host = (&series[0].host).into();
                Err(BackupError::SourceStays { place, host, tags }.into())
            }
        }
    }
}
