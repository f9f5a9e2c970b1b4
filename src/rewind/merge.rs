//! Three-way merge of lines.

use similar::{MergeResolution, TextMerge};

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

/// Applies the change from `base` to `theirs` onto `ours`. Also returns the lines of `ours`, from
/// 1, at which they conflict.
pub fn merge(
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
        let our_lines = region
            .ours_range()
            .filter_map(|at| merged.ours_line(at))
            .flatten();
        let their_lines = region
            .theirs_range()
            .filter_map(|at| merged.theirs_line(at))
            .flatten();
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
