//! Writes the tree of an instant into another directory, and checks such a copy.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use super::apply::Applier;
use super::goal::{Goal, Times};
use super::plan::{ActionKind, RestoreOutcome};
use super::planner::Round;
use super::recorded::plan;
use super::writer::Direct;
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::{Instant, Op, Seq, StepKind};
use crate::sys::{Meta, RelPath, RootDir, escape};
use crate::tree::{Doubt, LiveFiles, OrDoubt, Recipe, Split, Stay, Tree};

#[derive(Debug, Default)]
pub struct Exported {
    pub outcome: RestoreOutcome,
    pub files: u64,
    pub bytes: u64,
    /// The inode that each path was planned from.
    sources: BTreeMap<RelPath, Meta>,
}

/// Writes what `goal` wants into the empty directory `into`, which stands for `top`. Then
/// reads every file back.
pub fn export(
    history: &History,
    mut goal: Goal,
    top: &RelPath,
    into: &Path,
    progress: &dyn Fn(usize, usize),
) -> Result<Exported> {
    let tree = RootDir::open(into).context(format_args!("cannot open {}", escape(into)))?;
    goal.times = Times::Preserve;
    goal.targets.retain_mut(|target| {
        let inside = target.path.rebased(top, &RelPath::root());
        inside.map(|inside| target.path = inside).is_some()
    });
    let mut round = Round::first(&goal, &StepKind::Rewind);
    (round.detached, round.top) = (true, top.clone());
    let (plan, mut writer) = (plan(history, &goal, &round)?, Direct::new(&tree));
    let mut applier = Applier::new(&mut writer, None, progress)?;
    applier.apply(history, &plan)?;
    let mut left: BTreeMap<RelPath, Doubt> = applier.failures().collect();
    let (mut exported, copy) = (Exported::default(), LiveFiles::new(&tree));
    for action in &plan.actions {
        let path = &action.path;
        let source = match &action.kind {
            ActionKind::Create(wanted, bytes) => {
                if wanted.meta.is_file() && !left.contains_key(path) {
                    let doubt = read_back(history, bytes, &copy, path).split()?.err();
                    left.extend(doubt.map(|doubt| (path.clone(), doubt)));
                    (exported.files, exported.bytes) =
                        (exported.files + 1, exported.bytes + bytes.size);
                }
                Some(wanted.meta)
            }
            ActionKind::Link(to) => exported.sources.get(to).copied(),
            _ => continue,
        };
        exported
            .sources
            .extend(source.map(|meta| (path.clone(), meta)));
    }
    applier.finish(&plan)?;
    exported.outcome = RestoreOutcome::of(&plan);
    left.extend(applier.failures().chain(plan.left));
    exported.outcome.left = left;
    Ok(exported)
}

impl Exported {
    /// All that is called `.git` in it.
    pub fn dot_gits(&self) -> Vec<RelPath> {
        Vec::from_iter(
            self.sources
                .keys()
                .filter(|it| it.name() == ".git")
                .cloned(),
        )
    }

    /// Puts those paths in doubt that it may have got wrong, because they changed after `seen`, where
    /// its snapshot of history ended. `history` is a later snapshot.
    pub fn doubt_overtaken(
        &mut self,
        history: &History,
        seen: Seq,
        (top, at): (&RelPath, Instant),
    ) -> Result<()> {
        let (changed, has_dir_moves) = changed_names(history, seen)?;
        let mut wrong = Vec::new();
        for path in history.renames().former_names(&changed, at.seq)?.all() {
            if let Some(inside) = path.rebased(top, &RelPath::root())
                && !inside.is_root()
                && let Ok(wanted) = history.node(path, at).split()?
                && self.lacks(&inside, wanted.map(|node| node.meta))
            {
                wrong.push(inside);
            }
        }
        let dirs = self.sources.iter().filter(|(_, meta)| meta.is_dir());
        let dirs = dirs.map(|(dir, _)| dir.clone());
        for dir in dirs.chain([RelPath::root()]).filter(|_| has_dir_moves) {
            let stays = history.trail(&top.join(dir.as_path()), at.seq)?.stays;
            let has_left = |stay: &Stay| stay.before > seen && stay.before != Seq::END;
            if stays.iter().any(has_left) {
                wrong.push(dir);
            }
        }
        self.outcome
            .left
            .extend(wrong.into_iter().map(|path| (path, Doubt::Changing)));
        Ok(())
    }

    /// Whether `path` is not as `wanted`, for a reason that another try could remove.
    fn lacks(&self, path: &RelPath, wanted: Option<Meta>) -> bool {
        let RestoreOutcome { left, skipped, .. } = &self.outcome;
        let identity = |meta: Option<Meta>| meta.map(|meta| (meta.ino, meta.btime, meta.mode));
        match path.ancestors().find_map(|above| left.get(&above)) {
            _ if skipped.iter().any(|above| path.within(above)) => false,
            // Reading something that has just gone can give either.
            Some(Doubt::Unseen | Doubt::Failed(_)) if left.contains_key(path) => true,
            Some(doubt) if !matches!(doubt, Doubt::Entries(_)) => false,
            _ => identity(wanted) != identity(self.sources.get(path).copied()),
        }
    }
}

/// The names that have come or gone since `seen` and the directories with new attributes. Also whether a directory has moved.
fn changed_names(history: &History, seen: Seq) -> Result<(Vec<RelPath>, bool)> {
    let (mut paths, mut new_dirs, mut has_dir_moves) = (BTreeSet::new(), HashSet::new(), false);
    history.index.scan_changes(seen, |_, change| {
        if !change.op.changes_name() && !change.meta.is_dir() {
            return;
        }
        // A new tree, such as the export itself in a covered home, is checked at its top alone.
        if !new_dirs.contains(&change.path.parent()) {
            paths.insert(change.path.clone());
        }
        match change.op {
            Op::Born if change.meta.is_dir() => _ = new_dirs.insert(change.path.clone()),
            Op::MovedOut { .. } => has_dir_moves |= change.meta.is_dir(),
            _ => {}
        }
    })?;
    Ok((paths.into_iter().collect(), has_dir_moves))
}

/// Saved bytes are checked against their recorded hashes as they are read.
fn read_back(history: &History, recipe: &Recipe, copy: &LiveFiles, path: &RelPath) -> OrDoubt<()> {
    if let Some(file) = copy.node(path)?
        && file.meta.size == recipe.size
        && (history.contents(recipe)).is_start_of(&mut copy.contents(&copy.recipe(&file)?))?
    {
        return Ok(());
    }
    Err(Doubt::Failed("the copy differs from what was saved".into()).into())
}
