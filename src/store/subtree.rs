//! Questions about one part of the tree. Their cost follows what changed there, and not elsewhere.

use std::ffi::{OsStr, OsString};
use std::ops::ControlFlow;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::index::damaged;
use super::query::sql;
use super::{Entry, Index, PathId, Seq, StepId, StepSpan};
use crate::error::Result;
use crate::sys::RelPath;

/// The path `?1`, and those below it with an entry after `?2`.
macro_rules! below {
    ($select:literal) => {
        concat!(
            "WITH RECURSIVE below(id) AS (SELECT ?1 UNION ALL SELECT paths.id FROM below
             CROSS JOIN paths INDEXED BY by_recency ON parent = below.id AND last > ?2) ",
            $select
        )
    };
}

/// A step that spans no more entries than this is read whole, which is quicker than asking by path.
const SHORT_SPAN: u64 = 2000;

impl Index {
    /// The row of `path`, and those of the directories above it, from the top, as far as there are any.
    fn row_and_above(&self, path: &RelPath) -> Result<(Option<PathId>, Vec<PathId>)> {
        let mut route = Vec::new();
        for name in path.names() {
            let Some(id) = self.child_id(*route.last().unwrap_or(&PathId::ROOT), name)? else {
                return Ok((None, route));
            };
            route.push(id);
        }
        Ok((Some(route.pop().unwrap_or(PathId::ROOT)), route))
    }

    /// `None` if nothing is recorded at or below `path`.
    pub fn path_id(&self, path: &RelPath) -> Result<Option<PathId>> {
        Ok(self.row_and_above(path)?.0)
    }

    /// The steps with an entry at, below or directly above `path`, after `after`, up to and with `upto`.
    pub fn steps_near(&self, path: &RelPath, after: Seq, upto: Seq) -> Result<Vec<StepId>> {
        let ((own, above), mut steps) = (self.row_and_above(path)?, Vec::new());
        if let Some(id) = own {
            let query = below!(
                "SELECT DISTINCT step FROM below CROSS JOIN entries INDEXED BY by_path ON path = below.id WHERE seq > ?2 AND seq <= ?3 AND step IS NOT NULL"
            );
            steps = self.step_ids(query, [id.0, sql(after), sql(upto)])?;
        }
        for id in above {
            steps.extend(self.steps_at(id, after, upto)?);
        }
        Ok(steps)
    }

    /// The same for one path alone.
    pub fn steps_at(&self, path: PathId, after: Seq, upto: Seq) -> Result<Vec<StepId>> {
        let query = "SELECT DISTINCT step FROM entries INDEXED BY by_path WHERE path = ? AND seq > ? AND seq <= ? AND step IS NOT NULL";
        self.step_ids(query, [path.0, sql(after), sql(upto)])
    }

    /// Visits, in order, at least those of a step's changes that lie at, below or above `paths`.
    pub fn of_step_near(
        &self,
        span: &StepSpan,
        paths: &[RelPath],
        mut each: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        if span.last.0 - span.first.0 <= SHORT_SPAN || paths.iter().any(RelPath::is_root) {
            return self.of_step(span, each);
        }
        let mut seqs = std::collections::BTreeSet::new();
        for path in paths {
            let (own, above) = self.row_and_above(path)?;
            let deep = below!(
                "SELECT seq FROM below CROSS JOIN entries INDEXED BY by_path ON path = below.id WHERE seq > ?2 AND seq <= ?3 AND step = ?4"
            );
            let shallow = "SELECT seq FROM entries INDEXED BY by_path WHERE path = ? AND seq > ? AND seq <= ? AND step = ?";
            for (query, id) in (own.map(|id| (deep, id)).into_iter())
                .chain(above.into_iter().map(|id| (shallow, id)))
            {
                let [first, last, step] = span.values();
                seqs.extend(self.column(query, [id.0, first - 1, last, step])?);
            }
        }
        seqs.into_iter()
            .try_for_each(|seq| self.entry(Seq(seq))?.map_or(Ok(()), &mut each))
    }

    /// Visits a step's entries that are no change to the tree.
    pub fn notes_of_step(
        &self,
        span: &StepSpan,
        each: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        let query = "entries WHERE seq BETWEEN ? AND ? AND step = ? AND path IS NULL ORDER BY seq";
        self.visit(query, span.values(), each)
    }

    /// Visits `top` and every path below it that has a row. `each` gets its path from `top`.
    pub fn recorded_paths(
        &self,
        top: &RelPath,
        mut each: impl FnMut(&RelPath, PathId) -> Result<()>,
    ) -> Result<()> {
        let Some(top_id) = self.path_id(top)? else {
            return Ok(());
        };
        each(&RelPath::root(), top_id)?;
        let db = self.lock();
        // A row is made after that of its directory, so one pass over the table finds them all.
        let mut statement =
            db.prepare("SELECT id, parent, name FROM paths WHERE id > ? ORDER BY id")?;
        let mut rows = statement.query([top_id.0])?;
        let mut found = rustc_hash::FxHashMap::from_iter([(top_id.0, RelPath::root())]);
        while let Some(row) = rows.next()? {
            let Some(dir) = found.get(&row.get(1)?) else {
                continue;
            };
            let id = row.get(0)?;
            let name = row.get_ref(2)?.as_blob().map_err(|_| damaged())?;
            let path = dir.join(OsStr::from_bytes(name));
            each(&path, PathId(id))?;
            found.insert(id, path);
        }
        Ok(())
    }

    /// Visits the entries of the names in a directory between two positions, in no particular order.
    pub fn of_children(
        &self,
        dir: PathId,
        after: Seq,
        before: Seq,
        each: impl FnMut(Entry) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let query = "paths INDEXED BY by_recency CROSS JOIN entries INDEXED BY by_path ON path = id
        WHERE parent = ?1 AND last > ?2 AND seq > ?2 AND seq < ?3";
        self.each(query, [dir.0, sql(after), sql(before)], each)
    }

    /// The recorded names in a directory that begin with `start`.
    pub fn children_starting(&self, dir: PathId, start: &[u8]) -> Result<Vec<OsString>> {
        let query = "SELECT name FROM paths WHERE parent = ? AND name BETWEEN ? AND ?";
        let end = [start, &[0xff; 256]].concat();
        self.rows(query, (dir.0, start, end), |row| {
            row.get(0).map(OsString::from_vec)
        })
    }

    pub fn last_at_path(&self, path: PathId, before: Seq) -> Result<Option<Entry>> {
        self.one(
            "entries INDEXED BY by_path WHERE path = ? AND seq < ? ORDER BY seq DESC",
            [path.0, sql(before)],
        )
    }

    /// The last entry at `path`.
    pub fn last_at(&self, path: &RelPath) -> Result<Option<Entry>> {
        let id = self.path_id(path)?;
        id.map_or(Ok(None), |id| self.last_at_path(id, Seq::END))
    }
}
