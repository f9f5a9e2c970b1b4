//! The plan and the result of `init`.

use super::{BOLD, GREEN, Out, Render, few};
use crate::api::{BackupJob, InitReport, InitStep, Manager, Product};

fn describe(step: &InitStep, remove: bool) -> String {
    let is_system =
        matches!(step, InitStep::Service { manager, .. } if *manager == Manager::System);
    match step {
        InitStep::HomeService { path } if !remove => format!(
            "Cover {path} from every boot on, with a system service and a store under /var/lib (uses sudo)"
        ),
        InitStep::Service { path, .. } if !remove && is_system => {
            format!("Cover {path} now and at every boot, with a system service (uses sudo)")
        }
        InitStep::Service { path, .. } if !remove => {
            format!("Cover {path} now and at every login, with a user service")
        }
        InitStep::Service { path, .. } if !is_system => {
            format!("Disable the service of {path}; its history stays")
        }
        InitStep::HomeService { path } | InitStep::Service { path, .. } => {
            format!("Disable the system service of {path} (uses sudo); its history stays")
        }
        InitStep::Mount { path } if remove => format!("Unmount {path}; its history stays"),
        InitStep::Mount { path } => format!(
            "Cover {path} until the next boot; no systemd runs for you, so run this again then"
        ),
        InitStep::TakeOver { path } => format!(
            "End the separate mount of {path}; `overlayctl log --earlier` keeps its history in reach"
        ),
        InitStep::AgentHooks { agent, path } if remove => {
            format!("Take the hooks of {} out of {path}", agent.name())
        }
        InitStep::AgentHooks { agent, path } => {
            format!("Add the hooks of {} to {path}", agent.name())
        }
        InitStep::ShellHook { path, .. } if remove => format!("Take its line out of {path}"),
        InitStep::ShellHook { shell, path } => {
            format!("Add a line to {path} that keeps {shell} inside the mount")
        }
        InitStep::ProtectKeys { path } if remove => {
            format!("Take the rules that protect keys out of {path}")
        }
        InitStep::ProtectKeys { path } => format!(
            "Keep agents from changing SSH and GPG keys and cloud credentials, by rules in {path}"
        ),
        InitStep::Drill { path } => {
            format!("Try it: write a file in {path}, delete it, and restore it")
        }
    }
}

impl InitReport {
    pub fn render_plan(&self, out: &mut Out<'_>) {
        if self.steps.is_empty() {
            out.styled(BOLD, "Nothing is set up.");
        } else {
            out.styled(BOLD, "The plan:");
        }
        let steps = self.steps.iter().map(|step| describe(step, self.remove));
        out.list_up_to(usize::MAX, steps);
        self.backup_jobs.render(out);
    }
}

impl Render for Vec<BackupJob> {
    fn render(&self, out: &mut Out<'_>) {
        if !self.is_empty() {
            out.styled(BOLD, "These backup jobs stay on one file system, and leave a covered home out until they name it:");
            out.list_up_to(usize::MAX, self);
        }
    }
}

impl Render for InitReport {
    fn render(&self, out: &mut Out<'_>) {
        if self.dry_run {
            return self.render_plan(out);
        }
        match (&self.needs_reboot, self.remove) {
            (Some(reason), false) => out.styled(BOLD, format_args!("Restart the machine to cover your home, and then run this again to try it. It cannot be covered now, because {reason}.")),
            (Some(reason), true) => out.line(format_args!("Removed. Because {reason}, it stays covered until the next boot.")),
            (None, false) => out.styled(GREEN, "Done. A deleted file came back, so RewindFS works here."),
            (None, true) => out.line("Removed. `overlayctl list` shows the histories that stay, and `overlayctl forget DIR` deletes one."),
        }
        let agents = Vec::from_iter(self.steps.iter().filter_map(|step| match step {
            InitStep::AgentHooks { agent, .. } => Some(*agent),
            _ => None,
        }));
        if !agents.is_empty() {
            out.line(format_args!(
                "Restart these agents, so that they read their hooks again: {}.",
                few(agents.iter().map(|agent| agent.name()))
            ));
        }
        if agents.contains(&Product::Codex) && !self.remove {
            out.line("Codex runs the hooks only once you have trusted them under /hooks.");
        }
        if !self.restart.is_empty() && self.home().is_some() {
            out.line("Programs that were already running are not covered. Log out and in again, or restart the machine.");
        }
    }

    fn remark(&self, err: &mut Out<'_>) {
        self.mount.iter().for_each(|mount| mount.remark(err));
    }
}
