//! The plan and the result of `init`.

use super::{BOLD, GREEN, Out, Render, few};
use crate::api::{BackupJob, InitReport, InitStep, Manager, Product};

fn describe(step: &InitStep, remove: bool) -> String {
    match (step, remove) {
        (InitStep::HomeService { path }, false) => format!(
            "Cover {path} from every boot on, with a system service and a store under /var/lib (uses sudo)"
        ),
        (
            InitStep::HomeService { path }
            | InitStep::Service {
                path,
                manager: Manager::System,
            },
            true,
        ) => format!("Disable the system service of {path} (uses sudo); its history stays"),
        (
            InitStep::Service {
                path,
                manager: Manager::System,
            },
            false,
        ) => {
            format!("Cover {path} now and at every boot, with a system service (uses sudo)")
        }
        (InitStep::Service { path, .. }, false) => {
            format!("Cover {path} now and at every login, with a user service")
        }
        (InitStep::Service { path, .. }, true) => {
            format!("Disable the service of {path}; its history stays")
        }
        (InitStep::Mount { path }, false) => format!(
            "Cover {path} until the next boot; no systemd runs for you, so run this again then"
        ),
        (InitStep::Mount { path }, true) => format!("Unmount {path}; its history stays"),
        (InitStep::TakeOver { path }, _) => format!(
            "End the separate mount of {path}; `overlayctl log --earlier` keeps its history in reach"
        ),
        (InitStep::AgentHooks { agent, path }, false) => {
            format!("Add the hooks of {} to {path}", agent.name())
        }
        (InitStep::AgentHooks { agent, path }, true) => {
            format!("Take the hooks of {} out of {path}", agent.name())
        }
        (InitStep::ShellHook { shell, path }, false) => {
            format!("Add a line to {path} that keeps {shell} inside the mount")
        }
        (InitStep::ShellHook { path, .. }, true) => format!("Take its line out of {path}"),
        (InitStep::ProtectKeys { path }, false) => format!(
            "Keep agents from changing SSH and GPG keys and cloud credentials, by rules in {path}"
        ),
        (InitStep::ProtectKeys { path }, true) => {
            format!("Take the rules that protect keys out of {path}")
        }
        (InitStep::Drill { path }, _) => {
            format!("Try it: write a file in {path}, delete it, and restore it")
        }
    }
}

impl InitReport {
    pub fn render_plan(&self, out: &mut Out<'_>) {
        out.styled(
            BOLD,
            if self.steps.is_empty() {
                "Nothing is set up."
            } else {
                "The plan:"
            },
        );
        out.list_up_to(
            usize::MAX,
            self.steps.iter().map(|step| describe(step, self.remove)),
        );
        self.backup_jobs.render(out);
    }
}

impl Render for Vec<BackupJob> {
    fn render(&self, out: &mut Out<'_>) {
        if !self.is_empty() {
            out.styled(BOLD, "These backup jobs stay on one file system, and leave a covered home out until they name it:");
            out.list_up_to(usize::MAX, self.iter().map(ToString::to_string));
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
        let agents: Vec<Product> = self
            .steps
            .iter()
            .filter_map(|step| {
                if let InitStep::AgentHooks { agent, .. } = step {
                    Some(*agent)
                } else {
                    None
                }
            })
            .collect();
        if !agents.is_empty() {
            out.line(format_args!(
                "Restart these agents, so that they read their hooks again: {}.",
                few(agents.iter().map(|agent| agent.name().into()))
            ));
        }
        if agents.contains(&Product::Codex) && !self.remove {
            out.line("Codex runs the hooks only once you have trusted them under /hooks.");
        }
        if !self.restart.is_empty()
            && self
                .steps
                .iter()
                .any(|step| matches!(step, InitStep::HomeService { .. }))
        {
            out.line("Programs that were already running are not covered. Log out and in again, or restart the machine.");
        }
    }

    fn remark(&self, err: &mut Out<'_>) {
        self.mount.iter().for_each(|mount| mount.remark(err));
    }
}
