//! What stops working because a mount is the edge of a disk to other programs.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::host::boot_order::is_on_network;
use crate::location::{Location, paths_in, repositories_above};
use crate::policy::Action;
use crate::protocol::Config;
use crate::sys::{self, escape, mount, quoted};

/// Files that say that a project is used from containers.
const CONTAINER_FILES: &[&str] = &[
    "Dockerfile",
    "Containerfile",
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    ".devcontainer",
];

#[derive(Debug, Clone, Serialize)]
pub struct EdgeNote {
    /// `git`, `pnpm`, `trash`, `other users`, `renaming`, `inner disk`, `worktree` or `earlier history`.
    pub topic: &'static str,
    pub problem: String,
    pub fix: String,
    /// This project is sure to run into it.
    #[serde(skip)]
    pub is_pressing: bool,
}

/// The local, writable file systems that lie over a home, other than the binds of `bypass` rules.
fn uncovered_disks(home: &Location) -> Vec<PathBuf> {
    let table = mount::table("thread-self").unwrap_or_default();
    let rules = Config::last_used(&home.layout)
        .settings()
        .and_then(|it| it.path_rules());
    let is_skipped = |disk: &Path| {
        (rules.as_ref().ok().zip(home.relative(disk)))
            .is_some_and(|(rules, path)| rules.find(Action::Skip, &path, true).is_some())
    };
    let is_covered = |disk: &Path| table.iter().any(|it| it.is_rewindfs && it.point == disk);
    table
        .iter()
        .filter(|disk| disk.lies_below(home.place()) && disk.fs_type != "autofs")
        .filter(|disk| !disk.is_read_only && !disk.is_fuse() && !is_on_network(disk))
        .map(|disk| disk.point.clone())
        .filter(|disk| !is_covered(disk) && !is_skipped(disk))
        .collect()
}

fn pressing(topic: &'static str, problem: String, fix: impl Into<String>) -> EdgeNote {
    EdgeNote {
        topic,
        problem,
        fix: fix.into(),
        is_pressing: true,
    }
}

pub(in crate::api) fn edge_notes(location: &Location) -> Vec<EdgeNote> {
    let mut notes = earlier_histories(location);
    // All else that matters lies within a home.
    if location.layout.is_home() {
        for disk in uncovered_disks(location) {
            let (name, disk) = (escape(&disk), quoted(&disk));
            let problem =
                format!("{name} is a file system of its own, so changes there are not saved");
            let fix = format!("run `sudo overlayctl service enable --system {disk}`");
            notes.push(pressing("inner disk", problem, fix));
        }
        return notes;
    }
    let place = location.place();
    let mut projects = vec![place.to_owned()];
    if !place.join(".git").exists() {
        notes.extend(outer_repository(location));
        projects.extend(paths_in(place).take(200));
    }
    notes.extend(projects.iter().filter_map(|project| pnpm(project, place)));
    let mut worktrees = location.outer_worktrees();
    worktrees.retain(|top| Location::mounted_at(top).is_none());
    notes.extend(worktrees.iter().map(|top| {
        let problem = format!("the worktree {} is not covered", escape(top));
        let fix = format!("run `overlayctl mount {}`", quoted(top));
        pressing("worktree", problem, fix)
    }));
    notes.extend(trash(place));
    notes.extend(other_users(place, &projects));
    notes.push(EdgeNote {
        topic: "renaming",
        problem: "the directory cannot be renamed or removed while it is mounted".into(),
        fix: "unmount it, rename it and mount it again; its history follows".into(),
        is_pressing: false,
    });
    notes
}

fn earlier_histories(location: &Location) -> Vec<EdgeNote> {
    let note = |inner: &Location| {
        let mut problem = format!("{} has history in a store of its own", escape(&inner.root));
        let settings = &inner.settings_source().files[1];
        if inner.root != location.root && settings.exists() {
            problem += &format!(", and its rules in {} no longer apply", escape(settings));
        }
        let fix = "use `overlayctl log --earlier` there; an old time or checkpoint finds that history by itself";
        pressing("earlier history", problem, fix)
    };
    let mut inner = Location::all();
    inner.retain(|it| {
        it.root.starts_with(&location.root) && it.layout != location.layout && it.root.is_dir()
    });
    inner.iter().map(note).collect()
}

fn outer_repository(location: &Location) -> Option<EdgeNote> {
    let top = repositories_above(location.root.parent()?).next()?;
    let (name, top) = (escape(top), quoted(top));
    let problem =
        format!("git stops at a mount point, so in here it does not find the repository at {name}");
    let fix = format!(
        "unmount this and run `overlayctl mount {top}`, or set GIT_DISCOVERY_ACROSS_FILESYSTEM=1"
    );
    Some(pressing("git", problem, fix))
}

/// If pnpm has linked `node_modules` to a store outside `place`.
fn pnpm(project: &Path, place: &Path) -> Option<EdgeNote> {
    let text = std::fs::read_to_string(project.join("node_modules/.modules.yaml")).ok()?;
    let (_, store) = text.lines().find_map(|line| line.split_once("storeDir"))?;
    let store = Path::new(store.trim_matches(['"', '\'', ':', ' ', ',']));
    let name = escape(project);
    let problem =
        format!("`pnpm add` fails in {name}, because pnpm's store is now on another disk");
    let fix = "run `pnpm install --force` there once";
    (!store.starts_with(place)).then(|| pressing("pnpm", problem, fix))
}

fn trash(place: &Path) -> Option<EdgeNote> {
    let trash = format!(".Trash-{}", sys::uid());
    let usual = sys::xdg_dir("XDG_DATA_HOME", ".local/share").join("Trash");
    let problem = format!(
        "what you move to the trash from here lands in {trash} inside, where `git add` picks it up"
    );
    let fix = "add the line `.Trash-*/` to ~/.config/git/ignore";
    (usual.exists() || place.join(&trash).exists()).then(|| pressing("trash", problem, fix))
}

fn other_users(place: &Path, projects: &[PathBuf]) -> Option<EdgeNote> {
    let table = mount::table("thread-self").unwrap_or_default();
    (table.iter()).find(|it| it.is_rewindfs && it.point == place && !it.allows_other)?;
    let has_containers = |dir: &PathBuf| CONTAINER_FILES.iter().any(|name| dir.join(name).exists());
    let problem = if sys::is_root() {
        "other users, also in containers, cannot enter"
    } else {
        "root, sudo and Docker cannot enter"
    };
    let place = quoted(place);
    Some(EdgeNote {
        topic: "other users",
        problem: problem.into(),
        fix: format!(
            "unmount it and run `overlayctl mount --allow-other {place}`, or use `sudo overlayctl service enable --system {place}`"
        ),
        is_pressing: projects.iter().any(has_containers),
    })
}
