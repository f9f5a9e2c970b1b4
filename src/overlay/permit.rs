//! Asks the guards about each kind of change, and records what they refuse.

use std::io;
use std::os::fd::AsFd;

use super::actors::Attribution;
use super::place::Place;
use super::rename::Move;
use super::{Caller, Overlay, Stale};
use crate::policy::guard::Objection;
use crate::policy::{Action, git_index};
use crate::store::{Class, Event};
use crate::sys::{self, Meta, NewNode, RelPath};

impl Overlay {
    fn refuse(
        &self,
        who: &Attribution,
        path: &RelPath,
        action: &str,
        objection: Option<Objection>,
    ) -> io::Result<()> {
        let Some(Objection { rule, errno }) = objection else {
            return Ok(());
        };
        if self.store.admit(who.need(0, Class::Source)).is_ok() {
            _ = self.store.note(&[Event::Refused {
                by: who.author,
                path: path.clone(),
                action: action.into(),
                rule,
            }]);
        }
        Err(sys::errno(errno))
    }

    /// Logs that an agent asked `overlayctl` for something that only the user may.
    pub fn log_refused_request(&self, pid: u32, action: &str) {
        if let Ok(who) = self.attribute(
            &Caller {
                pid,
                ..Caller::own()
            },
            None,
        ) {
            _ = self.refuse(
                &who,
                &RelPath::root(),
                action,
                Some(Objection::new("only the user may")),
            );
        }
    }

    pub(super) fn permit(
        &self,
        who: &Attribution,
        path: &RelPath,
        is_dir: bool,
        action: &str,
    ) -> io::Result<()> {
        let objection = self.guards.objection(who, path, is_dir);
        self.refuse(who, path, action, objection)
    }

    /// A sandbox needs a mount point for each path that it hides, even one that does not exist.
    /// Returns whether this is one, and passes only for that reason.
    pub(super) fn permit_creation(
        &self,
        who: &Attribution,
        path: &RelPath,
        new: NewNode<'_>,
    ) -> io::Result<bool> {
        let is_dir = matches!(new, NewNode::Dir { .. });
        let objection = self.guards.objection(who, path, is_dir);
        if objection.is_some() && who.is_sandbox && (is_dir || matches!(new, NewNode::File { .. }))
        {
            return Ok(true);
        }
        self.refuse(who, path, "create", objection).map(|()| false)
    }

    /// Writeback always passes. One page holds the stores of every program that maps it.
    pub(super) fn permit_alter(
        &self,
        caller: &Caller,
        who: &Attribution,
        meta: &Meta,
        places: &[Place<'_>],
    ) -> io::Result<()> {
        if caller.is_writeback {
            return Ok(());
        }
        self.permit_names(who, meta, places, "change")
    }

    /// Judges a change to an inode by each of its names. `places` are those that are known.
    pub(super) fn permit_names(
        &self,
        who: &Attribution,
        meta: &Meta,
        places: &[Place<'_>],
        action: &str,
    ) -> io::Result<()> {
        places
            .iter()
            .try_for_each(|place| self.permit(who, &place.path, meta.is_dir(), action))?;
        self.other_paths(who, meta, places)?
            .iter()
            .try_for_each(|path| self.permit(who, path, false, action))
    }

    /// Whether `permit_names` would refuse a change to a file.
    pub(super) fn forbids_any_name(
        &self,
        who: &Attribution,
        meta: &Meta,
        places: &[Place<'_>],
    ) -> io::Result<bool> {
        let Some(agent) = self.guards.restricted(who) else {
            return Ok(false);
        };
        let forbids = |path: &RelPath| {
            agent.guards(path, false)
                || (self.guards.rules().find(Action::Protect, path, false)).is_some()
        };
        Ok(places.iter().any(|place| forbids(&place.path))
            || self.other_paths(who, meta, places)?.iter().any(forbids))
    }

    /// A name that nobody has looked up may be the guarded one, so this searches for those.
    fn other_paths(
        &self,
        who: &Attribution,
        meta: &Meta,
        places: &[Place<'_>],
    ) -> io::Result<Vec<RelPath>> {
        let is_in_doubt = meta.has_other_names() && places.len() < meta.nlink as usize;
        let Some(agent) = self.guards.restricted(who).filter(|_| is_in_doubt) else {
            return Ok(Vec::new());
        };
        match places.first().filter(|_| self.home.is_some()) {
            None => self.find_other_names(meta.ino)?,
            // Package managers link thousands of files, and a link from a protected one is refused.
            Some(place) if place.treatment < Some(Class::Source) || place.path.in_git_dir() => {}
            Some(place) => {
                let nearby = place.path.ancestors().last().unwrap_or_default();
                let areas: Vec<_> = self
                    .guards
                    .rules()
                    .areas(Action::Protect)
                    .map(|area| if area.is_root() { nearby.clone() } else { area })
                    .collect();
                let guarded = agent.is_guarded().then_some(&nearby);
                self.find_names_in(meta.ino, &RelPath::outermost(areas.iter().chain(guarded)))?;
            }
        }
        self.names_of(meta.ino)?
            .iter()
            .map(|name| Ok(self.place(name.parent, &name.name, None, false)?.path))
            .collect()
    }

    pub(super) fn permit_removal(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        meta: &Meta,
    ) -> io::Result<()> {
        if (meta.is_dir() || meta.size == 0) && self.guards.is_mount_point(meta.ino) {
            return Ok(());
        }
        self.permit(who, &place.path, meta.is_dir(), "delete")?;
        self.check_brake(who, place, meta, "delete")
    }

    /// Counts a file whose contents an agent is about to destroy, in whole or in part.
    pub(super) fn check_brake(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        meta: &Meta,
        action: &str,
    ) -> io::Result<()> {
        let Some(agent) = who.agent.as_ref().filter(|_| self.guards.has_brake()) else {
            return Ok(());
        };
        if !self.counts_as_loss(who, place, meta, action) {
            return Ok(());
        }
        let was_braking = self.guards.is_braking();
        let objection = self.guards.count_loss(agent, who.author.step, meta.ino);
        if objection.is_some() && !was_braking {
            // From now on it guards nearly every file.
            self.beneath.invalidate(Stale::Guarded);
        }
        self.refuse(who, &place.path, action, objection)
    }

    /// Whether `check_brake` would refuse to overwrite the file.
    pub(super) fn would_brake(&self, who: &Attribution, place: &Place<'_>, meta: &Meta) -> bool {
        who.agent.as_ref().is_some_and(|agent| {
            self.guards
                .is_one_too_many(agent, who.author.step, meta.ino)
                && self.counts_as_loss(who, place, meta, "overwrite")
        })
    }

    fn counts_as_loss(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        meta: &Meta,
        action: &str,
    ) -> bool {
        let born = if meta.btime.0 == 0 {
            meta.ctime
        } else {
            meta.btime
        };
        // The file clock lags by a few milliseconds.
        let is_older = born.plus(sys::clock::SECOND / 50) < who.step_began;
        // Git replaces its own files all the time, and an agent that is stopped must still keep its state.
        let is_routine = || {
            (action != "delete" && place.path.in_git_dir())
                || self
                    .guards
                    .rules()
                    .find(Action::Spare, &place.path, false)
                    .is_some()
        };
        is_older && !meta.is_dir() && place.treatment >= Some(Class::Source) && !is_routine()
    }

    pub(super) fn permit_moves(
        &self,
        who: &Attribution,
        moves: &[Move<'_>],
        replaced: Option<(&Place<'_>, &Meta)>,
    ) -> io::Result<()> {
        let Some(agent) = self.guards.restricted(who) else {
            return Ok(());
        };
        let rules = self.guards.rules().clone();
        for moved in moves {
            let is_dir = moved.meta.is_dir();
            self.refuse(
                who,
                &moved.from.path,
                "move",
                agent.objection(&rules, &moved.from.path, is_dir, is_dir),
            )?;
            // Git replaces its index for every `add` and `status`, which is fine while the staged work stays.
            let keeps_staged = || {
                self.read_index(&moved.from)
                    .is_some_and(|new| agent.keeps_staged(&moved.to.path, &new))
            };
            if !(agent.guards_index(&moved.to.path) && keeps_staged()) {
                let action = if replaced.is_some() {
                    "replace"
                } else {
                    "create"
                };
                self.refuse(
                    who,
                    &moved.to.path,
                    action,
                    agent.objection(&rules, &moved.to.path, is_dir, is_dir),
                )?;
            }
            if is_dir
                && [&moved.from, &moved.to]
                    .iter()
                    .any(|end| rules.may_match_within(Action::Protect, &end.path))
            {
                let mut found = None;
                crate::sys::cores::at_full_priority(|| {
                    self.tree.scan(&moved.from.path, |path, meta| {
                        let names = [
                            Some(path.clone()),
                            path.rebased(&moved.from.path, &moved.to.path),
                        ];
                        found = names.into_iter().flatten().find_map(|path| {
                            Some((agent.objection(&rules, &path, meta.is_dir(), false)?, path))
                        });
                        found.is_none()
                    })
                })?;
                found.map_or(Ok(()), |(objection, path)| {
                    self.refuse(who, &path, "move", Some(objection))
                })?;
            }
        }
        Ok(())
    }

    fn read_index(&self, place: &Place<'_>) -> Option<Vec<git_index::Staging>> {
        let dir = self.dir(place.parent).ok()?;
        self.tree
            .numbering
            .at(&dir, place.name)
            .ok()
            .filter(Meta::is_file)?;
        git_index::read(&sys::fd_path(dir.as_fd()).join(place.name))
    }
}
