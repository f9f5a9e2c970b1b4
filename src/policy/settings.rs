//! The TOML settings: one file for all workspaces, then one for each.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::units::{is_a_few_m, may_be_months, months_or_minutes, parse_size, parse_span};
use super::{Action, Rules};
use crate::error::{Context, Error, Result, causes};
use crate::store::Limits;
use crate::sys::{self, Escaped, escape};

causes! {
    pub enum SettingsError {
        Mistake { file: Escaped, line: usize, cause: String } =>
            "{file}, line {line}: {cause}", "correct that line; docs/settings.md lists the keys";
        NotUtf8 { file: Escaped, line: usize } => "{file}, line {line}: this is not UTF-8", "save the file as UTF-8";
        BadPattern { cause: String } => "{cause}", "correct the pattern in the settings";
        CannotEdit { file: Escaped, key: String } => "cannot edit `{key}` in {file}", "edit the file by hand";
    }
}

const DAY: Duration = Duration::from_secs(86_400);
const LONGEST_FILE: u64 = 16 << 20;
const LEAST_QUOTA: u64 = 4 << 20;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// Sync the journal within a second, and before a program's own fsync
    #[default]
    Default,
    /// Sync the journal before each change that destroys something
    Strict,
}

/// What a command covers unless it is told otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ScopeSetting {
    Workspace,
    Repository,
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "quota")]
    pub quota: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub min_free: Option<u64>,
    pub durability: Option<Durability>,
    pub scope: Option<ScopeSetting>,
    /// Whether the store keeps a copy of the current files.
    pub baseline: Option<bool>,
    /// Whether worktrees outside the mount get covered by themselves.
    pub worktrees: Option<bool>,
    /// The longest that a change waits for a backup.
    #[serde(deserialize_with = "span")]
    pub backup_every: Option<Duration>,
    pub retention: Retention,
    pub rules: RuleLists,
    pub agents: Agents,
    pub outside: OutsideSettings,
    pub judge: Option<Judge>,
    #[serde(rename = "tool")]
    pub tools: Vec<ToolRule>,
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    #[serde(deserialize_with = "span")]
    pub regenerable: Option<Duration>,
    #[serde(deserialize_with = "span")]
    pub thin_after: Option<Duration>,
    #[serde(deserialize_with = "span")]
    pub history: Option<Duration>,
    #[serde(deserialize_with = "span")]
    pub keep: Option<Duration>,
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuleLists {
    pub skip: Vec<RulePattern>,
    pub keep: Vec<RulePattern>,
    pub protect: Vec<RulePattern>,
    pub regenerable: Vec<RulePattern>,
    pub spare: Vec<RulePattern>,
    pub bypass: Vec<RulePattern>,
}

#[derive(Debug, Clone)]
pub struct RulePattern(pub String);

/// A mistake that a visitor reports gets the line of the pattern, where others get that of its list.
impl<'de> Deserialize<'de> for RulePattern {
    fn deserialize<D: Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        struct Checked;
        impl de::Visitor<'_> for Checked {
            type Value = RulePattern;

            fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.write_str("a pattern in quotes")
            }

            fn visit_str<E: de::Error>(self, pattern: &str) -> std::result::Result<RulePattern, E> {
                Rules::check_pattern(pattern)
                    .map(|()| RulePattern(pattern.into()))
                    .map_err(E::custom)
            }
        }
        input.deserialize_str(Checked)
    }
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agents {
    /// Whether an agent may run `rewind`, `undo` and `redo`.
    pub may_rewind: Option<bool>,
    /// How many older files one step of an agent may delete.
    pub brake: Option<u64>,
    /// More places that `run --confine` leaves writable.
    pub writable: Vec<String>,
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OutsideSettings {
    /// The most that is saved outside the mount before one tool call.
    #[serde(deserialize_with = "size")]
    pub limit: Option<u64>,
    /// What the user wants saved, in plain words, for the judge.
    pub preferences: Option<String>,
    /// Patterns for paths outside the mount that are never saved.
    pub never: Vec<RulePattern>,
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Judge {
    pub url: Option<String>,
    pub model: Option<String>,
    /// The environment variable that holds the API key.
    pub api_key_env: Option<String>,
    pub command: Vec<String>,
    #[serde(deserialize_with = "span")]
    pub timeout: Option<Duration>,
}

/// Which paths a command may destroy. `docs/agents.md` describes the fields.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolRule {
    pub command: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub when: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub takes_value: Vec<String>,
    #[serde(default)]
    pub saves: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub irreversible: Option<String>,
}

fn parsed<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: impl Fn(&str) -> std::result::Result<T, String>,
) -> std::result::Result<Option<T>, D::Error> {
    match toml::Value::deserialize(input)? {
        toml::Value::String(text) => parse(&text),
        other => parse(&other.to_string()),
    }
    .map(Some)
    .map_err(de::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<Option<u64>, D::Error> {
    parsed(input, parse_size)
}

fn quota<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<Option<u64>, D::Error> {
    parsed(input, Settings::parse_quota)
}

fn span<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<Option<Duration>, D::Error> {
    parsed(input, parse_span)
}

/// The number of the line that has the byte `at`.
fn line_at(text: &[u8], at: usize) -> usize {
    text[..at.min(text.len())].split(|&it| it == b'\n').count()
}

/// `at` is an offset in `text`.
fn mistake(file: &Path, text: &str, at: usize, cause: &str) -> Error {
    let (file, line, cause) = (file.into(), line_at(text.as_bytes(), at), cause.into());
    SettingsError::Mistake { file, line, cause }.into()
}

/// A service must not wait on a FIFO, nor read a device without end.
fn read_regular(file: &Path) -> std::io::Result<Vec<u8>> {
    let meta = file.metadata()?;
    // Linking a file to /dev/null is a common way to switch it off.
    if meta.len() > LONGEST_FILE
        || !(meta.is_file() || meta.is_dir() || file.canonicalize()? == Path::new("/dev/null"))
    {
        return Err(std::io::Error::other(
            "it is not a regular file of up to 16 MiB",
        ));
    }
    std::fs::read(file)
}

pub fn config_dir() -> PathBuf {
    sys::xdg_dir("XDG_CONFIG_HOME", ".config").join("overlayctl")
}

/// The files that apply to the workspace with this name, the more specific last.
pub fn settings_files(config_dir: &Path, workspace: &str) -> [PathBuf; 2] {
    [
        config_dir.join("config.toml"),
        config_dir
            .join("workspaces")
            .join(format!("{workspace}.toml")),
    ]
}

impl Settings {
    pub fn parse_quota(text: &str) -> std::result::Result<u64, String> {
        match parse_size(text)? {
            bytes @ LEAST_QUOTA.. => Ok(bytes),
            _ => Err(format!(
                "a quota of {text:?} is too small; the least is \"4M\""
            )),
        }
    }

    /// The text of a settings file, as any editor may have saved it. Empty if there is none.
    pub fn read(file: &Path) -> Result<String> {
        let bytes = sys::found(read_regular(file))
            .context(format_args!("cannot read {}", escape(file)))?
            .unwrap_or_default();
        let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
            let units = rest.as_chunks().0.iter().map(|pair| unit(*pair));
            String::from_utf16_lossy(&Vec::from_iter(units))
        };
        match &bytes[..] {
            [0xff, 0xfe, rest @ ..] => Ok(utf16(rest, u16::from_le_bytes)),
            [0xfe, 0xff, rest @ ..] => Ok(utf16(rest, u16::from_be_bytes)),
            [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
                std::str::from_utf8(rest).map(str::to_owned).map_err(|err| {
                    let (file, line) = (file.into(), line_at(rest, err.valid_up_to()));
                    SettingsError::NotUtf8 { file, line }.into()
                })
            }
        }
    }

    pub fn parse(text: &str, file: &Path) -> Result<Self> {
        /// The spans of time, as they are written.
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Spans {
            retention: std::collections::BTreeMap<String, toml::Spanned<toml::Value>>,
        }
        let settings = Self::parse_accepted(text, file)?;
        for (key, value) in toml::from_str::<Spans>(text).unwrap_or_default().retention {
            let span = value.get_ref().as_str().unwrap_or_default();
            // Nobody wants their history gone after a few minutes without saying so.
            if may_be_months(span) || (["history", "keep"].contains(&&*key) && is_a_few_m(span)) {
                let cause = months_or_minutes(span);
                return Err(mistake(file, text, value.span().start, &cause));
            }
        }
        Ok(settings)
    }

    /// For settings that are already in force. An upgrade must not stop the daemon over an ambiguous unit.
    pub fn parse_accepted(text: &str, file: &Path) -> Result<Self> {
        let mistake = |at: usize, cause: &str| mistake(file, text, at, cause);
        let settings: Self = toml::from_str(text)
            .map_err(|err| mistake(err.span().map_or(0, |span| span.start), err.message()))?;
        for action in [Action::Spare, Action::Bypass] {
            for pattern in settings.patterns(action) {
                let checked = action.check(pattern);
                checked.map_err(|cause| mistake(text.find(pattern).unwrap_or(0), &cause))?;
            }
        }
        if settings
            .judge
            .iter()
            .any(|judge| judge.url.is_some() != judge.command.is_empty())
        {
            let cause = "the judge needs either `url` or `command`";
            return Err(mistake(text.find("[judge").unwrap_or(0), cause));
        }
        Ok(settings)
    }

    /// `top` overrides values and adds to lists.
    pub fn under(mut self, top: Self) -> Self {
        macro_rules! merge {
            ($($($value:ident).+),*; $($($list:ident).+),*) => {
                $(self.$($value).+ = top.$($value).+.or(self.$($value).+);)*
                $(self.$($list).+.extend(top.$($list).+);)*
            };
        }
        merge!(quota, min_free, durability, scope, baseline, worktrees, backup_every, retention.regenerable, retention.thin_after, retention.history, retention.keep,
            agents.may_rewind, agents.brake, outside.limit, outside.preferences, judge;
            rules.skip, rules.keep, rules.protect, rules.regenerable, rules.spare, rules.bypass, agents.writable, outside.never, tools);
        self
    }

    pub fn patterns(&self, action: Action) -> impl Iterator<Item = &str> {
        let list = match action {
            Action::Skip => &self.rules.skip,
            Action::Keep => &self.rules.keep,
            Action::Protect => &self.rules.protect,
            Action::Regenerable => &self.rules.regenerable,
            Action::Spare => &self.rules.spare,
            Action::Bypass => &self.rules.bypass,
        };
        list.iter().map(|pattern| pattern.0.as_str())
    }

    /// Takes out all that would have a command run something, or write somewhere, on another user's word.
    pub fn distrust(&mut self) {
        (self.judge, self.tools, self.agents.writable) = Default::default();
    }

    pub fn path_rules(&self) -> Result<Rules> {
        let rules = Action::ALL
            .into_iter()
            .flat_map(|action| self.patterns(action).map(move |pattern| (action, pattern)));
        let bypassed = self
            .patterns(Action::Bypass)
            .map(|pattern| (Action::Skip, pattern));
        Rules::new(rules.chain(bypassed))
            .map_err(|cause| SettingsError::BadPattern { cause }.into())
    }

    /// The limits for a store on a disk of `disk_bytes`.
    pub fn limits(&self, disk_bytes: u64) -> Limits {
        Limits {
            quota: self
                .quota
                .unwrap_or((disk_bytes / 10).clamp(1 << 30, 50 << 30)),
            floor: self.min_free.unwrap_or((disk_bytes / 50).min(1 << 30)),
            regenerable_for: self.retention.regenerable.unwrap_or(2 * DAY),
            thin_after: self.retention.thin_after.unwrap_or(7 * DAY),
            retain_for: self.retention.history.unwrap_or(30 * DAY),
            keep_for: self.retention.keep.unwrap_or(365 * DAY),
        }
    }
}
