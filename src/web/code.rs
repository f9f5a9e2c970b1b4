//! Lines of a file as HTML, with syntax colour, and in a diff with the changed words marked.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use maud::{Markup, html};
use similar::{Algorithm, DiffTag, capture_diff_slices};
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};

use crate::api::Hunk;
use crate::sys::escape;

/// A longer line is cut, and has no colour: it is generated, and would take the parser too long.
const LONGEST_LINE: usize = 1000;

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

/// A line without its ending, in which control characters are spelled out.
fn readable(line: &[u8]) -> String {
    let line = line
        .strip_suffix(b"\n")
        .map_or(line, |line| line.strip_suffix(b"\r").unwrap_or(line));
    let text = String::from_utf8_lossy(&line[..line.len().min(LONGEST_LINE)]);
    escape(text.replace('\t', "    ")) + if line.len() > LONGEST_LINE { "…" } else { "" }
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

    /// `marked` are the bytes that have changed.
    fn line(&mut self, text: &str, marked: &[Range<usize>]) -> Markup {
        let mut starts = vec![(0, self.class())];
        let operations = (text.len() < LONGEST_LINE)
            .then(|| self.0.parse_line(&format!("{text}\n"), &SYNTAXES).ok());
        for (at, operation) in operations.flatten().unwrap_or_default() {
            _ = self.1.apply(&operation);
            starts.push((at.min(text.len()), self.class()));
        }
        starts.dedup_by_key(|(_, class)| *class);
        let mut edges = Vec::from_iter(starts.iter().map(|(at, _)| *at).chain([text.len()]));
        edges.extend(marked.iter().flat_map(|range| [range.start, range.end]));
        edges.sort_unstable();
        edges.dedup();
        html! {
            @for part in edges.windows(2) {
                @let class = Some(starts[starts.partition_point(|(at, _)| *at <= part[0]) - 1].1).filter(|class| !class.is_empty());
                @let words = &text[part[0]..part[1]];
                @if marked.iter().any(|range| range.contains(&part[0])) { mark class=[class] { (words) } }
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

/// The bytes of each line that the other lacks. None, if the two have too little in common.
fn changed_words(old: &str, new: &str) -> [Vec<Range<usize>>; 2] {
    let ((old_words, old_starts), (new_words, new_starts)) = (words(old), words(new));
    let (mut changed, mut kept) = (<[Vec<Range<usize>>; 2]>::default(), 0);
    for operation in capture_diff_slices(Algorithm::Myers, &old_words, &new_words) {
        let (tag, from, to) = operation.as_tag_tuple();
        let ranges = [
            old_starts[from.start]..old_starts[from.end],
            new_starts[to.start]..new_starts[to.end],
        ];
        if tag == DiffTag::Equal {
            kept += old[ranges[0].clone()].trim().len();
        } else {
            changed
                .iter_mut()
                .zip(ranges)
                .for_each(|(side, range)| side.push(range));
        }
    }
    if kept * 3 >= old.trim().len().min(new.trim().len()) {
        changed
    } else {
        Default::default()
    }
}

fn row(class: &str, number: usize, text: Markup) -> Markup {
    html! { div class=(class) data-n=(number) { code { (text) } } }
}

/// Up to `most` lines. The style sheet decides whether its two sides stand side by side.
pub fn hunk(path: &Path, hunk: &Hunk, most: usize) -> Markup {
    let lines: Vec<(u8, String)> = hunk
        .lines()
        .take(most)
        .map(|(sign, line)| (sign, readable(line)))
        .collect();
    let mut painters = [Painter::of(path), Painter::of(path)];
    let mut numbers = [hunk.old.start, hunk.new.start];
    let mut paint = |side: usize, class: &str, text: &str, marked: &[Range<usize>]| {
        numbers[side] += 1;
        row(class, numbers[side], painters[side].line(text, marked))
    };
    let run = |run: &[(u8, String)]| {
        let side = |wanted: u8| {
            run.iter()
                .filter(|(sign, _)| *sign == wanted)
                .map(|(_, text)| &**text)
                .collect::<Vec<_>>()
        };
        let (old, new) = (side(b'-'), side(b'+'));
        let marks: Vec<_> = old
            .iter()
            .zip(&new)
            .map(|(old, new)| changed_words(old, new))
            .collect();
        let marked = |at: usize, side: usize| marks.get(at).map_or(&[][..], |pair| &pair[side][..]);
        html! {
            div.run {
                @for text in side(b' ') { (paint(0, "old same", text, &[])) (paint(1, "new same", text, &[])) }
                @for (at, text) in old.iter().enumerate() { (paint(0, "old", text, marked(at, 0))) }
                @for (at, text) in new.iter().enumerate() { (paint(1, "new", text, marked(at, 1))) }
            }
        }
    };
    let runs: Vec<Markup> = lines
        .chunk_by(|one, other| (one.0 == b' ') == (other.0 == b' '))
        .map(run)
        .collect();
    html! { div.code.one-sided[hunk.old.is_empty() || hunk.new.is_empty()] { @for run in runs { (run) } } }
}

/// `first` is the number of lines before these.
pub fn listing(path: &Path, lines: &[&[u8]], first: usize) -> Markup {
    let mut painter = Painter::of(path);
    html! { div.code { @for (at, line) in lines.iter().enumerate() { (row("same", first + at + 1, painter.line(&readable(line), &[]))) } } }
}
