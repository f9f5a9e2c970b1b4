//! Expands a shell word as far as that can be done without running anything.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use brush_parser::ast::{
    self, AndOr, Command, CommandPrefixOrSuffixItem as Item, CompoundListItem, Pipeline,
};
use brush_parser::word::{
    self, BraceExpressionMember, BraceExpressionOrText, Parameter, ParameterExpr,
    SubstringMatchKind, TildeExpr, WordPiece, WordPieceWithSource,
};
use brush_parser::{Parser, ParserOptions};

use super::invocation::Invocation;
use super::output;
use super::wildcards::{self, MOST_MATCHES};

/// A longer variable counts as unknown, and so does what a word takes from variables and commands beyond `MOST_ADDED`.
pub const LONGEST_VALUE: usize = 16 << 10;
const MOST_ADDED: usize = 1 << 20;
const MOST_PARENTHESES: i32 = 12;
const MOST_BRACES: i32 = 8;

/// What a script has set so far.
#[derive(Debug, Clone)]
pub struct ShellScope {
    pub cwd: PathBuf,
    pub variables: HashMap<String, String>,
    /// The directories that `pushd` has left.
    pub pushed: Vec<PathBuf>,
    /// When reading must end.
    pub deadline: Instant,
}

#[derive(Debug, Default)]
pub struct Expanded {
    pub words: Vec<String>,
    /// Part of it is only known when the script runs.
    pub is_opaque: bool,
    /// It stands for more than is listed here.
    pub is_cut: bool,
    /// The scripts of its command substitutions.
    pub scripts: Vec<String>,
    /// The bytes that expansions have added.
    added: usize,
}

/// A word in the making: as text, and as a pattern in which only unquoted wildcards count.
#[derive(Default)]
struct WordBuilder {
    text: String,
    pattern: String,
    is_pattern: bool,
    /// It has an unquoted variable, whose value is split at blanks.
    splits: bool,
}

impl WordBuilder {
    fn push(&mut self, text: &str, quoted: bool) {
        self.text.push_str(text);
        self.pattern.push_str(&if quoted {
            glob::Pattern::escape(text)
        } else {
            text.to_owned()
        });
        self.is_pattern |= !quoted && text.contains(['*', '?', '[']);
    }
}

/// Stops at `most` words.
fn braces(parts: &[BraceExpressionOrText], most: usize) -> Vec<String> {
    parts.iter().fold(vec![String::new()], |heads, part| {
        let member = |member: &BraceExpressionMember| match member {
            BraceExpressionMember::NumberSequence { start, end, .. } => (*start.min(end)
                ..=*start.max(end))
                .take(most)
                .map(|number| number.to_string())
                .collect(),
            BraceExpressionMember::CharSequence { start, end, .. } => (*start.min(end)
                ..=*start.max(end))
                .take(most)
                .map(String::from)
                .collect(),
            BraceExpressionMember::Child(parts) => braces(parts, most),
        };
        let tails: Vec<String> = match part {
            BraceExpressionOrText::Text(text) => vec![text.clone()],
            BraceExpressionOrText::Expr(members) => {
                members.iter().flat_map(member).take(most).collect()
            }
        };
        heads
            .iter()
            .flat_map(|head| tails.iter().map(move |tail| format!("{head}{tail}")))
            .take(most)
            .collect()
    })
}

impl ShellScope {
    pub fn moved_to(&self, cwd: PathBuf) -> Self {
        Self {
            cwd,
            ..self.clone()
        }
    }

    /// When half of the time that is left will have gone.
    pub fn halfway(&self) -> Instant {
        let now = Instant::now();
        now + self.deadline.saturating_duration_since(now) / 2
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        if name == "PWD" {
            return self.cwd.to_str().map(str::to_owned);
        }
        let own = self.variables.get(name).cloned();
        own.or_else(|| std::env::var(name).ok())
    }

    /// `"$@"`, if the arguments are known.
    fn arguments(&self, word: &str) -> Option<Vec<String>> {
        let count = self
            .variables
            .get("#")
            .filter(|_| ["$@", "${@}"].contains(&word.trim_matches('"')))?;
        (1..=count.parse().ok()?)
            .map(|number: usize| self.variables.get(&number.to_string()).cloned())
            .collect()
    }

    pub fn expand(&self, word: &str) -> Expanded {
        let mut expanded = Expanded::default();
        if let Some(words) = self.arguments(word) {
            return Expanded { words, ..expanded };
        }
        let is_too_deep = nesting(word, *b"{}") > MOST_BRACES;
        let alternatives = (word.contains('{') && !is_too_deep)
            .then(|| word::parse_brace_expansions(word, &ParserOptions::default()).ok())
            .flatten()
            .flatten();
        // Each alternative repeats the rest of the word.
        let most = MOST_MATCHES.min(MOST_ADDED / word.len().max(1)).max(2);
        let alternatives =
            alternatives.map_or_else(|| vec![word.to_owned()], |parts| braces(&parts, most));
        expanded.is_cut = is_too_deep || alternatives.len() >= most;
        for (at, word) in alternatives.iter().enumerate() {
            if at > 0 && (expanded.words.len() >= MOST_MATCHES || Instant::now() > self.deadline) {
                expanded.is_cut = true;
                break;
            }
            let draft = self.draft(word, &mut expanded);
            let matches = self.matches(&draft, &mut expanded);
            match () {
                () if !matches.is_empty() => expanded.words.extend(matches),
                () if draft.splits => expanded
                    .words
                    .extend(draft.text.split_whitespace().map(str::to_owned)),
                () => expanded.words.push(draft.text),
            }
        }
        expanded
    }

    fn matches(&self, draft: &WordBuilder, expanded: &mut Expanded) -> Vec<String> {
        if !draft.is_pattern {
            return Vec::new();
        }
        let anchored = if draft.pattern.starts_with('/') {
            draft.pattern.clone()
        } else {
            let cwd = glob::Pattern::escape(&self.cwd.to_string_lossy());
            format!("{cwd}/{}", draft.pattern)
        };
        // One pattern must leave time for the rest of the script.
        let found = wildcards::matches(&anchored, self.halfway());
        let count = found.paths.len();
        let words: Vec<String> = found
            .paths
            .into_iter()
            .filter_map(|path| path.into_os_string().into_string().ok())
            .collect();
        expanded.is_cut |= found.is_cut || words.len() < count;
        words
    }

    /// For an assignment, whose value is neither split nor matched.
    pub fn expand_value(&self, word: &str) -> Expanded {
        let mut expanded = Expanded::default();
        let text = self.draft(word, &mut expanded).text;
        Expanded {
            words: vec![text],
            ..expanded
        }
    }

    fn draft(&self, word: &str, expanded: &mut Expanded) -> WordBuilder {
        let mut draft = WordBuilder::default();
        // Most words need no parser, and a command may have very many.
        if !word.contains(['$', '`', '\\', '\'', '"', '~']) {
            draft.push(word, false);
            return draft;
        }
        match word::parse(word, &ParserOptions::default()) {
            Ok(pieces) => self.pieces(&pieces, false, &mut draft, expanded),
            Err(_) => (draft.text, expanded.is_opaque) = (word.to_owned(), true),
        }
        draft
    }

    fn pieces(
        &self,
        pieces: &[WordPieceWithSource],
        quoted: bool,
        draft: &mut WordBuilder,
        expanded: &mut Expanded,
    ) {
        for piece in pieces {
            let known = match &piece.piece {
                WordPiece::Text(text) => {
                    draft.push(text, quoted);
                    continue;
                }
                WordPiece::DoubleQuotedSequence(inner)
                | WordPiece::GettextDoubleQuotedSequence(inner) => {
                    self.pieces(inner, true, draft, expanded);
                    continue;
                }
                WordPiece::SingleQuotedText(text) | WordPiece::AnsiCQuotedText(text) => {
                    Some(text.clone())
                }
                WordPiece::EscapeSequence(text) => {
                    Some(text.strip_prefix('\\').unwrap_or(text).to_owned())
                }
                WordPiece::TildeExpansion(TildeExpr::Home) => self.variable("HOME"),
                WordPiece::TildeExpansion(TildeExpr::WorkingDir) => self.variable("PWD"),
                WordPiece::TildeExpansion(TildeExpr::UserHome(name)) => {
                    crate::sys::user::home_of_name(name)
                        .and_then(|home| home.to_str().map(str::to_owned))
                }
                WordPiece::ParameterExpansion(expression) => self
                    .parameter(expression)
                    .inspect(|value| draft.splits |= !quoted && value.contains(' ')),
                WordPiece::CommandSubstitution(script)
                | WordPiece::BackquotedCommandSubstitution(script) => {
                    expanded.scripts.push(script.clone());
                    of_substitution(script, self).inspect(|value| {
                        draft.splits |= !quoted && value.contains(char::is_whitespace)
                    })
                }
                _ => None,
            };
            let is_literal = !matches!(
                piece.piece,
                WordPiece::ParameterExpansion(_)
                    | WordPiece::CommandSubstitution(_)
                    | WordPiece::BackquotedCommandSubstitution(_)
            );
            expanded.added += known
                .as_ref()
                .filter(|_| !is_literal)
                .map_or(0, String::len);
            let known = known.filter(|_| is_literal || expanded.added <= MOST_ADDED);
            expanded.is_opaque |= known.is_none();
            expanded.is_cut |= expanded.added > MOST_ADDED;
            // An unknown part must not turn `$DIR/x` into `/x`.
            draft.push(known.as_deref().unwrap_or("\u{fffd}"), true);
        }
    }

    fn parameter(&self, expression: &ParameterExpr) -> Option<String> {
        let value = |parameter: &Parameter| match parameter {
            Parameter::Named(name) => self.variable(name),
            Parameter::Positional(number) => self.variables.get(&number.to_string()).cloned(),
            _ => None,
        };
        let literal = |word: &Option<String>| {
            Some(self.expand_value(word.as_deref().unwrap_or_default()))
                .filter(|it| !it.is_opaque)
                .map(|it| it.words.concat())
        };
        let trim =
            |parameter: &Parameter, pattern: &Option<String>, from_end: bool, largest: bool| {
                let value = value(parameter)?;
                let pattern = glob::Pattern::new(&literal(pattern)?).ok()?;
                // Each cut as what goes and what stays.
                let mut cuts = (0..=value.len())
                    .filter_map(|at| value.split_at_checked(at))
                    .map(|(head, tail)| if from_end { (tail, head) } else { (head, tail) })
                    .filter(|(gone, _)| pattern.matches(gone));
                let cut = if from_end == largest {
                    cuts.next()
                } else {
                    cuts.next_back()
                };
                Some(cut.map_or(&*value, |(_, kept)| kept).to_owned())
            };
        match expression {
            ParameterExpr::Parameter {
                parameter,
                indirect: false,
            }
            | ParameterExpr::IndicateErrorIfNullOrUnset {
                parameter,
                indirect: false,
                ..
            } => value(parameter),
            ParameterExpr::UseDefaultValues {
                parameter,
                default_value,
                ..
            } => value(parameter)
                .filter(|value| !value.is_empty())
                .or_else(|| literal(default_value)),
            ParameterExpr::RemoveSmallestSuffixPattern {
                parameter, pattern, ..
            } => trim(parameter, pattern, true, false),
            ParameterExpr::RemoveLargestSuffixPattern {
                parameter, pattern, ..
            } => trim(parameter, pattern, true, true),
            ParameterExpr::RemoveSmallestPrefixPattern {
                parameter, pattern, ..
            } => trim(parameter, pattern, false, false),
            ParameterExpr::RemoveLargestPrefixPattern {
                parameter, pattern, ..
            } => trim(parameter, pattern, false, true),
            ParameterExpr::ReplaceSubstring {
                parameter,
                pattern,
                replacement,
                match_kind,
                ..
            } => {
                let old = literal(&Some(pattern.clone()))
                    .filter(|old| !old.is_empty() && !old.contains(['*', '?', '[']))?;
                let (value, new) = (value(parameter)?, literal(replacement)?);
                if value.matches(&old).count() * new.len() > MOST_ADDED {
                    return None;
                }
                Some(match match_kind {
                    SubstringMatchKind::FirstOccurrence => value.replacen(&old, &new, 1),
                    SubstringMatchKind::Anywhere => value.replace(&old, &new),
                    SubstringMatchKind::Prefix => value
                        .strip_prefix(&old)
                        .map_or(value.clone(), |rest| format!("{new}{rest}")),
                    SubstringMatchKind::Suffix => value
                        .strip_suffix(&old)
                        .map_or(value.clone(), |rest| format!("{rest}{new}")),
                })
            }
            _ => None,
        }
    }
}

/// The parser backtracks, so deep nesting would take it for ever.
fn nesting(text: &str, [opens, closes]: [u8; 2]) -> i32 {
    let depths = text.bytes().scan(0, |depth, byte| {
        *depth += i32::from(byte == opens) - i32::from(byte == closes);
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

pub fn parse(text: &str) -> Option<ast::Program> {
    (nesting(text, *b"()") <= MOST_PARENTHESES).then(|| {
        Parser::new(text.as_bytes(), &ParserOptions::default())
            .parse_program()
            .ok()
    })?
}

/// The value of `$(script)`, if that is one such command, perhaps after a `cd`.
fn of_substitution(script: &str, scope: &ShellScope) -> Option<String> {
    let program = parse(script)?;
    let [list] = &program.complete_commands[..] else {
        return None;
    };
    let [CompoundListItem(chain, _)] = &list.0[..] else {
        return None;
    };
    let call = match &chain.additional[..] {
        [] => plain_call(&chain.first, scope)?,
        [AndOr::And(then)] => {
            let first = plain_call(&chain.first, scope)
                .filter(|first| first.program() == "cd" && !first.is_opaque)?;
            let dir = scope.cwd.join(first.words[1..].last()?);
            plain_call(then, &scope.moved_to(dir.canonicalize().ok()?))?
        }
        _ => return None,
    };
    let printed = output::of_command(&call, None)?;
    Some(printed.trim_end_matches('\n').to_owned())
}

/// A command that is only words.
fn plain_call(pipeline: &Pipeline, scope: &ShellScope) -> Option<Invocation> {
    let [Command::Simple(simple)] = &pipeline.seq[..] else {
        return None;
    };
    let mut call = Invocation::new(Vec::new(), &scope.cwd);
    let name = Item::Word(simple.word_or_name.clone()?);
    let arguments = simple.suffix.iter().flat_map(|suffix| &suffix.0);
    for item in [&name].into_iter().chain(arguments) {
        let Item::Word(word) = item else { return None };
        let expanded = scope.expand(&word.value);
        call.is_opaque |= expanded.is_opaque;
        call.words.extend(expanded.words);
    }
    Some(call)
}
