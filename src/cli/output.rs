//! The terminal: colour, prompts, progress and paging, each only where there is one.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::error::{Context, Refusal, Result};
use crate::sys::{RelPath, escape};

/// A list on a terminal ends after this many lines.
pub const LISTED: usize = 40;

#[derive(Debug, Clone, Copy)]
pub enum Colour {
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

fn painted(colour: Colour, text: impl Display, wanted: bool) -> String {
    if wanted { format!("\x1b[{}m{text}\x1b[0m", colour as u8) } else { text.to_string() }
}

pub fn is_coloured() -> bool {
    static COLOURED: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| wants_colour(&io::stdout()));
    *COLOURED
}

/// For standard output.
pub fn paint(colour: Colour, text: impl Display) -> String {
    painted(colour, text, is_coloured())
}

/// Takes the colour out again, for text that goes elsewhere.
pub fn unpainted(text: &str) -> String {
    let mut parts = text.split("\x1b[");
    parts.next().into_iter().chain(parts.map(|part| part.split_once('m').map_or(part, |(_, rest)| rest))).collect()
}

pub fn warn(text: impl Display) {
    eprintln!("{} {text}", painted(Colour::Yellow, "warning:", wants_colour(&io::stderr())));
}

pub fn error(refusal: &Refusal, as_json: bool) {
    eprintln!("{} {}", painted(Colour::Red, "error:", wants_colour(&io::stderr())), refusal.cause);
    if !refusal.hint.is_empty() {
        eprintln!("hint: {}", refusal.hint);
    }
    if as_json {
        json_error(&refusal.cause, &refusal.hint);
    }
}

pub fn json_error(cause: &str, hint: &str) {
    json(&json!({ "error": cause, "hint": hint }));
}

pub fn json(document: &Value) {
    println!("{document:#}");
}

/// A path for JSON. Bytes that are not UTF-8 are written `\xNN`.
pub fn json_path(path: impl AsRef<std::ffi::OsStr>) -> String {
    path.as_ref().to_str().map_or_else(|| escape(&path), str::to_owned)
}

pub fn json_rel(path: &RelPath) -> String {
    if path.is_root() { ".".into() } else { json_path(path.as_path()) }
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    let plural = noun
        .strip_suffix('y')
        .map_or_else(|| format!("{noun}{}", if noun.ends_with('s') { "es" } else { "s" }), |stem| format!("{stem}ies"));
    format!("{} {}", indicatif::HumanCount(number), if number == 1 { noun } else { &plural })
}

/// A word that a shell would read back as it is.
pub fn quoted(word: impl AsRef<std::ffi::OsStr>) -> String {
    let word = escape(word);
    if !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./:@+".contains(c)) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Prints at most `most` lines, indented, and how many more there are.
pub fn list(lines: impl ExactSizeIterator<Item = String>, most: usize) {
    let more = lines.len().saturating_sub(most);
    lines.take(most).for_each(|line| println!("  {line}"));
    if more > 0 {
        println!("  … and {} more", indicatif::HumanCount(more as u64));
    }
}

/// Lists are cut short for a person, never for a pipe.
pub fn most_listed() -> usize {
    if io::stdout().is_terminal() { LISTED } else { usize::MAX }
}

pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// The answer, in lower case. `None` at the end of input.
pub fn ask(question: &str) -> Result<Option<String>> {
    print!("{} ", paint(Colour::Bold, question));
    let mut answer = String::new();
    io::stdout().flush().and_then(|()| io::stdin().read_line(&mut answer)).context("cannot read the answer")?;
    Ok((!answer.is_empty()).then(|| answer.trim().to_lowercase()))
}

pub fn confirm(question: &str) -> Result<bool> {
    Ok(matches!(ask(&format!("{question} [y/N]"))?.as_deref(), Some("y" | "yes")))
}

/// Runs `work` with a progress bar, which shows only on a terminal and only if it takes a while.
pub fn with_progress<T>(work: impl FnOnce(&dyn Fn(usize, usize)) -> T) -> T {
    let (bar, began) = (std::cell::OnceCell::new(), std::time::Instant::now());
    let done = work(&|done, all| {
        if done % 64 == 0 && began.elapsed().as_millis() > 300 {
            let bar = bar.get_or_init(|| indicatif::ProgressBar::new(0));
            bar.set_length(all as u64);
            bar.set_position(done as u64);
        }
    });
    bar.get().inspect(|bar| bar.finish_and_clear());
    done
}

/// Standard output, through `$PAGER` on a terminal.
pub struct Pager {
    out: Box<dyn Write>,
    child: Option<Child>,
}

impl Pager {
    pub fn start() -> Self {
        let pager =
            std::env::var("PAGER").unwrap_or_else(|_| "command -v less >/dev/null && exec less || exec cat".into());
        let spawn = || {
            Command::new("sh")
                .args(["-c", &pager])
                .env("LESS", std::env::var_os("LESS").unwrap_or_else(|| "FRX".into()))
                .stdin(Stdio::piped())
                .spawn()
                .ok()
        };
        let mut child = (io::stdout().is_terminal() && !pager.is_empty()).then(spawn).flatten();
        match child.as_mut().and_then(|child| child.stdin.take()) {
            Some(pipe) => Self { out: Box::new(pipe), child },
            None => Self { out: Box::new(io::BufWriter::new(io::stdout())), child },
        }
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.out.write_all(bytes).context("cannot write the output")
    }

    pub fn line(&mut self, line: impl Display) -> Result<()> {
        self.bytes(format!("{line}\n").as_bytes())
    }

    pub fn finish(mut self) -> Result<()> {
        self.out.flush().context("cannot write the output")
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.out = Box::new(io::sink());
        _ = self.child.as_mut().map(Child::wait);
    }
}
