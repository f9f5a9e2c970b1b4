//! What a tool call may destroy: by the rule table, else by the judge, else by the paths that it names.

use std::path::{Path, PathBuf};

use super::shell::{self, Invocation, Script};
use super::tool::{Tool, patched_files};
use super::{judge, table};
use crate::policy::{Settings, ToolRule};
use crate::sys;

/// A program that has none of these words is taken to only read the paths that it names.
const DESTRUCTIVE_WORDS: &[&str] = &[
    "remove", "unlink", "rmtree", "rmSync", "rm_", "rm ", "rename", "move(", "write", "truncate",
    "dump(", "copy", "cp ", "install ", " > ",
];

#[derive(Debug, Default)]
pub struct Risk {
    pub paths: Vec<PathBuf>,
    pub irreversible: Vec<String>,
    /// What went wrong with the rules or the judge.
    pub warnings: Vec<String>,
}

pub fn assess(tool: &Tool, cwd: &Path, settings: &Settings) -> Risk {
    let cwd = cwd.join(tool.directory().unwrap_or_default());
    let text = tool.script();
    let mut script = text
        .as_deref()
        .map_or_else(Script::default, |text| shell::read(text, &cwd));
    if text.is_none() {
        script.commands.push(Invocation {
            words: [vec![tool.name.clone(), "--".into()], tool.files()].concat(),
            cwd: cwd.clone(),
            ..Invocation::default()
        });
    }
    let mut risk = Risk {
        paths: std::mem::take(&mut script.redirected),
        ..Risk::default()
    };
    let mut rules = table::load(settings, &mut risk.warnings);
    let (began, mut judge) = (std::time::Instant::now(), settings.judge.as_ref());
    let mut needs_all_names = script.is_opaque;
    for call in &script.commands {
        if !rules.iter().any(|rule| table::matches(rule, call)) {
            // All the questions of one call share one timeout, and a judge that fails is not asked again.
            let has_name = !call.program().contains(['\u{fffd}', ' ']);
            let rule = judge
                .filter(|_| has_name)
                .and_then(|judge| ask(judge, settings, call, began.elapsed(), &mut risk.warnings));
            if rule.is_none() {
                judge = judge.filter(|_| !has_name);
                risk.paths.extend(table::named(call));
            }
            rules.extend(rule);
        }
        for rule in rules.iter().filter(|rule| table::matches(rule, call)) {
            risk.paths.extend(table::paths(rule, call));
            risk.irreversible.extend(
                rule.irreversible
                    .iter()
                    .map(|why| format!("{}: {why}", call.program())),
            );
            needs_all_names |= call.is_opaque && !rule.saves.is_empty();
        }
        let patches = call
            .words
            .iter()
            .chain([&call.input])
            .filter(|_| call.program() == "apply_patch");
        risk.paths.extend(
            patches
                .flat_map(|patch| patched_files(patch))
                .map(|file| call.cwd.join(file)),
        );
    }
    if needs_all_names {
        // As in `find ~/x | xargs rm`, what is destroyed comes from elsewhere in the script.
        risk.paths
            .extend(script.commands.iter().flat_map(table::named));
        for input in script
            .listed
            .iter()
            .filter_map(|file| shell::text_file(file))
            .chain(text)
        {
            risk.paths.extend(table::named(&Invocation {
                input,
                cwd: cwd.clone(),
                ..Invocation::default()
            }));
        }
    }
    // A whole program names much that it leaves alone, such as /usr and /tmp, so only the user's files count.
    let home = sys::home();
    let destructive = script
        .programs
        .iter()
        .filter(|it| DESTRUCTIVE_WORDS.iter().any(|word| it.input.contains(word)));
    risk.paths.extend(
        destructive
            .flat_map(table::named)
            .filter(|path| path.starts_with(&home) && *path != home),
    );
    risk.irreversible.dedup();
    risk
}

fn ask(
    configured: &crate::policy::Judge,
    settings: &Settings,
    call: &Invocation,
    spent: std::time::Duration,
    warnings: &mut Vec<String>,
) -> Option<ToolRule> {
    let left = judge::timeout(configured).checked_sub(spent)?;
    let preferences = settings.outside.preferences.as_deref();
    let hurried = crate::policy::Judge {
        timeout: Some(left),
        ..configured.clone()
    };
    let verdict = judge::paths_at_risk(&hurried, &call.words, &call.cwd, preferences)
        .inspect_err(|err| warnings.push(err.to_string()))
        .ok()?;
    // A rule is for good, so it takes only paths that are plausible: no whole home, nothing in a directory that does not exist.
    let plausible = |path: &PathBuf| {
        !sys::home().starts_with(path)
            && !call.cwd.starts_with(path)
            && path.parent().is_some_and(Path::is_dir)
            && !path.iter().any(|name| name == "..")
    };
    let paths: Vec<PathBuf> = verdict
        .iter()
        .map(|path| call.cwd.join(sys::expand_home(path)).components().collect())
        .filter(plausible)
        .collect();
    let rule = table::generalise(
        call,
        &paths,
        preferences.is_some() && paths.len() == verdict.len(),
    );
    _ = table::remember(&rule).inspect_err(|err| warnings.push(err.to_string()));
    Some(rule)
}
