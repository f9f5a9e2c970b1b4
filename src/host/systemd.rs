//! Installs and removes the systemd units of a workspace.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::boot_order;
use super::error::SystemdError;
use super::launch::{self, MountOptions};
use super::programs::{self, program};
pub use super::systemctl::Manager;
use super::systemctl::{directory, instance};
use crate::error::{Context, Result};
use crate::location::paths_in;
use crate::store::layout::{remove_if_present, replace_file};
use crate::sys::{self, escape};

const DRILL_SERVICE: (&str, &str) = (
    "overlayd-drill@.service",
    include_str!("../../systemd/overlayd-drill@.service"),
);
const DRILL_TIMER: (&str, &str) = (
    "overlayd-drill@.timer",
    include_str!("../../systemd/overlayd-drill@.timer"),
);
const FINAL_BACKUP: (&str, &str) = (
    "overlayd-final@.service",
    include_str!("../../systemd/system/overlayd-final@.service"),
);
const COPYING: &str = "cannot copy the programs to where only root can change them";
const BOOT_LINKS: &str = "multi-user.target.wants";
const DROP_IN: &str = "overlayctl.conf";
const ORDER_DROP_IN: &str = "overlayctl-order.conf";
const LONGEST_INSTANCE: usize = 255 - DRILL_SERVICE.0.len();

#[derive(Debug)]
pub struct ServiceUnit {
    pub manager: Manager,
    pub dir: PathBuf,
    pub unit: String,
    /// As `systemctl is-active` says it.
    pub state: String,
}

/// One word of a unit file.
fn word(text: &OsStr) -> String {
    let one = |&byte: &u8| match byte {
        b'%' => "%%".into(),
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    format!(
        "\"{}\"",
        text.as_bytes().iter().map(one).collect::<String>()
    )
}

impl Manager {
    pub fn program(self, name: &str) -> PathBuf {
        if self == Self::System {
            programs::for_system(name)
        } else {
            program(name)
        }
    }

    /// A program after the characters that tell systemd how to run it.
    fn prefixed(self, prefix: &str, name: &str) -> OsString {
        OsString::from_iter([prefix.as_ref(), self.program(name).as_os_str()])
    }

    fn cannot_write(self) -> String {
        format!("cannot write to {}", escape(self.unit_dir()))
    }

    fn unit_dir(self) -> PathBuf {
        if self == Self::User {
            sys::xdg_dir("XDG_CONFIG_HOME", ".config").join("systemd/user")
        } else {
            "/etc/systemd/system".into()
        }
    }

    /// Fails unless this manager can be reached and told what to do.
    pub fn check(self, dir: &Path) -> Result<()> {
        if instance(dir).len() > LONGEST_INSTANCE {
            return Err(SystemdError::PathTooLong { dir: dir.into() }.into());
        }
        if self == Self::System && !sys::is_root() {
            return Err(SystemdError::NeedsRoot.into());
        }
        self.systemctl(&["show", "--property=Version"]).map(drop)
    }

    fn units(dir: &Path) -> [String; 2] {
        [
            format!("overlayd@{}.service", instance(dir)),
            format!("overlayd-drill@{}.timer", instance(dir)),
        ]
    }

    /// The package brings the templates. Programs that are installed elsewhere need copies that name them.
    fn install_templates(self) -> std::io::Result<()> {
        let (daemon, packaged) = match self {
            Self::User => (
                include_str!("../../systemd/user/overlayd@.service"),
                "/usr/lib/systemd/user/overlayd@.service",
            ),
            Self::System => (
                include_str!("../../systemd/system/overlayd@.service"),
                "/lib/systemd/system/overlayd@.service",
            ),
        };
        std::fs::create_dir_all(self.unit_dir())?;
        let units = [("overlayd@.service", daemon), DRILL_SERVICE, DRILL_TIMER];
        for (name, text) in units
            .into_iter()
            .chain((self == Self::System).then_some(FINAL_BACKUP))
        {
            if self.program("overlayd") == Path::new("/usr/bin/overlayd")
                && Path::new(packaged).exists()
            {
                remove_if_present(&self.unit_dir().join(name))?;
                continue;
            }
            let mut text = text.to_owned();
            for (prefix, name) in [":", "-:"]
                .into_iter()
                .flat_map(|it| [(it, "overlayd"), (it, "overlayctl")])
            {
                let own = format!("={}", word(&self.prefixed(prefix, name)));
                text = text.replace(&format!("={prefix}/usr/bin/{name}"), &own);
            }
            replace_file(&self.unit_dir().join(name), text.as_bytes())?;
        }
        Ok(())
    }

    /// Options, and the places that this shell uses for stores and settings, go into a drop-in.
    fn drop_in(self, options: &MountOptions) -> Option<String> {
        let command = launch::command(options);
        let mut lines = Vec::new();
        if command.get_args().len() > 1 {
            let program = self.prefixed(":", "overlayd");
            let words = [&*program]
                .into_iter()
                .chain(command.get_args())
                .chain((self == Self::System && !options.home).then_some("--system".as_ref()));
            let words: Vec<String> = words.map(word).collect();
            lines.push(format!("ExecStart=\nExecStart={}", words.join(" ")));
        }
        // Logins wait for a home's service, so it may not take long to fail.
        lines.extend(options.home.then(|| "TimeoutStartSec=2min".into()));
        for variable in ["XDG_STATE_HOME", "XDG_CONFIG_HOME"] {
            if let Some(value) = std::env::var_os(variable).filter(|_| self == Self::User) {
                let setting = OsString::from_iter([variable.as_ref(), "=".as_ref(), &*value]);
                lines.push(format!("Environment={}", word(&setting)));
            }
        }
        (!lines.is_empty()).then(|| format!("[Service]\n{}\n", lines.join("\n")))
    }

    /// Whether the service of `dir` was enabled with these options.
    pub fn has_options(self, dir: &Path, options: &MountOptions) -> bool {
        let [service, _] = Self::units(dir);
        std::fs::read_to_string(self.unit_dir().join(format!("{service}.d")).join(DROP_IN)).ok()
            == self.drop_in(options)
    }

    fn set_drop_in(self, unit: &str, name: &str, text: Option<String>) -> std::io::Result<()> {
        let dir = self.unit_dir().join(format!("{unit}.d"));
        match text {
            Some(text) => std::fs::create_dir_all(&dir)
                .and_then(|()| replace_file(&dir.join(name), text.as_bytes())),
            None => remove_if_present(&dir.join(name)).map(|()| _ = std::fs::remove_dir(dir)),
        }
    }

    /// With no options, the drop-ins go. A drill restores what the directory's owner has written, so it runs as that user.
    fn set_drop_ins(self, dir: &Path, options: Option<&MountOptions>) -> std::io::Result<()> {
        use std::os::unix::fs::MetadataExt;
        let [service, timer] = Self::units(dir);
        let owner = options
            .filter(|_| self == Self::System)
            .map(|_| dir.metadata())
            .transpose()?;
        let order = owner.as_ref().map(|_| boot_order::drop_in(dir));
        self.set_drop_in(&service, ORDER_DROP_IN, order)?;
        self.set_drop_in(&service, DROP_IN, options.and_then(|it| self.drop_in(it)))?;
        let user = owner.map(|it| format!("[Service]\nUser={}\nGroup={}\n", it.uid(), it.gid()));
        self.set_drop_in(&timer.replace(".timer", ".service"), DROP_IN, user)
    }

    /// Returns the unit's name, once the mount serves. Without `now`, it is left for the next boot.
    pub fn enable(self, dir: &Path, options: &MountOptions, now: bool) -> Result<String> {
        let [service, timer] = Self::units(dir);
        let is_upgrade = self == Self::System && programs::install().context(COPYING)?;
        self.install_templates()
            .and_then(|()| self.set_drop_ins(dir, Some(options)))
            .context(self.cannot_write())?;
        self.systemctl(&["daemon-reload"])?;
        _ = self.systemctl(&["reset-failed", &service]);
        if is_upgrade && self.systemctl(&["is-active", &service])? == "active" {
            self.systemctl(&["reload", &service])?;
        }
        if !now {
            return self
                .systemctl(&["enable", &service, &timer])
                .map(|_| service);
        }
        // Only a service that works is enabled.
        self.systemctl(&["start", &service])
            .inspect_err(|_| _ = self.systemctl(&["stop", &service]))?;
        self.systemctl(&["enable", &service])?;
        self.systemctl(&["enable", "--now", &timer])?;
        Ok(service)
    }

    pub fn stop(self, dir: &Path) -> Result<()> {
        let [service, _] = Self::units(dir);
        self.systemctl(&["stop", &service]).map(drop)
    }

    /// Without `now`, the mount stays until the machine is shut down. What only the last service needs goes with it.
    pub fn disable(self, dir: &Path, now: bool) -> Result<()> {
        let [service, timer] = Self::units(dir);
        self.systemctl(&["disable", "--now", &timer])?;
        if now && self == Self::System {
            _ = self.systemctl(&["stop", &service.replacen('@', "-final@", 1)]);
        }
        let mut words = vec!["disable", &service];
        words.extend(now.then_some("--now"));
        self.systemctl(&words)?;
        let remove = || {
            self.set_drop_ins(dir, None)?;
            if now && services().iter().all(|other| other.manager != self) {
                for name in [
                    "overlayd@.service",
                    DRILL_SERVICE.0,
                    DRILL_TIMER.0,
                    FINAL_BACKUP.0,
                ] {
                    remove_if_present(&self.unit_dir().join(name))?;
                }
                if self == Self::System {
                    programs::uninstall()?;
                }
            }
            std::io::Result::Ok(())
        };
        remove().context(self.cannot_write())?;
        self.systemctl(&["daemon-reload"]).map(drop)
    }
}

/// The symlink that exists while the system service of `dir` is enabled.
pub fn boot_link(dir: &Path) -> PathBuf {
    let [service, _] = Manager::units(dir);
    Manager::System.unit_dir().join(BOOT_LINKS).join(service)
}

/// Brings the system services, with their programs and units, up to this release. Mounts and their options stay as they are.
pub fn refresh() -> Result<()> {
    let manager = Manager::System;
    let enabled = Vec::from_iter(services().into_iter().filter(|it| it.manager == manager));
    let Some(first) = enabled.first() else {
        return Ok(());
    };
    manager.check(&first.dir)?;
    let is_upgrade = programs::install().context(COPYING)?;
    let write = || {
        manager.install_templates()?;
        enabled.iter().try_for_each(|service| {
            let order = boot_order::drop_in(&service.dir);
            manager.set_drop_in(&service.unit, ORDER_DROP_IN, Some(order))
        })
    };
    write().context(manager.cannot_write())?;
    manager.systemctl(&["daemon-reload"])?;
    for service in enabled
        .iter()
        .filter(|it| is_upgrade && it.state == "active")
    {
        manager.systemctl(&["reload", &service.unit])?;
    }
    Ok(())
}

/// The services that are enabled, for this user and for the system.
pub fn services() -> Vec<ServiceUnit> {
    let of = |manager: Manager, target: &str| {
        paths_in(&manager.unit_dir().join(target)).filter_map(move |link| {
            let unit = link.file_name()?.to_str()?.to_owned();
            let dir = directory(unit.strip_prefix("overlayd@")?.strip_suffix(".service")?);
            let state = match manager.systemctl(&["is-active", &unit]) {
                Ok(state) if !state.is_empty() => state,
                _ => "unknown".into(),
            };
            Some(ServiceUnit {
                manager,
                dir,
                unit,
                state,
            })
        })
    };
    let mut services: Vec<ServiceUnit> = of(Manager::User, "default.target.wants").collect();
    services.extend(of(Manager::System, BOOT_LINKS));
    services.sort_by(|a, b| a.dir.cmp(&b.dir));
    services
}
