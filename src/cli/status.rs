use serde_json::{Value, json};

use super::mount::{bystanders_json, describe};
use super::output::{self, Colour, count, json_path, json_rel, paint};
use super::{Context, Exit};
use crate::daemon::protocol::Info;
use crate::daemon::{Config, Session};
use crate::error::Result;
use crate::history::{History, Usage};
use crate::policy::units::show_size;
use crate::store::{Gap, GapCause};
use crate::sys::{Timestamp, escape};

const WARN_FROM_PERCENT: u64 = 80;
const GAPS_SHOWN: usize = 3;

/// Say whether the workspace is covered, and what its history holds
#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(context: &Context) -> Result<Exit> {
    let session = context.session()?;
    let workspace = &session.workspace;
    let mounted = session.is_served();
    let mut document = json!({
        "workspace": json_path(&workspace.root),
        "mountpoint": workspace.mount.as_ref().map(|mount| json_path(&mount.point)),
        "mounted": mounted,
        "dead_mount": !mounted && workspace.mount.is_some(),
        "daemon_pid": null,
        "store": json_path(&workspace.layout.dir),
    });
    // The index as it is will do if it cannot be brought up to date, which is when this matters most.
    let history =
        session.history().or_else(|err| History::open(&workspace.layout, None, Timestamp::now()).map_err(|_| err));
    let info = match session.info() {
        Ok(info) => Some(info),
        Err(err) if mounted || history.is_err() => return Err(err),
        Err(err) => {
            let refusal = err.into_refusal();
            output::warn(format_args!("{}; {}", refusal.cause, refusal.hint));
            None
        }
    };
    let history = history?;
    let store_bytes = info.as_ref().map_or_else(|| workspace.layout.disk_use(), |info| info.store_bytes);
    let is_tight =
        info.as_ref().is_some_and(|info| store_bytes >= info.quota / 100 * WARN_FROM_PERCENT || info.above_floor < 0);
    let largest = if is_tight { history.usage(5)? } else { Vec::new() };
    let warnings = info.as_ref().map_or(Vec::new(), |info| warnings(&session, info, mounted));

    if context.json {
        let gap = |gap: &Gap| json!({ "from": gap.from.exact(), "to": (gap.to != Timestamp::MAX).then(|| gap.to.exact()), "cause": gap.cause });
        let drill = info.as_ref().and_then(|info| info.drill.as_ref()).map(super::drill::to_json);
        let fields = json!({
            "daemon_pid": info.as_ref().filter(|_| mounted).map(|info| info.pid),
            "store_bytes": store_bytes,
            "quota_bytes": info.as_ref().map(|info| info.quota),
            "durability": info.as_ref().map(|info| if info.strict { "strict" } else { "default" }),
            "history_start": history.base.start.time.exact(),
            "thinned_until": history.base.thinned.last().map(|(_, end)| end.time.exact()),
            "gaps": history.gaps.iter().map(gap).collect::<Value>(),
            "bypassing": bystanders_json(info.as_ref().map_or(&[], |info| &info.bystanders)),
            "largest": largest.iter().map(|usage| json!({ "path": json_rel(&usage.path), "bytes": usage.bytes })).collect::<Value>(),
            "last_drill": drill,
            "warnings": warnings,
        });
        fields.as_object().into_iter().flatten().for_each(|(key, value)| document[key] = value.clone());
        output::json(&document);
        return Ok(Exit::Done);
    }

    let state = match (&info, &workspace.mount) {
        (Some(info), _) if mounted => paint(Colour::Green, format_args!("mounted, daemon pid {}", info.pid)),
        (_, Some(_)) => paint(Colour::Red, "its daemon has died"),
        _ => paint(Colour::Yellow, "not mounted; changes are not being saved"),
    };
    println!("Workspace  {} ({state})", escape(workspace.place()));
    let quota = info.as_ref().map_or(String::new(), |info| format!(" of {}", show_size(info.quota)));
    println!("Store      {} ({}{quota})", escape(&workspace.layout.dir), show_size(store_bytes));
    let thinned =
        history.base.thinned.last().map_or(String::new(), |(_, end)| format!("; whole steps only until {}", end.time));
    println!("History    since {}{thinned}", history.base.start.time);
    print_gaps(&history.gaps);
    if let Some(drill) = info.as_ref().and_then(|info| info.drill.as_ref()) {
        println!("Last drill {}: {}", drill.ran, super::drill::describe(drill));
    }
    warnings.iter().for_each(|warning| println!("{} {warning}", paint(Colour::Yellow, "warning:")));
    print_largest(&largest);
    Ok(Exit::Done)
}

fn print_gaps(gaps: &[Gap]) {
    if gaps.is_empty() {
        return;
    }
    println!(
        "Gaps       {}{}",
        count(gaps.len(), "time"),
        if gaps.len() > GAPS_SHOWN {
            " when changes could go unseen; the latest:"
        } else {
            " when changes could go unseen:"
        }
    );
    for gap in &gaps[gaps.len().saturating_sub(GAPS_SHOWN)..] {
        let cause = match gap.cause {
            GapCause::Unmounted => "not mounted",
            GapCause::Crash => "daemon down",
            GapCause::Damage => "damaged records",
            GapCause::Beneath => "a process beneath the mount",
        };
        println!(
            "           {} to {} ({cause})",
            gap.from,
            if gap.to == Timestamp::MAX { "now".into() } else { gap.to.to_string() }
        );
    }
}

fn print_largest(largest: &[Usage]) {
    if !largest.is_empty() {
        println!("What takes the most room:");
        output::list(largest.iter().map(|usage| format!("{:>11}  {}", show_size(usage.bytes), usage.path)), usize::MAX);
    }
}

fn warnings(session: &Session, info: &Info, mounted: bool) -> Vec<String> {
    const MAKE_ROOM: &str = "`overlayctl gc --before WHEN` drops older history, and `overlayctl rules suggest` finds what need not be saved";
    let mut warnings = Vec::new();
    if !info.bystanders.is_empty() {
        let names: Vec<String> = info.bystanders.iter().map(describe).collect();
        warnings.push(format!("these bypass capture, because they are in the bare directory: {}. Restart them, or in a shell run: cd \"$PWD\"", names.join("; ")));
    }
    if info.store_bytes >= info.quota / 100 * WARN_FROM_PERCENT {
        let percent = info.store_bytes * 100 / info.quota.max(1);
        warnings.push(format!("the store is at {percent}% of its quota, and changes fail with ENOSPC once the last day alone fills it. {MAKE_ROOM}; or raise `quota` in the settings"));
    }
    if info.above_floor < 0 {
        warnings.push(format!("the store's disk is nearly full, so overwriting files fails with ENOSPC, and a deleted file keeps its space while history has it. {MAKE_ROOM}"));
    }
    warnings.extend(info.trouble.iter().map(|(time, what)| format!("at {time}, {what}")));
    warnings.extend(info.braked.iter().map(|agent| {
        format!("the brake has stopped {} from deleting; `overlayctl release` lets it go on", escape(agent))
    }));
    if mounted && !info.watches {
        warnings.push("changes from beneath the mount cannot be watched (that needs fanotify, from Linux 5.13), so the kernel caches for one second only".into());
    }
    match Config::of(&session.workspace) {
        Ok(config) if mounted && !config.same_files(&info.config) => {
            warnings.push("the settings have changed since the daemon read them; run `overlayctl reload`".into())
        }
        Ok(_) => {}
        Err(err) => warnings.push(err.to_string()),
    }
    if mounted && info.version != env!("CARGO_PKG_VERSION") {
        warnings.push(format!(
            "the daemon is still release {}; `overlayctl reload --restart` replaces it without unmounting",
            info.version
        ));
    }
    warnings
}
