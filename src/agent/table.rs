//! The rule table: from one command to the paths that it may destroy.

use std::path::{Path, PathBuf};

use super::known::unversioned;
use super::named::PathSearch;
use super::shell::Invocation;
use crate::error::{Context, Result};
use crate::location::repositories_above;
use crate::policy::{Settings, ToolRule, config_dir, edit};
use crate::sys;

const SHIPPED: &str = include_str!("tools.toml");

/// Where the judge's verdicts are written. People may edit it too.
fn learned_file() -> PathBuf {
    config_dir().join("tools.toml")
}

/// The user's rules, then the learned ones, then those that ship.
pub fn load(settings: &Settings, warnings: &mut Vec<String>) -> Vec<ToolRule> {
    let mut parse = |text: &str| {
        Settings::parse(text, &learned_file())
            .inspect_err(|err| warnings.push(err.to_string()))
            .map_or(Vec::new(), |settings| settings.tools)
    };
    [
        settings.tools.clone(),
        parse(&Settings::read(&learned_file()).unwrap_or_default()),
        parse(SHIPPED),
    ]
    .concat()
}

pub fn remember(rule: &ToolRule) -> Result<()> {
    let text = format!(
        "\n# From the judge.\n[[tool]]\n{}",
        toml::to_string(rule).unwrap_or_default()
    );
    // Hooks that run at once must not lose each other's rules.
    edit::append(&learned_file(), &text).context("cannot write the judge's rule")
}

/// `-i` is also in `-ni` and `-i.bak`, and `--force` in `--force=x`. `+*` is any word that starts
/// with `+`, and `<<` stands for a here-document.
fn has_word(call: &Invocation, wanted: &str) -> bool {
    let letter = wanted
        .strip_prefix('-')
        .filter(|rest| rest.len() == 1 && *rest != "-");
    let in_cluster = |word: &str| {
        let mut parts = word
            .strip_prefix('-')?
            .split(|c: char| !c.is_ascii_alphanumeric());
        Some(parts.next()?.contains(letter?))
    };
    let is_it = |word: &String| {
        word == wanted
            || wanted
                .strip_suffix('*')
                .is_some_and(|start| word.starts_with(start))
            || in_cluster(word) == Some(true)
            || word.split_once('=').is_some_and(|(name, _)| name == wanted)
    };
    (wanted == "<<" && !call.input.is_empty()) || call.words.iter().skip(1).any(is_it)
}

pub fn matches(rule: &ToolRule, call: &Invocation) -> bool {
    let program = call.program();
    rule.command
        .split_whitespace()
        .any(|name| name == program || name == unversioned(program))
        && rule
            .when
            .iter()
            .all(|any_of| any_of.split('|').any(|word| has_word(call, word)))
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}

/// Those of the paths that are UTF-8.
fn texts(paths: impl IntoIterator<Item = PathBuf>) -> Vec<String> {
    let text = |path: PathBuf| path.into_os_string().into_string().ok();
    paths.into_iter().filter_map(text).collect()
}

/// A command's arguments, as one rule reads them.
struct ToolArguments<'a> {
    call: &'a Invocation,
    search: &'a PathSearch,
    operands: Vec<&'a str>,
    options: Vec<(String, &'a str)>,
}

impl<'a> ToolArguments<'a> {
    fn new(call: &'a Invocation, search: &'a PathSearch, takes_value: &[String]) -> Self {
        let (mut operands, mut options) = (Vec::new(), Vec::new());
        let mut words = call.words.iter().skip(1).map(String::as_str);
        while let Some(word) = words.next() {
            let short = word
                .strip_prefix('-')
                .filter(|rest| !rest.is_empty() && !rest.starts_with('-'));
            match (
                short,
                word.split_once('=').filter(|(name, _)| !name.contains('/')),
            ) {
                _ if word == "--" => operands.extend(words.by_ref()),
                _ if takes_value.iter().any(|name| name == word) => {
                    options.extend(words.next().map(|value| (word.to_owned(), value)))
                }
                (Some(cluster), _) => {
                    // In `-czf x` and `-i.bak`, what follows a letter is its value.
                    let valued = cluster.char_indices().find(|(at, c)| {
                        takes_value.contains(&format!("-{c}"))
                            || cluster[at + c.len_utf8()..]
                                .starts_with(|next: char| !next.is_ascii_alphanumeric())
                    });
                    if let Some((at, letter)) = valued {
                        let rest = &cluster[at + letter.len_utf8()..];
                        let value = Some(rest)
                            .filter(|it| !it.is_empty())
                            .or_else(|| words.next());
                        options.extend(value.map(|value| (format!("-{letter}"), value)));
                    }
                }
                (None, Some((name, value))) => options.push((name.to_owned(), value)),
                _ if word.starts_with("--") => {}
                _ => operands.push(word),
            }
        }
        Self {
            call,
            search,
            operands,
            options,
        }
    }

    fn option(&self, names: &str) -> Vec<String> {
        self.options
            .iter()
            .filter(|(name, _)| names.split('|').any(|wanted| wanted == name))
            .map(|(_, value)| (*value).to_owned())
            .collect()
    }

    /// For `cp` and its like: the sources, and where each lands.
    fn transfers(&self) -> (Vec<String>, Vec<String>) {
        let mut sources = owned(&self.operands);
        let named = self.option("-t|--target-directory").pop();
        let Some(target) = named.or_else(|| sources.pop()) else {
            return (sources, Vec::new());
        };
        let place = self.call.cwd.join(&target);
        let whole = ["-T", "-n", "--no-target-directory"]
            .iter()
            .any(|flag| has_word(self.call, flag));
        let inside = |source: &String| {
            Path::new(source)
                .file_name()
                .filter(|_| !source.ends_with("/."))
                .map_or(target.clone(), |name| {
                    format!("{target}/{}", name.to_string_lossy())
                })
        };
        let mut landings: Vec<String> = if place.is_dir() {
            sources.iter().map(inside).collect()
        } else {
            Vec::new()
        };
        landings.extend((whole || !place.is_dir()).then_some(target));
        (sources, landings)
    }

    fn git_directory(&self) -> PathBuf {
        let dir = self
            .option("-C")
            .iter()
            .fold(self.call.cwd.clone(), |dir, next| dir.join(next));
        dir.canonicalize().unwrap_or(dir)
    }

    fn in_git(&self, part: &str) -> Vec<PathBuf> {
        let dir = self.git_directory();
        let Some(git) = super::git::GitDirs::of(&dir) else {
            return Vec::new();
        };
        match part {
            "state" => git.state(),
            "refs" => git.refs(self.operands.get(1..).unwrap_or_default()),
            "worktrees" => git.worktrees(&dir, &self.operands),
            "remotes" => git.remotes(&dir, &self.operands),
            "shared" => Vec::from_iter((git.own != git.common).then_some(git.common)),
            _ => Vec::new(),
        }
    }

    fn values(&self, placeholder: &str) -> Vec<String> {
        let operand = |at: usize| owned(self.operands.get(at..=at).unwrap_or_default());
        match placeholder.split_once(':').unwrap_or((placeholder, "")) {
            ("args", _) => owned(&self.operands),
            ("inputs", names) => {
                let script = usize::from(self.option(names).is_empty());
                owned(self.operands.get(script..).unwrap_or_default())
            }
            ("first", _) => operand(0),
            ("second", _) => operand(1),
            ("last", _) => operand(self.operands.len().saturating_sub(1)),
            ("stems", _) => {
                texts((self.operands.iter()).map(|it| Path::new(it).with_extension("")))
            }
            ("sources", _) => self.transfers().0,
            ("dest", _) => self.transfers().1,
            ("option", names) => self.option(names),
            ("in", names) => vec![self.option(names).pop().unwrap_or_else(|| ".".into())],
            ("variable", name) => self.call.variables.get(name).cloned().into_iter().collect(),
            ("cwd", _) => vec![".".into()],
            ("git", part) => texts(self.in_git(part)),
            ("repo", _) => {
                let dir = self.git_directory();
                let top = repositories_above(&dir).next();
                texts([top.map_or(dir.join(".git"), Path::to_owned)])
            }
            ("named", _) => texts(self.search.named(self.call)),
            _ => Vec::new(),
        }
    }

    /// Every way to fill in the placeholders of one entry of `saves`.
    fn fill(&self, template: &str) -> Vec<String> {
        let Some((head, (placeholder, tail))) = template
            .split_once('{')
            .and_then(|(head, rest)| Some((head, rest.split_once('}')?)))
        else {
            return vec![template.to_owned()];
        };
        let tails = self.fill(tail);
        self.values(placeholder)
            .iter()
            .flat_map(|value| tails.iter().map(move |tail| format!("{head}{value}{tail}")))
            .collect()
    }
}

pub fn paths(rule: &ToolRule, call: &Invocation, search: &PathSearch) -> Vec<PathBuf> {
    let arguments = ToolArguments::new(call, search, &rule.takes_value);
    let filled = rule
        .saves
        .iter()
        .flat_map(|template| arguments.fill(template));
    filled
        .filter(|path| !path.is_empty() && !path.contains('\u{fffd}'))
        .map(|path| call.cwd.join(sys::expand_home(&path)))
        .collect()
}

/// Makes a rule of the judge's verdict, for calls of the same kind: the same program and subcommand or script.
pub fn generalise(
    call: &Invocation,
    mentioned: &[PathBuf],
    verdict: &[PathBuf],
    trusts_verdict_alone: bool,
) -> ToolRule {
    let is_subcommand = |word: &&String| {
        word.chars().all(|c| c.is_ascii_lowercase() || c == '-')
            && !word.starts_with('-')
            && !call.cwd.join(word).exists()
    };
    let is_script = |word: &&String| {
        [".py", ".js", ".mjs", ".ts", ".rb", ".pl"]
            .iter()
            .any(|suffix| word.ends_with(suffix))
            && !word.contains('|')
    };
    let second = call.words.get(1);
    let when = Vec::from_iter(
        second
            .filter(|it| is_subcommand(it) || is_script(it))
            .cloned(),
    );
    // A model may overlook an argument. Only the user's own preferences are a reason to save less.
    let mut saves = if !trusts_verdict_alone || verdict.iter().any(|path| mentioned.contains(path))
    {
        vec!["{named}".to_owned()]
    } else {
        Vec::new()
    };
    let literal = |path: &PathBuf| {
        path.strip_prefix(sys::home())
            .map_or_else(|_| path.clone(), |rest| Path::new("~").join(rest))
            .to_str()
            .filter(|text| !text.contains('{'))
            .map(str::to_owned)
    };
    let others = verdict.iter().filter(|path| !mentioned.contains(path));
    saves.extend(others.filter_map(literal));
    saves.dedup();
    ToolRule {
        command: call.program().to_owned(),
        when,
        saves,
        ..ToolRule::default()
    }
}
