//! The SQLite index. All of it can be rebuilt from the ledger and the packs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rusqlite::{Connection, OpenFlags, params};

use minicbor::{Decode, Encode};

use super::codec::{self, Stored};
use super::format1::{self, Shape};
use super::{Base, Body, Conversation, Entry, Event, Instant, Loss, Op, StepId};
use crate::error::{Error, Result};
use crate::sys::RelPath;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS entries (seq INTEGER PRIMARY KEY, kind INTEGER NOT NULL, path INTEGER, ino INTEGER, step INTEGER, body BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS by_path ON entries (path) WHERE path IS NOT NULL;
    CREATE INDEX IF NOT EXISTS by_inode ON entries (ino) WHERE ino IS NOT NULL;
    CREATE INDEX IF NOT EXISTS departures ON entries (path) WHERE kind = 1;
    CREATE INDEX IF NOT EXISTS by_kind ON entries (kind) WHERE kind >= 10;
    CREATE TABLE IF NOT EXISTS paths (id INTEGER PRIMARY KEY, parent INTEGER NOT NULL, name BLOB NOT NULL, last INTEGER NOT NULL, UNIQUE (parent, name));
    CREATE INDEX IF NOT EXISTS by_recency ON paths (parent, last);
    CREATE TABLE IF NOT EXISTS steps (id INTEGER PRIMARY KEY, info INTEGER, first INTEGER, last INTEGER);
    CREATE INDEX IF NOT EXISTS by_end ON steps (last);
    CREATE TABLE IF NOT EXISTS members (step INTEGER PRIMARY KEY, session INTEGER, prompt INTEGER, directory BLOB);
    CREATE INDEX IF NOT EXISTS by_session ON members (session);
    CREATE INDEX IF NOT EXISTS by_prompt ON members (prompt);
    CREATE INDEX IF NOT EXISTS by_directory ON members (directory);
    CREATE TABLE IF NOT EXISTS blobs (hash BLOB PRIMARY KEY, pack INTEGER NOT NULL, offset INTEGER NOT NULL, size INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS packs (id INTEGER PRIMARY KEY, len INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS loose (id INTEGER PRIMARY KEY, regenerable INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS adopted (ino INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS days (first INTEGER PRIMARY KEY, midnight INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS deletions (step INTEGER, hour INTEGER, first INTEGER NOT NULL, last INTEGER NOT NULL, bytes INTEGER NOT NULL, yielding INTEGER NOT NULL, PRIMARY KEY (step, hour)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, body BLOB NOT NULL);
";

/// The `kind` column. Queries can list the entries of a kind from `Checkpoint` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    Change = 0,
    DirectoryLeaves = 1,
    Other = 2,
    Checkpoint = 10,
    Capture = 11,
    Gap = 12,
    ClockStep = 13,
    Skips = 14,
    Run = 15,
    Outside = 16,
    Blind = 17,
    Session = 18,
    Prompt = 19,
    Refusal = 20,
    GivenBack = 21,
    Uncovered = 22,
    Review = 30,
    Origin = 23,
    Turn = 31,
    Retried = 32,
    Fork = 40,
}

impl EntryKind {
    pub fn of(event: &Event) -> Self {
        match event {
            Event::Change(change) if matches!(change.op, Op::Blind(_)) => Self::Blind,
            Event::Change(change) if change.op.is_departure() && change.meta.is_dir() => {
                Self::DirectoryLeaves
            }
            Event::Change(change) if change.has_lost(Loss::NoRoom) => Self::GivenBack,
            Event::Change(_) => Self::Change,
            Event::Checkpoint { .. } => Self::Checkpoint,
            Event::Opened | Event::Closed { .. } => Self::Capture,
            Event::Session { .. } => Self::Session,
            Event::Prompt { .. } => Self::Prompt,
            Event::Origin { .. } => Self::Origin,
            Event::Refused { .. } => Self::Refusal,
            Event::Gap(_) | Event::Exposed { .. } => Self::Gap,
            Event::ClockStep { .. } => Self::ClockStep,
            Event::Skips { .. } => Self::Skips,
            Event::Uncovered(_) => Self::Uncovered,
            Event::Review(_) => Self::Review,
            Event::Conversation(it) if matches!(**it, Conversation::Turn(_)) => Self::Turn,
            Event::Conversation(_) => Self::Retried,
            Event::Fork(..) => Self::Fork,
            Event::Run(_) => Self::Run,
            Event::Outside(_) | Event::CallEnded { .. } => Self::Outside,
            Event::Step(_)
            | Event::Process { .. }
            | Event::Irreversible { .. }
            | Event::Recheck { .. }
            | Event::Unknown(_) => Self::Other,
        }
    }
}

/// A row of `paths`. The root is 0 and has no row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PathId(pub i64);

impl PathId {
    pub const ROOT: Self = Self(0);
}

/// How far the index has got.
#[derive(Debug, Default, Clone, Copy, PartialEq, Encode, Decode)]
pub struct IndexProgress {
    #[n(0)]
    pub ledger_len: u64,
    /// The last journal entry dealt with, and the time by which its change had ended.
    #[n(1)]
    pub last: Instant,
    #[n(2)]
    pub last_step: StepId,
}

#[derive(Debug)]
pub struct Index {
    db: ReentrantMutex<Connection>,
    /// Whether to leave out the entries that the baseline has supplied.
    pub hides_unseen: bool,
}

pub(super) fn seal(value: &impl Encode<()>) -> Result<Vec<u8>> {
    codec::seal(value).ok_or_else(damaged)
}

pub(super) fn unseal<T: Stored>(bytes: &[u8], in_format_1: Option<&Shape>) -> Result<T> {
    codec::unseal(bytes, in_format_1).ok_or_else(damaged)
}

pub(super) fn damaged() -> Error {
    super::StoreError::DamagedIndex.into()
}

impl Index {
    pub(super) fn connect(path: &Path) -> Result<Self> {
        let index = Self::prepare(Connection::open(path)?)?;
        index.lock().execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 262144; PRAGMA cache_size = -6000")?;
        Ok(index)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let index = Self::connect(path)?;
        index.batch(&format!("BEGIN IMMEDIATE; {SCHEMA} COMMIT"))?;
        // A flipped bit in the header would otherwise show only at the next write.
        if index.lock().is_readonly(rusqlite::MAIN_DB)? {
            return Err(super::StoreError::DamagedIndex.into());
        }
        index.begin()?;
        index.find_days()?;
        index.commit()?;
        Ok(index)
    }

    /// Opens a snapshot: what the indexer adds later stays out of sight.
    pub fn snapshot(path: &Path) -> Result<Self> {
        let index = Self::connect_to_snapshot(path)?;
        index.progress().map(|_| index)
    }

    /// The snapshot begins with the first query.
    pub(super) fn connect_to_snapshot(path: &Path) -> Result<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let index = Self::prepare(Connection::open_with_flags(path, flags)?)?;
        index.batch("PRAGMA cache_size = -32000; BEGIN")?;
        Ok(index)
    }

    fn prepare(db: Connection) -> Result<Self> {
        db.busy_timeout(Duration::from_secs(10))?;
        db.set_prepared_statement_cache_capacity(48);
        // Otherwise a query that may use a partial index is compiled again for each value that is bound.
        db.set_db_config(
            rusqlite::config::DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG,
            true,
        )?;
        Ok(Self {
            db: ReentrantMutex::new(db),
            hides_unseen: false,
        })
    }

    /// The connection. Threads take turns, and one query may start another.
    pub fn lock(&self) -> ReentrantMutexGuard<'_, Connection> {
        self.db.lock()
    }

    pub(super) fn run(&self, sql: &str, values: impl rusqlite::Params) -> Result<usize> {
        Ok(self.lock().prepare_cached(sql)?.execute(values)?)
    }

    /// Writes a row, in the place of one with the same key.
    pub(super) fn put(&self, table: &str, values: &[&dyn rusqlite::ToSql]) -> Result<()> {
        let marks = vec!["?"; values.len()].join(", ");
        let statement = format!("INSERT OR REPLACE INTO {table} VALUES ({marks})");
        self.run(&statement, values).map(drop)
    }

    pub(super) fn batch(&self, statements: &str) -> Result<()> {
        Ok(self.lock().execute_batch(statements)?)
    }

    /// Starts a transaction, unless one is open.
    pub(super) fn begin(&self) -> Result<()> {
        if self.lock().is_autocommit() {
            self.run("BEGIN", [])?;
        }
        Ok(())
    }

    pub(super) fn commit(&self) -> Result<()> {
        if !self.lock().is_autocommit() {
            self.run("COMMIT", [])?;
        }
        Ok(())
    }

    /// Folds the write-ahead log back in and gives up cached pages. A reader may prevent the first.
    pub(super) fn rest(&self) -> Result<()> {
        self.lock().busy_timeout(Duration::ZERO)?;
        let rested = self.batch("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA shrink_memory");
        self.lock().busy_timeout(Duration::from_secs(10))?;
        rested
    }

    pub(super) fn fact<T: Stored>(
        &self,
        name: &str,
        in_format_1: Option<&Shape>,
    ) -> Result<Option<T>> {
        let query = "SELECT body FROM facts WHERE name = ?";
        let body: Option<Vec<u8>> = self.row(query, [name], |row| row.get(0))?;
        body.map(|body| unseal(&body, in_format_1)).transpose()
    }

    pub(super) fn set_fact(&self, name: &str, value: &impl Encode<()>) -> Result<()> {
        self.put("facts", params![name, seal(value)?])
    }

    pub fn progress(&self) -> Result<IndexProgress> {
        Ok(self
            .fact("progress", Some(&format1::PROGRESS))?
            .unwrap_or_default())
    }

    pub fn base(&self) -> Result<Base> {
        self.base_if_any()?.ok_or_else(damaged)
    }

    pub(super) fn base_if_any(&self) -> Result<Option<Base>> {
        self.fact("base", Some(&format1::BASE))
    }

    pub(super) fn set_base(&self, base: &Base) -> Result<()> {
        for ino in &base.adopted {
            self.run("INSERT OR IGNORE INTO adopted VALUES (?)", [ino.0 as i64])?;
        }
        self.set_days(&base.days)?;
        self.set_fact("base", base)
    }

    pub(super) fn add(&self, entries: &[Entry]) -> Result<()> {
        self.add_days(entries.iter())?;
        self.add_deletions(entries)?;
        let paths = self.add_paths(entries)?;
        let mut spans: BTreeMap<StepId, (i64, i64)> = BTreeMap::new();
        let mut any_adopted = self.has_row("SELECT 1 FROM adopted", [])?;
        let db = self.lock();
        let mut insert = db.prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)")?;
        for entry in entries {
            let seq = entry.seq.0 as i64;
            let kind = EntryKind::of(&entry.event);
            let step = entry.event.step();
            let change = entry.change();
            let path = change.map(|change| paths[&change.path]);
            let inode = change.filter(|_| kind != EntryKind::Blind);
            let ino = inode.map(|change| change.meta.ino.0 as i64);
            let step_id = step.map(|step| step.0 as i64);
            insert.execute(params![seq, kind as i64, path, ino, step_id, seal(entry)?])?;

            if let Some(step) = step {
                spans.entry(step).or_insert((seq, seq)).1 = seq;
            }
            if let Event::Step(step) = &entry.event {
                self.run(
                    "INSERT INTO steps (id, info) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET info = ?2",
                    [step.id.0 as i64, seq],
                )?;
                self.add_member(step)?;
            }
            if let Some(id) = entry.event.body().and_then(Body::loose_file) {
                let values = (id.0 as i64, entry.is_regenerable());
                self.run("INSERT OR IGNORE INTO loose VALUES (?, ?)", values)?;
            }
            if let Some(Op::MovedIn { adopted: true, .. } | Op::Linked { adopted: true }) =
                change.map(|change| &change.op)
            {
                any_adopted = true;
                self.run("INSERT OR IGNORE INTO adopted VALUES (?)", [ino])?;
            } else if any_adopted && change.is_some_and(|change| change.is_death()) {
                self.run("DELETE FROM adopted WHERE ino = ?", [ino])?;
            }
        }
        for (step, (first, last)) in spans {
            let sql = "INSERT INTO steps (id, first, last) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET first = coalesce(first, ?2), last = ?3";
            self.run(sql, [step.0 as i64, first, last])?;
        }
        Ok(())
    }

    /// Gives each path a row, whose `last` is the newest entry at or below it.
    fn add_paths(&self, entries: &[Entry]) -> Result<BTreeMap<RelPath, i64>> {
        let mut paths: BTreeMap<RelPath, i64> = BTreeMap::new();
        for entry in entries.iter().rev() {
            for path in entry.change().iter().flat_map(|it| it.path.ancestors()) {
                if paths.contains_key(&path) {
                    break;
                }
                paths.insert(path, entry.seq.0 as i64);
            }
        }
        let mut ids = BTreeMap::from([(RelPath::root(), PathId::ROOT.0)]);
        for (path, last) in paths {
            let (parent, name) = (PathId(ids[&path.parent()]), path.name());
            let id = if let Some(known) = self.child_id(parent, name)? {
                self.run(
                    "UPDATE paths SET last = max(last, ?) WHERE id = ?",
                    [last, known.0],
                )?;
                known.0
            } else {
                self.run(
                    "INSERT INTO paths (parent, name, last) VALUES (?, ?, ?)",
                    params![parent.0, name.as_encoded_bytes(), last],
                )?;
                self.lock().last_insert_rowid()
            };
            ids.insert(path, id);
        }
        Ok(ids)
    }
}
