//! The error that commands report: a cause and, where there is one, the next step.

use std::any::Any;
use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

use crate::sys;
pub use crate::sys::describe;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{doing}: {}", describe(source))]
    Io { doing: String, source: io::Error },
    #[error("the history index failed: {0}")]
    Index(#[from] rusqlite::Error),
    #[error("{}", .0.cause)]
    Refused(ErrorMessage),
    /// One of the errors that a module declares with `causes!`.
    #[error("{0}")]
    Cause(Box<dyn Cause>),
}

/// Why a request cannot be carried out.
pub trait Cause: std::error::Error + Any + Send + Sync {
    /// The next step. It may be empty.
    fn hint(&self) -> String;
    /// Whether the request itself was wrong, rather than the state of things.
    fn is_usage(&self) -> bool;
}

/// Declares an enum of errors. Each variant has its message and its hint, which can name its fields.
/// `usage` after the hint marks a mistake in the command line.
macro_rules! causes {
    (@usage) => { false };
    (@usage usage) => { true };
    ($(#[$doc:meta])* $vis:vis enum $name:ident {
        $($variant:ident $({ $($field:ident: $type:ty),* })? => $cause:literal, $hint:literal $(, $usage:ident)?;)*
    }) => {
        $(#[$doc])*
        #[derive(Debug)]
        $vis enum $name {
            $($variant $({ $($field: $type),* })?),*
        }

        #[allow(unused_variables, clippy::useless_format)]
        const _: () = {
            impl std::fmt::Display for $name {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    match self {
                        $(Self::$variant $({ $($field),* })? => write!(f, $cause)),*
                    }
                }
            }

            impl std::error::Error for $name {}

            impl $crate::error::Cause for $name {
                fn hint(&self) -> String {
                    match self {
                        $(Self::$variant $({ $($field),* })? => format!($hint)),*
                    }
                }

                fn is_usage(&self) -> bool {
                    match self {
                        $(Self::$variant { .. } => $crate::error::causes!(@usage $($usage)?)),*
                    }
                }
            }

            impl From<$name> for $crate::error::Error {
                fn from(cause: $name) -> Self {
                    Self::Cause(Box::new(cause))
                }
            }
        };
    };
}
pub(crate) use causes;

/// A request that cannot be carried out. It crosses the control socket unchanged.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ErrorMessage {
    pub cause: String,
    pub hint: String,
    /// The command line was wrong, rather than the state of things.
    pub usage: bool,
}

/// The cause and the hint in one line.
impl Display for ErrorMessage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; {}", self.cause, self.hint)
    }
}

impl Error {
    /// The cause, if it is of this type.
    pub fn cause<T: Cause>(&self) -> Option<&T> {
        let Self::Cause(cause) = self else {
            return None;
        };
        (&**cause as &dyn Any).downcast_ref()
    }

    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Io { source, .. } => source.raw_os_error(),
            Self::Index(err) if err.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull) => {
                Some(sys::ENOSPC)
            }
            // SQLite's word for a full disk, when it makes the shared memory of its log.
            Self::Index(err)
                if err.sqlite_error().is_some_and(|err| {
                    err.extended_code.get() == rusqlite::ffi::SQLITE_IOERR_SHMSIZE
                }) =>
            {
                Some(sys::ENOSPC)
            }
            _ => None,
        }
    }

    pub fn into_message(self) -> ErrorMessage {
        if let Self::Refused(refusal) = self {
            return refusal;
        }
        ErrorMessage {
            cause: self.to_string(),
            hint: self.hint(),
            usage: matches!(&self, Self::Cause(cause) if cause.is_usage()),
        }
    }

    fn hint(&self) -> String {
        let hint = match (self, self.errno()) {
            (Self::Cause(cause), _) => return cause.hint(),
            (_, Some(sys::ENOSPC | sys::EDQUOT)) => {
                "the disk is full: delete or move a large file that no RewindFS mount covers, and try again; if it is the quota that is full, `overlayctl status` says how to make room"
            }
            (_, Some(sys::ENOTCONN)) => {
                "run `overlayctl mount DIR` if the daemon died, then `cd \"$PWD\"`"
            }
            (_, Some(sys::EACCES | sys::EPERM)) => "check who owns it and its permissions",
            (Self::Index(_), _) => "run `overlayctl verify --repair`",
            _ => "",
        };
        hint.into()
    }
}

/// Says what was being done when an I/O call failed.
pub trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|err| Error::Io {
            doing: doing.to_string(),
            source: err.into(),
        })
    }
}
