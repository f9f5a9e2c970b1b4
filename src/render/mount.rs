//! Mounts and their services.

use super::{LISTED, Out, Render, count, only_if};
use crate::api::{
    DisableReport, EnableReport, ListedService, ListedWorkspace, Manager, MountReport, MountState,
    ProcessInside, ReloadReport, Remount, ServiceMount, UnmountReport, joined, show_size,
};
use crate::sys::quoted;

impl MountReport {
    pub fn warn_of_backups(err: &mut Out<'_>) {
        err.warn("a backup with --one-file-system leaves a covered home out unless it names the home; `overlayctl doctor` looks for such jobs.");
    }
}

pub fn warn_of_bypassing(err: &mut Out<'_>, mount: &MountReport) {
    if mount.bypassing.is_empty() {
        return;
    }
    let parent = std::os::unix::process::parent_id();
    let who = if mount.bypassing.iter().any(|process| process.pid == parent) {
        "THIS SHELL IS NOT PROTECTED YET".into()
    } else {
        format!(
            "{} NOT PROTECTED YET",
            count(mount.bypassing.len(), "process").to_uppercase()
        )
    };
    err.line("");
    err.warn(format_args!(
        "{who}. These are still in the bare directory, where changes bypass capture:"
    ));
    let line = |it: &ProcessInside| format!("{it}{}", only_if(it.pid == parent, "  <- this shell"));
    err.list_up_to(LISTED, mount.bypassing.iter().map(line));
    let place = if mount.mountpoint == mount.workspace {
        "\"$PWD\"".into()
    } else {
        quoted(&mount.mountpoint.0)
    };
    err.line(format_args!(
        "Restart the editors, agents and containers among them. In each shell, run:\n\n    cd {place}\n"
    ));
}

impl Render for MountReport {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!(
            "Mounted {}. Its history is kept in {}.",
            self.mountpoint, self.store
        ));
        for worktree in &self.worktrees {
            out.line(format_args!(
                "Its worktree {worktree} is covered too. Shells that were in there need: cd \"$PWD\""
            ));
        }
    }

    fn remark(&self, err: &mut Out<'_>) {
        if self.is_home {
            Self::warn_of_backups(err);
        }
        if !self.unfinished.is_empty() {
            err.warn("a rewind had been interrupted, and could not be finished in whole.");
            err.unrestored(&self.unfinished, &[]);
        }
        let (pressing, others): (Vec<_>, Vec<_>) =
            self.notes.iter().partition(|note| note.is_pressing);
        pressing.iter().for_each(|note| {
            let purpose = if note.topic == "earlier history" {
                "reach it"
            } else {
                "fix that"
            };
            err.warn(format_args!(
                "{}.\n  To {purpose}, {}.",
                note.problem, note.fix
            ))
        });
        if err.is_terminal && !others.is_empty() {
            let problems: Vec<&str> = others.iter().map(|note| &*note.problem).collect();
            err.line(format_args!(
                "Note that {}. `overlayctl doctor` has the fixes.",
                problems.join(", and ")
            ));
        }
        warn_of_bypassing(err, self);
    }
}

impl Render for UnmountReport {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!(
            "Unmounted {}. Changes to it are no longer saved.",
            self.unmounted
        ));
        for worktree in &self.worktrees {
            out.line(format_args!("Unmounted its worktree {worktree} too."));
        }
    }

    fn remark(&self, err: &mut Out<'_>) {
        for error in &self.backup_errors {
            err.warn(format_args!(
                "{error}. To make one now: overlayctl backup run"
            ));
        }
        if !self.left_inside.is_empty() {
            err.warn(format_args!(
                "still inside the old mount: {}. In each shell, run: cd \"$PWD\"",
                joined(&self.left_inside, "; ")
            ));
        }
    }
}

impl Render for Vec<ListedWorkspace> {
    fn render(&self, out: &mut Out<'_>) {
        for it in self {
            let (workspace, store, size) = (&it.workspace, &it.store, show_size(it.store_bytes));
            let state = format!("{:?}", it.state).to_lowercase();
            let outer = it.covered_by.as_ref();
            let covered = outer.map_or(String::new(), |outer| format!("; now covered by {outer}"));
            out.line(format_args!(
                "{state:9} {size:>11}  {workspace}  (store: {store}{covered})"
            ));
        }
        if self.is_empty() {
            out.line("No workspace has history yet. Start one with `overlayctl mount DIR`.");
        }
        if self.iter().any(|it| it.state == MountState::Missing) {
            out.line("\nIf a missing workspace was moved, mount it at its new place, and its history follows.");
            out.line("If it was deleted, `overlayctl -C OLD_PATH log` and `export` still work.");
        }
    }
}

impl Render for ReloadReport {
    fn render(&self, out: &mut Out<'_>) {
        let worker = format!(", in a new worker of release {}", self.version);
        let worker = only_if(self.has_restarted, worker);
        out.line(format_args!("The settings are in force{worker}."));
    }
}

impl Render for EnableReport {
    fn render(&self, out: &mut Out<'_>) {
        let start = if self.manager == Manager::System {
            "boot"
        } else {
            "login"
        };
        match &self.state {
    ServiceMount::Mounted(mount) => out.line(format_args!("Mounted {}, now and at every {start}. Its unit is {}.", mount.workspace, self.unit)),
    ServiceMount::AtNextBoot { workspace, waits_for } => out.line(format_args!("{workspace} will be covered from the next boot on. It is not yet, because {waits_for}.")),
}
    }

    fn remark(&self, err: &mut Out<'_>) {
        if let Some(remount) = self.remount {
            let reason = if remount == Remount::HadOtherOptions {
                "had other options"
            } else {
                "was mounted by hand"
            };
            err.warn(format_args!(
                "the directory {reason} and is now mounted anew. In each shell that was inside, run: cd \"$PWD\""
            ));
        }
        if let ServiceMount::Mounted(mount) = &self.state {
            mount.remark(err);
        }
    }
}

impl Render for DisableReport {
    fn render(&self, out: &mut Out<'_>) {
        if self.still_mounted {
            return out.line(format_args!("Disabled the service of {}. Programs are using it, so it stays covered until the next boot. Its history stays.", self.workspace));
        }
        out.line(format_args!(
            "Unmounted {} and disabled its service. Its history stays. In each shell that was inside, run: cd \"$PWD\"",
            self.workspace
        ));
    }
}

impl Render for Vec<ListedService> {
    fn render(&self, out: &mut Out<'_>) {
        for service in self {
            out.line(format_args!(
                "{:6} {:10} {}",
                format!("{:?}", service.manager).to_lowercase(),
                service.state,
                service.workspace
            ));
        }
        if self.is_empty() {
            out.line("No workspace has a service. `overlayctl service enable DIR` sets one up.");
        }
    }
}
