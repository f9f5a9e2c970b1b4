//! `status` and `doctor`.

use super::maintenance::drill_result;
use super::{GREEN, Out, PLAIN, RED, Render, YELLOW, count, only_if};
use crate::api::{
    Finding, GapCause, GapReport, RecordingReport, Severity, StatusReport, UsageReport, show_size,
};

const GAPS_SHOWN: usize = 3;

fn gaps(out: &mut Out<'_>, gaps: &[GapReport]) {
    if gaps.is_empty() {
        return;
    }
    let latest = only_if(gaps.len() > GAPS_SHOWN, "; the latest");
    out.line(format_args!(
        "Gaps       {} when changes could go unseen{latest}:",
        count(gaps.len(), "time")
    ));
    for gap in &gaps[gaps.len().saturating_sub(GAPS_SHOWN)..] {
        let cause = match gap.cause {
            GapCause::Unmounted => "not mounted",
            GapCause::Crash => "daemon down",
            GapCause::Damage => "damaged records",
            GapCause::Beneath => "a process beneath the mount",
            GapCause::Full => "the disk was full or the store was failing",
        };
        out.line(format_args!(
            "           {} to {} ({cause})",
            gap.from,
            gap.to.map_or("now".into(), |to| to.to_string())
        ));
    }
}

impl Render for StatusReport {
    fn render(&self, out: &mut Out<'_>) {
        let state = match self.daemon_pid {
            Some(pid) => out.paint(GREEN, format_args!("mounted, daemon pid {pid}")),
            None if self.dead_mount => out.paint(RED, "its daemon has died"),
            None => out.paint(YELLOW, "not mounted; changes are not being saved"),
        };
        out.line(format_args!(
            "Workspace  {} ({state})",
            self.mountpoint.as_ref().unwrap_or(&self.workspace)
        ));
        let quota = self
            .quota_bytes
            .map_or(String::new(), |quota| format!(" of {}", show_size(quota)));
        // A few deleted files are not worth a figure of their own.
        let deleted = Some(self.deleted_bytes).filter(|&bytes| bytes >= 1 << 20);
        let beside = deleted.map_or(String::new(), |bytes| {
            format!(
                ", and {} of files deleted in the last day",
                show_size(bytes)
            )
        });
        out.line(format_args!(
            "Store      {} ({}{quota}{beside})",
            self.store,
            show_size(self.store_bytes - deleted.unwrap_or(0))
        ));
        let thinned = self.thinned_until.map_or(String::new(), |end| {
            format!("; whole steps only until {end}")
        });
        out.line(format_args!(
            "History    since {}{thinned}",
            self.history_start
        ));
        gaps(out, &self.gaps);
        super::backup::baseline(out, &self.baseline);
        for backup in self.backups.iter().map(super::backup::backup_line) {
            out.line(format_args!("Backup     {backup}"));
        }
        if let Some(drill) = &self.last_drill {
            out.line(format_args!(
                "Last drill {}: {}",
                drill.ran,
                drill_result(drill)
            ));
        }
        self.warnings.iter().for_each(|warning| out.warn(warning));
        let line = |it: &UsageReport| format!("{:>11}  {}", show_size(it.bytes), it.path);
        let title = "These deleted files gave their space back, and cannot be restored:";
        out.section(PLAIN, title, self.given_back.iter().map(line));
        let title = "What takes the most room:";
        out.section(PLAIN, title, self.largest.iter().map(line));
    }
}

impl Render for Vec<Finding> {
    fn render(&self, out: &mut Out<'_>) {
        for finding in self {
            let (word, style) = match finding.status {
                Severity::Ok => ("ok", GREEN),
                Severity::Note => ("note", YELLOW),
                Severity::Problem => ("problem", RED),
            };
            let word = out.paint(style, format_args!("{word:7}"));
            out.line(format_args!("{word} {}: {}", finding.check, finding.detail));
            if let Some(fix) = &finding.fix {
                out.line(format_args!("        fix: {fix}"));
            }
        }
    }
}

impl Render for RecordingReport {
    fn render(&self, out: &mut Out<'_>) {
        match self.reason.as_ref().zip(self.hint.as_ref()) {
            Some((reason, hint)) => out.line(format_args!("Not recording: {reason}; {hint}")),
            None => out.line("Recording."),
        }
    }
}
