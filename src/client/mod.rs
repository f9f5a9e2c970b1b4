//! A command's way to a workspace: through the daemon if there is one, else by opening the store.

mod outside;
mod restore;

pub use outside::Inside;

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::backup::BackupState;
use crate::baseline::BaselineState;
use crate::baseline::CatchUp;
use crate::error::{Context, Error, Result, causes};
use crate::history::History;
use crate::host::preflight::lock_store;
use crate::location::Location;
use crate::protocol::{self, Answer, Config, Info, Reply, Request};
use crate::recorder::Caller;
use crate::service::{Peer, Service};
use crate::sys::{self, Escaped, Timestamp, Tree, escape, process, quoted};
use crate::wait;

/// A question that only looks is given up once the daemon has been stopped for this long.
const STOPPED_PATIENCE: Duration = Duration::from_secs(5);

causes! {
    pub enum ClientError {
        Unexpected => "the daemon gave an unexpected answer", "run `overlayctl reload --restart` if RewindFS was upgraded";
        Outdated => "the daemon is of an earlier release, which cannot do that", "run `overlayctl reload --restart`";
        StoreErased { store: Escaped, place: String } =>
            "the store at {store} has been erased. Its history is gone, and the mount refuses every change",
            "run `overlayctl mount {place}` to start a new history. In a sandbox, the store may only be hidden: use the RewindFS tools over MCP";
        DaemonDied { point: Escaped, root: String } =>
            "the daemon for {point} has died", "run `overlayctl mount {root}`; no history is lost";
        DaemonStopped { pid: u32 } => "the daemon, pid {pid}, is stopped", "`kill -CONT {pid}` lets it go on";
        Sandboxed => "a sandbox keeps this process from the daemon's socket",
            "use the RewindFS tools over MCP (`overlayctl mcp`), or run the command outside the sandbox";
        ForeignStore { store: Escaped } =>
            "the store at {store} is not this user's to open while nothing is mounted",
            "start its service, or run this command with sudo";
        WorkspaceGone { root: Escaped, quoted: String } =>
            "{root} no longer exists", "run `mkdir {quoted}` and try again with --unseen, or use `overlayctl export`";
        AnothersRestore { uid: u32 } => "a rewind by the user {uid} was interrupted, and root does not finish it", "mount the workspace, which finishes it with that user's rights";
        MountOutOfSight => "the workspace is mounted, but not where this process can see it",
            "run the command outside the container or sandbox";
    }
}

pub struct Client {
    pub workspace: Location,
    /// The real directory. `None` inside if it has been deleted.
    tree: OnceCell<Option<Tree>>,
    /// With no daemon: the open store and its lock.
    local: RefCell<Option<(Service, File)>>,
    /// The protocol level of whoever answered last.
    level: Cell<Option<u8>>,
    /// For `gc --before`, which must work on a full disk: what is about to go need not be indexed.
    pub discard_up_to: Cell<Option<Timestamp>>,
    /// How long to wait for the daemon.
    pub patience: Cell<Option<Duration>>,
}

/// What a request waits for, if it takes long.
fn subject(request: &Request) -> &'static str {
    match request {
        Request::Sync | Request::Checkpoint { .. } => "the daemon to index the latest changes",
        Request::Collect { .. } => "the daemon to drop old history",
        Request::Purge { .. } => "the daemon to write history again",
        Request::Verify { .. } => "the daemon to check the store",
        Request::CatchUp { .. } => "the workspace to be compared with the baseline",
        Request::RunBackup { .. } | Request::DrillBackups => "restic",
        Request::Unmount | Request::Restart => "the daemon to finish its work and end",
        _ => "the daemon to answer",
    }
}

impl Client {
    pub fn open(workspace: Location) -> Result<Self> {
        let format = std::fs::metadata(workspace.layout.file("format"));
        if workspace.mount.is_some()
            && format.is_err_and(|err| err.kind() == io::ErrorKind::NotFound)
        {
            return Err(ClientError::StoreErased {
                store: (&workspace.layout.dir).into(),
                place: quoted(workspace.place()),
            }
            .into());
        }
        workspace.layout.check_format()?;
        Ok(Self {
            workspace,
            tree: OnceCell::new(),
            local: RefCell::new(None),
            level: Cell::new(None),
            discard_up_to: Cell::new(None),
            patience: Cell::new(None),
        })
    }

    /// Whether a daemon serves the workspace.
    pub fn is_served(&self) -> bool {
        self.local.borrow().is_none() && protocol::connect(&self.workspace.layout).is_ok()
    }

    /// Whether the daemon, which may be of an earlier release, knows this request.
    pub fn knows(&self, request: &Request) -> Result<bool> {
        if self.level.get().is_none() {
            self.call(Request::Ping)?;
        }
        Ok(self.level.get() >= Some(request.level()))
    }

    /// Whether the daemon that answered last is of an earlier release.
    pub fn is_outdated(&self) -> bool {
        self.level
            .get()
            .is_some_and(|level| level < protocol::LEVEL)
    }

    pub fn call(&self, request: Request) -> Result<Reply> {
        wait::during(subject(&request), || self.call_unwatched(request))
    }

    fn call_unwatched(&self, request: Request) -> Result<Reply> {
        for attempt in 0.. {
            if self.local.borrow().is_some() {
                break;
            }
            let stream = match protocol::connect(&self.workspace.layout) {
                Ok(stream) => stream,
                Err(err)
                    if matches!(
                        err.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
                    ) && self.patience.get().is_none() =>
                {
                    break;
                }
                // File modes give EACCES. This comes from a seccomp filter.
                Err(err) if err.raw_os_error() == Some(sys::EPERM) => {
                    return Err(ClientError::Sandboxed.into());
                }
                Err(err) => return Err(err).context("cannot reach the daemon's socket"),
            };
            // A worker that dies takes its connections along, but the socket stays, and the next one answers.
            let has_died = |err: &io::Error| {
                matches!(
                    err.kind(),
                    io::ErrorKind::UnexpectedEof
                        | io::ErrorKind::ConnectionReset
                        | io::ErrorKind::BrokenPipe
                )
            };
            match self.exchange(&stream, &request) {
                Err(Error::Io { source, .. })
                    if request.is_repeatable() && attempt < 5 && has_died(&source) => {}
                answer => return answer?.map_err(Error::Refused),
            }
        }
        self.open_locally()?;
        let own = Caller::own();
        let local = self.local.borrow();
        local.as_ref().ok_or(ClientError::Unexpected)?.0.handle(
            Peer {
                pid: own.pid,
                uid: own.uid,
                gid: own.gid,
            },
            request,
        )
    }

    fn exchange(&self, stream: &UnixStream, request: &Request) -> Result<Answer<Reply>> {
        const DOING: &str = "the daemon did not answer";
        let patience = self.patience.get();
        stream
            .set_read_timeout(patience)
            .and_then(|()| stream.set_write_timeout(patience))
            .context(DOING)?;
        protocol::send(stream, request).context(DOING)?;
        if patience.is_none() && request.only_looks() {
            await_answer(stream)?;
        }
        let (level, mut fds) = sys::socket::receive_byte_and_fds(stream).context(DOING)?;
        self.level.set(Some(level));
        if let Some(root) = fds.pop().filter(|_| self.tree.get().is_none()) {
            _ = self.tree.set(Some(
                self.workspace
                    .layout
                    .numbered_tree(Tree::new(root).context(DOING)?, false),
            ));
        }
        protocol::receive(stream).context(DOING)
    }

    fn open_locally(&self) -> Result<()> {
        if self.local.borrow().is_some() {
            return Ok(());
        }
        let Location {
            root,
            layout,
            mount,
        } = &self.workspace;
        if let Some(mount) = mount.as_ref().filter(|mount| mount.is_dead()) {
            return Err(ClientError::DaemonDied {
                point: (&mount.point).into(),
                root: quoted(root),
            }
            .into());
        }
        if !sys::may_write(&layout.dir) {
            return Err(ClientError::ForeignStore {
                store: (&layout.dir).into(),
            }
            .into());
        }
        let lock = lock_store(layout)?;
        let tree =
            sys::found(Tree::open(root)).context(format_args!("cannot open {}", escape(root)))?;
        let tree = tree.map(|tree| layout.numbered_tree(tree, true));
        let config = Config::for_command(&self.workspace)?;
        sys::thread::set_umask(crate::recorder::OWN_UMASK).context("cannot set the umask")?;
        let service = Service::open(
            layout,
            root.clone(),
            tree.clone(),
            config,
            false,
            self.discard_up_to.get(),
        )?;
        _ = self.tree.set(tree);
        self.level.set(Some(protocol::LEVEL));
        *self.local.borrow_mut() = Some((service, lock));
        Ok(())
    }

    /// Lets go of the store, so that a pager or a prompt does not keep a daemon from starting.
    pub fn release(&self) {
        self.local.take();
    }

    pub fn tree(&self) -> Option<&Tree> {
        self.tree.get()?.as_ref()
    }

    pub fn info(&self) -> Result<Info> {
        if let Reply::Info(info) = self.call(Request::Info)? {
            Ok(*info)
        } else {
            Err(ClientError::Unexpected.into())
        }
    }

    pub fn authorize(&self, action: &str) -> Result<()> {
        self.call(Request::Authorize {
            action: action.into(),
        })
        .map(drop)
    }

    /// History, with all that has happened so far.
    pub fn history(&self) -> Result<History> {
        let Reply::Synced(synced) = self.call(Request::Sync)? else {
            return Err(ClientError::Unexpected.into());
        };
        let open = || History::open(&self.workspace.layout, self.tree(), synced);
        // A collection may have replaced the index just now, or something may have deleted it.
        open().or_else(|_| self.call(Request::Sync).and_then(|_| open()))
    }

    /// Has history learn from the baseline what changed unseen. An older daemon keeps none.
    pub fn catch_up(&self, goal: CatchUp, patience: Option<Duration>) -> Result<()> {
        let request = Request::CatchUp { goal, patience };
        if self.knows(&request)? {
            self.call(request).map(drop)
        } else {
            Ok(())
        }
    }

    /// Refuses what a daemon of an earlier release cannot do.
    pub fn call_newer(&self, request: Request) -> Result<Reply> {
        if self.knows(&request)? {
            self.call(request)
        } else {
            Err(ClientError::Outdated.into())
        }
    }

    pub fn copies(&self) -> Result<(BaselineState, Vec<BackupState>)> {
        match self
            .knows(&Request::Copies)?
            .then(|| self.call(Request::Copies))
            .transpose()?
        {
            Some(Reply::Copies(baseline, backups)) => Ok((*baseline, backups)),
            _ => Ok(Default::default()),
        }
    }

    pub fn flush_mappings(&self) {
        wait::during("the kernel to write back shared mappings", || {
            self.workspace
                .mount
                .iter()
                .for_each(sys::mount::Mount::flush_mappings)
        });
    }
}

/// Returns once an answer has come, or fails if the worker has been stopped, as by a debugger or SIGSTOP.
fn await_answer(stream: &UnixStream) -> Result<()> {
    let began = Instant::now();
    while !sys::stream::wait_readable(stream, Some(Duration::from_secs(1))).unwrap_or(true) {
        // The socket is the supervisor's.
        let supervisor = Peer::of(stream).map_or(0, |peer| peer.pid);
        if began.elapsed() >= STOPPED_PATIENCE
            && let Some(worker) = stopped_daemons().find(|stat| stat.parent == supervisor)
        {
            return Err(ClientError::DaemonStopped { pid: worker.id.pid }.into());
        }
    }
    Ok(())
}

pub fn stopped_daemons() -> impl Iterator<Item = process::Stat> {
    process::all()
        .filter_map(process::stat)
        .filter(|stat| stat.name == "overlayd" && ['T', 't'].contains(&stat.state))
}
