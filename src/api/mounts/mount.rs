//! Mounts, unmounts and lists workspaces, and has a daemon take up new settings or a new release.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::edge::{EdgeNote, edge_notes};
use crate::api::report::{PathName, Report, Unrestored, UseError};
use crate::api::workspace::{Workspace, locate};
use crate::client::{Client, ClientError};
use crate::error::{Context, Result};
use crate::host::MountOptions;
use crate::host::exposure::Views;
use crate::host::{self, preflight};
use crate::location::{Location, repositories_above};
use crate::policy::{Settings, edit};
use crate::protocol::{self, Config, Opening, ProcessInside, Reply, Request};
use crate::sys::{escape, quoted};

#[derive(Debug, Serialize)]
pub struct MountReport {
    pub workspace: PathName,
    pub mountpoint: PathName,
    pub store: PathName,
    pub daemon_pid: u32,
    /// The processes whose changes bypass the mount.
    pub bypassing: Vec<ProcessInside>,
    /// What the mount's edge changes for this project.
    pub notes: Vec<EdgeNote>,
    /// What a restore that a crash had interrupted could not finish.
    #[serde(skip)]
    pub unfinished: Vec<Unrestored>,
    #[serde(skip)]
    pub is_home: bool,
    /// The worktrees outside it that have been covered with it.
    #[serde(skip)]
    pub worktrees: Vec<PathName>,
}

impl Report for MountReport {}

#[derive(Debug, Serialize)]
pub struct UnmountReport {
    pub unmounted: PathName,
    pub left_inside: Vec<ProcessInside>,
    /// For each target that got no last snapshot, why not.
    pub backup_errors: Vec<String>,
    /// The worktrees that had been covered with it.
    #[serde(skip)]
    pub worktrees: Vec<PathName>,
}

impl Report for UnmountReport {}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MountState {
    Mounted,
    /// Its daemon has died.
    Dead,
    Unmounted,
    /// The directory was moved or deleted.
    Missing,
}

#[derive(Debug, Serialize)]
pub struct ListedWorkspace {
    pub workspace: PathName,
    pub state: MountState,
    pub store: PathName,
    pub store_bytes: u64,
    /// The larger mount that has taken it over.
    pub covered_by: Option<PathName>,
}

impl Report for Vec<ListedWorkspace> {}

#[derive(Debug, clap::Args)]
pub struct ReloadOptions {
    /// Also replace the daemon's worker by the installed program. Nothing inside the mount notices
    #[arg(long)]
    restart: bool,
    /// First set this workspace's quota in its settings, such as 20G
    #[arg(long, value_name = "SIZE")]
    quota: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct ReloadReport {
    pub daemon_pid: Option<u32>,
    pub version: String,
    #[serde(skip)]
    pub has_restarted: bool,
}

impl Report for ReloadReport {}

#[derive(Debug, Serialize)]
pub struct ReleaseReport {
    /// The agents that may delete files again.
    pub released: Vec<String>,
}

impl Report for ReleaseReport {}

/// The repository that holds `dir`, unless that is the home, or else `dir` itself.
pub(in crate::api) fn project_of(dir: &Path, home: &Path) -> PathBuf {
    let repository = repositories_above(dir).find(|top| *top != home);
    repository.unwrap_or(dir).to_owned()
}

/// The client of a workspace that a daemon serves.
pub(in crate::api) fn served(location: Location) -> Option<Client> {
    Client::open(location).ok().filter(Client::is_served)
}

/// The options with their paths made absolute, as seen from `dir`.
pub(in crate::api) fn located(dir: &Path, options: MountOptions) -> Result<MountOptions> {
    let locate = |path: Option<PathBuf>| path.map(|path| locate(dir, &path)).transpose();
    Ok(MountOptions {
        dir: locate(Some(options.directory()))?,
        at: locate(options.at)?,
        store: locate(options.store)?,
        ..options
    })
}

/// The command that serves a mount in the foreground.
pub fn daemon_command(dir: &Path, options: MountOptions) -> Result<std::process::Command> {
    Ok(host::command(&located(dir, options)?))
}

/// Mounts, and returns once the tree is in a settled state.
pub fn mount(dir: &Path, options: MountOptions) -> Result<MountReport> {
    let options = located(dir, options)?;
    // Or this process would count as one that bypasses the mount.
    _ = std::env::set_current_dir("/");
    host::start(&options)?;
    let place = options.at.as_deref().or(options.dir.as_deref());
    let workspace = Workspace::open(place.unwrap_or(dir))?;
    (workspace.client).call(Request::CoverWorktrees { only: None })?;
    describe_mount(&workspace)
}

/// The mount that `unmount` would end, if whoever means `dir` may expect less: `dir` is only a part
/// of a home, or one repository below the root.
pub fn wider_mount(dir: &Path) -> Option<PathName> {
    let location = Location::find(dir).ok().filter(|it| it.mount.is_some())?;
    let place = location.place();
    let is_inner = |path: &Path| path != place && path.starts_with(place);
    let is_part = (location.layout.is_home() && is_inner(dir))
        || (!place.join(".git").exists() && repositories_above(dir).any(is_inner));
    is_part.then(|| place.into())
}

/// With `force`, also if programs have files open for writing.
pub fn unmount(dir: &Path, force: bool) -> Result<UnmountReport> {
    let location = Location::find(dir)?;
    let place = location.place().to_owned();
    let Some(mount) = &location.mount else {
        return Err(UseError::NotMounted {
            place: place.into(),
        }
        .into());
    };
    _ = std::env::set_current_dir("/");
    let worktrees = Vec::from_iter(mounted_followers(&location).filter_map(|it| it.mount));
    let users = |mount| Views::of_mount(mount).users();
    let inside = worktrees.iter().chain([mount]).flat_map(users).collect();
    let (layout, mut backup_errors) = (location.layout.clone(), Vec::new());
    if !preflight::clear_dead_mount(&place)? {
        if location.layout.exists() {
            // A daemon of any build unmounts, and refuses an agent by itself.
            match Client::open(location.clone())?.authorize("unmount the workspace") {
                Err(err) if matches!(err.cause(), Some(ClientError::OtherBuild { .. })) => {}
                allowed => allowed?,
            }
        }
        if !force {
            check_unused(&location)?;
            mounted_followers(&location).try_for_each(|it| check_unused(&it))?;
        }
        stop(location)?;
        backup_errors = crate::backup::last_failures(&layout);
    }
    Ok(UnmountReport {
        unmounted: PathName(place),
        left_inside: inside,
        worktrees: worktrees.into_iter().map(|it| PathName(it.point)).collect(),
        backup_errors,
    })
}

fn mounted_followers(location: &Location) -> impl Iterator<Item = Location> + use<> {
    let followers = location.followers().into_iter();
    followers.filter(|it| it.mount.is_some())
}

/// A lock on the mount means nothing to a program that finds the bare directory afterwards.
pub(in crate::api) fn check_unused(location: &Location) -> Result<()> {
    let Some(mut views) = location.mount.as_ref().map(Views::of_mount) else {
        return Ok(());
    };
    let mut writers = views.users();
    writers.retain(|process| process.writing);
    let mut users: Vec<String> = writers.iter().map(ToString::to_string).collect();
    for (process, file) in views.lock_holders() {
        if writers.iter().all(|writer| writer.pid != process.pid) {
            users.push(format!("{process}, with {} locked or mapped", escape(file)));
        }
    }
    if users.is_empty() {
        return Ok(());
    }
    let (place, users) = (location.place().into(), users.join("; "));
    Err(UseError::InUse { place, users }.into())
}

/// Returns once the daemon has indexed everything and ended.
pub(in crate::api) fn stop(location: Location) -> Result<()> {
    let (layout, place) = (location.layout.clone(), location.place().to_owned());
    if protocol::connect(&layout).is_err() {
        // The store has been erased, and the socket with it. The daemon ends when the mount does.
        return host::nested::uncover(&place)
            .context(format_args!("cannot unmount {}", escape(&place)));
    }
    Client::open(location)?.end_worker(Opening::Unmount)?;
    preflight::lock_store(&layout)?;
    preflight::clear_dead_mount(&place).map(drop)
}

/// Every workspace that has history, also moved and deleted ones.
pub fn list() -> Vec<ListedWorkspace> {
    let mut all = Location::all();
    all.sort_by(|a, b| a.root.cmp(&b.root));
    let listed = |location: &Location| ListedWorkspace {
        workspace: (&location.root).into(),
        state: match &location.mount {
            Some(mount) if mount.is_dead() => MountState::Dead,
            Some(_) => MountState::Mounted,
            None if location.root.is_dir() => MountState::Unmounted,
            None => MountState::Missing,
        },
        store: (&location.layout.dir).into(),
        store_bytes: location.layout.disk_use(),
        covered_by: Location::mounted_at(&location.root)
            .filter(|_| location.mount.is_none())
            .map(|outer| outer.place().into()),
    };
    all.iter().map(listed).collect()
}

pub(in crate::api) fn describe_mount(workspace: &Workspace) -> Result<MountReport> {
    let (finished, location) = (workspace.client.finish_pending()?, workspace.location());
    let info = workspace.client.info()?;
    Ok(MountReport {
        workspace: (&location.root).into(),
        mountpoint: workspace.place().into(),
        store: (&location.layout.dir).into(),
        daemon_pid: info.pid,
        bypassing: info.bypassing,
        notes: edge_notes(location),
        is_home: location.layout.is_home(),
        worktrees: mounted_followers(location)
            .map(|it| PathName(it.root))
            .collect(),
        unfinished: Unrestored::list(finished.iter().flat_map(|it| &it.left), PathName::from),
    })
}

pub(in crate::api) fn send_settings(workspace: &Workspace) -> Result<()> {
    let config = Config::of(workspace.location())?;
    workspace.client.call(Request::Reload(config))?;
    // They may have the same files of settings.
    let linked = workspace.location().linked().into_iter();
    for client in linked.filter(|it| !it.layout.is_home()).filter_map(served) {
        client.call(Request::Reload(Config::of(&client.workspace)?))?;
    }
    Ok(())
}

pub fn reload(workspace: &Workspace, options: &ReloadOptions) -> Result<ReloadReport> {
    let (client, location) = (&workspace.client, workspace.location());
    if options.restart {
        client.end_worker(Opening::Restart)?;
        // The next worker answers this. If none starts, the supervisor ends too.
        let answered = client.call(Request::Ping);
        if !client.is_served() {
            let (place, quoted) = (location.place().into(), quoted(&location.root));
            return Err(UseError::RestartFailed { place, quoted }.into());
        }
        answered?;
    }
    if let Some(quota) = &options.quota {
        let bytes = Settings::parse_quota(quota).map_err(|cause| UseError::BadQuota { cause })?;
        client.authorize("change rules or settings")?;
        let source = location.settings_source();
        source.as_owner(|| edit::set_quota(&source.files[1], quota))?;
        if client.info()?.config.overrides_quota() {
            let config = Config::of(location)?.with_options(Some(bytes), None);
            client.call(Request::Reload(config))?;
        }
    }
    send_settings(workspace)?;
    let info = client.info()?;
    Ok(ReloadReport {
        daemon_pid: client.is_served().then_some(info.pid),
        version: info.version,
        has_restarted: options.restart,
    })
}

/// Lets the agents that the brake has stopped delete files again.
pub fn release_brake(workspace: &Workspace) -> Result<ReleaseReport> {
    let Reply::Released(agents) = workspace.client.call(Request::ReleaseBrake)? else {
        return Err(ClientError::Unexpected.into());
    };
    Ok(ReleaseReport {
        released: agents.into_iter().collect(),
    })
}

/// The pids of daemons that have been stopped. Whatever uses their mounts waits until they go on.
pub fn stopped_daemons() -> Vec<u32> {
    crate::client::stopped_daemons()
        .map(|stat| stat.id.pid)
        .collect()
}
