//! Plans a goal whose versions history has.

use super::builds::BuildTimes;
use super::goal::Goal;
use super::plan::Plan;
use super::planner::{self, Round};
use super::source::{Sides, VersionSource};
use crate::error::Result;
use crate::history::History;
use crate::store::Instant;
use crate::tree::{Doubt, Extras, LiveFiles, Names, Node, OrDoubt, Recipe, Tree};

pub fn plan(history: &History, goal: &Goal, round: &Round) -> Result<Plan> {
    let earlier = history.earlier.as_deref().map(|earlier| Earlier {
        earlier,
        later: history,
    });
    let empty = LiveFiles::default();
    let sides = Sides {
        wanted: earlier
            .as_ref()
            .map_or(history, |it| it as &dyn VersionSource),
        have: if round.detached {
            &empty
        } else {
            history.files()
        },
        times: &BuildTimes::new(history, goal),
        skips: &history.skips_since(goal.earliest())?,
        overmounted: &history.overmounted,
    };
    planner::plan(&sides, goal, round)
}

impl VersionSource for History {
    fn tree(&self, at: Instant) -> Box<dyn Tree + '_> {
        Box::new(self.at(at))
    }

    fn home(&self, want: &Node, likely: Option<&Node>) -> OrDoubt<Option<Node>> {
        History::home(self, want, likely)
    }

    fn touched(&self, dir: &Node) -> OrDoubt<Option<Names>> {
        let is_recorded = !self.has_gap_after(dir.at);
        Ok(is_recorded
            .then(|| History::touched(self, dir))
            .transpose()?)
    }

    fn recipe(&self, want: &Node, home: Option<&Node>) -> OrDoubt<Recipe> {
        History::recipe(self, want, home)
    }

    fn extras(&self, want: &Node, home: Option<&Node>) -> OrDoubt<Extras> {
        History::extras(self, want, home)
    }

    fn existed_at(&self, live: &Node, at: Instant) -> Result<bool> {
        History::existed_at(self, &live.meta, at)
    }

    fn removal_doubt(&self, live: &Node, at: Instant) -> Result<Option<Doubt>> {
        self.appeared_unseen(live, at)
    }

    fn changed_in_gap(&self, live: &Node, at: Instant) -> Result<bool> {
        History::changed_in_gap(self, live, at)
    }

    fn check_open(&self, want: &Node) -> OrDoubt<()> {
        History::check_open(self, want)
    }

    fn delegation(&self) -> Option<&History> {
        Some(self)
    }
}

/// The store that a project had before. Its inodes are not the live ones, which `later` has the records of.
struct Earlier<'a> {
    earlier: &'a History,
    later: &'a History,
}

impl VersionSource for Earlier<'_> {
    fn tree(&self, at: Instant) -> Box<dyn Tree + '_> {
        self.earlier.tree(at)
    }

    fn home(&self, _: &Node, _: Option<&Node>) -> OrDoubt<Option<Node>> {
        Ok(None)
    }

    fn touched(&self, _: &Node) -> OrDoubt<Option<Names>> {
        Ok(None)
    }

    fn removal_doubt(&self, live: &Node, at: Instant) -> Result<Option<Doubt>> {
        self.later.appeared_unseen(live, at)
    }

    fn changed_in_gap(&self, live: &Node, at: Instant) -> Result<bool> {
        self.later.changed_in_gap(live, at)
    }

    fn check_open(&self, want: &Node) -> OrDoubt<()> {
        self.earlier.check_open(want)
    }
}
