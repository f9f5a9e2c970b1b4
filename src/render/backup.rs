//! The baseline, backups and `recover`.

use super::{Out, Render, count, few};
use crate::api::{
    AddedBackup, BackupReport, BaselineReport, Omitted, RecoverReport, RemovedBackup, show_size,
};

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
    let state = match backup.time {
        None => "no snapshot yet".into(),
        Some(time) if backup.current => format!("current, as of {time}"),
        Some(time) => format!("{lag:#} behind, as of {time}"),
    };
    format!(
        "{}: {state}{}",
        backup.target,
        if backup.running { "; at work" } else { "" }
    )
}

impl Render for Vec<BackupReport> {
    fn render(&self, out: &mut Out<'_>) {
        if self.is_empty() {
            out.line("There is no backup target. Add one with: overlayctl backup add TARGET --password-file FILE");
        }
        for backup in self {
            out.line(backup_line(backup));
            backup
                .error
                .iter()
                .for_each(|error| out.warn(format_args!("the last attempt failed: {error}")));
        }
    }
}

impl Render for AddedBackup {
    fn render(&self, out: &mut Out<'_>) {
        let kind = if self.created { "a new" } else { "the" };
        out.line(format_args!(
            "Backups go to {kind} restic repository at {}.",
            self.target
        ));
        out.line(if self.is_mounted {
            "The first is being made; `overlayctl status` shows how far it is."
        } else {
            "Nothing is mounted, so make one with: overlayctl backup run"
        });
        out.line(
            "Keep the password somewhere off this machine. Without it, nobody can read the backup.",
        );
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
        out.line(format_args!(
            "Recovered {} as of {} into {}: {files}, {size}, and its history.",
            crate::sys::escape(&self.workspace),
            self.time,
            self.directory
        ));
        self.rewind.iter().for_each(|rewind| rewind.render(out));
        if !self.regenerable.is_empty() {
            out.line(format_args!(
                "Backups leave out what tools can make again: {}",
                few(self.regenerable.iter().map(ToString::to_string))
            ));
        }
        if !self.missing.is_empty() {
            out.line(format_args!(
                "The backup lacks {} that the workspace had:",
                count(self.missing.len(), "path")
            ));
            out.list(self.missing.iter().map(ToString::to_string));
        }
        if let Some(time) = self.fuller {
            out.warn(format_args!("the backup of {time} had more than twice as many files. To get those, recover again with --at {}", time.exact()));
        }
        out.line(format_args!(
            "To cover it again: overlayctl init {}",
            crate::sys::quoted(&self.directory.0)
        ));
    }
}
