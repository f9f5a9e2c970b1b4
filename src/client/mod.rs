//! A command's way to a workspace: through the daemon if there is one, else by opening the store.

mod connection;
mod error;
mod outside;
mod restore;
mod upgrade;

pub use connection::{ControlSocket, stopped_daemons};
pub use error::ClientError;
pub use outside::Inside;

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use self::connection::{Response, has_ended};
use crate::backup::BackupState;
use crate::baseline::{BaselineState, CatchUp};
use crate::error::{Context, Error, Result};
use crate::history::History;
use crate::host::preflight::lock_store;
use crate::location::Location;
use crate::protocol::{self, Config, Info, Opening, Reply, Request};
use crate::service::{Peer, RequestError, Service};
use crate::sys::{self, RootDir, Timestamp, escape, quoted};
use crate::wait;

#[cfg(test)]
thread_local! {
    /// The simulator's running service and its lock. It answers this thread's commands as a daemon would.
    pub static SIMULATED_DAEMON: RefCell<Option<Rc<(Service, File)>>> = const { RefCell::new(None) };
}

pub struct Client {
    pub workspace: Location,
    /// The real directory. `None` inside if it has been deleted.
    tree: OnceCell<Option<RootDir>>,
    /// With no daemon: the open store and its lock.
    local: RefCell<Option<Rc<(Service, File)>>>,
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
        Request::RunBackup { .. } | Request::CheckBackups | Request::DrillBackups => "restic",
        _ => "the daemon to answer",
    }
}

impl Client {
    pub fn open(workspace: Location) -> Result<Self> {
        let format = std::fs::metadata(workspace.layout.file("format"));
        if workspace.mount.is_some()
            && format.is_err_and(|err| err.kind() == io::ErrorKind::NotFound)
        {
            let (store, place) = ((&workspace.layout.dir).into(), quoted(workspace.place()));
            return Err(ClientError::StoreErased { store, place }.into());
        }
        workspace.layout.check_format()?;
        Ok(Self {
            workspace,
            tree: OnceCell::new(),
            local: RefCell::new(None),
            discard_up_to: Cell::new(None),
            patience: Cell::new(None),
        })
    }

    /// Whether a daemon serves the workspace.
    pub fn is_served(&self) -> bool {
        self.local.borrow().is_none() && protocol::connect(&self.workspace.layout).is_ok()
    }

    pub fn call(&self, request: Request) -> Result<Reply> {
        wait::during(subject(&request), || self.call_unwatched(request))
    }

    fn call_unwatched(&self, request: Request) -> Result<Reply> {
        let (mut deaths, mut has_replaced) = (0, false);
        while let Some(connection) = self.connect()? {
            match connection.ask(&request) {
                Ok(Response::Answered(answer, root)) => {
                    if let Some(root) = root.filter(|_| self.tree.get().is_none()) {
                        let root = RootDir::new(root).context("cannot open the workspace")?;
                        let root = self.workspace.layout.numbered_tree(root, false);
                        _ = self.tree.set(Some(root));
                    }
                    return answer.map_err(Error::Refused);
                }
                Ok(Response::OtherBuild) => {
                    if std::mem::replace(&mut has_replaced, true) {
                        return Err(upgrade::left_to_user(&self.workspace));
                    }
                    let (supervisor, patience) = (connection.supervisor(), self.patience.get());
                    upgrade::replace_worker(&self.workspace, supervisor, patience)?;
                }
                Err(Error::Io { source, .. })
                    if request.is_repeatable() && deaths < 5 && has_ended(&source) =>
                {
                    deaths += 1
                }
                Err(err) => return Err(err),
            }
        }
        let local = self.open_locally()?;
        let (pid, uid, gid) = (std::process::id(), sys::uid(), sys::gid());
        local.0.handle(Peer { pid, uid, gid }, request)
    }

    /// `None` if this process has the store open, or no daemon has.
    fn connect(&self) -> Result<Option<ControlSocket>> {
        if self.local.borrow().is_some() {
            return Ok(None);
        }
        ControlSocket::open(&self.workspace.layout, self.patience.get())
    }

    /// Has the worker, of whatever build, unmount or restart. Returns once it has ended.
    pub fn end_worker(&self, opening: Opening<()>) -> Result<()> {
        let so = "there is no daemon";
        let connection = self.connect()?.ok_or(RequestError::NotMounted { so })?;
        wait::during("the daemon to finish its work and end", || {
            connection.end(opening)
        })
    }

    fn open_locally(&self) -> Result<Rc<(Service, File)>> {
        if let Some(local) = &*self.local.borrow() {
            return Ok(local.clone());
        }
        #[cfg(test)]
        if let Some(daemon) = SIMULATED_DAEMON.with_borrow(Clone::clone) {
            _ = self.tree.set(Some(daemon.0.recorder.tree.clone()));
            return Ok(self.local.borrow_mut().insert(daemon).clone());
        }
        let (root, layout) = (&self.workspace.root, &self.workspace.layout);
        if let Some(mount) = self.workspace.mount.as_ref().filter(|it| it.is_dead()) {
            let (point, root) = ((&mount.point).into(), quoted(root));
            return Err(ClientError::DaemonDied { point, root }.into());
        }
        if !sys::may_write(&layout.dir) {
            let store = (&layout.dir).into();
            return Err(ClientError::ForeignStore { store }.into());
        }
        let lock = lock_store(layout)?;
        let tree = sys::found(RootDir::open(root))
            .context(format_args!("cannot open {}", escape(root)))?;
        let tree = tree.map(|tree| layout.numbered_tree(tree, true));
        let config = Config::for_command(&self.workspace)?;
        sys::thread::set_umask(crate::recorder::OWN_UMASK).context("cannot set the umask")?;
        let discard = self.discard_up_to.get();
        let service = Service::open(layout, root.clone(), tree.clone(), config, false, discard)?;
        _ = self.tree.set(tree);
        let local = Rc::new((service, lock));
        Ok(self.local.borrow_mut().insert(local).clone())
    }

    /// Lets go of the store, so that a pager or a prompt does not keep a daemon from starting.
    pub fn release(&self) {
        self.local.take();
    }

    pub fn tree(&self) -> Option<&RootDir> {
        self.tree.get()?.as_ref()
    }

    pub fn info(&self) -> Result<Info> {
        match self.call(Request::Info)? {
            Reply::Info(info) => Ok(*info),
            _ => Err(ClientError::Unexpected.into()),
        }
    }

    pub fn authorize(&self, action: &str) -> Result<()> {
        let action = action.into();
        self.call(Request::Authorize { action }).map(drop)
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

    /// Has history learn from the baseline what changed unseen.
    pub fn catch_up(&self, goal: CatchUp, patience: Option<Duration>) -> Result<()> {
        self.call(Request::CatchUp { goal, patience }).map(drop)
    }

    pub fn copies(&self) -> Result<(BaselineState, Vec<BackupState>)> {
        match self.call(Request::Copies)? {
            Reply::Copies(baseline, backups) => Ok((*baseline, backups)),
            _ => Err(ClientError::Unexpected.into()),
        }
    }

    pub fn flush_mappings(&self) {
        if let Some(mount) = &self.workspace.mount {
            let what = "the kernel to write back shared mappings";
            wait::during(what, || mount.flush_mappings());
        }
    }
}
