//! Copies of a workspace and its history in restic repositories.
//!
//! The daemon only schedules. A helper process, with the rights of whoever added the target, shows
//! one instant of the tree, and history, as a read-only file system, and has the restic
//! program back that up.

mod complaints;
mod contents;
mod destination;
mod drill;
mod helper;
mod history_files;
mod manifest;
mod orders;
mod reader;
mod recover;
mod removed;
mod restic;
mod retention;
mod scan;
mod schedule;
mod scope;
mod snapshots;
mod target;
mod targets;
mod view;

pub use destination::{Destination, Password};
pub use helper::serve;
pub use history_files::saved_size;
pub use manifest::Manifest;
pub use orders::DrillResult;
pub use recover::{Recovered, Recovery, RecoveryProgress, work_dir};
pub use restic::Restic;
pub use schedule::{Backups, last_failures};
pub use scope::{BackupScope, patterns};
pub use snapshots::{Series, Snapshot, into_series};
pub use target::Launcher;
pub use targets::{BackupState, Targets};

#[cfg(test)]
pub use {contents::SnapshotTree, restic::Repository};

use crate::error::causes;
use crate::sys::Escaped;

causes! {
    pub enum BackupError {
        NoRestic => "backups need the program restic, which is not on the PATH", "install it, as with `sudo apt install restic`";
        WrongPassword { place: Escaped } => "the password does not open the repository at {place}", "name the file with the password that it was made with";
        Restic { place: Escaped, cause: Escaped } => "restic failed on {place}: {cause}", "check that the place can be reached and written, and has room";
        NoRepository { place: Escaped } => "{place} has no repository", "if it is a disk, plug it in; to start a new one there, run `overlayctl backup add` again";
        NoBucket { place: Escaped } => "{place} has no repository: there is no such bucket, or none is in it", "check its name; to start a new one there, run `overlayctl backup add`";
        BadKeys { place: Escaped, cause: Escaped } => "{place} refuses the keys: {cause}", "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; a daemon gets new ones with `overlayctl backup add`";
        Locked { place: Escaped, holder: Escaped } => "the repository at {place} is in use by {holder}", "try again when that has finished";
        NoRoom { place: Escaped } => "{place} is full", "make room there, or add another target";
        AnothersTarget { place: Escaped } => "another user has added {place}, so only they or root may delete its snapshots", "run this with sudo";
        Unsteady => "more files became unreadable with each attempt", "try again";
        KeepsWhole { place: Escaped } => "the new snapshot in {place} is incomplete, so the whole ones before it stay", "`overlayctl backup list` names what it lacks; make that readable, or add a `skip` rule for it";
        SourceStays { place: Escaped, host: Escaped, tags: String } => "{place} still has the snapshots that this workspace was recovered from, made on {host}", "list them with `restic snapshots {tags}`, and remove them with `restic forget --prune ID...`";
        WhichHost { list: String } => "the repository has this workspace from several machines: {list}", "choose one with --host", usage;
        Recovering { dir: Escaped } => "another command is recovering into {dir}", "wait for it to end";
        OtherRecovery { dir: Escaped } => "{dir} has an unfinished recovery of another backup or instant", "run that command again to finish it, or choose another directory";
        Interrupted { cause: String, hint: String } => "{cause}", "{hint}run the same command again, which goes on where this one stopped";
        Stalled { place: Escaped } => "{place} does not answer", "check that the server is up and can be reached";
        HelperEnded => "the process that makes the backup has ended", "try again; the daemon's log may say why";
        EmptyPassword { file: Escaped } => "{file} has no password in it", "write one there, and keep a copy off this machine: without it, the backup cannot be read";
        LongPassword { file: Escaped } => "{file} is too long to be a password", "name a file of up to 4 KiB";
        BadTarget { place: Escaped } => "{place} is neither a directory nor an S3 bucket", "write a path, or s3:https://HOST/BUCKET", usage;
        KeysInTarget => "the target has a key in it, which would show in lists and logs", "put the keys into AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", usage;
        TargetInside { place: Escaped } => "{place} lies in the workspace or its store, and would be lost with them", "choose another disk or a bucket", usage;
        PasswordInside { file: Escaped } => "{file} lies in the workspace, so history would save the password", "leave out --password-file to be asked for one, or write a new one into a file elsewhere", usage;
        NoSuchTarget { place: Escaped } => "{place} is no backup target of this workspace", "`overlayctl backup list` shows them";
        NoTargets => "this workspace has no backup target", "add one with `overlayctl backup add TARGET`";
        NoSnapshots { place: Escaped } => "{place} has no backup of that workspace", "`restic snapshots` lists what it has";
        WhichWorkspace { list: String } => "the repository has backups of several workspaces: {list}", "choose one with --workspace", usage;
        NewerFormat => "a newer release of RewindFS made this backup", "upgrade, or get the files alone with `restic restore`";
        Covered { dir: Escaped } => "{dir} lies under a mount, where its history could not be attached", "recover into a directory that is not covered, or before you cover it";
        HasHistory { dir: Escaped, quoted: String } => "{dir} has a history of its own on this machine", "choose another directory, or run `overlayctl forget {quoted}`";
    }
}
