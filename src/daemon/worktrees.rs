//! Covers the linked worktrees that lie outside a workspace, each with a mount of its own.
//!
//! The workspace's owner chooses these paths. So a helper process with their rights does it all, and
//! what it starts descends from no agent.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use crate::client::Client;
use crate::error::{Context, Result};
use crate::host::{self, MountOptions, own_program, preflight};
use crate::location::{Joining, Location, MOST_REPOSITORIES, MountKind, mount_holding};
use crate::policy::{Action, Settings, git_files};
use crate::protocol::{Config, Opening};
use crate::store::Layout;
use crate::store::days::{DAY, midnight};
use crate::sys::thread::User;
use crate::sys::{self, Access, RelPath, RootDir, escape, mount};

/// How long `git worktree add` is kept waiting, so that whoever enters next is inside the mount.
const GIT_PATIENCE: Duration = Duration::from_secs(10);
const REQUEST_PATIENCE: Duration = Duration::from_secs(60);
/// How many times, 50 ms apart, to see whether the daemon of a worktree that had the path has ended.
const LOOKS: u32 = 200;
const LONGEST_POINTER: u64 = 8 << 10;
/// This file in a worktree's store has a line for each day on which the worktree was found gone.
const GONE: &str = "gone";

/// The worktree to cover, or with `None` all, and a sender that is dropped when that is done.
type Order = (Option<PathBuf>, Sender<()>);

/// The worker's side.
pub struct Worktrees {
    layout: Layout,
    root: PathBuf,
    tree: RootDir,
    orders: (Sender<Order>, Receiver<Order>),
    /// Held while a helper runs.
    turn: Mutex<()>,
}

impl Worktrees {
    pub fn new(layout: Layout, root: PathBuf, tree: RootDir) -> Self {
        Self {
            layout,
            root,
            tree,
            orders: crossbeam_channel::unbounded(),
            turn: Mutex::default(),
        }
    }

    fn run_helper(&self, role: &str, worktree: Option<&Path>) {
        let mut command = own_program(role);
        command.arg("--store").arg(&self.layout.dir).args(worktree);
        for variable in ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"] {
            command.env_remove(variable);
        }
        let kind = MountKind::of(&self.layout);
        if kind != MountKind::Own {
            let Ok(Some(meta)) = self.tree.cursor().meta(&RelPath::root()) else {
                return;
            };
            let home = (kind == MountKind::Home).then(|| self.root.clone());
            let Some(home) = home.or_else(|| sys::user::home_of(meta.uid)) else {
                return;
            };
            command.env("HOME", home);
            command
                .env_remove("XDG_STATE_HOME")
                .env_remove("XDG_CONFIG_HOME");
            User::from((meta.uid, meta.gid)).run(&mut command);
        }
        if let Err(err) = command.status() {
            tracing::error!(%err, "cannot start a helper");
        }
    }

    /// Carries out the orders, on a thread whose priority and cores a new daemon may inherit.
    pub fn serve(&self) {
        for (worktree, _done) in &self.orders.1 {
            let _turn = self.turn.lock();
            self.run_helper("cover-worktrees", worktree.as_deref());
        }
    }

    fn order(&self, worktree: Option<PathBuf>, patience: Duration) {
        let (done, ended) = crossbeam_channel::bounded(0);
        _ = self.orders.0.send((worktree, done));
        _ = ended.recv_timeout(patience);
    }

    /// Whether it is worth a process to look for worktrees.
    fn may_exist(&self) -> bool {
        let (mut cursor, root) = (self.tree.cursor(), RelPath::root());
        let names = cursor.list(&root).unwrap_or_default();
        let inner = names
            .iter()
            .take(MOST_REPOSITORIES)
            .map(|name| root.join(name));
        let gits = inner.chain([root.clone()]).map(|top| top.join(".git"));
        let mut all = gits.chain([root.clone()]).map(|git| git.join("worktrees"));
        self.layout.has_been_linked_to() || all.any(|dir| matches!(cursor.meta(&dir), Ok(Some(_))))
    }

    /// Returns once that worktree, or with `None` each, is covered if it can be.
    pub fn cover(&self, worktree: Option<PathBuf>) {
        if worktree.is_some() || self.may_exist() {
            self.order(worktree, REQUEST_PATIENCE);
        }
    }

    /// Git has finished the worktree whose part of the git directory is `private`.
    pub fn cover_added(&self, private: &RelPath) {
        let (mut cursor, path, mut written) =
            (self.tree.cursor(), private.join("gitdir"), Vec::new());
        let is_file = matches!(cursor.meta(&path), Ok(Some(meta)) if meta.is_file());
        let Some(Ok(file)) = is_file.then(|| cursor.open(&path, Access::for_bytes(true))) else {
            return;
        };
        _ = file.take(LONGEST_POINTER).read_to_end(&mut written);
        let dot_git = git_files::pointer(&self.root.join(private.as_path()), &written);
        let mounts = mount::mounts().unwrap_or_default();
        if !dot_git.starts_with(&self.root) && mount_holding(&mounts, &dot_git).is_none() {
            self.order(dot_git.parent().map(Into::into), GIT_PATIENCE);
        }
    }

    /// Unmounts the worktrees that were covered by themselves. None is covered while the result lives.
    pub fn uncover(&self) -> impl Sized {
        let turn = self.turn.try_lock_for(GIT_PATIENCE);
        if self.layout.has_been_linked_to() {
            self.run_helper("uncover-worktrees", None);
        }
        turn
    }
}

fn workspace_of(store: &Path) -> Option<Location> {
    Location::all()
        .into_iter()
        .find(|it| it.layout.dir == store)
}

/// A project's own rules hold in its worktrees too.
fn share_settings(joining: &Joining) {
    let project = &joining.project;
    let [_, own] = crate::location::SettingsSource::of(&joining.top, MountKind::Own).files;
    let [_, shared] = project.settings_source().files;
    if joining.repository.parent() == Some(project.place()) && !project.layout.is_home() {
        _ = own.parent().map(std::fs::create_dir_all);
        _ = std::os::unix::fs::symlink(shared, own);
    }
}

fn cover(project: &Location, top: &Path) -> Result<()> {
    preflight::clear_dead_mount(top)?;
    let joining = Joining::of_worktree(top).filter(|it| it.project.layout == project.layout);
    if let Some(mounted) = Location::mounted_at(top) {
        let is_unlinked = mounted.root == top && mounted.layout.project_link().is_none();
        let joining = joining.filter(|_| is_unlinked);
        return joining.map_or(Ok(()), |it| it.link(&mounted.layout, false));
    }
    let known = Location::with_root(top, &[]);
    // One with a service of its own is for that to mount.
    if known
        .as_ref()
        .is_some_and(|it| MountKind::of(&it.layout) != MountKind::Own)
        || host::systemd::services().iter().any(|it| it.dir == top)
    {
        return Ok(());
    }
    match &joining {
        Some(joining) => joining.enrol().map(|()| share_settings(joining))?,
        None if project.followers().iter().any(|it| it.root == top) => {}
        None => return Ok(()),
    }
    if let Some(Location { layout, .. }) = &known {
        _ = std::fs::remove_file(layout.file(GONE));
        for _ in (0..LOOKS).take_while(|_| matches!(layout.try_lock(), Ok(None))) {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
    let table = mount::table("thread-self").context("cannot read the mount table")?;
    let is_open = table
        .iter()
        .any(|it| it.point == project.place() && it.allows_other);
    host::start(&MountOptions {
        allow_other: is_open && preflight::check_allow_other().is_ok(),
        ..MountOptions::of(top.to_owned())
    })
}

/// No daemon thins the history of a worktree that is gone, so it goes whole when all of it is too old.
fn expire(worktree: &Location, settings: &Settings) -> std::io::Result<()> {
    let Location { root, layout, .. } = worktree;
    // Its disk may only be unplugged.
    if root.symlink_metadata().is_ok() || !root.parent().is_some_and(Path::is_dir) {
        return crate::store::layout::remove_if_present(&layout.file(GONE));
    }
    let limits = settings.limits(0);
    let kept = settings
        .patterns(Action::Keep)
        .next()
        .map(|_| limits.keep_for);
    if Some(count_today(layout)?) > kept.max(Some(limits.retain_for))
        && let Some(_lock) = layout.try_lock()?
    {
        sys::remove_tree(&layout.dir)?;
    }
    Ok(())
}

/// Notes today as a day on which a worktree was found gone, and returns how long the earlier ones come to.
/// So a holiday, or a clock that is set ahead, counts as one day.
fn count_today(layout: &Layout) -> std::io::Result<Duration> {
    let mut file = layout.open_to_append(GONE)?;
    let today = midnight(sys::Timestamp::now()).0.to_string();
    let days = std::fs::read_to_string(layout.file(GONE))?;
    if !days.lines().any(|day| day == today) {
        std::io::Write::write_all(&mut file, format!("{today}\n").as_bytes())?;
    }
    Ok(DAY * days.lines().filter(|day| *day != today).count() as u32)
}

/// The helper's side: covers one worktree of the workspace that has `store`, or all.
pub fn cover_all(store: &Path, only: Option<PathBuf>) -> Result<ExitCode> {
    let Some(project) = workspace_of(store) else {
        return Ok(ExitCode::SUCCESS);
    };
    let followers = project.followers();
    for follower in &followers {
        let settings = Config::last_used(&follower.layout).settings();
        _ = settings.map(|settings| expire(follower, &settings));
    }
    if Config::last_used(&project.layout).settings()?.worktrees == Some(false) {
        return Ok(ExitCode::SUCCESS);
    }
    let is_same = |it: &&Location| it.mount.is_some() || it.is_still_there();
    let tops = only.map_or_else(
        || {
            let known = followers.iter().filter(is_same).map(|it| it.root.clone());
            BTreeSet::from_iter(known.chain(project.outer_worktrees()))
        },
        |top| [top].into(),
    );
    for top in tops {
        if let Err(err) = cover(&project, &top) {
            tracing::warn!(%err, worktree = escape(&top), "cannot cover a worktree");
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The same for unmounting.
pub fn uncover_all(store: &Path) -> Result<ExitCode> {
    let followers = workspace_of(store).map(|project| project.followers());
    for follower in followers
        .into_iter()
        .flatten()
        .filter(|it| it.mount.is_some())
    {
        let place = follower.place().to_owned();
        let ended = Client::open(follower).and_then(|it| it.end_worker(Opening::Unmount));
        if let Err(err) = preflight::clear_dead_mount(&place).and(ended) {
            tracing::warn!(%err, worktree = escape(&place), "cannot unmount a worktree");
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Uncovers `dir` if its daemon has died, and its worktrees, whose daemons systemd kills along with that.
pub fn clear_dead_mounts(dir: &Path) -> Result<()> {
    preflight::clear_dead_mount(dir)?;
    let followers = Location::with_root(dir, &[]).map(|project| project.followers());
    for mount in followers.into_iter().flatten().filter_map(|it| it.mount) {
        preflight::clear_dead_mount(&mount.point)?;
    }
    Ok(())
}
