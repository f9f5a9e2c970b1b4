//! Turns the draft of a merge into targets, and finds the places that two things want.

use std::collections::{BTreeMap, BTreeSet};

use super::draft::{MergeDraft, Outcome};
use crate::error::Result;
use crate::rewind::merge::{ConflictChoice, FileVersion};
use crate::rewind::{Given, GivenBytes, Target, Want};
use crate::store::Instant;
use crate::sys::xattr::Xattrs;
use crate::sys::{self, Meta, RelPath};
use crate::tree::{Doubt, NOW, OrDoubt, Split};

/// Files are carried in the goal up to these sizes, each and in all, so that the fork can go on changing.
const MOST_CARRIED: u64 = 8 << 20;
const MOST_CARRIED_IN_ALL: u64 = 32 << 20;

/// Something that is to be at a place.
struct Arrival {
    entry: usize,
    /// The live thing that it is or replaces.
    from: Option<RelPath>,
    /// It is a directory whose contents have arrivals of their own.
    is_shell: bool,
    /// It is the entry's new version, and not `from` as it is.
    is_new: bool,
}

#[derive(Default)]
struct Arrangement {
    arrivals: BTreeMap<RelPath, Arrival>,
    /// The live paths that go, with all below them.
    vacated: BTreeSet<RelPath>,
    /// The directories in which the draft changes something.
    busy: BTreeSet<RelPath>,
    contested: Vec<RelPath>,
}

impl Arrangement {
    fn arrive(&mut self, place: RelPath, arrival: Arrival) {
        match self.arrivals.get(&place) {
            Some(other) if other.is_shell && arrival.is_shell => {}
            Some(_) => self.contested.push(place),
            None => _ = self.arrivals.insert(place, arrival),
        }
    }

    fn is_vacated(&self, path: &RelPath) -> bool {
        path.ancestors().any(|above| self.vacated.contains(&above))
    }
}

/// Only root can make a file that is another user's.
fn own(meta: Meta) -> Meta {
    match sys::is_root() || meta.uid == sys::uid() {
        true => meta,
        false => Meta {
            uid: sys::uid(),
            gid: sys::gid(),
            mode: meta.mode & !(sys::S_ISUID | sys::S_ISGID),
            ..meta
        },
    }
}

impl MergeDraft<'_> {
    fn is_live_dir(&self, path: &RelPath) -> bool {
        self.live(path).is_some_and(|meta| meta.is_dir())
    }

    /// Whether the fork has deleted the live thing, and nothing stays in it.
    fn is_gone(&self, live: &RelPath, wanted_in: &BTreeSet<RelPath>) -> bool {
        let leaves = |path: RelPath| {
            self.entry_at(&path).is_some_and(|it| it.named.is_some())
                || self.is_gone(&path, wanted_in)
        };
        let is_emptied = || {
            let names = self.sides.ours.live_names(live);
            names.is_ok_and(|names| names.iter().map(|name| live.join(name)).all(leaves))
        };
        self.entry_at(live).is_some_and(|entry| {
            matches!(entry.outcome, Outcome::Gone)
                && (!self.is_live_dir(live)
                    || (self.place(entry).is_ok_and(|it| !wanted_in.contains(&it)) && is_emptied()))
        })
    }

    /// Moves a live thing: whole if the draft changes nothing in it, and else piece by piece.
    fn carry(
        &self,
        plan: &mut Arrangement,
        entry: usize,
        from: &RelPath,
        to: RelPath,
    ) -> OrDoubt<()> {
        let is_shell = self.is_live_dir(from)
            && (plan.busy.contains(from) || plan.busy.contains(&to) || self.is_live_dir(&to));
        let names = is_shell.then(|| self.sides.ours.live_names(from));
        for name in names.transpose()?.unwrap_or_default() {
            if !self.by_live.contains_key(&from.join(&name)) {
                self.carry(plan, entry, &from.join(&name), to.join(&name))?;
            }
        }
        let outcome = self.entry_at(from).map(|entry| &entry.outcome);
        let arrival = Arrival {
            entry,
            from: Some(from.clone()),
            is_shell,
            is_new: matches!(outcome, Some(Outcome::File(..) | Outcome::Dir(_))),
        };
        plan.arrive(to, arrival);
        Ok(())
    }

    fn arrange(&self) -> OrDoubt<Arrangement> {
        let places = self.entries.iter().map(|entry| self.place(entry));
        let places = places.collect::<OrDoubt<Vec<_>>>()?;
        let (mut plan, mut wanted_in) = (Arrangement::default(), BTreeSet::new());
        for (entry, place) in self.entries.iter().zip(&places) {
            plan.busy
                .extend(entry.live.iter().chain([place]).flat_map(RelPath::above));
            match entry.outcome {
                Outcome::Gone => {}
                Outcome::Dir(_) => {
                    wanted_in.extend(place.above());
                    plan.busy.insert(place.clone());
                }
                _ => wanted_in.extend(place.above()),
            }
        }
        for (number, (entry, place)) in self.entries.iter().zip(places).enumerate() {
            match (&entry.live, &entry.outcome) {
                (Some(live), _) if self.is_gone(live, &wanted_in) => {
                    _ = plan.vacated.insert(live.clone())
                }
                (Some(live), _) if *live != place => {
                    plan.vacated.insert(live.clone());
                    self.carry(&mut plan, number, live, place)?
                }
                (_, Outcome::Same | Outcome::Gone) => {}
                (from, outcome) => {
                    let arrival = Arrival {
                        entry: number,
                        from: from.clone(),
                        is_shell: matches!(outcome, Outcome::Dir(_)),
                        is_new: true,
                    };
                    plan.arrive(place, arrival)
                }
            }
        }
        Ok(plan)
    }

    /// The live thing that stays, and is in the way of an arrival.
    fn obstacle(&self, plan: &Arrangement, place: &RelPath, arrival: &Arrival) -> Option<RelPath> {
        let is_in_the_way = |path: &RelPath| match self.live(path) {
            None => false,
            Some(_) if plan.is_vacated(path) || arrival.from.as_ref() == Some(path) => false,
            Some(meta) => !meta.is_dir() || (path == place && !arrival.is_shell),
        };
        place.ancestors().find(is_in_the_way)
    }

    /// Arranges the draft until nothing is in the way, by giving up either the fork's move or the obstacle.
    fn settled_arrangement(&mut self) -> OrDoubt<Arrangement> {
        let mut replaced = BTreeSet::new();
        loop {
            let (mut plan, mut is_settled) = (self.arrange()?, true);
            for (place, arrival) in &plan.arrivals {
                let Some(obstacle) = self.obstacle(&plan, place, arrival) else {
                    continue;
                };
                let reason = "the fork has put something else in its place";
                let is_known =
                    |it: &super::draft::Conflict| it.path == obstacle && it.reason == reason;
                if replaced.contains(&obstacle)
                    || (!self.conflicts.iter().any(is_known)
                        && self.conflict(&obstacle, reason, ConflictChoice::Side))
                {
                    replaced.insert(obstacle);
                    continue;
                }
                let entry = &mut self.entries[arrival.entry];
                is_settled &= entry.named.take().is_none();
                if entry.live.is_none() {
                    entry.outcome = Outcome::Same;
                }
            }
            if is_settled {
                plan.vacated.extend(replaced);
                let is_file =
                    |path: RelPath| plan.arrivals.get(&path).is_some_and(|it| !it.is_shell);
                let buried = plan
                    .arrivals
                    .keys()
                    .filter(|place| place.above().any(is_file));
                for place in plan.contested.iter().chain(buried) {
                    let reason = "renames on the two sides bring two things to this place";
                    self.conflict(place, reason, ConflictChoice::Nothing);
                }
                return Ok(plan);
            }
        }
    }

    /// `room` is how many bytes the goal can still carry.
    fn given_file(&self, file: &FileVersion<'_>, meta: Meta, room: &mut u64) -> OrDoubt<Given> {
        let (sides, node) = (self.sides, &file.node);
        let (history, top, place) = match node.at == NOW {
            true => (sides.ours, sides.top, &sides.relocation.to),
            false => (sides.theirs, &self.their_tops[1], &sides.relocation.from[0]),
        };
        let name = |path: &RelPath| path.rebased(top, &RelPath::root()).unwrap_or_default();
        let mut given = Given::empty(meta, Xattrs::new());
        if let Some((bytes, _)) = &file.edit {
            given.bytes = GivenBytes::Here(bytes.clone());
        } else if !node.is_file() {
            let link = file.tree.extras(node)?.link;
            let adapted = link
                .as_ref()
                .and_then(|it| sides.relocation.link(&name(&node.path), it));
            given.link = adapted.or(link);
        } else {
            // The checkout's own file may have gone by the time that it is needed.
            let limit = if node.at == NOW {
                u64::MAX
            } else {
                MOST_CARRIED.min(*room)
            };
            given.bytes = match file.tree.bytes(node, limit)? {
                Some(bytes) => {
                    *room = room.saturating_sub(node.meta.size);
                    GivenBytes::Here(bytes)
                }
                None if node.is_unchanged() && history.is_live(&node.path) => {
                    let file = RelPath::from_root(&place.join(name(&node.path).as_path()));
                    GivenBytes::In(file.unwrap_or_default())
                }
                None => return Err(Doubt::Changing.into()),
            };
        }
        Ok(given)
    }

    fn want(
        &self,
        place: &RelPath,
        arrival: &Arrival,
        at: Instant,
        room: &mut u64,
    ) -> OrDoubt<Want> {
        let given = match (&self.entries[arrival.entry].outcome, arrival.is_new) {
            (Outcome::File(file, perm, xattrs), true) => {
                let mode = file.node.meta.mode & sys::S_IFMT | perm;
                let is_as_it_is =
                    file.node.at == NOW && file.edit.is_none() && file.node.path == *place;
                let meta = own(Meta {
                    mode,
                    ..file.node.meta
                });
                let mut given = match is_as_it_is {
                    true => Given {
                        bytes: GivenBytes::AsTheyAre,
                        link: file.tree.extras(&file.node)?.link,
                        ..Given::empty(meta, Xattrs::new())
                    },
                    false => self.given_file(file, meta, room)?,
                };
                given.xattrs = xattrs.clone();
                given
            }
            (Outcome::Dir(dir), true) => {
                Given::empty(own(dir.meta), self.sides.theirs.extras_of(dir)?.xattrs)
            }
            _ => {
                let from = arrival.from.clone().unwrap_or_default();
                return Ok(Want::As { from, at });
            }
        };
        let given = given.into();
        Ok(Want::Given { given, at })
    }

    /// Wants nothing at a vacated path, but for what arrives there.
    fn clear(
        &self,
        live: &RelPath,
        at: Instant,
        targets: &mut BTreeMap<RelPath, Target>,
    ) -> OrDoubt<()> {
        match targets.get(live) {
            None => {
                let (path, want, deep) = (live.clone(), Want::Nothing { at }, true);
                targets.insert(live.clone(), Target { path, want, deep });
            }
            Some(shell) if !shell.deep && self.is_live_dir(live) => {
                for name in self.sides.ours.live_names(live)? {
                    self.clear(&live.join(name), at, targets)?;
                }
            }
            Some(_) => {}
        }
        Ok(())
    }

    pub fn targets(&mut self) -> Result<Vec<Target>> {
        let (sides, mut targets, mut room) = (self.sides, BTreeMap::new(), MOST_CARRIED_IN_ALL);
        let at = sides.ours.instants().resolve("now")?;
        let plan = self.settled_arrangement().split()?.unwrap_or_else(|doubt| {
            self.doubt(sides.top, &doubt);
            Arrangement::default()
        });
        let model = own(self.live(sides.top).unwrap_or_default());
        let new = plan.arrivals.iter().filter(|(_, it)| it.is_new);
        let new = new.map(|(place, it)| (place, &self.entries[it.entry]));
        let shared = self.hard_links(new)?;
        for (place, arrival) in &plan.arrivals {
            // The checkout may have deleted a directory that the fork has added to.
            let is_missing = |dir: &RelPath| !self.is_live_dir(dir) || plan.is_vacated(dir);
            for path in place
                .above()
                .filter(|dir| !plan.arrivals.contains_key(dir) && is_missing(dir))
            {
                let given = Given::empty(model, Xattrs::new()).into();
                let (want, deep) = (Want::Given { given, at }, false);
                targets.insert(path.clone(), Target { path, want, deep });
            }
            if let Some((to, meta)) = shared.get(place) {
                let bytes = GivenBytes::SharedWith(to.clone());
                let given = Given {
                    bytes,
                    ..Given::empty(*meta, Xattrs::new())
                }
                .into();
                let (path, want, deep) = (place.clone(), Want::Given { given, at }, true);
                targets.insert(place.clone(), Target { path, want, deep });
                continue;
            }
            match self.want(place, arrival, at, &mut room).split()? {
                Ok(want) => {
                    let (path, deep) = (place.clone(), !arrival.is_shell);
                    targets.insert(place.clone(), Target { path, want, deep });
                }
                Err(doubt) => self.doubt(place, &doubt),
            }
        }
        for live in RelPath::outermost(&plan.vacated) {
            if let Err(doubt) = self.clear(&live, at, &mut targets).split()? {
                self.doubt(&live, &doubt);
            }
        }
        let mut targets = Vec::from_iter(targets.into_values());
        targets.sort_by_key(|target| shared.contains_key(&target.path));
        Ok(targets)
    }
}
