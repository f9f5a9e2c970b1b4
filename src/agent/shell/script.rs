//! Reads a shell script, without running it, into the commands that it may run and the files that
//! it redirects to. Every branch is taken.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use brush_parser::ast::{
    self, AndOr, AssignmentName, AssignmentValue, CommandPrefixOrSuffixItem as Item,
    CompoundCommand, IoFileRedirectKind, IoFileRedirectTarget, IoRedirect,
};

use super::expand::{Expanded, LONGEST_VALUE, ShellScope, parse};
use super::fold::{self, Lists};
use super::invocation::Invocation;
use super::output;
use super::wildcards::MOST_MATCHES;
use crate::agent::known::unversioned;

const MOST_DEPTH: usize = 8;
const MOST_COMMANDS: usize = 5000;
/// Once its commands have expanded to this many bytes, the rest of a script counts as unknown.
const MOST_BYTES: usize = 16 << 20;
/// What a word counts for, besides its bytes.
const WORD_BYTES: usize = 64;
const INTERPRETERS: &[&str] = &["python", "node", "perl", "ruby", "php", "bun", "tsx"];
const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "ksh"];

#[derive(Debug, Default)]
pub struct Script {
    pub commands: Vec<Invocation>,
    pub redirected: Vec<PathBuf>,
    /// Some of it could not be read, or redirects to a file that is only known when it runs.
    pub is_opaque: bool,
    /// Reading stopped at one of its limits.
    pub is_cut: bool,
    /// A variable was too long to follow.
    pub has_long_value: bool,
    /// The files that it reads on standard input or into a pipe. They may list what it destroys.
    pub listed: Vec<PathBuf>,
    /// The programs in other languages that it runs, each as the input of a call.
    pub programs: Vec<Invocation>,
    written: HashMap<PathBuf, String>,
    /// What the latest simple command prints, and what the next one is piped, where known.
    printed: Option<String>,
    piped: Option<String>,
    functions: HashMap<String, CompoundCommand>,
    lists: Lists,
    depth: usize,
    /// About how many bytes its commands have expanded to.
    spent: usize,
}

pub fn read(text: &str, cwd: &Path, deadline: Instant) -> Script {
    let mut script = Script::default();
    let mut scope = ShellScope {
        cwd: cwd.to_owned(),
        variables: HashMap::new(),
        pushed: Vec::new(),
        deadline,
    };
    script.text(text, &mut scope);
    script
}

impl Script {
    /// A script that was not read at all.
    pub fn unread() -> Self {
        let mut script = Self::default();
        script.cut();
        script
    }

    fn cut(&mut self) {
        (self.is_opaque, self.is_cut) = (true, true);
    }

    /// The text that a file will have by now: the script may have written it itself.
    fn file(&self, path: &Path) -> Option<String> {
        self.written
            .get(path)
            .cloned()
            .or_else(|| output::text_file(path))
    }

    fn nested(&mut self, read: impl FnOnce(&mut Self)) {
        if self.depth >= MOST_DEPTH || self.commands.len() >= MOST_COMMANDS {
            return self.cut();
        }
        self.depth += 1;
        read(self);
        self.depth -= 1;
    }

    fn text(&mut self, text: &str, scope: &mut ShellScope) {
        let Some(program) = parse(&self.lists.fold(text)) else {
            return self.cut();
        };
        let lists = program.complete_commands.iter();
        self.nested(|script| lists.for_each(|list| script.list(list, scope)));
    }

    /// Follows the command substitutions of a word.
    fn substitutions(&mut self, word: &Expanded, scope: &ShellScope) {
        for text in &word.scripts {
            self.text(text, &mut scope.clone());
        }
    }

    fn list(&mut self, list: &ast::CompoundList, scope: &mut ShellScope) {
        for ast::CompoundListItem(chain, _) in &list.0 {
            let later = chain
                .additional
                .iter()
                .map(|(AndOr::And(next) | AndOr::Or(next))| next);
            for pipeline in [&chain.first].into_iter().chain(later) {
                match &pipeline.seq[..] {
                    [only] => self.command(only, scope),
                    several => {
                        self.printed = None;
                        for command in several {
                            self.piped = self.printed.take();
                            self.command(command, &mut scope.clone());
                        }
                        (self.printed, self.piped) = (None, None);
                    }
                }
            }
        }
    }

    fn command(&mut self, command: &ast::Command, scope: &mut ShellScope) {
        if self.spent > MOST_BYTES || Instant::now() > scope.deadline {
            return self.cut();
        }
        match command {
            ast::Command::Simple(simple) => self.simple(simple, scope),
            ast::Command::Compound(compound, redirects) => {
                for redirect in redirects.iter().flat_map(|list| &list.0) {
                    self.redirect(redirect, scope, &mut String::new());
                }
                self.compound(compound, scope);
            }
            ast::Command::Function(function) => {
                _ = self
                    .functions
                    .insert(function.fname.value.clone(), function.body.0.clone())
            }
            ast::Command::ExtendedTest(..) => {}
        }
    }

    fn compound(&mut self, compound: &CompoundCommand, scope: &mut ShellScope) {
        let lists: Vec<&ast::CompoundList> = match compound {
            CompoundCommand::Subshell(subshell) => {
                return self.list(&subshell.list, &mut scope.clone());
            }
            CompoundCommand::Coprocess(coprocess) => {
                return self.command(&coprocess.body, &mut scope.clone());
            }
            CompoundCommand::ForClause(clause) => {
                let mut values = Invocation::default();
                for word in clause.values.iter().flatten() {
                    self.word(&word.value, scope, &mut values);
                }
                if values.is_cut {
                    self.cut();
                }
                if values.is_opaque || values.words.is_empty() {
                    scope.variables.remove(&clause.variable_name);
                    return self.list(&clause.body.list, scope);
                }
                for value in values.words {
                    scope.variables.insert(clause.variable_name.clone(), value);
                    self.nested(|script| script.list(&clause.body.list, scope));
                }
                return;
            }
            CompoundCommand::BraceGroup(group) => vec![&group.list],
            CompoundCommand::ArithmeticForClause(clause) => vec![&clause.body.list],
            CompoundCommand::CaseClause(clause) => {
                clause.cases.iter().flat_map(|case| &case.cmd).collect()
            }
            CompoundCommand::IfClause(clause) => {
                let mut lists = vec![&clause.condition, &clause.then];
                for other in clause.elses.iter().flatten() {
                    lists.extend(other.condition.iter().chain([&other.body]));
                }
                lists
            }
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
                vec![&clause.0, &clause.1.list]
            }
            CompoundCommand::Arithmetic(_) => Vec::new(),
        };
        lists.into_iter().for_each(|list| self.list(list, scope));
    }

    fn word(&mut self, word: &str, scope: &ShellScope, into: &mut Invocation) {
        let Some(list) = self.lists.get(word).cloned() else {
            return self.expand(&self.lists.unfold(word), scope, into);
        };
        // One list must leave time for the rest of the script.
        let deadline = scope.halfway();
        for word in fold::words(&list) {
            // A bare name most likely lies in the mount, which captures it anyway.
            let is_far = word
                .trim_start_matches(['"', '\''])
                .starts_with(['/', '~', '$', '.']);
            if into.words.len() >= MOST_MATCHES * (1 + usize::from(is_far))
                || Instant::now() > deadline
            {
                into.is_cut = true;
            } else {
                self.expand(word, scope, into);
            }
        }
    }

    fn expand(&mut self, word: &str, scope: &ShellScope, into: &mut Invocation) {
        let expanded = scope.expand(word);
        self.substitutions(&expanded, scope);
        self.spent += cost(&expanded.words);
        into.is_cut |= expanded.is_cut || self.spent > MOST_BYTES;
        into.is_opaque |= expanded.is_opaque || self.spent > MOST_BYTES;
        if self.spent <= MOST_BYTES {
            into.words.extend(expanded.words);
        }
    }

    fn redirect(&mut self, redirect: &IoRedirect, scope: &ShellScope, input: &mut String) {
        let word = match redirect {
            IoRedirect::HereDocument(_, here) => {
                return input.push_str(&self.lists.unfold(&here.doc.value));
            }
            IoRedirect::HereString(_, word) => {
                let value = scope.expand_value(&self.lists.unfold(&word.value));
                return input.push_str(&value.words.concat());
            }
            IoRedirect::File(_, _, IoFileRedirectTarget::ProcessSubstitution(_, subshell)) => {
                return self.list(&subshell.list, &mut scope.clone());
            }
            IoRedirect::File(_, IoFileRedirectKind::Read, IoFileRedirectTarget::Filename(word)) => {
                let file = scope
                    .cwd
                    .join(scope.expand_value(&word.value).words.concat());
                self.piped = self.file(&file);
                return self.listed.push(file);
            }
            IoRedirect::File(
                _,
                IoFileRedirectKind::Read | IoFileRedirectKind::DuplicateInput,
                _,
            )
            | IoRedirect::File(_, _, IoFileRedirectTarget::Fd(_)) => return,
            IoRedirect::File(_, _, IoFileRedirectTarget::Duplicate(word))
                if word.value.chars().all(|c| c.is_ascii_digit() || c == '-') =>
            {
                return;
            }
            IoRedirect::File(
                _,
                _,
                IoFileRedirectTarget::Filename(word) | IoFileRedirectTarget::Duplicate(word),
            )
            | IoRedirect::OutputAndError(word, _) => word,
        };
        let mut target = Invocation::default();
        self.word(&word.value, scope, &mut target);
        self.is_opaque |= target.is_opaque;
        self.is_cut |= target.is_cut;
        for file in target.words.iter().filter(|_| !target.is_opaque) {
            self.redirected.push(scope.cwd.join(file));
        }
    }

    fn simple(&mut self, simple: &ast::SimpleCommand, scope: &mut ShellScope) {
        let mut call = Invocation::new(Vec::new(), &scope.cwd);
        let (piped, mut target) = (self.piped.take(), None);
        let name = simple.word_or_name.clone().map(Item::Word);
        let prefix = simple.prefix.iter().flat_map(|prefix| &prefix.0);
        let suffix = simple.suffix.iter().flat_map(|suffix| &suffix.0);
        for item in prefix.chain(&name).chain(suffix) {
            match item {
                Item::Word(word) => self.word(&word.value, scope, &mut call),
                Item::IoRedirect(redirect) => {
                    let known = self.redirected.len();
                    self.redirect(redirect, scope, &mut call.input);
                    if let IoRedirect::File(None | Some(1), kind, _) = redirect
                        && let Some(file) = self.redirected.get(known)
                    {
                        let appends = matches!(kind, IoFileRedirectKind::Append);
                        target = Some((file.clone(), appends));
                    }
                }
                Item::ProcessSubstitution(_, subshell) => {
                    self.list(&subshell.list, &mut scope.clone())
                }
                Item::AssignmentWord(assignment, word) => {
                    let (AssignmentName::VariableName(name), AssignmentValue::Scalar(value)) =
                        (&assignment.name, &assignment.value)
                    else {
                        continue;
                    };
                    let value = scope.expand_value(&self.lists.unfold(&value.value));
                    self.substitutions(&value, scope);
                    if !["", "export", "local", "declare", "readonly"].contains(&call.program()) {
                        // An argument such as dd's `of=~/x`.
                        call.is_opaque |= value.is_opaque;
                        call.words.push(if value.is_opaque {
                            word.value.clone()
                        } else {
                            format!("{name}={}", value.words.concat())
                        });
                    } else if value.is_opaque || value.words[0].len() > LONGEST_VALUE {
                        self.has_long_value |= !value.is_opaque || value.is_cut;
                        scope.variables.remove(name);
                    } else {
                        scope.variables.insert(name.clone(), value.words.concat());
                    }
                }
            }
        }
        let input = Some(call.input.clone())
            .filter(|here| !here.is_empty())
            .or(self.piped.take())
            .or(piped);
        let printed = output::of_command(&call, input.as_deref());
        if call.program() == "cat" {
            self.listed
                .extend(call.words.iter().skip(1).map(|file| scope.cwd.join(file)));
        }
        self.invoke(call, input, scope);
        if let Some(((file, appends), text)) = target.zip(printed.as_ref()) {
            let start = appends
                .then(|| self.file(&file))
                .flatten()
                .unwrap_or_default();
            self.spent += start.len() + text.len();
            self.written.insert(file, start + text);
        }
        self.printed = printed;
    }

    /// The script in `package.json` that a call of npm, pnpm, yarn or bun runs, with its arguments.
    fn package_script(&self, call: &Invocation) -> Option<String> {
        if !["npm", "pnpm", "yarn", "bun"].contains(&call.program()) {
            return None;
        }
        let mut words = call.words[1..].iter().skip_while(|word| {
            word.starts_with('-') || ["run", "run-script"].contains(&word.as_str())
        });
        let name = words.next()?;
        let package: serde_json::Value =
            serde_json::from_str(&self.file(&call.cwd.join("package.json"))?).ok()?;
        let script = |prefix: &str| package["scripts"][format!("{prefix}{name}")].as_str();
        let arguments =
            shlex::try_join(words.filter(|word| *word != "--").map(String::as_str)).ok()?;
        Some(format!(
            "{}\n{} {arguments}\n{}",
            script("pre").unwrap_or_default(),
            script("")?,
            script("post").unwrap_or_default()
        ))
    }

    fn invoke(&mut self, mut call: Invocation, input: Option<String>, scope: &mut ShellScope) {
        call.unwrap();
        self.spent += cost(scope.variables.values());
        if let Some(text) = self.package_script(&call) {
            self.text(&text, &mut scope.moved_to(call.cwd.clone()));
        }
        let program = call.program().to_owned();
        let operand = (1..call.words.len()).find(|&at| !call.words[at].starts_with('-'));
        if program == "shift" || (program == "set" && call.words.contains(&"--".into())) {
            scope.variables.remove("#");
        }
        // The calls that are followed are not listed, so nobody else would see this.
        let is_cut = call.is_cut;
        let has_flag_c = call
            .words
            .iter()
            .any(|word| word.starts_with('-') && !word.starts_with("--") && word.contains('c'));
        match (&*program, operand) {
            ("", _) => {}
            ("cd" | "pushd" | "popd", _) => {
                let target = match operand {
                    _ if program == "popd" => scope.pushed.pop(),
                    Some(at) => Some(call.words[at].clone().into()),
                    None if call.words.last().is_some_and(|word| word == "-") => {
                        scope.variable("OLDPWD").map(Into::into)
                    }
                    None => scope.variable("HOME").map(Into::into),
                };
                self.is_opaque |= call.is_opaque;
                scope
                    .pushed
                    .extend((program == "pushd").then(|| scope.cwd.clone()));
                scope
                    .variables
                    .insert("OLDPWD".into(), scope.cwd.to_string_lossy().into());
                scope.cwd.extend(target);
            }
            ("eval", _) => {
                self.is_cut |= is_cut;
                self.text(&call.words[1..].join(" "), scope)
            }
            (name, _) if self.functions.contains_key(name) => {
                self.is_cut |= is_cut;
                let body = self.functions[name].clone();
                self.nested(|script| script.compound(&body, &mut with_arguments(scope, &call, 0)));
            }
            (shell, Some(at)) if SHELLS.contains(&shell) && has_flag_c => {
                self.is_cut |= is_cut;
                self.is_opaque |= call.is_opaque;
                self.text(&call.words[at], &mut with_arguments(scope, &call, at + 1));
            }
            (shell, None) if SHELLS.contains(&shell) && input.is_some() => {
                self.text(&input.unwrap_or_default(), &mut scope.clone())
            }
            (name, _) => self.run_program(name, call, operand, input, scope),
        }
    }

    /// Follows a call into the shell script that it runs, or else lists it.
    fn run_program(
        &mut self,
        name: &str,
        call: Invocation,
        operand: Option<usize>,
        input: Option<String>,
        scope: &ShellScope,
    ) {
        let is_run = SHELLS.contains(&name) || name == "source" || name == ".";
        let interprets = INTERPRETERS.contains(&unversioned(name));
        let at = if is_run || interprets {
            operand
        } else {
            call.words[0].contains('/').then_some(0)
        };
        match at.and_then(|at| Some((at, self.file(&call.cwd.join(&call.words[at]))?))) {
            Some((at, text)) if is_run || is_for_a_shell(&text) => {
                self.is_cut |= call.is_cut;
                self.text(&text, &mut with_arguments(scope, &call, at))
            }
            file => {
                self.is_cut |= is_run
                    && at.is_some_and(|at| output::is_too_long(&call.cwd.join(&call.words[at])));
                let code = file.map(|(_, code)| code).or(input.filter(|_| interprets));
                let program = |code| Invocation::of_text(code, &call.cwd);
                self.programs.extend(code.map(program));
                self.programs.extend(embedded_program(&call));
                let mut variables = scope.variables.clone();
                variables.extend(call.variables);
                self.commands.push(Invocation { variables, ..call });
            }
        }
    }
}

/// What some words count for against `MOST_BYTES`.
fn cost<'a>(words: impl IntoIterator<Item = &'a String>) -> usize {
    words.into_iter().map(|word| word.len() + WORD_BYTES).sum()
}

/// The scope of a script or function whose `$0` is the word `from` of `call`.
fn with_arguments(scope: &ShellScope, call: &Invocation, from: usize) -> ShellScope {
    let mut inner = scope.clone();
    let words = call.words.iter().skip(from).enumerate();
    inner
        .variables
        .extend(words.map(|(number, word)| (number.to_string(), word.clone())));
    let count = call.words.len().saturating_sub(from + 1);
    inner.variables.insert("#".into(), count.to_string());
    inner
}

/// The code that `awk` is given, or the variables of a makefile and the recipes of the targets that `make` is given.
pub fn embedded_program(call: &Invocation) -> Option<Invocation> {
    let option = |name: &str| {
        let mut words = call.words.iter().skip_while(|word| *word != name);
        words.nth(1).map(String::as_str)
    };
    let (input, cwd) = match call.program() {
        "awk" | "gawk" => (
            call.words.iter().find(|word| word.contains('{'))?.clone(),
            call.cwd.clone(),
        ),
        "make" => {
            let dir = call.cwd.join(option("-C").unwrap_or_default());
            let makefile = output::text_file(&dir.join(option("-f").unwrap_or("Makefile")))?;
            let is_asked_for = |target: &str| call.words[1..].iter().any(|word| word == target);
            let mut is_run = false;
            let lines = makefile.lines().filter(|line| {
                if line.starts_with('\t') {
                    return is_run;
                }
                is_run = line
                    .split_once(':')
                    .is_some_and(|(targets, _)| targets.split_whitespace().any(is_asked_for));
                line.contains('=')
            });
            (lines.collect::<Vec<_>>().join("\n"), dir)
        }
        _ => return None,
    };
    Some(Invocation::of_text(input, &cwd))
}

/// Whether the first line of `text` says that it is a shell script.
fn is_for_a_shell(text: &str) -> bool {
    let interpreter = text
        .strip_prefix("#!")
        .and_then(|rest| rest.lines().next())
        .unwrap_or_default();
    interpreter
        .split([' ', '/'])
        .any(|word| SHELLS.contains(&word))
}
