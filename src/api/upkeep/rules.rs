//! Which paths are skipped, kept longer, or protected from agents.

use std::path::Path;

use serde::Serialize;

use crate::api::mounts::send_settings;
use crate::api::report::{PathName, Report, Time, UseError, joined};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::{History, Ignores, Usage};
use crate::policy::{Action, Rule, Rules, edit, has_cache_tag};
use crate::protocol::{Config, Info, Request};
use crate::store::Class;
use crate::sys::RelPath;

/// What takes less room than this is not worth a rule.
const WORTH_A_RULE: u64 = 1 << 20;

#[derive(Debug, Serialize)]
pub struct ChangedRule {
    pub action: Action,
    pub pattern: String,
    /// Room was short, so the history of skipped paths was dropped, which freed this many bytes.
    #[serde(skip)]
    pub freed: Option<u64>,
}

impl Report for ChangedRule {}
impl Report for Vec<ChangedRule> {}

#[derive(Debug, Serialize)]
pub struct ListedRule {
    pub action: Action,
    pub pattern: String,
    pub hits: u64,
    pub last_used: Option<Time>,
}

impl Report for Vec<ListedRule> {}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PathTreatment {
    Skip,
    Keep,
    Capture,
    Regenerable,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub path: PathName,
    pub treatment: PathTreatment,
    /// The pattern of the `skip` or `keep` rule that decides.
    pub rule: Option<String>,
    pub protected_by: Option<String>,
    /// Where the other file system that it lies on is mounted. Nothing there is captured.
    pub mount: Option<PathName>,
    /// The regenerable tree that it lies in.
    #[serde(skip)]
    pub tree: Option<PathName>,
}

impl Report for Explanation {}

#[derive(Debug, Serialize)]
pub struct SuggestedRule {
    pub action: Action,
    pub pattern: String,
    pub bytes: u64,
    pub changes: u64,
    pub reason: &'static str,
}

impl Report for Vec<SuggestedRule> {}

/// A rule that the judge has made of the user's words.
#[derive(Debug, Serialize)]
pub struct ProposedRule {
    /// `skip`, `keep`, `protect`, or `never` for what is not to be saved outside the mount.
    pub action: &'static str,
    pub pattern: String,
    pub added: bool,
    #[serde(skip)]
    section: &'static str,
}

impl Report for Vec<ProposedRule> {}

fn has_rule(rules: &Rules, path: &RelPath, is_dir: bool) -> bool {
    [Action::Skip, Action::Keep, Action::Protect]
        .iter()
        .any(|&action| rules.find(action, path, is_dir).is_some())
}

/// A pattern that matches just this path.
fn pattern_for(path: &RelPath, is_dir: bool) -> String {
    let mut literal = String::new();
    for letter in path.as_path().to_string_lossy().chars() {
        literal.extend("*?[\\".contains(letter).then_some('\\'));
        literal.push(letter);
    }
    format!("/{literal}{}", if is_dir { "/" } else { "" })
}

/// The pattern for the outermost ignored or regenerable tree that `usage` lies in.
pub(in crate::api) fn skippable_tree(
    usage: &Usage,
    rules: &Rules,
    ignores: &Ignores<'_>,
) -> Option<String> {
    let is_dir = |path: &RelPath| usage.is_dir || *path != usage.path;
    let ignored = usage
        .path
        .ancestors()
        .filter(|path| ignores.covers(path, is_dir(path)))
        .last();
    let tree = if usage.is_regenerable {
        usage.path.clone()
    } else {
        ignored?
    };
    (!tree.in_git_dir() && !has_rule(rules, &tree, is_dir(&tree)))
        .then(|| pattern_for(&tree, is_dir(&tree)))
}

fn rules_in_force(workspace: &Workspace) -> Result<Rules> {
    workspace.client.info()?.config.settings()?.path_rules()
}

fn add_pattern(
    workspace: &Workspace,
    list: (&str, &str),
    pattern: &str,
    is_global: bool,
) -> Result<()> {
    let action = Action::ALL
        .into_iter()
        .find(|action| action.word() == list.1)
        .unwrap_or(Action::Skip);
    action
        .check(pattern)
        .map_err(|cause| UseError::BadPattern { cause })?;
    workspace.client.authorize("change rules or settings")?;
    Config::of(workspace.location())?;
    let source = workspace.location().settings_source();
    source.as_owner(|| {
        edit::set_listed(&source.files[usize::from(!is_global)], list, pattern, true)
    })?;
    send_settings(workspace)
}

pub fn add_rule(
    workspace: &Workspace,
    action: Action,
    pattern: &str,
    is_global: bool,
) -> Result<ChangedRule> {
    add_pattern(workspace, ("rules", action.word()), pattern, is_global)?;
    let (info, layout) = (workspace.client.info()?, &workspace.location().layout);
    let is_short = is_near_quota(&info) || info.above_floor < 0 || layout.has_refused_for_quota();
    let freed = (action == Action::Skip && is_short)
        .then(|| workspace.client.call(Request::Collect { before: None }))
        .transpose()?;
    Ok(ChangedRule {
        action,
        pattern: pattern.into(),
        freed: freed.map(|_| info.store_bytes.saturating_sub(layout.disk_use())),
    })
}

/// `only` is the word of the one action that is meant, if any.
pub fn remove_rules(
    workspace: &Workspace,
    only: Option<&str>,
    pattern: &str,
) -> Result<Vec<ChangedRule>> {
    workspace.client.authorize("change rules or settings")?;
    let (source, mut removed) = (workspace.location().settings_source(), Vec::new());
    let is_meant = |action: &Action| only.is_none_or(|word| word == action.word());
    for action in Action::ALL.into_iter().filter(is_meant) {
        let list = ("rules", action.word());
        for file in &source.files {
            if source.as_owner(|| edit::set_listed(file, list, pattern, false))? {
                removed.push(ChangedRule {
                    action,
                    pattern: pattern.into(),
                    freed: None,
                });
            }
        }
    }
    if removed.is_empty() {
        let words = joined(only.into_iter().chain([pattern]), " ").into();
        return Err(UseError::NoSuchRule { words }.into());
    }
    send_settings(workspace).map(|()| removed)
}

pub fn list_rules(workspace: &Workspace) -> Result<Vec<ListedRule>> {
    let hits = workspace.client.info()?.hits.into_iter();
    Ok(hits
        .map(|it| ListedRule {
            action: it.action,
            pattern: it.pattern,
            hits: it.count,
            last_used: (it.count > 0).then_some(Time(it.last)),
        })
        .collect())
}

pub fn explain(workspace: &Workspace, typed: &Path) -> Result<Explanation> {
    let (path, rules) = (workspace.path(typed)?, rules_in_force(workspace)?);
    let mut cursor = workspace.client.tree().map(|tree| tree.cursor());
    let meta = cursor.as_mut().and_then(|cursor| cursor.meta(&path).ok()?);
    let is_dir = typed.as_os_str().as_encoded_bytes().ends_with(b"/")
        || meta.is_some_and(|meta| meta.is_dir());
    let is_tagged = |dir: &RelPath| {
        cursor
            .iter_mut()
            .any(|it| it.dir(dir).is_ok_and(has_cache_tag))
    };
    let tagged = path.ancestors().filter(is_tagged).last();
    let (class, rule) =
        rules.treatment(&path, is_dir, tagged.map(|dir| dir.names().count() as u32));
    let mut mounts = workspace.client.overmounted()?.into_iter();
    let mount = mounts.find(|top| class.is_some() && path.within(top));
    let (treatment, tree) = match class.filter(|_| mount.is_none()) {
        None => (PathTreatment::Skip, None),
        Some(Class::Keep) => (PathTreatment::Keep, None),
        Some(Class::Source) => (PathTreatment::Capture, None),
        Some(Class::Regenerable { depth }) => (
            PathTreatment::Regenerable,
            Some(PathName(path.names().take(depth as usize).collect())),
        ),
    };
    let pattern = |rule: &Rule| rule.pattern.clone();
    Ok(Explanation {
        path: (&path).into(),
        treatment,
        rule: rule.filter(|_| mount.is_none()).map(pattern),
        protected_by: rules.find(Action::Protect, &path, is_dir).map(pattern),
        mount: mount.as_ref().map(Into::into),
        tree,
    })
}

/// Proposes `skip` rules for what fills the store and can be made again.
pub fn suggest_rules(workspace: &Workspace) -> Result<Vec<SuggestedRule>> {
    let (rules, history) = (rules_in_force(workspace)?, workspace.snapshot()?);
    let ignores = Ignores::new(&history, History::NOW);
    let suggestion = |usage: Usage| {
        // What git tracks or would track is the user's work, however large.
        let reason = match () {
            () if usage.bytes < WORTH_A_RULE
                || usage.path.in_git_dir()
                || has_rule(&rules, &usage.path, usage.is_dir) =>
            {
                return None;
            }
            () if usage.is_regenerable => "tools can make it again",
            () if ignores.covers(&usage.path, usage.is_dir) && usage.changes >= 10 => {
                "git ignores it and it keeps changing; check that it can be made again"
            }
            () => return None,
        };
        let pattern = pattern_for(&usage.path, usage.is_dir);
        Some(SuggestedRule {
            action: Action::Skip,
            pattern,
            bytes: usage.bytes,
            changes: usage.changes,
            reason,
        })
    };
    let largest = history.usage(30)?;
    Ok(largest.into_iter().filter_map(suggestion).collect())
}

/// Has the judge turn plain words into rules.
pub fn propose_rules(workspace: &Workspace, words: &str) -> Result<Vec<ProposedRule>> {
    let judge = Config::of(workspace.location())?
        .settings()?
        .judge
        .filter(|_| !workspace.location().settings_source().is_anothers())
        .ok_or(UseError::NoJudge)?;
    let names = workspace
        .snapshot()?
        .live_names(&RelPath::root())
        .unwrap_or_default();
    let proposals =
        crate::agent::judge::rules_from_words(&judge, words, &Vec::from_iter(names))?.into_iter();
    Ok(proposals
        .map(|((section, action), pattern)| ProposedRule {
            action,
            pattern,
            added: false,
            section,
        })
        .collect())
}

pub fn accept_rule(workspace: &Workspace, rule: &mut ProposedRule) -> Result<()> {
    add_pattern(workspace, (rule.section, rule.action), &rule.pattern, false)?;
    workspace.client.release();
    rule.added = true;
    Ok(())
}

const WARN_FROM_PERCENT: u64 = 80;

pub(in crate::api) fn is_near_quota(info: &Info) -> bool {
    info.store_bytes >= info.quota / 100 * WARN_FROM_PERCENT
}
