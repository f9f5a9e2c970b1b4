//! Renames: plain, over another name, and exchanges.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

use super::operation::Operation;
use super::permit;
use super::place::Place;
use super::remove::Victim;
use crate::store::{Class, Event, Op, Outcome};
use crate::sys::{self, Dir, Ino, Meta, RelPath};

/// A name, and its directory.
type NameInDir<'a> = ((Ino, &'a OsStr), &'a File);

/// One inode on its way from one name to another.
struct Move<'a> {
    meta: Meta,
    from: Place<'a>,
    to: Place<'a>,
    from_dir: &'a File,
    to_dir: &'a File,
    adopted: bool,
}

impl<'a> Move<'a> {
    fn plan(
        op: &Operation<'_>,
        (from, from_dir): NameInDir<'a>,
        (to, to_dir): NameInDir<'a>,
    ) -> io::Result<Self> {
        let meta = op.recorder.tree.numbering.at(from_dir, from.1)?;
        let from = op.place(from, Some(meta.ino), meta.is_dir())?;
        let to = op.place(to, None, meta.is_dir())?;
        if from.treatment.is_some() {
            op.at.note_unseen(&from, &meta)?;
        }
        Ok(Self {
            adopted: op.recorder.coverage.adopts(&meta, &from, &to),
            meta,
            from,
            to,
            from_dir,
            to_dir,
        })
    }

    /// Its departure and its arrival, which comes `arrives` entries later.
    fn records(&self, op: &Operation<'_>, class: Class, arrives: u8) -> io::Result<(Event, Event)> {
        let from = op.at.current_path(&self.from)?;
        let to = op.at.current_path(&self.to)?;
        let adopted = self.adopted;
        let mut out = op.change(Op::MovedOut { to, arrives }, &self.from, class, self.meta)?;
        let mut arrival = op.change(Op::MovedIn { from, adopted }, &self.to, class, self.meta)?;
        out.dir_mtime = Some(op.recorder.meta(self.from_dir)?.mtime);
        if self.from.parent != self.to.parent {
            return Ok((out.into(), op.in_dir(self.to_dir, arrival)?));
        }
        arrival.dir_mtime = out.dir_mtime;
        Ok((out.into(), arrival.into()))
    }

    /// Brings the tables in line with the move.
    fn settle(&self, op: &Operation<'_>) {
        if self.from.treatment.is_none() && self.to.treatment.is_some() {
            op.note_loss(&self.from, &self.meta);
        }
        if self.adopted {
            op.recorder.coverage.set_adopted(self.meta.ino, true);
        }
        let mut table = op.inodes.table().lock();
        table.add_name(&self.meta, self.to.parent, self.to.name);
        table.remove_name(self.meta.ino, self.from.parent, self.from.name);
        drop(table);
        op.at.recheck_tag(&self.to);
    }
}

pub fn rename(
    op: &Operation<'_>,
    from: (Ino, &OsStr),
    to: (Ino, &OsStr),
    flags: u32,
) -> io::Result<Vec<(Meta, RelPath, RelPath)>> {
    if flags & !(sys::RENAME_NOREPLACE | sys::RENAME_EXCHANGE) != 0 {
        return Err(sys::errno(sys::EINVAL));
    }
    let (from_dir, to_dir) = (op.inodes.dir(from.0)?, op.inodes.dir(to.0)?);
    let source = op.inodes.look(from.0, &from_dir, from.1, 0)?;
    let target = sys::found(op.inodes.look(to.0, &to_dir, to.1, 0))?;
    if target.is_some_and(|target| target.ino == source.ino) {
        return Ok(Vec::new());
    }
    let inodes = [source.ino, target.unwrap_or(source).ino];
    let locked = op.recorder.locks.lock_both(inodes[0], inodes[1]);

    let mut moves = vec![Move::plan(op, (from, &from_dir), (to, &to_dir))?];
    let mut replaced = None;
    match target {
        Some(_) if flags == sys::RENAME_EXCHANGE => {
            moves.push(Move::plan(op, (to, &to_dir), (from, &from_dir))?)
        }
        Some(target) => replaced = Some((op.place(to, Some(target.ino), target.is_dir())?, target)),
        None => {}
    }
    for moved in &moves {
        permit::movement(op, &moved.meta, &moved.from, &moved.to, replaced.is_some())?;
    }
    if let Some((place, target)) = &replaced {
        permit::loss(op, place, target, "replace")?;
    }
    op.check_seen(source.ino)?;
    let best = |moved: &Move<'_>| moved.from.treatment.max(moved.to.treatment);
    let class = moves.iter().filter_map(best).max();
    class
        .map(|class| op.admit(&moves[0].to, 0, class))
        .transpose()?;
    let victim = replaced.map(|(place, target)| Victim::save(op, &locked, place, &target, true));
    record_and_rename(op, &moves, class, victim.transpose()?, inodes, flags)?;
    let paths = |moved: Move<'_>| (moved.meta, moved.from.path, moved.to.path);
    Ok(moves.into_iter().map(paths).collect())
}

/// The entries are the victim's, all departures, then all arrivals. Without `class`, the moves have none.
fn record_and_rename(
    op: &Operation<'_>,
    moves: &[Move<'_>],
    class: Option<Class>,
    mut victim: Option<Victim<'_>>,
    inodes: [Ino; 2],
    flags: u32,
) -> io::Result<()> {
    let recorder = op.recorder;
    let (locks, restore, store) = (&recorder.locks, &recorder.restore, &recorder.store);
    let dirs = || moves.iter().filter(|moved| moved.meta.is_dir());
    // Moving a directory changes the path of every record below it, so it runs alone.
    let moves_dir = dirs().next().is_some();
    let _alone = moves_dir.then(|| locks.topology.write());
    let _no_moves = (!moves_dir).then(|| locks.topology.read());
    if op.recorder.coverage.gaps.is_exposed() {
        // The baseline drops what it has under the old name, where changes may have gone unwatched.
        let copied = dirs().filter(|moved| moved.from.treatment >= Some(Class::Source));
        let paths = copied.map(|moved| op.at.current_path(&moved.from));
        let rechecked = store.recheck(paths.collect::<io::Result<_>>()?, None);
        rechecked.map_err(|err| store.failure(err))?;
    }
    let (first, mut events) = (&moves[0], Vec::new());
    if class.is_none() {
        op.keep_trace_of_gap(&first.from, first.from_dir);
        op.keep_trace_of_gap(&first.to, first.to_dir);
    }
    if let Some(victim) = &mut victim {
        events.extend(victim.record(first.to_dir)?);
    }
    let victim_recorded = !events.is_empty();
    if let Some(class) = class {
        let records = moves
            .iter()
            .map(|moved| moved.records(op, class, moves.len() as u8));
        let (departures, arrivals): (Vec<_>, Vec<_>) = records.collect::<io::Result<_>>()?;
        events.extend(departures.into_iter().chain(arrivals));
    }
    let record = op.begin(&events)?;

    inodes.iter().for_each(|&ino| restore.note(&op.who, ino));
    dirs().for_each(|moved| restore.note_moved_dir(&op.who, moved.meta.ino));
    let (from_dir, to_dir) = (Dir::of(first.from_dir), Dir::of(first.to_dir));
    let rename = |flags| from_dir.rename(first.from.name, to_dir, first.to.name, flags);
    let renamed = match &mut victim {
        Some(victim) => victim.hold().and_then(|()| rename(flags)),
        // Something that came from beneath since the look would be destroyed unsaved.
        None if flags == 0 => match rename(sys::RENAME_NOREPLACE) {
            Err(err) if err.raw_os_error() == Some(sys::EINVAL) => rename(0),
            renamed => renamed,
        },
        None => rename(flags),
    };

    let done = renamed.is_ok();
    let victim_ctime = victim.map(|victim| victim.settle(done));
    let mut ctimes = Vec::from_iter(victim_ctime.filter(|_| victim_recorded));
    if class.is_some() {
        // Both entries of a move are one change, so the inode must not seem to change between them.
        ctimes.extend(moves.iter().map(|moved| moved.meta.ctime));
        ctimes.extend(moves.iter().map(|moved| {
            let after = recorder.tree.numbering.at(moved.to_dir, moved.to.name);
            after.unwrap_or(moved.meta).ctime
        }));
    }
    if done {
        locks.dir_moves.fetch_add(moves_dir.into(), SeqCst);
        moves.iter().for_each(|moved| moved.settle(op));
    }
    if let Some(seq) = record {
        store.finish(Outcome::new(seq, done, ctimes));
    }
    renamed
}
