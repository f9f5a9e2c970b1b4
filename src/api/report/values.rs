//! The values that reports are made of. Each is a string in JSON.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};

use crate::store::{PromptId, SessionId, StepId, StepSpan, WorkId};
use crate::sys::{RelPath, Timestamp, escape};
use crate::tree::Doubt;

macro_rules! string_in_json {
    ($($type:ident: $text:expr;)*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.serialize_str(&$text(self))
            }
        }

        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut SchemaGenerator) -> Schema {
                String::json_schema(generator)
            }
        }
    )*};
}

string_in_json! {
    Time: Time::exact;
    PathName: PathName::text;
    StepName: StepName::to_string; WorkName: WorkName::to_string;
}

/// In JSON, RFC 3339 to the nanosecond.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Timestamp);

impl Time {
    pub fn exact(&self) -> String {
        self.0.exact()
    }

    /// In local time, by a pattern of `strftime`.
    pub fn format(self, pattern: &str) -> String {
        self.0.zoned().strftime(pattern).to_string()
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A path that is absolute, or relative to the workspace's root. It is shown safe for a terminal.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathName(pub PathBuf);

impl PathName {
    /// For a path that is relative to `/`.
    pub(in crate::api) fn outside(path: &RelPath) -> Self {
        Self(path.absolute())
    }

    pub fn is_root(&self) -> bool {
        self.0.as_os_str().is_empty()
    }

    pub fn in_git_dir(&self) -> bool {
        self.0.iter().any(|name| name == ".git")
    }

    /// The outermost `.git` that this is, or lies in.
    pub fn git_dir(&self) -> Option<Self> {
        self.0
            .ancestors()
            .filter(|above| above.ends_with(".git"))
            .last()
            .map(Self::from)
    }

    /// Bytes that are not UTF-8 are written `\xNN`.
    fn text(&self) -> String {
        self.0
            .to_str()
            .filter(|_| !self.is_root())
            .map_or_else(|| self.to_string(), str::to_owned)
    }
}

impl From<&RelPath> for PathName {
    fn from(path: &RelPath) -> Self {
        path.as_path().into()
    }
}

impl From<&Path> for PathName {
    fn from(path: &Path) -> Self {
        Self(path.to_owned())
    }
}

impl From<&PathBuf> for PathName {
    fn from(path: &PathBuf) -> Self {
        Self(path.clone())
    }
}

impl fmt::Display for PathName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() {
            f.pad(".")
        } else {
            f.pad(&escape(&self.0))
        }
    }
}

/// A step's id, such as `s42`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepName(pub(in crate::api) StepId);

impl fmt::Display for StepName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The id of a step, a prompt or a session, such as `s42`, `p7` or `a3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkName(pub(in crate::api) WorkId);

impl WorkName {
    /// `step`, `prompt` or `session`, or for a range the plural.
    pub fn noun(self) -> &'static str {
        self.0.noun()
    }
}

impl std::str::FromStr for WorkName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        WorkId::parse(text)
            .map(Self)
            .ok_or("a step looks like s42, a prompt like p7, a session like a3, and a range like p6.. or p6..p9")
    }
}

impl From<StepName> for WorkName {
    fn from(step: StepName) -> Self {
        Self(WorkId::Step(step.0))
    }
}

impl From<PromptId> for WorkName {
    fn from(id: PromptId) -> Self {
        Self(WorkId::Prompt(id))
    }
}

impl From<SessionId> for WorkName {
    fn from(id: SessionId) -> Self {
        Self(WorkId::Session(id))
    }
}

impl fmt::Display for WorkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A step that a report refers to. JSON has only its id.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct StepRef {
    pub id: StepName,
    #[serde(skip)]
    pub actor: String,
    #[serde(skip)]
    pub command: String,
    #[serde(skip)]
    pub prompt: Option<PromptRef>,
}

/// A prompt that a report refers to.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct PromptRef {
    pub id: WorkName,
    pub text: Option<String>,
}

impl PromptRef {
    fn of(StepSpan { step, .. }: &StepSpan) -> Option<Self> {
        let (id, text) = (step.prompt_id()?.into(), step.prompt.clone());
        Some(Self { id, text })
    }

    /// The prompts of some steps, each once, oldest first.
    pub(in crate::api) fn of_steps(spans: &[StepSpan]) -> Vec<Self> {
        let mut prompts = Vec::from_iter(spans.iter().filter_map(Self::of));
        prompts.sort_by_key(|prompt| prompt.id);
        prompts.dedup_by_key(|prompt| prompt.id);
        prompts
    }
}

impl From<&StepSpan> for StepRef {
    fn from(span: &StepSpan) -> Self {
        Self {
            id: StepName(span.step.id),
            actor: span.step.actor.clone(),
            command: span.step.command.clone(),
            prompt: PromptRef::of(span),
        }
    }
}

/// A path that history cannot give.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct Unrestored {
    pub path: PathName,
    pub reason: String,
}

impl Unrestored {
    pub(in crate::api) fn new(path: PathName, reason: impl ToString) -> Self {
        let reason = reason.to_string();
        Self { path, reason }
    }

    pub(in crate::api) fn list<'a>(
        left: impl IntoIterator<Item = (&'a RelPath, &'a Doubt)>,
        name: impl Fn(&'a RelPath) -> PathName,
    ) -> Vec<Self> {
        let one = |(path, doubt)| Self::new(name(path), doubt);
        left.into_iter().map(one).collect()
    }
}

impl fmt::Display for Unrestored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.reason)
    }
}

pub fn joined(items: impl IntoIterator<Item: ToString>, between: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(between)
}

pub(in crate::api) fn names<'a>(paths: impl IntoIterator<Item = &'a RelPath>) -> Vec<PathName> {
    paths.into_iter().map(PathName::from).collect()
}
