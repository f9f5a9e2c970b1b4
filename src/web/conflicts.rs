//! The conflicts of a preview: both sides of each, and the choices that can settle it.

use maud::{Markup, html};

use super::address::{Address, Query};
use super::page;
use crate::api::{
    Choices, ConflictChoice, ConflictId, LaterWork, OnConflict, OverlapReport, PathName, Purpose,
    Settlement,
};
use crate::render::count;

const CONFLICTS_LISTED: usize = 100;
const LINES_SHOWN: usize = 200;
/// The parameter of one conflict's choice is this and its id.
const PREFIX: &str = "settle-";
const WAYS: [(OnConflict, &str); 3] = [
    (OnConflict::Ours, "ours"),
    (OnConflict::Theirs, "theirs"),
    (OnConflict::Markers, "markers"),
];

/// What an address has chosen.
pub fn choices(query: &Query) -> Choices {
    let way = |name: &str| {
        Some(
            WAYS.iter()
                .find(|(_, word)| query.text(name) == Some(word))?
                .0,
        )
    };
    let chosen = |name: &str| {
        Some((
            ConflictId(name.strip_prefix(PREFIX)?.parse().ok()?),
            way(name)?,
        ))
    };
    Choices {
        usual: way("settle").unwrap_or_default(),
        chosen: query.names().filter_map(chosen).collect(),
    }
}

/// One of a revert or of a merge.
struct Conflict<'a> {
    path: &'a PathName,
    reason: &'a str,
    choice: ConflictChoice,
    later: &'a [LaterWork],
    lines: &'a [OverlapReport],
    settlement: &'a Settlement,
}

pub struct Conflicts<'a> {
    all: Vec<Conflict<'a>>,
    is_merge: bool,
    /// An agent is to go on with the files, so they get no markers.
    pub is_retry: bool,
}

fn side(title: &str, lines: &[String]) -> Markup {
    let readable = |line: &str| crate::sys::escape(line.replace('\t', "    "));
    html! {
        div {
            div.place { (title) }
            @if lines.is_empty() { p.note { "Nothing" } } @else { pre { @for line in lines.iter().take(LINES_SHOWN) { (readable(line)) "\n" } } }
            @if lines.len() > LINES_SHOWN { p.note { "and " (count(lines.len() - LINES_SHOWN, "more line")) } }
        }
    }
}

impl<'a> Conflicts<'a> {
    pub fn of(purpose: &'a Purpose) -> Self {
        let mut all = Vec::from_iter(purpose.conflicts().iter().map(|it| Conflict {
            path: &it.path,
            reason: &it.reason,
            choice: it.choice,
            later: &it.later,
            lines: &it.lines,
            settlement: &it.settlement,
        }));
        if let Purpose::Merge(merge) = purpose {
            all.extend(merge.conflicts.iter().map(|it| Conflict {
                path: &it.path,
                reason: &it.reason,
                choice: it.choice,
                later: &[],
                lines: &it.lines,
                settlement: &it.settlement,
            }));
        }
        Self {
            all,
            is_merge: matches!(purpose, Purpose::Merge(_)),
            is_retry: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The flag that settles them as has been chosen. `None` if that is in several ways.
    pub fn flag(&self) -> Option<String> {
        let is_all = |way| self.all.iter().all(|it| it.settlement.is_all(way));
        if is_all(OnConflict::Stop) {
            return Some(String::new());
        }
        let (_, word) = WAYS.iter().find(|(way, _)| is_all(*way))?;
        Some(format!("--{word}"))
    }

    /// The files that get markers.
    pub fn marked(&self) -> Vec<&PathName> {
        let marked = self
            .all
            .iter()
            .filter(|it| it.settlement.has(OnConflict::Markers));
        marked.map(|it| it.path).collect()
    }

    /// Why a part cannot be settled in a way. With no `part`, why one of them cannot.
    fn refusal(
        &self,
        conflict: &Conflict<'_>,
        part: Option<usize>,
        way: OnConflict,
    ) -> Option<&'static str> {
        let mut lines = conflict.lines.iter().enumerate();
        match way {
            OnConflict::Markers if self.is_retry => Some("A retry writes no markers."),
            OnConflict::Markers if !conflict.settlement.allows(way) => {
                Some("Markers need lines on both sides.")
            }
            OnConflict::Markers
                if lines.any(|(at, it)| it.has_markers && part.is_none_or(|part| part == at)) =>
            {
                Some("These lines have markers already.")
            }
            _ if !conflict.settlement.allows(way) => Some("No choice settles this."),
            _ => None,
        }
    }

    /// Why nothing can be confirmed yet.
    pub fn obstacle(&self) -> Option<String> {
        let mut open = 0;
        for conflict in &self.all {
            if conflict.choice < ConflictChoice::Side {
                return Some(format!(
                    "No choice settles the conflict in {}.",
                    conflict.path
                ));
            }
            let parts = conflict.settlement.parts.iter().enumerate();
            open += parts
                .filter(|(at, (_, way))| self.refusal(conflict, Some(*at), *way).is_some())
                .count();
        }
        (open > 0).then(|| format!("Choose a side for {} first.", count(open, "conflict")))
    }

    fn label(&self, way: OnConflict) -> &'static str {
        match way {
            OnConflict::Theirs if self.is_merge => "Take the fork's",
            OnConflict::Theirs => "Take what was there before",
            OnConflict::Markers => "Keep both, with markers",
            _ => "Keep what is there now",
        }
    }

    fn sides(&self, overlap: &OverlapReport) -> Markup {
        html! {
            div.sides {
                (side(&format!("Now, at line {}", overlap.line), &overlap.ours))
                (side(if self.is_merge { "In the fork" } else { "Before" }, &overlap.theirs))
            }
        }
    }

    fn buttons(&self, conflict: &Conflict<'_>, part: usize, here: &Address) -> Markup {
        let (id, chosen) = conflict.settlement.parts[part];
        html! {
            div.actions {
                @for (way, word) in WAYS {
                    @match self.refusal(conflict, Some(part), way) {
                        None => a.button.chosen[chosen == way] data-choice href=(here.clone().with(&format!("{PREFIX}{}", id.0), word)) { (self.label(way)) },
                        Some(why) => span.dim { (why) },
                    }
                }
            }
        }
    }

    fn one(&self, conflict: &Conflict<'_>, here: &Address) -> Markup {
        html! {
            section.card.conflict {
                div.plain { span.what {
                    (page::path(conflict.path)) ": " (conflict.reason)
                    @for later in conflict.later.iter().rev().take(3) {
                        span.outline.dim { (later.prompt_id.unwrap_or(later.step.into()).to_string()) (page::actor(&later.actor, None)) (later.prompt.as_ref().unwrap_or(&later.command)) }
                    }
                } }
                @if conflict.choice == ConflictChoice::SideOrMarkers {
                    @for (part, overlap) in conflict.lines.iter().enumerate() { (self.sides(overlap)) (self.buttons(conflict, part, here)) }
                } @else {
                    @for overlap in conflict.lines { (self.sides(overlap)) }
                    @match conflict.choice {
                        ConflictChoice::Side => (self.buttons(conflict, 0, here)),
                        ConflictChoice::Retry => div.actions { span.dim { "Stop the program that writes there." } a.button data-choice href=(here) { "Look again" } },
                        _ if conflict.path.in_git_dir() => div.actions { a.button data-choice href=(here.clone().with("keep_git", "1")) { "Leave .git alone" } },
                        _ if self.is_merge => p.note { "Make this path the same on both sides, and merge again." },
                        _ => p.note { "The other files can be reverted one by one." },
                    }
                }
            }
        }
    }

    /// `query` is that of the preview.
    pub fn render(&self, query: &Query) -> Markup {
        let here = Address::like("preview", query).without("stamp");
        let own = query.names().filter(|name| name.starts_with(PREFIX));
        let afresh = own.fold(here.clone(), Address::without);
        let parts: usize = self.all.iter().map(|it| it.settlement.parts.len()).sum();
        html! {
            @if !self.all.is_empty() {
                div.subheading {
                    h2.alarm { (count(parts, "conflict")) @if !self.is_merge { " with later work" } }
                    @if parts > 1 {
                        @for (way, word) in WAYS.iter().filter(|(way, _)| self.all.iter().all(|it| self.refusal(it, None, *way).is_none())) {
                            a.small data-choice href=(afresh.clone().with("settle", word)) { "All: " (self.label(*way).to_lowercase()) }
                        }
                    }
                }
                @for conflict in self.all.iter().take(CONFLICTS_LISTED) { (self.one(conflict, &here)) }
                @if self.all.len() > CONFLICTS_LISTED { p.note { "and those of " (count(self.all.len() - CONFLICTS_LISTED, "more file")) } }
            }
        }
    }
}
