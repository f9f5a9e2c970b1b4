//! Follows a directory forward in time, through its own renames and those above it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::History;
use crate::error::Result;
use crate::store::{Entry, Op, PathId, Seq};
use crate::sys::RelPath;
use crate::tree::{Stay, Trail};

/// When a directory left a path, and if it moved, where to and when it arrived.
type Departure = (Seq, Option<(RelPath, Seq)>);

type Recorded = Option<(PathId, Arc<[Departure]>)>;

#[derive(Default)]
pub struct TrailCache {
    dirs: Mutex<HashMap<RelPath, Recorded>>,
}

impl History {
    fn recorded_dir(&self, path: &RelPath, parent: PathId) -> Result<Recorded> {
        if let Some(known) = self.trails.dirs.lock().get(path) {
            return Ok(known.clone());
        }
        let arrival = |entry: &Entry| match entry.change().map(|change| &change.op) {
            Some(Op::MovedOut { to, arrives }) => {
                Some((to.clone(), entry.seq.plus((*arrives).into())))
            }
            _ => None,
        };
        let mut found = None;
        if let Some(id) = self.index.child_id(parent, path.name())? {
            let entries = self.index.departures(id)?;
            found = Some((id, entries.iter().map(|it| (it.seq, arrival(it))).collect()));
        }
        self.trails.dirs.lock().insert(path.clone(), found.clone());
        Ok(found)
    }

    /// The trail of the directory that was at `path` just after `seq`.
    pub fn trail(&self, path: &RelPath, seq: Seq) -> Result<Trail> {
        let (mut path, mut after) = (path.clone(), seq);
        let mut stays = Vec::new();
        loop {
            let (mut id, mut above) = (Some(PathId::ROOT), RelPath::root());
            let mut first: Option<(RelPath, Departure)> = None;
            for name in path.names() {
                above.push(name);
                let recorded = id
                    .take()
                    .map_or(Ok(None), |dir| self.recorded_dir(&above, dir));
                let Some((found, departures)) = recorded? else {
                    break;
                };
                id = Some(found);
                let next = departures.get(departures.partition_point(|(seq, _)| *seq <= after));
                if let Some(next) =
                    next.filter(|next| first.as_ref().is_none_or(|(_, first)| next.0 < first.0))
                {
                    first = Some((above.clone(), next.clone()));
                }
            }
            stays.push(Stay {
                path: path.clone(),
                id,
                after,
                before: first.as_ref().map_or(Seq::END, |(_, (seq, _))| *seq),
            });
            let Some((moved, arrival)) = first.and_then(|(from, (_, to))| {
                to.and_then(|(to, arrival)| Some((path.rebased(&from, &to)?, arrival)))
            }) else {
                return Ok(Trail { stays });
            };
            (path, after) = (moved, arrival);
        }
    }

    /// Whether anything has been recorded since `seq` of the name that was `path` then.
    pub fn has_record_at(&self, path: &RelPath, seq: Seq) -> Result<bool> {
        let stays = self.trail(&path.parent(), seq)?.stays;
        let first = self
            .index
            .find_named(&stays, path.name(), |_, _, _| Ok(true));
        Ok(first?.is_some())
    }

    /// What the name `path`, as it was just after `seq`, is called now that directories have moved.
    pub fn carried_forward(&self, path: &RelPath, seq: Seq) -> Result<Option<RelPath>> {
        let trail = self.trail(&path.parent(), seq)?;
        Ok(trail.home().map(|dir| dir.join(path.name())))
    }
}
