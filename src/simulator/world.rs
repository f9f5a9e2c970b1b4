//! Carries out operations on the machine, keeps the record, and has every answer checked.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use super::check_backup::{self, Backup};
use super::check_fork::{self, Attempt};
use super::check_restore::Outcome;
use super::check_views;
use super::commands::{self, Restored, Typed};
use super::conversations::Transcripts;
use super::edits::Program;
use super::expect::Expected;
use super::fault::{Checked, Fault, promise};
use super::machine::{AGENTS, Machine, Running};
use super::merged::MergedPrompt;
use super::record::{Cause, Event, Moment, Record};
use super::scenario::{
    Actor, Background, CHECKOUTS, Earlier, Edit, Meanwhile, Op, Path, Request, Settle, Setup, Work,
};
use super::snapshot::{Snapshot, join, within};
use super::spell::Speller;
use crate::api::{Time, UseError};
use crate::store::Seq;
use crate::sys::Timestamp;
use crate::sys::clock::SECOND;

const DAY: i64 = 86_400 * SECOND;

pub struct World {
    pub record: Record,
    machine: Machine,
    setup: Setup,
    /// Each agent's latest.
    prompts: [Option<String>; AGENTS.len()],
    /// Each agent's subagent and job, with the prompt that started it.
    launched: [[Option<(u32, String)>; 2]; AGENTS.len()],
    backups: Vec<Backup>,
    attempt: Option<Attempt>,
    /// The clock has been set back since the workspace was last mounted.
    is_clock_behind: bool,
    is_disk_full: bool,
    is_quota_full: bool,
    server_appends: Option<u32>,
    is_over: bool,
}

impl World {
    pub fn new(setup: Setup) -> Checked<Self> {
        let mut world = Self {
            record: Record {
                has_baseline: setup.baseline,
                ..Record::default()
            },
            machine: Machine::new(setup).expect("a scratch directory can be made"),
            setup,
            prompts: Default::default(),
            launched: Default::default(),
            backups: Vec::new(),
            attempt: None,
            is_clock_behind: false,
            is_disk_full: false,
            is_quota_full: false,
            server_appends: None,
            is_over: false,
        };
        world
            .run_program(None, |program| program.lay_out())
            .expect("the first files can be written");
        world.machine.pause();
        world.machine.mount()?;
        world.machine.begin_run()?;
        world.machine.idle()?;
        world.machine.pause();
        Ok(world)
    }

    pub fn is_mounted(&self) -> bool {
        self.machine.is_mounted()
    }

    fn op(&self) -> Earlier {
        self.record.moments.len() - 1
    }

    /// Copies the tree again. Returns the copy from before.
    fn read_tree(&mut self) -> Rc<Snapshot> {
        let tree =
            Snapshot::read(&self.machine.root, &self.record.tree).expect("the tree can be read");
        self.machine.pause();
        std::mem::replace(&mut self.record.tree, tree.into())
    }

    /// What has happened since the tree was `before`.
    fn event(&self, step: Option<String>, cause: Cause, before: Rc<Snapshot>) -> Event {
        let (op, after) = (self.op(), self.record.tree.clone());
        Event {
            op,
            step,
            midway: None,
            cause,
            before,
            after,
        }
    }

    fn run_program(
        &mut self,
        caller: Option<&Running>,
        work: impl FnOnce(&mut Program<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let done = work(&mut Program {
            tree: &self.record.tree,
            root: &self.machine.root.to_string_lossy(),
            call: &mut |path, call| self.machine.call(caller, path, call),
            made_dirs: Vec::new(),
        });
        self.read_tree();
        done
    }

    fn command(&mut self, actor: Actor, edits: &[Edit]) -> Checked {
        let is_git = edits.iter().all(|edit| matches!(edit, Edit::CheckOut(..)));
        let program = if is_git { "git" } else { "edit" };
        let running = self
            .machine
            .start(actor, &format!("{program}-{}", self.op()))?;
        let prompt = match actor {
            Actor::User => None,
            Actor::Agent(agent) => self.prompts[agent].clone(),
        };
        self.finish_command(running, Cause::Command { actor, prompt }, edits)
    }

    fn launch(&mut self, agent: usize, what: Background) -> Checked {
        let is_recorded = self.is_mounted() && !self.record.is_short_of_room;
        if let Some(prompt) = self.prompts[agent].clone().filter(|_| is_recorded) {
            let pid = (self.machine).launch(agent, what, &format!("launch-{}", self.op()))?;
            self.launched[agent][what as usize] = Some((pid, prompt));
        }
        Ok(())
    }

    fn in_background(&mut self, agent: usize, what: Background, edit: Edit) -> Checked {
        let Some((pid, prompt)) = self.launched[agent][what as usize].clone() else {
            return Ok(());
        };
        if what == Background::Job {
            // What it adds to a log is in no view, and the record has no way to say so.
            if matches!(edit, Edit::Append(path, _) | Edit::Patch(path, ..) | Edit::Line(path, ..) | Edit::Ends(path, _) | Edit::Write(path, _) if self.record.tree.is_log(path))
            {
                return Ok(());
            }
            // After a pause, it begins a step.
            self.machine.wait(3 * SECOND * i64::from(self.is_mounted()));
        }
        let running =
            (self.machine).start_in(agent, (what, pid), &format!("edit-{}", self.op()))?;
        let (actor, prompt) = (Actor::Agent(agent), Some(prompt));
        self.finish_command(running, Cause::Command { actor, prompt }, &[edit])
    }

    fn notify(&mut self, agent: usize, what: Background) -> Checked {
        let is_recorded = self.is_mounted() && !self.record.is_short_of_room;
        if let Some((pid, prompt)) = self.launched[agent][what as usize].take_if(|_| is_recorded) {
            self.machine.notify(agent, pid)?;
            self.prompts[agent] = Some(prompt);
        }
        Ok(())
    }

    fn finish_command(&mut self, running: Running, cause: Cause, edits: &[Edit]) -> Checked {
        let (last_step, before) = (self.machine.last_step(), self.record.tree.clone());
        let mut midway = None;
        for (number, &edit) in edits.iter().enumerate() {
            midway = (number > 0).then(|| self.record.tree.clone());
            if let Err(err) = self.run_program(Some(&running), |program| program.edit(edit)) {
                promise!(
                    err.kind() == io::ErrorKind::StorageFull && self.record.is_short_of_room,
                    "programs behave as on the bare disk",
                    "{edit:?} failed: {err}"
                );
            }
        }
        self.machine.end(running)?;
        let cause = if self.is_mounted() {
            cause
        } else {
            Cause::Unseen
        };
        let step = self
            .machine
            .last_step()
            .filter(|step| Some(step) != last_step.as_ref());
        let event = self.event(step, cause, before);
        self.record.events.push(Event { midway, ..event });
        Ok(())
    }

    /// Lets go of what the settings allow history to drop once it is this old.
    fn expire(&mut self, age: i64) {
        let newest = self
            .record
            .moments
            .iter()
            .map(|it| it.time)
            .chain([Timestamp::now()])
            .max();
        let is_old = |moment: &Moment| Some(moment.time.plus(age)) < newest;
        let old = self
            .record
            .moments
            .iter()
            .rposition(is_old)
            .map_or(0, |op| op + 1);
        self.record.expired_before = self.record.expired_before.max(old);
    }

    pub fn apply(&mut self, op: Op) -> Checked {
        self.record.moments.push(Moment {
            time: Timestamp::now(),
            tree: self.record.tree.clone(),
            events: self.record.events.len(),
            is_in_gap: !self.is_mounted(),
        });
        self.machine.pause();
        if self.record.is_short_of_room {
            self.record.may_lack_caches = true;
            self.expire(DAY);
        }
        let root = self.machine.stand_in("");
        match op {
            _ if self.is_over => {}
            Op::Do(actor, edit) => self.command(actor, &[edit])?,
            Op::DoBoth(actor, one, other) => self.command(actor, &[one, other])?,
            Op::Prompt(agent) if self.is_mounted() => {
                let text = format!("prompt-{}", self.op());
                self.machine.prompt(agent, text.clone())?;
                self.prompts[agent] = Some(text);
            }
            Op::Prompt(_) => {}
            Op::Launch(agent, what) => self.launch(agent, what)?,
            Op::InBackground(agent, what, edit) => self.in_background(agent, what, edit)?,
            Op::Notice(agent, what) => self.notify(agent, what)?,
            Op::Restore(dir, request, meanwhile) => self.request(dir, request, meanwhile)?,
            Op::TakeBack => self.take_back()?,
            Op::Look(since) => check_views::check(&self.record, &root, since)?,
            Op::Unmount => self.machine.unmount()?,
            Op::Crash => self.crash(),
            Op::Mount => self.machine.mount()?,
            Op::Idle => self.machine.idle()?,
            Op::Wait(_) | Op::SetClock(_) if self.would_hide_unseen(op) => {}
            Op::Wait(seconds) => self.machine.wait(seconds * SECOND),
            Op::SetClock(seconds) => {
                self.record.was_clock_set_back |= seconds < 0;
                self.is_clock_behind |= seconds < 0;
                self.machine.step_clock(seconds * SECOND);
            }
            Op::DiskFull(is_full) => {
                self.is_disk_full = is_full;
                self.machine.set_disk_full(is_full)?;
            }
            Op::QuotaFull(is_full) => {
                self.is_quota_full = is_full;
                self.machine.set_quota_full(is_full)?;
            }
            Op::BackUp(edits) => self.back_up(edits)?,
            // A full disk would refuse the new store.
            Op::Recover(..) if self.record.is_short_of_room => {}
            Op::Recover(damage, to) => {
                check_backup::recover(&self.machine, &self.record, &self.backups, (damage, to))?
            }
            Op::Fork(_) | Op::Merge(..) if self.record.is_short_of_room || !self.is_mounted() => {}
            Op::Fork(op) => {
                self.attempt = check_fork::fork(&self.machine, &self.record, op)?;
                self.read_tree();
            }
            Op::Merge(settle, undoes) => {
                if let Some(attempt) = &mut self.attempt {
                    attempt.merge(&self.machine, &self.record.tree, settle, undoes)?;
                }
                self.read_tree();
            }
            Op::RevertMerged(op) => self.revert_merged(op)?,
            Op::Serve(appends) => self.server_appends = Some(appends),
            Op::Gc => self.gc(None)?,
            Op::GcBefore(op) => self.gc(Some(op))?,
        }
        self.record.has_gap |= !self.is_mounted();
        self.is_clock_behind &=
            !(matches!(op, Op::Mount) && self.record.moments[self.op()].is_in_gap);
        self.record.is_short_of_room = self.is_disk_full || self.is_quota_full;
        self.machine.pause();
        Ok(())
    }

    /// Only its ctime tells of a change in a gap. That is lost if the clock goes back after the change, or
    /// goes back before it and then catches up, since nothing that runs is there to see it.
    fn would_hide_unseen(&self, op: Op) -> bool {
        let has_unseen = self
            .record
            .events
            .last()
            .is_some_and(|it| it.cause == Cause::Unseen);
        let is_risky =
            matches!(op, Op::SetClock(seconds) if seconds < 0 && (has_unseen || seconds > -3600));
        !self.is_mounted() && (self.is_clock_behind || is_risky)
    }

    /// Every other crash comes so soon after the last change that its outcome is lost. Recovery then
    /// takes any ctime of the next second for that change's own, so nothing happens in that time.
    fn crash(&mut self) {
        if self.op().is_multiple_of(2) {
            self.machine.write_outcomes();
        } else {
            let last = self.record.events.len().checked_sub(1);
            self.record.cut_short.extend(last);
            self.machine.wait(3 * SECOND);
        }
        self.machine.crash();
    }

    fn back_up(&mut self, edits: [Option<Edit>; 4]) -> Checked {
        let (client, place) = (
            Machine::client_of(&self.machine.root)?,
            (self.op(), self.backups.len()),
        );
        // What changes unseen meanwhile is taken as it is found.
        let edits = edits.map(|edit| Cell::new(edit.filter(|_| self.is_mounted())));
        let (world, edited) = (RefCell::new(&mut *self), RefCell::new(Vec::new()));
        let edit = |slot: usize| {
            if let Some(edit) = edits[slot].take() {
                let mut world = world.borrow_mut();
                world.machine.pause();
                edited
                    .borrow_mut()
                    .push(world.command(Actor::User, &[edit]));
            }
        };
        let (calls, is_listed) = (Cell::new(0), Cell::new(false));
        let refresh = || {
            match calls.replace(calls.get() + 1) {
                _ if is_listed.get() => edit(3),
                0 => {}
                1 => edit(0),
                _ => edit(1),
            }
            client.history()
        };
        let on_listed = || {
            is_listed.set(true);
            edit(2)
        };
        let backup = Backup::take(&client, place, &refresh, &on_listed)?;
        edited.into_inner().into_iter().collect::<Checked>()?;
        backup.check(&self.record)?;
        self.backups.push(backup);
        Ok(())
    }

    fn gc(&mut self, before: Option<Earlier>) -> Checked {
        let time = before.map(|op| Time(self.record.moments[op].time));
        commands::gc(&self.machine.root, time)?;
        // The words of their prompts may have gone.
        self.launched = Default::default();
        self.expire(30 * DAY);
        // Regenerable history lasts for two days.
        self.record.may_lack_caches |= self.record.moments[0].time.plus(DAY) < Timestamp::now();
        let is_unclear = self.record.was_clock_set_back;
        let dropped = before.map_or(0, |op| if is_unclear { self.op() } else { op });
        self.record.expired_before = self.record.expired_before.max(dropped);
        Ok(())
    }

    /// What holds at the end of every scenario.
    pub fn finish(&mut self) -> Checked {
        let before = self.read_tree();
        let changed = before.differences(&self.record.tree);
        promise!(
            changed.is_empty(),
            "only a restore changes files",
            "{changed:?} changed"
        );
        let is_plain = !self.record.is_short_of_room && self.attempt.is_none() && !self.is_over;
        if self.is_mounted() && is_plain {
            super::check_blame::check(&self.record, &self.machine.stand_in(""))?;
            if let Some(appends) = self.server_appends {
                super::server::check(&mut self.machine, appends)?;
            }
        }
        let problems = commands::verify(&self.machine.stand_in(""))?;
        promise!(problems.is_empty(), "the store is sound", "{problems:?}");
        Ok(())
    }

    /// History's records, one to a line.
    pub fn records(&self) -> crate::error::Result<String> {
        let (history, mut lines) = (
            Machine::client_of(&self.machine.root)?.history()?,
            Vec::new(),
        );
        history.index.scan(Seq(0), Seq::END, |entry| {
            let what = match entry.change() {
                Some(it) => format!(
                    "{} {:?} {} {:?} links {} ctime {} to {} unseen {:?}",
                    it.by.step,
                    it.op,
                    it.path,
                    it.meta.ino,
                    it.meta.nlink,
                    it.meta.ctime.0,
                    it.ctime_after.0,
                    it.unseen
                ),
                None => format!("{:.150}", format!("{:?}", entry.event)),
            };
            lines.push(format!("{} {} {what}", entry.seq.0, entry.time.0));
            Ok(())
        })?;
        Ok(lines.join("\n"))
    }

    fn speller(&self) -> Speller<'_> {
        Speller {
            record: &self.record,
            root: &self.machine.root,
        }
    }

    fn request(&mut self, dir: Path, request: Request, meanwhile: Meanwhile) -> Checked {
        let reaches_back = match request {
            Request::Rewind(at) | Request::RewindUnseen(at) => Some(at.op()),
            Request::Undo | Request::Redo => Some(self.op()),
            _ => None,
        };
        // Only a command without paths or ids takes its scope from the directory.
        let is_checkout = |op: Earlier| {
            let trees = [&self.record.moments[op].tree, &self.record.tree];
            let git = join(dir, ".git");
            // Nothing tells of one that was deleted unseen.
            let is_known = self.record.tree.has(&git) || !self.record.doubtful(op).covers(&git);
            self.record.tree.is_dir(dir) && trees.iter().any(|tree| tree.has(&git)) && is_known
        };
        let dir = if reaches_back.is_some_and(is_checkout) {
            dir
        } else {
            ""
        };
        match self.speller().spell(dir, request)? {
            Some((typed, expected)) => self.restore(dir, &typed, expected, meanwhile),
            None => Ok(()),
        }
    }

    fn revert_merged(&mut self, op: Earlier) -> Checked {
        let work = (op < self.op()).then(|| self.speller().work(Work::PromptOf(op)));
        let Some((id, events)) = work.transpose()?.flatten() else {
            return Ok(());
        };
        let Some(prompt) = MergedPrompt::of(&self.record, &events) else {
            return Ok(());
        };
        let (path, settle, dir) = (None, Settle::Stop, CHECKOUTS[0]);
        let (typed, command) = (
            Typed::Revert { id, path, settle },
            format!("restore-{}", self.op()),
        );
        let previewed = commands::preview(&self.machine.stand_in(dir), &typed, &command);
        self.machine.pause();
        let report = previewed.and_then(commands::Previewed::commit);
        let before = self.read_tree();
        prompt.check(&self.record, &before, &report)?;
        let (undid, is_redo) = (None, false);
        if let Ok(report) = report {
            self.record_restore(
                Some(report),
                Cause::Restore {
                    dir,
                    undid,
                    is_redo,
                },
                before,
            );
        }
        Ok(())
    }

    fn take_back(&mut self) -> Checked {
        let last = self
            .record
            .events
            .last()
            .filter(|event| event.op + 1 == self.op());
        let Some(
            last @ Event {
                cause:
                    Cause::Restore {
                        dir: run_in,
                        undid,
                        is_redo,
                    },
                step: Some(id),
                ..
            },
        ) = last
        else {
            return Ok(());
        };
        // From a checkout that the restore has removed, it is the way of the whole workspace.
        let dir = if self.record.tree.is_dir(run_in) {
            *run_in
        } else {
            ""
        };
        if last.differences().is_empty() {
            return Ok(());
        }
        // `undo` takes back the step and not its redo, which is the same only right after an undo from there.
        let follows_undo = matches!(
            &self.record.events[..],
            [.., earlier, Event { cause: Cause::Restore { dir: there, undid: Some(_), .. }, op, .. }, _]
                if there == run_in && earlier.op != *op
        );
        let (dir, typed) = if *is_redo && !follows_undo {
            (
                "",
                Typed::Revert {
                    id: id.clone(),
                    path: None,
                    settle: Settle::Stop,
                },
            )
        } else {
            (
                dir,
                Typed::Undo {
                    is_redo: undid.is_some(),
                },
            )
        };
        let mut expected = Expected::taking_back(last);
        expected.since = self.op();
        let undone = self.restore(dir, &typed, Some(expected), Meanwhile::Nothing);
        undone.map_err(|Fault { promise, detail }| Fault {
            promise: "every restore can be undone",
            detail: format!("{promise}: {detail}"),
        })
    }

    /// Reports write paths from the top of their scope, and in full beyond it.
    fn name_from_root(&self, dir: Path, report: &mut Restored) {
        let (root, top) = (
            self.machine.root.to_string_lossy(),
            if self.setup.by_repository { dir } else { "" },
        );
        let done = report
            .changes
            .iter_mut()
            .flat_map(|done| done.from.iter_mut().chain([&mut done.path]));
        let left = report
            .unrestored
            .iter_mut()
            .chain(&mut report.conflicts)
            .chain(&mut report.uncovered)
            .chain(&mut report.logs)
            .map(|left| &mut left.path);
        for path in done
            .chain(left)
            .chain(&mut report.newer_work)
            .chain(&mut report.appended)
        {
            *path = match &**path {
                "." => top.into(),
                whole if within(whole, &root) => whole[root.len()..].trim_start_matches('/').into(),
                inside => join(top, inside),
            };
        }
    }

    fn finish_killed_restore(&mut self) -> Checked {
        self.record.has_gap = true;
        self.machine.crash();
        self.machine.pause();
        self.machine.mount()?;
        commands::finish_interrupted_restore(&self.machine.stand_in(""))?;
        Ok(())
    }

    fn restore(
        &mut self,
        dir: Path,
        typed: &Typed,
        expected: Option<Expected>,
        meanwhile: Meanwhile,
    ) -> Checked {
        let (here, command) = (self.machine.stand_in(dir), format!("restore-{}", self.op()));
        let mut previewed = match commands::preview(&here, typed, &command) {
            Ok(previewed) => previewed,
            Err(err) => return expected.map_or(Ok(()), |it| self.check_refusal(typed, &it, err)),
        };
        let (mut preview, seen) = (
            std::mem::take(&mut previewed.preview),
            self.record.tree.clone(),
        );
        self.name_from_root(dir, &mut preview);
        let Some(expected) =
            &expected.or_else(|| self.speller().expect_of_undo(dir, typed, &preview))
        else {
            return Ok(());
        };
        // The page has no `undo`.
        let is_on_page =
            matches!(meanwhile, Meanwhile::OnPage(..)) && !matches!(typed, Typed::Undo { .. });
        let shown = is_on_page.then(|| previewed.shown()).flatten();
        let conversations = Transcripts::beside(&self.machine.root).state();
        self.machine.pause();
        if let Meanwhile::AtTerminal(actor, edit) | Meanwhile::OnPage(actor, edit) = meanwhile {
            self.command(actor, &[edit])?;
        }
        let committed = match (meanwhile, shown) {
            (_, Some(shown)) => match commands::preview(&here, typed, &command) {
                Ok(again) => again.commit_if_as(&shown),
                // What it was about has gone meanwhile.
                Err(_) => Ok(None),
            },
            (Meanwhile::Killed(action), _) => previewed.commit_until(action),
            _ => previewed.commit().map(Some),
        };
        let is_killed = matches!((meanwhile, &committed), (Meanwhile::Killed(_), Ok(None)));
        if is_killed {
            self.finish_killed_restore()?;
        }
        let before = self.read_tree();
        if self.ends_with(committed.as_ref().err()) {
            return Ok(());
        }
        conversations.check(typed, &committed)?;
        if !is_killed && !matches!(committed, Ok(Some(_))) {
            let changed = before.differences(&self.record.tree);
            promise!(
                changed.is_empty(),
                "a restore that fails has changed nothing",
                "{changed:?}: {committed:?}"
            );
            let has_newer = !seen.touched(&before).is_empty();
            return committed
                .err()
                .filter(|_| !has_newer)
                .map_or(Ok(()), |err| self.check_refusal(typed, expected, err));
        }
        let mut report = committed?;
        report
            .iter_mut()
            .for_each(|report| self.name_from_root(dir, report));
        let since = self.record.events_since(expected.since);
        let newer = seen.touched(&before).into_iter().map(str::to_owned);
        let first = self.record.moments[expected.since].events;
        let outcome = Outcome {
            expected,
            doubtful: &self.record.doubtful(expected.since),
            preview: &preview,
            report: report.as_ref(),
            seen: &seen,
            before: &before,
            after: &self.record.tree,
            touched_since: since.iter().flat_map(Event::touched).collect(),
            blurred_with: self.record.blurred_with(expected.since),
            names_of_newer: self.record.related(newer.collect(), first),
            is_short_of_room: self.record.is_short_of_room,
            is_disk_full: self.is_disk_full,
            has_skipped_loss: self.record.has_skipped_loss(expected.since),
        };
        outcome.check().map_err(|fault| Fault {
            detail: format!(
                "{}\npreview: {preview}\nreport: {}",
                fault.detail,
                report.as_ref().map_or("killed".into(), Restored::to_string)
            ),
            ..fault
        })?;
        if let Typed::Retry { agent, earlier, .. } = typed {
            self.record.retried.push((*agent, earlier.len()));
        }
        self.record.has_empty_retry |= matches!(typed, Typed::Retry { .. })
            && report.as_ref().is_some_and(|it| it.step.is_none());
        let is_redo = matches!(typed, Typed::Undo { is_redo: true });
        let undid = preview.target.filter(|_| !is_redo);
        self.record_restore(
            report,
            Cause::Restore {
                dir,
                undid,
                is_redo,
            },
            before,
        );
        Ok(())
    }

    /// A full disk may stop a roll-back, which says so. The record has no event for half of a revert.
    fn ends_with(&mut self, err: Option<&crate::error::Error>) -> bool {
        let cause = err.and_then(|err| err.cause());
        self.is_over = self.is_disk_full && matches!(cause, Some(UseError::CannotRollBack { .. }));
        self.is_over
    }

    /// One that was killed has no report.
    fn record_restore(&mut self, report: Option<Restored>, cause: Cause, before: Rc<Snapshot>) {
        let is_killed = report.is_none();
        let (step, cause) = match report {
            Some(report) if report.rolled_back => (report.step, Cause::RolledBack),
            Some(report) => (report.step, cause),
            // What its recheck has found is a later step.
            None => {
                let steps = commands::steps(&self.machine.stand_in("")).unwrap_or_default();
                let command = format!("restore-{}", self.op());
                let own = steps.into_iter().find(|step| step.command == command);
                (own.map(|step| step.id).or(self.machine.last_step()), cause)
            }
        };
        if step.is_some() {
            (self.record.cut_short).extend(is_killed.then_some(self.record.events.len()));
            self.record.events.push(self.event(step, cause, before));
        }
    }

    fn check_refusal(
        &self,
        typed: &Typed,
        expected: &Expected,
        err: crate::error::Error,
    ) -> Checked {
        let doubtful = self.record.doubtful(expected.since);
        let is_unclear = match typed {
            Typed::Rewind { when, .. }
            | Typed::Restore {
                from: Some(when), ..
            } => self.record.was_clock_set_back && !when.starts_with('s'),
            // No real Codex is asked, and that agent's transcript is in another's format.
            Typed::Retry { agent, .. } if AGENTS[*agent] == "codex" => {
                matches!(err.cause(), Some(UseError::CannotRetry { .. }))
            }
            _ => false,
        };
        let names_path = !matches!(typed, Typed::Rewind { path: None, .. } | Typed::Undo { .. });
        promise!(
            doubtful.is_everything || is_unclear || (names_path && !doubtful.is_empty()),
            "a restore is refused only for a true reason",
            "{typed:?}: {err}"
        );
        Ok(())
    }
}
