//! Holds `blame` to the record. Every edit writes lines that no other does, so each has one author.

use std::path::Path;

use super::commands;
use super::fault::{Checked, promise};
use super::record::{Cause, Event, Record};
use super::scenario::SKIPPED;
use super::snapshot::{Snapshot, in_git, within};

/// So many of the files that were changed last are looked at.
const FILES: usize = 2;

fn has_anywhere(tree: &Snapshot, line: &str) -> bool {
    let mut files = tree.paths().filter_map(|path| tree.at(path));
    files.any(|file| memchr::memmem::find(&file.bytes, line.as_bytes()).is_some())
}

/// The command that wrote a line, if that has been in this file ever since.
fn author<'a>(record: &'a Record, path: &str, line: &str) -> Option<&'a Event> {
    let has = |tree: &Snapshot| tree.lines(path).filter(|it| *it == line).count() == 1;
    let stays = |event: &Event| event.trees().all(|tree| has(tree)) && has(&event.after);
    let event = record.events.iter().rfind(|event| !stays(event))?;
    let is_new = (record.events.iter().take_while(|it| it.op <= event.op))
        .all(|it| !has_anywhere(&it.before, line));
    let is_recorded = matches!(event.cause, Cause::Command { .. })
        && event.op >= record.expired_before
        && record.doubtful(event.op).is_empty();
    (has(&event.after) && is_new && is_recorded).then_some(event)
}

pub fn check(record: &Record, root: &Path) -> Checked {
    let is_followed = |path: &&str| {
        let is_kept = !in_git(path) && !within(path, SKIPPED) && !path.contains("node_modules");
        is_kept && record.tree.is_file(path) && record.tree.lines(path).next().is_some()
    };
    let changed = record.events.iter().rev().flat_map(Event::differences);
    for path in changed.filter(is_followed).take(FILES) {
        let (blamed, lines) = match commands::blame(root, path) {
            // Any ctime may then be from the gap.
            Err(_) if record.has_gap && record.was_clock_set_back => continue,
            blamed => (blamed?, record.tree.lines(path)),
        };
        promise!(
            lines.eq(blamed.iter().map(|line| &line.text)),
            "blame gives the file as it is",
            "{path}: {blamed:?}"
        );
        for line in &blamed {
            let Some(event) = author(record, path, &line.text) else {
                continue;
            };
            promise!(
                line.step == event.step && record.is_prompt_of(event, line.prompt.as_deref()),
                "blame names the step and the prompt that wrote a line",
                "{path}: operation {} wrote {line:?}",
                event.op
            );
        }
    }
    Ok(())
}
