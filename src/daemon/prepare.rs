//! Checks a request to mount, and prepares its store. Nothing is changed until all checks pass.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::host::preflight::{self, check_directory, lock_store};
use crate::host::{MountError, MountOptions, logins};
use crate::location::{
    Joining, Location, MountKind, SYSTEM_STATE, SettingsSource, absolute, state, state_dir,
};
use crate::protocol::Config;
use crate::store::{Identity, Layout};
use crate::sys::{self, Dir, RootDir, escape};

pub struct PreparedMount {
    pub root: PathBuf,
    pub point: PathBuf,
    pub layout: Layout,
    pub tree: RootDir,
    pub lock: File,
    /// The user who may use the control socket, besides the daemon's own and root.
    pub owner: u32,
    pub config: Config,
}

pub fn prepare(options: &MountOptions, kind: MountKind) -> Result<PreparedMount> {
    let (root, system) = (absolute(&options.directory())?, kind != MountKind::Own);
    let point = options.at.as_deref().map_or(Ok(root.clone()), absolute)?;
    let owner = check_request(options, system, &root, &point)?;
    let source = SettingsSource::of(&root, kind);

    let usual = if system {
        Location::system_store(&root)
    } else {
        move_out_of_home(&root);
        Location::usual_store(&root)
    };
    let store = absolute(options.store.as_deref().unwrap_or(&usual.dir))?;
    // Nobody watches a service start, so a typing mistake must not leave the directory uncovered. `status` reports it.
    let is_service = std::env::var_os("NOTIFY_SOCKET").is_some();
    let read_config = |layout: &Layout| match Config::for_mount(layout, &source) {
        Err(err) if is_service && options.home && !layout.exists() => {
            tracing::warn!(%err, "using the usual settings");
            Config::from_source(&source.without_files())
        }
        Err(err) if is_service && layout.exists() => {
            tracing::warn!(%err, "using the settings that last worked");
            Ok(Config::last_used_with(layout, &source))
        }
        read => read,
    };
    read_config(&Layout::new(&store))?;
    if nests(&store, &root) || nests(&store, &point) {
        let (store, root) = (store.into(), root.into());
        return Err(MountError::StoreOverlaps { store, root }.into());
    }
    preflight::check_overlap(&root, &point, options.home)?;
    preflight::check_no_locks(&root)?;
    let tree = Dir::open_path(&root)
        .and_then(RootDir::new)
        .context(format_args!("cannot open {}", escape(&root)))?;
    let identity =
        Identity::of(&root, &tree).context(format_args!("cannot use {}", escape(&root)))?;

    let is_usual = options.store.is_none();
    let layout = claim_store(Layout::new(store), &identity, is_usual, system)?;
    let lock = lock_store(&layout)?;
    layout
        .set_identity(&identity)
        .and_then(|()| layout.set_home(options.home))
        .context("cannot write to the store")?;
    if let Some(joining) = (!system).then(|| Joining::of_worktree(&root)).flatten() {
        let follows = layout.project_link().is_some_and(|link| link.follows);
        unless_full(joining.link(&layout, follows))?;
    }
    let config = read_config(&layout)?.with_options(options.quota, options.durability);
    unless_full(config.remember(&layout))?;
    if system {
        unless_full(let_read(&layout, owner))?;
    }
    if layout.dir != absolute(&usual.dir)? {
        let mut pointer = Location::pointer(&root);
        if options.home {
            let name = pointer.file_name().unwrap_or_default();
            pointer = root.join(".local/state/overlayctl").join(name);
        }
        unless_full(source.as_owner(|| point_to(&pointer, &layout)))?;
    }
    Ok(PreparedMount {
        root,
        point,
        layout,
        tree,
        lock,
        owner,
        config,
    })
}

fn nests(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}

/// Returns the user whom the mount serves.
fn check_request(options: &MountOptions, system: bool, root: &Path, point: &Path) -> Result<u32> {
    preflight::clear_dead_mount(point)?;
    check_directory(root)?;
    check_directory(point)?;
    if root.parent().is_none() || (point != root && nests(root, point)) {
        let (root, point) = (root.into(), point.into());
        return Err(MountError::BadMountPoint { root, point }.into());
    }
    preflight::check_device()?;
    preflight::check_helper()?;
    if options.allow_other {
        preflight::check_allow_other()?;
    }
    let owner = if system {
        root.metadata()
            .context(format_args!("cannot use {}", escape(root)))?
            .uid()
    } else {
        sys::uid()
    };
    if system && !sys::is_root() {
        return Err(if options.home {
            MountError::HomeNeedsRoot
        } else {
            MountError::SystemNeedsRoot
        }
        .into());
    }
    if options.home {
        logins::check_selinux(point)?;
    } else {
        logins::check_sshd_can_enter(point, options.allow_other || system)?;
    }
    Ok(owner)
}

/// Makes the store, unless it is there. If none was named, that of a workspace which has been moved here comes first.
fn claim_store(
    mut layout: Layout,
    identity: &Identity,
    is_usual: bool,
    system: bool,
) -> Result<Layout> {
    let root = &identity.path;
    // What root finds through a user's state directory is not root's to serve from.
    let moved = Location::moved_to(root).filter(|moved| {
        is_usual && !layout.exists() && (!system || moved.layout.dir.starts_with(SYSTEM_STATE))
    });
    if let Some(moved) = moved {
        layout = follow_move(&moved, root, layout)?;
    }
    if let Some(other) = layout.identity().filter(|other| {
        other.path != *root && !other.same_directory(identity) && other.path.exists()
    }) {
        let (store, other) = (layout.dir.into(), other.path.into());
        return Err(MountError::StoreOfAnother { store, other }.into());
    }
    if layout.dir.starts_with(SYSTEM_STATE) {
        std::fs::create_dir_all(SYSTEM_STATE)
            .context("cannot create the directory for system stores")?;
    }
    layout.create()?;
    Ok(layout)
}

/// For what a mount can do without. A full disk must not leave the directory uncovered.
fn unless_full(written: Result<()>) -> Result<()> {
    match written {
        Err(err) if crate::store::is_full(&err) => {
            tracing::warn!(%err, "mounting all the same");
            Ok(())
        }
        written => written,
    }
}

/// Takes a store of root's from the home, where the first release put it, and leaves a symlink there.
fn move_out_of_home(root: &Path) {
    let name = Location::name_of(root);
    let old = Layout::new(state_dir().join(&name));
    let Some(dir) = state::roots_dir().filter(|_| old.exists() && !old.dir.is_symlink()) else {
        return;
    };
    if let Ok(Some(_lock)) = old.try_lock() {
        let moved = std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&dir)
            .and_then(|()| std::fs::rename(&old.dir, dir.join(&name)));
        _ = moved.and_then(|()| std::os::unix::fs::symlink(dir.join(&name), &old.dir));
    }
}

/// Gives a moved workspace its history and its settings back.
fn follow_move(moved: &Location, root: &Path, usual: Layout) -> Result<Layout> {
    let _lock = lock_store(&moved.layout)?;
    let [[_, old_settings], [_, new_settings]] =
        [&moved.root, root].map(|root| SettingsSource::of(root, MountKind::Own).files);
    if !new_settings.exists() {
        sys::found(std::fs::rename(old_settings, new_settings))
            .context("cannot rename the workspace's settings")?;
    }
    _ = std::fs::remove_file(Location::pointer(&moved.root));
    if moved.layout.dir.parent() != usual.dir.parent() {
        return Ok(moved.layout.clone());
    }
    let linked = moved.linked();
    std::fs::rename(&moved.layout.dir, &usual.dir)
        .context("cannot rename the store of the moved workspace")?;
    for Location { layout, .. } in linked {
        if let Some(mut link) = layout
            .project_link()
            .filter(|it| it.store == moved.layout.dir)
        {
            if let Ok(inside) = link.repository.strip_prefix(&moved.root) {
                link.repository = root.join(inside).components().collect();
            }
            link.store = usual.dir.clone();
            _ = layout.set_project_link(&link);
        }
    }
    Ok(usual)
}

/// Leaves a sign, so that the store is found again once the workspace is unmounted.
fn point_to(pointer: &Path, layout: &Layout) -> Result<()> {
    if pointer.read_link().is_ok_and(|store| store == layout.dir) {
        return Ok(());
    }
    _ = std::fs::remove_file(pointer);
    pointer
        .parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::os::unix::fs::symlink(&layout.dir, pointer))
        .and_then(|()| state::note(pointer))
        .context(format_args!("cannot create {}", escape(pointer)))
}

/// Lets one user, and no other, read a store that belongs to root.
fn let_read(layout: &Layout, uid: u32) -> Result<()> {
    const NOBODY: u32 = u32::MAX;
    // The kernel's form of `user::rwx, user:UID:r-x, group::---, mask::r-x, other::---`.
    let entries: [(u16, u16, u32); 5] = [
        (0x01, 7, NOBODY),
        (0x02, 5, uid),
        (0x04, 0, NOBODY),
        (0x10, 5, NOBODY),
        (0x20, 0, NOBODY),
    ];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, perm, id) in entries {
        acl.extend([tag, perm].map(u16::to_le_bytes).as_flattened());
        acl.extend(id.to_le_bytes());
    }
    let name = "system.posix_acl_access".as_ref();
    File::open(&layout.dir)
        .and_then(|dir| sys::xattr::set(dir.as_fd(), name, &acl, 0))
        .context("cannot give the directory's owner read access to the store")
}
