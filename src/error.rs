//! The error that commands report: a cause and, where there is one, the next step.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{doing}: {}", describe(source))]
    Io { doing: String, source: io::Error },
    #[error("the history index failed: {0}")]
    Index(#[from] rusqlite::Error),
    #[error("{}", .0.cause)]
    Refused(Refusal),
}

/// A request that cannot be carried out. It crosses the control socket unchanged.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Refusal {
    pub cause: String,
    pub hint: String,
    /// The command line was wrong, rather than the state of things.
    pub usage: bool,
}

impl Error {
    pub fn refused(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Refused(Refusal { cause: cause.into(), hint: hint.into(), usage: false })
    }

    pub fn usage(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Refused(Refusal { cause: cause.into(), hint: hint.into(), usage: true })
    }

    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Io { source, .. } => source.raw_os_error(),
            Self::Index(err) if err.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull) => Some(libc::ENOSPC),
            _ => None,
        }
    }

    pub fn into_refusal(self) -> Refusal {
        let hint = match (&self, self.errno()) {
            (Self::Refused(refusal), _) => return refusal.clone(),
            (_, Some(libc::ENOSPC | libc::EDQUOT)) => {
                "free some disk space, or drop old history with `overlayctl gc --before WHEN`"
            }
            (_, Some(libc::ENOTCONN)) => "run `overlayctl mount DIR` if the daemon died, then `cd \"$PWD\"`",
            (_, Some(libc::EACCES | libc::EPERM)) => "check who owns it and its permissions",
            (Self::Index(_), _) => "run `overlayctl verify --repair`",
            _ => "",
        };
        Refusal { cause: self.to_string(), hint: hint.into(), usage: false }
    }
}

/// An I/O error in the system's words, without Rust's "(os error N)".
pub fn describe(err: &io::Error) -> String {
    match err.raw_os_error() {
        Some(code) => nix::errno::Errno::from_raw(code).desc().to_owned(),
        None => err.to_string(),
    }
}

/// Says what was being done when an I/O call failed.
pub trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|err| Error::Io { doing: doing.to_string(), source: err.into() })
    }
}
