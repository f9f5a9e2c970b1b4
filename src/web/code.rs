//! Lines of a file as HTML, with syntax colour, and in a diff with the changed words marked.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::HumanCount;
use maud::{Markup, html};
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};

use crate::api::Hunk;
use crate::sys::escape;

/// A longer line has no colour: it is generated, and would take the parser too long.
const LONGEST_LINE: usize = 1000;
/// In such a line, a diff shows this much of either end of what has stayed, and of what has changed.
const SHOWN_OF_SAME: usize = 200;
const SHOWN_OF_CHANGED: usize = 10_000;
/// In a longer word, only the part that differs is marked.
const LONGEST_WORD: usize = 80;
/// A line is compared with at most this many, to find what has become of it.
const MOST_CANDIDATES: usize = 8;
/// After this long on one hunk, all from a line's first change to its last is marked.
const PATIENCE: Duration = Duration::from_millis(500);

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(two_face::syntax::extra_newlines);

/// The classes of the style sheet. The first whose scope applies counts.
static CLASSES: LazyLock<Vec<(Scope, &str)>> = LazyLock::new(|| {
    let classes = [
        ("comment", "c"),
        ("string", "s"),
        ("constant", "n"),
        ("keyword.operator", ""),
        ("keyword", "k"),
        ("storage", "k"),
        ("entity.name.function", "f"),
        ("support.function", "f"),
        ("variable.function", "f"),
        ("entity.name.tag", "k"),
        ("entity", "t"),
        ("support", "t"),
        ("markup.heading", "k"),
        ("markup.raw", "s"),
    ];
    classes
        .into_iter()
        .filter_map(|(scope, class)| Some((Scope::new(scope).ok()?, class)))
        .collect()
});

/// That takes a moment, which the first diff should not wait for.
pub fn load() {
    LazyLock::force(&SYNTAXES);
}

/// Ranges of a line's bytes, in order.
type Ranges = Vec<Range<usize>>;

/// A line without its ending, in which control characters and stray bytes are spelled out.
struct Line {
    text: String,
    ending: &'static str,
}

const NO_ENDING: &str = "no newline at the end";

impl Line {
    fn of(line: &[u8]) -> Self {
        let (line, ending) = match line {
            [line @ .., b'\r', b'\n'] => (line, "CRLF"),
            [line @ .., b'\n'] => (line, "LF"),
            _ => (line, NO_ENDING),
        };
        let parts = line.split(|&byte| byte == b'\t');
        let parts = Vec::from_iter(parts.map(|part| escape(OsStr::from_bytes(part))));
        Self {
            text: parts.join("\t"),
            ending,
        }
    }
}

/// Whether it looks like nothing, or like a space that it is not.
fn is_invisible(character: char) -> bool {
    (character.is_whitespace() && character != ' ')
        || matches!(
            character,
            '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}'
        )
}

/// Changed text, with a sign for each character that could not be seen otherwise.
fn visible(text: &str) -> Markup {
    html! {
        @for part in text.split_inclusive(is_invisible) {
            @let last = part.chars().next_back().filter(|&last| is_invisible(last));
            (part.trim_end_matches(is_invisible))
            @if last == Some('\t') { span.tab { "\t" } }
            @else if let Some(last) = last { span.unseen { (format!("U+{:04X}", u32::from(last))) } }
        }
    }
}

fn boundary(text: &str, at: usize) -> usize {
    (0..=at).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
}

/// What a diff leaves out of a long line, of which the `changed` parts matter.
fn folds(text: &str, changed: &[Range<usize>]) -> Ranges {
    let edges = changed.iter().flat_map(|range| [range.start, range.end]);
    let edges = Vec::from_iter([0].into_iter().chain(edges).chain([text.len()]));
    let fold = |(part, shown): (&[usize], usize)| {
        (text.len() > LONGEST_LINE && part[1] - part[0] > 3 * shown)
            .then(|| boundary(text, part[0] + shown)..boundary(text, part[1] - shown))
    };
    let shown = [SHOWN_OF_SAME, SHOWN_OF_CHANGED].into_iter().cycle();
    edges.windows(2).zip(shown).filter_map(fold).collect()
}

fn holding(ranges: &[Range<usize>], at: usize) -> Option<&Range<usize>> {
    let next = ranges.get(ranges.partition_point(|range| range.end <= at));
    next.filter(|range| range.contains(&at))
}

/// Colours lines, one after the other.
struct Painter(ParseState, ScopeStack);

impl Painter {
    fn of(path: &Path) -> Self {
        let names = [path.file_name(), path.extension()];
        let syntax = names
            .into_iter()
            .flatten()
            .find_map(|name| SYNTAXES.find_syntax_by_extension(name.to_str()?));
        Self(
            ParseState::new(syntax.unwrap_or_else(|| SYNTAXES.find_syntax_plain_text())),
            ScopeStack::new(),
        )
    }

    fn class(&self) -> &'static str {
        let applies = |own: &Scope| CLASSES.iter().find(|(scope, _)| scope.is_prefix_of(*own));
        self.1
            .as_slice()
            .iter()
            .rev()
            .find_map(applies)
            .map_or("", |(_, class)| class)
    }

    /// `marked` are the bytes that have changed. The `folded` ones are only counted.
    fn line(&mut self, text: &str, marked: &[Range<usize>], folded: &[Range<usize>]) -> Markup {
        let mut starts = vec![(0, self.class())];
        let operations = (text.len() < LONGEST_LINE)
            .then(|| self.0.parse_line(&format!("{text}\n"), &SYNTAXES).ok());
        for (at, operation) in operations.flatten().unwrap_or_default() {
            _ = self.1.apply(&operation);
            starts.push((at.min(text.len()), self.class()));
        }
        starts.dedup_by_key(|(_, class)| *class);
        let mut edges = Vec::from_iter(starts.iter().map(|(at, _)| *at).chain([text.len()]));
        edges.extend(
            marked
                .iter()
                .chain(folded)
                .flat_map(|range| [range.start, range.end]),
        );
        edges.sort_unstable();
        edges.dedup();
        html! {
            @for part in edges.windows(2) {
                @let class = Some(starts[starts.partition_point(|(at, _)| *at <= part[0]) - 1].1).filter(|class| !class.is_empty());
                @let words = &text[part[0]..part[1]];
                @if holding(folded, part[0]).is_some() { span.unseen { (HumanCount(words.chars().count() as u64)) " more characters" } }
                @else if holding(marked, part[0]).is_some() { mark class=[class] { (visible(words)) } }
                @else if let Some(class) = class { span class=(class) { (words) } }
                @else { (words) }
            }
        }
    }
}

/// Each word, and each other character, with where it starts.
fn words(text: &str) -> (Vec<&str>, Vec<usize>) {
    let (mut starts, mut was_letter) = (Vec::new(), false);
    for (at, character) in text.char_indices() {
        let is_letter = character.is_alphanumeric() || character == '_';
        starts.extend((!(is_letter && was_letter)).then_some(at));
        was_letter = is_letter;
    }
    starts.push(text.len());
    let words = starts.windows(2).map(|word| &text[word[0]..word[1]]);
    (words.collect(), starts)
}

/// How many bytes two texts have in common at their start, and at the end of the rest.
fn common_ends(old: &str, new: &str) -> (usize, usize) {
    let shared = |(one, other): (char, char)| (one == other).then(|| one.len_utf8());
    let head: usize = old.chars().zip(new.chars()).map_while(shared).sum();
    let backwards = old[head..].chars().rev().zip(new[head..].chars().rev());
    (head, backwards.map_while(shared).sum())
}

/// How much two lines have in common, and the bytes of each that the other lacks. `None` if it is too little.
fn changed_words(old: &str, new: &str, deadline: Instant) -> Option<(usize, [Ranges; 2])> {
    let ((old_words, old_starts), (new_words, new_starts)) = (words(old), words(new));
    let operations =
        capture_diff_slices_deadline(Algorithm::Myers, &old_words, &new_words, Some(deadline));
    let (mut changed, mut kept, mut at) = (<[Ranges; 2]>::default(), 0, (0, 0));
    for operation in operations {
        let next = (
            at.0 + operation.old_range().len(),
            at.1 + operation.new_range().len(),
        );
        let mut ranges = [
            old_starts[at.0]..old_starts[next.0],
            new_starts[at.1]..new_starts[next.1],
        ];
        let (was, is) = (&old[ranges[0].clone()], &new[ranges[1].clone()]);
        at = next;
        if operation.tag() == DiffTag::Equal {
            kept += was.trim().len();
            continue;
        }
        if was.len().min(is.len()) > LONGEST_WORD {
            let (head, tail) = common_ends(was, is);
            ranges = ranges.map(|range| range.start + head..range.end - tail);
            kept += head + tail;
        }
        for (side, range) in changed.iter_mut().zip(ranges) {
            side.push(range);
        }
    }
    (kept * 3 >= old.trim().len().min(new.trim().len())).then_some((kept, changed))
}

/// For each removed and each added line, what has changed in it. `None` if it has no counterpart.
fn marks([old, new]: &[Vec<&Line>; 2], deadline: Instant) -> [Vec<Option<Ranges>>; 2] {
    let (mut marks, mut at) = ([vec![None; old.len()], vec![None; new.len()]], (0, 0));
    while at.0 < old.len() && at.1 < new.len() {
        let left = (old.len() - at.0, new.len() - at.1);
        // The side with more lines may have some before the counterpart.
        let spare = left.0.abs_diff(left.1).min(MOST_CANDIDATES);
        let candidates = (0..=spare).rev().filter_map(|skipped| {
            let pair = if left.0 > left.1 {
                (at.0 + skipped, at.1)
            } else {
                (at.0, at.1 + skipped)
            };
            Some((
                pair,
                changed_words(&old[pair.0].text, &new[pair.1].text, deadline)?,
            ))
        });
        if let Some((pair, (_, [was, is]))) = candidates.max_by_key(|(_, (kept, _))| *kept) {
            (marks[0][pair.0], marks[1][pair.1], at) = (Some(was), Some(is), pair);
        }
        at = (at.0 + 1, at.1 + 1);
    }
    marks
}

/// Up to `most` lines. The style sheet decides whether its two sides stand side by side.
pub fn hunk(path: &Path, hunk: &Hunk, most: usize) -> Markup {
    let lines = hunk.lines().take(most);
    let lines = Vec::from_iter(lines.map(|(sign, line)| (sign, Line::of(line))));
    let (mut painters, deadline) = (
        [Painter::of(path), Painter::of(path)],
        Instant::now() + PATIENCE,
    );
    let mut numbers = [hunk.old.start, hunk.new.start];
    let ended = || lines.iter().filter(|(_, line)| line.ending != NO_ENDING);
    let has_mixed_endings = ended()
        .zip(ended().skip(1))
        .any(|((_, one), (_, next))| one.ending != next.ending);
    let mut paint = |side: usize, is_same: bool, line: &Line, marked: Option<&Ranges>| {
        numbers[side] += 1;
        let whole = Vec::from_iter((!is_same).then_some(0..line.text.len()));
        let folded = folds(&line.text, marked.unwrap_or(&whole));
        html! {
            div.old[side == 0].new[side == 1].same[is_same] data-n=(numbers[side]) {
                code {
                    (painters[side].line(&line.text, marked.map_or(&[], |marked| marked), &folded))
                    @if !is_same && (has_mixed_endings || line.ending == NO_ENDING) { span.unseen { (line.ending) } }
                }
            }
        }
    };
    let run = |run: &[(u8, Line)]| {
        let signed = |wanted: u8| {
            let lines = run.iter().filter(|(sign, _)| *sign == wanted);
            Vec::from_iter(lines.map(|(_, line)| line))
        };
        let sides = [signed(b'-'), signed(b'+')];
        let marks = marks(&sides, deadline);
        html! {
            div.run {
                @for line in signed(b' ') { (paint(0, true, line, None)) (paint(1, true, line, None)) }
                @for (side, (lines, marks)) in sides.iter().zip(&marks).enumerate() {
                    @for (line, marked) in lines.iter().zip(marks) { (paint(side, false, line, marked.as_ref())) }
                }
            }
        }
    };
    let runs: Vec<Markup> = lines
        .chunk_by(|one, other| (one.0 == b' ') == (other.0 == b' '))
        .map(run)
        .collect();
    html! { div.code.one-sided[hunk.old.is_empty() || hunk.new.is_empty()] { @for run in runs { (run) } } }
}

/// `first` is the number of lines before these. `margins` stand beside them, as far as they go.
pub fn listing(path: &Path, lines: &[&[u8]], first: usize, margins: Vec<Markup>) -> Markup {
    let (mut painter, mut margins) = (Painter::of(path), margins.into_iter());
    html! {
        div.code.listing {
            @for (at, line) in lines.iter().enumerate() {
                div.same data-n=(first + at + 1) { (margins.next().unwrap_or_default()) code { (painter.line(&Line::of(line).text, &[], &[])) } }
            }
        }
    }
}
