use crate::error::causes;
use crate::sys::Escaped;

causes! {
    /// Why the daemon turns a request down.
    pub enum RequestError {
        OnlyTheUser { agent: Escaped, action: String } => "this process belongs to the agent {agent}, which may not {action}",
            "an agent may look, set checkpoints under new names and revert the steps of its own session; ask the user to run this in a terminal of their own";
        NotMounted { so: &'static str } => "the workspace is not mounted, so {so}", "run `overlayctl mount` first";
        AlreadyGuarded => "this process already runs under a guard, which it cannot swap for another", "run the command directly";
        BadCheckpointName { name: Escaped } =>
            "\"{name}\" cannot name a checkpoint: it would be read as a time, a step or an option",
            "choose a name such as before-refactor", usage;
        PeerOutOfSight => "the daemon cannot see this process", "run the command outside the container or sandbox";
        AnothersRestore { uid: u32 } => "the interrupted rewind belongs to the user {uid}", "run this command as that user";
        OtherBuild => "the daemon is of another build of RewindFS than this command",
            "use the overlayctl that is installed beside the daemon; if this one has been running since before an upgrade, start it again";
        Guarded { agent: Escaped, path: Escaped, rule: Escaped } => "this process belongs to the agent {agent}, which may not make {path}: {rule}",
            "choose a place that the agent may write to";
        CallIsOver => "the tool call is over", "";
        NotRestoring => "this process is not the one that is restoring", "";
    }
}
