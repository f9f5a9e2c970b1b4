//! The line on standard error that shows that a command is still at work.
//!
//! Invariant: it is never on the screen while anything else writes there. It comes once the command has
//! been silent for a second, and only on a terminal.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::progress::{self, Unit};
use crate::sys;

const SILENCE: Duration = Duration::from_secs(1);
const BETWEEN_DRAWS: Duration = Duration::from_millis(100);

struct Line {
    bar: Option<ProgressBar>,
    last_output: Option<Instant>,
    /// How many `Hidden` there are.
    hidden: u32,
}

static LINE: Mutex<Line> = Mutex::new(Line {
    bar: None,
    last_output: None,
    hidden: 0,
});

/// Keeps the line away until it is dropped.
pub struct Hidden(());

#[must_use]
pub fn hide() -> Hidden {
    let mut line = LINE.lock();
    line.hidden += 1;
    if let Some(bar) = line.bar.take() {
        bar.finish_and_clear();
    }
    Hidden(())
}

impl Drop for Hidden {
    fn drop(&mut self) {
        let mut line = LINE.lock();
        line.hidden -= 1;
        line.last_output = Some(Instant::now());
    }
}

/// Takes the line away for good.
pub fn end() {
    std::mem::forget(hide());
}

/// Has a thread draw the line from now on.
pub fn begin() {
    if !io::stderr().is_terminal() {
        return;
    }
    _ = progress::LEAVE_SCREEN.set(|| {
        // The program may write to a pager, which then has the terminal for good.
        sys::stream::is_pipe(io::stdout()).then(end);
        Box::new(hide())
    });
    let began = Instant::now();
    _ = sys::thread::spawn_without_signals(move || {
        loop {
            std::thread::sleep(BETWEEN_DRAWS);
            let mut line = LINE.lock();
            let is_due = line.hidden == 0 && line.last_output.unwrap_or(began).elapsed() >= SILENCE;
            if is_due && sys::stream::is_in_foreground(io::stderr()) {
                draw(line.bar.get_or_insert_with(ProgressBar::no_length), began);
            }
        }
    });
}

fn draw(bar: &ProgressBar, began: Instant) {
    let count = progress::current();
    let template = match count.map(|count| count.unit) {
        None => "{spinner} Working, {msg}",
        Some(Unit::Steps) => "{spinner} Working, {msg} {wide_bar} {human_pos} of {human_len} steps",
        Some(Unit::Paths) => "{spinner} Working, {msg} {wide_bar} {human_pos} of {human_len}",
        Some(Unit::Bytes) => "{spinner} Working, {msg} {wide_bar} {bytes} of {total_bytes}",
    };
    _ = ProgressStyle::with_template(template).map(|style| bar.set_style(style));
    if let Some(count) = count {
        bar.update(|state| {
            state.set_len(count.all);
            state.set_pos(count.done);
        });
    }
    bar.set_message(format!("{} s", began.elapsed().as_secs()));
    bar.tick();
}

/// A stream whose bytes may end up on the terminal.
pub struct Screen<W> {
    stream: W,
    /// Another program reads it, and may use the terminal at any time once it has had something.
    is_pipe: bool,
    is_terminal: bool,
}

impl<W: AsFd> Screen<W> {
    pub fn new(stream: W) -> Self {
        Self {
            is_pipe: sys::stream::is_pipe(&stream),
            is_terminal: stream.as_fd().is_terminal(),
            stream,
        }
    }
}

impl<W: Write> Write for Screen<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.is_pipe) {
            end();
        }
        let _hidden = self.is_terminal.then(hide);
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        let _hidden = self.is_terminal.then(hide);
        self.stream.flush()
    }
}
