//! Follows a job's shell commands to the backup programs that they run.
//!
//! Every command counts, whatever condition or function it is in. A backup program counts wherever
//! it stands in a command, so `nice`, `flock`, `sudo` and the like need not be known.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use brush_parser::{Token, tokenize_str};

use super::schedules::Schedule;
use super::{Backup, JobDirs, read_text, tools, wrappers};

const DEEPEST: usize = 6;
const MOST_FILES: usize = 1000;
/// No variable grows beyond this, however often it is doubled.
const LONGEST_WORD: usize = 64 << 10;
/// The relative ones are in the home.
const PROGRAM_DIRS: &[&str] = &[
    "bin",
    ".local/bin",
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
];
const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "ksh", "source", "."];

struct JobReader<'a> {
    dirs: JobDirs<'a>,
    variables: HashMap<String, String>,
    /// Those of the script that is being read.
    arguments: Vec<String>,
    /// Each script is read once for each command line, and only so many are.
    seen: HashSet<(PathBuf, Vec<String>)>,
    backups: Vec<Backup>,
}

pub fn backups_of(schedule: &Schedule) -> Vec<Backup> {
    let mut reader = JobReader {
        dirs: JobDirs {
            home: &schedule.home,
            dir: "/".into(),
        },
        variables: [("HOME".into(), schedule.home.to_string_lossy().into())].into(),
        arguments: Vec::new(),
        seen: HashSet::new(),
        backups: Vec::new(),
    };
    reader.script(&schedule.script, &schedule.file, 0);
    reader.backups
}

fn is_name_part(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

impl JobReader<'_> {
    /// Puts in the variables that are known, and leaves the others as they are written.
    fn substitute(&self, raw: &str) -> String {
        let mut parts = raw.split('$');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (inner, rest) = match part.strip_prefix('{').and_then(|it| it.split_once('}')) {
                Some(braced) => braced,
                None => part.split_at(part.find(|it| !is_name_part(it)).unwrap_or(part.len())),
            };
            let (name, modifier) =
                inner.split_at(inner.find(|it| !is_name_part(it)).unwrap_or(inner.len()));
            let default = [":-", ":=", "-"]
                .iter()
                .find_map(|it| modifier.strip_prefix(it));
            match self.variables.get(name).map(String::as_str).or(default) {
                Some(value) if text.len() + value.len() < LONGEST_WORD => {
                    text.extend([value, rest])
                }
                _ => text.extend(["$", part]),
            }
        }
        text
    }

    fn expand(&self, raw: &str) -> Vec<String> {
        if ["$@", "${@}", "$*"].contains(&raw.trim_matches('"')) {
            return self.arguments.clone();
        }
        // An array is kept with its elements quoted.
        let raw = if raw.ends_with("[@]}\"") {
            raw.trim_matches('"')
        } else {
            raw
        };
        let text = self.substitute(raw);
        shlex::split(&text).unwrap_or(vec![text])
    }

    fn script(&mut self, text: &str, file: &Path, depth: usize) {
        if depth > DEEPEST {
            return;
        }
        // What cannot be read as a whole may still have lines that can.
        let by_line = || {
            let text = text.replace("\\\n", " ");
            let lines = text
                .lines()
                .filter_map(|line| tokenize_str(&format!("{line}\n")).ok());
            lines.flatten().collect()
        };
        let mut tokens = tokenize_str(text)
            .unwrap_or_else(|_| by_line())
            .into_iter()
            .peekable();
        let mut words = Vec::new();
        while let Some(token) = tokens.next() {
            let is_operator =
                |token: &Token, text: &str| matches!(token, Token::Operator(it, _) if it == text);
            let raw = match token {
                Token::Word(raw, _) => raw,
                Token::Operator(redirection, _) if redirection.contains(['<', '>']) => {
                    words.pop_if(|last: &mut String| last.parse::<u8>().is_ok());
                    tokens.next();
                    continue;
                }
                Token::Operator(..) => {
                    self.command(&std::mem::take(&mut words), file, depth);
                    continue;
                }
            };
            let assigned = raw.split_once('=').filter(|(name, _)| {
                !name.is_empty() && name.trim_end_matches('+').chars().all(is_name_part)
            });
            let Some((name, value)) = assigned else {
                words.extend(self.expand(&raw));
                continue;
            };
            let value =
                if value.is_empty() && tokens.next_if(|next| is_operator(next, "(")).is_some() {
                    let elements = tokens.by_ref().take_while(|next| !is_operator(next, ")"));
                    let elements: Vec<String> =
                        elements.flat_map(|it| self.expand(it.to_str())).collect();
                    format!(
                        " {}",
                        shlex::try_join(elements.iter().map(String::as_str)).unwrap_or_default()
                    )
                } else {
                    self.expand(value).join(" ")
                };
            let variable = self
                .variables
                .entry(name.trim_end_matches('+').into())
                .or_default();
            if !name.ends_with('+') || variable.len() > LONGEST_WORD {
                variable.clear();
            }
            variable.push_str(&value);
        }
        self.command(&words, file, depth);
    }

    fn command(&mut self, words: &[String], file: &Path, depth: usize) {
        match words.first().map(String::as_str) {
            None | Some("echo" | "printf" | "logger" | "test" | "[" | "[[") => return,
            Some("cd") => {
                let dir = self.dirs.path(words.get(1).map_or("~", String::as_str));
                self.dirs.dir = dir.unwrap_or_else(|| "$PWD".into());
                return;
            }
            Some(_) => {}
        }
        for (at, word) in words.iter().enumerate() {
            let (name, arguments) = (base_name(word), &words[at + 1..]);
            let found = tools::backups(&self.dirs, name, arguments, file)
                .or_else(|| wrappers::backups(&self.dirs, name, arguments));
            let after_shell = words[..at].iter().any(|it| SHELLS.contains(&base_name(it)));
            if let Some(found) = found {
                self.backups.extend(found);
            } else if !self.follow(word, arguments, after_shell, depth)
                && word.contains(char::is_whitespace)
            {
                // As for `sh -c` and `su -c`.
                self.script(word, file, depth + 1);
            }
        }
    }

    /// Reads the script that a word names, if it does.
    fn follow(
        &mut self,
        word: &str,
        arguments: &[String],
        after_shell: bool,
        depth: usize,
    ) -> bool {
        let on_path = PROGRAM_DIRS
            .iter()
            .map(|dir| self.dirs.home.join(dir).join(word));
        let mut places =
            (self.dirs.path(word).into_iter()).chain(on_path.filter(|_| !word.contains('/')));
        let Some(file) = places.find(|place| place.is_file()) else {
            return false;
        };
        let is_new =
            self.seen.len() < MOST_FILES && self.seen.insert((file.clone(), arguments.into()));
        let is_script =
            |text: &String| match text.lines().next().and_then(|it| it.strip_prefix("#!")) {
                Some(first) => first
                    .split_whitespace()
                    .any(|it| SHELLS.contains(&base_name(it))),
                None => after_shell || word.ends_with(".sh"),
            };
        if let Some(text) = is_new.then(|| read_text(&file)).flatten().filter(is_script) {
            let outer = std::mem::replace(&mut self.arguments, arguments.into());
            self.script(&text, &file, depth + 1);
            self.arguments = outer;
        }
        true
    }
}
