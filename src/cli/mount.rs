use std::os::unix::process::CommandExt;

use serde_json::json;

use super::output::{self, count, json_path, quoted};
use super::{Context, Exit};
use crate::daemon::{self, Bystander, MountOptions, Session, Workspace};
use crate::error::{Context as _, Result};
use crate::sys::escape;

/// Cover a directory, and save what every change to it destroys
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: MountOptions,
    /// Stay in the foreground, and log to the terminal
    #[arg(long)]
    foreground: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let options = located(context, args.options)?;
    if args.foreground {
        return Err(daemon::command(&options).exec()).context("cannot run overlayd");
    }
    let session = start(&options)?;
    let (workspace, info) = (&session.workspace, session.info()?);
    if context.json {
        let (root, point, store) =
            (json_path(&workspace.root), json_path(workspace.place()), json_path(&workspace.layout.dir));
        output::json(
            &json!({ "workspace": root, "mountpoint": point, "store": store, "daemon_pid": info.pid, "bypassing": bystanders_json(&info.bystanders) }),
        );
    } else {
        println!("Mounted {}. Its history is kept in {}.", escape(workspace.place()), escape(&workspace.layout.dir));
    }
    warn_of_bystanders(workspace, &info.bystanders);
    Ok(Exit::Done)
}

pub fn located(context: &Context, options: MountOptions) -> Result<MountOptions> {
    let locate = |path: Option<std::path::PathBuf>| path.map(|path| context.locate(&path)).transpose();
    Ok(MountOptions {
        dir: locate(options.dir)?.or(Some(context.dir.clone())),
        at: locate(options.at)?,
        store: locate(options.store)?,
        ..options
    })
}

/// Mounts, and returns once the tree is in a settled state.
pub fn start(options: &MountOptions) -> Result<Session> {
    // Or this process would count as one that bypasses the mount.
    _ = std::env::set_current_dir("/");
    daemon::start(options)?;
    let session =
        Session::open(Workspace::find(options.at.as_ref().or(options.dir.as_ref()).map_or(".".as_ref(), |dir| dir))?)?;
    session.finish_pending().map(|()| session)
}

pub fn bystanders_json(bystanders: &[Bystander]) -> serde_json::Value {
    bystanders
        .iter()
        .map(|process| json!({ "pid": process.pid, "name": process.name, "writing": process.writes }))
        .collect()
}

pub fn describe(process: &Bystander) -> String {
    format!(
        "pid {} {}{}",
        process.pid,
        escape(&process.name),
        if process.writes { ", with a file open for writing" } else { "" }
    )
}

pub fn warn_of_bystanders(workspace: &Workspace, bystanders: &[Bystander]) {
    if bystanders.is_empty() {
        return;
    }
    let parent = std::os::unix::process::parent_id();
    let is_this_shell = bystanders.iter().any(|process| process.pid == parent);
    let who = if is_this_shell {
        "THIS SHELL IS NOT PROTECTED YET".into()
    } else {
        format!("{} NOT PROTECTED YET", count(bystanders.len(), "process").to_uppercase())
    };
    eprintln!();
    output::warn(format_args!("{who}. These are still in the bare directory, where changes bypass capture:"));
    for process in bystanders.iter().take(output::LISTED) {
        eprintln!("  {}{}", describe(process), if process.pid == parent { "  <- this shell" } else { "" });
    }
    let cure = if workspace.place() == workspace.root {
        "cd \"$PWD\"".into()
    } else {
        format!("cd {}", quoted(workspace.place()))
    };
    eprintln!("Restart the editors and agents among them. In each shell, run:\n\n    {cure}\n");
}
