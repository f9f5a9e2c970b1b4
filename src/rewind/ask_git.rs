//! Asks the git program about a live repository. It is only given commands that read.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::history::History;
use crate::sys::RelPath;

/// What the command prints in the git directory `git`. `None` if it fails.
pub fn ask_git(
    history: &History,
    git: &RelPath,
    args: &[&str],
    input: impl AsRef<[u8]>,
) -> Option<Vec<u8>> {
    let input = input.as_ref();
    let dir = history.repositories().place_of(git)?;
    let mut git = Command::new("git");
    git.args(args).current_dir(dir).env_remove("GIT_DIR");
    git.env("GIT_NO_LAZY_FETCH", "1").stderr(Stdio::null());
    git.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut git = git.spawn().ok()?;
    let mut pipe = git.stdin.take()?;
    std::thread::scope(|scope| {
        let writer = scope.spawn(move || pipe.write_all(input));
        let output = git.wait_with_output().ok()?;
        (writer.join().ok()?.is_ok() && output.status.success()).then_some(output.stdout)
    })
}

/// The same, as lines of text.
pub fn git_lines(
    history: &History,
    git: &RelPath,
    args: &[&str],
    input: &str,
) -> Option<Vec<String>> {
    let output = ask_git(history, git, args, input)?;
    let text = String::from_utf8_lossy(&output);
    Some(text.lines().map(Into::into).collect())
}
