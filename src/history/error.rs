use crate::error::{Error, causes};
use crate::store::{PromptId, WorkId};
use crate::sys::{Escaped, Timestamp};

const FORMS: &str = "write a time (14:03, \"2026-12-25 14:03\", \"yesterday 17:00\"), an age (10m), a checkpoint, an id (s42, p7, \"after s42\") or start";

causes! {
    pub enum HistoryError {
        BadTime { cause: String } => "{cause}", "{FORMS}", usage;
        UnknownTime { text: Escaped } => "\"{text}\" is neither a time nor a checkpoint", "{FORMS}", usage;
        InFuture { time: Timestamp } =>
            "{time} is in the future", "for an earlier day, add it: \"yesterday 17:00\" or \"2026-12-25 14:03\"";
        ShownTwice { time: Timestamp } =>
            "{time} is ambiguous: the clock was set back, and showed it twice",
            "name a step or a checkpoint from `overlayctl log` instead";
        Thinned { time: Timestamp, from: String, to: String } =>
            "history around {time} has been thinned to whole steps",
            "the nearest instants that it can restore exactly are {from} and {to}";
        BeforeHistory { time: Timestamp, start: Timestamp } =>
            "{time} is before history, which starts at {start}", "choose a later time, or `start`";
        Backwards { range: WorkId } => "the range {range} ends before it begins", "write the earlier id first", usage;
        EmptyRange { range: WorkId } => "the prompts {range} have changed nothing", "`overlayctl log --prompts` lists those that have";
        RunForgotten { id: PromptId } => "history no longer has the guards that {id} ran under", "start the agent with `overlayctl run` and the guards that you want";
        NoSuchWork { id: WorkId, noun: &'static str, flag: &'static str } => "there is no {noun} {id} in history", "`overlayctl log{flag}` lists the {noun}s that changed something";
    }
}

pub(super) fn no_such(id: WorkId) -> Error {
    let noun = id.noun();
    let flag = match id {
        WorkId::Step(_) | WorkId::Steps(..) => "",
        WorkId::Prompt(_) => " --prompts",
        WorkId::Session(_) => " --sessions",
        WorkId::Prompts(..) => return HistoryError::EmptyRange { range: id }.into(),
    };
    HistoryError::NoSuchWork { id, noun, flag }.into()
}
