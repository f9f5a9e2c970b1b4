//! Looking around in history: a directory at an instant, and things by a part of their name.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::api::report::{PathName, Time, UseError, WorkName};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::History;
use crate::store::{EntryKind, Event, Op, Seq};
use crate::sys::{Kind, RelPath};
use crate::tree::{Node, Split};

/// A search for paths looks at no more of the live tree than this.
const MOST_SCANNED: usize = 200_000;

#[derive(Debug)]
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

fn deleted_names(
    history: &History,
    dir: &Node,
    present: &HashSet<PathName>,
) -> Result<Vec<ListedName>> {
    let (index, mut names) = (&history.index, Vec::new());
    for (name, id) in index
        .path_id(&dir.path)?
        .map(|id| index.touched_children(id, history.base.start.seq))
        .transpose()?
        .unwrap_or_default()
    {
        let path = PathName::from(&dir.path.join(name));
        let Some(entry) = index
            .last_at_path(id, dir.at.seq.min(Seq::END.previous()).plus(1))?
            .filter(|_| !present.contains(&path))
        else {
            continue;
        };
        // What lived for less than a second was a program's temporary file.
        let lasted =
            |meta: &crate::sys::Meta| meta.btime.plus(crate::sys::clock::SECOND) < entry.time;
        if let Some(change) = entry
            .change()
            .filter(|change| change.op == Op::Removed && lasted(&change.meta))
        {
            // A directory is empty when it goes, so it is shown as it was before that step.
            let before = if change.meta.is_dir() {
                history
                    .steps()
                    .bounds(&history.steps().get(change.by.step)?)?
                    .0
            } else {
                entry.just_before()
            };
            let (is_dir, is_link) = (change.meta.is_dir(), change.meta.kind() == Kind::Symlink);
            names.push(ListedName {
                path,
                is_dir,
                is_link,
                size: change.meta.size,
                last_seen: Some(Time(before.time)),
                has_changed: false,
                doubt: None,
            });
        }
    }
    Ok(names)
}

/// A directory as it was, with what had been deleted from it. Paths are from the workspace's root.
pub fn listing(workspace: &Workspace, when: &str, dir: &Path) -> Result<Listing> {
    let (history, path) = (workspace.rechecked_snapshot(false)?, workspace.path(dir)?);
    let at = workspace.resolve_for(&history, when, &[])?.at;
    let node = history
        .node(&path, at)
        .or_refuse(&path)?
        .filter(|node| node.meta.is_dir());
    let node = node.ok_or_else(|| UseError::NotThereThen {
        path: (&path).into(),
        time: Time(at.time),
        hint: "choose another instant, or the directory above".into(),
    })?;
    let (touched, mut names) = (history.touched(&node)?, Vec::new());
    for name in history.candidates(&node).or_refuse(&path)? {
        let (meta, doubt) = match history.child(&node, &name).split()? {
            Ok(None) => continue,
            Ok(Some(child)) => (child.meta, None),
            Err(doubt) => (Default::default(), Some(doubt.to_string())),
        };
        let (is_dir, is_link, has_changed) = (
            meta.is_dir(),
            meta.kind() == Kind::Symlink,
            touched.contains(&name),
        );
        names.push(ListedName {
            path: (&path.join(name)).into(),
            is_dir,
            is_link,
            size: meta.size,
            last_seen: None,
            has_changed,
            doubt,
        });
    }
    names.extend(deleted_names(
        &history,
        &node,
        &names.iter().map(|name| name.path.clone()).collect(),
    )?);
    names.sort_by(|one, other| (!one.is_dir, &one.path).cmp(&(!other.is_dir, &other.path)));
    Ok(Listing {
        time: Time(at.time),
        names,
    })
}

/// The prompts that changed something and have `text` in them, in any case. Newest first.
pub fn find_prompts(workspace: &Workspace, text: &str, most: usize) -> Result<Vec<FoundPrompt>> {
    let (history, wanted) = (workspace.snapshot()?, text.to_lowercase());
    let prompts = history
        .index
        .of_kind(EntryKind::Prompt, history.base.start.seq)?
        .into_iter()
        .rev();
    let found = prompts.filter_map(|entry| match entry.event {
        Event::Prompt { id, text, .. } if text.to_lowercase().contains(&wanted) => {
            Some(FoundPrompt {
                id: id.into(),
                time: Time(entry.time),
                text,
            })
        }
        _ => None,
    });
    Ok(found
        .filter(|prompt| history.steps().of(prompt.id.0).is_ok())
        .take(most)
        .collect())
}

/// The files that are there now and have `text` in their path, outside `.git` and regenerable trees.
pub fn find_paths(workspace: &Workspace, text: &str, most: usize) -> Result<Vec<PathName>> {
    let (history, rules, wanted) = (
        workspace.snapshot()?,
        workspace.settings()?.path_rules()?,
        text.to_lowercase(),
    );
    let (mut dirs, mut found, mut scanned) = (
        std::collections::VecDeque::from([RelPath::root()]),
        Vec::new(),
        0,
    );
    while let Some(dir) = dirs
        .pop_front()
        .filter(|_| found.len() < most && scanned < MOST_SCANNED)
    {
        let names = history.live_names(&dir).unwrap_or_default();
        if names.iter().any(|name| name == crate::policy::CACHE_TAG) {
            continue;
        }
        for path in names
            .iter()
            .filter(|name| *name != ".git")
            .map(|name| dir.join(name))
        {
            scanned += 1;
            let is_dir = matches!(history.live_meta(&path), Ok(Some(meta)) if meta.is_dir());
            if is_dir
                && rules
                    .treatment(&path, true, None)
                    .0
                    .is_some_and(|class| !class.is_regenerable())
            {
                dirs.push_back(path);
            } else if !is_dir && path.to_string().to_lowercase().contains(&wanted) {
                found.push((&path).into());
            }
        }
    }
    found.truncate(most);
    Ok(found)
}

/// Where a step, prompt or session worked: the top of its repository, or else the workspace.
pub fn place_of_work(workspace: &Workspace, id: WorkName) -> Result<PathBuf> {
    let history = workspace.snapshot()?;
    let span = history.steps().of(id.0)?.remove(0);
    let first_path = || {
        Some(
            history
                .index
                .entry(span.first)
                .ok()??
                .change()?
                .path
                .parent(),
        )
    };
    let top = span
        .step
        .directory
        .clone()
        .or_else(first_path)
        .map(|dir| history.repositories().repository_of(&dir));
    Ok(workspace
        .place()
        .join(top.unwrap_or_default().as_path())
        .components()
        .collect())
}

/// The agent that this process belongs to, as the daemon sees it.
pub fn own_agent(workspace: &Workspace) -> Result<Option<String>> {
    Ok(workspace.client.info()?.agent)
}
