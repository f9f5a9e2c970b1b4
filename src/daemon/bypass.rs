//! Binds the directories of `bypass` rules from beneath a home over their places in the mount.
//!
//! The owner of the home chooses these paths, so neither end follows a symlink.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Context, Result};
use crate::host::own_program;
use crate::sys::watch::NewDirectories;
use crate::sys::{self, RelPath, RootDir, mount};
use crate::wait;

/// How long the mount may take to show a directory that is there beneath it.
const PATIENCE: Duration = Duration::from_secs(10);

/// The worker's side. It binds each directory as soon as that exists.
pub struct Binder {
    tree: RootDir,
    point: PathBuf,
    /// It watches the nearest existing ancestor of each awaited path.
    births: Option<NewDirectories>,
    awaited: Mutex<Vec<RelPath>>,
}

impl Binder {
    pub fn new(tree: RootDir, point: PathBuf) -> Self {
        Self {
            tree,
            point,
            births: NewDirectories::new().ok(),
            awaited: Mutex::default(),
        }
    }

    /// Binds those of `paths` that exist, and awaits the others.
    pub fn set(&self, paths: Vec<RelPath>) {
        let mut awaited = self.awaited.lock();
        *awaited = paths;
        self.bind_existing(&mut awaited);
    }

    /// Serves the awaited paths for as long as the process lives.
    pub fn watch(&self) {
        while let Some(Ok(())) = self.births.as_ref().map(NewDirectories::wait) {
            self.bind_existing(&mut self.awaited.lock());
        }
    }

    /// Each directory is watched before it is looked into, so that no birth is missed.
    fn watch_way_to(&self, path: &RelPath) -> bool {
        let (mut cursor, mut way) = (self.tree.cursor(), RelPath::root());
        for name in path.names() {
            let Ok(dir) = cursor.dir(&way) else {
                return false;
            };
            if let Some(births) = &self.births {
                _ = births.watch(dir.0);
            }
            way = way.join(name);
        }
        cursor.dir(path).is_ok()
    }

    fn bind_existing(&self, awaited: &mut Vec<RelPath>) {
        let mut ready: Vec<RelPath> = awaited
            .extract_if(.., |path| self.watch_way_to(path))
            .collect();
        if ready.is_empty() {
            return;
        }
        // A bind would hide what is mounted there already.
        let table = mount::table("thread-self").unwrap_or_default();
        ready.retain(|path| {
            let place = self.point.join(path.as_path());
            !table.iter().any(|entry| entry.point.starts_with(&place))
        });
        if ready.is_empty() {
            return;
        }
        let words = ready
            .iter()
            .map(|path| OsString::from_iter(["--bind=".as_ref(), path.as_path().as_os_str()]));
        let helper = |root| {
            own_program("bind")
                .arg(&self.point)
                .args(words)
                .stdin(root)
                .status()
        };
        if let Err(err) = self.tree.root().try_clone().and_then(helper) {
            tracing::error!(%err, "cannot start a helper");
        }
    }
}

/// The helper's side. Its standard input is the real tree.
pub fn run(point: &Path, paths: &[PathBuf]) -> Result<ExitCode> {
    const DOING: &str = "cannot bind a directory from beneath the mount";
    let real = std::io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .and_then(RootDir::new)
        .context(DOING)?;
    let (mut real, mut covered) = (real.cursor(), RootDir::open(point).context(DOING)?.cursor());
    for path in paths.iter().filter_map(|path| RelPath::from_path(path)) {
        // The real directory is heard of before the `mkdir` that made it has returned through the mount.
        wait::until(PATIENCE, || {
            real.dir(&path).is_err() || !matches!(sys::found(covered.dir(&path)), Ok(None))
        });
        let mut bind = || mount::attach(mount::copy(real.dir(&path)?.0)?, covered.dir(&path)?.0);
        _ = sys::found(bind()).inspect_err(|err| tracing::error!(%err, %path, "{DOING}"));
    }
    Ok(ExitCode::SUCCESS)
}
