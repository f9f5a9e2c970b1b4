//! Three-way merge of a file, whichever trees its versions come from.

use std::rc::Rc;
use std::sync::Arc;

use crate::history::{History, stage_the_same};
use crate::lines::merge::{MergedText, merge_text, merge_text_by};
pub use crate::lines::merge::{OnConflict, Overlap};
use crate::lines::{Lines, differ_only_in_layout, is_blank};
use crate::tree::{Mismatch, Node, OrDoubt, Tree};

/// What the user can choose to settle a conflict.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConflictChoice {
    #[default]
    Nothing,
    /// The file changed while it was being read.
    Retry,
    Side,
    SideOrMarkers,
}

/// A version of anything but a directory.
#[derive(Clone)]
pub struct FileVersion<'a> {
    pub tree: Rc<dyn Tree + 'a>,
    pub node: Node,
    /// Other bytes and mode than the node's own.
    pub edit: Option<(Vec<u8>, u32)>,
}

impl<'a> FileVersion<'a> {
    /// `None` for a directory too.
    pub fn of(history: &'a History, node: Option<&Node>) -> Option<Self> {
        node.filter(|node| !node.is_dir()).map(|node| Self {
            tree: Rc::new(history.at(node.at)),
            node: node.clone(),
            edit: None,
        })
    }

    pub fn perm(&self) -> u32 {
        self.edit
            .as_ref()
            .map_or(self.node.meta.perm(), |(_, perm)| *perm)
    }

    pub fn text(&self) -> OrDoubt<Option<Vec<u8>>> {
        match &self.edit {
            Some((bytes, _)) => Ok(Some(bytes.clone())),
            None if self.node.meta.is_file() => self.tree.text(&self.node),
            None => Ok(None),
        }
    }

    pub fn edited(&self, bytes: Vec<u8>, perm: u32) -> Self {
        let (tree, node) = (self.tree.clone(), self.node.clone());
        let edit = Some((bytes, perm));
        Self { tree, node, edit }
    }

    fn mismatch(&self, other: &Self) -> OrDoubt<Option<Mismatch>> {
        self.tree.mismatch(&self.node, (&*other.tree, &other.node))
    }
}

pub fn same_contents<'a>(
    one: Option<&FileVersion<'a>>,
    other: Option<&FileVersion<'a>>,
) -> OrDoubt<bool> {
    Ok(match one.zip(other) {
        Some((one, other)) if one.edit.is_some() || other.edit.is_some() => {
            one.text()? == other.text()?
        }
        Some((one, other)) => {
            one.mismatch(other)? != Some(Mismatch::Contents)
                || stage_the_same((&*one.tree, &one.node), (&*other.tree, &other.node))
        }
        None => one.is_none() && other.is_none(),
    })
}

#[derive(Default)]
pub struct Merged<'a> {
    /// What is to be there instead of ours, which may be nothing.
    pub replacement: Option<Option<FileVersion<'a>>>,
    pub conflict: Option<(String, ConflictChoice)>,
    /// The lines of both sides of the conflict, if they are text.
    pub overlaps: Vec<Overlap>,
}

impl<'a> Merged<'a> {
    fn of(version: Option<FileVersion<'a>>) -> Self {
        Self {
            replacement: Some(version),
            ..Self::default()
        }
    }
}

/// For a conflict that is about the whole file.
pub fn whole_overlap([base, ours, theirs]: &[Vec<u8>; 3]) -> Overlap {
    let old = rustc_hash::FxHashSet::from_iter(Lines::of(base).all());
    let later = Lines::of(ours)
        .all()
        .into_iter()
        .filter(|it| !old.contains(it));
    Overlap {
        line: 1,
        ours: ours.clone(),
        theirs: theirs.clone(),
        dropped: later.flatten().copied().collect(),
        ..Overlap::default()
    }
}

/// Applies the change from `base` to `theirs` onto `ours`. `label` names theirs in markers. Git's
/// own files depend on each other, so with `is_gits` no lines are merged.
pub fn merge<'a>(
    sides: [Option<&FileVersion<'a>>; 3],
    on_conflict: OnConflict,
    label: &str,
    is_gits: bool,
) -> OrDoubt<Merged<'a>> {
    merge_following(sides, &|| Ok(Vec::new()), &|_| on_conflict, label, is_gits)
}

/// The same, following each line through the texts `between` the base and ours, oldest first.
/// Those are asked for only if lines have to be merged. `choose` is asked of each overlap, or else of the whole.
pub fn merge_following<'a>(
    [base, ours, theirs]: [Option<&FileVersion<'a>>; 3],
    between: &dyn Fn() -> OrDoubt<Vec<Arc<Vec<u8>>>>,
    choose: &dyn Fn(Option<&Overlap>) -> OnConflict,
    label: &str,
    is_gits: bool,
) -> OrDoubt<Merged<'a>> {
    let only_attributes = same_contents(theirs, base)?;
    let is_same = |(old, new): (&FileVersion<'a>, _)| matches!(old.mismatch(new), Ok(None));
    if only_attributes && theirs.zip(base).is_none_or(is_same) {
        return Ok(Merged::default());
    }
    let same_mode = ours.map(FileVersion::perm) == base.map(FileVersion::perm);
    if same_contents(ours, base)? && same_mode {
        return Ok(Merged::of(theirs.cloned()));
    }
    if (only_attributes && ours.is_none()) || (!only_attributes && same_contents(ours, theirs)?) {
        return Ok(Merged::default());
    }
    let text = |side: Option<&FileVersion<'a>>| match side {
        _ if is_gits => Ok(None),
        // A conflict about the whole file is one without its lines too.
        Some(version) if [base, ours, theirs].iter().any(Option::is_none) => {
            Ok(version.text().ok().flatten())
        }
        Some(version) => version.text(),
        None => Ok(Some(Vec::new())),
    };
    let texts = match [text(base)?, text(ours)?, text(theirs)?] {
        [Some(from), Some(now), Some(to)] => Some([from, now, to]),
        _ => None,
    };
    let on_conflict = choose(None);
    let merge_lines = |[from, now, to]: &[Vec<u8>; 3], is_whole: bool| -> OrDoubt<_> {
        let between = between()?;
        let between = Vec::from_iter(between.iter().map(|text| text.as_slice()));
        Ok(match is_whole {
            true => merge_text([from, now, to], &between, on_conflict, label),
            false => merge_text_by([from, now, to], &between, &|it| choose(Some(it)), label),
        })
    };
    let mut taken = theirs.cloned();
    let mut overlaps = Vec::from_iter(texts.as_ref().map(whole_overlap));
    let reason = match (base, ours, theirs, &texts) {
        _ if is_gits => "git has changed it since",
        (Some(_), Some(ours), Some(theirs), Some(texts)) => {
            let MergedText { text, overlaps } = merge_lines(texts, false)?;
            let perm = if same_mode { theirs } else { ours }.perm();
            let lines = Vec::from_iter(overlaps.iter().map(|it| it.line.to_string())).join(", ");
            let reason = format!("later changes overlap at line {lines}");
            return Ok(Merged {
                replacement: Some(Some(ours.edited(text, perm))),
                conflict: (!overlaps.is_empty()).then_some((reason, ConflictChoice::SideOrMarkers)),
                overlaps,
            });
        }
        (Some(_), Some(_), Some(_), None) => {
            "it is binary or too large to merge, and has changed since"
        }
        (_, Some(ours), None, Some(texts @ [from, now, _])) if ours.node.is_file() => {
            if same_mode && differ_only_in_layout(from, now) {
                return Ok(Merged::of(None));
            }
            // What has been added to it since is no part of the overlap, and stays.
            if on_conflict == OnConflict::Theirs {
                let rest = merge_lines(texts, true)?;
                if !is_blank(&rest.text) && rest.text != *now {
                    (taken, overlaps) = (Some(ours.edited(rest.text, ours.perm())), rest.overlaps);
                }
            }
            "the step created it, and it has changed since"
        }
        (_, _, None, _) => "the step created it, and it has changed since",
        (None, ..) => "the step deleted it, and another file has taken its name",
        (_, None, ..) => "it has been deleted since",
    };
    let choice = if is_gits {
        ConflictChoice::Nothing
    } else {
        ConflictChoice::Side
    };
    Ok(Merged {
        replacement: (on_conflict == OnConflict::Theirs).then_some(taken),
        conflict: Some((reason.into(), choice)),
        overlaps,
    })
}
