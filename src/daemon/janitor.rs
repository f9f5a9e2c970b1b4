//! A small process beside the daemon of a home. If the daemon is gone or stopped, or SELinux begins to
//! refuse FUSE, it uncovers the home, since nobody could log in otherwise.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use crate::error::{Context, Result};
use crate::host::{logins, preflight};
use crate::store::Layout;
use crate::sys::signal::{self, Signal};
use crate::sys::{self, process};

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A supervisor that is stopped at this many looks in a row is ended.
const MOST_LOOKS: u32 = 5;

/// The supervisor is this process's parent. It and the worker hold the store's lock while they live.
pub fn run(point: &Path, layout: &Layout) -> Result<ExitCode> {
    sys::thread::set_name(c"overlay-janitor");
    let supervisor = process::stat(std::os::unix::process::parent_id()).map(|stat| stat.id);
    let lock = layout.lock_file("lock").context("cannot open the store")?;
    let (gone, has_gone) = crossbeam_channel::bounded::<()>(0);
    std::thread::spawn(move || {
        _ = lock.lock();
        drop((lock, gone));
    });
    let (mut worker, mut stopped_for) = (None, 0);
    let current = process::ProcessId::living;
    while has_gone
        .recv_timeout(LOOK_EVERY)
        .is_err_and(|err| err.is_timeout())
    {
        let parent = supervisor.and_then(current);
        if let (Some(parent), Err(err)) = (&parent, logins::check_selinux(point)) {
            tracing::error!(%err, "uncovering the home");
            _ = signal::send(parent.id.pid, Signal::SIGTERM);
        }
        if let Some(parent) = &parent
            && worker.and_then(current).is_none()
        {
            worker = process::all()
                .filter_map(process::stat)
                .find(|stat| stat.parent == parent.id.pid && stat.name == "overlayd")
                .map(|stat| stat.id);
        }
        // A supervisor that runs replaces a stopped worker itself.
        let runs = |stat: process::Stat| !stat.is_stopped();
        let can_serve = parent.is_some_and(runs) || worker.and_then(current).is_some_and(runs);
        stopped_for = if can_serve { 0 } else { stopped_for + 1 };
        if stopped_for >= MOST_LOOKS {
            tracing::error!("the daemon is stopped; ending it, to uncover the home");
            for stat in supervisor.into_iter().chain(worker).filter_map(current) {
                _ = signal::send(stat.id.pid, Signal::SIGKILL);
            }
        }
    }
    // The lock may be let go a moment before the connection is.
    std::thread::sleep(Duration::from_millis(50));
    preflight::clear_dead_mount(point).map(|_| ExitCode::SUCCESS)
}
