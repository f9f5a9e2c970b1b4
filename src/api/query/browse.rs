//! Looking around in history: a directory at an instant, and things by a part of their name.

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};

use jiff::tz::{Offset, TimeZone};

use super::deleted::{DeletedFile, deleted};
use super::log::LogOptions;
use super::versions::VersionName;
use crate::api::report::{PathName, Time, Unrestored, UseError, WorkName};
use crate::api::workspace::{Breadth, Workspace};
use crate::error::Result;
use crate::history::History;
use crate::store::{EntryKind, Event, Instant, Op, Seq, WorkId};
use crate::sys::{Kind, Meta, RelPath};
use crate::tree::{Split, Tree};

/// A search looks at this many paths of the live tree for each that it is asked for.
const SCANNED_PER_FOUND: usize = 7000;

/// The time zone of somebody at another machine.
#[derive(Debug, Clone, Copy)]
pub struct Zone<'a> {
    pub name: &'a str,
    /// How far it is ahead of UTC now, in case this machine does not know the name.
    pub minutes: i16,
}

/// The first few results of a search.
#[derive(Debug)]
pub struct Matches<T> {
    pub first: Vec<T>,
    /// Asking for more may find more.
    pub has_more: bool,
}

impl<T> Matches<T> {
    fn of(mut first: Vec<T>, most: usize) -> Self {
        let has_more = first.len() > most;
        first.truncate(most);
        Self { first, has_more }
    }
}

#[derive(Debug, Default)]
pub struct ListedName {
    pub path: PathName,
    pub is_dir: bool,
    pub is_link: bool,
    pub size: u64,
    /// For what had been deleted by then, when that was, and its last version.
    pub deleted: Option<(Time, VersionName)>,
    /// It has changed since.
    pub has_changed: bool,
    /// Why history cannot say what it was.
    pub doubt: Option<String>,
}

#[derive(Debug)]
pub struct Listing {
    pub time: Time,
    /// A WHEN for it that neither a time zone nor the passing of time moves.
    pub when: String,
    /// Directories first.
    pub names: Vec<ListedName>,
}

#[derive(Debug)]
pub struct FoundPrompt {
    pub id: WorkName,
    pub time: Time,
    pub text: String,
    /// The workspace that has its history.
    pub workspace: PathBuf,
}

impl ListedName {
    fn new(path: &RelPath, meta: &Meta) -> Self {
        Self {
            path: path.into(),
            is_dir: meta.is_dir(),
            is_link: meta.kind() == Kind::Symlink,
            size: meta.size,
            ..Self::default()
        }
    }

    /// What had been deleted from a path by `at`, if anything.
    fn gone(history: &History, path: &RelPath, at: Instant) -> Result<Option<Self>> {
        let Some(id) = history.index.path_id(path)? else {
            return Ok(None);
        };
        let last = history
            .index
            .last_at_path(id, at.seq.min(Seq::END.previous()).plus(1))?;
        let Some((entry, change)) = last.as_ref().and_then(|last| Some((last, last.change()?)))
        else {
            return Ok(None);
        };
        if change.op != Op::Removed || entry.seq <= history.base.start.seq {
            return Ok(None);
        }
        let deletions = history.deleted();
        let gone = deletions.recorded(entry, change, path.clone())?;
        if gone.was_temporary || history.is_hidden(path, gone.before) {
            return Ok(None);
        }
        let (from, at) = if gone.is_dir {
            // It is empty when it goes, so it is shown as it was before that step, unless the step made it.
            let earlier = deletions.before_step(&gone, path)?;
            let was_there = matches!(history.node(path, earlier), Ok(Some(it)) if it.is_dir());
            (path.clone(), if was_there { earlier } else { gone.before })
        } else {
            deletions.last_version(path, &gone)?
        };
        let node = history.sighting_at(&from, at).ok().flatten();
        let last = VersionName {
            path: (&from).into(),
            when: at.time.exact(),
        };
        Ok(Some(Self {
            deleted: Some((Time(entry.time), last)),
            ..Self::new(path, &node.map_or(change.meta, |node| node.meta))
        }))
    }
}

/// A directory as it was, with what had been deleted from it. Paths are from the workspace's root.
pub fn listing(
    workspace: &Workspace,
    when: &str,
    zone: Option<Zone<'_>>,
    dir: &Path,
) -> Result<Listing> {
    let (history, path) = (workspace.rechecked_snapshot(false)?, workspace.path(dir)?);
    let zone = zone.and_then(|Zone { name, minutes }| {
        let fixed = || Offset::from_seconds(i32::from(minutes) * 60).map(TimeZone::fixed);
        TimeZone::get(name).or_else(|_| fixed()).ok()
    });
    let (instants, start) = (history.instants(), history.base.start);
    let at = match zone.filter(|_| !instants.is_too_old(when, start)) {
        Some(zone) => instants.resolve_in(when, start, zone)?,
        None => workspace.resolve_for(&history, when, &[])?.at,
    };
    let node = history.node(&path, at).or_refuse(&path)?;
    let node = node
        .filter(|node| node.meta.is_dir())
        .ok_or_else(|| UseError::NotThereThen {
            path: (&path).into(),
            time: Time(at.time),
            hint: "choose another instant, or the directory above".into(),
        })?;
    let (touched, mut names) = (history.touched(&node)?, Vec::new());
    let mut all = history.at(at).names(&node).or_refuse(&path)?;
    if let Some(id) = history.index.path_id(&path)? {
        let earlier = history.index.touched_children(id, history.base.start.seq)?;
        all.extend(earlier.into_iter().map(|(name, _)| name));
    }
    for name in all {
        let (path, child) = (path.join(&name), history.at(at).child(&node, &name));
        names.extend(match child.split()?.transpose() {
            None => ListedName::gone(&history, &path, at)?,
            Some(child) => Some(ListedName {
                has_changed: touched.contains(&name),
                doubt: child.as_ref().err().map(ToString::to_string),
                ..ListedName::new(&path, &child.map(|child| child.meta).unwrap_or_default())
            }),
        });
    }
    names.sort_by_key(|name| !name.is_dir);
    Ok(Listing {
        time: Time(at.time),
        when: instants
            .lasting_name(at, start)?
            .unwrap_or_else(|| when.into()),
        names,
    })
}

/// The project's prompts that changed something and have `text` in them, in any case. Newest first.
/// Also returns the checkouts whose history could not be read.
pub fn find_prompts(
    workspace: &Workspace,
    text: &str,
    most: usize,
) -> Result<(Matches<FoundPrompt>, Vec<Unrestored>)> {
    let mut found = prompts_with(workspace, text, most)?;
    let mut unread = Vec::new();
    for (place, other) in workspace.other_stores() {
        match other.and_then(|other| prompts_with(&other, text, most)) {
            Ok(mut more) => found.append(&mut more),
            Err(err) => unread.push(Unrestored::new(PathName(place), err)),
        }
    }
    found.sort_by_key(|prompt| std::cmp::Reverse(prompt.time));
    let mut seen = HashSet::new();
    found.retain(|prompt| seen.insert((prompt.id, prompt.text.clone())));
    Ok((Matches::of(found, most), unread))
}

/// Those of one store, up to one more than `most`.
fn prompts_with(workspace: &Workspace, text: &str, most: usize) -> Result<Vec<FoundPrompt>> {
    let (history, wanted) = (workspace.snapshot()?, text.to_lowercase());
    let (since, mut found) = (history.base.start.seq, Vec::new());
    let prompts = history.index.of_kind(EntryKind::Prompt, since)?;
    for entry in prompts.into_iter().rev() {
        if found.len() <= most
            && let Event::Prompt { id, text, .. } = entry.event
            && text.to_lowercase().contains(&wanted)
            && history.steps().of(WorkId::Prompt(id)).is_ok()
        {
            found.push(FoundPrompt {
                id: id.into(),
                time: Time(entry.time),
                text,
                workspace: workspace.place().into(),
            });
        }
    }
    Ok(found)
}

/// The deleted files with `text` in their path, in any case, also those outside the mount. Those of
/// regenerable trees come last.
pub fn find_deleted(
    workspace: &Workspace,
    text: &str,
    most: usize,
) -> Result<Matches<DeletedFile>> {
    let options = LogOptions {
        breadth: Breadth {
            all: true,
            outside: true,
        },
        includes_regenerable: true,
        ..LogOptions::default()
    };
    let (mut files, wanted) = (deleted(workspace, &options)?.files, text.to_lowercase());
    files.retain(|file| file.path.to_string().to_lowercase().contains(&wanted));
    files.sort_by_key(|file| file.is_regenerable);
    Ok(Matches::of(files, most))
}

/// The files that are there now and have `text` in their path, in any case, outside `.git`.
pub fn find_paths(
    workspace: &Workspace,
    text: &str,
    most: usize,
    includes_regenerable: bool,
) -> Result<Matches<PathName>> {
    let (history, wanted) = (workspace.snapshot()?, text.to_lowercase());
    let rules = workspace.settings()?.path_rules()?;
    let is_source = |dir: &RelPath| matches!(rules.treatment(dir, true, None).0, Some(class) if includes_regenerable || !class.is_regenerable());
    let (mut dirs, mut found, mut scanned) = (VecDeque::from([RelPath::root()]), Vec::new(), 0);
    while found.len() <= most
        && scanned < most.saturating_mul(SCANNED_PER_FOUND)
        && let Some(dir) = dirs.pop_front()
    {
        let names = history.live_names(&dir).unwrap_or_default();
        if !includes_regenerable && names.iter().any(|name| name == crate::policy::CACHE_TAG) {
            continue;
        }
        for name in names.iter().filter(|name| *name != ".git") {
            let path = dir.join(name);
            scanned += 1;
            let is_dir = matches!(history.live_meta(&path), Ok(Some(meta)) if meta.is_dir());
            if is_dir && is_source(&path) {
                dirs.push_back(path);
            } else if !is_dir && path.to_string().to_lowercase().contains(&wanted) {
                found.push((&path).into());
            }
        }
    }
    let mut matches = Matches::of(found, most);
    matches.has_more |= !dirs.is_empty();
    Ok(matches)
}

/// The agent that this process belongs to, as the daemon sees it.
pub fn own_agent(workspace: &Workspace) -> Result<Option<String>> {
    Ok(workspace.client.info()?.agent)
}
