use std::path::PathBuf;

use serde_json::json;

use super::mount::{bystanders_json, describe};
use super::output::{self, json_path};
use super::{Context, Exit};
use crate::daemon::protocol::{self, Request};
use crate::daemon::{Session, Workspace, bystanders, preflight};
use crate::error::{Context as _, Error, Result};
use crate::sys::{escape, mount};

/// Flush and uncover a workspace. Its history stays
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The workspace [default: the one that holds the current directory]
    dir: Option<PathBuf>,
    /// Unmount although programs have files open for writing; their next write will fail
    #[arg(long)]
    force: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let workspace = Workspace::find(&context.locate(&args.dir.unwrap_or_default())?)?;
    let place = workspace.place().to_owned();
    let Some(mount) = workspace.mount.clone() else {
        return Err(Error::refused(format!("{} is not mounted", escape(&place)), "`overlayctl list` shows what is"));
    };
    _ = std::env::set_current_dir("/");
    let inside = bystanders(&place, mount.device);
    if !preflight::clear_dead_mount(&place)? {
        if workspace.layout.exists() {
            Session::open(workspace.clone())?.authorize("unmount the workspace")?;
        }
        if !args.force {
            check_unused(&workspace)?;
        }
        stop(workspace)?;
    }
    if context.json {
        output::json(&json!({ "unmounted": json_path(&place), "left_inside": bystanders_json(&inside) }));
    } else {
        println!("Unmounted {}. Changes to it are no longer saved.", escape(&place));
    }
    if !inside.is_empty() {
        let names: Vec<String> = inside.iter().map(describe).collect();
        output::warn(format_args!("still inside the old mount: {}. In each shell, run: cd \"$PWD\"", names.join("; ")));
    }
    Ok(Exit::Done)
}

pub fn check_unused(workspace: &Workspace) -> Result<()> {
    let inside = workspace.mount.iter().flat_map(|mount| bystanders(&mount.point, mount.device));
    let writers: Vec<String> = inside.filter(|process| process.writes).map(|process| describe(&process)).collect();
    let cause = format!("{} is in use: {}", escape(workspace.place()), writers.join("; "));
    if writers.is_empty() {
        Ok(())
    } else {
        Err(Error::refused(cause, "end those programs, or run `overlayctl unmount --force`"))
    }
}

/// Returns once the daemon has indexed everything and ended.
pub fn stop(workspace: Workspace) -> Result<()> {
    let (layout, place) = (workspace.layout.clone(), workspace.place().to_owned());
    if protocol::connect(&layout).is_err() {
        // The store has been erased, and the socket with it. The daemon ends when the mount does.
        return mount::detach(&place).context(format_args!("cannot unmount {}", escape(&place)));
    }
    if let Err(refused @ Error::Refused(_)) = Session::open(workspace)?.call(Request::Unmount) {
        return Err(refused);
    }
    preflight::lock_store(&layout)?;
    preflight::clear_dead_mount(&place).map(drop)
}
