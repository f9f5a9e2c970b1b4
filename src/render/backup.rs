//! The baseline, backups and `recover`.

use super::{Out, PLAIN, RED, Render, count, few};
use crate::api::{
    AddedBackup, BackupReport, BackupRun, BaselineReport, Omitted, RecoverReport, RemovedBackup,
    joined, show_size,
};
use crate::sys::escape;

pub fn baseline(out: &mut Out<'_>, report: &BaselineReport) {
    let state = match () {
        () if !report.enabled => {
            return out.line("Baseline   off, so what changes without passing the mount is lost");
        }
        () if report.complete => "",
        () => " so far; catching up",
    };
    out.line(format_args!(
        "Baseline   {} ({}){state}",
        count(report.files, "file"),
        show_size(report.bytes)
    ));
    if report.files_left_out > 0 {
        out.line(format_args!(
            "           without {} ({}):",
            count(report.files_left_out, "path"),
            show_size(report.bytes_left_out)
        ));
    }
    for left in &report.left_out {
        let reason = match left.reason {
            Omitted::NoRoom => "no room in the quota or on the disk",
            Omitted::Unreadable => "no permission to read it",
            Omitted::Changing => "it keeps changing from beneath the mount",
            Omitted::Inherited => "it is as the fork's origin has it",
            Omitted::Purged => "purged",
            Omitted::Regenerable => "regenerable",
        };
        out.line(format_args!(
            "           {} ({}; {reason})",
            left.path,
            show_size(left.bytes)
        ));
    }
}

pub fn backup_line(backup: &BackupReport) -> String {
    let lag = jiff::SignedDuration::from_secs(backup.behind_seconds as i64);
    let states = [
        (backup.current, "current".into()),
        (backup.incomplete, "incomplete".into()),
        (backup.error.is_some(), "failing".into()),
        (backup.behind_seconds > 0, format!("{lag:#} behind")),
    ];
    let states = joined(states.into_iter().filter(|it| it.0).map(|it| it.1), ", ");
    let state = (backup.time).map_or("no snapshot yet".into(), |time| {
        format!("{states}, as of {time}")
    });
    let work = if backup.running { "; at work" } else { "" };
    format!("{}: {state}{work}", backup.target)
}

const TO_COMPLETE: &str =
    "Make those readable, or leave them out for good with: overlayctl rules add skip PATTERN";

impl Render for Vec<BackupReport> {
    fn render(&self, out: &mut Out<'_>) {
        if self.is_empty() {
            out.line("There is no backup target. Add one with: overlayctl backup add TARGET");
        }
        for backup in self {
            out.line(backup_line(backup));
            if !backup.missing.is_empty() {
                out.section(RED, "The latest snapshot lacks:", &backup.missing);
                out.line(TO_COMPLETE);
            }
            let rest = BackupReport {
                missing: Vec::new(),
                ..backup.clone()
            };
            rest.warnings().for_each(|warning| out.warn(warning));
        }
    }
}

impl Render for BackupRun {
    fn render(&self, out: &mut Out<'_>) {
        self.targets.render(out);
    }
}

impl Render for AddedBackup {
    fn render(&self, out: &mut Out<'_>) {
        let kind = if self.created { "a new" } else { "the" };
        out.line(format_args!(
            "Backups go to {kind} restic repository at {}.",
            self.target
        ));
        let (files, size) = (count(self.files, "file"), show_size(self.bytes));
        let history = show_size(self.history_bytes);
        out.line(format_args!(
            "They have {files} ({size}), and {history} of earlier versions."
        ));
        out.section(
            PLAIN,
            "They leave out what tools can make again:",
            &self.regenerable,
        );
        out.section(PLAIN, "They leave out what a rule skips:", &self.skipped);
        if !self.missing.is_empty() {
            out.section(RED, "They will be incomplete, for lack of:", &self.missing);
            out.line(TO_COMPLETE);
        }
        out.line(if self.is_mounted {
            "The first is being made; `overlayctl status` shows how far it is."
        } else {
            "Nothing is mounted, so make one with: overlayctl backup run"
        });
        out.line(
            "Keep the password somewhere off this machine. Without it, nobody can read the backup.",
        );
    }

    fn remark(&self, err: &mut Out<'_>) {
        if let Some(file) = &self.password_in_home {
            err.warn(format_args!(
                "{file} would be lost with the home; the daemon does not need it again"
            ));
        }
    }
}

impl Render for RemovedBackup {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!(
            "No more backups go to {}. Those that are there stay.",
            self.target
        ));
    }
}

impl Render for RecoverReport {
    fn render(&self, out: &mut Out<'_>) {
        let (files, size) = (count(self.files, "file"), show_size(self.bytes));
        let (workspace, host) = (escape(&self.workspace), escape(&self.host));
        let history = if self.losses.is_empty() && self.damaged_versions.is_empty() {
            ", and its history"
        } else {
            ""
        };
        out.line(format_args!(
            "Recovered {workspace} of {host} as of {} into {}: {files}, {size}{history}.",
            self.time, self.directory
        ));
        self.rewind.iter().for_each(|rewind| rewind.render(out));
        if !self.regenerable.is_empty() {
            out.line(format_args!(
                "Backups leave out what tools can make again: {}",
                few(self.regenerable.iter())
            ));
        }
        let title = format!(
            "The backup lacks {} that the workspace had:",
            count(self.missing.len(), "path")
        );
        out.section(RED, &title, &self.unrestored);
        let older = Vec::from_iter(
            self.older
                .iter()
                .map(|it| format!("{}: as of {}", it.path, it.time)),
        );
        out.section(
            RED,
            "That snapshot could not give these, so they come from an earlier one:",
            &older,
        );
        out.section(
            RED,
            "An earlier version of each of these is damaged in the backup:",
            &self.damaged_versions,
        );
        out.section(RED, "Not all went well:", &self.losses);
        if let Some(dir) = &self.replaced {
            out.line(format_args!(
                "The files that were in the way are now in {dir}."
            ));
        }
        if let Some(time) = self.fuller {
            out.warn(format_args!("the backup of {time} had more than twice as many files. To get those, recover again with --at {}", time.exact()));
        }
        out.line(format_args!("To cover it again: {}", self.cover));
    }
}
