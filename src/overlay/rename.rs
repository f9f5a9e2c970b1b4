//! Renames: plain, over another name, and exchanges.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

use super::actors::Attribution;
use super::place::Place;
use super::{Caller, Overlay};
use crate::policy::Treatment;
use crate::store::{Change, Class, Event, Op, Outcome};
use crate::sys::{self, Dir, Ino, Meta, NewNode, RelPath, Timestamp};

/// Whether an inode that goes from one treatment to the other could be lost sooner.
pub fn is_demotion(from: Treatment, to: Treatment) -> bool {
    from >= Some(Class::Source) && to < Some(Class::Source)
}

/// One inode on its way from one name to another.
pub struct Move<'a> {
    pub meta: Meta,
    pub from: Place<'a>,
    pub to: Place<'a>,
    from_dir: &'a File,
    to_dir: &'a File,
    adopted: bool,
}

impl Move<'_> {
    fn class(&self) -> Treatment {
        self.from.treatment.max(self.to.treatment)
    }
}

impl Overlay {
    pub fn rename(
        &self,
        caller: &Caller,
        from: (Ino, &OsStr),
        to: (Ino, &OsStr),
        flags: u32,
    ) -> io::Result<()> {
        let moved = self.or_unsaved(caller, |caller| {
            self.capture_and_rename(caller, from, to, flags & !libc::RENAME_WHITEOUT)
        })?;
        for (meta, from, to) in &moved {
            self.uncache_moved(meta, from, to);
        }
        // overlayfs needs this of its upper layer. The kernel keeps the directory locked until both are done.
        if flags & libc::RENAME_WHITEOUT != 0 {
            let whiteout = NewNode::Special {
                mode: libc::S_IFCHR,
                rdev: 0,
            };
            let made = self.make(caller, from.0, from.1, whiteout)?;
            // The kernel is not told of the new inode.
            self.forget(made.meta.ino, 1);
        }
        Ok(())
    }

    /// Returns each inode that has moved, with its old path and its new one.
    fn capture_and_rename(
        &self,
        caller: &Caller,
        from: (Ino, &OsStr),
        to: (Ino, &OsStr),
        flags: u32,
    ) -> io::Result<Vec<(Meta, RelPath, RelPath)>> {
        if flags & !(libc::RENAME_NOREPLACE | libc::RENAME_EXCHANGE) != 0 {
            return Err(sys::errno(libc::EINVAL));
        }
        let _open = self.locks.pass_gate()?;
        let who = self.attribute(caller, None)?;
        let (from_dir, to_dir) = (self.dir(from.0)?, self.dir(to.0)?);
        let source = self.observe(from.0, &from_dir, from.1, 0)?.meta;
        let target = sys::found(self.observe(to.0, &to_dir, to.1, 0))?.map(|found| found.meta);
        if target.is_some_and(|target| target.ino == source.ino) {
            return Ok(Vec::new());
        }
        let locked = self
            .locks
            .lock_both(source.ino, target.unwrap_or(source).ino);

        let mut moves = vec![self.plan_move(&who, from, &from_dir, to, &to_dir)?];
        let mut replaced = None;
        match target {
            Some(_) if flags == libc::RENAME_EXCHANGE => {
                moves.push(self.plan_move(&who, to, &to_dir, from, &from_dir)?)
            }
            Some(target) => {
                replaced = Some((
                    self.place_for(&who, to.0, to.1, Some(target.ino), target.is_dir())?,
                    target,
                ))
            }
            None => {}
        }
        self.permit_moves(
            &who,
            &moves,
            replaced.as_ref().map(|(place, meta)| (place, meta)),
        )?;
        replaced
            .iter()
            .try_for_each(|(place, meta)| self.check_brake(&who, place, meta, "replace"))?;
        self.check_seen(&who, source.ino)?;
        moves
            .iter()
            .filter_map(Move::class)
            .max()
            .map(|class| self.admit(&who, &moves[0].to, 0, class))
            .transpose()?;
        let mut victim = replaced
            .as_ref()
            .map(|(place, target)| {
                Ok::<_, io::Error>((place, self.save_victim(&locked, &who, place, target, true)?))
            })
            .transpose()?;

        // Moving a directory changes the path of every record below it, so it runs alone.
        let moves_dir = moves.iter().any(|moved| moved.meta.is_dir());
        let _topology = if moves_dir {
            (Some(self.locks.topology.write()), None)
        } else {
            (None, Some(self.locks.topology.read()))
        };
        if self.beneath.is_exposed() {
            // The baseline drops what it has under the old name, where changes may have gone unwatched.
            let dirs = moves.iter().filter(|moved| {
                moved.meta.is_dir()
                    && moved
                        .from
                        .treatment
                        .is_some_and(|class| !class.is_regenerable())
            });
            let paths = dirs
                .map(|moved| self.current_path(&moved.from))
                .collect::<io::Result<_>>()?;
            self.store
                .recheck(paths, None)
                .map_err(|err| self.store.failure(err))?;
        }
        let mut events: Vec<Event> = victim
            .as_mut()
            .map(|(place, victim)| self.removal(victim, place, &to_dir))
            .transpose()?
            .flatten()
            .into_iter()
            .collect();
        let victim_recorded = !events.is_empty();
        let moves_recorded = self.push_moves(&who, &moves, &mut events)?;
        let record = (!events.is_empty())
            .then(|| self.store.begin(&events))
            .transpose()?;

        target
            .iter()
            .chain([&source])
            .for_each(|meta| self.restore.note(Some(&who), meta.ino));
        moves
            .iter()
            .filter(|moved| moved.meta.is_dir())
            .for_each(|moved| self.restore.note_moved_dir(&who, moved.meta.ino));
        let rename = |flags| Dir::of(&from_dir).rename(from.1, Dir::of(&to_dir), to.1, flags);
        let renamed = match &mut victim {
            Some((_, victim)) => self.hold(victim).and_then(|()| rename(flags)),
            // Something that came from beneath since the look would be destroyed unsaved.
            None if flags == 0 => rename(libc::RENAME_NOREPLACE).or_else(|err| {
                if err.raw_os_error() == Some(libc::EINVAL) {
                    rename(0)
                } else {
                    Err(err)
                }
            }),
            None => rename(flags),
        };

        let done = renamed.is_ok();
        let mut ctimes: Vec<Timestamp> = victim
            .map(|(place, victim)| self.settle_victim(victim, place, done))
            .filter(|_| victim_recorded)
            .into_iter()
            .collect();
        if moves_recorded {
            // Both entries of a move are one change, so the inode must not seem to change between them.
            ctimes.extend(moves.iter().map(|moved| moved.meta.ctime));
            ctimes.extend(moves.iter().map(|moved| {
                self.tree
                    .numbering
                    .at(moved.to_dir, moved.to.name)
                    .map_or(moved.meta.ctime, |after| after.ctime)
            }));
        }
        if done {
            self.locks.dir_moves.fetch_add(moves_dir.into(), SeqCst);
            moves.iter().for_each(|moved| self.rename_node(moved));
        }
        if let Some(seq) = record {
            self.store.finish(Outcome::new(seq, done, ctimes));
        }
        let paths = |moved: Move<'_>| (moved.meta, moved.from.path, moved.to.path);
        renamed.map(|()| moves.into_iter().map(paths).collect())
    }

    fn plan_move<'a>(
        &self,
        who: &Attribution,
        from: (Ino, &'a OsStr),
        from_dir: &'a File,
        to: (Ino, &'a OsStr),
        to_dir: &'a File,
    ) -> io::Result<Move<'a>> {
        let meta = self.tree.numbering.at(from_dir, from.1)?;
        let (from, to) = (
            self.place_for(who, from.0, from.1, Some(meta.ino), meta.is_dir())?,
            self.place_for(who, to.0, to.1, None, meta.is_dir())?,
        );
        // A pattern with a slash inside can skip a directory's children under its new name only.
        let may_hide = meta.is_dir()
            && from.treatment >= Some(Class::Source)
            && self.guards.rules().skips_by_position(&to.path);
        if from.treatment.is_some() {
            self.note_unseen(&from, &meta)?;
        }
        Ok(Move {
            adopted: may_hide || is_demotion(from.treatment, to.treatment),
            meta,
            from,
            to,
            from_dir,
            to_dir,
        })
    }

    /// All departures, then all arrivals. Returns false if the moves are not captured.
    fn push_moves(
        &self,
        who: &Attribution,
        moves: &[Move<'_>],
        events: &mut Vec<Event>,
    ) -> io::Result<bool> {
        let Some(class) = moves.iter().filter_map(Move::class).max() else {
            return Ok(false);
        };
        let mut arrivals = Vec::new();
        for moved in moves {
            let (from, to) = (
                self.current_path(&moved.from)?,
                self.current_path(&moved.to)?,
            );
            let from_mtime = self.tree.numbering.of(moved.from_dir)?.mtime;
            let to_mtime = if moved.from.parent == moved.to.parent {
                from_mtime
            } else {
                self.tree.numbering.of(moved.to_dir)?.mtime
            };
            let entry = |op, path, mtime| {
                Event::from(Change {
                    dir_mtime: Some(mtime),
                    ..Change::new(op, who.author, path, class, moved.meta)
                })
            };
            events.push(entry(
                Op::MovedOut {
                    to: to.clone(),
                    arrives: moves.len() as u8,
                },
                from.clone(),
                from_mtime,
            ));
            arrivals.push(entry(
                Op::MovedIn {
                    from,
                    adopted: moved.adopted,
                },
                to,
                to_mtime,
            ));
        }
        events.extend(arrivals);
        Ok(true)
    }

    fn rename_node(&self, moved: &Move<'_>) {
        let mut inodes = self.inodes.lock();
        inodes.add_name(&moved.meta, moved.to.parent, moved.to.name);
        inodes.remove_name(moved.meta.ino, moved.from.parent, moved.from.name);
        inodes
            .adopted
            .extend(moved.adopted.then_some(moved.meta.ino));
        drop(inodes);
        self.recheck_tag(&moved.to);
    }
}
