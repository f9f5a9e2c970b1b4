//! All the set-up in one go, and its removal: the service, the agents' hooks and the shell hook.
//!
//! Every step can be taken again, and changes only what is not as it should be.

mod backup_jobs;
mod cover;
mod shell;
mod system;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use serde::Serialize;

pub(super) use backup_jobs::refuse_jobs;
pub use backup_jobs::{BackupJob, jobs_that_skip};
pub(super) use cover::check_covered;
pub use cover::{CoverSigns, own_home};

use crate::agent::Product;
use crate::agent::setup::HookSet;
use crate::api::mounts::{
    MountReport, ProcessInside, describe_mount, disable_service, enable_service, mount, project_of,
    send_settings, served, unmount,
};
use crate::api::report::{Completion, PathName, Report, UseError};
use crate::api::restore::{RestoreOptions, commit, prepare_restore};
use crate::api::workspace::{Workspace, locate};
use crate::error::{Context, Result};
use crate::host::MountOptions;
use crate::host::systemd::{Manager, ServiceUnit, services};
use crate::host::{logins, nested, preflight, program};
use crate::location::{Location, MountKind, SettingsSource};
use crate::policy::edit;
use crate::sys::{self, quoted};

/// What agents have no business changing. Files that tools refresh by themselves are left out.
const KEYS: &[&str] = &[
    "/.ssh/id_*",
    "/.ssh/*.pem",
    "/.ssh/authorized_keys",
    "/.ssh/config",
    "/.gnupg/private-keys-v1.d/",
    "/.password-store/",
    "/.aws/credentials",
    "/.aws/config",
    "/.azure/service_principal_entries.json",
    "/.config/gcloud/application_default_credentials.json",
    "/.config/gcloud/legacy_credentials/",
    "/.config/gh/hosts.yml",
    "/.kube/config",
    "/.docker/config.json",
    "/.netrc",
    "/.git-credentials",
];

#[derive(Debug, Default, Clone)]
pub struct InitOptions {
    /// The default is the repository that holds the current directory, or else that directory.
    pub dir: Option<PathBuf>,
    pub home: bool,
    pub remove: bool,
}

/// One thing to set up, or with `remove`, to take out.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum InitStep {
    /// The system service of a home.
    HomeService {
        path: PathName,
    },
    /// A service of either manager. The system's covers a disk inside a covered home.
    Service {
        path: PathName,
        manager: Manager,
    },
    /// A mount by hand, because no systemd runs for this user.
    Mount {
        path: PathName,
    },
    /// A project's own mount gives way to that of the home. Its history stays.
    TakeOver {
        path: PathName,
    },
    AgentHooks {
        agent: Product,
        path: PathName,
    },
    ShellHook {
        shell: &'static str,
        path: PathName,
    },
    ProtectKeys {
        path: PathName,
    },
    Drill {
        path: PathName,
    },
}

#[derive(Debug, Default, Serialize)]
pub struct InitReport {
    pub dry_run: bool,
    pub remove: bool,
    pub steps: Vec<InitStep>,
    /// The backup jobs that leave the home out once it is covered.
    pub backup_jobs: Vec<BackupJob>,
    /// Whether a file was written, deleted and restored. `None` if nothing is mounted yet.
    pub drill_passed: Option<bool>,
    /// Why it all takes effect only at the next boot.
    pub needs_reboot: Option<String>,
    /// The programs that are not covered until they are restarted.
    pub restart: Vec<ProcessInside>,
    #[serde(skip)]
    pub mount: Option<MountReport>,
}

impl Report for InitReport {
    fn completion(&self) -> Completion {
        Completion::failed_if(self.drill_passed == Some(false))
    }
}

fn is_installed(agent: Product) -> bool {
    let command = if agent == Product::Cursor {
        "cursor-agent"
    } else {
        agent.name()
    };
    let on_path = sys::process::find_program(command).is_some();
    on_path || agent.settings_file().parent().is_some_and(Path::is_dir)
}

fn home_settings(home: &Path) -> PathName {
    (&SettingsSource::of(home, MountKind::Home).files[1]).into()
}

fn mounted_roots() -> impl Iterator<Item = PathBuf> {
    let all = Location::all().into_iter();
    all.filter_map(|known| known.mount.map(|_| known.root))
}

fn cover_steps(dir: &Path, is_home: bool) -> Vec<InitStep> {
    let path = PathName::from(dir);
    if is_home {
        let inner: BTreeSet<PathBuf> = mounted_roots()
            .chain(services().into_iter().map(|service| service.dir))
            .filter(|root| root.starts_with(dir) && root != dir && !nested::lies_apart(dir, root))
            .collect();
        let take_over = |root: &PathBuf| InitStep::TakeOver { path: root.into() };
        let steps = inner.iter().map(take_over);
        return steps.chain([InitStep::HomeService { path }]).collect();
    }
    let has_other_service = services().iter().any(|service| {
        dir.starts_with(&service.dir) && (service.dir != dir || service.manager == Manager::System)
    });
    let manager = match Location::mounted_at(dir) {
        Some(home) if home.layout.is_home() && nested::lies_apart(&home.root, dir) => {
            Manager::System
        }
        Some(outer) if outer.root != dir || has_other_service => return Vec::new(),
        _ if Manager::User.check(dir).is_ok() => Manager::User,
        _ => return vec![InitStep::Mount { path }],
    };
    vec![InitStep::Service { path, manager }]
}

/// Takes out the cover of `only`, or else every one of this user. Hooks go with the last.
fn removal_steps(only: Option<&Path>, home: &Path) -> Vec<InitStep> {
    use std::os::unix::fs::MetadataExt;
    let is_own = |dir: &Path| dir.metadata().is_ok_and(|meta| meta.uid() == sys::uid());
    let mut covers: Vec<(PathBuf, InitStep)> = Vec::new();
    for ServiceUnit { dir, manager, .. } in services() {
        let path = PathName::from(&dir);
        match () {
            () if manager != Manager::User && !is_own(&dir) => {}
            () if dir == home => covers.push((dir, InitStep::HomeService { path })),
            () => covers.push((dir, InitStep::Service { path, manager })),
        }
    }
    for root in mounted_roots().filter(|root| is_own(root)) {
        if covers.iter().all(|(dir, _)| *dir != root) {
            let path = PathName::from(&root);
            covers.push((root, InitStep::Mount { path }));
        }
    }
    let (gone, staying): (Vec<_>, Vec<_>) = covers
        .into_iter()
        .partition(|(dir, _)| only.is_none_or(|only| only == dir));
    let settings = home_settings(home);
    let mut steps = Vec::from_iter(
        (only.is_none_or(|only| only == home) && settings.0.exists())
            .then_some(InitStep::ProtectKeys { path: settings }),
    );
    if staying.is_empty() {
        steps.extend(agent_steps(|agent| agent.settings_file().exists()).chain(shell::installed()));
    }
    steps.extend(gone.into_iter().map(|(_, step)| step));
    steps
}

fn agent_steps(is_meant: impl Fn(Product) -> bool) -> impl Iterator<Item = InitStep> {
    let agents = Product::value_variants()
        .iter()
        .copied()
        .filter(move |&agent| is_meant(agent));
    agents.map(|agent| InitStep::AgentHooks {
        agent,
        path: PathName(agent.settings_file()),
    })
}

/// The plan. It changes nothing.
pub fn plan_init(here: &Path, options: &InitOptions) -> Result<InitReport> {
    if sys::is_root() && std::env::var_os("SUDO_USER").is_some_and(|user| user != "root") {
        return Err(UseError::InitUnderSudo.into());
    }
    let home = locate(here, &sys::home())?;
    let named = match &options.dir {
        _ if options.home => Some(home.clone()),
        Some(dir) => Some(locate(here, dir)?),
        None => None,
    };
    let steps = if options.remove {
        removal_steps(named.as_deref(), &home)
    } else {
        let dir = named.unwrap_or_else(|| project_of(here, &home));
        preflight::check_directory(&dir)?;
        if home.starts_with(&dir) && !options.home {
            return Err(UseError::HomeAsProject { dir: dir.into() }.into());
        }
        if options.home {
            logins::check_selinux(&home)?;
        }
        let mut steps = cover_steps(&dir, options.home);
        steps.extend(agent_steps(is_installed).chain(shell::in_use()));
        steps.extend(options.home.then(|| InitStep::ProtectKeys {
            path: home_settings(&home),
        }));
        steps.push(InitStep::Drill {
            path: PathName(dir),
        });
        steps
    };
    Ok(InitReport {
        dry_run: true,
        remove: options.remove,
        backup_jobs: if options.home && !options.remove {
            jobs_that_skip(&home)
        } else {
            Vec::new()
        },
        steps,
        ..InitReport::default()
    })
}

/// Writes a file, deletes it, and has history bring it back.
fn drill(dir: &Path) -> Result<()> {
    const DOING: &str = "cannot write a file to try the mount with";
    let (workspace, contents) = (Workspace::open(dir)?, sys::Timestamp::now().exact());
    let file = dir.join(crate::policy::probe_name());
    std::fs::write(&file, &contents)
        .and_then(|()| std::fs::remove_file(&file))
        .context(DOING)?;
    let options = RestoreOptions {
        paths: vec![file.clone()],
        from: None,
        command: "overlayctl init (drill)".into(),
    };
    let restored = prepare_restore(&workspace, &options)
        .and_then(|prepared| commit(&workspace, prepared, &|_, _| ()));
    let found = std::fs::read_to_string(&file).ok();
    _ = std::fs::remove_file(&file);
    let cause = match restored {
        Err(err) => err.to_string(),
        Ok(_) if found == Some(contents) => return Ok(()),
        Ok(_) => "it has other contents".into(),
    };
    Err(UseError::DrillFailed { cause }.into())
}

impl InitReport {
    /// The home whose service is set up or taken out, if any.
    pub fn home(&self) -> Option<&Path> {
        self.steps.iter().find_map(|step| match step {
            InitStep::HomeService { path } => Some(&*path.0),
            _ => None,
        })
    }

    /// Fails if a backup job would leave the home out. Root's own jobs are read through sudo.
    pub fn check_backup_jobs(&mut self) -> Result<()> {
        let Some(home) = &self.home().filter(|_| !self.remove).map(Path::to_owned) else {
            return Ok(());
        };
        if !sys::is_root() {
            match system::backup_jobs(home) {
                Ok(all) if !all.is_empty() => self.backup_jobs = all,
                Err(err) if self.backup_jobs.is_empty() => return Err(err),
                _ => {}
            }
        }
        let otherwise = ", or go on all the same with --ignore-backup-jobs";
        refuse_jobs(home, &self.backup_jobs, otherwise)
    }

    fn uncover(&mut self, dir: &Path) -> Result<()> {
        let service = services().into_iter().find(|service| service.dir == dir);
        match service.map(|service| service.manager) {
            Some(Manager::System) => {
                self.needs_reboot = system::disable(dir)?.or(self.needs_reboot.take())
            }
            Some(Manager::User) => _ = disable_service(dir)?,
            None => _ = unmount(dir, false)?,
        }
        Ok(())
    }

    /// `overlayctl` is how hooks are to call the program.
    fn take(&mut self, step: &InitStep, overlayctl: &str) -> Result<()> {
        let (is_wanted, of) = (!self.remove, |dir: &PathName| {
            MountOptions::of(dir.0.clone())
        });
        match step {
            InitStep::TakeOver { path } => self.uncover(&path.0)?,
            InitStep::HomeService { path }
            | InitStep::Service { path, .. }
            | InitStep::Mount { path }
                if self.remove =>
            {
                self.uncover(&path.0)?
            }
            InitStep::HomeService { path } => self.needs_reboot = system::enable_home(&path.0)?,
            InitStep::Service {
                path,
                manager: Manager::System,
            } => system::enable(&path.0)?,
            InitStep::Service { path, .. } => _ = enable_service(&path.0, of(path), false)?,
            InitStep::Mount { path }
                if Location::mounted_at(&path.0)
                    .is_some_and(|it| it.mount.is_some_and(|mount| !mount.is_dead())) => {}
            InitStep::Mount { path } => _ = mount(&path.0, of(path))?,
            InitStep::AgentHooks { agent, .. } => {
                agent.set_hooks(HookSet::Usual, is_wanted.then_some(overlayctl))?;
                if !is_wanted {
                    agent.set_hooks(HookSet::Worktrees, None)?;
                }
            }
            InitStep::ShellHook { shell, path } => {
                shell::set_hook(shell, &path.0, is_wanted.then_some(overlayctl))?
            }
            InitStep::ProtectKeys { path } => {
                for pattern in KEYS {
                    edit::set_listed(&path.0, ("rules", "protect"), pattern, is_wanted)?;
                }
                if let Some(home) =
                    Location::mounted_at(&sys::home()).filter(|it| it.layout.is_home())
                {
                    send_settings(&Workspace::open(&home.root)?)?;
                }
            }
            InitStep::Drill { .. } if self.needs_reboot.is_some() => {}
            InitStep::Drill { path } => {
                drill(&path.0)?;
                let mount = describe_mount(&Workspace::open(&path.0)?)?;
                (self.drill_passed, self.restart, self.mount) =
                    (Some(true), mount.bypassing.clone(), Some(mount));
            }
        }
        Ok(())
    }

    /// Carries the plan out.
    pub fn apply(mut self) -> Result<Self> {
        if let Some(mounted) = Location::mounted_at(Path::new(".")).and_then(served) {
            mounted.authorize("change the set-up")?;
        }
        _ = std::env::set_current_dir("/");
        let overlayctl = quoted(match self.home() {
            Some(_) => Manager::System.program("overlayctl"),
            None => program("overlayctl"),
        });
        for step in self.steps.clone() {
            self.take(&step, &overlayctl)?;
        }
        self.dry_run = false;
        Ok(self)
    }
}
