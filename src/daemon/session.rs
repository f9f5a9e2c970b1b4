//! A command's way to a workspace: through the daemon if there is one, else by opening the store.

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::pending::{self, Job, Pending};
use super::preflight::lock_store;
use super::protocol::{self, Answer, Begun, Info, Reply, Request};
use super::service::{Peer, Service};
use super::{Config, Workspace};
use crate::error::{Context, Error, Result};
use crate::history::History;
use crate::overlay::Caller;
use crate::rewind::{self, Captured, Direct, Outcome, Plan, Site};
use crate::store::StepId;
use crate::sys::mount::Mount;
use crate::sys::{self, Dir, Timestamp, Tree, escape};

/// Whatever else belongs to the step of a rewind.
pub type Also<'a> = &'a mut dyn FnMut(&mut Outcome) -> Result<()>;

pub struct Session {
    pub workspace: Workspace,
    /// The real directory. `None` inside if it has been deleted.
    tree: OnceCell<Option<Tree>>,
    /// With no daemon: the open store and its lock.
    local: RefCell<Option<(Service, File)>>,
    /// For `gc --before`, which must work on a full disk: what is about to go need not be indexed.
    pub discard_up_to: Option<Timestamp>,
    /// How long to wait for the daemon.
    pub patience: Option<Duration>,
}

/// Has the kernel write back the pages of shared mappings, which no other call waits for.
pub fn flush_mappings(mount: &Mount) {
    // This starts the writeback of all files, also those of processes that are out of sight.
    _ = File::open(&mount.point).map(nix::unistd::syncfs);
    for path in sys::process::shared_mappings(mount.device).into_values() {
        _ = File::open(path).and_then(|file| file.sync_data());
    }
}

pub fn unexpected() -> Error {
    Error::refused("the daemon gave an unexpected answer", "run `overlayctl reload --restart` if RewindFS was upgraded")
}

impl Session {
    pub fn open(workspace: Workspace) -> Result<Self> {
        if workspace.mount.is_some()
            && std::fs::metadata(workspace.layout.file("format"))
                .is_err_and(|err| err.kind() == io::ErrorKind::NotFound)
        {
            let cause = format!(
                "the store at {} has been erased. Its history is gone, and the mount refuses every change",
                escape(&workspace.layout.dir)
            );
            return Err(Error::refused(
                cause,
                format!("run `overlayctl mount '{}'` to start a new history", escape(workspace.place())),
            ));
        }
        workspace.layout.check_format()?;
        Ok(Self { workspace, tree: OnceCell::new(), local: RefCell::new(None), discard_up_to: None, patience: None })
    }

    /// Whether a daemon serves the workspace.
    pub fn is_served(&self) -> bool {
        self.local.borrow().is_none() && protocol::connect(&self.workspace.layout).is_ok()
    }

    pub fn call(&self, request: Request) -> Result<Reply> {
        // A worker that dies takes its connections along, but the socket stays, and the next one answers.
        let repeatable = !matches!(
            request,
            Request::BeginRewind(_)
                | Request::Unmount
                | Request::Restart
                | Request::Checkpoint { .. }
                | Request::SaveOutside { .. }
        );
        for attempt in 0.. {
            if self.local.borrow().is_some() {
                break;
            }
            let stream = match protocol::connect(&self.workspace.layout) {
                Ok(stream) => stream,
                Err(err)
                    if matches!(err.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
                        && self.patience.is_none() =>
                {
                    break;
                }
                Err(err) => return Err(err).context("cannot reach the daemon's socket"),
            };
            match self.exchange(&stream, &request) {
                Err(err)
                    if repeatable
                        && attempt < 5
                        && matches!(
                            err.kind(),
                            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe
                        ) => {}
                answer => return answer.context("the daemon did not answer")?.map_err(Error::Refused),
            }
        }
        self.open_locally()?;
        let own = Caller::own();
        self.local
            .borrow()
            .as_ref()
            .ok_or_else(unexpected)?
            .0
            .handle(Peer { pid: own.pid, uid: own.uid, gid: own.gid }, request)
    }

    fn exchange(&self, stream: &UnixStream, request: &Request) -> io::Result<Answer<Reply>> {
        stream.set_read_timeout(self.patience).and_then(|()| stream.set_write_timeout(self.patience))?;
        protocol::send(stream, request)?;
        if let Some(root) = sys::socket::receive_fds(stream)?.pop() {
            _ = self.tree.set(Some(Tree::new(root)?));
        }
        protocol::receive(stream)
    }

    fn open_locally(&self) -> Result<()> {
        if self.local.borrow().is_some() {
            return Ok(());
        }
        let Workspace { root, layout, mount } = &self.workspace;
        if let Some(mount) = mount.as_ref().filter(|mount| mount.is_dead()) {
            let hint = format!("run `overlayctl mount '{}'`; no history is lost", escape(root));
            return Err(Error::refused(format!("the daemon for {} has died", escape(&mount.point)), hint));
        }
        if nix::unistd::access(&layout.dir, nix::unistd::AccessFlags::W_OK).is_err() {
            return Err(Error::refused(
                format!("the store at {} is not this user's to open while nothing is mounted", escape(&layout.dir)),
                "start its service, or run this command with sudo",
            ));
        }
        let lock = lock_store(layout)?;
        let tree = sys::found(Tree::open(root)).context(format_args!("cannot open {}", escape(root)))?;
        let config = Config::of(&self.workspace)?.with_options_of(&Config::last_used(layout));
        sys::thread::set_umask(crate::overlay::OWN_UMASK).context("cannot set the umask")?;
        let (service, _) = Service::open(layout, root.clone(), tree.clone(), config, false, self.discard_up_to)?;
        _ = self.tree.set(tree);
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
        if let Reply::Info(info) = self.call(Request::Info)? { Ok(*info) } else { Err(unexpected()) }
    }

    pub fn authorize(&self, action: &str) -> Result<()> {
        self.call(Request::Authorize { action: action.into() }).map(drop)
    }

    /// History, with all that has happened so far.
    pub fn history(&self) -> Result<History> {
        let Reply::Synced(synced) = self.call(Request::Sync)? else { return Err(unexpected()) };
        let open = || History::open(&self.workspace.layout, self.tree(), synced);
        // A collection may have replaced the index just now, or something may have deleted it.
        open().or_else(|_| self.call(Request::Sync).and_then(|_| open()))
    }

    pub fn flush_mappings(&self) {
        self.workspace.mount.iter().for_each(flush_mappings);
    }

    /// Keeps other rewinds out until the result is dropped, and finishes one that was interrupted.
    pub fn rewind_turn(&self) -> Result<File> {
        // The store's lock comes before the rewind's, as it does for a daemon.
        self.call(Request::Ping)?;
        let turn = pending::lock(&self.workspace.layout)?;
        if Pending::exists(&self.workspace.layout)
            && self.tree().is_some()
            && let Reply::Rewind(Some(begun)) = self.call(Request::ResumeRewind)?
        {
            let (_, outcome) = self.apply(&begun, None, &|_, _| (), &mut |_| Ok(()))?;
            tracing::warn!(step = %begun.step, paths_left = outcome.left.len(), "finished a rewind that was interrupted");
        }
        Ok(turn)
    }

    pub fn finish_pending(&self) -> Result<()> {
        if Pending::exists(&self.workspace.layout) { self.rewind_turn().map(drop) } else { Ok(()) }
    }

    /// Carries out a job. The caller has the `rewind_turn`.
    pub fn rewind(
        &self,
        job: Job,
        plan: Option<(History, Plan)>,
        progress: &dyn Fn(usize, usize),
        also: Also<'_>,
    ) -> Result<(StepId, Outcome)> {
        if self.tree().is_none() {
            let root = escape(&self.workspace.root);
            return Err(Error::refused(
                format!("{root} no longer exists"),
                format!("run `mkdir '{root}'` and try again, or use `overlayctl export`"),
            ));
        }
        let Reply::Rewind(Some(begun)) = self.call(Request::BeginRewind(job))? else { return Err(unexpected()) };
        self.apply(&begun, plan, progress, also)
    }

    fn apply(
        &self,
        begun: &Begun,
        plan: Option<(History, Plan)>,
        progress: &dyn Fn(usize, usize),
        also: Also<'_>,
    ) -> Result<(StepId, Outcome)> {
        let layout = &self.workspace.layout;
        let stage = (begun.may_stage && nix::unistd::access(&layout.dir, nix::unistd::AccessFlags::W_OK).is_ok())
            .then_some(layout);
        let history = || self.history();
        let carry_out = |surface: &mut dyn rewind::Surface| {
            rewind::carry_out(&begun.job.goal, Site { history: &history, surface, stage, progress }, plan)
        };
        let overlay = self.local.borrow().as_ref().map(|(service, _)| service.overlay.clone());
        let outcome = match (overlay, &self.workspace.mount) {
            (Some(overlay), _) => carry_out(&mut Captured(&overlay)),
            (None, mount) => self.open_mount(mount.as_ref()).and_then(|tree| carry_out(&mut Direct::new(&tree))),
        };
        let outcome = outcome.and_then(|mut outcome| also(&mut outcome).map(|()| outcome));
        // If the mount went away, the goal stays, for whoever opens the store next.
        if !outcome.as_ref().is_err_and(|err| matches!(err.errno(), Some(libc::ENOTCONN | libc::ECONNABORTED))) {
            self.call(Request::EndRewind)?;
        }
        Ok((begun.step, outcome?))
    }

    /// The tree as programs see it. A change to anything else would not be captured.
    fn open_mount(&self, mount: Option<&Mount>) -> Result<Tree> {
        use std::os::unix::fs::MetadataExt;
        let out_of_sight = || {
            Error::refused(
                "the workspace is mounted, but not where this process can see it",
                "run the command outside the container or sandbox",
            )
        };
        let mount = mount.ok_or_else(out_of_sight)?;
        let tree = Tree::open(&mount.point)
            .or_else(|_| Dir::open_path(&mount.point).and_then(Tree::new))
            .context("cannot open the mount")?;
        if tree.root().metadata().context("cannot open the mount")?.dev() == mount.device {
            Ok(tree)
        } else {
            Err(out_of_sight())
        }
    }
}
