//! Carries out a restore from this process, with the daemon's leave, and finishes one that was interrupted.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use super::{Client, ClientError};
use crate::error::{Context, Result};
use crate::history::History;
use crate::protocol::{Begun, Job, Reply, Request, RestoreIntent, intent};
use crate::recorder::{Caller, Edit, OUTDATED};
use crate::rewind::{
    self, Attempt, Direct, EarlierStore, ForeignRestore, Goal, Plan, RestoreOutcome, WritableTree,
};
use crate::store::{Instant, Layout, StepId};
use crate::sys::{self, Dir, RelPath, RootDir, quoted};
use crate::tree::Doubt;

/// Whatever else belongs to the step of a restore. It is done after the paths in the workspace.
pub type Also<'a> = &'a mut dyn FnMut(&RestoreOutcome) -> Result<()>;

impl Client {
    /// Keeps other restores out until the result is dropped, and finishes one that was interrupted.
    fn take_turn(&self) -> Result<(File, Option<RestoreOutcome>)> {
        // The store's lock comes before the restore's, as it does for a daemon.
        self.call(Request::Ping)?;
        let layout = &self.workspace.layout;
        let mut turn = intent::lock(layout)?;
        let is_root = sys::is_root();
        if let Some(pending) =
            RestoreIntent::load(layout).filter(|pending| is_root && pending.user.0 != 0)
        {
            // It is finished with the rights of whoever began it.
            if !self.is_served() {
                let uid = pending.user.0;
                return Err(ClientError::AnothersRestore { uid }.into());
            }
            drop(turn);
            let location = self.workspace.clone();
            sys::thread::as_user(pending.user, || {
                Self::open(location)?.finish_pending().map(drop)
            })
            .context("cannot finish an interrupted rewind")??;
            turn = intent::lock(layout)?;
        }
        if !RestoreIntent::exists(layout) || self.tree().is_none() {
            return Ok((turn, None));
        }
        let seen = RestoreIntent::load(layout).and_then(|pending| pending.seen);
        let Reply::Rewind(Some(begun)) = self.call(Request::ResumeRewind)? else {
            return Ok((turn, None));
        };
        let seen = seen.map_or_else(|| self.history()?.steps().announcement_of(begun.step), Ok)?;
        let outcome = self.apply(&begun, seen, None, &|_, _| (), &mut |_| Ok(()))?;
        tracing::warn!(step = %begun.step, paths_left = outcome.left.len(), "finished a rewind that was interrupted");
        Ok((turn, Some(outcome)))
    }

    /// Returns once no restore is half done. If this process had to finish one, says how that went.
    pub fn finish_pending(&self) -> Result<Option<RestoreOutcome>> {
        if !RestoreIntent::exists(&self.workspace.layout) {
            return Ok(None);
        }
        Ok(self.take_turn()?.1)
    }

    /// History to plan `goal` on.
    pub fn history_for(&self, goal: &Goal) -> Result<History> {
        // It comes first, since the daemon guards what changes after the last snapshot.
        let open = |it: &EarlierStore| self.history()?.preceded_by(&Layout::new(&it.dir), &it.top);
        let earlier = goal.earlier_store().map(open).transpose()?;
        let mut history = self.history()?;
        (history.earlier, history.overmounted) = (earlier.map(Box::new), self.overmounted()?);
        Ok(history)
    }

    /// Where other file systems lie over the mount. A restore would write into those, unsaved.
    pub fn overmounted(&self) -> Result<Vec<RelPath>> {
        let Some(mount) = &self.workspace.mount else {
            return Ok(Vec::new());
        };
        let table = sys::mount::table("thread-self").context("cannot list the mounts")?;
        let is_cover = |id| (table.iter()).any(|it| it.id == id && it.device == mount.device);
        let above = table
            .iter()
            .filter(|it| it.lies_below(&mount.point) && is_cover(it.parent));
        let inside = above.filter_map(|it| {
            let path = RelPath::below(&mount.point, &it.point)?;
            // A sandbox keeps a directory writable by binding it onto itself. That is still this mount.
            let is_itself =
                it.device == mount.device && RelPath::from_root(&it.root).as_ref() == Some(&path);
            (!is_itself || it.is_read_only).then_some(path)
        });
        Ok(inside.collect())
    }

    /// Carries out a job, whose plan was made at the instant `seen`.
    pub fn restore(
        &self,
        job: Job,
        (seen, plan): (Instant, Plan),
        progress: &dyn Fn(usize, usize),
        also: Also<'_>,
    ) -> Result<(StepId, RestoreOutcome)> {
        let _turn = self.take_turn()?;
        let root = &self.workspace.root;
        if self.tree().is_none() {
            let (root, quoted) = (root.into(), quoted(root));
            return Err(ClientError::WorkspaceGone { root, quoted }.into());
        }
        let Reply::Rewind(Some(begun)) = self.call(Request::BeginRestore { job, seen })? else {
            return Err(ClientError::Unexpected.into());
        };
        let outcome = self.apply(&begun, seen, Some(plan), progress, also)?;
        Ok((begun.step, outcome))
    }

    fn apply(
        &self,
        begun: &Begun,
        seen: Instant,
        plan: Option<Plan>,
        progress: &dyn Fn(usize, usize),
        also: Also<'_>,
    ) -> Result<RestoreOutcome> {
        let layout = &self.workspace.layout;
        // The threads that build in the store know no earlier history.
        let stage = (begun.may_stage
            && begun.job.goal.earlier_store().is_none()
            && sys::may_write(&layout.dir))
        .then_some(layout);
        let history = || match self.history_for(&begun.job.goal)? {
            history if begun.job.unseen => Ok(history),
            history => Ok(history.hiding_unseen()),
        };
        let attempt = Attempt {
            goal: &begun.job.goal,
            step: begun.step,
            kind: &begun.job.kind,
            seen,
            history: &history,
            stage,
            progress,
        };
        let carry_out = |writer: &mut dyn WritableTree| rewind::carry_out(&attempt, writer, plan);
        let stager = |path: &RelPath, edits: Option<&[Edit]>| {
            let (path, edits) = (path.clone(), edits.map(<[Edit]>::to_vec));
            let staged = self.call(Request::StagePatch { path, edits });
            staged.map(drop).map_err(|_| sys::errno(OUTDATED))
        };
        let delegate = |restore: &ForeignRestore| {
            let (restore, unseen) = (restore.clone(), begun.job.unseen);
            match self.call(Request::RestoreForeign { restore, unseen }) {
                Ok(Reply::NotRestored(why)) => {
                    Err(why.map_or(Doubt::Changing, Doubt::Failed).into())
                }
                Ok(_) => Ok(()),
                Err(err) => Err(Doubt::Failed(err.to_string()).into()),
            }
        };
        let unmounted = self.local.borrow().as_ref().map(|it| it.0.by_path.clone());
        let outcome = match unmounted {
            Some(inodes) => carry_out(&mut inodes.capture(Caller::own())),
            None => self
                .open_mount()
                .and_then(|tree| carry_out(&mut Direct::with_daemon(&tree, (&stager, &delegate)))),
        };
        let outcome = outcome.and_then(|outcome| also(&outcome).map(|()| outcome));
        // If the mount went away, the goal stays, for whoever opens the store next.
        let errno = outcome.as_ref().err().and_then(|err| err.errno());
        if !matches!(errno, Some(sys::ENOTCONN | sys::ECONNABORTED)) {
            self.call(Request::EndRewind)?;
        }
        outcome
    }

    /// Makes a directory, as a change that is captured.
    pub fn make_dir(&self, path: &RelPath) -> std::io::Result<()> {
        match self.local.borrow().as_ref() {
            Some(local) => {
                let capture = local.0.by_path.capture(Caller::own());
                capture.make(path, sys::NewNode::PRIVATE_DIR).map(drop)
            }
            None => std::fs::create_dir(self.workspace.place().join(path.as_path())),
        }
    }

    /// Gives a path the present time, as a change that is captured.
    pub fn touch(&self, path: &RelPath) -> Result<()> {
        let (atime, mtime) = (sys::SetTime::Now, sys::SetTime::Now);
        let touch =
            |tree: &mut dyn WritableTree| tree.alter(path, sys::Alter::Times { atime, mtime });
        let touched = match self.local.borrow().as_ref() {
            Some(local) => touch(&mut local.0.by_path.capture(Caller::own())),
            None => touch(&mut Direct::new(&self.open_mount()?)),
        };
        let place = self.workspace.place().join(path.as_path());
        touched
            .map(drop)
            .context(format_args!("cannot change {}", sys::escape(&place)))
    }

    /// The tree as programs see it. A change to anything else would not be captured.
    fn open_mount(&self) -> Result<RootDir> {
        const DOING: &str = "cannot open the mount";
        let mount = self.workspace.mount.as_ref();
        let mount = mount.ok_or(ClientError::MountOutOfSight)?;
        let tree = RootDir::open(&mount.point)
            .or_else(|_| Dir::open_path(&mount.point).and_then(RootDir::new))
            .context(DOING)?;
        if tree.root().metadata().context(DOING)?.dev() == mount.device {
            Ok(tree)
        } else {
            Err(ClientError::MountOutOfSight.into())
        }
    }
}
