//! Looking around in history: a directory at an instant, and things by a part of their name.

use std::collections::VecDeque;
use std::path::Path;

use crate::api::report::{PathName, Time, UseError, WorkName};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::History;
use crate::store::{EntryKind, Event, Instant, Op, Seq, WorkId};
use crate::sys::clock::SECOND;
use crate::sys::{Kind, Meta, RelPath};
use crate::tree::{Split, Tree};

/// A search for paths looks at no more of the live tree than this.
const MOST_SCANNED: usize = 200_000;

#[derive(Debug, Default)]
pub struct ListedName {
    pub path: PathName,
    pub is_dir: bool,
    pub is_link: bool,
    pub size: u64,
    /// For what had been deleted by then, the last instant that it was there.
    pub last_seen: Option<Time>,
    /// It has changed since.
    pub has_changed: bool,
    /// Why history cannot say what it was.
    pub doubt: Option<String>,
}

#[derive(Debug)]
pub struct Listing {
    pub time: Time,
    /// Directories first.
    pub names: Vec<ListedName>,
}

#[derive(Debug)]
pub struct FoundPrompt {
    pub id: WorkName,
    pub time: Time,
    pub text: String,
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
        // What lived for less than a second was a program's temporary file.
        let lasted = change.meta.btime.plus(SECOND) < entry.time;
        if change.op != Op::Removed || !lasted || entry.seq <= history.base.start.seq {
            return Ok(None);
        }
        // A directory is empty when it goes, so it is shown as it was before that step.
        let before = if change.meta.is_dir() {
            let step = history.steps().get(change.by.step)?;
            history.steps().bounds(&step)?.0
        } else {
            entry.just_before()
        };
        Ok(Some(Self {
            last_seen: Some(Time(before.time)),
            ..Self::new(path, &change.meta)
        }))
    }
}

/// A directory as it was, with what had been deleted from it. Paths are from the workspace's root.
pub fn listing(workspace: &Workspace, when: &str, dir: &Path) -> Result<Listing> {
    let (history, path) = (workspace.rechecked_snapshot(false)?, workspace.path(dir)?);
    let at = workspace.resolve_for(&history, when, &[])?.at;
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
        names,
    })
}

/// The prompts that changed something and have `text` in them, in any case. Newest first.
pub fn find_prompts(workspace: &Workspace, text: &str, most: usize) -> Result<Vec<FoundPrompt>> {
    let (history, wanted) = (workspace.snapshot()?, text.to_lowercase());
    let (since, mut found) = (history.base.start.seq, Vec::new());
    let prompts = history.index.of_kind(EntryKind::Prompt, since)?;
    for entry in prompts.into_iter().rev() {
        if found.len() < most
            && let Event::Prompt { id, text, .. } = entry.event
            && text.to_lowercase().contains(&wanted)
            && history.steps().of(WorkId::Prompt(id)).is_ok()
        {
            let (id, time) = (id.into(), Time(entry.time));
            found.push(FoundPrompt { id, time, text });
        }
    }
    Ok(found)
}

/// The files that are there now and have `text` in their path, outside `.git` and regenerable trees.
pub fn find_paths(workspace: &Workspace, text: &str, most: usize) -> Result<Vec<PathName>> {
    let (history, wanted) = (workspace.snapshot()?, text.to_lowercase());
    let rules = workspace.settings()?.path_rules()?;
    let is_source = |dir: &RelPath| matches!(rules.treatment(dir, true, None).0, Some(class) if !class.is_regenerable());
    let (mut dirs, mut found, mut scanned) = (VecDeque::from([RelPath::root()]), Vec::new(), 0);
    while let Some(dir) = dirs
        .pop_front()
        .filter(|_| found.len() < most && scanned < MOST_SCANNED)
    {
        let names = history.live_names(&dir).unwrap_or_default();
        if names.iter().any(|name| name == crate::policy::CACHE_TAG) {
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
    found.truncate(most);
    Ok(found)
}

/// The agent that this process belongs to, as the daemon sees it.
pub fn own_agent(workspace: &Workspace) -> Result<Option<String>> {
    Ok(workspace.client.info()?.agent)
}
