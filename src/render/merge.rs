//! What only the merge of a fork has to say.

use super::{LISTED, Out, count, few};
use crate::api::{ConflictChoice, MergeConflict, MergeSummary};
use crate::sys::{escape, quoted};

fn line(conflict: &MergeConflict) -> String {
    format!("{}: {}", conflict.path, conflict.reason)
}

pub fn blocked(out: &mut Out<'_>, merge: &MergeSummary) {
    super::conflict::list(out, &merge.conflicts, line, |out, conflict| {
        super::conflict::both_sides(out, &conflict.lines, "in the fork")
    });
    let sides = "--ours keeps what is here, and --theirs takes the fork's.";
    match merge.conflicts.iter().map(|conflict| conflict.choice).min() {
        Some(ConflictChoice::SideOrMarkers) => out.line(format_args!(
            "--markers writes both versions of conflicting lines, {sides}"
        )),
        Some(ConflictChoice::Side) => out.line(sides),
        Some(ConflictChoice::Retry) => {
            out.line("Stop the program that writes there, and try again.")
        }
        _ => out.line("Make those paths the same on both sides, and merge again."),
    }
}

pub fn cautions(out: &mut Out<'_>, merge: &MergeSummary) {
    let settled = match merge.leaves_markers {
        true => "Left conflict markers in",
        false => "Settled a conflict in",
    };
    for conflict in &merge.conflicts {
        out.line(format_args!("{settled} {}", line(conflict)));
        super::conflict::dropped(out, &conflict.lines);
    }
    if !merge.skip_rules.is_empty() {
        let rules = few(merge.skip_rules.iter().map(escape));
        out.caution(format_args!(
            "What a skip rule covers in the fork is not merged: {rules}"
        ));
    }
    if !merge.kept_logs.is_empty() {
        let logs = few(merge.kept_logs.iter());
        out.line(format_args!(
            "Both have written to these ignored logs, which stay as they are here: {logs}"
        ));
    }
    if let Some(latest) = merge.commits.first() {
        let (commits, name) = (count(merge.commits.len(), "commit"), merge.branch.as_ref());
        out.line(format_args!(
            "This changes files and makes no commit. To keep the fork's {commits} instead, run `git merge {}` without this merge, or after undoing it:",
            quoted(name.unwrap_or(&latest.id))
        ));
        let lines = merge
            .commits
            .iter()
            .map(|it| format!("{:.10} {}", escape(&it.id), escape(&it.subject)));
        out.list_up_to(LISTED, lines);
    }
}
