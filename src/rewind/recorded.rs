//! Plans a goal whose versions history has.

use super::builds::BuildTimes;
use super::goal::Goal;
use super::plan::Plan;
use super::planner::{self, Round};
use super::source::{Sides, VersionSource};
use crate::error::Result;
use crate::history::History;
use crate::store::Instant;
use crate::tree::{Extras, LiveFiles, Names, Node, OrDoubt, Recipe, Tree};

pub fn plan(history: &History, goal: &Goal, round: &Round) -> Result<Plan> {
    let earlier = history.earlier.as_deref().map(Earlier);
    let empty = LiveFiles::default();
    let have = if round.detached {
        &empty
    } else {
        history.files()
    };
    let sides = Sides {
        wanted: earlier
            .as_ref()
            .map_or::<&dyn VersionSource, _>(history, |it| it),
        have,
        times: &BuildTimes::new(history, goal),
        skips: &history.skips_since(goal.earliest())?,
        records: Some(history),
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
        let touched = (!self.has_gap_after(dir.at)).then(|| History::touched(self, dir));
        Ok(touched.transpose()?)
    }

    fn recipe(&self, want: &Node, home: Option<&Node>) -> OrDoubt<Recipe> {
        History::recipe(self, want, home)
    }

    fn extras(&self, want: &Node, home: Option<&Node>) -> OrDoubt<Extras> {
        History::extras(self, want, home)
    }

    fn check_open(&self, want: &Node) -> OrDoubt<()> {
        History::check_open(self, want)
    }

    fn history(&self) -> Option<&History> {
        Some(self)
    }
}

/// The store that a project had before. Its inodes are not the live ones.
struct Earlier<'a>(&'a History);

impl VersionSource for Earlier<'_> {
    fn tree(&self, at: Instant) -> Box<dyn Tree + '_> {
        self.0.tree(at)
    }

    fn home(&self, _: &Node, _: Option<&Node>) -> OrDoubt<Option<Node>> {
        Ok(None)
    }

    fn touched(&self, _: &Node) -> OrDoubt<Option<Names>> {
        Ok(None)
    }

    fn check_open(&self, want: &Node) -> OrDoubt<()> {
        self.0.check_open(want)
    }
}
