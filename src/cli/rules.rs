use std::path::PathBuf;

use serde_json::{Value, json};

use super::output::{self, count, json_rel, quoted};
use super::{Context, Exit, reload};
use crate::daemon::{Config, Session};
use crate::error::{Error, Result};
use crate::history::{History, Ignores};
use crate::policy::units::show_size;
use crate::policy::{Action, Rules, edit, has_cache_tag};
use crate::store::Class;
use crate::sys::{RelPath, escape};

/// What takes less room than this is not worth a rule.
const WORTH_A_RULE: u64 = 1 << 20;

/// Say which paths to skip, to keep longer, or to protect from agents
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Subcommand>,
}

#[derive(Debug, clap::Subcommand)]
enum Subcommand {
    /// List the rules, with how often and when each last applied
    List,
    /// Add a rule
    Add {
        action: Action,
        /// A pattern as in .gitignore, relative to the workspace's root
        glob: String,
        /// For all workspaces. Other mounted ones take it up at `overlayctl reload`
        #[arg(long)]
        global: bool,
    },
    /// Remove the rules with this pattern
    Remove {
        /// The pattern, after `skip`, `keep` or `protect` if only that rule is meant
        #[arg(required = true, num_args = 1..=2, value_name = "GLOB")]
        words: Vec<String>,
    },
    /// Say how a path is treated, and why
    Explain { path: PathBuf },
    /// Propose skip rules for what fills the store, or turn plain words into rules
    Suggest {
        /// What you want, in your own words. This needs a judge in the settings
        words: Option<String>,
        /// Add the rules that the words give without asking
        #[arg(long, short, requires = "words")]
        yes: bool,
    },
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    match args.action.unwrap_or(Subcommand::List) {
        Subcommand::List => list(context, &session),
        Subcommand::Add { action, glob, global } => {
            add(&session, ("rules", action.word()), &glob, global)?;
            if context.json {
                output::json(&json!({ "action": action, "pattern": glob }));
            } else {
                println!("Added: {} {}", action.word(), escape(&glob));
            }
            Ok(())
        }
        Subcommand::Remove { words } => remove(context, &session, &words),
        Subcommand::Explain { path } => explain(context, &session, &path),
        Subcommand::Suggest { words: None, .. } => suggest(context, &session),
        Subcommand::Suggest { words: Some(words), yes } => from_words(context, &session, &words, yes),
    }
    .map(|()| Exit::Done)
}

fn add(session: &Session, list: (&str, &str), glob: &str, global: bool) -> Result<()> {
    Rules::check_pattern(glob).map_err(|cause| Error::usage(cause, "write the pattern as you would in .gitignore"))?;
    session.authorize("change rules or settings")?;
    Config::of(&session.workspace)?;
    edit::set_listed(&session.workspace.settings_files()[usize::from(!global)], list, glob, true)?;
    reload::send_settings(session)
}

fn remove(context: &Context, session: &Session, words: &[String]) -> Result<()> {
    session.authorize("change rules or settings")?;
    let glob = &words[words.len() - 1];
    let mut removed = Vec::new();
    for action in Action::ALL.into_iter().filter(|action| words.len() == 1 || words[0] == action.word()) {
        for file in session.workspace.settings_files() {
            removed.extend(edit::set_listed(&file, ("rules", action.word()), glob, false)?.then_some(action));
        }
    }
    if removed.is_empty() {
        return Err(Error::refused(
            format!("there is no rule {}", escape(words.join(" "))),
            "`overlayctl rules list` shows the rules",
        ));
    }
    reload::send_settings(session)?;
    if context.json {
        output::json(&removed.iter().map(|action| json!({ "action": action, "pattern": glob })).collect::<Value>());
    } else {
        removed.iter().for_each(|action| println!("Removed: {} {}", action.word(), escape(glob)));
    }
    Ok(())
}

fn list(context: &Context, session: &Session) -> Result<()> {
    let hits = session.info()?.hits;
    if context.json {
        output::json(&hits.iter().map(|it| json!({ "action": it.action, "pattern": it.pattern, "hits": it.count, "last_used": (it.count > 0).then(|| it.last.exact()) })).collect::<Value>());
        return Ok(());
    }
    for rule in &hits {
        let used = if rule.count == 0 {
            "never used".into()
        } else {
            format!("{}, last at {}", count(rule.count, "hit"), super::log::clock(rule.last))
        };
        println!("{:8} {:30} {used}", rule.action.word(), escape(&rule.pattern));
    }
    if hits.is_empty() {
        println!("There are no rules, so everything is captured.");
    }
    Ok(())
}

fn explain(context: &Context, session: &Session, typed: &std::path::Path) -> Result<()> {
    let (path, rules) = (context.path(session, typed)?, session.info()?.config.settings()?.path_rules()?);
    let mut cursor = session.tree().map(|tree| tree.cursor());
    let is_dir = typed.as_os_str().as_encoded_bytes().ends_with(b"/")
        || cursor
            .as_mut()
            .is_some_and(|cursor| cursor.meta(&path).is_ok_and(|meta| meta.is_some_and(|meta| meta.is_dir())));
    let tagged = path
        .ancestors()
        .filter(|dir| cursor.as_mut().is_some_and(|cursor| cursor.dir(dir).is_ok_and(has_cache_tag)))
        .last();
    let (treatment, rule) = rules.treatment(&path, is_dir, tagged.map(|dir| dir.names().count() as u32));
    let by_rule = rule.map_or(String::new(), |rule| format!("{} {}", rule.action.word(), escape(&rule.pattern)));
    let (word, meaning) = match treatment {
        None => ("skip", format!("is not captured, and no rewind touches it, by the rule: {by_rule}")),
        Some(Class::Keep) => ("keep", format!("is captured, and its history expires last, by the rule: {by_rule}")),
        Some(Class::Source) => ("capture", "is captured; no skip or keep rule applies".into()),
        Some(Class::Regenerable { depth }) => {
            let tree = path.names().take(depth as usize).fold(RelPath::root(), |above, name| above.join(name));
            ("regenerable", format!("is captured, and its history expires first, because tools can make {tree}/ again"))
        }
    };
    let protect = rules.find(Action::Protect, &path, is_dir);
    if context.json {
        output::json(
            &json!({ "path": json_rel(&path), "treatment": word, "rule": rule.map(|rule| &rule.pattern), "protected_by": protect.map(|rule| &rule.pattern) }),
        );
    } else {
        println!("{path} {meaning}");
        protect
            .iter()
            .for_each(|rule| println!("Agents may not change it, by the rule: protect {}", escape(&rule.pattern)));
    }
    Ok(())
}

fn suggest(context: &Context, session: &Session) -> Result<()> {
    let (history, rules) = (session.history()?, session.info()?.config.settings()?.path_rules()?);
    let ignores = Ignores::new(&history, History::NOW);
    let mut found = Vec::new();
    for usage in history.usage(30)?.into_iter().filter(|usage| usage.bytes >= WORTH_A_RULE && !usage.path.in_git_dir())
    {
        if Action::ALL.iter().any(|&action| rules.find(action, &usage.path, usage.is_dir).is_some()) {
            continue;
        }
        // What git tracks or would track is the user's work, however large.
        let reason = match () {
            () if usage.is_regenerable => "tools can make it again",
            () if ignores.covers(&usage.path, usage.is_dir) && usage.changes >= 10 => {
                "git ignores it and it keeps changing; check that it can be made again"
            }
            () => continue,
        };
        let literal: String = json_rel(&usage.path)
            .chars()
            .flat_map(|c| ["*?[\\".contains(c).then_some('\\'), Some(c)])
            .flatten()
            .collect();
        found.push((format!("/{literal}{}", if usage.is_dir { "/" } else { "" }), usage, reason));
    }
    if context.json {
        output::json(&found.iter().map(|(pattern, usage, reason)| json!({ "action": Action::Skip, "pattern": pattern, "bytes": usage.bytes, "changes": usage.changes, "reason": reason })).collect::<Value>());
        return Ok(());
    }
    for (pattern, usage, reason) in &found {
        println!(
            "# {} saved in {}; {reason}\noverlayctl rules add skip {}",
            show_size(usage.bytes),
            count(usage.changes, "change"),
            quoted(pattern)
        );
    }
    if found.is_empty() {
        println!("Nothing that could be made again takes much room.");
    }
    Ok(())
}

fn from_words(context: &Context, session: &Session, words: &str, yes: bool) -> Result<()> {
    let settings = Config::of(&session.workspace)?.settings()?;
    let judge = settings.judge.ok_or_else(|| {
        Error::refused(
            "turning words into rules needs a judge, and none is configured",
            "add a [judge] to the settings, or use `overlayctl rules add`",
        )
    })?;
    let names = session.history()?.live_names(&RelPath::root()).unwrap_or_default();
    let proposals = crate::agent::judge::rules_from_words(&judge, words, &names)?;
    let mut document = Vec::new();
    for (list, pattern) in &proposals {
        let rule = format!(
            "{} {}",
            if list.0 == "outside" { "never save, outside the mount," } else { list.1 },
            escape(pattern)
        );
        let asks = !yes && !context.json && output::can_ask();
        let added = yes || (asks && output::confirm(&format!("Add the rule: {rule} ?"))?);
        if added {
            add(session, *list, pattern, false)?;
        }
        if !context.json && !asks {
            println!("{}: {rule}", if added { "Added" } else { "Proposed (--yes adds it)" });
        }
        document.push(json!({ "action": list.1, "pattern": pattern, "added": added }));
    }
    if context.json {
        output::json(&document.into());
    } else if proposals.is_empty() {
        println!("The judge found no rule in that.");
    }
    Ok(())
}
