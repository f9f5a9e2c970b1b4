//! One command of a script, and the programs that only run another.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// Programs that run their arguments: the name, its options that take a value, and how many operands come first.
const WRAPPERS: &[(&str, &[&str], usize)] = &[
    ("builtin", &[], 0),
    ("command", &[], 0),
    ("doas", &["-u"], 0),
    ("env", &["-u", "-C"], 0),
    ("exec", &["-a"], 0),
    ("flock", &["-w", "-E"], 1),
    ("ionice", &["-c", "-n"], 0),
    ("nice", &["-n"], 0),
    ("nohup", &[], 0),
    ("setsid", &[], 0),
    ("stdbuf", &["-i", "-o", "-e"], 0),
    ("sudo", &["-u", "-g", "-C", "-D"], 0),
    ("time", &["-f", "-o"], 0),
    ("timeout", &["-k", "-s"], 1),
    ("xargs", &["-I", "-n", "-P", "-d", "-a", "-L", "-s"], 0),
];

/// Programs that fetch or find a tool and run it: the words that say so, and the options that take a value.
const RUNNERS: &[(&[&str], &[&str])] = &[
    (&["npx"], &["-p", "--package", "-w", "--workspace"]),
    (&["bunx"], &["-p", "--package"]),
    (&["pnpx"], &["--package"]),
    (&["uvx"], &["--from", "--with", "-p", "--python"]),
    (&["npm", "exec"], &["-p", "--package", "-w", "--workspace"]),
    (&["npm", "x"], &["-p", "--package", "-w", "--workspace"]),
    (&["pnpm", "exec"], &[]),
    (&["pnpm", "dlx"], &["--package"]),
    (&["yarn", "exec"], &[]),
    (&["yarn", "dlx"], &["-p", "--package"]),
    (&["bun", "x"], &["-p", "--package"]),
    (
        &["uv", "run"],
        &[
            "--with",
            "-p",
            "--python",
            "--project",
            "--extra",
            "--group",
        ],
    ),
    (
        &["uv", "tool", "run"],
        &["--from", "--with", "-p", "--python"],
    ),
    (&["pipx", "run"], &["--spec", "--python"]),
    (&["poetry", "run"], &[]),
    (&["pipenv", "run"], &[]),
    (&["pdm", "run"], &[]),
    (&["conda", "run"], &["-n", "--name", "-p", "--prefix"]),
    (&["bundle", "exec"], &[]),
];

/// The options with which those programs change the directory first.
const DIRECTORY_OPTIONS: &[(&str, &[&str])] = &[
    ("conda", &["--cwd"]),
    ("env", &["-C", "--chdir"]),
    ("pnpm", &["-C", "--dir"]),
    ("poetry", &["-C", "--directory"]),
    ("sudo", &["-D", "--chdir"]),
    ("uv", &["--directory"]),
    ("uvx", &["--directory"]),
    ("yarn", &["--cwd"]),
];

#[derive(Debug, Default, Clone)]
pub struct Invocation {
    pub words: Vec<String>,
    pub cwd: PathBuf,
    /// Its here-documents.
    pub input: String,
    /// Some of its arguments are only known when it runs.
    pub is_opaque: bool,
    /// It has more arguments than could be listed.
    pub is_cut: bool,
    /// The variables that the script has set by then.
    pub variables: HashMap<String, String>,
    /// It is run by `env -i`.
    pub clears_environment: bool,
}

impl Invocation {
    pub fn new(words: Vec<String>, cwd: &Path) -> Self {
        Self {
            words,
            cwd: cwd.to_owned(),
            ..Self::default()
        }
    }

    /// Code or a list of names, as the input of a call.
    pub fn of_text(input: String, cwd: &Path) -> Self {
        Self {
            input,
            ..Self::new(Vec::new(), cwd)
        }
    }
    pub fn program(&self) -> &str {
        self.words
            .first()
            .map_or("", |word| word.rsplit('/').next().unwrap_or(word))
    }

    /// If the word at `at` is an option that changes the directory, does so and takes it out.
    fn take_directory(&mut self, at: usize) -> bool {
        let Some(word) = self.words.get(at) else {
            return false;
        };
        let (option, joined) = word
            .split_once('=')
            .map_or((&**word, None), |(option, dir)| (option, Some(dir)));
        let is_one = DIRECTORY_OPTIONS
            .iter()
            .any(|(program, options)| *program == self.program() && options.contains(&option));
        let Some(dir) = joined
            .or(self.words.get(at + 1).map(String::as_str))
            .filter(|_| is_one)
        else {
            return false;
        };
        self.cwd.push(dir);
        self.words.drain(at..=at + usize::from(joined.is_none()));
        true
    }

    /// Leaves the command that the wrappers and runners at its front would run.
    pub fn unwrap(&mut self) {
        loop {
            self.take_directory(1);
            let starts = |words: &[&str]| {
                self.program() == words[0]
                    && self
                        .words
                        .get(1..words.len())
                        .is_some_and(|own| own == &words[1..])
            };
            let wrapper = WRAPPERS
                .iter()
                .find(|(name, ..)| starts(&[name]))
                .map(|&(_, takes_value, operands)| (1, takes_value, operands));
            let runner = RUNNERS
                .iter()
                .find(|(words, _)| starts(words))
                .map(|&(words, takes_value)| (words.len(), takes_value, 0));
            let Some((mut at, takes_value, operands)) = wrapper.or(runner) else {
                return;
            };
            while let Some(word) = self
                .words
                .get(at)
                .filter(|word| word.starts_with('-') || word.contains('='))
            {
                if runner.is_some() && ["-c", "--call"].contains(&&**word) {
                    self.words.splice(..=at, ["sh".into(), "-c".into()]);
                    return;
                }
                if self.program() == "env" {
                    self.clears_environment |=
                        ["-", "-i", "--ignore-environment"].contains(&&**word);
                    let assigned = word.split_once('=').filter(|_| !word.starts_with('-'));
                    self.variables
                        .extend(assigned.map(|(name, value)| (name.into(), value.into())));
                }
                let length = 1 + usize::from(takes_value.contains(&&**word));
                if !self.take_directory(at) {
                    at += length;
                }
            }
            self.is_opaque |= self.program() == "xargs";
            self.words.drain(..(at + operands).min(self.words.len()));
            // A package may be named with its version.
            if let Some(package) = self.words.first_mut().filter(|_| runner.is_some())
                && let Some(at) = package.rfind('@').filter(|&at| at > 0)
            {
                package.truncate(at);
            }
        }
    }
}
