//! The process that talks to one target. It takes orders on standard input, and ends when that does.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::contents::{FILES, HISTORY, SnapshotTree};
use super::history_files::{self, ABOUT, About};
use super::view::{SnapshotView, TTL};
use super::{BackupError, Destination, Restic, Snapshot, retention};
use crate::error::{Context, Error, Result};
use crate::store::Layout;
use crate::store::baseline::Table;
use crate::sys::{self, Timestamp};
use crate::wire::{self, Answer};

const FILES_TRIED: u32 = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Order {
    pub target: Destination,
    pub store: std::ffi::OsString,
    /// The tag that this store's snapshots have.
    pub history: String,
    pub task: HelperTask,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum HelperTask {
    /// It answers `Opened` first.
    Save {
        parent: Option<Snapshot>,
    },
    Expire {
        thin_after: Duration,
        history: Duration,
    },
    /// All snapshots of the workspace but the latest, and every byte that only they had.
    ForgetOlder {
        latest: Snapshot,
    },
    Drill {
        latest: Snapshot,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum HelperReply {
    /// It no longer needs the baseline to hold still.
    Opened,
    Saved(Snapshot, crate::store::Seq),
    Drilled(DrillResult),
    Done,
}

/// What a drill has restored from a backup.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct DrillResult {
    pub files: u64,
    pub bytes: u64,
}

struct Helper {
    view: SnapshotView,
    root: Option<OwnedFd>,
    last_use: Option<Instant>,
    /// A restic that was killed may have left a lock.
    may_be_locked: bool,
}

fn answer(step: Result<HelperReply>) -> Result<()> {
    let answer: Answer<HelperReply> = step.map_err(Error::into_message);
    wire::send(std::io::stdout(), &answer).context("cannot answer the daemon")
}

pub fn serve() -> Result<()> {
    static HAS_ENDED: AtomicBool = AtomicBool::new(false);
    sys::thread::set_name(c"overlay-backup");
    sys::thread::lower_priority();
    let (send, orders) = crossbeam_channel::unbounded::<Order>();
    std::thread::spawn(move || {
        while wire::receive(std::io::stdin()).is_ok_and(|order| send.send(order).is_ok()) {}
        HAS_ENDED.store(true, SeqCst);
    });
    let mut helper = Helper {
        view: SnapshotView::default(),
        root: None,
        last_use: None,
        may_be_locked: true,
    };
    for order in orders {
        let (view, released) = (helper.view.clone(), std::cell::Cell::new(Instant::now()));
        let goes_on = || {
            if released.get().elapsed() > Duration::from_secs(2) {
                view.release_history();
                released.set(Instant::now());
            }
            !HAS_ENDED.load(SeqCst)
        };
        let mut restic = Restic::new(&order.target);
        restic.goes_on = &goes_on;
        let done = helper.carry_out(&order, &restic);
        helper.view.show(None);
        helper.may_be_locked = done.is_err();
        sys::thread::trim_heap();
        answer(done)?;
    }
    Ok(())
}

impl Helper {
    fn carry_out(&mut self, order: &Order, restic: &Restic<'_>) -> Result<HelperReply> {
        let layout = Layout::new(PathBuf::from(&order.store));
        let contents = matches!(order.task, HelperTask::Save { .. }).then(|| {
            SnapshotTree::open(&layout)
                .and_then(|contents| answer(Ok(HelperReply::Opened)).map(|()| contents))
        });
        let contents = contents.transpose()?;
        // A killed restic's lock can arrive late, and would keep old snapshots from being deleted.
        if self.may_be_locked || contents.is_none() {
            restic.run(&["unlock"])?;
        }
        let forget = |snapshots: Vec<&Snapshot>, prune: &[&str]| {
            for some in snapshots.chunks(1000) {
                let mut words = vec!["forget"];
                words.extend(some.iter().map(|snapshot| &*snapshot.id));
                restic.run(&words)?;
            }
            restic.run(prune).map(|_| HelperReply::Done)
        };
        match (&order.task, contents) {
            (HelperTask::Save { parent }, Some(contents)) => {
                let saved = self.save(order, restic, contents, parent.as_ref());
                self.last_use = Some(Instant::now());
                saved
            }
            (
                HelperTask::Expire {
                    thin_after,
                    history,
                },
                _,
            ) => {
                let mut own = restic.snapshots()?;
                own.retain(|it| it.history == order.history);
                let expired = retention::expired(&own, Timestamp::now(), *thin_after, *history);
                if expired.is_empty() {
                    Ok(HelperReply::Done)
                } else {
                    forget(expired, &["prune"])
                }
            }
            (HelperTask::ForgetOlder { latest }, _) => {
                let all = restic.snapshots()?;
                let own = all.iter().rfind(|it| it.history == order.history);
                // Another machine may back up the same path to the same place.
                let is_from_here = |it: &Snapshot| {
                    own.is_some_and(|own| (&own.host, &own.workspace) == (&it.host, &it.workspace))
                };
                let older = all.iter().filter(|it| {
                    (it.history == order.history || is_from_here(it)) && it.time < latest.time
                });
                forget(older.collect(), &["prune", "--max-unused", "0"])
            }
            (HelperTask::Drill { latest }, _) => {
                drill(restic, &layout, latest).map(HelperReply::Drilled)
            }
            (HelperTask::Save { .. }, None) => Err(BackupError::HelperEnded.into()),
        }
    }

    fn save(
        &mut self,
        order: &Order,
        restic: &Restic<'_>,
        mut contents: SnapshotTree,
        parent: Option<&Snapshot>,
    ) -> Result<HelperReply> {
        contents.build()?;
        let workspace = Layout::new(PathBuf::from(&order.store))
            .identity()
            .map(|identity| identity.path)
            .unwrap_or_default();
        let (at, files) = (contents.at, contents.files);
        let mut snapshot = Snapshot {
            id: String::new(),
            time: at.time,
            workspace: Snapshot::name_of_workspace(&workspace),
            history: order.history.clone(),
            host: String::new(),
            files,
        };
        self.last_use
            .iter()
            .for_each(|last| std::thread::sleep(TTL.saturating_sub(last.elapsed())));
        self.view.show(Some(contents));
        let root = self.root.take().map_or_else(|| self.view.mount(), Ok)?;
        // With the fraction, since restic's `latest` goes by this time alone.
        let time = jiff::Timestamp::from_nanosecond(at.time.0.into())
            .unwrap_or_default()
            .strftime("%Y-%m-%d %H:%M:%S%.f")
            .to_string();
        let mut command = restic.command(&["backup", "--json", "--quiet", FILES, HISTORY]);
        command.args(["--tag", &snapshot.tags(), "--time", &time]);
        command.args(parent.iter().flat_map(|parent| ["--parent", &parent.id]));
        // A detached mount has no path, and restic takes the word of `PWD` for where it is.
        command
            .current_dir(sys::fd_path(root.as_fd()))
            .env("PWD", "/proc/self/cwd");
        let output = restic.output(command);
        self.root = Some(root);
        let summary = |line: &[u8]| {
            serde_json::from_slice::<serde_json::Value>(line).ok()?["snapshot_id"]
                .as_str()
                .map(str::to_owned)
        };
        match output {
            Ok(output) => {
                snapshot.id = output
                    .split(|&byte| byte == b'\n')
                    .rev()
                    .find_map(summary)
                    .ok_or(BackupError::HelperEnded)?
            }
            Err(err) => {
                // restic saves a snapshot even if it could not read every file.
                if matches!(err.cause(), Some(BackupError::Incomplete { .. })) {
                    for partial in restic
                        .snapshots()?
                        .iter()
                        .filter(|it| (it.time, &it.history) == (at.time, &order.history))
                    {
                        restic.run(&["forget", &partial.id])?;
                    }
                }
                return Err(err);
            }
        }
        Ok(HelperReply::Saved(snapshot, at.seq))
    }
}

/// Checks the repository's structure, and restores some files. restic checks them against its hashes.
fn drill(restic: &Restic<'_>, layout: &Layout, latest: &Snapshot) -> Result<DrillResult> {
    restic.run(&["check", "--no-lock"])?;
    let about = format!("/{HISTORY}/{ABOUT}");
    let about = restic.run(&["dump", "--no-lock", &latest.id, &about])?;
    let about: About = history_files::decode(&about).ok_or(BackupError::Malformed {
        what: "history".into(),
    })?;
    let sample = Table::snapshot(layout)?
        .map(|table| table.sample(50 * FILES_TRIED))
        .transpose()?
        .unwrap_or_default();
    // Those that are as they were then, in directories that have not moved.
    let unchanged = sample.into_iter().filter(|(path, row)| {
        row.item.meta.is_file() && row.item.seq <= about.at.seq && path.as_path().to_str().is_some()
    });
    let mut tried = DrillResult::default();
    for (path, row) in unchanged.take(FILES_TRIED as usize) {
        let mut command = restic.command(&["dump", "--no-lock", &latest.id]);
        command.arg(PathBuf::from("/").join(FILES).join(path.as_path()));
        let is_same = restic.stream(command, |output| {
            use std::io::{Read, copy, sink};
            let (mut at, mut is_same) = (0, true);
            for piece in row.item.body().into_iter().flat_map(|body| body.pieces()) {
                let mut bytes = Vec::new();
                copy(&mut output.take(piece.offset - at), &mut sink())?;
                output.take(piece.len.into()).read_to_end(&mut bytes)?;
                at = piece.offset + u64::from(piece.len);
                is_same &= crate::store::BlobId::of(&bytes) == piece.blob;
            }
            Ok(at + copy(output, &mut sink())? == row.item.meta.size && is_same)
        })?;
        if !is_same {
            return Err(BackupError::Malformed {
                what: format!("copy of {path}").into(),
            }
            .into());
        }
        tried.files += 1;
        tried.bytes += row.item.meta.size;
    }
    Ok(tried)
}
