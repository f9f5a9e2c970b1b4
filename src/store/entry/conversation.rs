//! Where each prompt lies in its agent's conversation, and which conversations were made from others.

use minicbor::{Decode, Encode};

use super::{PromptId, SessionId};
use crate::sys::RelPath;
use crate::sys::process::RunTag;

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Conversation {
    #[n(0)]
    Turn(#[n(0)] Turn),
    /// The conversation with this id has the turns before the prompt `from`.
    #[n(1)]
    Retried {
        #[n(0)]
        id: String,
        #[n(1)]
        from: PromptId,
    },
}

/// What a hook knows as a prompt arrives. It has none of the conversation's words.
#[derive(Debug, Default, Clone, PartialEq, Encode, Decode)]
pub struct Turn {
    #[n(0)]
    pub prompt: PromptId,
    #[n(1)]
    pub session: SessionId,
    #[n(2)]
    pub agent: String,
    /// The agent's own ids.
    #[n(3)]
    pub conversation: String,
    #[n(4)]
    pub id: Option<String>,
    /// Where the agent was started. Both paths are from `/`.
    #[n(5)]
    pub directory: RelPath,
    #[n(6)]
    pub transcript: Option<RelPath>,
    /// How long the transcript was, and a checksum of its last bytes.
    #[n(7)]
    pub offset: u64,
    #[n(8)]
    pub tail: u32,
    #[n(9)]
    pub run: Option<RunTag>,
    /// The agent's pid and start time, and the boot that those are of.
    #[n(10)]
    pub host: (u32, u64, String),
}
