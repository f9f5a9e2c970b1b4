//! Makes snapshots and recovers from them, and holds both to the record.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use super::commands::{self, Typed};
use super::fault::{Checked, promise};
use super::machine::{Machine, rel};
use super::record::Record;
use super::repository::{self, Contents, Damaged};
use super::scenario::{Earlier, SKIPPED};
use super::snapshot::{Snapshot, Version, ancestors, join, overlap, within};
use crate::backup::{self, BackupScope, Recovered, Recovery, RecoveryProgress, SnapshotTree};
use crate::client::Client;
use crate::error::Result;
use crate::history::History;
use crate::location::Location;
use crate::policy::Action;
use crate::store::Instant;
use crate::tree::{Node, OrDoubt, Split, Tree};

/// A snapshot, and what it should have.
pub struct Backup {
    label: backup::Snapshot,
    contents: Contents,
    /// The paths that it says it lacks, each with the reason.
    missing: Vec<(String, String)>,
    op: Earlier,
}

/// Whether it is neither regenerable nor skipped.
fn is_included(tree: &Snapshot, path: &str) -> bool {
    let is_cache = |dir: &str| dir.rsplit('/').next() == Some("node_modules") && tree.is_dir(dir);
    !within(path, SKIPPED) && !is_cache(path) && !ancestors(path).any(is_cache)
}

/// The paths of either tree that a backup is about.
fn included(trees: [&Snapshot; 2]) -> BTreeSet<&str> {
    let mut paths = BTreeSet::from_iter(trees.iter().flat_map(|tree| tree.paths()));
    paths.retain(|path| trees.iter().all(|tree| is_included(tree, path)));
    paths
}

fn without_holes(version: Option<&Rc<Version>>) -> Option<Version> {
    let data = Vec::new();
    version.map(|it| Version {
        data,
        ..(**it).clone()
    })
}

impl Backup {
    /// `refresh` may let others change the tree. `on_listed` is called before any file is read.
    pub fn take(
        client: &Client,
        (op, number): (Earlier, usize),
        refresh: &dyn Fn() -> Result<History>,
        on_listed: &dyn Fn(),
    ) -> Result<Self> {
        let layout = &client.workspace.layout;
        let scope = BackupScope::new(&vec![(Action::Skip, format!("/{SKIPPED}"))], layout)?;
        let mut tree = SnapshotTree::take(layout, client.tree(), &scope, None, refresh)?;
        on_listed();
        let mut contents = repository::read(&mut tree, refresh);
        while !tree.failures.is_empty() {
            tree.leave_out_failures()?;
            contents = repository::read(&mut tree, refresh);
        }
        let missing = tree.manifest.summary().missing.into_iter();
        Ok(Self {
            label: backup::Snapshot {
                id: number.to_string(),
                time: tree.manifest.at.time,
                ..Default::default()
            },
            contents,
            missing: missing.map(|(path, why)| (path.to_string(), why)).collect(),
            op,
        })
    }

    fn lacks(&self, path: &str) -> bool {
        self.missing.iter().any(|(top, _)| within(path, top))
    }

    /// It is the tree of its instant, but for what it names.
    pub fn check(&self, record: &Record) -> Checked {
        let (moment, files) = (&record.moments[self.op], rel("files"));
        let tree = &*moment.tree;
        let stored = |path: &str| self.contents.get(&rel(&join("files", path)));
        for path in tree
            .paths()
            .filter(|it| is_included(tree, it) && !self.lacks(it))
        {
            let has = stored(path).map(|it| Version {
                mode: it.meta.mode,
                bytes: it.bytes.clone(),
                xattrs: it.xattrs.clone(),
                data: Vec::new(),
            });
            promise!(
                has == without_holes(tree.at(path)),
                "a snapshot is the tree of its instant",
                "{path} was {:?}, and it has {has:?}",
                tree.at(path)
            );
        }
        for path in self
            .contents
            .keys()
            .filter_map(|it| it.rebased(&files, &rel("")))
        {
            let name = path.to_string();
            promise!(
                path.is_root() || (tree.has(&name) && is_included(tree, &name)),
                "a snapshot has nothing else",
                "it has {name}"
            );
        }
        for (path, reason) in &self.missing {
            let mut busy = record
                .events_since(self.op)
                .iter()
                .flat_map(|it| it.touched());
            promise!(
                record.is_short_of_room && busy.any(|busy| overlap(busy, path)),
                "a snapshot lacks a path only for a true reason",
                "{path}: {reason}"
            );
        }
        Ok(())
    }
}

/// A recovery from the latest snapshot that has ended.
struct Outcome<'a> {
    record: &'a Record,
    backup: &'a Backup,
    report: Recovered,
    dir: &'a Path,
    is_damaged: bool,
}

/// Recovers from the latest of `backups`, looks at each earlier moment, and rewinds to that before `to`.
pub fn recover(
    machine: &Machine,
    record: &Record,
    backups: &[Backup],
    (damage, to): (u8, Earlier),
) -> Checked {
    let Some(backup) = backups.last() else {
        return Ok(());
    };
    let dir = &machine
        .root
        .with_file_name(format!("recovered-{}", record.moments.len()));
    let recovery = Recovery {
        repository: &Damaged {
            snapshots: backups.iter().map(|it| &it.contents).collect(),
            seed: damage,
        },
        series: &Vec::from_iter(backups.iter().map(|it| it.label.clone())),
        chosen: backups.len() - 1,
        dir,
        layout: &Location::usual_store(dir),
        is_home: false,
        on_part: &|_| (),
    };
    let outcome = Outcome {
        record,
        backup,
        report: recovery.run(RecoveryProgress::new(&backup.label, None))?,
        dir,
        is_damaged: damage != 0 || !backup.missing.is_empty(),
    };
    machine.pause();
    outcome.check_files()?;
    let Some(until) = outcome.report.history_until else {
        return Ok(());
    };
    let last = backups.iter().rfind(|it| it.label.time == until);
    let last = last.map_or(0, |it| it.op);
    machine.elsewhere(|| {
        outcome.check_history(last)?;
        outcome.check_rewind(to.min(last))
    })
}

impl Outcome<'_> {
    fn read(&self) -> Snapshot {
        Snapshot::read(self.dir, &Snapshot::default()).expect("the tree can be read")
    }

    fn check_files(&self) -> Checked {
        let (report, wanted) = (&self.report, &*self.record.moments[self.backup.op].tree);
        let (got, has_list) = (
            self.read(),
            report.history_until == Some(self.backup.label.time),
        );
        let named = report
            .missing
            .keys()
            .chain(report.older.iter().map(|it| &it.0));
        let named = Vec::from_iter(named);
        promise!(
            self.is_damaged || (named.is_empty() && has_list && report.damaged_versions.is_empty()),
            "a recovery lacks something only for a true reason",
            "{report:?}"
        );
        let is_named = |path: &str| rel(path).within_any(named.iter().copied());
        for path in included([wanted, &got])
            .into_iter()
            .filter(|it| !is_named(it))
        {
            // Only history's list has the holes, and says what the snapshot lacked.
            let is_same = match has_list {
                true => wanted.at(path) == got.at(path),
                false => {
                    without_holes(wanted.at(path)) == without_holes(got.at(path))
                        || self.backup.lacks(path)
                }
            };
            promise!(
                is_same,
                "a recovery is exact or names each difference",
                "{path} was {:?}, and is {:?}: {report:?}",
                wanted.at(path),
                got.at(path)
            );
            let [had, has] = [wanted, &got].map(|tree| {
                let names = tree
                    .inode(path)
                    .into_iter()
                    .flat_map(|it| tree.names_of(it));
                Vec::from_iter(names.filter(|it| is_included(wanted, it) && !is_named(it)))
            });
            promise!(
                had == has || !has_list,
                "a recovery keeps hard links",
                "{had:?} were one file, and now {has:?} are"
            );
        }
        Ok(())
    }

    /// The time of a moment that history can be held to.
    fn time_before(&self, op: Earlier) -> Option<String> {
        let record = self.record;
        let is_known = op >= record.expired_before && record.blurred_with(op).is_empty();
        record.time_before(op).filter(|_| is_known)
    }

    /// Whether the recovered history need not know what `path` was before the operation `op`.
    fn may_doubt(&self, path: &str, op: Earlier) -> bool {
        let since = self.record.moments[op].events;
        let names = ancestors(path).chain([path]).map(str::to_owned).collect();
        let names = self.record.related(names, since);
        self.is_damaged
            || self.record.doubtful(op).covers(path)
            || names.iter().any(|name| name.contains("node_modules"))
    }

    /// Each moment up to that before `last` is given exactly, or with a doubt.
    fn check_history(&self, last: Earlier) -> Checked {
        let client = Machine::client_of(self.dir)?;
        let (history, now) = (client.history()?, self.read());
        for op in 0..=last {
            let moments = &self.record.moments;
            let is_new = op == 0 || moments[op].events != moments[op - 1].events;
            let time = self.time_before(op).filter(|_| is_new);
            let at = match time.map(|time| history.instants().resolve(&time)) {
                Some(Err(_)) if self.record.was_clock_set_back => continue,
                Some(at) => at?,
                None => continue,
            };
            let then = &*moments[op].tree;
            for path in included([then, &now]) {
                match version_at(&history, path, at).split()? {
                    Ok(got) => promise!(
                        got == without_holes(then.at(path)) || is_in_doubt(&history, path, at)?,
                        "a recovered history gives no wrong version",
                        "before operation {op}, {path} was {:?}, and it gives {got:?}: {:?}",
                        then.at(path),
                        self.report
                    ),
                    Err(doubt) => promise!(
                        self.may_doubt(path, op),
                        "a recovered history doubts only for a true reason",
                        "before operation {op}, {path}: {doubt}"
                    ),
                }
            }
        }
        Ok(())
    }

    /// As `recover --at` does it.
    fn check_rewind(&self, to: Earlier) -> Checked {
        let Some(when) = self
            .time_before(to)
            .filter(|_| !self.record.was_clock_set_back)
        else {
            return Ok(());
        };
        let (path, unseen) = (None, self.record.has_baseline);
        let typed = Typed::Rewind { when, path, unseen };
        let report = commands::preview(self.dir, &typed, "recover")?.commit()?;
        let (wanted, got) = (&*self.record.moments[to].tree, self.read());
        let left = Vec::from_iter(report.unrestored.iter().chain(&report.uncovered));
        for path in included([wanted, &got]) {
            let is_named = left
                .iter()
                .any(|it| it.path == "." || overlap(path, &it.path));
            // A directory stays for the sake of a cache in it.
            let holds_cache = !wanted.has(path)
                && got
                    .paths()
                    .any(|it| within(it, path) && !is_included(&got, it));
            promise!(
                wanted.at(path) == got.at(path) || is_named || holds_cache,
                "a rewind of a recovery is exact or names each difference",
                "{path} should be {:?}, and is {:?}: {report}",
                wanted.at(path),
                got.at(path)
            );
        }
        Ok(())
    }
}

/// Without its holes.
fn version_at(history: &History, path: &str, at: Instant) -> OrDoubt<Option<Version>> {
    let tree = history.at(at);
    let version = |node: Node| {
        let extras = tree.extras(&node)?;
        let bytes = node.is_file().then(|| tree.bytes(&node, u64::MAX));
        Ok(Version {
            mode: node.meta.mode,
            bytes: bytes
                .transpose()?
                .flatten()
                .or(extras.link)
                .unwrap_or_default(),
            xattrs: extras.xattrs,
            data: Vec::new(),
        })
    };
    tree.node(&rel(path))?.map(version).transpose()
}

/// Whether history says of `path`, or of a directory above it, that it may not know all that was there.
fn is_in_doubt(history: &History, path: &str, at: Instant) -> Result<bool> {
    for dir in [path, ""].into_iter().chain(ancestors(path)) {
        if let Ok(Some(dir)) = history.node(&rel(dir), at).split()?
            && dir.is_dir()
            && history.directory_doubt(&dir)?.is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}
