//! Tells a log by its name, since nothing else tells a server's output from a line that was added to `.env`.

use crate::sys::RelPath;

fn has_extension(path: &RelPath, extensions: &[&str]) -> bool {
    let name = path.name().to_string_lossy();
    (name.split('.').skip(1)).any(|part| extensions.contains(&part))
}

/// Such a file is a log if git ignores it.
pub fn may_be_log(path: &RelPath) -> bool {
    let is_in_logs = || path.names().any(|name| name == "log" || name == "logs");
    let is_called_one = || {
        let name = path.name().to_string_lossy();
        has_extension(path, &["txt", "jsonl"])
            && name.split(['.', '-', '_']).any(|word| word == "log")
    };
    (has_extension(path, &["log", "out", "err"]) || is_in_logs() || is_called_one())
        && !path.in_git_dir()
}

/// Such a file is nothing else, whatever git makes of it.
pub fn is_surely_log(path: &RelPath) -> bool {
    (path.as_bytes().ends_with(b".log") || path.name() == "nohup.out") && !path.in_git_dir()
}
