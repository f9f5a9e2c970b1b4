use crate::error::causes;
use crate::sys::Escaped;

causes! {
    /// Why a conversation cannot go back. Whoever asked says what can be done instead.
    pub enum ConversationError {
        NoWay { agent: Escaped } => "{agent} has no way to make a conversation from a part of another", "";
        Unrecorded => "no hook has said where its transcript is", "";
        Missing { path: Escaped } => "its transcript {path} is gone", "";
        UnknownFormat { path: Escaped } => "its transcript {path} is in no format that RewindFS knows", "";
        NotInTranscript { path: Escaped } => "its transcript {path} no longer has that prompt", "";
        InMidTurn => "it was typed while Codex worked on the prompt before, and Codex goes back only by whole turns", "";
        Codex { cause: Escaped } => "`codex app-server` failed: {cause}", "";
    }
}
