//! The owner of a home is never locked out of it, not by a full disk and not by a failing store.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;

use parking_lot::Mutex;

use super::actors::Attribution;
use super::place::Place;
use super::room::Shares;
use super::{Caller, Overlay};
use crate::store::{Blind, Change, Event, Gap, GapCause};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{self, Ino, RelPath, Timestamp};

/// Beyond this many paths, only the gap says that they passed unsaved.
const MOST_MARKED: usize = 100_000;

#[derive(Debug, Default)]
pub struct Home {
    /// The time in which changes have passed unsaved, and the paths that have been marked in it.
    unsaved: Mutex<(Option<Gap>, HashSet<RelPath>)>,
    pub shares: Shares,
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
        let is_full = |err: &io::Error| err.raw_os_error() == Some(libc::ENOSPC);
        let refusal = match change(caller) {
            Err(err) if is_full(&err) && self.store.give_back(0) => change(caller),
            done => done,
        };
        let refusal = match refusal {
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
            "the disk was full or the store was failing, so a change outside any repository passed unsaved"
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
}
