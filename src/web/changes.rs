//! The files that some work changed, and the diff of each. A diff is fetched when it is opened.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indicatif::HumanCount;
use maud::{Markup, html};

use super::address::Address;
use super::code;
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::visit::{EVERYWHERE, Visit};
use crate::api::{
    self, ChangeKind, ChangeReport, Diff, DiffEntry, DiffOptions, Hunk, Omission, WorkName,
    show_size,
};
use crate::error::Result;
use crate::render::count;
use crate::render::log::amount;

pub const FILES_PER_PAGE: usize = 200;
/// The first few files are open from the start, unless there are many.
pub const OPEN_FILES: usize = 12;
pub const MOST_LINES: usize = 1500;

/// The hunks from the `first` on, for about `room` lines. `more` fetches the rest.
/// Also returns whether a hunk has been cut short.
pub fn hunk_list(
    path: &Path,
    hunks: &[&Hunk],
    (first, mut room): (usize, usize),
    more: &Address,
    action: impl Fn(&Hunk) -> Markup,
) -> (Markup, bool) {
    let (mut listed, mut is_cut) = (Vec::new(), false);
    let mut hunks = hunks.iter().enumerate().skip(first).peekable();
    while let Some((_, hunk)) =
        hunks.next_if(|(_, hunk)| listed.is_empty() || hunk.lines().len() <= room)
    {
        is_cut |= hunk.lines().len() > MOST_LINES;
        listed.push((hunk, code::hunk(path, hunk, MOST_LINES)));
        room = room.saturating_sub(hunk.lines().len());
    }
    let list = html! {
        @for (hunk, lines) in listed { div.hunk { div.place { span { (hunk.header()) } (action(hunk)) } (lines) } }
        @if let Some((next, _)) = hunks.peek() {
            details.more data-src=(more.clone().and("hunks_from", next)) { summary.note { "More changes" } div.body {} }
        }
    };
    (list, is_cut)
}

/// What the fork `dir` has changed since its base. `paths` are from its top.
pub fn diff_of_fork(dir: &Path, paths: Vec<PathBuf>) -> Result<Diff> {
    let options = DiffOptions {
        from: ".".into(),
        paths,
        ..DiffOptions::default()
    };
    api::diff_of_fork(
        dir,
        &options,
        WebError::NoSuchFork { dir: dir.into() }.into(),
    )
}

/// `address`, about one row of a list of changes.
pub fn of_change(address: Address, change: &ChangeReport) -> Address {
    let kind = page::kind_word(change.change);
    address.with("path", &change.path.0).with("kind", kind)
}

/// The changes to files, each with how many earlier ones the diff has to the same path.
fn numbered_files(diff: &Diff) -> Vec<(ChangeReport, usize)> {
    let mut earlier = HashMap::new();
    let reports = diff.entries().map(|entry| entry.report());
    let numbered = reports.filter(|report| !report.is_dir).map(|report| {
        let nth = earlier.entry(report.path.0.clone()).and_modify(|n| *n += 1);
        (report, *nth.or_insert(0))
    });
    numbered.collect()
}

impl Visit<'_> {
    /// Of the work `id`, or between the instants `from` and `to`.
    pub fn diff(&self, paths: Vec<PathBuf>) -> Result<Diff> {
        if let Some(diff) = self.diff_of_versions()? {
            return Ok(diff);
        }
        if let Some(fork) = self.query.path("fork") {
            return diff_of_fork(&fork, paths);
        }
        let mut options = DiffOptions {
            work: self.query.parsed("id"),
            paths,
            hides_refreshes: true,
            folds_regenerable: true,
            breadth: EVERYWHERE,
            ..DiffOptions::default()
        };
        if options.work.is_none() {
            (options.from, options.to) = (self.query.required("from")?, self.query.parsed("to"));
        }
        api::diff(&self.workspace, &options)
    }

    /// Some work may have several changes to one file, and `nth` chooses.
    fn change_at<'a>(&self, diff: &'a Diff, path: &Path) -> Option<DiffEntry<'a>> {
        // Two versions that are compared may have other names than the one that is open.
        let is_pair = self.query.get("from_path").is_some();
        let mut of_path = diff.entries().filter(|entry| {
            let report = entry.report();
            (is_pair || report.path.0 == path) && !report.is_dir
        });
        of_path.nth(self.query.parsed("nth").unwrap_or(0))
    }

    /// The change that `path` names, as its row has it.
    pub fn with_change<T>(&self, work: impl FnOnce(DiffEntry<'_>) -> Result<T>) -> Result<T> {
        let path = self.query.required_path("path")?;
        let mut diff = self.diff(vec![path.clone()])?;
        // A diff of one path is cheap, but takes a file that was moved away for an older version of the next.
        let found = self.change_at(&diff, &path).map(|it| it.report().change);
        if (self.query.text("kind")).is_some_and(|kind| found.map(page::kind_word) != Some(kind)) {
            diff = self.listed_diff()?;
        }
        match self.change_at(&diff, &path) {
            Some(entry) => work(entry),
            None => Err(WebError::NoSuchChange {
                path: (&path).into(),
            }
            .into()),
        }
    }

    /// What the address asks for, which may be one folded tree.
    pub fn listed_diff(&self) -> Result<Diff> {
        self.diff(self.query.path("within").into_iter().collect())
    }

    /// For work of so many steps that its page does not wait for this. No file is open at first.
    pub fn changes_of_work(&self) -> Result<PageAnswer> {
        let (diff, own) = (self.listed_diff()?, self.query.path("own"));
        let changes = self.changes(&diff, "work", own.as_deref(), 0);
        Ok(PageAnswer::Fragment(changes))
    }

    /// What lies beyond `own`, which is where an agent worked, is marked.
    pub fn changes(
        &self,
        diff: &Diff,
        own_page: &'static str,
        own: Option<&Path>,
        open: usize,
    ) -> Markup {
        let first = self.query.parsed("first").unwrap_or(0);
        let mut reports = numbered_files(diff);
        let is_outside = |path: &Path| {
            own.is_some_and(|own| !self.workspace.place().join(path).starts_with(own))
        };
        reports.sort_by_key(|(it, _)| (it.change != ChangeKind::Deleted, !is_outside(&it.path.0)));
        let here = Address::like(own_page, self.query).without("done");
        let work = self.query.parsed::<WorkName>("id");
        html! {
            div.subheading {
                h2 { (count(diff.own_counts.total(), "path")) " changed" }
                @for (number, class) in [(diff.own_counts.added, "added"), (diff.own_counts.deleted, "deleted")] {
                    @if number > 0 { span class={ "count " (class) } { (HumanCount(number as u64)) " " (class) } }
                }
                (page::layouts())
            }
            @for (at, (report, nth)) in reports.iter().enumerate().skip(first).take(FILES_PER_PAGE) {
                @let address = |view| of_change(Address::like(view, self.query), report).with("w", self.workspace.place()).and("nth", nth);
                details.file open[at - first < open && (report.change != ChangeKind::Deleted || reports.len() <= OPEN_FILES)] data-src=(address("patch")) {
                    summary.item {
                        (page::letter(report.change))
                        span.what {
                            @if let Some(from) = &report.from { (page::path(from)) " → " }
                            (page::path(&report.path))
                            @if is_outside(&report.path.0) { span.tag.warn { "outside its repository" } }
                        }
                        a.small href=(address("versions")) { "Versions" }
                        @if let Some(id) = work { a.small href=(self.action("revert").and("id", id).with("path", &report.path.0)) { "Revert file" } }
                    }
                    div.body { p.note { "Reading…" } }
                }
            }
            (page::pager(&here, first, FILES_PER_PAGE, reports.len()))
            @for (tree, counts) in &diff.folded {
                a.item.folded href=(here.clone().without("first").with("within", &tree.0)) { span.path { (tree.to_string()) "/" } span.dim { (amount(*counts)) ", folded" } }
            }
        }
    }

    pub fn patch(&self) -> Result<PageAnswer> {
        self.with_change(|entry| self.one_diff(entry))
            .map(PageAnswer::Fragment)
    }

    pub fn one_diff(&self, entry: DiffEntry<'_>) -> Result<Markup> {
        let (patch, report, sides) = (entry.patch()?, entry.report(), entry.sides());
        let raw = |side: &crate::api::Side| {
            self.to("raw")
                .with(
                    "path",
                    self.query
                        .path("fork")
                        .unwrap_or_default()
                        .join(&side.path.0),
                )
                .with("at", &side.when)
        };
        let revert = self
            .query
            .parsed::<WorkName>("id")
            .filter(|_| entry.is_edit())
            .map(|_| Address::like("preview", self.query).with("do", "revert"));
        let (first, hunks) = (
            self.query.parsed("hunks_from").unwrap_or(0),
            Vec::from_iter(patch.hunks()),
        );
        let action = |hunk: &Hunk| html! { @if let Some(revert) = &revert { a.small href=(revert.clone().without("hunks_from").without("first").and("hunk", hunk.id().0)) { "Revert hunk" } } };
        let more = Address::like("patch", self.query);
        let (lines, is_cut) = hunk_list(&report.path.0, &hunks, (first, MOST_LINES), &more, action);
        let is_picture = page::picture_type(&report.path.0).is_some();
        Ok(html! {
            @if let Some([old, new]) = entry.modes().filter(|_| first == 0) { p.note { "Mode " code { (format!("{old:o} → {new:o}")) } } }
            @if is_picture && first == 0 {
                div.pictures {
                    @for (side, label) in sides.iter().zip(["Before", "After"]) {
                        @if let Some(side) = side { figure { img src=(raw(side)) alt=(label); figcaption { (label) ", " (show_size(side.size)) } } }
                    }
                }
            }
            (lines)
            @if is_cut || (patch.omission == Some(Omission::BinaryOrLarge) && !is_picture) || (hunks.is_empty() && !is_picture && (entry.modes().is_none() || patch.omission.is_some())) {
                p.note {
                    @if is_cut { "The rest is too long to show." } @else { (patch.remark.as_deref().unwrap_or("No line has changed.")) }
                    @for (side, label) in sides.iter().zip(["before", "after"]) { @if let Some(side) = side { a.small href=(raw(side)) download { "Download " (label) } } }
                }
            }
        })
    }
}
