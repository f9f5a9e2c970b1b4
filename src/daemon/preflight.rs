//! Checks a request to mount, and prepares its store. Nothing is changed until all checks pass.

use std::fs::File;
use std::os::unix::fs::DirBuilderExt;

use crate::location::{state, state_dir};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::exposure::Views;
use super::{MountError, MountOptions, logins, nested};
use crate::error::{Context, Result, describe};
use crate::location::{Location, MountKind, SYSTEM_STATE, SettingsSource, absolute};
use crate::protocol::{self, Config};
use crate::store::{Identity, Layout};
use crate::sys::mount::{self, HELPER};
use crate::sys::{self, Dir, Tree, escape, quoted};

/// How long to wait for a command, or a daemon that is ending, to let go of the store.
const LOCK_PATIENCE: Duration = Duration::from_secs(15);

pub struct PreparedMount {
    pub root: PathBuf,
    pub point: PathBuf,
    pub layout: Layout,
    pub tree: Tree,
    pub lock: File,
    /// The user who may use the control socket, besides the daemon's own and root.
    pub owner: u32,
    pub config: Config,
}

pub fn check_device() -> Result<()> {
    let Err(err) = File::options().read(true).write(true).open("/dev/fuse") else {
        return Ok(());
    };
    let cause = describe(&err);
    Err(if sys::is_denied(&err) {
        MountError::DeviceDenied { cause }
    } else {
        MountError::DeviceMissing { cause }
    }
    .into())
}

pub fn check_helper() -> Result<()> {
    let installed =
        rustix::process::geteuid().is_root() || crate::sys::process::find_program(HELPER).is_some();
    if installed {
        Ok(())
    } else {
        Err(MountError::HelperMissing.into())
    }
}

pub fn check_allow_other() -> Result<()> {
    let allowed = rustix::process::geteuid().is_root()
        || std::fs::read_to_string("/etc/fuse.conf")
            .is_ok_and(|text| text.lines().any(|line| line.trim() == "user_allow_other"));
    if allowed {
        Ok(())
    } else {
        Err(MountError::AllowOtherForbidden.into())
    }
}

/// Uncovers `point` if its daemon has died. Returns whether it did.
pub fn clear_dead_mount(point: &Path) -> Result<bool> {
    let mut cleared = false;
    while mount::mounts()
        .context("cannot read the mount table")?
        .iter()
        .any(|mount| mount.point == point && mount.is_dead())
    {
        nested::uncover(point).context(format_args!(
            "cannot clear the dead mount at {}",
            escape(point)
        ))?;
        cleared = true;
    }
    Ok(cleared)
}

pub fn check_directory(dir: &Path) -> Result<()> {
    match std::fs::metadata(dir) {
        Ok(meta) if meta.is_dir() => Ok(()),
        Ok(_) => Err(MountError::NotADirectory { path: dir.into() }.into()),
        Err(err) if err.kind() == std::io::ErrorKind::NotFound => {
            Err(MountError::NoDirectory { path: dir.into() }.into())
        }
        Err(err) => Err(err).context(format_args!("cannot use {}", escape(dir))),
    }
}

fn check_overlap(root: &Path, point: &Path, is_home: bool) -> Result<()> {
    for mount in mount::mounts().context("cannot read the mount table")? {
        let (place, store) = (escape(&mount.point), Layout::new(&mount.store));
        if mount.point == point && !store.exists() {
            // Its store was erased, so it refuses every change. Mounting again is the cure.
            nested::uncover(point).context(format_args!("cannot uncover {place}"))?;
        } else if mount.point == point
            || store
                .identity()
                .is_some_and(|identity| identity.path == root)
        {
            return Err(MountError::AlreadyMounted {
                root: root.into(),
                place: quoted(&mount.point),
            }
            .into());
        } else if is_home && nested::lies_apart(root, &mount.point) {
            continue;
        } else if [root, point].iter().any(|dir| {
            dir.starts_with(&mount.point)
                && !(store.is_home() && nested::lies_apart(&mount.point, dir))
        }) {
            return Err(MountError::AlreadyCovered {
                root: root.into(),
                place: (&mount.point).into(),
            }
            .into());
        } else if [root, point].iter().any(|dir| mount.point.starts_with(dir)) {
            return Err(MountError::MountedInside {
                root: root.into(),
                quoted: quoted(&mount.point),
                place: mount.point.into(),
            }
            .into());
        }
    }
    Ok(())
}

/// Locks and shared mappings do not cross the mount, so a program inside would not see those of one beneath.
pub fn check_no_locks(root: &Path) -> Result<()> {
    let holders = Views::of_bare(root).lock_holders();
    let named = holders.iter().map(|(process, file)| {
        format!(
            "pid {} {} ({})",
            process.pid,
            escape(&process.name),
            escape(file)
        )
    });
    if holders.is_empty() {
        Ok(())
    } else {
        Err(MountError::LocksHeld {
            holders: named.collect::<Vec<_>>().join("; "),
        }
        .into())
    }
}

pub fn lock_store(layout: &Layout) -> Result<File> {
    crate::wait::during("another process to let go of the store", || {
        wait_for_store(layout)
    })
}

fn wait_for_store(layout: &Layout) -> Result<File> {
    let began = Instant::now();
    loop {
        if let Some(lock) = layout.try_lock().context(format_args!(
            "cannot lock the store at {}",
            escape(&layout.dir)
        ))? {
            return Ok(lock);
        }
        if began.elapsed() > LOCK_PATIENCE
            || protocol::connect(layout).is_ok_and(|_| began.elapsed() > Duration::from_secs(2))
        {
            return Err(MountError::StoreInUse {
                store: (&layout.dir).into(),
            }
            .into());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn prepare(options: &MountOptions, kind: MountKind) -> Result<PreparedMount> {
    let (root, system) = (absolute(&options.directory())?, kind != MountKind::Own);
    let point = options.at.as_deref().map_or(Ok(root.clone()), absolute)?;
    clear_dead_mount(&point)?;
    check_directory(&root)?;
    check_directory(&point)?;
    if root.parent().is_none()
        || (point != root && (point.starts_with(&root) || root.starts_with(&point)))
    {
        return Err(MountError::BadMountPoint {
            root: root.into(),
            point: point.into(),
        }
        .into());
    }
    check_device()?;
    check_helper()?;
    if options.allow_other {
        check_allow_other()?;
    }
    let owner = if system {
        root.metadata()
            .context(format_args!("cannot use {}", escape(&root)))?
            .uid()
    } else {
        rustix::process::geteuid().as_raw()
    };
    if system && !rustix::process::geteuid().is_root() {
        return Err(if options.home {
            MountError::HomeNeedsRoot
        } else {
            MountError::SystemNeedsRoot
        }
        .into());
    }
    if options.home {
        logins::check_selinux(&point)?;
    } else {
        logins::check_sshd_can_enter(&point, options.allow_other || system)?;
    }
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
    if [&root, &point]
        .iter()
        .any(|dir| store.starts_with(dir) || dir.starts_with(&store))
    {
        return Err(MountError::StoreOverlaps {
            store: store.into(),
            root: root.into(),
        }
        .into());
    }
    check_overlap(&root, &point, options.home)?;
    check_no_locks(&root)?;
    let tree = Dir::open_path(&root)
        .and_then(Tree::new)
        .context(format_args!("cannot open {}", escape(&root)))?;
    let identity =
        Identity::of(&root, &tree).context(format_args!("cannot use {}", escape(&root)))?;

    let mut layout = Layout::new(store);
    // What root finds through a user's state directory is not root's to serve from.
    let moved = Location::moved_to(&root).filter(|moved| {
        options.store.is_none()
            && !layout.exists()
            && (!system || moved.layout.dir.starts_with(SYSTEM_STATE))
    });
    if let Some(moved) = moved {
        layout = follow_move(&moved, &root, layout)?;
    }
    if let Some(other) = layout.identity().filter(|other| {
        other.path != root && !other.same_directory(&identity) && other.path.exists()
    }) {
        return Err(MountError::StoreOfAnother {
            store: layout.dir.into(),
            other: other.path.into(),
        }
        .into());
    }
    if layout.dir.starts_with(SYSTEM_STATE) {
        std::fs::create_dir_all(SYSTEM_STATE)
            .context("cannot create the directory for system stores")?;
    }
    layout.create()?;
    let lock = lock_store(&layout)?;
    layout
        .set_identity(&identity)
        .and_then(|()| layout.set_home(options.home))
        .context("cannot write to the store")?;
    let config = read_config(&layout)?.with_options(options.quota, options.durability);
    unless_full(config.remember(&layout))?;
    if system {
        unless_full(let_read(&layout, owner))?;
    }
    if layout.dir != absolute(&usual.dir)? {
        let pointer = Location::pointer(&root);
        let in_home = || {
            root.join(".local/state/overlayctl")
                .join(pointer.file_name().unwrap_or_default())
        };
        unless_full(source.as_owner(|| {
            point_to(
                &if options.home {
                    in_home()
                } else {
                    pointer.clone()
                },
                &layout,
            )
        }))?;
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

/// For what a mount can do without. A full disk must not leave the directory uncovered.
fn unless_full(written: Result<()>) -> Result<()> {
    match written {
        Err(err) if matches!(err.errno(), Some(libc::ENOSPC | libc::EDQUOT)) => {
            tracing::warn!(%err, "mounting all the same");
            Ok(())
        }
        written => written,
    }
}

/// Takes a store of root's from the home, where the first release put it, and leaves a symlink there.
fn move_out_of_home(root: &Path) {
    let (name, old) = (
        Location::name_of(root),
        Layout::new(state_dir().join(Location::name_of(root))),
    );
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
    std::fs::rename(&moved.layout.dir, &usual.dir)
        .context("cannot rename the store of the moved workspace")
        .map(|()| usual)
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
    let acl: Vec<u8> = 2u32
        .to_le_bytes()
        .into_iter()
        .chain(entries.iter().flat_map(|(tag, perm, id)| {
            [
                &tag.to_le_bytes()[..],
                &perm.to_le_bytes(),
                &id.to_le_bytes(),
            ]
            .concat()
        }))
        .collect();
    let set = File::open(&layout.dir).and_then(|dir| {
        sys::Alter::SetXattr {
            name: "system.posix_acl_access".as_ref(),
            value: &acl,
            flags: 0,
        }
        .apply(&dir)
    });
    set.map(drop)
        .context("cannot give the directory's owner read access to the store")
}
