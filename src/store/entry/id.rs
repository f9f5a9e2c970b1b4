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

/// One step, or all the steps of a prompt or a session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkId {
    Session(SessionId),
    Prompt(PromptId),
    Step(StepId),
}

impl WorkId {
    pub fn parse(text: &str) -> Option<Self> {
        (StepId::parse(text).map(Self::Step))
            .or_else(|| PromptId::parse(text).map(Self::Prompt))
            .or_else(|| SessionId::parse(text).map(Self::Session))
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Session(_) => "session",
            Self::Prompt(_) => "prompt",
            Self::Step(_) => "step",
        }
    }
}

impl fmt::Display for WorkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Session(id) => id.fmt(f),
            Self::Prompt(id) => id.fmt(f),
            Self::Step(id) => id.fmt(f),
        }
    }
}
