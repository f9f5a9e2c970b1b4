//! Answers requests. A daemon runs this behind its socket; with nothing mounted, a command runs it itself.

mod copies;
mod error;
mod restore;

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

pub use error::RequestError;

use crate::backup::Backups;
use crate::backup::Launcher;
use crate::baseline::BaselineWriter;
use crate::error::{Context, Result};
use crate::history::when;
use crate::host::exposure::Views;
use crate::host::{own_program, program};
use crate::overlay::Overlay;
use crate::policy::{Action, Settings};
use crate::protocol::{Config, Hits, Info, Reply, Request, RestoreIntent, store_policy};
use crate::recorder::{self, Locator, PathInodes, Recorder};
use crate::store::{EntryKind, Event, Layout, Seq, Store, StoreError};
use crate::sys::process::{self, ProcessId};
pub use crate::sys::socket::Peer;
use crate::sys::thread::User;
use crate::sys::{RelPath, RootDir, Timestamp, escape};

const WRITING: &str = "cannot write the journal";

pub struct Service {
    pub recorder: Arc<Recorder>,
    /// The mount, which the daemon sets before it serves it.
    pub overlay: Option<Arc<Overlay>>,
    pub by_path: Arc<PathInodes>,
    pub root: PathBuf,
    baseline: Arc<BaselineWriter>,
    backups: Arc<Backups>,
    is_mounted: bool,
    config: Mutex<(Config, Settings)>,
    /// Held while the file of rule hits is updated.
    counting: Mutex<()>,
}

impl Service {
    /// The caller holds the store's lock. Without `tree`, the workspace has been deleted.
    pub fn open(
        layout: &Layout,
        root: PathBuf,
        tree: Option<RootDir>,
        config: Config,
        is_mounted: bool,
        discard_up_to: Option<Timestamp>,
    ) -> Result<Self> {
        let settings = config.settings()?;
        let rules = Arc::new(settings.path_rules()?);
        layout
            .lock_file("rewind.lock")
            .context("cannot write to the store")?;
        let store = Arc::new(Store::open(
            layout,
            tree.as_ref(),
            store_policy(&settings, &rules, layout)?,
            discard_up_to,
        )?);
        let has_tree = tree.is_some();
        // Nothing is changed in a deleted workspace, so any directory will do.
        let tree = tree
            .map_or_else(|| RootDir::open(&layout.journal()), Ok)
            .context("cannot open the store")?;
        let recorder = Arc::new(Recorder::new(tree, store)?);
        recorder.configure(rules, settings.agents.brake);
        if let Some(pending) = RestoreIntent::load(layout) {
            recorder
                .actors
                .set_rewinder(Some((pending.applier, pending.step)));
            recorder.restore.switch(true);
            recorder.store.pin(true);
        }
        let baseline = Arc::new(BaselineWriter::new(
            recorder.clone(),
            has_tree,
            is_mounted,
            settings.baseline != Some(false),
        ));
        let launcher: Launcher = if is_mounted {
            || own_program("backup")
        } else {
            installed_backup_helper
        };
        Ok(Self {
            backups: Backups::load(recorder.store.clone(), baseline.clone(), launcher),
            baseline,
            overlay: None,
            by_path: PathInodes::new(recorder.clone()).into(),
            recorder,
            root,
            is_mounted,
            config: Mutex::new((config, settings)),
            counting: Mutex::new(()),
        })
    }

    pub fn bypassed(&self) -> Vec<RelPath> {
        self.config
            .lock()
            .1
            .patterns(Action::Bypass)
            .filter_map(crate::policy::literal_path)
            .collect()
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.recorder.store
    }

    /// Changes go through the mount's own tables, if there is one.
    pub fn locator(&self) -> Locator<'_> {
        (self.overlay.as_ref()).map_or(self.by_path.locator(), |overlay| overlay.files.locator())
    }

    fn is_watched(&self) -> bool {
        (self.overlay.iter()).any(|overlay| overlay.files.is_watched(crate::sys::Ino::ROOT))
    }

    fn uncache_guarded(&self) {
        if let Some(overlay) = &self.overlay {
            overlay.guard().uncache_guarded();
        }
    }

    pub fn begin_capture(&self) -> Result<()> {
        self.note_skips()?;
        self.store().open_session()
    }

    /// `at` is when changes could first go unseen.
    pub fn end_capture(&self, at: Timestamp) -> Result<()> {
        self.recorder.coverage.gaps.record_unsaved();
        self.count_hits();
        self.store().close_session(at)
    }

    /// Call after `end_capture`, unless another worker goes on at once.
    pub fn finish_baseline(&self) {
        self.baseline.finish(copies::LAST_PATIENCE);
    }

    /// History must know which paths were skipped when, or it would take them for unchanged.
    fn note_skips(&self) -> Result<()> {
        let patterns = self.recorder.coverage.rules().patterns(Action::Skip);
        let last = self
            .store()
            .read(|index| index.last_of_kind(EntryKind::Skips, Seq::END))?
            .map_or(
                Event::Skips {
                    patterns: Vec::new(),
                },
                |entry| entry.event,
            );
        let now = Event::Skips { patterns };
        if last == now {
            Ok(())
        } else {
            self.store()
                .note(&[now])
                .context(WRITING)
                .and_then(|_| self.store().drain())
        }
    }

    /// Refuses, and logs, what only the user may ask for.
    pub fn authorize(&self, peer: Peer, action: &str) -> Result<()> {
        let Some(agent) = self.recorder.actors.agent_of(peer.pid) else {
            return Ok(());
        };
        if self.is_mounted {
            recorder::permit::log_refused_request(self.locator(), peer.pid, action);
        }
        Err(RequestError::OnlyTheUser {
            agent: (&agent.name).into(),
            action: action.into(),
        }
        .into())
    }

    fn unpinned(&self) -> Result<()> {
        if RestoreIntent::exists(&self.store().layout) {
            Err(StoreError::RestoreInProgress.into())
        } else {
            Ok(())
        }
    }

    fn mounted(&self, so: &'static str) -> Result<()> {
        if self.is_mounted {
            Ok(())
        } else {
            Err(RequestError::NotMounted { so }.into())
        }
    }

    pub fn handle(&self, peer: Peer, request: Request) -> Result<Reply> {
        let (recorder, store) = (&*self.recorder, self.store());
        match request {
            Request::Ping => _ = self.is_watched(),
            Request::Sync => {
                let synced = Timestamp::now();
                if recorder.actors.is_rewinder(peer.pid) {
                    recorder.restore.forget_newer();
                }
                recorder.coverage.gaps.record_unsaved();
                self.locator().inodes.record_unseen().context(WRITING)?;
                return store.drain().map(|()| Reply::Synced(synced));
            }
            Request::Info => return Ok(Reply::Info(self.info(peer).into())),
            Request::Checkpoint { name } => return self.checkpoint(peer, name),
            Request::Authorize { action } => self.authorize(peer, &action)?,
            Request::Reload(config) => self
                .authorize(peer, "change rules or settings")
                .and_then(|()| self.reload(config))?,
            Request::BeginRestore { job, seen } => return self.begin_restore(peer, job, seen),
            Request::CatchUp { goal, patience } => self.catch_up(goal, patience)?,
            Request::Copies => return self.copies(),
            Request::AddBackup(target) => {
                self.authorize(peer, "add a backup target")?;
                if !self.baseline.is_on() {
                    return Err(crate::baseline::BaselineError::SwitchedOff.into());
                }
                self.backups
                    .add(target, User::of_process(peer.pid, peer.uid, peer.gid))?;
            }
            Request::RemoveBackup { place } => self
                .authorize(peer, "remove a backup target")
                .and_then(|()| self.backups.remove(&place))?,
            Request::RunBackup {
                place,
                forgets_older,
            } => {
                forgets_older
                    .then(|| self.authorize(peer, "forget backups"))
                    .transpose()?;
                self.locator().inodes.record_unseen().context(WRITING)?;
                self.backups.run(place.as_deref(), forgets_older)?;
            }
            Request::DrillBackups => return Ok(Reply::BackupsTried(self.backups.drill())),
            Request::ResumeRewind => {
                return RestoreIntent::load(&store.layout).map_or_else(
                    || self.end_rewind().map(|()| Reply::Rewind(None)),
                    |pending| self.adopt(peer, pending),
                );
            }
            Request::EndRewind => self.end_rewind()?,
            Request::Collect { before } => {
                self.authorize(peer, "drop history")
                    .and_then(|()| self.unpinned())?;
                recorder.actors.close_steps();
                let _turn = self.baseline_for_dropping(before.is_some() && store.spare().1 < 0)?;
                store.collect(before, true)?;
                self.baseline.configure(self.baseline.is_on());
            }
            Request::Purge { paths, outside } => {
                self.authorize(peer, "purge history")
                    .and_then(|()| self.unpinned())?;
                recorder.actors.close_steps();
                let _turn = self.baseline_for_dropping(false)?;
                return store.purge(&paths, &outside).map(Reply::Purged);
            }
            Request::Verify { repair } => {
                if repair {
                    self.authorize(peer, "repair the store")?;
                }
                let verdict = store.verify(repair)?;
                if repair {
                    self.baseline.configure(self.baseline.is_on());
                }
                return Ok(Reply::Verdict(verdict));
            }
            Request::Drilled(drill) => self.write_json("drill", &drill)?,
            Request::BeginRun(run) => {
                let agent = recorder.actors.agent_of(peer.pid);
                // The brake goes by name, so a run under another name would be free of it.
                if agent
                    .as_ref()
                    .is_some_and(|agent| recorder.guards.stopped().contains(&agent.name))
                {
                    self.authorize(peer, "start another run while the brake holds it")?;
                }
                if agent.is_some_and(|agent| agent.is_guarded()) {
                    return Err(RequestError::AlreadyGuarded.into());
                }
                let is_guarded = run.guard.is_some();
                let begun = recorder.actors.begin_run(identify(peer)?, run);
                if is_guarded {
                    self.uncache_guarded();
                }
                return begun.map(Reply::At).context(WRITING);
            }
            Request::ReleaseBrake => {
                return self
                    .authorize(peer, "release the brake")
                    .map(|()| Reply::Released(recorder.guards.release()));
            }
            Request::Prompt {
                conversation,
                prompt,
            } => {
                let begun = recorder.actors.prompt(peer.pid, &conversation, &prompt);
                return begun.map(Reply::RewoundSince).context(WRITING);
            }
            Request::BeginCall(call) => {
                return recorder
                    .actors
                    .begin_call(peer.pid, call)
                    .map(Reply::IsNew)
                    .context(WRITING);
            }
            Request::EndCalls { id } => recorder
                .actors
                .end_calls(peer.pid, |call| id.as_ref().is_none_or(|id| call.id == *id)),
            Request::EndTurn { conversation } => {
                recorder
                    .actors
                    .end_calls(peer.pid, |call| call.conversation == conversation);
                self.backups.hasten();
            }
            Request::OwnSession => {
                return recorder
                    .actors
                    .session_of(peer.pid)
                    .map(Reply::Session)
                    .context(WRITING);
            }
            Request::SaveAtRisk { call, paths } => {
                let step = recorder.actors.step_of_call(&call).context(WRITING)?;
                let unsaved = recorder::save_at_risk(
                    recorder,
                    step.ok_or(RequestError::CallIsOver)?,
                    peer.uid,
                    paths,
                );
                return store
                    .sync()
                    .map(|()| Reply::Unsaved(unsaved))
                    .context(WRITING);
            }
            Request::NotSaved { call, what, paths } => recorder
                .actors
                .note_not_saved(&call, what, paths)
                .context(WRITING)?,
            Request::SaveOutside { call, paths } => self
                .save_outside(call.as_deref(), paths)
                .context("cannot save the paths outside the mount")?,
            request => return self.answer_restorer(peer, request),
        }
        Ok(Reply::Done)
    }

    fn info(&self, peer: Peer) -> Info {
        let store = self.store();
        Info {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            store_bytes: store.quota_use(),
            quota: store.limits().quota,
            above_floor: store.spare().1,
            strict: store.is_strict(),
            watches: self.is_watched(),
            trouble: store.trouble(),
            bypassing: if self.is_mounted {
                Views::of_bare(&self.root).users()
            } else {
                Vec::new()
            },
            braked: self.recorder.guards.stopped(),
            agent: self
                .recorder
                .actors
                .agent_of(peer.pid)
                .map(|agent| agent.name.clone()),
            config: self.config.lock().0.clone(),
            hits: self.count_hits(),
            drill: self.read_json("drill"),
        }
    }

    fn read_json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&std::fs::read(self.store().layout.file(name)).ok()?).ok()
    }

    fn write_json(&self, name: &str, value: &impl serde::Serialize) -> Result<()> {
        self.store()
            .layout
            .publish(
                name,
                &serde_json::to_vec(value).context("cannot encode a result")?,
            )
            .context("cannot write to the store")
    }

    /// Adds the hits since the last call to those on disk, and returns the sums.
    fn count_hits(&self) -> Vec<Hits> {
        let _one_at_a_time = self.counting.lock();
        let (known, rules): (Vec<Hits>, _) = (
            self.read_json("rule-hits").unwrap_or_default(),
            self.recorder.coverage.rules(),
        );
        let mut any = false;
        let sum = |rule: &crate::policy::Rule| {
            let (count, last) = rule.take_hits();
            any |= count > 0;
            let before = known
                .iter()
                .find(|hits| hits.action == rule.action && hits.pattern == rule.pattern);
            Hits {
                action: rule.action,
                pattern: rule.pattern.clone(),
                count: count + before.map_or(0, |hits| hits.count),
                last: before.map_or(last, |hits| hits.last.max(last)),
            }
        };
        let hits: Vec<Hits> = rules.all.iter().map(sum).collect();
        if any {
            _ = self.write_json("rule-hits", &hits);
        }
        hits
    }

    /// With `scope = "repository"`, the one that a process stands in.
    fn repository_of(&self, peer: Peer) -> Option<RelPath> {
        self.config
            .lock()
            .1
            .scope
            .filter(|scope| *scope == crate::policy::ScopeSetting::Repository)?;
        let dir = RelPath::from_path(
            process::directory(peer.pid)?
                .strip_prefix(&self.root)
                .ok()?,
        )?;
        dir.ancestors().find(|top| {
            matches!(
                self.recorder.tree.cursor().meta(&top.join(".git")),
                Ok(Some(_))
            )
        })
    }

    fn checkpoint(&self, peer: Peer, name: Option<String>) -> Result<Reply> {
        self.mounted("a checkpoint could not be restored")?;
        let store = self.store();
        let repository = self.repository_of(peer);
        let (name, was) = match name {
            Some(name)
                if name.trim() != name
                    || name.starts_with('-')
                    || name.contains(char::is_control)
                    || when::parse(&name, &Timestamp::now().zoned())
                        != Err(when::Spelling::Unknown) =>
            {
                return Err(RequestError::BadCheckpointName { name: name.into() }.into());
            }
            Some(name) => {
                store.drain()?;
                let was = store.read(|index| {
                    index.checkpoint(&name, |top, _| {
                        repository.as_ref().is_none_or(|own| own == top)
                    })
                })?;
                (name, was.map(|at| at.time))
            }
            None => (
                format!(
                    "{}{}",
                    crate::protocol::UNNAMED_CHECKPOINT,
                    store.next_seq().0 % Seq::ROOM
                ),
                None,
            ),
        };
        if was.is_some() {
            // The user may count on that name to get back to before the agent's work.
            self.authorize(peer, &format!("move the checkpoint {}", escape(&name)))?;
        }
        self.locator().inodes.record_unseen().context(WRITING)?;
        self.recorder.actors.close_steps();
        let at = store
            .note(&[Event::Checkpoint {
                name: name.clone(),
                repository,
            }])
            .and_then(|at| store.sync().map(|()| at))
            .context(WRITING)?;
        Ok(Reply::Checkpoint { name, at, was })
    }

    fn reload(&self, config: Config) -> Result<()> {
        let mut current = self.config.lock();
        let (config, store) = (config.with_options_of(&current.0), self.store());
        let settings = config.settings()?;
        let rules = Arc::new(settings.path_rules()?);
        config.remember(&store.layout)?;
        self.count_hits();
        store.set_policy(store_policy(&settings, &rules, &store.layout)?);
        self.recorder.configure(rules, settings.agents.brake);
        self.uncache_guarded();
        self.baseline.configure(settings.baseline != Some(false));
        if self.is_mounted {
            self.backups.keep_current(settings.backup_every);
        }
        *current = (config, settings);
        if self.is_mounted {
            self.note_skips()
        } else {
            Ok(())
        }
    }
}

fn identify(peer: Peer) -> Result<ProcessId> {
    Ok(process::stat(peer.pid)
        .ok_or(RequestError::PeerOutOfSight)?
        .id)
}

/// For a command that has opened the store itself.
fn installed_backup_helper() -> std::process::Command {
    let mut command = std::process::Command::new(program("overlayd"));
    command.args(["--role", "backup"]);
    command
}
