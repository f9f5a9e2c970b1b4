use serde_json::{Value, json};

use super::output::{self, json_path};
use super::{Context, Exit};
use crate::daemon::Workspace;
use crate::error::Result;
use crate::policy::units::show_size;
use crate::sys::escape;

fn state(workspace: &Workspace) -> &'static str {
    match &workspace.mount {
        Some(mount) if mount.is_dead() => "dead",
        Some(_) => "mounted",
        None if workspace.root.is_dir() => "unmounted",
        None => "missing",
    }
}

pub fn run(context: &Context) -> Result<Exit> {
    let mut all = Workspace::all();
    all.sort_by(|a, b| a.root.cmp(&b.root));
    if context.json {
        let one = |it: &Workspace| json!({ "workspace": json_path(&it.root), "state": state(it), "store": json_path(&it.layout.dir), "store_bytes": it.layout.disk_use() });
        output::json(&all.iter().map(one).collect::<Value>());
        return Ok(Exit::Done);
    }
    for workspace in &all {
        println!(
            "{:9} {:>11}  {}  (store: {})",
            state(workspace),
            show_size(workspace.layout.disk_use()),
            escape(&workspace.root),
            escape(&workspace.layout.dir)
        );
    }
    if all.is_empty() {
        println!("No workspace has history yet. Start one with `overlayctl mount DIR`.");
    }
    if all.iter().any(|workspace| state(workspace) == "missing") {
        println!("\nIf a missing workspace was moved, mount it at its new place, and its history follows.");
        println!("If it was deleted, `overlayctl -C OLD_PATH log` and `export` still work.");
    }
    Ok(Exit::Done)
}
