use std::path::PathBuf;

use serde_json::{Value, json};

use super::output::{self, json_path};
use super::{Context, Exit, mount, unmount};
use crate::daemon::systemd::{Manager, services};
use crate::daemon::{Config, MountOptions, Session, Workspace, preflight};
use crate::error::{Error, Result};
use crate::sys::escape;

/// Have systemd keep a workspace mounted
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Mount now and at every login, and rehearse a restore every week
    Enable {
        #[command(flatten)]
        options: MountOptions,
        /// Mount at boot instead, with a store under /var/lib that only root can change
        #[arg(long, conflicts_with = "store")]
        system: bool,
    },
    /// Unmount, and no longer mount by itself. History stays
    Disable {
        /// The workspace [default: the one that holds the current directory]
        dir: Option<PathBuf>,
    },
    /// List the workspaces that have a service
    List,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    match args.action {
        Action::Enable { options, system } => {
            enable(context, mount::located(context, options)?, if system { Manager::System } else { Manager::User })?
        }
        Action::Disable { dir } => disable(context, &context.locate(&dir.unwrap_or_default())?)?,
        Action::List => list(context),
    }
    Ok(Exit::Done)
}

fn enable(context: &Context, options: MountOptions, manager: Manager) -> Result<()> {
    let dir = options.dir.clone().unwrap_or_default();
    _ = std::env::set_current_dir("/");
    preflight::clear_dead_mount(&dir)?;
    preflight::check_directory(&dir)?;
    manager.check(&dir)?;
    let existing = services().into_iter().find(|service| service.dir == dir);
    if existing.as_ref().is_some_and(|service| service.manager != manager) {
        return Err(Error::refused(
            format!("{} already has a service of the other kind", escape(&dir)),
            "run `overlayctl service disable` first",
        ));
    }
    let mounted = Workspace::find(&dir).ok().filter(|workspace| workspace.root == dir && workspace.mount.is_some());
    // The daemon would fall back on its last settings, and here there is someone to tell.
    Config::read(&Workspace::settings_of(&dir, manager == Manager::System))?;
    let is_active = existing.is_some_and(|service| service.state == "active");
    if let Some(workspace) = mounted.filter(|_| !is_active || !manager.has_options(&dir, &options)) {
        unmount::check_unused(&workspace)?;
        let reason = if is_active {
            Session::open(workspace)?.authorize("unmount the workspace")?;
            manager.stop(&dir)?;
            "had other options"
        } else {
            unmount::stop(workspace)?;
            "was mounted by hand"
        };
        output::warn(format_args!(
            "the directory {reason} and is now mounted anew. In each shell that was inside, run: cd \"$PWD\""
        ));
    }
    let unit = manager.enable(&dir, &options).inspect_err(|_| {
        if Workspace::mounted_at(options.at.as_ref().unwrap_or(&dir)).is_none() {
            output::warn("the directory is not mounted, so changes are not being saved; `overlayctl mount` covers it");
        }
    })?;
    let session = Session::open(Workspace::find(options.at.as_ref().unwrap_or(&dir))?)?;
    let info = session.info()?;
    if context.json {
        output::json(
            &json!({ "workspace": json_path(&dir), "unit": unit, "store": json_path(&session.workspace.layout.dir), "bypassing": mount::bystanders_json(&info.bystanders) }),
        );
    } else {
        println!(
            "Mounted {}, now and at every {}. Its unit is {unit}.",
            escape(&dir),
            if manager == Manager::System { "boot" } else { "login" }
        );
    }
    mount::warn_of_bystanders(&session.workspace, &info.bystanders);
    Ok(())
}

fn disable(context: &Context, dir: &std::path::Path) -> Result<()> {
    let Some(service) = services().into_iter().rfind(|service| dir.starts_with(&service.dir)) else {
        return Err(Error::refused(
            format!("{} has no service", escape(dir)),
            "`overlayctl service list` shows those that do",
        ));
    };
    service.manager.check(&service.dir)?;
    if let Ok(session) = Workspace::find(&service.dir).and_then(Session::open)
        && session.is_served()
    {
        session.authorize("unmount the workspace")?;
        unmount::check_unused(&session.workspace)?;
    }
    service.manager.disable(&service.dir)?;
    if context.json {
        output::json(&json!({ "workspace": json_path(&service.dir), "unit": service.unit }));
    } else {
        println!(
            "Unmounted {} and disabled its service. Its history stays. In each shell that was inside, run: cd \"$PWD\"",
            escape(&service.dir)
        );
    }
    Ok(())
}

fn list(context: &Context) {
    let services = services();
    let kind = |manager| if manager == Manager::User { "user" } else { "system" };
    if context.json {
        return output::json(&services.iter().map(|it| json!({ "workspace": json_path(&it.dir), "unit": it.unit, "manager": kind(it.manager), "state": it.state })).collect::<Value>());
    }
    services
        .iter()
        .for_each(|service| println!("{:6} {:10} {}", kind(service.manager), service.state, escape(&service.dir)));
    if services.is_empty() {
        println!("No workspace has a service. `overlayctl service enable DIR` sets one up.");
    }
}
