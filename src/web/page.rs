//! The frame around every view, and the small parts that views share. `html!` escapes all text.

use std::path::{Path, PathBuf};

use maud::{DOCTYPE, Markup, html};

use super::address::{Address, Query};
use crate::api::{
    ChangeKind, CommandPlace, PathName, PromptState, Seq, Time, Unrestored, Version, WorkName,
};
use crate::error::ErrorMessage;
pub use crate::render::short_path as short;
use crate::sys::escape;

const KEYS: [(&str, &str); 13] = [
    ("/", "Search"),
    ("j k", "Next and previous item"),
    ("Enter", "Open it"),
    ("a A", "Accept that prompt, or all"),
    ("r t f", "Revert, retry or fork it"),
    ("c m", "Compare or merge a fork"),
    ("y Esc", "Confirm a preview, or cancel it"),
    ("u", "Undo what was just done"),
    ("+ -", "Zoom the timeline; also Ctrl and the wheel"),
    ("[ ]", "Move along it; also Shift and the wheel"),
    ("0", "Show the latest work"),
    ("v", "Diffs side by side, or unified"),
    ("h l", "A file's older and newer version"),
];

/// What a request is answered with.
pub enum PageAnswer {
    /// Its title, and its main part.
    Page(String, Markup),
    /// A part of a page, for the script to put in.
    Fragment(Markup),
    Json(serde_json::Value),
    File {
        name: PathBuf,
        version: Box<Version>,
    },
    Redirect(String),
}

pub fn picture_type(path: &Path) -> Option<&'static str> {
    Some(match &*path.extension()?.to_str()?.to_lowercase() {
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "gif" => "image/gif",
        "webp" => "image/webp",
        "avif" => "image/avif",
        "ico" => "image/x-icon",
        "svg" => "image/svg+xml",
        _ => return None,
    })
}

pub fn frame(title: &str, query: &Query, main: Markup) -> Markup {
    let to = |page| Address::beside(page, query);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · RewindFS" }
                link rel="icon" href="icon.svg";
                link rel="stylesheet" href="app.css";
                script type="module" src="app.js" {}
            }
            body {
                header #top {
                    a.brand href=(to("")) { img src="icon.svg" alt=""; "RewindFS" }
                    nav {
                        a href=(to("")) { "New" }
                        a href=(to("activity")) { "Activity" }
                        a href=(to("files")) { "Files" }
                        a href=(to("deleted")) { "Deleted" }
                        a href=(to("forks")) { "Forks" }
                    }
                    form role="search" action=(to("search")) {
                        input type="search" name="q" value=[query.text("q")] placeholder="Search prompts, paths, deleted files and text" aria-label="Search" required;
                    }
                    button.quiet #theme type="button" title="Light or dark" aria-label="Light or dark" { "◐" }
                    button.quiet type="button" popovertarget="keys" title="Keys" aria-label="Keys" { "?" }
                }
                div #keys popover { h2 { "Keys" } dl { @for (keys, what) in KEYS { dt { @for key in keys.split(' ') { kbd { (key) } } } dd { (what) } } } }
                p.banner.bad #offline hidden role="alert" { "The server does not answer. If it has ended, run " code { "overlayctl ui" } " again, and open the address that it prints." }
                section #timeline aria-label="Timeline" {
                    div.tools {
                        span #range {}
                        span.legend {
                            span.key.deletion { "large deletion" } span.key.outside { "outside its repository" }
                            span.key.commit { "commit" } span.key.refusal { "refused" } span.key.checkpoint { "checkpoint" } span.key.gap { "gap" }
                        }
                        span.group {
                            button type="button" data-span="fit" { "Latest" }
                            @for (seconds, label) in [(60, "Minute"), (3600, "Hour"), (86_400, "Day"), (604_800, "Week"), (2_592_000, "Month")] {
                                button type="button" data-span=(seconds) { (label) }
                            }
                            button type="button" data-zoom="2" aria-label="Zoom out" { "−" }
                            button type="button" data-zoom="0.5" aria-label="Zoom in" { "+" }
                        }
                    }
                    div.row { div {} div #axis {} }
                    div #lanes {}
                    div #beyond { button.quiet type="button" data-scroll="-1" hidden {} button.quiet type="button" data-scroll="1" hidden {} }
                }
                main tabindex="-1" data-workspace=(to("").query()) { (main) }
            }
        }
    }
}

/// Shows the `code` in a message as such.
pub fn prose(text: &str) -> Markup {
    html! { @for (at, part) in text.split('`').enumerate() { @if at % 2 == 1 { code { (part) } } @else { (part) } } }
}

pub fn failure(failure: &ErrorMessage, query: &Query, is_live: bool) -> Markup {
    let back = Address::beside("", query);
    html! {
        div.empty #failure role="alert" data-live[is_live] {
            h1 { "That did not work" }
            p { (prose(&failure.cause)) }
            @if !failure.hint.is_empty() { p { strong { "Next: " } (prose(&failure.hint)) } }
            p { a.button href=(back) { "Back to what is new" } }
        }
    }
}

/// The checkouts that a list lacks.
pub fn unread(all: &[Unrestored]) -> Markup {
    html! { @for left in all { p.banner.warn { span { (path(&left.path)) " could not be read: " (left.reason) } } } }
}

pub fn welcome() -> PageAnswer {
    let main = html! {
        div.empty data-live {
            h1 { "Nothing is covered yet" }
            p { "Cover your home, and every change in it shows up here:" }
            (command("overlayctl init --home"))
            p { "Or without root, one project: " code { "overlayctl init DIR" } }
        }
    };
    PageAnswer::Page("Welcome".into(), main)
}

pub fn command(line: &str) -> Markup {
    html! { div.command { code { (line) } button.quiet type="button" data-copy { "Copy" } } }
}

/// The script writes it again in the browser's zone.
pub fn time(time: Time) -> Markup {
    html! { time datetime=(time.exact()) { (time.format("%b %-d, %H:%M:%S")) } }
}

/// The directory recedes, so that the name stands out.
pub fn path(path: &PathName) -> Markup {
    let text = path.to_string();
    let (dir, name) = text.split_at(text.rfind('/').map_or(0, |slash| slash + 1));
    html! { span.path { span.dim { (dir) } (name) } }
}

pub fn kind_word(kind: ChangeKind) -> &'static str {
    match kind {
        ChangeKind::Added => "added",
        ChangeKind::Deleted => "deleted",
        ChangeKind::Modified => "modified",
        ChangeKind::Attributes => "attributes",
        ChangeKind::Renamed => "renamed",
        ChangeKind::Unknown => "unknown",
    }
}

pub fn letter(kind: ChangeKind) -> Markup {
    let word = kind_word(kind);
    let letter = match kind {
        ChangeKind::Added => "A",
        ChangeKind::Deleted => "D",
        ChangeKind::Modified | ChangeKind::Attributes => "M",
        ChangeKind::Renamed => "R",
        ChangeKind::Unknown => "?",
    };
    html! { abbr class={ "letter " (word) } title=(word) { (letter) } }
}

/// An actor in the colour of its lane.
pub fn actor(name: &str, session: Option<crate::api::WorkName>) -> Markup {
    let hue = session
        .and_then(|session| session.to_string()[1..].parse::<u64>().ok())
        .map_or("none".into(), |number| (number % 6).to_string());
    html! { span class={ "actor hue-" (hue) } { (if name == "user" { "you".into() } else { escape(name) }) } }
}

/// The buttons that choose how diffs are laid out.
pub fn layouts() -> Markup {
    html! { span.group.layouts { button type="button" data-view="split" { "Side by side" } button type="button" data-view="unified" { "Unified" } } }
}

/// Accepts a prompt as far as it has been `seen`. What it does later is new again.
pub fn accept_button(accept: Address, id: WorkName, seen: Seq) -> Markup {
    html! { form method="post" action=(accept.and("id", id).and("seen", seen.0)) { button data-key="a" title="Key: a" { "Accept" } } }
}

/// A page about the work `id`, for an action at `place`.
pub fn acting(page: &'static str, id: WorkName, place: &CommandPlace) -> Address {
    let address = Address::of(page).with("w", &place.workspace);
    address.and("id", id).with("dir", &place.dir)
}

/// The links that try a prompt again.
pub fn retry_links(id: WorkName, place: &CommandPlace) -> Markup {
    let of = |page| acting(page, id, place);
    html! {
        a.button data-key="t" title="Go back to before it, with the conversation. Key: t" href=(of("preview").with("do", "retry")) { "Retry" }
        a.button data-key="f" title="Make a new checkout from it. Key: f" href=(of("fork")) { "Fork" }
    }
}

/// Says what has become of a prompt or a step.
pub fn state(state: Option<PromptState>) -> Markup {
    html! { @if let Some(state) = state { span.tag.warn[state.is_taken_back()].good[state == PromptState::Accepted] { (state.words()) } } }
}

/// Links to the pages of a long list.
pub fn pager(address: &Address, first: usize, per_page: usize, all: usize) -> Markup {
    pager_by("first", address, first, per_page, all)
}

/// The same for a list whose position is the parameter `name`.
pub fn pager_by(
    name: &str,
    address: &Address,
    first: usize,
    per_page: usize,
    all: usize,
) -> Markup {
    html! {
        @if all > per_page {
            nav.pager {
                @if first > 0 { a.button href=(address.clone().and(name, first.saturating_sub(per_page))) { "Previous" } }
                span.dim { (first.saturating_add(1)) " to " (all.min(first.saturating_add(per_page))) " of " (all) }
                @if first.saturating_add(per_page) < all { a.button href=(address.clone().and(name, first + per_page)) { "Next" } }
            }
        }
    }
}
