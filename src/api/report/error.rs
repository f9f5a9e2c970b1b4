use super::values::{PathName, StepName, Time, WorkName};
use crate::error::causes;
use crate::sys::Escaped;

causes! {
    /// Why a use case cannot go ahead.
    pub enum UseError {
        OutsideWorkspace { path: Escaped, place: Escaped } => "{path} is outside the workspace {place}", "name a path inside it";
        PathAsTime { cause: String } => "{cause}", "put `--` before paths", usage;
        NeverThere { path: PathName, time: Time, hint: String } => "{path} did not exist at {time}, and does not now", "{hint}";
        NotThereThen { path: PathName, time: Time, hint: String } => "{path} did not exist at {time}", "{hint}";
        BadGlob { glob: Escaped, cause: String } => "{glob} is no valid glob: {cause}", "put a backslash before a `*`, `?`, `[` or `{{` that is meant as itself", usage;
        NothingMatches { glob: PathName, hint: String } => "nothing that has changed matches {glob}", "{hint}";
        NotDeleted { path: PathName, hint: String } => "history has no deleted file at {path}", "{hint}";
        StillThere { path: PathName, quoted: String } => "{path} has not been deleted", "`overlayctl log {quoted}` lists its changes, and `overlayctl restore --from WHEN {quoted}` brings back an earlier version";
        InTheWay { path: PathName, obstacle: PathName } => "{path} cannot come back, because {obstacle} is no longer a directory", "move that away first";
        OutsideAsRoot => "what hooks saved outside the mount was written by the workspace's owner, so root does not put it back", "run this command as that user";
        WholeHome { place: Escaped } => "this would take back changes anywhere in {place}", "run it in a repository or a directory, name some paths, or add --all";
        HomeAsProject { dir: Escaped } => "{dir} is your home", "run `overlayctl init --home`, or name a project's directory";
        InitUnderSudo => "under sudo, this would set up root's agents and shell", "run it without sudo; it asks for that itself where it needs it";
        SudoFailed { cause: String, hint: String } => "the system service could not be set up: {cause}", "{hint}";
        DrillFailed { cause: String } => "the set-up is in place, but a file that was deleted for a test did not come back: {cause}", "`overlayctl doctor` checks the machine";
        EmptySearch => "the text to search for is empty", "write it after -S", usage;
        NoEarlierHistory { dir: Escaped } => "{dir} has no history from before this mount", "`overlayctl list` shows the workspaces that have history";
        StillMounted { place: Escaped, quoted: String } => "{place} is mounted, and goes on writing its history", "run `overlayctl unmount {quoted}` or `overlayctl service disable {quoted}` first";
        NotAWorkspace { dir: Escaped } => "{dir} has no history of its own", "name a directory as `overlayctl list` shows it";
        NotAFile { path: PathName, time: Time } => "{path} was not a file at {time}", "`overlayctl export` writes out directories";
        TooLargeForJson { path: PathName } => "{path} is too large for JSON", "leave out --json";
        NothingToUndo { within: String } => "there is no step to undo{within}",
            "`overlayctl log` lists the steps, and `overlayctl rewind STEP` goes to just before one";
        NothingToRedo { within: String } => "there is no undo to take back, or something has changed since{within}",
            "`overlayctl log` lists the steps, and `overlayctl rewind STEP` goes to just before one";
        NoStepsAtAll { actor: Escaped, since: Time } => "{actor} has made no step since {since}", "nobody has; choose an earlier time";
        NoStepsOfActor { actor: Escaped, since: Time, others: String } =>
            "{actor} has made no step since {since}", "those who have are: {others}";
        NotInSteps { path: PathName, near: String } => "nothing at or below {path} was changed by the steps to revert", "{near}`overlayctl log --verbose` lists the paths of each step";
        NotMergedHere { names: String, place: Escaped, hint: String } =>
            "this checkout has none of what {names} did in {place}: that has not been merged here, or has been taken out", "{hint}";
        MixedCheckouts { own: WorkName, other: WorkName, place: Escaped } => "{own} worked in this checkout, and {other} in {place}", "revert one after the other";
        OnlyThere { name: WorkName, place: Escaped, quoted: String } =>
            "{name} worked in {place}, and cannot be taken back from here in this way", "run `overlayctl revert {name}` in a checkout that it was merged into, or add `-C {quoted}`";
        CannotRollBack { step: StepName, why: String, path: PathName, reason: String } =>
            "cannot undo the revert {step} ({why}). {path}: {reason}", "`overlayctl revert {step} --theirs` undoes it all the same";
        InsideWorkspace { dir: Escaped } =>
            "{dir} is inside the workspace", "choose a directory outside it; `overlayctl rewind` restores in place";
        RecoveredButNotRewound { dir: Escaped, time: Time, cause: String } => "{dir} has been recovered as of {time}, but not taken back further: {cause}", "run `overlayctl log` there, and then `overlayctl rewind`";
        NotEmpty { dir: Escaped } => "{dir} already exists and is not an empty directory", "name a new one";
        NoRoomForDrill { dir: Escaped, size: String } =>
            "{dir} has too little room for a restore of {size}", "choose another place with --scratch, or a later time";
        NothingToBisect { since: Time } => "nothing has changed since {since}", "choose an earlier --since";
        NeverFails => "the command does not fail after the last step",
            "it must fail on a copy of the workspace too; does it use absolute paths?";
        NeverPasses { since: Time } => "the command does not pass at {since} either", "choose an earlier --since";
        NothingToPurge { path: Escaped } => "history has nothing of {path}, and there is no such file now",
            "check the spelling; `overlayctl log --verbose` lists the paths of each step";
        NoPrompt { name: WorkName } => "{name} is no prompt", "`overlayctl log --prompts --empty` lists the prompts, which look like p7", usage;
        CannotRetry { prompt: WorkName, cause: String } => "nothing was changed, because the conversation of {prompt} cannot go back: {cause}",
            "`overlayctl revert {prompt}..` takes back the files alone";
        ConversationAsRoot => "it is that of the workspace's owner, so root does not copy it", "run this command as that user";
        WorkedElsewhere { prompt: WorkName, dir: PathName, quoted: String } => "{prompt} worked in {dir}, and its files must go back there",
            "run `overlayctl -C {quoted} retry {prompt}`";
        NoAgentToRun { program: &'static str } => "nothing was changed, because there is no {program} to run", "put it on your PATH, or leave out --run";
        WentOn => "nothing was changed, because that work has gone on since it was shown", "look at it again";
        NotMounted { place: Escaped } => "{place} is not mounted", "`overlayctl list` shows what is";
        InUse { place: Escaped, users: String } => "{place} is in use: {users}", "end those programs, or run `overlayctl unmount --force`";
        RestartFailed { place: Escaped, quoted: String } => "no new worker took over, so {place} is no longer covered",
            "the daemon's log has the cause; run `overlayctl mount {quoted}`, then `cd \"$PWD\"` in each shell inside";
        BadQuota { cause: String } => "{cause}", "write a size such as 20G", usage;
        BadPattern { cause: String } => "{cause}", "write the pattern as you would in .gitignore", usage;
        NoSuchRule { words: Escaped } => "there is no rule {words}", "`overlayctl rules list` shows the rules";
        NoWorktreeHooks => "only Claude Code lets another program make its worktrees", "leave out --worktrees, and start the agent in a directory from `overlayctl fork`", usage;
        NoJudge => "turning words into rules needs a judge, and none is configured",
            "add a [judge] to the settings, or use `overlayctl rules add`";
        BadActor { name: Escaped } => "\"{name}\" cannot name an agent", "choose another with --actor", usage;
        OtherKindOfService { dir: Escaped } => "{dir} already has a service of the other kind", "run `overlayctl service disable` first";
        NoService { dir: Escaped } => "{dir} has no service", "`overlayctl service list` shows those that do";
        LeftUncovered { cause: String, hint: String } =>
            "{cause}. The directory is not mounted, so changes are not being saved; `overlayctl mount` covers it", "{hint}";
    }
}
