//! Takes out of a checkout what steps did in another one, and what has been merged into it since.
//!
//! Only what has arrived goes. A file that the checkout has not changed since a step stays as it is,
//! and so do the lines that it already had then, as when the step pulled them in from here, and those
//! that it has got by itself since.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use super::arrival::{CommitOrigins, Updates};
use super::later::LaterVersions;
use super::{Conflict, DraftFile, Revert, RevertDraft};
use crate::changes::{self, Difference, PathChange};
use crate::error::Result;
use crate::history::{History, Ignores, RegenerableTrees};
use crate::rewind::choices::Choices;
use crate::rewind::goal::Goal;
use crate::rewind::merge::{FileVersion, OnConflict, merge, merge_following, same_contents};
use crate::store::{Instant, Seq, StepId, StepKind, StepSpan};
use crate::sys::RelPath;
use crate::tree::{Node, OrDoubt, Split, failure};

/// The goal carries the bytes of a version that only the other checkout has had.
const LONGEST_FILE: u64 = 16 << 20;

/// A step in the checkout that is now at `top` of `history`.
pub struct ForeignStep<'a> {
    pub history: &'a History,
    pub top: &'a RelPath,
    pub span: &'a StepSpan,
}

/// The checkout that is changed, when a step began.
struct Then {
    /// `None` if it is younger.
    at: Option<Instant>,
    /// Its history goes on from here.
    seq: Seq,
    top: RelPath,
}

struct MergedDraft<'a> {
    draft: RevertDraft<'a>,
    top: &'a RelPath,
    is_meant: &'a dyn Fn(&RelPath) -> bool,
    origins: &'a CommitOrigins,
    ignores: Ignores<'a>,
    /// The files whose renames have been taken back, by their old names.
    renamed: BTreeMap<RelPath, RelPath>,
    /// The files that a step made anew, and that are to be as the checkout had them for that reason alone.
    remade: BTreeSet<RelPath>,
    /// Each file as the checkout had it before the first of the steps.
    originals: BTreeMap<RelPath, FileVersion<'a>>,
    has_changed_since: bool,
}

/// `before`, with as much of the change to `after` as the checkout `had` by then.
fn with_what_it_had<'a>(
    [before, after]: [Option<FileVersion<'a>>; 2],
    had: Option<&FileVersion<'a>>,
) -> OrDoubt<Option<FileVersion<'a>>> {
    let (Some(old), Some(new), Some(had)) = (&before, &after, had) else {
        return Ok(before.or(had.cloned()));
    };
    let without = merge([new, had, old].map(Some), OnConflict::Ours, "", false)?.replacement;
    let Some(without) = without.flatten() else {
        return Ok(before);
    };
    let with = merge([&without, old, had].map(Some), OnConflict::Ours, "", false)?;
    Ok(with.replacement.unwrap_or(before))
}

/// The same for what the checkout has got by itself since.
fn with_own_part<'a>(
    [before, after]: [Option<FileVersion<'a>>; 2],
    updates: &Updates<'a>,
) -> OrDoubt<Option<FileVersion<'a>>> {
    if let Some((old, new)) = before.as_ref().zip(after.as_ref())
        && let Some((from, to)) = old.text()?.zip(new.text()?)
        && from != to
    {
        let text = updates.with_own_part([&from, &to]);
        return Ok(match text == from {
            true => before,
            false => Some(old.edited(text, old.perm())),
        });
    }
    let is_own = updates.is_own_version(after.as_ref())?;
    Ok(if is_own { after } else { before })
}

impl<'a> MergedDraft<'a> {
    fn then(&self, source: &History, began: Instant) -> Result<Then> {
        let history = self.draft.history;
        let at = match std::ptr::eq(source, history) {
            true => Some(began),
            false => history.instants().resolve(&began.time.exact()).ok(),
        };
        let seq = at.unwrap_or(history.base.start).seq;
        let top = history.renames().directory_origin(self.top, seq)?;
        let at = at.filter(|&at| top.is_root() || history.repositories().is_checkout(&top, at));
        Ok(Then { at, seq, top })
    }

    /// Git brings no file that it ignores. Only a restore can have.
    fn can_have_arrived(&self, path: &RelPath, since: Seq) -> Result<bool> {
        if !self.ignores.covers(path, false) {
            return Ok(true);
        }
        let index = &self.draft.history.index;
        let steps = index
            .path_id(path)?
            .map(|id| index.steps_at(id, since, Seq::END));
        for id in steps.transpose()?.unwrap_or_default() {
            let kind = index.step(id)?.map(|span| span.step.kind);
            if !matches!(
                kind,
                None | Some(StepKind::Command | StepKind::Unseen { .. })
            ) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `change` has this checkout's names of `then`, and `sides` are its versions.
    fn take_back(
        &mut self,
        (step, then): (StepId, &Then),
        change: &PathChange,
        sides: [Option<FileVersion<'a>>; 2],
    ) -> OrDoubt<()> {
        let history = self.draft.history;
        let old = change.paths().next().unwrap_or(&change.path);
        let had = then.at.map(|at| history.node(old, at)).transpose()?;
        let follow = |path| history.renames().whereabouts(path, then.seq, |_, _| false);
        let key = match self.renamed.remove(&change.path) {
            Some(key) => key,
            None => follow(&change.path)?,
        };
        let old_place = history.renames().place_now(old, then.seq)?;
        if ![&key, &old_place].into_iter().any(self.is_meant) {
            return Ok(());
        }
        if change.is_dir() {
            if change.after.is_some() && change.difference != Difference::Attributes {
                let had = then
                    .at
                    .map(|at| history.node(&change.path, at))
                    .transpose()?;
                (self.draft.dirs).extend(had.flatten().is_none().then_some((key, None)));
            }
            return Ok(());
        }
        let now = history.node(&key, self.draft.present)?;
        let identity = |node: &Option<Node>| node.as_ref().map(|it| (it.meta.ino, it.meta.ctime));
        let is_untouched = had
            .as_ref()
            .is_some_and(|had| identity(had) == identity(&now));
        let is_known = self.draft.files.contains_key(&key);
        let has_rename_stayed_away = *old != change.path && now.is_none();
        if !is_known
            && (is_untouched || has_rename_stayed_away || !self.can_have_arrived(&key, then.seq)?)
        {
            return Ok(());
        }
        let during = [then.at.unwrap_or(history.base.start), self.draft.present];
        let updates = Updates::of((history, self.top), &key, during, self.origins)?;
        if updates.are_all_own() {
            return Ok(());
        }
        self.has_changed_since = true;
        if let Difference::Unknown(doubt) = &change.difference {
            return Err(doubt.clone().into());
        }
        let had_it = had.map(|had| FileVersion::of(history, had.as_ref()));
        if sides[1].is_none() && matches!(had_it, Some(None)) && !is_known {
            return Ok(());
        }
        let had = had_it.flatten();
        let is_remade = sides[0].is_none() && had.is_some();
        let (base, theirs) = (sides[1].clone(), with_what_it_had(sides, had.as_ref())?);
        let theirs = with_own_part([theirs, base.clone()], &updates)?;
        self.originals.extend(had.map(|had| (key.clone(), had)));
        let live = FileVersion::of(history, now.as_ref());
        let file = self.draft.files.entry(key.clone()).or_insert(DraftFile {
            place: key.clone(),
            is_there_now: live.is_some(),
            version: live,
            is_changed: false,
            step,
        });
        if *old != change.path {
            // If somebody has renamed it since, their name stays.
            if file.place == history.renames().place_now(&change.path, then.seq)?
                && !updates.has_own_name(&file.place)
            {
                (file.place, file.is_changed) = (old_place.clone(), true);
            }
            self.renamed.insert(old.clone(), key.clone());
        }
        let (is_moved_back, ours) = (file.place == old_place, file.version.clone());
        if is_moved_back
            && key != old_place
            && self.remade.remove(&old_place)
            && let Some(remade) = self.draft.files.get_mut(&old_place)
        {
            remade.version = None;
        }
        self.merge_file((step, then), &key, &[base, ours, theirs.clone()])?;
        if is_remade && same_contents(self.draft.files[&key].version.as_ref(), theirs.as_ref())? {
            self.remade.insert(key);
        }
        Ok(())
    }

    /// Takes the change from the last of the three versions to the first out of the draft's file `key`.
    fn merge_file(
        &mut self,
        (step, then): (StepId, &Then),
        key: &RelPath,
        [base, ours, theirs]: &[Option<FileVersion<'a>>; 3],
    ) -> OrDoubt<()> {
        let history = self.draft.history;
        let during = [then.at.unwrap_or(history.base.start), self.draft.present];
        let known = OnceCell::new();
        // The versions since it arrived, or if it has not, all since the step.
        let later = || -> OrDoubt<&(LaterVersions, bool)> {
            if let Some(known) = known.get() {
                return Ok(known);
            }
            let mut later = LaterVersions::of(history, key, during)?;
            let text = |side: &Option<FileVersion<'a>>| side.as_ref()?.text().ok().flatten();
            let [before, after] = [theirs, base].map(|it| text(it).unwrap_or_default());
            let has_arrived = later.start_at_arrival([&before, &after]);
            Ok(known.get_or_init(|| (later, has_arrived)))
        };
        let between = || {
            let (later, has_arrived) = later()?;
            Ok(if *has_arrived {
                later.texts()
            } else {
                Vec::new()
            })
        };
        let merged = merge_following(
            [base, ours, theirs].map(Option::as_ref),
            &between,
            &|overlap| self.draft.choices.at(key, overlap),
            &format!("before {step}"),
            false,
        )?;
        if let Some((version, file)) = merged.replacement.zip(self.draft.files.get_mut(key)) {
            (file.version, file.is_changed) = (version, true);
        }
        if let Some((reason, choice)) = merged.conflict {
            let (later, has_arrived) = later()?;
            let overlaps = if *has_arrived {
                &merged.overlaps[..]
            } else {
                &[]
            };
            self.draft.conflicts.push(Conflict {
                later: later.steps(history, overlaps, &BTreeSet::new())?,
                overlaps: merged.overlaps,
                ..Conflict::new(key.clone(), step, reason, choice)
            });
        }
        Ok(())
    }

    fn take_back_step(
        &mut self,
        ForeignStep { history, top, span }: &ForeignStep<'a>,
    ) -> Result<()> {
        let (top, reach) = history.repositories().work_in(span, top)?;
        let then = self.then(history, history.steps().bounds(span)?.0)?;
        let mut trees = RegenerableTrees::new(history);
        for change in changes::of_reach(history, reach)? {
            if change.path.in_git_dir() || change.regenerable_tree(&mut trees).is_some() {
                continue;
            }
            let sides =
                [&change.before, &change.after].map(|it| FileVersion::of(history, it.as_ref()));
            let change = change.renamed(|path| path.rebased(&top, &then.top).unwrap_or_default());
            if let Err(doubt) = self
                .take_back((span.step.id, &then), &change, sides)
                .split()?
            {
                self.draft.doubt(&change.path, span.step.id, &doubt);
            }
        }
        Ok(())
    }

    /// The same bytes and mode, as a version of this checkout's own file `key`.
    fn as_own(&self, key: &RelPath, wanted: &FileVersion<'a>) -> OrDoubt<FileVersion<'a>> {
        let (history, present) = (self.draft.history, self.draft.present);
        let live = |path| {
            OrDoubt::Ok(FileVersion::of(
                history,
                history.node(path, present)?.as_ref(),
            ))
        };
        let own = Vec::from_iter(
            live(key)?
                .into_iter()
                .chain(self.originals.get(key).cloned()),
        );
        for own in &own {
            let is_alike =
                own.node.meta.kind() == wanted.node.meta.kind() && own.perm() == wanted.perm();
            if is_alike && same_contents(Some(own), Some(wanted))? {
                return Ok(own.clone());
            }
        }
        let bytes = match &wanted.edit {
            _ if !wanted.node.is_file() => None,
            Some((bytes, _)) => Some(bytes.clone()),
            None => wanted.tree.bytes(&wanted.node, LONGEST_FILE)?,
        };
        // It lends a file that the checkout has never had its owner.
        let dot_git = self.top.join(".git");
        let head = dot_git.join("HEAD");
        let mut models = own.into_iter().chain(live(&dot_git)?).chain(live(&head)?);
        match bytes.zip(models.find(|model| model.node.is_file())) {
            Some((bytes, model)) => Ok(model.edited(bytes, wanted.perm())),
            None => failure(
                "only the other checkout has had that version, which is large or no regular file",
            ),
        }
    }
}

/// Takes `steps` out of the paths in the checkout at `top` that are meant. `None` if nothing has
/// been brought into their files since, so that nothing of them can have arrived.
pub fn revert_merged<'a>(
    (history, top): (&'a History, &'a RelPath),
    (steps, origins): (&[ForeignStep<'a>], &'a CommitOrigins),
    is_meant: &'a dyn Fn(&RelPath) -> bool,
    choices: Choices,
) -> Result<Option<Revert>> {
    let draft = RevertDraft::new(history, &[], choices)?;
    let mut merged = MergedDraft {
        ignores: Ignores::new(history, draft.present),
        draft,
        top,
        is_meant,
        origins,
        renamed: BTreeMap::new(),
        remade: BTreeSet::new(),
        originals: BTreeMap::new(),
        has_changed_since: false,
    };
    let mut ended = Vec::new();
    for step in steps {
        ended.push((step.history.steps().bounds(step.span)?.1.time, step));
    }
    ended.sort_by_key(|(time, step)| std::cmp::Reverse((*time, step.span.last)));
    for (_, step) in ended {
        merged.take_back_step(step)?;
    }
    for (key, mut file) in std::mem::take(&mut merged.draft.files) {
        if let Some(wanted) = file.version.as_ref().filter(|_| file.is_changed) {
            match merged.as_own(&key, wanted).split()? {
                Ok(own) => file.version = Some(own),
                Err(doubt) => {
                    merged.draft.doubt(&key, file.step, &doubt);
                    continue;
                }
            }
        }
        merged.draft.files.insert(key, file);
    }
    Ok(merged.has_changed_since.then(|| Revert {
        goal: Goal::partial(merged.draft.targets()),
        conflicts: merged.draft.conflicts,
        overlaps: Vec::new(),
        kept_commits: Vec::new(),
        is_pushed: false,
        left_in_git: Vec::new(),
    }))
}
