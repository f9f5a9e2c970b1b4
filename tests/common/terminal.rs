//! A real terminal to type into and to read.

use std::time::{Duration, Instant};

use super::{Ran, Workspace, eventually};

/// An interactive shell in the workspace, in a tmux server of its own.
pub struct Terminal<'a>(&'a Workspace);

impl<'a> Terminal<'a> {
    pub fn open(ws: &'a Workspace) -> Self {
        let terminal = Self(ws);
        let shell = [
            "env",
            "PS1=ready> ",
            "PAGER=",
            "bash",
            "--norc",
            "--noprofile",
        ];
        terminal.tmux(&[&["new-session", "-d", "-x", "90", "-y", "24"], &shell[..]].concat());
        terminal.shows("ready>");
        terminal
    }

    #[track_caller]
    pub fn tmux(&self, args: &[&str]) -> String {
        let mut tmux = self.0.command("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.0.scratch.join("tmux"))
            .args(args);
        Ran::from(tmux.output().unwrap()).exits(0).out
    }

    pub fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    /// Types a command on a clear screen. When it ends, the screen shows its exit code as `exit=N`.
    pub fn start(&self, command: &str) {
        self.press(&["C-l"]);
        eventually("the screen clears", || {
            self.tmux(&["capture-pane", "-p"]).trim() == "ready>"
        });
        self.press(&["-l", &format!("{command}; echo exit=$?\n")]);
    }

    #[track_caller]
    pub fn shows(&self, text: &str) -> String {
        let began = Instant::now();
        loop {
            let screen = self.tmux(&["capture-pane", "-p", "-J"]);
            if screen.contains(text) {
                return screen;
            }
            assert!(
                began.elapsed() < super::stretched(Duration::from_secs(30)),
                "{text:?} is missing from:\n{screen}"
            );
            std::thread::sleep(Duration::from_millis(30));
        }
    }

    /// Rejects the selection, which `review` must call `subject`.
    #[track_caller]
    pub fn reject(&self, subject: &str) {
        self.press(&["x"]);
        self.shows(&format!("Reject {subject}?"));
        self.press(&["y"]);
    }
}
