//! The history that a project had in a store of its own, before a larger mount took it over.
//!
//! That store is only read. Its live tree is the project as it was when the later history begins.

use super::outside::OutsideRestore;
use super::{
    Prepared, Purpose, RestoreOptions, RestoreScope, RewindOptions, Time, UseError, Workspace,
};
use crate::client::Client;
use crate::error::Result;
use crate::history::{Difference, History, Selection};
use crate::location::Location;
use crate::protocol::{Job, Request};
use crate::rewind::{EarlierStore, Goal, Target, Want};
use crate::store::StepKind;
use crate::sys::{self, RelPath};

/// The workspace that has taken a project over.
pub(super) struct Successor {
    workspace: Workspace,
    /// Where the project is in it now, and where it was at first.
    now: RelPath,
    then: RelPath,
}

impl Successor {
    pub fn history_of(&self, earlier: &Client) -> Result<History> {
        let layout = &earlier.workspace.layout;
        if std::fs::read_dir(layout.journal()).is_ok_and(|mut segments| segments.next().is_some()) {
            earlier.call(Request::Sync)?;
            earlier.release();
        }
        self.workspace.snapshot()?.preceded_by(layout, &self.then)
    }
}

impl Workspace {
    /// The store that the directory, or one above it, had before. Also its present and its first name.
    pub(super) fn earlier_store(
        &self,
        history: &History,
    ) -> Result<Option<(Location, RelPath, RelPath)>> {
        let own = self.location();
        for now in self.here().ancestors().chain([RelPath::root()]) {
            let then = history.directory_origin(&now, history.base.start.seq)?;
            let root = own
                .root
                .join(then.as_path())
                .components()
                .collect::<std::path::PathBuf>();
            let stores = [Location::usual_store(&root), Location::system_store(&root)].into_iter();
            let mut others = stores.filter(|store| {
                store.exists()
                    && store
                        .dir
                        .canonicalize()
                        .is_ok_and(|dir| dir != own.layout.dir)
            });
            if let Some(layout) =
                others.find(|store| store.last_served() < own.layout.last_served())
            {
                return Ok(Some((
                    Location {
                        root,
                        layout,
                        mount: None,
                    },
                    now,
                    then,
                )));
            }
        }
        Ok(None)
    }

    /// The same directory in its earlier history.
    pub fn earlier(self) -> Result<Self> {
        let found = self.earlier_store(&self.snapshot()?)?;
        let (location, now, then) = found.ok_or_else(|| UseError::NoEarlierHistory {
            dir: (&self.dir).into(),
        })?;
        let dir = location.root.join(
            self.here()
                .rebased(&now, &RelPath::root())
                .unwrap_or_default()
                .as_path(),
        );
        let client = Client::open(location)?;
        Ok(Self {
            successor: Some(Box::new(Successor {
                workspace: self,
                now,
                then,
            })),
            ..Self::with(client, dir)
        })
    }

    /// The workspace that has the instant `when`: this one, or else its earlier history.
    pub fn at(self, when: &str) -> Result<Self> {
        let history = self.snapshot()?;
        if self.earlier_store(&history)?.is_none()
            || history.resolve(when).is_ok()
            || crate::store::WorkId::parse(when).is_some()
        {
            return Ok(self);
        }
        let earlier = Self::open(&self.dir)?.earlier()?;
        let old = earlier.snapshot()?;
        Ok(
            if old.resolve(when).is_ok() || old.is_too_old(when, old.base.start) {
                earlier
            } else {
                self
            },
        )
    }

    /// The workspace that changes are made in.
    pub(super) fn acting(&self) -> &Self {
        self.successor
            .as_ref()
            .map_or(self, |successor| &successor.workspace)
    }

    pub(super) fn restore_from_earlier(
        &self,
        successor: &Successor,
        options: &RestoreOptions,
    ) -> Result<Prepared> {
        let history = self.snapshot()?;
        let goal = self.undeletion(&history, &Default::default(), &options.paths)?;
        let later = successor.workspace.snapshot()?;
        if let Some(path) = goal
            .targets
            .iter()
            .map(|target| successor.now.join(target.path.as_path()))
            .find(|path| matches!(later.live_meta(path), Ok(Some(_))))
        {
            let path = successor.workspace.as_typed(&path);
            return Err(UseError::StillThere {
                quoted: sys::quoted(&path.0),
                path,
            }
            .into());
        }
        successor.prepare(&self.client, goal, &options.command, |scope| {
            Purpose::Restore { scope }
        })
    }

    pub(super) fn rewind_to_earlier(
        &self,
        successor: &Successor,
        options: &RewindOptions,
    ) -> Result<Prepared> {
        let (history, later) = (self.snapshot()?, successor.workspace.snapshot()?);
        let at = history.resolve(&options.when)?;
        let mut selection = self.select(
            &history,
            &Default::default(),
            &self.specs(&history, &options.paths)?,
        )?;
        if options.paths.is_empty() && !options.all {
            selection = Selection::of([self.repository(&history, &[at])?.then]);
        }
        selection.skips_git = options.keep_git;
        // Only what differs in either history is read.
        let project = Selection {
            top: successor.now.clone(),
            ..Selection::of([successor.now.clone()])
        };
        let since = later.changes_in(later.base.start, History::NOW, &project)?;
        let inside = |path: &RelPath| {
            path.rebased(&successor.now, &RelPath::root())
                .or_else(|| path.rebased(&successor.then, &RelPath::root()))
        };
        let mut paths: Vec<RelPath> = since
            .iter()
            .flat_map(|change| change.paths())
            .filter_map(inside)
            .filter(|path| selection.contains(path))
            .collect();
        let before = history.changes_in(at, History::NOW, &selection)?;
        paths.extend(before.iter().flat_map(|change| change.paths()).cloned());
        paths.retain(|path| !path.is_root());
        let mut prepared = successor.prepare(
            &self.client,
            Goal::rewind(&paths, at),
            &options.command,
            |scope| Purpose::Rewind {
                time: Time(at.time),
                scope,
                extent: RestoreScope::Paths,
            },
        )?;
        let unknown = before
            .into_iter()
            .filter_map(|change| match change.difference {
                Difference::Unknown(doubt) => {
                    Some((successor.now.join(change.path.as_path()), doubt))
                }
                _ => None,
            });
        prepared.add_doubts(unknown.collect());
        Ok(prepared)
    }
}

impl Successor {
    /// Prepares, in the later workspace, what `goal` wants of the earlier history.
    fn prepare(
        &self,
        earlier: &Client,
        goal: Goal,
        command: &str,
        purpose: impl FnOnce(Vec<super::PathName>) -> Purpose,
    ) -> Result<Prepared> {
        let workspace = &self.workspace;
        let mut history = workspace.settled_history()?;
        history.earlier = Some(Box::new(self.history_of(earlier)?));
        let store = EarlierStore {
            dir: earlier.workspace.layout.dir.clone().into(),
            top: self.then.clone(),
        };
        let target = |old: Target| {
            let Want::As { from, at } = old.want else {
                return None;
            };
            Some(Target {
                path: self.now.join(old.path.as_path()),
                want: Want::Earlier {
                    store: store.clone(),
                    from,
                    then: at,
                    at: history.base.start,
                },
                deep: old.deep,
            })
        };
        let goal = Goal::partial(goal.targets.into_iter().filter_map(target).collect());
        let scope = workspace.scope(&history, &[], false)?;
        let purpose = purpose(scope.names(goal.targets.iter().map(|target| &target.path)));
        let job = Job {
            goal,
            command: command.into(),
            kind: StepKind::Rewind,
            reverts: Vec::new(),
            unseen: false,
        };
        let mut prepared =
            workspace.prepare(&history, scope, job, OutsideRestore::default(), purpose)?;
        prepared.needs_confirmation = true;
        Ok(prepared)
    }
}
