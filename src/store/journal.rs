//! The undo journal. An intent is in the kernel's hands before its change is made.
//!
//! An outcome is written lazily, but always before any later intent. So after a crash, an
//! intent without one is the last word on its paths, and can be settled against the disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crossbeam_channel::Sender;
use minicbor::{Decode, Encode};
use parking_lot::{Condvar, Mutex};

use super::layout::{Layout, ensure_linked};
use super::{Body, Event, Instant, Seq, codec, frame};
use crate::sys::lock_order::{Rank, Ranked};
use crate::sys::{self, Dir, Meta, Timestamp, clock};

/// What a record is taken to cost, in journal and index, apart from the bytes that it saves.
pub(super) const RECORD_BYTES: u64 = 256;
const SEGMENT_BYTES: u64 = 16 << 20;
/// `flush` takes whole pieces of this size, and so leaves alone the page that is being appended to.
/// With smaller ones, waking the disk's own threads can cost more than a sync gains.
const PIECE_BYTES: u64 = 2 << 20;

#[derive(Debug, Encode, Decode)]
#[cbor(flat)]
pub enum Record<Events> {
    /// Entries with consecutive numbers from `seq` on, which happen together or not at all.
    #[n(0)]
    Intent {
        #[n(0)]
        seq: Seq,
        #[n(1)]
        time: Timestamp,
        #[n(2)]
        events: Events,
    },
    #[n(1)]
    Outcome(#[n(0)] Outcome),
}

#[derive(Debug, Clone, Encode, Decode)]
pub struct Outcome {
    #[n(0)]
    pub seq: Seq,
    #[n(1)]
    pub done: bool,
    #[n(2)]
    pub time: Timestamp,
    /// For each entry of the intent, the ctime of its inode afterwards.
    #[n(3)]
    pub ctimes: Vec<Timestamp>,
    /// The inode that a `Born` entry made.
    #[n(4)]
    pub born: Option<Meta>,
}

impl Outcome {
    pub fn new(seq: Seq, done: bool, ctimes: Vec<Timestamp>) -> Self {
        Self {
            seq,
            done,
            time: Timestamp::now(),
            ctimes,
            born: None,
        }
    }
}

/// One file of the journal.
#[derive(Debug)]
struct Segment {
    number: u64,
    first: Seq,
    file: Arc<File>,
    len: u64,
    /// Up to here it is on its way to the disk.
    flushed: u64,
    sealed: bool,
    in_flight: usize,
    unwritten: Vec<Outcome>,
    unsynced: bool,
    /// About how much of it, and of its held files, does not count against the quota.
    exempt: u64,
}

#[derive(Debug, Default)]
struct JournalState {
    next: Seq,
    last_number: u64,
    last_time: Timestamp,
    last_uptime: i64,
    segments: VecDeque<Segment>,
    buffer: Vec<u8>,
    /// Files and directories that must be durable before the records that name them.
    unsynced: Vec<Arc<File>>,
    /// A sync failed. Nothing more is taken until the segment of this number is in the ledger.
    in_doubt: Option<u64>,
    /// Someone has been told that there is something to sync.
    announced: bool,
}

#[derive(Debug)]
pub struct Journal {
    dir: Arc<File>,
    state: Ranked<Mutex<JournalState>>,
    finished: Condvar,
    syncing: Ranked<Mutex<()>>,
    wake: Sender<()>,
}

/// What waits for the indexer.
#[derive(Debug, Clone, Copy)]
pub struct Backlog {
    pub next: Seq,
    pub segments: usize,
    pub exempt: u64,
}

impl Journal {
    pub fn new(layout: &Layout, last: Instant, wake: Sender<()>) -> io::Result<Self> {
        let dir: OwnedFd = Dir::open_path(&layout.journal())?;
        let state = JournalState {
            next: last.seq.plus(1),
            last_number: last.seq.0,
            last_time: last.time,
            last_uptime: clock::uptime(),
            ..JournalState::default()
        };
        Ok(Self {
            dir: Arc::new(dir.into()),
            state: Ranked::new(Rank::Journal, Mutex::new(state)),
            finished: Condvar::new(),
            syncing: Ranked::new(Rank::JournalSync, Mutex::new(())),
            wake,
        })
    }

    /// Writes a note with the time of the last record, for what has held since then.
    pub fn backdate(&self, events: &[Event]) -> io::Result<Seq> {
        let state = &mut *self.state.lock();
        self.write(state, events, state.last_time)
    }

    /// Writes an intent. If `awaits_outcome`, the caller must `finish` it.
    pub fn append(&self, events: &[Event], awaits_outcome: bool) -> io::Result<Instant> {
        let state = &mut *self.state.lock();
        if state.in_doubt.is_some() {
            return Err(sys::errno(sys::EIO));
        }
        let (time, uptime) = (Timestamp::now(), clock::uptime());
        if time < state.last_time {
            let to = time.plus(state.last_uptime - uptime);
            self.write(state, &[Event::ClockStep { to }], time)?;
        }
        let seq = self.write(state, events, time)?;
        state.last_uptime = uptime;
        if let Some(segment) = state.segments.back_mut() {
            segment.in_flight += usize::from(awaits_outcome);
            segment.exempt += exempt_bytes(events);
            segment.sealed = segment.len >= SEGMENT_BYTES;
        }
        if !std::mem::replace(&mut state.announced, true) {
            _ = self.wake.try_send(());
        }
        Ok(Instant { seq, time })
    }

    fn write(
        &self,
        state: &mut JournalState,
        events: &[Event],
        time: Timestamp,
    ) -> io::Result<Seq> {
        let seq = state.next.plus(events.first().map_or(0, Event::room));
        if state.segments.back().is_none_or(|segment| segment.sealed) {
            state.last_number += 1;
            let number = state.last_number;
            let file = Arc::new(Dir::of(&self.dir).create(number.to_string(), 0o600)?);
            state.segments.push_back(Segment {
                number,
                first: seq,
                file,
                len: 0,
                flushed: 0,
                sealed: false,
                in_flight: 0,
                unwritten: Vec::new(),
                unsynced: false,
                exempt: 0,
            });
            state.unsynced.push(self.dir.clone());
        }
        for segment in &mut state.segments {
            let intent = (!segment.sealed).then_some(Record::Intent { seq, time, events });
            segment.write(&mut state.buffer, intent)?;
        }
        state.next = seq.plus(events.len());
        state.last_time = time;
        Ok(seq)
    }

    pub fn finish(&self, outcome: Outcome) {
        let state = &mut *self.state.lock();
        if let Some(segment) = state
            .segments
            .iter_mut()
            .rfind(|it| it.first <= outcome.seq)
        {
            segment.unwritten.push(outcome);
            segment.in_flight -= 1;
            if segment.sealed && segment.in_flight == 0 {
                self.finished.notify_all();
            }
        }
    }

    /// Call when no request is waiting. If it fails, the outcomes wait on, and the next intent fails.
    pub fn write_outcomes(&self) {
        let state = &mut *self.state.lock();
        for segment in &mut state.segments {
            _ = segment.write(&mut state.buffer, None);
        }
    }

    /// Has `file` synced along with the journal, ahead of it.
    pub fn depends_on(&self, file: &Arc<File>) {
        let mut state = self.state.lock();
        if !state.unsynced.iter().any(|known| Arc::ptr_eq(known, file)) {
            state.unsynced.push(file.clone());
        }
    }

    /// Whether `flush` has work. It does not wait for a thread that may be starving.
    pub fn has_unflushed(&self) -> bool {
        self.state.unranked.try_lock().is_some_and(|state| {
            let newest = state.segments.back();
            newest.is_some_and(|segment| !segment.unflushed().is_empty())
        })
    }

    /// Starts to write the pieces that are complete to the disk, so that they do not hold up the next `sync`.
    pub fn flush(&self) {
        let pieces = self.state.lock().segments.back_mut().map(|segment| {
            let pieces = segment.unflushed();
            segment.flushed = pieces.end;
            (segment.file.clone(), pieces)
        });
        if let Some((file, pieces)) = pieces.filter(|(_, pieces)| !pieces.is_empty()) {
            sys::start_writeback(&file, pieces);
        }
    }

    /// Makes every record so far durable.
    pub fn sync(&self) -> io::Result<()> {
        let _one_at_a_time = self.syncing.lock();
        self.write_outcomes();
        let files = {
            let mut state = self.state.lock();
            if state.in_doubt.is_some() {
                return Err(sys::errno(sys::EIO));
            }
            state.announced = false;
            let mut files = std::mem::take(&mut state.unsynced);
            for segment in &mut state.segments {
                files.extend(std::mem::take(&mut segment.unsynced).then(|| segment.file.clone()));
            }
            files
        };
        // After a failed sync the kernel calls the pages clean, so trying again would prove nothing.
        files
            .iter()
            .try_for_each(|file| file.sync_data())
            .inspect_err(|_| {
                let mut state = self.state.lock();
                state.in_doubt = state.segments.back().map(|segment| segment.number);
                _ = self.wake.try_send(());
            })
    }

    pub fn backlog(&self) -> Backlog {
        let state = self.state.lock();
        // While a segment is being indexed, its bytes are in the packs too.
        let being_indexed = state.segments.front().filter(|segment| segment.sealed);
        let segments = state.segments.iter().chain(being_indexed);
        Backlog {
            exempt: segments.map(|segment| segment.exempt).sum(),
            next: state.next,
            segments: state.segments.len(),
        }
    }

    /// Seals the oldest segment, if it starts no later than `limit`, and waits for its changes to
    /// end. Returns its file, which may have been deleted, and the outcomes that are not in it.
    pub fn take_oldest(&self, limit: Seq) -> Option<(Arc<File>, Vec<Outcome>)> {
        let mut state = self.state.lock();
        loop {
            let segment = state.segments.front_mut().filter(|it| it.first <= limit)?;
            segment.sealed = true;
            if segment.in_flight == 0 {
                return Some((segment.file.clone(), segment.unwritten.clone()));
            }
            self.finished.wait(&mut state.inner);
        }
    }

    /// Deletes the oldest segment, all of which is in the ledger.
    pub fn retire_oldest(&self) {
        let mut state = self.state.lock();
        let Some(segment) = state.segments.pop_front() else {
            return;
        };
        state.in_doubt.take_if(|number| *number == segment.number);
        if state.segments.is_empty() {
            state.buffer = Vec::new();
        }
        drop(state);
        // If it stays, the next start finds nothing new in it and deletes it.
        _ = Dir::of(&self.dir).remove(segment.number.to_string(), false);
    }
}

impl Segment {
    fn unflushed(&self) -> Range<u64> {
        self.flushed..self.len / PIECE_BYTES * PIECE_BYTES
    }
    fn write(&mut self, buffer: &mut Vec<u8>, intent: Option<Record<&[Event]>>) -> io::Result<()> {
        if intent.is_none() && self.unwritten.is_empty() {
            return Ok(());
        }
        buffer.clear();
        let outcomes = self.unwritten.iter().cloned().map(Record::Outcome);
        for record in outcomes.chain(intent) {
            frame::push(buffer, self.len, |out| codec::encode(out, &record))?;
        }
        ensure_linked(&self.file)?;
        self.file
            .write_all_at(buffer, self.len)
            .inspect_err(|_| _ = self.file.set_len(self.len))?;
        self.len += buffer.len() as u64;
        self.unwritten.clear();
        self.unsynced = true;
        Ok(())
    }
}

/// About how many bytes these events bring into the store that do not count against the quota.
fn exempt_bytes(events: &[Event]) -> u64 {
    let of = |event: &Event| match event {
        Event::Change(change) if change.exemption.is_some() => {
            let bytes = match &change.saved {
                Some(it) if !matches!(it.body, Body::Lost(_)) => it.range.end - it.range.start,
                _ => 0,
            };
            RECORD_BYTES + bytes.min(change.meta.blocks * 512)
        }
        _ => 0,
    };
    events.iter().map(of).sum()
}
