//! Talking to systemd, and how it names a directory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::error::SystemdError;
use crate::error::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Manager {
    User,
    System,
}

impl Manager {
    pub(super) fn systemctl(self, args: &[&str]) -> Result<String> {
        let hint = match self {
            Self::User => {
                "this needs a systemd user session; without one, use `sudo overlayctl service enable --system DIR` or `overlayctl mount`"
            }
            Self::System => {
                "this needs root and a running systemd; `journalctl -u 'overlayd@*'` has the daemon's messages"
            }
        };
        let output = Command::new("systemctl")
            .args((self == Self::User).then_some("--user"))
            .args(args)
            .current_dir("/")
            .output();
        let output = output.map_err(|err| SystemdError::NoSystemctl {
            cause: crate::error::describe(&err),
            hint,
        })?;
        if output.status.success() || args[0] == "is-active" {
            return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
        }
        let hint = if self == Self::User && args[0] == "start" {
            "`journalctl --user -u 'overlayd@*'` has the daemon's messages"
        } else {
            hint
        };
        let output = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        let verb = args[0].into();
        Err(SystemdError::Failed { verb, output, hint }.into())
    }
}

/// What `systemd-escape --path` gives.
pub(super) fn instance(dir: &Path) -> String {
    let bytes = dir
        .as_os_str()
        .as_bytes()
        .strip_prefix(b"/")
        .unwrap_or_default();
    let one = |(at, &byte): (usize, &u8)| match byte {
        b'/' => "-".into(),
        _ if byte.is_ascii_alphanumeric() || b":_".contains(&byte) || (byte == b'.' && at > 0) => {
            char::from(byte).to_string()
        }
        _ => format!("\\x{byte:02x}"),
    };
    bytes.iter().enumerate().map(one).collect()
}

pub(super) fn directory(instance: &str) -> PathBuf {
    let mut parts = instance.split("\\x").map(|part| part.replace('-', "/"));
    let mut bytes = format!("/{}", parts.next().unwrap_or_default()).into_bytes();
    for part in parts {
        bytes.extend(
            part.get(..2)
                .and_then(|hex| u8::from_str_radix(hex, 16).ok()),
        );
        bytes.extend(part.get(2..).unwrap_or_default().bytes());
    }
    OsStr::from_bytes(&bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_escaped_as_systemd_does_and_read_back() {
        let dir = Path::new("/home/a/my work-tree/.é$x");
        assert_eq!(instance(dir), r"home-a-my\x20work\x2dtree-.\xc3\xa9\x24x");
        assert_eq!(directory(&instance(dir)), dir);
    }
}
