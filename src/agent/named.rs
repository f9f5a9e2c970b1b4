//! Finds the paths that a command mentions anywhere, even inside its quoted code.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::shell::Invocation;
use super::shell::wildcards::{self, MOST_MATCHES};
use crate::sys;

/// The search through all the commands of one tool call.
pub struct PathSearch {
    deadline: Cell<Instant>,
    was_cut: Cell<bool>,
}

/// The parts of a call that could be paths.
fn pieces(call: &Invocation) -> impl Iterator<Item = &str> {
    let texts = call.words.iter().skip(1).chain([&call.input]);
    let pieces = texts.flat_map(|text| {
        let quoted = text.split(['\'', '"', '`', '\n']);
        let words = text.split(|c: char| c.is_whitespace() || "'\"`=,;:(){}<>|&".contains(c));
        [&**text]
            .into_iter()
            .chain(quoted.chain(words).filter(|piece| piece.len() < text.len()))
    });
    pieces.filter(|piece| {
        piece.len() < 1024
            && (piece.contains(char::is_alphanumeric)
                || ["~", ".", ".."].contains(piece) && call.words.iter().any(|word| word == piece))
    })
}

impl PathSearch {
    pub fn until(deadline: Instant) -> Self {
        Self {
            deadline: Cell::new(deadline),
            was_cut: Cell::new(false),
        }
    }

    pub fn extend(&self, by: Duration) {
        self.deadline.set(self.deadline.get() + by);
    }

    /// Whoever hears yes leaves something out.
    pub fn is_over(&self) -> bool {
        self.cuts(Instant::now() > self.deadline.get())
    }

    fn cuts(&self, it_does: bool) -> bool {
        self.was_cut.set(self.was_cut.get() || it_does);
        it_does
    }

    pub fn was_cut(&self) -> bool {
        self.was_cut.get()
    }

    /// Paths that do not exist count only if they lie in the home and are spelled in full.
    pub fn named(&self, call: &Invocation) -> Vec<PathBuf> {
        let in_code = call.words.iter().chain([&call.input]).any(|text| {
            ["HOME", "home()", "homedir"]
                .iter()
                .any(|word| text.contains(word))
        });
        // A bare name most likely lies in the mount, so it comes last.
        let is_far = |piece: &&str| piece.starts_with(['/', '~', '$', '.']);
        let in_order = pieces(call)
            .filter(is_far)
            .chain(pieces(call).filter(|piece| !is_far(piece)));
        let (home, mut paths) = (sys::home(), BTreeSet::new());
        for piece in in_order {
            if self.is_over() || self.cuts(paths.len() >= MOST_MATCHES) {
                break;
            }
            let spelled = sys::expand_home(&piece.replace("${HOME}", "~").replace("$HOME", "~"));
            let is_new_file = spelled.starts_with(&home)
                && spelled.parent().is_some_and(Path::is_dir)
                && !piece.contains(char::is_whitespace);
            let is_pattern = piece.contains('*') && piece.contains('/') && !piece.contains("**");
            // Code builds paths from the home directory and a string.
            let from_home = in_code.then(|| home.join(piece.trim_start_matches('/')));
            for path in [call.cwd.join(&spelled)].into_iter().chain(from_home) {
                if let Some(pattern) = path.to_str().filter(|_| is_pattern) {
                    let found = wildcards::matches(pattern, self.deadline.get());
                    self.cuts(found.is_cut);
                    paths.extend(found.paths);
                }
                paths.extend(path.symlink_metadata().is_ok().then_some(path));
            }
            paths.extend(is_new_file.then_some(spelled));
        }
        paths.into_iter().collect()
    }
}
