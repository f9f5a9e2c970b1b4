//! Programs that run a backup program as their settings say.
//!
//! The settings are YAML, TOML, HCL or JSON, and often templates that no parser of those takes. The
//! few keys that matter are found line by line.

use std::path::{Path, PathBuf};

use super::{Backup, JobDirs, files_in, read_text};

/// Each one's name, the key of its sources, and where its settings are by default.
const WRAPPERS: &[(&str, &str, &[&str])] = &[
    (
        "borgmatic",
        "source_directories",
        &[
            "/etc/borgmatic",
            "/etc/borgmatic.d",
            "~/.config/borgmatic",
            "~/.config/borgmatic.d",
        ],
    ),
    (
        "resticprofile",
        "source",
        &[
            "/etc/resticprofile",
            "/usr/local/etc/resticprofile",
            "~/.config/resticprofile",
            "profiles.toml",
            "profiles.yaml",
            "profiles.conf",
        ],
    ),
    (
        "autorestic",
        "from",
        &[
            ".autorestic.yml",
            "~/.autorestic.yml",
            "~/.config/autorestic",
        ],
    ),
    ("rsnapshot", "backup", &["/etc/rsnapshot.conf"]),
];

/// `None` if `name` is no such program.
pub(super) fn backups(dirs: &JobDirs<'_>, name: &str, arguments: &[String]) -> Option<Vec<Backup>> {
    let &(tool, key, usual) = WRAPPERS.iter().find(|(known, ..)| *known == name)?;
    let pairs = arguments.windows(2);
    let after_option = pairs.filter(|pair| ["-c", "--config"].contains(&&*pair[0]));
    let mut places = Vec::from_iter(after_option.map(|pair| &*pair[1]));
    places.extend((arguments.iter()).filter_map(|word| word.strip_prefix("--config=")));
    if places.is_empty() {
        places.extend(usual);
    }
    let files = (places.iter().filter_map(|place| dirs.path(place))).flat_map(|place| {
        if place.is_dir() {
            files_in(place)
        } else {
            vec![place]
        }
    });
    let read = |file: PathBuf| {
        let text = read_text(&file)?;
        let lines: Vec<&str> = (text
            .lines()
            .map(|line| line.split('#').next().unwrap_or_default().trim()))
        .filter(|line| !line.is_empty())
        .collect();
        let (stays_on_one_disk, sources) = match tool {
            "rsnapshot" => rsnapshot(&lines),
            _ => (
                lines.iter().copied().any(stays_on_one_disk),
                values(&lines, key),
            ),
        };
        let sources = sources.iter().filter_map(|source| dirs.path(source));
        Some(Backup {
            tool,
            file,
            stays_on_one_disk,
            sources: sources
                .map(|path| path.to_string_lossy().into_owned())
                .collect(),
            excluded: Vec::new(),
        })
    };
    Some(files.filter_map(read).collect())
}

fn stays_on_one_disk(line: &str) -> bool {
    let line = line.replace('_', "-").to_lowercase();
    (line.split_once("one-file-system")).is_some_and(|(_, value)| {
        let value = value.trim_start_matches(['"', '\'', ':', '=', ' ']);
        !["false", "no", "off"]
            .iter()
            .any(|off| value.starts_with(off))
    })
}

/// The values of a key wherever it stands: one, a list in brackets, or a list of lines with dashes.
fn values<'a>(lines: &[&'a str], key: &str) -> Vec<&'a str> {
    let (mut values, mut is_in_list, mut is_in_brackets) = (Vec::new(), false, false);
    for line in lines {
        let own = (line.split_once([':', '=']))
            .filter(|(name, _)| name.trim().trim_matches('"') == key)
            .map(|(_, value)| value);
        let item = line.strip_prefix("- ").filter(|_| is_in_list);
        let text = own.or(item).or(is_in_brackets.then_some(line));
        is_in_list = text.is_some();
        if let Some(text) = text {
            is_in_brackets = (is_in_brackets || text.contains('[')) && !text.contains(']');
            values.extend(
                text.split(',')
                    .map(|value| value.trim_matches([' ', '[', ']', '"', '\''])),
            );
        }
    }
    values.retain(|value| !value.is_empty());
    values
}

/// Its settings are fields between tabs.
fn rsnapshot<'a>(lines: &[&'a str]) -> (bool, Vec<&'a str>) {
    let (mut stays, mut sources) = (false, Vec::new());
    for line in lines {
        match Vec::from_iter(line.split('\t').filter(|field| !field.is_empty()))[..] {
            ["one_fs", value] => stays |= value == "1",
            ["rsync_short_args", letters] => stays |= letters.contains('x'),
            ["backup", source, ..] if Path::new(source).is_absolute() => sources.push(source),
            _ => {}
        }
        stays |= line.contains("one_fs=1") || line.contains("--one-file-system");
    }
    // With no local source, it backs up other machines.
    (stays && !sources.is_empty(), sources)
}
