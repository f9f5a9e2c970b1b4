//! Checks the machine and the mounts, and says how to fix what is wrong.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::rules::is_near_quota;
use crate::agent::confine;
use crate::api::init::{CoverSigns, check_covered, jobs_that_skip, refuse_jobs};
use crate::api::mounts::edge_notes;
use crate::api::report::{Completion, Report, joined};
use crate::client::Client;
use crate::error::{Result, causes};
use crate::host::MountOptions;
use crate::host::preflight;
use crate::location::{Location, state_dir};
use crate::policy::units::show_size;
use crate::policy::{Settings, config_dir};
use crate::protocol::Config;
use crate::store::Layout;
use crate::sys::{self, Dir, Escaped, escape, mount, quoted};

causes! {
    enum Diagnosis {
        NoFanotify => "fanotify is not available, so the mount caches for one second only",
            "use Linux 5.13 or later; in a container, allow the call";
        NoMarks { dir: Escaped } =>
            "fanotify cannot watch {dir}, so a mount there caches for one second only, and notices changes from beneath late",
            "keep workspaces on ext4, xfs or the top level of btrfs; overlayfs needs Linux 6.6, and a btrfs subvolume 6.8";
        HelperNotSetuid { path: Escaped } => "{path} is not setuid root", "reinstall it: sudo apt-get install --reinstall fuse3";
        NoNewPrivileges => "this process runs with NoNewPrivileges, under which it cannot mount", "mount from outside the sandbox";

        NoPriority => "with one core, or under a scheduling policy that somebody has set, the daemon leaves scheduling to the kernel",
            "start it without `chrt`, on two cores or more";
        AppArmor => "a profile limits fusermount3 to some places, such as home directories",
            "if a mount elsewhere is denied, add `mount fstype=fuse.rewindfs -> /DIR/,` and `umount /DIR/,` to /etc/apparmor.d/local/fusermount3, then run `sudo systemctl reload apparmor`";
        OldKernel { instead: &'static str, major: u32, minor: u32 } => "{instead}", "use Linux {major}.{minor} or later";
        NoNamespaces => "this user may not make a mount namespace, so `run --confine` needs Landlock, under which an agent's own sandbox cannot start",
            "allow user namespaces: on Ubuntu, `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`";
        LittleSpace { text: String } => "only {text}", "free some space, or run `overlayctl gc --before WHEN`";
        DeadMount { place: String } => "it is a dead mount", "run `overlayctl mount {place}`, then `cd \"$PWD\"` in each shell inside";
        Bypassed { processes: String } => "these bypass capture: {processes}", "restart them, or in a shell run: cd \"$PWD\"";
        NearQuota { used: String, quota: String, place: String } =>
            "its store takes {used} of {quota}", "`overlayctl -C {place} status` says how to make room";
    }
}

/// What needs more than the oldest kernel: its name, the version, what works from then on, and what happens before.
const KERNEL_FEATURES: &[(&str, (u32, u32), &str, &str)] = &[
    (
        "O_TMPFILE",
        (6, 1),
        "programs can make unnamed files in a mount",
        "programs cannot make unnamed files in a mount",
    ),
    (
        "directories renamed from beneath",
        (6, 2),
        "programs inside one keep their working directory",
        "`getcwd` fails inside a directory that was renamed from beneath the mount, until `cd`",
    ),
    (
        "daemon crashes",
        (6, 9),
        "requests in flight are sent again to the next worker",
        "the mount outlives a crash of the worker, but the requests in flight fail with EIO",
    ),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// It limits one feature and leaves the rest working.
    Note,
    Problem,
}

/// One thing that was looked at.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: String,
    pub status: Severity,
    pub detail: String,
    pub fix: Option<String>,
}

impl Report for Vec<Finding> {
    fn completion(&self) -> Completion {
        Completion::failed_if(self.iter().any(|it| it.status == Severity::Problem))
    }
}

fn finding(check: &str, if_failed: Severity, result: Result<String>) -> Finding {
    let (status, detail, fix) = match result.map_err(crate::error::Error::into_message) {
        Ok(detail) => (Severity::Ok, detail, None),
        Err(failure) => (if_failed, failure.cause, Some(failure.hint)),
    };
    Finding {
        check: check.into(),
        status,
        detail,
        fix,
    }
}

fn fine_if(is_fine: bool, detail: &str, ailment: Diagnosis) -> Result<String> {
    if is_fine {
        Ok(detail.into())
    } else {
        Err(ailment.into())
    }
}

fn machine(dir: &Path) -> Vec<Finding> {
    use Severity::{Note, Problem};
    let settings = config_dir().join("config.toml");
    let device = preflight::check_device().map(|()| "can be opened".into());
    let allow_other = preflight::check_allow_other().map(|()| "--allow-other is permitted".into());
    let has_priority = sys::cores::ThreadDefaults::of_this_thread().is_some();
    let priority = fine_if(
        has_priority,
        "a program can be served on its own core",
        Diagnosis::NoPriority,
    );
    let confinement = fine_if(
        confine::can_use_namespace(),
        "works, also with an agent's own sandbox",
        Diagnosis::NoNamespaces,
    );
    let settings = Config::read(&[settings]).map(|_| "no mistakes".into());
    let mut findings = vec![
        finding("/dev/fuse", Problem, device),
        finding("fusermount3", Problem, helper()),
        finding("AppArmor", Note, apparmor()),
        finding("user_allow_other", Note, allow_other),
        finding("fanotify", Note, fanotify(dir)),
        finding("priority", Note, priority),
        finding("--confine", Note, confinement),
        finding("settings", Problem, settings),
        finding("free space", Problem, free_space(&state_dir())),
    ];
    for &(name, (major, minor), works, instead) in KERNEL_FEATURES {
        let too_old = Diagnosis::OldKernel {
            instead,
            major,
            minor,
        };
        let result = fine_if(sys::kernel_version() >= (major, minor), works, too_old);
        findings.push(finding(name, Note, result));
    }
    findings
}

/// Only setting a mark tells, because it depends on the file system. Inside a mount, the daemon is asked.
fn fanotify(dir: &Path) -> Result<String> {
    let watcher = sys::watch::Watcher::new().map_err(|_| Diagnosis::NoFanotify)?;
    let holds = match Location::mounted_at(dir).map(|location| Client::open(location)?.info()) {
        Some(info) => info.map_or(true, |info| info.watches),
        None => Dir::open_path(dir).map_or(true, |dir| watcher.add(dir.as_fd()).is_ok()),
    };
    fine_if(
        holds,
        "changes from beneath a mount can be watched",
        Diagnosis::NoMarks { dir: dir.into() },
    )
}

fn helper() -> Result<String> {
    preflight::check_helper()?;
    if sys::is_root() {
        return Ok("root does not need it".into());
    }
    let path = sys::process::find_program(mount::HELPER).unwrap_or_default();
    if !path
        .metadata()
        .is_ok_and(|meta| meta.uid() == 0 && meta.mode() & sys::S_ISUID != 0)
    {
        return Err(Diagnosis::HelperNotSetuid { path: path.into() }.into());
    }
    fine_if(
        sys::process::may_gain_privileges(),
        &format!("{} is setuid root", escape(&path)),
        Diagnosis::NoNewPrivileges,
    )
}

fn apparmor() -> Result<String> {
    let enabled = std::fs::read_to_string("/sys/module/apparmor/parameters/enabled")
        .is_ok_and(|text| text.trim() == "Y");
    fine_if(
        !enabled || !Path::new("/etc/apparmor.d/fusermount3").exists(),
        "does not restrict fusermount3",
        Diagnosis::AppArmor,
    )
}

fn free_space(store: &Path) -> Result<String> {
    let Some(disk) = store
        .ancestors()
        .find_map(|dir| Dir::open_path(dir).and_then(sys::space).ok())
    else {
        return Ok("unknown".into());
    };
    let text = format!("{} free for {}", show_size(disk.free), escape(store));
    fine_if(
        disk.free > 2 * Settings::default().limits(disk.total).floor,
        &text.clone(),
        Diagnosis::LittleSpace { text },
    )
}

fn workspace(location: &Location) -> Result<String> {
    let place = quoted(location.place());
    if location.mount.as_ref().is_some_and(mount::Mount::is_dead) {
        return Err(Diagnosis::DeadMount { place }.into());
    }
    Config::of(location)?;
    free_space(&location.layout.dir)?;
    let info = Client::open(location.clone())?.info()?;
    if !info.bypassing.is_empty() {
        let processes = joined(&info.bypassing, "; ");
        return Err(Diagnosis::Bypassed { processes }.into());
    }
    let (used, quota) = (show_size(info.store_bytes), show_size(info.quota));
    fine_if(
        !is_near_quota(&info),
        &format!("mounted, with {used} of history"),
        Diagnosis::NearQuota { used, quota, place },
    )
}

/// The user's home, and for root, every covered one.
fn homes() -> Vec<Finding> {
    let is_root = sys::is_root();
    let covered: Vec<PathBuf> = (mount::mounts().into_iter().flatten())
        .filter(|mount| Layout::new(&mount.store).is_home())
        .map(|mount| mount.point)
        .collect();
    // Under sudo, it is the home of whoever ran that.
    let own = MountOptions {
        home: true,
        ..MountOptions::default()
    }
    .directory();
    let mut homes = BTreeSet::from([own.canonicalize().unwrap_or(own)]);
    homes.extend(covered.iter().filter(|_| is_root).cloned());
    let mut findings = Vec::new();
    for home in homes {
        if let Err(err) = check_covered(&home) {
            findings.push(finding("home", Severity::Problem, Err(err)));
        }
        let is_meant = covered.contains(&home) || CoverSigns::of(&home).is_promised();
        let none = if is_root {
            "none leaves a covered home out"
        } else {
            "none that you can read leaves a covered home out; `sudo overlayctl doctor` reads root's too"
        };
        let if_failed = if is_meant {
            Severity::Problem
        } else {
            Severity::Note
        };
        let jobs = refuse_jobs(&home, &jobs_that_skip(&home), "").map(|()| none.into());
        findings.push(finding("backup jobs", if_failed, jobs));
    }
    findings
}

/// `dir` is where the user stands, which is where they are likely to mount.
pub fn doctor(dir: &Path) -> Vec<Finding> {
    let mut findings = machine(dir);
    findings.extend(homes());
    for mount in mount::mounts().unwrap_or_default() {
        // Another user's mount answers with EACCES.
        let is_own = (sys::mount::ask(&mount.point).is_err()
            || std::fs::read_dir(&mount.point).is_ok())
            && !std::fs::read_dir(&mount.store).is_err_and(|err| sys::is_denied(&err));
        let Some(location) = Location::mounted_at(&mount.point).filter(|_| is_own) else {
            continue;
        };
        let place = escape(&mount.point);
        findings.push(finding(&place, Severity::Problem, workspace(&location)));
        findings.extend(edge_notes(&location).into_iter().map(|note| Finding {
            check: format!("{place}, {}", note.topic),
            status: Severity::Note,
            detail: note.problem,
            fix: Some(note.fix),
        }));
    }
    findings
}
