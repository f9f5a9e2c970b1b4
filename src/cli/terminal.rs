//! The terminal: questions, progress, paging and signals, each only where there is one.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::api::{Progress, show_size};
use crate::error::{Context, Result};
use crate::progress::{Counter, Unit};
use crate::render::progress::{self, Screen};
use crate::render::{BOLD, Out};
use crate::sys::signal::Signal;
use crate::sys::stream::TerminalModes;

pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// The answer, in lower case. `None` at the end of input.
pub fn ask(question: &str) -> Result<Option<String>> {
    Ok(read_answer(question)?.map(|answer| answer.to_lowercase()))
}

/// For a password.
pub fn ask_unseen(question: &str) -> Result<Option<String>> {
    let modes = TerminalModes::save().inspect(TerminalModes::hide_input);
    let answer = read_answer(question);
    modes.inspect(TerminalModes::restore);
    answer
}

fn read_answer(question: &str) -> Result<Option<String>> {
    let _hidden = progress::hide();
    print!("{} ", Out::stdout().paint(BOLD, question));
    let mut answer = String::new();
    io::stdout()
        .flush()
        .and_then(|()| io::stdin().read_line(&mut answer))
        .context("cannot read the answer")?;
    Ok((!answer.is_empty()).then(|| answer.trim().to_owned()))
}

pub fn confirm(question: &str) -> Result<bool> {
    let answer = ask(&format!("{question} [y/N]"))?;
    Ok(matches!(answer.as_deref(), Some("y" | "yes")))
}

/// Has the line of progress count the parts of `work`.
pub fn with_progress<T>(work: impl FnOnce(Progress<'_>) -> T) -> T {
    let counter = Counter::new(Unit::Paths);
    work(&|done, all| counter.set(done as u64, all as u64))
}

/// The same for bytes. Without a terminal, it writes a line now and then.
pub fn with_byte_progress<T>(work: impl FnOnce(&dyn Fn(u64, u64)) -> T) -> T {
    let (counter, is_shown) = (Counter::new(Unit::Bytes), io::stderr().is_terminal());
    let next_line = Cell::new(Instant::now() + Duration::from_secs(2));
    work(&|done, all| {
        counter.set(done, all);
        if done < all && !is_shown && Instant::now() >= next_line.get() {
            next_line.set(Instant::now() + Duration::from_secs(10));
            let (done, all) = (show_size(done), show_size(all));
            Out::stderr().line(format_args!("overlayctl: fetched {done} of {all}"));
        }
    })
}

/// From here on, Ctrl-C and its like do not end the command. A tree that is half restored is worse
/// than either whole one, and the daemon would finish the restore later, behind the user's back.
pub fn finish_despite_signals() {
    let signals = Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT;
    _ = signals.thread_block();
    _ = crate::sys::thread::spawn_without_signals(move || {
        while signals.wait().is_ok() {
            Out::stderr().warn(
                "finishing first, so that the tree is not left half restored; `overlayctl undo` then takes it back",
            );
        }
    });
}

/// Says what the command is waiting for.
pub fn tell_of_wait(what: &str) {
    let mut err = Out::stderr();
    err.line(format_args!("overlayctl: waiting for {what}"));
    for pid in crate::api::stopped_daemons() {
        err.line(format_args!(
            "overlayctl: the daemon with pid {pid} is stopped; `kill -CONT {pid}` lets it go on"
        ));
    }
}

/// Gives `write` standard output, through `$PAGER` on a terminal.
pub fn paged(write: impl FnOnce(&mut Out<'_>) -> Result<()>) -> Result<()> {
    let pager = std::env::var("PAGER")
        .unwrap_or_else(|_| "command -v less >/dev/null && exec less || exec cat".into());
    let spawn = || {
        let options = std::env::var_os("LESS").unwrap_or_else(|| "FRX".into());
        Command::new("sh")
            .args(["-c", &pager])
            .env("LESS", options)
            .stdin(Stdio::piped())
            .spawn()
            .ok()
    };
    let mut child = (io::stdout().is_terminal() && !pager.is_empty())
        .then(spawn)
        .flatten();
    let mut out = match child.as_mut().and_then(|child| child.stdin.take()) {
        Some(pipe) => Out::shown_on(&io::stdout(), Screen::new(pipe)),
        None if io::stdout().is_terminal() => Out::stdout(),
        None => Out::plain(io::BufWriter::new(Screen::new(io::stdout()))),
    };
    let written = write(&mut out).and_then(|()| out.flush());
    drop(out);
    let _hidden = progress::hide();
    _ = child.as_mut().map(Child::wait);
    written
}
