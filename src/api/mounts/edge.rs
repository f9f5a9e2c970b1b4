//! What stops working because a mount is the edge of a disk to other programs.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::host::boot_order::is_on_network;
use crate::location::Location;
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
    /// `git`, `pnpm`, `trash`, `other users`, `renaming`, `inner disk` or `earlier history`.
    pub topic: &'static str,
    pub problem: String,
    pub fix: String,
    /// This project is sure to run into it.
    #[serde(skip)]
    pub is_pressing: bool,
}

/// Whether pnpm has linked `node_modules` to a store outside `place`.
fn has_outside_pnpm_store(project: &Path, place: &Path) -> bool {
    let text =
        std::fs::read_to_string(project.join("node_modules/.modules.yaml")).unwrap_or_default();
    let store = text.lines().find_map(|line| {
        Some(
            line.split_once("storeDir")?
                .1
                .trim_matches(['"', '\'', ':', ' ', ',']),
        )
    });
    store.is_some_and(|store| !Path::new(store).starts_with(place))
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

pub(in crate::api) fn edge_notes(location: &Location) -> Vec<EdgeNote> {
    let (place, mut notes) = (location.place(), Vec::new());
    let mut note = |topic, is_pressing, problem: String, fix: String| {
        notes.push(EdgeNote {
            topic,
            problem,
            fix,
            is_pressing,
        })
    };
    for inner in Location::all().iter().filter(|inner| {
        inner.root.starts_with(&location.root)
            && inner.layout != location.layout
            && inner.root.is_dir()
    }) {
        let settings = &inner.settings_source().files[1];
        let settings = if inner.root != location.root && settings.exists() {
            format!(", and its rules in {} no longer apply", escape(settings))
        } else {
            String::new()
        };
        note("earlier history", true, format!("{} has history in a store of its own{settings}", escape(&inner.root)),
        "use `overlayctl log --earlier` there; an old time or checkpoint finds that history by itself".into());
    }
    // All else that matters lies within a home.
    if location.layout.is_home() {
        for disk in uncovered_disks(location) {
            note(
                "inner disk",
                true,
                format!(
                    "{} is a file system of its own, so changes there are not saved",
                    escape(&disk)
                ),
                format!(
                    "run `sudo overlayctl service enable --system {}`",
                    quoted(&disk)
                ),
            );
        }
        return notes;
    }
    let quoted_place = quoted(place);

    if let Some(top) = location
        .root
        .ancestors()
        .skip(1)
        .find(|above| above.join(".git").exists())
        && !place.join(".git").exists()
    {
        note(
            "git",
            true,
            format!(
                "git stops at a mount point, so in here it does not find the repository at {}",
                escape(top)
            ),
            format!(
                "unmount this and run `overlayctl mount {}`, or set GIT_DISCOVERY_ACROSS_FILESYSTEM=1",
                quoted(top)
            ),
        );
    }
    let children = std::fs::read_dir(place)
        .into_iter()
        .flatten()
        .flatten()
        .take(200)
        .map(|entry| entry.path());
    let projects: Vec<_> = std::iter::once(place.to_owned())
        .chain(children.filter(|_| !place.join(".git").exists()))
        .collect();
    for project in projects
        .iter()
        .filter(|project| has_outside_pnpm_store(project, place))
    {
        note(
            "pnpm",
            true,
            format!(
                "`pnpm add` fails in {}, because pnpm's store is now on another disk",
                escape(project)
            ),
            "run `pnpm install --force` there once".into(),
        );
    }
    let trash = format!(".Trash-{}", sys::uid());
    if sys::xdg_dir("XDG_DATA_HOME", ".local/share")
        .join("Trash")
        .exists()
        || place.join(&trash).exists()
    {
        note(
            "trash",
            true,
            format!(
                "what you move to the trash from here lands in {trash} inside, where `git add` picks it up"
            ),
            "add the line `.Trash-*/` to ~/.config/git/ignore".into(),
        );
    }
    let table = mount::table("thread-self").unwrap_or_default();
    if table
        .iter()
        .any(|entry| entry.is_rewindfs && entry.point == place && !entry.allows_other)
    {
        let is_root = sys::is_root();
        note(
            "other users",
            projects.iter().any(|project| {
                CONTAINER_FILES
                    .iter()
                    .any(|name| project.join(name).exists())
            }),
            if is_root {
                "other users, also in containers, cannot enter"
            } else {
                "root, sudo and Docker cannot enter"
            }
            .into(),
            format!(
                "unmount it and run `overlayctl mount --allow-other {quoted_place}`, or use `sudo overlayctl service enable --system {quoted_place}`"
            ),
        );
    }
    note(
        "renaming",
        false,
        "the directory cannot be renamed or removed while it is mounted".into(),
        "unmount it, rename it and mount it again; its history follows".into(),
    );
    notes
}
