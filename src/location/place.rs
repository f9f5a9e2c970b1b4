//! Where one workspace, its store and its settings are.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::state::{self, state_dir};
use crate::error::{Context, Result, causes};
use crate::policy::{config_dir, settings_files};
use crate::store::{Identity, Layout};
use crate::sys::mount::{self, Mount};
use crate::sys::{self, Escaped, RelPath, RootDir};

causes! {
    pub enum LocationError {
        NoWorkspace { dir: Escaped } =>
            "{dir} is not in a workspace", "start one with `overlayctl mount DIR`; `overlayctl list` shows those that have history";
    }
}

pub const SYSTEM_STATE: &str = "/var/lib/overlayctl";

#[derive(Debug, Clone)]
pub struct Location {
    /// The real directory.
    pub root: PathBuf,
    pub layout: Layout,
    pub mount: Option<Mount>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MountKind {
    /// The daemon is the user's own.
    Own,
    /// Root serves the directory's owner.
    System,
    /// The same, for that user's whole home.
    Home,
}

impl MountKind {
    pub fn of(store: &Layout) -> Self {
        match () {
            () if store.is_home() => Self::Home,
            () if store.dir.starts_with(SYSTEM_STATE) => Self::System,
            () => Self::Own,
        }
    }
}

/// Where a workspace's settings are, and whose they are.
#[derive(Debug, Clone)]
pub struct SettingsSource {
    /// Those of all workspaces, and those of this one.
    pub files: [PathBuf; 2],
    pub is_home: bool,
    /// The user and group that they belong to, if this process is root and they are not.
    owner: Option<(u32, u32)>,
}

impl SettingsSource {
    pub fn of(root: &Path, kind: MountKind) -> Self {
        use std::os::unix::fs::MetadataExt;
        let meta = (kind != MountKind::Own).then(|| root.metadata().ok());
        let ids = meta.flatten().map(|meta| (meta.uid(), meta.gid()));
        let owner = ids.filter(|(uid, _)| *uid != sys::uid());
        let home = match kind {
            MountKind::Home => Some(root.to_owned()),
            _ => owner.and_then(|(uid, _)| sys::user::home_of(uid)),
        };
        let dir = home.map_or_else(config_dir, |home| home.join(".config/overlayctl"));
        Self {
            files: settings_files(&dir, &Location::name_of(root)),
            is_home: kind == MountKind::Home,
            owner: owner.filter(|_| sys::is_root()),
        }
    }

    pub fn without_files(&self) -> Self {
        Self {
            files: ["/dev/null".into(), "/dev/null".into()],
            ..self.clone()
        }
    }

    /// Whether this process is root, and an ordinary user can write the settings and the history.
    pub fn is_anothers(&self) -> bool {
        self.owner.is_some()
    }

    /// Runs `work` with no more rights than the owner's, who decides where each name in the home leads.
    pub fn as_owner<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        match self.owner {
            Some(user) => sys::thread::as_user(user, work)
                .context("cannot take on the rights of the workspace's owner")?,
            None => work(),
        }
    }
}

/// Resolves symlinks as far as the path exists. It works inside a dead mount or a deleted directory too.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    let whole = if path.is_absolute() {
        path.to_owned()
    } else {
        let named = std::env::var_os("PWD").map(PathBuf::from);
        let named = named.filter(|dir| dir.is_absolute());
        let here = std::env::current_dir().or_else(|err| named.ok_or(err));
        here.context("cannot tell the current directory")?
            .join(path)
    };
    let mut resolved = PathBuf::new();
    for part in whole.components() {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            Component::Normal(name) => {
                resolved.push(name);
                resolved = crate::wait::during("the mount to answer", || resolved.canonicalize())
                    .unwrap_or(resolved);
            }
            Component::RootDir => resolved.push("/"),
            _ => {}
        }
    }
    Ok(resolved)
}

/// The paths in a directory, as far as it can be read.
pub fn paths_in(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// The directories at or above `dir` that have a `.git`, the nearest first.
pub fn repositories_above(dir: &Path) -> impl Iterator<Item = &Path> {
    dir.ancestors().filter(|above| above.join(".git").exists())
}

/// The innermost of `mounts` that holds `dir`, by its spelling alone.
pub fn mount_holding<'a>(mounts: &'a [Mount], dir: &Path) -> Option<&'a Mount> {
    let above = mounts.iter().filter(|mount| dir.starts_with(&mount.point));
    above.max_by_key(|mount| mount.point.as_os_str().len())
}

impl Location {
    /// The name of a workspace's store and settings: readable, and unique to its path.
    pub fn name_of(root: &Path) -> String {
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
        let hash = &blake3::hash(root.as_os_str().as_bytes()).to_hex()[..12];
        match name[..name.len().min(40)].trim_matches('-') {
            "" => hash.to_owned(),
            readable => format!("{readable}-{hash}"),
        }
    }

    pub fn settings_source(&self) -> SettingsSource {
        SettingsSource::of(&self.root, MountKind::of(&self.layout))
    }

    /// The symlink that leads to a store which is kept elsewhere.
    pub fn pointer(root: &Path) -> PathBuf {
        state_dir().join(format!("{}.store", Self::name_of(root)))
    }

    /// Where the store of `root` is, or will be.
    pub fn usual_store(root: &Path) -> Layout {
        let name = Self::name_of(root);
        let usual = || match state::roots_dir() {
            Some(dir) if !state_dir().join(&name).exists() => dir.join(&name),
            _ => state_dir().join(&name),
        };
        Layout::new(std::fs::read_link(Self::pointer(root)).unwrap_or_else(|_| usual()))
    }

    pub fn system_store(root: &Path) -> Layout {
        Layout::new(Path::new(SYSTEM_STATE).join(Self::name_of(root)))
    }

    /// Every workspace that has a store which this user can read.
    pub fn all() -> Vec<Self> {
        let dirs = [state_dir(), SYSTEM_STATE.into()]
            .into_iter()
            .chain(state::roots_dir())
            .flat_map(|dir| state::entries(&dir));
        let mounts = mount::mounts().unwrap_or_default();
        let mut stores: Vec<PathBuf> = dirs
            .filter_map(|entry| entry.canonicalize().ok())
            .chain(mounts.iter().map(|mount| mount.store.clone()))
            .collect();
        stores.sort();
        stores.dedup();
        stores
            .into_iter()
            .map(Layout::new)
            .filter_map(|layout| Some(Self::with(layout.identity()?.path, layout, &mounts)))
            .collect()
    }

    fn with(root: PathBuf, layout: Layout, mounts: &[Mount]) -> Self {
        let store = layout.dir.canonicalize().unwrap_or(layout.dir);
        Self {
            root,
            mount: mounts.iter().find(|mount| mount.store == store).cloned(),
            layout: Layout::new(store),
        }
    }

    /// The workspace that has, or had, exactly this directory.
    pub fn with_root(root: &Path, mounts: &[Mount]) -> Option<Self> {
        let stores = [Self::usual_store(root), Self::system_store(root)]
            .into_iter()
            .filter(Layout::exists);
        stores
            .max_by_key(Layout::last_served)
            .map(|layout| Self::with(root.to_owned(), layout, mounts))
    }

    /// The workspace whose directory has been moved to `root`.
    pub fn moved_to(root: &Path) -> Option<Self> {
        let here = Identity::of(root, &RootDir::open(root).ok()?).ok()?;
        let is_here = |store: &Layout| store.identity().is_some_and(|it| it.same_directory(&here));
        let mut all = Self::all().into_iter();
        all.find(|known| known.mount.is_none() && known.root != root && is_here(&known.layout))
    }

    /// Whether its path still leads to the directory that the store was last used with, as far as the disk says.
    pub fn is_still_there(&self) -> bool {
        let here = RootDir::open(&self.root).and_then(|tree| Identity::of(&self.root, &tree));
        here.is_ok_and(|here| self.layout.identity() == Some(here))
    }

    /// The workspace whose mount holds `dir`.
    pub fn mounted_at(dir: &Path) -> Option<Self> {
        let (dir, mounts) = (absolute(dir).ok()?, mount::mounts().ok()?);
        let mount = mount_holding(&mounts, &dir)?;
        let layout = Layout::new(&mount.store);
        Some(Self {
            root: layout.identity().map_or(mount.point.clone(), |it| it.path),
            layout,
            mount: Some(mount.clone()),
        })
    }

    /// Looks upward from `start`, as git looks for a repository.
    pub fn find(start: &Path) -> Result<Self> {
        let start = absolute(start)?;
        if let Some(mounted) = Self::mounted_at(&start) {
            return Ok(mounted);
        }
        let mounts = mount::mounts().context("cannot read the mount table")?;
        let by_path = |dir: &Path| Self::with_root(dir, &mounts);
        let moved = |dir: &Path| {
            Self::moved_to(dir).map(|known| Self {
                root: dir.to_owned(),
                ..known
            })
        };
        // Of several that hold the directory, the one that was mounted last has its latest history.
        let known: Vec<Self> = start.ancestors().filter_map(by_path).collect();
        let nearest_last = known.into_iter().rev();
        nearest_last
            .max_by_key(|known| known.layout.last_served())
            .or_else(|| start.ancestors().find_map(moved))
            .ok_or_else(|| LocationError::NoWorkspace { dir: start.into() }.into())
    }

    /// Where programs find the tree.
    pub fn place(&self) -> &Path {
        self.mount.as_ref().map_or(&self.root, |mount| &mount.point)
    }

    /// `path` as the workspace calls it, if it lies inside.
    pub fn relative(&self, path: &Path) -> Option<RelPath> {
        let inside = path.strip_prefix(self.place());
        RelPath::from_path(inside.or_else(|_| path.strip_prefix(&self.root)).ok()?)
    }
}
