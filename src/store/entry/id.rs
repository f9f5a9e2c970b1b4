//! The numbers by which people name steps, prompts and sessions. None is ever used twice.

use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($name:ident: $letter:literal;)*) => {$(
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, Encode, Decode)]
        #[cbor(transparent)]
        pub struct $name(pub u64);

        impl $name {
            pub fn parse(text: &str) -> Option<Self> {
                let digits = text.strip_prefix($letter)?;
                let is_number = digits.bytes().all(|byte| byte.is_ascii_digit());
                digits.parse().ok().filter(|_| is_number).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{}{}", $letter, self.0))
            }
        }
    )*};
}

ids! {
    StepId: 's';
    PromptId: 'p';
    SessionId: 'a';
}

/// One step, or all the steps of a prompt, a session or a range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkId {
    Session(SessionId),
    Prompt(PromptId),
    Step(StepId),
    /// The prompts of the first one's session, up to and with the second, or without end.
    Prompts(PromptId, Option<PromptId>),
    /// The same for steps. Those of no session go by their actor.
    Steps(StepId, Option<StepId>),
}

fn range<T>(text: &str, id: fn(&str) -> Option<T>) -> Option<(T, Option<T>)> {
    match text.split_once("..")? {
        (first, "") => Some((id(first)?, None)),
        (first, last) => Some((id(first)?, Some(id(last)?))),
    }
}

impl WorkId {
    pub fn parse(text: &str) -> Option<Self> {
        (StepId::parse(text).map(Self::Step))
            .or_else(|| PromptId::parse(text).map(Self::Prompt))
            .or_else(|| SessionId::parse(text).map(Self::Session))
            .or_else(|| range(text, PromptId::parse).map(|(from, to)| Self::Prompts(from, to)))
            .or_else(|| range(text, StepId::parse).map(|(from, to)| Self::Steps(from, to)))
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Session(_) => "session",
            Self::Prompt(_) => "prompt",
            Self::Step(_) => "step",
            Self::Prompts(..) => "prompts",
            Self::Steps(..) => "steps",
        }
    }
}

impl fmt::Display for WorkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Session(id) => id.fmt(f),
            Self::Prompt(id) => id.fmt(f),
            Self::Step(id) => id.fmt(f),
            Self::Prompts(from, None) => f.pad(&format!("{from}..")),
            Self::Prompts(from, Some(to)) => f.pad(&format!("{from}..{to}")),
            Self::Steps(from, None) => f.pad(&format!("{from}..")),
            Self::Steps(from, Some(to)) => f.pad(&format!("{from}..{to}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_back_as_it_was_written_and_a_range_has_one_kind_of_ends() {
        for text in ["s4", "p6", "a3", "p6..", "p6..p9", "s4..", "s4..s4"] {
            assert_eq!(WorkId::parse(text).unwrap().to_string(), text);
        }
        for text in [
            "..",
            "..p6",
            "p6..s9",
            "a1..",
            "p6...",
            "p6..9",
            "p1..p2..p3",
        ] {
            assert_eq!(WorkId::parse(text), None, "{text}");
        }
    }
}
