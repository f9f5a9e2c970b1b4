//! Has systemd keep a workspace mounted.

use std::path::Path;

use serde::Serialize;

use super::mount::{MountReport, check_unused, describe_mount, located, served, stop};
use crate::api::report::{PathName, Report, UseError};
use crate::api::workspace::Workspace;
use crate::client::Client;
use crate::error::{ErrorMessage, Result};
use crate::host::MountOptions;
pub use crate::host::systemd::Manager;
use crate::host::systemd::services;
use crate::host::{logins, preflight};
use crate::location::{Location, SettingsSource};
use crate::protocol::Config;

/// Why a directory that was mounted had to be mounted anew.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remount {
    HadOtherOptions,
    WasMountedByHand,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum ServiceMount {
    Mounted(MountReport),
    /// Programs that are running keep a home from being mounted now.
    AtNextBoot {
        workspace: PathName,
        waits_for: String,
    },
}

#[derive(Debug, Serialize)]
pub struct EnableReport {
    #[serde(flatten)]
    pub state: ServiceMount,
    pub unit: String,
    #[serde(skip)]
    pub manager: Manager,
    #[serde(skip)]
    pub remount: Option<Remount>,
}

impl Report for EnableReport {}

#[derive(Debug, Serialize)]
pub struct DisableReport {
    pub workspace: PathName,
    pub unit: String,
    /// A home that is in use stays covered until the machine is shut down.
    pub still_mounted: bool,
}

impl Report for DisableReport {}

#[derive(Debug, Serialize)]
pub struct ListedService {
    pub workspace: PathName,
    pub unit: String,
    pub manager: Manager,
    /// As `systemctl is-active` says it.
    pub state: String,
}

impl Report for Vec<ListedService> {}

/// With `system`, and for a home, it is a service of the system rather than the user.
pub fn enable_service(here: &Path, options: MountOptions, system: bool) -> Result<EnableReport> {
    let manager = if system || options.home {
        Manager::System
    } else {
        Manager::User
    };
    let options = located(here, options)?;
    let dir = options.dir.clone().unwrap_or_default();
    _ = std::env::set_current_dir("/");
    preflight::clear_dead_mount(&dir)?;
    preflight::check_directory(&dir)?;
    if options.home {
        logins::check_selinux(&dir)?;
    }
    manager.check(&dir)?;
    let existing = services().into_iter().find(|service| service.dir == dir);
    if existing.iter().any(|service| service.manager != manager) {
        return Err(UseError::OtherKindOfService { dir: dir.into() }.into());
    }
    let mounted = Location::find(&dir)
        .ok()
        .filter(|location| location.root == dir && location.mount.is_some());
    // The daemon would only log these, and here there is someone to tell.
    Config::from_source(&SettingsSource::of(&dir, options.kind(system)))?;
    let is_active = existing.is_some_and(|service| service.state == "active");
    let is_as_wanted = is_active && manager.has_options(&dir, &options);
    let is_free =
        || preflight::check_no_locks(&dir).and_then(|()| mounted.iter().try_for_each(check_unused));
    match if is_as_wanted { Ok(()) } else { is_free() } {
        Err(err) if options.home => {
            let state = ServiceMount::AtNextBoot {
                workspace: (&dir).into(),
                waits_for: err.to_string(),
            };
            return Ok(EnableReport {
                state,
                unit: manager.enable(&dir, &options, false)?,
                manager,
                remount: None,
            });
        }
        checked => checked?,
    }

    let mut remount = None;
    if let Some(location) = mounted.filter(|_| !is_as_wanted) {
        remount = Some(if is_active {
            Client::open(location)?.authorize("unmount the workspace")?;
            manager.stop(&dir).map(|()| Remount::HadOtherOptions)?
        } else {
            stop(location).map(|()| Remount::WasMountedByHand)?
        });
    }
    let place = options.at.as_ref().unwrap_or(&dir);
    let unit = match manager.enable(&dir, &options, true) {
        Err(err) if Location::mounted_at(place).is_none() => {
            let ErrorMessage { cause, hint, .. } = err.into_message();
            return Err(UseError::LeftUncovered { cause, hint }.into());
        }
        unit => unit?,
    };
    Ok(EnableReport {
        state: ServiceMount::Mounted(describe_mount(&Workspace::open(place)?)?),
        unit,
        manager,
        remount,
    })
}

/// Unmounts the workspace that holds `dir`, for good. Its history stays.
pub fn disable_service(dir: &Path) -> Result<DisableReport> {
    let service = services()
        .into_iter()
        .rfind(|service| dir.starts_with(&service.dir));
    let service = service.ok_or_else(|| UseError::NoService { dir: dir.into() })?;
    service.manager.check(&service.dir)?;
    let mut still_mounted = false;
    if let Some(client) = Location::find(&service.dir).ok().and_then(served) {
        client.authorize("unmount the workspace")?;
        match check_unused(&client.workspace) {
            Err(_) if client.workspace.layout.is_home() => still_mounted = true,
            checked => checked?,
        }
    }
    service.manager.disable(&service.dir, !still_mounted)?;
    Ok(DisableReport {
        workspace: PathName(service.dir),
        unit: service.unit,
        still_mounted,
    })
}

/// What the package runs after an upgrade.
pub fn refresh_services() -> Result<Vec<ListedService>> {
    crate::host::systemd::refresh().map(|()| list_services())
}

pub fn list_services() -> Vec<ListedService> {
    let all = services().into_iter();
    all.map(|it| ListedService {
        workspace: PathName(it.dir),
        unit: it.unit,
        manager: it.manager,
        state: it.state,
    })
    .collect()
}
