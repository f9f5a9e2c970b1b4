//! What differs when the mount is a whole home: its owner is never locked out, and no busy program
//! uses up the room of the repositories.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;

use parking_lot::Mutex;

use super::actors::Attribution;
use super::place::Place;
use super::{Caller, Overlay};
use crate::store::{Blind, Change, Class, Event, Gap, GapCause};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{self, Ino, Meta, RelPath, Timestamp};

/// Beyond this many paths, only the gap says that they passed unsaved.
const MOST_MARKED: usize = 100_000;
/// One place may save this part of the quota in a day, in versions that are less than an hour old.
const CHURN_SHARE: u64 = 100;
const HOUR: i64 = 3600 * SECOND;

#[derive(Debug, Default)]
pub struct Home {
    /// The time in which changes have passed unsaved, and the paths that have been marked in it.
    unsaved: Mutex<(Option<Gap>, HashSet<RelPath>)>,
    /// For each place, when its day began and the bytes of young versions since.
    churn: Mutex<HashMap<RelPath, (Timestamp, u64)>>,
}

/// Roughly, the directory of one program.
fn place_of(path: &RelPath) -> RelPath {
    let depth = match path.names().next().and_then(OsStr::to_str) {
        Some(".local" | ".var") => 3,
        Some(".config" | "snap") => 2,
        _ => 1,
    };
    path.names()
        .take(depth)
        .fold(RelPath::root(), |place, name| place.join(name))
}

impl Overlay {
    /// Makes a change. In a home, if the store cannot take one that the user makes outside any
    /// repository, it is made again without being saved.
    pub(super) fn or_unsaved<T>(
        &self,
        caller: &Caller,
        change: impl Fn(&Caller) -> io::Result<T>,
    ) -> io::Result<T> {
        self.record_earlier_events();
        let Some(home) = &self.home else {
            return change(caller);
        };
        let refusals = self.store.refusals();
        let refusal = match change(caller) {
            Err(err) if self.store.refusals() != refusals => err,
            done => return done,
        };
        if self.actors.agent_of(caller.pid).is_some() || self.actors.is_rewinder(caller.pid) {
            return Err(refusal);
        }
        let began = Timestamp::now().plus(-FILE_CLOCK_LAG);
        let done = change(&Caller {
            is_unsaved: true,
            ..*caller
        })
        .map_err(|_| refusal)?;
        home.unsaved
            .lock()
            .0
            .get_or_insert(Gap {
                from: began,
                to: began,
                cause: GapCause::Full,
            })
            .to = Timestamp::now();
        self.store.report_trouble(
            "the store was full or failing, so a change outside any repository passed unsaved"
                .into(),
        );
        Ok(done)
    }

    /// The place of a change that `who` is about to make.
    pub(super) fn place_for<'a>(
        &self,
        who: &Attribution,
        parent: Ino,
        name: &'a OsStr,
        ino: Option<Ino>,
        is_dir: bool,
    ) -> io::Result<Place<'a>> {
        let mut place = self.place(parent, name, ino, is_dir)?;
        let Some(home) = self
            .home
            .as_ref()
            .filter(|_| who.is_unsaved && place.treatment.is_some())
        else {
            return self.recheck_unwatched(&place, ino).map(|()| place);
        };
        if place.is_in_repository {
            return Err(sys::errno(libc::ENOSPC));
        }
        let (_, marked) = &mut *home.unsaved.lock();
        if marked.len() < MOST_MARKED && marked.insert(place.path.clone()) {
            _ = self
                .store
                .note(&[Change::blind(Blind::Beneath, place.path.clone()).into()]);
        }
        place.treatment = None;
        Ok(place)
    }

    /// Writes the gap of the changes that have passed unsaved. Call it before history is read.
    pub fn record_unsaved(&self) {
        let Some(home) = &self.home else { return };
        let (gap, marked) = &mut *home.unsaved.lock();
        if gap.is_some_and(|gap| self.store.note(&[Event::Gap(gap)]).is_ok()) {
            (*gap, *marked) = Default::default();
        }
    }

    /// The class in which to save `bytes` of a file. Once a place outside the repositories has had
    /// its share for the day, the young versions that the user's programs replace there expire first.
    pub(super) fn class_for(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        class: Class,
        meta: &Meta,
        bytes: u64,
    ) -> Class {
        let is_exempt = class != Class::Source
            || place.is_in_repository
            || who.agent.is_some()
            || who.is_rewind
            || !meta.is_file();
        let Some(home) = self.home.as_ref().filter(|_| !is_exempt) else {
            return class;
        };
        let now = Timestamp::now();
        if Timestamp::saturating(meta.mtime) < now.plus(-HOUR) {
            return class;
        }
        let (mut churn, busy) = (home.churn.lock(), place_of(&place.path));
        if churn.len() >= MOST_MARKED {
            churn.clear();
        }
        let (began, saved) = churn.entry(busy.clone()).or_insert((now, 0));
        if *began < now.plus(-24 * HOUR) {
            (*began, *saved) = (now, 0);
        }
        let (before, share) = (
            std::mem::replace(saved, *saved + bytes),
            self.store.limits().quota / CHURN_SHARE,
        );
        // Whatever its size, the first version is no churn.
        if before <= share {
            return class;
        }
        self.store.report_trouble(format!("{busy} kept changing, so for a day its versions that are less than an hour old expire first; a `skip` or `keep` rule decides otherwise"));
        Class::Regenerable {
            depth: place.path.names().count() as u32,
        }
    }
}
