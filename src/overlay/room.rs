//! How long what a change destroys is kept, and on whose room: the quota's, or the disk's.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;

use parking_lot::Mutex;

use super::Overlay;
use super::actors::Attribution;
use super::place::Place;
use crate::policy::{Action, is_disk_image};
use crate::store::{Class, Exemption, LARGE_DELETION, Loss, Need, Room, StepId};
use crate::sys::clock::SECOND;
use crate::sys::{self, Meta, RelPath, Timestamp};

/// One place may save this part of the quota in a day, in versions that are less than an hour old.
const CHURN_SHARE: u64 = 100;
const HOUR: i64 = 3600 * SECOND;
const MOST_COUNTED: usize = 100_000;

/// What the user's programs have had saved outside the repositories of a home.
#[derive(Debug, Default)]
pub struct Shares {
    /// For each place, when its day began and the bytes of young versions since.
    churn: Mutex<HashMap<RelPath, (Timestamp, u64)>>,
    deleted: Mutex<HashMap<StepId, u64>>,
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

fn born(meta: &Meta) -> Timestamp {
    if meta.btime.0 == 0 {
        Timestamp::saturating(meta.mtime)
    } else {
        meta.btime
    }
}

impl Overlay {
    /// `Some` for the user's own change in a home, outside any repository.
    fn shares(&self, who: &Attribution, place: &Place<'_>) -> Option<&Shares> {
        let home = self.home.as_ref()?;
        (!place.is_in_repository && who.agent.is_none() && !who.is_rewind).then_some(&home.shares)
    }

    /// Finds room for a change that is no deletion. No quota locks the owner out of their home.
    pub(super) fn admit(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        bytes: u64,
        class: Class,
    ) -> io::Result<Room> {
        self.find_room(who, place, who.need(bytes, class))
    }

    pub(super) fn find_room(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        need: Need,
    ) -> io::Result<Room> {
        self.store
            .find_room(need, self.shares(who, place).is_some())
    }

    pub(super) fn admit_growth(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        bytes: u64,
    ) -> io::Result<()> {
        // The store's disk is no concern of a file on another.
        let bytes = if self.store_is_near { bytes } else { 0 };
        self.store
            .admit_growth(bytes, !who.is_rewind && self.shares(who, place).is_none())
    }

    pub(super) fn is_disk_image(&self, who: &Attribution, place: &Place<'_>, meta: &Meta) -> bool {
        self.home.is_some()
            && !who.is_rewind
            && place.treatment == Some(Class::Source)
            && is_disk_image(&place.path, meta.size)
    }

    /// The class of a removal, and why the quota has no say in it. `is_replaced` is for a rename over the file.
    pub(super) fn terms_of_removal(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        class: Class,
        meta: &Meta,
        is_replaced: bool,
    ) -> (Class, Option<Exemption>) {
        // That is how programs save, and the versions that they leave behind do add to the disk.
        let is_new = || born(meta) > self.store.opened.max(Timestamp::now().plus(-HOUR));
        // So does the copy of a file that lives on under another name.
        if (is_replaced && is_new()) || meta.has_other_names() {
            return (self.class_for(who, place, class, meta, meta.size), None);
        }
        if !class.is_regenerable() {
            let yields = class == Class::Source && self.shares(who, place).is_some();
            return (
                class,
                Some(if yields {
                    Exemption::Yielding
                } else {
                    Exemption::Deletion
                }),
            );
        }
        // A rule can be wrong about what a cache holds. What the step itself made there is only churn.
        let is_by_rule = || {
            self.guards
                .rules()
                .find(Action::Regenerable, &place.path, meta.is_dir())
                .is_some()
        };
        if who.agent.is_some() && born(meta) <= who.step_began && is_by_rule() {
            (Class::Source, Some(Exemption::DeletionInCache))
        } else {
            (class, None)
        }
    }

    /// Whether a deletion of the user's frees its `bytes` at once, because it is a large one and the disk is full.
    pub(super) fn gives_space_back(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        bytes: u64,
    ) -> bool {
        let Some(shares) = self.shares(who, place) else {
            return false;
        };
        let mut deleted = shares.deleted.lock();
        if deleted.len() >= MOST_COUNTED {
            deleted.clear();
        }
        let by_step = deleted.entry(who.author.step).or_default();
        *by_step += bytes;
        *by_step >= LARGE_DELETION && self.store_is_near && self.store.is_below_floor()
    }

    /// The answer to a deletion of the user's for whose copy the store's disk has no room.
    pub(super) fn without_room_for(&self, bytes: u64) -> io::Result<Loss> {
        let is_full =
            sys::space(&self.tree).is_ok_and(|space| space.free < self.store.limits().floor);
        if is_full || bytes < LARGE_DELETION {
            return Ok(Loss::NoRoom);
        }
        // Keeping the file locks nobody out, so this is no refusal that is tried again unsaved.
        self.store.report_trouble(format!(
            "a file of {bytes} bytes was not deleted, because the store's disk has no room for it; \
             free some there, or add a `skip` rule for the file"
        ));
        Err(sys::errno(libc::ENOSPC))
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
        let may_churn =
            class == Class::Source && meta.is_file() && !self.is_disk_image(who, place, meta);
        let Some(shares) = self.shares(who, place).filter(|_| may_churn) else {
            return class;
        };
        let now = Timestamp::now();
        if Timestamp::saturating(meta.mtime) < now.plus(-HOUR) {
            return class;
        }
        let (mut churn, busy) = (shares.churn.lock(), place_of(&place.path));
        if churn.len() >= MOST_COUNTED {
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
