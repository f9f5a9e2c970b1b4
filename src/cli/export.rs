use std::path::{Path, PathBuf};

use serde_json::json;

use super::output::{self, count, json_path, json_rel};
use super::restore::{left_json, print_left};
use super::{Context, Exit};
use crate::daemon::Session;
use crate::error::{Context as _, Error, Result};
use crate::history::Doubt;
use crate::policy::units::show_size;
use crate::rewind::export::{Exported, export};
use crate::store::Instant;
use crate::sys::{self, RelPath, escape};

/// Write the whole tree as it was at a time into a new directory
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A time, an age, a checkpoint, a step or `start`
    when: String,
    /// A directory outside the workspace that does not exist, or is empty
    dir: PathBuf,
}

fn check_outside(session: &Session, dir: &Path) -> Result<()> {
    match session.workspace.relative(dir) {
        Some(_) => Err(Error::refused(
            format!("{} is inside the workspace", escape(dir)),
            "choose a directory outside it; `overlayctl rewind` restores in place",
        )),
        None => Ok(()),
    }
}

/// A private directory that is deleted afterwards, whatever the modes inside.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    /// In `parent`, or else `$TMPDIR`, or else `/var/tmp`, which unlike `/tmp` is seldom in memory.
    pub fn new(context: &Context, session: &Session, parent: Option<&Path>) -> Result<Self> {
        let usual = std::env::var_os("TMPDIR").map_or_else(|| "/var/tmp".into(), PathBuf::from);
        let parent = &context.locate(parent.unwrap_or(&usual))?;
        check_outside(session, parent)?;
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let outer = tempfile::Builder::new().prefix("rewindfs-").permissions(private).tempdir_in(parent);
        outer
            .and_then(|outer| std::fs::create_dir(outer.path().join("tree")).map(|()| Self(outer)))
            .context(format_args!("cannot create a directory in {}", escape(parent)))
    }

    /// One level down, because a restored root brings its own mode.
    pub fn path(&self) -> PathBuf {
        self.0.path().join("tree")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = sys::remove_tree(&self.path());
    }
}

/// Exports, and if files change while they are being read, does so again.
pub fn write_tree(session: &Session, at: Instant, dir: &Path) -> Result<Exported> {
    let mut tries = 0;
    loop {
        let history = session.history()?;
        let exported = output::with_progress(|progress| export(&history, at, &[RelPath::root()], dir, progress))?;
        if tries == 2 || !exported.outcome.left.values().any(|doubt| *doubt == Doubt::Changing) {
            return Ok(exported);
        }
        sys::remove_tree(dir)
            .and_then(|()| std::fs::create_dir(dir))
            .context(format_args!("cannot clear {}", escape(dir)))?;
        tries += 1;
    }
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let (session, dir) = (context.session()?, context.locate(&args.dir)?);
    check_outside(&session, &dir)?;
    session.flush_mappings();
    let at = session.history()?.resolve(&args.when)?;
    if dir.exists() && !std::fs::read_dir(&dir).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::refused(
            format!("{} already exists and is not an empty directory", escape(&dir)),
            "name a new one",
        ));
    }
    std::fs::create_dir_all(&dir).context(format_args!("cannot create {}", escape(&dir)))?;
    let Exported { outcome, files, bytes } = write_tree(&session, at, &dir)?;
    if context.json {
        let skipped: Vec<String> = outcome.skipped.iter().map(json_rel).collect();
        output::json(
            &json!({ "time": at.time.exact(), "directory": json_path(&dir), "files": files, "bytes": bytes, "unrestored": left_json(&outcome.left), "skipped": skipped }),
        );
    } else {
        println!("Wrote the tree of {} to {}: {}, {}.", at.time, escape(&dir), count(files, "file"), show_size(bytes));
        print_left(&outcome.left, &outcome.skipped);
    }
    Ok(Exit::complete_if(outcome.left.is_empty()))
}
