//! The baseline's SQLite file: one item for each path, and how far into history they reach.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use minicbor::{Decode, Encode};
use rusqlite::{Params, params};

use super::{Holds, Item, Layer, Omitted};
use crate::error::Result;
use crate::store::index::{damaged, seal, unseal};
use crate::store::query::unsigned;
use crate::store::{Body, HeldId, Index, Instant, Layout, Saved, Seq};
use crate::sys::{Ino, RelPath};

/// `moved` has the files that have left their path, in case they turn up under another.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS items (dir BLOB NOT NULL, name BLOB NOT NULL, ino INTEGER NOT NULL,
        kind INTEGER NOT NULL, size INTEGER NOT NULL, due INTEGER NOT NULL, held INTEGER, body BLOB NOT NULL, UNIQUE (dir, name));
    CREATE INDEX IF NOT EXISTS by_inode ON items (ino);
    CREATE INDEX IF NOT EXISTS due ON items (due) WHERE due;
    CREATE INDEX IF NOT EXISTS left_out ON items (size) WHERE kind = 3;
    CREATE INDEX IF NOT EXISTS by_held ON items (held) WHERE held IS NOT NULL;
    CREATE TABLE IF NOT EXISTS moved (ino INTEGER PRIMARY KEY, held INTEGER, body BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS layers (ino INTEGER, first INTEGER, seq INTEGER, held INTEGER, body BLOB NOT NULL, UNIQUE (ino, first, seq));
    CREATE INDEX IF NOT EXISTS stacks ON layers (ino, first, held) WHERE first = seq;
    CREATE TABLE IF NOT EXISTS released (held INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS totals (kind INTEGER PRIMARY KEY, count INTEGER NOT NULL, size INTEGER NOT NULL);
    INSERT OR IGNORE INTO totals VALUES (0, 0, 0), (1, 0, 0), (2, 0, 0), (3, 0, 0);
    CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON items BEGIN
        UPDATE totals SET count = count + 1, size = size + new.size WHERE kind = new.kind; END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON items BEGIN
        UPDATE totals SET count = count - 1, size = size - old.size WHERE kind = old.kind;
        INSERT OR IGNORE INTO released SELECT old.held WHERE old.held IS NOT NULL; END;
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, body BLOB NOT NULL);
";

/// The rows at and below the path that `?1` to `?4` stand for, unless that is the root.
macro_rules! subtree {
    ($statement:literal) => {
        concat!(
            $statement,
            " (dir = ?1 AND name = ?2 OR dir = ?3 OR dir > ?4 AND dir < ?5)"
        )
    };
}

/// The `kind` column.
#[derive(Debug, Clone, Copy)]
enum RowKind {
    Copied = 0,
    Directory = 1,
    Regenerable = 2,
    LeftOut = 3,
}

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Position {
    /// Every change up to here is in the items, but for what is still due.
    #[n(0)]
    pub at: Instant,
    /// Stands for the rules that the items were chosen by.
    #[n(1)]
    pub rules: String,
}

#[derive(Debug, Clone)]
pub struct Row {
    pub item: Item,
    /// A directory that has yet to be listed, or a file that has yet to be copied.
    pub is_due: bool,
}

#[derive(Debug)]
pub enum ItemEdit {
    Put(RelPath, Box<Row>),
    /// With all below it.
    Remove(RelPath),
    Reach(Position),
}

/// How many files, and the sum of their sizes.
pub type Total = (u64, u64);

/// The connection has the index's settings and helpers.
pub struct Table(Index);

fn key(path: &RelPath) -> (Vec<u8>, &[u8]) {
    (
        path.parent().as_bytes().to_vec(),
        path.name().as_encoded_bytes(),
    )
}

fn path_of(row: &rusqlite::Row<'_>) -> Result<RelPath> {
    let dir = RelPath::try_from(serde_bytes::ByteBuf::from(row.get::<_, Vec<u8>>(0)?))
        .map_err(|_| damaged())?;
    Ok(dir.join(OsString::from_vec(row.get(1)?)))
}

impl Layout {
    pub(in crate::store) fn baseline(&self) -> std::path::PathBuf {
        self.file("baseline")
    }
}

impl Table {
    pub(in crate::store) fn open(layout: &Layout) -> Result<Self> {
        let db = Index::connect(&layout.baseline())?;
        // A commit must be durable before `gc` drops the blobs of the items that it replaced.
        db.lock().execute_batch(&format!(
            "PRAGMA synchronous = FULL; PRAGMA recursive_triggers = ON; PRAGMA secure_delete = ON; BEGIN; {SCHEMA} COMMIT"
        ))?;
        Ok(Self(db))
    }

    /// The baseline as it is now, whatever is done to it later. `None` if the store has none.
    pub fn snapshot(layout: &Layout) -> Result<Option<Self>> {
        if !layout.baseline().exists() {
            return Ok(None);
        }
        let table = Self(Index::connect_to_snapshot(&layout.baseline())?);
        let is_begun = table.0.lock().table_exists(None, "facts")? && table.position()?.is_some();
        Ok(is_begun.then_some(table))
    }

    pub fn position(&self) -> Result<Option<Position>> {
        self.0.fact("position", None)
    }

    /// The query gives `dir`, `name`, `due` and `body`. `each` says whether to go on.
    fn visit(
        &self,
        query: &str,
        values: impl Params,
        mut each: impl FnMut(RelPath, Row) -> Result<bool>,
    ) -> Result<()> {
        let db = self.0.lock();
        let mut statement = db.prepare_cached(query)?;
        let mut rows = statement.query(values)?;
        while let Some(row) = rows.next()? {
            let body = row.get_ref(3)?.as_blob().map_err(|_| damaged())?;
            let item = unseal(body, None)?;
            let is_due = row.get(2)?;
            if !each(path_of(row)?, Row { item, is_due })? {
                break;
            }
        }
        Ok(())
    }

    fn rows(&self, query: &str, values: impl Params) -> Result<Vec<(RelPath, Row)>> {
        let mut rows = Vec::new();
        self.visit(query, values, |path, row| {
            rows.push((path, row));
            Ok(true)
        })?;
        Ok(rows)
    }

    pub fn get(&self, path: &RelPath) -> Result<Option<Row>> {
        let found = self.rows(
            "SELECT dir, name, due, body FROM items WHERE dir = ? AND name = ?",
            key(path),
        )?;
        Ok(found.into_iter().next().map(|(_, row)| row))
    }

    /// In order.
    pub fn names(&self, dir: &RelPath) -> Result<Vec<OsString>> {
        let query = "SELECT name FROM items WHERE dir = ? AND name > x'' ORDER BY name";
        (self.0).rows(query, [dir.as_bytes()], |row| {
            row.get(0).map(OsString::from_vec)
        })
    }

    pub fn of_inode(&self, ino: Ino) -> Result<Vec<(RelPath, Row)>> {
        self.rows(
            "SELECT dir, name, due, body FROM items WHERE ino = ?",
            [ino.0 as i64],
        )
    }

    /// A copy of the inode, under any name that it has or has lately had.
    pub fn copy_of(&self, ino: Ino) -> Result<Option<Item>> {
        let query = "SELECT dir, name, due, body FROM items WHERE ino = ?1 AND kind = 0
            UNION ALL SELECT x'', x'', 0, body FROM moved WHERE ino = ?1 LIMIT 1";
        Ok(self
            .rows(query, [ino.0 as i64])?
            .pop()
            .map(|(_, row)| row.item))
    }

    pub fn due(&self, most: u32) -> Result<Vec<(RelPath, Row)>> {
        self.rows(
            "SELECT dir, name, due, body FROM items INDEXED BY due WHERE due LIMIT ?",
            [most],
        )
    }

    /// Visits every item, by inode number, until `each` returns false.
    pub fn scan(&self, mut each: impl FnMut(RelPath, Item) -> Result<bool>) -> Result<()> {
        self.visit(
            "SELECT dir, name, due, body FROM items ORDER BY ino, dir, name",
            [],
            |path, row| each(path, row.item),
        )
    }

    /// Up to `most` files with a copy, picked at random.
    pub fn sample(&self, most: u32) -> Result<Vec<(RelPath, Row)>> {
        let query = "SELECT dir, name, due, body FROM items
            WHERE rowid IN (SELECT rowid FROM items WHERE kind = 0 ORDER BY random() LIMIT ?)";
        self.rows(query, [most])
    }

    /// The item's copy: the whole file first, then what has replaced parts of it. Empty if it has none.
    pub fn parts(&self, item: &Item) -> Result<Vec<Saved>> {
        let Holds::Layers(stack) = &item.holds else {
            let range = 0..item.meta.size;
            let whole = item.body().cloned().map(|body| Saved { range, body });
            return Ok(Vec::from_iter(whole));
        };
        let query = "SELECT body FROM layers WHERE ino = ? AND first = ? AND seq <= ? ORDER BY seq";
        let key = [item.meta.ino.0, stack.first.0, item.seq.0].map(|number| number as i64);
        let mut parts = Vec::new();
        for body in self.0.rows(query, key, |row| row.get::<_, Vec<u8>>(0))? {
            parts.extend(unseal::<Layer>(&body, None)?.parts);
        }
        Ok(parts)
    }

    pub(in crate::store) fn has_stack(&self, ino: Ino, first: Seq) -> Result<bool> {
        let query = "SELECT 1 FROM layers WHERE ino = ?1 AND first = ?2 AND seq = ?2";
        self.0.has_row(query, [ino.0 as i64, first.0 as i64])
    }

    /// Visits the bodies of every copy, those that have moved too.
    pub(in crate::store) fn bodies(&self, mut each: impl FnMut(&Body) -> Result<()>) -> Result<()> {
        let query = "SELECT dir, name, due, body FROM items WHERE kind = 0 UNION ALL SELECT x'', x'', 0, body FROM moved";
        self.visit(query, [], |_, row| {
            let parts = self.parts(&row.item)?;
            parts.iter().try_for_each(|part| each(&part.body))?;
            Ok(true)
        })
    }

    pub(in crate::store) fn largest_copies(
        &self,
        each: impl FnMut(RelPath, Row) -> Result<bool>,
    ) -> Result<()> {
        let query = "SELECT dir, name, due, body FROM (SELECT rowid AS id FROM items WHERE kind = 0 AND size > 0 ORDER BY size DESC)
            CROSS JOIN items ON items.rowid = id";
        self.visit(query, [], each)
    }

    /// The largest first. Regenerable trees do not count.
    pub fn left_out(&self, most: u32) -> Result<Vec<(RelPath, u64, Omitted)>> {
        let query = "SELECT dir, name, due, body FROM items INDEXED BY left_out WHERE kind = 3 AND NOT due ORDER BY size DESC LIMIT ?";
        let rows = self.rows(query, [most])?.into_iter();
        Ok(rows
            .filter_map(|(path, row)| Some((path, row.item.meta.size, row.item.omitted()?)))
            .collect())
    }

    /// Of the files that have a copy, and of those that are left out.
    pub fn totals(&self) -> Result<[Total; 2]> {
        let total = |kind: RowKind| {
            let query = "SELECT count, size FROM totals WHERE kind = ?";
            let read = |row: &rusqlite::Row<'_>| Ok((unsigned(row, 0)?, unsigned(row, 1)?));
            (self.0.row(query, [kind as i64], read)?).ok_or_else(damaged)
        };
        Ok([total(RowKind::Copied)?, total(RowKind::LeftOut)?])
    }

    /// The held files that it needs.
    pub(in crate::store) fn held(&self) -> Result<Vec<u64>> {
        let query = "SELECT held FROM items WHERE held IS NOT NULL UNION SELECT held FROM moved WHERE held IS NOT NULL";
        let mut held = self.0.numbers(query)?;
        // A snapshot of a baseline from before format 5 has no such table.
        if self.0.lock().table_exists(None, "layers")? {
            let query = "SELECT held FROM layers WHERE first = seq AND held IS NOT NULL";
            held.extend(self.0.numbers(query)?);
        }
        Ok(held)
    }

    /// All of them, or none.
    pub(in crate::store) fn apply(&self, edits: &[ItemEdit]) -> Result<()> {
        self.0.begin()?;
        let applied = edits
            .iter()
            .try_for_each(|edit| self.make(edit))
            .and_then(|()| self.0.commit());
        applied.inspect_err(|_| _ = self.0.run("ROLLBACK", []))
    }

    fn make(&self, edit: &ItemEdit) -> Result<()> {
        match edit {
            ItemEdit::Put(path, row) => {
                let (item, (dir, name)) = (&row.item, key(path));
                let kind = match item.omitted() {
                    Some(Omitted::Regenerable | Omitted::Inherited) => RowKind::Regenerable,
                    Some(_) => RowKind::LeftOut,
                    None if item.meta.is_dir() => RowKind::Directory,
                    None => RowKind::Copied,
                };
                let held = item
                    .body()
                    .and_then(|body| body.loose_file())
                    .map(|id| id.0 as i64);
                let size = if item.meta.is_file() {
                    item.meta.size
                } else {
                    0
                };
                self.0.run(
                    "INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    params![
                        dir,
                        name,
                        item.meta.ino.0 as i64,
                        kind as i64,
                        size as i64,
                        row.is_due,
                        held,
                        seal(item)?
                    ],
                )?;
                self.add_layers(item)?;
            }
            ItemEdit::Remove(path) => {
                let bounds = bounds(path);
                let set_aside = subtree!(
                    "INSERT OR REPLACE INTO moved SELECT ino, held, body FROM items WHERE kind = 0 AND size > 0 AND"
                );
                self.0.run(set_aside, rusqlite::params_from_iter(&bounds))?;
                self.0.run(
                    subtree!("DELETE FROM items WHERE"),
                    rusqlite::params_from_iter(&bounds),
                )?;
            }
            ItemEdit::Reach(position) => self.0.set_fact("position", position)?,
        }
        Ok(())
    }

    fn add_layers(&self, item: &Item) -> Result<()> {
        let Holds::Layers(stack) = &item.holds else {
            return Ok(());
        };
        let (ino, first) = (item.meta.ino.0 as i64, stack.first.0 as i64);
        stack.new.iter().try_for_each(|layer| {
            let held = layer.bodies().find_map(Body::loose_file);
            let (seq, held) = (layer.seq.0 as i64, held.map(|id| id.0 as i64));
            (self.0).put("layers", params![ino, first, seq, held, seal(layer)?])
        })
    }

    /// Deletes the layers that no item has, and releases their held files.
    fn drop_unused_stacks(&self) -> Result<()> {
        let query = "SELECT ino, first FROM layers WHERE first = seq";
        for key in self.0.rows(query, [], |row| <(i64, i64)>::try_from(row))? {
            let has_it = |(_, row): &(RelPath, Row)| matches!(&row.item.holds, Holds::Layers(it) if it.first.0 as i64 == key.1);
            if !self.of_inode(Ino(key.0 as u64))?.iter().any(has_it) {
                let release = "INSERT OR IGNORE INTO released SELECT held FROM layers WHERE ino = ? AND first = ? AND held IS NOT NULL";
                self.0.run(release, key)?;
                (self.0).run("DELETE FROM layers WHERE ino = ? AND first = ?", key)?;
            }
        }
        Ok(())
    }

    pub(in crate::store) fn copies_within(&self, path: &RelPath) -> Result<Vec<(RelPath, Row)>> {
        if path.is_root() {
            return self.rows("SELECT dir, name, due, body FROM items WHERE kind = 0", []);
        }
        self.rows(
            subtree!("SELECT dir, name, due, body FROM items WHERE kind = 0 AND"),
            rusqlite::params_from_iter(bounds(path)),
        )
    }

    /// Has what is left out tried again, and with `directories`, each of those listed again.
    pub fn make_due(&self, directories: bool) -> Result<()> {
        let statement = if directories {
            "UPDATE items SET due = 1 WHERE kind != 0"
        } else {
            "UPDATE items INDEXED BY left_out SET due = 1 WHERE kind = 3"
        };
        self.0.run(statement, []).map(drop)
    }

    /// Forgets the files that have moved. Returns the held files that no item needs any more.
    pub(in crate::store) fn tidy(&self) -> Result<Vec<HeldId>> {
        let empty = |table: &str| match self.0.has_row(&format!("SELECT 1 FROM {table}"), [])? {
            true => self.0.batch(&format!("DELETE FROM {table}")),
            false => Ok(()),
        };
        empty("moved")?;
        self.drop_unused_stacks()?;
        let unused = self.0.numbers(
            "SELECT held FROM released WHERE NOT EXISTS (SELECT 1 FROM items WHERE items.held = released.held)
            AND NOT EXISTS (SELECT 1 FROM layers WHERE first = seq AND layers.held = released.held)",
        )?;
        empty("released")?;
        self.0.rest()?;
        Ok(unused.into_iter().map(HeldId).collect())
    }
}

/// The values for `subtree!`. `0` is the byte after `/`.
fn bounds(path: &RelPath) -> [Vec<u8>; 5] {
    let ((dir, name), own) = (key(path), path.as_bytes());
    [
        dir,
        name.to_vec(),
        own.to_vec(),
        [own, b"/"].concat(),
        [own, b"0"].concat(),
    ]
}
