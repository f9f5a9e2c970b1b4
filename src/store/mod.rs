//! The store: journal, indexer, index, blobs, retention and verification.
//!
//! Invariant: once `begin` has returned, what the record saves survives the death of this
//! process. `docs/store.md` has the format and the argument.

mod archive;
mod background;
pub mod baseline;
mod baseline_upkeep;
mod codec;
pub mod days;
mod deletions;
mod entry;
mod error;
mod forecast;
mod format1;
mod frame;
mod generation;
mod held;
mod import;
mod index;
mod ingest;
mod journal;
pub mod layout;
mod lease;
mod maintenance;
pub mod owner;
mod packs;
mod policy;
mod project;
mod prune;
mod purge;
mod query;
mod quota;
mod reserve;
mod retention;
mod rewrite;
mod segment;
mod settle;
mod subtree;
mod thin;
mod timeline;
mod verify;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crossbeam_channel::Receiver;
use parking_lot::{Mutex, RwLock};

use archive::{Archive, SpacePolicy};
pub use codec::in_message;
pub use deletions::{LARGE_DELETION, Uncounted};
pub use entry::*;
pub use error::StoreError;
pub use forecast::Forecast;
pub use generation::is_damage;
pub use held::{Held, INLINE_BYTES, for_each_block};
pub use import::Import;
pub use index::{EntryKind, Index, PathId};
use journal::Journal;
pub use journal::Outcome;
pub use layout::{Identity, Layout};
pub use lease::Lease;
pub use owner::Owner;
pub use packs::{BlobFault, BlobReader};
pub use policy::{Limits, Policy, SharedPathTest};
pub use project::{Counter, ProjectLink};
pub use purge::Purged;
pub use query::StepSpan;
pub use quota::{Need, Room};
use reserve::Spender;
pub use verify::{Part, Verdict};

use crate::error::{Context, Error, Result, describe};
use crate::sys::lock_order::{Rank, Ranked};
use crate::sys::{self, RootDir, Timestamp};

/// A store opened for writing. The caller holds its lock.
pub struct Store {
    pub layout: Layout,
    pub held: Held,
    /// Set if the workspace's owner, who may read the store, has fewer rights than this process.
    pub owner: Option<Owner>,
    pub opened: Timestamp,
    /// The store's own directory. If that is erased, another store may come to have its path.
    dir: File,
    pub journal: Journal,
    baseline: baseline_upkeep::Baseline,
    changes: Receiver<()>,
    /// `None` after an error, until the next use opens it again from what is on disk.
    archive: Ranked<Mutex<Option<Archive>>>,
    /// Held while history is written again, and taken before `archive`. Only a change that waits for room needs it.
    maintenance: Ranked<Mutex<()>>,
    policy: RwLock<Policy>,
    quota: quota::Quota,
    /// A rewind is reading history, so none may go.
    pinned: AtomicBool,
    trouble: Mutex<Option<(Timestamp, String)>>,
    refusals: AtomicU64,
}

impl Store {
    /// Opens the store and recovers from a crash, asking `tree` what became of interrupted changes.
    /// Bytes saved up to `discard_up_to` are dropped instead of indexed.
    pub fn open(
        layout: &Layout,
        tree: Option<&RootDir>,
        policy: Policy,
        discard_up_to: Option<Timestamp>,
    ) -> Result<Self> {
        let floor = policy.limits.floor;
        let space = SpacePolicy {
            floor,
            discard_up_to,
        };
        let (archive, held) =
            Spender::of_all(layout).retry(is_full, || recover(layout, tree, space))?;
        settle::note_durability(layout, policy.strict);
        let (wake, changes) = crossbeam_channel::bounded(1);
        let journal = Journal::new(layout, archive.generation.progress.last, wake)
            .context("cannot open the journal")?;
        let baseline = baseline_upkeep::Baseline::new(layout, archive.generation.progress.last.seq);
        let store = Self {
            layout: layout.clone(),
            dir: File::open(&layout.dir).context("cannot open the store")?,
            held,
            owner: tree.and_then(Owner::of),
            opened: Timestamp::now(),
            journal,
            changes,
            baseline,
            archive: Ranked::new(Rank::Archive, Mutex::new(Some(archive))),
            policy: RwLock::new(policy),
            maintenance: Ranked::new(Rank::Maintenance, Mutex::default()),
            quota: quota::Quota::default(),
            pinned: false.into(),
            trouble: None.into(),
            refusals: 0.into(),
        };
        store.read(|index| store.count_deletions(index))?;
        let last = store.read(|index| index.last_of_kind(EntryKind::Capture, Seq::END))?;
        if last.is_some_and(|entry| entry.event == Event::Opened) {
            let at = store.read(Index::progress)?.last.time;
            // What changed in the gap is put after this record, and no earlier than its time.
            let closed = [Event::Closed { at, crashed: true }];
            let written = store.with_reserve(|| store.journal.backdate(&closed));
            written.context("cannot write the journal")?;
            store.drain()?;
        }
        Ok(store)
    }

    /// Records that capture begins, after a gap if it ever ran before.
    pub fn open_session(&self) -> Result<()> {
        self.layout.forget_refusals();
        self.refill_reserve();
        let now = Timestamp::now();
        let last = self.read(|index| index.last_of_kind(EntryKind::Capture, Seq::END))?;
        let start = self.read(Index::base)?.start;
        let (from, cause) = match last.map(|entry| entry.event) {
            Some(Event::Closed { at, crashed }) => (at, GapCause::of_closing(crashed)),
            _ => (start.time, GapCause::Unmounted),
        };
        // Opening a new store takes a moment, which is not worth calling a gap.
        let is_gap = from != start.time || now > from.plus(10 * sys::clock::SECOND);
        let gap = is_gap.then_some(Event::Gap(Gap::new(from..now, cause)));
        let events: Vec<Event> = gap.into_iter().chain([Event::Opened]).collect();
        self.note(&events)
            .and_then(|_| self.sync())
            .context("cannot write the journal")?;
        sys::clock::wait_for_file_clock(now);
        Ok(())
    }

    /// Records that capture ended at `at`, and indexes everything.
    pub fn close_session(&self, at: Timestamp) -> Result<()> {
        self.note(&[Event::Closed { at, crashed: false }])
            .context("cannot write the journal")?;
        self.drain().inspect_err(|_| _ = self.sync())?;
        sys::clock::wait_for_file_clock(at);
        self.with_archive(Archive::rest)
    }

    pub fn limits(&self) -> Limits {
        self.policy.read().limits
    }

    pub fn is_strict(&self) -> bool {
        self.policy.read().strict
    }

    pub fn set_policy(&self, policy: Policy) {
        let strict = policy.strict;
        let has_more_room = policy.limits.quota > self.limits().quota;
        *self.policy.write() = policy;
        if has_more_room {
            self.layout.forget_refusals();
        }
        settle::note_durability(&self.layout, strict && self.journal.sync().is_ok());
        self.forget_allowance();
    }

    pub fn pin(&self, pinned: bool) {
        self.pinned.store(pinned, Ordering::SeqCst);
        self.forget_allowance();
    }

    fn is_pinned(&self) -> bool {
        self.pinned.load(Ordering::SeqCst)
    }

    /// The last thing that went wrong, for `status`.
    pub fn trouble(&self) -> Option<(Timestamp, String)> {
        self.trouble.lock().clone()
    }

    /// How many changes it has failed to take.
    pub fn refusals(&self) -> u64 {
        self.refusals.load(Ordering::Relaxed)
    }

    pub fn report_trouble(&self, what: String) {
        let now = Timestamp::now();
        let earlier = self.trouble.lock().replace((now, what.clone()));
        // A program that keeps trying must not flood the log.
        if earlier.is_none_or(|(time, _)| now > time.plus(10 * sys::clock::SECOND)) {
            tracing::error!("{what}");
        }
    }

    /// The error for a program whose change could not be saved: ENOSPC, or else EIO.
    pub fn failure(&self, err: io::Error) -> io::Error {
        self.refusals.fetch_add(1, Ordering::Relaxed);
        self.report_trouble(format!(
            "a change was refused, because it could not be saved: {}",
            describe(&err)
        ));
        sys::errno(match err.raw_os_error() {
            Some(sys::ENOSPC | sys::EDQUOT) => sys::ENOSPC,
            _ => sys::EIO,
        })
    }

    /// Saves `range` of a file that is `size` bytes long, for a record that is about to be written.
    pub fn save(&self, file: &File, size: u64, range: Range<u64>) -> io::Result<Saved> {
        if range.end - range.start <= INLINE_BYTES {
            return held::read_inline(file, size, range).map_err(|err| self.failure(err));
        }
        let id = self.held.fresh_id();
        let copied = self.held.copy(id, file, range.clone());
        let (copy, checksum) = copied.map_err(|err| self.failure(err))?;
        self.journal.depends_on(&Arc::new(copy));
        self.held_changed();
        let body = Body::Held { id, checksum };
        Ok(Saved { range, body })
    }

    /// Call after putting an inode under `held/`.
    pub fn held_changed(&self) {
        self.journal.depends_on(&self.held.dir);
    }

    /// Writes the intent of a change. The caller makes the change, then calls `finish`.
    pub fn begin(&self, events: &[Event]) -> io::Result<Seq> {
        let changes = || events.iter().filter_map(Event::change);
        let is_removal = changes().all(|change| change.op == Op::Removed);
        let begun = self.append(events, true, is_removal).and_then(|at| {
            let destroys =
                changes().any(|change| !matches!(change.op, Op::Born | Op::Linked { .. }));
            if destroys && self.is_strict() {
                let ctimes = || changes().map(|change| change.meta.ctime).collect();
                let untouched = || Outcome::new(at.seq, false, ctimes());
                self.journal
                    .sync()
                    .inspect_err(|_| self.journal.finish(untouched()))?;
            }
            Ok(at.seq)
        });
        begun.map_err(|err| {
            for body in events.iter().filter_map(Event::body) {
                if let Body::Held { id, .. } = body {
                    self.held.discard(*id);
                }
            }
            self.failure(err)
        })
    }

    pub fn finish(&self, outcome: Outcome) {
        self.journal.finish(outcome);
    }

    fn append(
        &self,
        events: &[Event],
        awaits_outcome: bool,
        may_use_reserve: bool,
    ) -> io::Result<Instant> {
        let append = || self.journal.append(events, awaits_outcome);
        let written = if may_use_reserve {
            self.with_reserve(append)
        } else {
            append()
        };
        written.inspect(|at| self.baseline.hear_of(events, at.seq))
    }

    /// Runs `write`, and if the disk is full, again after giving up some of the reserve.
    pub fn with_reserve<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let is_full = |err: &io::Error| err.raw_os_error() == Some(sys::ENOSPC);
        Spender::of_all(&self.layout).retry(is_full, write)
    }

    pub fn next_seq(&self) -> Seq {
        self.journal.backlog().next
    }

    pub fn sync(&self) -> io::Result<()> {
        self.journal.sync().map_err(|err| self.failure(err))
    }

    /// On a full disk, `work` is tried again with some of the reserve.
    fn with_archive<T>(&self, mut work: impl FnMut(&mut Archive) -> Result<T>) -> Result<T> {
        let mut reserve = Spender::of_most(&self.layout);
        let done = reserve.retry(is_full, || self.with_archive_once(&mut work));
        if reserve.spent > 0 {
            _ = self.with_archive_once(Archive::rest);
            self.refill_reserve();
        }
        done
    }

    fn check_not_erased(&self) -> Result<()> {
        layout::ensure_linked(&self.dir).context("cannot open the store")
    }

    fn with_archive_once<T>(&self, work: impl FnOnce(&mut Archive) -> Result<T>) -> Result<T> {
        let mut slot = self.archive.lock();
        self.check_not_erased()?;
        // Files that were deleted under the daemon are made again from the others.
        let open = slot.take().filter(|archive| {
            [Layout::index, Layout::ledger]
                .iter()
                .all(|file| file(&self.layout, archive.generation.number).exists())
        });
        let mut archive = open.map_or_else(|| Archive::open(&self.layout), Ok)?;
        let done = work(&mut archive)?;
        *slot = Some(archive);
        // Those who wait go before a caller that comes straight back, as a collection does.
        parking_lot::MutexGuard::unlock_fair(slot.inner);
        Ok(done)
    }

    /// Asks the index as it is, without waiting for the journal.
    pub fn read<T>(&self, ask: impl Fn(&Index) -> Result<T>) -> Result<T> {
        self.with_archive(|archive| ask(&archive.generation.index))
    }

    /// Indexes every record written so far.
    pub fn drain(&self) -> Result<()> {
        self.drain_discarding(None)
    }

    fn drain_discarding(&self, up_to: Option<Timestamp>) -> Result<()> {
        let limit = self.journal.backlog().next;
        while self.index_oldest(limit, up_to)? {}
        Ok(())
    }

    fn index_oldest(&self, limit: Seq, discard_up_to: Option<Timestamp>) -> Result<bool> {
        let space_policy = SpacePolicy {
            floor: self.limits().floor,
            discard_up_to,
        };
        self.with_archive(|archive| {
            let Some((file, unwritten)) = self.journal.take_oldest(limit) else {
                return Ok(false);
            };
            // Every change has ended, so an outcome can only be missing through damage.
            archive.index_segment(&file, unwritten, space_policy, |at, events| {
                settle::settle(None, &self.held, false, at, events)
            })?;
            self.count_deletions(&archive.generation.index)?;
            self.journal.retire_oldest();
            Ok(true)
        })
    }
}

/// Deletes the index, if there is a ledger from which the next opening can rebuild it.
pub fn remove_index(layout: &Layout) -> Result<()> {
    const DOING: &str = "cannot remove the index";
    match layout.generation().context(DOING)? {
        Some(number) if layout.ledger(number).exists() => {
            generation::remove_index(&layout.index(number)).context(DOING)
        }
        _ => Ok(()),
    }
}

pub fn is_full(err: &Error) -> bool {
    matches!(err.errno(), Some(sys::ENOSPC | sys::EDQUOT))
}

fn recover(
    layout: &Layout,
    tree: Option<&RootDir>,
    space_policy: SpacePolicy,
) -> Result<(Archive, Held)> {
    const DOING: &str = "cannot recover the journal";
    let mut archive = Archive::open(layout)?;
    let held = Held::open(layout).context(DOING)?;
    let mut cursor = tree.map(RootDir::cursor);
    for number in layout::numbered(&layout.journal(), "").context(DOING)? {
        let path = layout.journal().join(number.to_string());
        let file = File::open(&path).context(DOING)?;
        let is_whole =
            !settle::may_have_lost_records(layout) && !segment::is_damaged(&file).context(DOING)?;
        archive.index_segment(&file, Vec::new(), space_policy, |at, events| {
            settle::settle(cursor.as_mut(), &held, is_whole, at, events)
        })?;
        std::fs::remove_file(path).context(DOING)?;
    }
    archive.remove_strays()?;
    layout.delete_retired(false).context(DOING)?;
    Ok((archive, held))
}
