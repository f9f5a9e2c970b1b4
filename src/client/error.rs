use crate::error::causes;
use crate::sys::Escaped;

causes! {
    pub enum ClientError {
        Unexpected => "the daemon gave an unexpected answer", "";
        OtherBuild { hint: String } => "the daemon is of another build of RewindFS, and this command cannot replace it", "{hint}";
        StoreErased { store: Escaped, place: String } =>
            "the store at {store} has been erased. Its history is gone, and the mount refuses every change",
            "run `overlayctl mount {place}` to start a new history. In a sandbox, the store may only be hidden: use the RewindFS tools over MCP";
        DaemonDied { point: Escaped, root: String } =>
            "the daemon for {point} has died", "run `overlayctl mount {root}`; no history is lost";
        DaemonStopped { pid: u32 } => "the daemon, pid {pid}, is stopped", "`kill -CONT {pid}` lets it go on";
        Sandboxed => "a sandbox keeps this process from the daemon's socket",
            "use the RewindFS tools over MCP (`overlayctl mcp`), or run the command outside the sandbox";
        ForeignStore { store: Escaped } =>
            "the store at {store} is not this user's to open while nothing is mounted",
            "start its service, or run this command with sudo";
        WorkspaceGone { root: Escaped, quoted: String } =>
            "{root} no longer exists", "run `mkdir {quoted}` and try again with --unseen, or use `overlayctl export`";
        AnothersRestore { uid: u32 } => "a rewind by the user {uid} was interrupted, and root does not finish it", "mount the workspace, which finishes it with that user's rights";
        MountOutOfSight => "the workspace is mounted, but not where this process can see it",
            "run the command outside the container or sandbox";
    }
}
