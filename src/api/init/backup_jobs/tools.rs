//! The command lines of backup programs.

use std::path::{Path, PathBuf};

use super::{Backup, JobDirs, read_text};

/// A program's name, the subcommand that makes a backup, whether `-x` means one file system, the
/// short options that take a value, and which operand is not a source, but where the backup goes.
type BackupTool = (
    &'static str,
    Option<&'static str>,
    bool,
    &'static str,
    OutputOperand,
);

enum OutputOperand {
    None,
    First,
    Last,
}

const TOOLS: &[BackupTool] = &[
    ("restic", Some("backup"), true, "eHopr", OutputOperand::None),
    ("rustic", Some("backup"), true, "gpPr", OutputOperand::None),
    ("borg", Some("create"), true, "eCcr", OutputOperand::First),
    ("rsync", None, true, "eBfMT", OutputOperand::Last),
    ("rclone", None, true, "f", OutputOperand::Last),
    ("tar", None, false, "bCfgHIKLNTVX", OutputOperand::None),
    ("duplicity", None, false, "", OutputOperand::Last),
    ("rdiff-backup", None, false, "", OutputOperand::Last),
];

const ONE_DISK: &[&str] = &["--one-file-system", "--exclude-other-filesystems"];
const LONG_WITH_VALUE: &[&str] = &[
    "--backup-dir",
    "--cache-dir",
    "--compare-dest",
    "--compression",
    "--config",
    "--directory",
    "--exclude",
    "--exclude-file",
    "--exclude-from",
    "--exclude-if-present",
    "--file",
    "--files-from",
    "--files-from-verbatim",
    "--filter",
    "--host",
    "--iexclude",
    "--include",
    "--link-dest",
    "--log-file",
    "--password-command",
    "--password-file",
    "--pattern",
    "--patterns-from",
    "--repo",
    "--repository-file",
    "--rsh",
    "--tag",
];

/// The options, each with its value if it takes one, and then the operands, whose option is empty.
fn parse<'a>(name: &str, with_value: &str, arguments: &'a [String]) -> Vec<(String, &'a str)> {
    let (mut words, mut parsed) = (arguments.iter().map(String::as_str), Vec::new());
    while let Some(word) = words.next() {
        if word.starts_with("--") {
            let (option, value) = word.split_once('=').unwrap_or_else(|| {
                let value = LONG_WITH_VALUE.contains(&word).then(|| words.next());
                (word, value.flatten().unwrap_or_default())
            });
            parsed.push((option.into(), value));
        } else if let Some(letters) = word.strip_prefix('-') {
            for (at, letter) in letters.char_indices() {
                let value = with_value
                    .contains(letter)
                    .then(|| match &letters[at + 1..] {
                        "" => words.next().unwrap_or_default(),
                        rest => rest,
                    });
                parsed.push((format!("-{letter}"), value.unwrap_or_default()));
                if value.is_some() {
                    break;
                }
            }
        } else if name == "tar" && parsed.is_empty() {
            // Its first word may be options without a dash, whose values follow in order.
            for letter in word.chars() {
                let value = with_value.contains(letter).then(|| words.next());
                parsed.push((format!("-{letter}"), value.flatten().unwrap_or_default()));
            }
        } else {
            parsed.push((String::new(), word));
        }
    }
    parsed
}

/// `None` if `name` is no backup program.
pub(super) fn backups(
    dirs: &JobDirs<'_>,
    name: &str,
    arguments: &[String],
    file: &Path,
) -> Option<Vec<Backup>> {
    let &(name, verb, has_x, with_value, ref target) = TOOLS.iter().find(|tool| tool.0 == name)?;
    let mut parsed = parse(name, with_value, arguments);
    if let Some(verb) = verb {
        let Some(at) = parsed
            .iter()
            .position(|(option, word)| option.is_empty() && *word == verb)
        else {
            return Some(Vec::new());
        };
        parsed.remove(at);
    }
    let target = match target {
        OutputOperand::None => None,
        OutputOperand::First => parsed.iter().position(|(option, _)| option.is_empty()),
        OutputOperand::Last => parsed.iter().rposition(|(option, _)| option.is_empty()),
    };
    target.map(|at| parsed.remove(at));

    let mut backup = Backup {
        tool: name,
        file: file.into(),
        ..Backup::default()
    };
    let (mut dir, mut is_known) = (PathBuf::new(), true);
    for (option, value) in parsed {
        let listed = || {
            let text = dirs.path(value).and_then(|list| read_text(&list));
            text.unwrap_or("$unreadable".into())
        };
        let sources = match option.as_str() {
            "" => value.into(),
            "--files-from" | "--files-from-verbatim" => listed(),
            "-T" if name == "tar" => listed(),
            "--pattern" => value.strip_prefix("R ").unwrap_or_default().into(),
            "--patterns-from" => {
                Vec::from_iter(listed().lines().filter_map(|line| line.strip_prefix("R ")))
                    .join("\n")
            }
            option => {
                match option {
                    "-C" | "--directory" if name == "tar" => dir.push(value),
                    "--exclude" | "-e" if value.starts_with('/') => {
                        backup.excluded.push(value.into())
                    }
                    "-x" if has_x => backup.stays_on_one_disk = true,
                    _ => backup.stays_on_one_disk |= ONE_DISK.contains(&option) && value != "false",
                }
                continue;
            }
        };
        for source in sources
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            let path = dirs.path(&dir.join(source).to_string_lossy());
            is_known &= path.is_some();
            backup
                .sources
                .extend(path.map(|path| path.to_string_lossy().into_owned()));
        }
    }
    // What cannot be worked out may lie above the home.
    if !is_known {
        backup.sources.push("/".into());
    }
    Some(vec![backup])
}
