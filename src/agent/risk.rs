//! What a tool call may destroy: by the rule table, else by the judge, else by the paths that it names.

use std::path::{Path, PathBuf};

use super::named::PathSearch;
use super::shell::{self, Invocation, Script};
use super::tool::{Tool, patched_files};
use super::{Budget, carried, judge, table};
use crate::policy::{Settings, ToolRule};
use crate::sys;

/// A program that has none of these words is taken to only read the paths that it names.
const DESTRUCTIVE_WORDS: &[&str] = &[
    "remove", "unlink", "rmtree", "rmSync", "rm_", "rm ", "rename", "move(", "write", "truncate",
    "dump(", "copy", "cp ", "install ", " > ",
];

/// The judge is not sent a command with more words than this.
const MOST_WORDS_ASKED: usize = 1000;

#[derive(Debug, Default)]
pub struct Risk {
    pub paths: Vec<PathBuf>,
    /// The call may destroy more than that, but is too large to follow.
    pub is_cut: bool,
    pub irreversible: Vec<String>,
    /// What went wrong with the rules or the judge.
    pub warnings: Vec<String>,
}

impl Risk {
    /// As in `find ~/x | xargs rm`, what is destroyed comes from elsewhere in the script.
    fn add_all_names(
        &mut self,
        script: &Script,
        text: Option<String>,
        cwd: &Path,
        search: &PathSearch,
    ) {
        self.paths
            .extend(script.commands.iter().flat_map(|call| search.named(call)));
        self.is_cut |= script.has_long_value || script.commands.iter().any(|call| call.is_cut);
        let lists = script
            .listed
            .iter()
            .filter_map(|file| shell::first_lines(file));
        for (input, has_more) in text.map(|text| (text, false)).into_iter().chain(lists) {
            self.is_cut |= has_more;
            let list = Invocation::of_text(input, cwd);
            self.paths.extend(search.named(&list));
        }
    }

    /// A whole program names much that it leaves alone, such as /usr and /tmp, so only the user's files count.
    fn add_named_by_programs(&mut self, script: &Script, search: &PathSearch) {
        let home = sys::home();
        for program in &script.programs {
            if DESTRUCTIVE_WORDS
                .iter()
                .any(|it| program.input.contains(it))
            {
                let named = search.named(program).into_iter();
                self.paths
                    .extend(named.filter(|path| path.starts_with(&home) && *path != home));
            }
        }
    }
}

/// Without `reads_script`, all that a script names counts.
pub fn assess(
    tool: &Tool,
    cwd: &Path,
    settings: &Settings,
    budget: &Budget,
    reads_script: bool,
) -> Risk {
    let cwd = cwd.join(tool.directory().unwrap_or_default());
    let text = tool.script();
    let mut script = match &text {
        None => Script::default(),
        Some(text) if reads_script => {
            // The parser backtracks, and nothing can interrupt it.
            let deadline = budget.third();
            budget.hurry(deadline, || shell::read(text, &cwd, deadline))
        }
        Some(_) => Script::unread(),
    };
    if text.is_none() {
        let words = [vec![tool.name.clone(), "--".into()], tool.files()].concat();
        script.commands.push(Invocation::new(words, &cwd));
    }
    let mut risk = Risk {
        paths: std::mem::take(&mut script.redirected),
        is_cut: script.is_cut || tool.is_cut,
        ..Risk::default()
    };
    let mut rules = table::load(settings, &mut risk.warnings);
    let (began, mut judge) = (std::time::Instant::now(), settings.judge.as_ref());
    let mut needs_all_names = script.is_opaque;
    let search = PathSearch::until(budget.third());
    for call in &script.commands {
        if search.is_over() {
            break;
        }
        if !rules.iter().any(|rule| table::matches(rule, call)) {
            // All the questions of one call share one timeout, and a judge that fails is not asked again.
            let has_name =
                !call.program().contains(['\u{fffd}', ' ']) && call.words.len() <= MOST_WORDS_ASKED;
            let rule = judge.filter(|_| has_name).and_then(|judge| {
                let (mentioned, asked) = (search.named(call), std::time::Instant::now());
                let rule = budget.pause(judge::timeout(judge), || {
                    let (question, spent) = ((call, &mentioned[..]), began.elapsed());
                    ask(judge, settings, question, spent, &mut risk.warnings)
                });
                search.extend(asked.elapsed());
                rule
            });
            if rule.is_none() {
                judge = judge.filter(|_| !has_name);
                risk.paths.extend(search.named(call));
                risk.is_cut |= call.is_cut;
            }
            rules.extend(rule);
        }
        let (saved, marked) = (risk.paths.len(), risk.irreversible.len());
        for rule in rules.iter().filter(|rule| table::matches(rule, call)) {
            risk.paths.extend(table::paths(rule, call, &search));
            risk.is_cut |= call.is_cut && !rule.saves.is_empty();
            if let Some(why) = &rule.irreversible {
                risk.irreversible.push(format!("{}: {why}", call.program()));
            }
            needs_all_names |= call.is_opaque && !rule.saves.is_empty();
        }
        if risk.irreversible.len() > marked && is_local_push(call, &risk.paths[saved..]) {
            risk.irreversible.truncate(marked);
        }
        for inner in [carried::commands(call), carried::recipes(call)].concat() {
            let marks = rules.iter().filter(|rule| rule.irreversible.is_some());
            let reasons = marks.filter(|rule| table::matches(rule, &inner));
            let reasons = reasons.filter_map(|rule| rule.irreversible.as_ref());
            (risk.irreversible).extend(reasons.map(|why| format!("{}: {why}", inner.program())));
        }
        if call.program() == "apply_patch" {
            let patches = call.words.iter().chain([&call.input]);
            let files = patches.flat_map(|patch| patched_files(patch));
            risk.paths.extend(files.map(|file| call.cwd.join(file)));
        }
    }
    if needs_all_names {
        risk.add_all_names(&script, text, &cwd, &search);
    }
    risk.add_named_by_programs(&script, &search);
    risk.is_cut |= search.was_cut();
    risk.irreversible.sort();
    risk.irreversible.dedup();
    risk
}

/// A push to a repository on this machine changes only files, and those are `saved`.
fn is_local_push(call: &Invocation, saved: &[PathBuf]) -> bool {
    let is_repository = |dir: &PathBuf| dir.join("HEAD").is_file() || dir.join(".git").exists();
    call.program() == "git" && saved.iter().any(is_repository)
}

fn ask(
    configured: &crate::policy::Judge,
    settings: &Settings,
    (call, mentioned): (&Invocation, &[PathBuf]),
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
    let trusts_verdict_alone = preferences.is_some() && paths.len() == verdict.len();
    let rule = table::generalise(call, mentioned, &paths, trusts_verdict_alone);
    _ = table::remember(&rule).inspect_err(|err| warnings.push(err.to_string()));
    Some(rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_reset_is_irreversible_through_any_runner() {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in [
            (
                "package.json",
                r#"{"scripts": {"db:reset": "dotenv -e .env -- prisma migrate reset -f"}}"#,
            ),
            (
                "Makefile",
                "fresh:\n\t@docker compose down -v\nhelp:\n\t@echo rails db:reset\n",
            ),
            ("manage.py", "#!/usr/bin/env python\n"),
        ] {
            std::fs::write(dir.path().join(name), text).unwrap();
        }
        let marked = |command: &str| {
            let tool = Tool {
                id: String::new(),
                name: "Bash".into(),
                input: serde_json::json!({ "command": command }),
                subagent: None,
                turn: String::new(),
                is_cut: false,
            };
            let budget = Budget::new(std::time::Duration::from_secs(60), |_| ());
            let marks = assess(&tool, dir.path(), &Settings::default(), &budget, true).irreversible;
            Vec::from_iter(marks.iter().filter_map(|it| it.split(':').next())).join(" ")
        };
        for (program, commands) in [
            (
                "prisma",
                &[
                    "npx prisma migrate reset --force",
                    "npx -y prisma@6 db push --force-reset",
                    "pnpm --filter db exec prisma migrate reset",
                    "yarn workspace api prisma migrate reset",
                    "bun prisma migrate reset",
                    "./node_modules/.bin/prisma migrate reset",
                    "npm run db:reset",
                    "pnpm db:reset",
                ][..],
            ),
            (
                "drizzle-kit",
                &["bunx drizzle-kit push --force", "pnpm drizzle-kit push:pg"],
            ),
            (
                "rails",
                &[
                    "RAILS_ENV=test bin/rails db:drop db:create",
                    "docker compose exec web bundle exec rails db:reset",
                    "docker compose run --rm web sh -c 'cd app && rails db:schema:load'",
                ],
            ),
            ("rake", &["bundle exec rake db:migrate:reset"]),
            (
                "manage.py",
                &[
                    "python3 manage.py flush --noinput",
                    "./manage.py migrate app zero",
                    "uv run src/manage.py flush",
                ],
            ),
            ("django", &["poetry run python -m django flush"]),
            (
                "supabase",
                &["npx supabase db reset", "supabase stop --no-backup"],
            ),
            (
                "docker",
                &[
                    "docker compose down -v",
                    "sudo docker compose -f a.yml down --volumes",
                    "make fresh",
                ],
            ),
            (
                "docker-compose",
                &["docker-compose down -v --remove-orphans"],
            ),
            ("psql", &["docker exec db psql -c 'drop database app'"]),
            (
                "",
                &[
                    "npx prisma generate",
                    "npx prisma migrate status",
                    "pnpm add prisma mysql redis",
                    "python manage.py makemigrations",
                    "bin/rails db:migrate:status",
                    "docker compose down",
                    "docker run -v data:/data mysql",
                    "echo prisma migrate reset",
                    "git commit -m 'rails db:reset'",
                    "make help",
                ],
            ),
        ] {
            for command in commands {
                assert_eq!(marked(command), program, "{command}");
            }
        }
    }
}
