//! Reads what restic has written to its standard error. Before 0.17, only its words tell one failure from another.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::BackupError;
use crate::sys::{Escaped, RelPath};

/// In the line with which restic says that it will try the server again.
const RETRY: &str = "retrying after";
const BAD_KEYS: &[&str] = &[
    "access denied",
    "access key id",
    "signature we calculated",
    "signaturedoesnotmatch",
    "invalidaccesskeyid",
    "token has expired",
    "403 forbidden",
];
const NO_BUCKET: &[&str] = &["bucket does not exist", "nosuchbucket"];
const NO_ROOM: &[&str] = &["no space left", "disk quota exceeded"];

/// The lines, with those that are JSON turned into their messages.
pub struct Complaints(Vec<String>);

fn has_any(line: &str, phrases: &[&str]) -> bool {
    let line = line.to_lowercase();
    phrases.iter().any(|phrase| line.contains(phrase))
}

impl Complaints {
    pub fn new(errors: &[u8]) -> Self {
        let plain = |line: &str| match serde_json::from_str::<serde_json::Value>(line) {
            Ok(json) if json.is_object() => {
                let message = json["message"]
                    .as_str()
                    .or(json["error"]["message"].as_str());
                let item = json["item"].as_str().map(|item| format!("{item}: "));
                item.unwrap_or_default() + message.unwrap_or("it cannot be read")
            }
            _ => line.to_owned(),
        };
        let text = Vec::from_iter(String::from_utf8_lossy(errors).lines().map(plain)).join("\n");
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        Self(lines.map(Into::into).collect())
    }

    fn find(&self, phrases: &[&str]) -> Option<&str> {
        self.0
            .iter()
            .map(|line| &**line)
            .find(|line| has_any(line, phrases))
    }

    /// Why the last attempt at the server failed.
    fn last_retry(&self) -> Option<&str> {
        let (_, after) = self
            .0
            .iter()
            .rev()
            .find_map(|line| line.split_once(RETRY))?;
        Some(after.split_once(": ")?.1)
    }

    pub fn has_retried(&self) -> bool {
        self.last_retry().is_some()
    }

    /// Whether the repository lacks a directory of the parent snapshot.
    pub fn lacks_tree(&self) -> bool {
        self.find(&["is not known; the repository could be damaged"])
            .is_some()
    }

    /// Whether it is trying again where that is of no use. From 0.17 on, it would for 15 minutes.
    pub fn is_hopeless(&self) -> bool {
        let cause = self.last_retry().unwrap_or_default();
        has_any(cause, BAD_KEYS) || has_any(cause, NO_BUCKET)
    }

    /// The paths below `top` that it may have failed to read, each with the cause.
    pub fn unread(&self, top: &str) -> impl Iterator<Item = (RelPath, &str)> {
        let rests = self
            .0
            .iter()
            .filter_map(move |line| Some(line.split_once(top)?.1));
        rests.flat_map(|rest| {
            let split = move |(end, _): (usize, _)| {
                Some((RelPath::from_path(rest[..end].as_ref())?, &rest[end + 2..]))
            };
            rest.rmatch_indices(": ").filter_map(split)
        })
    }

    /// `code` is `None` if it was interrupted.
    pub fn explain(&self, place: &OsStr, code: Option<i32>) -> BackupError {
        let (is_bucket, place) = (!Path::new(place).is_absolute(), Escaped::from(place));
        let fatal = self.find(&["fatal"]).filter(|_| code.is_some());
        let last = self.0.last().filter(|_| code.is_some());
        let said = fatal.or(self.last_retry()).or(last.map(|line| &**line));
        let line = said.unwrap_or_default().trim_start_matches("Fatal: ");
        // Its own words for a missing repository come with any cause.
        let lacks_config = code == Some(10)
            || has_any(line, &["config file"]) && has_any(line, &["no such file", "not exist"]);
        let cause = Escaped::from(line);
        if code == Some(12) || self.find(&["wrong password"]).is_some() {
            BackupError::WrongPassword { place }
        } else if let Some(line) = self.find(&["repository is already locked"]) {
            let holder = line
                .split_once(" by ")
                .map_or("", |(_, holder)| holder)
                .into();
            BackupError::Locked { place, holder }
        } else if has_any(line, BAD_KEYS) {
            BackupError::BadKeys { place, cause }
        } else if has_any(line, NO_BUCKET) || (is_bucket && lacks_config) {
            BackupError::NoBucket { place }
        } else if lacks_config {
            BackupError::NoRepository { place }
        } else if has_any(line, NO_ROOM) {
            BackupError::NoRoom { place }
        } else if said.is_none() && code.is_some() {
            let cause = "it was ended".into();
            BackupError::Restic { place, cause }
        } else if said.is_none() {
            BackupError::Stalled { place }
        } else {
            BackupError::Restic { place, cause }
        }
    }
}

/// The paths, from the top of a snapshot, whose contents a restore into `dir` failed to write. A name can
/// hold anything that a message can, so the longest path that exists is the one that is meant.
pub fn unrestored(errors: &[u8], dir: &Path) -> std::io::Result<Vec<RelPath>> {
    const START: &[u8] = b"ignoring error for ";
    /// The bytes are there, then.
    const ATTRIBUTES: &[&str] = &["xattr", "chown", "chmod", "utimes"];
    let starts = Vec::from_iter(memchr::memmem::find_iter(errors, START).chain([errors.len()]));
    let mut paths = Vec::new();
    for bounds in starts.windows(2) {
        let message = &errors[bounds[0] + START.len()..bounds[1]];
        let splits = memchr::memmem::find_iter(message, b": ").filter_map(|end| {
            let path = RelPath::from_root(OsStr::from_bytes(&message[..end]).as_ref())?;
            Some((path, &message[end..]))
        });
        let splits = Vec::from_iter(splits);
        let exists = |it: &&(RelPath, &[u8])| dir.join(it.0.as_path()).symlink_metadata().is_ok();
        let (path, cause) = match splits.iter().rfind(exists).or(splits.first()) {
            Some((path, cause)) => (path.clone(), String::from_utf8_lossy(cause)),
            None => (RelPath::root(), String::from_utf8_lossy(message)),
        };
        let cause = cause.replace(&*path.as_path().to_string_lossy(), "");
        let cause = cause.lines().next().unwrap_or_default();
        if has_any(cause, NO_ROOM) {
            return Err(crate::sys::errno(crate::sys::ENOSPC));
        }
        paths.extend((!has_any(cause, ATTRIBUTES)).then_some(path));
    }
    paths.sort();
    paths.dedup();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_failure_gets_its_true_cause() {
        for (code, errors, wanted) in [
            (
                None,
                "Stat(<config/>) returned error, retrying after 1.1s: Stat: The request signature we calculated does not match\nsignal interrupt received, cleaning up",
                "refuses the keys",
            ),
            (
                None,
                "List(key) returned error, retrying after 2s: The specified bucket does not exist",
                "no such bucket",
            ),
            (
                None,
                "Stat(<config/>) returned error, retrying after 1s: dial tcp: connection refused",
                "on /t: dial tcp: connection refused",
            ),
            (
                None,
                "signal interrupt received, cleaning up",
                "does not answer",
            ),
            (
                Some(1),
                "Fatal: unable to open config file: stat t/config: no such file or directory\nIs there a repository at the following location?\nt",
                "has no repository",
            ),
            (
                Some(1),
                r#"{"message_type":"exit_error","code":1,"message":"Fatal: unable to save snapshot: broken"}"#,
                "on /t: unable to save snapshot: broken",
            ),
            (
                Some(11),
                r#"{"message_type":"exit_error","code":11,"message":"unable to create lock in backend: repository is already locked exclusively by PID 7 on box\nlock was created at noon\nthe `unlock` command can be used to remove stale locks"}"#,
                "in use by PID 7 on box",
            ),
        ] {
            let cause = Complaints::new(errors.as_bytes())
                .explain("/t".as_ref(), code)
                .to_string();
            assert!(cause.contains(wanted), "{cause}");
        }
    }

    #[test]
    fn a_damaged_file_is_known_by_its_whole_name() {
        let dir = tempfile::tempdir().unwrap();
        for name in ["a", "a: b\nc", "xattr", "d"] {
            std::fs::write(dir.path().join(name), "").unwrap();
        }
        let errors = "ignoring error for /a: b\nc: decrypting blob: failed\nignoring error for /xattr: open /xattr: gone\n\
            ignoring error for /d: xattr.LSet d user.x: not supported\nFatal: There were 3 errors\n";
        let paths = unrestored(errors.as_bytes(), dir.path()).unwrap();
        assert_eq!(
            paths,
            ["a: b\nc", "xattr"].map(|name| RelPath::root().join(name))
        );
    }
}
