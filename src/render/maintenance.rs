//! Exports, drills, and the care of the store.

use super::{Out, PLAIN, Render, count, note_start};
use crate::api::{
    DrillReport, DrillSummary, ExportReport, GcPreview, GcReport, Part, ProblemReport, PurgeReport,
    VerifyReport, joined, show_size,
};

impl Render for ExportReport {
    fn render(&self, out: &mut Out<'_>) {
        let (files, size) = (count(self.files, "file"), show_size(self.bytes));
        out.line(format_args!(
            "Wrote the tree of {} to {}: {files}, {size}.",
            self.time, self.directory
        ));
        let title = "These are worktrees of a live repository, so their copies have no .git (`overlayctl fork` makes a worktree):";
        out.section(super::PLAIN, title, &self.detached);
        out.unrestored(&self.unrestored, &self.skipped);
    }

    fn remark(&self, err: &mut Out<'_>) {
        note_start(err, self.is_cut_short.then_some(self.time));
    }
}

pub fn drill_result(drill: &DrillSummary) -> String {
    let verdict = if drill.ok {
        "passed".into()
    } else {
        format!("FAILED for {}", count(drill.failures, "path"))
    };
    let (files, size) = (count(drill.files, "file"), show_size(drill.bytes));
    format!(
        "{verdict}; restored {files} ({size}) as of {} in {:.2} s",
        drill.restored, drill.seconds
    )
}

impl Render for DrillReport {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!(
            "Drill of {}: {}.",
            self.workspace,
            drill_result(&self.summary)
        ));
        out.unrestored(&self.unrestored, &[]);
        for backup in &self.backups {
            let tried = &backup.result;
            let (listed, files) = (count(tried.listed, "path"), count(tried.files, "file"));
            let result = match &backup.error {
                Some(error) => format!("FAILED: {error}"),
                None => format!(
                    "compared {listed}, and the bytes of {files} ({}), {} of them from history",
                    show_size(tried.bytes),
                    tried.versions
                ),
            };
            let target = &backup.target;
            out.line(format_args!("From the backup at {target}: {result}"));
        }
        if self.not_in_history > 0 {
            out.line(format_args!(
                "Not rehearsed: {} that history is known not to have; `overlayctl rewind {} --dry-run` lists them.",
                count(self.not_in_history, "path"),
                self.summary.restored.exact()
            ));
        }
    }
}

impl Render for GcReport {
    fn remark(&self, err: &mut Out<'_>) {
        self.settings_loss.iter().for_each(|loss| err.warn(loss));
    }

    fn render(&self, out: &mut Out<'_>) {
        let before = show_size(self.store_bytes_before);
        let after = show_size(self.store_bytes);
        out.line(format_args!(
            "The store went from {before} to {after}. History starts at {}.",
            self.history_start
        ));
    }
}

impl Render for GcPreview {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!(
            "This would drop {}, and take the store from {} to about {}. History would start at {}.",
            count(self.dropped_steps, "step"),
            show_size(self.store_bytes_before),
            show_size(self.store_bytes),
            self.history_start
        ));
        if self.over_quota_bytes > 0 {
            out.caution(format_args!(
                "To fit the quota, up to {} more would go: regenerable trees first and the oldest history last, which may then start later.",
                show_size(self.over_quota_bytes)
            ));
        }
    }
}

impl Render for PurgeReport {
    fn render(&self, out: &mut Out<'_>) {
        let versions = count(self.versions, "saved version");
        out.line(format_args!(
            "Erased {versions} of {}, and the command lines of the steps that changed them.",
            joined(&self.paths, ", ")
        ));
        for path in &self.still_in_workspace {
            out.line(format_args!(
                "{path} is still in the workspace. Its present contents will be saved at its next change."
            ));
        }
        let title = "These backups still have it. To replace all their snapshots by a new one, run: overlayctl backup run --forget-older";
        out.section(PLAIN, title, &self.backups);
        out.list(&self.backup_errors);
        let title = "These backups have been removed, and may still have it. Erase each, or add it again and run: overlayctl backup run --forget-older";
        out.section(PLAIN, title, &self.removed_backups);
        let title = "The history of these paths has some of the same bytes. Purge them too, to be rid of those:";
        out.section(PLAIN, title, &self.copies);
    }
}

fn problem_line(problem: &ProblemReport) -> String {
    let mut place = format!("{:?}", problem.part).to_lowercase();
    place.extend(problem.path.as_ref().map(|path| format!(" {path}")));
    place.extend(problem.time.map(|time| format!(" at {time}")));
    format!("{place}: {}", problem.problem)
}

impl Render for VerifyReport {
    fn render(&self, out: &mut Out<'_>) {
        let found = if self.problems.is_empty() {
            "no damage".into()
        } else {
            count(self.problems.len() as u64 + self.unlisted, "problem")
        };
        out.line(format_args!(
            "Checked {} and {}: {found}.",
            count(self.entries, "entry"),
            count(self.blobs, "blob")
        ));
        out.list(self.problems.iter().map(problem_line));
        if self.repaired {
            out.line("Rebuilt what was damaged of ledger, index and baseline.");
        } else if self.is_repairable {
            out.line("Run `overlayctl verify --repair`: ledger and index can each be rebuilt from the other, and the baseline from the workspace.");
        } else if !self.tried_repair && self.problems.iter().any(|it| it.part == Part::Blob) {
            out.line("Run `overlayctl verify --repair` first: the index may only have lost track of these bytes.");
        }
        if self.has_losses() {
            out.line("A rewind will leave the lost versions out and say so. `overlayctl gc --before WHEN` drops them for good.");
        }
    }
}
