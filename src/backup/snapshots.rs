//! What a repository's listing says of each snapshot, and which of them belong together.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::sys::{self, Timestamp};

pub const TAG: &str = "rewindfs";

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub time: Timestamp,
    /// The path of the workspace, made safe for a tag.
    pub workspace: String,
    /// Tells apart the stores that have backed one path up. It is new each time that a target is added.
    pub history: String,
    /// The name of the machine that made it. Only a listing has that.
    pub host: String,
    pub files: u64,
    /// Tells apart machines of one name. Format 2 has neither this nor the next two.
    #[serde(default)]
    pub machine: String,
    /// How many paths could not be read.
    #[serde(default)]
    pub missing: Option<u64>,
    #[serde(default)]
    pub is_home: bool,
}

/// The snapshots that one machine has made of one workspace, oldest first. There is at least one.
pub type Series = Vec<Snapshot>;

/// A hash, since the id itself is meant to stay on the machine.
pub fn own_machine() -> String {
    let id = std::fs::read("/etc/machine-id").unwrap_or_default();
    let hash = blake3::Hash::from(blake3::derive_key("rewindfs backup machine", &id));
    hash.to_hex()[..12].into()
}

impl Snapshot {
    pub fn name_of_workspace(path: &Path) -> String {
        sys::escape(path).replace(',', "\\x2c")
    }

    pub fn is_incomplete(&self) -> bool {
        self.missing.is_some_and(|count| count > 0)
    }

    /// Such a one may lack files without saying so, and in a shared target may have another workspace's history.
    pub fn has_old_format(&self) -> bool {
        self.missing.is_none()
    }

    /// Before 0.15, restic tells only the start of a new snapshot's id.
    pub fn is(&self, other: &Self) -> bool {
        self.id.starts_with(&other.id) || other.id.starts_with(&self.id)
    }

    pub(super) fn tags(&self) -> String {
        let Self {
            workspace,
            history,
            files,
            machine,
            ..
        } = self;
        let (at, missing) = (self.time.0, self.missing.unwrap_or_default());
        let home = if self.is_home { ",home" } else { "" };
        format!(
            "{TAG},workspace={workspace},history={history},files={files},at={at},machine={machine},missing={missing}{home}"
        )
    }

    pub(super) fn from_tags(id: String, host: String, tags: &[String]) -> Option<Self> {
        let tag = |name: &str| {
            tags.iter()
                .find_map(|tag| tag.strip_prefix(name)?.strip_prefix('='))
        };
        Some(Self {
            id,
            host,
            time: Timestamp(tag("at")?.parse().ok()?),
            workspace: tag("workspace")?.into(),
            history: tag("history")?.into(),
            files: tag("files")?.parse().ok()?,
            machine: tag("machine").unwrap_or_default().into(),
            missing: tag("missing").and_then(|count| count.parse().ok()),
            is_home: tags.iter().any(|tag| tag == "home"),
        })
    }

    /// Whether `next` can be the first snapshot after this one's target was removed and added again.
    fn is_followed_by(&self, next: &Self) -> bool {
        (&self.workspace, &self.host) == (&next.workspace, &next.host)
            && (self.machine.is_empty() || self.machine == next.machine)
            && self.time < next.time
    }
}

/// Sorts snapshots, which are oldest first. Two histories that took turns are two machines, whatever their names.
pub fn into_series(snapshots: Vec<Snapshot>) -> Vec<Series> {
    let mut histories: Vec<Series> = Vec::new();
    for snapshot in snapshots {
        match histories
            .iter_mut()
            .find(|it| it[0].history == snapshot.history)
        {
            Some(known) => known.push(snapshot),
            None => histories.push(vec![snapshot]),
        }
    }
    let mut series: Vec<Series> = Vec::new();
    for history in histories {
        let goes_on = |earlier: &&mut Series| {
            earlier
                .last()
                .is_some_and(|it| it.is_followed_by(&history[0]))
        };
        match series.iter_mut().find(goes_on) {
            Some(earlier) => earlier.extend(history),
            None => series.push(history),
        }
    }
    series
}

/// The series that `history` is a part of, if any.
pub fn series_of(snapshots: Vec<Snapshot>, history: &str) -> Series {
    let mut series = into_series(snapshots).into_iter();
    let own = series.find(|series| series.iter().any(|it| it.history == history));
    own.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a history, a host, a machine and a workspace. Returns the times in each series.
    fn series(words: &str) -> Vec<Vec<i64>> {
        let snapshot = |(time, word): (i64, &str)| Snapshot {
            time: Timestamp(time),
            history: word[..1].into(),
            host: word[1..2].into(),
            machine: word[2..3].trim_matches('-').into(),
            workspace: word[3..].into(),
            ..Snapshot::default()
        };
        let all = into_series((0..).zip(words.split(' ')).map(snapshot).collect());
        all.iter()
            .map(|series| series.iter().map(|it| it.time.0).collect())
            .collect()
    }

    #[test]
    fn a_target_that_was_added_again_and_a_renamed_machine_go_on_in_their_series() {
        assert_eq!(series("1a-w 1a-w 2axw 2bxw 3bxw"), [[0, 1, 2, 3, 4]]);
    }

    #[test]
    fn other_machines_and_workspaces_have_series_of_their_own() {
        for words in ["1axw 2bxw", "1axw 2ayw", "1axw 2axv"] {
            assert_eq!(series(words), [[0], [1]], "{words}");
        }
        assert_eq!(series("1axw 2axw 1axw 2axw"), [[0, 2], [1, 3]]);
    }
}
