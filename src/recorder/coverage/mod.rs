//! Whether a change is saved, for how long, and on whose room: the quota's, or the disk's.
//!
//! Capture decides none of that itself. Whatever is left out here leaves a record of why, which is
//! what reports read.

mod gaps;
mod skipped;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashSet;

use super::actors::Attribution;
use super::place::{Place, Route};
use crate::error::Result;
use crate::policy::{Action, Rules, Treatment, is_disk_image};
use crate::store::{
    Change, Class, Exemption, Index, LARGE_DELETION, Loss, Need, Room, StepId, Store,
};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{self, Ino, Meta, RelPath, RootDir, Timestamp};
use gaps::OpenGaps;
use skipped::SkippedLosses;

/// One place may save this part of the quota in a day, in versions that are less than an hour old.
const CHURN_SHARE: u64 = 100;
const HOUR: i64 = 3600 * SECOND;
const MOST_COUNTED: usize = 100_000;

pub struct Coverage {
    store: Arc<Store>,
    tree: RootDir,
    rules: RwLock<Arc<Rules>>,
    pub gaps: OpenGaps,
    skipped: SkippedLosses,
    /// When history began.
    began: Timestamp,
    pub is_home: bool,
    /// Whether a file can move from the tree into the store without a copy.
    pub store_is_near: bool,
    /// Inodes that were moved to where less is kept. They, and all in them, are kept as before.
    pub(super) adopted: RwLock<FxHashSet<Ino>>,
    /// For each program's directory in a home, when its day began and the bytes of young versions since.
    churn: Mutex<HashMap<RelPath, (Timestamp, u64)>>,
    /// The bytes that each step of the user's has deleted outside the repositories of a home.
    deleted: Mutex<HashMap<StepId, u64>>,
}

/// Whether an inode that goes from one treatment to the other could be lost sooner.
pub fn is_demotion(from: Treatment, to: Treatment) -> bool {
    from >= Some(Class::Source) && to < Some(Class::Source)
}

/// Roughly, the directory of one program.
fn program_dir(path: &RelPath) -> RelPath {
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

impl Coverage {
    pub(super) fn load(store: Arc<Store>, tree: RootDir) -> Result<Self> {
        Ok(Self {
            rules: RwLock::default(),
            gaps: OpenGaps::new(store.clone()),
            began: store.read(Index::base)?.keep_start.time,
            skipped: SkippedLosses::default(),
            is_home: store.layout.is_home(),
            store_is_near: sys::can_rename_between(&tree, &store.held.dir),
            adopted: RwLock::new(store.read(|index| index.adopted())?.into_iter().collect()),
            churn: Mutex::default(),
            deleted: Mutex::default(),
            store,
            tree,
        })
    }

    pub(super) fn configure(&self, rules: Arc<Rules>) {
        *self.rules.write() = rules;
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.read().clone()
    }

    /// How changes at the end of `route` are kept.
    pub(super) fn treatment(&self, route: &Route, is_dir: bool) -> Treatment {
        let rules = self.rules.read();
        let (treatment, rule) = rules.treatment(&route.path, is_dir, route.outermost_tag);
        rule.inspect(|rule| rule.hit());
        match (treatment, route.innermost_adopted) {
            (None, Some(_)) => Some(Class::Source),
            (Some(Class::Regenerable { depth }), Some(adopted)) if depth <= adopted => {
                Some(Class::Source)
            }
            _ => treatment,
        }
    }

    /// Call when `who` destroys contents at a place that is not captured. `changed_by` is the step that
    /// changed the inode last. What a step has made itself is no loss.
    pub(super) fn note_loss(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        meta: &Meta,
        changed_by: StepId,
    ) {
        let is_own =
            changed_by == who.author.step && born(meta).plus(2 * FILE_CLOCK_LAG) >= who.step_began;
        if !is_own && !who.is_unsaved {
            self.skipped
                .note(&self.store, &self.rules(), who, &place.path);
        }
    }

    /// Whether an inode that makes this move must go on being kept as before.
    pub(super) fn adopts(&self, meta: &Meta, from: &Place<'_>, to: &Place<'_>) -> bool {
        // A pattern with a slash inside can skip a directory's children under its new name only.
        let may_hide = meta.is_dir()
            && from.treatment >= Some(Class::Source)
            && self.rules.read().skips_by_position(&to.path);
        may_hide || is_demotion(from.treatment, to.treatment)
    }

    pub(super) fn set_adopted(&self, ino: Ino, is_adopted: bool) {
        let mut adopted = self.adopted.write();
        _ = if is_adopted {
            adopted.insert(ino)
        } else {
            adopted.remove(&ino)
        };
    }

    /// Whether this is the user's own change in a home, outside any repository. No quota refuses
    /// such a change, and what it saves gives way to a full disk.
    fn is_everyday(&self, who: &Attribution, place: &Place<'_>) -> bool {
        self.is_home && !place.is_in_repository && who.agent.is_none() && !who.is_rewind
    }

    pub(super) fn find_room(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        need: Need,
    ) -> io::Result<Room> {
        self.store.find_room(need, self.is_everyday(who, place))
    }

    pub(super) fn admit_growth(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        bytes: u64,
    ) -> io::Result<()> {
        // The store's disk is no concern of a file on another.
        let bytes = if self.store_is_near { bytes } else { 0 };
        let may_refuse = !who.is_rewind && !self.is_everyday(who, place);
        self.store.admit_growth(bytes, may_refuse)
    }

    /// Whether a ctime may be from a gap before this daemon began.
    pub(super) fn may_be_from_gap(&self, ctime: Timestamp) -> bool {
        self.began < ctime && ctime <= self.store.opened
    }

    pub(super) fn is_disk_image(&self, who: &Attribution, place: &Place<'_>, meta: &Meta) -> bool {
        self.is_home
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
        // A rule can be wrong about what a cache holds. What the step itself made there is only churn.
        let may_be_precious = || {
            let rules = self.rules.read();
            who.agent.is_some()
                && born(meta) <= who.step_began
                && rules
                    .find(Action::Regenerable, &place.path, meta.is_dir())
                    .is_some()
        };
        match class {
            Class::Source if self.is_everyday(who, place) => (class, Some(Exemption::Yielding)),
            Class::Source | Class::Keep => (class, Some(Exemption::Deletion)),
            _ if may_be_precious() => (Class::Source, Some(Exemption::DeletionInCache)),
            _ => (class, None),
        }
    }

    /// Finds room for the `bytes` of a removal, of which `copied` are written again. Returns why they
    /// are not kept, if they are not.
    pub(super) fn admit_removal(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        change: &mut Change,
        bytes: u64,
        copied: u64,
    ) -> io::Result<Option<Loss>> {
        let Some(exemption) = change.exemption else {
            let need = Need {
                is_removal: true,
                ..who.need(bytes, change.class)
            };
            let room = self.find_room(who, place, need)?;
            change.exemption = (room == Room::BeyondQuota).then_some(Exemption::Yielding);
            return Ok((room == Room::None).then_some(Loss::NotKept));
        };
        let yields = exemption == Exemption::Yielding;
        if yields && self.gives_space_back(who.author.step, bytes) {
            Ok(Some(Loss::NoRoom))
        } else if self.store.has_room_for_deletion(copied) || who.is_rewind {
            Ok(None)
        } else if yields {
            self.without_room_for(bytes).map(Some)
        } else {
            Err(self.store.refuse(bytes, false))
        }
    }

    /// Whether a deletion of the user's frees its `bytes` at once, because it is a large one and the disk is full.
    fn gives_space_back(&self, step: StepId, bytes: u64) -> bool {
        let mut deleted = self.deleted.lock();
        if deleted.len() >= MOST_COUNTED {
            deleted.clear();
        }
        let by_step = deleted.entry(step).or_default();
        *by_step += bytes;
        // A small file waits until its space turns out to be needed.
        *by_step >= LARGE_DELETION
            && bytes >= LARGE_DELETION / 16
            && self.store_is_near
            && self.store.is_below_floor()
    }

    /// The answer to a deletion of the user's for whose copy the store's disk has no room.
    fn without_room_for(&self, bytes: u64) -> io::Result<Loss> {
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
        Err(sys::errno(sys::ENOSPC))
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
        if !may_churn || !self.is_everyday(who, place) {
            return class;
        }
        let now = Timestamp::now();
        if Timestamp::saturating(meta.mtime) < now.plus(-HOUR) {
            return class;
        }
        let (mut churn, busy) = (self.churn.lock(), program_dir(&place.path));
        if churn.len() >= MOST_COUNTED {
            churn.clear();
        }
        let (began, saved) = churn.entry(busy.clone()).or_insert((now, 0));
        if *began < now.plus(-24 * HOUR) {
            (*began, *saved) = (now, 0);
        }
        // Whatever its size, the first version is no churn.
        if std::mem::replace(saved, *saved + bytes) <= self.store.limits().quota / CHURN_SHARE {
            return class;
        }
        self.store.report_trouble(format!("{busy} kept changing, so for a day its versions that are less than an hour old expire first; a `skip` or `keep` rule decides otherwise"));
        Class::Regenerable {
            depth: place.path.names().count() as u32,
        }
    }
}
