//! Answers requests. A daemon runs this behind its socket; with nothing mounted, a command runs it itself.

mod copies;
mod error;
mod forks;
mod hooks;
mod restore;

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

pub use error::RequestError;

use crate::backup::{Backups, Launcher, Targets};
use crate::baseline::BaselineWriter;
use crate::error::{Context, Result};
use crate::history::when;
use crate::host::exposure::Views;
use crate::host::programs::{in_role, own_program, program};
use crate::overlay::Overlay;
use crate::policy::{Action, ScopeSetting, Settings};
use crate::protocol::{
    Config, Info, Reply, Request, RestoreIntent, RuleHits, UNNAMED_CHECKPOINT, store_policy,
};
use crate::recorder::{self, Locator, PathInodes, Recorder};
use crate::store::{EntryKind, Event, Instant, Layout, Run, Seq, Store};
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
        let policy = store_policy(&settings, &rules, layout)?;
        let store = Arc::new(Store::open(layout, tree.as_ref(), policy, discard_up_to)?);
        let has_tree = tree.is_some();
        // Nothing is changed in a deleted workspace, so any directory will do.
        let tree = tree
            .map_or_else(|| RootDir::open(&layout.journal()), Ok)
            .context("cannot open the store")?;
        let recorder = Arc::new(Recorder::new(tree, store)?);
        recorder.configure(rules, settings.agents.brake);
        if let Some(pending) = RestoreIntent::load(layout) {
            recorder.actors.set_rewinder(Some(pending.rewinder()));
            recorder.restore.switch(true);
            recorder.store.pin(true);
        }
        let is_on = settings.baseline != Some(false);
        let baseline = Arc::new(BaselineWriter::new(
            recorder.clone(),
            has_tree,
            is_mounted,
            is_on,
        ));
        let launcher: Launcher = if is_mounted {
            || own_program("backup")
        } else {
            || in_role(&program("overlayd"), "backup")
        };
        Ok(Self {
            backups: Backups::new(
                Targets::load(recorder.clone(), has_tree, is_mounted, launcher),
                baseline.clone(),
            ),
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

    /// Call after that, at an unmount.
    pub fn finish_backups(&self) {
        self.backups.finish(&self.store().layout);
    }

    /// History must know which paths were skipped when, or it would take them for unchanged.
    fn note_skips(&self) -> Result<()> {
        let store = self.store();
        let patterns = self.recorder.coverage.rules().patterns(Action::Skip);
        let last = store.read(|index| index.last_of_kind(EntryKind::Skips, Seq::END))?;
        let is_known = match last.map(|entry| entry.event) {
            Some(Event::Skips { patterns: known }) => known == patterns,
            _ => patterns.is_empty(),
        };
        if is_known {
            return Ok(());
        }
        store.note(&[Event::Skips { patterns }]).context(WRITING)?;
        store.drain()
    }

    /// Refuses, and logs, what only the user may ask for.
    pub fn authorize(&self, peer: Peer, action: &str) -> Result<()> {
        let Some(agent) = self.recorder.actors.agent_of(peer.pid) else {
            return Ok(());
        };
        if self.is_mounted {
            recorder::permit::log_refused_request(self.locator(), peer.pid, action);
        }
        let (agent, action) = ((&agent.name).into(), action.into());
        Err(RequestError::OnlyTheUser { agent, action }.into())
    }

    pub fn handle(&self, peer: Peer, request: Request) -> Result<Reply> {
        if let Some(action) = request.only_for_the_user() {
            self.authorize(peer, action)?;
        }
        let (recorder, store) = (&*self.recorder, self.store());
        match request {
            Request::Ping => _ = self.is_watched(),
            Request::Sync => {
                let synced = Timestamp::now();
                if recorder.actors.is_rewinder(peer.pid) {
                    recorder.restore.forget_newer();
                }
                recorder.coverage.gaps.record_unsaved();
                self.record_unseen()?;
                return store.drain().map(|()| Reply::Synced(synced));
            }
            Request::Info => return Ok(Reply::Info(self.info(peer).into())),
            Request::Checkpoint { name } => return self.checkpoint(peer, name),
            Request::Authorize { .. } | Request::CoverWorktrees { .. } => {}
            Request::Reload(config) => self.reload(config)?,
            Request::ReleaseBrake => return Ok(Reply::Released(recorder.guards.release())),
            Request::CatchUp { goal, patience } => self.catch_up(goal, patience)?,
            Request::Copies => return self.copies(),
            Request::AddBackup { target, is_new } => {
                self.backups.add(target, is_new, User::of(peer))?
            }
            Request::RemoveBackup { place } => self.backups.remove(&place)?,
            Request::RunBackup {
                place,
                forgets_older,
            } => self.run_backup(place.as_deref(), forgets_older.then_some(peer.uid))?,
            Request::CheckBackups => self.check_backups(),
            Request::DrillBackups => return Ok(self.drill_backups()),
            Request::Drilled(drill) => self.write_json("drill", &drill)?,
            Request::Collect { before } => {
                let _turn = self.prepare_to_drop(before.is_some() && store.spare().1 < 0)?;
                store.collect(before, true)?;
                self.baseline.configure(self.baseline.is_on());
            }
            Request::Forecast { before } => return store.forecast(before).map(Reply::Forecast),
            Request::Conversation(record) => {
                let noted = recorder.actors.note_conversation(peer.pid, record);
                noted.context(WRITING)?;
            }
            Request::Review(review) => self.review(peer, review)?,
            Request::Purge { paths, outside } => return self.purge(&paths, &outside),
            Request::Verify { repair } => {
                let verdict = store.verify(repair)?;
                if repair {
                    self.baseline.configure(self.baseline.is_on());
                }
                return Ok(Reply::Verdict(verdict));
            }
            Request::BeginRestore { job, seen } => return self.begin_restore(peer, job, seen),
            Request::Draft { fork, action } => self.draft(peer, &fork, action)?,
            Request::NoteFork { id, event } => return self.note_fork(id, event),
            Request::ResumeRewind => return self.resume_restore(peer),
            Request::EndRewind => self.end_rewind()?,
            Request::StagePatch { path, edits } => self.stage_patch(peer, &path, edits)?,
            Request::RestoreForeign { restore, unseen } => {
                return self.restore_foreign(peer, &restore, unseen);
            }
            Request::BeginRun(run) => return self.begin_run(peer, run).map(Reply::At),
            Request::Prompt {
                conversation,
                prompt,
            } => {
                let begun = recorder.actors.prompt(peer.pid, &conversation, &prompt);
                return begun.map(Reply::RewoundSince).context(WRITING);
            }
            Request::Agent(news) => return self.follow_agent(peer, news),
            Request::OwnSession => {
                let session = recorder.actors.session_of(peer.pid);
                return session.map(Reply::Session).context(WRITING);
            }
            Request::SaveAtRisk { call, paths } => {
                return self.save_at_risk(peer, &call, paths).map(Reply::Unsaved);
            }
            Request::NotSaved { call, what, paths } => {
                let noted = recorder.actors.note_not_saved(&call, what, paths);
                noted.context(WRITING)?;
            }
            Request::SaveOutside { call, paths } => self
                .save_outside(call.as_deref(), paths)
                .context("cannot save the paths outside the mount")?,
        }
        Ok(Reply::Done)
    }

    fn record_unseen(&self) -> Result<()> {
        self.locator().inodes.record_unseen().context(WRITING)
    }

    fn begin_run(&self, peer: Peer, run: Run) -> Result<Instant> {
        if let Some(agent) = self.recorder.actors.agent_of(peer.pid) {
            // The brake goes by name, so a run under another name would be free of it.
            if self.recorder.guards.stopped().contains(&agent.name) {
                self.authorize(peer, "start another run while the brake holds it")?;
            }
            if agent.is_guarded() {
                return Err(RequestError::AlreadyGuarded.into());
            }
        }
        let is_guarded = run.guard.is_some();
        let begun = self.recorder.actors.begin_run(identify(peer)?, run);
        if is_guarded {
            self.uncache_guarded();
        }
        begun.context(WRITING)
    }

    /// Returns the paths that it could not save.
    fn save_at_risk(&self, peer: Peer, call: &str, paths: Vec<RelPath>) -> Result<Vec<RelPath>> {
        let step = self.recorder.actors.step_of_call(call).context(WRITING)?;
        let step = step.ok_or(RequestError::CallIsOver)?;
        let unsaved = recorder::save_at_risk(&self.recorder, step, peer.uid, paths);
        self.store().sync().map(|()| unsaved).context(WRITING)
    }

    fn info(&self, peer: Peer) -> Info {
        let (store, agent) = (self.store(), self.recorder.actors.agent_of(peer.pid));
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
            agent: agent.map(|agent| agent.name.clone()),
            config: self.config.lock().0.clone(),
            hits: self.count_hits(),
            drill: self.read_json("drill"),
        }
    }

    fn read_json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&std::fs::read(self.store().layout.file(name)).ok()?).ok()
    }

    fn write_json(&self, name: &str, value: &impl serde::Serialize) -> Result<()> {
        let bytes = serde_json::to_vec(value).context("cannot encode a result")?;
        let written = self.store().layout.publish(name, &bytes);
        written.context("cannot write to the store")
    }

    /// Adds the hits since the last call to those on disk, and returns the sums.
    fn count_hits(&self) -> Vec<RuleHits> {
        let _one_at_a_time = self.counting.lock();
        let known: Vec<RuleHits> = self.read_json("rule-hits").unwrap_or_default();
        let rules = self.recorder.coverage.rules();
        let mut any = false;
        let sum = |rule: &crate::policy::Rule| {
            let (count, last) = rule.take_hits();
            any |= count > 0;
            let before = known
                .iter()
                .find(|hits| hits.action == rule.action && hits.pattern == rule.pattern);
            RuleHits {
                action: rule.action,
                pattern: rule.pattern.clone(),
                count: count + before.map_or(0, |hits| hits.count),
                last: before.map_or(last, |hits| hits.last.max(last)),
            }
        };
        let hits: Vec<RuleHits> = rules.all.iter().map(sum).collect();
        if any {
            _ = self.write_json("rule-hits", &hits);
        }
        hits
    }

    /// With `scope = "repository"`, the one that a process stands in.
    fn repository_of(&self, peer: Peer) -> Option<RelPath> {
        if self.config.lock().1.scope != Some(ScopeSetting::Repository) {
            return None;
        }
        let dir = RelPath::below(&self.root, &process::directory(peer.pid)?)?;
        let mut cursor = self.recorder.tree.cursor();
        let is_top = |top: &RelPath| matches!(cursor.meta(&top.join(".git")), Ok(Some(_)));
        dir.ancestors().find(is_top)
    }

    fn checkpoint(&self, peer: Peer, name: Option<String>) -> Result<Reply> {
        if !self.is_mounted {
            let so = "a checkpoint could not be restored";
            return Err(RequestError::NotMounted { so }.into());
        }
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
            None => {
                let number = store.next_seq().0 % Seq::ROOM;
                (format!("{UNNAMED_CHECKPOINT}{number}"), None)
            }
        };
        if was.is_some() {
            // The user may count on that name to get back to before the agent's work.
            self.authorize(peer, &format!("move the checkpoint {}", escape(&name)))?;
        }
        self.record_unseen()?;
        self.recorder.actors.close_steps();
        let event = Event::Checkpoint {
            name: name.clone(),
            repository,
        };
        let at = store.note(&[event]).context(WRITING)?;
        store.sync().context(WRITING)?;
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
            self.note_skips()?;
        }
        Ok(())
    }
}

fn identify(peer: Peer) -> Result<ProcessId> {
    Ok(process::stat(peer.pid)
        .ok_or(RequestError::PeerOutOfSight)?
        .id)
}
