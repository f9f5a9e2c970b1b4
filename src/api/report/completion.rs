//! How a use case ends, and tells of its progress.

/// Hears how many of how many parts of a long job are done.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

/// How a use case that did not fail ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    Done,
    /// There were conflicts, damage, or paths that history cannot give. The report lists them.
    Incomplete,
    /// A check that was asked for did not pass.
    Failed,
    /// As the command that was run for the user did.
    Child(u8),
}

impl Completion {
    pub(in crate::api) fn whole_if(is_whole: bool) -> Self {
        if is_whole {
            Self::Done
        } else {
            Self::Incomplete
        }
    }

    pub(in crate::api) fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Done }
    }

    pub fn exit_code(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed => 1,
            Self::Incomplete => 3,
            Self::Child(code) => code,
        }
    }
}

pub trait Report: serde::Serialize {
    fn completion(&self) -> Completion {
        Completion::Done
    }
}
