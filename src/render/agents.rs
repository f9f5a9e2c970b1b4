//! `run`, `setup` and `release`.

use super::log::outline;
use super::mount::warn_of_bypassing;
use super::{Out, Render, count, few, only_if};
use crate::api::{Guarded, PreparedRun, Product, ReleaseReport, RunReport, SetupReport, joined};
use crate::sys::{escape, quoted};

const CHANGES_SHOWN: usize = 15;

impl Render for PreparedRun {
    fn render(&self, out: &mut Out<'_>) {
        for covered in &self.covered {
            if covered.was_mounted_now {
                out.line(format_args!(
                    "overlayctl: mounted {}; it stays mounted afterwards.",
                    covered.mount.mountpoint
                ));
                covered.mount.remark(out);
            } else {
                warn_of_bypassing(out, &covered.mount);
            }
            if let Some(Guarded {
                is_whole_tree,
                work,
            }) = &covered.guarded
            {
                let effect = if *is_whole_tree {
                    "the repository is read-only for this run, because it has"
                } else {
                    "this run may not change"
                };
                let names = few(work.iter());
                out.line(format_args!(
                    "overlayctl: {effect} uncommitted work in {}: {names}",
                    count(work.len(), "path")
                ));
            }
        }
        let Some(confinement) = &self.confinement else {
            return;
        };
        for (path, reason) in &confinement.withheld {
            out.line(format_args!(
                "overlayctl: {} stays read-only, because of {}",
                escape(path),
                escape(reason)
            ));
        }
        if confinement.uses_landlock {
            out.warn("no mount namespace is allowed here, so Landlock confines this run, and an agent's own sandbox cannot start in it; `overlayctl doctor` has the fix");
        }
    }
}

impl Render for RunReport {
    fn render(&self, out: &mut Out<'_>) {
        for changed in &self.workspaces {
            let place = quoted(&changed.workspace.0);
            let flag = only_if(!changed.is_here, format_args!(" -C {place}"));
            let amount = match changed.net.own_counts.total() {
                0 if changed.net.counts.total() > 0 => "only git's own files".into(),
                0 => "nothing".into(),
                paths => count(paths, "path"),
            };
            out.line(format_args!(
                "overlayctl: {} changed {amount} in {}.",
                escape(&self.actor),
                changed.workspace
            ));
            let lister = format!("`overlayctl{flag} log --verbose`");
            out.list(outline(out, &changed.net, CHANGES_SHOWN, &lister));
            out.list(super::log::elsewhere_lines(out, &changed.elsewhere));
            if changed.refusals > 0 {
                out.line(format_args!(
                    "Guards refused {}; `overlayctl{flag} log` lists them.",
                    count(changed.refusals, "change")
                ));
            }
            if !changed.net.changes.is_empty() || !changed.elsewhere.is_empty() {
                let ids = joined(&changed.ids, " ");
                let outside = only_if(!changed.elsewhere.is_empty(), " --outside");
                let look = if changed.ids.len() == 1 {
                    format!("diff {ids}")
                } else {
                    format!("log -p --since {}", changed.checkpoint)
                };
                out.line(format_args!(
                    "To see it:        overlayctl{flag} {look}{outside}"
                ));
                out.line(format_args!(
                    "To take it back:  overlayctl{flag} revert {ids}{outside}"
                ));
            }
        }
    }

    fn remark(&self, err: &mut Out<'_>) {
        self.failures
            .iter()
            .for_each(|failure| err.warn(format_args!("cannot tell what changed: {failure}")));
    }
}

impl Render for SetupReport {
    fn render(&self, out: &mut Out<'_>) {
        let said = match (self.installed, self.changed) {
            (true, true) => "Installed the hooks in",
            (true, false) => "The hooks are already in",
            (false, true) => "Removed the hooks from",
            (false, false) => "There are no hooks to remove in",
        };
        out.line(format_args!("{said} {}.", self.file));
        if self.installed && self.switched_off {
            out.warn("they will not run until you take `disableAllHooks` out of that file");
        }
        if self.installed && self.agent == Product::Codex {
            out.line("Codex runs them only once you have trusted them under /hooks.");
        }
    }
}

impl Render for ReleaseReport {
    fn render(&self, out: &mut Out<'_>) {
        self.released
            .iter()
            .for_each(|agent| out.line(format_args!("{} may delete files again.", escape(agent))));
        if self.released.is_empty() {
            out.line("The brake has stopped no agent.");
        }
    }
}
