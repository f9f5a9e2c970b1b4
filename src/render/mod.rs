//! Reports as text. The command line and MCP share these.

mod agents;
mod backup;
mod blame;
pub mod conflict;
pub mod diff;
mod fork;
mod groups;
mod init;
pub mod log;
mod maintenance;
mod merge;
mod mount;
pub mod patch;
pub mod progress;
pub mod restore;
pub mod retry;
mod rules;
mod status;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use indicatif::HumanCount;

use self::progress::Screen;
use crate::api::{PathName, PromptRef, PromptState, StepRef, Unmatched, Unrestored, joined};
use crate::error::{Context, Result};
use crate::sys::escape;

/// A list on a terminal ends after this many lines.
pub const LISTED: usize = 40;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

pub trait Render {
    fn render(&self, out: &mut Out<'_>);

    /// What goes to standard error, also beside JSON.
    fn remark(&self, _err: &mut Out<'_>) {}
}

/// Where text goes, and what that can show.
pub struct Out<'a> {
    sink: Box<dyn Write + 'a>,
    pub is_terminal: bool,
    pub is_coloured: bool,
    failure: Option<io::Error>,
}

impl<'a> Out<'a> {
    pub fn plain(sink: impl Write + 'a) -> Self {
        Self {
            sink: Box::new(sink),
            is_terminal: false,
            is_coloured: false,
            failure: None,
        }
    }

    /// `sink` ends up on `stream`.
    pub fn shown_on(stream: &impl IsTerminal, sink: impl Write + 'a) -> Self {
        let is_coloured = stream.is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Self {
            is_terminal: stream.is_terminal(),
            is_coloured,
            ..Self::plain(sink)
        }
    }

    pub fn stdout() -> Self {
        Self::shown_on(&io::stdout(), Screen::new(io::stdout()))
    }

    pub fn stderr() -> Self {
        Self::shown_on(&io::stderr(), Screen::new(io::stderr()))
    }

    pub fn paint(&self, style: Style, text: impl Display) -> String {
        if self.is_coloured {
            format!("{style}{text}{style:#}")
        } else {
            text.to_string()
        }
    }

    /// A failure is kept for `check`.
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.failure = self
            .failure
            .take()
            .or_else(|| self.sink.write_all(bytes).err());
    }

    pub fn line(&mut self, line: impl Display) {
        self.bytes(format!("{line}\n").as_bytes());
    }

    pub fn styled(&mut self, style: Style, line: impl Display) {
        self.line(self.paint(style, line));
    }

    pub fn warn(&mut self, text: impl Display) {
        self.line(format_args!("{} {text}", self.paint(YELLOW, "warning:")));
    }

    /// At most `most` lines, indented, and how many more there are.
    pub fn list_up_to(&mut self, most: usize, lines: impl IntoIterator<Item: Display>) {
        let mut lines = lines.into_iter();
        for line in lines.by_ref().take(most) {
            self.line(format_args!("  {line}"));
        }
        if let more @ 1.. = lines.count() as u64 {
            self.line(format_args!("  … and {} more", HumanCount(more)));
        }
    }

    /// A list is cut short for a person, never for a pipe.
    pub fn list(&mut self, lines: impl IntoIterator<Item: Display>) {
        self.list_up_to(if self.is_terminal { LISTED } else { usize::MAX }, lines);
    }

    /// A list under its title, or nothing if it is empty.
    pub fn section(&mut self, style: Style, title: &str, lines: impl IntoIterator<Item: Display>) {
        let mut lines = lines.into_iter().peekable();
        if lines.peek().is_some() {
            self.styled(style, title);
            self.list(lines);
        }
    }

    /// What the user should know before going on.
    pub fn caution(&mut self, line: impl Display) {
        self.styled(YELLOW, line);
    }

    pub fn unrestored(&mut self, unrestored: &[Unrestored], skipped: &[PathName]) {
        self.section(PLAIN, "Left alone by a skip rule:", skipped);
        let paths = count(unrestored.len(), "path");
        self.section(RED, &format!("History cannot restore {paths}:"), unrestored);
    }

    pub fn unmatched(&mut self, unmatched: &[Unmatched]) {
        for it in unmatched {
            let what = if it.is_glob {
                "matches nothing that has history"
            } else {
                "does not exist and has no history"
            };
            self.warn(format_args!("{} {what}; {}", it.typed, it.hint()));
        }
    }

    /// Fails if anything could not be written.
    pub fn check(&mut self) -> Result<()> {
        self.failure
            .take()
            .map_or(Ok(()), Err)
            .context("cannot write the output")
    }

    pub fn flush(&mut self) -> Result<()> {
        self.failure = self.failure.take().or_else(|| self.sink.flush().err());
        self.check()
    }
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    let noun = match noun.strip_suffix('y') {
        _ if number == 1 => noun.into(),
        Some(stem) => format!("{stem}ies"),
        None if noun.ends_with('s') => format!("{noun}es"),
        None => format!("{noun}s"),
    };
    format!("{} {noun}", HumanCount(number))
}

/// Text from a user or a program, safe for a terminal and no longer than `most` characters.
pub fn shortened(text: &str, most: usize) -> String {
    let text = escape(text);
    text.char_indices()
        .nth(most)
        .map_or(text.clone(), |(at, _)| format!("{}…", &text[..at]))
}

/// A directory as people write it.
pub fn short_path(path: &std::path::Path) -> String {
    match path.strip_prefix(crate::sys::home()) {
        Ok(rest) if rest.as_os_str().is_empty() => "~".into(),
        Ok(rest) => format!("~/{}", escape(rest)),
        Err(_) => escape(path),
    }
}

/// A step in a few words.
pub fn label(step: &StepRef) -> String {
    let prompt = step.prompt.as_ref().map(prompt_label);
    let prompt = prompt.map_or(String::new(), |prompt| format!(" of {prompt}"));
    format!("{} ({}){prompt}", step.id, shortened(&step.command, 60))
}

/// A prompt in a few words.
pub fn prompt_label(PromptRef { id, text }: &PromptRef) -> String {
    text.as_ref().map_or(id.to_string(), |text| {
        format!("{id} \"{}\"", shortened(text, 60))
    })
}

/// What follows a prompt's words.
pub fn state_tag(out: &Out<'_>, state: Option<PromptState>) -> String {
    let style = match state {
        None => return String::new(),
        Some(PromptState::New) => GREEN,
        Some(PromptState::Accepted) => DIM,
        Some(PromptState::Reverted | PromptState::PartlyReverted) => RED,
    };
    let words = state.map_or("", PromptState::words);
    format!(" {}", out.paint(style, format_args!("[{words}]")))
}

/// The first few of some items.
pub fn few(items: impl ExactSizeIterator<Item: Display>) -> String {
    let more = if items.len() > 5 { ", …" } else { "" };
    joined(items.take(5), ", ") + more
}

/// `text` if `is_said`, and else nothing.
pub fn only_if(is_said: bool, text: impl Display) -> String {
    if is_said {
        text.to_string()
    } else {
        String::new()
    }
}

/// For an age that reaches further back than history.
pub fn note_start(err: &mut Out<'_>, start: Option<crate::api::Time>) {
    start.inspect(|start| {
        err.warn(format_args!(
            "history does not reach that far back, so this is from its start, {start}"
        ))
    });
}
