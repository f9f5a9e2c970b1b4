//! Why a tree cannot say, or cannot give, what a path was.

use std::fmt;
use std::io;

use crate::error::{Error, Result, causes};
use crate::store::{Gap, GapCause, Loss};
use crate::sys::{self, RelPath};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Doubt {
    /// It changed during a gap.
    Gap(Gap),
    /// Names came or went in the directory during a gap.
    Entries(Gap),
    /// It changed without passing the mount.
    Unseen,
    Lost(Loss),
    /// It changed while it was being read.
    Changing,
    /// The live path cannot be read with this user's permissions.
    Unreadable(RelPath),
    /// It was another user's file, which this one could not read.
    Private,
    /// It is, or lies in, another user's directory, which this one could not look into.
    Closed(RelPath),
    /// Somebody changed it after the restore was planned.
    Newer,
    /// Putting it back failed.
    Failed(String),
}

impl Doubt {
    /// Whether a restore may get past it, by waiting or by opening up a mode.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unreadable(_) | Self::Changing)
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let during = |gap: &Gap| match gap.cause {
            GapCause::Unmounted => "while the workspace was not mounted",
            GapCause::Crash => "while the daemon was down",
            GapCause::Damage => "in a time whose records are damaged",
            GapCause::Beneath => "from beneath the mount",
            GapCause::Full => "while the store could not save it",
        };
        match self {
            Self::Gap(gap) => write!(f, "changed {}", during(gap)),
            Self::Entries(gap) => {
                write!(
                    f,
                    "this directory changed {}; what was deleted from it then is unknown",
                    during(gap)
                )
            }
            Self::Unseen => f.write_str("changed without passing the mount"),
            Self::Lost(loss) => loss.fmt(f),
            Self::Changing => f.write_str("another process keeps changing it"),
            Self::Newer => f.write_str(
                "it was changed after this restore was planned, and that change was kept",
            ),
            Self::Unreadable(path) => write!(f, "no permission to read {path}"),
            Self::Private => f.write_str("it was another user's, and you could not read it"),
            Self::Closed(dir) => write!(
                f,
                "{dir} was another user's, and you could not look into it"
            ),
            Self::Failed(cause) => f.write_str(cause),
        }
    }
}

/// A doubt concerns one path and the work goes on; an error ends it.
#[derive(Debug)]
pub enum DoubtOrError {
    Doubt(Doubt),
    Error(Error),
}

pub type OrDoubt<T> = std::result::Result<T, DoubtOrError>;

impl DoubtOrError {
    pub fn reading(path: &RelPath, source: io::Error) -> Self {
        if sys::is_denied(&source) {
            Doubt::Unreadable(path.clone()).into()
        } else {
            let doing = format!("cannot read {path}");
            Error::Io { doing, source }.into()
        }
    }
}

/// A `Doubt::Failed` with this cause.
pub fn failure<T>(cause: impl Into<String>) -> OrDoubt<T> {
    Err(Doubt::Failed(cause.into()).into())
}

impl From<Doubt> for DoubtOrError {
    fn from(doubt: Doubt) -> Self {
        Self::Doubt(doubt)
    }
}

impl From<Error> for DoubtOrError {
    fn from(err: Error) -> Self {
        Self::Error(err)
    }
}

causes! {
    enum TreeError {
        CannotGive { path: RelPath, doubt: Doubt } =>
            "history cannot give {path}: {doubt}", "`overlayctl log {path}` shows which versions it has";
    }
}

pub trait Split<T>: Sized {
    /// Passes an error on, and leaves a doubt to the caller.
    fn split(self) -> Result<std::result::Result<T, Doubt>>;

    /// Makes a doubt about `path` an error too.
    fn or_refuse(self, path: &RelPath) -> Result<T> {
        let path = path.clone();
        self.split()?
            .map_err(|doubt| TreeError::CannotGive { path, doubt }.into())
    }
}

impl<T> Split<T> for OrDoubt<T> {
    fn split(self) -> Result<std::result::Result<T, Doubt>> {
        match self {
            Ok(value) => Ok(Ok(value)),
            Err(DoubtOrError::Doubt(doubt)) => Ok(Err(doubt)),
            Err(DoubtOrError::Error(err)) => Err(err),
        }
    }
}
