//! Works out which changes a revert is asked to take back.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use crate::changes::{PathChange, of_reach};
use crate::error::Result;
use crate::history::text::HunkId;
use crate::history::{History, Reach};
use crate::progress;
use crate::store::{Seq, StepId, StepSpan};
use crate::sys::RelPath;

/// A step, and which of its changes to take back.
#[derive(Debug, Clone)]
pub struct Rejection {
    pub span: StepSpan,
    /// With hunks, only those hunks of the change.
    pub changes: Vec<(PathChange, Option<BTreeSet<HunkId>>)>,
}

/// Paths, to ask whether another lies at, above or below one of them.
#[derive(Default)]
struct Area {
    paths: HashSet<RelPath>,
    above: HashSet<RelPath>,
}

impl Area {
    fn add(&mut self, reach: &[Reach]) {
        for Reach { path, .. } in reach {
            self.paths.insert(path.clone());
            self.above.extend(path.ancestors());
        }
    }

    fn meets(&self, reach: &Reach) -> bool {
        let path = &reach.path;
        self.above.contains(path) || path.ancestors().any(|above| self.paths.contains(&above))
    }
}

/// The steps that stay, to ask whether one has come between those of a run. The run only grows.
struct Between {
    /// In the order in which they began.
    kept: Vec<(Vec<Reach>, StepSpan)>,
    /// Those before the first ended before the run began. Those before the second are in `area`.
    looked_at: Range<usize>,
    area: Area,
}

impl Between {
    fn new(mut kept: Vec<(Vec<Reach>, StepSpan)>) -> Self {
        kept.sort_by_key(|(_, span)| span.first);
        Self {
            kept,
            looked_at: 0..0,
            area: Area::default(),
        }
    }

    /// `run` is all that the run reaches, and `added` what it has gained since the last call.
    fn meets(&mut self, during: Range<Seq>, run: &Area, added: &[Reach]) -> bool {
        let rest = self.kept[self.looked_at.end..].iter();
        for (reach, span) in rest.take_while(|(_, span)| span.first < during.end) {
            self.looked_at.end += 1;
            if span.last > during.start {
                if reach.iter().any(|it| run.meets(it)) {
                    return true;
                }
                self.area.add(reach);
            }
        }
        added.iter().any(|it| self.area.meets(it))
    }

    fn restart(&mut self, first: Seq) {
        let rest = self.kept[self.looked_at.start..].iter();
        let over = self.looked_at.start + rest.take_while(|it| it.1.last <= first).count();
        (self.looked_at, self.area) = (over..over, Area::default());
    }
}

fn whole_reach(
    history: &History,
    span: &StepSpan,
    rejected: &BTreeSet<StepId>,
) -> Result<Vec<Reach>> {
    let steps = history.steps();
    steps.reach_through_links(span, &[RelPath::root()], rejected)
}

impl Rejection {
    pub fn whole(history: &History, span: StepSpan) -> Result<Self> {
        let reach = whole_reach(history, &span, &[span.step.id].into())?;
        Self::of_reach(history, span, reach)
    }

    fn of_reach(history: &History, span: StepSpan, reach: Vec<Reach>) -> Result<Self> {
        let changes = of_reach(history, reach)?;
        Ok(Self {
            span,
            changes: changes.into_iter().map(|change| (change, None)).collect(),
        })
    }

    /// Whole steps. Those between which no other step reached their paths are joined under the id of
    /// the last, so that what they did and took back among themselves cannot conflict.
    pub fn joined(history: &History, spans: &[StepSpan]) -> Result<Vec<Self>> {
        let mut spans = spans.to_vec();
        spans.sort_by_key(|span| span.first);
        let Some(until) = spans.iter().map(|span| span.last).max() else {
            return Ok(Vec::new());
        };
        let rejected = BTreeSet::from_iter(spans.iter().map(|span| span.step.id));
        let (since, mut kept) = (spans[0].first, Vec::new());
        let reaches = progress::steps(&spans).map(|span| whole_reach(history, span, &rejected));
        let reaches = reaches.collect::<Result<Vec<_>>>()?;
        let paths = reaches.iter().flatten().map(|reach| &reach.path);
        for span in history.steps().around(paths, since)? {
            if span.first < until && !rejected.contains(&span.step.id) {
                kept.push((history.steps().reach(&span, &[RelPath::root()])?, span));
            }
        }
        let (mut runs, mut area) = (Vec::<(StepSpan, Vec<Reach>)>::new(), Area::default());
        let mut between = Between::new(kept);
        for (mut span, reach) in spans.into_iter().zip(reaches) {
            area.add(&reach);
            if let Some((run, all)) = runs.last_mut() {
                let last = span.last.max(run.last);
                let began = history.steps().bounds(run)?.0.time;
                let ended = history.steps().bounds(&span)?.1.time;
                let has_gap = (history.gaps.iter()).any(|gap| gap.to > began && gap.from < ended);
                if !has_gap && !between.meets(run.first..last, &area, &reach) {
                    (span.first, span.last) = (run.first, last);
                    *run = span;
                    all.extend(reach);
                    continue;
                }
                area = Area::default();
                between.restart(span.first);
                area.add(&reach);
            }
            runs.push((span, reach));
        }
        progress::steps(runs)
            .map(|(span, reach)| Self::of_reach(history, span, reach))
            .collect()
    }
}

/// Keeps the changes to the files at or below `scope`, by any name that those had in the steps or have
/// now. So a rename is never taken back at one end only, which would delete or duplicate the file.
/// Returns a path of `scope` that matches no change, if there is one.
pub fn narrow(
    history: &History,
    rejections: &mut [Rejection],
    scope: &[RelPath],
) -> Result<Option<RelPath>> {
    if scope.iter().any(RelPath::is_root) {
        return Ok(None);
    }
    let (mut homes, mut chosen, mut matched) = (Vec::new(), HashSet::new(), HashSet::new());
    for (change, _) in rejections.iter().flat_map(|rejection| &rejection.changes) {
        let nodes = [&change.before, &change.after].into_iter().flatten();
        let renames = history.renames();
        let now = nodes.map(|node| renames.home_of(&node.path, node.at.seq));
        let now = now.collect::<Result<Vec<_>>>()?;
        let has = |named: &&RelPath| change.paths().chain(&now).any(|path| path.within(named));
        let is_named = scope.iter().any(|named| has(&named));
        matched.extend(scope.iter().filter(has));
        if is_named {
            chosen.extend(now.iter().cloned());
        }
        homes.push((is_named, now));
    }

    let mut keeps = homes
        .into_iter()
        .map(|(is_named, now)| is_named || now.iter().any(|home| chosen.contains(home)));
    rejections
        .iter_mut()
        .for_each(|rejection| rejection.changes.retain(|_| keeps.next() == Some(true)));
    Ok(scope.iter().find(|named| !matched.contains(named)).cloned())
}
