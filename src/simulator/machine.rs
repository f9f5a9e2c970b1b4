//! The machine that a scenario runs on: a home with a workspace, made-up processes, and a daemon
//! that is no more than its `Service`. Nothing here runs in the background.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::conversations::Transcripts;
use super::edits::Call;
use super::scenario::{Actor, Background, CHECKOUTS, SKIPPED, Setup};
use super::snapshot::parent;
use crate::agent::CallKind;
use crate::baseline::CatchUp;
use crate::client::{Client, SIMULATED_DAEMON};
use crate::error::{Context, Result};
use crate::host::preflight::lock_store;
use crate::location::Location;
use crate::protocol::{AgentNews, Config, Request};
use crate::recorder::{CallOutcome, Caller, TaskNews, ToolCall};
use crate::service::{Peer, Service};
use crate::store::{Identity, Layout, Run};
use crate::sys::clock::SECOND;
use crate::sys::process::RunTag;
use crate::sys::simulated::{self, SimulatedProcess};
use crate::sys::{self, Access, Dir, RelPath, RootDir, Timestamp};

/// Above any pid that the kernel gives out.
const SHELL: u32 = 10_000_000;
const FIRST_AGENT: u32 = SHELL + 1;
pub const AGENTS: [&str; 3] = ["claude", "codex", "claude"];

/// The agent that `overlayctl run` has started.
pub const RUN_AGENT: usize = 1;
const RUN_AGENT_PID: u32 = FIRST_AGENT + RUN_AGENT as u32;

pub fn run_tag() -> RunTag {
    RunTag::of(RUN_AGENT_PID).expect("that agent wears a tag")
}

pub struct Machine {
    pub root: PathBuf,
    layout: Layout,
    setup: Setup,
    /// With the store's lock.
    daemon: Option<Rc<(Service, File)>>,
    last_pid: u32,
    _scratch: tempfile::TempDir,
}

/// A command that has started. A tool call also has the id that its hooks gave it.
pub struct Running {
    pid: u32,
    call: Option<(u32, String)>,
}

fn simulate<T>(work: impl FnOnce(&mut simulated::Machine) -> T) -> T {
    simulated::with(work).expect("this thread has a simulated machine")
}

pub fn rel(path: &str) -> RelPath {
    RelPath::from_path(path.as_ref()).expect("a scenario's paths are plain")
}

fn peer(pid: u32) -> Peer {
    let Caller { uid, gid, .. } = Caller::own();
    Peer { pid, uid, gid }
}

fn call_captured(service: &Service, pid: u32, path: &str, call: Call<'_>) -> io::Result<()> {
    let (capture, path) = (
        service.by_path.capture(Caller {
            pid,
            ..Caller::own()
        }),
        &rel(path),
    );
    match call {
        Call::Make(new) => capture.make(path, new).map(drop),
        Call::Alter(change) => capture.alter(path, change).map(drop),
        Call::Remove { is_dir } => capture.remove(path, is_dir),
        Call::RenameTo(to) => capture.rename(path, &rel(to), 0),
        Call::LinkAs(to) => capture.link(path, &rel(to)).map(drop),
    }
}

fn call_bare(root: &Path, path: &str, call: Call<'_>) -> io::Result<()> {
    let (dir, name) = (Dir::open_path(&root.join(parent(path)))?, rel(path));
    let (dir, name) = (Dir::of(&dir), name.name());
    match call {
        Call::Make(new) => dir.make(name, new).map(drop),
        Call::Alter(change) => {
            let access = change
                .destroys()
                .map_or(Access::Read, |_| Access::ReadWrite);
            change.apply(&dir.open(name, access)?).map(drop)
        }
        Call::Remove { is_dir } => dir.remove(name, is_dir),
        Call::RenameTo(to) => fs::rename(root.join(path), root.join(to)),
        Call::LinkAs(to) => fs::hard_link(root.join(path), root.join(to)),
    }
}

impl Machine {
    /// The workspace is empty, and has no store yet.
    pub fn new(setup: Setup) -> io::Result<Self> {
        let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let home = scratch.path().canonicalize()?.join("home");
        let root = home.join("work");
        sys::thread::set_umask(0o022)?;
        fs::create_dir_all(&root)?;
        simulated::install(Some(simulated::Machine::new(home)?));
        let mut machine = Self {
            layout: Location::usual_store(&root),
            root,
            setup,
            daemon: None,
            last_pid: SHELL - 1,
            _scratch: scratch,
        };
        machine.spawn("bash", 0, "");
        for (name, dir) in AGENTS.into_iter().zip(CHECKOUTS) {
            machine.spawn(name, SHELL, dir);
        }
        machine.write_settings(false)?;
        Ok(machine)
    }

    fn add_process(&self, pid: u32, name: &str, parent: u32, dir: &str) {
        simulate(|machine| {
            let above = machine.processes.get(&parent);
            let process = SimulatedProcess {
                name: name.into(),
                parent,
                started: (machine.uptime / (SECOND / 100)) as u64,
                directory: self.root.join(dir),
                run: (pid == RUN_AGENT_PID)
                    .then_some(1)
                    .or(above.and_then(|it| it.run)),
                job: above.and_then(|it| it.job),
            };
            machine.processes.insert(pid, process)
        });
    }

    fn spawn(&mut self, name: &str, parent: u32, dir: &str) -> u32 {
        self.last_pid += 1;
        self.add_process(self.last_pid, name, parent, dir);
        self.last_pid
    }

    /// Makes this process a command that the user has typed in `dir`. Returns that directory.
    pub fn stand_in(&self, dir: &str) -> PathBuf {
        self.add_process(std::process::id(), "overlayctl", SHELL, dir);
        self.root.join(dir)
    }

    pub fn wait(&self, nanos: i64) {
        simulate(|machine| machine.wait(nanos));
    }

    /// Lets the time between two things pass.
    pub fn pause(&self) {
        self.wait(SECOND / 10);
    }

    /// A command's way to the workspace at `root`.
    pub fn client_of(root: &Path) -> Result<Client> {
        let client = Client::open(Location {
            root: root.into(),
            layout: Location::usual_store(root),
            mount: None,
        })?;
        client.call(Request::Sync).map(|_| client)
    }

    /// Runs commands on another workspace, which this one's daemon must not answer.
    pub fn elsewhere<T>(&self, work: impl FnOnce() -> T) -> T {
        SIMULATED_DAEMON.set(None);
        let done = work();
        SIMULATED_DAEMON.set(self.daemon.clone());
        done
    }

    pub fn step_clock(&self, nanos: i64) {
        simulate(|machine| machine.step_clock(nanos));
    }

    /// A full disk is below its floor.
    pub fn set_disk_full(&self, is_full: bool) -> Result<()> {
        let usual = simulated::Machine::DISK_BYTES / 2;
        simulate(|machine| machine.free_bytes = if is_full { 1 << 20 } else { usual });
        // The daemon looks at the disk only after many megabytes, or when it is given settings.
        self.reload()
    }

    pub fn set_quota_full(&self, is_full: bool) -> Result<()> {
        // The least quota is more than a scenario saves, so a file in the store takes it up.
        let ballast = vec![1; if is_full { (4 << 20) - (300 << 10) } else { 0 }];
        fs::write(self.layout.file("ballast"), ballast)
            .and_then(|()| self.write_settings(is_full))
            .context("cannot change the quota")?;
        self.reload()
    }

    fn write_settings(&self, is_quota_full: bool) -> io::Result<()> {
        let Setup {
            baseline,
            by_repository,
        } = self.setup;
        let scope = if by_repository {
            "repository"
        } else {
            "workspace"
        };
        let quota = if is_quota_full { "4M" } else { "1G" };
        let dir = crate::policy::config_dir();
        fs::create_dir_all(&dir)?;
        let settings = format!(
            "baseline = {baseline}\nscope = '{scope}'\nquota = '{quota}'\nrules.skip = ['/{SKIPPED}']\n"
        );
        fs::write(dir.join("config.toml"), settings)
    }

    fn config(&self) -> Result<Config> {
        Config::of(&Location {
            root: self.root.clone(),
            layout: self.layout.clone(),
            mount: None,
        })
    }

    fn reload(&self) -> Result<()> {
        self.tell(SHELL, Request::Reload(self.config()?))
    }

    /// With no daemon, nobody hears it.
    fn tell(&self, pid: u32, request: Request) -> Result<()> {
        match self.daemon.as_deref() {
            Some((service, _)) => service.handle(peer(pid), request).map(drop),
            None => Ok(()),
        }
    }

    pub fn is_mounted(&self) -> bool {
        self.daemon.is_some()
    }

    /// The id of the step that the daemon began last.
    pub fn last_step(&self) -> Option<String> {
        let (service, _) = self.daemon.as_deref()?;
        Some(service.recorder.actors.last_step().to_string())
    }

    pub fn mount(&mut self) -> Result<()> {
        const DOING: &str = "cannot mount";
        if self.is_mounted() {
            return Ok(());
        }
        let (layout, config) = (&self.layout, self.config()?);
        let tree = RootDir::open(&self.root).context(DOING)?;
        layout.create()?;
        let lock = lock_store(layout)?;
        let identity = Identity::of(&self.root, &tree).context(DOING)?;
        layout.set_identity(&identity).context(DOING)?;
        config.remember(layout)?;
        let tree = Some(layout.numbered_tree(tree, true));
        let service = Service::open(layout, self.root.clone(), tree, config, true, None)?;
        service.begin_capture()?;
        self.daemon = Some(Rc::new((service, lock)));
        SIMULATED_DAEMON.set(self.daemon.clone());
        // The baseline's thread begins with that.
        let (goal, patience) = (CatchUp::Rechecked, None);
        self.tell(SHELL, Request::CatchUp { goal, patience })
    }

    pub fn unmount(&mut self) -> Result<()> {
        if let Some((service, _)) = self.daemon.as_deref() {
            let at = Timestamp::now();
            sys::clock::wait_for_file_clock(at);
            service.end_capture(at)?;
            service.finish_baseline();
        }
        self.crash();
        Ok(())
    }

    /// What the daemon had only in memory is lost.
    pub fn crash(&mut self) {
        SIMULATED_DAEMON.set(None);
        self.daemon = None;
    }

    /// Does what the daemon does as soon as no request is waiting.
    pub fn write_outcomes(&self) {
        if let Some((service, _)) = self.daemon.as_deref() {
            service.recorder.store.journal.write_outcomes();
        }
    }

    /// Does what the daemon's threads do in a lull.
    pub fn idle(&self) -> Result<()> {
        let (goal, patience) = (CatchUp::Complete, None);
        self.tell(SHELL, Request::Sync)?;
        self.tell(SHELL, Request::CatchUp { goal, patience })
    }

    pub fn begin_run(&mut self) -> Result<()> {
        let (launcher, actor) = (
            self.spawn("overlayctl", SHELL, ""),
            AGENTS[RUN_AGENT].into(),
        );
        self.tell(
            launcher,
            Request::BeginRun(Run {
                mark: run_tag(),
                actor,
                guard: None,
                is_confined: false,
                directories: Vec::new(),
            }),
        )
    }

    fn hook(&mut self, agent: usize) -> u32 {
        self.spawn("hook", FIRST_AGENT + agent as u32, "")
    }

    pub fn prompt(&mut self, agent: usize, prompt: String) -> Result<()> {
        let (hook, conversation) = (self.hook(agent), agent.to_string());
        let turn =
            Transcripts::beside(&self.root).add(AGENTS[agent], &conversation, &self.root, &prompt);
        self.tell(
            hook,
            Request::Prompt {
                conversation,
                prompt,
            },
        )?;
        self.tell(
            hook,
            Request::Conversation(crate::store::Conversation::Turn(turn)),
        )
    }

    /// `command` is what the log will call its step.
    pub fn start(&mut self, actor: Actor, command: &str) -> Result<Running> {
        let Actor::Agent(agent) = actor else {
            let pid = self.spawn(command, SHELL, "");
            return Ok(Running { pid, call: None });
        };
        self.start_call((agent, None), command, CallKind::Shell)
    }

    fn start_call(
        &mut self,
        (agent, subagent): (usize, Option<String>),
        command: &str,
        kind: CallKind,
    ) -> Result<Running> {
        let hook = self.hook(agent);
        let call = ToolCall {
            agent: AGENTS[agent].into(),
            conversation: agent.to_string(),
            subagent,
            turn: String::new(),
            id: command.into(),
            command: command.into(),
            kind,
        };
        self.tell(hook, Request::Agent(AgentNews::BeginCall(call)))?;
        Ok(Running {
            pid: self.spawn(command, FIRST_AGENT + agent as u32, CHECKOUTS[agent]),
            call: Some((hook, command.into())),
        })
    }

    fn end_with(&self, running: Running, outcome: CallOutcome) -> Result<()> {
        running.call.map_or(Ok(()), |(hook, id)| {
            self.tell(hook, Request::Agent(AgentNews::EndCall { id, outcome }))
        })
    }

    pub fn end(&self, running: Running) -> Result<()> {
        self.end_with(running, CallOutcome::Done)
    }

    /// Returns the pid of its process, which is also the agent's id for it.
    pub fn launch(&mut self, agent: usize, what: Background, command: &str) -> Result<u32> {
        let kind = match what {
            Background::Subagent => CallKind::StartsAgent,
            Background::Job => CallKind::Shell,
        };
        let running = self.start_call((agent, None), command, kind)?;
        let pid = running.pid;
        simulate(|machine| machine.processes.get_mut(&pid).map(|it| it.parent = 0));
        self.end_with(running, CallOutcome::Started(pid.to_string()))?;
        Ok(pid)
    }

    /// Starts a command of what `launch` has returned.
    pub fn start_in(
        &mut self,
        agent: usize,
        (what, pid): (Background, u32),
        command: &str,
    ) -> Result<Running> {
        if what == Background::Subagent {
            return self.start_call((agent, Some(pid.to_string())), command, CallKind::Shell);
        }
        let pid = self.spawn(command, pid, CHECKOUTS[agent]);
        Ok(Running { pid, call: None })
    }

    pub fn notify(&mut self, agent: usize, launched: u32) -> Result<()> {
        let (hook, conversation) = (self.hook(agent), agent.to_string());
        let news = TaskNews::Notice {
            task: Some(launched.to_string()),
            call: None,
            turn: String::new(),
        };
        self.tell(hook, Request::Agent(AgentNews::Task { conversation, news }))
    }

    /// Makes a system call through the recorder, or with no daemon or no `caller`, on the bare directory.
    pub fn call(&self, caller: Option<&Running>, path: &str, call: Call<'_>) -> io::Result<()> {
        match self.daemon.as_deref().zip(caller) {
            Some(((service, _), running)) => call_captured(service, running.pid, path, call),
            None => call_bare(&self.root, path, call),
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.crash();
        simulated::install(None);
    }
}
