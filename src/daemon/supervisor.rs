//! The process that outlives workers. While it holds the FUSE connection open, requests wait
//! instead of failing. If no worker can be kept alive it lets go, so that nobody waits for ever.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use super::prepare::{PreparedMount, prepare};
use crate::error::{Context, Error, Result};
use crate::host::nested::LiftedMounts;
use crate::host::{MountError, MountOptions, cover_mark, own_program, preflight, programs};
use crate::location::MountKind;
use crate::protocol::handshake::{RESTART, WorkerSetup, signals};
use crate::protocol::{self, Opening};
use crate::sys::signal::{self, Signal};
use crate::sys::{self, escape, mount, stream};
use crate::wire::{self, Answer};

/// This many workers in a row may fail to start, or die at once, before the mount is given up.
const MOST_FAILURES: u32 = 5;
const AT_ONCE: Duration = Duration::from_millis(20);
/// While the worker of a home does not answer, nobody can log in. It gets a third of this.
const HOME_WATCHDOG: Duration = Duration::from_secs(24);
const STARTING: &str = "cannot start the worker";
const LONGEST_LOG: u64 = 1 << 20;

struct Supervisor {
    prepared: PreparedMount,
    listener: UnixListener,
    /// The settings in force, which no damage to the disk can reach. Workers keep them current.
    settings: File,
    /// Descriptors wait in this pair of sockets on their way from one worker to the next.
    relay: [UnixStream; 2],
    allow_other: bool,
    /// The installed program, which an upgrade replaces.
    program: Option<PathBuf>,
    is_home: bool,
    device: Option<OwnedFd>,
    /// What was mounted inside, until the first worker serves or has failed.
    lifted: LiftedMounts,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// 0 while no worker serves.
    worker: AtomicU32,
    stopping: AtomicBool,
}

pub fn run(options: &MountOptions, kind: MountKind, background: bool) -> Result<ExitCode> {
    if background {
        sys::process::leave_terminal();
    }
    sys::process::set_umask(crate::recorder::OWN_UMASK);
    let started = Supervisor::new(options, kind, background)
        .and_then(|mut supervisor| Ok((supervisor.start_worker()?, supervisor)));
    let (worker, mut supervisor) = match started {
        Err(err) if background => {
            _ = wire::send(std::io::stdout(), &Answer::<()>::Err(err.into_message()));
            return Ok(ExitCode::FAILURE);
        }
        started => started?,
    };
    if background {
        _ = wire::send(std::io::stdout(), &Answer::Ok(()));
        _ = File::options()
            .write(true)
            .open("/dev/null")
            .map(stream::redirect_stdout);
    }
    tracing::info!(
        workspace = escape(&supervisor.prepared.root),
        store = escape(&supervisor.prepared.layout.dir),
        "mounted"
    );
    if kind == MountKind::Home {
        let PreparedMount { point, layout, .. } = &supervisor.prepared;
        let mark = cover_mark(point);
        _ = mark.parent().map(std::fs::create_dir_all);
        _ = File::create(&mark);
        _ = own_program("janitor")
            .arg(point)
            .arg("--store")
            .arg(&layout.dir)
            .process_group(0)
            .spawn()
            .inspect_err(|err| tracing::error!(%err, "cannot start the janitor"));
    }
    _ = sd_notify::notify(&[NotifyState::Ready]);
    supervisor.watch(worker)
}

impl Supervisor {
    fn new(options: &MountOptions, kind: MountKind, background: bool) -> Result<Self> {
        let prepared = prepare(options, kind)?;
        std::env::set_current_dir("/").context("cannot leave the current directory")?;
        if background {
            let path = prepared.layout.file("daemon.log");
            let too_long = path.metadata().is_ok_and(|meta| meta.len() > LONGEST_LOG);
            _ = too_long && std::fs::remove_file(&path).is_ok();
            let log = prepared.layout.open_to_append("daemon.log");
            _ = log.map(stream::redirect_stderr);
        }
        let listener =
            protocol::listen(&prepared.layout).context("cannot create the control socket")?;
        let settings =
            stream::memory_file("settings").context("cannot keep the settings in memory")?;
        (prepared.config.write_copy(&settings)).context("cannot keep the settings in memory")?;
        let serves_another = kind != MountKind::Own && prepared.owner != 0;
        let program = std::env::current_exe()
            .ok()
            .filter(|path| programs::may_start_workers(path, &prepared.point, serves_another));
        let shared = Arc::new(Shared::default());
        signals().thread_block().context("cannot handle signals")?;
        let (for_signals, layout) = (shared.clone(), prepared.layout.clone());
        std::thread::spawn(move || relay_signals(&for_signals));
        let for_home = (kind == MountKind::Home).then_some(HOME_WATCHDOG);
        let timeouts = sd_notify::watchdog_enabled().into_iter().chain(for_home);
        if let Some(timeout) = timeouts.min() {
            let shared = shared.clone();
            std::thread::spawn(move || watchdog(&shared, &layout, timeout));
        }
        Ok(Self {
            prepared,
            listener,
            settings,
            relay: UnixStream::pair().context(STARTING)?.into(),
            allow_other: options.allow_other || kind != MountKind::Own,
            program,
            is_home: kind == MountKind::Home,
            device: None,
            lifted: LiftedMounts::default(),
            shared,
        })
    }

    fn start_worker(&mut self) -> Result<Child> {
        let (ours, theirs) = UnixStream::pair().context(STARTING)?;
        let mut command = match self.program.as_ref().filter(|path| path.exists()) {
            Some(path) => programs::in_role(path, "worker"),
            None => own_program("worker"),
        };
        // In a group of its own, it hears of Ctrl-C from here only.
        command.stdin(OwnedFd::from(theirs)).process_group(0);
        command.stdout(self.settings.try_clone().context(STARTING)?);
        let mut child = command.spawn().context(STARTING)?;
        drop(command);
        let was_mounted = self.device.is_some();
        if let Err(err) = self.setup(&ours) {
            _ = (child.kill(), child.wait());
            if !was_mounted {
                self.give_up();
            }
            self.lifted = LiftedMounts::default();
            return Err(err);
        }
        self.lifted = LiftedMounts::default();
        if !was_mounted && sys::is_root() {
            super::sandboxes::keep_read_only(&self.prepared.point);
        }
        self.shared.worker.store(child.id(), SeqCst);
        if self.shared.stopping.load(SeqCst) {
            _ = signal::send(child.id(), Signal::SIGTERM);
        }
        Ok(child)
    }

    /// The worker recovers the store before anything is mounted, so a failure leaves no trace.
    fn setup(&mut self, socket: &UnixStream) -> Result<()> {
        const DOING: &str = "the worker ended before it served";
        let prepared = &self.prepared;
        let (root, point, layout) = (&prepared.root, &prepared.point, &prepared.layout);
        let report = || {
            wire::receive::<Answer<()>>(socket)
                .context(DOING)?
                .map_err(Error::Refused)
        };
        let setup = WorkerSetup {
            root: root.clone().into(),
            point: point.clone().into(),
            store: layout.dir.clone().into(),
            owner: prepared.owner,
            is_takeover: self.device.is_some(),
        };
        let PreparedMount { tree, lock, .. } = prepared;
        let fds = [tree.as_fd(), lock.as_fd(), self.listener.as_fd()];
        sys::socket::send_fds(socket, 0, &fds).context(DOING)?;
        wire::send(socket, &setup).context(DOING)?;
        report()?;
        let device = match &mut self.device {
            Some(device) => device,
            unmounted => {
                // A project keeps its inner disks beneath the cover, where their changes are saved.
                self.lifted = LiftedMounts::from_below(point, |inner| {
                    self.is_home || (point == root && inner.is_fuse() && !inner.allows_other)
                });
                let mounted = mount::mount(point, &layout.dir, self.allow_other);
                unmounted.insert(mounted.map_err(|err| MountError::CannotMount {
                    point: point.into(),
                    cause: sys::describe(&err),
                })?)
            }
        };
        let [to_next, from_last] = self.relay.each_ref().map(AsFd::as_fd);
        sys::socket::send_fds(socket, 0, &[to_next, from_last, device.as_fd()]).context(DOING)?;
        report()
    }

    /// Closing the connection fails every waiting request, and uncovering gives the directory back.
    fn give_up(&mut self) {
        if self.device.take().is_some() {
            _ = preflight::clear_dead_mount(&self.prepared.point)
                .inspect_err(|err| tracing::error!(%err, "cannot uncover the directory"));
        }
    }

    fn watch(&mut self, mut worker: Child) -> Result<ExitCode> {
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let status = await_end(worker).context("cannot wait for the worker")?;
            self.shared.worker.store(0, SeqCst);
            if status.success() {
                _ = sd_notify::notify(&[NotifyState::Stopping]);
                self.give_up();
                if self.is_home {
                    _ = std::fs::remove_file(cover_mark(&self.prepared.point));
                }
                tracing::info!("unmounted");
                return Ok(ExitCode::SUCCESS);
            }
            if status.code() != Some(RESTART.into()) {
                tracing::error!(%status, "the worker died; starting another");
            }
            // A request that crashes the worker is sent again to the next one. SIGKILL comes from outside.
            let crashed = status.signal() != Some(Signal::SIGKILL as i32)
                && status.code() != Some(RESTART.into());
            let is_failure = crashed && began.elapsed() < 100 * AT_ONCE;
            failures = if is_failure { failures + 1 } else { 0 };
            worker = loop {
                if failures >= MOST_FAILURES
                    || !self.device.as_ref().is_some_and(stream::is_connected)
                {
                    self.give_up();
                    return Err(MountError::NoWorkerLives.into());
                }
                match self.start_worker() {
                    Ok(worker) => break worker,
                    Err(err) => tracing::error!(%err, "the worker did not start"),
                }
                failures += 1;
                std::thread::sleep(AT_ONCE * (1 << failures));
            };
        }
    }
}

/// A dead worker cannot be waited for while one of its threads is telling the kernel of a stale file,
/// and the kernel waits for a request on that file. Only the next worker can answer that request.
fn await_end(mut worker: Child) -> std::io::Result<ExitStatus> {
    const LOOK_EVERY: Duration = Duration::from_secs(1);
    let (pid, (end, ended)) = (worker.id(), crossbeam_channel::bounded(1));
    std::thread::Builder::new().spawn(move || end.send(worker.wait()))?;
    let mut was_dead = false;
    loop {
        match ended.recv_timeout(LOOK_EVERY) {
            Ok(status) => return status,
            Err(_) if was_dead => {
                return Ok(ExitStatus::from_raw(Signal::SIGKILL as i32));
            }
            Err(_) => was_dead = sys::process::stat(pid).is_some_and(|stat| stat.state == 'Z'),
        }
    }
}

fn relay_signals(shared: &Shared) {
    while let Ok(signal) = signals().wait() {
        shared.stopping.fetch_or(signal != Signal::SIGHUP, SeqCst);
        if let worker @ 1.. = shared.worker.load(SeqCst) {
            _ = signal::send(worker, signal);
        }
    }
}

/// Tells systemd that all is well while the worker answers, and replaces one that does not.
fn watchdog(shared: &Shared, layout: &crate::store::Layout, timeout: Duration) {
    loop {
        let worker = shared.worker.load(SeqCst);
        let ping = |stream: UnixStream| {
            stream.set_read_timeout(Some(timeout / 3))?;
            Opening::<()>::Ping.send(&stream)?;
            sys::socket::receive_fds(&stream)
        };
        // A worker that is recovering the store, or indexing before it ends, may take long.
        let is_silent = worker != 0
            && protocol::connect(layout).is_ok_and(|stream| {
                ping(stream).is_err_and(|err| err.kind() == std::io::ErrorKind::WouldBlock)
            });
        if is_silent && shared.worker.load(SeqCst) == worker {
            tracing::error!(worker, "the worker does not answer");
            _ = signal::send(worker, Signal::SIGKILL);
        }
        _ = sd_notify::notify(&[NotifyState::Watchdog]);
        std::thread::sleep(timeout / 3);
    }
}
