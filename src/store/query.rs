//! The questions that the index answers. Each follows an index, so none grows with history.

use std::ffi::{OsStr, OsString};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStringExt;

use rusqlite::{OptionalExtension, Params, Row, params};

use super::index::{EntryKind, Index, PathId, damaged, unseal};
use super::{Change, Entry, Event, Instant, PromptId, Seq, SessionId, Step, StepId};
use crate::error::Result;
use crate::store::StepKind;
use crate::sys::{Ino, RelPath, Timestamp};

/// A step with the positions of its first and last entries.
#[derive(Debug, Clone)]
pub struct StepSpan {
    pub step: Step,
    pub first: Seq,
    pub last: Seq,
}

impl StepSpan {
    /// For `seq BETWEEN ? AND ? AND step = ?`.
    pub(super) fn values(&self) -> [i64; 3] {
        [sql(self.first), sql(self.last), self.step.id.0 as i64]
    }
}

pub(super) fn sql(seq: Seq) -> i64 {
    seq.0.min(Seq::END.0) as i64
}

/// SQLite has only signed numbers, so the largest ones are stored as negative.
pub(super) fn unsigned(row: &Row<'_>, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

impl Index {
    pub(super) fn rows<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let db = self.lock();
        let mut statement = db.prepare_cached(query)?;
        let rows = statement.query_map(values, read)?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    /// The first row, if there is one.
    pub(super) fn row<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        let db = self.lock();
        let mut statement = db.prepare_cached(query)?;
        Ok(statement.query_row(values, read).optional()?)
    }

    pub(super) fn has_row(&self, query: &str, values: impl Params) -> Result<bool> {
        Ok(self.lock().prepare_cached(query)?.exists(values)?)
    }

    /// `query` is what follows `SELECT seq, body FROM`.
    pub(super) fn each(
        &self,
        query: &str,
        values: impl Params,
        mut each: impl FnMut(Entry) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.each_with_hidden(query, values, |entry| match self.hides(&entry) {
            true => Ok(ControlFlow::Continue(())),
            false => each(entry),
        })
    }

    fn hides(&self, entry: &Entry) -> bool {
        self.hides_unseen && entry.change().is_some_and(|change| change.unseen.is_some())
    }

    /// Whether a hidden record after `after` says that an inode got other attributes.
    pub fn hides_attributes_of(&self, inode: &crate::sys::Meta, after: Seq) -> Result<bool> {
        let (query, mut is_found) = ("entries WHERE ino = ? AND seq > ?", false);
        if self.hides_unseen {
            self.each_with_hidden(query, [inode.ino.0 as i64, sql(after)], |entry| {
                is_found |= self.hides(&entry)
                    && entry.change().is_some_and(|it| {
                        it.op == super::Op::Attr && it.xattrs.is_some() && it.meta.same_inode(inode)
                    });
                Ok(ControlFlow::Continue(()))
            })?;
        }
        Ok(is_found)
    }

    fn each_with_hidden(
        &self,
        query: &str,
        values: impl Params,
        mut each: impl FnMut(Entry) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let db = self.lock();
        let mut statement = db.prepare_cached(&format!("SELECT seq, body FROM {query}"))?;
        let mut rows = statement.query(values)?;
        while let Some(row) = rows.next()? {
            let body = row.get_ref(1)?.as_blob().map_err(|_| damaged())?;
            let entry: Entry = unseal(body, Some(&super::format1::ENTRY))?;
            if sql(entry.seq) != row.get::<_, i64>(0)? {
                return Err(damaged());
            }
            if each(entry)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// The same, to the end.
    pub(super) fn visit(
        &self,
        query: &str,
        values: impl Params,
        mut each: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        self.each(query, values, |entry| {
            each(entry).map(ControlFlow::Continue)
        })
    }

    pub(super) fn all(&self, query: &str, values: impl Params) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        self.each(query, values, |entry| {
            entries.push(entry);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(entries)
    }

    /// The first entry that the query gives. It must have no `LIMIT`, since some may be hidden.
    pub(super) fn one(&self, query: &str, values: impl Params) -> Result<Option<Entry>> {
        let mut first = None;
        self.each(query, values, |entry| {
            first = Some(entry);
            Ok(ControlFlow::Break(()))
        })?;
        Ok(first)
    }

    pub fn entry(&self, seq: Seq) -> Result<Option<Entry>> {
        self.one("entries WHERE seq = ?", [sql(seq)])
    }

    pub fn entry_after(&self, seq: Seq) -> Result<Option<Entry>> {
        self.one("entries WHERE seq > ? ORDER BY seq", [sql(seq)])
    }

    pub fn entry_up_to(&self, seq: Seq) -> Result<Option<Entry>> {
        self.one("entries WHERE seq <= ? ORDER BY seq DESC", [sql(seq)])
    }

    /// Visits the entries after `after`, up to and with `upto`.
    pub fn scan(&self, after: Seq, upto: Seq, each: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        let query = "entries WHERE seq > ? AND seq <= ? ORDER BY seq";
        self.visit(query, [sql(after), sql(upto)], each)
    }

    /// The same for the changes among all entries after `after`.
    pub fn scan_changes(&self, after: Seq, mut each: impl FnMut(&Entry, &Change)) -> Result<()> {
        self.scan(after, Seq::END, |entry| {
            entry.change().inspect(|change| each(&entry, change));
            Ok(())
        })
    }

    pub fn of_kind(&self, kind: EntryKind, after: Seq) -> Result<Vec<Entry>> {
        self.all(
            "entries WHERE kind >= 10 AND kind = ? AND seq > ? ORDER BY seq",
            [kind as i64, sql(after)],
        )
    }

    /// Oldest first. `counts` is asked of those that were set in a repository, given its path then.
    pub fn checkpoints(
        &self,
        after: Seq,
        mut counts: impl FnMut(&RelPath, Seq) -> bool,
    ) -> Result<Vec<(String, Instant)>> {
        let named = |entry: Entry| match &entry.event {
            Event::Checkpoint { name, repository }
                if repository.as_ref().is_none_or(|top| counts(top, entry.seq)) =>
            {
                Some((name.clone(), entry.instant()))
            }
            _ => None,
        };
        let entries = self.of_kind(EntryKind::Checkpoint, after)?;
        Ok(entries.into_iter().filter_map(named).collect())
    }

    /// What the name means now.
    pub fn checkpoint(
        &self,
        wanted: &str,
        counts: impl FnMut(&RelPath, Seq) -> bool,
    ) -> Result<Option<Instant>> {
        let all = self.checkpoints(Seq(0), counts)?;
        let latest = all.into_iter().rfind(|(name, _)| name == wanted);
        Ok(latest.map(|(_, at)| at))
    }

    pub fn last_of_kind(&self, kind: EntryKind, upto: Seq) -> Result<Option<Entry>> {
        self.one(
            "entries WHERE kind >= 10 AND kind = ? AND seq <= ? ORDER BY seq DESC",
            [kind as i64, sql(upto)],
        )
    }

    /// When capture last ended, and whether by a crash.
    pub fn last_closed(&self) -> Result<(Timestamp, bool)> {
        let last = self.last_of_kind(EntryKind::Capture, Seq::END)?;
        Ok(match last.map(|entry| entry.event) {
            Some(Event::Closed { at, crashed }) => (at, crashed),
            _ => Default::default(),
        })
    }

    pub fn child_id(&self, parent: PathId, name: &OsStr) -> Result<Option<PathId>> {
        let query = "SELECT id FROM paths WHERE parent = ? AND name = ?";
        self.row(query, (parent.0, name.as_encoded_bytes()), |row| {
            row.get(0).map(PathId)
        })
    }

    /// The names in `parent` with an entry at or below them after `after`.
    pub fn touched_children(&self, parent: PathId, after: Seq) -> Result<Vec<(OsString, PathId)>> {
        let query =
            "SELECT name, id FROM paths INDEXED BY by_recency WHERE parent = ? AND last > ?";
        self.rows(query, [parent.0, sql(after)], |row| {
            Ok((OsString::from_vec(row.get(0)?), PathId(row.get(1)?)))
        })
    }

    pub fn first_at_path(&self, path: PathId, after: Seq, before: Seq) -> Result<Option<Entry>> {
        let query =
            "entries INDEXED BY by_path WHERE path = ? AND seq > ? AND seq < ? ORDER BY seq";
        self.one(query, [path.0, sql(after), sql(before)])
    }

    /// Every time that a directory at `path` was removed or moved away.
    pub fn departures(&self, path: PathId) -> Result<Vec<Entry>> {
        self.all(
            "entries INDEXED BY departures WHERE kind = 1 AND path = ? ORDER BY seq",
            [path.0],
        )
    }

    pub fn of_inode(
        &self,
        ino: Ino,
        after: Seq,
        each: impl FnMut(Entry) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.each(
            "entries WHERE ino = ? AND seq > ? ORDER BY seq",
            [ino.0 as i64, sql(after)],
            each,
        )
    }

    /// Whether there are more than `count` entries after `after`.
    pub fn has_more_entries(&self, after: Seq, count: usize) -> Result<bool> {
        let query = "SELECT 1 FROM entries WHERE seq > ? LIMIT 1 OFFSET ?";
        self.has_row(query, [sql(after), count as i64])
    }

    /// The inode numbers that have an entry after `after`.
    pub fn inodes_since(&self, after: Seq) -> Result<Vec<Ino>> {
        // By `by_inode`, SQLite would go through all of history.
        let query =
            "SELECT DISTINCT ino FROM entries NOT INDEXED WHERE seq > ? AND ino IS NOT NULL";
        self.rows(query, [sql(after)], |row| unsigned(row, 0).map(Ino))
    }

    /// The entries of an inode between two positions, newest first.
    pub fn of_inode_between(&self, ino: Ino, after: Seq, before: Seq) -> Result<Vec<Entry>> {
        let query = "entries WHERE ino = ? AND seq > ? AND seq < ? ORDER BY seq DESC";
        self.all(query, [ino.0 as i64, sql(after), sql(before)])
    }

    pub fn last_of_inode(&self, ino: Ino, upto: Seq) -> Result<Option<Entry>> {
        self.one(
            "entries WHERE ino = ? AND seq <= ? ORDER BY seq DESC",
            [ino.0 as i64, sql(upto)],
        )
    }

    pub fn of_step(&self, span: &StepSpan, each: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        let query = "entries WHERE seq BETWEEN ? AND ? AND step = ? ORDER BY seq";
        self.visit(query, span.values(), each)
    }

    /// Visits the entries after `after` that belong to other steps than `own`.
    pub fn of_other_steps(
        &self,
        after: Seq,
        own: StepId,
        each: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        let query = "entries WHERE seq > ? AND step != ? ORDER BY seq";
        self.visit(query, [sql(after), own.0 as i64], each)
    }

    /// The entries at `path` between two positions, oldest first.
    pub fn at_path(&self, path: PathId, after: Seq, before: Seq) -> Result<Vec<Entry>> {
        let query =
            "entries INDEXED BY by_path WHERE path = ? AND seq > ? AND seq < ? ORDER BY seq";
        self.all(query, [path.0, sql(after), sql(before)])
    }

    /// Whether another step changed something while this one was going on.
    pub fn is_interleaved(&self, span: &StepSpan) -> Result<bool> {
        let query = "SELECT 1 FROM entries WHERE seq BETWEEN ? AND ? AND step != ?";
        self.has_row(query, span.values())
    }

    /// A step that has entries. One whose changes all failed has none.
    pub fn step(&self, id: StepId) -> Result<Option<StepSpan>> {
        self.step_where("id = ? AND last IS NOT NULL", id.0 as i64)
    }

    /// Each step that ends after `after`, with its last entry. The latest comes first.
    pub fn step_ends(&self, after: Seq) -> Result<Vec<(StepId, Seq)>> {
        let query = "SELECT id, last FROM steps WHERE last > ? ORDER BY last DESC";
        self.rows(query, [sql(after)], |row| {
            Ok((StepId(unsigned(row, 0)?), Seq(unsigned(row, 1)?)))
        })
    }

    pub fn step_description(&self, id: StepId) -> Result<Option<Entry>> {
        self.one(
            "entries WHERE seq = (SELECT info FROM steps WHERE id = ?)",
            [id.0 as i64],
        )
    }

    /// The step that ended last before `seq`.
    pub fn step_ending_before(&self, seq: Seq) -> Result<Option<StepSpan>> {
        let latest = "SELECT last FROM steps WHERE last < ? ORDER BY last DESC LIMIT 1";
        let mut before = sql(seq);
        while let Some(last) = self.row(latest, [before], |row| row.get(0))? {
            if let Some(span) = self.step_where("last = ?", last)? {
                return Ok(Some(span));
            }
            before = last;
        }
        Ok(None)
    }

    fn step_where(&self, condition: &str, value: i64) -> Result<Option<StepSpan>> {
        let query = &format!("SELECT id, info, first, last FROM steps WHERE {condition}");
        let read = |row: &Row<'_>| <(i64, Option<i64>, i64, i64)>::try_from(row);
        let Some((id, info, first, last)) = self.row(query, [value], read)? else {
            return Ok(None);
        };
        let description = info.map_or(Ok(None), |seq| self.entry(Seq(seq as u64)))?;
        let step = match description.map(|entry| entry.event) {
            Some(Event::Step(step)) => step,
            // Its description was in a damaged frame.
            _ => Step::new(StepId(id as u64), "unknown", ""),
        };
        let is_hidden = self.hides_unseen && matches!(step.kind, StepKind::Unseen { .. });
        let (first, last) = (Seq(first as u64), Seq(last as u64));
        Ok((!is_hidden).then_some(StepSpan { step, first, last }))
    }

    pub fn adopted(&self) -> Result<Vec<Ino>> {
        self.rows("SELECT ino FROM adopted", [], |row| {
            unsigned(row, 0).map(Ino)
        })
    }

    pub(super) fn numbers(&self, query: &str) -> Result<Vec<u64>> {
        self.column(query, [])
    }

    pub(super) fn step_ids(&self, query: &str, values: impl Params) -> Result<Vec<StepId>> {
        self.rows(query, values, |row| unsigned(row, 0).map(StepId))
    }

    pub(super) fn column(&self, query: &str, values: impl Params) -> Result<Vec<u64>> {
        self.rows(query, values, |row| unsigned(row, 0))
    }

    pub(super) fn add_member(&self, step: &Step) -> Result<()> {
        if step.session.is_none() && step.directory.is_none() {
            return Ok(());
        }
        let session = step.session_id().map(|id| id.0 as i64);
        let prompt = step.prompt_id().map(|id| id.0 as i64);
        let directory = step.directory.as_ref().map(RelPath::as_bytes);
        let id = step.id.0 as i64;
        self.put("members", params![id, session, prompt, directory])
    }

    fn members(&self, query: &str, values: impl rusqlite::Params) -> Result<Vec<StepId>> {
        // An index of format 1 gains the table when it is first opened for writing.
        if !self.lock().table_exists(None, "members")? {
            return Ok(Vec::new());
        }
        self.step_ids(query, values)
    }

    pub fn steps_of_session(&self, id: SessionId) -> Result<Vec<StepId>> {
        self.members("SELECT step FROM members WHERE session = ?", [id.0 as i64])
    }

    pub fn steps_of_prompt(&self, id: PromptId) -> Result<Vec<StepId>> {
        self.members("SELECT step FROM members WHERE prompt = ?", [id.0 as i64])
    }

    /// The steps that were made from `dir` or below it, and ended after `after`, up to and with `upto`.
    pub fn steps_made_from(&self, dir: &RelPath, after: Seq, upto: Seq) -> Result<Vec<StepId>> {
        let query = "SELECT step FROM members CROSS JOIN steps ON id = step
            WHERE (directory = ?1 OR directory > ?2 AND directory < ?3) AND last > ?4 AND last <= ?5";
        // `0` is the byte after `/`.
        let [least, beyond] = [b"/", b"0"].map(|end| [dir.as_bytes(), end].concat());
        let values = (dir.as_bytes(), least, beyond, after.0 as i64, upto.0 as i64);
        self.members(query, values)
    }
}
