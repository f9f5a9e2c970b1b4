//! `status` and `doctor`.

use super::maintenance::drill_result;
use super::{GREEN, Out, RED, Render, YELLOW, count};
use crate::api::{
    Finding, GapCause, GapReport, RecordingReport, Severity, StatusReport, show_size,
};

const GAPS_SHOWN: usize = 3;

fn gaps(out: &mut Out<'_>, gaps: &[GapReport]) {
    if gaps.is_empty() {
        return;
    }
    let latest = if gaps.len() > GAPS_SHOWN {
        "; the latest"
    } else {
        ""
    };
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
        self.backups.iter().for_each(|backup| {
            out.line(format_args!(
                "Backup     {}",
                super::backup::backup_line(backup)
            ))
        });
        if let Some(drill) = &self.last_drill {
            out.line(format_args!(
                "Last drill {}: {}",
                drill.ran,
                drill_result(drill)
            ));
        }
        self.warnings.iter().for_each(|warning| out.warn(warning));
        for (title, paths) in [
            (
                "These deleted files gave their space back, and cannot be restored:",
                &self.given_back,
            ),
            ("What takes the most room:", &self.largest),
        ] {
            if !paths.is_empty() {
                out.line(title);
                out.list(
                    paths
                        .iter()
                        .map(|usage| format!("{:>11}  {}", show_size(usage.bytes), usage.path)),
                );
            }
        }
    }
}

impl Render for Vec<Finding> {
    fn render(&self, out: &mut Out<'_>) {
        for Finding {
            check,
            status,
            detail,
            fix,
        } in self
        {
            let (word, style) = match status {
                Severity::Ok => ("ok", GREEN),
                Severity::Note => ("note", YELLOW),
                Severity::Problem => ("problem", RED),
            };
            out.line(format_args!(
                "{} {check}: {detail}",
                out.paint(style, format_args!("{word:7}"))
            ));
            fix.iter()
                .for_each(|fix| out.line(format_args!("        fix: {fix}")));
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
