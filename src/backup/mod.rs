//! Copies of a workspace and its history in restic repositories.
//!
//! The daemon only schedules. A helper process, with the rights of whoever added the target, shows
//! the baseline and history as a read-only file system, and has the restic program back that up.

mod contents;
mod destination;
mod helper;
mod history_files;
mod recover;
mod restic;
mod retention;
mod schedule;
mod view;

pub use destination::Destination;
pub use helper::{DrillResult, serve};
pub use recover::recover;
pub use restic::{Restic, Snapshot};
pub use schedule::{BackupState, Backups, Launcher};

use crate::error::causes;
use crate::sys::Escaped;

causes! {
    pub enum BackupError {
        NoRestic => "backups need the program restic, which is not on the PATH", "install it, as with `sudo apt install restic`";
        WrongPassword { place: Escaped } => "the password does not open the repository at {place}", "name the file with the password that it was made with";
        Restic { place: Escaped, cause: Escaped } => "restic failed on {place}: {cause}", "check that the place can be reached and written, and has room";
        Incomplete { cause: Escaped } => "not all of the store could be read for the backup: {cause}", "run `overlayctl verify --repair`";
        Stalled { place: Escaped } => "{place} does not answer", "check that the server is up and can be reached";
        HelperEnded => "the process that makes the backup has ended", "try again; the daemon's log may say why";
        EmptyPassword { file: Escaped } => "{file} has no password in it", "write one there, and keep a copy off this machine: without it, the backup cannot be read";
        LongPassword { file: Escaped } => "{file} is too long to be a password", "name a file of up to 4 KiB";
        BadTarget { place: Escaped } => "{place} is neither a directory nor an S3 bucket", "write a path, or s3:https://HOST/BUCKET", usage;
        KeysInTarget => "the target has a key in it, which would show in lists and logs", "put the keys into AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", usage;
        TargetInside { place: Escaped } => "{place} lies in the workspace or its store, and would be lost with them", "choose another disk or a bucket", usage;
        PasswordInside { file: Escaped } => "{file} lies in the workspace, so history would save the password", "write a new password into a file elsewhere", usage;
        NoSuchTarget { place: Escaped } => "{place} is no backup target of this workspace", "`overlayctl backup list` shows them";
        NoTargets => "this workspace has no backup target", "add one with `overlayctl backup add TARGET --password-file FILE`";
        NoSnapshots { place: Escaped } => "{place} has no backup of that workspace", "`restic snapshots` lists what it has";
        WhichWorkspace { list: String } => "the repository has backups of several workspaces: {list}", "choose one with --workspace", usage;
        Malformed { what: Escaped } => "the backup's {what} is damaged or missing", "choose an earlier backup with --at, or get the files alone with `restic restore`";
        NewerFormat => "a newer release of RewindFS made this backup", "upgrade, or get the files alone with `restic restore`";
        Covered { dir: Escaped } => "{dir} lies under a mount, where its history could not be attached", "recover into a directory that is not covered, or before you cover it";
        HasHistory { dir: Escaped, quoted: String } => "{dir} has a history of its own on this machine", "choose another directory, or run `overlayctl forget {quoted}`";
    }
}
