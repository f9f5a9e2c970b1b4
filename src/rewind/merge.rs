//! Three-way merge of a file, whichever trees its versions come from.

use std::rc::Rc;

use similar::{MergeResolution, TextMerge};

use crate::history::stage_the_same;
use crate::tree::{Mismatch, Node, OrDoubt, Tree};

/// What to do where later work and the change being taken back overlap.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    #[default]
    Stop,
    Markers,
    /// Keep what is there now.
    Ours,
    /// Take what was there before the step.
    Theirs,
}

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

impl FileVersion<'_> {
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
}

/// Applies the change from `base` to `theirs` onto `ours`. `label` names theirs in markers. Git's
/// own files depend on each other, so with `is_gits` no lines are merged.
pub fn merge<'a>(
    [base, ours, theirs]: [Option<&FileVersion<'a>>; 3],
    on_conflict: OnConflict,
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
        return Ok(Merged {
            replacement: Some(theirs.cloned()),
            conflict: None,
        });
    }
    if (only_attributes && ours.is_none()) || (!only_attributes && same_contents(ours, theirs)?) {
        return Ok(Merged::default());
    }
    let reason = match (base, ours, theirs) {
        _ if is_gits => "git has changed it since",
        (Some(base), Some(ours), Some(theirs)) => {
            match [base.text()?, ours.text()?, theirs.text()?] {
                [Some(from), Some(now), Some(to)] => {
                    let (bytes, lines) = merge_lines(&from, &now, &to, on_conflict, label);
                    let perm = if same_mode { theirs } else { ours }.perm();
                    let lines = Vec::from_iter(lines.iter().map(usize::to_string)).join(", ");
                    let reason = (!lines.is_empty())
                        .then(|| format!("later changes overlap at line {lines}"));
                    return Ok(Merged {
                        replacement: Some(Some(ours.edited(bytes, perm))),
                        conflict: reason.map(|reason| (reason, ConflictChoice::SideOrMarkers)),
                    });
                }
                _ => "it is binary or too large to merge, and has changed since",
            }
        }
        (.., None) => "the step created it, and it has changed since",
        (None, ..) => "the step deleted it, and another file has taken its name",
        (_, None, _) => "it has been deleted since",
    };
    let choice = if is_gits {
        ConflictChoice::Nothing
    } else {
        ConflictChoice::Side
    };
    Ok(Merged {
        replacement: (on_conflict == OnConflict::Theirs).then(|| theirs.cloned()),
        conflict: Some((reason.into(), choice)),
    })
}

/// Applies the change from `base` to `theirs` onto `ours`. Also returns the lines of `ours`, from
/// 1, at which they conflict.
pub fn merge_lines(
    base: &[u8],
    ours: &[u8],
    theirs: &[u8],
    on_conflict: OnConflict,
    label: &str,
) -> (Vec<u8>, Vec<usize>) {
    let merged = TextMerge::from_lines(base, ours, theirs);
    let (mut text, mut conflicts) = (Vec::new(), Vec::new());
    let ending: &[u8] = if ours.windows(2).any(|pair| pair == b"\r\n") {
        b"\r\n"
    } else {
        b"\n"
    };
    for region in merged.regions() {
        let our_lines = region.ours_range().filter_map(|at| merged.ours_line(at));
        let their_lines = region
            .theirs_range()
            .filter_map(|at| merged.theirs_line(at));
        let (our_lines, their_lines) = (our_lines.flatten(), their_lines.flatten());
        conflicts.extend(region.is_conflict().then(|| region.ours_range().start + 1));
        match (region.resolution(), on_conflict) {
            (MergeResolution::Theirs, _) | (MergeResolution::Conflict, OnConflict::Theirs) => {
                text.extend(their_lines)
            }
            (MergeResolution::Conflict, OnConflict::Markers) => {
                let marker = |text: &mut Vec<u8>, marker: &str| {
                    if text.last().is_some_and(|&last| last != b'\n') {
                        text.extend(ending);
                    }
                    text.extend([marker.as_bytes(), ending].concat());
                };
                marker(&mut text, "<<<<<<< now");
                text.extend(our_lines);
                marker(&mut text, "=======");
                text.extend(their_lines);
                marker(&mut text, &format!(">>>>>>> {label}"));
            }
            _ => text.extend(our_lines),
        }
    }
    (text, conflicts)
}
