//! Finds the paths that match a pattern, within a time and a number. The `glob` crate's own search
//! can be stopped neither in a huge directory nor in a huge tree that has no match.

use std::path::{Path, PathBuf};
use std::time::Instant;

use glob::{MatchOptions, Pattern};

/// More than a hook can save under the usual limit.
pub const MOST_MATCHES: usize = 30_000;

#[derive(Default)]
pub struct Matches {
    pub paths: Vec<PathBuf>,
    /// There may be more.
    pub is_cut: bool,
}

/// `pattern` is absolute. As in a shell without `globstar`, two stars are as one.
pub fn matches(pattern: &str, deadline: Instant) -> Matches {
    let mut pattern = pattern.to_owned();
    while pattern.contains("**") {
        pattern = pattern.replace("**", "*");
    }
    let mut found = Matches::default();
    let parts: Vec<&str> = pattern.split('/').skip(1).collect();
    found.search(Path::new("/"), &parts, deadline);
    found.paths.sort();
    found
}

impl Matches {
    fn search(&mut self, dir: &Path, parts: &[&str], deadline: Instant) {
        let wild = parts.iter().position(|part| part.contains(['*', '?', '[']));
        let (literal, parts) = parts.split_at(wild.unwrap_or(parts.len()));
        let mut dir = dir.to_owned();
        dir.extend(literal);
        let Some((part, rest)) = parts.split_first() else {
            if literal.is_empty() || dir.symlink_metadata().is_ok() {
                self.paths.push(dir);
            }
            return;
        };
        let Ok(pattern) = Pattern::new(part) else {
            return;
        };
        let options = MatchOptions {
            require_literal_leading_dot: true,
            ..MatchOptions::new()
        };
        for entry in dir.read_dir().into_iter().flatten().flatten() {
            self.is_cut |= self.paths.len() >= MOST_MATCHES || Instant::now() > deadline;
            if self.is_cut {
                return;
            }
            if pattern.matches_with(&entry.file_name().to_string_lossy(), options) {
                self.search(&entry.path(), rest, deadline);
            }
        }
    }
}
