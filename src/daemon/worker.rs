//! The process that serves the mount and the control socket.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use super::beneath;
use super::bypass::Binder;
use super::worktrees::Worktrees;
use crate::error::{Context, Error, Result};
use crate::fuse::{self, ConnectionKind};
use crate::host::{MountError, own_program};
use crate::overlay::{Inherited, Listed, Overlay, Stale, handover};
use crate::protocol::handshake::{OTHER_BUILD, RESTART, SAME_BUILD, WorkerSetup, signals};
use crate::protocol::{Config, Opening, Reply, Request, RestoreIntent, intent};
use crate::recorder::Inodes;
use crate::service::{Peer, RequestError, Service};
use crate::store::Layout;
use crate::sys::signal::Signal;
use crate::sys::thread::User;
use crate::sys::{self, RootDir, Timestamp, mount};
use crate::wire::{self, Answer};

const LAST_REQUESTS: Duration = Duration::from_secs(2);

/// More than the cache of descriptors and the deleted files of a large `rm -rf` take together.
const USUAL_DESCRIPTORS: u64 = 8192;

/// A helper process that keeps asking the mount something, until it is dropped.
struct Prober(Option<std::process::Child>);

impl Drop for Prober {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            _ = child.kill();
            // A request that has been read keeps it alive until that is answered.
            _ = thread::Builder::new().spawn(move || child.wait());
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum End {
    Unmount,
    /// Someone else has unmounted it.
    Gone,
    Restart,
}

struct Worker {
    service: Service,
    overlay: Arc<Overlay>,
    point: PathBuf,
    owner: u32,
    /// The supervisor's copy of the settings, for the next worker.
    settings: Mutex<File>,
    /// Only for a home.
    binder: Option<Binder>,
    worktrees: Arc<Worktrees>,
    /// Where descriptors go that the next worker needs.
    to_next: Option<UnixStream>,
    end: Sender<End>,
    connection: OnceLock<fuse::Connection>,
}

pub fn run() -> Result<ExitCode> {
    const DOING: &str = "cannot talk to the supervisor";
    sys::thread::set_name(c"overlayd");
    sys::thread::map_huge_allocations();
    sys::process::reserve_descriptors(USUAL_DESCRIPTORS);
    signals().thread_block().context("cannot handle signals")?;
    let inherited = |stream: BorrowedFd<'_>| stream.try_clone_to_owned().context(DOING);
    let socket = UnixStream::from(inherited(std::io::stdin().as_fd())?);
    let [tree, _lock, listener]: [OwnedFd; 3] = sys::socket::receive_fds(&socket)
        .context(DOING)?
        .try_into()
        .map_err(|_| MountError::NoSupervisor)?;
    let setup: WorkerSetup = wire::receive(&socket).context(DOING)?;
    let report = |result: Result<()>| {
        let answer: Answer<()> = result.map_err(Error::into_message);
        wire::send(&socket, &answer)
            .context(DOING)
            .and(answer.map_err(Error::Refused))
    };

    let layout = Layout::new(&setup.store);
    let settings = File::from(inherited(std::io::stdout().as_fd())?);
    let config = Config::read_copy(&settings).unwrap_or_else(|| Config::for_worker(&layout));
    if let Some(loss) = config.loss() {
        tracing::error!("{loss}");
    }
    // Commands read the store's copies, so this mends them.
    _ = config.remember(&layout);
    let opened = RootDir::new(tree).context("cannot open the workspace");
    let opened = opened.and_then(|tree| {
        let (root, tree) = (setup.root.into(), layout.numbered_tree(tree, true));
        Service::open(&layout, root, Some(tree), config, true, None)
    });
    let mut service = match opened {
        Ok(opened) => report(Ok(())).map(|()| opened)?,
        Err(err) => return report(Err(err)).map(|()| ExitCode::FAILURE),
    };
    let (overlay, stale) = Overlay::new(service.recorder.clone());
    let overlay = service.overlay.insert(overlay.into()).clone();
    let mut fds = sys::socket::receive_fds(&socket).context(DOING)?;
    let device = fds.pop().ok_or(MountError::NoSupervisor)?;
    let mut relay = fds
        .into_iter()
        .map(UnixStream::from)
        .filter(|end| end.set_nonblocking(true).is_ok());
    let (to_next, from_last) = (relay.next(), relay.next());
    let sockets = from_last.as_ref().zip(to_next.as_ref());
    let listed = sockets.and_then(|(from, to)| handover::receive(&overlay.files, from, to));
    let (end, ended) = crossbeam_channel::unbounded();
    let (root, tree) = (service.root.clone(), service.recorder.tree.clone());
    let worker = Arc::new(Worker {
        worktrees: Worktrees::new(layout.clone(), root, tree).into(),
        binder: (layout.is_home())
            .then(|| Binder::new(service.recorder.tree.clone(), setup.point.clone().into())),
        service,
        overlay,
        point: setup.point.into(),
        owner: setup.owner,
        settings: settings.into(),
        to_next,
        end,
        connection: OnceLock::new(),
    });
    let start = if setup.is_takeover {
        ConnectionKind::Takeover
    } else {
        ConnectionKind::Fresh
    };
    report(worker.start(device, (start, listed), stale, listener.into()))?;

    loop {
        let end = ended.recv().unwrap_or(End::Gone);
        match worker.stop(end) {
            Ok(code) => return Ok(code.into()),
            Err(err) => tracing::error!(%err, "cannot unmount"),
        }
    }
}

impl Worker {
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> Result<()> {
        let worker = self.clone();
        let spawned = sys::thread::spawn(name, move || work(&worker));
        spawned.map(drop).context("cannot start a thread")
    }

    fn start(
        self: &Arc<Self>,
        device: OwnedFd,
        (start, listed): (ConnectionKind, Option<Vec<Listed>>),
        stale: crossbeam_channel::Receiver<Stale>,
        listener: UnixListener,
    ) -> Result<()> {
        let (overlay, store) = (&self.overlay, self.service.store());
        let (closed, has_died) = store.read(|index| index.last_closed())?;
        let closed = (start == ConnectionKind::Takeover).then_some(closed);
        let listed =
            handover::inherit(&overlay.files, listed, closed).context("cannot scan the tree")?;
        let since = Timestamp::now();
        self.service.begin_capture()?;
        store.start_background().context("cannot start a thread")?;
        let end = self.end.clone();
        // Until the first search for processes beneath the mount has ended, there may be some.
        overlay.recorder().coverage.gaps.set_exposed(Some(since));
        let (point, unmount) = (self.point.clone(), self.end.clone());
        let vacated = move || {
            _ = own_program("uncover").arg(&point).status();
            // The request that is being served has yet to be answered, and git to close the directory.
            let unmount = unmount.clone();
            _ = thread::Builder::new().spawn(move || {
                thread::sleep(LAST_REQUESTS);
                unmount.send(End::Gone)
            });
        };
        let worktrees = self.worktrees.clone();
        let events = fuse::MountEvents {
            added_worktree: Arc::new(move |private| worktrees.cover_added(private)),
            ended: Arc::new(move || _ = end.send(End::Gone)),
            vacated: Arc::new(vacated),
        };
        let served = fuse::serve(device, start, overlay.clone(), stale, events);
        let connection = served.context("cannot serve the FUSE connection")?;
        _ = self.connection.set(connection);
        self.spawn("takeover", |worker| {
            let connection = worker.connection.wait();
            connection.fail_lost_requests(|| worker.probe())
        })?;
        self.spawn("catch-up", move |worker| {
            let has_failures = has_died && worker.connection.wait().fails_lost_requests();
            Inherited(&worker.overlay.files).catch_up(&listed, has_failures)
        })?;

        self.spawn("beneath", |worker| {
            beneath::watch_changes(&worker.overlay.files)
        })?;
        self.spawn("exposure", move |worker| {
            let Service { recorder, root, .. } = &worker.service;
            _ = beneath::track_processes(recorder, root, since, worker.point != *root);
        })?;
        self.spawn("signals", |worker| {
            while let Ok(signal) = signals().wait() {
                _ = worker.end.send(match signal {
                    Signal::SIGHUP => End::Restart,
                    _ => End::Unmount,
                });
            }
        })?;
        self.spawn("control", move |worker| {
            for stream in listener.incoming() {
                let answer = |stream| worker.spawn("request", move |it| _ = it.answer(&stream));
                // Out of descriptors, most likely, which takes time to pass.
                if !matches!(stream.map(answer), Ok(Ok(()))) {
                    thread::sleep(Duration::from_millis(100));
                }
            }
        })?;
        self.service
            .keep_copies()
            .context("cannot start a thread")?;
        crate::location::state::shelter(&store.layout.dir);
        self.bind_bypassed();
        self.spawn("bypass", |worker| {
            worker.binder.iter().for_each(Binder::watch)
        })?;
        self.spawn("worktrees", |worker| worker.worktrees.serve())?;
        if start == ConnectionKind::Fresh {
            self.spawn("cover", |worker| worker.worktrees.cover(None))?;
        }
        if RestoreIntent::exists(&store.layout) {
            self.spawn("finisher", |worker| worker.see_rewind_through(None))?;
        }
        Ok(())
    }

    fn bind_bypassed(&self) {
        if let Some(binder) = &self.binder {
            binder.set(self.service.bypassed());
        }
    }

    fn probe(&self) -> Prober {
        Prober(own_program("probe").arg(&self.point).spawn().ok())
    }

    fn answer(self: &Arc<Self>, stream: &UnixStream) -> std::io::Result<()> {
        let peer = Peer::of(stream)?;
        if ![0, self.owner, sys::uid()].contains(&peer.uid) {
            return Ok(());
        }
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        let mut byte = SAME_BUILD;
        let reply = match Opening::receive(stream) {
            Ok(Some(Opening::Request(request))) => self.handle(peer, request),
            Ok(Some(Opening::Ping)) => self.service.handle(peer, Request::Ping),
            Ok(Some(Opening::Unmount)) => self.end_for(peer, End::Unmount, "unmount the workspace"),
            Ok(Some(Opening::Restart)) => self.end_for(peer, End::Restart, "restart the daemon"),
            Ok(None) => {
                byte = OTHER_BUILD;
                Err(RequestError::OtherBuild.into())
            }
            Err(err) if err.kind() == std::io::ErrorKind::InvalidData => {
                Err(err).context("cannot read the request")
            }
            Err(err) => return Err(err),
        };
        let root = (byte == SAME_BUILD).then(|| self.service.recorder.tree.as_fd());
        sys::socket::send_fds(stream, byte, root.as_slice())?;
        wire::send(stream, &reply.map_err(Error::into_message))
    }

    fn handle(self: &Arc<Self>, peer: Peer, request: Request) -> Result<Reply> {
        match request {
            Request::BeginRestore { .. } => {
                let user = User::of(peer);
                let reply = self.service.handle(peer, request)?;
                self.spawn("finisher", |worker| worker.see_rewind_through(Some(user)))?;
                Ok(reply)
            }
            Request::Reload(_) => {
                let settings = self.settings.lock();
                let reply = self.service.handle(peer, request);
                // The settings may be in force although a later part of the reload has failed.
                _ = self.service.config().write_copy(&settings);
                reply.inspect(|_| self.bind_bypassed())
            }
            Request::CoverWorktrees { only } => {
                self.worktrees
                    .cover(only.map(Into::into).filter(|it: &PathBuf| it.is_absolute()));
                Ok(Reply::Done)
            }
            _ => self.service.handle(peer, request),
        }
    }

    /// Returns only to refuse. An answer would race with the exit, so the caller sees the connection close instead.
    fn end_for(&self, peer: Peer, end: End, action: &str) -> Result<Reply> {
        self.service.authorize(peer, action)?;
        std::process::exit(self.stop(end)?.into())
    }

    /// Waits for whoever applies the rewind, and has it finished if they die first.
    fn see_rewind_through(&self, begun_by: Option<User>) {
        let layout = &self.service.store().layout;
        for _ in 0..3 {
            let load = |_turn| RestoreIntent::load(layout);
            let Some(pending) = intent::lock(layout).ok().and_then(load) else {
                return;
            };
            let mut command = own_program("finish");
            if sys::is_root() && pending.user.0 != 0 {
                let known = begun_by.clone().filter(|user| user.uid == pending.user.0);
                known.unwrap_or(pending.user.into()).run(&mut command);
            }
            if let Err(err) = command.arg(&self.point).status() {
                tracing::error!(%err, "cannot finish an interrupted rewind");
            }
        }
    }

    /// Returns the exit code.
    fn stop(&self, end: End) -> Result<u8> {
        static STOPPING: Mutex<()> = Mutex::new(());
        let stopping = STOPPING.lock();
        let (overlay, layout) = (&self.overlay, &self.service.store().layout);
        let is_own = |mount: &mount::Mount| mount.point == self.point && mount.store == layout.dir;
        let is_mounted = || mount::mounts().is_ok_and(|mounts| mounts.iter().any(is_own));
        let turn = (end == End::Unmount).then(|| intent::await_end(layout));
        let uncovers = end == End::Unmount && is_mounted();
        let run_helper = |role| {
            let ended = own_program(role).arg(&self.point).status();
            ended.is_ok_and(|status| status.success())
        };
        let no_new_worktrees = uncovers.then(|| self.worktrees.uncover());
        if uncovers {
            run_helper("flush");
            // Those who are inside could go on writing to the old mount, and their changes would seem to lie in the gap.
            overlay.recorder().locks.set_read_only(true);
        }
        let at = Timestamp::now();
        sys::clock::wait_for_file_clock(at);
        if uncovers && !run_helper("uncover") && is_mounted() {
            overlay.recorder().locks.set_read_only(false);
            let point = (&self.point).into();
            return Err(MountError::CannotUnmount { point }.into());
        }
        if end == End::Restart {
            self.connection.wait().pause(|| self.probe());
        }
        _ = overlay.files.record_unseen();
        overlay.recorder().locks.close_gate();
        if let Some(socket) = self.to_next.as_ref().filter(|_| end == End::Restart)
            && let Err(err) = handover::send_orphans(&overlay.files, socket)
        {
            tracing::error!(%err, "some files that are open but deleted do not reach the next worker");
        }
        let is_restart = end == End::Restart;
        let at = if is_restart { Timestamp::now() } else { at };
        // The journal keeps whatever cannot be indexed now.
        if let Err(err) = self.service.end_capture(at) {
            tracing::error!(%err, "cannot close the store");
        }
        if !is_restart {
            self.service.finish_baseline();
            self.service.finish_backups();
        }
        std::mem::forget((stopping, turn, no_new_worktrees));
        Ok(if is_restart { RESTART } else { 0 })
    }
}
