//! The lines that a restore will change. They are read from its plan, which is what will be applied.

use std::collections::HashMap;

use super::prepared::Prepared;
use crate::api::report::PathName;
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::History;
use crate::history::text::{Hunk, hunks};
use crate::rewind::{ActionKind, Plan, Stash, Verb, Wanted};
use crate::sys::RelPath;
use crate::tree::{LONGEST_TEXT, OrDoubt, Recipe, Split, failure};

/// From what is at a path now to what will be.
#[derive(Debug, Default)]
pub struct PlannedPatch {
    pub hunks: Vec<Hunk>,
    /// What lines cannot say, or why there are none.
    pub remarks: Vec<String>,
}

/// `None` for what is binary or too long. Nothing, and a directory, have no lines.
type Text = Option<Vec<u8>>;

struct PlanReader<'a> {
    history: &'a History,
    plan: &'a Plan,
    actions: HashMap<&'a RelPath, Vec<&'a ActionKind>>,
}

impl<'a> PlanReader<'a> {
    fn new(history: &'a History, plan: &'a Plan) -> Self {
        let mut actions = HashMap::<_, Vec<_>>::new();
        for action in &plan.actions {
            actions.entry(&action.path).or_default().push(&action.kind);
        }
        Self {
            history,
            plan,
            actions,
        }
    }

    fn actions_at(&self, path: &RelPath) -> &[&'a ActionKind] {
        self.actions.get(path).map_or(&[], Vec::as_slice)
    }

    fn live(&self, path: &RelPath) -> OrDoubt<Text> {
        let files = self.history.files();
        match files.node(path)?.filter(|node| !node.is_dir()) {
            Some(node) => files.text(&node),
            None => Ok(Some(Vec::new())),
        }
    }

    /// It may have another name now, if the plan moves it or a directory above it.
    fn before(&self, path: &RelPath) -> OrDoubt<Text> {
        let moved = path
            .ancestors()
            .find_map(|above| match self.plan.summary.get(&above)? {
                Verb::Move { from } => path.rebased(&above, from),
                _ => None,
            });
        match self.plan.summary.get(path) {
            Some(Verb::Create) => Ok(Some(Vec::new())),
            _ => self.live(moved.as_ref().unwrap_or(path)),
        }
    }

    fn made(&self, wanted: &Wanted, recipe: &Recipe) -> OrDoubt<Text> {
        if !wanted.meta.is_file() {
            return Ok(Some(wanted.extras.link.clone().unwrap_or_default()));
        }
        if recipe.size > LONGEST_TEXT {
            return Ok(None);
        }
        let mut bytes = vec![0; recipe.size as usize];
        self.history.contents(recipe).read(0, &mut bytes)?;
        Ok(Some(bytes).filter(|bytes| !bytes.contains(&0)))
    }

    fn after(&self, path: &RelPath) -> OrDoubt<Text> {
        for action in self.actions_at(path).iter().rev() {
            return match action {
                ActionKind::Settle(..) => continue,
                ActionKind::Remove { .. } => Ok(Some(Vec::new())),
                ActionKind::Create(wanted, recipe) => self.made(wanted, recipe),
                ActionKind::Patch(wanted, patch) => self.made(wanted, &patch.bytes),
                ActionKind::Link(other) => self.after(other),
                ActionKind::Place(number) => match &self.plan.stash[*number] {
                    Stash::Copy(wanted, recipe) => self.made(wanted, recipe),
                    Stash::Link(from) | Stash::Move(from) => self.live(from),
                },
                ActionKind::Delegate(_) => failure("it is another user's"),
            };
        }
        match self.plan.other_names.iter().find(|(name, _)| name == path) {
            Some((_, twin)) if self.actions.contains_key(twin) => self.after(twin),
            _ => self.before(path),
        }
    }

    fn patch(&self, path: &RelPath) -> Result<PlannedPatch> {
        let mut patch = PlannedPatch::default();
        for action in self.actions_at(path) {
            if let ActionKind::Settle(wanted, Some(now)) = action
                && let [old, new] = [now.0.perm(), wanted.meta.perm()]
                && old != new
            {
                patch
                    .remarks
                    .push(format!("Its mode goes from {old:o} to {new:o}."));
            }
        }
        let texts = self
            .before(path)
            .and_then(|old| Ok(old.zip(self.after(path)?)));
        match texts.split()? {
            Ok(Some((old, new))) => patch.hunks = hunks(&old, &new),
            Ok(None) => patch.remarks.push("It is binary or large.".into()),
            Err(doubt) => patch
                .remarks
                .push(format!("Its lines cannot be shown: {doubt}")),
        }
        Ok(patch)
    }
}

impl Prepared {
    /// One for each of `paths`, which are as the preview names them.
    pub fn patches(&self, workspace: &Workspace, paths: &[&PathName]) -> Result<Vec<PlannedPatch>> {
        let history = workspace.acting().snapshot()?;
        let inside = PlanReader::new(&history, &self.plan);
        let names = self
            .plan
            .summary
            .keys()
            .map(|path| (self.scope.name(path), path));
        let names = HashMap::<_, _>::from_iter(names);
        let reaches_outside = paths.iter().any(|path| !names.contains_key(path));
        let outside = reaches_outside.then(|| {
            self.outside
                .plan_shown(&workspace.client, &mut Default::default())
        });
        let outside = outside.transpose()?;
        let outside = (outside.as_ref()).map(|(history, plan)| PlanReader::new(history, plan));
        let patch = |name: &&PathName| match (
            names.get(name),
            outside.as_ref().zip(RelPath::from_root(&name.0)),
        ) {
            (Some(path), _) => inside.patch(path),
            (_, Some((outside, path))) if outside.plan.summary.contains_key(&path) => {
                outside.patch(&path)
            }
            _ => Ok(PlannedPatch::default()),
        };
        paths.iter().map(patch).collect()
    }
}
