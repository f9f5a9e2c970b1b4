//! Merges what lies between tokens: theirs where the change is about it, and else the layout of ours.

use super::indentation::Indentation;

/// Separators and parentheses, and then white space.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gap<'a> {
    marks: &'a [u8],
    space: &'a [u8],
}

impl<'a> Gap<'a> {
    pub fn of(text: &'a [u8]) -> Self {
        let (marks, space) = text.split_at(text.trim_ascii_end().len());
        Self { marks, space }
    }

    pub fn breaks(self) -> bool {
        self.space.contains(&b'\n')
    }

    pub fn separates(self) -> bool {
        self.marks.contains(&b',')
    }

    /// The line feeds, and the indentation after the last.
    fn split_space(self) -> (&'a [u8], &'a [u8]) {
        let end = memchr::memrchr(b'\n', self.space).map_or(0, |at| at + 1);
        self.space.split_at(end)
    }
}

/// What is on either side of some tokens in ours.
#[derive(Clone, Copy)]
pub struct Surroundings {
    pub follows_opener: bool,
    pub precedes_closer: bool,
    /// Whether later work has changed the token before them, and the one after.
    pub is_later: [bool; 2],
}

/// One gap that all three texts have. `is_meant` if the change is about nothing but white space.
pub fn merge(
    [base, ours, theirs]: [Gap<'_>; 3],
    indentation: &Indentation<'_>,
    is_meant: bool,
) -> Option<Vec<u8>> {
    let marks = match () {
        () if theirs.marks == base.marks || theirs.marks == ours.marks => ours.marks.to_vec(),
        () if ours.marks == base.marks => indentation.apply(theirs.marks)?,
        () => return None,
    };
    let space = match () {
        () if theirs.space == base.space => ours.space.to_vec(),
        () if ours.space == base.space => indentation.apply(theirs.space)?,
        () if base.breaks() && ours.breaks() => {
            let own = indentation.apply(theirs.space)?;
            let feeds = [base, ours, theirs].map(|it| memchr::memchr_iter(b'\n', it.space).count());
            match feeds {
                [was, _, wanted] if was == wanted => {
                    [ours.split_space().0, Gap::of(&own).split_space().1].concat()
                }
                [was, is, wanted] if is_meant && was != is && is != wanted => return None,
                _ => own,
            }
        }
        () if theirs.space == ours.space => ours.space.to_vec(),
        () if is_meant => return None,
        () if theirs.breaks() && !base.breaks() => indentation.apply(theirs.space)?,
        () => ours.space.to_vec(),
    };
    Some([marks, space].concat())
}

/// The one gap that is left where tokens go from between two.
pub fn after_removal(
    [base, ours]: [[Gap<'_>; 2]; 2],
    theirs: Gap<'_>,
    around: Surroundings,
    indentation: &Indentation<'_>,
) -> Option<Vec<u8>> {
    let is_undisturbed = around.is_later == [false; 2];
    let only = |is: [bool; 2]| (is[0] != is[1]).then_some(usize::from(is[1]));
    let (is_same, has_marks) = (
        base.map(|it| it == theirs),
        base.map(|it| it.marks == theirs.marks),
    );
    if has_marks == [false; 2] {
        let text = [theirs.marks, theirs.space].concat();
        return is_undisturbed.then(|| indentation.apply(&text))?;
    }
    // Separators at the start of a line end the statement above, and others the one that they are in.
    let usual = usize::from(!(around.follows_opener || ours[0].breaks()));
    let side = only(is_same).or(only(has_marks)).unwrap_or(usual);
    let mut marks = ours[side].marks.to_vec();
    if around.follows_opener
        || (around.precedes_closer
            && !ours[1].separates()
            && (!theirs.separates() || around.is_later[1]))
    {
        marks.retain(|&byte| byte != b',');
    }
    let (lefts, rights) = (ours[0].split_space(), ours[1].split_space());
    let space = match only(is_same) {
        Some(0)
            if around.is_later[1]
                && lefts.1 != rights.1
                && ours[0].breaks()
                && ours[1].breaks() =>
        {
            return None;
        }
        Some(0) if around.precedes_closer && !is_undisturbed => ours[1].space.to_vec(),
        Some(1) if around.follows_opener && !is_undisturbed => ours[0].space.to_vec(),
        Some(side) => ours[side].space.to_vec(),
        None if is_same == [false; 2] && is_undisturbed => indentation.apply(theirs.space)?,
        None if around.follows_opener && around.precedes_closer => theirs.space.to_vec(),
        None if around.precedes_closer => ours[1].space.to_vec(),
        None if ours[0].breaks() && ours[1].breaks() => {
            let keeps_left = around.follows_opener || lefts.0.len() > rights.0.len();
            [if keeps_left { lefts.0 } else { rights.0 }, rights.1].concat()
        }
        None => ours[usual].space.to_vec(),
    };
    Some([marks, space].concat())
}

/// The gaps on either side of tokens that come back into the one gap that `base` and `ours` have.
pub fn around_insertion(
    [base, ours]: [Gap<'_>; 2],
    theirs: [Gap<'_>; 2],
    around: Surroundings,
    indentation: &Indentation<'_>,
) -> Option<[Vec<u8>; 2]> {
    let has_marks = theirs.map(|it| it.marks == base.marks);
    let prefers_left = theirs[0].breaks()
        || around.follows_opener
        || (ours.breaks() && !theirs[0].space.is_empty() && !around.precedes_closer);
    // The side that gets what has become of the base's gap.
    let heir = match has_marks {
        [true, true] => Some(usize::from(!prefers_left)),
        [true, false] => Some(0),
        [false, true] => Some(1),
        _ if ours.marks == base.marks || theirs.iter().any(|it| it.marks == ours.marks) => None,
        _ => return None,
    };
    let gap = |side: usize| {
        let own = theirs[side];
        let is_heir = heir == Some(side);
        let marks = if is_heir {
            ours.marks.to_vec()
        } else {
            indentation.apply(own.marks)?
        };
        let is_alike = own.space == base.space
            && (is_heir
                || theirs[1 - side].space != base.space
                || has_marks[side] && own.separates());
        let space = if is_alike {
            ours.space.to_vec()
        } else {
            indentation.apply(own.space)?
        };
        Some([marks, space].concat())
    };
    Some([gap(0)?, gap(1)?])
}
